//! Checks of a whole store: those that every opening makes, and the full recount of `check`.

use super::{Space, Store};
use crate::device::Device;
use crate::map::LEAF_ENTRIES;
use crate::{Damage, Error, Host, Info, Label};
use std::collections::{HashMap, HashSet};

/// What an offline check found. A store that fails it gives an error in place of a report.
#[derive(Debug)]
pub struct Report {
    pub name: String,
    pub label: Label,
    pub space: Space,
    pub volumes: Vec<Info>,
    /// Damage that a mirror or a second copy made up for.
    pub notes: Vec<String>,
}

impl<H: Host> Store<H> {
    /// Reads both copies of all metadata and recounts every cluster. It writes nothing.
    pub fn check(host: H) -> Result<Report, Error> {
        let (store, notes) = Self::read(Device::open(host)?, true)?;
        store.recount()?;
        let volumes = store.state.volumes.values().map(|volume| volume.info.clone()).collect();
        Ok(Report {
            name: store.name().into(),
            label: store.label(),
            space: store.space(),
            volumes,
            notes,
        })
    }

    /// Checks the invariants that span several records.
    pub(super) fn verify(&self) -> Result<(), Damage> {
        let state = &self.state;
        if state.name.is_empty() || state.checkpoint_bytes() > self.metadata_capacity_bytes() {
            return Err(Damage::NotAStore);
        }
        let (mut names, mut uuids) = (HashSet::new(), HashSet::new());
        for Info { name, uuid, parent, .. } in state.volumes.values().map(|volume| &volume.info) {
            if !names.insert(name) || !uuids.insert(uuid) {
                return Err(Damage::DuplicateVolume(name.clone()));
            }
            if parent.is_some_and(|id| !state.volumes.get(&id).is_some_and(|it| it.info.snapshot)) {
                return Err(Damage::ParentNotSnapshot(name.clone()));
            }
        }
        Ok(())
    }

    /// Recounts everything from the maps, to check that no cluster is leaked or used in two places.
    pub fn recount(&self) -> Result<(), Damage> {
        let state = &self.state;
        let (mut seen_leaves, mut users) = (HashSet::new(), HashMap::new());
        let mut reserved = 0;
        for volume in state.volumes.values() {
            let (name, mut mapped) = (&volume.info.name, 0);
            for (leaf, first) in volume.map.leaves.iter().zip((0..).step_by(LEAF_ENTRIES)) {
                let Some(leaf) = leaf else { continue };
                let is_new = seen_leaves.insert(leaf.id);
                for (slot, entry) in leaf.entries(1).filter(|(_, entry)| entry.is_mapped()) {
                    mapped += 1;
                    let index = (first + slot) as u32;
                    for cluster in entry.clusters() {
                        let (place, count) = users.entry(cluster).or_insert((index, 0));
                        *count += u32::from(is_new);
                        let is_shared =
                            state.is_shared(leaf) || state.clusters.references(cluster) > 1;
                        if *place != index || is_shared && !volume.info.thin {
                            return Err(Damage::ClusterOwnedTwice { cluster, name: name.clone() });
                        }
                    }
                }
            }
            if mapped != volume.mapped {
                let (name, recorded) = (name.clone(), volume.mapped);
                return Err(Damage::MappedCount { name, counted: mapped, recorded });
            }
            reserved +=
                if volume.info.thin { 0 } else { u64::from(volume.info.size_clusters - mapped) };
        }
        let used = (users.len() + self.segments.as_flattened().len()) as u64;
        let counts_agree =
            users.iter().all(|(&cluster, &(_, count))| state.clusters.references(cluster) == count)
                && state.clusters.counts().used == used
                && state.clusters.counts_add_up()
                && state.clusters.taken_count()
                    == self.ready.iter().map(|ready| ready.len()).sum::<usize>()
                && state.reserved == reserved
                && state.names.len() == state.volumes.len()
                && used + reserved <= state.clusters.data_count()
                && state.checkpoint().len() as u64 <= state.checkpoint_bytes();
        if counts_agree { Ok(()) } else { Err(Damage::ClusterCounts) }
    }
}
