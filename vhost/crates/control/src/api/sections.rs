//! The sections of a saved configuration, and the calls that each lists for a target as it is now.
//!
//! The order is one in which `--json` and SPDK can run the calls from top to bottom.

use crate::client::{CLOSING_BRACKET, OPENING_BRACKET};
use crate::methods::{limits, lvols, nvme, nvmf, rbd, scheduler, vhost};
use crate::objects;
use crate::resource::{Call, Subject};
use crate::target::{Export, Section, Target};
use bdev::Bdev;
use serde_json::{Value, json};
use std::sync::Arc;

pub const SECTIONS: &[Section] = &[
    Section { name: "bdev", depends_on: &[], calls: bdev_section },
    Section { name: "scheduler", depends_on: &[], calls: |target, _| scheduler::config(target) },
    Section {
        name: "vhost_blk",
        depends_on: &["bdev"],
        calls: |target, _| vhost::blk_config(target),
    },
    Section {
        name: "vhost_scsi",
        depends_on: &["bdev"],
        calls: |target, _| vhost::scsi_config(target),
    },
    Section { name: "nvmf", depends_on: &["bdev"], calls: |target, _| nvmf::config(target) },
    Section { name: "penstock", depends_on: &["vhost_blk", "vhost_scsi"], calls: objects::config },
];

fn bdev_section(target: &Target, export: Export) -> Vec<Call> {
    let (mut calls, bdevs) = (Vec::from_iter(nvme::options_config(target)), target.bdevs.list());
    calls.extend(device_calls(target, &bdevs, export));
    calls.extend(limits::config(target, &bdevs));
    if !calls.is_empty() {
        calls.insert(0, (OPENING_BRACKET.into(), json!({"bdev_auto_examine": false})));
        calls.push((CLOSING_BRACKET.into(), Value::Null));
    }
    calls
}

/// The calls for the clusters, these bdevs and the stores on them.
fn device_calls(target: &Target, bdevs: &[Arc<Bdev>], export: Export) -> Vec<Call> {
    // A store in memory is gone at the next start, so only an upgrade opens it again.
    let keeps_memory = matches!(export, Export::Handover | Export::Search);
    let (mut calls, stores) = (rbd::clusters_config(target), target.stores.list());
    for bdev in bdevs {
        calls.extend(bdev.backend().config(bdev).map(|(method, params)| (method.into(), params)));
        if let Some(store) = stores.iter().find(|store| Arc::ptr_eq(store.device(), bdev))
            && (keeps_memory || bdev.is_persistent())
        {
            calls.push((lvols::EXAMINE.into(), json!({"name": bdev.name(), "uuid": store.uuid()})));
        }
    }
    calls
}

/// The calls that make one subject. Only its own part of the configuration is listed to find them.
pub fn calls_of(target: &Target, subject: &Subject) -> Vec<Call> {
    let mut calls = match subject {
        Subject::Controller(name) => {
            target.controllers.get(name).map(|it| vhost::calls_of(&it)).unwrap_or_default()
        }
        Subject::Subsystem(_) => nvmf::config(target),
        Subject::Device(name) => {
            // The call for a drive comes from its first namespace, and for a split from its first part.
            let namespaces = target.drives.get(name).map(|it| it.bdevs.clone()).unwrap_or_default();
            let named = [name, &format!("{name}p0")].map(|it| target.bdevs.get(it).ok());
            let bdevs: Vec<_> = named.into_iter().flatten().chain(namespaces).collect();
            device_calls(target, &bdevs, Export::StateDir)
        }
        Subject::Limit(name) => limits::config(target, target.bdevs.get(name).ok().as_slice()),
    };
    calls.retain(|(method, params)| {
        target.table.subject_of(method, params).as_ref() == Some(subject)
    });
    calls
}
