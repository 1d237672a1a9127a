//! The driver's side of a split virtqueue (virtio 1.2, section 2.7), with both ways of
//! suppressing notifications. It keeps its own indices and trusts none that the target writes.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU16, AtomicU32, fence};

use virtio_bindings::virtio_ring::{VRING_AVAIL_F_NO_INTERRUPT, VRING_USED_F_NO_NOTIFY};

use super::super::memory::{GuestMemory, Shared, prefetch, prefetch_for_write};
use super::{ALIGN_BYTES, Descriptor, RingError};

const LINE_BYTES: usize = 64;
const FLAGS: usize = 0;
const INDEX: usize = 1;
/// How many completions a polling driver lets pass before it moves `used_event` away again.
const REPARK_INTERVAL: u16 = 1 << 14;

pub struct Split {
    pub descriptors: Shared<Descriptor>,
    avail_header: Shared<AtomicU16>,
    avail: Shared<AtomicU16>,
    used_event: Shared<AtomicU16>,
    used_header: Shared<AtomicU16>,
    /// The head and the length of each completed chain.
    used: Shared<[AtomicU32; 2]>,
    avail_event: Shared<AtomicU16>,
    event_idx: bool,
    next_avail: u16,
    published: u16,
    next_used: u16,
    /// The value of `next_used` when interrupts were suppressed, or `None` while they are enabled.
    suppressed_at: Option<u16>,
}

impl Split {
    pub fn footprint_bytes(size: usize) -> usize {
        size * (16 + 2 + 8) + 4 * ALIGN_BYTES
    }

    pub fn new(memory: &mut GuestMemory, size: usize, event_idx: bool) -> Self {
        assert!(size.is_power_of_two());
        // Consecutive allocations are adjacent, so these add up to the layout in the spec.
        Self {
            descriptors: memory.allocate(size, ALIGN_BYTES),
            avail_header: memory.allocate(2, ALIGN_BYTES),
            avail: memory.allocate(size, 2),
            used_event: memory.allocate(1, 2),
            used_header: memory.allocate(2, ALIGN_BYTES),
            used: memory.allocate(size, 4),
            avail_event: memory.allocate(1, 2),
            event_idx,
            next_avail: 0,
            published: 0,
            next_used: 0,
            suppressed_at: None,
        }
    }

    pub fn host_addresses(&self) -> [u64; 3] {
        let table = self.descriptors.host_address();
        [table, self.used_header.host_address(), self.avail_header.host_address()]
    }

    #[inline]
    pub fn push(&mut self, head: u16) {
        self.avail[usize::from(self.next_avail) & (self.avail.len() - 1)].store(head, Relaxed);
        self.next_avail = self.next_avail.wrapping_add(1);
    }

    #[inline]
    pub fn publish(&mut self) -> bool {
        let (old, new) = (self.published, self.next_avail);
        self.published = new;
        // Pairs with the target's acquiring load of the index.
        self.avail_header[INDEX].store(new, Release);
        // Pairs with the target's fence between asking for kicks and reading the index again.
        // It also orders an earlier `enable_interrupts` before a later `completed`.
        fence(SeqCst);
        if self.event_idx {
            let event = self.avail_event[0].load(Relaxed);
            new.wrapping_sub(event).wrapping_sub(1) < new.wrapping_sub(old)
        } else {
            new != old && self.used_header[FLAGS].load(Relaxed) & VRING_USED_F_NO_NOTIFY as u16 == 0
        }
    }

    #[inline]
    pub fn in_flight(&self) -> u16 {
        self.published.wrapping_sub(self.next_used)
    }

    #[inline]
    pub fn completed(&self) -> Result<u16, RingError> {
        // Pairs with the target's releasing store of the index.
        let completed = self.used_header[INDEX].load(Acquire).wrapping_sub(self.next_used);
        let in_flight = self.in_flight();
        if completed > in_flight { Err(RingError { completed, in_flight }) } else { Ok(completed) }
    }

