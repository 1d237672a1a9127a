//! A ring's free list, and what is in flight under each id. In a split ring an id is a descriptor's
//! index. As in Linux, the id that was freed last is taken first, so ids never come in ring order
//! for long.

#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct Entry {
    /// The next id of the free list, or of the chain.
    next: u16,
    /// The last id of the chain that this id heads.
    last: u16,
    /// It has no descriptors unless this id heads a chain in flight.
    request: InFlight,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct InFlight {
    pub slot: u16,
    /// How many descriptors of the ring it takes.
    pub descriptors: u16,
}

pub struct Ids {
    entries: Box<[Entry]>,
    first_free: u16,
}

impl Ids {
    pub fn new(count: usize) -> Self {
        let entry =
            |id: usize| Entry { next: (id + 1) as u16, last: 0, request: InFlight::default() };
        Self { entries: (0..count).map(entry).collect(), first_free: 0 }
    }

    /// Takes `count` linked ids, of which there must be enough, and returns the first.
    #[inline]
    pub fn take(&mut self, count: usize, request: InFlight) -> u16 {
        let head = self.first_free;
        let last = (1..count).fold(head, |id, _| self.next(id));
        self.first_free = self.next(last);
        let entry = &mut self.entries[usize::from(head)];
        (entry.last, entry.request) = (last, request);
        head
    }

    #[inline]
    pub fn next(&self, id: u16) -> u16 {
        self.entries[usize::from(id)].next
    }

    /// Frees the chain that `head` heads, if there is one. `head` may be anything.
    #[inline]
    pub fn release(&mut self, head: u32) -> Option<InFlight> {
        let entry = self.entries.get_mut(head as usize).filter(|it| it.request.descriptors > 0)?;
        let (request, last) = (std::mem::take(&mut entry.request), entry.last);
        self.entries[usize::from(last)].next = self.first_free;
        self.first_free = head as u16;
        Some(request)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUEST: InFlight = InFlight { slot: 7, descriptors: 1 };

    #[test]
    fn id_that_was_freed_last_is_taken_first() {
        let mut ids = Ids::new(8);
        assert_eq!([(); 3].map(|()| ids.take(1, REQUEST)), [0, 1, 2]);
        assert_eq!([1, 0, 2].map(|id| ids.release(id)), [Some(REQUEST); 3]);
        assert_eq!([(); 4].map(|()| ids.take(1, REQUEST)), [2, 0, 1, 3]);
    }

    #[test]
    fn chain_is_freed_whole_and_only_by_its_head() {
        let mut ids = Ids::new(5);
        assert_eq!([3, 2].map(|count| ids.take(count, REQUEST)), [0, 3]);
        assert_eq!([1, 0, 3].map(|id| ids.release(id).is_some()), [false, true, true]);
        let head = ids.take(5, REQUEST);
        let chain: Vec<_> =
            std::iter::successors(Some(head), |&id| Some(ids.next(id))).take(5).collect();
        assert_eq!(chain, [3, 4, 0, 1, 2]);
    }
}
