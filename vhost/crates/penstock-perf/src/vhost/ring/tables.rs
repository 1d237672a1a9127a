//! The indirect tables of a ring. Linux takes each from kmalloc, which rounds its size up to a
//! power of two, shuffles each new slab, and hands out first what was freed last. Ids are reused in
//! that order too, so here each id keeps one table.

use super::super::memory::{GuestMemory, LINE_BYTES, PAGE_BYTES, Shared};
use super::Descriptor;

pub struct Tables {
    slab: Shared<Descriptor>,
    /// Where in the slab each id's table starts.
    starts: Box<[u32]>,
    descriptors: usize,
}

impl Tables {
    fn stride(descriptors: usize) -> usize {
        descriptors.next_power_of_two().max(LINE_BYTES / size_of::<Descriptor>())
    }

    fn slab_bytes(count: usize, descriptors: usize) -> usize {
        (count * Self::stride(descriptors) * size_of::<Descriptor>()).next_multiple_of(PAGE_BYTES)
    }

    pub fn footprint_bytes(count: usize, descriptors: usize) -> usize {
        Self::slab_bytes(count, descriptors) + PAGE_BYTES
    }

    /// Makes a table of `descriptors` for each id below `count`.
    pub fn new(memory: &mut GuestMemory, count: usize, descriptors: usize) -> Self {
        let length = Self::slab_bytes(count, descriptors) / size_of::<Descriptor>();
        let mut starts: Box<[u32]> =
            (0..length as u32).step_by(Self::stride(descriptors)).collect();
        memory.random.shuffle(&mut starts);
        let side = memory.either_side();
        Self { slab: memory.allocate(side, length, PAGE_BYTES), starts, descriptors }
    }

    /// The id's table and its guest address.
    #[inline]
    pub fn get(&self, id: u16) -> (&[Descriptor], u64) {
        let start = self.starts[usize::from(id)] as usize;
        (&self.slab[start..][..self.descriptors], self.slab.guest_address(start))
    }
}
