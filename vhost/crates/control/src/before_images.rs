//! Keeps a change of several steps out of the saved configuration until it commits.
//!
//! Before a change touches a subject, it records the subject's before-image: the calls that make it
//! as it is. Saves write those calls in place of the live ones, so a crash brings the subject back
//! as it was. A subject has one before-image at most, which keeps a second change away from it.

use crate::resource::{Call, Subject};
use std::collections::HashMap;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

#[derive(Default)]
pub struct BeforeImages(HashMap<Subject, Vec<Call>>);

impl BeforeImages {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, subject: &Subject) -> bool {
        self.0.contains_key(subject)
    }

    pub fn get(&self, subject: &Subject) -> Option<&Vec<Call>> {
        self.0.get(subject)
    }

    /// Returns false, and changes nothing, if the subject has a before-image already.
    pub fn insert(&mut self, subject: Subject, calls: Vec<Call>) -> bool {
        !self.contains(&subject) && self.0.insert(subject, calls).is_none()
    }

    pub fn remove(&mut self, subject: &Subject) -> Option<Vec<Call>> {
        self.0.remove(subject)
    }

    /// Controllers come last, as they do in the rest of a configuration.
    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        let mut images: Vec<_> = self.0.iter().collect();
        images.sort_by_key(|(subject, _)| matches!(subject, Subject::Controller(_)));
        images.into_iter().flat_map(|(_, calls)| calls)
    }
}

/// This lock also makes the live calls, the pending calls and the records one consistent picture.
/// It is never held across a wait for a device or a guest.
#[derive(Default)]
pub struct SharedBeforeImages {
    images: Mutex<BeforeImages>,
    removed: Condvar,
}

impl SharedBeforeImages {
    pub fn lock(&self) -> MutexGuard<'_, BeforeImages> {
        self.images.lock().unwrap()
    }

    /// Wakes those who wait in [`Self::lock_when_controllers_settle`].
    pub fn notify_removed(&self) {
        self.removed.notify_all();
    }

    /// Locks at a moment when no change may have taken an existing controller down, so that its
    /// disks do not seem to be gone. After two seconds it locks anyway.
    pub fn lock_when_controllers_settle(&self) -> MutexGuard<'_, BeforeImages> {
        const TIMEOUT: Duration = Duration::from_secs(2);
        let is_changing_a_controller = |images: &mut BeforeImages| {
            let mut images = images.0.iter();
            images.any(|(it, calls)| matches!(it, Subject::Controller(_)) && !calls.is_empty())
        };
        self.removed.wait_timeout_while(self.lock(), TIMEOUT, is_changing_a_controller).unwrap().0
    }
}
