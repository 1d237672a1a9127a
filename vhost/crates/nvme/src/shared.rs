//! Where a controller and its queue pairs meet. A wire has one holder at a time: to reset the
//! drive the controller calls all wires in, and afterwards it puts new ones out.

use crate::cache_losses::CacheLosses;
use crate::{Identity, SharedOptions};
use dma::Buffer;
use reactor::Signal;
use serde::Serialize;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex};

/// A multiple of every block size.
pub(crate) const ZEROES_BYTES: usize = 128 << 10;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum State {
    Enabled,
    /// Requests wait.
    Resetting,
    /// Requests fail until a remote drive is back.
    Unreachable,
    /// Requests fail, for this reason. It is final, since the drive may have lost its cache.
    Failed(String),
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Stats {
    pub commands: u64,
    /// Requests that took more than one command.
    pub split_requests: u64,
    /// Commands whose data was copied, since the drive could not reach it as it lay.
    pub bounced_commands: u64,
    pub retries: u64,
    pub timeouts: u64,
    pub resets: u64,
}

/// One queue pair's figures, on cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Counters {
    pub commands: Counter,
    pub split_requests: Counter,
    pub bounced_commands: Counter,
    pub retries: Counter,
    pub timeouts: Counter,
}

/// It has one writer.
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

struct QueueSlot<Q> {
    /// `None` while the queue pair has it, and between two sets of wires.
    queue: Option<Q>,
    is_borrowed: bool,
    /// Wakes the queue pair that has the seat.
    state_signal: Option<Arc<Signal>>,
}

struct Registry<Q> {
    state: State,
    slots: Vec<QueueSlot<Q>>,
}

pub(crate) struct SharedState<Q> {
    pub identity: Identity,
    pub options: SharedOptions,
    /// For drives that lack write-zeroes.
    pub zeroes: Buffer,
    pub capacity: u16,
    pub counters: Vec<Counters>,
    pub resets: Counter,
    pub crashes: Counter,
    pub cache_losses: CacheLosses,
    /// Has the controller's watcher look at the drive.
    pub monitor_signal: Signal,
    pub wants_reset: AtomicBool,
    /// Grows with each change of state.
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
            monitor_signal: Signal::new()?,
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
        registry
            .slots
            .iter()
            .flat_map(|slot| &slot.state_signal)
            .for_each(|state_signal| state_signal.signal());
    }

    /// Waits for all wires. The drive may still use their memory.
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

    /// The drive must be halted: the memory of its requests goes back to their makers.
    pub fn fail(&self, reason: String) {
        self.set_state(&mut self.registry.lock().unwrap(), State::Failed(reason));
    }

    /// The wires must be gone, as for `fail`.
    pub fn mark_unreachable(&self) {
        self.set_state(&mut self.registry.lock().unwrap(), State::Unreachable);
    }

    pub fn register(&self, state_signal: Arc<Signal>) -> Option<usize> {
        let slots = &mut self.registry.lock().unwrap().slots;
        let index = slots.iter().position(|slot| slot.state_signal.is_none())?;
        slots[index].state_signal = Some(state_signal);
        Some(index)
    }

    /// Brings a queue pair's `queue` in line with the state. Returns the epoch, and whether
    /// requests are to fail.
    pub fn sync_queue(&self, index: usize, queue: &mut Option<Q>, leaving: bool) -> (u64, bool) {
        let Registry { state, slots } = &mut *self.registry.lock().unwrap();
        let slot = &mut slots[index];
        let either = queue.take().or(slot.queue.take());
        *(if *state == State::Enabled && !leaving { &mut *queue } else { &mut slot.queue }) =
            either;
        slot.is_borrowed = queue.is_some();
        slot.state_signal.take_if(|_| leaving);
        self.returned.notify_all();
        (self.epoch(), matches!(state, State::Unreachable | State::Failed(_)))
    }
}
