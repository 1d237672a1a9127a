//! The available and used rings: fetching in batches, publishing once, and the rules for kicks
//! and calls.

use crate::batch::{Batch, DESCRIPTOR_BYTES, MAX_BATCH};
use crate::{Chain, Error, GuestMemory, UserAddr};
use dma::{Segment, prefetch};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU16, AtomicU32, fence};

pub const MAX_SIZE: u16 = 32768;

const AVAIL_F_NO_INTERRUPT: u16 = 1;
const USED_F_NO_NOTIFY: u16 = 1;
// Both rings start with these two 16-bit fields, and end with the other side's event index.
const FLAGS: usize = 0;
const INDEX: usize = 2;
const ENTRIES: usize = 4;
const AVAIL_ENTRY_BYTES: usize = 2;
const USED_ENTRY_BYTES: usize = 8;

/// Where the front end put a ring.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Layout {
    pub descriptors: UserAddr,
    pub avail: UserAddr,
    pub used: UserAddr,
}

/// The available or the used ring, aligned for its widest field.
#[derive(Clone, Copy)]
struct Area(Segment);

impl Area {
    #[inline]
    fn u16_at(&self, offset: usize) -> &AtomicU16 {
        debug_assert!(offset + 2 <= self.0.len() && offset.is_multiple_of(2));
        // SAFETY: callers pass the offset of a field, with any ring index masked. `Ring::new`
        // checked the area's length and alignment, and the ring keeps it mapped.
        unsafe { AtomicU16::from_ptr(self.0.as_ptr().add(offset).cast()) }
    }

    #[inline]
    fn u32_at(&self, offset: usize) -> &AtomicU32 {
        debug_assert!(offset + 4 <= self.0.len() && offset.is_multiple_of(4));
        // SAFETY: as in `u16_at`; only the used ring, aligned to 4, has such fields.
        unsafe { AtomicU32::from_ptr(self.0.as_ptr().add(offset).cast()) }
    }

    #[inline]
    fn event(&self) -> &AtomicU16 {
        self.u16_at(self.0.len() - 2)
    }
}

/// The used ring, on its own so that it can be written while fetched chains are borrowed.
pub struct Used {
    area: Area,
    mask: u16,
    next: u16,
}

impl Used {
    /// Returns a chain to the guest, which sees it after [`Ring::publish`].
    #[inline]
    pub fn push(&mut self, head: u16, written_bytes: u32) {
        let entry = ENTRIES + usize::from(self.next & self.mask) * USED_ENTRY_BYTES;
        self.area.u32_at(entry).store(u32::from(head).to_le(), Relaxed);
        self.area.u32_at(entry + 4).store(written_bytes.to_le(), Relaxed);
        self.next = self.next.wrapping_add(1);
    }
}

pub struct Ring {
    avail: Area,
    next_avail: u16,
    published: u16,
    event_idx: bool,
    pub used: Used,
    descriptors: Segment,
    batch: Batch,
    memory: Arc<GuestMemory>,
}

impl Ring {
    /// Takes up a ring whose next request is at index `base`.
    ///
    /// # Safety
    /// The ring must outlive every use of the segments of its chains.
    pub unsafe fn new(
        memory: Arc<GuestMemory>,
        layout: Layout,
        size: u16,
        base: u16,
        event_idx: bool,
    ) -> Result<Self, Error> {
        if !size.is_power_of_two() {
            return Err(Error::Size(size.into()));
        }
        let locate = |part, address: UserAddr, len, align: usize| {
            let found = memory.by_user_address(address, len);
            found
                .filter(|segment| segment.as_ptr().addr().is_multiple_of(align))
                .ok_or(Error::Placement { part, address: address.0 })
        };
        let entries = usize::from(size);
        let ring_bytes = |entry_bytes| ENTRIES + entries * entry_bytes + 2;
        let descriptors =
            locate("descriptor table", layout.descriptors, entries * DESCRIPTOR_BYTES, 1)?;
        let avail = Area(locate("available ring", layout.avail, ring_bytes(AVAIL_ENTRY_BYTES), 2)?);
        let area = Area(locate("used ring", layout.used, ring_bytes(USED_ENTRY_BYTES), 4)?);
        let published = u16::from_le(area.u16_at(INDEX).load(Relaxed));
        let used = Used { area, mask: size - 1, next: published };
        let batch = Batch::new();
        Ok(Self { avail, next_avail: base, published, event_idx, used, descriptors, batch, memory })
    }

