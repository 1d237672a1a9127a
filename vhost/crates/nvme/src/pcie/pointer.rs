//! Tells a drive where a command's data lies: by PRP entries (4.3), which name whole pages, or by
//! an SGL (4.4), which takes any ranges that are aligned to four bytes.

use crate::identify::PAGE_BYTES;
use dma::Segment;
use dma::iommu::{Iova, View};

const PAGE: u64 = PAGE_BYTES as u64;
const MAX_DESCRIPTORS: usize = PAGE_BYTES / 16;
/// In a command's flags.
pub const USES_SGL: u8 = 1 << 6;
/// A descriptor's type, in its last byte. That of a range of data is zero.
pub const LAST_SEGMENT: u64 = 0x30 << 56;

/// A command's flags and its two pointer fields.
pub type Pointer = (u8, [u64; 2]);

/// A page for one command's list.
#[derive(Clone, Copy)]
pub struct List {
    pub host: Segment,
    pub iova: Iova,
}

impl List {
    fn set(self, index: usize, value: u64) {
        self.host.split_at(index * 8).1.write(&value.to_le_bytes());
    }
}

/// The pointer to a range that needs no list, which nearly every request is.
#[inline]
pub fn short(Iova(start): Iova, len_bytes: usize) -> Option<Pointer> {
    let reach = start % PAGE + len_bytes as u64;
    let second = if reach > PAGE { start - start % PAGE + PAGE } else { 0 };
    (start.is_multiple_of(4) && reach <= 2 * PAGE).then_some((0, [start, second]))
}

/// How many bytes from the start of some data each kind of pointer can describe.
#[derive(Debug, Clone, Copy, Default)]
pub struct Reach {
    pub by_prp: usize,
    pub by_sgl: usize,
}

impl Reach {
    pub fn of(view: &mut View, parts: impl Iterator<Item = Segment>, has_sgl: bool) -> Self {
        let (mut reach, mut prp, mut sgl) = (Self::default(), true, has_sgl);
        for (index, part) in parts.enumerate() {
            let Some(Iova(start)) = view.translate(part).filter(|iova| iova.0.is_multiple_of(4))
            else {
                break;
            };
            prp &= index == 0 || start.is_multiple_of(PAGE);
            sgl &= index < MAX_DESCRIPTORS;
            reach.by_prp += if prp { part.len() } else { 0 };
            reach.by_sgl += if sgl { part.len() } else { 0 };
            // Only the last part may end just anywhere.
            prp &= (start + part.len() as u64).is_multiple_of(PAGE);
            sgl &= part.len().is_multiple_of(4);
            if !prp && !sgl {
                break;
            }
        }
        reach
    }

    pub fn bytes(self) -> usize {
        self.by_prp.max(self.by_sgl)
    }

    /// Describes `parts`, which are `len_bytes` of the data that was measured, in whole blocks.
    pub fn describe(
        self,
        view: &mut View,
        parts: impl Iterator<Item = Segment>,
        len_bytes: usize,
        list: List,
    ) -> Pointer {
        let ranges =
            parts.map(|part| (view.translate(part).expect("it was measured").0, part.len() as u64));
        if len_bytes <= self.by_prp { by_prp(ranges, list) } else { by_sgl(ranges, list) }
    }
}

/// At most 2 MiB, so that the list is one page.
pub fn by_prp(ranges: impl Iterator<Item = (u64, u64)>, list: List) -> Pointer {
    let mut entries = ranges.flat_map(|(start, len)| {
        std::iter::once(start).chain((start - start % PAGE + PAGE..start + len).step_by(PAGE_BYTES))
    });
    let (first, second) = (entries.next().unwrap_or(0), entries.next().unwrap_or(0));
    let Some(third) = entries.next() else { return (0, [first, second]) };
    [second, third]
        .into_iter()
        .chain(entries)
        .enumerate()
        .for_each(|(index, entry)| list.set(index, entry));
    (0, [first, list.iova.0])
}

/// There are at least two ranges, since one always fits a PRP list.
fn by_sgl(ranges: impl Iterator<Item = (u64, u64)>, list: List) -> Pointer {
    let count = ranges.enumerate().fold(0, |_, (index, (start, len))| {
        list.set(2 * index, start);
        list.set(2 * index + 1, len);
        index as u64 + 1
    });
    (USES_SGL, [list.iova.0, (count * 16) | LAST_SEGMENT])
}
