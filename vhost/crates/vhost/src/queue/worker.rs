//! The poller of one request queue. Each poll fetches and submits a batch of requests, and returns
//! those that have completed to the guest.
//!
//! The worker also carries out orders to stop. It ends only when no request is in flight.

use super::StartError;
use super::io_path::IoPath;
use super::protocol::Protocol;
use super::running::{ControlLink, Outcome, Setup};
use super::status::Order;
use crate::Disk;
use bdev::Channel;
use reactor::{Poll, Poller, TaskId, Ticks, Waker};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use virtqueue::Error;

pub struct Worker<P: Protocol> {
    /// `None` once the worker has finished.
    path: Option<IoPath<P>>,
    /// How many more requests to fetch before stopping. `None` unless the worker is stopping.
    quota: Option<usize>,
    /// Why the ring cannot be served any more.
    fault: Option<Error>,
    link: ControlLink,
}

impl<P: Protocol> Poller for Worker<P> {
    fn poll(&mut self, now: Ticks) -> Poll {
        if let Some(code) = self.link.status.order_code() {
            self.handle_order(code, now);
        }
        let path = self.path.as_mut().expect("not polled once finished");
        let fetched = match self.quota {
            Some(0) => Ok(0),
            quota => path.fetch_and_submit(quota.unwrap_or(usize::MAX), now),
        };
        if path.protocol.has_deferred_work() {
            path.poll_deferred(now);
        }
        let busy = path.complete(now) || fetched != Ok(0);
        let in_flight = path.pool.in_flight();
        if busy {
            self.link.status.in_flight.store(in_flight, Ordering::Relaxed);
        }
        let fetched = if path.interrupts.take_blocked() { Err(Error::CallBlocks) } else { fetched };
        match (fetched, &mut self.quota) {
            (Err(fault), _) => self.fail(fault),
            (Ok(_), None) => {}
            // Nothing was fetched, so either the quota is used up or the guest withdrew requests.
            (Ok(_), Some(_)) if !busy && in_flight == 0 => return self.finish(),
            (Ok(count), Some(quota)) => *quota -= count,
        }
        Poll::busy_if(busy)
    }

    fn prefetch(&self, step: usize) -> bool {
        self.path.as_ref().is_some_and(|path| path.prefetch(step))
    }

    fn sleep(&mut self) -> bool {
        let path = self.path.as_mut().expect("not polled once finished");
        if path.interrupts.is_pending() {
            return false;
        }
        if self.quota.is_some() || path.pool.available() == 0 {
            // Only a completion can bring more work, and a completion wakes the worker.
            return true;
        }
        let may_sleep = path.kick.is_some() && path.ring.enable_kicks();
        if !may_sleep {
            path.ring.disable_kicks();
        }
        may_sleep
    }

    fn wake(&mut self) {
        self.path.as_mut().expect("not polled once finished").ring.disable_kicks();
    }
}

impl<P: Protocol> Worker<P> {
    /// Starts serving a queue on the calling reactor, without waiting for a kick.
    pub(super) fn spawn<'a>(
        protocol: impl FnOnce(TaskId) -> P,
        disks: impl IntoIterator<Item = &'a Arc<Disk>>,
        setup: Setup,
        link: ControlLink,
    ) -> Result<TaskId, StartError> {
        let waker = Waker::new();
        let path = IoPath::open(protocol, disks, setup, link.status.clone(), &waker)?;
        reactor::spawn(&waker, Self { path: Some(path), quota: None, fault: None, link });
        Ok(waker.id())
    }

    /// Runs on each poll while there is an order. It also retries the writes that wait for space.
    #[cold]
    #[inline(never)]
    fn handle_order(&mut self, code: u8, now: Ticks) {
        let order = Order::from_code(code);
        match order {
            Order::RetryHeld => {}
            Order::Resume => self.resume(),
            Order::StopAfterInFlight | Order::StopAfterAvailable | Order::Pause => {
                self.begin_stop(order);
            }
        }
        let path = self.path.as_mut().expect("not polled once finished");
        let drains_ring = order == Order::StopAfterAvailable;
        path.held.writes.note_answers(&path.pool);
        if drains_ring {
            path.held.writes.withdraw();
        }
        let may_retry = self.fault.is_none() && (self.quota.is_none() || drains_ring);
        let retried = if may_retry { path.retry_held(now) } else { Ok(()) };
        path.held.update_status();
        self.link.status.in_flight.store(path.pool.in_flight(), Ordering::Relaxed);
        if let Err(fault) = retried {
            self.fail(fault);
        }
    }

    fn begin_stop(&mut self, order: Order) {
        let path = self.path.as_mut().expect("not polled once finished");
        if order != Order::Pause {
            path.channels.iter_mut().for_each(Channel::hurry);
        }
        self.quota.get_or_insert_with(|| match order {
            Order::StopAfterAvailable => path.ring.pending().into(),
            _ => path.ring.unfinished(),
        });
    }

    fn resume(&mut self) {
        // A queue with a broken ring keeps stopping.
        self.quota = self.fault.map(|_| 0);
        self.link.status.clear_order();
        let _ = self.link.outcome.send(None);
    }

    #[cold]
    fn fail(&mut self, fault: Error) {
        (self.fault, self.quota) = (Some(fault), Some(0));
        self.link.status.failed.store(true, Ordering::Release);
        self.link.on_fault.signal();
    }

    #[cold]
    fn finish(&mut self) -> Poll {
        let mut path = self.path.take().expect("not polled once finished");
        path.held.writes.note_answers(&path.pool);
        let (heads, wait_times) = path.held.writes.give_up();
        path.ring.put_back(&heads);
        // Whoever serves the ring next may rely on kicks.
        path.ring.enable_kicks();
        let base = path.ring.base();
        // Drop our references to memory and devices before reporting, so that the control thread
        // holds the last ones and the slow freeing happens there.
        drop(path);
        let _ = self.link.outcome.send(Some(Outcome { base, fault: self.fault, wait_times }));
        Poll::Finished
    }
}
