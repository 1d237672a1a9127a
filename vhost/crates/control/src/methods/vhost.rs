//! Methods for vhost controllers, and their part of the saved configuration.

use super::saved_call;
use super::scsi_state::{self, ScsiStateSaver};
use crate::params::params;
use crate::resource::{Call, Declaration, Resource, Subject};
use crate::target::{Footprint, Method, Reply, Target};
use rpc::Error;
use serde_json::{Value, json};
use std::sync::Arc;
use vhost::{Controller, Disk, Disks, Settings, SocketAccess, TargetOptions};

pub const METHODS: &[Method] = &[
    Method::change(CREATE_BLK, create_blk)
        .alias("construct_vhost_blk_controller")
        .runs_in_standby()
        .alters(Footprint::Subject)
        .subject(Subject::Controller, "ctrlr")
        .declares(|it| serves(it, "dev_name").provides(Resource::VhostController, "ctrlr")),
    Method::change(CREATE_SCSI, create_scsi)
        .alias("construct_vhost_scsi_controller")
        .runs_in_standby()
        .alters(Footprint::Subject)
        .subject(Subject::Controller, "ctrlr")
        .declares(|it| it.provides(Resource::VhostController, "ctrlr")),
    on_controller(Method::change(START_SCSI, start_scsi)),
    on_controller(Method::change(ADD_TARGET, add_target)).alias("add_vhost_scsi_lun").declares(
        |it| {
            let number = it.params["scsi_target_num"].as_u64();
            serves(it, "bdev_name")
                .after(Resource::ScsiState, "bdev_name")
                .provides(|controller| Resource::ScsiTarget { controller, number }, "ctrlr")
        },
    ),
    on_controller(Method::change("vhost_scsi_controller_remove_target", remove_target))
        .alias("remove_vhost_scsi_target"),
    on_controller(Method::change("vhost_delete_controller", delete))
        .alias("remove_vhost_controller"),
    Method::query("vhost_get_controllers", list).alias("get_vhost_controllers"),
    on_controller(Method::change(SET_ACCESS, set_access)),
    on_controller(Method::change(SET_COPYING, set_copying)),
    on_controller(Method::change(SET_PINNING, set_pinning)),
];

const fn on_controller(method: Method) -> Method {
    method
        .subject(Subject::Controller, "ctrlr")
        .alters(Footprint::Subject)
        .builds_on(Resource::VhostController, "ctrlr")
        .runs_in_standby()
}

/// The bdev's limit comes first, so that no guest is served without it.
fn serves<'a>(declaration: Declaration<'a>, bdev_param: &str) -> Declaration<'a> {
    declaration.needs(Resource::Bdev, bdev_param).after(Resource::Limit, bdev_param)
}

const CREATE_BLK: &str = "vhost_create_blk_controller";
const CREATE_SCSI: &str = "vhost_create_scsi_controller";
const START_SCSI: &str = "vhost_start_scsi_controller";
const ADD_TARGET: &str = "vhost_scsi_controller_add_target";
const SET_ACCESS: &str = "penstock_vhost_set_socket_access";
const SET_COPYING: &str = "penstock_vhost_set_copying";
const SET_PINNING: &str = "penstock_vhost_set_pinning";
const BLK_TRANSPORT: &str = "vhost_user_blk";

/// SPDK gives every failure of these methods the same code.
fn done(result: Result<(), vhost::Error>) -> Reply {
    result.map(|()| true.into()).map_err(Error::invalid_params)
}

/// Finds a controller for one of SPDK's methods, with SPDK's code if there is none.
fn find(target: &Target, name: &str) -> Result<Arc<Controller>, Error> {
    target.controllers.get(name).map_err(Error::invalid_params)
}

fn settings(
    target: &Arc<Target>,
    name: &str,
    cpumask: Option<String>,
    delay: bool,
    packed_ring: Option<bool>,
) -> Result<Settings, Error> {
    let cores = cpumask.map(|mask| mask.parse()).transpose().map_err(Error::invalid_params)?;
    let (socket_dir, reactors) = (target.socket_dir.clone(), target.reactors.clone());
    let access = *target.socket_access.lock().unwrap();
    let target = Arc::downgrade(target);
    let domain_of = move |disk: &str| {
        Some(target.upgrade()?.records().disk(disk).ok()?.domain.as_ref()?.uuid.to_string())
    };
    Ok(Settings {
        name: name.into(),
        socket_dir,
        access,
        reactors,
        cores,
        pinning: Arc::default(),
        domain_of: Arc::new(domain_of),
        delay,
        packed_ring: packed_ring == Some(true),
    })
}

