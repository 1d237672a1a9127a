//! Which of a ring's requests are unfinished, in memory that outlives this process.
//!
//! The front end only keeps the region, so the layout is ours. All words are 64 bits. A queue's
//! part is a header of eight, then one for each descriptor: zero if it was never a head,
//! `IN_FLIGHT` once fetched, and after that its place in the used ring, counted without wrapping.
//! So a request is unfinished exactly when its word is above the count of published entries, and
//! the one store of the used index finishes a whole batch for the guest and for a successor alike.
//!
//! That is a split ring's record. A packed ring's is in `packed::shelf`.

use crate::Format;
use dma::{Mapping, Segment};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) const HEADER_WORDS: usize = 8;
/// `MAGIC` plus the ring's size while the ring is served. Anything else means that nothing is out.
pub(crate) const STATE: usize = 0;
/// The count of published entries, or less by one batch.
pub(crate) const PUBLISHED: usize = 1;
/// How far the available index was ahead of the used one at the start, which is normally zero.
const GAP: usize = 2;
/// Its last letter is the layout's version.
const MAGIC: u64 = u64::from_be_bytes(*b"PNSTK1\0\0");
const IN_FLIGHT: u64 = u64::MAX;

/// We can die between any two stores, so they must stay in the order written.
#[inline(always)]
pub(crate) fn store(word: &AtomicU64, value: u64) {
    #[cfg(test)]
    if crate::packed::tests::is_dead() {
        return;
    }
    word.store(value, Ordering::Release);
}

/// One queue's part of an in-flight region.
#[derive(Clone)]
pub struct Inflight {
    words: Segment,
    _keeper: Arc<dyn Send + Sync>,
}

/// Where a ring goes on.
pub(crate) struct Resumption {
    pub published: u64,
    /// The index of the next request, counting those to be done again.
    pub base: u16,
    pub unfinished: Vec<u16>,
}

impl Inflight {
    /// The room that each queue takes.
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
        let words = unsafe { mapping.segment() }.get(queue * bytes, bytes)?;
        words.as_ptr().addr().is_multiple_of(8).then(|| Self { words, _keeper: mapping.clone() })
    }

    /// A part that ends with this process.
    pub(crate) fn private(bytes: usize) -> Self {
        let keeper: Arc<Vec<_>> = Arc::new((0..bytes / 8).map(|_| AtomicU64::new(0)).collect());
        // SAFETY: the words are kept beside the segment, and atomics may be written while shared.
        let words = unsafe { Segment::new(keeper.as_ptr().cast_mut().cast(), bytes) };
        Self { words, _keeper: keeper }
    }

    pub(crate) fn words(&self) -> Segment {
        self.words
    }

    pub(crate) fn fits(&self, format: Format, size: u16) -> bool {
        Self::bytes(format, size) <= self.words.len()
    }

    /// A loop should ask once, since each store makes the compiler read `self` again.
    #[inline]
    pub(crate) fn atomics(&self) -> &[AtomicU64] {
        // SAFETY: the segment is aligned and mapped, and atomics bear whatever else writes to it.
        unsafe { std::slice::from_raw_parts(self.words.as_ptr().cast(), self.words.len() / 8) }
    }

    #[inline]
    pub(crate) fn set(&self, index: usize, value: u64) {
        store(&self.atomics()[index], value);
    }

    pub(crate) fn get(&self, index: usize) -> u64 {
        self.atomics()[index].load(Ordering::Acquire)
    }

    /// Takes the queue up: where a predecessor died, if one did, and else at `base`.
    pub(crate) fn open(
        &self,
        size: u16,
        base: u16,
        used_index: u16,
        avail_index: u16,
    ) -> Resumption {
        self.recover(size, used_index, avail_index).unwrap_or_else(|| {
            self.close();
            (0..size).for_each(|head| self.forget(head));
            self.set(PUBLISHED, used_index.into());
            self.set(GAP, base.wrapping_sub(used_index).into());
            self.set(STATE, MAGIC + u64::from(size));
            Resumption { published: used_index.into(), base, unfinished: Vec::new() }
        })
    }

    /// `None` if nothing was out, or if the record cannot be this ring's.
    fn recover(&self, size: u16, used_index: u16, avail_index: u16) -> Option<Resumption> {
        let noted = self.get(PUBLISHED);
        let last_batch = used_index.wrapping_sub(noted as u16);
        if self.get(STATE) != MAGIC + u64::from(size) || last_batch > size || noted > IN_FLIGHT / 2
        {
            return None;
        }
        let published = noted + u64::from(last_batch);
        let is_unfinished = |&head: &u16| self.get(HEADER_WORDS + usize::from(head)) > published;
        let unfinished: Vec<_> = (0..size).filter(is_unfinished).collect();
        let base = used_index.wrapping_add(self.get(GAP) as u16);
        if !(unfinished.len()..=size.into()).contains(&avail_index.wrapping_sub(base).into()) {
            return None;
        }
        // A place that was never published is about to be given to another request.
        self.fetched(&unfinished);
        self.published(published);
        Some(Resumption { published, base, unfinished })
    }

    #[inline]
    pub(crate) fn fetched(&self, heads: &[u16]) {
        let states = &self.atomics()[HEADER_WORDS..];
        heads.iter().for_each(|&head| store(&states[usize::from(head)], IN_FLIGHT));
    }

    /// `before` is the number of used entries without these.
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

    /// Leaves the next start to the front end's word, if all that was fetched is published.
    pub(crate) fn close_if_settled(&self, next_avail: u16, used_index: u16) {
        if next_avail.wrapping_sub(used_index) == self.get(GAP) as u16 {
            self.close();
        }
    }

    pub(crate) fn close(&self) {
        self.set(STATE, 0);
    }
}
