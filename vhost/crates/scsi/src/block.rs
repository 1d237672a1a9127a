//! The commands that address blocks (SBC-3, clause 5). Every [`Range`] that this module returns has
//! been checked to lie within the disk.

use crate::task::{Expected, Operation};
use crate::wire::{U16, U32, U64, u24, wire_structs, zeroed};
use crate::{Action, Cdb, DataOut, Disk, Permissions, Range, Reply, Request, Sense, opcode};

/// RDPROTECT, WRPROTECT or VRPROTECT. The disk has no protection information.
const PROTECT: u8 = 0xe0;
const FUA: u8 = 0x08;
/// The operation code of each WRITE is that of its READ with this bit set.
const WRITE_BIT: u8 = 0x02;
/// The most that one command reads, writes or verifies. Any 10-byte command fits.
pub(crate) const MAX_TRANSFER_BLOCKS: u64 = 1 << 16;

wire_structs! {
    struct ReadWrite6Cdb {
        opcode: u8,
        /// The top three bits are reserved.
        lba: [u8; 3],
        /// Zero means 256.
        length: u8,
    }

    struct CompareAndWriteCdb {
        opcode: u8,
        flags: u8,
        lba: U64,
        reserved: [u8; 3],
        blocks: u8,
    }

    struct ReadDefectData10Cdb {
        opcode: u8,
        reserved_1: u8,
        lists_and_format: u8,
        reserved_3: [u8; 4],
        allocation_length: U16,
    }

    struct ReadDefectData12Cdb {
        opcode: u8,
        lists_and_format: u8,
        address_descriptor_index: U32,
        allocation_length: U32,
    }

    struct DefectListHeader {
        reserved: u8,
        lists_and_format: u8,
        /// The list's length in the 10-byte command. The 12-byte one has four more bytes for it.
        length: U16,
    }

    struct ReadCapacity10Data {
        last_lba: U32,
        block_bytes: U32,
    }

    struct ReadCapacity16Data {
        last_lba: U64,
        block_bytes: U32,
        protection: u8,
        exponents: u8,
        provisioning_and_lowest_aligned_lba: U16,
        reserved: [u8; 16],
    }
}

/// The BYTCHK field of VERIFY and of WRITE AND VERIFY.
fn byte_check(cdb: &Cdb) -> u8 {
    cdb.flags >> 1 & 0x03
}

impl Disk {
    #[inline]
    pub(crate) fn range(&self, (lba, blocks): (u64, u64)) -> Result<Range, Sense> {
        if lba.saturating_add(blocks) > self.size_blocks {
            return Err(Sense::LBA_OUT_OF_RANGE);
        }
        Ok(Range { lba, blocks: blocks as u32 })
    }

