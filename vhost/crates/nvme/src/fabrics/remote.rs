//! The control interface of a subsystem on another host. No call here waits for a reconnection
//! unless it asked for one.

use super::admin::Latch;
use super::association::Association;
use super::path::{Path, PathReport, Subsystem};
use super::reservations::{Key, Reservations};
use super::stale_writes::{self, Marker};
use super::supervisor::{Current, Supervisor, connect};
use super::{Endpoint, FabricsQueue, Settings};
use crate::refusals::Feature;
use crate::shared::{SharedState, ZEROES_BYTES};
use crate::transport::wait;
use crate::{
    Error, Health, Identity, InvalidArgument, Namespace, QueuePair, RemoteError, SharedOptions,
    State, Stats,
};
use dma::Buffer;
use reactor::EventFd;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const MAX_PATHS: usize = 16;
/// How long to wait for the first path before giving the I/O to another that is up.
const FIRST_PATH_GRACE: Duration = Duration::from_millis(250);

/// A subsystem on another host. Dropping it disconnects.
pub struct Remote {
    core: Arc<Supervisor>,
    thread: Mutex<Option<JoinHandle<Result<(), Error>>>>,
}

/// The right to write a range of a namespace. Dropping it releases the reservation, either at once
/// or when the target can next be reached.
pub struct WriterLock {
    core: Arc<Supervisor>,
    nsid: u32,
    key: Key,
}

impl Drop for WriterLock {
    fn drop(&mut self) {
        self.core.locks.unlock(self.nsid, self.key);
        let current = self.core.current.lock().unwrap().clone();
        if let Some((path, association)) = current
            && let Err(error) = self.core.release_locks(&association)
        {
            path.note(&self.core.subsystem.name, &error);
        }
    }
}

/// Returns the first of `paths` that is up. Fails once each has failed an attempt that started
/// after `began`.
fn first_up(paths: &[Arc<Path>], began: Instant, settings: &Settings) -> Result<Current, Error> {
    wait("answer", 2 * settings.connect_timeout, || {
        let up = paths.iter().position(|path| path.association().is_some());
        let have_failed = |paths: &[Arc<Path>]| paths.iter().all(|it| it.has_failed_since(began));
        match up {
            Some(at) if have_failed(&paths[..at]) || began.elapsed() > FIRST_PATH_GRACE => {
                Ok(paths[at].association().map(|association| (paths[at].clone(), association)))
            }
            None if have_failed(paths) => {
                Err(RemoteError::NoPath { cause: paths[0].last_error().unwrap_or_default() }.into())
            }
            _ => Ok(None),
        }
    })
}

fn check_new(endpoint: &Endpoint, others: &[Arc<Path>]) -> Result<(), Error> {
    if others.iter().any(|other| other.endpoint.is_same_path(endpoint)) {
        return Err(InvalidArgument::DuplicatePath.into());
    }
    if others.len() == MAX_PATHS {
        return Err(InvalidArgument::TooManyPaths { max: MAX_PATHS }.into());
    }
    Ok(())
}

impl Remote {
    /// Connects with a queue pair for each of `threads` threads, at least one. One of `endpoints`
    /// must be up, and the others join when they come up. `name` is used in the log.
    pub fn attach(
        name: &str,
        endpoints: &[Endpoint],
        settings: Settings,
        threads: u16,
        options: SharedOptions,
    ) -> Result<Self, Error> {
        settings.check()?;
        let subsystem = Arc::new(Subsystem {
            name: name.into(),
            settings,
            options: options.clone(),
            queues: threads,
            changed: EventFd::new()?,
            known: Mutex::default(),
        });
        let (began, mut paths) = (Instant::now(), Vec::new());
        let attach = || {
            for endpoint in endpoints {
                check_new(endpoint, &paths)?;
                paths.push(Path::start(*endpoint, subsystem.clone())?);
            }
            let settings = &subsystem.settings;
            stale_writes::wait_for_stale_writes(
                name,
                &first_up(&paths, began, settings)?.1,
                settings,
            )?;
            // Choose the path again, since the wait may have been long.
            let current = first_up(&paths, began, settings)?;
            let queues = connect(&subsystem, &current)?;
            let mut known = subsystem.known.lock().unwrap().clone().expect("a path was admitted");
            // Without write-back, no completed write is ever only in the target's cache.
            known.identity.has_cache &= settings.write_back;
            let zeroes = Buffer::zeroed(ZEROES_BYTES)?;
            let marker = Marker::default();
            marker.write(&current.1, settings)?;
            let core = Arc::new(Supervisor {
                marker,
                locks: Default::default(),
                keeps_locks: Default::default(),
                quiet_from: Mutex::new(began),
                subsystem,
                shared: Arc::new(SharedState::new(
                    known.identity,
                    options,
                    zeroes,
                    known.entries - 1,
                    queues,
                )?),
                paths: Mutex::new(paths.clone()),
                current: Mutex::new(Some(current)),
                wants_move: false.into(),
                fails_without_path: false.into(),
                ended: Latch::new()?,
                on_growth: Mutex::default(),
            });
            let own = core.clone();
            let thread =
                std::thread::Builder::new().name("nvme".into()).spawn(move || own.run())?;
            Ok(Self { core, thread: Mutex::new(Some(thread)) })
        };
        attach().inspect_err(|_| paths.iter().for_each(|path| path.end()))
    }

