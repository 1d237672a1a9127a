//! The state of SCSI logical units, reservations above all, as part of the configuration.

use super::saved_call;
use crate::errors::bdev_error;
use crate::params::params;
use crate::resource::{Call, Resource};
use crate::save::save_without_reconciling;
use crate::target::{Method, Reply, Target};
use rpc::Error;
use scsi::{Failure, Sense};
use serde_json::{Value, json};
use std::sync::{Arc, Weak};

pub const METHODS: &[Method] = &[
    Method::query("penstock_scsi_get_state", get_state),
    Method::change(SET_STATE, set_state)
        .on_base("bdev_name")
        .declares(|it| it.provides(Resource::ScsiState, "bdev_name")),
];

pub const SET_STATE: &str = "penstock_scsi_set_state";

fn get_state(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { bdev_name: String });
    Ok(json!(target.units.state(&target.bdevs.get(&bdev_name).map_err(bdev_error)?)))
}

fn set_state(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { bdev_name: String, state: scsi::Unit });
    let bdev = target.bdevs.get(&bdev_name).map_err(bdev_error)?;
    target.units.set_state(&bdev, state).map_err(Error::invalid_params)?;
    Ok(true.into())
}

/// These calls stand before the SCSI targets', so that a guest which a reservation shuts out is not
/// served even for a moment.
pub fn config(target: &Target) -> Vec<Call> {
    let states = target.bdevs.list().into_iter().map(|bdev| (target.units.state(&bdev), bdev));
    states
        .filter(|(state, _)| !state.is_blank())
        .map(|(state, bdev)| {
            saved_call(SET_STATE, json!({"bdev_name": bdev.name(), "state": state}))
        })
        .collect()
}

/// Whether the configuration has a call for the state of this bdev.
pub fn is_saved(target: &Target, bdev: &str) -> bool {
    target.bdevs.get(bdev).is_ok_and(|bdev| !target.units.state(&bdev).is_blank())
}

/// Saves the state when a guest changes it. It never waits for an upgrade or a shutdown, since
/// those may be waiting for that guest's request.
pub struct ScsiStateSaver(pub Weak<Target>);

impl vhost::StateStore for ScsiStateSaver {
    fn save(&self, change: &mut dyn FnMut()) -> Result<(), Failure> {
        // While the daemon starts or ends, its configuration is incomplete, and must not be saved.
        let target = self.0.upgrade().filter(|it| it.is_initialised()).ok_or(Failure::Busy)?;
        let _admission = target.gate.try_enter_background().ok_or(Failure::Busy)?;
        change();
        save_without_reconciling(&target).map_err(|error| {
            tracing::error!("a SCSI disk's state cannot be saved: {error}");
            Sense::INTERNAL_FAILURE.into()
        })
    }
}
