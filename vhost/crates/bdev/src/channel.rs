//! The user's side of the I/O path. Every request is checked here against its own bdev before
//! its offset is mapped, so none can reach a neighbour's blocks.
//!
//! A batch goes straight to the device's queue unless there is a limit or a quiesce. It then takes
//! the slow path: first through the [`Throttle`], and then through the [`Pause`].

use crate::inbox::Inbox;
use crate::limits::{Rules, Scope};
use crate::quiesce::{Pause, Quiescer, RouteWatch};
use crate::stats::{Meter, Run};
use crate::throttle::Throttle;
use crate::{Bdev, Command, Error, Io, IoList, Op, Route, Status, generation};
use qos::{Direction, Load};
use reactor::{Ticks, Waker};
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

/// The part of a channel that its reactor can reach without the channel's owner.
#[repr(C)]
struct Shared {
    /// First, so that one pointer serves for both on the fast path.
    inbox: Inbox,
    /// The ordinary reads and writes so far, and their bytes, by [`Direction`].
    pushed_ios: [Cell<u64>; 2],
    pushed_bytes: [Cell<u64>; 2],
    /// How many other requests there were.
    pushed_unusual: Cell<u64>,
    /// Whether [`Channel::reap`] has to visit the throttle or the pause.
    needs_slow_path: Cell<bool>,
    meter: Meter,
    watch: RefCell<RouteWatch>,
}

impl Shared {
    #[inline]
    fn pushed(&self) -> Load {
        let get = |cells: &[Cell<u64>; 2]| [cells[0].get(), cells[1].get()];
        Load { ios: get(&self.pushed_ios), bytes: get(&self.pushed_bytes) }
    }

    /// The requests that have been pushed and not reaped.
    #[inline]
    fn in_flight(&self) -> usize {
        let [reads, writes] = self.pushed().ios;
        (reads + writes + self.pushed_unusual.get() - self.meter.reaped()) as usize
    }
}

thread_local! {
    /// This reactor's open channels, by address.
    static CHANNELS: RefCell<HashMap<*const Shared, Rc<Shared>>> = RefCell::default();
}

/// Has this reactor's channels that take part in `quiescer` see its new orders.
pub(crate) fn alert_channels(quiescer: &Arc<Quiescer>) {
    CHANNELS.with_borrow(|channels| {
        for channel in channels.values() {
            let watch = channel.watch.borrow();
            let Some(participant) = watch.participant_of(quiescer) else { continue };
            if channel.in_flight() == 0 {
                // Its owner need not touch an idle channel, so its acks are dropped here.
                drop(participant.observe());
            } else {
                channel.needs_slow_path.set(true);
                channel.inbox.waker.wake();
            }
        }
    });
}

/// One poller's connection to one bdev.
pub struct Channel {
    route: Route,
    batch: IoList,
    shared: Rc<Shared>,
    size_bytes: u64,
    block_mask: u64,
    /// The last of the operations that take the fast path: `Read` if the channel is read-only.
    last_ordinary: Op,
    /// The generation that `throttle` and `pause` were made for.
    seen_generation: u64,
    /// The same, but [`generation::STALE`] during a pause, so that the fast path has one check.
    fast_generation: u64,
    throttle: Option<Box<Throttle>>,
    pause: Option<Box<Pause>>,
    /// What had been pushed before the batch, if there is a throttle and the batch has nothing
    /// unusual.
    before_batch: Option<Load>,
    scope: Scope,
    is_stopping: bool,
}

impl Channel {
    /// Call it on a reactor. `waker` is woken when a request completes.
    pub fn open(bdev: &Arc<Bdev>, read_only: bool, waker: &Waker) -> Result<Self, Error> {
        // A quiesce reaches channels through `alert_channels`.
        let (route, watch) = RouteWatch::open(bdev, Arc::new(|| ()))?;
        let shared = Rc::new(Shared {
            inbox: Inbox::new(waker),
            pushed_ios: Default::default(),
            pushed_bytes: Default::default(),
            pushed_unusual: Cell::new(0),
            needs_slow_path: Cell::new(false),
            meter: Meter::new(bdev),
            watch: RefCell::new(watch),
        });
        CHANNELS.with_borrow_mut(|channels| channels.insert(Rc::as_ptr(&shared), shared.clone()));
        Ok(Self {
            route,
            batch: IoList::default(),
            shared,
            size_bytes: bdev.size_bytes(),
            block_mask: u64::from(bdev.block_bytes()) - 1,
            last_ordinary: if read_only || bdev.read_only() { Op::Read } else { Op::Write },
            seen_generation: generation::STALE,
            fast_generation: generation::STALE,
            throttle: None,
            pause: None,
            before_batch: None,
            scope: Scope::All,
            is_stopping: false,
        })
    }

    /// Leaves the channel's requests out of statistics and limits. It is for child requests, whose
    /// parents have been counted and limited already.
    pub fn uncounted(self) -> Self {
        self.shared.meter.retire();
        self.exempt()
    }

    /// Leaves its requests out of the limits, for the target's own work.
    pub(crate) fn exempt(mut self) -> Self {
        self.scope = Scope::Nothing;
        self
    }

