//! Stops a target for good. Every completed write is made durable, and one device's failure does
//! not keep the others from their flush.

use crate::drives::either;
use crate::inventory::{Part, open_parts};
use crate::parallel::all_at_once;
use crate::save::save_without_reconciling;
use crate::state_dir::StateDir;
use crate::target::{ATTEMPT_TIMEOUT, Target};
use std::sync::Arc;

#[derive(Debug, thiserror::Error)]
pub enum ShutdownError {
    #[error(transparent)]
    Flush(bdev::Error),
    #[error("{name}: {cause}")]
    Drive { name: String, cause: nvme::Error },
    #[error(transparent)]
    Store(lvol_bdev::Error),
}

/// Fails the requests that a backend holds back on purpose, which a drain would wait for in vain.
pub fn release_held_requests(target: &Target) {
    target.bdevs.list().iter().for_each(|bdev| bdev.backend().release_held_requests());
}

impl Target {
    /// Lets all requests finish, removes the vhost sockets, flushes every device and shuts the
    /// drives down. Returns the first error.
    pub fn shut_down(&self) -> Result<(), ShutdownError> {
        self.gate.stop();
        release_held_requests(self);
        bdev::limits::suspended(|| {
            self.gate.wait_until_idle();
            self.await_retries(ATTEMPT_TIMEOUT).unwrap_or_else(|error| tracing::warn!("{error}"));
            // Without its journal the file is easy to edit, and any release can read it.
            if self.state_dir.as_ref().is_some_and(StateDir::has_own_journal) {
                save_without_reconciling(self).unwrap_or_else(|error| tracing::warn!("{error}"));
            }
            all_at_once(self.controllers.list(), |it| {
                it.stop(true).expect("a forced stop cannot be refused")
            });
            self.nvmf.suspend(None);
        });
        let write_through = self.drives.stop_waiting();
        let finished = self.stores.finish().map_err(ShutdownError::Store);

        let mut results = Vec::new();
        // These may each wait out a time-out, so they are left until after the last flush.
        let (mut leaves, mut drives, mut clusters) = (Vec::new(), Vec::new(), Vec::new());
        for part in open_parts(self).dependents_first().flatten() {
            match part {
                Part::Bdev(leaf) if leaf.bases().is_empty() => {
                    let flushed = self.flush(&leaf).map_err(ShutdownError::Flush);
                    let may_lose_writes = !write_through.iter().any(|it| Arc::ptr_eq(it, &leaf));
                    results.extend(may_lose_writes.then_some(flushed));
                    leaves.push(leaf);
                }
                // A layer may write to its bases here, and they are flushed after it.
                Part::Bdev(layer) => layer.backend().shut_down(),
                Part::Drive(drive) => drives.push(drive),
                Part::CephCluster(name) => clusters.push(name),
                // These were stopped above.
                Part::Controller(_) | Part::NvmfTarget | Part::Store(_) => {}
            }
        }
        results.extend(all_at_once(drives, |drive| {
            let failed = |cause| ShutdownError::Drive { name: drive.name().into(), cause };
            either!(drive, shut_down).map_err(failed)
        }));
        all_at_once(leaves, |leaf| leaf.backend().shut_down());
        all_at_once(clusters, |name| self.clusters.disconnect(&name));
        results.into_iter().chain([finished]).collect()
    }
}
