//! Methods for lvol stores and their volumes.

use super::bdevs::check_not_split;
use crate::errors::{bdev_error, lvol_error};
use crate::params::params;
use crate::resource::{Resource, Subject};
use crate::target::{Footprint, Method, Reply, Target};
use lvol_bdev::{ClearMethod, Options, Space, StoreHandle, Unshare, VolumeHandle};
use rpc::Error;
use serde_json::{Value, json};
use std::sync::Arc;
use uuid::Uuid;

pub const EXAMINE: &str = "bdev_examine";

pub const METHODS: &[Method] = &[
    Method::change(EXAMINE, examine).subject(Subject::Device, "name").on_base("name").declares(
        |it| it.provides(Resource::StoreOnBdev, "name").provides(Resource::Store, "uuid"),
    ),
    Method::change("penstock_lvol_take_over", take_over),
    Method::change("bdev_lvol_create_lvstore", create_store)
        .alias("construct_lvol_store")
        .ignores(&["md_page_size"]),
    Method::change("bdev_lvol_delete_lvstore", delete_store).alias("destroy_lvol_store"),
    Method::change("bdev_lvol_rename_lvstore", rename_store).alias("rename_lvol_store"),
    Method::change("bdev_lvol_grow_lvstore", grow_store),
    Method::query("bdev_lvol_get_lvstores", list_stores).alias("get_lvol_stores"),
    Method::change("bdev_lvol_create", create)
        .alias("construct_lvol_bdev")
        .alters(Footprint::Nothing)
        .ignores(&["md_page_size"]),
    Method::change("bdev_lvol_snapshot", snapshot)
        .alias("snapshot_lvol_bdev")
        .alters(Footprint::Nothing),
    Method::change("bdev_lvol_clone", clone).alias("clone_lvol_bdev").alters(Footprint::Nothing),
    Method::change("bdev_lvol_clone_bdev", clone_bdev).alters(Footprint::Nothing),
    Method::change("bdev_lvol_rename", rename).alias("rename_lvol_bdev"),
    Method::change("bdev_lvol_resize", resize).alias("resize_lvol_bdev").alters(Footprint::Nothing),
    Method::change("bdev_lvol_set_read_only", |target, params| {
        on_volume(target, params, VolumeHandle::set_read_only)
    })
    .alias("set_read_only_lvol_bdev"),
    Method::change("bdev_lvol_inflate", |target, params| {
        on_volume(target, params, |it| it.unshare(Unshare::Inflate))
    })
    .alias("inflate_lvol_bdev")
    .alters(Footprint::Nothing),
    Method::change("bdev_lvol_decouple_parent", |target, params| {
        on_volume(target, params, |it| it.unshare(Unshare::DecoupleParent))
    })
    .alias("decouple_parent_lvol_bdev"),
    Method::change("bdev_lvol_delete", |target, params| {
        on_volume(target, params, VolumeHandle::delete)
    })
    .alias("destroy_lvol_bdev")
    .alters(Footprint::DeletedBdev),
    Method::query("bdev_lvol_get_lvols", list),
    Method::change("penstock_lvol_rollback", roll_back).alters(Footprint::Nothing),
    Method::query("penstock_lvol_check", check),
    Method::query("penstock_bdev_get_signature", signature),
];

fn reply<T: serde::Serialize>(result: Result<T, lvol_bdev::Error>) -> Reply {
    // A method of SPDK's that has no result returns true.
    result
        .map(|value| json!(value))
        .map(|value| if value.is_null() { true.into() } else { value })
        .map_err(lvol_error)
}

fn store(
    target: &Target,
    uuid: Option<String>,
    name: Option<String>,
) -> Result<Arc<StoreHandle>, Error> {
    let name = uuid
        .xor(name)
        .ok_or_else(|| Error::invalid_params("give either the store's UUID or lvs_name"))?;
    target.stores.get(&name).map_err(lvol_error)
}

/// The named store, or all if none is named.
fn stores(
    target: &Target,
    uuid: Option<String>,
    name: Option<String>,
) -> Result<Vec<Arc<StoreHandle>>, Error> {
    if uuid.is_none() && name.is_none() {
        Ok(target.stores.list())
    } else {
        Ok(vec![store(target, uuid, name)?])
    }
}

