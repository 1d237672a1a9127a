//! A local drive's life cycle: start, reset, removal and shutdown. All of it may block, so none of
//! it runs on a reactor.

use crate::condition::{Condition, warning_events};
use crate::identify::unless_refused;
use crate::refusals::Feature;
use crate::shared::{SharedState, ZEROES_BYTES};
use crate::transport::TransportQueue;
use crate::{Error, Health, Identity, Pcie, QueuePair, SharedOptions, State, Stats, Transport};
use dma::Buffer;
use nvme_spec::Command;
use nvme_spec::dwords::feature;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const START_ATTEMPTS: usize = 3;
const START_PAUSE: Duration = Duration::from_millis(200);
/// The admin queue's interrupt is masked, so it is polled for events this often.
const EVENT_PERIOD: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// How often the health log is read if nothing has happened.
const HEALTH_PERIOD: Duration = Duration::from_secs(60);

/// A drive on this host. Dropping it shuts the drive down.
pub struct Controller<T: Transport = Pcie>(Arc<Inner<T>>);

struct Inner<T: Transport> {
    name: String,
    shared: Arc<SharedState<T::Queue>>,
    /// The lock is held throughout each use. It is `None` once the controller has failed, which
    /// releases the device.
    transport: Mutex<Option<T>>,
    /// How many queue pairs the drive granted when it was attached, if that was too few.
    scarce_queues: Option<u16>,
    /// It is changed only under the transport's lock, and its own is never held for long.
    condition: Mutex<Condition>,
}

/// A drive that has just been started.
struct Started<Q> {
    identity: Identity,
    /// One for each thread, made of `granted` of the drive's queue pairs.
    queues: Vec<Q>,
    granted: u16,
}

fn start_once<T: Transport>(
    transport: &mut T,
    count: u16,
    options: &SharedOptions,
) -> Result<Started<T::Queue>, Error> {
    transport.start()?;
    let identity = Identity::read(transport)?;
    let notices = if identity.has_namespace_events { feature::NAMESPACE_EVENTS } else { 0 };
    let enable_events = Command::set_feature(feature::ASYNC_EVENTS, warning_events() | notices);
    unless_refused(transport.admin(enable_events, &mut []))?;
    let granted = transport.negotiate_queues(count)?.min(count.into()) as u16;
    let queues = transport.connect(count, granted, &identity, &options.get())?;
    transport.request_event();
    Ok(Started { identity, queues, granted })
}

/// Starts the drive with queues for `count` threads, and tries again if that fails or `accept` does.
/// After an error the drive is halted.
fn start<T: Transport>(
    name: &str,
    transport: &mut T,
    count: u16,
    options: &SharedOptions,
    accept: impl Fn(&Started<T::Queue>) -> Result<(), Error>,
) -> Result<Started<T::Queue>, Error> {
    let mut attempts = 0;
    loop {
        attempts += 1;
        let error = match start_once(transport, count, options) {
            Ok(started) => match accept(&started).inspect_err(|_| transport.halt()) {
                Ok(()) => return Ok(started),
                Err(error) => error,
            },
            Err(error) => {
                transport.halt();
                error
            }
        };
        if attempts == START_ATTEMPTS || matches!(error, Error::Removed) {
            return Err(error);
        }
        tracing::warn!("{name}: {error}; trying again");
        std::thread::sleep(START_PAUSE);
    }
}

