//! Methods for NVMe drives.

use super::bdevs::remove;
use super::{Method, Reply, bdev_error, params, remotes, saved_call};
use crate::drives::{Drive, Kind, either};
use crate::target::Target;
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
        .hints(&[
            "disable_sq_flow_control",
            "max_bdevs",
            "multipath_opts",
            "num_io_queues",
            "priority",
        ])
        .lacking(&[
            "prchk_reftag",
            "prchk_guard",
            "allow_unrecognized_csi",
            "hostsvcid",
            "psk",
            "dhchap_key",
            "dhchap_ctrlr_key",
        ])
        .shows_old_data(),
    Method::change("bdev_nvme_detach_controller", detach).alias("delete_nvme_controller"),
    Method::query("bdev_nvme_get_controllers", list).alias("get_nvme_controllers"),
    Method::query("bdev_nvme_reset_controller", reset).hints(&["cntlid"]),
    Method::query("bdev_nvme_get_controller_health_info", health),
    Method::change(SET_OPTIONS, set_options).alias("set_bdev_nvme_options").early(),
    Method::query("penstock_nvme_get_stats", stats),
    Method::query("penstock_nvme_get_host_nqn", host_nqn),
    Method::query("penstock_nvme_inject", inject),
    Method::query("penstock_bdev_break_writer_lock", remotes::break_writer_lock),
];

pub fn about(what: impl std::fmt::Display) -> impl Fn(nvme::Error) -> Error {
    move |error| {
        let code = match error {
            nvme::Error::Invalid(_) => Error::INVALID_PARAMS,
            _ => -libc::EIO,
        };
        Error::new(code, format!("{what}: {error}"))
    }
}

/// Like `about`. A drive that is only absent or out of reach has another code than `-EIO`, which
/// stands for one that may have lost writes.
pub fn cannot_attach(place: impl std::fmt::Display) -> impl Fn(nvme::Error) -> Error {
    move |error| {
        let code = match error {
            nvme::Error::Invalid(_) => Error::INVALID_PARAMS,
            nvme::Error::Failed(_) => -libc::EIO,
            nvme::Error::Link(_) | nvme::Error::Remote(_) => -libc::EHOSTUNREACH,
            nvme::Error::Timeout(_) => -libc::ETIMEDOUT,
            _ => -libc::ENODEV,
        };
        Error::new(code, format!("cannot attach {place}: {error}"))
    }
}

pub fn check_unused(target: &Target, name: &str) -> Result<(), Error> {
    let text = format!("{name:?} already names an NVMe controller; detach it or choose another");
    target.drives.get(name).map_or(Ok(()), |_| Err(Error::new(-libc::EEXIST, text)))
}

fn attach(target: &Arc<Target>, mut params: Value) -> Reply {
    if params["trtype"].as_str().is_some_and(Endpoint::is_fabric) {
        return remotes::attach(target, params);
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
    let bdevs = nvme::bdevs(&controller, &address).map_err(bdev_error)?;
    if bdevs.is_empty() {
        return refuse("it has no namespace that can be used; the log says why".into());
    }
    target.add_drive(Drive { kind: Kind::Local(controller, address), bdevs })
}

/// The controller that a call names.
fn named(target: &Target, params: Value) -> Result<Arc<Drive>, Error> {
    params!(params => { name: String });
    target.drives.get(&name)
}

/// With parts of an address, only the paths that have them go, unless those are all.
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
        let paths = remotes::matching(remote, &parts)?;
        if paths.len() < remote.paths().len() {
            paths.iter().try_for_each(|path| remote.remove_path(path)).map_err(about(name))?;
            return Ok(true.into());
        }
    }
    remove(target, &drive.bdevs)?;
    if let Some(Err(error)) = drive.remote().map(|remote| remote.unregister()) {
        tracing::warn!("{name}: any reservation of this host stays at the target: {error}");
    }
    // A failed drive must still be detachable, so this is no error of the call.
    if let Err(error) = either!(drive, shut_down) {
        tracing::error!("{name}: {error}");
    }
    target.drives.attached.lock().unwrap().retain(|other| !Arc::ptr_eq(other, &drive));
    Ok(true.into())
}

fn list(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: Option<String> });
    let drives = match name {
        Some(name) => vec![target.drives.get(&name)?],
        None => target.drives.list(),
    };
    let describe = |drive: &Arc<Drive>| {
        let state = either!(drive, state);
        let paths = match &drive.kind {
            Kind::Remote(remote) => remotes::describe_paths(remote),
            Kind::Local(_, address) => json!([{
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

pub fn state_name(state: &State) -> &'static str {
    match state {
        State::Enabled => "enabled",
        State::Resetting => "resetting",
        State::Unreachable => "unreachable",
        State::Failed(_) => "failed",
    }
}

fn host_nqn(_target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {});
    Ok(default_host_nqn().into())
}

fn reset(target: &Arc<Target>, params: Value) -> Reply {
    let drive = named(target, params)?;
    either!(drive, reset).map(|()| true.into()).map_err(about(drive.name()))
}

fn health(target: &Arc<Target>, params: Value) -> Reply {
    let drive = named(target, params)?;
    let (mut reply, identity) =
        (json!(either!(drive, health).map_err(about(drive.name()))?), drive.identity());
    reply["model_number"] = json!(identity.model);
    reply["serial_number"] = json!(identity.serial);
    reply["firmware_revision"] = json!(identity.firmware);
    reply["traddr"] = match &drive.kind {
        Kind::Local(_, address) => address.to_string().into(),
        Kind::Remote(remote) => {
            let current = remote.paths().into_iter().find(|path| path.is_current);
            current.map(|path| path.endpoint.params().traddr).into()
        }
    };
    Ok(reply)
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
pub fn options_config(target: &Target) -> Option<Value> {
    let (options, defaults) = (json!(target.drives.options.get()), json!(Options::default()));
    let mut changed = options.as_object().expect("it is one").clone();
    changed.retain(|key, value| defaults[key] != *value);
    (!changed.is_empty()).then(|| saved_call(SET_OPTIONS, changed.into()))
}

fn stats(target: &Arc<Target>, params: Value) -> Reply {
    let drive = named(target, params)?;
    let mut reply = json!(either!(drive, stats));
    if let Kind::Local(controller, Address::Memory(_)) = &drive.kind {
        reply["seen"] = controller.with_transport(|drive| drive.seen()).ok().into();
    }
    Ok(reply)
}

fn inject(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String, fault: Fault });
    let Kind::Local(controller, _) = &target.drives.get(&name)?.kind else {
        return Err(Error::invalid_params("only a controller of trtype memory can do that"));
    };
    controller
        .with_transport(|drive| drive.inject(fault))
        .map(|()| true.into())
        .map_err(about(name))
}
