//! The saved calls that could not be restored, as when a device is missing.
//!
//! They stay in the saved configuration and are retried. What they would provide stays reserved, so
//! that no other data can take its place under a VM that waits for it.

use super::method::{Invocation, Method};
use crate::errors::{busy, exists};
use crate::resource::Resource;
use rpc::Error;
use serde_json::Value;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

/// How long a client or a shutdown waits for an attempt. It is more than the default time-outs of
/// Ceph and NVMe over Fabrics.
pub const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct PendingCall {
    pub call: Invocation,
    /// Why its last attempt failed.
    pub error: Error,
}

#[derive(Default)]
pub struct PendingCalls {
    calls: Mutex<Vec<PendingCall>>,
    /// Only its holder begins attempts.
    turn: Mutex<()>,
    /// The calls that are being tried.
    attempts: Mutex<Vec<Invocation>>,
    attempt_ended: Condvar,
}

impl PendingCalls {
    /// Take the lock of the before-images first, if both are needed.
    pub fn lock(&self) -> MutexGuard<'_, Vec<PendingCall>> {
        self.calls.lock().unwrap()
    }

    pub fn list(&self) -> Vec<PendingCall> {
        self.lock().clone()
    }

    /// Removes and returns the calls that `selects`.
    pub fn take(&self, selects: impl Fn(&Invocation) -> bool) -> Vec<PendingCall> {
        self.lock().extract_if(.., |it| selects(&it.call)).collect()
    }

    pub fn take_turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().unwrap()
    }

    pub fn attempts(&self) -> Vec<Invocation> {
        self.attempts.lock().unwrap().clone()
    }

    pub fn begin_attempt(&self, call: Invocation) {
        self.attempts.lock().unwrap().push(call);
    }

    pub fn end_attempt(&self, call: &Invocation) {
        self.attempts.lock().unwrap().retain(|it| it != call);
        self.attempt_ended.notify_all();
    }

    /// Waits until `is_done` holds for the calls that are being tried. Returns whether it does.
    pub fn wait_for_attempts(
        &self,
        timeout: Duration,
        is_done: impl Fn(&[Invocation]) -> bool,
    ) -> bool {
        let attempts = self.attempts.lock().unwrap();
        let waited = self.attempt_ended.wait_timeout_while(attempts, timeout, |it| !is_done(it));
        !waited.unwrap().1.timed_out()
    }

    /// Waits for the attempts at the calls that `selects`, and fails if one does not end.
    pub fn await_attempts_at(
        &self,
        timeout: Duration,
        selects: impl Fn(&Invocation) -> bool,
    ) -> Result<(), Error> {
        self.wait_for_attempts(timeout, |running| !running.iter().any(&selects));
        self.attempts().into_iter().find(selects).map_or(Ok(()), |call| {
            let name = call.params["filename"].as_str().or(call.params["name"].as_str());
            Err(busy(format!(
                "{:?} does not answer, and penstockd is still trying to open it; bring its server \
                 or device back, or take it away with `umount -f` or by logging out of its target",
                name.unwrap_or(call.method.name)
            )))
        })
    }

    /// Lets no attempt begin, and waits for those at calls that mention any of `names`.
    pub fn pause_retries(&self, names: &[&str]) -> Result<MutexGuard<'_, ()>, Error> {
        let turn = self.take_turn();
        self.await_attempts_at(ATTEMPT_TIMEOUT, |call| names.iter().any(|it| call.mentions(it)))?;
        Ok(turn)
    }

    /// Refuses a call that would provide what a pending call provides.
    pub fn check_not_reserved(&self, method: &Method, params: &Value) -> Result<(), Error> {
        let wanted = method.dependencies_of(params).provides;
        let reserved: Vec<_> =
            self.lock().iter().flat_map(|it| it.call.dependencies().provides).collect();
        let conflict =
            reserved.iter().find_map(|it| wanted.iter().find_map(|new| new.conflict_with(it)));
        conflict.map_or(Ok(()), |name| {
            Err(exists(format!(
                "this would take a place of {name:?}, which is in the saved configuration but could \
                 not be restored; bring its device back, or call penstock_state_forget"
            )))
        })
    }

    /// The root cause of a missing bdev: the pending call that provides it or, if that call's base
    /// is pending too, the lowest such call in the stack.
    pub fn root_cause(&self, bdev: &str) -> Option<PendingCall> {
        let calls = self.lock();
        let provider =
            |need: Resource| calls.iter().find(|it| it.call.dependencies().satisfies(&need));
        let stack = std::iter::successors(provider(Resource::Bdev(bdev.into())), |it| {
            provider(it.call.parent()?)
        });
        // The bound ends a cycle.
        stack.take(calls.len()).last().cloned()
    }
}
