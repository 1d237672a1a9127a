//! Keeps a connected VM in step with its disks: hot-plugged targets, new sizes, writer locks and
//! pinned memory. What is slow is done before the queues are stopped.

use super::Session;
use crate::socket::protocol::{BACKEND_CONFIG_CHANGE_MSG, VHOST_F_LOG_ALL};
use crate::socket::shared_memory::RegionTable;
use crate::socket::wire::Packet;
use crate::{Disks, MAX_TARGETS};
use rustix::net::{SendFlags, send};

impl Session {
    /// Serves a new set of SCSI targets, in which `number` has been added or removed.
    pub fn set_targets(&mut self, disks: Disks, number: usize) {
        self.expose(&self.memory.table, &disks);
        // The first try at a lock may be slow too, so it is also made while the queues run.
        let mut is_deferred = false;
        if let Some(disk) = disks.target(number)
            && (self.locks.is_writer() || self.has_started_rings())
        {
            self.locks.acquire(&disks, &self.context);
            is_deferred = self.locks.note_hot_plug(disk);
        }
        self.stop_all();
        self.disks = disks;
        self.locks.keep_only(&self.disks);
        if !is_deferred {
            self.events.note_hot_plug(self.features, &self.disks, number);
        }
        self.reconcile();
    }

    /// Tells the guest that a disk has a new size.
    pub fn announce_sizes(&mut self) {
        if matches!(self.disks, Disks::Scsi(_)) {
            // The queues read their disks' sizes when they start.
            self.stop_all();
            self.events.note_sizes(self.features, &self.disks);
            self.reconcile();
        } else if let Some(channel) = &self.backend_channel {
            // The front end then reads virtio-blk's configuration again. If the channel is full, it
            // already holds such a request.
            let request = Packet::message(BACKEND_CONFIG_CHANGE_MSG, &[], Vec::new());
            let _ = send(channel, &request.bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }

    /// Pins the guest's memory and maps it for DMA, if a disk gains by that and it is safe.
    pub(super) fn expose(&self, table: &RegionTable, disks: &Disks) {
        let settings = &self.context.settings;
        let pin = || table.files.iter().try_for_each(|(_, file)| file.expose());
        if disks.want_exposed_memory()
            && let Err(error) = settings.pinning.pin_if_safe(self.socket.get(), pin)
            && self.context.may_log()
        {
            tracing::warn!("{}: its data will be copied: {error}", settings.name);
        }
    }

    /// A VM takes its disks' locks when its rings start, and keeps them through pauses and resets.
    /// If its rings stop while dirty pages are logged, it is a migration's source and is done
    /// writing.
    pub(super) fn reconcile_locks(&mut self) {
        if self.has_started_rings() {
            self.locks.acquire(&self.disks, &self.context);
            if self.has_used_rings() {
                self.locks.note_earlier_use();
            }
        } else if self.features & VHOST_F_LOG_ALL != 0 {
            self.locks.release_for_migration();
        }
        for number in 0..MAX_TARGETS {
            if self.disks.target(number).is_some_and(|disk| self.locks.admit(disk)) {
                self.stop_all();
                self.events.note_hot_plug(self.features, &self.disks, number);
            }
        }
    }
}
