//! What a store has published, for reactors and RPC to read without asking its thread.

use bdev::quiesce::Quiescer;
use bdev::{Bdev, Claim, SpaceWait};
use lvol::{Info, Map, Space, VolumeId};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use uuid::Uuid;

/// One volume's current map. It has cache lines of its own, which reactors only read until the
/// map changes.
#[repr(align(128))]
pub struct MapSlot {
    version: AtomicU64,
    map: Mutex<Map>,
}

impl MapSlot {
    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    /// A map at least as new as any version that was read before the call.
    pub fn map(&self) -> Map {
        self.map.lock().unwrap().clone()
    }

    fn replace(&self, map: Map) {
        // The old map is freed outside the lock, which reactors take.
        let _old = std::mem::replace(&mut *self.map.lock().unwrap(), map);
        self.version.fetch_add(1, Ordering::Release);
    }
}

/// A volume as RPC shows it.
pub struct Listing {
    pub info: Info,
    pub parent_name: Option<String>,
    pub clone_names: Vec<String>,
    /// The clusters that it uses and its parent does not, or for a thick volume, all.
    pub allocated_clusters: u64,
    /// Whether the outside bdev that it is a clone of is missing.
    pub is_degraded: bool,
}

#[derive(Default)]
pub struct Tables {
    pub name: String,
    pub space: Space,
    /// Why the store cannot serve all requests.
    pub fault: Option<lvol::Error>,
    pub volumes: BTreeMap<VolumeId, (Info, Arc<MapSlot>)>,
    /// A pair for each parent and clone. The `Option` is there so that a range can start at a
    /// parent.
    pub family: BTreeSet<(VolumeId, Option<VolumeId>)>,
    /// The volumes whose bdevs are out of date.
    pub stale: BTreeSet<VolumeId>,
    /// The outside bdevs that volumes are clones of, as far as they are present.
    pub externals: HashMap<Uuid, Claim>,
}

impl Tables {
    pub fn clones(&self, id: VolumeId) -> impl Iterator<Item = VolumeId> {
        let from_first = self.family.range((id, None)..);
        from_first.take_while(move |(parent, _)| *parent == id).filter_map(|(_, clone)| *clone)
    }

    /// Whether any volume is a clone of this outside bdev.
    pub fn needs(&self, uuid: Uuid) -> bool {
        self.volumes.values().any(|(info, _)| info.external.is_some_and(|it| it.uuid == uuid))
    }

    pub fn external_of(&self, id: VolumeId) -> Option<Arc<Bdev>> {
        let external = self.volumes.get(&id)?.0.external?;
        self.externals.get(&external.uuid).map(|claim| claim.bdev().clone())
    }
}

#[derive(Default)]
pub struct Catalog {
    tables: Mutex<Tables>,
    pub space_wait: SpaceWait,
    /// Waits for the requests that the volumes' maps have translated. Every open queue takes part.
    pub all_requests: Arc<Quiescer>,
    /// The same, but only for flushes and durable writes.
    pub sync_requests: Arc<Quiescer>,
    /// Whether a queue has sent a flush or a durable write straight to the device since the store
    /// last waited for those.
    pub has_direct_syncs: AtomicBool,
}

impl Catalog {
    pub fn lock(&self) -> MutexGuard<'_, Tables> {
        self.tables.lock().unwrap()
    }

    pub fn publish(&self, id: VolumeId, volume: Option<(&Info, &Map)>) {
        let tables = &mut *self.lock();
        let known = tables.volumes.get(&id);
        let slot = volume.map(|(_, map)| match known {
            Some((_, slot)) => {
                slot.replace(map.clone());
                slot.clone()
            }
            None => Arc::new(MapSlot { version: 0.into(), map: Mutex::new(map.clone()) }),
        });
        let (old, new) = (known.map(|(info, _)| info), volume.map(|(info, _)| info));
        if old == new {
            return;
        }
        if let Some(parent) = old.and_then(|info| info.parent) {
            tables.family.remove(&(parent, Some(id)));
        }
        tables.family.extend(new.and_then(|info| info.parent).map(|parent| (parent, Some(id))));
        tables.stale.insert(id);
        match new.cloned().zip(slot) {
            Some(volume) => tables.volumes.insert(id, volume),
            None => tables.volumes.remove(&id),
        };
    }

    pub fn listing(&self, id: VolumeId) -> Option<Listing> {
        let tables = self.lock();
        let (info, slot) = tables.volumes.get(&id).cloned()?;
        let parent = info.parent.and_then(|parent| tables.volumes.get(&parent)).cloned();
        let clones = tables.clones(id).filter_map(|clone| tables.volumes.get(&clone));
        let clone_names = clones.map(|(info, _)| info.name.clone()).collect();
        let is_degraded = info.external.is_some() && tables.external_of(id).is_none();
        drop(tables);
        let (parent_name, parent_map) = parent.map(|(info, slot)| (info.name, slot.map())).unzip();
        let allocated_clusters = match info.thin {
            true => slot.map().clusters_beyond(parent_map.as_ref()),
            false => info.size_clusters.into(),
        };
        Some(Listing { info, parent_name, clone_names, allocated_clusters, is_degraded })
    }
}
