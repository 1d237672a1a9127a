//! Pins and unpins a session's guest memory.
//!
//! Both are slow, so they are done to a mapping that the queues are not using. The queues run on
//! meanwhile with their data copied, and stop only to change from one mapping to the other.

use super::Session;
use crate::pinning::fault_signal;
use crate::socket::shared_memory::RegionTable;
use crate::{Disks, peer};

impl Session {
    /// `table` in pinned mappings, if a disk gains by that, it is safe, and it is not so already.
    pub(super) fn pinned(&mut self, table: &RegionTable, disks: &Disks) -> Option<RegionTable> {
        if !disks.want_exposed_memory() {
            return None;
        }
        let (context, socket) = (&self.context, self.socket.get());
        if self.is_upgrading {
            context.settings.pinning.note_upgrade();
            return None;
        }
        let pinned = context.settings.pinning.pin_if_safe(socket, || {
            if self.pinned_faults.is_none() {
                self.pinned_faults = Some(context.watches.watch(fault_signal()?.try_clone()?)?);
            }
            table.pinned(peer::pid(socket))
        });
        if let Err(error) = &pinned
            && context.may_log()
        {
            tracing::warn!("{}: its data will be copied: {error}", context.settings.name);
        }
        pinned.ok()?.filter(|_| table.files.iter().any(|(_, file)| !file.is_pinned))
    }

    /// Moves the queues to other mappings of the same memory, and returns the old ones.
    fn remap(&mut self, table: RegionTable) -> RegionTable {
        self.stop_all();
        let old = std::mem::replace(&mut self.memory.table, table);
        self.reconcile();
        old
    }

    /// Gives the pinned mappings up ahead of an upgrade. Dropping the result unpins them, unless
    /// another controller still has them.
    pub fn unpin_for_upgrade(&mut self) -> Option<RegionTable> {
        self.is_upgrading = true;
        if !self.memory.table.files.iter().any(|(_, file)| file.is_pinned) {
            return None;
        }
        // After an error the memory is unpinned when its drives close, which is only slower.
        let table = self.memory.unpinned().ok()?;
        self.context.settings.pinning.note_upgrade();
        Some(self.remap(table))
    }

    pub fn pin_after_upgrade(&mut self) {
        self.is_upgrading = false;
        if let Some(table) = self.pinned(&self.memory.table.clone(), &self.disks.clone()) {
            self.remap(table);
        }
    }
}
