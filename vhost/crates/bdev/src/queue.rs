//! The device side of the I/O path: one queue for each device and reactor.

use crate::{IoList, Op};
use reactor::{Poll, Poller, Ticks, Waker};
use std::cell::RefCell;
use std::rc::{Rc, Weak};

pub trait Queue {
    /// Takes requests whose ranges are checked and not empty, and completes each of them, now or
    /// later. It never refuses one: what the device has no room for waits in a list.
    fn submit(&self, batch: IoList);

    /// Whether it looks offsets up in a map that is too large for the cache.
    fn has_large_map(&self) -> bool {
        false
    }

    /// Starts loading that map's entry for a request that is about to come. Any offset is allowed.
    fn prefetch_entry(&self, _offset_bytes: u64, _op: Op) {}
}

/// A queue with a poller of its own. A volume's `accept` passes requests on at once. A device's
/// tells the device only when it is next polled, so that all the guests on a reactor share one
/// doorbell or system call.
pub trait Engine: Poller + 'static {
    /// Returns whether there is now something to poll for.
    fn accept(&mut self, batch: IoList) -> bool;

    /// See [`Queue::has_large_map`].
    fn has_large_map(&self) -> bool {
        false
    }

    /// See [`Queue::prefetch_entry`].
    fn prefetch_entry(&self, _offset_bytes: u64, _op: Op) {}
}

/// Runs an engine on this reactor for as long as the returned queue is used.
pub fn polled<E: Engine>(waker: Waker, engine: E) -> Rc<dyn Queue> {
    let queue = Rc::new(Polled { engine: RefCell::new(engine), waker });
    reactor::spawn(&queue.waker, Driver(Rc::downgrade(&queue)));
    queue
}

struct Polled<E> {
    engine: RefCell<E>,
    waker: Waker,
}

impl<E: Engine> Queue for Polled<E> {
    fn submit(&self, batch: IoList) {
        if self.engine.borrow_mut().accept(batch) {
            self.waker.wake();
        }
    }

    fn has_large_map(&self) -> bool {
        self.engine.borrow().has_large_map()
    }

    fn prefetch_entry(&self, offset_bytes: u64, op: Op) {
        self.engine.borrow().prefetch_entry(offset_bytes, op);
    }
}

impl<E> Drop for Polled<E> {
    fn drop(&mut self) {
        // The driver is polled once more, sees that the queue is gone, and ends.
        self.waker.wake();
    }
}

/// The poller of a queue. It does not keep the queue open.
struct Driver<E>(Weak<Polled<E>>);

impl<E: Engine> Poller for Driver<E> {
    fn poll(&mut self, now: Ticks) -> Poll {
        self.0.upgrade().map_or(Poll::Finished, |queue| queue.engine.borrow_mut().poll(now))
    }

    fn sleep(&mut self) -> bool {
        self.0.upgrade().is_some_and(|queue| queue.engine.borrow_mut().sleep())
    }

    fn wake(&mut self) {
        if let Some(queue) = self.0.upgrade() {
            queue.engine.borrow_mut().wake();
        }
    }

    fn is_helper(&self) -> bool {
        true
    }
}