    /// Leaves its requests out of latency promises. It is for child requests that limits apply to,
    /// which must not wait for a place at a drive that their own parents hold.
    pub fn outside_promises(mut self) -> Self {
        self.scope = Scope::LimitsOnly;
        self
    }

    /// For a front end that passes writes which find no room to [`HeldWrites`](crate::HeldWrites).
    pub fn holding_writes(self) -> Self {
        self.shared.meter.holds_writes.set(self.bdev().backend().space_wait().is_some());
        self
    }

    pub(crate) fn bdev(&self) -> &Arc<Bdev> {
        self.shared.meter.bdev()
    }

    pub(crate) fn count_error(&self) {
        self.shared.meter.count_errors(1);
    }

    /// For a channel that is about to close. The requests that the bdev's own limit holds start
    /// early, and the bdev's later requests pay for that by waiting longer.
    pub fn hurry(&mut self) {
        self.is_stopping = true;
    }

    /// A bdev may grow under a channel, but it shrinks only while nobody uses it.
    #[inline]
    fn reaches(&mut self, end_bytes: u64) -> bool {
        end_bytes <= self.size_bytes || {
            self.size_bytes = self.bdev().size_bytes();
            end_bytes <= self.size_bytes
        }
    }

    /// Adds a request to the batch. A bad one completes with its error and goes no further.
    #[inline]
    pub fn push(&mut self, mut io: Io, now: Ticks) {
        let shared = &*self.shared;
        io.stamp(&shared.inbox, now);
        let (offset, len) = (io.offset_bytes(), io.len_bytes());
        // `end <= offset` catches both an empty range and an end that wraps.
        let end = offset.wrapping_add(len);
        if (offset | len) & self.block_mask != 0
            || end <= offset
            || end > self.size_bytes
            || io.op() as u8 > self.last_ordinary as u8
        {
            return self.push_unusual(io);
        }
        let direction = if io.op() == Op::Read { Direction::Read } else { Direction::Write };
        self.route.map(&mut io);
        shared.pushed_ios[direction as usize].update(|ios| ios + 1);
        shared.pushed_bytes[direction as usize].update(|bytes| bytes.wrapping_add(len));
        self.batch.push(io);
    }

