//! Brings the records in line with the stores and controllers, which SPDK's methods change too.
//!
//! Each store is a pool and each served bdev is a disk, whoever made it. One that is pending keeps
//! its record. A record never causes anything to be made or deleted here.

mod adoption;

use crate::before_images::BeforeImages;
use crate::bindings;
use crate::records::{Disk, Pool, Records};
use crate::resource::{Call, Subject};
use crate::target::Target;
use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use uuid::Uuid;

/// Completes the records at start-up. It saves nothing, because an old process that goes on after a
/// failed upgrade may not be able to read records.
pub fn complete_records(target: &Target) {
    let before_images = target.before_images.lock();
    if !target.has_saved_records.load(Relaxed) {
        let calls = target.live_and_pending_calls();
        let records = &mut *target.records();
        reconcile_disks(target, &before_images, records);
        adoption::adopt_first_release(&calls, records);
    }
    reconcile(target, &before_images);
}

/// A subject that has a before-image is left alone, because a change to it is half done.
pub fn reconcile(target: &Target, before_images: &BeforeImages) {
    reconcile_records(target, before_images, &mut target.records());
}

/// Does nothing unless there has been an untracked change.
pub fn reconcile_if_due(target: &Target, before_images: &BeforeImages) {
    if !target.unsaved.is_reconciled() {
        reconcile(target, before_images);
    }
}

/// The id of the pool that a disk's data is in, or was last seen in.
pub fn pool_of(target: &Target, pools: &[Pool], disk: &Disk) -> Option<Uuid> {
    let Ok(bdev) = target.bdevs.get(disk.data_bdev()) else { return disk.pool };
    let store = target.store_of_volume(&bdev)?.uuid();
    pools.iter().find(|it| it.uuid == Some(store)).map(|it| it.id)
}

/// Like [`reconcile`], for a caller that has locked the records.
pub fn reconcile_records(target: &Target, before_images: &BeforeImages, records: &mut Records) {
    target.unsaved.note_reconciling();
    reconcile_disks(target, before_images, records);
    reconcile_pools(target, before_images, records);
    let Records { pools, disks, snapshots, .. } = records;
    let pool = |disk: &Disk| pool_of(target, pools, disk);
    disks.update(|disk| disk.pool != pool(disk), |disk| disk.pool = pool(disk));
    snapshots.retain(|snapshot| {
        let name = snapshot.id.to_string();
        let exists = || target.bdevs.get(&name).is_ok() || target.stores.volume(&name).is_ok();
        let pool = pools.iter().find(|it| it.id == snapshot.pool);
        pool.is_some_and(|pool| exists() || target.store_of_pool(pool).is_none())
    });
}

fn reconcile_disks(target: &Target, before_images: &BeforeImages, records: &mut Records) {
    let is_changing = |name: &str| before_images.contains(&Subject::Controller(name.into()));
    let bindings = bindings::all(target);
    let key = |name: &String, bdev: &String| (name.clone(), bdev.clone());
    let mut unrecorded: HashSet<_> = bindings.iter().map(|it| key(&it.disk, &it.bdev)).collect();
    records.disks.retain(|disk| {
        // A SCSI disk may be on another disk's controller, which a change has taken down.
        let is_its_target = |(_, params): &Call| params["label"] == *disk.name;
        unrecorded.remove(&key(&disk.name, &disk.bdev))
            || is_changing(&disk.name)
            || before_images.calls().any(is_its_target)
    });
    for it in bindings.iter().filter(|it| !is_changing(&it.controller) && !is_changing(&it.disk)) {
        if unrecorded.remove(&key(&it.disk, &it.bdev)) {
            records.disks.push(Disk::new(&it.disk, &it.bdev));
        }
    }
}

fn reconcile_pools(target: &Target, before_images: &BeforeImages, records: &mut Records) {
    let pending: Vec<_> = target.pending.lock().iter().map(|it| it.call.dependencies()).collect();
    let awaited: Vec<_> = pending.iter().filter_map(|it| it.store_bdev()).collect();
    for store in target.stores.list() {
        let (name, uuid, bdev) = (store.name(), store.uuid(), store.device().name().to_owned());
        if records.cleanups.iter().any(|it| it.removes(&name, uuid))
            || before_images.contains(&Subject::Device(bdev.clone()))
        {
            continue;
        }
        let is_its = |it: &Pool| it.uuid.map_or(it.bdev == bdev, |known| known == uuid);
        let index = records.pools.iter().position(is_its).unwrap_or_else(|| {
            records.pools.push(Pool { id: Uuid::new_v4(), ..Pool::default() });
            records.pools.len() - 1
        });
        let pool = &mut records.pools[index];
        (pool.name, pool.bdev) = (name, bdev);
        store.space_wait().timeout_ms.store(u64::from(pool.space.full_wait_s) * 1000, Relaxed);
        let is_replaced = std::mem::take(&mut pool.is_replaced);
        if pool.uuid.replace(uuid).is_none() || is_replaced {
            adoption::adopt_volumes(target, records, index, &store);
        }
    }
    records.pools.retain(|pool| {
        target.store_of_pool(pool).is_some() || awaited.contains(&pool.bdev.as_str())
    });
}