    /// Checks the range and the flags of a command that transfers its blocks.
    #[inline]
    fn transfer_range(&self, extent: (u64, u64), flags: u8) -> Result<Range, Sense> {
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

    /// Decodes a valid READ, WRITE or SYNCHRONIZE CACHE that `permissions` allows, without access
    /// to the [`Unit`](crate::Unit). Any other command gives `None`, and needs
    /// [`execute`](Self::execute).
    #[inline]
    pub fn decode_permitted_io(&self, permissions: Permissions, cdb: &Cdb) -> Option<Request> {
        match self.transfer(cdb, permissions.write_through) {
            Some(Ok(request @ Request::Read(_))) if permissions.read => Some(request),
            Some(Ok(request @ Request::Write { .. })) if permissions.write => Some(request),
            None if permissions.write
                && matches!(
                    cdb.opcode,
                    opcode::SYNCHRONIZE_CACHE_10 | opcode::SYNCHRONIZE_CACHE_16
                ) =>
            {
                self.sync(cdb).ok()
            }
            _ => None,
        }
    }

    /// The fast path of [`decode_permitted_io`](Self::decode_permitted_io), for a READ (if
    /// `is_read`) or a WRITE of 10 or 16 bytes. Returns its range and whether it must be durable.
    /// It does not branch on the direction, which a mix of reads and writes makes unpredictable.
    #[inline(always)]
    pub fn decode_simple_transfer(
        &self,
        permissions: Permissions,
        cdb: &Cdb,
        is_read: bool,
    ) -> Option<(Range, bool)> {
        let flags = cdb.flags;
        let extent = match cdb.opcode ^ (u8::from(!is_read) * WRITE_BIT) {
            opcode::READ_10 => cdb.as_cdb10().lba_and_length(),
            opcode::READ_16 => cdb.as_cdb16().lba_and_length(),
            _ => return None,
        };
        let is_allowed =
            std::hint::select_unpredictable(is_read, permissions.read, permissions.write);
        let range = self.transfer_range(extent, flags).ok().filter(|_| is_allowed)?;
        Some((range, !is_read & (permissions.write_through | (flags & FUA != 0))))
    }

    /// Decodes a READ or WRITE, or returns `None` for any other command.
    #[inline]
    pub(crate) fn transfer(&self, cdb: &Cdb, durable: bool) -> Option<Result<Request, Sense>> {
        let (extent, flags) = match cdb.opcode {
            opcode::READ_10 | opcode::WRITE_10 => (cdb.as_cdb10().lba_and_length(), cdb.flags),
            opcode::READ_16 | opcode::WRITE_16 | opcode::READ_12 | opcode::WRITE_12 => {
                (cdb.lba_and_length(), cdb.flags)
            }
            opcode::READ_6 | opcode::WRITE_6 => {
                let ReadWrite6Cdb { lba, length, .. } = cdb.parse();
                let blocks = if length == 0 { 256 } else { length.into() };
                (((u24(lba) & 0x1f_ffff).into(), blocks), 0)
            }
            _ => return None,
        };
        Some(self.transfer_range(extent, flags).map(|range| match cdb.opcode & WRITE_BIT {
            0 => Request::Read(range),
            _ => Request::Write { range, durable: durable || flags & FUA != 0 },
        }))
    }

    pub(crate) fn sync(&self, cdb: &Cdb) -> Result<Request, Sense> {
        self.range(cdb.lba_and_length()).map(|_| Request::Flush)
    }

    /// There is no read cache, and SBC-3 prescribes GOOD when the blocks do not fit in the cache.
    pub(crate) fn pre_fetch(&self, cdb: &Cdb) -> Result<(), Sense> {
        self.range(cdb.lba_and_length()).map(drop)
    }

    pub(crate) fn verify(&self, cdb: &Cdb, data: &dyn DataOut) -> Result<Action, Sense> {
        let range = self.transfer_range(cdb.lba_and_length(), cdb.flags)?;
        let expected = match byte_check(cdb) {
            2 => return Err(Sense::INVALID_FIELD_IN_CDB),
            _ if range.blocks == 0 => return Ok(Action::Done),
            0 => Expected::Anything,
            1 => self.check_sent(data, range.blocks).map(|()| Expected::Sent)?,
            _ => self.check_sent(data, 1).map(|()| Expected::Repeated)?,
        };
        Ok(self.task(Operation::Verify(range, expected)))
    }

    pub(crate) fn write_and_verify(&self, cdb: &Cdb, data: &dyn DataOut) -> Result<Action, Sense> {
        let range = self.transfer_range(cdb.lba_and_length(), cdb.flags)?;
        let expected = match byte_check(cdb) {
            0 => Expected::Anything,
            1 => Expected::Sent,
            _ => return Err(Sense::INVALID_FIELD_IN_CDB),
        };
        self.check_sent(data, range.blocks)?;
        Ok(self.task(Operation::WriteAndVerify(range, expected)))
    }

    pub(crate) fn compare_and_write(
        &self,
        cdb: &Cdb,
        data: &dyn DataOut,
        durable: bool,
    ) -> Result<Action, Sense> {
        let CompareAndWriteCdb { lba, blocks, .. } = cdb.parse();
        let range = self.transfer_range((lba.get(), blocks.into()), cdb.flags)?;
        self.check_sent(data, 2 * range.blocks)?;
        Ok(self
            .task(Operation::CompareAndWrite { range, durable: durable || cdb.flags & FUA != 0 }))
    }

    pub(crate) fn or_write(
        &self,
        cdb: &Cdb,
        data: &dyn DataOut,
        durable: bool,
    ) -> Result<Action, Sense> {
        let range = self.transfer_range(cdb.lba_and_length(), cdb.flags)?;
        self.check_sent(data, range.blocks)?;
        Ok(self.task(Operation::OrWrite { range, durable: durable || cdb.flags & FUA != 0 }))
    }

    pub(crate) fn read_capacity_10(&self, reply: &mut Reply) {
        // All ones tells the initiator to use READ CAPACITY (16).
        let last_lba = u32::try_from(self.size_blocks - 1).unwrap_or(u32::MAX).into();
        reply.put(&ReadCapacity10Data { last_lba, block_bytes: self.block_bytes.into() });
    }

    pub(crate) fn read_capacity_16(&self, cdb: &Cdb, reply: &mut Reply) {
        const LBPME: u16 = 0x8000;
        reply.put(&ReadCapacity16Data {
            last_lba: (self.size_blocks - 1).into(),
            block_bytes: self.block_bytes.into(),
            exponents: self.topology.physical_exponent,
            provisioning_and_lowest_aligned_lba: (LBPME
                | u16::from(self.topology.lowest_aligned_lba))
            .into(),
            ..zeroed()
        });
        reply.limit(cdb.as_cdb16().length);
    }
}

/// READ DEFECT DATA. The requested lists are always empty.
pub(crate) fn defects(cdb: &Cdb, reply: &mut Reply) {
    let header = |asked: u8| DefectListHeader { lists_and_format: asked & 0x1f, ..zeroed() };
    if cdb.opcode == opcode::READ_DEFECT_DATA_10 {
        let cdb: ReadDefectData10Cdb = cdb.parse();
        reply.put(&header(cdb.lists_and_format));
        reply.limit(cdb.allocation_length);
    } else {
        let cdb: ReadDefectData12Cdb = cdb.parse();
        reply.put(&header(cdb.lists_and_format));
        reply.put(&U32::ZERO);
        reply.limit(cdb.allocation_length);
    }
}
