//! The bound on a simulated drive's speed. The commands of all queues take their turns in the order
//! in which they arrive, so latency grows with the backlog.

use nvme_spec::dwords::ReadWrite;
use nvme_spec::{Command, opcode};
use reactor::{Ticks, clock};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A read or a write takes one turn for each part of this size.
const TURN_BYTES: u64 = 32 << 10;

pub(super) struct Throughput {
    block_bytes: u64,
    turn_ticks: AtomicU64,
    /// When the turns that have been given out end.
    busy_until: AtomicU64,
}

impl Throughput {
    pub fn new(iops: u64, block_bytes: u64) -> Self {
        Self { block_bytes, turn_ticks: (clock::rate() / iops).into(), busy_until: 0.into() }
    }

    /// Puts a command at the end of the backlog, and returns when its turn is over.
    pub fn schedule(&self, command: &Command, now: Ticks) -> Ticks {
        let turns = match command.opcode {
            opcode::READ | opcode::WRITE => {
                (command.dwords::<ReadWrite>().blocks() * self.block_bytes).div_ceil(TURN_BYTES)
            }
            _ => 1,
        };
        let end = |busy_until: Ticks| busy_until.max(now) + turns * self.turn_ticks.load(Relaxed);
        let (Ok(before) | Err(before)) =
            self.busy_until.fetch_update(Relaxed, Relaxed, |it| Some(end(it)));
        end(before)
    }

    /// Changes the speed for later commands. It stays at one turn a second or more.
    pub fn multiply_speed(&self, factor: f64) {
        let turn_ticks = (self.turn_ticks.load(Relaxed) as f64 / factor) as Ticks;
        self.turn_ticks.store(turn_ticks.clamp(1, clock::rate()), Relaxed);
    }

    /// Forgets the backlog, as a reset does.
    pub fn clear(&self) {
        self.busy_until.store(0, Relaxed);
    }
}
