//! Methods for NVMe drives.

use super::bdevs::remove;
use super::{Method, Reply, bdev_error, params, saved_call};
use crate::drives::Drive;
use crate::target::Target;
use nvme::{Address, Controller, Fault, Options, Pcie, State};
use rpc::Error;
use serde_json::{Value, json};
use std::sync::Arc;
use std::sync::atomic::Ordering;

pub const ATTACH: &str = "bdev_nvme_attach_controller";
const SET_OPTIONS: &str = "bdev_nvme_set_options";

pub const METHODS: &[Method] = &[
    Method::change(ATTACH, attach)
        .alias("construct_nvme_bdev")
        .hints(&[
            "ctrlr_loss_timeout_sec",
            "ddgst",
            "disable_sq_flow_control",
            "fabrics_connect_timeout_us",
            "fast_io_fail_timeout_sec",
            "hdgst",
            "hostnqn",
            "max_bdevs",
            "multipath",
            "multipath_opts",
            "num_io_queues",
            "reconnect_delay_sec",
        ])
        .lacking(&["prchk_reftag", "prchk_guard", "allow_unrecognized_csi"])
        .shows_old_data(),
    Method::change("bdev_nvme_detach_controller", detach)
        .alias("delete_nvme_controller")
        .hints(&["trtype", "traddr"]),
    Method::query("bdev_nvme_get_controllers", list).alias("get_nvme_controllers"),
    Method::query("bdev_nvme_reset_controller", reset).hints(&["cntlid"]),
    Method::query("bdev_nvme_get_controller_health_info", health),
    Method::change(SET_OPTIONS, set_options).alias("set_bdev_nvme_options").early(),
    Method::query("penstock_nvme_get_stats", stats),
    Method::query("penstock_nvme_inject", inject),
];

fn about(what: impl std::fmt::Display) -> impl Fn(nvme::Error) -> Error {
    move |error| {
        let code = match error {
            nvme::Error::Invalid(_) => Error::INVALID_PARAMS,
            _ => -libc::EIO,
        };
        Error::new(code, format!("{what}: {error}"))
    }
}

fn attach(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String, trtype: String, #[serde(default)] traddr: String, serial: Option<String> });
    let address = Address::parse(&trtype, &traddr).map_err(Error::invalid_params)?;
    let (drives, failed) = (&target.drives, about(format!("cannot attach {address}")));
    let refuse = |text: String| Err(failed(nvme::Error::Invalid(text)));
    if drives.get(&name).is_ok() {
        let text =
            format!("{name:?} already names an NVMe controller; detach it or choose another");
        return Err(Error::new(-libc::EEXIST, text));
    }
    if matches!(address, Address::Pci(_)) && drives.no_pci.load(Ordering::Relaxed) {
        return refuse("penstockd has --no-pci; start it without".into());
    }
    let (transport, threads) =
        (Pcie::open(&address, &name).map_err(&failed)?, target.reactors.reactors().len());
    let threads = threads + drives.tool_threads.load(Ordering::Relaxed);
    let controller = Controller::attach(&name, transport, threads as u16, drives.options.clone());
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
    target.bdevs.add(&bdevs).map_err(bdev_error)?;
    let names = bdevs.iter().map(|bdev| bdev.name()).collect();
    drives.attached.lock().unwrap().push(Arc::new(Drive { controller, address, bdevs }));
    Ok(names)
}

/// The controller that a call names.
fn named(target: &Target, params: Value) -> Result<Arc<Drive>, Error> {
    params!(params => { name: String });
    target.drives.get(&name)
}

fn detach(target: &Arc<Target>, params: Value) -> Reply {
    let drive = named(target, params)?;
    remove(target, &drive.bdevs)?;
    // A failed drive must still be detachable, so this is no error of the call.
    if let Err(error) = drive.controller.shut_down() {
        tracing::error!("{}: {error}", drive.controller.name());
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
        let (state, reason) = match drive.controller.state() {
            State::Enabled => ("enabled", None),
            State::Resetting => ("resetting", None),
            State::Failed(reason) => ("failed", Some(reason)),
        };
        let trid = json!({"trtype": drive.address.kind(), "traddr": drive.address.to_string()});
        let serial = &drive.controller.identity().serial;
        let path = json!({"state": state, "trid": trid, "serial": serial, "last_error": reason});
        json!({"name": drive.controller.name(), "ctrlrs": [path]})
    };
    Ok(drives.iter().map(describe).collect())
}

fn reset(target: &Arc<Target>, params: Value) -> Reply {
    let controller = &named(target, params)?.controller;
    controller.reset().map(|()| true.into()).map_err(about(controller.name()))
}

fn health(target: &Arc<Target>, params: Value) -> Reply {
    let Drive { controller, address, .. } = &*named(target, params)?;
    let (mut reply, identity) =
        (json!(controller.health().map_err(about(controller.name()))?), controller.identity());
    reply["model_number"] = json!(identity.model);
    reply["serial_number"] = json!(identity.serial);
    reply["firmware_revision"] = json!(identity.firmware);
    reply["traddr"] = address.to_string().into();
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
    let Drive { controller, address, .. } = &*named(target, params)?;
    let mut reply = json!(controller.stats());
    if let Address::Memory(_) = address {
        reply["seen"] = controller.with_transport(|drive| drive.seen()).ok().into();
    }
    Ok(reply)
}

fn inject(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String, fault: Fault });
    let injected = target.drives.get(&name)?.controller.with_transport(|drive| drive.inject(fault));
    injected.map(|()| true.into()).map_err(about(name))
}
