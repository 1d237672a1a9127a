//! The table of supported commands. For each, it gives the operation code, how reservations affect
//! it, and the CDB usage data that REPORT SUPPORTED OPERATION CODES returns.

use crate::wire::wire_structs;
use crate::{Cdb, Disk, Sense};

pub(crate) const GET_LBA_STATUS: u8 = 0x12;
const READ_CAPACITY_16: u8 = 0x10;
const REPORT_OPERATION_CODES: u8 = 0x0c;
pub(crate) const REPORT_TASK_FUNCTIONS: u8 = 0x0d;

wire_structs! {
    pub(crate) struct StartStopUnitCdb {
        opcode: u8,
        immed: u8,
        reserved: u8,
        power_condition_modifier: u8,
        power_condition_and_flags: u8,
    }

    struct PreventAllowCdb {
        opcode: u8,
        reserved: [u8; 3],
        prevent: u8,
    }
}

impl StartStopUnitCdb {
    pub fn starts(self) -> bool {
        self.power_condition_and_flags & 0x01 != 0
    }

    fn has_power_condition(self) -> bool {
        self.power_condition_and_flags & 0xf0 != 0
    }
}

/// The conditions that block a command (SPC-4, 5.13.1, and SBC-3, 4.17).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    /// Never blocked, not even by a unit attention.
    Identify,
    /// Not blocked by any reservation.
    Free,
    /// Blocked by another initiator's RESERVE, but not by a persistent reservation.
    Probe,
    /// Blocked by another initiator's RESERVE or exclusive-access reservation.
    Read,
    /// Blocked by any reservation that excludes the initiator.
    Control,
    /// Blocked by any reservation that excludes the initiator, and by write protection.
    Write,
    /// A reservation command, which has rules of its own.
    Reservation,
}

pub(crate) struct Command {
    pub opcode: u8,
    pub action: Option<u8>,
    pub class: Class,
    /// The bits that the target looks at, in each byte between the operation code and the control
    /// byte.
    pub usage: &'static [u8],
}

macro_rules! commands {
    ($($name:ident = $code:literal $(, $action:expr)* => $class:ident $usage:expr;)*) => {
        pub(crate) mod opcode {
            $(pub const $name: u8 = $code;)*
        }
        const COMMANDS: &[&[Command]] = &[$(commands!(@ $code, $class, $usage $(, $action)*)),*];
    };
    (@ $code:literal, $class:ident, $usage:expr) => {
        &[Command { opcode: $code, action: None, class: Class::$class, usage: &$usage }]
    };
    (@ $code:literal, $class:ident, $usage:expr $(, $action:expr)+) => {
        &[$(Command { opcode: $code, action: Some($action), class: Class::$class, usage: &$usage }),+]
    };
}

/// A byte of which every bit is used.
const X: u8 = 0xff;
const DPO_FUA: u8 = 0x18;

const fn blocks_10(flags: u8) -> [u8; 8] {
    [flags, X, X, X, X, 0, X, X]
}

const fn blocks_12(flags: u8) -> [u8; 10] {
    [flags, X, X, X, X, X, X, X, X, 0]
}

const fn blocks_16(flags: u8) -> [u8; 14] {
    [flags, X, X, X, X, X, X, X, X, X, X, X, X, 0]
}

