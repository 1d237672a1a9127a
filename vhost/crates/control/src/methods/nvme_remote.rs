//! What the NVMe methods do for a drive on another host.

use super::bdevs::grow;
use super::nvme_common::{cannot_attach, check_unused, state_name};
use crate::drives::{Drive, DriveKind};
use crate::errors::bdev_error;
use crate::params::params;
use crate::target::{Reply, Target};
use nvme::fabrics::{Endpoint, PathParams, PathReport, Remote, Settings};
use nvme::{Namespace, State};
use rpc::Error;
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use uuid::Uuid;

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum PathMode {
    Disable,
    Failover,
    /// It uses one path at a time too, as SPDK's default policy does.
    Multipath,
}

pub fn attach(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {
        name: String,
        trtype: String,
        traddr: String,
        adrfam: Option<String>,
        trsvcid: Option<String>,
        hostaddr: Option<String>,
        #[serde(default)] hdgst: bool,
        #[serde(default)] ddgst: bool,
        subnqn: String,
        hostnqn: Option<String>,
        multipath: Option<PathMode>,
        ctrlr_loss_timeout_sec: Option<i32>,
        reconnect_delay_sec: Option<u32>,
        fast_io_fail_timeout_sec: Option<u32>,
        fabrics_connect_timeout_us: Option<u64>,
        shared: Option<bool>,
        penstock_write_back: Option<bool>,
        #[serde(default)] penstock_allow_unlocked: bool,
        #[serde(default)] penstock_namespaces: BTreeMap<u32, Uuid>,
        #[serde(default)] penstock_other_paths: Vec<PathParams>,
    });
    let first = PathParams { trtype, traddr, adrfam, trsvcid, hostaddr, hdgst, ddgst };
    let endpoints = std::iter::once(&first).chain(&penstock_other_paths).map(Endpoint::parse);
    let endpoints: Vec<_> = endpoints.collect::<Result<_, _>>().map_err(Error::invalid_params)?;
    let (drives, failed) = (&target.drives, cannot_attach(endpoints[0]));

    let drive = drives.get(&name).ok().filter(|_| multipath != Some(PathMode::Disable));
    let known = drive.as_ref().and_then(|drive| drive.remote());
    let base = known.map_or_else(
        || Settings::new(subnqn.clone(), &drives.options.get()),
        |remote| remote.settings().clone(),
    );
    let is_embedded = drives.embedder_threads.load(Relaxed) > 0;
    let settings = Settings {
        subnqn,
        hostnqn: hostnqn.unwrap_or(base.hostnqn),
        instance: if is_embedded { base.instance } else { name.clone() },
        ctrlr_loss_timeout_sec: ctrlr_loss_timeout_sec.unwrap_or(base.ctrlr_loss_timeout_sec),
        reconnect_delay_sec: reconnect_delay_sec.unwrap_or(base.reconnect_delay_sec),
        fast_io_fail_timeout_sec: fast_io_fail_timeout_sec.unwrap_or(base.fast_io_fail_timeout_sec),
        connect_timeout: fabrics_connect_timeout_us
            .filter(|&it| it > 0)
            .map_or(base.connect_timeout, Duration::from_micros),
        write_back: penstock_write_back.unwrap_or(base.write_back),
        shared: shared.unwrap_or(base.shared),
        namespaces: if known.is_some() { base.namespaces } else { penstock_namespaces },
        record_folder: (!is_embedded).then(|| target.fabrics_state_dir()),
    };
    if let (Some(drive), Some(remote)) = (&drive, known) {
        if settings != *remote.settings() {
            let text = format!(
                "{name:?} has another subnqn, hostnqn or option, which all its paths share; give the \
                 same, or choose another name"
            );
            return Err(Error::new(-libc::EEXIST, text));
        }
        endpoints.into_iter().try_for_each(|endpoint| remote.add_path(endpoint)).map_err(failed)?;
        return Ok(drive.bdevs.iter().map(|bdev| bdev.name()).collect());
    }

    check_unused(target, &name)?;
    let remote =
        Remote::attach(&name, &endpoints, settings, target.queue_pairs(), drives.options.clone());
    let remote = Arc::new(remote.map_err(failed)?);
    let bdevs = nvme::fabrics::bdevs(&remote).map_err(bdev_error)?;
    if let Some(twin) = bdevs.iter().find_map(|it| target.bdevs.get(&it.uuid().to_string()).ok()) {
        let text = format!(
            "{} is that namespace already; to add a path, give its controller's name",
            twin.name()
        );
        return Err(Error::new(-libc::EEXIST, text));
    }
    // Only a saved call lists namespaces. It is not checked again, since guests may depend on it.
    if !penstock_allow_unlocked && remote.settings().namespaces.is_empty() {
        check_lockable(&remote)?;
    }
    let daemon = Arc::downgrade(target);
    // The gate is shut during an upgrade or a shutdown. Guests outlast both, so their locks stay.
    remote.keep_locks_while(move || {
        daemon.upgrade().is_none_or(|it| it.gate.try_enter_background().is_none())
    });
    let names = target.add_drive(Drive { kind: DriveKind::Remote(remote.clone()), bdevs })?;
    let target = Arc::downgrade(target);
    remote.on_growth(move |&namespace| {
        let (target, name) = (target.clone(), name.clone());
        // It gets a thread of its own, because telling guests waits for their requests, and those
        // may need the thread that calls this.
        let follow =
            move || target.upgrade().inspect(|it| follow_growth(it, &name, namespace)).is_some();
        if let Err(error) = std::thread::Builder::new().spawn(follow) {
            tracing::error!("cannot follow a namespace's new size: {error}");
        }
    });
    Ok(names)
}

