//! Keeps the device queues of some disks open on a reactor, whether or not a virtqueue has a worker
//! there. Opening and closing them is slow, so a move or an upgrade does both outside its pause.

use crate::Disks;
use bdev::Route;
use reactor::Handle;
use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

thread_local! {
    /// The routes of each [`OpenRoutes`], by its key. They cannot leave their reactor.
    static OPEN: RefCell<HashMap<u64, Vec<Route>>> = RefCell::default();
}

/// The routes stay open until this is dropped.
pub(super) struct OpenRoutes {
    reactor: Handle,
    key: u64,
}

impl OpenRoutes {
    pub fn open(reactor: &Handle, disks: &Disks) -> Result<Self, bdev::Error> {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(0);
        let (key, disks) = (NEXT_KEY.fetch_add(1, Relaxed), disks.clone());
        reactor.call(move || {
            let routes = disks.iter().map(|disk| disk.bdev().route()).collect::<Result<_, _>>()?;
            OPEN.with_borrow_mut(|open| open.insert(key, routes));
            Ok::<_, bdev::Error>(())
        })?;
        Ok(Self { reactor: reactor.clone(), key })
    }
}

impl Drop for OpenRoutes {
    /// Waits for the reactor, so that no device is still open when its disk is released.
    fn drop(&mut self) {
        let key = self.key;
        self.reactor.call(move || drop(OPEN.with_borrow_mut(|open| open.remove(&key))));
    }
}
