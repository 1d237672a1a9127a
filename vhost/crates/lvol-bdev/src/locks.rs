//! Makes those who open, make or rename stores take turns, but only where they have a device, a
//! UUID or a name in common. So a device that does not answer holds up no store on another.

use std::collections::HashSet;
use std::sync::{Condvar, Mutex};
use uuid::Uuid;

/// Keys are locked in this order, and all devices at once.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Key {
    /// A bdev at the bottom of a stack. One reservation covers all the stores on it.
    Device(String),
    Uuid(Uuid),
    Name(String),
}

#[derive(Default)]
pub struct Locks {
    locked: Mutex<HashSet<Key>>,
    unlocked: Condvar,
}

pub struct Guard<'a> {
    locks: &'a Locks,
    keys: Vec<Key>,
}

impl Locks {
    pub fn lock(&self, keys: impl IntoIterator<Item = Key>) -> Guard<'_> {
        let keys = Vec::from_iter(keys);
        let is_taken = |locked: &mut HashSet<Key>| keys.iter().any(|key| locked.contains(key));
        let mut locked = self.unlocked.wait_while(self.locked.lock().unwrap(), is_taken).unwrap();
        locked.extend(keys.iter().cloned());
        Guard { locks: self, keys }
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        self.locks.locked.lock().unwrap().retain(|key| !self.keys.contains(key));
        self.locks.unlocked.notify_all();
    }
}
