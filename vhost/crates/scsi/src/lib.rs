//! The SCSI commands of a disk (SPC-4 and SBC-3), independent of any transport or device. A command
//! goes in, and the result is a [`Reply`], a checked [`Action`] for the caller to carry out, or a
//! [`Failure`].
//!
//! A [`Disk`] is the fixed description that one initiator sees. A [`Unit`] is the logical unit's
//! changing state, such as reservations, which all initiators of the disk share.

#![forbid(unsafe_code)]

mod block;
mod cdb;
mod commands;
mod inquiry;
mod maintenance;
mod mode;
mod provisioning;
mod reply;
mod reservation;
mod sense;
mod task;
mod unit;
mod wire;

pub use cdb::{CDB_BYTES, Cdb};
pub use reply::Reply;
pub use reservation::MAX_REGISTRATIONS;
pub use sense::{Failure, Sense};
pub use task::{Medium, Task};
pub use unit::{Attention, Change, Permissions, StateError, Unit};

use commands::{StartStopUnitCdb, opcode};
use wire::{U16, wire_structs};

wire_structs! {
    struct SendDiagnosticCdb {
        opcode: u8,
        flags: u8,
        reserved: u8,
        parameter_list_length: U16,
    }
}

/// How writes should be aligned. The default says that any logical block will do.
#[derive(Debug, Clone, Copy, Default)]
pub struct Topology {
    /// A physical block is two to this power of logical blocks. It is less than 16.
    pub physical_exponent: u8,
    /// The first logical block that begins a physical one.
    pub lowest_aligned_lba: u8,
    /// The least size of an efficient write, or 0.
    pub granularity_blocks: u16,
}

/// A logical unit, as one initiator sees it.
#[derive(Debug, Clone)]
pub struct Disk {
    /// A power of two from 512 to 65,536.
    pub block_bytes: u32,
    /// At least one.
    pub size_blocks: u64,
    /// The unit in which an unmap frees space, or 0 if that is a page or less.
    pub unmap_granularity_bytes: u32,
    pub topology: Topology,
    pub read_only: bool,
    /// Whether the disk supports the commands that change a [`Unit`]: reservations and MODE SELECT.
    pub changeable: bool,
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

/// One request to the device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Request {
    Read(Range),
    Write { range: Range, durable: bool },
    Flush,
    Unmap(Range),
    WriteZeroes { range: Range, unmap: bool, durable: bool },
}

/// What is left to do for a command.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Action {
    /// The command is done, and the [`Reply`] holds any data for the initiator.
    Done,
    Request(Request),
    /// The command takes several steps. Pass it to [`Task::run`].
    Task(Task),
    /// The command changes the unit. Pass it to [`Unit::apply`] once no other command is in flight.
    Change(Change),
}

/// The data that the initiator sent with a command.
pub trait DataOut {
    fn len_bytes(&self) -> usize;

    /// Copies bytes from `offset` on. Returns how many there were.
    fn copy_to(&self, offset: usize, to: &mut [u8]) -> usize;
}

impl DataOut for Vec<u8> {
    fn len_bytes(&self) -> usize {
        self.len()
    }

    fn copy_to(&self, offset: usize, to: &mut [u8]) -> usize {
        let rest = self.get(offset..).unwrap_or_default();
        let count = rest.len().min(to.len());
        to[..count].copy_from_slice(&rest[..count]);
        count
    }
}

/// Copies a parameter list of `len_bytes` to the start of `buffer`.
fn parameters<'a>(
    data: &dyn DataOut,
    len_bytes: u64,
    buffer: &'a mut [u8],
) -> Result<&'a [u8], Sense> {
    let list = buffer.get_mut(..len_bytes as usize).ok_or(Sense::PARAMETER_LIST_LENGTH)?;
    if data.copy_to(0, list) < list.len() {
        return Err(Sense::PARAMETER_LIST_LENGTH);
    }
    Ok(list)
}

