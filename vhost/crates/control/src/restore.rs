//! Makes saved calls again, at start-up, in an upgrade, and when a missing device may be back.
//!
//! Each call is tried once, after all that provide what it needs. One that fails becomes pending,
//! and the rest are served without it.

use crate::client::run_directly;
use crate::graph::{Graph, Priority};
use crate::parallel::all_at_once;
use crate::resource::Timing;
use crate::target::{Invocation, PendingCall, Target};
use std::sync::Arc;

/// Whether connected guests are waiting for the restore to end.
#[derive(Clone, Copy, PartialEq)]
pub enum Guests {
    NotPaused,
    Paused,
}

/// Which pending calls a retry makes.
#[derive(Clone, Copy, PartialEq)]
pub enum Retry {
    All,
    /// All but the attach of a drive that may have lost writes. Once attached, it would complete a
    /// guest's flush as if those writes were safe.
    Safe,
}

/// Passes `calls` to `run` in dependency order, in batches that may run at once. Each call comes
/// with its position in `calls`.
fn walk(
    target: &Target,
    calls: Vec<Invocation>,
    guests: Guests,
    mut run: impl FnMut(Vec<(usize, Invocation)>),
) {
    let mut graph = Graph::default();
    for (position, call) in calls.into_iter().enumerate() {
        let dependencies = call.dependencies();
        let priority = match dependencies.timing {
            Some(Timing::Earliest) => Priority::First,
            // A target that does not answer must not hold up the local disks.
            Some(Timing::NetworkConnect) => Priority::Last,
            // Each reset takes up to seconds, and paused guests wait for them all.
            Some(Timing::DriveReset) if guests == Guests::Paused => Priority::First,
            _ => Priority::Normal,
        };
        graph.add((position, call), dependencies, priority);
    }
    let mut walk = graph.providers_first();
    while let Some(batch) = walk.next(|need| target.has(need)) {
        if let Some(obstacle) = &batch.obstacle {
            tracing::debug!("{} is tried despite {obstacle:?}", batch.items[0].1.method.name);
        }
        run(batch.items);
    }
}

/// Makes what it can of `calls`, and returns the rest. `after_each` runs between a call and any
/// that depends on it.
pub fn restore(
    target: &Arc<Target>,
    calls: Vec<Invocation>,
    guests: Guests,
    mut after_each: impl FnMut(),
) -> Vec<PendingCall> {
    let attempt = |(position, call): (usize, Invocation)| {
        let error = run_directly(target, call.method, call.params.clone()).err()?;
        Some((position, PendingCall { call, error }))
    };
    let mut failed = Vec::new();
    walk(target, calls, guests, |batch| {
        match batch.len() {
            1 => failed.extend(batch.into_iter().filter_map(attempt)),
            _ => failed.extend(all_at_once(batch, attempt).into_iter().flatten()),
        }
        after_each();
    });
    // The saved order says which of two calls goes first when neither needs the other.
    failed.sort_by_key(|(position, _)| *position);
    failed.into_iter().map(|(_, pending)| pending).collect()
}

/// Replaces the pending calls. A target without a state folder keeps none.
pub fn keep_pending(target: &Target, failed: Vec<PendingCall>) {
    if target.state_dir.is_none() {
        return;
    }
    for PendingCall { call, error } in &failed {
        tracing::error!(
            "{} is kept in the configuration but not served: {error}",
            call.method.name
        );
    }
    *target.pending.lock() = failed;
}

/// Tries the pending calls again, while other calls go on. Returns whether any succeeded.
pub fn retry_pending(target: &Arc<Target>, which: Retry) -> bool {
    let _retrying = target.pending.pause_retries();
    let may_have_lost_writes = |it: &PendingCall| {
        it.error.code == -libc::EIO && it.call.dependencies().nvme_controller().is_some()
    };
    let mut due = target.pending.list();
    due.retain(|it| which == Retry::All || !may_have_lost_writes(it));
    let mut has_succeeded = false;
    walk(target, due.into_iter().map(|it| it.call).collect(), Guests::NotPaused, |batch| {
        for (_, call) in batch {
            has_succeeded |= !target.gate.is_stopping() && retry_one(target, &call);
        }
    });
    has_succeeded
}

fn retry_one(target: &Arc<Target>, call: &Invocation) -> bool {
    // The subject gets a before-image, so that no save shows the call both as pending and as live.
    let subject = call.subject();
    if let Some(subject) = &subject {
        let mut before_images = target.before_images.lock();
        let has_parent = call.parent().is_some_and(|it| target.has(&it));
        let calls = if has_parent { target.calls_of(subject) } else { Vec::new() };
        let is_pending = target.pending.lock().iter().any(|it| it.call == *call);
        if !is_pending || !before_images.insert(subject.clone(), calls) {
            return false;
        }
    }
    let result =
        backends::file::without_waiting(|| run_directly(target, call.method, call.params.clone()));
    let (mut before_images, mut pending) = (target.before_images.lock(), target.pending.lock());
    subject.map(|it| before_images.remove(&it));
    target.before_images.notify_removed();
    let Some(index) = pending.iter().position(|it| it.call == *call) else { return true };
    match result {
        Ok(_) => {
            pending.remove(index);
            tracing::info!("{} is no longer pending", call.method.name);
            true
        }
        Err(error) => {
            pending[index].error = error;
            false
        }
    }
}
