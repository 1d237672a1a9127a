//! The steps that every change is made of: begin, commit, flush, sync and publish.
//!
//! The state in memory is always right. After any error that leaves the log on the device in doubt,
//! writes in place stop, and the next change starts by writing a checkpoint.

use super::Store;
use crate::format::bytes::Field;
use crate::format::record::Record;
use crate::format::superblock::Superblock;
use crate::{Error, Host, Map, VolumeId};
use bdev::Status;

impl<H: Host> Store<H> {
    pub(super) fn publish(&mut self) {
        self.note_cache_losses();
        let is_lost = self.device.ended().is_some_and(|error| *error != Error::Closed);
        let revoked = is_lost.then(|| Map { revoked: true, ..Map::empty(self.geometry()) });
        for id in std::mem::take(&mut self.state.changed) {
            let durability = self.durability(id);
            let volume = self.state.volumes.get_mut(&id).map(|volume| {
                let map = &mut volume.map;
                (map.durable, map.flushable_at) = durability;
                (&volume.info, revoked.as_ref().unwrap_or(map))
            });
            self.device.host.publish(id, volume);
        }
    }

    /// The fields `durable` and `flushable_at` of a volume's next map.
    pub(super) fn durability(&self, id: VolumeId) -> (bool, Option<u64>) {
        let is_durable = !self.unflushed.contains(&id);
        let is_flushable = is_durable && !self.flush_failures.contains(&id);
        (is_durable, is_flushable.then_some(self.cache_losses))
    }

    /// The device reports a cache loss to one flush at most. So the store remembers to fail the
    /// next flush of every volume that may have lost writes.
    pub(super) fn note_cache_losses(&mut self) {
        if self.cache_losses != self.device.cache_losses() {
            self.cache_losses = self.device.cache_losses();
            self.flush_failures.extend(&self.written);
            self.state.changed.extend(self.state.volumes.keys());
        }
    }

    pub(super) fn set_fault(&mut self, fault: Option<Error>) {
        if self.fault != fault {
            self.device.host.publish_fault(fault.as_ref());
            self.fault = fault;
        }
    }

    pub(super) fn freeze_all(&mut self) {
        let ids: Vec<_> = self.state.volumes.keys().copied().collect();
        ids.into_iter().for_each(|id| self.state.freeze(id));
        self.publish();
    }

    /// Called when the device may have lost what was written since the last flush. It may then hold
    /// the old map or the new one, so writes in place must stop until a checkpoint has decided
    /// which.
    fn distrust_log(&mut self) {
        self.needs_checkpoint = true;
        self.freeze_all();
        self.device.host.quiesce();
    }

    /// Runs a step after whose failure the log cannot be trusted.
    pub(super) fn distrust_log_on_error(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Err(error) = step(self) else { return Ok(()) };
        let error = self.device.ended().cloned().unwrap_or(error);
        if !self.needs_checkpoint || self.fault.as_ref() != Some(&error) {
            self.distrust_log();
        }
        if error.status() != Status::NoSpace {
            self.set_fault(Some(error.clone()));
        }
        Err(error)
    }

    /// Starts a new log that has the first `segment_count` segments, and frees the others.
    pub(super) fn checkpoint(
        &mut self,
        shape: Superblock,
        segment_count: usize,
    ) -> Result<(), Error> {
        let mut records = self.state.checkpoint();
        let shrinks = segment_count < self.segments.len();
        // A log that shrinks still has room for twice the state.
        let capacity_bytes =
            if shrinks { 2 * self.state.checkpoint_bytes() } else { self.usable_metadata_bytes() };
        self.list_dirty(&mut records, capacity_bytes);
        self.distrust_log_on_error(|store| {
            let segments = &store.segments[..segment_count];
            Ok(store.log.checkpoint(&mut store.device, shape, segments, &records)?)
        })?;
        self.state.clusters.reshape(shape.total_clusters, shape.metadata_clusters());
        for cluster in self.segments.drain(segment_count..).flatten() {
            self.state.clusters.set_metadata(cluster, false);
        }
        (self.needs_checkpoint, self.has_written) = (false, true);
        self.set_fault(None);
        self.note_flush();
        Ok(())
    }

    /// Every change starts with this. From here on, a lost cache makes the next flush fail.
    pub(super) fn begin(&mut self) -> Result<(), Error> {
        assert!(self.unfinished.is_empty(), "a change waits for the reactors' batches");
        if self.device.has_lost_cache() || self.log.has_failed_page() {
            self.distrust_log();
            // The loss may have been reported only after the flush that followed their zeroing.
            self.drop_ready();
        }
        self.repair_log()?;
        self.trim_reserve()
    }

    /// Writes a checkpoint if the log on the device may differ from the state.
    pub(super) fn repair_log(&mut self) -> Result<(), Error> {
        match self.device.ended().cloned() {
            Some(Error::Closed) => return Err(Error::Closed),
            Some(error) => return self.distrust_log_on_error(|_| Err(error)),
            None if !self.needs_checkpoint => return Ok(()),
            None => {}
        }
        if self.device.host.is_read_only() {
            return Err(Status::ReadOnly.into());
        }
        self.distrust_log_on_error(Self::claim)?;
        self.restore_allocation();
        self.checkpoint(*self.log.superblock(), self.segments.len())
    }

    /// Applies records and writes them as one commit, which then survives a crash of the process.
    /// After an error they stay applied, and the next checkpoint includes them.
    pub(super) fn commit(&mut self, records: Vec<Record>) -> Result<(), Error> {
        assert!(!self.needs_checkpoint, "a change repairs the log first, and stops at an error");
        let mut commit = Vec::new();
        for record in records {
            record.put(&mut commit);
            if let Record::Set(id, ..) = record {
                self.unflushed.insert(id);
            }
            self.state.apply(record).expect("a new record is valid");
        }
        match commit.is_empty() {
            true => Ok(()),
            false if self.can_append(&commit) => self.append(&commit),
            false => self.checkpoint(*self.log.superblock(), self.segments.len()),
        }
    }

    fn append(&mut self, commit: &[u8]) -> Result<(), Error> {
        self.distrust_log_on_error(|store| Ok(store.log.append(&mut store.device, commit)?))?;
        if !self.has_cache {
            self.log.note_flush();
            self.note_flush();
        }
        Ok(())
    }

    pub(super) fn flush(&mut self) -> Result<(), Error> {
        // A flush declares the log's pages durable, so any that may be lost must be replaced first.
        self.repair_log()?;
        self.distrust_log_on_error(|store| Ok(store.log.flush(&mut store.device)?))?;
        self.note_flush();
        Ok(())
    }

    fn note_flush(&mut self) {
        self.state.changed.append(&mut self.unflushed);
    }

    /// Makes all commits durable and waits for I/O through old maps. That releases every held
    /// cluster.
    pub(super) fn sync(&mut self) -> Result<(), Error> {
        self.repair_log()?;
        if !self.log.is_flushed() {
            self.flush()?;
        }
        self.publish();
        if self.state.clusters.has_held() {
            self.device.host.quiesce();
            self.state.clusters.release();
        }
        Ok(())
    }
}
