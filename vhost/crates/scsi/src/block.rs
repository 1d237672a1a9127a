//! The commands that name blocks (SBC-3, clause 5). Every range leaves here within the disk.

use crate::{Action, Cdb, DataOut, Disk, Range, Reply, Sense, field, opcode};

const PROTECT: u8 = 0xe0;
const FUA: u8 = 0x08;
const READ_CAPACITY_16: u8 = 0x10;
/// The most that one UNMAP or WRITE SAME covers.
const MAX_ERASE_BYTES: u64 = 1 << 30;

/// The address and length of a 10- or 16-byte command.
#[inline]
fn extent(cdb: &Cdb) -> (u64, u64) {
    match cdb[0] >> 5 {
        4 => (field::<8>(cdb, 2), field::<4>(cdb, 10)),
        _ => (field::<4>(cdb, 2), field::<2>(cdb, 7)),
    }
}

impl Disk {
    pub(crate) fn max_erase_blocks(&self) -> u64 {
        MAX_ERASE_BYTES / u64::from(self.block_bytes)
    }

    #[inline]
    fn range(&self, lba: u64, blocks: u64) -> Result<Range, Sense> {
        if lba.saturating_add(blocks) > self.size_blocks {
            return Err(Sense::LBA_OUT_OF_RANGE);
        }
        Ok(Range { lba, blocks: blocks as u32 })
    }

    #[inline]
    fn writable(&self) -> Result<(), Sense> {
        if self.read_only { Err(Sense::WRITE_PROTECTED) } else { Ok(()) }
    }

    /// Decodes a READ or WRITE, or returns `None` for any other command.
    #[inline]
    pub(crate) fn transfer(&self, cdb: &Cdb) -> Option<Result<Action, Sense>> {
        let ((lba, blocks), flags) = match cdb[0] {
            opcode::READ_10 | opcode::WRITE_10 | opcode::READ_16 | opcode::WRITE_16 => {
                (extent(cdb), cdb[1])
            }
            opcode::READ_12 | opcode::WRITE_12 => {
                ((field::<4>(cdb, 2), field::<4>(cdb, 6)), cdb[1])
            }
            opcode::READ_6 | opcode::WRITE_6 => {
                let blocks = if cdb[4] == 0 { 256 } else { cdb[4].into() };
                ((field::<3>(cdb, 1) & 0x1f_ffff, blocks), 0)
            }
            _ => return None,
        };
        // Each WRITE's code is its READ's with this bit set.
        let is_write = cdb[0] & 0x02 != 0;
        Some(if flags & PROTECT != 0 {
            Err(Sense::INVALID_FIELD_IN_CDB)
        } else if is_write {
            let range = self.writable().and_then(|()| self.range(lba, blocks));
            range.map(|range| Action::Write { range, fua: flags & FUA != 0 })
        } else {
            self.range(lba, blocks).map(Action::Read)
        })
    }

    pub(crate) fn sync(&self, cdb: &Cdb) -> Result<Action, Sense> {
        let (lba, blocks) = extent(cdb);
        self.range(lba, blocks).map(|_| Action::Flush)
    }

    /// Checks the range only. Comparing bytes is not offered.
    pub(crate) fn verify(&self, cdb: &Cdb) -> Result<(), Sense> {
        const BYTCHK: u8 = 0x06;
        if cdb[1] & (PROTECT | BYTCHK) != 0 {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        let (lba, blocks) = extent(cdb);
        self.range(lba, blocks).map(drop)
    }

    pub(crate) fn unmap(&self, cdb: &Cdb, data: &dyn DataOut) -> Result<Action, Sense> {
        const HEADER: usize = 8;
        const DESCRIPTOR: usize = 16;
        let anchor = cdb[1] & 1 != 0;
        if anchor {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        self.writable()?;
        let list_bytes = field::<2>(cdb, 7) as usize;
        if list_bytes == 0 {
            return Ok(Action::Done);
        }
        let mut list = [0; HEADER + DESCRIPTOR];
        let sent = data.copy_to(0, &mut list);
        if list_bytes < HEADER || sent < list_bytes.min(list.len()) {
            return Err(Sense::PARAMETER_LIST_LENGTH);
        }
        let descriptor_bytes = (field::<2>(&list, 2) as usize).min(list_bytes - HEADER);
        let (lba, blocks) = (field::<8>(&list, HEADER), field::<4>(&list, HEADER + 8));
        // The Block Limits page allows one descriptor.
        match descriptor_bytes / DESCRIPTOR {
            0 => Ok(Action::Done),
            1 if blocks <= self.max_erase_blocks() => self.range(lba, blocks).map(Action::Unmap),
            _ => Err(Sense::INVALID_PARAMETER),
        }
    }

    /// Takes a block of zeroes only, which is what Linux sends.
    pub(crate) fn write_same(&self, cdb: &Cdb, data: &dyn DataOut) -> Result<Action, Sense> {
        const UNMAP: u8 = 0x08;
        let no_data_out = u8::from(cdb[0] == opcode::WRITE_SAME_16);
        let (lba, blocks) = extent(cdb);
        if cdb[1] & !(UNMAP | no_data_out) != 0 || !(1..=self.max_erase_blocks()).contains(&blocks)
        {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        self.writable()?;
        let range = self.range(lba, blocks)?;
        let is_zero = |offset| {
            let mut part = [0; 512];
            data.copy_to(offset, &mut part) == part.len() && part == [0; 512]
        };
        if cdb[1] & no_data_out == 0 && !(0..self.block_bytes as usize).step_by(512).all(is_zero) {
            return Err(Sense::INVALID_PARAMETER);
        }
        Ok(Action::WriteZeroes { range, unmap: cdb[1] & UNMAP != 0 })
    }

    pub(crate) fn read_capacity_10(&self, reply: &mut Reply) {
        reply.put_be::<4>((self.size_blocks - 1).min(u32::MAX.into()));
        reply.put_be::<4>(self.block_bytes.into());
    }

    pub(crate) fn read_capacity_16(&self, cdb: &Cdb, reply: &mut Reply) -> Result<(), Sense> {
        const LBPME: u8 = 0x80;
        if cdb[1] & 0x1f != READ_CAPACITY_16 {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        reply.put_be::<8>(self.size_blocks - 1);
        reply.put_be::<4>(self.block_bytes.into());
        reply.put(&[0, 0, LBPME]);
        reply.pad_to(32);
        reply.limit(field::<4>(cdb, 10));
        Ok(())
    }
}