commands! {
    TEST_UNIT_READY = 0x00 => Probe [0; 4];
    REQUEST_SENSE = 0x03 => Identify [0x01, 0, 0, X];
    FORMAT_UNIT = 0x04 => Write [0; 4];
    READ_6 = 0x08 => Read [0x1f, X, X, X];
    WRITE_6 = 0x0a => Write [0x1f, X, X, X];
    INQUIRY = 0x12 => Identify [0x01, X, X, X];
    MODE_SELECT_6 = 0x15 => Control [0x10, 0, 0, X];
    RESERVE_6 = 0x16 => Reservation [0; 4];
    RELEASE_6 = 0x17 => Reservation [0; 4];
    MODE_SENSE_6 = 0x1a => Read [0x08, X, X, X];
    START_STOP_UNIT = 0x1b => Control [0, 0, 0, 0x01];
    SEND_DIAGNOSTIC = 0x1d => Control [0x04, 0, 0, 0];
    PREVENT_ALLOW_MEDIUM_REMOVAL = 0x1e => Control [0, 0, 0, 0x03];
    READ_CAPACITY_10 = 0x25 => Free [0; 8];
    READ_10 = 0x28 => Read blocks_10(DPO_FUA);
    WRITE_10 = 0x2a => Write blocks_10(DPO_FUA);
    WRITE_AND_VERIFY_10 = 0x2e => Write blocks_10(0x12);
    VERIFY_10 = 0x2f => Read blocks_10(0x16);
    PRE_FETCH_10 = 0x34 => Read blocks_10(0x02);
    SYNCHRONIZE_CACHE_10 = 0x35 => Control blocks_10(0);
    READ_DEFECT_DATA_10 = 0x37 => Read [0, 0x1f, 0, 0, 0, 0, X, X];
    WRITE_SAME_10 = 0x41 => Write blocks_10(0x08);
    UNMAP = 0x42 => Write [0, 0, 0, 0, 0, 0, X, X];
    MODE_SELECT_10 = 0x55 => Control [0x10, 0, 0, 0, 0, 0, X, X];
    RESERVE_10 = 0x56 => Reservation [0; 8];
    RELEASE_10 = 0x57 => Reservation [0; 8];
    MODE_SENSE_10 = 0x5a => Read [0x18, X, X, 0, 0, 0, X, X];
    PERSISTENT_RESERVE_IN = 0x5e, 0, 1, 2, 3 => Reservation [0, 0, 0, 0, 0, 0, X, X];
    PERSISTENT_RESERVE_OUT = 0x5f, 0, 1, 2, 3, 4, 5, 6, 7 => Reservation [0, X, 0, 0, X, X, X, X];
    READ_16 = 0x88 => Read blocks_16(DPO_FUA);
    COMPARE_AND_WRITE = 0x89 => Write [DPO_FUA, X, X, X, X, X, X, X, X, 0, 0, 0, X, 0];
    WRITE_16 = 0x8a => Write blocks_16(DPO_FUA);
    ORWRITE_16 = 0x8b => Write blocks_16(DPO_FUA);
    WRITE_AND_VERIFY_16 = 0x8e => Write blocks_16(0x12);
    VERIFY_16 = 0x8f => Read blocks_16(0x16);
    PRE_FETCH_16 = 0x90 => Read blocks_16(0x02);
    SYNCHRONIZE_CACHE_16 = 0x91 => Control blocks_16(0);
    WRITE_SAME_16 = 0x93 => Write blocks_16(0x09);
    SERVICE_ACTION_IN_16 = 0x9e, READ_CAPACITY_16, GET_LBA_STATUS => Read blocks_16(0);
    REPORT_LUNS = 0xa0 => Identify [0, X, 0, 0, 0, X, X, X, X, 0];
    MAINTENANCE_IN = 0xa3, REPORT_OPERATION_CODES, REPORT_TASK_FUNCTIONS
        => Read [0, 0x87, X, X, X, X, X, X, X, 0];
    READ_12 = 0xa8 => Read blocks_12(DPO_FUA);
    WRITE_12 = 0xaa => Write blocks_12(DPO_FUA);
    WRITE_AND_VERIFY_12 = 0xae => Write blocks_12(0x12);
    VERIFY_12 = 0xaf => Read blocks_12(0x16);
    READ_DEFECT_DATA_12 = 0xb7 => Read [0x1f, 0, 0, 0, 0, X, X, X, X, 0];
}

impl Command {
    pub fn cdb_bytes(&self) -> u16 {
        self.usage.len() as u16 + 2
    }

    fn is_change(&self) -> bool {
        self.class == Class::Reservation
            || matches!(self.opcode, opcode::MODE_SELECT_6 | opcode::MODE_SELECT_10)
    }
}

impl Disk {
    /// The commands that this disk supports, grouped by operation code.
    pub(crate) fn commands(&self) -> impl Iterator<Item = &'static [Command]> {
        COMMANDS.iter().copied().filter(|family| self.changeable || !family[0].is_change())
    }

    pub(crate) fn family(&self, opcode: u8) -> Option<&'static [Command]> {
        self.commands().find(|family| family[0].opcode == opcode)
    }

    /// Fails for a command that the disk does not have.
    pub(crate) fn classify(&self, cdb: &Cdb) -> Result<Class, Sense> {
        let family = self.family(cdb.opcode).ok_or(Sense::INVALID_OPCODE)?;
        let found =
            family.iter().find(|it| it.action.is_none_or(|action| action == cdb.service_action()));
        let command = found.ok_or(Sense::INVALID_FIELD_IN_CDB)?;
        let (start_stop, removal): (StartStopUnitCdb, PreventAllowCdb) = (cdb.parse(), cdb.parse());
        Ok(match (cdb.opcode, command.action) {
            (opcode::SERVICE_ACTION_IN_16, Some(READ_CAPACITY_16)) => Class::Free,
            // Starting the disk and allowing removal cannot harm the holder of a reservation.
            (opcode::START_STOP_UNIT, _)
                if start_stop.starts() && !start_stop.has_power_condition() =>
            {
                Class::Free
            }
            (opcode::PREVENT_ALLOW_MEDIUM_REMOVAL, _) if removal.prevent & 0x03 == 0 => Class::Free,
            _ => command.class,
        })
    }
}