impl Disk {
    /// Decodes any command from `initiator`. Its only effect on `unit` is to consume a unit
    /// attention.
    pub fn execute(
        &self,
        unit: &mut Unit,
        initiator: &str,
        cdb: &Cdb,
        data: &dyn DataOut,
        reply: &mut Reply,
    ) -> Result<Action, Failure> {
        reply.clear();
        self.admit(unit, initiator, cdb)?;
        let durable = unit.write_through;
        if let Some(request) = self.transfer(cdb, durable) {
            return Ok(Action::Request(request?));
        }
        Ok(match cdb.opcode {
            opcode::SYNCHRONIZE_CACHE_10 | opcode::SYNCHRONIZE_CACHE_16 => {
                Action::Request(self.sync(cdb)?)
            }
            // Stopping a disk flushes its cache, and has no other effect.
            opcode::START_STOP_UNIT if !cdb.parse::<StartStopUnitCdb>().starts() => {
                Action::Request(Request::Flush)
            }
            opcode::UNMAP => self.unmap(cdb, data)?,
            opcode::WRITE_SAME_10 | opcode::WRITE_SAME_16 => self.write_same(cdb, data, durable)?,
            opcode::VERIFY_10 | opcode::VERIFY_12 | opcode::VERIFY_16 => self.verify(cdb, data)?,
            opcode::WRITE_AND_VERIFY_10
            | opcode::WRITE_AND_VERIFY_12
            | opcode::WRITE_AND_VERIFY_16 => self.write_and_verify(cdb, data)?,
            opcode::COMPARE_AND_WRITE => self.compare_and_write(cdb, data, durable)?,
            opcode::ORWRITE_16 => self.or_write(cdb, data, durable)?,
            opcode::SERVICE_ACTION_IN_16 if cdb.service_action() == commands::GET_LBA_STATUS => {
                self.get_lba_status(cdb)?
            }
            opcode::MODE_SELECT_6 | opcode::MODE_SELECT_10 => self.mode_select(cdb, data)?,
            opcode::PERSISTENT_RESERVE_OUT => Action::Change(reservation::decode(cdb, data)?),
            opcode::RESERVE_6 | opcode::RESERVE_10 | opcode::RELEASE_6 | opcode::RELEASE_10 => {
                Action::Change(reservation::decode_legacy(cdb)?)
            }
            _ => self.answer(unit, initiator, cdb, reply).map(|()| Action::Done)?,
        })
    }

    /// Answers the commands that neither access the medium nor change the unit.
    fn answer(
        &self,
        unit: &mut Unit,
        initiator: &str,
        cdb: &Cdb,
        reply: &mut Reply,
    ) -> Result<(), Sense> {
        const SELFTEST_PF_DEVOFFL_UNITOFFL: u8 = 0x17;
        const PROTECTION_AND_FMTDATA: u8 = 0xd0;
        match cdb.opcode {
            opcode::TEST_UNIT_READY
            | opcode::START_STOP_UNIT
            | opcode::PREVENT_ALLOW_MEDIUM_REMOVAL => {}
            // Formatting to the current format, and the default self-test, succeed without any
            // work.
            opcode::FORMAT_UNIT if cdb.flags & PROTECTION_AND_FMTDATA == 0 => {}
            opcode::SEND_DIAGNOSTIC
                if cdb.flags & !SELFTEST_PF_DEVOFFL_UNITOFFL == 0
                    && cdb.parse::<SendDiagnosticCdb>().parameter_list_length == 0 => {}
            opcode::PRE_FETCH_10 | opcode::PRE_FETCH_16 => self.pre_fetch(cdb)?,
            opcode::REQUEST_SENSE => {
                unit.take_attention(initiator).unwrap_or(Sense::NONE).report(cdb, reply);
            }
            opcode::INQUIRY => inquiry::inquiry(Some(self), cdb, reply)?,
            opcode::REPORT_LUNS => {
                inquiry::report_luns(cdb, reply)?;
                unit.clear_attention(initiator, Attention::LunsChanged);
            }
            opcode::MODE_SENSE_6 | opcode::MODE_SENSE_10 => self.mode_sense(unit, cdb, reply)?,
            opcode::READ_CAPACITY_10 => self.read_capacity_10(reply),
            opcode::SERVICE_ACTION_IN_16 => self.read_capacity_16(cdb, reply),
            opcode::READ_DEFECT_DATA_10 | opcode::READ_DEFECT_DATA_12 => block::defects(cdb, reply),
            opcode::PERSISTENT_RESERVE_IN => unit.report_reservations(cdb, reply),
            opcode::MAINTENANCE_IN => self.report_supported(cdb, reply)?,
            _ => return Err(Sense::INVALID_FIELD_IN_CDB),
        }
        Ok(())
    }
}

/// Answers a command to a LUN that the target does not have (SAM-5, 5.11).
pub fn execute_absent(cdb: &Cdb, reply: &mut Reply) -> Result<Action, Failure> {
    reply.clear();
    match cdb.opcode {
        opcode::INQUIRY => inquiry::inquiry(None, cdb, reply)?,
        opcode::REPORT_LUNS => inquiry::report_luns(cdb, reply)?,
        opcode::REQUEST_SENSE => Sense::LUN_NOT_SUPPORTED.report(cdb, reply),
        _ => return Err(Sense::LUN_NOT_SUPPORTED.into()),
    }
    Ok(Action::Done)
}

#[cfg(test)]
mod tests;
