//! Describes pools, disks and snapshots, for the methods that list them and those that return one.

use super::change::Change;
use super::diagnosis::{path_of, why_disk_is_down, why_pool_is_down};
use super::usage::Usage;
use super::volumes;
use crate::bindings::{self, Binding};
use crate::methods::nvmf::{ADD_HOST, ADD_LISTENER};
use crate::params::params;
use crate::reconcile::{pool_of, reconcile};
use crate::records::{Disk, Pool, Records, Share, Snapshot};
use crate::target::{Invocation, Reply, Target};
use bdev::Bdev;
use serde_json::{Value, json};
use std::cell::OnceCell;
use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// The records and the bindings of their disks, at one moment.
fn current(target: &Target) -> (Records, Vec<Binding>) {
    let before_images = target.before_images.lock_when_controllers_settle();
    reconcile(target, &before_images);
    let records = target.records().clone();
    (records, bindings::all(target))
}

fn state(is_served: bool, reason: &Option<String>) -> &'static str {
    match (is_served, reason) {
        (false, _) => "down",
        (true, Some(_)) => "failed",
        (true, None) => "up",
    }
}

pub fn describe_pool(target: &Target, pool: &Pool) -> Value {
    let store = target.store_of_pool(pool);
    let reason =
        store.as_ref().map_or_else(|| Some(why_pool_is_down(target, pool)), |it| it.fault());
    let figure = |of: fn(&lvol_bdev::StoreHandle) -> u64| store.as_deref().map_or(0, of);
    let usage = store.as_ref().map(|it| Usage::of(it, &pool.space)).unwrap_or_default();
    let listed = store.iter().flat_map(|it| it.listings()).map(|it| it.info);
    let (snapshots, volumes): (Vec<_>, Vec<_>) = listed.partition(|it| it.snapshot);
    let cluster_bytes = figure(|it| it.geometry().cluster_bytes());
    json!({
        "id": pool.id,
        "name": pool.name,
        "uuid": pool.uuid,
        "state": state(store.is_some(), &reason),
        "reason": reason,
        "bdev": pool.bdev,
        "path": path_of(target, &pool.bdev),
        "size_bytes": usage.size_bytes,
        "free_bytes": usage.free_bytes,
        "used_bytes": usage.used_bytes,
        "promised_bytes": volumes.iter().map(|it| u64::from(it.size_clusters) * cluster_bytes).fold(0, u64::saturating_add),
        "cluster_bytes": cluster_bytes,
        "block_size": figure(|it| it.geometry().block_bytes().into()),
        "volumes": volumes.len(),
        "snapshots": snapshots.len(),
        "metadata_bytes": figure(|it| it.space().metadata_bytes),
        "warn_percent": pool.space.warn_percent,
        "critical_percent": pool.space.critical_percent,
        "level": usage.level,
        "full_wait_s": pool.space.full_wait_s,
        "waiting_writes": figure(|it| it.space_wait().writes.load(Relaxed)),
        "failed_writes": figure(|it| it.space_wait().failed_writes.load(Relaxed)),
        "owner": pool.owner,
    })
}

/// The bytes that a volume does not share with its parent, or that a file takes on its file system.
fn used_bytes(target: &Target, bdev: &Bdev) -> Option<u64> {
    if let Some(store) = target.store_of_volume(bdev) {
        let clusters = volumes::details(bdev)["num_allocated_clusters"].as_u64()?;
        return Some(clusters * store.geometry().cluster_bytes());
    }
    let path = path_of(target, bdev.name()).filter(|_| bdev.bases().is_empty())?;
    std::fs::metadata(path).ok().filter(|it| it.is_file()).map(|it| it.blocks() * 512)
}

/// `calls` are the live and the pending ones.
pub fn describe_share(share: &Share, calls: &[Invocation]) -> Value {
    let values = |method: &'static str, key: &'static str| {
        let own = calls
            .iter()
            .filter(move |it| it.method.name == method && it.params["nqn"] == share.nqn);
        own.map(move |it| it.params[key].clone())
    };
    json!({
        "nqn": share.nqn,
        "listen_address": values(ADD_LISTENER, "listen_address").next().unwrap_or(json!({})),
        "bdev": share.bdev,
        "hosts": values(ADD_HOST, "host").collect::<Value>(),
    })
}

