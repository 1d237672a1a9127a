//! Allocates clusters to volumes. On a sparse device, a cluster's space is allocated before any map
//! refers to it, so that a write in place never runs out of space. Thick volumes have theirs
//! reserved in advance.

use super::clear::STEP_BYTES;
use super::{Store, ranges};
use crate::format::record::{RESERVED_BYTES, Record, runs_of};
use crate::geometry::Cluster;
use crate::{ClearMethod, Error, Host, Transfer, VolumeId};
use bdev::Status;
use std::ops::Range;

/// How much is zeroed ahead of need, with one flush for all of it.
const READY_BYTES: u64 = 1 << 30;
const MAX_READY_CLUSTERS: u64 = 4096;

impl<H: Host> Store<H> {
    /// Takes a cluster for a volume. The caller has checked that one is free or held.
    pub(super) fn take_cluster(&mut self, for_thick: bool) -> Result<Cluster, Error> {
        if for_thick
            && self.state.clusters.counts().reserved > 0
            && let Some(cluster) = self.take_ready(true)?
        {
            return Ok(cluster);
        }
        let cluster = self.take_ready(false)?.ok_or(Error::NoSpace { needed: 1, free: 0 })?;
        let start = self.geometry().start(cluster);
        if let Err(error) = self.allocate(start..start + self.geometry().cluster_bytes()) {
            self.ready[0].push_front(cluster);
            return Err(error);
        }
        Ok(cluster)
    }

    fn take_ready(&mut self, reserved: bool) -> Result<Option<Cluster>, Error> {
        if self.ready[usize::from(reserved)].is_empty() {
            let mut taken = self.take_batch(reserved);
            if taken.is_empty() {
                self.sync()?;
                taken = self.take_batch(reserved);
            }
            if let Err(error) = self.prepare(&taken, reserved) {
                taken.into_iter().for_each(|cluster| self.state.clusters.give_back(cluster));
                return Err(error);
            }
            self.ready[usize::from(reserved)] = taken.into();
        }
        Ok(self.ready[usize::from(reserved)].pop_front())
    }

    /// Takes clusters to prepare. Zeroing is slow only where space is allocated, so a batch is
    /// limited to a few such clusters.
    fn take_batch(&mut self, reserved: bool) -> Vec<Cluster> {
        let cluster_bytes = self.geometry().cluster_bytes();
        let count = (READY_BYTES / cluster_bytes).min(MAX_READY_CLUSTERS) as usize;
        let (mut taken, mut slow_bytes) = (Vec::new(), 0);
        while taken.len() < count
            && slow_bytes < STEP_BYTES
            && let Some(cluster) = self.state.clusters.take(reserved)
        {
            if reserved || self.state.clusters.clear_method(cluster).is_some() {
                slow_bytes += cluster_bytes;
            }
            taken.push(cluster);
        }
        taken
    }

    /// Has `count` free clusters ready, if that takes no I/O. Returns whether they are.
    pub(super) fn make_ready_at_once(&mut self, count: usize) -> bool {
        while self.ready[0].len() < count
            && !self.device.host.zeroes_are_cheap()
            && let Some(cluster) = self.state.clusters.take(false)
        {
            if self.is_pending(cluster) {
                self.state.clusters.give_back(cluster);
                break;
            }
            self.ready[0].push_back(cluster);
        }
        self.ready[0].len() >= count
    }

    /// Whether a free cluster must be cleared before it is used again.
    fn is_pending(&self, cluster: Cluster) -> bool {
        self.state.clusters.clear_method(cluster).is_some_and(|it| it != ClearMethod::None)
    }

    fn prepare(&mut self, clusters: &[Cluster], reserved: bool) -> Result<(), Error> {
        let is_pending = |cluster: &Cluster| self.is_pending(*cluster);
        self.clear(&clusters.iter().copied().filter(is_pending).collect::<Vec<_>>())?;
        if self.device.host.zeroes_are_cheap() && !clusters.is_empty() {
            self.zero(clusters, reserved)?;
            for &cluster in clusters {
                self.state.clusters.set_clear_method(cluster, None);
            }
        }
        Ok(())
    }

    fn zero(&mut self, clusters: &[Cluster], keep_space: bool) -> Result<(), Error> {
        let zero = |Range { start: offset, end }| match keep_space {
            true => Transfer::WriteZeroes { offset, len: end - offset },
            false => Transfer::Zero { offset, len: end - offset },
        };
        self.device.run(ranges(self.geometry(), clusters).map(zero).collect())?;
        self.keep_preallocated(clusters);
        // A power cut must not bring the last owner's bytes back under a new owner's map.
        self.flush()
    }

    /// If the device is a fully allocated file, allocates again the space that an unmap has freed.
    pub(super) fn keep_preallocated(&mut self, clusters: &[Cluster]) {
        for range in ranges(self.geometry(), clusters).filter(|_| !self.is_sparse) {
            // If that fails the file is sparse, and is treated so when it is next opened.
            let _ = self.device.host.reserve(range);
        }
    }

