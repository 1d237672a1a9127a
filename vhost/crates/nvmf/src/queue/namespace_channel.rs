//! An I/O queue's channel to one namespace, and what the queue keeps for each request on it.

use super::{ABORTED, CommandRef};
use crate::reservation::Grant;
use crate::subsystem::Namespace;
use bdev::{Channel, HeldWrites, Op, Verdict};
use dma::SegmentMut;
use nvme_spec::dwords::{DatasetRange, ReadWrite};
use nvme_spec::{Command, Status, opcode};
use reactor::Ticks;
use std::sync::Arc;

/// One queue's channel to one namespace.
pub struct NamespaceChannel {
    pub channel: Channel,
    pub nsid: u32,
    pub block_shift: u32,
    /// Whether a write that finds no space is held here. Otherwise it fails, and the host holds it.
    pub holds_writes: bool,
    /// Whether it is in the queue's `busy` list.
    pub is_listed: bool,
    pub is_removed: bool,
    /// The host's rights under the reservation. The channel is read-only unless they allow writes.
    pub grant: Arc<Grant>,
    /// This field comes after the channel, which must be dropped first.
    pub namespace: Arc<Namespace>,
}

impl NamespaceChannel {
    /// Converts blocks to bytes. An offset that would overflow saturates, so the channel rejects
    /// it.
    #[inline]
    pub fn command(&self, op: Op, first: u64, blocks: u64, durable: bool) -> bdev::Command {
        let offset_bytes = first.saturating_mul(1 << self.block_shift);
        bdev::Command { op, offset_bytes, len_bytes: blocks << self.block_shift, durable }
    }

    /// Removes the first of a deallocation's ranges, and returns the unmap for it.
    pub fn unmap(&self, ranges: &mut SegmentMut<'static>, durable: bool) -> Option<bdev::Command> {
        let range: DatasetRange = ranges.load(0)?;
        *ranges = ranges.split_at(DatasetRange::BYTES).1;
        Some(self.command(Op::Unmap, range.slba.get(), range.nlb.get().into(), durable))
    }

    /// Decides what happens to a write that found no space. Returns its status, or `None` if it
    /// waits.
    #[cold]
    pub fn handle_no_space(
        &self,
        io: &bdev::Io,
        context: RequestContext,
        awaiting_space: &mut HeldWrites<WaitingWrite>,
        now: Ticks,
    ) -> Option<Status> {
        let (code, flags) = match io.op() {
            Op::Write => (opcode::WRITE, 0),
            Op::UnmapZeroes => (opcode::WRITE_ZEROES, ReadWrite::DEALLOCATE),
            _ => (opcode::WRITE_ZEROES, 0),
        };
        let blocks = (io.len_bytes() >> self.block_shift) as u32;
        let control = flags | if io.durable() { ReadWrite::FUA } else { 0 };
        let command = Command::read_write(code, self.nsid, context.first_block, blocks, control);
        let data = io.data().first().map_or(SegmentMut::EMPTY, |data| {
            // SAFETY: `push` made the request from the command's writable buffer, which the
            // transport keeps until the command has finished.
            unsafe { SegmentMut::new(data.as_ptr(), data.len()) }
        });
        let write = WaitingWrite {
            command_ref: context.command_ref,
            command,
            data,
            serial: self.namespace.serial,
        };
        let start = context.first_block << self.block_shift;
        match awaiting_space.refused(
            write,
            io.index(),
            start..start + io.len_bytes(),
            &self.channel,
            now,
        ) {
            Verdict::Hold => None,
            Verdict::Fail => Some(Status::CAPACITY_EXCEEDED),
            Verdict::Resend => Some(ABORTED),
        }
    }
}

/// What the queue remembers about a request in flight.
#[derive(Clone, Copy, Default)]
pub struct RequestContext {
    pub command_ref: CommandRef,
    /// The ranges of a deallocation that are still to do. They are submitted one at a time.
    pub ranges: SegmentMut<'static>,
    /// This is kept here because lower layers change the request's own offset.
    pub first_block: u64,
}

/// A write that waits for space in a full pool. Each retry checks it like a new command.
#[derive(Clone, Copy)]
pub struct WaitingWrite {
    pub command_ref: CommandRef,
    pub command: Command,
    pub data: SegmentMut<'static>,
    /// The serial number of its namespace, since the ID may be given to another namespace
    /// meanwhile.
    pub serial: u64,
}
