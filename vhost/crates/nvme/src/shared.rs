//! The state that a controller shares with its queue pairs, which run on other threads.
//!
//! Each transport queue has one owner at a time. To reset the drive, the controller reclaims all of
//! them from the queue pairs, and afterwards it publishes new ones.

use crate::cache_losses::CacheLosses;
use crate::refusals::Refusals;
use crate::{Identity, SharedOptions};
use dma::Buffer;
use reactor::EventFd;
use serde::Serialize;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex};

/// The size of the buffer of zeroes, which is a multiple of every block size.
pub(crate) const ZEROES_BYTES: usize = 128 << 10;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum State {
    Enabled,
    /// Requests wait until the reset is over.
    Resetting,
    /// Requests fail until a path to the remote drive is up again.
    Unreachable,
    /// Requests fail, for the reason given. This state is final, since the drive may have lost its
    /// cache.
    Failed(String),
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Stats {
    pub commands: u64,
    /// Requests that took more than one command.
    pub split_requests: u64,
    /// Commands whose data was copied, because the drive could not reach it in place.
    pub bounced_commands: u64,
    pub retries: u64,
    pub timeouts: u64,
    pub resets: u64,
}

/// One queue pair's counters, aligned so that they share no cache line with another's.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Counters {
    pub commands: Counter,
    pub split_requests: Counter,
    pub bounced_commands: Counter,
    pub retries: Counter,
    pub timeouts: Counter,
}

/// A counter that only one thread writes, so it needs no atomic addition.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, count: u64) {
        self.0.store(self.get() + count, Ordering::Relaxed);
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// The place of one queue pair in the registry.
struct QueueSlot<Q> {
    /// `None` while the queue pair has borrowed it, and during a reset.
    queue: Option<Q>,
    is_borrowed: bool,
    /// Wakes the queue pair that is registered in this slot, if there is one.
    state_signal: Option<Arc<EventFd>>,
}

struct Registry<Q> {
    state: State,
    slots: Vec<QueueSlot<Q>>,
}

pub(crate) struct SharedState<Q> {
    pub identity: Identity,
    pub options: SharedOptions,
    /// The data to write for a drive that lacks the Write Zeroes command.
    pub zeroes: Buffer,
    /// How many commands each transport queue can have in flight.
    pub capacity: u16,
    pub counters: Vec<Counters>,
    pub resets: Counter,
    pub crashes: Counter,
    pub cache_losses: CacheLosses,
    pub refusals: Refusals,
    /// Whether a command has met a media error since the health log was last read.
    pub has_media_error: AtomicBool,
    /// Wakes the controller's monitor thread, which then checks the drive.
    pub monitor_signal: EventFd,
    pub wants_reset: AtomicBool,
    /// Increases with each change of state, so a queue pair can notice one without taking the lock.
    epoch: AtomicU64,
    registry: Mutex<Registry<Q>>,
    returned: Condvar,
}

impl<Q> SharedState<Q> {
    pub fn new(
        identity: Identity,
        options: SharedOptions,
        zeroes: Buffer,
        capacity: u16,
        queues: Vec<Q>,
    ) -> io::Result<Self> {
        let slots: Vec<_> = queues
            .into_iter()
            .map(|queue| QueueSlot { queue: Some(queue), is_borrowed: false, state_signal: None })
            .collect();
        Ok(Self {
            identity,
            options,
            zeroes,
            capacity,
            counters: slots.iter().map(|_| Counters::default()).collect(),
            resets: Counter::default(),
            crashes: Counter::default(),
            cache_losses: CacheLosses::default(),
            refusals: Refusals::default(),
            has_media_error: false.into(),
            monitor_signal: EventFd::new()?,
            wants_reset: false.into(),
            epoch: 1.into(),
            registry: Mutex::new(Registry { state: State::Enabled, slots }),
            returned: Condvar::new(),
        })
    }

    #[inline]
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Relaxed)
    }

    pub fn state(&self) -> State {
        self.registry.lock().unwrap().state.clone()
    }

    pub fn stats(&self) -> Stats {
        let sum =
            |pick: fn(&Counters) -> &Counter| self.counters.iter().map(|it| pick(it).get()).sum();
        Stats {
            commands: sum(|it| &it.commands),
            split_requests: sum(|it| &it.split_requests),
            bounced_commands: sum(|it| &it.bounced_commands),
            retries: sum(|it| &it.retries),
            timeouts: sum(|it| &it.timeouts),
            resets: self.resets.get(),
        }
    }

    pub fn request_reset(&self) {
        self.wants_reset.store(true, Ordering::Release);
        self.monitor_signal.signal();
    }

    fn set_state(&self, registry: &mut Registry<Q>, state: State) {
        registry.state = state;
        self.epoch.fetch_add(1, Ordering::Relaxed);
        registry.slots.iter().flat_map(|slot| &slot.state_signal).for_each(|it| it.signal());
    }

    /// Waits until every queue pair has returned its transport queue. The drive may still be using
    /// the queues' memory.
    pub fn reclaim_queues(&self) -> Vec<Q> {
        let mut registry = self.registry.lock().unwrap();
        self.set_state(&mut registry, State::Resetting);
        let any_borrowed =
            |registry: &mut Registry<Q>| registry.slots.iter().any(|slot| slot.is_borrowed);
        let mut registry = self.returned.wait_while(registry, any_borrowed).unwrap();
        registry.slots.iter_mut().filter_map(|slot| slot.queue.take()).collect()
    }

    pub fn publish_queues(&self, queues: Vec<Q>) {
        let mut registry = self.registry.lock().unwrap();
        registry.slots.iter_mut().zip(queues).for_each(|(slot, queue)| slot.queue = Some(queue));
        self.set_state(&mut registry, State::Enabled);
    }

    /// Makes all requests fail. The drive must be halted first, because their buffers will be
    /// reused.
    pub fn fail(&self, reason: String) {
        self.set_state(&mut self.registry.lock().unwrap(), State::Failed(reason));
    }

    /// Makes requests fail until new queues are published. As for `fail`, the old queues must be
    /// gone.
    pub fn mark_unreachable(&self) {
        self.set_state(&mut self.registry.lock().unwrap(), State::Unreachable);
    }

    /// Returns the index of a free slot, which is now the caller's.
    pub fn register(&self, state_signal: Arc<EventFd>) -> Option<usize> {
        let slots = &mut self.registry.lock().unwrap().slots;
        let index = slots.iter().position(|slot| slot.state_signal.is_none())?;
        slots[index].state_signal = Some(state_signal);
        Some(index)
    }

    /// Lends the transport queue to a queue pair if the controller is enabled, and otherwise takes
    /// it back. Returns the epoch, and whether requests must fail.
    pub fn sync_queue(&self, index: usize, queue: &mut Option<Q>, leaving: bool) -> (u64, bool) {
        let Registry { state, slots } = &mut *self.registry.lock().unwrap();
        let slot = &mut slots[index];
        let existing = queue.take().or(slot.queue.take());
        if *state == State::Enabled && !leaving {
            *queue = existing;
        } else {
            slot.queue = existing;
        }
        slot.is_borrowed = queue.is_some();
        slot.state_signal.take_if(|_| leaving);
        self.returned.notify_all();
        (self.epoch(), matches!(state, State::Unreachable | State::Failed(_)))
    }
}
