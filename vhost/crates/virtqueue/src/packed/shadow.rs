//! The shadow table: copies of a packed ring's chains in flight. Used descriptors overwrite
//! available ones in the ring, so requests are served, and after a crash resubmitted, from here.
//!
//! The table is in the in-flight region, if there is one. After the header come `size` descriptors
//! in the split layout. The last descriptor of a chain holds the buffer id in place of a link. Then
//! comes one state word for each descriptor: zero if it was never a head, `IN_FLIGHT` plus its
//! position in fetch order, and finally the count of used slots including its own. As for a split
//! ring, a request is unfinished exactly when its state is above the count of published slots.
//!
//! The front end can write to the region, so links and lengths are also kept in private memory.

use super::slots::{DescriptorTail, Position, Slots};
use crate::descriptor::{DESCRIPTOR_BYTES, INDIRECT, NEXT, WRITE};
use crate::inflight::{HEADER_WORDS, PUBLISHED, STATE, store};
use crate::{Error, Inflight};
use dma::SegmentRef;
use std::sync::atomic::AtomicU64;

/// The last character is the layout's version.
const MAGIC: u64 = u64::from_be_bytes(*b"PNSTP1\0\0");
const IN_FLIGHT: u64 = 1 << 63;

#[derive(Clone, Copy, Default)]
struct Entry {
    /// The next entry of its chain, or of the free list.
    link: u16,
    // The remaining fields describe the chain, and are valid only in its head entry.
    last: u16,
    slots: u16,
    id: u16,
}

pub(super) struct ShadowTable {
    record: Inflight,
    entries: Box<[Entry]>,
    first_free: u16,
    /// How many entries are free. The driver owns the same number of slots in the ring.
    pub free_count: u16,
    /// The count of used slots, from which [`Position::after`] gives the position of the next.
    published: u64,
}

impl ShadowTable {
    /// `record` must fit the size. Either `recover` or `begin` must follow.
    pub fn new(record: Inflight, size: u16) -> Self {
        let entries = (1..=size).map(|link| Entry { link, ..Entry::default() }).collect();
        Self { record, entries, first_free: 0, free_count: size, published: 0 }
    }

    #[inline]
    fn size(&self) -> u16 {
        self.entries.len() as u16
    }

