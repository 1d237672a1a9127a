//! Where a bdev's requests go on one reactor. Each reactor opens a bdev's queue once, and keeps it
//! open only while somebody holds a route to it.

use crate::quiesce::Quiescer;
use crate::{Bdev, Error, Io, Queue};
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;

/// Any stack of splits comes down to one queue and one offset.
#[derive(Clone)]
pub struct Route {
    pub queue: Rc<dyn Queue>,
    pub offset_bytes: u64,
}

impl Route {
    pub fn to(queue: Rc<dyn Queue>) -> Self {
        Self { queue, offset_bytes: 0 }
    }

    /// Turns the request's offset on the bdev into one on the queue's device.
    #[inline]
    pub fn map(&self, io: &mut Io) {
        io.set_offset_bytes(io.offset_bytes() + self.offset_bytes);
    }
}

/// One of the bdevs that a route stands for: its own, or a base that shares the queue.
#[derive(Clone)]
pub(crate) struct Hop {
    pub quiescer: Arc<Quiescer>,
    /// Where that bdev begins on the queue.
    pub offset_bytes: u64,
}

struct Cached {
    queue: Weak<dyn Queue>,
    /// The bdev's own comes first.
    hops: Vec<Hop>,
}

thread_local! {
    /// This reactor's routes, by bdev id.
    static ROUTES: RefCell<HashMap<u64, Cached>> = RefCell::default();
}

fn cached(bdev: &Bdev) -> Option<(Route, Vec<Hop>)> {
    ROUTES.with_borrow(|routes| {
        let Cached { queue, hops } = routes.get(&bdev.id())?;
        Some((Route { queue: queue.upgrade()?, offset_bytes: hops[0].offset_bytes }, hops.clone()))
    })
}

/// The calling reactor's route to `bdev`, and the bdevs that it stands for.
pub(crate) fn resolve(bdev: &Bdev) -> Result<(Route, Vec<Hop>), Error> {
    if let Some(found) = cached(bdev) {
        return Ok(found);
    }
    let route = bdev.backend().open()?;
    let mut hops =
        vec![Hop { quiescer: bdev.quiescer().clone(), offset_bytes: route.offset_bytes }];
    for (base_route, base_hops) in bdev.bases().iter().filter_map(|base| cached(base)) {
        if Rc::ptr_eq(&base_route.queue, &route.queue) {
            hops.extend(base_hops);
        }
    }
    ROUTES.with_borrow_mut(|routes| {
        routes.retain(|_, cached| cached.queue.strong_count() > 0);
        routes.insert(bdev.id(), Cached { queue: Rc::downgrade(&route.queue), hops: hops.clone() });
    });
    Ok((route, hops))
}

/// Has this reactor open anew each route that stands for the bdev of `quiescer`.
pub(crate) fn forget_routes_through(quiescer: &Arc<Quiescer>) {
    let is_through = |hop: &Hop| Arc::ptr_eq(&hop.quiescer, quiescer);
    ROUTES.with_borrow_mut(|routes| routes.retain(|_, cached| !cached.hops.iter().any(is_through)));
}
