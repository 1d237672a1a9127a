//! The method that makes a disk: on a new volume, a clone, a file, memory or an existing bdev.

use super::change::Change;
use super::devices::{self, Backend};
use super::listing;
use super::serving::{self, Bus, FrontEndOptions};
use super::step::device_made_by;
use super::volumes::{self, NewVolume};
use crate::errors::{bdev_error, busy, invalid, os_error};
use crate::records::{DETACH_NVME, Device, Disk, bdev_name_for};
use crate::resource::{Call, Subject};
use crate::target::{Reply, Target};
use lvol_bdev::signature;
use rpc::Error;
use serde::Deserialize;
use serde_json::{Value, json};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct GivenCall {
    method: String,
    params: Value,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewDisk {
    name: String,
    #[serde(default)]
    bus: Bus,
    serial: Option<String>,
    #[serde(default)]
    readonly: bool,
    #[serde(default)]
    packed: bool,
    cpumask: Option<String>,
    owner: Option<String>,
    pool: Option<String>,
    size_bytes: Option<u64>,
    thin: Option<bool>,
    external_bdev: Option<String>,
    snapshot: Option<String>,
    path: Option<PathBuf>,
    backend: Option<Backend>,
    block_size: Option<u32>,
    #[serde(default)]
    shared: bool,
    #[serde(default)]
    force: bool,
    bdev: Option<String>,
    #[serde(default)]
    calls: Vec<GivenCall>,
}

/// Each parameter that says where the data lives, with the others that it allows. If several are
/// given, the first in this list counts.
const SOURCES: [(&str, &[&str]); 6] = [
    ("external_bdev", &["pool"]),
    ("pool", &["size_bytes", "thin"]),
    ("snapshot", &[]),
    ("bdev", &["calls"]),
    ("path", &["size_bytes", "backend", "block_size", "shared", "force"]),
    ("backend", &["size_bytes", "block_size"]),
];

fn check_one_source(name: &str, params: &Value) -> Result<(), Error> {
    let is_given = |key: &str| !params[key].is_null() && (params[key] != false || key == "thin");
    let (source, allowed) = SOURCES.iter().find(|(key, _)| is_given(key)).ok_or_else(|| {
        invalid(format!("disk {name}: say where its data lives, with --path, --pool or --bdev"))
    })?;
    let all = SOURCES.iter().flat_map(|(key, others)| others.iter().chain([key]));
    match all.filter(|key| *key != source && !allowed.contains(key)).find(|key| is_given(key)) {
        Some(other) => {
            Err(invalid(format!("disk {name}: {other} does not go with {source}; leave it out")))
        }
        None => Ok(()),
    }
}

pub fn create(target: &Arc<Target>, params: Value) -> Reply {
    let new: NewDisk = rpc::decode(params.clone())?;
    check_one_source(&new.name, &params)?;
    let front = FrontEndOptions {
        bus: new.bus,
        serial: new.serial.clone(),
        readonly: new.readonly,
        packed: new.packed,
        cpumask: new.cpumask.clone(),
    };
    front.check()?;
    new.size_bytes.iter().try_for_each(|&size| volumes::check_size(&new.name, size))?;
    let path_key = new.path.as_deref().map(devices::lock_key_of).transpose()?;
    let mut change = serving::begin_new(target, &new.name, path_key)?;
    let mut disk = Disk { owner: new.owner.clone(), ..Disk::new(&new.name, "") };
    if new.pool.is_some() || new.snapshot.is_some() {
        disk.bdev = make_volume(&mut change, &new)?;
        disk.owns_volume = true;
    } else if let Some(bdev) = &new.bdev {
        disk.devices = make_devices(&mut change, &new.calls)?;
        let bdev = target.bdevs.get(bdev).map_err(bdev_error)?;
        if target.records().cleanups.iter().any(|it| it.removes("", bdev.uuid())) {
            return Err(busy(format!("{} is being deleted; choose another", bdev.name())));
        }
        disk.bdev = bdev.name().into();
    } else {
        let device = make_bdev(&mut change, &new)?;
        (disk.bdev, disk.devices) = (device.name.clone(), vec![device]);
    }
    serving::serve(&mut change, &disk, front)?;
    listing::commit_disk(change, disk)
}

fn make_volume(change: &mut Change<'_>, new: &NewDisk) -> Result<String, Error> {
    let (target, name) = (change.target, &new.name);
    let records = target.records();
    let snapshot = new.snapshot.as_ref().map(|it| records.snapshot(it).cloned()).transpose()?;
    let pool = match records.pool_by_id(snapshot.as_ref().map(|it| it.pool)) {
        Some(pool) => pool.clone(),
        None => records.pool(new.pool.as_deref().unwrap_or_default())?.clone(),
    };
    drop(records);
    let store = volumes::open_store(target, &pool)?;
    volumes::check_name_is_free(target, &store, name)?;
    let volume = match (snapshot, &new.external_bdev, new.size_bytes) {
        (Some(snapshot), ..) => NewVolume::make(change, &store, None, |name| {
            ("bdev_lvol_clone", json!({"snapshot_name": snapshot.id, "clone_name": name}))
        }),
        (_, Some(bdev), _) => NewVolume::make(change, &store, None, |name| {
            (
                "bdev_lvol_clone_bdev",
                json!({"bdev": bdev, "lvs_name": store.uuid(), "clone_name": name}),
            )
        }),
        (.., Some(size_bytes)) => {
            NewVolume::empty(change, &store, size_bytes, new.thin != Some(false))
        }
        _ => Err(invalid(format!("disk {name}: say how large it is, with --size"))),
    }?;
    Ok(volume.rename(change, &bdev_name_for(name))?.to_string())
}

/// Makes the devices of `calls` that do not exist yet. Returns those that the disk will own: the
/// new ones, and those that were made for another disk. Each is deleted with its last owner.
fn make_devices(change: &mut Change<'_>, calls: &[GivenCall]) -> Result<Vec<Device>, Error> {
    let (target, mut made, mut new_ones) = (change.target, Vec::new(), Vec::new());
    for GivenCall { method, params } in calls {
        let device = device_made_by(target, method, params)?;
        let present = target.calls_of(&Subject::Device(device.name.clone()));
        let is_same = |(found, its): &Call| match &*device.delete_method {
            // A remote drive is the same by any path.
            DETACH_NVME => {
                found == method && its["subnqn"] == params["subnqn"] && its["subnqn"].is_string()
            }
            _ => found == method && its == params,
        };
        if new_ones.contains(&device) {
            // It adds a path to the controller that an earlier call has attached.
            change.call(method, params.clone())?;
        } else if !present.iter().any(is_same) {
            new_ones.push(devices::make(change, method, params.clone())?);
            made.push(device);
        } else if !made.contains(&device)
            && target.records().disks.iter().any(|it| it.devices.contains(&device))
        {
            made.push(device);
        }
    }
    Ok(made)
}

fn make_bdev(change: &mut Change<'_>, new: &NewDisk) -> Result<Device, Error> {
    let NewDisk { name, path, size_bytes, shared, .. } = new;
    let (backend, block_bytes) = (new.backend.unwrap_or_default(), new.block_size.unwrap_or(512));
    let refuse = |text: &str| Err(invalid(format!("disk {name}: {text}")));
    devices::check_block_size(new.block_size)?;
    if size_bytes.is_some_and(|size| !size.is_multiple_of(block_bytes.into())) {
        return refuse(&format!("--size must be one or more whole {block_bytes} B blocks"));
    }
    if *shared && backend != Backend::Aio {
        return refuse("--shared needs --path and the aio backend");
    }
    let mut params = json!({"name": bdev_name_for(name), "block_size": block_bytes});
    match (backend.is_on_file(), path, size_bytes) {
        (true, Some(path), _) => {
            if let Some(file) =
                devices::find_or_make_file(change, path, *size_bytes)?.filter(|_| !new.force)
            {
                check_is_raw(path, &file)?;
            }
            (params["filename"], params["readonly"]) = (json!(path), new.readonly.into());
            params["shared"] = shared.then_some(true).into();
        }
        (false, None, Some(size_bytes)) => {
            params["num_blocks"] = (size_bytes / u64::from(block_bytes)).into()
        }
        (true, ..) => return refuse("say where its data lives, with --path, --pool or --bdev"),
        (false, ..) => return refuse("the null and malloc backends take --size and no --path"),
    }
    devices::make(change, backend.create_method(), params)
}

/// Refuses an image container or a pool, whose own tables a guest would write over.
fn check_is_raw(path: &Path, file: &File) -> Result<(), Error> {
    let mut start = [0; 512];
    file.read_at(&mut start, 0)
        .map_err(|cause| os_error(format!("cannot read {path:?}"), cause))?;
    let or_force = "If it is a raw disk on which a guest wrote that, pass --force";
    if let Some(format) = signature::image_format(&start) {
        return Err(invalid(format!(
            "{path:?} is a {format} image, and only a raw one can be served; copy it into a pool \
             with `penstock disk import`. {or_force}"
        )));
    }
    if signature::starts_store(&start) {
        return Err(invalid(format!(
            "{path:?} holds a pool, which a guest would destroy. {or_force}"
        )));
    }
    Ok(())
}
