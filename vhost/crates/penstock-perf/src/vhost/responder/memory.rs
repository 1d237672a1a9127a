//! The responder's view of the generator's memory. Addresses are checked only as far as memory
//! safety needs, so a wrong one may lead to the wrong place in that memory, but never outside it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use dma::{Mapping, SegmentMut};
use rustix::fs::{SealFlags, fcntl_get_seals};

use super::super::memory::Atomic;

pub struct Region {
    pub guest_address: u64,
    pub bytes: u64,
    pub host_address: u64,
    pub file_offset: u64,
}

pub struct Memory {
    whole: SegmentMut<'static>,
    _mapping: Mapping,
    /// Below and above the PCI hole.
    regions: [Region; 2],
}

impl Memory {
    pub fn map(file: &OwnedFd, regions: [Region; 2]) -> io::Result<Self> {
        // Without the seal, the file could shrink under the mapping.
        if !fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return Err(io::Error::other("memory must be a sealed memfd"));
        }
        let end = regions[1].file_offset.saturating_add(regions[1].bytes);
        let mapping = Mapping::shared(file.as_fd(), 0, end)?;
        // SAFETY: the mapping is kept beside the segment.
        let whole = unsafe { mapping.as_segment().detach() };
        Ok(Self { whole, _mapping: mapping, regions })
    }

    /// The file offset of an address in a vhost-user message.
    pub fn offset_of_host(&self, address: u64) -> u64 {
        let region = &self.regions[usize::from(address >= self.regions[1].host_address)];
        address.wrapping_sub(region.host_address).wrapping_add(region.file_offset)
    }

    /// What a descriptor's address points to.
    #[inline]
    pub fn at<T: Atomic>(&self, address: u64, count: usize) -> Option<&[T]> {
        let region = &self.regions[usize::from(address >= self.regions[1].guest_address)];
        let offset = address.wrapping_sub(region.guest_address).wrapping_add(region.file_offset);
        self.slice(offset, count)
    }

    #[inline]
    pub fn slice<T: Atomic>(&self, offset: u64, count: usize) -> Option<&[T]> {
        let room_bytes = self.whole.len().checked_sub(offset as usize)?;
        let first = self.whole.as_ptr().wrapping_add(offset as usize).cast::<T>();
        // SAFETY: the range is aligned and within a mapping that cannot shrink, and `T: Atomic`
        // tolerates whatever the front end writes.
        (count <= room_bytes / size_of::<T>() && first.is_aligned())
            .then(|| unsafe { std::slice::from_raw_parts(first, count) })
    }
}
