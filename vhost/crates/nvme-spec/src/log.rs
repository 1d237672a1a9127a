//! The log pages that Get Log Page returns (5.14.1).

use crate::wire_struct;
use zerocopy::little_endian::{U16, U32, U128};

/// Log page identifiers.
pub mod lid {
    pub const ERRORS: u8 = 0x01;
    pub const HEALTH: u8 = 0x02;
    pub const FIRMWARE_SLOTS: u8 = 0x03;
    pub const CHANGED_NAMESPACES: u8 = 0x04;
    pub const DISCOVERY: u8 = 0x70;
    pub const RESERVATION_NOTIFICATIONS: u8 = 0x80;
}

wire_struct! {
    /// SMART / Health Information (5.14.1.2).
    pub struct HealthLog (512 bytes) {
        0 => critical_warning: u8,
        /// In kelvins.
        1 => composite_temperature: U16,
        3 => available_spare: u8,
        4 => available_spare_threshold: u8,
        5 => percentage_used: u8,
        6 => rsvd6: [u8; 26],
        32 => data_units_read: U128,
        48 => data_units_written: U128,
        64 => host_read_commands: U128,
        80 => host_write_commands: U128,
        96 => controller_busy_time: U128,
        112 => power_cycles: U128,
        128 => power_on_hours: U128,
        144 => unsafe_shutdowns: U128,
        160 => media_errors: U128,
        176 => error_log_entries: U128,
        /// In minutes.
        192 => warning_temperature_time: U32,
        196 => critical_temperature_time: U32,
        200 => other200: [u8; 312],
    }

    /// Firmware Slot Information (5.14.1.3).
    pub struct FirmwareSlotLog (512 bytes) {
        /// The active slot, counted from 1.
        0 => afi: u8,
        1 => rsvd1: [u8; 7],
        /// The firmware revision in each slot.
        8 => frs: [[u8; 8]; 7],
        64 => rsvd64: [u8; 448],
    }
}

/// The bits of `critical_warning`. The same bits of the Asynchronous Event Configuration feature
/// ask for an event when they are set.
impl HealthLog {
    pub const SPARE_LOW: u8 = 1;
    pub const TEMPERATURE: u8 = 1 << 1;
    pub const RELIABILITY_DEGRADED: u8 = 1 << 2;
    pub const READ_ONLY: u8 = 1 << 3;
    /// What saves the drive's volatile memory in a power cut has failed.
    pub const BACKUP_FAILED: u8 = 1 << 4;
}
