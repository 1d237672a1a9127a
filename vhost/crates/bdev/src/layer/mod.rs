//! The kit for layers: bdevs that do more to a request than add an offset, such as delay and error.
//!
//! A layer's [`Backend`](crate::Backend) keeps its [`Bases`], and the trait's defaults forward to
//! them whatever the layer does not change. On each reactor a [`Layer`] turns requests into
//! [`Children`]. All memory is set aside when the queue opens, and nothing is locked.

mod buffers;
mod children;
#[cfg(test)]
mod tests;

pub use buffers::{BufferPool, PooledBuffer};
pub use children::{Children, Finished, Parent};

use crate::{Access, Bdev, Channel, Claim, Engine, Error, Io, IoList, Route, Spec};
use reactor::{Poll, Poller, Ticks, Waker};
use std::ops::Deref;
use std::sync::Arc;
use uuid::Uuid;

/// How many requests one reactor's queue has in flight on its bases. The rest wait.
const DEPTH: u16 = 1024;

/// The bdevs that a layer is built on, claimed for writing.
pub struct Bases {
    bdevs: Vec<Arc<Bdev>>,
    _claims: Vec<Claim>,
}

impl Bases {
    /// `holder` ends the sentence "the bdev is claimed by …". Give 1 to 32 bdevs.
    pub fn claim(holder: &str, bdevs: Vec<Arc<Bdev>>) -> Result<Self, Error> {
        assert!((1..=children::MAX_BASES).contains(&bdevs.len()));
        let claims = bdevs.iter().map(|bdev| bdev.claim(holder.into(), Access::Write));
        Ok(Self { _claims: claims.collect::<Result<_, _>>()?, bdevs })
    }

    /// The spec of a bdev that fits on each of the bases.
    pub fn spec(&self, name: String, uuid: Option<Uuid>) -> Spec {
        let block_bytes = self.iter().map(|base| base.block_bytes()).fold(0, u32::max);
        let size_bytes = self.iter().map(|base| base.size_bytes()).fold(u64::MAX, u64::min);
        let read_only = self.iter().any(|base| base.read_only());
        let size_blocks = size_bytes / u64::from(block_bytes);
        Spec { name, uuid, block_bytes, size_blocks, read_only }
    }

    /// Runs `layer` on the calling reactor. It is the body of [`Backend::open`](crate::Backend).
    pub fn open<L: Layer>(&self, waker: Waker, layer: L) -> Result<Route, Error> {
        let open = |base| Channel::open(base, false, &waker).map(Channel::uncounted);
        let children = Children::new(self.iter().map(open).collect::<Result<_, _>>()?, DEPTH)?;
        let waiting = IoList::default();
        let queue = LayerQueue { layer, children, waiting, waker: waker.clone() };
        Ok(Route::to(crate::polled(waker, queue)))
    }
}

impl Deref for Bases {
    type Target = [Arc<Bdev>];

    fn deref(&self) -> &[Arc<Bdev>] {
        &self.bdevs
    }
}

/// What a layer does with requests on one reactor. It must complete each one, now or later.
pub trait Layer: 'static {
    /// What it remembers of a request while that request's children are in flight.
    type State;

    /// Takes a request. There is room for it and for one child on each base.
    fn start(&mut self, io: Io, children: &mut Children<Self::State>);

    /// The completion hook, called when all of a request's children have completed. It may give the
    /// request new children, for which there is as much room as the old ones took.
    fn finish(&mut self, finished: Finished<Self::State>, _children: &mut Children<Self::State>) {
        finished.io.complete(finished.status);
    }

    /// Whether it can take a request now. One that has run out of buffers says no.
    fn can_start(&self) -> bool {
        true
    }

    /// Does the layer's own work, such as starting requests that it has kept. It must check for
    /// [room](Children::has_room). Returns whether it did anything.
    fn poll(&mut self, _children: &mut Children<Self::State>, _now: Ticks) -> bool {
        false
    }

    /// When `poll` next has work that no request or completion will announce. Leave out work
    /// that waits for room, or the reactor spins until a child completes.
    fn deadline(&self, _children: &Children<Self::State>) -> Option<Ticks> {
        None
    }
}

struct LayerQueue<L: Layer> {
    layer: L,
    children: Children<L::State>,
    /// The requests that the layer has had no room for yet.
    waiting: IoList,
    waker: Waker,
}

impl<L: Layer> Engine for LayerQueue<L> {
    fn accept(&mut self, batch: IoList) -> bool {
        self.waiting.append(batch);
        true
    }
}

impl<L: Layer> Poller for LayerQueue<L> {
    fn poll(&mut self, now: Ticks) -> Poll {
        let Self { layer, children, waiting, .. } = self;
        children.set_time(now);
        let mut worked = false;
        while children.has_room()
            && layer.can_start()
            && let Some(io) = waiting.pop()
        {
            layer.start(io, children);
            worked = true;
        }
        worked |= layer.poll(children, now);
        worked |= children.poll();
        while let Some(finished) = children.next_finished() {
            layer.finish(finished, children);
            worked = true;
        }
        Poll::busy_if(worked)
    }

    fn sleep(&mut self) -> bool {
        if let Some(deadline) = self.layer.deadline(&self.children) {
            self.waker.wake_at(deadline);
        }
        true
    }
}
