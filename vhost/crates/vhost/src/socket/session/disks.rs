//! Keeps a connected VM in step with its disks: hot-plugged targets, new sizes and writer locks.
//! What is slow is done before the queues are stopped.

use super::Session;
use crate::socket::protocol::VHOST_F_LOG_ALL;
use crate::{Disks, MAX_TARGETS};

impl Session {
    /// Serves a new set of SCSI targets, in which `number` has been added or removed.
    pub fn set_targets(&mut self, disks: Disks, number: usize) {
        let pinned = self.pinned(&self.memory.table.clone(), &disks);
        // The first try at a lock may be slow too, so it is also made while the queues run.
        let mut is_deferred = false;
        if let Some(disk) = disks.target(number)
            && (self.locks.is_writer() || self.has_started_rings())
        {
            self.locks.acquire(&disks, &self.context);
            is_deferred = self.locks.note_hot_plug(disk);
        }
        self.stop_all();
        // The old mappings are dropped last, when the queues run again.
        let _unpinned = pinned.map(|table| std::mem::replace(&mut self.memory.table, table));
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
        }
        self.reconcile();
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
