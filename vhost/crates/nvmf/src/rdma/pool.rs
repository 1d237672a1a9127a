//! Registered buffers for commands' data, which a group's connections share.

use crate::transport::PAGE_BYTES;
use dma::SegmentMut;
use rdma::{MemoryRegion, PageAllocator, PageRun, Sge};

/// A connection gets no more buffers once it holds over a quarter as much as is still free. That
/// way a few slow connections leave room for the rest.
const SHARE: usize = 4;

/// The part of the memory that a buffer comes from. Anyone may open a connection, so those that are
/// not I/O queues have a separate part.
#[derive(Clone, Copy, Default)]
pub enum Class {
    #[default]
    Unconnected,
    Io,
    /// One page for each connection that is not an I/O queue, so that no host is kept from
    /// connecting when the rest is used up.
    Reserve,
}

impl Class {
    /// The offset and length of this class's part of the region.
    const fn bytes(self) -> (usize, usize) {
        const MIB: usize = 1 << 20;
        match self {
            Self::Unconnected => (0, 2 * MIB),
            Self::Reserve => (2 * MIB, 4 * MIB),
            Self::Io => (6 * MIB, 32 * MIB),
        }
    }
}

pub const REGION_BYTES: usize = Class::Io.bytes().0 + Class::Io.bytes().1;

/// A buffer from the pool. The default one is empty.
#[derive(Default)]
pub struct Buffer {
    class: Class,
    run: PageRun,
    len_bytes: usize,
}

impl Buffer {
    #[inline]
    fn offset_bytes(&self) -> usize {
        self.class.bytes().0 + self.run.offset_bytes()
    }

    #[inline]
    pub fn sge(&self, region: &MemoryRegion) -> Sge {
        region.sge(self.offset_bytes(), self.len_bytes)
    }

    /// # Safety
    /// The region must outlive every use of the segment.
    #[inline]
    pub unsafe fn segment(&self, region: &MemoryRegion) -> SegmentMut<'static> {
        // SAFETY: the caller keeps the region.
        unsafe { region.segment(self.offset_bytes(), self.len_bytes).detach() }
    }
}

/// For each class, its pages and how many bytes of them are free.
pub struct BufferPool([(PageAllocator, usize); 3]);

impl BufferPool {
    pub fn new() -> Self {
        Self(
            [Class::Unconnected, Class::Io, Class::Reserve]
                .map(|it| (PageAllocator::new(it.bytes().1), it.bytes().1)),
        )
    }

    /// `held_bytes` is the connection's running total, which this updates.
    #[inline]
    pub fn allocate(
        &mut self,
        class: Class,
        len_bytes: usize,
        held_bytes: &mut usize,
    ) -> Option<Buffer> {
        let class = match class {
            Class::Unconnected if *held_bytes == 0 && len_bytes <= PAGE_BYTES as usize => {
                Class::Reserve
            }
            other => other,
        };
        let (pages, free_bytes) = &mut self.0[class as usize];
        if *held_bytes * SHARE > *free_bytes {
            return None;
        }
        let run = pages.take(len_bytes)?;
        *free_bytes -= run.size_bytes();
        *held_bytes += run.size_bytes();
        Some(Buffer { class, run, len_bytes })
    }

    #[inline]
    pub fn free(&mut self, buffer: Buffer, held_bytes: &mut usize) {
        let (pages, free_bytes) = &mut self.0[buffer.class as usize];
        *free_bytes += buffer.run.size_bytes();
        *held_bytes -= buffer.run.size_bytes();
        pages.release(buffer.run);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_that_never_give_back_leave_room_for_another() {
        let mut pool = BufferPool::new();
        let mut exhaust = |class| {
            let mut held_bytes = 0;
            while pool.allocate(class, 128 << 10, &mut held_bytes).is_some() {}
            held_bytes
        };
        while exhaust(Class::Unconnected) > 0 {}
        assert!(exhaust(Class::Io) >= 4 << 20);
        assert!((0..16).all(|_| exhaust(Class::Io) > 0));
        assert!((0..1000).all(|_| pool.allocate(Class::Unconnected, 4096, &mut 0).is_some()));
    }
}
