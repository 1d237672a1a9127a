//! The driver's side of a packed virtqueue (virtio 1.2, section 2.8).

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use virtio_bindings::virtio_ring::VRING_DESC_F_WRITE;

use super::super::chain::Part;
use super::super::memory::{GuestMemory, PAGE_BYTES, Shared, Side, prefetch, prefetch_for_write};
use super::Descriptor;

/// Both positions at the first descriptor, with their wrap counters set.
pub const NEW_BASE: u64 = 0x8000_8000;
const AVAIL: u64 = 1 << 55;
const USED: u64 = 1 << 63;
const WRAP: u32 = 1 << 15;
const EVENT_ENABLE: u32 = 0;
const EVENT_DISABLE: u32 = 1 << 16;
const EVENT_DESC: u32 = 2 << 16;

/// An indirect table has no links and no ids.
#[inline]
pub fn write_in_table(to: &Descriptor, part: Part) {
    to[0].store(part.address, Relaxed);
    to[1].store(
        u64::from(part.bytes) | u64::from(part.flags & VRING_DESC_F_WRITE as u16) << 48,
        Relaxed,
    );
}

pub struct Packed {
    descriptors: Shared<Descriptor>,
    driver_event: Shared<AtomicU32>,
    device_event: Shared<AtomicU32>,
    pub event_idx: bool,
    // Counts of descriptors, which do not wrap.
    next_avail: usize,
    published: usize,
    /// What was published when [`Self::needs_kick`] last looked.
    announced: usize,
    next_used: usize,
    /// The first word that is not published, which is held back so that a chain appears at once.
    first_word: u64,
}

impl Packed {
    pub fn footprint_bytes(size: usize) -> usize {
        size * size_of::<Descriptor>() + 4 * PAGE_BYTES
    }

    pub fn new(memory: &mut GuestMemory, size: usize, event_idx: bool) -> Self {
        assert!(size.is_power_of_two());
        Self {
            descriptors: memory.allocate(Side::High, size, PAGE_BYTES),
            driver_event: memory.allocate(Side::High, 1, PAGE_BYTES),
            device_event: memory.allocate(Side::High, 1, PAGE_BYTES),
            event_idx,
            next_avail: 0,
            published: 0,
            announced: 0,
            next_used: 0,
            first_word: 0,
        }
    }

    pub fn host_addresses(&self) -> [u64; 3] {
        let ring = self.descriptors.host_address();
        [ring, self.device_event.host_address(), self.driver_event.host_address()]
    }

    #[inline]
    fn descriptor(&self, count: usize) -> &Descriptor {
        &self.descriptors[count & (self.descriptors.len() - 1)]
    }

    #[inline]
    fn wrap_counter(&self, count: usize) -> bool {
        count & self.descriptors.len() == 0
    }

    /// Writes the next descriptor of the ring.
    #[inline]
    pub fn push(&mut self, id: u16, part: Part) {
        let lap = if self.wrap_counter(self.next_avail) { AVAIL } else { USED };
        let word = u64::from(part.bytes) | u64::from(id) << 32 | u64::from(part.flags) << 48 | lap;
        self.descriptor(self.next_avail)[0].store(part.address, Relaxed);
        if self.next_avail == self.published {
            self.first_word = word;
        } else {
            self.descriptor(self.next_avail)[1].store(word, Relaxed);
        }
        self.next_avail += 1;
    }

    #[inline]
    pub fn publish(&mut self) {
        if self.published != self.next_avail {
            // Pairs with the target's acquiring load of the flags.
            self.descriptor(self.published)[1].store(self.first_word, Release);
            self.published = self.next_avail;
        }
    }

    #[inline]
    pub fn needs_kick(&mut self) -> bool {
        let (old, new) = (std::mem::replace(&mut self.announced, self.published), self.published);
        let (event, size) = (self.device_event[0].load(Relaxed), self.descriptors.len());
        match event & (EVENT_DISABLE | EVENT_DESC) {
            EVENT_DISABLE => false,
            EVENT_DESC => {
                let count =
                    (event & (WRAP - 1)) as usize + if event & WRAP == 0 { size } else { 0 };
                count.wrapping_sub(old) & (2 * size - 1) < new - old
            }
            _ => new != old,
        }
    }

    #[inline]
    pub fn prefetch_used(&self) {
        prefetch(self.descriptor(self.next_used));
    }

    #[inline]
    pub fn peek(&self) -> Option<u32> {
        let used = if self.wrap_counter(self.next_used) { AVAIL | USED } else { 0 };
        // Pairs with the target's releasing store of the flags.
        let word = self.descriptor(self.next_used)[1].load(Acquire);
        (word & (AVAIL | USED) == used).then_some(u32::from((word >> 32) as u16))
    }

    /// Moves past the completion of a chain of this many descriptors.
    #[inline]
    pub fn consume(&mut self, descriptors: u16) {
        self.next_used += usize::from(descriptors);
        prefetch_for_write(self.descriptor(self.next_avail));
    }

    #[inline]
    pub fn enable_interrupts(&mut self) {
        let index = (self.next_used & (self.descriptors.len() - 1)) as u32;
        let at = index | if self.wrap_counter(self.next_used) { WRAP } else { 0 };
        self.driver_event[0]
            .store(if self.event_idx { EVENT_DESC | at } else { EVENT_ENABLE }, Relaxed);
    }

    #[inline]
    pub fn suppress_interrupts(&mut self) {
        // A needless store would take the cache line away from the target.
        if self.driver_event[0].load(Relaxed) != EVENT_DISABLE {
            self.driver_event[0].store(EVENT_DISABLE, Relaxed);
        }
    }
}
