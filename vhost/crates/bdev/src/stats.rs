//! I/O statistics. Each channel counts on its own cache lines, and a reader adds them up.

use crate::{Bdev, Io, Op, Status};
use reactor::Ticks;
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
}

/// A bdev's share of the counters: those of open channels, and the sum of closed ones.
#[derive(Default)]
pub(crate) struct Ledger {
    open: Vec<Arc<Counters>>,
    closed: Stats,
}

impl Ledger {
    pub fn total(&self) -> Stats {
        self.open.iter().fold(self.closed, |sum, counters| sum.plus(counters))
    }
}

/// Counts a channel's requests once, for its bdev and for every bdev beneath that one.
pub(crate) struct Meter {
    counters: Arc<Counters>,
    bdev: Arc<Bdev>,
}

/// There is one writer, so no locked instruction is needed.
#[inline]
fn update(counter: &AtomicU64, change: impl FnOnce(u64) -> u64) {
    counter.store(change(counter.load(Relaxed)), Relaxed);
}

impl Meter {
    pub fn new(bdev: &Arc<Bdev>) -> Self {
        let counters = Arc::<Counters>::default();
        bdev.stack().for_each(|layer| layer.ledger().open.push(counters.clone()));
        Self { counters, bdev: bdev.clone() }
    }

    pub fn bdev(&self) -> &Bdev {
        &self.bdev
    }

    /// Hands the counts over to the bdevs. Later ones are not seen.
    pub fn retire(&mut self) {
        for layer in self.bdev.stack() {
            let mut ledger = layer.ledger();
            if let Some(place) =
                ledger.open.iter().position(|open| Arc::ptr_eq(open, &self.counters))
            {
                ledger.open.swap_remove(place);
                ledger.closed = ledger.closed.plus(&self.counters);
            }
        }
    }

    #[inline]
    pub fn record(&self, io: &Io, now: Ticks) {
        if io.status() != Status::Ok {
            return update(&self.counters.errors, |errors| errors + 1);
        }
        let counters = &self.counters.by_op[io.op() as usize];
        let ticks = now.saturating_sub(io.started());
        update(&counters.ops, |ops| ops + 1);
        update(&counters.bytes, |bytes| bytes.wrapping_add(io.len_bytes()));
        update(&counters.ticks, |sum| sum.wrapping_add(ticks));
        update(&counters.inverted_min_ticks, |min| min.max(!ticks));
        update(&counters.max_ticks, |max| max.max(ticks));
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.retire();
    }
}
