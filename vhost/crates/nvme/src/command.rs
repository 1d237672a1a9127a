//! Commands and their results, as every transport carries them (4.2 and 4.6).

use bdev::Status;

pub mod opcode {
    pub use fabrics::opcode::*;

    pub const CREATE_SQ: u8 = 0x01;
    pub const CREATE_CQ: u8 = 0x05;
}

/// In the twelfth word of a write or write-zeroes.
pub const FUA: u32 = 1 << 30;
pub const DEALLOCATE: u32 = 1 << 25;
pub const ALL_NAMESPACES: u32 = u32::MAX;

/// A command without its identifier and data pointer, which the transport adds.
#[derive(Debug, Clone, Copy, Default)]
pub struct Command {
    pub opcode: u8,
    pub nsid: u32,
    /// Words 10 to 12. No command here uses the later ones.
    pub words: [u32; 3],
}

impl Command {
    pub fn new(opcode: u8, nsid: u32, word10: u32, word11: u32) -> Self {
        Self { opcode, nsid, words: [word10, word11, 0] }
    }

    /// A read, write or write-zeroes of 1 to 65,536 blocks.
    #[inline]
    pub fn on_blocks(opcode: u8, nsid: u32, lba: u64, blocks: u32, flags: u32) -> Self {
        Self { opcode, nsid, words: [lba as u32, (lba >> 32) as u32, (blocks - 1) | flags] }
    }

    /// A deallocation of one range, and its data (6.7).
    pub fn deallocate(nsid: u32, lba: u64, blocks: u32) -> (Self, [u8; 16]) {
        const ATTRIBUTE: u32 = 1 << 2;
        let range = u128::from(blocks) << 32 | u128::from(lba) << 64;
        (Self::new(opcode::DATASET_MANAGEMENT, nsid, 0, ATTRIBUTE), range.to_le_bytes())
    }

    /// The 64 bytes, as eight little-endian numbers.
    #[inline]
    pub fn encode(self, id: u16, flags: u8, pointer: [u64; 2]) -> [u64; 8] {
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let first = u32::from(self.opcode) | u32::from(flags) << 8 | u32::from(id) << 16;
        let [ten, eleven, twelve] = self.words;
        [pair(first, self.nsid), 0, 0, pointer[0], pointer[1], pair(ten, eleven), twelve.into(), 0]
            .map(u64::to_le)
    }
}

/// A completion's status field.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Outcome(pub u16);

impl Outcome {
    pub const DO_NOT_RETRY: u16 = 1 << 14;

    /// The status code and its type.
    pub fn code(self) -> u16 {
        self.0 & 0x7ff
    }

    #[inline]
    pub fn is_success(self) -> bool {
        self.code() == 0
    }

    pub fn may_retry(self) -> bool {
        self.0 & Self::DO_NOT_RETRY == 0
    }

    /// Whether it says that the queue is going or the path is bad, so that another may serve.
    #[inline]
    pub fn blames_path(self) -> bool {
        matches!(self.code(), 0x008 | 0x300..=0x3ff)
    }

    pub fn failure(self) -> Status {
        match self.code() {
            0x081 => Status::NoSpace,
            0x020 | 0x182 => Status::ReadOnly,
            _ => Status::Failed,
        }
    }
}