    pub fn name(&self) -> &str {
        &self.core.subsystem.name
    }

    pub fn settings(&self) -> &Settings {
        &self.core.subsystem.settings
    }

    /// The identity as it was when the remote was attached.
    pub fn identity(&self) -> &Identity {
        &self.core.shared.identity
    }

    pub fn state(&self) -> State {
        self.core.shared.state()
    }

    pub fn stats(&self) -> Stats {
        self.core.shared.stats()
    }

    /// How often the target may have lost completed writes, which is possible only with
    /// `write_back`.
    pub fn cache_losses(&self) -> u64 {
        self.core.shared.cache_losses.count()
    }

    pub(crate) fn refuses_write_zeroes(&self) -> bool {
        self.core.shared.refusals.has(Feature::WriteZeroes)
    }

    /// Why a namespace cannot serve I/O now. A failover to a path that is up does not count.
    pub fn fault(&self, nsid: u32) -> Option<String> {
        if let State::Failed(reason) = self.state() {
            return Some(Error::Failed(reason).to_string());
        }
        let paths = self.core.paths.lock().unwrap().clone();
        if paths.iter().all(|path| path.association().is_none()) {
            let cause = paths.iter().find_map(|it| Some((it.endpoint, it.last_error()?)));
            let cause = cause.map(|(endpoint, error)| format!(" ({endpoint}: {error})"));
            return Some(format!("no path to its target is up{}", cause.unwrap_or_default()));
        }
        self.current().ok()?.1.why_blocked(nsid).map(Into::into)
    }

