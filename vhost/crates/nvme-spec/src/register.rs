//! The controller's registers (3.1). On PCIe they are mapped into memory. On a fabric they are
//! called properties, and are read and written with commands.

use std::time::Duration;

/// Controller Capabilities, which has 64 bits. See [`Capabilities`].
pub const CAP: usize = 0x00;
/// Version.
pub const VS: usize = 0x08;
/// Interrupt Mask Set.
pub const INTMS: usize = 0x0c;
/// Controller Configuration.
pub const CC: usize = 0x14;
/// Controller Status.
pub const CSTS: usize = 0x1c;
/// Admin Queue Attributes, which are the sizes of the two admin queues.
pub const AQA: usize = 0x24;
/// The addresses of the admin submission and completion queues, which have 64 bits.
pub const ASQ: usize = 0x28;
pub const ACQ: usize = 0x30;
/// Controller Ready Timeouts, from revision 2.0. See [`Capabilities::HAS_CRTO`].
pub const CRTO: usize = 0x68;
/// Each queue pair has two doorbells from here on: its submission tail and its completion head.
pub const DOORBELLS: usize = 0x1000;

/// The unit of CAP.TO and of CRTO.
pub const TIMEOUT_UNIT: Duration = Duration::from_millis(500);

pub const CC_ENABLE: u32 = 1;
/// Enables the NVM command set, with 64-byte commands, 16-byte completions and 4 KiB pages.
pub const CC_ENABLE_NVM: u32 = 6 << 16 | 4 << 20 | CC_ENABLE;
/// The shutdown notification field, and its value for a normal shutdown.
pub const CC_SHUTDOWN: u32 = 3 << 14;
pub const CC_SHUTDOWN_NORMAL: u32 = 1 << 14;

pub const CSTS_READY: u32 = 1;
pub const CSTS_FATAL: u32 = 1 << 1;
/// The shutdown status field, and its value once the shutdown is complete.
pub const CSTS_SHUTDOWN: u32 = 3 << 2;
pub const CSTS_SHUTDOWN_DONE: u32 = 2 << 2;

/// The value of [`CAP`].
#[derive(Clone, Copy, Default)]
pub struct Capabilities(pub u64);

impl Capabilities {
    /// CQR: queues must be contiguous in memory.
    pub const CONTIGUOUS_QUEUES: u64 = 1 << 16;
    pub const NVM_COMMAND_SET: u64 = 1 << 37;
    /// The controller may have other I/O command sets, such as that for zoned namespaces.
    pub const OTHER_COMMAND_SETS: u64 = 1 << 43;
    /// CRWMS: the lower half of [`CRTO`] says how long a start may take, which can exceed TO.
    pub const HAS_CRTO: u64 = 1 << 59;

    /// `flags` is a combination of the constants above.
    pub fn new(max_entries: u32, ready_timeout: Duration, flags: u64) -> Self {
        Self(u64::from(max_entries - 1) | (ready_timeout.as_millis() as u64 / 500) << 24 | flags)
    }

    pub fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }

    /// MQES: the most entries in one queue.
    pub fn max_entries(self) -> u32 {
        u32::from(self.0 as u16) + 1
    }

    /// TO: how long the controller may take to start or stop, plus a margin of one unit.
    pub fn ready_timeout(self) -> Duration {
        TIMEOUT_UNIT * (u32::from((self.0 >> 24) as u8) + 1)
    }

    /// DSTRD: the distance from one doorbell to the next.
    pub fn doorbell_stride_bytes(self) -> usize {
        4 << (self.0 >> 32 & 0xf)
    }

    /// MPSMIN: the smallest memory page that the controller supports.
    pub fn min_page_bytes(self) -> usize {
        4096 << (self.0 >> 48 & 0xf)
    }
}
