//! How full a pool is, and the log of pools that pass their thresholds.

use crate::errors::size_text;
use crate::records::SpaceSettings;
use crate::target::Target;
use lvol_bdev::StoreHandle;
use serde::Serialize;
use serde_json::json;
use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use uuid::Uuid;

#[derive(Debug, Clone, Copy, Default, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    #[default]
    Ok,
    Warning,
    Critical,
    Full,
}

/// A pool's bytes. On a sparse file whose file system is short of space, used and free do not add
/// up to the size.
#[derive(Default)]
pub struct Usage {
    pub size_bytes: u64,
    pub used_bytes: u64,
    pub free_bytes: u64,
    pub level: Level,
}

impl Usage {
    pub fn of(store: &StoreHandle, settings: &SpaceSettings) -> Self {
        let (space, cluster_bytes) = (store.space(), store.geometry().cluster_bytes());
        let (free, used) = (space.free_clusters, space.used_clusters);
        let reaches = |percent: u8| used * 100 >= (used + free) * u64::from(percent);
        let level = match () {
            () if free == 0 || store.space_wait().writes.load(Relaxed) > 0 => Level::Full,
            () if reaches(settings.critical_percent) => Level::Critical,
            () if reaches(settings.warn_percent) => Level::Warning,
            () => Level::Ok,
        };
        let [size_bytes, used_bytes, free_bytes] =
            [space.data_clusters, used, free].map(|it| it * cluster_bytes);
        Self { size_bytes, used_bytes, free_bytes, level }
    }
}

/// The level that each pool was last seen at.
#[derive(Default)]
pub struct PoolLevels(HashMap<Uuid, Level>);

impl PoolLevels {
    /// Logs each pool that has passed a threshold on its way up.
    pub fn log_changes(&mut self, target: &Target) {
        let (pools, before) = (target.records().pools.clone(), std::mem::take(&mut self.0));
        for (pool, store) in
            pools.iter().filter_map(|pool| Some((pool, target.store_of_pool(pool)?)))
        {
            let Usage { used_bytes, free_bytes, level, .. } = Usage::of(&store, &pool.space);
            if level > before.get(&pool.id).copied().unwrap_or_default() {
                let (name, used, free) = (&pool.name, size_text(used_bytes), size_text(free_bytes));
                tracing::warn!(
                    "pool {name:?} is at level {}, with {used} used and {free} free; trim in its \
                     guests, or delete snapshots or disks",
                    json!(level)
                );
            }
            self.0.insert(pool.id, level);
        }
    }
}
