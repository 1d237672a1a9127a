//! Makes, takes down and removes the controllers of disks, as steps of a change.

use super::change::Change;
use super::names::check_name;
use super::step::{call, replay};
use crate::bindings::{self, Binding};
use crate::errors::{busy, exists, invalid};
use crate::records::{DETACH_NVME, Disk, LockKey, Share, Work, share_controller_for};
use crate::resource::{Call, Subject};
use crate::target::Target;
use rpc::Error;
use serde::Deserialize;
use serde_json::{Value, json};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use uuid::Uuid;

const DELETE: &str = "vhost_delete_controller";
pub const CREATE_SCSI: &str = "vhost_create_scsi_controller";
pub const ADD_TARGET: &str = "vhost_scsi_controller_add_target";
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Bus {
    #[default]
    Blk,
    Scsi,
}

/// How a new disk is served.
pub struct FrontEndOptions {
    pub bus: Bus,
    pub serial: Option<String>,
    pub readonly: bool,
    pub packed: bool,
    /// The reactors that may serve it.
    pub cpumask: Option<String>,
}

impl FrontEndOptions {
    /// The controller would refuse a bad serial too, but only after the slow steps.
    pub fn check(&self) -> Result<(), Error> {
        self.serial.iter().try_for_each(|serial| vhost::check_serial(serial)).map_err(invalid)
    }
}

/// Begins the change that makes a disk, if its name is valid and free.
pub fn begin_new<'a>(
    target: &'a Arc<Target>,
    name: &str,
    other: Option<LockKey>,
) -> Result<Change<'a>, Error> {
    check_name("disk", name)?;
    rpc::open_files::check_headroom()?;
    let mut change =
        Change::begin(target, [LockKey::Disk(name.into())].into_iter().chain(other).collect())?;
    if target.records().disk(name).is_ok() || target.controllers.get(name).is_ok() {
        return Err(exists(format!("a disk named {name} exists already; choose another name")));
    }
    change.add_undo_record(LockKey::Disk(name.into()), Work::Socket(name.into()));
    Ok(change)
}

/// Begins a change to a disk. It also locks the controller that serves the disk, and the
/// controller `other`.
pub fn begin<'a>(
    target: &'a Arc<Target>,
    name: &str,
    other: Option<&str>,
) -> Result<(Change<'a>, Disk, Binding), Error> {
    let mut controller = name.to_owned();
    loop {
        let names = [name, &controller].into_iter().chain(other);
        let change = Change::begin(target, names.map(|it| LockKey::Disk(it.into())).collect())?;
        // Another disk's change may have this one's controller down for a moment.
        let settled = target.before_images.lock_when_controllers_settle();
        let disk = target.records().disk(name)?.clone();
        let binding = bindings::of(target, &disk)?;
        drop(settled);
        if binding.controller == controller {
            return Ok((change, disk, binding));
        }
        // The disk is on another controller than the one that was locked, so it begins again.
        controller = binding.controller;
    }
}

pub fn check_unused(binding: &Binding) -> Result<(), Error> {
    match binding.is_connected() {
        false => Ok(()),
        true => Err(in_use(&binding.disk)),
    }
}

fn in_use(disk: &str) -> Error {
    busy(format!(
        "a running guest uses disk {disk}; run `penstock disk detach {disk} DOMAIN` first"
    ))
}

/// Refuses a disk whose own controller serves other disks too.
pub fn check_alone(target: &Target, disk: &Disk) -> Result<(), Error> {
    let others =
        bindings::on_controller(target, &disk.name).into_iter().filter(|it| !it.is_of(disk));
    let names: Vec<_> =
        others.map(|it| if it.disk == disk.name { it.bdev } else { it.disk }).collect();
    if names.is_empty() {
        return Ok(());
    }
    let (name, others) = (&disk.name, names.join(", "));
    Err(busy(format!(
        "the controller of disk {name} also serves {others}; detach or delete those first"
    )))
}

/// Makes a controller. Undoing the change deletes it, even if a VM has connected meanwhile.
pub fn create(change: &mut Change<'_>, method: &str, params: Value) -> Result<(), Error> {
    let (target, name) = (change.target, params["ctrlr"].as_str().unwrap_or_default().to_owned());
    change.call(method, params)?;
    change.on_undo(move || {
        target.controllers.get(&name)?.stop(true).map_err(invalid)?;
        call(target, DELETE, json!({"ctrlr": name})).map(drop)
    });
    Ok(())
}

/// The name, or the start of a long one with a hash of all of it, so that no two disks get the
/// same.
fn default_serial(name: &str) -> String {
    if name.len() <= vhost::MAX_SERIAL_BYTES {
        return name.into();
    }
    let hash = Uuid::new_v5(&Uuid::NAMESPACE_OID, name.as_bytes()).as_fields().0;
    format!("{name:.11}-{hash:08x}")
}

/// Serves a new disk on a controller of its own.
pub fn serve(change: &mut Change<'_>, disk: &Disk, front: FrontEndOptions) -> Result<(), Error> {
    // The undo record for its socket may not be saved yet.
    change.save()?;
    let Disk { name, bdev, .. } = disk;
    let FrontEndOptions { bus, serial, readonly, packed, cpumask } = front;
    let serial = serial.unwrap_or_else(|| default_serial(name));
    let mut params = json!({"ctrlr": name, "serial": serial, "readonly": readonly});
    if bus == Bus::Blk {
        (params["dev_name"], params["packed_ring"]) = (json!(bdev), json!(packed));
        params["cpumask"] = json!(cpumask);
        return create(change, "vhost_create_blk_controller", params);
    }
    create(change, CREATE_SCSI, json!({"ctrlr": name, "packed_ring": packed, "cpumask": cpumask}))?;
    (params["bdev_name"], params["scsi_target_num"]) = (json!(bdev), json!(0));
    change.call(ADD_TARGET, params).map(drop)
}