    fn with_reservations<T>(
        &self,
        nsid: u32,
        work: impl FnOnce(&Reservations<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (_, association) = self.current()?;
        work(&Reservations { association: &association, subsystem: &self.core.subsystem, nsid })
    }

    pub fn has_reservations(&self, nsid: u32) -> Result<bool, Error> {
        self.with_reservations(nsid, |reservations| Ok(reservations.are_supported()))
    }

    /// Takes the right to write a range of a namespace, until the result is dropped.
    pub fn lock_writer(
        &self,
        namespace: &Namespace,
        range_bytes: &Range<u64>,
    ) -> Result<WriterLock, Error> {
        let size_bytes = namespace.size_blocks << namespace.block_shift;
        let key = Key::for_range(range_bytes, size_bytes, self.settings().host_id());
        self.with_reservations(namespace.id, |it| self.core.locks.lock(it, key))
            .inspect(|()| self.core.subsystem.changed.signal())?;
        Ok(WriterLock { core: self.core.clone(), nsid: namespace.id, key })
    }

    /// While `condition` holds, dropping a lock leaves its reservation at the target. This is for a
    /// process that exits while its guests keep running.
    pub fn keep_locks_while(&self, condition: impl Fn() -> bool + Send + Sync + 'static) {
        self.core.keeps_locks.get_or_init(|| Box::new(condition));
    }

    /// Reserves a namespace, preempting any other host. Returns false if the target has no
    /// reservations.
    pub fn fence_others(&self, nsid: u32) -> Result<bool, Error> {
        self.with_reservations(nsid, |it| match it.are_supported() {
            true => it.preempt().map(|()| true),
            false => Ok(false),
        })
    }

    /// Releases the reservation that [`fence_others`](Self::fence_others) took, even if that was
    /// before a restart. If a local guest uses part of the namespace, the reservation lasts until
    /// that guest leaves.
    pub fn admit_others(&self, nsid: u32) -> Result<(), Error> {
        self.with_reservations(nsid, |it| self.core.locks.end_fence(it))
    }

    /// Gives up every reservation of this host, even one from before a restart.
    pub fn unregister(&self) -> Result<(), Error> {
        self.identity().namespaces.iter().try_for_each(|namespace| {
            self.with_reservations(namespace.id, |it| match it.are_supported() {
                true => it.unregister(),
                false => Ok(()),
            })
        })
    }

    /// Returns a queue pair for the calling thread, without waiting for the target.
    pub fn queue_pair(&self) -> Result<QueuePair<FabricsQueue>, Error> {
        QueuePair::new(self.core.shared.clone())
    }

    /// `report` is called with each namespace that has grown. It must not wait for I/O.
    pub fn on_growth(&self, report: impl Fn(&Namespace) + Send + 'static) {
        *self.core.on_growth.lock().unwrap() = Some(Box::new(report));
        self.core.subsystem.changed.signal();
    }

    pub fn paths(&self) -> Vec<PathReport> {
        let current = self.current().ok().map(|(_, association)| association);
        self.core.paths.lock().unwrap().iter().map(|path| path.report(current.as_ref())).collect()
    }

    fn current(&self) -> Result<Current, Error> {
        let current = self.core.current.lock().unwrap().clone();
        current.filter(|(_, it)| !it.closed.is_set()).ok_or_else(|| match self.state() {
            State::Failed(reason) => Error::Failed(reason),
            _ => RemoteError::Reconnecting.into(),
        })
    }

    /// Fails unless the target answers now.
    pub fn check(&self) -> Result<(), Error> {
        self.core.subsystem.keep_alive(&self.current()?.1)
    }

    pub fn health(&self) -> Result<Health, Error> {
        self.current()?.1.health()
    }

    /// Adds a path, if it is up and leads to the same namespaces.
    pub fn add_path(&self, endpoint: Endpoint) -> Result<(), Error> {
        check_new(&endpoint, &self.core.paths.lock().unwrap())?;
        let began = Instant::now();
        let path = Path::start(endpoint, self.core.subsystem.clone())?;
        let add = || {
            first_up(std::slice::from_ref(&path), began, self.settings())?;
            let mut paths = self.core.paths.lock().unwrap();
            check_new(&endpoint, &paths)?;
            paths.push(path.clone());
            drop(paths);
            self.core.subsystem.changed.signal();
            // A keep-alive on the old path proves that the target has not restarted, which lets the
            // new path take over later.
            match self.check() {
                Err(error @ Error::Failed(_)) => Err(error),
                _ => Ok(()),
            }
        };
        add().inspect_err(|_| self.forget(&path))
    }

    fn forget(&self, path: &Arc<Path>) {
        self.core.paths.lock().unwrap().retain(|other| !Arc::ptr_eq(other, path));
        path.end();
    }

    /// Removes a path, unless it is the only one. If it carries the I/O, that moves to another.
    pub fn remove_path(&self, endpoint: &Endpoint) -> Result<(), Error> {
        let current = self.current().ok().filter(|(path, _)| path.endpoint == *endpoint);
        current.iter().try_for_each(|current| self.check_movable(current))?;
        let path = {
            let mut paths = self.core.paths.lock().unwrap();
            let at =
                paths.iter().position(|it| it.endpoint == *endpoint).filter(|_| paths.len() > 1);
            paths.remove(at.ok_or(InvalidArgument::PathsChanged)?)
        };
        if let Some((_, association)) = current {
            // The path is ended below even if the move fails.
            let _ = self.leave(&association);
        }
        path.end();
        Ok(())
    }

    fn check_movable(&self, (current, association): &Current) -> Result<(), Error> {
        let can_take_over = |path: &Arc<Path>| {
            !Arc::ptr_eq(path, current)
                && path.association().is_some_and(|it| self.core.subsystem.is_unbroken(&it))
        };
        let has_cache = self.settings().write_back && association.has_cache;
        if has_cache && !self.core.paths.lock().unwrap().iter().any(can_take_over) {
            return Err(InvalidArgument::WriteBackNeedsPath.into());
        }
        Ok(())
    }

    /// Moves I/O off an association in an orderly way, and waits a limited time for it to resume.
    fn leave(&self, association: &Association) -> Result<(), Error> {
        let resets = self.stats().resets;
        self.core.wants_move.store(true, Ordering::Release);
        self.core.subsystem.changed.signal();
        let settings = self.settings();
        let timeout =
            association.keep_alive_timeout + settings.reconnect_delay() + settings.connect_timeout;
        wait("come back", timeout, || match self.state() {
            State::Failed(reason) => Err(Error::Failed(reason)),
            _ => Ok((self.stats().resets > resets).then_some(())),
        })
    }

    /// Reconnects the I/O queues through the next path that is up. Requests wait meanwhile.
    pub fn reset(&self) -> Result<(), Error> {
        let current = self.current()?;
        self.check_movable(&current)?;
        self.leave(&current.1)
    }

    /// From now on, requests fail instead of waiting when no path is up.
    pub fn stop_waiting(&self) {
        self.core.fails_without_path.store(true, Ordering::Release);
    }

    /// Tells the target to save its cache, and disconnects. Later requests fail.
    pub fn shut_down(&self) -> Result<(), Error> {
        self.core.ended.set();
        let mut thread = self.thread.lock().unwrap();
        thread.take().map_or(Ok(()), |thread| thread.join().expect("a panic aborts"))
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        if let Err(error) = self.shut_down() {
            tracing::error!("{}: {error}", self.name());
        }
    }
}