fn create_blk(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {
        ctrlr: String,
        dev_name: String,
        cpumask: Option<String>,
        transport: Option<String>,
        serial: Option<String>,
        #[serde(default)] readonly: bool,
        packed_ring: Option<bool>,
    });
    if let Some(other) = transport.filter(|transport| transport != BLK_TRANSPORT) {
        return Err(Error::invalid_params(format!(
            "there is no transport {other:?}; use {BLK_TRANSPORT}"
        )));
    }
    let disk = || Disk::claim(&target.bdevs.get(&dev_name)?, &ctrlr, readonly, serial, None);
    let settings = settings(target, &ctrlr, cpumask, false, packed_ring)?;
    target.controllers.add(settings, || disk().map(Disks::Blk)).map(|()| true.into())
}

fn create_scsi(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {
        ctrlr: String,
        cpumask: Option<String>,
        #[serde(default)] delay: bool,
        packed_ring: Option<bool>,
    });
    let settings = settings(target, &ctrlr, cpumask, delay, packed_ring)?;
    target.controllers.add(settings, || Ok(Disks::Scsi(Default::default()))).map(|()| true.into())
}

fn start_scsi(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { ctrlr: String });
    done(find(target, &ctrlr)?.start())
}

fn add_target(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {
        ctrlr: String,
        scsi_target_num: i32,
        bdev_name: String,
        label: Option<String>,
        serial: Option<String>,
        #[serde(default)] readonly: bool,
        #[serde(default)] shared: bool,
    });
    let controller = find(target, &ctrlr)?;
    let options = TargetOptions { read_only: readonly, shared, serial, label };
    // A negative number asks for the first free one.
    let (number, saver) = (scsi_target_num.try_into().ok(), ScsiStateSaver(Arc::downgrade(target)));
    let add = || {
        target.units.add_target(&controller, number, &target.bdevs.get(&bdev_name)?, options, saver)
    };
    add().map(Into::into).map_err(Error::invalid_params)
}

fn remove_target(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { ctrlr: String, scsi_target_num: usize });
    done(find(target, &ctrlr)?.remove_target(scsi_target_num))
}

fn delete(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { ctrlr: String });
    done(target.controllers.remove(&find(target, &ctrlr)?))
}

fn set_access(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { ctrlr: String, uid: Option<u32>, gid: Option<u32>, mode: Option<u32> });
    done(target.controllers.get(&ctrlr)?.set_access(SocketAccess { uid, gid, mode }))
}

fn set_copying(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { ctrlr: String, enable: bool });
    done(target.controllers.get(&ctrlr)?.set_copying(enable))
}

fn set_pinning(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { ctrlr: String, mode: String });
    let mode = mode.parse().map_err(Error::invalid_params)?;
    done(target.controllers.get(&ctrlr)?.set_pinning(mode))
}

fn list(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: Option<String> });
    let controllers = match name {
        Some(name) => vec![target.controllers.get(&name)?],
        None => target.controllers.list(),
    };
    Ok(controllers.iter().filter_map(|controller| describe(controller)).collect())
}

fn numbered(targets: &[Option<Arc<Disk>>]) -> impl Iterator<Item = (usize, &Disk)> {
    targets.iter().enumerate().filter_map(|(number, disk)| Some((number, disk.as_deref()?)))
}

