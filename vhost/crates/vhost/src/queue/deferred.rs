//! Requests that a protocol could not decide when it decoded them, such as SCSI commands that need
//! the logical unit's state. Each keeps its slot, so it counts as in flight until it is resolved.

use super::held::HeldChains;
use super::io_path::Slot;
use super::protocol::Request;
use bdev::{Channel, Io, IoPool, Verdict};
use reactor::Ticks;
use virtqueue::Used;

/// The parts of a worker that a protocol needs to resolve its deferred requests.
pub struct DeferredRequests<'a, Pending> {
    pub(super) channels: &'a mut [Channel],
    pub(super) pool: &'a mut IoPool,
    pub(super) slots: &'a mut [Slot<Pending>],
    pub(super) placeholders: &'a mut [Option<Io>],
    pub(super) held: &'a mut HeldChains,
    pub(super) used: &'a mut Used,
    pub(super) now: Ticks,
}

impl<Pending> DeferredRequests<'_, Pending> {
    /// Whether this queue has no request in flight on the disk at this index in the worker's list.
    pub fn is_idle(&self, disk: usize) -> bool {
        self.channels[disk].is_idle()
    }

    pub fn pending(&mut self, slot: usize) -> &mut Pending {
        &mut self.slots[slot].pending
    }

    /// Decides what happens to a request that found no space on `disk`. If it is held, it loses its
    /// slot and must not be resolved: the protocol will be asked to decode it again later.
    pub fn found_no_space(&mut self, slot: usize, disk: usize) -> Verdict {
        let (head, channel) = (self.slots[slot].head, &self.channels[disk]);
        let verdict = self.held.refused(head, slot, 0..0, channel, self.used, self.now);
        if verdict == Verdict::Hold {
            self.free_slot(slot);
        }
        verdict
    }

    /// Answers or submits a deferred request.
    pub fn resolve(&mut self, slot: usize, request: Request<'_>) {
        match request {
            Request::Answered(written_bytes) => {
                self.free_slot(slot);
                self.used.push(self.slots[slot].head, written_bytes);
            }
            Request::Submit { disk, command, data } => {
                self.free_slot(slot);
                assert_eq!(self.pool.next_index(), slot, "the pool is a stack");
                // SAFETY: the data is guest memory, which stays mapped while a request is in
                // flight.
                let io = unsafe { self.pool.alloc_with_data(command, data.segments()) };
                self.channels[disk].push(io, self.now);
            }
            Request::Deferred => {}
        }
    }

    fn free_slot(&mut self, slot: usize) {
        self.pool.put(self.placeholders[slot].take().expect("the request is deferred"));
    }
}
