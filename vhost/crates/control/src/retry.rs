//! Tries the pending calls, at start-up and whenever a missing device may be back.
//!
//! Each attempt has a thread of its own, since a file server or a device may never answer. The
//! calls are tried in order. An attempt that is slow is left running, and only the calls that
//! depend on it wait.

use crate::client::run_directly;
use crate::resource::{Dependencies, Resource, Subject};
use crate::restore::{Guests, Step, log_pending, walk};
use crate::target::{ATTEMPT_TIMEOUT, Invocation, PendingCall, Reply, Target};
use rpc::{Error, open_files};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long the next call waits for an attempt. It is halved after each slow one, so that many
/// files on one dead server take little longer than one.
const PATIENCE: Duration = Duration::from_secs(1);
const LEAST_PATIENCE: Duration = Duration::from_millis(5);
/// How long the start waits for slow attempts, so that domains which start next find their disks.
const START_TIMEOUT: Duration = Duration::from_secs(60);

/// Why calls are tried.
#[derive(Clone, Copy, PartialEq)]
pub enum Retry {
    /// They have not been tried yet.
    AtStart,
    /// A client asks for all, and waits for the results.
    All,
    /// The same, but for the attach of a drive that may have lost writes. Once attached, it would
    /// complete a guest's flush as if those writes were safe.
    Safe,
    /// Like `Safe`, but nobody waits for the results.
    Periodic,
}

/// Makes the saved calls. Those that fail or do not end in time stay pending.
pub fn restore_at_start(target: &Arc<Target>, calls: Vec<Invocation>) {
    let error = Error::new(-libc::EINPROGRESS, "it waits for a device that has not answered");
    let untried = |call| PendingCall { call, error: error.clone() };
    *target.pending.lock() = calls.into_iter().map(untried).collect();
    retry_pending(target, Retry::AtStart);
    log_pending(&target.pending.list());
}

/// Tries each pending call once, while other calls go on.
pub fn retry_pending(target: &Arc<Target>, why: Retry) {
    let mut due: Vec<_> = target.pending.list().into_iter().map(|it| it.call).collect();
    let deadline = Instant::now()
        + match why {
            Retry::AtStart => START_TIMEOUT,
            Retry::All | Retry::Safe => ATTEMPT_TIMEOUT,
            Retry::Periodic => Duration::ZERO,
        };
    loop {
        let unfinished;
        (due, unfinished) = try_in_order(target, due, why);
        let left = deadline.saturating_duration_since(Instant::now());
        if unfinished.is_empty() || left.is_zero() {
            return;
        }
        let any_has_ended = |running: &[_]| unfinished.iter().any(|it| !running.contains(it));
        target.pending.wait_for_attempts(left, any_has_ended);
    }
}

/// Returns the calls that must wait for an attempt, and the attempts that were left running.
fn try_in_order(
    target: &Arc<Target>,
    due: Vec<Invocation>,
    why: Retry,
) -> (Vec<Invocation>, Vec<Invocation>) {
    let _turn = target.pending.take_turn();
    // An attempt that ends meanwhile stays listed. What builds on it is then tried in the next
    // pass, from the first call on, so that no disk is served before its limits and reservations.
    let running = target.pending.attempts().into_iter();
    let mut unfinished: Vec<_> = running.map(|it| Attempt::new(it.dependencies(), it)).collect();
    let (mut waiting, mut patience) = (Vec::<(usize, Attempt)>::new(), PATIENCE);
    walk(target, due, Guests::NotPaused, |batch| {
        let mut started = Vec::new();
        for Step { position, call, dependencies } in batch {
            let next = Attempt::new(dependencies, call);
            if target.gate.is_stopping() || unfinished.iter().any(|it| it.call == next.call) {
                continue;
            }
            if unfinished.iter().any(|it| it.holds_up(target, &next))
                || waiting.iter().any(|(_, it)| it.precedes(&next))
            {
                waiting.push((position, next));
            } else if next.start(target, why) {
                started.push(next);
            }
        }
        let all_have_ended = |running: &[_]| started.iter().all(|it| !running.contains(&it.call));
        if !target.pending.wait_for_attempts(patience, all_have_ended) {
            let running = target.pending.attempts();
            started.retain(|it| running.contains(&it.call));
            unfinished.append(&mut started);
            patience = LEAST_PATIENCE.max(patience / 2);
        }
    });
    waiting.sort_by_key(|(position, _)| *position);
    let waiting = waiting.into_iter().map(|(_, it)| it.call).collect();
    (waiting, unfinished.into_iter().map(|it| it.call).collect())
}

