//! A remote's supervisor thread, which does failover. It keeps the I/O queues on one association.
//! When that ends, it holds all requests until it is safe to send them through another.

use super::FabricsQueue;
use super::admin::{Latch, wait_for_any};
use super::association::Association;
use super::path::{Path, Subsystem};
use super::stale_writes::Marker;
use super::writer_locks::WriterLocks;
use crate::shared::SharedState;
use crate::{Error, Namespace, RemoteError};
use rustix::event::{PollFd, PollFlags};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

/// The longest wait between two checks of the time limits.
const TICK: Duration = Duration::from_millis(100);
/// The longest wait for a target to save its cache.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(30);

/// How often to check that this host still holds its reservations.
const LOCK_CHECK_PERIOD: Duration = Duration::from_secs(1);

/// Why a remote stops serving for good.
#[derive(Debug, thiserror::Error)]
enum StopReason {
    #[error("it was detached")]
    Detached,
    #[error("a flush failed")]
    FlushFailed,
    #[error("no path is up")]
    NoPath,
    #[error("the target may have restarted and lost its write-back cache")]
    CacheMayBeLost,
    #[error("no path came back in time: {cause}")]
    LossTimeout { cause: String },
}

type OnGrowth = Box<dyn Fn(&Namespace) + Send>;
pub(super) type Current = (Arc<Path>, Arc<Association>);

pub(super) struct Supervisor {
    pub subsystem: Arc<Subsystem>,
    pub shared: Arc<SharedState<FabricsQueue>>,
    pub paths: Mutex<Vec<Arc<Path>>>,
    /// The path and association that carry the I/O. Only the supervisor thread changes it.
    pub current: Mutex<Option<Current>>,
    /// Asks for an orderly move to another association.
    pub wants_move: AtomicBool,
    /// If set, the remote fails for good as soon as no path is up.
    pub fails_without_path: AtomicBool,
    pub ended: Latch,
    pub marker: Marker,
    pub locks: WriterLocks,
    /// Returns true while the reservations of dropped locks must stay at the target.
    pub keeps_locks: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
    /// The time after which no write of an earlier association can still be executed.
    pub quiet_from: Mutex<Instant>,
    pub on_growth: Mutex<Option<OnGrowth>>,
}

/// Connects the I/O queues of an association. If that fails, the association is closed.
pub(super) fn connect(
    subsystem: &Subsystem,
    (path, association): &Current,
) -> Result<Vec<FabricsQueue>, Error> {
    let entries = subsystem.known.lock().unwrap().as_ref().expect("it was admitted").entries;
    let writes_through = association.has_cache && !subsystem.settings.write_back;
    let queue = |id| {
        let link = association.connect(id, entries, &subsystem.settings)?;
        FabricsQueue::new(link, association.clone(), entries - 1, writes_through)
    };
    let queues = (1..=subsystem.queues).map(queue).collect::<Result<_, _>>();
    // A target that restarted unnoticed may have given the same controller ID to a new controller.
    // A keep-alive on the admin queue rules that out.
    queues.and_then(|queues| association.keep_alive().map(|()| queues)).inspect_err(|error| {
        path.note(&subsystem.name, error);
        association.closed.set();
    })
}