/// SPDK 19.x gave `size` in bytes.
fn size_bytes(size_in_mib: Option<u64>, size: Option<u64>) -> Result<u64, Error> {
    let bytes = size_in_mib.map(|mib| mib.saturating_mul(1 << 20)).xor(size);
    bytes.ok_or_else(|| Error::invalid_params("give the size once, as size_in_mib"))
}

fn examine(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String, uuid: Option<Uuid> });
    reply(target.stores.open_expecting(&target.bdevs.get(&name).map_err(bdev_error)?, uuid))
}

fn take_over(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { bdev_name: String, uuid: Option<Uuid> });
    let bdev = target.bdevs.get(&bdev_name).map_err(bdev_error)?;
    Ok(json!({"fenced": target.stores.take_over(&bdev, uuid).map_err(lvol_error)?}))
}

/// SPDK takes the names in any case.
fn parse_clear_method(name: Option<String>) -> Result<Option<ClearMethod>, Error> {
    let Some(name) = name else { return Ok(None) };
    match name.to_ascii_lowercase().as_str() {
        "none" => Ok(Some(ClearMethod::None)),
        "unmap" => Ok(Some(ClearMethod::Unmap)),
        "write_zeroes" => Ok(Some(ClearMethod::WriteZeroes)),
        _ => Err(Error::invalid_params(format!(
            "{name:?} is not a clear_method; use none, unmap or write_zeroes"
        ))),
    }
}

fn create_store(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {
        bdev_name: String,
        lvs_name: String,
        cluster_sz: Option<u64>,
        num_md_pages_per_cluster_ratio: Option<u32>,
        clear_method: Option<String>,
        #[serde(default)] force: bool,
    });
    let usual = Options::default();
    let options = Options {
        name: lvs_name,
        cluster_bytes: cluster_sz.filter(|&bytes| bytes != 0).unwrap_or(usual.cluster_bytes),
        metadata_percent: num_md_pages_per_cluster_ratio
            .filter(|&percent| percent != 0)
            .unwrap_or(usual.metadata_percent),
        clear_method: parse_clear_method(clear_method)?,
        ..usual
    };
    let bdev = target.bdevs.get(&bdev_name).map_err(bdev_error)?;
    reply(target.stores.create(&bdev, options, force).map(|store| store.uuid()))
}

fn delete_store(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { uuid: Option<String>, lvs_name: Option<String> });
    reply(target.stores.close(&store(target, uuid, lvs_name)?, true))
}

fn rename_store(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { old_name: String, new_name: String });
    reply(target.stores.get(&old_name).and_then(|store| target.stores.rename(&store, new_name)))
}

fn grow_store(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { uuid: Option<String>, lvs_name: Option<String> });
    reply(store(target, uuid, lvs_name)?.grow())
}

fn describe_store(
    mut identity: Value,
    block_bytes: u32,
    cluster_bytes: u64,
    space: Space,
) -> Value {
    identity["total_data_clusters"] = space.data_clusters.into();
    identity["free_clusters"] = space.free_clusters.into();
    identity["used_clusters"] = space.used_clusters.into();
    identity["block_size"] = block_bytes.into();
    identity["cluster_size"] = cluster_bytes.into();
    identity["metadata_bytes"] = space.metadata_bytes.into();
    identity["metadata_limit_bytes"] = space.metadata_limit_bytes.into();
    identity
}

fn list_stores(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { uuid: Option<String>, lvs_name: Option<String> });
    let describe = |store: &Arc<StoreHandle>| {
        let identity = json!({"uuid": store.uuid(), "name": store.name(), "base_bdev": store.device().name(), "fault": store.fault()});
        describe_store(
            identity,
            store.geometry().block_bytes(),
            store.geometry().cluster_bytes(),
            store.space(),
        )
    };
    Ok(stores(target, uuid, lvs_name)?.iter().map(describe).collect())
}

