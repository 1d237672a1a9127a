//! Translates the `scsi` crate's requests, which count blocks, to a bdev's, which count bytes, and
//! a bdev's errors to sense data.

use bdev::{Blocking, Command, Job, Op, Status};
use dma::SegmentMut;
use scsi::{Range, Request, Sense};

/// A command's data-out buffers, in guest memory.
pub struct DataOut<'a>(pub &'a [SegmentMut<'a>]);

impl scsi::DataOut for DataOut<'_> {
    fn len_bytes(&self) -> usize {
        self.0.iter().map(|segment| segment.len()).sum()
    }

    fn copy_to(&self, offset: usize, to: &mut [u8]) -> usize {
        dma::copy_out(self.0, offset, to)
    }
}

#[inline]
pub fn command(request: Request, block_bytes: u32) -> Command {
    let block_bytes = u64::from(block_bytes);
    let on = |op, Range { lba, blocks }, durable| Command {
        op,
        offset_bytes: lba * block_bytes,
        len_bytes: u64::from(blocks) * block_bytes,
        durable,
    };
    match request {
        Request::Read(range) => on(Op::Read, range, false),
        Request::Write { range, durable } => on(Op::Write, range, durable),
        Request::Flush => Command::FLUSH,
        Request::Unmap(range) => on(Op::Unmap, range, false),
        Request::WriteZeroes { range, unmap, durable } => {
            on(if unmap { Op::UnmapZeroes } else { Op::WriteZeroes }, range, durable)
        }
    }
}

pub fn sense(op: Op, failure: Status) -> Sense {
    match failure {
        Status::OutOfRange => Sense::LBA_OUT_OF_RANGE,
        Status::ReadOnly => Sense::WRITE_PROTECTED,
        Status::NoSpace => Sense::NO_SPACE,
        _ if op == Op::Read => Sense::READ_ERROR,
        _ => Sense::WRITE_ERROR,
    }
}

/// A unit's bdev, for commands that run off the reactor.
pub struct Medium(pub Blocking);

impl Medium {
    fn command(&self, request: Request) -> Command {
        command(request, self.0.bdev().block_bytes())
    }

    fn offset_bytes(&self, lba: u64) -> u64 {
        lba * u64::from(self.0.bdev().block_bytes())
    }

    fn run(&mut self, op: Op, jobs: Vec<Job<'_>>) -> Result<(), Sense> {
        self.0.run(jobs).map_err(|status| sense(op, status))
    }

    pub fn flush(&mut self) -> Result<(), Sense> {
        self.run(Op::Flush, vec![Job::NoData(Command::FLUSH)])
    }
}

impl scsi::Medium for Medium {
    fn read(&mut self, lba: u64, to: &mut [u8]) -> Result<(), Sense> {
        self.run(Op::Read, vec![Job::read(self.offset_bytes(lba), to)])
    }

    fn write(&mut self, lba: u64, from: &[u8], durable: bool) -> Result<(), Sense> {
        let (offset_bytes, from) = (self.offset_bytes(lba), vec![from.into()]);
        self.run(Op::Write, vec![Job::Write { offset_bytes, from, durable }])
    }

    fn unmap(&mut self, ranges: &[Range]) -> Result<(), Sense> {
        let jobs = ranges.iter().map(|&range| Job::NoData(self.command(Request::Unmap(range))));
        self.run(Op::Unmap, jobs.collect())
    }

    fn may_have_data(&mut self, range: Range) -> bool {
        let Command { offset_bytes, len_bytes, .. } = self.command(Request::Read(range));
        self.0.bdev().backend().may_have_data(offset_bytes, len_bytes)
    }
}