impl Supervisor {
    /// Serves until the remote is detached or has failed. An error means that the target may not
    /// have saved its cache.
    pub fn run(&self) -> Result<(), Error> {
        let mut sizes: Vec<_> =
            self.shared.identity.namespaces.iter().map(|it| it.size_blocks).collect();
        let mut unchecked = Duration::ZERO;
        let (reason, result) = loop {
            let (path, association) = self.current.lock().unwrap().clone().expect("it is serving");
            if self.ended.is_set() {
                let queues = self.shared.reclaim_queues();
                self.note_writes_in_flight(&queues, &association);
                // Without a write-back cache there is nothing to save, so a silent target is not
                // waited for.
                let has_cache = self.subsystem.settings.write_back && association.has_cache;
                let saved = if has_cache { self.save_cache(&association, queues) } else { Ok(()) };
                break (StopReason::Detached, saved);
            }
            let is_lost =
                association.closed.is_set() || self.shared.wants_reset.load(Ordering::Acquire);
            if is_lost || self.wants_move.load(Ordering::Acquire) {
                if let Err(reason) = self.replace(&path, &association, is_lost) {
                    if self.subsystem.settings.write_back && association.has_cache {
                        self.shared.cache_losses.record();
                    }
                    if !self.ended.is_set() {
                        tracing::error!(
                            "{}: {reason}; its disks now fail every request",
                            self.name()
                        );
                    }
                    break (reason, Ok(()));
                }
            } else {
                self.report_growth(&mut sizes);
                let needs_checks = self.locks.need_attention();
                let began = Instant::now();
                self.wait_for_work(
                    Some(&association.closed),
                    needs_checks.then_some(LOCK_CHECK_PERIOD),
                );
                unchecked += began.elapsed();
                if needs_checks && unchecked >= LOCK_CHECK_PERIOD {
                    unchecked = Duration::ZERO;
                    let checked = self.locks.verify(&association, &self.subsystem, false);
                    if let Err(error) = checked.and_then(|()| self.release_locks(&association)) {
                        path.note(self.name(), &error);
                    }
                }
            }
        };
        self.paths.lock().unwrap().iter().for_each(|path| path.end());
        self.current.lock().unwrap().take();
        self.marker.end(Instant::now() >= *self.quiet_from.lock().unwrap());
        self.shared.fail(reason.to_string());
        result
    }

    /// A write in flight may be delayed in the network or in the target, and be executed after both
    /// its own retry and a newer write. Neither a closed connection nor a reset rules that out.
    /// Returns how long the risk lasts.
    fn note_writes_in_flight(
        &self,
        queues: &[FabricsQueue],
        association: &Association,
    ) -> Duration {
        let has_write_in_flight = queues.iter().any(FabricsQueue::has_write_in_flight);
        let quiet = if has_write_in_flight { association.time_to_stop } else { Duration::ZERO };
        *self.quiet_from.lock().unwrap() = Instant::now() + quiet;
        quiet
    }

    /// Flushes each namespace and then shuts the controller down. A shutdown alone is not enough,
    /// because neither Linux's target nor ours flushes for one.
    fn save_cache(
        &self,
        association: &Association,
        mut queues: Vec<FabricsQueue>,
    ) -> Result<(), Error> {
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        let queue = queues.iter_mut().find(|it| it.broken().is_none());
        let queue = queue.ok_or(RemoteError::NoConnectionToFlush)?;
        let namespaces = self.shared.identity.namespaces.iter();
        let written = namespaces.filter(|it| !it.read_only && !association.is_blocked(it.id));
        // Flush every namespace, even if an earlier flush fails.
        let results: Vec<_> = written.map(|it| queue.flush(it.id, deadline)).collect();
        drop(queues);
        results.into_iter().chain([association.shut_down()]).collect()
    }

    pub fn release_locks(&self, association: &Association) -> Result<(), Error> {
        match self.keeps_locks.get().is_some_and(|keeps| keeps()) {
            true => Ok(()),
            false => self.locks.release(association, &self.subsystem),
        }
    }

    /// Checks which namespaces this host still holds, and then connects a new association's I/O
    /// queues.
    fn resume_on(&self, current: &Current) -> Result<Vec<FabricsQueue>, Error> {
        let (path, association) = current;
        self.locks.verify(association, &self.subsystem, true).inspect_err(|error| {
            path.note(self.name(), error);
            association.closed.set();
        })?;
        connect(&self.subsystem, current)
    }

    fn name(&self) -> &str {
        &self.subsystem.name
    }

    fn wait_for_work(&self, closed: Option<&Latch>, timeout: Option<Duration>) {
        let signals = [&self.shared.monitor_signal, &self.subsystem.changed];
        let latches = [Some(&self.ended), closed].into_iter().flatten().map(Latch::signal);
        let all = signals.into_iter().chain(latches);
        wait_for_any(
            &mut all.map(|it| PollFd::new(it, PollFlags::IN)).collect::<Vec<_>>(),
            timeout,
        );
        for signal in signals {
            let _ = rustix::io::read(signal, &mut [0; 8]);
        }
    }

    fn report_growth(&self, sizes: &mut [u64]) {
        let known = self.subsystem.known.lock().unwrap().clone().expect("a path was admitted");
        let Some(report) = &*self.on_growth.lock().unwrap() else { return };
        for (namespace, size) in known.identity.namespaces.iter().zip(sizes) {
            if std::mem::replace(size, namespace.size_blocks) != namespace.size_blocks {
                report(namespace);
            }
        }
    }

