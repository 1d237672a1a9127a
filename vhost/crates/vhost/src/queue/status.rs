//! The state that a worker shares with its control thread: an order going one way, and figures
//! coming back. The worker reads one byte of it on each poll.

use reactor::TaskId;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};

/// Which requests a stopping queue completes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Drain {
    /// Those that were fetched, by this process or by one that crashed. Writes that wait for space
    /// go back into the ring.
    InFlight,
    /// Those, and also the ones that are in the ring now. A write that would wait for space is
    /// answered so that the guest sends it again.
    Available,
}

/// A reason for the worker to leave its fast path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    /// Stop with [`Drain::InFlight`].
    StopAfterInFlight = 1,
    /// Stop with [`Drain::Available`].
    StopAfterAvailable,
    /// Like `StopAfterInFlight`, but requests that a rate limit delays are not started early.
    Pause,
    /// Cancel a pause. The worker confirms that by sending `None` in place of an outcome.
    Resume,
    /// Retry the writes that wait for space. The worker gives this order to itself, so that the
    /// fast path needs no second check.
    RetryHeld,
}

const NO_ORDER: u8 = 0;

impl Order {
    pub fn from_code(code: u8) -> Self {
        use Order::*;
        let all = [StopAfterInFlight, StopAfterAvailable, Pause, Resume, RetryHeld];
        all.into_iter().find(|&order| order as u8 == code).expect("only orders are stored")
    }
}

/// It is aligned so that it shares no cache line with anything else.
#[derive(Default)]
#[repr(align(128))]
pub struct QueueStatus {
    order: AtomicU8,
    pub(super) failed: AtomicBool,
    pub(super) in_flight: AtomicUsize,
    pub(super) core_and_task: OnceLock<(usize, TaskId)>,
}

impl QueueStatus {
    pub fn in_flight(&self) -> usize {
        self.in_flight.load(Relaxed)
    }

    /// The worker's core and task, once it has started.
    pub fn core_and_task(&self) -> Option<(usize, TaskId)> {
        self.core_and_task.get().copied()
    }

    /// The code of the current order, for [`Order::from_code`].
    #[inline]
    pub(super) fn order_code(&self) -> Option<u8> {
        Some(self.order.load(Acquire)).filter(|&code| code != NO_ORDER)
    }

    pub(super) fn set_order(&self, order: Order) {
        self.order.store(order as u8, Release);
    }

    pub(super) fn clear_order(&self) {
        self.order.store(NO_ORDER, Relaxed);
    }

    /// Sets or clears [`Order::RetryHeld`]. Any other order stays, and causes retries too.
    pub(super) fn set_has_held_writes(&self, has_any: bool) {
        let retry = Order::RetryHeld as u8;
        let (from, to) = if has_any { (NO_ORDER, retry) } else { (retry, NO_ORDER) };
        let _ = self.order.compare_exchange(from, to, Relaxed, Relaxed);
    }
}
