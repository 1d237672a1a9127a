//! A store's metadata in memory. It changes only by records, whether they are new or are replayed
//! from the log. A record from the device is validated like any other input.

mod checkpoint;
mod leaves;

use crate::clusters::Clusters;
use crate::entry::Entry;
use crate::format::record::{self, InfoV1, Record, Runs};
use crate::geometry::{Cluster, Geometry, Index, MAX_VOLUME_CLUSTERS};
use crate::map::{LEAF_ENTRIES, Leaf, Map};
use crate::trims::Trims;
use crate::volume::is_valid_name;
use crate::{BadRecord, Info, VolumeId};
use leaves::leaf_bytes;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

#[derive(Debug)]
pub(crate) struct Volume {
    pub info: Info,
    pub map: Map,
    /// How many of its clusters have data in the store.
    pub mapped: u32,
}

impl Volume {
    fn reserved(&self) -> u64 {
        if self.info.thin { 0 } else { self.info.size_clusters.saturating_sub(self.mapped).into() }
    }

    /// The map's link to the leaf at this index. The map grows to include it.
    fn link_mut(&mut self, place: usize) -> &mut Option<Arc<Leaf>> {
        let leaves = &mut self.map.leaves;
        if place >= leaves.len() {
            let all = leaves.iter().cloned().chain(std::iter::repeat(None));
            *leaves = all.take((place + 1).next_power_of_two()).collect();
        }
        &mut Arc::make_mut(leaves)[place]
    }
}

pub(crate) struct State {
    pub geometry: Geometry,
    pub name: String,
    pub volumes: BTreeMap<VolumeId, Box<Volume>>,
    /// The volumes' names.
    pub names: HashSet<String>,
    pub clusters: Clusters,
    /// How many clusters are promised to thick volumes and not yet written.
    pub reserved: u64,
    /// An upper bound on the bytes that the volumes take in a checkpoint.
    metadata_bytes: u64,
    pub trims: Trims,
    /// The volumes that have changed since they were last published.
    pub changed: BTreeSet<VolumeId>,
    /// By leaf id, how many volumes have that leaf.
    sharers: Vec<u32>,
    spare_leaf_ids: Vec<usize>,
    /// The leaves of the checkpoint that is being read.
    loading: Vec<Arc<Leaf>>,
    last_volume: u64,
    last_epoch: u64,
}

type Applied<T = ()> = Result<T, BadRecord>;

impl State {
    pub fn new(geometry: Geometry, clusters: Clusters) -> Self {
        Self {
            geometry,
            name: String::new(),
            volumes: BTreeMap::new(),
            names: HashSet::new(),
            clusters,
            reserved: 0,
            metadata_bytes: record::VOLUME_BYTES,
            trims: Trims::default(),
            changed: BTreeSet::new(),
            sharers: Vec::new(),
            spare_leaf_ids: Vec::new(),
            loading: Vec::new(),
            last_volume: 0,
            last_epoch: 0,
        }
    }

    pub fn next_id(&self) -> VolumeId {
        VolumeId(self.last_volume + 1)
    }

    /// The clusters that a thin volume may still take.
    pub fn free_count(&self) -> u64 {
        self.clusters.data_count().saturating_sub(self.clusters.counts().used + self.reserved)
    }

    /// An upper bound on the size of a checkpoint of this state.
    pub fn checkpoint_bytes(&self) -> u64 {
        self.metadata_bytes + self.clusters.counts().reserved * record::RESERVED_BYTES
    }

    pub fn is_shared(&self, leaf: &Leaf) -> bool {
        self.sharers[leaf.id] > 1
    }

    /// Whether an entry's top cluster may be written in place.
    pub fn owns(&self, map: &Map, index: Index) -> bool {
        let entry = map.entry(index);
        let alone = |leaf| !self.is_shared(leaf) && self.clusters.is_exclusive(entry.top.cluster);
        entry.is_mapped() && map.leaf(index).is_some_and(alone)
    }

    /// The most that the metadata can grow by when a volume first changes the leaf of `index`.
    pub fn leaf_cost(&self, map: &Map, index: Index) -> u64 {
        match map.leaf(index) {
            None => record::LEAF_BYTES + record::LINK_BYTES,
            Some(leaf) if self.is_shared(leaf) => leaf_bytes(leaf),
            Some(_) => 0,
        }
    }

