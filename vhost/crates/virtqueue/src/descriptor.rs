//! A descriptor in the split layout (virtio 1.2, 2.7.5), copied out of guest memory.

use crate::GuestAddr;
use dma::SegmentRef;
use zerocopy::FromBytes;
use zerocopy::little_endian::{U16, U32, U64};

pub(crate) const DESCRIPTOR_BYTES: usize = size_of::<Descriptor>();

// The flags of a descriptor.
pub(crate) const NEXT: u16 = 1;
pub(crate) const WRITE: u16 = 2;
pub(crate) const INDIRECT: u16 = 4;

/// `struct virtq_desc`.
#[derive(Clone, Copy, FromBytes)]
#[repr(C, align(8))]
pub(crate) struct Descriptor {
    address: U64,
    len: U32,
    flags: U16,
    next: U16,
}

impl Descriptor {
    /// `None` if the index is beyond the table.
    #[inline(always)]
    pub fn read(table: SegmentRef<'_>, index: u16) -> Option<Self> {
        Self::read_at(table, index.into())
    }

    #[inline(always)]
    pub fn read_at(table: SegmentRef<'_>, index: usize) -> Option<Self> {
        table.load(index * DESCRIPTOR_BYTES)
    }

    #[inline(always)]
    pub fn address(self) -> GuestAddr {
        GuestAddr(self.address.get())
    }

    #[inline(always)]
    pub fn len_bytes(self) -> usize {
        self.len.get() as usize
    }

    #[inline(always)]
    pub fn flags(self) -> u16 {
        self.flags.get()
    }

    #[inline(always)]
    pub fn next(self) -> u16 {
        self.next.get()
    }

    /// Tests both fields with one comparison.
    #[inline(always)]
    pub fn has_flags_and_next(self, flags: u16, next: u32) -> bool {
        let join = |flags: u16, next: u32| u32::from(flags) | next << u16::BITS;
        join(self.flags(), self.next().into()) == join(flags, next)
    }

    /// The flags of a descriptor in a packed ring's indirect table, which has them where the split
    /// layout has `next` (2.8.13).
    #[inline(always)]
    pub fn packed_flags(self) -> u16 {
        self.next.get()
    }

    /// Converts entry `index` of a packed ring's indirect table to the split layout. Such a table
    /// has no links, and only its `WRITE` flags count (2.8.7).
    #[inline]
    pub fn to_split_layout(self, table: SegmentRef<'_>, index: u16) -> Self {
        let next = index + 1;
        let more = if usize::from(next) * DESCRIPTOR_BYTES < table.len() { NEXT } else { 0 };
        Self { flags: (self.packed_flags() & WRITE | more).into(), next: next.into(), ..self }
    }
}
