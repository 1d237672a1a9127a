//! Quiescing a bdev, and swapping its route meanwhile.
//!
//! A request to a part of a split never passes through the split's base. So whoever holds a route
//! takes part in the quiescer of every bdev that the route stands for.

use super::{Ack, EVERYTHING, Participant, Quiesced, Quiescer, Wake};
use crate::{Bdev, Error, IoList, Queue, Route, Status, channel, generation, route};
use reactor::Handle;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

impl Bdev {
    /// Returns once no request to this bdev is in flight. New ones wait on their reactors until the
    /// result is dropped. `reactors` must include all that have a channel to the bdev.
    ///
    /// Never call it, or drop the result, on a reactor. To hold several bdevs of one stack, begin
    /// at the top: a layer cannot drain while its base holds its children back.
    pub fn quiesce<'a>(&'a self, reactors: &'a [Handle]) -> QuiescedBdev<'a> {
        self.quiesce_range(EVERYTHING, reactors)
    }

    /// The same for the requests that overlap a range. Flushes and other requests wait only until
    /// their own channel's earlier requests have completed.
    pub fn quiesce_range<'a>(
        &'a self,
        range_bytes: Range<u64>,
        reactors: &'a [Handle],
    ) -> QuiescedBdev<'a> {
        let (quiescer, is_whole) = (self.quiescer(), range_bytes == EVERYTHING);
        // The order matters. An idle channel is acknowledged for, which is safe only because the
        // new generation sends its next batch down the slow path.
        let tell_channels = move || {
            generation::advance();
            on_each(reactors, quiescer, channel::alert_channels);
        };
        let _quiesced = quiescer.quiesce_range(range_bytes, Box::new(tell_channels));
        QuiescedBdev { quiescer, reactors, is_whole, _quiesced }
    }
}

/// Runs `job` on each reactor, and waits for it.
fn on_each(reactors: &[Handle], quiescer: &Arc<Quiescer>, job: fn(&Arc<Quiescer>)) {
    for reactor in reactors {
        let quiescer = quiescer.clone();
        reactor.call(move || job(&quiescer));
    }
}

/// A bdev's requests are held back for as long as this exists.
#[must_use = "dropping it resumes I/O"]
pub struct QuiescedBdev<'a> {
    quiescer: &'a Arc<Quiescer>,
    reactors: &'a [Handle],
    is_whole: bool,
    _quiesced: Quiesced<'a>,
}

impl QuiescedBdev<'_> {
    /// Has [`Backend::open`](crate::Backend::open) called again on each reactor, and sends all
    /// later requests, the held ones too, down the route that it now gives. If that call fails, so
    /// do they. An idle channel keeps the old queue open until its next request.
    pub fn swap_route(&self) {
        assert!(self.is_whole, "a route can be swapped only while all of its bdev is quiesced");
        // First, so that whoever sees the new count cannot find the old route.
        on_each(self.reactors, self.quiescer, route::forget_routes_through);
        self.quiescer.state().swaps += 1;
    }
}

struct Membership {
    participant: Participant,
    /// Where that bdev begins on the route's queue.
    offset_bytes: u64,
    swaps: u64,
}

/// Tells the holder of a [`Route`] when a bdev along it is quiesced. A [`Channel`](crate::Channel)
/// has one. Any other code that submits to a route needs its own.
pub struct RouteWatch {
    bdev: Arc<Bdev>,
    wake: Wake,
    memberships: Vec<Membership>,
}

impl RouteWatch {
    /// Opens the calling reactor's route to `bdev`. Call [`observe`](Self::observe) before using
    /// it.
    pub fn open(bdev: &Arc<Bdev>, wake: Wake) -> Result<(Route, Self), Error> {
        let mut watch = Self { bdev: bdev.clone(), wake, memberships: Vec::new() };
        Ok((watch.join()?, watch))
    }

    fn join(&mut self) -> Result<Route, Error> {
        let (route, hops) = route::resolve(&self.bdev)?;
        let join = |hop: route::Hop| Membership {
            participant: hop.quiescer.join(self.wake.clone()),
            offset_bytes: hop.offset_bytes,
            // No swap can have been counted since the route was resolved, because that first needs
            // a job on this reactor.
            swaps: hop.quiescer.state().swaps,
        };
        self.memberships = hops.into_iter().map(join).collect();
        Ok(route)
    }

    /// Replaces `route` if it has been swapped. Returns the held ranges, as offsets on the route's
    /// queue, and the acks to drop once all that is in flight on the route has completed.
    pub fn observe(&mut self, route: &mut Route) -> (Vec<Range<u64>>, Vec<Ack>) {
        let (mut held, mut acks, mut is_swapped) = (Vec::new(), Vec::new(), false);
        for Membership { participant, offset_bytes, swaps } in &mut self.memberships {
            let orders = participant.observe();
            is_swapped |= std::mem::replace(swaps, orders.swaps) != orders.swaps;
            acks.extend(orders.acks);
            held.extend(orders.held_bytes.map(|range| match range {
                EVERYTHING => EVERYTHING,
                Range { start, end } => {
                    start.saturating_add(*offset_bytes)..end.saturating_add(*offset_bytes)
                }
            }));
        }
        if !is_swapped {
            return (held, acks);
        }
        // Nothing has been in flight since before the swap, so the acks can go.
        *route = self.join().unwrap_or_else(|error| {
            tracing::error!("requests to {} fail: {error}", self.bdev.name());
            Route::to(Rc::new(FailingQueue))
        });
        self.observe(route)
    }

    pub(crate) fn participant_of(&self, quiescer: &Arc<Quiescer>) -> Option<&Participant> {
        let mut participants = self.memberships.iter().map(|it| &it.participant);
        participants.find(|it| Arc::ptr_eq(&it.quiescer, quiescer))
    }
}

/// Stands in for a route that could not be opened after a swap.
struct FailingQueue;

impl Queue for FailingQueue {
    fn submit(&self, batch: IoList) {
        batch.for_each(|io| io.complete(Status::Failed));
    }
}
