//! Says where each disk is served: on which controller, and as which target of a SCSI one.
//!
//! Bindings are not stored. They are read from the controllers and from the pending calls.

use crate::errors::{busy, not_found};
use crate::records::Disk;
use crate::target::{PendingCall, Target};
use rpc::Error;
use std::sync::Arc;
use vhost::{Controller, Disks};

/// A disk as a controller serves it, or as a pending call would have one serve it.
pub struct Binding {
    /// The disk's name, which is a SCSI target's label, or else its controller's name.
    pub disk: String,
    pub bdev: String,
    pub controller: String,
    pub scsi_target: Option<usize>,
    pub readonly: bool,
    pub serial: String,
    /// The controller, or the error of the pending call.
    pub served: Result<Arc<Controller>, Error>,
}

fn served_by(controller: Arc<Controller>) -> Vec<Binding> {
    let numbered = match controller.disks() {
        None => Vec::new(),
        Some(Disks::Blk(disk)) => vec![(None, disk)],
        Some(Disks::Scsi(targets)) => targets
            .into_iter()
            .enumerate()
            .filter_map(|(at, disk)| Some((Some(at), disk?)))
            .collect(),
    };
    let binding = |(scsi_target, disk): (_, Arc<vhost::Disk>)| Binding {
        disk: disk.label().unwrap_or(controller.name()).into(),
        bdev: disk.bdev().name().into(),
        controller: controller.name().into(),
        scsi_target,
        readonly: disk.read_only(),
        serial: disk.serial(),
        served: Ok(controller.clone()),
    };
    numbered.into_iter().map(binding).collect()
}

fn pending(PendingCall { call, error }: PendingCall) -> Option<Binding> {
    let params = call.params;
    let text = |key: &str| params[key].as_str().map(str::to_owned);
    let (controller, bdev) = (text("ctrlr")?, text("dev_name").or_else(|| text("bdev_name"))?);
    Some(Binding {
        disk: text("label").unwrap_or_else(|| controller.clone()),
        serial: text("serial").unwrap_or_default(),
        scsi_target: params["scsi_target_num"].as_u64().map(|number| number as usize),
        readonly: params["readonly"] == true,
        bdev,
        controller,
        served: Err(error),
    })
}

fn served_or_pending(target: &Target, controllers: Vec<Arc<Controller>>) -> Vec<Binding> {
    let served = controllers.into_iter().flat_map(served_by);
    served.chain(target.pending.list().into_iter().filter_map(pending)).collect()
}

pub fn all(target: &Target) -> Vec<Binding> {
    served_or_pending(target, target.controllers.list())
}

pub fn on_controller(target: &Target, name: &str) -> Vec<Binding> {
    let mut bindings = served_or_pending(target, Vec::from_iter(target.controllers.get(name)));
    bindings.retain(|it| it.controller == name);
    bindings
}

impl Binding {
    /// Stands in for the binding of a disk whose controller a slow change has taken down.
    pub fn while_changed(disk: &Disk) -> Self {
        Self {
            disk: disk.name.clone(),
            bdev: disk.bdev.clone(),
            controller: disk.name.clone(),
            scsi_target: None,
            readonly: false,
            serial: String::new(),
            served: Err(busy("a change to it is under way")),
        }
    }

    pub fn is_of(&self, disk: &Disk) -> bool {
        self.disk == disk.name && self.bdev == disk.bdev
    }

    pub fn is_connected(&self) -> bool {
        self.served.as_ref().is_ok_and(|controller| controller.status().connected)
    }
}

pub fn of(target: &Target, disk: &Disk) -> Result<Binding, Error> {
    let controllers = target.bdevs.get(&disk.bdev).map(|it| target.controllers.that_may_serve(&it));
    let find = |bindings: Vec<Binding>| bindings.into_iter().find(|it| it.is_of(disk));
    let found = find(served_or_pending(target, controllers.unwrap_or_default()));
    found.ok_or_else(|| not_found(format!("the controller of disk {} has been deleted", disk.name)))
}