/// Waits until a removed controller's claim on a bdev is gone. A list or a save that was reading
/// the controller at that moment keeps the claim for a little longer.
fn await_release(target: &Target, controller: &str, bdev: &str) {
    let (holder, bdev) = (format!("{controller:?}"), target.bdevs.get(bdev).ok());
    let is_released =
        || bdev.iter().flat_map(|it| it.holders()).all(|(it, _)| !it.ends_with(&holder));
    target.wait_until(Some(TIMEOUT), is_released);
}

/// Takes a SCSI disk off its controller. Returns the parameters that put it there.
pub fn remove_target(change: &mut Change<'_>, binding: &Binding) -> Result<Value, Error> {
    let at = json!({"ctrlr": binding.controller, "scsi_target_num": binding.scsi_target});
    let calls = change.record_before_image(Subject::Controller(binding.controller.clone()))?;
    let added = calls.into_iter().find(|(_, it)| it["scsi_target_num"] == at["scsi_target_num"]);
    change.call("vhost_scsi_controller_remove_target", at)?;
    let params = added.map(|(_, params)| params).unwrap_or_default();
    change.call_on_undo(ADD_TARGET, params.clone());
    await_release(change.target, &binding.controller, &binding.bdev);
    Ok(params)
}

/// Ends all serving of a disk: its binding, its own controller and its share, live or pending.
pub fn remove(change: &mut Change<'_>, disk: &Disk, binding: &Binding) -> Result<(), Error> {
    let (target, name) = (change.target, &disk.name);
    if binding.served.is_err() {
        change.forget_binding(binding);
    } else if binding.controller != *name {
        remove_target(change, binding)?;
    }
    change.forget(Subject::Controller(name.clone()));
    change.forget(Subject::Limit(disk.bdev.clone()));
    change.forget(Subject::Limit(disk.data_bdev().into()));
    let calls = change.record_before_image(Subject::Controller(name.clone()))?;
    if let Ok(controller) = target.controllers.get(name) {
        target.controllers.remove(&controller).map_err(|_| in_use(name))?;
        change.on_undo(move || replay(target, &calls));
        await_release(target, name, &disk.bdev);
    }
    disk.share.iter().try_for_each(|share| remove_share(change, share, name))
}

/// Deletes a shared disk's subsystem and the NVMe controller that reaches it, live or pending.
pub fn remove_share(change: &mut Change<'_>, share: &Share, disk: &str) -> Result<(), Error> {
    let (target, controller) = (change.target, share_controller_for(disk));
    for (subject, method, params) in [
        (Subject::Device(controller.clone()), DETACH_NVME, json!({"name": controller})),
        (Subject::Subsystem(share.nqn.clone()), "nvmf_delete_subsystem", json!({"nqn": share.nqn})),
    ] {
        let calls = change.record_before_image(subject.clone())?;
        if !calls.is_empty() {
            change.call(method, params)?;
            change.on_undo(move || replay(target, &calls));
        }
        change.forget(subject);
    }
    Ok(())
}

/// A controller that is deleted for one step of a change, while its socket stays open.
pub struct TakenDown {
    name: String,
    listener: Arc<OwnedFd>,
    pub calls: Vec<Call>,
}

fn keep_listener(target: &Target, name: &str, listener: &OwnedFd) -> Result<(), Error> {
    target.controllers.keep_listener(name, listener.try_clone().map_err(invalid)?.into());
    Ok(())
}

/// Has an idle controller let go of its bdevs. A VM that connects waits until the change ends.
pub fn take_down(change: &mut Change<'_>, binding: &Binding) -> Result<TakenDown, Error> {
    check_unused(binding)?;
    let (target, name, controller) =
        (change.target, binding.controller.clone(), binding.served.clone()?);
    let calls = change.record_before_image(Subject::Controller(name.clone()))?;
    change.suspended.push(name.clone());
    let description = controller.describe(TIMEOUT).map_err(busy)?;
    if !description.session.is_empty() {
        return Err(in_use(&binding.disk));
    }
    vhost::suspend(std::slice::from_ref(&controller), TIMEOUT).map_err(busy)?;
    let listener = Arc::new(description.listener);
    target.controllers.remove(&controller).map_err(invalid)?;
    let before = TakenDown { name: name.clone(), listener: listener.clone(), calls: calls.clone() };
    change.on_undo(move || {
        keep_listener(target, &before.name, &before.listener)?;
        replay(target, &before.calls)
    });
    await_release(target, &name, &binding.bdev);
    Ok(TakenDown { name, listener, calls })
}

impl TakenDown {
    /// Has the controller serve `new` where it served `old`.
    pub fn swap_bdev(&mut self, old: &str, new: &str) {
        for (_, params) in &mut self.calls {
            for key in ["dev_name", "bdev_name"] {
                if params.get(key).is_some_and(|it| it == old) {
                    params[key] = new.into();
                }
            }
        }
    }

    pub fn bring_up(self, change: &mut Change<'_>) -> Result<(), Error> {
        keep_listener(change.target, &self.name, &self.listener)?;
        let ((method, params), rest) = self.calls.split_first().expect("a call makes it");
        create(change, method, params.clone())?;
        replay(change.target, rest)
    }
}
