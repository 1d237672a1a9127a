//! Copies many pages at a time. One copy of a page mostly waits for memory, and the processor
//! cannot guess which page comes next. A batch knows, so it overlaps those waits.
//!
//! The bytes are only moved and never examined, so a guest may change them meanwhile. A page that
//! has left its file faults as with any other access, and its mapping's guard replaces it.

mod lines;

use crate::{SegmentMut, SegmentRef, prefetch};
use lines::LINE_BYTES;

/// A longer copy is divided into pieces of this size.
const PIECE_BYTES: usize = 4096;
const MAX_PIECES: usize = 128;
/// How many pieces are copied side by side, and how much of each in one turn.
const LANES: usize = 4;
const TURN_BYTES: usize = 2 * LINE_BYTES;

/// Two ranges of the same length.
#[derive(Clone, Copy, Default)]
struct Piece<'a> {
    to: SegmentMut<'a>,
    from: SegmentRef<'a>,
}

impl Piece<'_> {
    #[inline]
    fn len(self) -> usize {
        self.to.len()
    }

    #[inline]
    fn split_at(self, offset: usize) -> (Self, Self) {
        let (to, from) = (self.to.split_at(offset), self.from.split_at(offset));
        (Self { to: to.0, from: from.0 }, Self { to: to.1, from: from.1 })
    }

    #[inline]
    fn copy(self) {
        if !self.to.is_empty() {
            self.to.copy_from(self.from);
        }
    }

    /// Has the processor look up both pages, which takes longest in a virtual machine.
    #[inline]
    fn prefetch(&self) {
        prefetch(self.from.as_ptr());
        prefetch(self.to.as_ptr());
    }
}

/// Copies that are made at any time up to the next [`run`](Self::run). No copy's source may overlap
/// the destination of any, or that gets a mixture of old and new bytes.
pub struct CopyBatch<'a> {
    pieces: Vec<Piece<'a>>,
    is_streaming: bool,
}

impl<'a> CopyBatch<'a> {
    /// For data that is about to be used, and so should stay in the cache. The copies are made in
    /// no particular order.
    pub fn cached() -> Self {
        Self { pieces: Vec::with_capacity(MAX_PIECES), is_streaming: false }
    }

    /// For data that is being stored. It goes past the cache, which saves reading the destination
    /// first. The copies are made in order.
    pub fn streaming() -> Self {
        Self { is_streaming: true, ..Self::cached() }
    }

    /// Adds a copy between two segments of the same length.
    #[inline]
    pub fn push(&mut self, to: SegmentMut<'a>, from: SegmentRef<'a>) {
        assert_eq!(to.len(), from.len());
        let mut rest = Piece { to, from };
        while rest.len() > 0 {
            if self.pieces.len() == MAX_PIECES {
                self.copy_all();
            }
            let piece;
            (piece, rest) = rest.split_at(rest.len().min(PIECE_BYTES));
            self.pieces.push(piece);
        }
    }

    /// Makes the copies that are left.
    #[inline]
    pub fn run(&mut self) {
        if !self.pieces.is_empty() {
            self.copy_all();
        }
    }

    #[inline(never)]
    fn copy_all(&mut self) {
        if self.is_streaming {
            stream(&self.pieces);
        } else {
            interleave(&self.pieces);
        }
        self.pieces.clear();
    }
}

/// Copies several pieces side by side, so that the processor reads ahead in all of them at once.
fn interleave(mut pieces: &[Piece<'_>]) {
    while let Some((lanes, later)) = pieces.split_first_chunk::<LANES>() {
        later.iter().take(LANES).for_each(Piece::prefetch);
        let shortest = lanes.iter().fold(PIECE_BYTES, |len, piece| len.min(piece.len()));
        let mut offset = 0;
        while offset + TURN_BYTES <= shortest {
            for Piece { to, from } in lanes {
                // SAFETY: both lines lie within both segments.
                unsafe {
                    let (to, from) = (to.as_ptr().add(offset), from.as_ptr().add(offset));
                    lines::copy(to, from);
                    lines::copy(to.add(LINE_BYTES), from.add(LINE_BYTES));
                }
            }
            offset += TURN_BYTES;
        }
        lanes.iter().for_each(|piece| piece.split_at(offset).1.copy());
        pieces = later;
    }
    pieces.iter().for_each(Piece::prefetch);
    pieces.iter().for_each(|piece| piece.copy());
}

/// Copies each piece past the cache, while it fetches the source of the next.
fn stream(pieces: &[Piece<'_>]) {
    for (index, piece) in pieces.iter().enumerate() {
        let next = pieces.get(index + 1).unwrap_or(piece).from;
        pieces.get(index + 2).into_iter().for_each(Piece::prefetch);
        let head_bytes = piece.to.as_ptr().addr().wrapping_neg() % LINE_BYTES;
        let (head, rest) = piece.split_at(head_bytes.min(piece.len()));
        head.copy();
        let mut offset = 0;
        while offset + LINE_BYTES <= rest.len() {
            prefetch(next.as_ptr().wrapping_add(offset));
            // SAFETY: the line lies within both segments, and is aligned in the destination.
            unsafe { lines::stream(rest.to.as_ptr().add(offset), rest.from.as_ptr().add(offset)) };
            offset += LINE_BYTES;
        }
        rest.split_at(offset).1.copy();
    }
    lines::finish_streaming();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Mapping;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
    use std::os::fd::AsFd;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            cases: 48,
            ..Default::default()
        })]

        #[test]
        fn copies_of_any_length_and_alignment_change_only_their_own_bytes(
            gaps_and_lens in prop::collection::vec(
                (0..70usize, prop_oneof![0..300usize, Just(PIECE_BYTES), 0..3 * PIECE_BYTES]),
                0..MAX_PIECES + 20,
            ),
            is_streaming: bool,
        ) {
            let total: usize = gaps_and_lens.iter().map(|(gap, len)| gap + len).sum();
            let source = Vec::from_iter(1..=251u8).repeat(total / 251 + 1);
            let (mut actual, mut expected) = (vec![0; total + 64], vec![0; total + 64]);
            let destination = SegmentMut::from(&mut actual[..]);
            let mut batch = if is_streaming { CopyBatch::streaming() } else { CopyBatch::cached() };
            let (mut from, mut to) = (0, 0);
            for (gap, len) in gaps_and_lens {
                to += gap;
                batch.push(destination.get(to, len).unwrap(), source[from..from + len].into());
                expected[to..to + len].copy_from_slice(&source[from..from + len]);
                (from, to) = (from + len, to + len);
            }
            batch.run();
            prop_assert!(actual == expected);
        }
    }

    #[test]
    fn copies_to_and_from_a_file_that_has_shrunk_are_survived_and_reported() {
        const LEN_BYTES: usize = 2 * LANES * PIECE_BYTES;
        for new_batch in [CopyBatch::cached as fn() -> _, CopyBatch::streaming] {
            let file = memfd_create("guest", MemfdFlags::CLOEXEC).unwrap();
            ftruncate(&file, LEN_BYTES as u64).unwrap();
            let [to, from] =
                [(); 2].map(|()| Mapping::shared(file.as_fd(), 0, LEN_BYTES as u64).unwrap());
            ftruncate(&file, PIECE_BYTES as u64).unwrap();
            let mut batch: CopyBatch<'static> = new_batch();
            // SAFETY: the batch is run while both mappings exist.
            unsafe { batch.push(to.as_segment().detach(), from.as_segment().read_only().detach()) };
            batch.run();
            assert!(to.has_faulted() && from.has_faulted());
        }
    }
}
