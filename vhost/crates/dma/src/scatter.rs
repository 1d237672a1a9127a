//! Scatter-gather lists: several segments that are treated as one run of bytes.

use crate::{Segment, SegmentMut};
use zerocopy::{FromBytes, IntoBytes};

/// The parts of a list that cover `len` bytes from `offset`, or as many of them as the list has.
#[inline]
pub fn window<'a, A: Copy>(
    list: &[Segment<'a, A>],
    mut offset: usize,
    mut len: usize,
) -> impl Iterator<Item = Segment<'a, A>> {
    list.iter().filter_map(move |segment| {
        let skip = offset.min(segment.len());
        let take = len.min(segment.len() - skip);
        offset -= skip;
        len -= take;
        segment.get(skip, take).filter(|part| !part.is_empty())
    })
}

/// Copies bytes out of a list, from `offset` on. Returns how many were copied.
pub fn copy_out<A: Copy>(list: &[Segment<'_, A>], offset: usize, to: &mut [u8]) -> usize {
    window(list, offset, to.len()).fold(0, |done, part| {
        part.read(&mut to[done..done + part.len()]);
        done + part.len()
    })
}

/// Copies bytes into a list, from `offset` on. Returns how many were copied.
pub fn copy_in(list: &[SegmentMut<'_>], offset: usize, from: &[u8]) -> usize {
    window(list, offset, from.len()).fold(0, |done, part| {
        part.write(&from[done..done + part.len()]);
        done + part.len()
    })
}

/// A list of non-empty segments, treated as one run of bytes that can be trimmed at both ends.
#[derive(Debug, Default)]
pub struct Scatter<'a> {
    /// The segments are really valid for `'a`. Naming that here would make the type invariant.
    list: &'a mut [SegmentMut<'static>],
    len: usize,
}

impl<'a> Scatter<'a> {
    #[inline]
    pub fn new(list: &'a mut [SegmentMut<'_>]) -> Self {
        // SAFETY: only the lifetime changes. Segments are lent out for `'a` at most, and each entry
        // is only ever replaced with a part of itself.
        let list: &mut [SegmentMut<'static>] =
            unsafe { std::slice::from_raw_parts_mut(list.as_mut_ptr().cast(), list.len()) };
        let len = list.iter().map(|segment| segment.len()).sum();
        Self { list, len }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn segments(&self) -> &[SegmentMut<'a>] {
        self.list
    }

    /// Removes up to `max` bytes from the front, as far as they are contiguous.
    #[inline]
    pub fn pop_front(&mut self, max: usize) -> Option<SegmentMut<'a>> {
        let first = self.list.first_mut()?;
        let (taken, rest) = first.split_at(max.min(first.len()));
        if rest.is_empty() {
            self.list = &mut std::mem::take(&mut self.list)[1..];
        } else {
            *first = rest;
        }
        self.len -= taken.len();
        Some(taken)
    }

    /// Removes up to `max` bytes from the back, as far as they are contiguous.
    #[inline]
    pub fn pop_back(&mut self, max: usize) -> Option<SegmentMut<'a>> {
        let last = self.list.last_mut()?;
        let (rest, taken) = last.split_at(last.len().saturating_sub(max));
        if rest.is_empty() {
            let count = self.list.len() - 1;
            self.list = &mut std::mem::take(&mut self.list)[..count];
        } else {
            *last = rest;
        }
        self.len -= taken.len();
        Some(taken)
    }

    /// Removes a `T` from the front and returns a copy of it, or `None` if too few bytes are left.
    #[inline]
    pub fn take<T: FromBytes + IntoBytes>(&mut self) -> Option<T> {
        if self.len < size_of::<T>() {
            return None;
        }
        let first = self.pop_front(size_of::<T>())?;
        let mut value = T::new_zeroed();
        if first.len() == size_of::<T>() {
            first.read(value.as_mut_bytes());
        } else {
            self.take_fragmented(first, value.as_mut_bytes());
        }
        Some(value)
    }

    #[cold]
    fn take_fragmented(&mut self, first: SegmentMut<'a>, bytes: &mut [u8]) {
        let (mut part, mut done) = (first, 0);
        loop {
            part.read(&mut bytes[done..done + part.len()]);
            done += part.len();
            if done == bytes.len() {
                return;
            }
            part = self.pop_front(bytes.len() - done).expect("the length was checked");
        }
    }

    /// Drops whatever lies beyond `len` bytes.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        while self.len > len {
            self.pop_back(self.len - len);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_framing_reads_as_the_same_bytes(
            lens in prop::collection::vec(1..20usize, 0..12),
            keep in 0..100usize,
            offset in 0..100usize,
        ) {
            let mut memory: Vec<u8> = (0..lens.iter().sum::<usize>() as u8).collect();
            let flat = memory.clone();
            let mut rest = SegmentMut::from(&mut memory[..]);
            let cut = |&len| { let (part, tail) = rest.split_at(len); rest = tail; part };
            let mut list: Vec<_> = lens.iter().map(cut).collect();
            let mut scatter = Scatter::new(&mut list);

            let header = scatter.take::<[u8; 16]>();
            prop_assert_eq!(header.as_ref().map(|bytes| &bytes[..]), flat.get(..16));
            let body = &flat[if header.is_some() { 16 } else { 0 }..];
            let body = &body[..keep.min(body.len())];
            scatter.truncate(keep);
            prop_assert_eq!(scatter.len(), body.len());

            let mut copy = [0; 256];
            let count = copy_out(scatter.segments(), offset, &mut copy);
            prop_assert_eq!(&copy[..count], body.get(offset..).unwrap_or_default());
        }
    }
}
