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
#[repr(C, align(128))]
pub struct MapSlot {
    version: AtomicU64,
    /// It is `None` only within `update`.
    map: Mutex<Option<Map>>,
    /// Waits for the requests that this volume's maps have translated.
    pub requests: Arc<Quiescer>,
}

impl MapSlot {
    fn new(map: Map) -> Self {
        Self { version: 0.into(), map: Mutex::new(Some(map)), requests: Arc::default() }
    }

    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    /// A map at least as new as any version that was read before the call.
    pub fn map(&self) -> Map {
        self.map.lock().unwrap().clone().expect("an update leaves a map")
    }

    fn replace(&self, map: Map) {
        // The old map is freed outside the lock, which reactors take.
        let _old = self.map.lock().unwrap().replace(map);
        self.version.fetch_add(1, Ordering::Release);
    }

    /// Like `replace`, but drops the old map before `change` makes the new one.
    pub fn update(&self, change: impl FnOnce() -> Map) {
        let mut map = self.map.lock().unwrap();
        *map = None;
        *map = Some(change());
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
    /// Why the store cannot serve all requests.
    pub fault: Option<lvol::Error>,
    pub volumes: BTreeMap<VolumeId, (Info, Arc<MapSlot>)>,
    pub by_name: HashMap<String, VolumeId>,
    pub by_uuid: HashMap<Uuid, VolumeId>,
    /// For each outside bdev that volumes are clones of, how many are.
    pub external_clones: HashMap<Uuid, usize>,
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
        self.external_clones.contains_key(&uuid)
    }

    fn insert(&mut self, id: VolumeId, info: Info, slot: Arc<MapSlot>) {
        self.by_name.insert(info.name.clone(), id);
        self.by_uuid.insert(info.uuid, id);
        self.family.extend(info.parent.map(|parent| (parent, Some(id))));
        if let Some(external) = info.external {
            *self.external_clones.entry(external.uuid).or_default() += 1;
        }
        self.volumes.insert(id, (info, slot));
    }

    fn remove(&mut self, id: VolumeId) {
        let Some((info, _)) = self.volumes.remove(&id) else { return };
        // A volume that was published just before may have taken the name.
        if self.by_name.get(&info.name) == Some(&id) {
            self.by_name.remove(&info.name);
        }
        self.by_uuid.remove(&info.uuid);
        if let Some(parent) = info.parent {
            self.family.remove(&(parent, Some(id)));
        }
        if let Some(external) = info.external {
            let count = self.external_clones.get_mut(&external.uuid).expect("it was counted");
            *count -= 1;
            self.external_clones.retain(|_, count| *count > 0);
        }
    }

    pub fn external_of(&self, id: VolumeId) -> Option<Arc<Bdev>> {
        let external = self.volumes.get(&id)?.0.external?;
        self.externals.get(&external.uuid).map(|claim| claim.bdev().clone())
    }
}

#[derive(Default)]
pub struct Catalog {
    tables: Mutex<Tables>,
    /// It has a lock of its own, because reactors update it.
    pub space: Mutex<Space>,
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

    /// Returns the volume's slot, unless the volume is deleted.
    pub fn publish(&self, id: VolumeId, volume: Option<(&Info, &Map)>) -> Option<Arc<MapSlot>> {
        let tables = &mut *self.lock();
        let known = tables.volumes.get(&id);
        let slot = volume.map(|(_, map)| match known {
            Some((_, slot)) => {
                slot.replace(map.clone());
                slot.clone()
            }
            None => Arc::new(MapSlot::new(map.clone())),
        });
        let (old, new) = (known.map(|(info, _)| info), volume.map(|(info, _)| info));
        if old != new {
            tables.stale.insert(id);
            tables.remove(id);
            if let Some((info, slot)) = new.zip(slot.as_ref()) {
                tables.insert(id, info.clone(), slot.clone());
            }
        }
        slot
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
