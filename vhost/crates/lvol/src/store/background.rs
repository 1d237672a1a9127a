//! The work that the host triggers with no request: checking ownership, and deferred clean-up.

use super::Store;
use crate::format::superblock::VERSION;
use crate::{Error, Host};

impl<H: Host> Store<H> {
    /// Checks that this process still owns the store, and recovers from a fault or a lost cache.
    /// The host must call it every [`LEASE_MS`](crate::LEASE_MS), since writes in place get no
    /// other check.
    pub fn watch(&mut self) -> Result<(), Error> {
        if self.device.ended() == Some(&Error::Closed) {
            return Ok(());
        }
        self.distrust_log_on_error(|store| store.device.check_owner())?;
        if std::mem::take(&mut self.is_claim_due) {
            self.claim_or_show_fault()?;
        }
        // A store of an older format is rewritten only for a change, so an upgrade can be undone.
        let may_write = self.device.is_claimed() && self.log.superblock().version == VERSION;
        if self.has_written || may_write && self.clusters_to_clear() > 0 {
            self.begin()?;
            self.publish();
        }
        self.set_fault(None);
        Ok(())
    }

    /// Whether [`do_background_work`](Self::do_background_work) has anything to do.
    pub fn has_background_work(&self) -> bool {
        let has_work = !self.unflushed.is_empty()
            || self.state.clusters.has_held()
            || self.clusters_to_clear() > 0
            || self.reserve_is_due;
        has_work && !self.needs_checkpoint
    }

    /// Does a short step of the work that can wait: syncing, clearing freed clusters, and freeing
    /// space that the metadata no longer needs.
    pub fn do_background_work(&mut self) -> Result<(), Error> {
        self.begin()?;
        self.sync()?;
        self.shrink_metadata()?;
        self.clear_step()?;
        if std::mem::take(&mut self.reserve_is_due) {
            match self.complete_reserve() {
                // What is missing counts against the free space, and is tried at the next opening.
                Err(Error::NoRoom | Error::MetadataFull) => {}
                result => result?,
            }
        }
        Ok(())
    }
}