    /// Stops all writes in place to a volume, until `grant` allows them again leaf by leaf.
    pub fn freeze(&mut self, id: VolumeId) {
        self.last_epoch += 1;
        self.volumes.get_mut(&id).expect("the caller found it").map.epoch = self.last_epoch;
        self.changed.insert(id);
    }

    /// Lets reactors write in place to an entry, and to the others in its leaf, wherever that is
    /// safe.
    pub fn grant(&mut self, id: VolumeId, index: Index) {
        let mut volume = self.volumes.remove(&id).expect("the caller found it");
        if self.grant_in(&mut volume, id, index) {
            self.changed.insert(id);
        }
        self.volumes.insert(id, volume);
    }

    /// Returns whether the map may have changed.
    fn grant_in(&self, volume: &mut Volume, id: VolumeId, index: Index) -> bool {
        if volume.info.read_only || volume.map.leaf(index).is_none_or(|leaf| self.is_shared(leaf)) {
            return false;
        }
        let (epoch, slot) = (volume.map.epoch, index as usize % LEAF_ENTRIES);
        let leaf = Arc::make_mut(
            volume.link_mut(index as usize / LEAF_ENTRIES).as_mut().expect("just seen"),
        );
        let slots = if leaf.epoch == epoch { slot..slot + 1 } else { 0..LEAF_ENTRIES };
        let first = index - slot as Index;
        for slot in slots {
            let is_trimmed = self.trims.has(id, first + slot as Index);
            leaf.set_own(slot, |cluster| !is_trimmed && self.clusters.is_exclusive(cluster));
        }
        leaf.epoch = epoch;
        true
    }

    /// Does what a [`Record::Set`] and a [`grant`](Self::grant) do, for several entries of one
    /// volume. The caller publishes the map that it returns.
    pub fn set_and_grant(
        &mut self,
        id: VolumeId,
        entries: impl Iterator<Item = (Index, Entry)>,
    ) -> &mut Map {
        let mut volume = self.volumes.remove(&id).expect("the caller found it");
        self.reserved -= volume.reserved();
        for (index, entry) in entries {
            self.check_entry(entry).expect("a new entry is valid");
            self.set(&mut volume, index, entry);
            self.grant_in(&mut volume, id, index);
        }
        self.reserved += volume.reserved();
        &mut self.volumes.entry(id).or_insert(volume).map
    }

    /// Remembers that a range of a cluster is trimmed, and stops writes in place to the cluster.
    pub fn note_trim(&mut self, id: VolumeId, index: Index, within: std::ops::Range<u64>) {
        self.trims.add(id, index, within);
        let map = &self.volumes[&id].map;
        if map.leaf(index).is_some_and(|leaf| leaf.epoch == map.epoch) {
            self.grant(id, index);
        }
    }

    pub fn apply(&mut self, record: Record) -> Applied {
        match record {
            Record::Name(name) if is_valid_name(&name) => self.name = name,
            Record::Name(_) => return Err(BadRecord::StoreName),
            Record::Volume(id, info) | Record::VolumeV1(id, InfoV1(info)) => {
                self.put_volume(id, info)?
            }
            Record::Delete(id) => self.delete(id)?,
            Record::Share(from, to) => {
                let leaves =
                    self.volumes.get(&from).ok_or(BadRecord::MissingSource)?.map.leaves.clone();
                let links = leaves
                    .iter()
                    .enumerate()
                    .filter_map(|(place, leaf)| Some((place, leaf.clone()?)));
                self.link(to, links)?;
                // They also share the list of leaves, until one of them changes.
                self.volumes.get_mut(&to).expect("it was linked").map.leaves = leaves;
                self.freeze(from);
            }
            Record::Set(id, index, entry) => {
                self.check_entry(entry)?;
                self.change(id, |state, volume| {
                    let fits = index < volume.info.size_clusters;
                    fits.then(|| state.set(volume, index, entry))
                        .ok_or(BadRecord::EntryBeyondVolume)
                })?;
            }
            Record::Leaf(whole, mixed) => self.load_leaf(whole, mixed)?,
            Record::Links(id, links) => {
                let find = |&(place, number): &(u32, u32)| {
                    Some((place as usize, self.loading.get(number as usize)?.clone()))
                };
                let links: Option<Vec<_>> = links.iter().map(find).collect();
                self.link(id, links.ok_or(BadRecord::MissingLeaf)?)?;
            }
            Record::Reserve(runs) => self.mark(runs, |all, one| all.set_reserved(one, true))?,
            Record::Unreserve(runs) => self.mark(runs, |all, one| all.set_reserved(one, false))?,
            Record::Dirty(method, runs) => {
                self.mark(runs, |all, one| all.set_clear_method(one, Some(method)))?
            }
            Record::Cleared() => {
                // The store had synced when it wrote this record, so clusters are held here only in
                // a replay.
                self.clusters.release();
                for cluster in self.clusters.pending(usize::MAX) {
                    self.clusters.set_clear_method(cluster, None);
                }
            }
        }
        Ok(())
    }