    #[inline]
    pub fn table(&self) -> SegmentRef<'_> {
        let table =
            self.record.words().get(HEADER_WORDS * 8, self.entries.len() * DESCRIPTOR_BYTES);
        table.expect("the record fits the ring")
    }

    #[inline]
    fn state_of(&self, head: u16) -> usize {
        HEADER_WORDS + 2 * self.entries.len() + usize::from(head)
    }

    #[inline]
    pub fn slots_of(&self, head: u16) -> u16 {
        self.entries[usize::from(head)].slots
    }

    pub fn next_used(&self) -> Position {
        Position::after(self.published, self.size())
    }

    /// Starts an empty record.
    pub fn begin(&mut self, at: Position) {
        self.close();
        (0..self.size()).for_each(|head| self.record.set(self.state_of(head), 0));
        self.published = at.count(self.size()).into();
        self.record.set(PUBLISHED, self.published);
        self.record.set(STATE, MAGIC + u64::from(self.size()));
    }

    pub fn close(&self) {
        self.record.close();
    }

    /// Resumes from the previous process's record and returns its unfinished heads, oldest first.
    /// Returns `None`, and changes nothing, if the record is closed or does not match this ring.
    pub fn recover(&mut self, ring: Slots) -> Option<Vec<u16>> {
        let (size, recorded) = (self.size(), self.record.get(PUBLISHED));
        if self.record.get(STATE) != MAGIC + u64::from(size) || recorded > IN_FLIGHT / 2 {
            return None;
        }
        let mut states: Vec<_> =
            (0..size).map(|head| (self.record.get(self.state_of(head)), head)).collect();
        states.sort_unstable();
        // A batch's first slot is written last, so if that slot is used, the whole batch is
        // published.
        let last_batch = recorded + 1..=recorded + u64::from(size);
        let batch_end = states.iter().map(|it| it.0).rfind(|state| last_batch.contains(state));
        let published =
            batch_end.filter(|_| ring.is_past(Position::after(recorded, size))).unwrap_or(recorded);
        let heads: Vec<_> = states.iter().filter(|it| it.0 > published).map(|it| it.1).collect();

        let (mut entries, mut is_free) = (self.entries.clone(), vec![true; size.into()]);
        for &head in &heads {
            let (mut last, mut slots) = (head, 1);
            let id = loop {
                std::mem::take(is_free.get_mut(usize::from(last))?).then_some(())?;
                let rest = u64::from_le(self.record.get(HEADER_WORDS + 2 * usize::from(last) + 1));
                let (flags, link) = ((rest >> 32) as u16, (rest >> 48) as u16);
                if flags & NEXT == 0 {
                    break link;
                }
                entries[usize::from(last)].link = link;
                (last, slots) = (link, slots + 1);
            };
            let entry = &mut entries[usize::from(head)];
            *entry = Entry { last, slots, id, ..*entry };
        }
        (self.entries, self.published, self.free_count) = (entries, published, 0);
        for free in (0..size).filter(|&entry| is_free[usize::from(entry)]) {
            self.entries[usize::from(free)].link = self.first_free;
            (self.first_free, self.free_count) = (free, self.free_count + 1);
        }
        self.record.set(PUBLISHED, published);
        // Counts that were recorded but never published will be reused, so reset those states.
        let mut place = published + u64::from(size - self.free_count);
        for &head in heads.iter().rev() {
            place -= u64::from(self.slots_of(head));
            if self.record.get(self.state_of(head)) < IN_FLIGHT {
                self.record.set(self.state_of(head), IN_FLIGHT | place);
            }
        }
        Some(heads)
    }

    /// The descriptors, the state words and the entries. They are cut to one length, so that one
    /// bounds check covers all three.
    #[inline(always)]
    fn parts(&mut self) -> (&[[AtomicU64; 2]], &[AtomicU64], &mut [Entry]) {
        let size = self.entries.len();
        let (table, states) = self.record.atomics()[HEADER_WORDS..].split_at(2 * size);
        (&table.as_chunks().0[..size], &states[..size], &mut self.entries)
    }

    /// Copies available chains from `next` on, until `heads` holds `count`, and advances `next`.
    #[inline(never)]
    pub fn copy_available(
        &mut self,
        ring: Slots,
        next: &mut Position,
        heads: &mut Vec<u16>,
        count: usize,
    ) -> Result<(), Error> {
        let (mut at, mut free, mut free_count) = (*next, self.first_free, self.free_count);
        let last_place = IN_FLIGHT | (self.published + u64::from(self.size()));
        let (table, states, entries) = self.parts();
        let mut result = Ok(());
        'chains: while heads.len() < count && free_count > 0 {
            let (start, mut word) = (at, ring.load(at));
            if !word.is_available(at) {
                break;
            }
            let (mut last, mut slots) = (free, 1);
            let after = loop {
                let flags = word.flags() & (NEXT | WRITE | INDIRECT);
                let rest = u64::from(word.len_bytes()) | u64::from(flags) << 32;
                let (link, copy) = (entries[usize::from(last)].link, &table[usize::from(last)]);
                store(&copy[0], ring.address(at).to_le());
                at = ring.next(at);
                if flags & NEXT == 0 {
                    store(&copy[1], (rest | u64::from(word.id()) << 48).to_le());
                    break link;
                }
                if slots == free_count {
                    (at, result) = (start, Err(Error::Overrun));
                    break 'chains;
                }
                store(&copy[1], (rest | u64::from(link) << 48).to_le());
                (word, last, slots) = (ring.load(at), link, slots + 1);
            };
            // The state is stored after the copy is complete and before the request can have any
            // effect.
            store(&states[usize::from(free)], last_place - u64::from(free_count));
            let entry = &mut entries[usize::from(free)];
            (entry.last, entry.slots, entry.id) = (last, slots, word.id());
            heads.push(free);
            (free, free_count) = (after, free_count - slots);
        }
        (*next, self.first_free, self.free_count) = (at, free, free_count);
        result
    }

    /// Rewrites chains to the ring from `at` on, as the driver offered them. Their copies stay
    /// here.
    pub fn offer_again(&self, ring: Slots, mut at: Position, heads: &[u16]) {
        for &head in heads {
            let (Entry { slots, id, .. }, mut entry) = (self.entries[usize::from(head)], head);
            for left in (0..slots).rev() {
                let copy = HEADER_WORDS + 2 * usize::from(entry);
                let [address, rest] = [copy, copy + 1].map(|it| u64::from_le(self.record.get(it)));
                let next = if left > 0 { NEXT } else { 0 };
                let flags = (rest >> 32) as u16 & (WRITE | INDIRECT) | next;
                ring.set_address(at, address);
                ring.store(at, DescriptorTail::new(rest as u32, id, flags).available(at));
                (at, entry) = (ring.next(at), self.entries[usize::from(entry)].link);
            }
        }
    }

    /// Returns chains to the guest from `next` on, and advances `next`. The first slot is stored
    /// last, and that one store completes the batch both for the guest and for recovery.
    #[inline]
    pub fn mark_used(&mut self, ring: Slots, next: &mut Position, finished: &[(u16, u32)]) {
        let (first, mut first_word) = (*next, None);
        let (mut at, mut free, mut published) = (first, self.first_free, self.published);
        let (_, states, entries) = self.parts();
        for &(head, written_bytes) in finished {
            let Entry { last, slots, id, .. } = entries[usize::from(head)];
            published += u64::from(slots);
            store(&states[usize::from(head)], published);
            // The driver ignores the length unless `WRITE` is set (2.8.3).
            let word =
                DescriptorTail::new(written_bytes, id, if written_bytes > 0 { WRITE } else { 0 });
            match first_word {
                None => first_word = Some(word.used(at)),
                Some(_) => ring.store(at, word.used(at)),
            }
            at = ring.next(at);
            for _ in 1..slots {
                ring.store(at, ring.load(at).used(at));
                at = ring.next(at);
            }
            (entries[usize::from(last)].link, free) = (free, head);
        }
        first_word.into_iter().for_each(|word| ring.store(first, word));
        self.record.set(PUBLISHED, published);
        self.free_count += (published - self.published) as u16;
        (*next, self.first_free, self.published) = (at, free, published);
    }
}
