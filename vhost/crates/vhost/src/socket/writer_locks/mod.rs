//! A VM's right to write to disks that other hosts can reach too.
//!
//! No request reaches a writable disk before its lock is held. A refusal is final for the
//! connection: a VM that kept trying would get in as soon as the owner's target was restarted or
//! upgraded.

mod lock;

use super::context::Context;
use crate::{Disk, Disks};
use lock::{Lock, MAX_WAIT, State};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Guests that share a scsi disk keep each other out with reservations.
fn needs_lock(disk: &Disk) -> bool {
    !disk.read_only() && !disk.is_shared()
}

/// One connection's locks.
#[derive(Default)]
pub struct WriterLocks(Vec<Lock>);

impl WriterLocks {
    fn state_of(&self, disk: &Disk) -> Option<State> {
        self.0.iter().find(|lock| lock.is_for(disk)).map(|lock| lock.state)
    }

    /// Begins to take the locks that have not been asked for yet.
    pub fn acquire(&mut self, disks: &Disks, context: &Arc<Context>) {
        for disk in disks.iter().filter(|disk| needs_lock(disk)) {
            if self.state_of(disk).is_none() {
                self.0.push(Lock::acquire(disk.bdev(), context));
            }
        }
    }

    /// Notes that the VM is continuing with disks that it had, as after a migration or an upgrade.
    pub fn note_earlier_use(&self) {
        self.0.iter().flat_map(|lock| &lock.was_used_before).for_each(|it| it.store(true, Relaxed));
    }

    /// Notes that a disk, whose lock was just asked for, is new to a running VM. Returns true if
    /// the lock is not held yet. The VM then runs on without the disk until [`admit`](Self::admit).
    pub fn note_hot_plug(&mut self, disk: &Disk) -> bool {
        let Some(lock) = self.0.iter_mut().find(|lock| lock.is_for(disk)) else { return false };
        (lock.was_used_before, lock.is_deferred) = (None, lock.state != State::Held);
        lock.is_deferred
    }

    /// Lets the VM use a deferred disk if its lock is held by now. Returns whether that has
    /// happened.
    pub fn admit(&mut self, disk: &Disk) -> bool {
        let deferred = self.0.iter_mut().find(|lock| lock.is_deferred && lock.is_for(disk));
        deferred.is_some_and(|lock| {
            lock.update();
            lock.is_deferred = lock.state != State::Held;
            !lock.is_deferred
        })
    }

    /// The disks that the VM may use, which leaves out SCSI targets that are deferred or refused.
    /// `None` while any other lock is still being tried, and if a blk disk was refused.
    pub fn usable(&mut self, disks: &Disks) -> Option<Disks> {
        self.0.iter_mut().for_each(Lock::update);
        let state = |disk: &Disk| match self.0.iter().find(|lock| lock.is_for(disk)) {
            _ if !needs_lock(disk) => Some(State::Held),
            Some(lock) if lock.is_deferred => Some(State::Refused),
            lock => lock.map(|lock| lock.state),
        };
        if disks.iter().any(|disk| matches!(state(disk), None | Some(State::Trying))) {
            return None;
        }
        let held = |disk: &Arc<Disk>| (state(disk) == Some(State::Held)).then(|| disk.clone());
        match disks {
            Disks::Blk(disk) => held(disk).map(Disks::Blk),
            Disks::Scsi(targets) => {
                Some(Disks::Scsi(targets.each_ref().map(|it| it.as_ref().and_then(held))))
            }
        }
    }

    /// Whether the VM has any lock, or is trying to get one.
    pub fn is_writer(&self) -> bool {
        self.0.iter().any(|lock| lock.state != State::Refused)
    }

    /// A bit for each disk, in the order of [`Disks::iter`], which is set if the VM was refused it.
    pub fn refusals(&self, disks: &Disks) -> u8 {
        let refused = |disk: &Arc<Disk>| u8::from(self.state_of(disk) == Some(State::Refused));
        disks.iter().zip(0..).map(|(disk, index)| refused(disk) << index).sum()
    }

    /// Takes over a predecessor's [`refusals`](Self::refusals).
    pub fn restore_refusals(&mut self, disks: &Disks, refusals: u8, context: &Context) {
        for (disk, _) in disks.iter().zip(0..).filter(|(_, index)| refusals >> index & 1 == 1) {
            let bdev = disk.bdev();
            context.report(format!(
                "the VM is refused {}, which had another writer; stop and start this VM",
                bdev.name()
            ));
            self.0.push(Lock::refused(bdev));
        }
    }

    /// Gives back the locks of all disks but these. None of their requests may be in flight.
    pub fn keep_only(&mut self, disks: &Disks) {
        let is_gone = |lock: &mut Lock| !disks.iter().any(|disk| lock.is_for(disk));
        self.0.extract_if(.., is_gone).for_each(|lock| lock.release(MAX_WAIT));
    }

    /// Gives all locks back, for a migration's destination. No request may be in flight.
    pub fn release_for_migration(&mut self) {
        let is_ours = |lock: &mut Lock| lock.state != State::Refused;
        self.0.extract_if(.., is_ours).for_each(|lock| lock.release(MAX_WAIT));
    }

    /// Gives all locks back, however long that takes, so that the disks can be closed.
    pub fn release_all(&mut self) {
        self.0.drain(..).for_each(|lock| lock.release(Duration::MAX));
    }
}
