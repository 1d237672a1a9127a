//! How much space a store has and uses, and how it grows with its device.

use super::Store;
use super::metadata::ALLOCATION_PAGES;
use crate::format::PAGE_BYTES;
use crate::format::superblock::{AREA_COUNT, Label, Superblock};
use crate::geometry::MAX_STORE_CLUSTERS;
use crate::{Error, Host};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Space {
    pub data_clusters: u64,
    /// Clusters that hold data or metadata, or are reserved for a thick volume.
    pub used_clusters: u64,
    /// The other clusters. After [`within`](Self::within), only those that the device has room for.
    pub free_clusters: u64,
    /// On a sparse device: the free clusters whose space is still allocated, minus the clusters
    /// that are promised to thick volumes and not yet allocated.
    pub allocated_free_clusters: i64,
    pub metadata_bytes: u64,
    /// Beyond this the metadata takes more of the free clusters.
    pub metadata_limit_bytes: u64,
}

impl Space {
    /// The figures for a sparse device on which this many more clusters can be allocated.
    pub fn within(self, room_clusters: u64) -> Self {
        let possible = room_clusters.saturating_add_signed(self.allocated_free_clusters);
        Self { free_clusters: self.free_clusters.min(possible), ..self }
    }
}

/// The size of each of the four areas.
pub(super) fn area_pages(label: &Label, total_clusters: u32) -> u32 {
    let device_bytes = u64::from(total_clusters) * label.cluster_bytes;
    let usual = (device_bytes / 512).clamp(512 << 10, 64 << 20).max(u64::from(total_clusters) * 64);
    let pages = usual * u64::from(label.metadata_percent) / 100 / PAGE_BYTES as u64;
    pages.clamp(8, (u32::MAX / 2).into()) as u32
}

pub(super) fn clusters_on(host: &impl Host, label: &Label) -> u32 {
    (host.size_bytes() / label.cluster_bytes).min(MAX_STORE_CLUSTERS.into()) as u32
}

impl<H: Host> Store<H> {
    pub fn space(&self) -> Space {
        let (data_clusters, free_clusters) =
            (self.state.clusters.data_count(), self.state.free_count());
        Space {
            data_clusters,
            used_clusters: data_clusters - free_clusters,
            free_clusters,
            allocated_free_clusters: self.state.clusters.counts().dirty as i64
                - self.missing_reserve() as i64,
            metadata_bytes: self.state.checkpoint_bytes(),
            metadata_limit_bytes: self.metadata_limit_bytes(),
        }
    }

    /// Extends the store over the space that the device has gained.
    pub fn grow(&mut self) -> Result<(), Error> {
        self.begin()?;
        let old = *self.log.superblock();
        let total_clusters = clusters_on(&self.device.host, &old.label).max(old.total_clusters);
        if !self.is_sparse && self.device.host.room_bytes().is_some() {
            // A file that had no holes has gained one.
            (self.is_sparse, self.reserve_is_due, self.allocated_pages) =
                (true, true, old.area_pages);
        }
        let mut shape = Superblock { total_clusters, ..old };
        // Larger metadata areas are placed in the new space, if they take at most half of it.
        let (pages, old_end) =
            (area_pages(&old.label, total_clusters), self.geometry().start(old.total_clusters));
        let gained_bytes = self.geometry().start(total_clusters) - old_end;
        let moved_bytes =
            AREA_COUNT * u64::from(pages) * PAGE_BYTES as u64 + old.label.cluster_bytes;
        let moved = Superblock { areas_at_bytes: old_end, area_pages: pages, ..shape };
        // Whole steps are allocated, because the next opening assumes so if it finds no room.
        let steps = self.usable_pages().next_multiple_of(ALLOCATION_PAGES.into());
        let allocated_pages = steps.min(pages.into()) as u32;
        if pages > old.area_pages && 2 * moved_bytes <= gained_bytes {
            self.allocate_areas(&moved, 0..allocated_pages)?;
            shape = moved;
        }
        let grown = self.checkpoint(shape, self.segments.len());
        if self.is_sparse && self.log.superblock().areas_at_bytes != old.areas_at_bytes {
            self.allocated_pages = allocated_pages;
        }
        grown
    }

    pub(super) fn check_free(&self, needed: u64) -> Result<(), Error> {
        match self.state.free_count() {
            free if free < needed => Err(Error::NoSpace { needed, free }),
            _ => Ok(()),
        }
    }
}
