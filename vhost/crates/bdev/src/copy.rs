//! Copies a range from one bdev to another, and keeps it sparse.

use crate::{Access, Bdev, Blocking, Command, Error, Job, Op};
use dma::Buffer;
use reactor::Handle;
use std::ops::Range;
use std::sync::Arc;

const CHUNK_BYTES: u64 = 4 << 20;
/// The smallest run of zeroes that becomes a hole. It is a multiple of every block size.
const HOLE_BYTES: usize = 64 << 10;

/// Makes `range` of `to` read as that of `from`, durably. Returns how many bytes were not zeroes.
pub fn copy(
    from: &Arc<Bdev>,
    to: &Arc<Bdev>,
    range: Range<u64>,
    reactor: &Handle,
) -> Result<u64, Error> {
    copy_in_steps(from, to, range, reactor, |_| Ok(()))
}

/// Like [`copy`], but calls `before_step` with the offset of each step, and stops if that fails.
pub fn copy_in_steps(
    from: &Arc<Bdev>,
    to: &Arc<Bdev>,
    range: Range<u64>,
    reactor: &Handle,
    before_step: impl Fn(u64) -> Result<(), Error>,
) -> Result<u64, Error> {
    let block_bytes = u64::from(from.block_bytes().max(to.block_bytes()));
    let size_bytes = from.size_bytes().min(to.size_bytes());
    if range.end > size_bytes || !(range.start | range.end).is_multiple_of(block_bytes) {
        return Err(Error::BadCopyRange { range_bytes: range, block_bytes, size_bytes });
    }
    let _claims =
        (from.claim("a copy".into(), Access::Read)?, to.claim("a copy".into(), Access::Write)?);
    let (mut reader, mut writer) = (Blocking::open(from, reactor)?, Blocking::open(to, reactor)?);
    let (mut buffer, mut data_bytes) = (Buffer::zeroed(CHUNK_BYTES as usize)?, 0);
    for start in range.clone().step_by(CHUNK_BYTES as usize) {
        before_step(start)?;
        let len = CHUNK_BYTES.min(range.end - start);
        let mut jobs = Vec::new();
        let erase = |offset, len, jobs: &mut Vec<_>| {
            if to.backend().may_have_data(offset, len) {
                jobs.push(Job::NoData(Command::new(Op::UnmapZeroes, offset, len)));
            }
        };
        if from.backend().may_have_data(start, len) {
            reader.read(start, &mut buffer[..len as usize])?;
            let has_data = |part: &[u8]| part.iter().fold(0, |any, byte| any | byte) != 0;
            let parts: Vec<_> = buffer[..len as usize]
                .chunks(HOLE_BYTES)
                .map(|part| (has_data(part), part.len()))
                .collect();
            let (mut rest, mut offset) = (&buffer[..], start);
            for run in parts.chunk_by(|one, next| one.0 == next.0) {
                let (data, tail) = rest.split_at(run.iter().map(|part| part.1).sum());
                if run[0].0 {
                    jobs.push(Job::write(offset, data));
                    data_bytes += data.len() as u64;
                } else {
                    erase(offset, data.len() as u64, &mut jobs);
                }
                (rest, offset) = (tail, offset + data.len() as u64);
            }
        } else {
            erase(start, len, &mut jobs);
        }
        writer.run(jobs).map_err(|status| writer.error(Op::Write, status))?;
    }
    writer.execute(Command::FLUSH).map(|()| data_bytes)
}