    #[cold]
    #[inline(never)]
    fn push_unusual(&mut self, mut io: Io) {
        self.before_batch = None;
        self.shared.pushed_unusual.update(|count| count + 1);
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

    /// See [`Queue::has_large_map`](crate::Queue::has_large_map).
    #[inline]
    pub fn has_large_map(&self) -> bool {
        self.route.queue.has_large_map()
    }

    /// Starts loading that map's entry for a command, which need not be valid.
    #[inline]
    pub fn prefetch_entry(&self, command: Command) {
        let offset_bytes = command.offset_bytes.wrapping_add(self.route.offset_bytes);
        self.route.queue.prefetch_entry(offset_bytes, command.op);
    }

    /// Whether every request has been reaped.
    pub fn is_idle(&self) -> bool {
        self.shared.in_flight() == 0
    }

    /// Hands the batch to the queue that the bdev's `Backend::open` returned. For a volume or a
    /// drive, that calls its [`Engine::accept`](crate::Engine::accept).
    #[inline]
    pub fn submit(&mut self) {
        if self.batch.is_empty() {
            return;
        }
        if self.throttle.is_some() || self.fast_generation != generation::current() {
            return self.submit_slowly();
        }
        self.route.queue.submit(self.batch.drain());
    }

    #[inline(never)]
    fn submit_slowly(&mut self) {
        let (now, pushed) =
            (self.batch.first_started().expect("the batch is not empty"), self.shared.pushed());
        let load = self.before_batch.replace(pushed).map(|before| pushed.since(&before));
        let batch = self.batch.drain();
        if let (Some(throttle), Some(load)) = (&mut self.throttle, &load)
            && self.fast_generation == generation::current()
            && throttle.pay_from_leases(load)
        {
            return self.route.queue.submit(batch);
        }
        self.release(batch, load, now);
    }

    /// Submits what may start, of `batch` and of the requests that are held.
    #[inline(never)]
    fn release(&mut self, mut batch: IoList, mut load: Option<Load>, now: Ticks) {
        let mut resumed = IoList::default();
        if self.seen_generation != generation::current() {
            ((resumed, batch), load) = (self.refresh(batch), None);
        }
        if let Some(throttle) = &mut self.throttle {
            batch = throttle.pass(batch, load, self.is_stopping, now);
        }
        resumed.append(batch);
        let startable = if self.pause.is_some() { self.pass_pause(resumed) } else { resumed };
        self.shared.needs_slow_path.set(
            self.pause.is_some() || self.throttle.as_ref().is_some_and(|it| it.needs_polling()),
        );
        if !startable.is_empty() {
            self.route.queue.submit(startable);
        }
    }

    /// Catches up with the limits and quiesces of a new generation. Returns the requests that the
    /// pause held, which have passed the limits, and those that have yet to, ending with `batch`.
    #[cold]
    #[inline(never)]
    fn refresh(&mut self, batch: IoList) -> (IoList, IoList) {
        // The generation is read first, so that a change which is missed here raises it again.
        (self.seen_generation, self.before_batch) = (generation::current(), None);
        let old_offset_bytes = self.route.offset_bytes;
        let (ranges, acks) = self.shared.watch.borrow_mut().observe(&mut self.route);
        let shift_bytes = self.route.offset_bytes.wrapping_sub(old_offset_bytes);

        let resumed = self.pause.as_mut().map(|pause| pause.take_all()).unwrap_or_default();
        if ranges.is_empty() {
            (self.pause, self.fast_generation) = (None, self.seen_generation);
        } else {
            self.pause.get_or_insert_default().update(ranges, acks);
            self.fast_generation = generation::STALE;
        }

        let mut unthrottled = self.renew_throttle(shift_bytes != 0);
        unthrottled.append(batch);
        // Requests that were mapped for the old route move to the new one.
        self.batch = shifted(self.batch.drain(), shift_bytes);
        (shifted(resumed, shift_bytes), shifted(unthrottled, shift_bytes))
    }

    /// Replaces the throttle if its limits have changed, or if `always`. Returns the requests that
    /// the old one held.
    fn renew_throttle(&mut self, always: bool) -> IoList {
        let bdev = self.shared.meter.bdev();
        let rules = Rules::of(bdev, self.scope);
        let old = self.throttle.take_if(|throttle| always || !throttle.follows(&rules));
        let held = old.map(|throttle| throttle.into_held()).unwrap_or_default();
        if self.throttle.is_none() && !rules.is_empty() {
            let waker = self.shared.inbox.waker.clone();
            self.throttle = Some(Box::new(Throttle::new(rules, bdev.clone(), waker)));
        }
        held
    }

    /// Returns what may start despite the pause, of `batch` and of what the pause holds.
    #[cold]
    fn pass_pause(&mut self, batch: IoList) -> IoList {
        self.pause.as_mut().expect("the channel is paused").hold(batch);
        self.acknowledge_if_drained();
        self.pause.as_mut().expect("the channel is paused").take_startable()
    }

    /// Drops the pause's acks if the device has none of our requests. Returns whether it did.
    #[cold]
    fn acknowledge_if_drained(&mut self) -> bool {
        let Some(pause) = self.pause.as_mut().filter(|it| it.is_draining()) else { return false };
        let mut unstarted = pause.held_count();
        unstarted += self.throttle.as_ref().map_or(0, |throttle| throttle.held_count());
        self.batch.inspect_all(|_| unstarted += 1);
        let is_drained = self.shared.in_flight() == unstarted;
        if is_drained {
            pause.acknowledge();
        }
        is_drained
    }

    /// Passes each completed request to `finish`, and starts those that a limit or a quiesce no
    /// longer holds. Call it on every poll while any request is out.
    #[inline]
    pub fn reap(&mut self, now: Ticks, mut finish: impl FnMut(Io)) {
        // First, since a device may complete them at once, and that wakes no poller that is awake.
        if self.shared.needs_slow_path.get() {
            self.prepare_to_reap(now);
        }
        let (shared, mut run) = (&*self.shared, Run::EMPTY);
        for io in shared.inbox.take() {
            shared.meter.record(&mut run, &io, now);
            finish(io);
        }
        shared.meter.count(run, now);
        if shared.needs_slow_path.get() {
            self.settle(now);
        }
    }

    /// Starts the held requests that may start, and shows the completed ones to the throttle.
    #[inline(never)]
    fn prepare_to_reap(&mut self, now: Ticks) {
        self.release(IoList::default(), None, now);
        if let Some(throttle) = &mut self.throttle {
            throttle.note_completions(&self.shared.inbox, now);
        }
    }

    /// Tells the throttle and the pause of the requests that have just been reaped.
    #[inline]
    fn settle(&mut self, now: Ticks) {
        let mut in_flight = self.shared.in_flight();
        if let Some(pause) = &self.pause {
            // Paused requests must not keep the places of a depth that other bdevs share.
            in_flight -= pause.held_count();
            if self.acknowledge_if_drained() {
                // The next poll starts the requests that are outside the held ranges.
                self.shared.inbox.waker.wake_at(now);
            }
        }
        self.throttle.iter_mut().for_each(|throttle| throttle.settle(in_flight));
    }
}

/// Adds to each request's offset, wrapping.
fn shifted(list: IoList, shift_bytes: u64) -> IoList {
    let mut shifted = IoList::default();
    for mut io in list {
        io.set_offset_bytes(io.offset_bytes().wrapping_add(shift_bytes));
        shifted.push(io);
    }
    shifted
}

impl Drop for Channel {
    fn drop(&mut self) {
        // The list is gone already if the thread is ending.
        let _ = CHANNELS.try_with(|all| all.borrow_mut().remove(&Rc::as_ptr(&self.shared)));
        if !self.is_idle() {
            // Those requests point at the inbox.
            std::mem::forget(self.shared.clone());
            assert!(std::thread::panicking(), "a channel was dropped with requests out");
        }
    }
}
