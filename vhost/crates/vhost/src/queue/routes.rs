//! Keeps disks' device queues open on a reactor while no worker of ours is there.

use crate::Disks;
use bdev::Route;
use reactor::Handle;
use std::cell::RefCell;
use std::collections::HashMap;
use std::thread::ThreadId;

thread_local! {
    /// By the thread that holds them. Routes cannot leave their reactor.
    static HELD: RefCell<HashMap<ThreadId, Vec<Route>>> = RefCell::default();
}

/// A thread can have one for each reactor.
pub struct HeldRoutes(Handle, ThreadId);

impl HeldRoutes {
    pub fn open(reactor: &Handle, disks: &Disks) -> Result<Self, String> {
        let (holder, disks) = (std::thread::current().id(), disks.clone());
        reactor.call(move || {
            let routes = disks.iter().map(|disk| disk.bdev().route()).collect::<Result<_, _>>();
            let routes = routes.map_err(|error| error.to_string())?;
            HELD.with_borrow_mut(|held| held.insert(holder, routes));
            Ok::<_, String>(())
        })?;
        Ok(Self(reactor.clone(), holder))
    }
}

impl Drop for HeldRoutes {
    /// Waits, so that no device is open once its disk is released.
    fn drop(&mut self) {
        let holder = self.1;
        self.0.call(move || drop(HELD.with_borrow_mut(|held| held.remove(&holder))));
    }
}