    /// Moves the I/O queues from one association to another. An error ends the remote.
    fn replace(
        &self,
        path: &Arc<Path>,
        old: &Association,
        is_lost: bool,
    ) -> Result<(), StopReason> {
        let began = Instant::now();
        let mut queues = self.shared.reclaim_queues();
        let has_timed_out = self.shared.wants_reset.swap(false, Ordering::AcqRel);
        if !is_lost {
            queues.iter_mut().for_each(|queue| queue.drain(began + old.keep_alive_timeout));
        }
        if let Some(cause) = queues.iter().find_map(FabricsQueue::broken) {
            path.note(self.name(), cause);
        } else if has_timed_out {
            path.note(self.name(), &"a command timed out");
        }
        let quiet = self.note_writes_in_flight(&queues, old);
        let has_lost_flush = queues.iter().any(FabricsQueue::has_lost_flush);
        drop(queues);
        old.close();
        self.current.lock().unwrap().take();
        self.wants_move.store(false, Ordering::Release);
        self.shared.crashes.add(is_lost.into());

        tracing::warn!(
            "{}: left {}; requests wait for at least {quiet:?}",
            self.name(),
            path.endpoint
        );
        let needs_unbroken = self.subsystem.settings.write_back && old.has_cache;
        if needs_unbroken && has_lost_flush {
            return Err(StopReason::FlushFailed);
        }
        self.reconnect(path, began, Instant::now() + quiet, needs_unbroken)
    }

    fn reconnect(
        &self,
        last: &Arc<Path>,
        began: Instant,
        safe: Instant,
        needs_unbroken: bool,
    ) -> Result<(), StopReason> {
        let settings = &self.subsystem.settings;
        let (mut holds, mut refused) = (true, Vec::new());
        loop {
            let has_passed =
                |limit: Option<Duration>| limit.is_some_and(|it| began.elapsed() >= it);
            let mut paths = self.paths.lock().unwrap().clone();
            // Try the paths in turn, ending with the one that has just been left.
            let after = paths.iter().position(|it| Arc::ptr_eq(it, last)).map_or(0, |at| at + 1);
            paths.rotate_left(after);
            let candidate = paths.iter().find_map(|path| {
                let is_fit =
                    |it: &Arc<Association>| !needs_unbroken || self.subsystem.is_unbroken(it);
                Some((path.clone(), path.association().filter(is_fit)?))
            });
            if self.ended.is_set() {
                return Err(StopReason::Detached);
            }
            if candidate.is_none() && self.fails_without_path.load(Ordering::Acquire) {
                return Err(StopReason::NoPath);
            }
            if Instant::now() >= safe {
                if let Some(current) = candidate {
                    if let Ok(queues) = self.resume_on(&current) {
                        // If this fails the earlier record stays, which is better than holding all
                        // I/O.
                        if let Err(error) = self.marker.write(&current.1, settings) {
                            tracing::error!("{}: {error}", self.name());
                        }
                        tracing::warn!("{}: I/O goes on by {}", self.name(), current.0.endpoint);
                        *self.current.lock().unwrap() = Some(current);
                        self.shared.publish_queues(queues);
                        self.shared.resets.add(1);
                        return Ok(());
                    }
                    if !refused.contains(&current.0.endpoint) {
                        refused.push(current.0.endpoint);
                    }
                } else if needs_unbroken {
                    return Err(StopReason::CacheMayBeLost);
                }
                let was_tried =
                    |it: &Arc<Path>| it.has_failed_since(began) || refused.contains(&it.endpoint);
                // Each path gets at least one attempt, however short the limit is.
                let is_overdue =
                    has_passed(settings.loss().map(|it| it + 4 * settings.connect_timeout));
                if has_passed(settings.loss()) && (is_overdue || paths.iter().all(was_tried)) {
                    let cause = paths.iter().find_map(|it| it.last_error()).unwrap_or_default();
                    return Err(StopReason::LossTimeout { cause });
                }
            }
            if holds && has_passed(settings.fast_fail()) {
                holds = false;
                self.shared.mark_unreachable();
            }
            self.wait_for_work(None, Some(TICK));
        }
    }
}
