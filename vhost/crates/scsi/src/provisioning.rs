//! Thin provisioning (SBC-3, 4.7): UNMAP, WRITE SAME and GET LBA STATUS.

use crate::block::extent;
use crate::task::Steps;
use crate::{Action, Cdb, DataOut, Disk, Medium, Range, Reply, Request, Sense};
use crate::{field, opcode, parameters};

/// The most that one UNMAP or WRITE SAME covers.
const MAX_ERASE_BYTES: u64 = 1 << 30;
pub(crate) const MAX_UNMAP_RANGES: usize = 256;
const HEADER_BYTES: usize = 8;
const DESCRIPTOR_BYTES: usize = 16;
/// Bounds on one GET LBA STATUS. The initiator asks again from where the answer ends.
const MAX_RUNS: u64 = 64;
const MAX_PROBES: usize = 4096;

/// The blocks in a page, which is the least that any bdev gives back.
pub(crate) fn granule_blocks(block_bytes: u32) -> u64 {
    4096u32.div_ceil(block_bytes).into()
}

impl Disk {
    pub(crate) fn max_write_same_blocks(&self) -> u64 {
        MAX_ERASE_BYTES / u64::from(self.block_bytes)
    }

    /// libiscsi takes a larger figure for a broken page.
    pub(crate) fn max_unmap_blocks(&self) -> u64 {
        self.max_write_same_blocks().min(1 << 20)
    }

    /// Every range is checked before any is unmapped.
    pub(crate) fn unmap(&self, cdb: &Cdb, data: &dyn DataOut) -> Result<Action, Sense> {
        const ANCHOR: u8 = 0x01;
        if cdb[1] & ANCHOR != 0 {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        let list_bytes = field::<2>(cdb, 7);
        if list_bytes == 0 {
            return Ok(Action::Done);
        }
        // With room for one too many, to see it.
        let mut room = [0; HEADER_BYTES + (MAX_UNMAP_RANGES + 1) * DESCRIPTOR_BYTES];
        let list = parameters(data, list_bytes.min(room.len() as u64), &mut room)?;
        let (header, body) =
            list.split_at_checked(HEADER_BYTES).ok_or(Sense::PARAMETER_LIST_LENGTH)?;
        let body = &body[..body.len().min(field::<2>(header, 2) as usize)];
        let extents =
            body.chunks_exact(DESCRIPTOR_BYTES).map(|it| (field::<8>(it, 0), field::<4>(it, 8)));
        let blocks: u64 = extents.clone().map(|(_, blocks)| blocks).sum();
        if extents.len() > MAX_UNMAP_RANGES || blocks > self.max_unmap_blocks() {
            return Err(Sense::INVALID_PARAMETER);
        }
        let count = extents.len();
        let mut ranges = extents.map(|extent| self.range(extent));
        Ok(match count {
            0 => Action::Done,
            1 => Action::Request(Request::Unmap(ranges.next().expect("there is one")?)),
            _ => self.task(Steps::Unmap(ranges.collect::<Result<_, _>>()?)),
        })
    }

    pub(crate) fn write_same(
        &self,
        cdb: &Cdb,
        data: &dyn DataOut,
        durable: bool,
    ) -> Result<Action, Sense> {
        const UNMAP: u8 = 0x08;
        let no_data_out = u8::from(cdb[0] == opcode::WRITE_SAME_16);
        let range = self.range(extent(cdb))?;
        if cdb[1] & !(UNMAP | no_data_out) != 0
            || !(1..=self.max_write_same_blocks()).contains(&range.blocks.into())
        {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        if cdb[1] & no_data_out == 0 {
            self.check_sent(data, 1)?;
            let is_zero = |offset| {
                let mut part = [0; 512];
                data.copy_to(offset, &mut part);
                part == [0; 512]
            };
            // A pattern is written even with UNMAP, as unmapped blocks would not read as it.
            if !(0..self.block_bytes as usize).step_by(512).all(is_zero) {
                return Ok(self.task(Steps::WriteSame { range, durable }));
            }
        }
        Ok(Action::Request(Request::WriteZeroes { range, unmap: cdb[1] & UNMAP != 0, durable }))
    }

    pub(crate) fn get_lba_status(&self, cdb: &Cdb) -> Result<Action, Sense> {
        let (lba, allocation_bytes) = extent(cdb);
        self.range((lba, 1))?;
        Ok(self.task(Steps::LbaStatus { lba, end: self.size_blocks, allocation_bytes }))
    }
}

/// Reports the runs of `blocks` from its start. What is called deallocated has no data. A small
/// hole after a long run of data may be called mapped, which the standard allows.
pub(crate) fn lba_status(
    medium: &mut dyn Medium,
    mut blocks: std::ops::Range<u64>,
    granule: u64,
    allocation_bytes: u64,
    reply: &mut Reply,
) {
    let room = allocation_bytes.saturating_sub(HEADER_BYTES as u64) / DESCRIPTOR_BYTES as u64;
    let mut probes = 0;
    reply.pad_to(HEADER_BYTES);
    for _ in 0..room.clamp(1, MAX_RUNS) {
        if blocks.is_empty() || probes >= MAX_PROBES {
            break;
        }
        let (start, limit) = (blocks.start, blocks.end.min(blocks.start + u64::from(u32::MAX)));
        // Whether there is data in `granules` from `lba` on, and where they end.
        let mut probe = |lba: u64, granules: u64| {
            let end = limit.min((lba / granule + granules) * granule);
            probes += 1;
            (medium.may_have_data(Range { lba, blocks: (end - lba) as u32 }), end)
        };
        let (mapped, mut end) = probe(start, 1);
        // Steps grow with the run, and shrink again to find the end of a hole.
        let mut max_step = u64::MAX;
        while end < limit && max_step > 0 {
            let step = ((end - start) / granule / 64).clamp(1, max_step);
            match probe(end, step) {
                (found, next) if found == mapped => end = next,
                _ if mapped => break,
                _ => max_step = step / 2,
            }
        }
        reply.put_be::<8>(start);
        reply.put_be::<4>(end - start);
        reply.put(&[u8::from(!mapped), 0, 0, 0]);
        blocks.start = end;
    }
    reply.set_length::<4>(0);
    reply.limit(allocation_bytes);
}
