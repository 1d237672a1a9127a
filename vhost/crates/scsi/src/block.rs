//! The commands that name blocks (SBC-3, clause 5). Every range leaves here within the disk.

use crate::task::{Expected, Steps};
use crate::{Action, Cdb, DataOut, Disk, Pass, Range, Reply, Request, Sense, field, opcode};

const PROTECT: u8 = 0xe0;
const FUA: u8 = 0x08;
/// The most that one command reads, writes or verifies. Any 10-byte command fits.
pub(crate) const MAX_TRANSFER_BLOCKS: u64 = 1 << 16;

/// The address and length of a 10-, 12- or 16-byte command.
#[inline]
pub(crate) fn extent(cdb: &Cdb) -> (u64, u64) {
    match cdb[0] >> 5 {
        4 => (field::<8>(cdb, 2), field::<4>(cdb, 10)),
        5 => (field::<4>(cdb, 2), field::<4>(cdb, 6)),
        _ => (field::<4>(cdb, 2), field::<2>(cdb, 7)),
    }
}

impl Disk {
    #[inline]
    pub(crate) fn range(&self, (lba, blocks): (u64, u64)) -> Result<Range, Sense> {
        if lba.saturating_add(blocks) > self.size_blocks {
            return Err(Sense::LBA_OUT_OF_RANGE);
        }
        Ok(Range { lba, blocks: blocks as u32 })
    }

