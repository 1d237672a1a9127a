//! Scatter lists over memory that someone else may change at any time.
//!
//! No reference into that memory is ever made: bytes are copied out once, and only the copy is
//! looked at.

use std::ptr;
use std::sync::atomic::{Ordering, compiler_fence};

/// A range of host memory, laid out as `struct iovec`.
#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Segment {
    base: *mut u8,
    len: usize,
}

// SAFETY: a segment is only an address range; `new` makes its maker answer for its lifetime.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Default for Segment {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl Segment {
    pub const EMPTY: Self = Self { base: ptr::dangling_mut(), len: 0 };

    /// # Safety
    /// The range must stay readable and writable for as long as this segment, or any copy or
    /// part of it, is used.
    #[inline]
    pub unsafe fn new(base: *mut u8, len: usize) -> Self {
        Self { base, len }
    }

    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.base
    }

    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The part of `len` bytes at `offset`, if it lies within the segment.
    #[inline]
    pub fn get(self, offset: usize, len: usize) -> Option<Self> {
        (offset <= self.len && len <= self.len - offset)
            .then(|| Self { base: self.base.wrapping_add(offset), len })
    }

    #[inline]
    pub fn split_at(self, offset: usize) -> (Self, Self) {
        assert!(offset <= self.len);
        let rest = Self { base: self.base.wrapping_add(offset), len: self.len - offset };
        (Self { base: self.base, len: offset }, rest)
    }

    /// Copies the first bytes out.
    #[inline]
    pub fn read(self, to: &mut [u8]) {
        assert!(to.len() <= self.len);
        // SAFETY: the source is valid by the contract of `new`, and long enough.
        unsafe { ptr::copy_nonoverlapping(self.base, to.as_mut_ptr(), to.len()) };
        // Keeps the compiler from reading the source again in place of the copy.
        compiler_fence(Ordering::SeqCst);
    }

    /// Copies `N` little-endian words out, if they lie within the segment. Unlike after `read`, the
    /// compiler may keep all else in registers.
    #[inline(always)]
    pub fn words<const N: usize>(self, offset: usize) -> Option<[u64; N]> {
        #[repr(C, packed)]
        struct Unaligned(u64);
        let first = self.base.wrapping_add(offset).cast::<Unaligned>();
        if offset.checked_add(N * 8)? > self.len {
            return None;
        }
        let mut words = [0; N];
        for (index, word) in words.iter_mut().enumerate() {
            // SAFETY: the word is within the segment, which is valid by the contract of `new`.
            *word = u64::from_le(unsafe { first.add(index).read_volatile() }.0);
        }
        Some(words)
    }

    /// Overwrites the first bytes.
    #[inline]
    pub fn write(self, from: &[u8]) {
        assert!(from.len() <= self.len);
        // SAFETY: the destination is valid by the contract of `new`, and long enough.
        unsafe { ptr::copy_nonoverlapping(from.as_ptr(), self.base, from.len()) }
    }

    /// Overwrites the segment with one of the same length.
    #[inline]
    pub fn copy_from(self, from: Self) {
        assert_eq!(self.len, from.len);
        // SAFETY: both ranges are valid by the contract of `new`; `copy` allows overlap.
        unsafe { ptr::copy(from.base, self.base, self.len) }
    }

    #[inline]
    pub fn zero(self) {
        // SAFETY: the range is valid by the contract of `new`.
        unsafe { ptr::write_bytes(self.base, 0, self.len) }
    }
}

/// Starts loading a cache line. Any address is allowed.
#[inline]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has SSE.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Starts taking a cache line from the core that has it. Any address is allowed.
#[inline]
pub fn prefetch_for_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it is a hint that never faults, and a processor that lacks it does nothing.
    unsafe {
        std::arch::asm!(
            "prefetchw [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags)
        );
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// The parts of a list that cover `len` bytes from `offset`, or as many as it has.
#[inline]
pub fn window(
    list: &[Segment],
    mut offset: usize,
    mut len: usize,
) -> impl Iterator<Item = Segment> {
    list.iter().filter_map(move |segment| {
        let skip = offset.min(segment.len);
        let take = len.min(segment.len - skip);
        offset -= skip;
        len -= take;
        segment.get(skip, take).filter(|part| !part.is_empty())
    })
}

/// Copies bytes out of a list, from `offset` on. Returns how many it had.
pub fn copy_out(list: &[Segment], offset: usize, to: &mut [u8]) -> usize {
    window(list, offset, to.len()).fold(0, |done, part| {
        part.read(&mut to[done..done + part.len]);
        done + part.len
    })
}

/// Copies bytes into a list, from `offset` on. Returns how many fitted.
pub fn copy_in(list: &[Segment], offset: usize, from: &[u8]) -> usize {
    window(list, offset, from.len()).fold(0, |done, part| {
        part.write(&from[done..done + part.len]);
        done + part.len
    })
}

/// A list of non-empty segments, seen as one run of bytes that can be trimmed at both ends.
#[derive(Debug, Default)]
pub struct Scatter<'a> {
    list: &'a mut [Segment],
    len: usize,
}

impl<'a> Scatter<'a> {
    #[inline]
    pub fn new(list: &'a mut [Segment]) -> Self {
        let len = list.iter().map(|segment| segment.len).sum();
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
    pub fn segments(&self) -> &[Segment] {
        self.list
    }

    /// Removes up to `max` bytes from the front, as far as they are contiguous.
    #[inline]
    pub fn pop_front(&mut self, max: usize) -> Option<Segment> {
        let first = self.list.first_mut()?;
        let (taken, rest) = first.split_at(max.min(first.len));
        if rest.is_empty() {
            self.list = &mut std::mem::take(&mut self.list)[1..];
        } else {
            *first = rest;
        }
        self.len -= taken.len;
        Some(taken)
    }

    /// Removes up to `max` bytes from the back, as far as they are contiguous.
    #[inline]
    pub fn pop_back(&mut self, max: usize) -> Option<Segment> {
        let last = self.list.last_mut()?;
        let (rest, taken) = last.split_at(last.len.saturating_sub(max));
        if rest.is_empty() {
            let count = self.list.len() - 1;
            self.list = &mut std::mem::take(&mut self.list)[..count];
        } else {
            *last = rest;
        }
        self.len -= taken.len;
        Some(taken)
    }

    /// Removes the first `N` bytes and returns a copy, or `None` if there are fewer.
    #[inline]
    pub fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        if self.len < N {
            return None;
        }
        let first = self.pop_front(N)?;
        if first.len != N {
            return Some(self.take_fragmented(first));
        }
        let mut bytes = [0; N];
        first.read(&mut bytes);
        Some(bytes)
    }

    #[cold]
    fn take_fragmented<const N: usize>(&mut self, first: Segment) -> [u8; N] {
        let mut bytes = [0; N];
        let (mut part, mut done) = (first, 0);
        loop {
            part.read(&mut bytes[done..done + part.len]);
            done += part.len;
            if done == N {
                return bytes;
            }
            part = self.pop_front(N - done).expect("the length was checked");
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
            // SAFETY: `memory` lives to the end of the test.
            let mut rest = unsafe { Segment::new(memory.as_mut_ptr(), memory.len()) };
            let cut = |&len| { let (part, tail) = rest.split_at(len); rest = tail; part };
            let mut list: Vec<Segment> = lens.iter().map(cut).collect();
            let mut scatter = Scatter::new(&mut list);

            let header = scatter.take::<16>();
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
