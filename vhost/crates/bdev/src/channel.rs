//! The user's side of the I/O path. Every request is checked here against its own bdev before
//! its offset is mapped, so none can reach a neighbour's blocks.

use crate::inbox::Inbox;
use crate::stats::{Meter, Run};
use crate::{Bdev, Error, Io, IoList, Op, Route, Status};
use reactor::{Ticks, Waker};
use std::rc::Rc;
use std::sync::Arc;

/// One poller's way to one bdev.
pub struct Channel {
    route: Route,
    batch: IoList,
    inbox: Rc<Inbox>,
    in_flight: usize,
    size_bytes: u64,
    block_mask: u64,
    read_only: bool,
    meter: Meter,
}

impl Channel {
    /// Call it on a reactor. `waker` is woken when a request completes.
    pub fn open(bdev: &Arc<Bdev>, read_only: bool, waker: &Waker) -> Result<Self, Error> {
        Ok(Self {
            route: bdev.route()?,
            batch: IoList::default(),
            inbox: Inbox::new(waker),
            in_flight: 0,
            size_bytes: bdev.size_bytes(),
            block_mask: u64::from(bdev.block_bytes()) - 1,
            read_only: read_only || bdev.read_only(),
            meter: Meter::new(bdev),
        })
    }

    /// Leaves the channel's requests out of the statistics, for parts of requests that are in them.
    pub fn uncounted(mut self) -> Self {
        self.meter.retire();
        self
    }

    /// A bdev may grow under a channel, but it shrinks only while nobody uses it.
    #[inline]
    fn reaches(&mut self, end_bytes: u64) -> bool {
        end_bytes <= self.size_bytes || {
            self.size_bytes = self.meter.bdev().size_bytes();
            end_bytes <= self.size_bytes
        }
    }

    /// Adds a request to the batch. A bad one completes with its error and goes no further.
    #[inline]
    pub fn push(&mut self, mut io: Io, now: Ticks) {
        io.stamp(Rc::as_ptr(&self.inbox), now);
        self.in_flight += 1;
        let (offset, len) = (io.offset_bytes(), io.len_bytes());
        // An end that wraps or an empty range is not above the offset.
        let end = offset.wrapping_add(len);
        if (offset | len) & self.block_mask != 0
            || end <= offset
            || end > self.size_bytes
            || self.read_only && io.op() != Op::Read
        {
            return self.push_unusual(io);
        }
        self.route.map(&mut io);
        self.batch.push(io);
    }

    #[cold]
    #[inline(never)]
    fn push_unusual(&mut self, mut io: Io) {
        let (offset, len) = (io.offset_bytes(), io.len_bytes());
        if (offset | len) & self.block_mask != 0 || !self.reaches(offset.saturating_add(len)) {
            io.complete(Status::OutOfRange);
        } else if self.read_only && io.op().modifies() {
            io.complete(Status::ReadOnly);
        } else if len == 0 && io.op() != Op::Flush {
            io.complete(Status::Ok);
        } else {
            self.route.map(&mut io);
            self.batch.push(io);
        }
    }

    /// Whether every request has been reaped.
    pub fn is_idle(&self) -> bool {
        self.in_flight == 0
    }

    /// Hands the batch to the device.
    #[inline]
    pub fn submit(&mut self) {
        if !self.batch.is_empty() {
            self.route.queue.submit(self.batch.drain());
        }
    }

    /// Passes each completed request to `finish`.
    #[inline]
    pub fn reap(&mut self, now: Ticks, mut finish: impl FnMut(Io)) {
        let mut run = Run::EMPTY;
        for io in self.inbox.take() {
            self.in_flight -= 1;
            self.meter.record(&mut run, &io, now);
            finish(io);
        }
        self.meter.count(run, now);
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if self.in_flight > 0 {
            // Those requests point at the inbox.
            std::mem::forget(self.inbox.clone());
            assert!(std::thread::panicking(), "a channel was dropped with requests out");
        }
    }
}
