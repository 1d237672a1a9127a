//! Manages the space for metadata. There is always room for a checkpoint of the whole state, so a
//! change that adds no metadata, such as a deletion, needs no free space.

use super::Store;
use crate::format::layout::{self, Layout, Segment};
use crate::format::log::PAYLOAD_BYTES;
use crate::format::superblock::{AREA_COUNT, Superblock};
use crate::{Error, Host};
use bdev::Status;

/// How much of each area is allocated on a sparse device, at least and at a time.
pub(super) const ALLOCATION_PAGES: u32 = 32;
/// Page numbers are 32 bits.
const MAX_PAGES: u64 = 1 << 31;

/// How many pages a log needs for this much metadata to be within its limit.
fn pages_for(metadata_bytes: u64) -> u64 {
    (metadata_bytes.div_ceil(3) * 4).div_ceil(PAYLOAD_BYTES as u64)
}

/// The last quarter is a margin for changes that free space but need metadata to do so.
fn limit_of(capacity_bytes: u64) -> u64 {
    capacity_bytes / 4 * 3
}

/// The fewest segments with which the log has this many pages beside its segment list.
fn segments_for(superblock: &Superblock, pages: u64) -> usize {
    let missing = pages.saturating_sub(superblock.area_pages.into());
    let least = missing.div_ceil(superblock.cluster_pages().into()) as usize;
    let suffices =
        |&count: &usize| superblock.pages_with(count as u64) >= pages + layout::list_pages(count);
    (least..).find(suffices).expect("a page lists many segments")
}

impl<H: Host> Store<H> {
    fn total_pages(&self) -> u64 {
        Layout { superblock: self.log.superblock(), segments: &self.segments }.pages()
    }

    /// The pages that can be written without asking a sparse device for more space.
    pub(super) fn usable_pages(&self) -> u64 {
        match self.allocated_pages < self.log.superblock().area_pages {
            true => self.allocated_pages.into(),
            false => self.total_pages(),
        }
    }

    fn bytes_in(&self, pages: u64) -> u64 {
        pages.saturating_sub(layout::list_pages(self.segments.len())) * PAYLOAD_BYTES as u64
    }

    /// How many bytes of records a checkpoint can have.
    pub(super) fn metadata_capacity_bytes(&self) -> u64 {
        self.bytes_in(self.total_pages())
    }

    pub(super) fn usable_metadata_bytes(&self) -> u64 {
        self.bytes_in(self.usable_pages())
    }

    /// How much metadata there can be before it takes more clusters.
    pub(super) fn metadata_limit_bytes(&self) -> u64 {
        limit_of(self.metadata_capacity_bytes())
    }

    /// Allocates some pages of all four areas.
    pub(super) fn allocate_areas(
        &mut self,
        superblock: &Superblock,
        pages: std::ops::Range<u32>,
    ) -> Result<(), Error> {
        (0..AREA_COUNT as usize)
            .try_for_each(|area| self.allocate(superblock.area_range(area, pages.clone())))
    }

    /// Allocates the areas up to at least this page, as far as they reach.
    pub(super) fn extend_allocation(&mut self, pages: u64) -> Result<(), Error> {
        let superblock = *self.log.superblock();
        let end = pages.next_multiple_of(ALLOCATION_PAGES.into()).min(superblock.area_pages.into());
        if end > self.allocated_pages.into() {
            self.allocate_areas(&superblock, self.allocated_pages..end as u32)?;
            self.allocated_pages = end as u32;
        }
        Ok(())
    }

    /// Allocates the pages that the metadata needs, before the first checkpoint. Errors are
    /// ignored: an earlier run has usually allocated them, and a full file system may refuse even
    /// so.
    pub(super) fn restore_allocation(&mut self) {
        let superblock = *self.log.superblock();
        let pages =
            pages_for(self.state.checkpoint_bytes()) + layout::list_pages(self.segments.len());
        let pages = pages.next_multiple_of(ALLOCATION_PAGES.into());
        let end = pages.min(superblock.area_pages.into()) as u32;
        for area in (0..AREA_COUNT as usize).filter(|_| end > self.allocated_pages) {
            let _ = self.device.host.reserve(superblock.area_range(area, 0..end));
        }
        self.allocated_pages = self.allocated_pages.max(end);
    }

