//! Puts saved calls in order, and makes them again in an upgrade.
//!
//! Each call is tried once, after all that provide what it needs. One that fails becomes pending,
//! and the rest are served without it.

use crate::client::run_directly;
use crate::graph::{Graph, Priority};
use crate::parallel::all_at_once;
use crate::resource::{Dependencies, Resource, Timing};
use crate::target::{Invocation, PendingCall, Target};
use std::collections::HashMap;
use std::sync::Arc;

/// Whether connected guests are waiting for the restore to end.
#[derive(Clone, Copy, PartialEq)]
pub enum Guests {
    NotPaused,
    Paused,
}

/// One call of a walk.
pub struct Step {
    /// Its position among the walk's calls.
    pub position: usize,
    pub call: Invocation,
    pub dependencies: Dependencies,
}

/// Makes a SCSI controller wait for whatever its targets wait for. A guest that reconnected sooner
/// would have its requests failed for a disk that is only slow to open.
fn put_controllers_after_their_disks(steps: &mut [Step]) {
    let mut awaited = HashMap::<Resource, Dependencies>::new();
    for Step { dependencies, .. } in steps.iter() {
        for provided in &dependencies.provides {
            let Resource::ScsiTarget { controller, .. } = provided else { continue };
            let controller = Resource::VhostController(controller.clone());
            let needs = dependencies.needs.iter().filter(|it| **it != controller).cloned();
            let entry = awaited.entry(controller.clone()).or_default();
            entry.needs.extend(needs);
            entry.after.extend_from_slice(&dependencies.after);
        }
    }
    for Step { dependencies, .. } in steps {
        if let Some(more) = dependencies.provides.iter().find_map(|it| awaited.remove(it)) {
            dependencies.needs.extend(more.needs);
            dependencies.after.extend(more.after);
        }
    }
}

/// Passes `calls` to `run` in dependency order, in batches that may run at once.
pub fn walk(
    target: &Target,
    calls: Vec<Invocation>,
    guests: Guests,
    mut run: impl FnMut(Vec<Step>),
) {
    let step = |(position, call): (usize, Invocation)| Step {
        position,
        dependencies: call.dependencies(),
        call,
    };
    let mut steps: Vec<_> = calls.into_iter().enumerate().map(step).collect();
    put_controllers_after_their_disks(&mut steps);
    let mut graph = Graph::default();
    for step in steps {
        let dependencies = step.dependencies.clone();
        let priority = match dependencies.timing {
            Some(Timing::Earliest) => Priority::First,
            // A target that does not answer must not hold up the local disks.
            Some(Timing::NetworkConnect) => Priority::Last,
            // Each reset takes up to seconds, and paused guests wait for them all.
            Some(Timing::DriveReset) if guests == Guests::Paused => Priority::First,
            _ => Priority::Normal,
        };
        graph.add(step, dependencies, priority);
    }
    let mut walk = graph.providers_first();
    while let Some(batch) = walk.next(|need| target.has(need)) {
        if let Some(obstacle) = &batch.obstacle {
            tracing::debug!("{} is tried despite {obstacle:?}", batch.items[0].call.method.name);
        }
        run(batch.items);
    }
}

/// Makes what it can of `calls` while the guests are paused, and returns the rest. `after_each`
/// runs between a call and any that depends on it.
pub fn restore(
    target: &Arc<Target>,
    calls: Vec<Invocation>,
    mut after_each: impl FnMut(),
) -> Vec<PendingCall> {
    let attempt = |Step { position, call, .. }| {
        let error = run_directly(target, call.method, call.params.clone()).err()?;
        Some((position, PendingCall { call, error }))
    };
    let mut failed = Vec::new();
    walk(target, calls, Guests::Paused, |batch| {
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
    if target.state_dir.is_some() {
        log_pending(&failed);
        *target.pending.lock() = failed;
    }
}

pub fn log_pending(calls: &[PendingCall]) {
    for PendingCall { call, error } in calls {
        tracing::error!(
            "{} is kept in the configuration but not served: {error}",
            call.method.name
        );
    }
}
