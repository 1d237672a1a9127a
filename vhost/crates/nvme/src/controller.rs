//! A local drive's life cycle: start, reset, removal and shutdown. All of it may block, so none of
//! it runs on a reactor.

use crate::shared::{SharedState, ZEROES_BYTES};
use crate::transport::TransportQueue;
use crate::{Error, Health, Identity, Pcie, QueuePair, SharedOptions, State, Stats, Transport};
use dma::Buffer;
use rustix::event::{PollFd, PollFlags, poll};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

const RESET_ATTEMPTS: usize = 3;
const RESET_PAUSE: Duration = Duration::from_millis(200);

/// A drive on this host. Dropping it shuts the drive down.
pub struct Controller<T: Transport = Pcie>(Arc<Inner<T>>);

struct Inner<T: Transport> {
    name: String,
    shared: Arc<SharedState<T::Queue>>,
    /// The lock is held throughout each use. It is `None` once the controller has failed, which
    /// releases the device.
    transport: Mutex<Option<T>>,
}

/// Starts the drive and makes `count` queue pairs. After an error the drive is halted.
fn start<T: Transport>(
    transport: &mut T,
    count: u16,
    options: &SharedOptions,
) -> Result<(Identity, Vec<T::Queue>), Error> {
    let mut queues = Vec::new();
    let mut attempt = || {
        transport.start()?;
        let identity = Identity::read(transport)?;
        transport.request_queues(count)?;
        for id in 1..=count {
            queues.push(transport.connect(id, &identity, &options.get())?);
        }
        Ok::<_, Error>(identity)
    };
    let identity = attempt().inspect_err(|_| transport.halt())?;
    Ok((identity, queues))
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
        let zeroes = Buffer::zeroed(ZEROES_BYTES)?;
        zeroes.expose()?;
        let unplugged = transport.unplugged().try_clone_to_owned()?;
        let (identity, queues) = start(&mut transport, threads, &options)?;
        let shared =
            Arc::new(SharedState::new(identity, options, zeroes, queues[0].capacity(), queues)?);
        let core =
            Arc::new(Inner { name: name.into(), shared, transport: Mutex::new(Some(transport)) });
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
        let mut attempt = || {
            let (identity, queues) = start(transport, old.len() as u16, &self.shared.options)?;
            if identity.covers(&self.shared.identity)
                && queues[0].capacity() == self.shared.capacity
            {
                return Ok(queues);
            }
            transport.halt();
            Err(Error::Changed)
        };
        let mut attempts = 0;
        let error = loop {
            attempts += 1;
            match attempt() {
                Ok(queues) => {
                    self.shared.publish_queues(queues);
                    tracing::warn!("{}: the drive was reset", self.name);
                    return Ok(());
                }
                Err(error) if attempts == RESET_ATTEMPTS || matches!(error, Error::Removed) => {
                    break error;
                }
                Err(_) => std::thread::sleep(RESET_PAUSE),
            }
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

    /// The monitor thread. It resets or releases the drive when a queue pair or the kernel reports
    /// trouble, and ends once the controller has failed.
    fn watch(&self, unplugged: &OwnedFd) {
        let monitor_signal = &self.shared.monitor_signal;
        loop {
            let mut fds =
                [PollFd::new(unplugged, PollFlags::IN), PollFd::new(monitor_signal, PollFlags::IN)];
            let _ = poll(&mut fds, None);
            let _ = rustix::io::read(monitor_signal, &mut [0; 8]);
            let Some(checked) = self.transport.lock().unwrap().as_mut().map(T::check) else {
                return;
            };
            // Errors are logged where they happen. After one, the next iteration ends the loop.
            if !fds[0].revents().is_empty() || matches!(checked, Err(Error::Removed)) {
                tracing::error!(
                    "{}: {}; its disks now fail every request",
                    self.name,
                    Error::Removed
                );
                let _ = self.end(&Error::Removed.to_string());
            } else if checked.is_err() || self.shared.wants_reset.load(Ordering::Acquire) {
                self.shared.crashes.add(checked.is_err().into());
                let why = checked
                    .err()
                    .map_or("a command timed out or was answered wrongly".into(), |it| {
                        it.to_string()
                    });
                tracing::error!("{}: {why}", self.name);
                let _ = self.reset();
            }
        }
    }
}
