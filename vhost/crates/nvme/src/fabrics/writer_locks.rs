//! Tracks the writer locks that this host's guests hold on a remote, and checks that the target
//! still has their reservations.
//!
//! A host that was preempted must not write again, even after the other host has left. So while a
//! lock is held, the reservation is checked at intervals, and before a new association carries I/O.

use super::association::Association;
use super::path::Subsystem;
use super::reservations::{Key, Reservations};
use crate::{Error, Holder};
use std::collections::BTreeMap;
use std::sync::Mutex;

#[derive(Default)]
struct Locks {
    held: Vec<Key>,
    /// Locks that were dropped, and whose reservations have not yet been released at the target.
    released: Vec<Key>,
    is_lost: bool,
}

/// The locks of each namespace. The mutex is held across commands, so that they run one at a time.
#[derive(Default)]
pub(super) struct WriterLocks(Mutex<BTreeMap<u32, Locks>>);

impl WriterLocks {
    pub fn lock(&self, reservations: &Reservations<'_>, key: Key) -> Result<(), Error> {
        let mut all = self.0.lock().unwrap();
        let locks = all.entry(reservations.nsid).or_default();
        if locks.is_lost {
            return Err(Error::Reserved(Holder::Preemptor));
        }
        if reservations.are_supported() {
            // A command that got no answer may still have been executed.
            let is_in_doubt = |error: &Error| !matches!(error, Error::Reserved(_));
            reservations.acquire(key).inspect_err(|error| {
                locks.released.extend(Some(key).filter(|_| is_in_doubt(error)));
            })?;
        } else {
            tracing::warn!(
                "{}: its target has no reservations, so nothing keeps another host from writing",
                reservations.subsystem.name
            );
        }
        locks.held.push(key);
        Ok(())
    }

    /// Drops a lock. Its reservation is released by the next call of `release`.
    pub fn unlock(&self, nsid: u32, key: Key) {
        let mut all = self.0.lock().unwrap();
        let locks = all.get_mut(&nsid).expect("it was locked");
        locks.held.swap_remove(locks.held.iter().position(|it| *it == key).expect("it is held"));
        locks.released.push(key);
        locks.is_lost &= !locks.held.is_empty();
    }

    /// Gives up a reservation of the whole namespace that no lock depends on.
    pub fn end_fence(&self, reservations: &Reservations<'_>) -> Result<(), Error> {
        let all = self.0.lock().unwrap();
        let locks = all.get(&reservations.nsid);
        let is_needed = locks.is_some_and(|it| !(it.held.is_empty() && it.released.is_empty()));
        if is_needed || !reservations.are_supported() {
            return Ok(());
        }
        reservations.release_whole()
    }

    /// Whether `verify` or `release` has anything to do.
    pub fn need_attention(&self) -> bool {
        self.0.lock().unwrap().values().any(|it| !(it.held.is_empty() && it.released.is_empty()))
    }

    /// Releases the reservations of the locks that were dropped.
    pub fn release(&self, association: &Association, subsystem: &Subsystem) -> Result<(), Error> {
        for (&nsid, locks) in &mut *self.0.lock().unwrap() {
            association.set_preempted(nsid, locks.is_lost);
            let reservations = Reservations { association, subsystem, nsid };
            while let Some(&key) = locks.released.last() {
                if reservations.are_supported() {
                    reservations.release(key, &locks.held)?;
                }
                locks.released.pop();
            }
        }
        Ok(())
    }

    /// Blocks every namespace that another host has taken. On a new association, it also acquires
    /// again any reservation that the target forgot because it restarted without persistence.
    pub fn verify(
        &self,
        association: &Association,
        subsystem: &Subsystem,
        is_new: bool,
    ) -> Result<(), Error> {
        for (&nsid, locks) in &mut *self.0.lock().unwrap() {
            let reservations = Reservations { association, subsystem, nsid };
            let needs_check =
                !locks.held.is_empty() && !locks.is_lost && !association.is_blocked(nsid);
            if needs_check && reservations.are_supported() {
                let report = reservations.report()?;
                for &key in locks.held.iter().filter(|&&key| !reservations.is_held(&report, key)) {
                    match (is_new && !report.persists).then(|| reservations.acquire(key)) {
                        None | Some(Err(Error::Reserved(_))) => locks.is_lost = true,
                        Some(result) => result?,
                    }
                }
                if locks.is_lost {
                    tracing::error!(
                        "{}: another host has taken namespace {nsid}; its requests fail until its \
                         guest here is stopped",
                        subsystem.name
                    );
                }
            }
            association.set_preempted(nsid, locks.is_lost);
        }
        Ok(())
    }
}
