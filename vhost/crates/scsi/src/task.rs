//! The commands that take several steps on the medium. They work in chunks, so their memory does
//! not depend on what the initiator asks for.

use crate::provisioning::{granule_blocks, lba_status};
use crate::{Action, DataOut, Disk, Failure, Range, Reply, Sense};

/// Synchronous access to the blocks of a disk.
pub trait Medium {
    fn read(&mut self, lba: u64, to: &mut [u8]) -> Result<(), Sense>;
    fn write(&mut self, lba: u64, from: &[u8], durable: bool) -> Result<(), Sense>;
    fn unmap(&mut self, ranges: &[Range]) -> Result<(), Sense>;
    /// Returns false only if the range is known to hold no data.
    fn may_have_data(&mut self, range: Range) -> bool;
}

/// What verified blocks must hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Expected {
    Anything,
    Sent,
    /// Each block must equal the single block that was sent.
    Repeated,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Operation {
    Verify(Range, Expected),
    WriteAndVerify(Range, Expected),
    CompareAndWrite { range: Range, durable: bool },
    OrWrite { range: Range, durable: bool },
    WriteSame { range: Range, durable: bool },
    Unmap(Vec<Range>),
    LbaStatus { lba: u64, end: u64, allocation_bytes: u64 },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Task {
    operation: Operation,
    block_bytes: u32,
}

impl Disk {
    pub(crate) fn task(&self, operation: Operation) -> Action {
        Action::Task(Task { operation, block_bytes: self.block_bytes })
    }
}

impl Task {
    /// Whether the task must run with no other command of any initiator in flight.
    pub fn is_exclusive(&self) -> bool {
        matches!(self.operation, Operation::CompareAndWrite { .. } | Operation::OrWrite { .. })
    }

    /// `data` is what the command was decoded with. `scratch` holds at least two blocks.
    pub fn run(
        &self,
        medium: &mut dyn Medium,
        data: &dyn DataOut,
        scratch: &mut [u8],
        reply: &mut Reply,
    ) -> Result<(), Failure> {
        let block_bytes = self.block_bytes as usize;
        let (stored, sent) = scratch.split_at_mut(scratch.len() / 2 / block_bytes * block_bytes);
        let mut run = TaskRunner { medium, data, stored, sent, block_bytes };
        reply.clear();
        match self.operation {
            Operation::Verify(range, expected) => run.verify(range, expected)?,
            Operation::WriteAndVerify(range, expected) => {
                run.write(range, 0, true)?;
                run.verify(range, expected)?;
            }
            Operation::CompareAndWrite { range, durable } => {
                run.verify(range, Expected::Sent)?;
                run.write(range, range.blocks as usize * block_bytes, durable)?;
            }
            Operation::OrWrite { range, durable } => run.or_write(range, durable)?,
            Operation::WriteSame { range, durable } => {
                run.repeat_sent(range);
                for (lba, _, len) in run.chunks(range) {
                    run.medium.write(lba, &run.sent[..len], durable)?;
                }
            }
            Operation::Unmap(ref ranges) => medium.unmap(ranges)?,
            Operation::LbaStatus { lba, end, allocation_bytes } => {
                let granule = granule_blocks(self.block_bytes);
                lba_status(medium, lba..end, granule, allocation_bytes, reply);
            }
        }
        Ok(())
    }
}

struct TaskRunner<'a> {
    medium: &'a mut dyn Medium,
    data: &'a dyn DataOut,
    /// A chunk from the medium, and one from the initiator.
    stored: &'a mut [u8],
    sent: &'a mut [u8],
    block_bytes: usize,
}

impl TaskRunner<'_> {
    /// Each chunk's address, its offset in the range, and its length in bytes.
    fn chunks(&self, range: Range) -> impl Iterator<Item = (u64, usize, usize)> + use<> {
        let (block_bytes, step) = (self.block_bytes, self.stored.len());
        let total = range.blocks as usize * block_bytes;
        (0..total).step_by(step).map(move |offset| {
            (range.lba + (offset / block_bytes) as u64, offset, step.min(total - offset))
        })
    }

    /// Fills a chunk of `range` with the one block that was sent.
    fn repeat_sent(&mut self, range: Range) {
        let (first, rest) = self.sent.split_at_mut(self.block_bytes);
        self.data.copy_to(0, first);
        let copies = rest.chunks_exact_mut(self.block_bytes).take(range.blocks as usize);
        copies.for_each(|block| block.copy_from_slice(first));
    }

    fn verify(&mut self, range: Range, expected: Expected) -> Result<(), Failure> {
        if expected == Expected::Repeated {
            self.repeat_sent(range);
        }
        for (lba, offset, len) in self.chunks(range) {
            let (stored, sent) = (&mut self.stored[..len], &mut self.sent[..len]);
            self.medium.read(lba, stored)?;
            if expected == Expected::Sent {
                self.data.copy_to(offset, sent);
            }
            if expected != Expected::Anything && stored != sent {
                let same = stored.iter().zip(&*sent).take_while(|(one, other)| one == other);
                return Err(Failure::Miscompare { offset_bytes: (offset + same.count()) as u32 });
            }
        }
        Ok(())
    }

    /// Writes the initiator's data, from `skip_bytes` on.
    fn write(&mut self, range: Range, skip_bytes: usize, durable: bool) -> Result<(), Sense> {
        self.chunks(range).try_for_each(|(lba, offset, len)| {
            self.data.copy_to(skip_bytes + offset, &mut self.sent[..len]);
            self.medium.write(lba, &self.sent[..len], durable)
        })
    }

    fn or_write(&mut self, range: Range, durable: bool) -> Result<(), Sense> {
        self.chunks(range).try_for_each(|(lba, offset, len)| {
            let (stored, sent) = (&mut self.stored[..len], &mut self.sent[..len]);
            self.medium.read(lba, stored)?;
            self.data.copy_to(offset, sent);
            stored.iter_mut().zip(&*sent).for_each(|(byte, bits)| *byte |= bits);
            self.medium.write(lba, stored, durable)
        })
    }
}