fn describe(controller: &Controller) -> Option<Value> {
    let with_data_path = |disk: &Disk, mut entry: Value| {
        let (path, reason) = controller.data_path_with_reason(disk.bdev());
        (entry["data_path"], entry["data_path_reason"]) = (path.into(), reason.into());
        entry
    };
    let backend = match controller.disks()? {
        Disks::Blk(disk) => json!({"block": with_data_path(&disk, json!({
            "readonly": disk.read_only(),
            "bdev": disk.bdev().name(),
            "transport": BLK_TRANSPORT,
            "serial": disk.serial(),
        }))}),
        Disks::Scsi(targets) => {
            let targets = numbered(&targets).map(|(number, disk)| {
                json!({
                    "scsi_dev_num": number,
                    "id": number,
                    "target_name": format!("Target {number}"),
                    "luns": [with_data_path(disk, json!({
                        "id": 0,
                        "bdev_name": disk.bdev().name(),
                        "serial": disk.serial(),
                        "readonly": disk.read_only(),
                        "shared": disk.is_shared(),
                    }))],
                    "label": disk.label(),
                })
            });
            json!({"scsi": targets.collect::<Value>()})
        }
    };
    let status = controller.status();
    let session = status.connected.then(|| {
        json!({
            "vid": 0,
            "id": 0,
            "name": format!("{}s0", controller.name()),
            "started": status.queue_count() > 0,
            "max_queues": status.queue_count(),
            "inflight_task_cnt": status.in_flight(),
            "broken": status.broken,
        })
    });
    Some(json!({
        "ctrlr": controller.name(),
        "cpumask": format!("0x{}", controller.settings().cores().hex()),
        "packed_ring": controller.settings().packed_ring,
        "pinning": controller.pinning().name(),
        "delay_base_us": 0,
        "iops_threshold": 0,
        "socket": controller.path().to_string_lossy(),
        "sessions": Vec::from_iter(session),
        "last_error": status.last_error,
        "backend_specific": backend,
    }))
}

/// A saved call on `controller`. Parameters that are null or false are left out, so that SPDK
/// loads a configuration which uses none of our additions.
fn call_on(controller: &Controller, method: &str, params: Value) -> Call {
    let mut all = json!({"ctrlr": controller.name()});
    for (key, value) in params.as_object().into_iter().flatten() {
        if !value.is_null() && *value != false {
            all[key] = value.clone();
        }
    }
    saved_call(method, all)
}

/// The calls that make `controller`'s socket.
fn creation(controller: &Controller, method: &str, mut params: Value) -> Vec<Call> {
    params["cpumask"] =
        controller.settings().cores.as_ref().map(|cores| format!("0x{}", cores.hex())).into();
    params["packed_ring"] = controller.settings().packed_ring.into();
    let mut calls = vec![call_on(controller, method, params)];
    if controller.is_copying() {
        calls.push(call_on(controller, SET_COPYING, json!({"enable": true})));
    } else if controller.pinning() != Default::default() {
        calls.push(call_on(controller, SET_PINNING, json!({"mode": controller.pinning().name()})));
    }
    let access @ SocketAccess { uid, gid, mode } = controller.access();
    if access != SocketAccess::default() {
        calls.push(call_on(controller, SET_ACCESS, json!({"uid": uid, "gid": gid, "mode": mode})));
    }
    calls
}

/// The calls that make a controller again.
pub fn calls_of(controller: &Controller) -> Vec<Call> {
    match controller.disks() {
        Some(Disks::Blk(disk)) => blk_calls(controller, &disk),
        Some(Disks::Scsi(targets)) => scsi_calls(controller, &targets),
        None => Vec::new(),
    }
}

fn blk_calls(controller: &Controller, disk: &Disk) -> Vec<Call> {
    let params = json!({
        "dev_name": disk.bdev().name(),
        "readonly": disk.read_only(),
        "serial": disk.given_serial(),
    });
    creation(controller, CREATE_BLK, params)
}

fn scsi_calls(controller: &Controller, targets: &[Option<Arc<Disk>>]) -> Vec<Call> {
    // It starts listening only at the end, so that a VM which is waiting finds all of its targets.
    let mut calls = creation(controller, CREATE_SCSI, json!({"delay": true}));
    calls.extend(numbered(targets).map(|(number, disk)| {
        let params = json!({
            "scsi_target_num": number,
            "bdev_name": disk.bdev().name(),
            "readonly": disk.read_only(),
            "serial": disk.given_serial(),
            "label": disk.label(),
            "shared": disk.is_shared(),
        });
        call_on(controller, ADD_TARGET, params)
    }));
    if controller.status().listening {
        calls.push(call_on(controller, START_SCSI, json!({})));
    }
    calls
}

pub fn blk_config(target: &Target) -> Vec<Call> {
    let all = target.controllers.list().into_iter();
    all.filter(|it| matches!(it.disks(), Some(Disks::Blk(_))))
        .flat_map(|it| calls_of(&it))
        .collect()
}

pub fn scsi_config(target: &Target) -> Vec<Call> {
    let all = target.controllers.list().into_iter();
    let scsi = all.filter(|it| matches!(it.disks(), Some(Disks::Scsi(_))));
    scsi_state::config(target).into_iter().chain(scsi.flat_map(|it| calls_of(&it))).collect()
}