/// `calls` caches the configuration, which only shared disks need.
fn describe_disk(
    target: &Target,
    disk: &Disk,
    pool: Option<&Pool>,
    binding: &Binding,
    calls: &OnceCell<Vec<Invocation>>,
) -> Value {
    let (bdev, data) = (target.bdevs.get(&disk.bdev).ok(), target.bdevs.get(disk.data_bdev()).ok());
    let store = data.as_ref().and_then(|it| target.store_of_volume(it));
    let controller = binding.served.as_ref().ok();
    let reason = match &binding.served {
        Err(error) => Some(why_disk_is_down(target, disk, Some(error))),
        Ok(controller) => (store.as_ref().and_then(|it| it.fault()))
            .or_else(|| data.iter().chain(&bdev).find_map(|it| it.backend().fault()))
            .or_else(|| Some(controller.status()).filter(|it| it.broken)?.last_error),
    };
    let volume = data.as_ref().filter(|_| store.is_some());
    json!({
        "id": disk.id,
        "name": disk.name,
        "state": state(controller.is_some(), &reason),
        "reason": reason,
        "bus": if binding.scsi_target.is_some() { "scsi" } else { "blk" },
        "bdev": disk.bdev,
        "size_bytes": bdev.as_ref().map_or(0, |it| it.size_bytes()),
        "used_bytes": data.as_ref().and_then(|it| used_bytes(target, it)),
        "block_size": bdev.as_ref().map_or(0, |it| it.block_bytes()),
        "serial": binding.serial,
        "readonly": binding.readonly,
        "socket": target.socket_dir.join(&binding.controller).to_string_lossy(),
        "connected": binding.is_connected(),
        "controller": binding.controller,
        "scsi_target": binding.scsi_target,
        "packed": controller.is_some_and(|it| it.settings().packed_ring),
        "pool": pool.map(|it| &it.name),
        "volume": volume.and_then(|it| Some(it.alias()?.split_once('/')?.1.to_owned())),
        "thin": volume.is_some_and(|it| volumes::details(it)["thin_provision"] == true),
        "path": path_of(target, disk.data_bdev()).filter(|_| pool.is_none()),
        "data_path": controller.zip(bdev.as_ref()).map(|(it, bdev)| it.data_path(bdev)),
        "owns_data": disk.owns_volume,
        "owner": disk.owner,
        "domain": disk.domain,
        "share": disk.share.as_ref().map(|it| describe_share(it, calls.get_or_init(|| target.live_and_pending_calls()))),
        "imported": disk.is_imported(),
    })
}

/// Describes a disk that a change has locked, and whose record may not be committed yet.
fn describe_changed(target: &Arc<Target>, disk: &Disk) -> Reply {
    let records = target.records();
    let pool = records.pool_by_id(pool_of(target, &records.pools, disk)).cloned();
    drop(records);
    Ok(describe_disk(target, disk, pool.as_ref(), &bindings::of(target, disk)?, &OnceCell::new()))
}

/// Commits a change with the disk's new record, and returns the disk as the change left it.
pub fn commit_disk(change: Change<'_>, disk: Disk) -> Reply {
    let described = describe_changed(change.target, &disk)?;
    change.commit_disk(disk).map(|()| described)
}

/// The same for a change that is recorded in the disk's store, and not in the configuration.
pub fn finish_disk(change: Change<'_>, disk: &Disk) -> Reply {
    let described = describe_changed(change.target, disk);
    change.finish();
    described
}

/// `disk` is the one whose volume it was taken of, if there still is one.
pub fn describe_snapshot(
    target: &Target,
    records: &Records,
    snapshot: &Snapshot,
    disk: Option<&Disk>,
) -> Value {
    let bdev = target.bdevs.get(&snapshot.id.to_string()).ok();
    json!({
        "id": snapshot.id,
        "name": snapshot.name,
        "disk": disk.map(|it| &it.name),
        "pool": records.pool_by_id(Some(snapshot.pool)).map(|it| &it.name),
        "uuid": snapshot.id,
        "size_bytes": bdev.as_ref().map_or(0, |it| it.size_bytes()),
        "used_bytes": bdev.and_then(|it| used_bytes(target, &it)).unwrap_or(0),
    })
}

pub fn pools(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: Option<String> });
    let (records, _) = current(target);
    let mut chosen =
        name.map_or(Ok(Vec::from_iter(&records.pools)), |it| records.pool(&it).map(|it| vec![it]))?;
    chosen.sort_by_key(|it| &it.name);
    Ok(chosen.into_iter().map(|pool| describe_pool(target, pool)).collect())
}

pub fn disks(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: Option<String> });
    let (records, bindings) = current(target);
    let bindings: HashMap<_, _> = bindings.iter().map(|it| ((&it.disk, &it.bdev), it)).collect();
    let mut chosen = name
        .map_or(Ok(Vec::from_iter(&*records.disks)), |it| records.disk(&it).map(|it| vec![it]))?;
    chosen.sort_by_key(|it| &it.name);
    let calls = OnceCell::new();
    let describe = |disk: &Disk| {
        let pool = records.pool_by_id(disk.pool);
        match bindings.get(&(&disk.name, &disk.bdev)) {
            Some(binding) => describe_disk(target, disk, pool, binding, &calls),
            None => describe_disk(target, disk, pool, &Binding::while_changed(disk), &calls),
        }
    };
    Ok(chosen.into_iter().map(describe).collect())
}

pub fn snapshots(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {});
    let (records, _) = current(target);
    // The disks are reversed, so that the first of several on one volume stays in the map.
    let disks: HashMap<_, _> = records.disks.iter().rev().map(|it| (it.data_bdev(), it)).collect();
    let describe = |snapshot: &Snapshot| {
        let disk = snapshot.origin.and_then(|it| disks.get(&*it.to_string()).copied());
        describe_snapshot(target, &records, snapshot, disk)
    };
    Ok(records.snapshots.iter().map(describe).collect())
}
