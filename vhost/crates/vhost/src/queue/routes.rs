//! Keeps the device queues of some disks open on a reactor where the virtqueue has no worker. A
//! move opens them beforehand, so that this slow step is not part of the pause.

use super::StartError;
use crate::Disks;
use bdev::Route;
use reactor::Handle;
use std::cell::RefCell;
use std::collections::HashMap;
use std::thread::ThreadId;

thread_local! {
    /// The routes, keyed by the control thread that opened them. They cannot leave their reactor.
    static OPEN: RefCell<HashMap<ThreadId, Vec<Route>>> = RefCell::default();
}

/// The routes stay open until this is dropped. A thread may have only one for each reactor.
pub struct OpenRoutes(Handle, ThreadId);

impl OpenRoutes {
    pub fn open(reactor: &Handle, disks: &Disks) -> Result<Self, StartError> {
        let (owner, disks) = (std::thread::current().id(), disks.clone());
        reactor.call(move || {
            let routes = disks.iter().map(|disk| disk.bdev().route()).collect::<Result<_, _>>()?;
            OPEN.with_borrow_mut(|open| open.insert(owner, routes));
            Ok::<_, StartError>(())
        })?;
        Ok(Self(reactor.clone(), owner))
    }
}

impl Drop for OpenRoutes {
    /// Waits for the reactor, so that no device is still open when its disk is released.
    fn drop(&mut self) {
        let owner = self.1;
        self.0.call(move || drop(OPEN.with_borrow_mut(|open| open.remove(&owner))));
    }
}
