//! Methods for NVMe drives.

use super::bdevs::remove;
use super::nvme_common::{cannot_attach, check_unused, drive_error, state_name};
use super::{nvme_remote, saved_call};
use crate::drives::{Drive, DriveKind, either};
use crate::errors::bdev_error;
use crate::params::params;
use crate::records::DETACH_NVME;
use crate::resource::{Call, Declaration, Resource, Subject, Timing};
use crate::target::{Method, Reply, Target};
use nvme::fabrics::{Endpoint, default_host_nqn};
use nvme::{Address, Controller, Fault, Options, Pcie, State};
use rpc::Error;
use serde_json::{Value, json};
use std::sync::Arc;
use std::sync::atomic::Ordering;

pub const ATTACH: &str = "bdev_nvme_attach_controller";
const SET_OPTIONS: &str = "bdev_nvme_set_options";
/// SPDK saves these for a drive on the bus too, where they mean nothing.
const FOR_FABRICS: [&str; 8] = [
    "ctrlr_loss_timeout_sec",
    "ddgst",
    "fabrics_connect_timeout_us",
    "fast_io_fail_timeout_sec",
    "hdgst",
    "hostnqn",
    "multipath",
    "reconnect_delay_sec",
];

pub const METHODS: &[Method] = &[
    Method::change(ATTACH, attach)
        .alias("construct_nvme_bdev")
        .subject(Subject::Device, "name")
        .declares(declare_attach)
        .deleted_by(DETACH_NVME)
        .ignores(&[
            "disable_sq_flow_control",
            "max_bdevs",
            "multipath_opts",
            "num_io_queues",
            "priority",
        ])
        .unsupported(&[
            "prchk_reftag",
            "prchk_guard",
            "allow_unrecognized_csi",
            "hostsvcid",
            "psk",
            "dhchap_key",
            "dhchap_ctrlr_key",
        ])
        .may_reveal_store(),
    Method::change(DETACH_NVME, detach)
        .subject(Subject::Device, "name")
        .alias("delete_nvme_controller"),
    Method::query("bdev_nvme_get_controllers", list).alias("get_nvme_controllers"),
    Method::action("bdev_nvme_reset_controller", reset).ignores(&["cntlid"]),
    Method::query("bdev_nvme_get_controller_health_info", health),
    Method::change(SET_OPTIONS, set_options)
        .alias("set_bdev_nvme_options")
        .allowed_before_init()
        .declares(|mut it| {
            it.dependencies.provides.push(Resource::NvmeOptions);
            it
        }),
    Method::query("penstock_nvme_get_stats", stats),
    Method::query("penstock_nvme_get_health", conditions),
    Method::query("penstock_nvme_get_host_nqn", host_nqn),
    Method::action("penstock_nvme_inject", inject),
    Method::action("penstock_bdev_break_writer_lock", nvme_remote::break_writer_lock),
];

