//! Between the `scsi` crate's terms and a bdev's.

use bdev::{Blocking, Command, Op, Status};
use dma::Segment;
use scsi::{Range, Request, Sense};

pub struct DataOut<'a>(pub &'a [Segment]);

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

pub struct Medium(pub Blocking);

impl Medium {
    fn command(&self, request: Request) -> Command {
        command(request, self.0.bdev().block_bytes())
    }

    fn range(&self, lba: u64, data: &[u8]) -> Range {
        Range { lba, blocks: data.len() as u32 / self.0.bdev().block_bytes() }
    }

    pub fn run(&mut self, request: Request, data: Vec<Segment>) -> Result<(), Sense> {
        let command = self.command(request);
        self.0.run(vec![(command, data)]).map_err(|status| sense(command.op, status))
    }
}

impl scsi::Medium for Medium {
    fn read(&mut self, lba: u64, to: &mut [u8]) -> Result<(), Sense> {
        let request = Request::Read(self.range(lba, to));
        // SAFETY: the slice stays borrowed until the request has completed.
        self.run(request, vec![unsafe { Segment::new(to.as_mut_ptr(), to.len()) }])
    }

    fn write(&mut self, lba: u64, from: &[u8], durable: bool) -> Result<(), Sense> {
        let request = Request::Write { range: self.range(lba, from), durable };
        // SAFETY: as in `read`, and a write only reads its data.
        self.run(request, vec![unsafe { Segment::new(from.as_ptr().cast_mut(), from.len()) }])
    }

    fn unmap(&mut self, ranges: &[Range]) -> Result<(), Sense> {
        let jobs = ranges.iter().map(|&range| (self.command(Request::Unmap(range)), Vec::new()));
        self.0.run(jobs.collect()).map_err(|status| sense(Op::Unmap, status))
    }

    fn may_have_data(&mut self, range: Range) -> bool {
        let Command { offset_bytes, len_bytes, .. } = self.command(Request::Read(range));
        self.0.bdev().backend().may_have_data(offset_bytes, len_bytes)
    }
}