    /// Changes the flags of clusters that nothing refers to.
    fn mark(&mut self, runs: Runs, change: impl Fn(&mut Clusters, Cluster)) -> Applied {
        for cluster in runs.into_iter().flat_map(|(first, len)| first..first.saturating_add(len)) {
            if !self.clusters.is_data(cluster) || self.clusters.references(cluster) > 0 {
                return Err(BadRecord::ClusterNotFree);
            }
            change(&mut self.clusters, cluster);
        }
        Ok(())
    }

    /// Changes a volume, and keeps the count of reserved clusters right.
    fn change(
        &mut self,
        id: VolumeId,
        change: impl FnOnce(&mut Self, &mut Volume) -> Applied,
    ) -> Applied {
        let mut volume = self.volumes.remove(&id).ok_or(BadRecord::MissingVolume)?;
        self.reserved -= volume.reserved();
        let result = change(self, &mut volume);
        self.reserved += volume.reserved();
        self.volumes.insert(id, volume);
        self.changed.insert(id);
        result
    }

    fn put_volume(&mut self, id: VolumeId, info: Info) -> Applied {
        let external_bytes = info.external.map_or(0, |external| external.size_bytes);
        if !is_valid_name(&info.name)
            || id.0 > u64::MAX / 2
            || !(1..=MAX_VOLUME_CLUSTERS).contains(&info.size_clusters)
            || external_bytes > self.geometry.start(info.size_clusters)
            || !external_bytes.is_multiple_of(self.geometry.block_bytes().into())
        {
            return Err(BadRecord::Volume);
        }
        if !self.volumes.contains_key(&id) {
            let map = Map::empty(self.geometry);
            let volume = Volume { info: Info { thin: true, ..info.clone() }, map, mapped: 0 };
            self.volumes.insert(id, Box::new(volume));
            self.freeze(id);
            self.last_volume = self.last_volume.max(id.0);
            self.metadata_bytes += record::VOLUME_BYTES;
        }
        self.change(id, |state, volume| {
            if info.size_clusters < volume.info.size_clusters {
                state.truncate(volume, info.size_clusters);
                state.trims.truncate(id, info.size_clusters);
            }
            state.names.remove(&volume.info.name);
            state.names.insert(info.name.clone());
            (volume.info, volume.map.external_bytes) = (info, external_bytes);
            Ok(())
        })
    }

    fn delete(&mut self, id: VolumeId) -> Applied {
        self.change(id, |state, volume| {
            state.truncate(volume, 0);
            state.trims.truncate(id, 0);
            volume.info.thin = true;
            Ok(())
        })?;
        let gone = self.volumes.remove(&id).expect("it was just changed").info;
        self.names.remove(&gone.name);
        self.metadata_bytes -= record::VOLUME_BYTES;
        if gone.snapshot {
            for (child, volume) in
                self.volumes.iter_mut().filter(|(_, volume)| volume.info.parent == Some(id))
            {
                volume.info.parent = gone.parent;
                self.changed.insert(*child);
            }
        }
        Ok(())
    }

    fn check_entry(&self, entry: Entry) -> Applied {
        let Entry { top, base, .. } = entry;
        let is_valid = entry.clusters().all(|cluster| self.clusters.is_data(cluster))
            && entry.mask() & !self.geometry.full_mask() == 0
            && (base.is_none()
                || !top.is_none() && top.mask & base.mask == 0 && { top.cluster } != {
                    base.cluster
                });
        if is_valid { Ok(()) } else { Err(BadRecord::NotDataCluster) }
    }
}
