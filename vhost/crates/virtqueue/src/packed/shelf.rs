//! Copies of the chains that are out. Used descriptors overwrite available ones, so this is what a
//! request is served from, and what a successor serves it from again.
//!
//! It lives in the in-flight region if there is one. After the header come `size` descriptors in
//! the split form, of which a chain's last has the buffer id in place of a link, and then a word
//! for each: zero if it was never a head, `IN_FLIGHT` with its place in the order of fetching, and
//! after that the count of used slots with its own. As for a split ring, a request is unfinished
//! exactly when its word is above the count of published slots.
//!
//! The front end can write the region, so links and lengths are also kept where it cannot.

use super::slots::{Position, Slots, Word};
use crate::batch::{DESCRIPTOR_BYTES, INDIRECT, NEXT, WRITE};
use crate::inflight::{HEADER_WORDS, PUBLISHED, STATE};
use crate::{Error, Inflight};
use dma::Segment;

/// Its last letter is the layout's version.
const MAGIC: u64 = u64::from_be_bytes(*b"PNSTP1\0\0");
const IN_FLIGHT: u64 = 1 << 63;

#[derive(Clone, Copy, Default)]
struct Entry {
    /// The next entry of its chain, or of the free list.
    link: u16,
    // These are of the chain that it heads.
    last: u16,
    slots: u16,
    id: u16,
}

pub(super) struct Shelf {
    record: Inflight,
    entries: Box<[Entry]>,
    first_free: u16,
    /// How many entries are free. As many slots of the ring are the driver's.
    pub room: u16,
    /// The count of used slots, from which [`Position::after`] gives the place of the next.
    published: u64,
}

impl Shelf {
    /// `record` must fit the size. Either `recover` or `begin` must follow.
    pub fn new(record: Inflight, size: u16) -> Self {
        let entries = (1..=size).map(|link| Entry { link, ..Entry::default() }).collect();
        Self { record, entries, first_free: 0, room: size, published: 0 }
    }

    #[inline]
    fn size(&self) -> u16 {
        self.entries.len() as u16
    }

    #[inline]
    pub fn table(&self) -> Segment {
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

    /// Goes on from a predecessor's record, and gives its unfinished heads, oldest first. `None`,
    /// with nothing changed, if it left none or if the record cannot be this ring's.
    pub fn recover(&mut self, ring: Slots) -> Option<Vec<u16>> {
        let (size, noted) = (self.size(), self.record.get(PUBLISHED));
        if self.record.get(STATE) != MAGIC + u64::from(size) || noted > IN_FLIGHT / 2 {
            return None;
        }
        let mut states: Vec<_> =
            (0..size).map(|head| (self.record.get(self.state_of(head)), head)).collect();
        states.sort_unstable();
        // A batch counts as a whole once its first slot is written, which is written last.
        let last_batch = noted + 1..=noted + u64::from(size);
        let batch_end = states.iter().map(|it| it.0).rfind(|state| last_batch.contains(state));
        let published =
            batch_end.filter(|_| ring.is_past(Position::after(noted, size))).unwrap_or(noted);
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
        (self.entries, self.published, self.room) = (entries, published, 0);
        for free in (0..size).filter(|&entry| is_free[usize::from(entry)]) {
            self.entries[usize::from(free)].link = self.first_free;
            (self.first_free, self.room) = (free, self.room + 1);
        }
        self.record.set(PUBLISHED, published);
        // A count that was never published is about to be given to another request.
        let mut place = published + u64::from(size - self.room);
        for &head in heads.iter().rev() {
            place -= u64::from(self.slots_of(head));
            if self.record.get(self.state_of(head)) < IN_FLIGHT {
                self.record.set(self.state_of(head), IN_FLIGHT | place);
            }
        }
        Some(heads)
    }

    /// Copies the chain at `next`, if one is available, and moves `next` past it.
    #[inline(always)]
    pub fn take(&mut self, ring: Slots, next: &mut Position) -> Result<Option<u16>, Error> {
        let (mut at, head) = (*next, self.first_free);
        let (mut word, mut last) = (ring.load(at), head);
        if self.room == 0 || !word.is_available(at) {
            return Ok(None);
        }
        for before in 0..self.room {
            let flags = word.flags() & (NEXT | WRITE | INDIRECT);
            let link = self.entries[usize::from(last)].link;
            let tail = if flags & NEXT == 0 { word.id() } else { link };
            let rest = u64::from(word.len_bytes()) | u64::from(flags) << 32 | u64::from(tail) << 48;
            let place = HEADER_WORDS + 2 * usize::from(last);
            self.record.set(place, ring.address(at).to_le());
            self.record.set(place + 1, rest.to_le());
            at = ring.next(at);
            if flags & NEXT == 0 {
                let order = self.published + u64::from(self.size() - self.room);
                // After the copy is whole, and before the request can have any effect.
                self.record.set(self.state_of(head), IN_FLIGHT | order);
                let entry = &mut self.entries[usize::from(head)];
                *entry = Entry { last, slots: before + 1, id: word.id(), ..*entry };
                (self.first_free, self.room, *next) = (link, self.room - before - 1, at);
                return Ok(Some(head));
            }
            (word, last) = (ring.load(at), link);
        }
        Err(Error::Overrun)
    }

    /// Returns chains to the guest from `next` on, and moves `next` past them. One store, the
    /// last to the ring, finishes them all for the guest and for a successor alike.
    #[inline]
    pub fn give_back(&mut self, ring: Slots, next: &mut Position, finished: &[(u16, u32)]) {
        let (first, mut first_word) = (*next, None);
        let mut at = first;
        for &(head, written_bytes) in finished {
            let Entry { last, slots, id, .. } = self.entries[usize::from(head)];
            self.published += u64::from(slots);
            self.record.set(self.state_of(head), self.published);
            // Without `WRITE` the length means nothing (2.8.3).
            let word = Word::new(written_bytes, id, if written_bytes > 0 { WRITE } else { 0 });
            match first_word {
                None => first_word = Some(word.used(at)),
                Some(_) => ring.store(at, word.used(at)),
            }
            at = ring.next(at);
            for _ in 1..slots {
                ring.store(at, ring.load(at).used(at));
                at = ring.next(at);
            }
            self.entries[usize::from(last)].link = self.first_free;
            (self.first_free, self.room) = (head, self.room + slots);
        }
        first_word.into_iter().for_each(|word| ring.store(first, word));
        self.record.set(PUBLISHED, self.published);
        *next = at;
    }
}
