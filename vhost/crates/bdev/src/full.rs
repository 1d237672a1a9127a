//! Writes that wait for room in a full pool.
//!
//! The pool refuses such a write at once, and the front end that made it holds it and submits it
//! again from time to time. Between two tries it is in no channel, queue or store. So nothing that
//! waits for requests in flight waits for it, and its front end can give it up at any time.

use crate::{Bdev, Channel, Io, IoPool, Op, Status};
use reactor::{Ticks, Waker, clock};
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// As in Linux's dm-thin.
pub const DEFAULT_FULL_WAIT_MS: u64 = 60_000;
/// The pause after a try that found no room. Polling is needed because a file system does not say
/// when it has room again.
const RETRY_PERIOD: Duration = Duration::from_millis(200);
/// How long a restarted queue remembers the [`WaitTimes`] of its predecessor. The writes that were
/// given up come back, and are refused again, well within this time.
const RESTART_TIME: Duration = Duration::from_secs(5);

/// A pool's setting for writes that find no room, and its counts of them.
pub struct SpaceWait {
    /// How long a write waits before it fails. With 0 it fails at once.
    pub timeout_ms: AtomicU64,
    /// The writes that wait now.
    pub writes: AtomicU64,
    /// The writes that have failed for lack of room since the pool was opened.
    pub failed_writes: AtomicU64,
}

impl Default for SpaceWait {
    fn default() -> Self {
        Self { timeout_ms: DEFAULT_FULL_WAIT_MS.into(), writes: 0.into(), failed_writes: 0.into() }
    }
}

/// What a front end is to do with a request that has failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// Leave it unanswered. [`HeldWrites::next_due`] says when to submit it again.
    Hold,
    /// Answer it with its error.
    Fail,
    /// Tell its sender to send it again, because [`HeldWrites::withdraw`] was called.
    Resend,
}

/// When each write that a stopped queue gave up began to wait, so that a queue which takes them up
/// again does not restart their time-outs.
#[derive(Default)]
pub struct WaitTimes(Vec<(Range<u64>, Ticks)>);

/// A held write. It is counted in its pool's [`SpaceWait::writes`] for as long as it exists.
struct Held<T> {
    request: T,
    bdev: Arc<Bdev>,
    /// The range that was refused. If the pool's device refused it, this is a range of the device.
    range_bytes: Range<u64>,
    since: Ticks,
}

impl<T> Held<T> {
    fn space_wait(&self) -> &SpaceWait {
        self.bdev.backend().space_wait().expect("only a pool's writes are held")
    }

    fn is_overdue(&self, now: Ticks) -> bool {
        let waited_ms = now.saturating_sub(self.since) / (clock::rate() / 1000);
        waited_ms >= self.space_wait().timeout_ms.load(Relaxed)
    }

    fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.range_bytes, &other.range_bytes);
        Arc::ptr_eq(&self.bdev, &other.bdev) && ours.start < theirs.end && theirs.start < ours.end
    }
}

impl<T> Drop for Held<T> {
    fn drop(&mut self) {
        self.space_wait().writes.fetch_sub(1, Relaxed);
    }
}

/// One queue's held writes. `T` is what the front end needs to submit one again.
///
/// They are tried one at a time and in turns, so a full pool costs a queue five requests a second
/// however many wait, and a large write does not keep a small one from room that it could use.
/// A write never has its turn before an older one that it overlaps.
pub struct HeldWrites<T> {
    /// Oldest first.
    writes: VecDeque<Held<T>>,
    capacity: usize,
    /// The index in `writes` of the write that is to be tried next.
    turn: usize,
    /// While that one is being tried, the [`Io::index`] of its request.
    trying: Option<usize>,
    next_try: Ticks,
    is_withdrawing: bool,
    earlier: WaitTimes,
    started: Ticks,
    waker: Waker,
}

