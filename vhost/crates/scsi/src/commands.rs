//! The one list of commands. It says which exist, what a reservation does to each, and what
//! REPORT SUPPORTED OPERATION CODES tells of them.

use crate::{Cdb, Disk, Reply, Sense, field};

pub(crate) const GET_LBA_STATUS: u8 = 0x12;
const READ_CAPACITY_16: u8 = 0x10;
const REPORT_OPERATION_CODES: u8 = 0x0c;
const REPORT_TASK_FUNCTIONS: u8 = 0x0d;

/// What keeps a command from an initiator (SPC-4, 5.13.1, and SBC-3, 4.17).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    /// Nothing, not even a unit attention.
    Identify,
    /// No reservation.
    Free,
    /// Another's RESERVE, but no persistent reservation.
    Probe,
    /// Also an exclusive-access reservation.
    Read,
    /// Any reservation.
    Control,
    /// Any reservation, and write protection.
    Write,
    /// Its own rules.
    Reservation,
}

pub(crate) struct Command {
    opcode: u8,
    action: Option<u8>,
    pub class: Class,
    /// The bits that count in each byte between the operation code and the control byte.
    usage: &'static [u8],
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
    fn cdb_bytes(&self) -> u64 {
        self.usage.len() as u64 + 2
    }

    fn is_change(&self) -> bool {
        self.class == Class::Reservation
            || matches!(self.opcode, opcode::MODE_SELECT_6 | opcode::MODE_SELECT_10)
    }
}

impl Disk {
    /// The commands that this disk has, by operation code.
    fn commands(&self) -> impl Iterator<Item = &'static [Command]> {
        COMMANDS.iter().copied().filter(|family| self.changeable || !family[0].is_change())
    }

    fn family(&self, opcode: u8) -> Option<&'static [Command]> {
        self.commands().find(|family| family[0].opcode == opcode)
    }

    /// Fails for a command that the disk does not have.
    pub(crate) fn classify(&self, cdb: &Cdb) -> Result<Class, Sense> {
        let family = self.family(cdb[0]).ok_or(Sense::INVALID_OPCODE)?;
        let found = family.iter().find(|it| it.action.is_none_or(|action| action == cdb[1] & 0x1f));
        let command = found.ok_or(Sense::INVALID_FIELD_IN_CDB)?;
        Ok(match (cdb[0], command.action) {
            (opcode::SERVICE_ACTION_IN_16, Some(READ_CAPACITY_16)) => Class::Free,
            // Starting the disk and allowing removal harm nobody.
            (opcode::START_STOP_UNIT, _) if cdb[4] & 0xf1 == 1 => Class::Free,
            (opcode::PREVENT_ALLOW_MEDIUM_REMOVAL, _) if cdb[4] & 0x03 == 0 => Class::Free,
            _ => command.class,
        })
    }

    /// MAINTENANCE IN (SPC-4, 6.35 and 6.36).
    pub(crate) fn report_supported(&self, cdb: &Cdb, reply: &mut Reply) -> Result<(), Sense> {
        // RCTD, or for task functions REPD.
        let timeouts = cdb[2] & 0x80 != 0;
        match (cdb[1] & 0x1f, cdb[2] & 0x07) {
            (REPORT_TASK_FUNCTIONS, _) => {
                // All but CLEAR ACA, and the query for attentions that virtio lacks.
                reply.put(&[0xdc, 0x03, 0, 0]);
                reply.pad_to(if timeouts { 16 } else { 4 });
                reply.set_length::<1>(3);
            }
            (_, 0) => self.report_all(timeouts, reply),
            (_, options) => self.report_one(cdb, options, timeouts, reply)?,
        }
        reply.limit(field::<4>(cdb, 6));
        Ok(())
    }

    fn report_all(&self, timeouts: bool, reply: &mut Reply) {
        reply.pad_to(4);
        for command in self.commands().flatten() {
            let flags = u8::from(timeouts) << 1 | u8::from(command.action.is_some());
            reply.put(&[command.opcode, 0, 0, command.action.unwrap_or(0), 0, flags]);
            reply.put_be::<2>(command.cdb_bytes());
            put_timeouts(timeouts, reply);
        }
        reply.set_length::<4>(0);
    }

    fn report_one(
        &self,
        cdb: &Cdb,
        options: u8,
        timeouts: bool,
        reply: &mut Reply,
    ) -> Result<(), Sense> {
        const UNSUPPORTED: u8 = 1;
        const SUPPORTED: u8 = 3;
        let family = self.family(cdb[3]).unwrap_or_default();
        let has_actions = family.first().map(|command| command.action.is_some());
        if matches!((options, has_actions), (1, Some(true)) | (2, Some(false)) | (4.., _)) {
            return Err(Sense::INVALID_FIELD_IN_CDB.at_byte(2));
        }
        let action = if options == 1 { 0 } else { field::<2>(cdb, 4) };
        match family.iter().find(|command| u64::from(command.action.unwrap_or(0)) == action) {
            None => reply.put(&[0, UNSUPPORTED, 0, 0]),
            Some(command) => {
                reply.put(&[0, u8::from(timeouts) << 7 | SUPPORTED]);
                reply.put_be::<2>(command.cdb_bytes());
                reply.put(&[command.opcode, command.usage[0] | command.action.unwrap_or(0)]);
                reply.put(&command.usage[1..]);
                reply.put(&[0]);
                put_timeouts(timeouts, reply);
            }
        }
        Ok(())
    }
}

/// A descriptor that recommends no time-out, since that depends on the bdev.
fn put_timeouts(wanted: bool, reply: &mut Reply) {
    if wanted {
        reply.put(&[0, 10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
    }
}
