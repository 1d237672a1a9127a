//! The saved calls that could not be restored, as when a device is missing.
//!
//! They stay in the saved configuration and are retried. What they would provide stays reserved, so
//! that no other data can take its place under a VM that waits for it.

use super::method::{Invocation, Method};
use crate::errors::exists;
use crate::resource::Resource;
use rpc::Error;
use serde_json::Value;
use std::sync::{Mutex, MutexGuard};

#[derive(Clone)]
pub struct PendingCall {
    pub call: Invocation,
    /// Why its last attempt failed.
    pub error: Error,
}

#[derive(Default)]
pub struct PendingCalls {
    calls: Mutex<Vec<PendingCall>>,
    /// Locked across a round of retries.
    retrying: Mutex<()>,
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

    /// Waits for a round of retries that is under way, and lets no other begin.
    pub fn pause_retries(&self) -> MutexGuard<'_, ()> {
        self.retrying.lock().unwrap()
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
