//! The unit that a device writes without first reading, and where such units lie on a bdev.

use crate::Backend;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PhysicalBlock {
    size_bytes: u32,
    offset_bytes: u32,
}

impl PhysicalBlock {
    /// Blocks that begin at the start of the bdev. A size that is no power of two is reduced to the
    /// largest one that divides it, so that every border of the device's units is still a border.
    pub fn aligned(size_bytes: u32) -> Self {
        Self { size_bytes: 1 << size_bytes.max(1).trailing_zeros(), offset_bytes: 0 }
    }

    /// The largest of those of a backend's bases, as the backend's own users see it.
    pub fn inherited<B: Backend + ?Sized>(backend: &B) -> Option<Self> {
        let blocks = backend.bases().iter().enumerate().map(|(index, base)| {
            let start_bytes = backend.range_on_base(index, 0..0).map_or(0, |range| range.start);
            base.physical_block().seen_from(start_bytes)
        });
        blocks.max_by_key(|block| block.size_bytes)
    }

    /// A power of two.
    pub fn size_bytes(self) -> u32 {
        self.size_bytes
    }

    /// Where the first whole block begins. It is less than the size.
    pub fn offset_bytes(self) -> u32 {
        self.offset_bytes
    }

    /// The same blocks, for a part of the bdev that begins at `start_bytes`.
    pub fn seen_from(self, start_bytes: u64) -> Self {
        let offset_bytes = self.offset_bytes.wrapping_sub(start_bytes as u32) % self.size_bytes;
        Self { offset_bytes, ..self }
    }

    /// Cuts larger blocks into ones of `limit_bytes`, which must be a power of two.
    pub fn at_most(self, limit_bytes: u64) -> Self {
        let size_bytes = u64::from(self.size_bytes).min(limit_bytes) as u32;
        Self { size_bytes, offset_bytes: self.offset_bytes % size_bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(block: PhysicalBlock) -> (u32, u32) {
        (block.size_bytes(), block.offset_bytes())
    }

    #[test]
    fn borders_stay_where_they_are_on_the_device() {
        let drive = PhysicalBlock::aligned(16384);
        assert_eq!(parts(drive.seen_from(1 << 40)), (16384, 0));
        let part = drive.seen_from((1 << 40) + 512);
        assert_eq!(parts(part), (16384, 15872));
        assert_eq!(parts(part.seen_from(15872)), (16384, 0));
        assert_eq!(parts(part.at_most(4096)), (4096, 3584));
        assert_eq!(parts(PhysicalBlock::aligned(3 * 16384)), (16384, 0));
    }
}
