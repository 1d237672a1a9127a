//! Buffers for commands' data. A reactor's connections share one set, and no connection may hold
//! more of those than remain free.
//!
//! Each connection also has enough private buffers to make progress. A peer that stalls while
//! holding buffers can therefore slow the others down, but never stop them.

use crate::Options;
use crate::queue::BufferContents;
use crate::transport::PAGE_BYTES;
use dma::{Mapping, SegmentMut};
use std::io;

/// A capsule on an admin queue may carry this much.
const MIN_SMALL_BYTES: u32 = 8192;
/// The sizes of each reactor's shared buffers. A page becomes resident when it is first used.
const SMALL_POOL_BYTES: usize = 16 << 20;
const LARGE_POOL_BYTES: usize = 64 << 20;

/// The size of a small buffer, and so the most that a capsule can carry.
pub fn small_bytes(options: &Options) -> usize {
    options.in_capsule_bytes.next_multiple_of(PAGE_BYTES).max(MIN_SMALL_BYTES) as usize
}

/// Buffers of one size.
struct FreeList {
    /// A stack, so that the buffer that is reused next is the one most likely to be in the CPU's
    /// cache.
    free: Vec<(SegmentMut<'static>, BufferContents)>,
    memory: Mapping,
}

impl FreeList {
    fn new(count: usize, each_bytes: usize) -> io::Result<Self> {
        let memory = Mapping::anonymous(count * each_bytes)?;
        // SAFETY: a connection is dropped only once its queue has finished every command, and a
        // group only with its reactor, so the mapping outlives every use of a buffer.
        let whole = unsafe { memory.as_segment().detach() };
        let free = (0..count).rev().filter_map(|index| whole.get(index * each_bytes, each_bytes));
        Ok(Self { free: free.map(|it| (it, BufferContents::ANYTHING)).collect(), memory })
    }
}

/// A reactor's small buffers and large buffers.
pub struct SharedBuffers([FreeList; 2]);

impl SharedBuffers {
    /// This is slow, so never call it on a reactor.
    pub fn new(options: &Options) -> io::Result<Self> {
        let list = |total_bytes: usize, each_bytes: usize| -> io::Result<FreeList> {
            let list = FreeList::new(total_bytes / each_bytes, each_bytes)?;
            if let Err(error) = list.memory.expose() {
                tracing::warn!("NVMe/TCP data is copied on its way to drives: {error}");
            }
            Ok(list)
        };
        let small = list(SMALL_POOL_BYTES, small_bytes(options))?;
        Ok(Self([small, list(LARGE_POOL_BYTES, options.max_io_bytes as usize)?]))
    }
}

#[derive(Clone, Copy)]
pub struct CommandBuffer {
    pub memory: SegmentMut<'static>,
    /// What the buffer will hold when it is next taken.
    pub contents: BufferContents,
    is_large: bool,
    is_shared: bool,
}

/// A connection's private buffers: a small one for each command, and one large one.
pub struct PrivateBuffers {
    lists: [FreeList; 2],
    /// How many small and large shared buffers the connection holds.
    borrowed: [usize; 2],
    small_bytes: usize,
}

impl PrivateBuffers {
    pub fn new(options: &Options) -> io::Result<Self> {
        let small_bytes = small_bytes(options);
        let small = FreeList::new(options.slots().into(), small_bytes)?;
        let large = FreeList::new(1, options.max_io_bytes as usize)?;
        Ok(Self { lists: [small, large], borrowed: [0; 2], small_bytes })
    }

    pub fn small_bytes(&self) -> usize {
        self.small_bytes
    }

    /// Returns a buffer and what it holds now. Only a request for a large buffer can fail, and only
    /// while the connection already holds one.
    #[inline]
    pub fn take(
        &mut self,
        len_bytes: usize,
        shared_buffers: &mut SharedBuffers,
        may_borrow: bool,
    ) -> Option<(CommandBuffer, BufferContents)> {
        let is_large = len_bytes > self.small_bytes;
        let size = usize::from(is_large);
        let pool = &mut shared_buffers.0[size].free;
        let is_shared = may_borrow && self.borrowed[size] < pool.len();
        self.borrowed[size] += usize::from(is_shared);
        let (memory, old) = if is_shared { pool.pop() } else { self.lists[size].free.pop() }?;
        Some((
            CommandBuffer { memory, contents: BufferContents::ANYTHING, is_large, is_shared },
            old,
        ))
    }

    #[inline]
    pub fn put(&mut self, buffer: CommandBuffer, shared_buffers: &mut SharedBuffers) {
        let CommandBuffer { memory, contents, is_large, is_shared } = buffer;
        let size = usize::from(is_large);
        self.borrowed[size] -= usize::from(is_shared);
        if is_shared { &mut shared_buffers.0[size] } else { &mut self.lists[size] }
            .free
            .push((memory, contents));
    }
}
