//! The available and used rings of a split virtqueue (virtio 1.2, section 2.7).
//!
//! From the used index on, the available ring always lists exactly the unfinished requests. When a
//! request completes out of order, we swap two entries to keep that true, which is safe because the
//! guest neither reuses nor reads them yet. So the ring alone is enough to resume after a crash.
//! That matters if the guest is migrated or saved before we restart: QEMU then leaves the in-flight
//! region behind and gives the used index as the base.

use crate::chain::MAX_BATCH;
use crate::descriptor::DESCRIPTOR_BYTES;
use crate::memory::GuestSegment;
use crate::walker::Walker;
use crate::{ChainHandler, Error, Format, GuestMemory, Inflight, Layout, SimpleChain, Used};
use dma::{SegmentRef, prefetch, prefetch_for_write};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU16, AtomicU32, fence};

const AVAIL_F_NO_INTERRUPT: u16 = 1;
const USED_F_NO_NOTIFY: u16 = 1;
// Both rings start with these two 16-bit fields, and end with the other side's event index.
const FLAGS: usize = 0;
const INDEX: usize = 2;
const ENTRIES: usize = 4;
const AVAIL_ENTRY_BYTES: usize = 2;
const USED_ENTRY_BYTES: usize = 8;
/// A larger batch overlaps its own cache misses, and is only slowed by prefetching before its fetch.
const MAX_PREFETCHED_CHAINS: u16 = 4;

/// The available or the used ring, aligned for its widest field.
#[derive(Clone, Copy)]
struct Area(GuestSegment);

