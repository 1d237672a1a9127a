//! The daemon's own DMA memory. It is zeroed and page-aligned, and on hugepages if the EAL uses
//! them.

use crate::eal::{self, Memory};
use crate::iommu::{Exposure, Iova};
use crate::{Error, Mapping, SegmentMut};
use dpdk_sys::rte_zmalloc_socket;
use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;

const ALIGN_BYTES: u32 = 4096;

#[derive(Debug)]
pub struct Buffer {
    base: *mut u8,
    len_bytes: usize,
    /// `None` if the EAL's allocator owns the memory.
    mapping: Option<Mapping>,
    exposure: OnceLock<Exposure>,
}

// SAFETY: the buffer owns its bytes, like a `Vec`, and the EAL frees from any thread.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Allocates from hugepages if any are free, and otherwise from ordinary pages.
    pub fn zeroed(len_bytes: usize) -> Result<Self, Error> {
        Self::zeroed_on(len_bytes, None)
    }

    /// Like [`zeroed`](Self::zeroed), but prefers the memory of a NUMA node. Hugepages on another
    /// node come before ordinary pages on this one.
    pub fn zeroed_on(len_bytes: usize, node: Option<u32>) -> Result<Self, Error> {
        Self::huge(len_bytes, node).map_or_else(|| Self::ordinary(len_bytes, node), Ok)
    }

    /// Like [`zeroed_on`](Self::zeroed_on), but each page has memory of its own from the start, as
    /// it does once a drive has pinned it.
    pub fn resident_on(len_bytes: usize, node: Option<u32>) -> Result<Self, Error> {
        let mut buffer = Self::zeroed_on(len_bytes, node)?;
        buffer.chunks_mut(ALIGN_BYTES as usize).for_each(|page| page[0] = 0);
        Ok(buffer)
    }

    fn ordinary(len_bytes: usize, node: Option<u32>) -> Result<Self, Error> {
        let mib = len_bytes.div_ceil(1 << 20) as u64;
        let mapping =
            Mapping::anonymous(len_bytes).map_err(|cause| Error::NoMemory { mib, cause })?;
        if let Some(node) = node {
            // A kernel without NUMA refuses, and so does a cpuset that lacks the node.
            let _ = mapping.prefer_node(node);
        }
        Ok(Self {
            base: mapping.as_ptr(),
            len_bytes,
            mapping: Some(mapping),
            exposure: OnceLock::new(),
        })
    }

    /// Like [`zeroed`](Self::zeroed), but fails if the EAL uses hugepages and too few are free.
    pub fn zeroed_strictly(len_bytes: usize) -> Result<Self, Error> {
        if eal::memory() == Memory::Ordinary {
            return Self::ordinary(len_bytes, None);
        }
        Self::huge(len_bytes, None).ok_or_else(|| eal::too_few_hugepages(len_bytes as u64))
    }

    fn huge(len_bytes: usize, node: Option<u32>) -> Option<Self> {
        // SAFETY: there are sockets only if the EAL runs. A null tag is allowed, and an unknown
        // socket gives null.
        let allocate = |socket| unsafe {
            rte_zmalloc_socket(std::ptr::null(), len_bytes, ALIGN_BYTES, socket)
        };
        let mut attempts = eal::sockets_for(len_bytes, node).into_iter().map(allocate);
        attempts.find(|base| !base.is_null()).map(|base| Self {
            base: base.cast(),
            len_bytes,
            mapping: None,
            exposure: OnceLock::new(),
        })
    }

    /// Maps the buffer in the IOMMU until it is dropped. This can block, so never call it on a
    /// reactor.
    pub fn expose(&self) -> Result<Iova, Error> {
        // SAFETY: the exposure ends before the memory is freed.
        Exposure::once(&self.exposure, unsafe { self.as_segment().detach() })
    }

    /// A writable segment of a buffer that is shared. With exclusive access, the safe way is
    /// `SegmentMut::from(&mut buffer[..])`.
    ///
    /// # Safety
    /// The buffer must not be borrowed as a slice while the segment is written.
    #[inline]
    pub unsafe fn as_segment(&self) -> SegmentMut<'_> {
        // SAFETY: the range stays allocated while `self` is borrowed, and the caller makes no
        // slice.
        unsafe { SegmentMut::new(self.base, self.len_bytes) }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are owned and initialised.
        unsafe { std::slice::from_raw_parts(self.base, self.len_bytes) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are owned and initialised, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.base, self.len_bytes) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.exposure.take();
        if self.mapping.is_none() {
            // SAFETY: the pointer came from `rte_zmalloc_socket` and is not used again.
            unsafe { dpdk_sys::rte_free(self.base.cast()) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The kernel's name for the policy of the mapping that holds `buffer`.
    fn policy_of(buffer: &Buffer) -> String {
        let maps = std::fs::read_to_string("/proc/self/numa_maps").expect("the kernel has NUMA");
        let mut mappings = maps.lines().map(|line| line.split(' ').collect::<Vec<_>>());
        let is_below = |start| usize::from_str_radix(start, 16).unwrap() <= buffer.base.addr();
        mappings.rfind(|words| is_below(words[0])).unwrap()[1].into()
    }

    #[test]
    fn node_is_preferred_if_it_exists() {
        assert_eq!(policy_of(&Buffer::zeroed_on(8192, Some(0)).unwrap()), "prefer:0");
        for node in [None, Some(1000), Some(u32::MAX)] {
            assert_eq!(policy_of(&Buffer::zeroed_on(8192, node).unwrap()), "default");
        }
    }
}
