//! Serialises the changes to one object, while those to different objects run side by side.
//!
//! A change takes all of its locks in one step, so two changes cannot each hold a part of them.

use crate::errors::busy;
use crate::records::LockKey;
use rpc::Error;
use std::collections::HashMap;
use std::sync::{Condvar, Mutex};
use uuid::Uuid;

#[derive(Default)]
pub struct ObjectLocks {
    /// The keys that are locked, each with the id of the job that holds it, if a job does.
    locked: Mutex<HashMap<LockKey, Option<Uuid>>>,
    changed: Condvar,
}

/// Unlocks its keys when it is dropped.
pub struct ObjectGuard<'a> {
    locks: &'a ObjectLocks,
    pub keys: Vec<LockKey>,
}

impl ObjectLocks {
    /// Waits until all of `keys` are free. It fails rather than wait for a job, which may take
    /// hours.
    pub fn lock(&self, keys: Vec<LockKey>) -> Result<ObjectGuard<'_>, Error> {
        let mut locked = self.locked.lock().unwrap();
        while let Some(holder) = keys.iter().find_map(|key| locked.get(key)) {
            if let Some(job) = holder {
                return Err(busy(format!(
                    "job {job} is making that disk; wait for it, or run `penstock job cancel {job}`"
                )));
            }
            locked = self.changed.wait(locked).unwrap();
        }
        locked.extend(keys.iter().map(|key| (key.clone(), None)));
        Ok(ObjectGuard { locks: self, keys })
    }

    pub fn is_locked(&self, key: &LockKey) -> bool {
        self.locked.lock().unwrap().contains_key(key)
    }

    pub fn try_lock(&self, key: &LockKey) -> Option<ObjectGuard<'_>> {
        let mut locked = self.locked.lock().unwrap();
        (!locked.contains_key(key)).then(|| {
            locked.insert(key.clone(), None);
            ObjectGuard { locks: self, keys: vec![key.clone()] }
        })
    }
}

impl ObjectGuard<'_> {
    /// From now on, others who want these locks fail and do not wait.
    pub fn assign_to_job(&self, job: Uuid) {
        let mut locked = self.locks.locked.lock().unwrap();
        locked.extend(self.keys.iter().map(|key| (key.clone(), Some(job))));
        self.locks.changed.notify_all();
    }
}

impl Drop for ObjectGuard<'_> {
    fn drop(&mut self) {
        self.locks.locked.lock().unwrap().retain(|key, _| !self.keys.contains(key));
        self.locks.changed.notify_all();
    }
}
