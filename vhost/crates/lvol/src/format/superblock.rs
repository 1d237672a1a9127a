//! The superblock says where the current log is. There are two copies, and they are never written
//! at the same time.

use super::bytes::{Field, struct_field};
use super::{PAGE_BYTES, has_valid_checksum, set_checksum};
use crate::geometry::{Cluster, Geometry, MAX_STORE_CLUSTERS};
use crate::{ClearMethod, Damage, Error, Host, Transfer};
use dma::Buffer;
use std::ops::Range;
use uuid::Uuid;

const MAGIC: &[u8; 8] = b"PENSLVOL";
pub const VERSION: u32 = 2;
/// The start of the device, which holds the superblocks and the records of ownership.
pub const HEADER_BYTES: u64 = 128 << 10;
pub const COPIES: [u64; 2] = [0, 96 << 10];
/// Two logs, the current and the next, each with a mirror.
pub const AREA_COUNT: u64 = 4;

/// What never changes about a store.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Label {
    pub uuid: Uuid,
    pub block_bytes: u32,
    pub cluster_bytes: u64,
    /// The metadata areas' size, in percent of the usual.
    pub metadata_percent: u32,
    /// Set if the store was created on one part of a split bdev. The first part's store is also
    /// visible at the start of the whole device, and must not be mistaken for a store on that
    /// device.
    pub on_part: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Superblock {
    /// Version 1 has zeroes in place of the last two fields.
    pub version: u32,
    pub label: Label,
    /// Of two copies, the one with the higher number is newer.
    pub sequence: u64,
    pub total_clusters: u32,
    /// Where the four areas start, one after the other.
    pub areas_at_bytes: u64,
    pub area_pages: u32,
    /// Whether the current log is in the second pair of areas.
    pub second_pair: bool,
    /// A random value that is in each page of the current log, so that a page of an older log
    /// cannot be mistaken for one.
    pub nonce: u64,
    /// The log has at least this many pages, all flushed.
    pub durable_pages: u32,
    /// How many segments the log has beyond the areas. Its first pages list them.
    pub segment_count: u32,
    /// The default for new volumes.
    pub clear_method: ClearMethod,
}

struct_field!(Label { uuid, block_bytes, cluster_bytes, metadata_percent, on_part });
struct_field!(Superblock {
    version,
    label,
    sequence,
    total_clusters,
    areas_at_bytes,
    area_pages,
    second_pair,
    nonce,
    durable_pages,
    segment_count,
    clear_method
});

impl Superblock {
    pub fn geometry(&self) -> Geometry {
        Geometry::new(self.label.block_bytes, self.label.cluster_bytes).expect("it was checked")
    }

    pub fn area_bytes(&self) -> u64 {
        u64::from(self.area_pages) * PAGE_BYTES as u64
    }

    pub fn areas_end_bytes(&self) -> u64 {
        self.areas_at_bytes.saturating_add(AREA_COUNT * self.area_bytes())
    }

    /// The clusters that the header takes, and the further ones that the areas take.
    pub fn metadata_clusters(&self) -> [Range<Cluster>; 2] {
        let cluster_bytes = self.label.cluster_bytes;
        let header_end = HEADER_BYTES.div_ceil(cluster_bytes) as Cluster;
        let start = ((self.areas_at_bytes / cluster_bytes) as Cluster).max(header_end);
        [
            0..header_end,
            start..(self.areas_end_bytes().div_ceil(cluster_bytes) as Cluster).max(start),
        ]
    }

    fn is_valid(&self) -> bool {
        Geometry::new(self.label.block_bytes, self.label.cluster_bytes).is_some_and(|geometry| {
            self.total_clusters <= MAX_STORE_CLUSTERS
                && self.sequence < u64::MAX / 2
                && self.areas_at_bytes >= HEADER_BYTES
                && self.areas_at_bytes.is_multiple_of(PAGE_BYTES as u64)
                && self.areas_end_bytes() <= geometry.start(self.total_clusters)
                && self.area_pages > 0
                && u64::from(self.segment_count) * AREA_COUNT <= self.total_clusters.into()
                && self.pages_with(self.segment_count.into()) <= u32::MAX.into()
                && (1..=self.pages_with(self.segment_count.into()))
                    .contains(&self.durable_pages.into())
        })
    }

    pub fn encode(&self, page: &mut [u8]) {
        let mut bytes = MAGIC.to_vec();
        self.put(&mut bytes);
        bytes.resize(PAGE_BYTES, 0);
        page.copy_from_slice(&bytes);
        set_checksum(page);
    }

    fn decode(page: &[u8]) -> Result<Self, Error> {
        let mut rest = page.strip_prefix(MAGIC).ok_or(Error::NoStore)?;
        let damaged = || Error::Damaged(Damage::NoSuperblock);
        match u32::get(&mut &*rest) {
            Some(1..=VERSION) if has_valid_checksum(page) => {
                Self::get(&mut rest).filter(Self::is_valid).ok_or_else(damaged)
            }
            Some(version) if has_valid_checksum(page) => Err(Error::Version(version)),
            _ => Err(damaged()),
        }
    }
}

/// The result of reading a device's superblocks.
#[derive(Debug)]
pub struct Probe {
    pub(crate) superblock: Superblock,
    /// Which copy that is.
    pub(crate) copy: usize,
    /// Whether the other copy is unreadable or damaged.
    pub(crate) other_is_bad: bool,
}

impl Probe {
    pub fn label(&self) -> Label {
        self.superblock.label
    }
}

/// Reads the newest whole superblock.
pub fn probe(host: &mut impl Host) -> Result<Probe, Error> {
    if host.size_bytes() < HEADER_BYTES || host.block_bytes() as usize > PAGE_BYTES {
        return Err(Error::NoStore);
    }
    let mut page = Buffer::zeroed(PAGE_BYTES)?;
    let copies = COPIES.map(|offset| {
        host.run(vec![Transfer::Read { offset, into: &mut page }])?;
        Superblock::decode(&page)
    });
    let (superblock, copy, other_is_bad) = match copies {
        [Err(error @ Error::Version(_)), _] | [_, Err(error @ Error::Version(_))] => {
            return Err(error);
        }
        [Ok(first), Ok(second)] if first.label != second.label => {
            return Err(Error::Damaged(Damage::SuperblocksDiffer));
        }
        [Ok(first), Ok(second)] if second.sequence > first.sequence => (second, 1, false),
        [Ok(first), second] => (first, 0, second.is_err()),
        [Err(_), Ok(second)] => (second, 1, true),
        [Err(Error::NoStore), Err(error)] | [Err(error), Err(_)] => return Err(error),
    };
    Ok(Probe { superblock, copy, other_is_bad })
}