impl<T: Copy> HeldWrites<T> {
    /// Writes beyond `capacity` fail at once. `waker` is woken when there is one to try.
    pub fn new(capacity: usize, earlier: WaitTimes, waker: &Waker) -> Self {
        Self {
            writes: VecDeque::new(),
            capacity,
            turn: 0,
            trying: None,
            next_try: 0,
            is_withdrawing: false,
            earlier,
            started: clock::now(),
            waker: waker.clone(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }

    /// Decides on a write to `channel`'s bdev that found no room. `index` is its [`Io::index`].
    pub fn refused(
        &mut self,
        request: T,
        index: usize,
        range_bytes: Range<u64>,
        channel: &Channel,
        now: Ticks,
    ) -> Verdict {
        let bdev = channel.bdev();
        let Some(waiting) = bdev.backend().space_wait() else { return Verdict::Fail };
        let was_tried = self.trying.take_if(|tried| *tried == index).is_some();
        if !was_tried {
            if self.writes.is_empty() {
                (self.turn, self.next_try) = (0, now + clock::ticks(RETRY_PERIOD));
            }
            let since = self.earlier_start(&range_bytes, now).unwrap_or(now);
            waiting.writes.fetch_add(1, Relaxed);
            self.writes.push_back(Held { request, bdev: bdev.clone(), range_bytes, since });
        }
        self.waker.wake_at(now);
        let place = if was_tried { self.turn } else { self.writes.len() - 1 };
        if self.writes[place].is_overdue(now) || place >= self.capacity {
            self.writes.remove(place);
            waiting.failed_writes.fetch_add(1, Relaxed);
            channel.count_error();
            return Verdict::Fail;
        }
        if self.is_withdrawing {
            self.writes.remove(place);
            return Verdict::Resend;
        }
        if was_tried {
            (self.turn, self.next_try) = (self.turn + 1, now + clock::ticks(RETRY_PERIOD));
        }
        Verdict::Hold
    }

    fn earlier_start(&mut self, range_bytes: &Range<u64>, now: Ticks) -> Option<Ticks> {
        let times = &mut self.earlier.0;
        if now.saturating_sub(self.started) > clock::ticks(RESTART_TIME) {
            times.clear();
        }
        let place = times.iter().position(|(range, _)| range == range_bytes)?;
        Some(times.swap_remove(place).1)
    }

    /// Forgets the write that was being tried if it has been answered. Call it after reaping, and
    /// before `pool` gives out another request.
    pub fn note_answers(&mut self, pool: &IoPool) {
        if self.trying.take_if(|index| pool.is_free(*index)).is_some() {
            self.writes.remove(self.turn);
        }
    }

    /// The write to try now, if any. It must be made with `pool`'s next request, or answered.
    pub fn next_due(&mut self, pool: &IoPool, now: Ticks) -> Option<T> {
        if self.trying.is_some() || pool.available() == 0 {
            return None;
        }
        // A write whose time is up gets its last try at once.
        if self.writes.front()?.is_overdue(now) || self.is_withdrawing {
            self.turn = 0;
        } else if now < self.next_try {
            self.waker.wake_at(self.next_try);
            return None;
        } else {
            let overlapped = self.writes.get(self.turn).is_none_or(|write| {
                self.writes.range(..self.turn).any(|older| older.overlaps(write))
            });
            self.turn = if overlapped { self.next_unblocked() } else { self.turn };
        }
        self.trying = Some(pool.next_index());
        Some(self.writes[self.turn].request)
    }

    /// The index of the first write after `turn` that overlaps no older write, or else 0.
    fn next_unblocked(&self) -> usize {
        /// Bounds the work of one poll.
        const LOOKED_AT: usize = 32;
        let is_free = |&place: &usize| {
            !self.writes.range(..place).any(|older| older.overlaps(&self.writes[place]))
        };
        (self.turn + 1..self.writes.len()).take(LOOKED_AT).find(is_free).unwrap_or(0)
    }

    /// Keeps the write that `next_due` has just given, which could not be submitted.
    pub fn cancel_try(&mut self) {
        self.trying = None;
    }

    /// From now on each write has one more try at once, and none waits after that.
    pub fn withdraw(&mut self) {
        self.is_withdrawing = true;
    }

    /// Gives up all writes, oldest first, but for one that is being tried.
    pub fn give_up(&mut self) -> (Vec<T>, WaitTimes) {
        let tried = self.trying.and_then(|_| self.writes.remove(self.turn));
        let parts = |write: Held<T>| (write.request, (write.range_bytes.clone(), write.since));
        let (requests, times) = self.writes.drain(..).map(parts).unzip();
        self.writes.extend(tried);
        self.turn = 0;
        (requests, WaitTimes(times))
    }
}

impl Io {
    /// Whether it is a write that found no room, for [`HeldWrites::refused`] to decide on.
    #[inline]
    pub fn found_no_room(&self) -> bool {
        is_refusal(self.op(), self.status())
    }
}

/// A trim is only advice, and a flush that is tried again might hide a loss, so neither waits.
#[inline]
pub(crate) fn is_refusal(op: Op, status: Status) -> bool {
    status == Status::NoSpace && matches!(op, Op::Write | Op::WriteZeroes | Op::UnmapZeroes)
}
