//! The driver's side of a packed virtqueue (virtio 1.2, section 2.8). A chain's buffer id is its
//! head in the table. All chains have the same length, so a bad id from the target cannot corrupt
//! our position in the ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

use super::super::memory::{GuestMemory, Shared, prefetch_for_write};
use super::{ALIGN_BYTES, Descriptor, RingError};

/// Both positions at the first slot, with their wrap counters set.
pub const NEW_BASE: u64 = 0x8000_8000;
const AVAIL: u64 = 1 << 55;
const USED: u64 = 1 << 63;
const WRAP: u32 = 1 << 15;
const EVENT_ENABLE: u32 = 0;
const EVENT_DISABLE: u32 = 1 << 16;
const EVENT_DESC: u32 = 2 << 16;

pub struct Packed {
    /// The templates from which chains are copied to the ring. The target never sees them.
    pub descriptors: Shared<Descriptor>,
    slots: Shared<Descriptor>,
    driver_event: Shared<AtomicU32>,
    device_event: Shared<AtomicU32>,
    event_idx: bool,
    chain_slots: usize,
    // Counts of slots, which do not wrap.
    next_avail: usize,
    published: usize,
    next_used: usize,
    /// The first word that is not published, which is held back so that a batch appears at once.
    first_word: u64,
    pushed: u16,
    in_flight: u16,
}

impl Packed {
    pub fn footprint_bytes(size: usize) -> usize {
        2 * size * size_of::<Descriptor>() + 6 * ALIGN_BYTES
    }

    pub fn new(memory: &mut GuestMemory, size: usize, chain_slots: usize, event_idx: bool) -> Self {
        assert!(size.is_power_of_two());
        Self {
            descriptors: memory.allocate(size, ALIGN_BYTES),
            slots: memory.allocate(size, ALIGN_BYTES),
            driver_event: memory.allocate(1, ALIGN_BYTES),
            device_event: memory.allocate(1, ALIGN_BYTES),
            event_idx,
            chain_slots,
            next_avail: 0,
            published: 0,
            next_used: 0,
            first_word: 0,
            pushed: 0,
            in_flight: 0,
        }
    }

    pub fn host_addresses(&self) -> [u64; 3] {
        let ring = self.slots.host_address();
        [ring, self.device_event.host_address(), self.driver_event.host_address()]
    }

    #[inline]
    fn slot(&self, count: usize) -> &Descriptor {
        &self.slots[count & (self.slots.len() - 1)]
    }

    #[inline]
    fn wrap_counter(&self, count: usize) -> bool {
        count & self.slots.len() == 0
    }

    #[inline]
    pub fn push(&mut self, head: u16) {
        for index in usize::from(head)..usize::from(head) + self.chain_slots {
            let [address, rest] = self.descriptors[index].each_ref().map(|it| it.load(Relaxed));
            let (len, flags) = (rest & 0xffff_ffff, rest >> 32 & 0xffff);
            let lap = if self.wrap_counter(self.next_avail) { AVAIL } else { USED };
            let word = len | u64::from(head) << 32 | flags << 48 | lap;
            self.slot(self.next_avail)[0].store(address, Relaxed);
            if self.next_avail == self.published {
                self.first_word = word;
            } else {
                self.slot(self.next_avail)[1].store(word, Relaxed);
            }
            self.next_avail += 1;
        }
        self.pushed += 1;
    }

    #[inline]
    pub fn publish(&mut self) -> bool {
        let (old, new) = (self.published, self.next_avail);
        if new != old {
            // Pairs with the target's acquiring load of the flags.
            self.slot(old)[1].store(self.first_word, Release);
        }
        self.published = new;
        self.in_flight += std::mem::take(&mut self.pushed);
        // Pairs with the target's fence between asking for kicks and reading the ring again.
        // It also orders an earlier `enable_interrupts` before a later `completed`.
        fence(SeqCst);
        let (event, size) = (self.device_event[0].load(Relaxed), self.slots.len());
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
    pub fn in_flight(&self) -> u16 {
        self.in_flight
    }

    #[inline]
    pub fn completed(&self) -> Result<u16, RingError> {
        let is_used = |chain: &u16| {
            let count = self.next_used + usize::from(*chain) * self.chain_slots;
            let used = if self.wrap_counter(count) { AVAIL | USED } else { 0 };
            // Pairs with the target's releasing store of the flags.
            self.slot(count)[1].load(Acquire) & (AVAIL | USED) == used
        };
        let in_flight = self.in_flight;
        // The target polls the slot after the last one in flight, so read that only when idle.
        let completed = (0..in_flight.max(1)).take_while(is_used).count() as u16;
        if completed > in_flight { Err(RingError { completed, in_flight }) } else { Ok(completed) }
    }

    #[inline]
    pub fn prefetch_batch(&self, count: usize) {
        let slots = self.next_avail..self.next_avail + count * self.chain_slots;
        slots.step_by(4).for_each(|count| prefetch_for_write(self.slot(count)));
    }

    #[inline]
    pub fn pop(&mut self) -> u32 {
        let word = self.slot(self.next_used)[1].load(Relaxed);
        self.next_used += self.chain_slots;
        self.in_flight -= 1;
        u32::from((word >> 32) as u16)
    }

    #[inline]
    pub fn enable_interrupts(&mut self) {
        let index = (self.next_used & (self.slots.len() - 1)) as u32;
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