/// Refuses to share a namespace on which nothing could keep a second host from writing.
fn check_lockable(remote: &Remote) -> Result<(), Error> {
    let namespaces = remote.identity().namespaces.iter();
    for Namespace { id, .. } in namespaces.filter(|it| remote.settings().shared && !it.read_only) {
        if !remote.has_reservations(*id).map_err(cannot_attach(remote.name()))? {
            return Err(Error::invalid_params(format!(
                "namespace {id} of {} has no reservations, so guests on two hosts could both write \
                 to it; turn them on at its target or upgrade that, or give \
                 penstock_allow_unlocked=true",
                remote.settings().subnqn
            )));
        }
    }
    Ok(())
}

/// Takes shared storage from a host that is dead or cut off, and leaves it free for the next guest.
pub fn break_writer_lock(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String });
    let bdev = target.bdevs.get(&name).map_err(bdev_error)?;
    if bdev.read_only() || !bdev.backend().fence_others().map_err(bdev_error)? {
        return Err(Error::invalid_params(format!(
            "{name} has no writer lock that can be broken; name a writable bdev on an RBD image \
             or on a remote namespace that has reservations"
        )));
    }
    drop(bdev.backend().lock_writer(0..bdev.size_bytes()).map_err(bdev_error)?);
    Ok(true.into())
}

fn follow_growth(target: &Target, name: &str, namespace: Namespace) {
    let (Ok(_admission), Ok(drive)) = (target.gate.enter(), target.drives.get(name)) else {
        return;
    };
    for bdev in drive.bdevs.iter().filter(|bdev| bdev.uuid() == namespace.uuid) {
        match grow(target, bdev, namespace.size_blocks << namespace.block_shift) {
            Ok(_) => tracing::info!("{} has grown to {} bytes", bdev.name(), bdev.size_bytes()),
            Err(error) => tracing::warn!("{} keeps its size: {error}", bdev.name()),
        }
    }
}

/// The paths that have all of the given parts of an address.
pub fn matching(remote: &Remote, parts: &Value) -> Result<Vec<Endpoint>, Error> {
    let fits = |endpoint: &Endpoint| {
        let mut params = json!(endpoint.params());
        let mut parts =
            parts.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        let is_ours = parts.all(|(key, value)| match key.as_str() {
            "subnqn" => *value == remote.settings().subnqn,
            _ => {
                params[key] = value.clone();
                true
            }
        });
        // Parsed, so that any spelling of an address finds it.
        let named = serde_json::from_value(params).ok().and_then(|it| Endpoint::parse(&it).ok());
        is_ours && named == Some(*endpoint)
    };
    let found: Vec<_> = remote.paths().iter().map(|path| path.endpoint).filter(fits).collect();
    if found.is_empty() {
        let text =
            format!("{} has no such path; bdev_nvme_get_controllers lists them", remote.name());
        return Err(Error::new(-libc::ENODEV, text));
    }
    Ok(found)
}

pub fn describe_paths(remote: &Remote) -> Value {
    let (settings, state) = (remote.settings(), remote.state());
    let describe = |path: PathReport| {
        let (state, last_error) = match (&state, path.controller_id) {
            (State::Failed(reason), _) => (state_name(&state), Some(reason.clone())),
            (_, Some(_)) => (state_name(&State::Enabled), path.last_error),
            (_, None) => (state_name(&State::Resetting), path.last_error),
        };
        json!({
            "state": state,
            "trid": path.endpoint.trid(&settings.subnqn),
            "cntlid": path.controller_id,
            "host": {"nqn": settings.hostnqn, "addr": path.endpoint.params().hostaddr},
            "current": path.is_current,
            "serial": remote.identity().serial,
            "last_error": last_error,
        })
    };
    remote.paths().into_iter().map(describe).collect()
}
