//! The methods that make, change and delete a pool.

use super::change::Change;
use super::devices::{self, Backend, DriveAddress};
use super::names::check_name;
use super::step::call;
use super::{diagnosis, listing, serving};
use crate::bindings;
use crate::errors::{bdev_error, busy, exists, invalid, lvol_error};
use crate::methods::lvols::EXAMINE;
use crate::params::params;
use crate::records::{Cleanup, Device, LockKey, Pool, Records, SpaceSettings, Work};
use crate::resource::Subject;
use crate::target::{Reply, Target};
use bdev::{Bdev, Blocking};
use rpc::Error;
use serde::Deserialize;
use serde_json::{Value, json};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use uuid::Uuid;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewPool {
    name: String,
    cluster_bytes: Option<u64>,
    #[serde(default)]
    force: bool,
    owner: Option<String>,
    path: Option<PathBuf>,
    size_bytes: Option<u64>,
    backend: Option<Backend>,
    block_size: Option<u32>,
    nvme: Option<DriveAddress>,
    namespace: Option<u32>,
    bdev: Option<String>,
}

impl NewPool {
    /// Checks the parameters, and returns the key that locks the device.
    fn check(&self) -> Result<LockKey, Error> {
        let refuse = |text: &str| Err(invalid(format!("pool {}: {text}", self.name)));
        check_name("pool", &self.name)?;
        devices::check_block_size(self.block_size)?;
        if self.cluster_bytes.is_some_and(|bytes| !bytes.is_power_of_two()) {
            return refuse("--cluster-size must be a power of two, such as 1MiB");
        }
        if !self.backend.unwrap_or_default().is_on_file() {
            return refuse("its backend must be aio or uring");
        }
        let is_for_path =
            self.size_bytes.is_some() || self.backend.is_some() || self.block_size.is_some();
        match (&self.path, &self.nvme, &self.bdev, self.namespace) {
            (Some(path), None, None, None) => devices::lock_key_of(path),
            // One lock for all drives, since a new one takes the first free name.
            (None, Some(_), None, _) if !is_for_path => Ok(LockKey::Device("nvme".into())),
            (None, None, Some(bdev), None) if !is_for_path => Ok(LockKey::Device(bdev.clone())),
            _ => {
                refuse("give one of path, nvme and bdev, with only the parameters that go with it")
            }
        }
    }

    fn make_bdev(&self, change: &mut Change<'_>, path: &Path) -> Result<Device, Error> {
        let found = devices::find_or_make_file(change, path, self.size_bytes)?;
        let is_device = found
            .and_then(|it| it.metadata().ok())
            .is_some_and(|it| it.file_type().is_block_device());
        // The usual name may be taken, since a pool that was renamed keeps its bdev's name.
        let calls = change.target.live_and_pending_calls();
        let numbered = (2..).map(|number| format!("pool-{}-{number}", self.name));
        let mut names = [format!("pool-{}", self.name)].into_iter().chain(numbered);
        let name = names.find(|name| calls.iter().all(|it| it.params["name"] != **name));
        let block_size = self.block_size.or((!is_device).then_some(512));
        let params = json!({"name": name, "filename": path, "block_size": block_size});
        devices::make(change, self.backend.unwrap_or_default().create_method(), params)
    }
}

/// Refuses to format over data. A drive often holds worthless remains, so only a known signature
/// counts there. A file is refused if it starts with anything but zeroes.
fn check_holds_no_data(
    target: &Target,
    bdev: &Arc<Bdev>,
    path: Option<&Path>,
) -> Result<(), Error> {
    let mut found = target.stores.signature(bdev).map_err(lvol_error)?;
    if found.is_none() && path.is_some_and(Path::is_file) {
        // This stops short of a store's owner record, which an interrupted format may have left.
        let mut start = vec![0; bdev.size_bytes().min(32 << 10) as usize];
        let read = Blocking::open(bdev, target.reactor()).and_then(|mut it| it.read(0, &mut start));
        read.map_err(bdev_error)?;
        found = start.iter().any(|&byte| byte != 0).then_some("of an unknown kind");
    }
    let Some(found) = found else { return Ok(()) };
    let place = path.map_or(bdev.name().into(), |path| format!("{path:?}"));
    let to_keep = match found.contains("Penstock") {
        true => {
            "to use that pool again, make a bdev of it and run `penstock pool open --bdev`; otherwise "
        }
        false => "",
    };
    Err(invalid(format!(
        "{place} holds data ({found}) that a new pool would overwrite; {to_keep}choose another, or \
         pass --force"
    )))
}

