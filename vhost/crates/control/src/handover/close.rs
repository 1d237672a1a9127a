//! Closes parts of a target from the top of each stack down, so that they can be opened again.
//!
//! Bdevs whose data is in memory stay open, so that nothing is lost if the upgrade fails.

use super::error::HandoverError;
use crate::drives::{Drive, either};
use crate::graph::Graph;
use crate::inventory::Part;
use crate::parallel::all_at_once;
use crate::target::Target;
use bdev::DataLocation;
use std::sync::Arc;
use vhost::Controller;

/// Returns every error. It goes on after a failure of storage, because a split or a drive that is
/// partly closed could not be made again. What the failed part uses then refuses to close.
pub fn close_all(
    target: &Target,
    parts: Graph<Part>,
    mut before_closing: impl FnMut(&Controller) -> Result<(), vhost::Error>,
) -> Vec<HandoverError> {
    let mut errors = Vec::new();
    for batch in parts.dependents_first() {
        let (mut drives, mut clusters) = (Vec::new(), Vec::new());
        for part in batch {
            match part {
                Part::Controller(controller) => {
                    let ready = before_closing(&controller);
                    if let Err(error) = ready.and_then(|()| target.controllers.remove(&controller))
                    {
                        errors.push(error.into());
                        return errors;
                    }
                }
                Part::NvmfTarget => target.nvmf.clear(),
                Part::Store(store) => errors.extend(
                    target.stores.hand_over(&store).err().map(HandoverError::StoreStillOpen),
                ),
                Part::Bdev(bdev) => match bdev.capabilities().location {
                    DataLocation::Memory | DataLocation::Nowhere => {}
                    DataLocation::Persistent | DataLocation::Bases => errors.extend(
                        target.bdevs.remove(&[bdev]).err().map(HandoverError::BdevStillOpen),
                    ),
                },
                Part::Drive(drive) => drives.push(drive),
                Part::CephCluster(name) => clusters.push(name),
            }
        }
        // A drive stays while any of its bdevs does, as those of the simulated drive always do.
        drives.retain(|drive| drive.bdevs.iter().all(|it| target.bdevs.get(it.name()).is_err()));
        errors.extend(all_at_once(drives, |it| close_drive(target, it)).into_iter().flatten());
        // After a failure, an image may still be using its cluster.
        if errors.is_empty() {
            all_at_once(clusters, |name| target.clusters.disconnect(&name));
        }
    }
    errors
}

/// Returns an error if the drive may not have saved its cache.
fn close_drive(target: &Target, drive: Arc<Drive>) -> Option<HandoverError> {
    target.drives.remove(&drive);
    let checked = if drive.may_cache_writes() { either!(drive, check) } else { Ok(()) };
    let cause = checked.and_then(|()| either!(drive, shut_down)).err()?;
    Some(HandoverError::DriveNotShutDown { name: drive.name().into(), cause })
}
