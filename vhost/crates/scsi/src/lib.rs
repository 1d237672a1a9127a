//! The SCSI commands of a disk (SPC-4 and SBC-3), apart from any transport or device: a command
//! goes in, and out comes a reply, a checked [`Action`] on blocks, or [`Sense`].

#![forbid(unsafe_code)]

mod block;
mod inquiry;
mod mode;
mod reply;
mod sense;

pub use reply::Reply;
pub use sense::Sense;

pub const CDB_BYTES: usize = 16;
pub type Cdb = [u8; CDB_BYTES];

/// A logical unit.
#[derive(Debug, Clone)]
pub struct Disk {
    pub block_bytes: u32,
    /// At least one.
    pub size_blocks: u64,
    pub read_only: bool,
    /// Printable ASCII, at most 20 bytes.
    pub serial: String,
    /// Unique to the disk. Its NAA identifier is made from this.
    pub id: [u8; 16],
}

/// Blocks that lie within the disk.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Range {
    pub lba: u64,
    pub blocks: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// The command is done, and the [`Reply`] has any data for the initiator.
    Done,
    Read(Range),
    Write {
        range: Range,
        fua: bool,
    },
    Flush,
    Unmap(Range),
    WriteZeroes {
        range: Range,
        unmap: bool,
    },
}

/// The data that the initiator sent with a command.
pub trait DataOut {
    /// Copies bytes from `offset` on. Returns how many there were.
    fn copy_to(&self, offset: usize, to: &mut [u8]) -> usize;
}

mod opcode {
    pub const TEST_UNIT_READY: u8 = 0x00;
    pub const REQUEST_SENSE: u8 = 0x03;
    pub const READ_6: u8 = 0x08;
    pub const WRITE_6: u8 = 0x0a;
    pub const INQUIRY: u8 = 0x12;
    pub const MODE_SENSE_6: u8 = 0x1a;
    pub const START_STOP_UNIT: u8 = 0x1b;
    pub const PREVENT_ALLOW_MEDIUM_REMOVAL: u8 = 0x1e;
    pub const READ_CAPACITY_10: u8 = 0x25;
    pub const READ_10: u8 = 0x28;
    pub const WRITE_10: u8 = 0x2a;
    pub const VERIFY_10: u8 = 0x2f;
    pub const SYNCHRONIZE_CACHE_10: u8 = 0x35;
    pub const WRITE_SAME_10: u8 = 0x41;
    pub const UNMAP: u8 = 0x42;
    pub const MODE_SENSE_10: u8 = 0x5a;
    pub const READ_16: u8 = 0x88;
    pub const WRITE_16: u8 = 0x8a;
    pub const VERIFY_16: u8 = 0x8f;
    pub const SYNCHRONIZE_CACHE_16: u8 = 0x91;
    pub const WRITE_SAME_16: u8 = 0x93;
    pub const SERVICE_ACTION_IN_16: u8 = 0x9e;
    pub const REPORT_LUNS: u8 = 0xa0;
    pub const READ_12: u8 = 0xa8;
    pub const WRITE_12: u8 = 0xaa;
}

/// The big-endian field of `N` bytes at `offset`.
#[inline]
fn field<const N: usize>(bytes: &[u8], offset: usize) -> u64 {
    let mut wide = [0; 8];
    wide[8 - N..].copy_from_slice(&bytes[offset..offset + N]);
    u64::from_be_bytes(wide)
}

impl Disk {
    /// Decodes a command for this disk.
    #[inline]
    pub fn execute(
        &self,
        cdb: &Cdb,
        data: &impl DataOut,
        reply: &mut Reply,
    ) -> Result<Action, Sense> {
        self.transfer(cdb).unwrap_or_else(|| self.execute_other(cdb, data, reply))
    }

    #[cold]
    fn execute_other(
        &self,
        cdb: &Cdb,
        data: &dyn DataOut,
        reply: &mut Reply,
    ) -> Result<Action, Sense> {
        reply.clear();
        match cdb[0] {
            opcode::SYNCHRONIZE_CACHE_10 | opcode::SYNCHRONIZE_CACHE_16 => return self.sync(cdb),
            opcode::UNMAP => return self.unmap(cdb, data),
            opcode::WRITE_SAME_10 | opcode::WRITE_SAME_16 => return self.write_same(cdb, data),
            // Stopping a disk writes its cache out. Nothing else about it changes.
            opcode::START_STOP_UNIT if cdb[4] & 1 == 0 => return Ok(Action::Flush),
            opcode::TEST_UNIT_READY
            | opcode::START_STOP_UNIT
            | opcode::PREVENT_ALLOW_MEDIUM_REMOVAL => {}
            opcode::VERIFY_10 | opcode::VERIFY_16 => self.verify(cdb)?,
            opcode::REQUEST_SENSE => Sense::NONE.report(cdb, reply),
            opcode::INQUIRY => inquiry::inquiry(Some(self), cdb, reply)?,
            opcode::REPORT_LUNS => inquiry::report_luns(cdb, reply)?,
            opcode::MODE_SENSE_6 | opcode::MODE_SENSE_10 => self.mode_sense(cdb, reply)?,
            opcode::READ_CAPACITY_10 => self.read_capacity_10(reply),
            opcode::SERVICE_ACTION_IN_16 => self.read_capacity_16(cdb, reply)?,
            _ => return Err(Sense::INVALID_OPCODE),
        }
        Ok(Action::Done)
    }
}

/// Answers a command to a LUN that the target does not have (SAM-5, 5.11).
pub fn execute_absent(cdb: &Cdb, reply: &mut Reply) -> Result<Action, Sense> {
    reply.clear();
    match cdb[0] {
        opcode::INQUIRY => inquiry::inquiry(None, cdb, reply)?,
        opcode::REPORT_LUNS => inquiry::report_luns(cdb, reply)?,
        opcode::REQUEST_SENSE => Sense::LUN_NOT_SUPPORTED.report(cdb, reply),
        _ => return Err(Sense::LUN_NOT_SUPPORTED),
    }
    Ok(Action::Done)
}

#[cfg(test)]
mod tests;