pub fn create(target: &Arc<Target>, params: Value) -> Reply {
    let new: NewPool = rpc::decode(params)?;
    let (key, name) = (new.check()?, &new.name);
    let mut change = Change::begin(target, vec![LockKey::Pool(name.clone()), key.clone()])?;
    if target.records().pool(name).is_ok() {
        return Err(exists(format!("a pool named {name} exists already; choose another name")));
    }
    let is_new_file = new.path.as_ref().is_some_and(|path| !path.exists());
    let (bdev, device) = match (&new.path, &new.nvme) {
        (Some(path), _) => {
            new.make_bdev(&mut change, path).map(|it| (it.name.clone(), Some(it)))?
        }
        (_, Some(address)) => devices::find_namespace(&mut change, address, new.namespace)?,
        _ => (new.bdev.clone().unwrap_or_default(), None),
    };
    let bdev = target.bdevs.get(&bdev).map_err(bdev_error)?;
    if !new.force {
        check_holds_no_data(target, &bdev, new.path.as_deref())?;
    }

    let (bdev, temporary_name) = (bdev.name().to_owned(), format!("new-{}", Uuid::new_v4()));
    change.record_before_image(Subject::Device(bdev.clone()))?;
    let create_call =
        |it: &Device| target.calls_of(&Subject::Device(it.name.clone())).into_iter().next();
    let work = Work::Store {
        bdev: bdev.clone(),
        name_or_uuid: temporary_name.clone(),
        // A new file is removed whole, so its store need not be reached to be erased.
        call: device.as_ref().filter(|_| !is_new_file).and_then(create_call),
    };
    let undo_record = change.save_undo_record(key, work)?;
    let params = json!({"bdev_name": bdev, "lvs_name": temporary_name, "cluster_sz": new.cluster_bytes, "force": new.force});
    call(target, "bdev_lvol_create_lvstore", params)?;
    let uuid = target.stores.get(&temporary_name).map_err(lvol_error)?.uuid();
    change.update_undo_record(undo_record, |work| work.set_uuid(uuid))?;
    call(
        target,
        "bdev_lvol_rename_lvstore",
        json!({"old_name": temporary_name, "new_name": name}),
    )?;
    let pool = Pool {
        id: Uuid::new_v4(),
        name: name.clone(),
        uuid: Some(uuid),
        bdev,
        devices: Vec::from_iter(device),
        owner: new.owner,
        ..Pool::default()
    };
    change.commit(|records| records.pools.push(pool.clone()))?;
    Ok(listing::describe_pool(target, &pool))
}

pub fn set(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {
        name: String,
        warn_percent: Option<u8>,
        critical_percent: Option<u8>,
        full_wait_s: Option<u32>,
    });
    let change = Change::begin(target, vec![LockKey::Pool(name.clone())])?;
    let mut pool = target.records().pool(&name)?.clone();
    let space = &mut pool.space;
    space.warn_percent = warn_percent.unwrap_or(space.warn_percent);
    space.critical_percent = critical_percent.unwrap_or(space.critical_percent);
    space.full_wait_s = full_wait_s.unwrap_or(space.full_wait_s);
    let SpaceSettings { warn_percent: warn, critical_percent: critical, .. } = *space;
    if !(1..=critical).contains(&warn) || critical > 100 {
        return Err(invalid(format!(
            "pool {name} would warn at {warn}% and be critical at {critical}%; give both from 1 to \
             100, and the warning no higher than the other"
        )));
    }
    change.commit(|records| {
        records.pools.iter_mut().filter(|it| it.id == pool.id).for_each(|it| it.space = pool.space)
    })?;
    Ok(listing::describe_pool(target, &pool))
}

/// Removes the disks of a pool that is down or has failed, and closes its store without erasing it.
fn forget(change: &mut Change<'_>, records: &Records, pool: &Pool) -> Result<(), Error> {
    let target = change.target;
    let disks = records.disks.iter().filter(|it| it.pool == Some(pool.id));
    let mut bound: Vec<_> = disks
        .map(|it| bindings::of(target, it).map(|binding| (it, binding)))
        .collect::<Result<_, _>>()?;
    // Disks on another disk's controller go first, so that that one can then be deleted.
    bound.sort_by_key(|(disk, binding)| binding.controller == disk.name);
    for (disk, binding) in &bound {
        serving::check_unused(binding)?;
        serving::check_alone(target, disk)?;
        serving::remove(change, disk, binding)?;
    }
    change.forget(Subject::Device(pool.bdev.clone()));
    change.forget(Subject::Limit(pool.uuid.unwrap_or_default().to_string()));
    if let Some(store) = target.store_of_pool(pool) {
        change.record_before_image(Subject::Device(pool.bdev.clone()))?;
        target.stores.close(&store, false).map_err(lvol_error)?;
        change.call_on_undo(EXAMINE, json!({"name": pool.bdev}));
    }
    Ok(())
}

pub fn delete(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String, #[serde(default)] force: bool });
    // A pool that is down must not come up half way through.
    let known = target.records().pool(&name).ok().cloned().filter(|_| force);
    let _no_retry =
        known.map(|it| devices::pause_retries(target, &it.bdev, &it.devices)).transpose()?;
    let mut change = Change::begin(target, vec![LockKey::Pool(name.clone())])?;
    let records = target.records().clone();
    let pool = records.pool(&name)?;
    let mut work = Vec::new();
    match target.store_of_pool(pool) {
        Some(store) if store.fault().is_none() => {
            if let Some(first) = store.listings().first() {
                return Err(busy(format!(
                    "pool {name} still holds volumes, such as {}; delete its disks and snapshots first",
                    first.info.name
                )));
            }
            let name_or_uuid = store.uuid().to_string();
            work.push(Work::Store { bdev: pool.bdev.clone(), name_or_uuid, call: None });
        }
        _ if force => forget(&mut change, &records, pool)?,
        store => {
            let (state, reason) = match store.and_then(|it| it.fault()) {
                Some(fault) => ("has failed", fault),
                None => ("is down", diagnosis::why_pool_is_down(target, pool)),
            };
            return Err(busy(format!(
                "pool {name} {state}: {reason}. Pass --force to forget it and its disks, which \
                 writes nothing to it"
            )));
        }
    }
    for device in &pool.devices {
        change.forget(Subject::Device(device.name.clone()));
        work.push(Work::Device(device.clone()));
    }
    change.commit(|records| {
        records.pools.retain(|it| it.id != pool.id);
        records.disks.retain(|it| it.pool != Some(pool.id));
        records
            .cleanups
            .extend(work.into_iter().map(|it| Cleanup::new(LockKey::Pool(name.clone()), it)));
    })?;
    Ok(true.into())
}