    pub fn size(&self) -> u16 {
        self.used.mask + 1
    }

    /// The index of the first request that has not been fetched.
    pub fn base(&self) -> u16 {
        self.next_avail
    }

    /// How many requests the guest says are waiting. `fetch` checks the figure.
    #[inline]
    pub fn pending(&self) -> u16 {
        // Pairs with the guest's barrier between filling an entry and raising the index.
        u16::from_le(self.avail.u16_at(INDEX).load(Acquire)).wrapping_sub(self.next_avail)
    }

    /// Passes up to `max` waiting chains to `serve`, and returns how many. After an error the
    /// base is at the bad chain, and those before it have been served.
    ///
    /// The guest has just written all of it on another core, so each step starts the loads of
    /// the whole batch before the next step waits for any.
    #[inline]
    pub fn fetch(
        &mut self,
        max: usize,
        mut serve: impl FnMut(Chain<'_>, &mut Used) -> Result<(), Error>,
    ) -> Result<usize, Error> {
        let pending = self.pending();
        if pending > self.size() {
            let (from, to) = (self.next_avail, self.next_avail.wrapping_add(pending));
            return Err(Error::AvailIndex { from, to });
        }
        let count = usize::from(pending).min(max).min(MAX_BATCH);
        if count == 0 {
            return Ok(0);
        }
        let mut heads = [0; MAX_BATCH];
        let heads = &mut heads[..count];
        for (head, step) in heads.iter_mut().zip(0..) {
            let entry = usize::from(self.next_avail.wrapping_add(step) & self.used.mask);
            let place = self.avail.u16_at(ENTRIES + entry * AVAIL_ENTRY_BYTES);
            *head = u16::from_le(place.load(Relaxed));
            prefetch(self.descriptors.as_ptr().wrapping_add(usize::from(*head) * DESCRIPTOR_BYTES));
        }
        heads.iter().for_each(|&head| self.batch.prefetch_behind(self.descriptors, head));

        self.batch.clear();
        let mut walked = Ok(());
        for &head in &*heads {
            walked = self.batch.walk(&self.memory, self.descriptors, head);
            if walked.is_err() || !self.batch.has_room() {
                break;
            }
        }
        for chain in self.batch.chains() {
            serve(chain, &mut self.used)?;
            self.next_avail = self.next_avail.wrapping_add(1);
        }
        walked.map(|()| self.batch.len())
    }

    /// Shows the guest what was pushed since the last time. Returns `None` if that is nothing,
    /// and else whether the guest wants a call.
    #[inline]
    pub fn publish(&mut self) -> Option<bool> {
        let (old, new) = (self.published, self.used.next);
        if old == new {
            return None;
        }
        // Pairs with the guest's barrier between reading the index and reading the entries.
        self.used.area.u16_at(INDEX).store(new.to_le(), Release);
        self.published = new;
        // Pairs with the guest's barrier between asking for a call and reading the index again.
        fence(SeqCst);
        Some(if self.event_idx {
            let event = u16::from_le(self.avail.event().load(Relaxed));
            event.wrapping_sub(old) < new.wrapping_sub(old)
        } else {
            u16::from_le(self.avail.u16_at(FLAGS).load(Relaxed)) & AVAIL_F_NO_INTERRUPT == 0
        })
    }

    /// Asks for a kick with the next request. Returns false if one is waiting already.
    pub fn enable_kicks(&mut self) -> bool {
        self.used.area.u16_at(FLAGS).store(0, Relaxed);
        if self.event_idx {
            self.used.area.event().store(self.next_avail.to_le(), Relaxed);
        }
        // Pairs with the guest's barrier between raising the index and deciding whether to kick.
        fence(SeqCst);
        self.pending() == 0
    }

    /// Tells the guest that the ring is polled.
    pub fn disable_kicks(&mut self) {
        if self.event_idx {
            // An index that the guest has just passed, so it kicks once in 65,536 requests.
            self.used.area.event().store(self.next_avail.wrapping_sub(1).to_le(), Relaxed);
        } else {
            self.used.area.u16_at(FLAGS).store(USED_F_NO_NOTIFY.to_le(), Relaxed);
        }
    }
}
