//! I/O statistics. Each channel counts on its own cache lines, and a reader adds them up.

use crate::histogram::{Histogram, LiveHistogram};
use crate::{Bdev, Io, Op, Status};
use reactor::{Ticks, clock};
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The successful requests of one kind.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct OpStats {
    pub ops: u64,
    pub bytes: u64,
    pub ticks: Ticks,
    /// `u64::MAX` until there is a request.
    pub min_ticks: Ticks,
    pub max_ticks: Ticks,
}

impl Default for OpStats {
    fn default() -> Self {
        Self { ops: 0, bytes: 0, ticks: 0, min_ticks: u64::MAX, max_ticks: 0 }
    }
}

impl OpStats {
    pub fn plus(self, other: Self) -> Self {
        Self {
            ops: self.ops.wrapping_add(other.ops),
            bytes: self.bytes.wrapping_add(other.bytes),
            ticks: self.ticks.wrapping_add(other.ticks),
            min_ticks: self.min_ticks.min(other.min_ticks),
            max_ticks: self.max_ticks.max(other.max_ticks),
        }
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Stats {
    by_op: [OpStats; Op::COUNT],
    pub errors: u64,
}

impl Stats {
    pub fn of(&self, op: Op) -> OpStats {
        self.by_op[op as usize]
    }

    fn plus(mut self, counters: &Counters) -> Self {
        for (sum, live) in self.by_op.iter_mut().zip(&counters.by_op) {
            *sum = sum.plus(OpStats {
                ops: live.ops.load(Relaxed),
                bytes: live.bytes.load(Relaxed),
                ticks: live.ticks.load(Relaxed),
                min_ticks: !live.inverted_min_ticks.load(Relaxed),
                max_ticks: live.max_ticks.load(Relaxed),
            });
        }
        self.errors += counters.errors.load(Relaxed);
        self
    }
}

#[derive(Default)]
struct OpCounters {
    ops: AtomicU64,
    bytes: AtomicU64,
    ticks: AtomicU64,
    /// Inverted, so that it starts at zero and only grows, as the maximum does.
    inverted_min_ticks: AtomicU64,
    max_ticks: AtomicU64,
}

#[derive(Default)]
#[repr(align(128))]
struct Counters {
    by_op: [OpCounters; Op::COUNT],
    errors: AtomicU64,
    /// For reads and for writes.
    histograms: [LiveHistogram; 2],
}

impl Counters {
    fn add_histograms_to(&self, sums: &mut [Histogram; 2]) {
        sums.iter_mut().zip(&self.histograms).for_each(|(sum, live)| sum.add(live));
    }
}

/// What a bdev's statistics are made of: the counters of open channels, and the sum of closed ones.
#[derive(Default)]
pub(crate) struct ChannelCounters {
    open: Vec<Arc<Counters>>,
    closed: Stats,
    closed_histograms: [Histogram; 2],
}

impl ChannelCounters {
    pub fn total(&self) -> Stats {
        self.open.iter().fold(self.closed, |sum, counters| sum.plus(counters))
    }

    pub fn histograms(&self) -> [Histogram; 2] {
        let mut sums = self.closed_histograms.clone();
        self.open.iter().for_each(|counters| counters.add_histograms_to(&mut sums));
        sums
    }
}

/// Counts a channel's requests once, for its bdev and for every bdev beneath that one.
pub(crate) struct Meter {
    counters: Arc<Counters>,
    bdev: Arc<Bdev>,
    /// Whether a write that finds no room may yet succeed, and so is no error so far.
    pub holds_writes: Cell<bool>,
    /// How many requests have been counted, whatever their result.
    reaped: Cell<u64>,
    /// Kept here, since this cache line is read anyway.
    ms_per_tick: f64,
}

/// There is one writer, so no locked instruction is needed.
#[inline]
fn update(counter: &AtomicU64, change: impl FnOnce(u64) -> u64) {
    counter.store(change(counter.load(Relaxed)), Relaxed);
}

impl Meter {
    pub fn new(bdev: &Arc<Bdev>) -> Self {
        let counters = Arc::<Counters>::default();
        bdev.stack().for_each(|layer| layer.counters().open.push(counters.clone()));
        let (holds_writes, reaped) = Default::default();
        let ms_per_tick = 1000.0 / clock::rate() as f64;
        Self { counters, bdev: bdev.clone(), holds_writes, reaped, ms_per_tick }
    }

    pub fn bdev(&self) -> &Arc<Bdev> {
        &self.bdev
    }

    #[inline]
    pub fn reaped(&self) -> u64 {
        self.reaped.get()
    }

    /// Adds the counts so far to the bdevs' totals, and hides any later ones from them.
    pub fn retire(&self) {
        for layer in self.bdev.stack() {
            let mut all = layer.counters();
            if let Some(place) = all.open.iter().position(|open| Arc::ptr_eq(open, &self.counters))
            {
                all.open.swap_remove(place);
                all.closed = all.closed.plus(&self.counters);
                self.counters.add_histograms_to(&mut all.closed_histograms);
            }
        }
    }

    /// Adds a request to the run. If it does not fit, the run is counted and a new one begins.
    #[inline]
    pub fn record(&self, run: &mut Run, io: &Io, now: Ticks) {
        if (io.started(), io.op(), io.status()) != (run.started, run.op, run.status) {
            self.count(*run, now);
            *run = Run { started: io.started(), op: io.op(), status: io.status(), ..Run::EMPTY };
        }
        run.ops += 1;
        run.bytes = run.bytes.wrapping_add(io.len_bytes());
    }

    #[inline]
    pub fn count_errors(&self, count: u64) {
        update(&self.counters.errors, |errors| errors + count);
    }

    #[inline]
    pub fn count(&self, run: Run, now: Ticks) {
        if run.status != Status::Ok {
            self.reaped.update(|reaped| reaped + run.ops);
            if !(self.holds_writes.get() && crate::full::is_refusal(run.op, run.status)) {
                self.count_errors(run.ops);
            }
        } else if run.ops > 0 {
            self.reaped.update(|reaped| reaped + run.ops);
            let counters = &self.counters.by_op[run.op as usize];
            let ticks = now.saturating_sub(run.started);
            update(&counters.ops, |ops| ops + run.ops);
            update(&counters.bytes, |bytes| bytes.wrapping_add(run.bytes));
            update(&counters.ticks, |sum| sum.wrapping_add(ticks.wrapping_mul(run.ops)));
            update(&counters.inverted_min_ticks, |min| min.max(!ticks));
            update(&counters.max_ticks, |max| max.max(ticks));
            if let Some(histogram) = self.counters.histograms.get(run.op as usize) {
                histogram.record(ticks, self.ms_per_tick, run.ops);
            }
        }
    }
}

/// Requests of one kind that started together and ended alike, and so are counted together.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    started: Ticks,
    op: Op,
    status: Status,
    ops: u64,
    bytes: u64,
}

impl Run {
    pub const EMPTY: Self = Self { started: 0, op: Op::Read, status: Status::Ok, ops: 0, bytes: 0 };
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.retire();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::TestDisk;
    use crate::{Channel, Command, IoPool};
    use reactor::{InlineReactor, Waker};

