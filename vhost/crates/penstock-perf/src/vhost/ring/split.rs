//! The driver's side of a split virtqueue (virtio 1.2, section 2.7), with both ways of
//! suppressing notifications. It keeps its own indices and trusts none that the target writes.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32};

use virtio_bindings::virtio_ring::{VRING_AVAIL_F_NO_INTERRUPT, VRING_USED_F_NO_NOTIFY};

use super::super::chain::Part;
use super::super::memory::{
    GuestMemory, LINE_BYTES, PAGE_BYTES, Shared, Side, prefetch, prefetch_for_write,
};
use super::{Descriptor, Publication, RingError};

const FLAGS: usize = 0;
const INDEX: usize = 1;
/// How many completions a polling driver lets pass before it moves `used_event` away again.
const REPARK_INTERVAL: u16 = 1 << 14;

#[inline]
pub fn write(to: &Descriptor, part: Part) {
    let rest = u64::from(part.bytes) | u64::from(part.flags) << 32 | u64::from(part.next) << 48;
    to[0].store(part.address, Relaxed);
    to[1].store(rest, Relaxed);
}

pub struct Split {
    descriptors: Shared<Descriptor>,
    avail_header: Shared<AtomicU16>,
    avail: Shared<AtomicU16>,
    used_event: Shared<AtomicU16>,
    used_header: Shared<AtomicU16>,
    /// The head and the length of each completed chain.
    used: Shared<[AtomicU32; 2]>,
    avail_event: Shared<AtomicU16>,
    pub event_idx: bool,
    next_avail: u16,
    /// The available index when [`Self::needs_kick`] last looked.
    announced: u16,
    next_used: u16,
    /// The value of `next_used` when interrupts were suppressed, or `None` while they are enabled.
    suppressed_at: Option<u16>,
}

impl Split {
    pub fn footprint_bytes(size: usize) -> usize {
        size * (16 + 2 + 8) + PAGE_BYTES + 2 * LINE_BYTES
    }

    pub fn new(memory: &mut GuestMemory, size: usize, event_idx: bool) -> Self {
        assert!(size.is_power_of_two());
        // Consecutive allocations are adjacent, so these add up to the layout that Linux uses.
        Self {
            descriptors: memory.allocate(Side::High, size, PAGE_BYTES),
            avail_header: memory.allocate(Side::High, 2, 2),
            avail: memory.allocate(Side::High, size, 2),
            used_event: memory.allocate(Side::High, 1, 2),
            used_header: memory.allocate(Side::High, 2, LINE_BYTES),
            used: memory.allocate(Side::High, size, 4),
            avail_event: memory.allocate(Side::High, 1, 2),
            event_idx,
            next_avail: 0,
            announced: 0,
            next_used: 0,
            suppressed_at: None,
        }
    }

    pub fn host_addresses(&self) -> [u64; 3] {
        let table = self.descriptors.host_address();
        [table, self.used_header.host_address(), self.avail_header.host_address()]
    }

    #[inline]
    fn avail_entry(&self, index: u16) -> &AtomicU16 {
        &self.avail[usize::from(index) & (self.avail.len() - 1)]
    }

    #[inline]
    fn used_entry(&self, index: u16) -> &[AtomicU32; 2] {
        &self.used[usize::from(index) & (self.used.len() - 1)]
    }

    /// Makes chains available. `write_chain` writes one to the descriptor table and returns its head.
    #[inline(always)]
    pub fn push_all<R>(
        &mut self,
        requests: impl Iterator<Item = R>,
        publication: Publication,
        mut write_chain: impl FnMut(&[Descriptor], R) -> u16,
    ) {
        let (descriptors, avail, index) =
            (&*self.descriptors, &*self.avail, &self.avail_header[INDEX]);
        let mut next = self.next_avail;
        for request in requests {
            let head = write_chain(descriptors, request);
            avail[usize::from(next) & (avail.len() - 1)].store(head, Relaxed);
            next = next.wrapping_add(1);
            if publication == Publication::OneByOne {
                // Pairs with the target's acquiring load of the index, as does the store below.
                index.store(next, Release);
            }
        }
        if publication == Publication::Together {
            index.store(next, Release);
        }
        self.next_avail = next;
    }

    #[inline]
    pub fn needs_kick(&mut self) -> bool {
        let (old, new) = (std::mem::replace(&mut self.announced, self.next_avail), self.next_avail);
        if self.event_idx {
            let event = self.avail_event[0].load(Relaxed);
            new.wrapping_sub(event).wrapping_sub(1) < new.wrapping_sub(old)
        } else {
            new != old && self.used_header[FLAGS].load(Relaxed) & VRING_USED_F_NO_NOTIFY as u16 == 0
        }
    }

    #[inline]
    pub fn prefetch_used(&self) {
        prefetch(&self.used_header[INDEX]);
        prefetch(self.used_entry(self.next_used));
    }

    #[inline]
    pub fn has_used(&self) -> bool {
        self.used_header[INDEX].load(Relaxed) != self.next_used
    }

    /// Takes all completions and gives their ids, unchecked.
    #[inline(always)]
    pub fn take_used(&mut self, in_flight: u16) -> Result<impl Iterator<Item = u32>, RingError> {
        // Pairs with the target's releasing store of the index.
        let index = self.used_header[INDEX].load(Acquire);
        let completed = index.wrapping_sub(self.next_used);
        if completed > in_flight {
            return Err(RingError::UsedIndex { completed, in_flight });
        }
        self.prefetch_batch(completed);
        let first = usize::from(std::mem::replace(&mut self.next_used, index));
        let (used, descriptors) = (&*self.used, self.descriptors.as_ptr());
        Ok((first..first + usize::from(completed)).map(move |position| {
            let [id, _length] = &used[position & (used.len() - 1)];
            let id = id.load(Relaxed);
            prefetch_for_write(descriptors.wrapping_add(id as usize));
            id
        }))
    }

    /// Starts to fetch the entries that `count` completions and as many new requests touch.
    #[inline]
    fn prefetch_batch(&self, count: u16) {
        for step in (0..count).rev().step_by(LINE_BYTES / size_of::<[AtomicU32; 2]>()) {
            prefetch(self.used_entry(self.next_used.wrapping_add(step)));
            prefetch_for_write(self.avail_entry(self.next_avail.wrapping_add(step)));
        }
        prefetch_for_write(&self.avail_header[INDEX]);
        if self.event_idx && self.suppressed_at.is_none() {
            prefetch_for_write(&self.used_event[0]);
        }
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
        Split::new(&mut GuestMemory::for_test(), 8, event_idx)
    }

    fn submit(ring: &mut Split) -> bool {
        ring.push_all(0..1, Publication::OneByOne, |_, head| head);
        ring.needs_kick()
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
        assert!(!ring.needs_kick(), "nothing new");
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
            assert!(ring.take_used(1).unwrap().eq([id]));
        }
    }

    #[test]
    fn more_completions_than_requests_is_an_error() {
        let mut ring = ring(true);
        submit(&mut ring);
        ring.complete_as_target(0);
        ring.complete_as_target(0);
        assert_eq!(
            ring.take_used(1).err(),
            Some(RingError::UsedIndex { completed: 2, in_flight: 1 })
        );
    }
}