    /// Makes room for the metadata to grow by `more_bytes`, and leaves `promised_clusters` free.
    pub(super) fn make_metadata_room(
        &mut self,
        more_bytes: u64,
        promised_clusters: u64,
    ) -> Result<(), Error> {
        let needed_bytes = self.state.checkpoint_bytes() + more_bytes;
        let has_room = |store: &Self| needed_bytes <= limit_of(store.usable_metadata_bytes());
        if more_bytes == 0 || has_room(self) {
            return Ok(());
        }
        self.repair_log()?;
        let pages = pages_for(needed_bytes);
        let mut grown = self.extend_allocation(pages + layout::list_pages(self.segments.len()));
        if grown.is_ok() && !has_room(self) {
            grown = self.add_segments(pages, promised_clusters);
        }
        match grown {
            Err(Error::NoSpace { .. } | Error::NoRoom) => Err(Error::MetadataFull),
            result => result,
        }
    }

    /// Like `make_metadata_room`, but may use the margin. It is for a change that frees space, or a
    /// write to a thick volume.
    pub(super) fn make_metadata_margin(
        &mut self,
        more_bytes: u64,
        promised_clusters: u64,
    ) -> Result<(), Error> {
        match self.state.checkpoint_bytes() + more_bytes <= self.usable_metadata_bytes() {
            true => Ok(()),
            false => self.make_metadata_room(more_bytes, promised_clusters),
        }
    }

    fn add_segments(&mut self, pages: u64, promised_clusters: u64) -> Result<(), Error> {
        let (superblock, have) = (*self.log.superblock(), self.segments.len());
        let least = segments_for(&superblock, pages) - have;
        let affordable = self.state.free_count().saturating_sub(promised_clusters) / AREA_COUNT;
        if least as u64 > affordable || pages > MAX_PAGES {
            return Err(Error::MetadataFull);
        }
        // Each growth costs a checkpoint, so it is by a quarter unless space is short.
        let generous = segments_for(&superblock, pages + pages / 4) - have;
        let room_bytes = self.device.host.room_bytes().unwrap_or(u64::MAX);
        let spare_segments =
            affordable.min(room_bytes / superblock.label.cluster_bytes / AREA_COUNT) / 2;
        let count = generous.min(spare_segments as usize).max(least);
        let mut taken = Vec::new();
        for _ in 0..count * AREA_COUNT as usize {
            match self.take_cluster(false) {
                Ok(cluster) => taken.push(cluster),
                Err(error) => {
                    self.give_back_allocated(taken);
                    return Err(error);
                }
            }
        }
        taken.iter().for_each(|&cluster| self.state.clusters.set_metadata(cluster, true));
        let segment =
            |number| -> Segment { std::array::from_fn(|area| taken[area * count + number]) };
        self.segments.extend((0..count).map(segment));
        self.checkpoint(superblock, self.segments.len())
    }

    /// Frees segments if the metadata has shrunk to a small part of them.
    pub(super) fn shrink_metadata(&mut self) -> Result<(), Error> {
        let superblock = *self.log.superblock();
        let wanted = segments_for(&superblock, pages_for(self.state.checkpoint_bytes() * 3 / 2));
        match 2 * wanted < self.segments.len() {
            true => self.checkpoint(superblock, wanted),
            false => Ok(()),
        }
    }

    /// Whether a commit can be appended to the log, which is allocated as it gets longer.
    pub(super) fn can_append(&mut self, commit: &[u8]) -> bool {
        let Some(end) = self.log.end_after(commit) else { return false };
        if end > self.usable_pages() {
            // `allocate` may sync, which must not happen while the commit is applied but not
            // written.
            let superblock = *self.log.superblock();
            let new = end.next_multiple_of(ALLOCATION_PAGES.into());
            let pages = self.allocated_pages..new.min(superblock.area_pages.into()) as u32;
            let reserved: Result<(), Status> = (0..AREA_COUNT as usize).try_for_each(|area| {
                self.device.host.reserve(superblock.area_range(area, pages.clone()))
            });
            if reserved.is_err() {
                return false;
            }
            self.allocated_pages = pages.end;
        }
        true
    }
}
