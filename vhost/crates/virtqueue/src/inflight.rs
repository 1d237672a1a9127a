//! The in-flight region: a record of a ring's unfinished requests, in shared memory that outlives
//! this process. After a crash, the next process resubmits those requests.
//!
//! The front end only stores the region, so the layout is ours. This is the layout for a split
//! ring; that for a packed ring is in `packed::shadow`.
//!
//! A queue's part is a header of eight 64-bit words, then one state word for each descriptor. The
//! state is zero if the descriptor was never a head, `IN_FLIGHT` once it is fetched, and then its
//! position in the used ring, counted without wrapping. So a request is unfinished exactly when its
//! state is above the count of published entries, and the single store of the used index completes
//! a batch both for the guest and for recovery.

use crate::Format;
use dma::{Mapping, SegmentMut, SegmentRef};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) const HEADER_WORDS: usize = 8;
/// Header word: `MAGIC` plus the ring's size while the ring is served. Any other value means that
/// no request is in flight.
pub(crate) const STATE: usize = 0;
/// Header word: the count of published used entries. It may lag by one batch.
pub(crate) const PUBLISHED: usize = 1;
/// Header word: how far the available index was ahead of the used index at the start. It is
/// normally zero.
const GAP: usize = 2;
/// The last character is the layout's version.
const MAGIC: u64 = u64::from_be_bytes(*b"PNSTK1\0\0");
const IN_FLIGHT: u64 = u64::MAX;

/// A store that recovery depends on. The process can crash between any two, so they must not be
/// reordered.
#[inline(always)]
pub(crate) fn store(word: &AtomicU64, value: u64) {
    #[cfg(test)]
    if crate::packed::tests::has_crashed() {
        return;
    }
    word.store(value, Ordering::Release);
}

/// One queue's part of an in-flight region.
#[derive(Clone)]
pub struct Inflight {
    words: SegmentMut<'static>,
    _owner: Arc<dyn Send + Sync>,
}

/// Where a split ring resumes.
pub(crate) struct ResumePoint {
    pub published: u64,
    /// The available index of the next request to fetch. The unfinished requests come first.
    pub base: u16,
    pub unfinished: Vec<u16>,
}

impl Inflight {
    /// The size of one queue's part.
    pub fn bytes(format: Format, queue_size: u16) -> usize {
        let words_each = if format == Format::Packed { 3 } else { 1 };
        (HEADER_WORDS + words_each * usize::from(queue_size)).next_multiple_of(HEADER_WORDS) * 8
    }

    /// `None` if the region has no aligned part for that queue.
    pub fn new(
        mapping: &Arc<Mapping>,
        format: Format,
        queue: usize,
        queue_size: u16,
    ) -> Option<Self> {
        let bytes = Self::bytes(format, queue_size);
        // SAFETY: the mapping is kept beside the segment.
        let words = unsafe { mapping.as_segment().detach() }.get(queue * bytes, bytes)?;
        words.as_ptr().addr().is_multiple_of(8).then(|| Self { words, _owner: mapping.clone() })
    }

    /// A record in private memory, for a packed ring whose front end provides no region.
    pub(crate) fn private(bytes: usize) -> Self {
        let owner: Arc<Vec<_>> = Arc::new((0..bytes / 8).map(|_| AtomicU64::new(0)).collect());
        // SAFETY: the words are kept beside the segment, and atomics may be written while shared.
        let words = unsafe { SegmentMut::new(owner.as_ptr().cast_mut().cast(), bytes) };
        Self { words, _owner: owner }
    }

    pub(crate) fn words(&self) -> SegmentRef<'_> {
        self.words.read_only()
    }

    pub(crate) fn fits(&self, format: Format, size: u16) -> bool {
        Self::bytes(format, size) <= self.words.len()
    }

    /// Call this once outside a loop, since each atomic store makes the compiler reload `self`.
    #[inline]
    pub(crate) fn atomics(&self) -> &[AtomicU64] {
        // SAFETY: the segment is aligned and mapped, and atomics tolerate writes by the front end.
        unsafe { std::slice::from_raw_parts(self.words.as_ptr().cast(), self.words.len() / 8) }
    }

    #[inline]
    pub(crate) fn set(&self, index: usize, value: u64) {
        store(&self.atomics()[index], value);
    }

    pub(crate) fn get(&self, index: usize) -> u64 {
        self.atomics()[index].load(Ordering::Acquire)
    }

    /// Resumes from the record if the previous process crashed. Otherwise starts a new record at
    /// `base`.
    pub(crate) fn open(
        &self,
        size: u16,
        base: u16,
        used_index: u16,
        avail_index: u16,
    ) -> ResumePoint {
        self.recover(size, used_index, avail_index).unwrap_or_else(|| {
            self.close();
            (0..size).for_each(|head| self.forget(head));
            self.set(PUBLISHED, used_index.into());
            self.set(GAP, base.wrapping_sub(used_index).into());
            self.set(STATE, MAGIC + u64::from(size));
            ResumePoint { published: used_index.into(), base, unfinished: Vec::new() }
        })
    }

    /// `None` if the record is closed or does not match this ring.
    fn recover(&self, size: u16, used_index: u16, avail_index: u16) -> Option<ResumePoint> {
        let recorded = self.get(PUBLISHED);
        let last_batch = used_index.wrapping_sub(recorded as u16);
        if self.get(STATE) != MAGIC + u64::from(size)
            || last_batch > size
            || recorded > IN_FLIGHT / 2
        {
            return None;
        }
        let published = recorded + u64::from(last_batch);
        let is_unfinished = |&head: &u16| self.get(HEADER_WORDS + usize::from(head)) > published;
        let unfinished: Vec<_> = (0..size).filter(is_unfinished).collect();
        let base = used_index.wrapping_add(self.get(GAP) as u16);
        if !(unfinished.len()..=size.into()).contains(&avail_index.wrapping_sub(base).into()) {
            return None;
        }
        // Positions that were recorded but never published will be reused, so reset those states.
        self.fetched(&unfinished);
        self.published(published);
        Some(ResumePoint { published, base, unfinished })
    }

    #[inline]
    pub(crate) fn fetched(&self, heads: &[u16]) {
        let states = &self.atomics()[HEADER_WORDS..];
        heads.iter().for_each(|&head| store(&states[usize::from(head)], IN_FLIGHT));
    }

    /// Records the used-ring positions of finished requests. `before` counts the entries before
    /// them.
    #[inline]
    pub(crate) fn used(&self, finished: &[(u16, u32)], before: u64) {
        let states = &self.atomics()[HEADER_WORDS..];
        for (&(head, _), count) in finished.iter().zip(before + 1..) {
            store(&states[usize::from(head)], count);
        }
    }

    pub(crate) fn forget(&self, head: u16) {
        self.set(HEADER_WORDS + usize::from(head), 0);
    }

    /// Call it after the used index is stored.
    #[inline]
    pub(crate) fn published(&self, count: u64) {
        self.set(PUBLISHED, count);
    }

    /// Closes the record if every fetched request is published. The next start then uses the base
    /// that the front end gives.
    pub(crate) fn close_if_idle(&self, next_avail: u16, used_index: u16) {
        if next_avail.wrapping_sub(used_index) == self.get(GAP) as u16 {
            self.close();
        }
    }

    pub(crate) fn close(&self) {
        self.set(STATE, 0);
    }
}
