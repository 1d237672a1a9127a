//! The old process's part: it pauses all I/O, and closes its storage from the top of each stack
//! down.
//!
//! Bdevs whose data is in memory stay open, so that nothing is lost if the upgrade fails.

use super::error::HandoverError;
use super::memory::copy_out;
use super::{Handover, Manifest, packet_of};
use crate::drives::{Drive, either};
use crate::graph::Graph;
use crate::inventory::{Part, open_parts};
use crate::parallel::all_at_once;
use crate::resource::Call;
use crate::shutdown::release_held_requests;
use crate::target::{Export, PendingCall, Target};
use bdev::DataLocation;
use std::sync::Arc;
use std::time::Duration;
use vhost::Controller;

impl Target {
    /// Fails if something that is open now could not be opened again.
    pub fn check_handover(&self) -> Result<(), HandoverError> {
        self.bdevs.list().iter().try_for_each(|bdev| bdev.backend().check_reopening(bdev))?;
        // A store that has failed may not close, or may not open again.
        self.stores.list().iter().try_for_each(|store| match store.fault() {
            Some(fault) => {
                Err(HandoverError::StoreFailed { bdev: store.device().name().into(), fault })
            }
            None => Ok(()),
        })
    }

    /// Unpins the guests' memory while they are still served, since closing a drive would otherwise
    /// do it within their pause. [`resume`](Self::resume) has it pinned again.
    pub fn unpin_guests(&self, drain_timeout: Duration) {
        all_at_once(self.controllers.list(), |controller| controller.unpin(drain_timeout));
    }

    /// Stops all I/O and closes all that the next process must open. No call may run meanwhile.
    /// After an error too, `handover` has what [`take_over`](Self::take_over) needs to go on.
    pub fn release(
        &self,
        handover: &mut Handover,
        drain_timeout: Duration,
    ) -> Result<(), HandoverError> {
        // The graph is built first, to keep that work out of the guests' pause.
        let parts = open_parts(self);
        suspend(self, handover, drain_timeout)?;
        // A drive may have failed meanwhile.
        self.check_handover()?;
        close_all(self, parts, &mut handover.manifest)?;
        for bdev in self.bdevs.list() {
            let is_in_memory = bdev.capabilities().location == DataLocation::Memory;
            if is_in_memory && bdev.backend().may_have_data(0, bdev.size_bytes()) {
                handover.memories.push(packet_of(copy_out(self, &bdev)?));
                handover.manifest.memories.push(bdev.name().into());
            }
        }
        Ok(())
    }
}

/// Drains and suspends the controllers and the NVMe-oF target, and notes the configuration.
fn suspend(
    target: &Target,
    handover: &mut Handover,
    timeout: Duration,
) -> Result<(), HandoverError> {
    let Handover { manifest, controllers, .. } = handover;
    release_held_requests(target);
    let (is_nvmf_drained, suspended) = bdev::limits::suspended(|| {
        let suspend = |it: Arc<Controller>| it.suspend(timeout).map(|packets| (it, packets));
        (target.nvmf.suspend(Some(timeout)), all_at_once(target.controllers.list(), suspend))
    });
    // The configuration is read only now, because a guest's last request may have changed it.
    manifest.calls = target.live_calls(Export::Handover);
    let entry = |PendingCall { call, error }| {
        (call.method.name.into(), call.params, error.code, error.message)
    };
    manifest.pending = target.pending.list().into_iter().map(entry).collect();
    let mut result = if is_nvmf_drained { Ok(()) } else { Err(HandoverError::NvmfNotDrained) };
    for outcome in suspended {
        match outcome {
            Ok((controller, packets)) => {
                manifest.controllers.push((controller.name().into(), packets.packets.len()));
                controllers.push(packets);
            }
            Err(error) => result = Err(error.into()),
        }
    }
    result
}

/// Returns the first error. It goes on after a failure of storage, because a split or a drive that
/// is partly closed could not be made again. What the failed part uses then refuses to close.
fn close_all(
    target: &Target,
    parts: Graph<Part>,
    manifest: &mut Manifest,
) -> Result<(), HandoverError> {
    let mut results = Vec::new();
    for batch in parts.dependents_first() {
        let (mut drives, mut clusters) = (Vec::new(), Vec::new());
        for part in batch {
            match part {
                Part::Controller(controller) => target.controllers.remove(&controller)?,
                Part::NvmfTarget => target.nvmf.clear(),
                Part::Store(store) => results
                    .push(target.stores.hand_over(&store).map_err(HandoverError::StoreStillOpen)),
                Part::Bdev(bdev) => match bdev.capabilities().location {
                    DataLocation::Memory | DataLocation::Nowhere => {}
                    DataLocation::Persistent | DataLocation::Bases => results
                        .push(target.bdevs.remove(&[bdev]).map_err(HandoverError::BdevStillOpen)),
                },
                Part::Drive(drive) => drives.push(drive),
                Part::CephCluster(name) => clusters.push(name),
            }
        }
        // A drive stays while any of its bdevs does, as those of the simulated drive always do.
        drives.retain(|drive| drive.bdevs.iter().all(|it| target.bdevs.get(it.name()).is_err()));
        for (name, cause) in all_at_once(drives, |it| close_drive(target, it)).into_iter().flatten()
        {
            let error = HandoverError::DriveNotShutDown { name: name.clone(), cause };
            make_attach_pending(target, manifest, &name, &error);
            results.push(Err(error));
        }
        // After a failure, an image may still be using its cluster.
        if results.iter().all(Result::is_ok) {
            all_at_once(clusters, |name| target.clusters.disconnect(&name));
        }
    }
    results.into_iter().collect()
}

/// Returns the drive's name and the cause if it may not have saved its cache.
fn close_drive(target: &Target, drive: Arc<Drive>) -> Option<(String, nvme::Error)> {
    target.drives.remove(&drive);
    let checked = if drive.may_cache_writes() { either!(drive, check) } else { Ok(()) };
    let cause = checked.and_then(|()| either!(drive, shut_down)).err()?;
    Some((drive.name().into(), cause))
}

/// Keeps a drive that may have lost writes from being attached again, after which it would complete
/// a guest's flush as if those writes were safe. `EIO` keeps the automatic retries away from it
/// too.
fn make_attach_pending(
    target: &Target,
    manifest: &mut Manifest,
    drive: &str,
    error: &HandoverError,
) {
    let attaches_it = |(method, params): &mut Call| {
        let method = target.table.find(method);
        method.is_ok_and(|it| it.dependencies_of(params).nvme_controller() == Some(drive))
    };
    let calls = manifest.calls.extract_if(.., attaches_it);
    manifest
        .pending
        .extend(calls.map(|(method, params)| (method, params, -libc::EIO, error.to_string())));
}
