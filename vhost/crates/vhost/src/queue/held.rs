//! A request queue's writes that wait for space in a full storage pool.
//!
//! Only the head of such a write's chain is kept. The chain is read again for each retry, and so is
//! checked against the disk's current state. When the queue stops, the chain goes back into the
//! ring as if it had never been fetched, and whoever serves the ring next finds it there.

use super::status::QueueStatus;
use bdev::{Channel, HeldWrites, Verdict, WaitTimes};
use reactor::{Ticks, Waker};
use std::ops::Range;
use std::sync::Arc;
use virtqueue::Used;

pub struct HeldChains {
    /// The heads of the chains.
    pub writes: HeldWrites<u16>,
    status: Arc<QueueStatus>,
}

impl HeldChains {
    pub fn new(
        ring_size: u16,
        earlier: WaitTimes,
        status: Arc<QueueStatus>,
        waker: &Waker,
    ) -> Self {
        Self { writes: HeldWrites::new(ring_size.into(), earlier, waker), status }
    }

    /// Decides what happens to the chain at `head`, whose request was in `slot` and found no space.
    pub fn refused(
        &mut self,
        head: u16,
        slot: usize,
        range_bytes: Range<u64>,
        channel: &Channel,
        used: &mut Used,
        now: Ticks,
    ) -> Verdict {
        let verdict = self.writes.refused(head, slot, range_bytes, channel, now);
        if verdict == Verdict::Hold {
            used.mark_held(head);
            self.update_status();
        }
        verdict
    }

    /// Makes the worker leave its fast path on each poll, for as long as any write is held.
    pub fn update_status(&self) {
        self.status.set_has_held_writes(!self.writes.is_empty());
    }
}
