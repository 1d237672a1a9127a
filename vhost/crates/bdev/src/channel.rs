//! The user's side of the I/O path. Every request is checked here against its own bdev before
//! its offset is mapped, so none can reach a neighbour's blocks.

use crate::inbox::Inbox;
use crate::stats::{Meter, Run};
use crate::throttle::Throttle;
use crate::{Bdev, Error, Io, IoList, Op, Route, Status, limits};
use qos::{Direction, Load, Rate};
use reactor::{Ticks, Waker};
use std::rc::Rc;
use std::sync::Arc;

/// One poller's way to one bdev.
pub struct Channel {
    route: Route,
    batch: IoList,
    inbox: Rc<Inbox>,
    /// The ordinary reads and writes so far, how many other requests there were, and how many of
    /// either have come back.
    pushed: Load,
    unusual: u64,
    reaped: u64,
    size_bytes: u64,
    block_mask: u64,
    /// The last of the operations that take the ordinary way: `Read` if it is read-only.
    last_ordinary: Op,
    meter: Meter,
    /// The generation of the limits that `throttle` was made for.
    generation: u64,
    throttle: Option<Box<Throttle>>,
    /// `pushed` before the batch, if there is a throttle and the batch has nothing unusual.
    before_batch: Option<Load>,
    /// Whether the throttle holds requests, or counts those in flight.
    needs_tending: bool,
    is_exempt: bool,
    is_stopping: bool,
}

impl Channel {
    /// Call it on a reactor. `waker` is woken when a request completes.
    pub fn open(bdev: &Arc<Bdev>, read_only: bool, waker: &Waker) -> Result<Self, Error> {
        Ok(Self {
            route: bdev.route()?,
            batch: IoList::default(),
            inbox: Inbox::new(waker),
            pushed: Load::default(),
            unusual: 0,
            reaped: 0,
            size_bytes: bdev.size_bytes(),
            block_mask: u64::from(bdev.block_bytes()) - 1,
            last_ordinary: if read_only || bdev.read_only() { Op::Read } else { Op::Write },
            meter: Meter::new(bdev),
            generation: 0,
            throttle: None,
            before_batch: None,
            needs_tending: false,
            is_exempt: false,
            is_stopping: false,
        })
    }

    /// Leaves the channel's requests out of statistics and limits, for parts of requests that are
    /// in them.
    pub fn uncounted(mut self) -> Self {
        self.meter.retire();
        self.exempt()
    }

    /// Leaves its requests out of the limits, for the target's own work.
    pub(crate) fn exempt(mut self) -> Self {
        self.is_exempt = true;
        self
    }

    /// For a front end that passes writes which find no room to [`HeldWrites`](crate::HeldWrites).
    pub fn holding_writes(mut self) -> Self {
        self.meter.holds_writes = self.bdev().backend().space_wait().is_some();
        self
    }

    pub(crate) fn bdev(&self) -> &Arc<Bdev> {
        self.meter.bdev()
    }

    pub(crate) fn count_error(&self) {
        self.meter.count_errors(1);
    }

    /// For a channel that is to close: requests that the bdev's own limit holds start early, and
    /// later ones wait for longer.
    pub fn hurry(&mut self) {
        self.is_stopping = true;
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
        let (offset, len) = (io.offset_bytes(), io.len_bytes());
        // An end that wraps or an empty range is not above the offset.
        let end = offset.wrapping_add(len);
        if (offset | len) & self.block_mask != 0
            || end <= offset
            || end > self.size_bytes
            || io.op() as u8 > self.last_ordinary as u8
        {
            return self.push_unusual(io);
        }
        self.pushed.add(if io.op() == Op::Read { Direction::Read } else { Direction::Write }, len);
        self.route.map(&mut io);
        self.batch.push(io);
    }