impl Area {
    #[inline]
    fn u16_at(&self, offset: usize) -> &AtomicU16 {
        debug_assert!(offset + 2 <= self.0.len() && offset.is_multiple_of(2));
        // SAFETY: callers pass the offset of a field, with any ring index masked. `Split::new`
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

pub(crate) struct Split {
    descriptors: SegmentRef<'static>,
    avail: Area,
    used: Area,
    mask: u16,
    next_avail: u16,
    /// The count of used entries, whose low bits are the ring's index.
    next_used: u64,
    /// Heads that the previous process left unfinished. They are fetched in place of the next
    /// entries of the available ring.
    unfinished: Vec<u16>,
    /// How far the available index was ahead of the used index at the start. It is normally zero.
    gap: u16,
    /// Whether we have written to the available ring.
    has_reordered: bool,
    event_idx: bool,
    inflight: Option<Inflight>,
}

impl Split {
    pub fn new(
        memory: &GuestMemory,
        layout: Layout,
        size: u16,
        base: u16,
        event_idx: bool,
    ) -> Result<Self, Error> {
        if !size.is_power_of_two() {
            return Err(Error::Size(size.into()));
        }
        let entries = usize::from(size);
        let area = |part, address, entry_bytes: usize, align| {
            memory.locate(part, address, ENTRIES + entries * entry_bytes + 2, align).map(Area)
        };
        let descriptors = memory
            .locate("descriptor table", layout.descriptors, entries * DESCRIPTOR_BYTES, 1)?
            .read_only();
        let avail = area("available ring", layout.avail, AVAIL_ENTRY_BYTES, 2)?;
        let used = area("used ring", layout.used, USED_ENTRY_BYTES, 4)?;
        Ok(Self {
            descriptors,
            avail,
            used,
            mask: size - 1,
            next_avail: base,
            next_used: u16::from_le(used.u16_at(INDEX).load(Relaxed)).into(),
            unfinished: Vec::new(),
            gap: 0,
            has_reordered: false,
            event_idx,
            inflight: None,
        })
    }

    /// Resumes from the in-flight record, if it is open, and keeps it from now on.
    pub fn track(&mut self, inflight: Inflight) -> Result<(), Error> {
        if !inflight.fits(Format::Split, self.size()) {
            return Err(Error::Record("in-flight region"));
        }
        let avail_index = self.next_avail.wrapping_add(self.pending());
        let from = inflight.open(self.size(), self.next_avail, self.next_used as u16, avail_index);
        (self.next_avail, self.unfinished) = (from.base, from.unfinished);
        (self.next_used, self.inflight) = (from.published, Some(inflight));
        Ok(())
    }

    /// Repairs the list of unfinished requests that the previous process left in the available
    /// ring. Call it once, after any `track`.
    pub fn repair_available_ring(&mut self) {
        self.gap = self.next_avail.wrapping_sub(self.next_used as u16);
        let base = self.next_avail;
        let positions = move |count: u16| (0..count).map(move |ahead| base.wrapping_add(ahead));
        if !self.unfinished.is_empty() {
            let heads = self.unfinished.clone();
            positions(u16::MAX).zip(heads).for_each(|(at, head)| self.set_head(at, head));
            return;
        }
        // After a crash in the middle of a swap, one head is listed twice. The head that belongs in
        // the first of those entries is in the used entry that was about to be published.
        let mut first_seen = vec![None; self.size().into()];
        for at in positions(self.pending().min(self.size())) {
            let Some(seen) = first_seen.get_mut(usize::from(self.head_at(at))) else { return };
            if let Some(first) = seen.replace(at) {
                let entry = used_entry(first.wrapping_sub(self.gap).into(), self.mask);
                let lost = u32::from_le(self.used.u32_at(entry).load(Relaxed));
                return self.set_head(first, lost as u16);
            }
        }
    }

    #[inline]
    fn avail_entry(&self, at: u16) -> &AtomicU16 {
        self.avail.u16_at(ENTRIES + usize::from(at & self.mask) * AVAIL_ENTRY_BYTES)
    }

    #[inline]
    fn head_at(&self, at: u16) -> u16 {
        u16::from_le(self.avail_entry(at).load(Relaxed))
    }

    #[inline]
    fn set_head(&mut self, at: u16, head: u16) {
        self.has_reordered = true;
        // The process can crash between any two stores, so they must not be reordered.
        self.avail_entry(at).store(head.to_le(), Release);
    }

    /// Moves the available entries of `finished` ahead of those still in flight. Their used entries
    /// must be written but not yet published, because `repair_available_ring` relies on them.
    #[inline(never)]
    fn move_to_front(&mut self, finished: &[(u16, u32)]) {
        let mut front = (self.next_used as u16).wrapping_add(self.gap);
        for &(head, _) in finished {
            let overtaken = self.head_at(front);
            if overtaken != head {
                let out = self.next_avail.wrapping_sub(front).min(self.size());
                let mut later = (1..out).map(|ahead| front.wrapping_add(ahead));
                // It is missing only if the guest has changed the ring.
                if let Some(at) = later.find(|&at| self.head_at(at) == head) {
                    self.set_head(at, overtaken);
                    self.set_head(front, head);
                }
            }
            front = front.wrapping_add(1);
        }
    }

    /// Makes chains available again. `heads` must be all the requests in flight, so only their
    /// order changes.
    pub fn put_back(&mut self, heads: &[u16]) {
        for &head in heads.iter().rev() {
            self.next_avail = self.next_avail.wrapping_sub(1);
            self.set_head(self.next_avail, head);
        }
        if !self.unfinished.is_empty() {
            self.unfinished.splice(..0, heads.iter().copied());
        }
    }

    pub fn table(&self) -> SegmentRef<'_> {
        self.descriptors
    }

    fn size(&self) -> u16 {
        self.mask + 1
    }

    pub fn unfinished(&self) -> usize {
        self.unfinished.len()
    }

    pub fn base(&self) -> u16 {
        self.next_avail
    }

    /// The parts of the ring that the device writes, for the dirty log.
    pub fn written(&self) -> impl Iterator<Item = GuestSegment> {
        std::iter::once(self.used.0).chain(self.has_reordered.then_some(self.avail.0))
    }

    #[inline]
    pub fn pending(&self) -> u16 {
        // Pairs with the guest's barrier between filling an entry and raising the index.
        u16::from_le(self.avail.u16_at(INDEX).load(Acquire)).wrapping_sub(self.next_avail)
    }

    /// See [`Ring::prefetch`](crate::Ring::prefetch).
    #[inline]
    pub fn prefetch(&self, step: usize, walker: &Walker) -> bool {
        if step == 0 {
            prefetch(self.avail.0.as_ptr());
            prefetch(self.avail_entry(self.next_avail).as_ptr().cast());
            return true;
        }
        let (count, table) = (self.pending(), self.descriptors);
        if count > MAX_PREFETCHED_CHAINS {
            return false;
        }
        for head in (0..count).map(|ahead| self.head_at(self.next_avail.wrapping_add(ahead))) {
            match step {
                1 => prefetch(table.as_ptr().wrapping_add(usize::from(head) * DESCRIPTOR_BYTES)),
                2 => walker.prefetch_table(table, head),
                _ => walker.peek(table, head).iter().for_each(SimpleChain::prefetch),
            }
        }
        count > 0
    }

    #[inline]
    pub fn next_head(&self) -> Option<u16> {
        (self.pending() > 0).then(|| self.head_at(self.next_avail))
    }

    /// Prefetches what `publish` reads and writes.
    #[inline]
    pub fn prefetch_used(&self) {
        let used = self.used.0.as_ptr();
        prefetch_for_write(used);
        prefetch_for_write(used.wrapping_add(used_entry(self.next_used, self.mask)));
        prefetch(self.avail.event().as_ptr().cast());
    }

    /// Fetches one batch. The guest has just written all of it on another core, so each step
    /// prefetches for the whole batch before the next step reads any of it.
    #[inline]
    pub fn fetch(
        &mut self,
        max: usize,
        walker: &mut Walker,
        used: &mut Used,
        handler: &mut impl ChainHandler,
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
        let (avail, mask, descriptors) = (self.avail, self.mask, self.descriptors);
        for (head, index) in heads.iter_mut().zip(usize::from(self.next_avail)..) {
            let place = avail.u16_at(ENTRIES + (index & usize::from(mask)) * AVAIL_ENTRY_BYTES);
            *head = u16::from_le(place.load(Relaxed));
            prefetch(descriptors.as_ptr().wrapping_add(usize::from(*head) * DESCRIPTOR_BYTES));
        }
        // Recovered requests, and all requests during a migration, take the general path.
        let mut simple = 0;
        if !self.unfinished.is_empty() {
            heads.iter_mut().zip(&self.unfinished).for_each(|(head, old)| *head = *old);
        } else if used.log.is_none() {
            simple = self.fetch_simple(heads, walker, used, handler)?;
        }
        if simple == count {
            Ok(count)
        } else {
            Ok(simple + self.fetch_general(&heads[simple..], walker, used, handler)?)
        }
    }

    /// Handles the simple chains at the start of `heads`, and returns how many there were.
    #[inline]
    fn fetch_simple(
        &mut self,
        heads: &[u16],
        walker: &mut Walker,
        used: &mut Used,
        handler: &mut impl ChainHandler,
    ) -> Result<usize, Error> {
        let count = walker.read_simple::<false>(self.descriptors, heads);
        for ahead in (0..count as u64).step_by(8) {
            let entry = used_entry(self.next_used + ahead + 7, self.mask);
            prefetch_for_write(self.used.0.as_ptr().wrapping_add(entry));
        }
        // The requests are recorded before they can have any effect.
        if let Some(inflight) = &self.inflight {
            inflight.fetched(&heads[..count]);
        }
        if let Err((handled, error)) = walker.handle_simple(count, used, handler) {
            if let Some(inflight) = &self.inflight {
                heads[handled..count].iter().for_each(|&head| inflight.forget(head));
            }
            self.next_avail = self.next_avail.wrapping_add(handled as u16);
            return Err(error);
        }
        self.next_avail = self.next_avail.wrapping_add(count as u16);
        Ok(count)
    }

    /// Handles chains of any shape, and returns how many fitted in the batch.
    #[inline(never)]
    fn fetch_general(
        &mut self,
        heads: &[u16],
        walker: &mut Walker,
        used: &mut Used,
        handler: &mut impl ChainHandler,
    ) -> Result<usize, Error> {
        let (mut handled, inflight, recovered) = (0, &self.inflight, self.unfinished.len());
        let walked =
            walker.handle_general::<false>(self.descriptors, heads, used, |chain, used| {
                let head = chain.head;
                // The request is recorded before it can have any effect.
                inflight.iter().for_each(|it| it.fetched(&[head]));
                handler.handle(chain, used).inspect_err(|_| {
                    inflight.iter().filter(|_| handled >= recovered).for_each(|it| it.forget(head));
                })?;
                handled += 1;
                Ok(())
            });
        self.next_avail = self.next_avail.wrapping_add(handled as u16);
        if recovered > 0 {
            self.unfinished.drain(..handled.min(recovered));
        }
        walked.map(|()| handled)
    }

    /// Writes used entries and the used index. Returns whether the guest wants an interrupt.
    #[inline]
    pub fn publish(&mut self, finished: &[(u16, u32)]) -> bool {
        let (area, mask, first) = (self.used, self.mask, self.next_used);
        for (&(head, written_bytes), count) in finished.iter().zip(first..) {
            let entry = used_entry(count, mask);
            area.u32_at(entry).store(u32::from(head).to_le(), Relaxed);
            area.u32_at(entry + 4).store(written_bytes.to_le(), Relaxed);
        }
        if let Some(inflight) = &self.inflight {
            inflight.used(finished, first);
        }
        let (old, new) = (first as u16, (first + finished.len() as u64) as u16);
        // If nothing remains in flight, the order of the available entries does not matter.
        if new != self.next_avail {
            self.move_to_front(finished);
        }
        self.next_used += finished.len() as u64;
        // Pairs with the guest's barrier between reading the index and reading the entries.
        area.u16_at(INDEX).store(new.to_le(), Release);
        if let Some(inflight) = &self.inflight {
            inflight.published(self.next_used);
        }
        // The fence waits for all those stores. Only leaving an interrupt out depends on it.
        self.wants_interrupt(old, new) || {
            // Pairs with the guest's barrier between enabling interrupts and reading the index.
            fence(SeqCst);
            self.wants_interrupt(old, new)
        }
    }

    /// Whether the guest asks for an interrupt when the used index goes from `old` to `new`.
    #[inline]
    fn wants_interrupt(&self, old: u16, new: u16) -> bool {
        if self.event_idx {
            let event = u16::from_le(self.avail.event().load(Relaxed));
            event.wrapping_sub(old) < new.wrapping_sub(old)
        } else {
            u16::from_le(self.avail.u16_at(FLAGS).load(Relaxed)) & AVAIL_F_NO_INTERRUPT == 0
        }
    }

    pub fn enable_kicks(&mut self) {
        self.used.u16_at(FLAGS).store(0, Relaxed);
        if self.event_idx {
            self.used.event().store(self.next_avail.to_le(), Relaxed);
        }
    }

    pub fn disable_kicks(&mut self) {
        if self.event_idx {
            // The guest has just passed this index, so it kicks only once in 65,536 requests.
            self.used.event().store(self.next_avail.wrapping_sub(1).to_le(), Relaxed);
        } else {
            self.used.u16_at(FLAGS).store(USED_F_NO_NOTIFY.to_le(), Relaxed);
        }
    }
}

/// The used index of a ring that nobody is serving, if starting at `base` would skip requests that
/// the guest still waits for. The available ring lists all of those from the used index on.
pub fn oldest_unanswered(
    memory: &GuestMemory,
    layout: Layout,
    size: u16,
    base: u16,
) -> Option<u16> {
    let ring = Split::new(memory, layout, size, base, false).ok()?;
    let used_index = ring.next_used as u16;
    let skipped = base.wrapping_sub(used_index);
    (skipped > 0 && skipped.saturating_add(ring.pending()) <= size).then_some(used_index)
}

#[inline]
fn used_entry(count: u64, mask: u16) -> usize {
    ENTRIES + usize::from(count as u16 & mask) * USED_ENTRY_BYTES
}

impl Drop for Split {
    fn drop(&mut self) {
        if let Some(inflight) = self.inflight.as_ref().filter(|_| self.unfinished.is_empty()) {
            inflight.close_if_idle(self.next_avail, self.next_used as u16);
        }
    }
}
