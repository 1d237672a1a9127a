//! Copies data that a volume shares into clusters of its own: for inflating, for decoupling from a
//! parent, and for merging pieces after a snapshot is deleted. It runs in short steps with guests'
//! requests served in between, and no step changes the volume's contents.

use super::Store;
use super::plan::Round;
use crate::format::record::Record;
use crate::geometry::{Index, Mask};
use crate::map::LEAF_ENTRIES;
use crate::state::Volume;
use crate::{Error, Host, Info, InvalidRequest, VolumeId};

/// The most that one step copies, unless a cluster is larger.
const STEP_BYTES: u64 = 16 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unshare {
    /// Copy everything that the volume shares. It becomes thick, and has no parent.
    Inflate,
    /// Copy what it shares only with its parent. It becomes a clone of its grandparent, if it has
    /// one.
    DecoupleParent,
    /// Where both pieces of a cluster belong to this volume alone, merge them. That frees space and
    /// needs none.
    MergePieces,
}

impl<H: Host> Store<H> {
    fn parent_of(&self, volume: &Volume) -> Option<&Volume> {
        self.volume(volume.info.parent?).ok()
    }

    /// Whether the volume is to stop reading from its external bdev.
    fn leaves_external(volume: &Volume, mode: Unshare) -> bool {
        mode == Unshare::Inflate || mode == Unshare::DecoupleParent && volume.info.parent.is_none()
    }

    /// The granules that a cluster's top piece must end up with, or `None` if it needs no work.
    fn granules_to_unshare(&self, volume: &Volume, mode: Unshare, index: Index) -> Option<Mask> {
        let (map, entry) = (&volume.map, volume.map.entry(index));
        if Self::leaves_external(volume, mode)
            && !map.rest_is_zeroes(index)
            && entry.mask() != self.geometry().full_mask()
        {
            return Some(self.geometry().full_mask());
        }
        let owns = self.state.owns(map, index);
        let is_due = match mode {
            Unshare::Inflate => entry.is_mapped() && !(owns && entry.base.is_none()),
            Unshare::MergePieces => {
                owns && !entry.base.is_none()
                    && self.state.clusters.is_exclusive(entry.base.cluster)
            }
            Unshare::DecoupleParent => {
                let parent = self.parent_of(volume);
                let has = |volume: Option<&Volume>, cluster| {
                    volume.is_some_and(|it| it.map.entry(index).has(cluster))
                };
                let grandparent = parent.and_then(|parent| self.parent_of(parent));
                entry.clusters().any(|cluster| has(parent, cluster) && !has(grandparent, cluster))
            }
        };
        is_due.then(|| entry.mask())
    }

    /// The clusters from `from` on that still need work.
    fn clusters_to_unshare(
        &self,
        volume: &Volume,
        mode: Unshare,
        from: Index,
    ) -> impl Iterator<Item = (Index, Mask)> {
        let external_clusters =
            volume.map.external_bytes.div_ceil(self.geometry().cluster_bytes()) as Index;
        let end = external_clusters.max((volume.map.leaves.len() * LEAF_ENTRIES) as Index);
        (from..end)
            .filter_map(move |index| Some((index, self.granules_to_unshare(volume, mode, index)?)))
    }

    /// Takes a step from cluster `from`, which is 0 at first. Returns where the next one starts,
    /// or `None` when all is done. The set of volumes must not change between steps.
    pub fn unshare(
        &mut self,
        id: VolumeId,
        mode: Unshare,
        from: u32,
    ) -> Result<Option<u32>, Error> {
        self.begin()?;
        if from == 0 {
            self.sync()?;
            self.check_unshare(id, mode)?;
        }
        let count = (STEP_BYTES / self.geometry().cluster_bytes()).clamp(1, 256) as usize;
        let wanted: Vec<_> =
            self.clusters_to_unshare(self.volume(id)?, mode, from).take(count).collect();
        let Some(&(last, _)) = wanted.last() else {
            return self.finish_unshare(id, mode).map(|()| None);
        };
        let mut round = Round::default();
        let planned = self.plan(&mut round, id, &wanted);
        let done = self.execute_round(round, Vec::new());
        self.publish();
        planned.and(done).map(|()| Some(last + 1))
    }

    /// Fails early if the copy is known not to fit.
    fn check_unshare(&self, id: VolumeId, mode: Unshare) -> Result<(), Error> {
        let volume = self.volume(id)?;
        let Info { name, parent, external, thin, size_clusters, .. } = &volume.info;
        if mode == Unshare::DecoupleParent && parent.is_none() && external.is_none() {
            return Err(InvalidRequest::NoParent(name.clone()).into());
        }
        let owned = |index: &Index| self.state.owns(&volume.map, *index);
        self.check_free(match mode {
            Unshare::Inflate if *thin => {
                let end = (volume.map.leaves.len() * LEAF_ENTRIES) as Index;
                u64::from(*size_clusters) - (0..end).filter(owned).count() as u64
            }
            _ => {
                self.clusters_to_unshare(volume, mode, 0).filter(|(index, _)| !owned(index)).count()
                    as u64
            }
        })
    }

    fn finish_unshare(&mut self, id: VolumeId, mode: Unshare) -> Result<(), Error> {
        let volume = self.volume(id)?;
        let (mut info, mut records) = (volume.info.clone(), Vec::new());
        if Self::leaves_external(volume, mode) {
            info.external = None;
        }
        match mode {
            Unshare::MergePieces => return self.sync(),
            Unshare::DecoupleParent => {
                info.parent = self.parent_of(volume).and_then(|parent| parent.info.parent)
            }
            Unshare::Inflate => {
                // A snapshot is never written, and its clones share with it, so it stays thin.
                if info.thin && !info.snapshot {
                    let unmapped = info.size_clusters - volume.mapped;
                    self.allocate_mapped(id)?;
                    records = self.reserve(unmapped.into(), 0)?;
                    info.thin = false;
                }
                info.parent = None;
            }
        }
        records.push(Record::Volume(id, info));
        let changed = self.change(records);
        // The caller releases the external bdev next, so no read of it may still be in flight.
        self.device.host.quiesce();
        changed
    }
}
