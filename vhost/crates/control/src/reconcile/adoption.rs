//! Makes records for objects that came without any. This is the only place where the pattern of a
//! name counts, and it counts once for each object.
//!
//! The first release kept no records. It knew a disk's own bdev or volume as `disk-NAME`, its
//! snapshots as `NAME@LABEL`, its share as `share-NAME`, and a pool's limit as the group
//! `pool:NAME`.

use crate::records::{Disk, Pool, Records, Share, Snapshot, bdev_name_for, share_controller_for};
use crate::resource::Resource;
use crate::target::{Invocation, Target};
use lvol_bdev::StoreHandle;
use serde_json::Value;
use uuid::Uuid;

const POOL_GROUP_PREFIX: &str = "pool:";

/// Fills in the records from the live and pending `calls` of a configuration of the first release.
pub fn adopt_first_release(calls: &[Invocation], records: &mut Records) {
    let named = |name: &str| {
        let mut found = calls.iter().filter(|it| it.params["name"] == name);
        found.find_map(|it| Some((it.method.device_of(&it.params)?, &it.params)))
    };
    let adopt = |disk: &mut Disk| {
        let controller = share_controller_for(&disk.name);
        if let Some((device, attach)) =
            named(&controller).filter(|_| disk.bdev == controller.clone() + "n1")
        {
            let adds_its_namespace = |call: &&Invocation| {
                let is_it = |it: &Resource| matches!(it, Resource::NvmfNamespace { nqn, .. } if attach["subnqn"] == **nqn);
                call.dependencies().provides.iter().any(is_it)
            };
            disk.share =
                calls.iter().find(adds_its_namespace).and_then(|Invocation { params, .. }| {
                    let (nqn, bdev) =
                        (params["nqn"].as_str()?, params["namespace"]["bdev_name"].as_str()?);
                    Some(Share { nqn: nqn.into(), bdev: bdev.into() })
                });
            disk.devices.extend(disk.share.is_none().then_some(device));
        }
        if disk.data_bdev() == bdev_name_for(&disk.name) {
            disk.devices.extend(named(disk.data_bdev()).map(|(device, _)| device));
        }
    };
    records.disks.update(|_| true, adopt);
    let dependencies: Vec<_> = calls.iter().map(Invocation::dependencies).collect();
    for bdev in dependencies.iter().filter_map(|it| it.store_bdev()) {
        // Until the store opens, the pool's name can only be guessed from its bdev's.
        let name = bdev.strip_prefix("pool-");
        let device = name.and(named(bdev)).map(|(device, _)| device);
        records.pools.push(Pool {
            id: Uuid::new_v4(),
            name: name.unwrap_or(bdev).into(),
            bdev: bdev.into(),
            devices: Vec::from_iter(device),
            awaits_takeover: true,
            ..Pool::default()
        });
    }
}

/// Makes records for the snapshots in the store of the pool at `index`. It is called when that
/// store is open for the first time, or from another file than before.
pub fn adopt_volumes(target: &Target, records: &mut Records, index: usize, store: &StoreHandle) {
    let pool = &mut records.pools[index];
    let (id, is_from_first_release) = (pool.id, std::mem::take(&mut pool.awaits_takeover));
    // A store lists its volumes oldest first.
    let listed: Vec<_> = store.listings().into_iter().map(|listing| listing.info).collect();
    for (age, info) in listed.iter().enumerate() {
        let uuid = info.uuid.to_string();
        records.disks.update(
            |disk| is_from_first_release && disk.data_bdev() == uuid,
            |disk| disk.owns_volume = info.name == bdev_name_for(&disk.name),
        );
        let Some((disk, _)) = info.name.split_once('@').filter(|_| info.snapshot) else { continue };
        if records.snapshots.iter().any(|it| it.id == info.uuid)
            || records.cleanups.iter().any(|it| it.removes(&info.name, info.uuid))
        {
            continue;
        }
        let served = records.disk(disk).ok().map(|it| it.data_bdev());
        // A snapshot that is older than the volume is of an earlier disk of that name.
        let origin = listed[..age].iter().find(|it| match served {
            Some(bdev) => it.uuid.to_string() == bdev,
            None => it.name == bdev_name_for(disk),
        });
        let (name, origin) = (info.name.clone(), origin.map(|it| it.uuid));
        records.snapshots.push(Snapshot { id: info.uuid, name, pool: id, origin });
    }
    if is_from_first_release {
        convert_limit(target, store);
    }
}

/// Turns the group `pool:NAME` into the pool's limit. If the pool was renamed, the group still has
/// the old name, and is recognised by its members.
fn convert_limit(target: &Target, store: &StoreHandle) {
    let is_in_store = |it: &std::sync::Arc<bdev::Bdev>| {
        target.store_of_volume(it).is_some_and(|found| found.uuid() == store.uuid())
    };
    for (group, ..) in target.groups.list() {
        let Some(pool) = group.strip_prefix(POOL_GROUP_PREFIX) else { continue };
        let members = bdev::limits::members(&target.bdevs, &group);
        let is_renamed = !members.is_empty() && target.stores.get(pool).is_err();
        if (pool == store.name() || is_renamed) && members.iter().all(is_in_store) {
            target.groups.make_pool_limit(&target.bdevs, &group, store.device());
            // Its pending members leave it too, and keep their minimums and weights.
            for pending in
                target.pending.lock().iter_mut().filter(|it| it.call.params["group"] == group)
            {
                pending.call.params["group"] = Value::Null;
            }
        }
    }
}
