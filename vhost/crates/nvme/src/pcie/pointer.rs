//! Builds a command's data pointer, which tells the drive where the data is in memory.
//!
//! PRP entries (4.3) name pages, so the data may start and end mid-page but have no gaps in
//! between. An SGL (4.4) can name any ranges that are aligned to four bytes. All addresses here are
//! IOVAs.

use crate::identify::PAGE_BYTES;
use dma::iommu::{Iova, View};
use dma::{SegmentMut, SegmentRef};
use nvme_spec::{Command, DataPointer, SglDescriptor};
use zerocopy::little_endian::U64;
use zerocopy::{Immutable, IntoBytes};

const PAGE: u64 = PAGE_BYTES as u64;
const MAX_DESCRIPTORS: usize = PAGE_BYTES / SglDescriptor::BYTES;

/// A data pointer, and the command flags that say whether it holds PRP entries or an SGL.
#[derive(Clone, Copy)]
pub struct Pointer {
    flags: u8,
    dptr: DataPointer,
}

impl Pointer {
    #[inline]
    pub fn prps(prp1: u64, prp2: u64) -> Self {
        Self { flags: 0, dptr: DataPointer::prps(prp1, prp2) }
    }

    /// Completes a command with this pointer and with its identifier.
    #[inline]
    pub fn attach(self, command: Command, cid: u16) -> Command {
        Command { flags: self.flags, dptr: self.dptr, ..command.with_cid(cid) }
    }
}

/// The page that holds one command's PRP list or SGL.
#[derive(Clone, Copy)]
pub struct ListPage<'a> {
    pub host: SegmentMut<'a>,
    pub iova: Iova,
}

impl ListPage<'_> {
    #[inline]
    fn set<T: IntoBytes + Immutable>(self, index: usize, entry: T) {
        self.host.split_at(index * size_of::<T>()).1.write(entry.as_bytes());
    }
}

/// The pointer for a range that spans at most two pages and so needs no list. Nearly every request
/// is like that.
#[inline]
pub fn without_list(Iova(start): Iova, len_bytes: usize) -> Option<Pointer> {
    let end_offset = start % PAGE + len_bytes as u64;
    let second = if end_offset > PAGE { start - start % PAGE + PAGE } else { 0 };
    (start.is_multiple_of(4) && end_offset <= 2 * PAGE).then_some(Pointer::prps(start, second))
}

/// How many bytes from the start of some data can be described by PRP entries, and by an SGL.
#[derive(Debug, Clone, Copy, Default)]
pub struct Coverage {
    pub by_prp: usize,
    pub by_sgl: usize,
}

impl Coverage {
    pub fn of<'a>(
        view: &mut View,
        parts: impl Iterator<Item = SegmentRef<'a>>,
        has_sgl: bool,
    ) -> Self {
        let (mut coverage, mut prp, mut sgl) = (Self::default(), true, has_sgl);
        for (index, part) in parts.enumerate() {
            let Some(Iova(start)) = view.translate(part).filter(|iova| iova.0.is_multiple_of(4))
            else {
                break;
            };
            prp &= index == 0 || start.is_multiple_of(PAGE);
            sgl &= index < MAX_DESCRIPTORS;
            coverage.by_prp += if prp { part.len() } else { 0 };
            coverage.by_sgl += if sgl { part.len() } else { 0 };
            // A part that ends unaligned must be the last.
            prp &= (start + part.len() as u64).is_multiple_of(PAGE);
            sgl &= part.len().is_multiple_of(4);
            if !prp && !sgl {
                break;
            }
        }
        coverage
    }

    pub fn bytes(self) -> usize {
        self.by_prp.max(self.by_sgl)
    }

    /// Builds the pointer for `parts`, which are the first `len_bytes` of the data that `of`
    /// measured.
    pub fn describe<'a>(
        self,
        view: &mut View,
        parts: impl Iterator<Item = SegmentRef<'a>>,
        len_bytes: usize,
        list: ListPage,
    ) -> Pointer {
        let ranges =
            parts.map(|part| (view.translate(part).expect("it was measured").0, part.len() as u64));
        if len_bytes <= self.by_prp {
            by_prp(ranges.map(Some), list).expect("it was measured")
        } else {
            by_sgl(ranges, list)
        }
    }
}

/// Builds PRP entries for at most 2 MiB, so that the list fits in one page. Returns `None` if a
/// range is `None`, or if two do not meet at page boundaries.
#[inline]
pub fn by_prp(
    mut ranges: impl Iterator<Item = Option<(u64, u64)>>,
    list: ListPage,
) -> Option<Pointer> {
    let (first, len) = ranges.next()?.filter(|(start, _)| start.is_multiple_of(4))?;
    let (mut page, mut end) = (first - first % PAGE + PAGE, first + len);
    // The entries after the first go to the list, but a single one stays in the command.
    let (mut second, mut count) = (0, 0);
    loop {
        while page < end {
            match count {
                0 => second = page,
                _ => list.set(count, U64::new(page)),
            }
            (page, count) = (page + PAGE, count + 1);
        }
        let Some(range) = ranges.next() else { break };
        let (start, len) = range.filter(|(start, _)| (start | end).is_multiple_of(PAGE))?;
        (page, end) = (start, start + len);
    }
    if count > 1 {
        list.set(0, U64::new(second));
        second = list.iova.0;
    }
    Some(Pointer::prps(first, second))
}

/// Builds an SGL. There are at least two ranges, because PRP entries can always describe one.
fn by_sgl(ranges: impl Iterator<Item = (u64, u64)>, list: ListPage) -> Pointer {
    let count = ranges.enumerate().fold(0, |_, (index, (start, len))| {
        list.set(index, SglDescriptor::new(SglDescriptor::DATA_BLOCK, start, len as u32));
        index + 1
    });
    let list_bytes = (count * SglDescriptor::BYTES) as u32;
    let descriptor = SglDescriptor::new(SglDescriptor::LAST_SEGMENT, list.iova.0, list_bytes);
    Pointer { flags: Command::USES_SGL, dptr: descriptor.into() }
}
