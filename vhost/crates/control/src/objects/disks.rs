//! The methods that change and delete a disk.

use super::step::call;
use super::{devices, diagnosis, listing, serving, volumes};
use crate::errors::{busy, invalid, size_text};
use crate::params::params;
use crate::records::{Cleanup, Device, Disk, Domain, Work};
use crate::resource::Subject;
use crate::target::{Reply, Target};
use rpc::Error;
use serde_json::{Value, json};
use std::sync::Arc;

pub fn delete(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String, #[serde(default)] snapshots: bool, #[serde(default)] force: bool });
    // A disk that is down must not come up half way through.
    let known = target.records().disk(&name).ok().cloned().filter(|_| force);
    let _no_retry =
        known.map(|it| devices::pause_retries(target, &it.bdev, &it.devices)).transpose()?;
    let (mut change, disk, binding) = serving::begin(target, &name, None)?;
    // A shared disk that is down cannot be unshared, so it may be deleted as it is.
    if disk.share.is_some() && binding.served.is_ok() {
        return Err(busy(format!("disk {name} is shared; run `penstock disk unshare` first")));
    }
    serving::check_unused(&binding)?;
    serving::check_alone(target, &disk)?;
    if let Some(Domain { name: domain, .. }) = disk.domain.as_ref().filter(|_| !force) {
        return Err(busy(format!(
            "disk {name} is attached to domain {domain}; run `penstock disk detach {name} {domain}` \
             first, or pass --force"
        )));
    }
    if binding.served.is_err() && !force {
        let refusal = diagnosis::refusal_while_down(target, &disk);
        return Err(busy(format!("{refusal}. Pass --force to delete it all the same")));
    }
    let own: Vec<_> = target.records().snapshots_of(&disk).cloned().collect();
    if !own.is_empty() && !snapshots {
        let names = own.iter().map(|it| &*it.name).collect::<Vec<_>>().join(", ");
        return Err(busy(format!(
            "disk {name} has snapshots ({names}); delete them first, or pass --snapshots"
        )));
    }

    serving::remove(&mut change, &disk, &binding)?;
    let mut cleanups = Vec::new();
    let pool = target.records().pool_by_id(disk.pool).cloned();
    if let Some(pool) = &pool {
        if disk.owns_volume {
            cleanups.push(volumes::deletion(&change, pool, disk.data_bdev(), "its volume")?);
        }
        for snapshot in own.iter().rev() {
            cleanups.push(volumes::deletion(
                &change,
                pool,
                &snapshot.id.to_string(),
                &snapshot.name,
            )?);
        }
    }
    let is_needed = |device: &&Device| {
        target.records().disks.iter().any(|it| it.id != disk.id && it.devices.contains(device))
    };
    for device in disk.devices.iter().rev().filter(|it| !is_needed(it)) {
        change.forget(Subject::Device(device.name.clone()));
        cleanups.push(Cleanup::new(change.lock_key(), Work::Device(device.clone())));
    }
    change.commit(|records| {
        records.disks.retain(|it| it.id != disk.id);
        records.snapshots.retain(|it| own.iter().all(|own| own.id != it.id));
        records.cleanups.extend(cleanups);
    })?;
    Ok(json!({"erased": disk.owns_volume}))
}

pub fn resize(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {
        name: String,
        size_bytes: Option<u64>,
        add_bytes: Option<u64>,
        #[serde(default)] shrink: bool,
    });
    let (mut change, disk, binding) = serving::begin(target, &name, None)?;
    let (store, volume) = volumes::volume_of(target, &disk)?;
    let had_bytes = volume.size_bytes();
    let size_bytes = size_bytes.xor(add_bytes.map(|more| had_bytes.saturating_add(more)));
    let size_bytes = size_bytes.ok_or_else(|| invalid("give either size_bytes or add_bytes"))?;
    volumes::check_size(&name, size_bytes)?;
    let shrinks = size_bytes + store.geometry().cluster_bytes() <= had_bytes;
    if shrinks && !shrink {
        return Err(invalid(format!(
            "disk {name} is {}, and all past {} would be lost; shrink its file systems first, then \
             pass --shrink",
            size_text(had_bytes),
            size_text(size_bytes)
        )));
    }
    let down = shrinks.then(|| serving::take_down(&mut change, &binding)).transpose()?;
    call(target, "bdev_lvol_resize", json!({"name": disk.bdev, "size": size_bytes}))?;
    down.map(|it| it.bring_up(&mut change)).transpose()?;
    listing::finish_disk(change, &disk)
}

pub fn set_domain(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String, domain: Option<Domain>, #[serde(default)] replace: bool });
    let (change, disk, _) = serving::begin(target, &name, None)?;
    if let Some((old, new)) = disk.domain.as_ref().zip(domain.as_ref())
        && old.uuid != new.uuid
        && !replace
    {
        let old = &old.name;
        return Err(busy(format!(
            "disk {name} is attached to {old}; run `penstock disk detach {name} {old}` first"
        )));
    }
    listing::commit_disk(change, Disk { domain, ..disk })
}

/// Takes the parameters of `penstock_qos_set`, with the disk's name in place of a bdev's.
pub fn set_limit(target: &Arc<Target>, mut params: Value) -> Reply {
    let name =
        params["name"].as_str().ok_or_else(|| Error::invalid_params("give the disk's name"))?;
    let (mut change, disk, binding) = serving::begin(target, name, None)?;
    if binding.served.is_err() {
        return Err(diagnosis::refusal_while_down(target, &disk));
    }
    // A shared disk is served over the network, but its promise belongs where its drive is.
    let promise = params.as_object_mut().and_then(|it| it.remove("p99_us"));
    params["name"] = json!(disk.bdev);
    change.set_limit(params)?;
    if let Some(p99_us) = promise {
        change.set_limit(json!({"name": disk.data_bdev(), "p99_us": p99_us}))?;
    }
    change.commit(|_| ()).map(|()| true.into())
}

pub fn set_controller(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String, controller: String });
    let (mut change, disk, binding) = serving::begin(target, &name, Some(&controller))?;
    if binding.served.is_err() {
        return Err(diagnosis::refusal_while_down(target, &disk));
    }
    if binding.scsi_target.is_none() {
        return Err(invalid(format!(
            "disk {name} is on blk, and only a scsi disk can change its controller"
        )));
    }
    if binding.controller != controller {
        change.record_before_image(Subject::Controller(name.clone()))?;
        if controller == name && target.controllers.get(&name).is_err() {
            serving::create(&mut change, serving::CREATE_SCSI, json!({"ctrlr": name}))?;
        }
        target.controllers.get(&controller)?;
        let mut moved = serving::remove_target(&mut change, &binding)?;
        (moved["ctrlr"], moved["scsi_target_num"]) = (json!(controller), json!(-1));
        moved["label"] = (controller != name).then_some(name).into();
        let number = change.call(serving::ADD_TARGET, moved)?;
        let at = json!({"ctrlr": controller, "scsi_target_num": number});
        change.call_on_undo("vhost_scsi_controller_remove_target", at);
    }
    listing::commit_disk(change, disk)
}
