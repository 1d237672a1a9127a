//! Thin provisioning (SBC-3, 4.7): UNMAP, WRITE SAME and GET LBA STATUS.

use crate::task::Operation;
use crate::wire::{U16, U32, U64, wire_structs, zeroed};
use crate::{Action, Cdb, DataOut, Disk, Medium, Range, Reply, Request, Sense};
use crate::{opcode, parameters};
use zerocopy::FromBytes;

/// The most that one UNMAP or WRITE SAME covers.
const MAX_ERASE_BYTES: u64 = 1 << 30;
pub(crate) const MAX_UNMAP_RANGES: usize = 256;
/// Bounds on one GET LBA STATUS. The initiator asks again from where the answer ends.
const MAX_RUNS: u64 = 64;
const MAX_PROBES: usize = 4096;

wire_structs! {
    struct UnmapHeader {
        data_length: U16,
        descriptors_length: U16,
        reserved: U32,
    }

    struct UnmapDescriptor {
        lba: U64,
        blocks: U32,
        reserved: U32,
    }

    struct LbaStatusHeader {
        /// The number of bytes after this field.
        data_length: U32,
        reserved: U32,
    }

    pub(crate) struct LbaStatusDescriptor {
        pub lba: U64,
        pub blocks: U32,
        /// 0 for mapped, and 1 for deallocated.
        pub provisioning_status: u8,
        reserved: [u8; 3],
    }
}

/// The number of blocks in a page, which is the smallest amount that any bdev frees.
pub(crate) fn granule_blocks(block_bytes: u32) -> u64 {
    4096u32.div_ceil(block_bytes).into()
}

impl Disk {
    pub(crate) fn max_write_same_blocks(&self) -> u64 {
        MAX_ERASE_BYTES / u64::from(self.block_bytes)
    }

    /// libiscsi's tests reject the Block Limits page if this is above 2^20.
    pub(crate) fn max_unmap_blocks(&self) -> u64 {
        self.max_write_same_blocks().min(1 << 20)
    }

    /// Every range is checked before any is unmapped.
    pub(crate) fn unmap(&self, cdb: &Cdb, data: &dyn DataOut) -> Result<Action, Sense> {
        const ANCHOR: u8 = 0x01;
        if cdb.flags & ANCHOR != 0 {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        let list_bytes = u64::from(cdb.as_cdb10().length);
        if list_bytes == 0 {
            return Ok(Action::Done);
        }
        // There is room for one descriptor too many, so that an overlong list is detected.
        let mut buffer =
            [0; size_of::<UnmapHeader>() + (MAX_UNMAP_RANGES + 1) * size_of::<UnmapDescriptor>()];
        let list = parameters(data, list_bytes.min(buffer.len() as u64), &mut buffer)?;
        let (header, body) =
            UnmapHeader::read_from_prefix(list).or(Err(Sense::PARAMETER_LIST_LENGTH))?;
        let body = &body[..body.len().min(header.descriptors_length.into())];
        let (descriptors, _) =
            <[UnmapDescriptor]>::ref_from_prefix(body).expect("any number of them will do");
        let extents = descriptors.iter().map(|it| (it.lba.get(), u64::from(it.blocks)));
        let blocks: u64 = extents.clone().map(|(_, blocks)| blocks).sum();
        if extents.len() > MAX_UNMAP_RANGES || blocks > self.max_unmap_blocks() {
            return Err(Sense::INVALID_PARAMETER);
        }
        let count = extents.len();
        let mut ranges = extents.map(|extent| self.range(extent));
        Ok(match count {
            0 => Action::Done,
            1 => Action::Request(Request::Unmap(ranges.next().expect("there is one")?)),
            _ => self.task(Operation::Unmap(ranges.collect::<Result<_, _>>()?)),
        })
    }

    pub(crate) fn write_same(
        &self,
        cdb: &Cdb,
        data: &dyn DataOut,
        durable: bool,
    ) -> Result<Action, Sense> {
        const UNMAP: u8 = 0x08;
        let no_data_out = u8::from(cdb.opcode == opcode::WRITE_SAME_16);
        let range = self.range(cdb.lba_and_length())?;
        if cdb.flags & !(UNMAP | no_data_out) != 0
            || !(1..=self.max_write_same_blocks()).contains(&range.blocks.into())
        {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        if cdb.flags & no_data_out == 0 {
            self.check_sent(data, 1)?;
            let is_zero = |offset| {
                let mut part = [0; 512];
                data.copy_to(offset, &mut part);
                part == [0; 512]
            };
            // A pattern is written even with UNMAP, as unmapped blocks would not read as it.
            if !(0..self.block_bytes as usize).step_by(512).all(is_zero) {
                return Ok(self.task(Operation::WriteSame { range, durable }));
            }
        }
        Ok(Action::Request(Request::WriteZeroes { range, unmap: cdb.flags & UNMAP != 0, durable }))
    }

    pub(crate) fn get_lba_status(&self, cdb: &Cdb) -> Result<Action, Sense> {
        let (lba, allocation_bytes) = cdb.lba_and_length();
        self.range((lba, 1))?;
        Ok(self.task(Operation::LbaStatus { lba, end: self.size_blocks, allocation_bytes }))
    }
}

/// Answers GET LBA STATUS with the mapped and deallocated runs from the start of `blocks`. A run
/// reported as deallocated never has data. A small hole after a long run of data may be reported as
/// mapped, which the standard allows.
pub(crate) fn lba_status(
    medium: &mut dyn Medium,
    mut blocks: std::ops::Range<u64>,
    granule: u64,
    allocation_bytes: u64,
    reply: &mut Reply,
) {
    let list_bytes = allocation_bytes.saturating_sub(size_of::<LbaStatusHeader>() as u64);
    let wanted_runs = list_bytes / size_of::<LbaStatusDescriptor>() as u64;
    let mut probes = 0;
    for _ in 0..wanted_runs.clamp(1, MAX_RUNS) {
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
        reply.put(&LbaStatusDescriptor {
            lba: start.into(),
            blocks: ((end - start) as u32).into(),
            provisioning_status: u8::from(!mapped),
            ..zeroed()
        });
        blocks.start = end;
    }
    let data_bytes = size_of::<LbaStatusHeader>() - size_of::<U32>() + reply.len_bytes();
    reply.prepend(&LbaStatusHeader { data_length: (data_bytes as u32).into(), ..zeroed() });
    reply.limit(allocation_bytes);
}
