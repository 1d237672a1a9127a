//! Lets a queue that passes requests on, and never sees them complete, take part in a quiesce.
//!
//! Each request is pointed at a counting inbox, which it passes on its way back to its channel.

use super::Ack;
use crate::Io;
use crate::inbox::CompletionCounter;
use reactor::Waker;

/// Idle counters are kept up to this many, so that channels which take turns allocate nothing.
const MAX_IDLE_COUNTERS: usize = 256;

/// Counts the requests that a queue has passed on.
pub struct InFlight {
    /// One for each channel that has sent requests since the last drain, the latest first.
    counters: Vec<CompletionCounter>,
    /// Those that a drain waits for. No request is added to them.
    draining: Vec<(CompletionCounter, Vec<Ack>)>,
    waker: Waker,
}

impl InFlight {
    /// `waker` is woken when it is time to call [`poll`](Self::poll).
    pub fn new(waker: &Waker) -> Self {
        Self { counters: Vec::new(), draining: Vec::new(), waker: waker.clone() }
    }

    #[inline]
    pub fn add(&mut self, io: &mut Io) {
        if !self.counters.first().is_some_and(|counter| counter.attach(io)) {
            self.add_from_other_channel(io);
        }
    }

    #[cold]
    fn add_from_other_channel(&mut self, io: &mut Io) {
        let counters = &mut self.counters;
        let index = counters.iter().position(|counter| counter.attach(io)).unwrap_or_else(|| {
            if counters.len() >= MAX_IDLE_COUNTERS {
                counters.retain(|counter| !counter.is_idle());
            }
            let counter = CompletionCounter::new(io, &self.waker);
            counter.attach(io);
            counters.push(counter);
            counters.len() - 1
        });
        counters.swap(0, index);
    }

    /// The fast path: the counter of the channel that the last [`add`](Self::add) was from.
    #[inline]
    pub fn latest(&self) -> Option<&CompletionCounter> {
        self.counters.first()
    }

    /// Makes [`latest`](Self::latest) give `None` until the next [`add`](Self::add).
    pub fn forget_latest(&mut self) {
        self.retire_busy();
        self.counters.clear();
    }

    fn retire_busy(&mut self) {
        let busy = self.counters.extract_if(.., |counter| !counter.is_idle());
        self.draining.extend(busy.inspect(CompletionCounter::watch).map(|it| (it, Vec::new())));
    }

    /// Keeps copies of `acks` until the requests that are in flight now have completed.
    pub fn drain(&mut self, acks: &[Ack]) {
        if acks.is_empty() {
            return;
        }
        self.retire_busy();
        self.draining.iter_mut().for_each(|(_, kept)| kept.extend_from_slice(acks));
    }

    /// Drops the acks whose requests have completed.
    #[inline]
    pub fn poll(&mut self) {
        self.draining.retain(|(counter, _)| !counter.is_idle());
    }
}