    /// Frees the clusters that were made ready.
    pub(super) fn drop_ready(&mut self) {
        let ready = self.ready.iter_mut().flat_map(std::mem::take);
        ready.for_each(|cluster| self.state.clusters.give_back(cluster));
    }

    /// Frees clusters that were taken but not committed. They may have been allocated or written.
    pub(super) fn give_back_allocated(&mut self, clusters: Vec<Cluster>) {
        for cluster in clusters {
            self.state.clusters.give_back(cluster);
            if self.state.clusters.clear_method(cluster).is_none() {
                self.state.clusters.set_clear_method(cluster, Some(ClearMethod::Unmap));
            }
        }
    }

    /// Allocates a range of a sparse device, if need be with the space of freed clusters.
    pub(super) fn allocate(&mut self, range: Range<u64>) -> Result<(), Error> {
        if !self.is_sparse {
            return Ok(());
        }
        let mut reserved = self.device.host.reserve(range.clone());
        if reserved == Err(Status::NoSpace) {
            self.reclaim(range.end - range.start)?;
            reserved = self.device.host.reserve(range);
        }
        match reserved {
            Err(Status::NoSpace) => Err(Error::NoRoom),
            result => Ok(result?),
        }
    }

    /// How many more clusters a sparse device must have reserved for the thick volumes.
    pub(super) fn missing_reserve(&self) -> u64 {
        let missing = self.state.reserved.saturating_sub(self.state.clusters.counts().reserved);
        if self.is_sparse { missing } else { 0 }
    }

    /// Reserves `count` more clusters for thick volumes, and room for `more_bytes` of other
    /// metadata. Returns the records that must go in the same commit as the change.
    pub(super) fn reserve(&mut self, count: u64, more_bytes: u64) -> Result<Vec<Record>, Error> {
        self.check_free(count)?;
        if !self.is_sparse || count == 0 {
            return self.make_metadata_room(more_bytes, count).map(|()| Vec::new());
        }
        self.check_room(count + self.missing_reserve())?;
        self.make_metadata_room(more_bytes + count * RESERVED_BYTES, count)?;
        self.allocate_reserve(count).map(|record| vec![record])
    }

    /// Fails early if the clusters cannot fit, so that the attempt does not fill the file system.
    fn check_room(&self, count: u64) -> Result<(), Error> {
        let room_bytes = self.device.host.room_bytes().unwrap_or(u64::MAX);
        let room = room_bytes / self.geometry().cluster_bytes();
        let fits = count <= room.saturating_add(self.state.clusters.counts().dirty);
        if fits { Ok(()) } else { Err(Error::NoRoom) }
    }

    fn allocate_reserve(&mut self, count: u64) -> Result<Record, Error> {
        self.sync()?;
        self.drop_ready();
        let taken: Vec<_> = (0..count).map_while(|_| self.state.clusters.take(false)).collect();
        let allocated = ranges(self.geometry(), &taken).try_for_each(|range| self.allocate(range));
        if let Err(error) = allocated {
            self.give_back_allocated(taken);
            return Err(error);
        }
        taken.iter().for_each(|&cluster| self.state.clusters.give_back(cluster));
        Ok(Record::Reserve(runs_of(taken)))
    }

    /// Allocates the clusters that a volume has. Those from format version 1 may have holes.
    pub(super) fn allocate_mapped(&mut self, id: VolumeId) -> Result<(), Error> {
        if !self.is_sparse {
            return Ok(());
        }
        let leaves = self.volume(id)?.map.leaves.iter().flatten();
        let entries = leaves.flat_map(|leaf| leaf.entries(1));
        let mut clusters: Vec<_> = entries.flat_map(|(_, entry)| entry.clusters()).collect();
        clusters.sort_unstable();
        ranges(self.geometry(), &clusters).try_for_each(|range| self.allocate(range))
    }

    /// Reserves the clusters that thick volumes are missing, if there is room. They can be missing
    /// in a store of format version 1, or one that was on a device that was not sparse.
    pub(super) fn complete_reserve(&mut self) -> Result<(), Error> {
        let count = self.missing_reserve();
        self.check_room(count)?;
        let thick = self.state.volumes.iter().filter(|(_, volume)| !volume.info.thin);
        let ids: Vec<_> = thick.map(|(&id, _)| id).collect();
        ids.into_iter().try_for_each(|id| self.allocate_mapped(id))?;
        self.make_metadata_room(count * RESERVED_BYTES, 0)?;
        let record = self.allocate_reserve(count)?;
        self.commit(vec![record])
    }

    /// Frees the reserved clusters that thick volumes no longer need.
    pub(super) fn trim_reserve(&mut self) -> Result<(), Error> {
        let wanted = if self.is_sparse { self.state.reserved } else { 0 };
        if self.state.clusters.counts().reserved <= wanted {
            return Ok(());
        }
        self.drop_ready();
        let excess = runs_of(self.state.clusters.reserved().skip(wanted as usize));
        self.commit(vec![Record::Unreserve(excess)])
    }
}