    #[test]
    fn batch_of_mixed_kinds_ages_and_results_is_counted_request_by_request() {
        let _reactor = InlineReactor::new(Default::default()).unwrap();
        let (bdev, _disk) = TestDisk::create("disk", 8);
        let mut channel = Channel::open(&bdev, false, &Waker::new()).unwrap();
        let mut pool = IoPool::new(8).unwrap();
        let (unmap, zero) = (Op::Unmap, Op::WriteZeroes);
        let good = [(unmap, 1, 10), (unmap, 2, 10), (unmap, 4, 30), (zero, 8, 30), (unmap, 1, 30)];
        for (op, blocks, started) in good.into_iter().chain([(unmap, 9, 30), (unmap, 9, 30)]) {
            channel.push(pool.alloc(Command::new(op, 0, blocks * 512)), started);
            channel.submit();
        }
        channel.reap(100, |io| pool.put(io));
        let stats = bdev.stats();
        let unmaps = OpStats { ops: 4, bytes: 4096, ticks: 320, min_ticks: 70, max_ticks: 90 };
        let zeroes = OpStats { ops: 1, bytes: 4096, ticks: 70, min_ticks: 70, max_ticks: 70 };
        assert_eq!((stats.of(unmap), stats.of(zero), stats.errors), (unmaps, zeroes, 2));
        assert_eq!(stats.of(Op::Read), OpStats::default());
    }
}
