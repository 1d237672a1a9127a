//! Memory for commands' data. A reactor's connections share two pools, of which each may hold no
//! more than is left. Each also has enough of its own to go on however little that is, so a peer
//! that stalls with buffers can slow the others but never stop them.

use crate::Options;
use crate::queue::Residue;
use crate::transport::PAGE_BYTES;
use dma::{Mapping, Segment};
use std::io;

/// What a capsule on an admin queue may carry.
const LEAST_SMALL_BYTES: u32 = 8192;
/// For each reactor. A page is resident once it has been used.
const SMALL_POOL_BYTES: usize = 16 << 20;
const LARGE_POOL_BYTES: usize = 64 << 20;

/// The size of a small buffer, and so the most that a capsule can carry.
pub fn small_bytes(options: &Options) -> usize {
    options.in_capsule_bytes.next_multiple_of(PAGE_BYTES).max(LEAST_SMALL_BYTES) as usize
}

/// Buffers of one size.
struct Shelf {
    /// A stack, so that the buffers in use are those that are in the cache.
    free: Vec<(Segment, Residue)>,
    memory: Mapping,
}

impl Shelf {
    fn new(count: usize, each_bytes: usize) -> io::Result<Self> {
        let memory = Mapping::anonymous(count * each_bytes)?;
        // SAFETY: a connection is dropped only once its queue has finished every command, and a
        // group only with its reactor, so the mapping outlives every use of a buffer.
        let whole = unsafe { memory.segment() };
        let free = (0..count).rev().filter_map(|index| whole.get(index * each_bytes, each_bytes));
        Ok(Self { free: free.map(|it| (it, Residue::ANYTHING)).collect(), memory })
    }
}

/// The small buffers and the large ones.
pub struct Pools([Shelf; 2]);

impl Pools {
    /// Never call it on a reactor.
    pub fn new(options: &Options) -> io::Result<Self> {
        let shelf = |total_bytes: usize, each_bytes: usize| -> io::Result<Shelf> {
            let shelf = Shelf::new(total_bytes / each_bytes, each_bytes)?;
            if let Err(error) = shelf.memory.expose() {
                tracing::warn!("NVMe/TCP data is copied on its way to drives: {error}");
            }
            Ok(shelf)
        };
        let small = shelf(SMALL_POOL_BYTES, small_bytes(options))?;
        Ok(Self([small, shelf(LARGE_POOL_BYTES, options.max_io_bytes as usize)?]))
    }
}

#[derive(Clone, Copy)]
pub struct Lease {
    pub buffer: Segment,
    /// What it will be found to hold next time.
    pub residue: Residue,
    is_large: bool,
    is_pooled: bool,
}

/// A connection's own buffers: a small one for each command, and a large one.
pub struct Own {
    shelves: [Shelf; 2],
    /// How many it has of each pool.
    borrowed: [usize; 2],
    small_bytes: usize,
}

impl Own {
    pub fn new(options: &Options) -> io::Result<Self> {
        let small_bytes = small_bytes(options);
        let small = Shelf::new(options.slots().into(), small_bytes)?;
        let large = Shelf::new(1, options.max_io_bytes as usize)?;
        Ok(Self { shelves: [small, large], borrowed: [0; 2], small_bytes })
    }

    pub fn small_bytes(&self) -> usize {
        self.small_bytes
    }

    /// Returns a buffer and what it holds now. Only a request for a large one can fail, and only
    /// while the connection has one.
    #[inline]
    pub fn take(
        &mut self,
        len_bytes: usize,
        pools: &mut Pools,
        may_borrow: bool,
    ) -> Option<(Lease, Residue)> {
        let is_large = len_bytes > self.small_bytes;
        let size = usize::from(is_large);
        let pool = &mut pools.0[size].free;
        let is_pooled = may_borrow && self.borrowed[size] < pool.len();
        self.borrowed[size] += usize::from(is_pooled);
        let (buffer, old) = if is_pooled { pool.pop() } else { self.shelves[size].free.pop() }?;
        Some((Lease { buffer, residue: Residue::ANYTHING, is_large, is_pooled }, old))
    }

    #[inline]
    pub fn put(&mut self, lease: Lease, pools: &mut Pools) {
        let Lease { buffer, residue, is_large, is_pooled } = lease;
        let size = usize::from(is_large);
        self.borrowed[size] -= usize::from(is_pooled);
        if is_pooled { &mut pools.0[size] } else { &mut self.shelves[size] }
            .free
            .push((buffer, residue));
    }
}
