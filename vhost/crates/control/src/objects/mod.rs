//! The methods for pools, disks, snapshots and jobs: what an operator works with.
//!
//! Each method that changes one is a single `Change`, which calls SPDK's methods as its steps.

// The methods.
mod disk_create;
mod disks;
mod jobs;
mod listing;
mod pools;
mod shares;
mod snapshots;
mod transfers;

// Their steps.
mod devices;
mod serving;
mod volumes;

// What all of them build on.
mod change;
mod cleanup;
mod diagnosis;
mod names;
mod step;
mod usage;

pub use cleanup::run_due_cleanups;
pub use usage::PoolLevels;

use crate::resource::{Call, Timing};
use crate::target::{Export, Method, Reply, Target};
use serde_json::{Value, json};
use std::sync::Arc;
use std::sync::atomic::Ordering;

pub const RESTORE_RECORDS: &str = "penstock_records_restore";

pub const METHODS: &[Method] = &[
    Method::action("penstock_pool_create", pools::create),
    Method::action("penstock_pool_set", pools::set),
    Method::action("penstock_pool_delete", pools::delete),
    Method::query("penstock_pool_list", listing::pools),
    Method::action("penstock_disk_create", disk_create::create),
    Method::action("penstock_disk_delete", disks::delete),
    Method::action("penstock_disk_resize", disks::resize),
    Method::action("penstock_disk_set_domain", disks::set_domain),
    Method::action("penstock_disk_set_controller", disks::set_controller),
    Method::action("penstock_disk_set_limit", disks::set_limit),
    Method::query("penstock_disk_list", listing::disks),
    Method::action("penstock_disk_snapshot", snapshots::take),
    Method::action("penstock_disk_rollback", snapshots::roll_back),
    Method::action("penstock_snapshot_delete", snapshots::delete),
    Method::query("penstock_snapshot_list", listing::snapshots),
    Method::action("penstock_disk_share", shares::share),
    Method::action("penstock_disk_unshare", shares::unshare),
    Method::action("penstock_disk_import", transfers::import),
    Method::action("penstock_disk_export", transfers::export),
    Method::query("penstock_job_list", jobs::list),
    Method::action("penstock_job_cancel", jobs::cancel),
    Method::change(RESTORE_RECORDS, restore_records).runs_in_standby().declares(|mut it| {
        // A controller admits only its disk's domain, which the records name.
        it.dependencies.timing = Some(Timing::Earliest);
        it
    }),
];

fn restore_records(target: &Arc<Target>, params: Value) -> Reply {
    target.has_saved_records.store(true, Ordering::Relaxed);
    target.records().restore(rpc::decode(params)?);
    Ok(true.into())
}

/// The call that restores the records.
pub fn config(target: &Target, export: Export) -> Vec<Call> {
    let records = match export {
        // Even empty records are written, to tell this configuration from one of the first release.
        Export::StateDir | Export::Handover => Some(json!(*target.records())),
        Export::ConfigFile => target.records().for_config_file().map(|records| json!(records)),
        Export::Search => None,
    };
    Vec::from_iter(records.map(|records| (RESTORE_RECORDS.into(), records)))
}
