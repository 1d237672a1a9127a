//! How a store cuts bytes into clusters, and clusters into granules.
//!
//! A cluster is the unit of space. A granule is the unit of copy-on-write: a first write copies
//! only the rest of the granules that it touches.

use std::ops::Range;

/// A cluster's number on the device. Cluster zero holds the header, so zero also means "none".
pub(crate) type Cluster = u32;
/// A cluster's number within a volume.
pub(crate) type Index = u32;
/// One bit for each granule of a cluster.
pub(crate) type Mask = u64;

pub(crate) const MAX_STORE_CLUSTERS: u32 = 1 << 30;
pub(crate) const MAX_VOLUME_CLUSTERS: u32 = 1 << 26;
const MIN_GRANULE_BYTES: u32 = 1024;
pub(crate) const CLUSTER_BYTES: std::ops::RangeInclusive<u64> = 4096..=1 << 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Geometry {
    pub(crate) cluster_shift: u32,
    granule_shift: u32,
    block_bytes: u32,
}

/// The part of a range of a volume that lies in one cluster.
#[derive(Debug, Clone)]
pub(crate) struct Span {
    pub index: Index,
    /// Bytes from the cluster's start.
    pub within: Range<u64>,
}

impl Geometry {
    /// `None` unless both are powers of two in their ranges.
    pub(crate) fn new(block_bytes: u32, cluster_bytes: u64) -> Option<Self> {
        let valid = block_bytes.is_power_of_two()
            && (512..=4096).contains(&block_bytes)
            && cluster_bytes.is_power_of_two()
            && CLUSTER_BYTES.contains(&cluster_bytes);
        valid.then(|| {
            let cluster_shift = cluster_bytes.ilog2();
            let granule_shift = (cluster_shift - Mask::BITS.ilog2())
                .max(block_bytes.max(MIN_GRANULE_BYTES).ilog2());
            Self { cluster_shift, granule_shift, block_bytes }
        })
    }

    pub fn block_bytes(self) -> u32 {
        self.block_bytes
    }

    #[inline]
    pub fn cluster_bytes(self) -> u64 {
        1 << self.cluster_shift
    }

    /// Where a cluster starts, on the device or in a volume.
    #[inline]
    pub(crate) fn start(self, cluster: u32) -> u64 {
        u64::from(cluster) << self.cluster_shift
    }

    #[inline]
    pub(crate) fn granule_of(self, within: u64) -> u32 {
        (within >> self.granule_shift) as u32
    }

    #[inline]
    pub(crate) fn granule_start(self, granule: u32) -> u64 {
        u64::from(granule) << self.granule_shift
    }

    pub(crate) fn full_mask(self) -> Mask {
        self.touched(&(0..self.cluster_bytes()))
    }

    /// The granules that overlap a byte range of a cluster.
    #[inline]
    pub(crate) fn touched(self, within: &Range<u64>) -> Mask {
        if within.is_empty() {
            return 0;
        }
        Mask::MAX << self.granule_of(within.start)
            & Mask::MAX >> (63 - self.granule_of(within.end - 1))
    }

    /// The part of a range of a cluster that is whole granules. It may be empty.
    pub(crate) fn inner(self, within: &Range<u64>) -> Range<u64> {
        let start = within.start.next_multiple_of(self.granule_start(1)).min(within.end);
        start..self.granule_start(self.granule_of(within.end)).max(start)
    }

    /// The byte ranges of a mask's runs of granules.
    pub(crate) fn runs(self, mut mask: Mask) -> impl Iterator<Item = Range<u64>> {
        std::iter::from_fn(move || {
            let first = (mask != 0).then(|| mask.trailing_zeros())?;
            let end = first + (mask >> first).trailing_ones();
            mask &= Mask::MAX.checked_shl(end).unwrap_or(0);
            Some(self.granule_start(first)..self.granule_start(end))
        })
    }

    /// Cuts a non-empty range of a volume at its clusters' borders.
    pub(crate) fn spans(self, offset: u64, len: u64) -> impl Iterator<Item = Span> {
        let end = offset + len;
        let indexes =
            (offset >> self.cluster_shift) as Index..=((end - 1) >> self.cluster_shift) as Index;
        indexes.map(move |index| {
            let start = self.start(index);
            Span {
                index,
                within: offset.saturating_sub(start)..(end - start).min(self.cluster_bytes()),
            }
        })
    }
}
