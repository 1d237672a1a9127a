//! What each command has in its dwords 10 to 15. Offsets here count from the start of dword 10.

use crate::wire_struct;
use zerocopy::little_endian::{U16, U32, U64};

/// A layout of dwords 10 to 15, for [`Command::dwords`](crate::Command::dwords).
pub trait Dwords: Copy {
    fn view(bytes: &[u8; 24]) -> &Self;
    fn view_mut(bytes: &mut [u8; 24]) -> &mut Self;
}

/// Implements [`Dwords`] for structs of 24 bytes. The casts are checked at compile time.
#[macro_export]
macro_rules! impl_dwords {
    ($($name:ty),*) => {$(
        impl $crate::dwords::Dwords for $name {
            #[inline(always)]
            fn view(bytes: &[u8; 24]) -> &Self {
                zerocopy::transmute_ref!(bytes)
            }

            #[inline(always)]
            fn view_mut(bytes: &mut [u8; 24]) -> &mut Self {
                zerocopy::transmute_mut!(bytes)
            }
        }
    )*};
}

impl_dwords!(ReadWrite, DatasetManagement, Identify, GetLogPage, Features, CreateQueue);

wire_struct! {
    /// Read (6.9), Write (6.15) and Write Zeroes (6.17).
    pub struct ReadWrite (24 bytes) {
        /// Starting logical block address.
        0 => slba: U64,
        /// Number of logical blocks, minus one.
        8 => nlb: U16,
        /// The upper half of dword 12, with [`ReadWrite::FUA`] and [`ReadWrite::DEALLOCATE`].
        10 => control: U16,
        /// Access hints and protection information, which Penstock does not use.
        12 => cdw13_15: [u8; 12],
    }

    /// Dataset Management (6.7). Its data is a list of [`DatasetRange`].
    pub struct DatasetManagement (24 bytes) {
        /// Number of ranges, minus one.
        0 => nr: u8,
        1 => rsvd1: [u8; 3],
        4 => attributes: U32,
        8 => rsvd8: [u8; 16],
    }

    /// One range in the data of a Dataset Management command.
    pub struct DatasetRange (16 bytes) {
        /// Context attributes.
        0 => cattr: U32,
        /// Number of logical blocks. Unlike most counts, it is not reduced by one.
        4 => nlb: U32,
        8 => slba: U64,
    }

    /// Identify (5.15).
    pub struct Identify (24 bytes) {
        /// Which structure to return: one of [`identify::cns`](crate::identify::cns).
        0 => cns: u8,
        1 => rsvd1: [u8; 6],
        /// Command set identifier, from revision 2.0. The NVM command set is 0.
        7 => csi: u8,
        8 => rsvd8: [u8; 16],
    }

    /// Get Log Page (5.14).
    pub struct GetLogPage (24 bytes) {
        /// Log page identifier: one of [`log::lid`](crate::log::lid).
        0 => lid: u8,
        /// The log-specific field, and [`GetLogPage::RETAIN_EVENT`].
        1 => lsp: u8,
        /// Number of dwords to read, minus one (NUMDL and NUMDU).
        2 => numd: U32,
        6 => rsvd6: [u8; 2],
        /// Offset into the log page, in bytes (LPOL and LPOU).
        8 => lpo: U64,
        16 => rsvd16: [u8; 8],
    }

    /// Get Features (5.13) and Set Features (5.21).
    pub struct Features (24 bytes) {
        /// Feature identifier: one of [`feature`].
        0 => fid: u8,
        1 => rsvd1: [u8; 2],
        /// The top byte of dword 10, with [`Features::SAVE`].
        3 => flags: u8,
        /// The new value, for Set Features.
        4 => value: U32,
        8 => rsvd8: [u8; 16],
    }

    /// Create I/O Completion Queue (5.3) and Create I/O Submission Queue (5.4).
    pub struct CreateQueue (24 bytes) {
        0 => qid: U16,
        /// Number of entries, minus one.
        2 => qsize: U16,
        4 => flags: U16,
        /// A submission queue's completion queue. For a completion queue, its interrupt vector.
        6 => cqid: U16,
        8 => rsvd8: [u8; 16],
    }
}

impl ReadWrite {
    /// Force Unit Access: the command completes only once its data is on non-volatile media.
    pub const FUA: u16 = 1 << 14;
    /// DEAC: a Write Zeroes may deallocate its blocks.
    pub const DEALLOCATE: u16 = 1 << 9;

    #[inline]
    pub fn blocks(&self) -> u64 {
        u64::from(self.nlb.get()) + 1
    }

    #[inline]
    pub fn has(&self, flag: u16) -> bool {
        self.control.get() & flag != 0
    }
}

impl DatasetManagement {
    /// The attribute AD. Without it, the ranges are only hints.
    pub const DEALLOCATE: u32 = 1 << 2;
}

impl GetLogPage {
    /// RAE: reading the page does not clear the asynchronous event that announced it.
    pub const RETAIN_EVENT: u8 = 1 << 7;

    pub fn len_bytes(&self) -> u64 {
        (u64::from(self.numd.get()) + 1) * 4
    }
}

impl Features {
    /// SV: the value is to survive a reset.
    pub const SAVE: u8 = 1 << 7;
}

impl CreateQueue {
    /// PC: the queue is one contiguous range of memory.
    pub const CONTIGUOUS: u16 = 1;
}

/// Feature identifiers (5.21.1), and the formats of their values.
pub mod feature {
    pub const ARBITRATION: u8 = 0x01;
    pub const POWER_MANAGEMENT: u8 = 0x02;
    pub const TEMPERATURE_THRESHOLD: u8 = 0x04;
    pub const ERROR_RECOVERY: u8 = 0x05;
    pub const VOLATILE_WRITE_CACHE: u8 = 0x06;
    pub const NUMBER_OF_QUEUES: u8 = 0x07;
    pub const WRITE_ATOMICITY: u8 = 0x0a;
    pub const ASYNC_EVENTS: u8 = 0x0b;
    pub const KEEP_ALIVE_TIMER: u8 = 0x0f;

    /// Bits of `ASYNC_EVENTS`, and of the OAES field of Identify Controller.
    pub const NAMESPACE_EVENTS: u32 = 1 << 8;
    pub const DISCOVERY_EVENTS: u32 = 1 << 31;

    /// The value of `NUMBER_OF_QUEUES` for `count` submission queues and as many completion queues.
    pub fn encode_queue_count(count: u16) -> u32 {
        u32::from(count - 1) << 16 | u32::from(count - 1)
    }

    /// How many queue pairs a value of `NUMBER_OF_QUEUES` allows.
    pub fn decode_queue_count(value: u32) -> u32 {
        (value & 0xffff).min(value >> 16) + 1
    }
}