    /// The range of a command that moves its blocks, and has these `flags`.
    #[inline]
    fn moved(&self, extent: (u64, u64), flags: u8) -> Result<Range, Sense> {
        let range = self.range(extent)?;
        if flags & PROTECT != 0 || extent.1 > MAX_TRANSFER_BLOCKS {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        Ok(range)
    }

    /// Fails unless the initiator sent exactly this many blocks.
    pub(crate) fn check_sent(&self, data: &dyn DataOut, blocks: u32) -> Result<(), Sense> {
        let matches = data.len_bytes() as u64 == u64::from(blocks) * u64::from(self.block_bytes);
        if matches { Ok(()) } else { Err(Sense::INVALID_FIELD_IN_CDB) }
    }

    /// Decodes a good READ, WRITE or SYNCHRONIZE CACHE that `pass` allows, with no look at the
    /// unit. Anything else is left for [`execute`](Self::execute).
    #[inline]
    pub fn execute_quickly(&self, pass: Pass, cdb: &Cdb) -> Option<Request> {
        match self.transfer(cdb, pass.write_through) {
            Some(Ok(request @ Request::Read(_))) if pass.read => Some(request),
            Some(Ok(request @ Request::Write { .. })) if pass.write => Some(request),
            None if pass.write
                && matches!(
                    cdb[0],
                    opcode::SYNCHRONIZE_CACHE_10 | opcode::SYNCHRONIZE_CACHE_16
                ) =>
            {
                self.sync(cdb).ok()
            }
            _ => None,
        }
    }

    /// The same for a READ or else a WRITE of 10 or 16 bytes, given as two little-endian words.
    /// Returns its range and whether it must be durable. It has no branch on the direction.
    #[inline(always)]
    pub fn plain_transfer(
        &self,
        pass: Pass,
        cdb: [u64; 2],
        is_read: bool,
    ) -> Option<(Range, bool)> {
        let (high, low) = (cdb[0].swap_bytes(), cdb[1].swap_bytes());
        let (code, flags) = (cdb[0] as u8, (cdb[0] >> 8) as u8);
        let extent = match code ^ u8::from(!is_read) << 1 {
            opcode::READ_10 => (high << 16 >> 32, (high & 0xff) << 8 | low >> 56),
            opcode::READ_16 => (high << 16 | low >> 48, low << 16 >> 32),
            _ => return None,
        };
        let is_allowed = std::hint::select_unpredictable(is_read, pass.read, pass.write);
        let range = self.moved(extent, flags).ok().filter(|_| is_allowed)?;
        Some((range, !is_read & (pass.write_through | (flags & FUA != 0))))
    }

    /// Decodes a READ or WRITE, or returns `None` for any other command.
    #[inline]
    pub(crate) fn transfer(&self, cdb: &Cdb, durable: bool) -> Option<Result<Request, Sense>> {
        let (extent, flags) = match cdb[0] {
            opcode::READ_10 | opcode::WRITE_10 => {
                ((field::<4>(cdb, 2), field::<2>(cdb, 7)), cdb[1])
            }
            opcode::READ_16 | opcode::WRITE_16 | opcode::READ_12 | opcode::WRITE_12 => {
                (extent(cdb), cdb[1])
            }
            opcode::READ_6 | opcode::WRITE_6 => {
                let blocks = if cdb[4] == 0 { 256 } else { cdb[4].into() };
                ((field::<3>(cdb, 1) & 0x1f_ffff, blocks), 0)
            }
            _ => return None,
        };
        // Each WRITE's code is its READ's with this bit set.
        Some(self.moved(extent, flags).map(|range| match cdb[0] & 0x02 {
            0 => Request::Read(range),
            _ => Request::Write { range, durable: durable || flags & FUA != 0 },
        }))
    }

    pub(crate) fn sync(&self, cdb: &Cdb) -> Result<Request, Sense> {
        self.range(extent(cdb)).map(|_| Request::Flush)
    }

    /// There is no read cache, and GOOD is the status for blocks that do not fit in it.
    pub(crate) fn pre_fetch(&self, cdb: &Cdb) -> Result<(), Sense> {
        self.range(extent(cdb)).map(drop)
    }

    pub(crate) fn verify(&self, cdb: &Cdb, data: &dyn DataOut) -> Result<Action, Sense> {
        let range = self.moved(extent(cdb), cdb[1])?;
        let expected = match cdb[1] >> 1 & 0x03 {
            2 => return Err(Sense::INVALID_FIELD_IN_CDB),
            _ if range.blocks == 0 => return Ok(Action::Done),
            0 => Expected::Anything,
            1 => self.check_sent(data, range.blocks).map(|()| Expected::Sent)?,
            _ => self.check_sent(data, 1).map(|()| Expected::Repeated)?,
        };
        Ok(self.task(Steps::Verify(range, expected)))
    }

    pub(crate) fn write_and_verify(&self, cdb: &Cdb, data: &dyn DataOut) -> Result<Action, Sense> {
        let range = self.moved(extent(cdb), cdb[1])?;
        let expected = match cdb[1] >> 1 & 0x03 {
            0 => Expected::Anything,
            1 => Expected::Sent,
            _ => return Err(Sense::INVALID_FIELD_IN_CDB),
        };
        self.check_sent(data, range.blocks)?;
        Ok(self.task(Steps::WriteAndVerify(range, expected)))
    }

    pub(crate) fn compare_and_write(
        &self,
        cdb: &Cdb,
        data: &dyn DataOut,
        durable: bool,
    ) -> Result<Action, Sense> {
        let range = self.moved((field::<8>(cdb, 2), cdb[13].into()), cdb[1])?;
        self.check_sent(data, 2 * range.blocks)?;
        Ok(self.task(Steps::CompareAndWrite { range, durable: durable || cdb[1] & FUA != 0 }))
    }

    pub(crate) fn or_write(
        &self,
        cdb: &Cdb,
        data: &dyn DataOut,
        durable: bool,
    ) -> Result<Action, Sense> {
        let range = self.moved(extent(cdb), cdb[1])?;
        self.check_sent(data, range.blocks)?;
        Ok(self.task(Steps::OrWrite { range, durable: durable || cdb[1] & FUA != 0 }))
    }

    pub(crate) fn read_capacity_10(&self, reply: &mut Reply) {
        reply.put_be::<4>((self.size_blocks - 1).min(u32::MAX.into()));
        reply.put_be::<4>(self.block_bytes.into());
    }

    pub(crate) fn read_capacity_16(&self, cdb: &Cdb, reply: &mut Reply) {
        const LBPME: u8 = 0x80;
        reply.put_be::<8>(self.size_blocks - 1);
        reply.put_be::<4>(self.block_bytes.into());
        reply.put(&[0, 0, LBPME]);
        reply.pad_to(32);
        reply.limit(field::<4>(cdb, 10));
    }
}

/// READ DEFECT DATA: whichever lists are asked for are empty.
pub(crate) fn defects(cdb: &Cdb, reply: &mut Reply) {
    if cdb[0] == opcode::READ_DEFECT_DATA_10 {
        reply.put(&[0, cdb[2] & 0x1f, 0, 0]);
        reply.limit(field::<2>(cdb, 7));
    } else {
        reply.put(&[0, cdb[1] & 0x1f, 0, 0, 0, 0, 0, 0]);
        reply.limit(field::<4>(cdb, 6));
    }
}
