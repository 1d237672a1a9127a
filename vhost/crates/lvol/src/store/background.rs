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
        self.follow_cache()?;
        self.set_fault(None);
        Ok(())
    }

    /// Notices that the device's cache was turned on or off.
    fn follow_cache(&mut self) -> Result<(), Error> {
        let has_cache = self.device.host.has_volatile_cache();
        if has_cache != self.has_cache && self.has_written {
            self.has_cache = true;
            self.flush()?;
            self.publish();
        }
        self.has_cache = has_cache;
        Ok(())
    }

    /// Replaces a long log by a checkpoint, so that the store opens quickly. A store of an older
    /// format is left as it is.
    pub fn shorten_log(&mut self) -> Result<(), Error> {
        const QUICKLY_READ_BYTES: u64 = 256 << 10;
        let is_long = self.log.len_bytes() > 2 * self.state.checkpoint_bytes() + QUICKLY_READ_BYTES;
        if is_long && self.log.superblock().version == VERSION && !self.device.host.is_read_only() {
            self.begin()?;
            self.checkpoint(*self.log.superblock(), self.segments.len())?;
            self.publish();
        }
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