    #[cold]
    #[inline(never)]
    fn push_unusual(&mut self, mut io: Io) {
        (self.before_batch, self.unusual) = (None, self.unusual + 1);
        let (offset, len) = (io.offset_bytes(), io.len_bytes());
        if (offset | len) & self.block_mask != 0 || !self.reaches(offset.saturating_add(len)) {
            io.complete(Status::OutOfRange);
        } else if self.last_ordinary == Op::Read && io.op().modifies() {
            io.complete(Status::ReadOnly);
        } else if len == 0 && io.op() != Op::Flush {
            io.complete(Status::Ok);
        } else {
            self.route.map(&mut io);
            self.batch.push(io);
        }
    }

    #[inline]
    fn in_flight(&self) -> usize {
        (Rate::Ios.cost(&self.pushed) + self.unusual - self.reaped) as usize
    }

    /// Whether every request has been reaped.
    pub fn is_idle(&self) -> bool {
        self.in_flight() == 0
    }

    /// Hands the batch to the device.
    #[inline]
    pub fn submit(&mut self) {
        if self.batch.is_empty() {
            return;
        }
        if self.throttle.is_some() || self.generation != limits::generation() {
            return self.submit_limited();
        }
        self.route.queue.submit(self.batch.drain());
    }

    #[inline(never)]
    fn submit_limited(&mut self) {
        let now = self.batch.first_started().expect("the batch is not empty");
        let load = self.before_batch.replace(self.pushed).map(|before| self.pushed.since(&before));
        let batch = self.batch.drain();
        if let (Some(throttle), Some(load)) = (&mut self.throttle, &load)
            && self.generation == limits::generation()
            && throttle.pay_from_leases(load)
        {
            return self.route.queue.submit(batch);
        }
        self.release(batch, load, now);
    }

    /// Submits what the limits allow, of `batch` and of the requests that they hold.
    #[inline(never)]
    fn release(&mut self, mut batch: IoList, mut load: Option<Load>, now: Ticks) {
        if self.generation != limits::generation() {
            (batch, load) = (self.renew_throttle(batch), None);
        }
        if let Some(throttle) = &mut self.throttle {
            batch = throttle.pass(batch, load, self.is_stopping, now);
        }
        self.needs_tending = self.throttle.as_ref().is_some_and(|it| it.needs_tending());
        if !batch.is_empty() {
            self.route.queue.submit(batch);
        }
    }

    /// Returns the batch, behind any requests that earlier limits held.
    #[cold]
    #[inline(never)]
    fn renew_throttle(&mut self, batch: IoList) -> IoList {
        (self.generation, self.before_batch) = (limits::generation(), None);
        let bdev = self.meter.bdev();
        let duties = if self.is_exempt { Vec::new() } else { limits::duties(bdev) };
        let old = self.throttle.take_if(|throttle| !throttle.has_duties(&duties));
        let mut held = old.map(|throttle| throttle.into_held()).unwrap_or_default();
        if self.throttle.is_none() && !duties.is_empty() {
            let waker = self.inbox.waker.clone();
            self.throttle = Some(Box::new(Throttle::new(duties, bdev.clone(), waker)));
        }
        held.append(batch);
        held
    }

    /// Passes each completed request to `finish`, and starts those that have waited long enough
    /// for a limit. Call it on every poll while any request is out.
    #[inline]
    pub fn reap(&mut self, now: Ticks, mut finish: impl FnMut(Io)) {
        // First, since a device may complete them at once, and that wakes no poller that is awake.
        if self.needs_tending {
            self.release(IoList::default(), None, now);
        }
        let mut run = Run::EMPTY;
        for io in self.inbox.take() {
            self.reaped += 1;
            self.meter.record(&mut run, &io, now);
            finish(io);
        }
        self.meter.count(run, now);
        if self.needs_tending {
            let in_flight = self.in_flight();
            self.throttle.iter_mut().for_each(|throttle| throttle.settle(in_flight));
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if self.in_flight() > 0 {
            // Those requests point at the inbox.
            std::mem::forget(self.inbox.clone());
            assert!(std::thread::panicking(), "a channel was dropped with requests out");
        }
    }
}