impl<T: Transport> Controller<T> {
    /// Starts a drive with a queue pair for each of `threads` threads, at least one. `name` is used
    /// in the log.
    pub fn attach(
        name: &str,
        mut transport: T,
        threads: u16,
        options: SharedOptions,
    ) -> Result<Self, Error> {
        let zeroes = Buffer::zeroed_on(ZEROES_BYTES, transport.numa_node())?;
        zeroes.expose()?;
        let unplugged = transport.unplugged().try_clone_to_owned()?;
        let Started { identity, queues, granted } =
            start(name, &mut transport, threads, &options, |_| Ok(()))?;
        let mut condition = Condition::default();
        condition.read_log(name, &mut transport).inspect_err(|_| transport.halt())?;
        let shared =
            Arc::new(SharedState::new(identity, options, zeroes, queues[0].capacity(), queues)?);
        let core = Arc::new(Inner {
            name: name.into(),
            shared,
            transport: Mutex::new(Some(transport)),
            scarce_queues: (granted < threads).then_some(granted),
            condition: Mutex::new(condition),
        });
        let controller = Self(core.clone());
        std::thread::Builder::new().name("nvme".into()).spawn(move || core.watch(&unplugged))?;
        Ok(controller)
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn identity(&self) -> &Identity {
        &self.0.shared.identity
    }

    pub fn state(&self) -> State {
        self.0.shared.state()
    }

    pub fn stats(&self) -> Stats {
        self.0.shared.stats()
    }

    /// How often a reset or a failed flush may have lost what was in the drive's volatile cache.
    pub fn cache_losses(&self) -> u64 {
        self.0.shared.cache_losses.count()
    }

    /// What was last read of the drive's health. It does not wait for the drive.
    pub fn condition(&self) -> Condition {
        self.0.condition.lock().unwrap().clone()
    }

    /// What the driver does for this drive that it does not for others.
    pub fn workarounds(&self) -> Vec<&'static str> {
        let sharing = self.0.scarce_queues.map(|_| "shares a queue, since too few were granted");
        let refusals = self.0.shared.refusals.workarounds();
        self.identity().quirks.workarounds().chain(sharing).chain(refusals).collect()
    }

    pub(crate) fn scarce_queues(&self) -> Option<u16> {
        self.0.scarce_queues
    }

    pub(crate) fn refuses_write_zeroes(&self) -> bool {
        self.0.shared.refusals.has(Feature::WriteZeroes)
    }

    /// Returns a queue pair for the calling thread, without waiting for the drive.
    pub fn queue_pair(&self) -> Result<QueuePair<T::Queue>, Error> {
        QueuePair::new(self.0.shared.clone())
    }

    /// Calls `work` with the transport, unless the controller has failed.
    pub fn with_transport<R>(
        &self,
        work: impl FnOnce(&mut T) -> Result<R, Error>,
    ) -> Result<R, Error> {
        self.0.transport.lock().unwrap().as_mut().map_or_else(|| Err(self.0.failure()), work)
    }

    /// Fails if the controller has failed, or is about to.
    pub fn check(&self) -> Result<(), Error> {
        self.with_transport(T::check).inspect_err(|_| self.0.shared.monitor_signal.signal())
    }

    pub fn health(&self) -> Result<Health, Error> {
        self.with_transport(Health::read).inspect_err(|error| {
            if !matches!(error, Error::Refused { .. }) {
                self.0.shared.request_reset();
            }
        })
    }

    /// Resets the drive. Requests wait meanwhile, and those that were in flight are sent again.
    pub fn reset(&self) -> Result<(), Error> {
        self.0.reset()
    }

    /// Tells the drive to save its cache, and releases it. Later requests fail.
    pub fn shut_down(&self) -> Result<(), Error> {
        self.0.end("it was detached")
    }
}

impl<T: Transport> Drop for Controller<T> {
    fn drop(&mut self) {
        if let Err(error) = self.shut_down() {
            tracing::error!("{}: {error}", self.name());
        }
    }
}

impl<T: Transport> Inner<T> {
    fn failure(&self) -> Error {
        match self.shared.state() {
            State::Failed(reason) => Error::Failed(reason),
            _ => unreachable!("the state is failed before the transport's lock is released"),
        }
    }

