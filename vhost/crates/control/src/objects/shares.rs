//! The methods that export a disk over NVMe-oF and take it back.
//!
//! A bdev has one writer, and for a shared disk that is its subsystem. So the disk's own host
//! reaches it through the fabric too.

use super::change::Change;
use super::step::call;
use super::{devices, diagnosis, listing, serving};
use crate::errors::{bdev_error, busy, invalid};
use crate::methods::nvme::ATTACH;
use crate::methods::nvmf::{ADD_HOST, ADD_LISTENER, ADD_NAMESPACE};
use crate::params::params;
use crate::records::{Disk, Share, share_controller_for};
use crate::target::{Reply, Target};
use nvme::fabrics::default_host_nqn;
use qos::{Rate, Spec};
use rpc::Error;
use serde_json::{Value, json};
use std::sync::Arc;
use uuid::Uuid;

fn describe(target: &Target, share: &Share) -> Value {
    listing::describe_share(share, &target.live_and_pending_calls())
}

/// Sets a bdev's own rates. The limits of its group and its pool still apply to all hosts together.
fn set_rates(change: &mut Change<'_>, bdev: &str, spec: Spec) -> Result<(), Error> {
    let mut params = json!({"name": bdev, "burst_ms": spec.burst_ms});
    Rate::ALL.into_iter().for_each(|rate| params[rate.key()] = spec.rates[rate].into());
    change.set_limit(params)
}

fn move_rates(change: &mut Change<'_>, from: &str, to: &str) -> Result<(), Error> {
    let spec = change.target.bdevs.get(from).map_err(bdev_error)?.limits().policy().own;
    set_rates(change, to, spec)?;
    set_rates(change, from, Spec::default())
}

fn admit(change: &mut Change<'_>, share: &Share, hosts: Vec<String>) -> Result<(), Error> {
    for host in hosts {
        let admitted = &describe(change.target, share)["hosts"];
        if !admitted.as_array().is_some_and(|all| all.iter().any(|it| *it == host)) {
            let params = json!({"nqn": share.nqn, "host": host});
            change.call(ADD_HOST, params.clone())?;
            change.call_on_undo("nvmf_subsystem_remove_host", params);
        }
    }
    Ok(())
}

/// Refuses another address than the one on which a disk is shared. A wanted port of 0 matches any.
fn check_same_address(name: &str, has: &Value, wanted: &Value) -> Result<(), Error> {
    let text = |it: &Value| it.as_str().map_or_else(|| it.to_string(), str::to_lowercase);
    let is_same = |key| text(&has[key]) == text(&wanted[key]);
    if is_same("trtype")
        && is_same("traddr")
        && (is_same("trsvcid") || text(&wanted["trsvcid"]) == "0")
    {
        return Ok(());
    }
    let [trtype, traddr, trsvcid] = ["trtype", "traddr", "trsvcid"].map(|key| text(&has[key]));
    Err(busy(format!(
        "disk {name} is shared on {traddr}:{trsvcid} ({}); give that address, or unshare it",
        trtype.to_uppercase()
    )))
}

pub fn share(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String, listen_address: Value, #[serde(default)] hosts: Vec<String> });
    let (mut change, disk, binding) = serving::begin(target, &name, None)?;
    if binding.served.is_err() {
        return Err(diagnosis::refusal_while_down(target, &disk));
    }
    if let Some(share) = &disk.share {
        check_same_address(&name, &describe(target, share)["listen_address"], &listen_address)?;
        admit(&mut change, share, hosts)?;
        return listing::commit_disk(change, disk);
    }
    if disk.is_imported() {
        return Err(invalid(format!("disk {name} is shared from another host; add hosts there")));
    }
    serving::check_alone(target, &disk)?;
    if binding.controller != name {
        return Err(busy(format!("disk {name} is on the controller of another; detach it first")));
    }

    let mut down = serving::take_down(&mut change, &binding)?;
    let (id, trtype) = (Uuid::new_v4(), &listen_address["trtype"]);
    let share =
        Share { nqn: format!("nqn.2014-08.org.nvmexpress:uuid:{id}"), bdev: disk.bdev.clone() };
    let has_transport = || {
        call(target, "nvmf_get_transports", json!({"trtype": trtype}))
            .is_ok_and(|it| it != json!([]))
    };
    if let Err(error) = call(target, "nvmf_create_transport", json!({"trtype": trtype}))
        && !has_transport()
    {
        return Err(error);
    }
    let (nqn, serial) = (&share.nqn, &id.simple().to_string()[12..]);
    change.call("nvmf_create_subsystem", json!({"nqn": nqn, "serial_number": serial}))?;
    change.call_on_undo("nvmf_delete_subsystem", json!({"nqn": nqn}));
    let namespace = json!({"bdev_name": disk.bdev, "readonly": binding.readonly});
    change.call(ADD_NAMESPACE, json!({"nqn": nqn, "namespace": namespace}))?;
    admit(&mut change, &share, [default_host_nqn()].into_iter().chain(hosts).collect())?;
    change.call(ADD_LISTENER, json!({"nqn": nqn, "listen_address": listen_address}))?;

    let mut attach = describe(target, &share)["listen_address"].take();
    (attach["name"], attach["subnqn"]) = (share_controller_for(&name).into(), json!(nqn));
    attach["shared"] = true.into();
    let bdev = devices::make(&mut change, ATTACH, attach)?.name + "n1";
    move_rates(&mut change, &disk.bdev, &bdev)?;
    down.swap_bdev(&disk.bdev, &bdev);
    down.bring_up(&mut change)?;
    listing::commit_disk(change, Disk { bdev, share: Some(share), ..disk })
}

pub fn unshare(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String });
    let (mut change, disk, binding) = serving::begin(target, &name, None)?;
    let Some(share) = disk.share.clone() else {
        return Err(invalid(match disk.is_imported() {
            true => format!("disk {name} is shared from another host; unshare it there"),
            false => format!("disk {name} is not shared"),
        }));
    };
    if binding.served.is_err() {
        return Err(diagnosis::refusal_while_down(target, &disk));
    }
    let mut down = serving::take_down(&mut change, &binding)?;
    let bdev = share.bdev.clone();
    move_rates(&mut change, &disk.bdev, &bdev)?;
    serving::remove_share(&mut change, &share, &name)?;
    down.swap_bdev(&disk.bdev, &bdev);
    down.bring_up(&mut change)?;
    listing::commit_disk(change, Disk { bdev, share: None, ..disk })
}