fn declare_attach(mut it: Declaration<'_>) -> Declaration<'_> {
    it.dependencies.after.push(Resource::NvmeOptions);
    it.dependencies.timing = match it.params["trtype"].as_str() {
        Some("PCIe") => Some(Timing::DriveReset),
        Some(trtype) if Endpoint::is_fabric(trtype) => Some(Timing::NetworkConnect),
        _ => None,
    };
    it.provides(Resource::NvmeController, "name")
        .provides(|name| Resource::NumberedBdevs(name + "n"), "name")
        // This daemon may be the drive's target, as it is for a shared disk.
        .after(Resource::NvmfExport, "subnqn")
}

fn attach(target: &Arc<Target>, mut params: Value) -> Reply {
    if params["trtype"].as_str().is_some_and(Endpoint::is_fabric) {
        return nvme_remote::attach(target, params);
    }
    if let Some(params) = params.as_object_mut() {
        params.retain(|key, _| !FOR_FABRICS.contains(&key.as_str()));
    }
    params!(params => { name: String, trtype: String, #[serde(default)] traddr: String, serial: Option<String> });
    let address = Address::parse(&trtype, &traddr).map_err(Error::invalid_params)?;
    let (drives, failed) = (&target.drives, cannot_attach(address.to_string()));
    let refuse =
        |text: String| Err(Error::invalid_params(format!("cannot attach {address}: {text}")));
    check_unused(target, &name)?;
    if matches!(address, Address::Pci(_)) && drives.no_pci.load(Ordering::Relaxed) {
        return refuse("penstockd has --no-pci; start it without".into());
    }
    let transport = Pcie::open(&address, &name).map_err(&failed)?;
    let controller =
        Controller::attach(&name, transport, target.queue_pairs(), drives.options.clone());
    let controller = Arc::new(controller.map_err(&failed)?);
    let found = &controller.identity().serial;
    if let Some(serial) = serial.filter(|serial| serial != found) {
        return refuse(format!(
            "the drive there is {found:?}, not {serial:?}; give the address that that one has now"
        ));
    }
    let bdevs =
        nvme::bdevs_for(&controller, &address, target.reactors.cores()).map_err(bdev_error)?;
    if bdevs.is_empty() {
        return refuse("it has no namespace that can be used; the log says why".into());
    }
    target.add_drive(Drive { kind: DriveKind::Local(controller, address), bdevs })
}

/// The controller that a call names.
fn named(target: &Target, params: Value) -> Result<Arc<Drive>, Error> {
    params!(params => { name: String });
    target.drives.get(&name)
}

/// Given parts of an address, it removes only the matching paths. If all match, the controller
/// goes.
fn detach(target: &Arc<Target>, params: Value) -> Reply {
    let mut parts = params.clone();
    parts.as_object_mut().map(|parts| parts.remove("name"));
    params!(params => {
        name: String,
        #[serde(rename = "trtype")] _trtype: Option<String>,
        #[serde(rename = "traddr")] _traddr: Option<String>,
        #[serde(rename = "adrfam")] _adrfam: Option<String>,
        #[serde(rename = "trsvcid")] _trsvcid: Option<String>,
        #[serde(rename = "subnqn")] _subnqn: Option<String>,
        #[serde(rename = "hostaddr")] _hostaddr: Option<String>,
    });
    let drive = target.drives.get(&name)?;
    if let Some(remote) = drive.remote() {
        let paths = nvme_remote::matching(remote, &parts)?;
        if paths.len() < remote.paths().len() {
            paths
                .iter()
                .try_for_each(|path| remote.remove_path(path))
                .map_err(drive_error(name))?;
            return Ok(true.into());
        }
    }
    remove(target, &drive.bdevs)?;
    if let Some(Err(error)) = drive.remote().map(|remote| remote.unregister()) {
        tracing::warn!("{name}: any reservation of this host stays at the target: {error}");
    }
    // A failed drive must still be detachable, so the call succeeds anyway.
    if let Err(error) = either!(drive, shut_down) {
        tracing::error!("{name}: {error}");
    }
    target.drives.remove(&drive);
    Ok(true.into())
}

/// The controller that a call names or, if it names none, all of them.
fn named_or_all(target: &Target, params: Value) -> Result<Vec<Arc<Drive>>, Error> {
    params!(params => { name: Option<String> });
    match name {
        Some(name) => Ok(vec![target.drives.get(&name)?]),
        None => Ok(target.drives.list()),
    }
}

fn list(target: &Arc<Target>, params: Value) -> Reply {
    let drives = named_or_all(target, params)?;
    let describe = |drive: &Arc<Drive>| {
        let state = either!(drive, state);
        let paths = match &drive.kind {
            DriveKind::Remote(remote) => nvme_remote::describe_paths(remote),
            DriveKind::Local(_, address) => json!([{
                "state": state_name(&state),
                "trid": {"trtype": address.kind(), "traddr": address.to_string()},
                "serial": drive.identity().serial,
                "last_error": if let State::Failed(reason) = &state { Some(reason) } else { None },
            }]),
        };
        json!({"name": drive.name(), "state": state_name(&state), "ctrlrs": paths})
    };
    Ok(drives.iter().map(describe).collect())
}

fn host_nqn(_target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {});
    Ok(default_host_nqn().into())
}

fn reset(target: &Arc<Target>, params: Value) -> Reply {
    let drive = named(target, params)?;
    either!(drive, reset).map(|()| true.into()).map_err(drive_error(drive.name()))
}

fn health(target: &Arc<Target>, params: Value) -> Reply {
    let drive = named(target, params)?;
    let (mut reply, identity) =
        (json!(either!(drive, health).map_err(drive_error(drive.name()))?), drive.identity());
    reply["model_number"] = json!(identity.model);
    reply["serial_number"] = json!(identity.serial);
    reply["firmware_revision"] = json!(identity.firmware);
    reply["traddr"] = match &drive.kind {
        DriveKind::Local(_, address) => address.to_string().into(),
        DriveKind::Remote(remote) => {
            let current = remote.paths().into_iter().find(|path| path.is_current);
            current.map(|path| path.endpoint.params().traddr).into()
        }
    };
    Ok(reply)
}

/// What is known of each local drive. Unlike `health`, it never waits for one.
fn conditions(target: &Arc<Target>, params: Value) -> Reply {
    let describe = |drive: &Arc<Drive>| {
        let DriveKind::Local(controller, address) = &drive.kind else { return None };
        let (mut entry, identity) = (json!(controller.condition()), controller.identity());
        entry["name"] = controller.name().into();
        entry["traddr"] = address.to_string().into();
        entry["model_number"] = json!(identity.model);
        entry["serial_number"] = json!(identity.serial);
        entry["firmware_revision"] = json!(identity.firmware);
        entry["state"] = state_name(&controller.state()).into();
        entry["workarounds"] = json!(controller.workarounds());
        Some(entry)
    };
    Ok(named_or_all(target, params)?.iter().filter_map(describe).collect())
}

/// SPDK's other options tune parts that we do not have, and are ignored.
fn set_options(target: &Arc<Target>, params: Value) -> Reply {
    let mut options = json!(target.drives.options.get());
    for (key, value) in rpc::decode::<serde_json::Map<String, Value>>(params)? {
        options[key] = value;
    }
    let options: Options = rpc::decode(options)?;
    if options.bdev_retry_count < -1 {
        return Err(Error::invalid_params("bdev_retry_count is a count, or -1 for no limit"));
    }
    if options.ctrlr_loss_timeout_sec < -1 {
        return Err(Error::invalid_params("ctrlr_loss_timeout_sec is a time, or -1 for no limit"));
    }
    target.drives.options.set(options);
    Ok(true.into())
}

/// The call that sets the options again, unless they are the defaults.
pub fn options_config(target: &Target) -> Option<Call> {
    let (options, defaults) = (json!(target.drives.options.get()), json!(Options::default()));
    let mut changed = options.as_object().expect("options are an object").clone();
    changed.retain(|key, value| defaults[key] != *value);
    (!changed.is_empty()).then(|| saved_call(SET_OPTIONS, changed.into()))
}

fn stats(target: &Arc<Target>, params: Value) -> Reply {
    let drive = named(target, params)?;
    let mut reply = json!(either!(drive, stats));
    if let DriveKind::Local(controller, Address::Memory(_)) = &drive.kind {
        reply["seen"] = controller.with_transport(|drive| drive.seen()).ok().into();
    }
    Ok(reply)
}

fn inject(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String, fault: Fault });
    let DriveKind::Local(controller, _) = &target.drives.get(&name)?.kind else {
        return Err(Error::invalid_params("only a controller of trtype memory can do that"));
    };
    controller
        .with_transport(|drive| drive.inject(fault))
        .map(|()| true.into())
        .map_err(drive_error(name))
}
