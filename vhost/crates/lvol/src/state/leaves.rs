//! Changes to the leaves of maps. A shared leaf is copied before it changes, and every change keeps
//! the counts of sharers, cluster references and metadata bytes right.

use super::{Applied, State, Volume};
use crate::entry::Entry;
use crate::format::record;
use crate::geometry::Index;
use crate::map::{LEAF_ENTRIES, Leaf};
use crate::{BadRecord, ClearMethod, VolumeId};
use std::sync::Arc;

pub(super) fn leaf_bytes(leaf: &Leaf) -> u64 {
    let (whole, mixed) = leaf.counts();
    record::LEAF_BYTES + whole as u64 * record::WHOLE_BYTES + mixed as u64 * record::MIXED_BYTES
}

fn mapped_in(leaf: &Leaf) -> u32 {
    match leaf.counts() {
        (whole, 0) => whole as u32,
        _ => leaf.entries(1).filter(|(_, entry)| entry.is_mapped()).count() as u32,
    }
}

impl State {
    /// Unmaps a volume from cluster `end` on.
    pub(super) fn truncate(&mut self, volume: &mut Volume, end: Index) {
        let whole_from = (end as usize).div_ceil(LEAF_ENTRIES);
        for place in whole_from..volume.map.leaves.len() {
            self.unlink(volume, place);
        }
        for index in end..(whole_from * LEAF_ENTRIES) as Index {
            self.set(volume, index, Entry::default());
        }
    }

    pub(super) fn link(
        &mut self,
        id: VolumeId,
        links: impl IntoIterator<Item = (usize, Arc<Leaf>)>,
    ) -> Applied {
        self.change(id, |state, volume| {
            if !volume.map.leaves.is_empty() {
                return Err(BadRecord::SecondMap);
            }
            for (place, leaf) in links {
                let room =
                    (volume.info.size_clusters as usize).saturating_sub(place * LEAF_ENTRIES);
                let fits = room >= LEAF_ENTRIES
                    || room > 0 && leaf.entries(1).all(|(slot, _)| slot < room);
                if !fits || volume.link_mut(place).is_some() {
                    return Err(BadRecord::MisplacedLeaf);
                }
                state.sharers[leaf.id] += 1;
                state.metadata_bytes += record::LINK_BYTES;
                volume.mapped += mapped_in(&leaf);
                *volume.link_mut(place) = Some(leaf);
            }
            Ok(())
        })
    }

    fn unlink(&mut self, volume: &mut Volume, place: usize) {
        if let Some(leaf) = volume.link_mut(place).take() {
            volume.mapped -= mapped_in(&leaf);
            self.metadata_bytes -= record::LINK_BYTES;
            self.drop_sharer(&leaf, volume.info.clear_method);
        }
    }

    pub(super) fn drop_sharer(&mut self, leaf: &Leaf, method: ClearMethod) {
        self.sharers[leaf.id] -= 1;
        if self.sharers[leaf.id] == 0 {
            let clusters = leaf.entries(1).flat_map(|(_, entry)| entry.clusters());
            clusters.for_each(|cluster| self.clusters.drop_reference(cluster, method));
            self.metadata_bytes -= leaf_bytes(leaf);
            self.spare_leaf_ids.push(leaf.id);
        }
    }

    /// Counts a new leaf, with one sharer, and the clusters in it.
    pub(super) fn register_leaf(&mut self, mut leaf: Leaf, epoch: u64) -> Arc<Leaf> {
        leaf.id = self.spare_leaf_ids.pop().unwrap_or_else(|| {
            self.sharers.push(0);
            self.sharers.len() - 1
        });
        (self.sharers[leaf.id], leaf.epoch) = (1, epoch);
        let clusters = leaf.entries(1).flat_map(|(_, entry)| entry.clusters());
        clusters.for_each(|cluster| self.clusters.add_reference(cluster));
        self.metadata_bytes += leaf_bytes(&leaf);
        Arc::new(leaf)
    }

    pub(super) fn set(&mut self, volume: &mut Volume, index: Index, entry: Entry) {
        let old = volume.map.entry(index);
        if old == entry {
            return;
        }
        let (place, epoch) = (index as usize / LEAF_ENTRIES, volume.map.epoch);
        let link = volume.link_mut(place);
        let leaf = match link.take() {
            Some(leaf) if !self.is_shared(&leaf) => leaf,
            Some(shared) => {
                self.sharers[shared.id] -= 1;
                self.register_leaf(Leaf::clone(&shared), 0)
            }
            None => {
                self.metadata_bytes += record::LINK_BYTES;
                // It has no entry that is wrongly writable, so it is valid in this epoch.
                self.register_leaf(Leaf::new(0), epoch)
            }
        };
        let leaf = Arc::make_mut(link.insert(leaf));
        self.metadata_bytes -= leaf_bytes(leaf);
        leaf.set(index as usize % LEAF_ENTRIES, entry, self.geometry.full_mask());
        self.metadata_bytes += leaf_bytes(leaf);
        let is_empty = leaf.counts() == (0, 0);
        entry
            .clusters()
            .filter(|&new| !old.has(new))
            .for_each(|new| self.clusters.add_reference(new));
        old.clusters()
            .filter(|&gone| !entry.has(gone))
            .for_each(|gone| self.clusters.drop_reference(gone, volume.info.clear_method));
        volume.mapped = volume.mapped + u32::from(entry.is_mapped()) - u32::from(old.is_mapped());
        if is_empty {
            self.unlink(volume, place);
        }
    }
}