    #[inline]
    pub fn prefetch_batch(&self, count: usize) {
        let mask = self.used.len() - 1;
        let lines = |first: u16, entry_bytes: usize| {
            let steps = (0..count).step_by(LINE_BYTES / entry_bytes).chain(count.checked_sub(1));
            steps.map(move |step| (usize::from(first) + step) & mask)
        };
        lines(self.next_used, 8).for_each(|index| prefetch(&self.used[index]));
        lines(self.next_avail, 2).for_each(|index| prefetch_for_write(&self.avail[index]));
    }

    #[inline]
    pub fn pop(&mut self) -> u32 {
        let [id, _length] = &self.used[usize::from(self.next_used) & (self.used.len() - 1)];
        self.next_used = self.next_used.wrapping_add(1);
        id.load(Relaxed)
    }

    #[inline]
    pub fn enable_interrupts(&mut self) {
        self.suppressed_at = None;
        if self.event_idx {
            self.used_event[0].store(self.next_used, Relaxed);
        } else {
            self.avail_header[FLAGS].store(0, Relaxed);
        }
    }

    #[inline]
    pub fn suppress_interrupts(&mut self) {
        if self.suppressed_at.is_some_and(|at| self.next_used.wrapping_sub(at) < REPARK_INTERVAL) {
            return;
        }
        self.suppressed_at = Some(self.next_used);
        if self.event_idx {
            // Half a lap away, so that neither past nor coming completions cross it.
            self.used_event[0].store(self.next_used.wrapping_add(1 << 15), Relaxed);
        } else {
            self.avail_header[FLAGS].store(VRING_AVAIL_F_NO_INTERRUPT as u16, Relaxed);
        }
    }

    /// Plays the target: completes the chain with this id.
    #[cfg(test)]
    pub fn complete_as_target(&self, id: u32) {
        let index = self.used_header[INDEX].fetch_add(1, Relaxed);
        self.used[usize::from(index) % self.used.len()][0].store(id, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ring(event_idx: bool) -> Split {
        Split::new(&mut GuestMemory::new(Split::footprint_bytes(8)).unwrap(), 8, event_idx)
    }

    fn submit(ring: &mut Split) -> bool {
        ring.push(0);
        ring.publish()
    }

    #[test]
    fn parts_lie_where_the_spec_puts_them() {
        let ring = ring(true);
        let [_, used, avail] = ring.host_addresses();
        assert_eq!(ring.avail.host_address(), avail + 4);
        assert_eq!(ring.used_event.host_address(), avail + 4 + 2 * 8);
        assert_eq!(ring.used.host_address(), used + 4);
        assert_eq!(ring.avail_event.host_address(), used + 4 + 8 * 8);
    }

    #[test]
    fn with_event_idx_only_the_batch_that_crosses_the_event_kicks() {
        let mut ring = ring(true);
        ring.avail_event[0].store(1, Relaxed);
        assert_eq!([(); 3].map(|()| submit(&mut ring)), [false, true, false]);
    }

    #[test]
    fn without_event_idx_the_flag_governs_kicks() {
        let mut ring = ring(false);
        assert!(submit(&mut ring));
        assert!(!ring.publish(), "nothing new");
        ring.used_header[FLAGS].store(VRING_USED_F_NO_NOTIFY as u16, Relaxed);
        assert!(!submit(&mut ring));
    }

    #[test]
    fn suppressed_interrupts_stay_off_while_the_indices_wrap() {
        let mut ring = ring(true);
        for id in 0..200_000 {
            ring.suppress_interrupts();
            submit(&mut ring);
            assert_ne!(ring.used_event[0].load(Relaxed), ring.next_used);
            ring.complete_as_target(id);
            assert_eq!((ring.completed(), ring.pop()), (Ok(1), id));
        }
    }

    #[test]
    fn more_completions_than_requests_is_an_error() {
        let mut ring = ring(true);
        submit(&mut ring);
        ring.complete_as_target(0);
        ring.complete_as_target(0);
        assert_eq!(ring.completed(), Err(RingError { completed: 2, in_flight: 1 }));
    }
}