fn check(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { bdev_name: String });
    let report = target
        .stores
        .check(&target.bdevs.get(&bdev_name).map_err(bdev_error)?)
        .map_err(lvol_error)?;
    let volumes: Vec<_> = report.volumes.iter().map(|volume| &volume.name).collect();
    let identity = json!({"uuid": report.label.uuid, "name": report.name, "lvols": volumes, "notes": report.notes});
    Ok(describe_store(identity, report.label.block_bytes, report.label.cluster_bytes, report.space))
}

fn signature(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { bdev_name: String });
    let bdev = target.bdevs.get(&bdev_name).map_err(bdev_error)?;
    Ok(json!({"signature": target.stores.signature(&bdev).map_err(lvol_error)?}))
}

fn create(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {
        lvol_name: String,
        size_in_mib: Option<u64>,
        size: Option<u64>,
        uuid: Option<String>,
        lvs_name: Option<String>,
        clear_method: Option<String>,
        #[serde(default)] thin_provision: bool,
    });
    reply(store(target, uuid, lvs_name)?.create_volume_with(
        &lvol_name,
        size_bytes(size_in_mib, size)?,
        thin_provision,
        parse_clear_method(clear_method)?,
    ))
}

fn snapshot(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { lvol_name: String, snapshot_name: String });
    reply(target.stores.volume(&lvol_name).and_then(|volume| volume.snapshot(&snapshot_name)))
}

fn clone(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { snapshot_name: String, clone_name: String });
    reply(target.stores.volume(&snapshot_name).and_then(|volume| volume.clone_as(&clone_name)))
}

fn clone_bdev(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { bdev: String, lvs_name: String, clone_name: String });
    reply(target.stores.get(&lvs_name).and_then(|store| store.clone_external(&bdev, &clone_name)))
}

fn rename(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { old_name: String, new_name: String });
    reply(target.stores.volume(&old_name).and_then(|volume| volume.rename(new_name)))
}

fn resize(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String, size_in_mib: Option<u64>, size: Option<u64> });
    let size_bytes = size_bytes(size_in_mib, size)?;
    let volume = target.stores.volume(&name).map_err(lvol_error)?;
    // A clone whose outside bdev is missing has no bdev of its own.
    let bdev = target.bdevs.get(&volume.uuid().map_err(lvol_error)?.to_string()).ok();
    bdev.iter().try_for_each(|bdev| check_not_split(target, bdev))?;
    let resized = reply(volume.resize(size_bytes));
    bdev.iter().for_each(|bdev| target.announce_new_size(bdev));
    resized
}

fn roll_back(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { lvol_name: String, snapshot_name: String });
    let volume = |name| target.stores.volume(name);
    reply(volume(&lvol_name).and_then(|it| it.roll_back(&volume(&snapshot_name)?)))
}

fn on_volume(
    target: &Target,
    params: Value,
    change: fn(&VolumeHandle) -> Result<(), lvol_bdev::Error>,
) -> Reply {
    params!(params => { name: String });
    reply(target.stores.volume(&name).and_then(|volume| change(&volume)))
}

fn list(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { lvs_uuid: Option<String>, lvs_name: Option<String> });
    let mut volumes = Vec::new();
    for store in stores(target, lvs_uuid, lvs_name)? {
        let store_name = store.name();
        volumes.extend(store.listings().into_iter().map(|listing| {
            let info = listing.info;
            json!({
                "alias": format!("{store_name}/{}", info.name),
                "uuid": info.uuid,
                "name": info.name,
                "is_thin_provisioned": info.thin,
                "is_snapshot": info.snapshot,
                "is_clone": info.parent.is_some(),
                "is_esnap_clone": info.parent.is_none() && info.external.is_some(),
                "is_degraded": listing.is_degraded,
                "num_allocated_clusters": listing.allocated_clusters,
                "lvs": {"name": store_name, "uuid": store.uuid()},
                "size_bytes": u64::from(info.size_clusters) * store.geometry().cluster_bytes(),
                "base_snapshot": listing.parent_name,
                "external_snapshot_name": info.external.map(|external| external.uuid),
            })
        }));
    }
    Ok(volumes.into())
}
