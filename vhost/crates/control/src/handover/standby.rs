//! Makes as much of a target as can exist beside the process that still serves it: its files, the
//! stores on them, and the limits and controllers of their bdevs. None of it gets a request until
//! the stores have been activated.

use super::error::HandoverError;
use super::take_over::Handover;
use crate::client::run_directly;
use crate::methods::lvols::EXAMINE;
use crate::resource::Subject;
use crate::restore::{Guests, Step, walk};
use crate::target::{Invocation, Target};
use backends::file::descriptor_of;
use lvol_bdev::StoreHandle;
use std::sync::Arc;

/// Opens the store of a `bdev_examine` in standby, if it lies on files alone.
fn open_store(target: &Target, call: &Invocation) -> Option<Arc<StoreHandle>> {
    let bdev = target.bdevs.get(call.params["name"].as_str()?).ok()?;
    let is_on_files = bdev.stack().all(|layer| match layer.bases() {
        [] => descriptor_of(layer).is_some(),
        _ => target.store_of_volume(layer).is_none(),
    });
    let uuid = call.params["uuid"].as_str()?.parse().ok();
    let uuid = uuid.filter(|_| is_on_files && !bdev.read_only())?;
    let opened = target.stores.open_in_standby(&bdev, uuid);
    opened.inspect_err(|error| tracing::info!("a store is left for the pause: {error}")).ok()?
}

impl Handover {
    /// Makes the calls that can be made before the pause, and keeps the rest. A controller needs
    /// its listener, so those are left out unless `with_controllers`.
    pub(super) fn make_in_standby(
        &mut self,
        target: &Arc<Target>,
        with_controllers: bool,
    ) -> Result<(), HandoverError> {
        let (mut later, mut result) = (Vec::new(), Ok(()));
        walk(target, std::mem::take(&mut self.calls), Guests::NotPaused, |batch| {
            for Step { position, call, dependencies } in batch {
                let Invocation { method, params } = &call;
                let is_ready = result.is_ok()
                    && dependencies.needs.iter().all(|need| target.has(need))
                    && (with_controllers
                        || !matches!(call.subject(), Some(Subject::Controller(_))));
                if is_ready && method.runs_in_standby {
                    let made = run_directly(target, method, params.clone());
                    let failed = |cause| HandoverError::CallFailed { method: method.name, cause };
                    result = made.map(drop).map_err(failed);
                } else if is_ready
                    && method.name == EXAMINE
                    && let Some(store) = open_store(target, &call)
                {
                    self.standby_stores.push(store);
                } else {
                    later.push((position, call));
                }
            }
        });
        later.sort_by_key(|(position, _)| *position);
        self.calls = later.into_iter().map(|(_, call)| call).collect();
        result
    }
}