    fn reset(&self) -> Result<(), Error> {
        let mut held = self.transport.lock().unwrap();
        let Some(transport) = &mut *held else { return Err(self.failure()) };
        let old = self.shared.reclaim_queues();
        self.shared.wants_reset.store(false, Ordering::Release);
        self.shared.resets.add(1);
        // Only a shutdown that the drive has confirmed shows that its cache is safe.
        if self.shared.identity.has_cache && transport.shut_down().is_err() {
            self.shared.cache_losses.record();
            tracing::error!(
                "{}: the drive may have lost its cache, so the next flush of each disk fails",
                self.name
            );
        }
        let (name, shared) = (&self.name, &self.shared);
        let accept = |Started { identity, queues, .. }: &Started<T::Queue>| {
            self.condition.lock().unwrap().compare_namespaces(name, &shared.identity, identity);
            let is_same =
                identity.covers(&shared.identity) && queues[0].capacity() == shared.capacity;
            if is_same { Ok(()) } else { Err(Error::Changed) }
        };
        let error = match start(name, transport, old.len() as u16, &shared.options, accept) {
            Ok(started) => {
                shared.publish_queues(started.queues);
                tracing::warn!("{name}: the drive was reset");
                return Ok(());
            }
            Err(error) => error,
        };
        tracing::error!("{}: {error}; its disks now fail every request", self.name);
        self.release(&mut held, old, &error.to_string());
        Err(error)
    }

    fn end(&self, reason: &str) -> Result<(), Error> {
        let mut held = self.transport.lock().unwrap();
        let Some(transport) = &mut *held else { return Ok(()) };
        let queues = self.shared.reclaim_queues();
        let saved = transport.shut_down();
        self.release(&mut held, queues, reason);
        saved
    }

    /// The order matters: the drive stops, its queues are freed, and only then do requests fail and
    /// give up their buffers.
    fn release(&self, transport: &mut Option<T>, queues: Vec<T::Queue>, reason: &str) {
        transport.iter_mut().for_each(T::halt);
        drop((queues, transport.take()));
        self.shared.fail(reason.into());
        self.shared.monitor_signal.signal();
    }

    /// Follows the drive's event if it has one, and otherwise reads its health log if that is due.
    fn update_condition(&self, transport: &mut T, read_at: &mut Instant) -> Result<(), Error> {
        let (event, identity) = (transport.take_event(), &self.shared.identity);
        let has_media_error = self.shared.has_media_error.swap(false, Ordering::Relaxed);
        if event.is_none() && !has_media_error && read_at.elapsed() < HEALTH_PERIOD {
            return Ok(());
        }
        *read_at = Instant::now();
        let mut condition = self.condition.lock().unwrap().clone();
        let result = match event {
            Some(event) => condition.follow_event(&self.name, transport, identity, event),
            None => condition.read_log(&self.name, transport),
        };
        *self.condition.lock().unwrap() = condition;
        result
    }

    /// The monitor thread. It resets or releases the drive when a queue pair or the kernel reports
    /// trouble, keeps its condition current, and ends once the controller has failed.
    fn watch(&self, unplugged: &OwnedFd) {
        let (monitor_signal, mut read_at) = (&self.shared.monitor_signal, Instant::now());
        loop {
            let mut fds =
                [PollFd::new(unplugged, PollFlags::IN), PollFd::new(monitor_signal, PollFlags::IN)];
            let _ = poll(&mut fds, Some(&EVENT_PERIOD));
            let [is_unplugged, is_signalled] = fds.map(|fd| !fd.revents().is_empty());
            let check = |transport: &mut T| {
                if is_signalled {
                    let _ = rustix::io::read(monitor_signal, &mut [0; 8]);
                    transport.check()?;
                }
                if is_unplugged {
                    return Err(Error::Removed);
                }
                let wants_reset = self.shared.wants_reset.load(Ordering::Acquire);
                if !wants_reset {
                    self.update_condition(transport, &mut read_at)?;
                }
                Ok(wants_reset)
            };
            let Some(checked) = self.transport.lock().unwrap().as_mut().map(check) else { return };
            // Errors are logged where they happen. After one, the next iteration ends the loop.
            let why = match checked {
                Ok(false) => continue,
                Ok(true) => "a command timed out or was answered wrongly".into(),
                Err(error) if is_unplugged || matches!(error, Error::Removed) => {
                    let reason = Error::Removed.to_string();
                    tracing::error!("{}: {reason}; its disks now fail every request", self.name);
                    let _ = self.end(&reason);
                    continue;
                }
                Err(error) => {
                    self.shared.crashes.add(1);
                    error.to_string()
                }
            };
            tracing::error!("{}: {why}", self.name);
            let _ = self.reset();
        }
    }
}
