//! Clears freed clusters by their volumes' clear methods. It runs in small steps with guests'
//! requests served in between, and the log records what is still to be cleared.

use super::{Store, ranges};
use crate::format::bytes::Field;
use crate::format::record::{Record, runs_of};
use crate::geometry::Cluster;
use crate::{ClearMethod, Error, Host, Transfer};
use bdev::Status;
use std::ops::Range;

/// How much one step clears, unless a cluster is larger.
pub(super) const STEP_BYTES: u64 = 16 << 20;
/// The step for formatting a new store, which has no guests to delay.
const FORMAT_STEP_BYTES: u64 = 1 << 30;

fn write_zeroes<'a, P>(range: Range<u64>) -> Transfer<'a, P> {
    Transfer::WriteZeroes { offset: range.start, len: range.end - range.start }
}

fn zero<'a, P>(range: Range<u64>) -> Transfer<'a, P> {
    Transfer::Zero { offset: range.start, len: range.end - range.start }
}

fn discard<'a, P>(range: Range<u64>) -> Transfer<'a, P> {
    Transfer::Discard { offset: range.start, len: range.end - range.start }
}

impl<H: Host> Store<H> {
    fn step_clusters(&self) -> usize {
        (STEP_BYTES / self.geometry().cluster_bytes()).max(1) as usize
    }

    /// How many freed clusters are still to be cleared.
    pub fn clusters_to_clear(&self) -> u64 {
        self.state.clusters.counts().pending
    }

    /// Whether any of them is to be written with zeroes.
    pub fn has_clusters_to_zero(&self) -> bool {
        self.state.clusters.counts().to_zero > 0
    }

    pub(super) fn clear_step(&mut self) -> Result<(), Error> {
        let count = self.step_clusters();
        let clusters = self.state.clusters.pending(count);
        self.clear(&clusters)?;
        match !clusters.is_empty() && self.clusters_to_clear() == 0 {
            true => self.commit(vec![Record::Cleared()]),
            false => Ok(()),
        }
    }

    /// Clears dirty clusters that no map can reach any more.
    pub(super) fn clear(&mut self, ascending: &[Cluster]) -> Result<(), Error> {
        let (geometry, clusters) = (self.geometry(), &self.state.clusters);
        // An unmap would take a reserved cluster's space away.
        let (kept, freed): (Vec<_>, Vec<_>) =
            ascending.iter().partition(|&&cluster| clusters.is_reserved(cluster));
        let (to_zero, to_unmap): (Vec<_>, Vec<_>) = freed.iter().partition(|&&cluster| {
            clusters.clear_method(cluster) == Some(ClearMethod::WriteZeroes)
        });
        let zeroes = ranges(geometry, &kept).chain(ranges(geometry, &to_zero)).map(write_zeroes);
        match self.device.run(zeroes.collect()) {
            // On a sparse device, whatever could not be written is a hole, or is made one below.
            Err(Status::NoSpace) if self.is_sparse => {}
            result => result?,
        }
        if self.is_sparse {
            self.device.run(ranges(geometry, &to_zero).map(zero).collect())?;
        }
        if !to_zero.is_empty() {
            self.flush()?;
        }
        // A discard is only advice, so one that the device refuses is not tried again.
        let _ = self.device.run(ranges(geometry, &to_unmap).map(discard).collect());
        self.keep_preallocated(&freed);
        ascending.iter().for_each(|&cluster| self.state.clusters.set_clear_method(cluster, None));
        Ok(())
    }

    /// Returns the space of freed clusters to a sparse device, whatever their clear method, until
    /// it has `wanted_bytes` free or none are left.
    pub(super) fn reclaim(&mut self, wanted_bytes: u64) -> Result<(), Error> {
        if self.state.clusters.has_held() {
            self.sync()?;
        }
        loop {
            let clusters = self.state.clusters.reclaimable(self.step_clusters());
            self.clear(&clusters)?;
            let has_room = self.device.host.room_bytes().is_none_or(|room| room >= wanted_bytes);
            if clusters.is_empty() || has_room {
                return Ok(());
            }
        }
    }

    /// Clears all data clusters of a new store.
    pub(super) fn clear_device(&mut self, method: ClearMethod) -> Result<(), Error> {
        let superblock = *self.log.superblock();
        let end = self.geometry().start(superblock.total_clusters);
        for start in (superblock.areas_at_bytes..end).step_by(FORMAT_STEP_BYTES as usize) {
            let range = start..end.min(start + FORMAT_STEP_BYTES);
            self.device.run(match method {
                ClearMethod::None => return Ok(()),
                ClearMethod::Unmap => vec![discard(range.clone())],
                ClearMethod::WriteZeroes if self.is_sparse => vec![zero(range.clone())],
                ClearMethod::WriteZeroes => vec![write_zeroes(range.clone())],
            })?;
            if !self.is_sparse {
                // As in `keep_preallocated`.
                let _ = self.device.host.reserve(range);
            }
        }
        Ok(self.device.flush()?)
    }

    /// Adds the dirty clusters to a checkpoint, as far as it has room for them.
    pub(super) fn list_dirty(&self, checkpoint: &mut Vec<u8>, capacity_bytes: u64) {
        const RECORD_BYTES: u64 = 6;
        const RUN_BYTES: u64 = 8;
        for method in [ClearMethod::WriteZeroes, ClearMethod::Unmap, ClearMethod::None] {
            let room_bytes = capacity_bytes.saturating_sub(checkpoint.len() as u64 + RECORD_BYTES);
            let mut runs = runs_of(self.state.clusters.dirty(method));
            runs.truncate((room_bytes / RUN_BYTES) as usize);
            if !runs.is_empty() {
                Record::Dirty(method, runs).put(checkpoint);
            }
        }
    }
}
