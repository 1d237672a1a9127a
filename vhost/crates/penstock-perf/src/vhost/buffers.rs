//! The data buffers of one queue. Like a program's buffers in a guest, each is contiguous only
//! within a page, and its pages lie anywhere in guest memory.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use clap::Args;

use super::memory::{PAGE_BYTES, Shared};
use crate::flags::parse_io_size;
use crate::pattern::Random;

/// The `seg_max` of a ring of 128 descriptors, which every target accepts.
const MAX_SEGMENTS: u32 = 126;

/// The flags that describe a guest's memory.
#[derive(Args)]
pub struct MemoryFlags {
    /// Contiguous bytes in each data segment; doubled until a request has at most 126
    #[arg(long, value_name = "BYTES", default_value = "4096", value_parser = parse_segment_size)]
    segment_size: u32,

    /// Put the guest's memory on 2 MiB hugepages
    #[arg(long)]
    pub hugepages: bool,
}

fn parse_segment_size(text: &str) -> Result<u32, &'static str> {
    let bytes = parse_io_size(text).ok().filter(|bytes| bytes.is_multiple_of(PAGE_BYTES as u32));
    bytes.ok_or("expected a multiple of 4k, up to 64m")
}

impl MemoryFlags {
    pub fn shape(&self, io_bytes: u32) -> BufferShape {
        let mut segment_bytes = self.segment_size.min(io_bytes.next_multiple_of(PAGE_BYTES as u32));
        while io_bytes.div_ceil(segment_bytes) > MAX_SEGMENTS {
            segment_bytes *= 2;
        }
        BufferShape { io_bytes, segment_bytes, segments: io_bytes.div_ceil(segment_bytes) as usize }
    }
}

/// How one request's data is cut into segments. The last may be short.
#[derive(Clone, Copy)]
pub struct BufferShape {
    pub io_bytes: u32,
    pub segment_bytes: u32,
    pub segments: usize,
}

/// A buffer for each slot of a queue.
pub struct Buffers {
    shape: BufferShape,
    segments: Vec<Shared<AtomicU64>>,
}

impl Buffers {
    /// Takes `shape.segments` of `segments` for each slot.
    pub fn new(shape: BufferShape, segments: Vec<Shared<AtomicU64>>) -> Self {
        Self { shape, segments }
    }

    /// The guest address and the size of each segment of the slot's buffer.
    pub fn extents(&self, slot: usize) -> Vec<(u64, u32)> {
        let addresses =
            self.segments[slot * self.shape.segments..].iter().map(|it| it.guest_address(0));
        addresses.zip(self.segments(slot).map(|segment| size_of_val(segment) as u32)).collect()
    }

    /// The slot's buffer, segment by segment.
    #[inline]
    pub fn segments(&self, slot: usize) -> impl Iterator<Item = &[AtomicU64]> {
        let BufferShape { io_bytes, segments, .. } = self.shape;
        let mut words_left = io_bytes as usize / 8;
        self.segments[slot * segments..][..segments].iter().map(move |segment| {
            let words = segment.len().min(words_left);
            words_left -= words;
            &segment[..words]
        })
    }

    /// Faults the pages in, and gives writes data that no target can treat as a hole.
    pub fn fill_with_noise(&self, seed: u64) {
        let mut random = Random(seed);
        for segment in &self.segments {
            segment.iter().for_each(|word| word.store(random.next(), Relaxed));
        }
    }

    /// Copies a contiguous buffer into the slot's.
    pub fn scatter(&self, slot: usize, from: &[AtomicU64]) {
        let pieces = from.chunks(self.shape.segment_bytes as usize / 8);
        self.segments(slot).zip(pieces).for_each(|(segment, piece)| copy(piece, segment));
    }

    /// Copies the slot's buffer into a contiguous one.
    pub fn gather(&self, slot: usize, to: &[AtomicU64]) {
        let pieces = to.chunks(self.shape.segment_bytes as usize / 8);
        self.segments(slot).zip(pieces).for_each(|(segment, piece)| copy(segment, piece));
    }
}

fn copy(from: &[AtomicU64], to: &[AtomicU64]) {
    from.iter().zip(to).for_each(|(from, to)| to.store(from.load(Relaxed), Relaxed));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn segments_are_pages_until_there_would_be_too_many() {
        let flags = MemoryFlags { segment_size: 4096, hugepages: false };
        let cut = |io_bytes| (flags.shape(io_bytes).segments, flags.shape(io_bytes).segment_bytes);
        assert_eq!(
            [512, 4608, 128 << 10, 504 << 10, 508 << 10, 64 << 20].map(cut),
            [(1, 4096), (2, 4096), (32, 4096), (126, 4096), (64, 8192), (64, 1 << 20)]
        );
    }
}