#[derive(Clone)]
struct Attempt {
    call: Invocation,
    subject: Option<Subject>,
    dependencies: Dependencies,
}

impl Attempt {
    fn new(dependencies: Dependencies, call: Invocation) -> Self {
        Self { subject: call.subject(), dependencies, call }
    }

    /// Whether `next` names something that this one provides.
    fn precedes(&self, next: &Self) -> bool {
        let Dependencies { needs, after, .. } = &next.dependencies;
        needs.iter().chain(after).any(|it| self.dependencies.satisfies(it))
    }

    /// Whether `next` has to wait until this one has ended.
    fn holds_up(&self, target: &Target, next: &Self) -> bool {
        // No call names the volumes of a store, so this one may bring whatever is missing.
        let may_bring = |need: &Resource| match (self.dependencies.store_bdev(), need) {
            (Some(base), Resource::Bdev(name)) => (target.bdevs.get(name))
                .map_or(true, |bdev| bdev.bases().iter().any(|it| it.name() == base)),
            _ => !target.has(need),
        };
        self.subject.is_some() && self.subject == next.subject
            || self.precedes(next)
            || next.dependencies.needs.iter().any(may_bring)
    }

    /// Returns whether it runs on a thread now. Otherwise it has ended, or cannot be tried.
    fn start(&self, target: &Arc<Target>, why: Retry) -> bool {
        let mut before_images = target.before_images.lock();
        let may_have_lost_writes = |it: &PendingCall| {
            it.error.code == -libc::EIO && self.dependencies.nvme_controller().is_some()
        };
        let is_due = |it: &PendingCall| why == Retry::All || !may_have_lost_writes(it);
        if !target.pending.lock().iter().any(|it| it.call == self.call && is_due(it)) {
            return false;
        }
        // The subject gets a before-image, so that no save shows the call both as pending and as
        // live. The start saves nothing, and only a device can keep an attempt running beyond it.
        let needs_image = |it: &Subject| why != Retry::AtStart || matches!(it, Subject::Device(_));
        let attempt = Self { subject: self.subject.clone().filter(needs_image), ..self.clone() };
        if let Some(subject) = &attempt.subject {
            let has_parent = self.call.parent().is_some_and(|it| target.has(&it));
            let calls = if has_parent { target.calls_of(subject) } else { Vec::new() };
            if !before_images.insert(subject.clone(), calls) {
                return false;
            }
        }
        drop(before_images);
        target.pending.begin_attempt(self.call.clone());
        let run = {
            let (target, attempt) = (target.clone(), attempt.clone());
            move || attempt.end(&target, attempt.run(&target, why), why)
        };
        // A call that lacks something fails at once, and is made only to learn the reason.
        let may_block = self.dependencies.needs.iter().all(|it| target.has(it));
        let thread = std::thread::Builder::new().name("restore".into());
        let is_running = may_block && thread.spawn(run).is_ok();
        if !is_running {
            attempt.end(target, attempt.run(target, why), why);
        }
        is_running
    }

    fn run(&self, target: &Arc<Target>, why: Retry) -> Reply {
        if self.dependencies.takes_descriptors() {
            open_files::check_headroom()?;
        }
        let run = || run_directly(target, self.call.method, self.call.params.clone());
        if why == Retry::AtStart { run() } else { backends::file::without_waiting(run) }
    }

    fn end(&self, target: &Target, result: Reply, why: Retry) {
        let (mut before_images, mut pending) = (target.before_images.lock(), target.pending.lock());
        self.subject.as_ref().map(|it| before_images.remove(it));
        target.before_images.notify_removed();
        target.unsaved.note_untracked();
        match (pending.iter().position(|it| it.call == self.call), result) {
            (None, _) => {}
            (Some(index), Err(error)) => pending[index].error = error,
            (Some(index), Ok(_)) => {
                pending.remove(index);
                if why != Retry::AtStart || target.is_initialised() {
                    tracing::info!("{} is no longer pending", self.call.method.name);
                }
            }
        }
        drop((before_images, pending));
        target.pending.end_attempt(&self.call);
    }
}
