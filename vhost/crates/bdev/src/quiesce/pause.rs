//! The requests that a channel holds back while a bdev on its route is quiesced.
//!
//! A channel does not know the ranges of the requests that it has in flight, since recording them
//! would cost the fast path. So it holds everything until it has drained, and only then lets the
//! requests outside the held ranges go on.

use super::{Ack, EVERYTHING};
use crate::{Io, IoList, Op};
use std::ops::Range;

#[derive(Default)]
pub(crate) struct Pause {
    /// As offsets on the route's queue.
    ranges: Vec<Range<u64>>,
    /// Not empty while the channel is draining.
    acks: Vec<Ack>,
    held: IoList,
    held_count: usize,
}

impl Pause {
    pub fn update(&mut self, ranges: Vec<Range<u64>>, acks: Vec<Ack>) {
        self.ranges = ranges;
        self.acks.extend(acks);
    }

    pub fn held_count(&self) -> usize {
        self.held_count
    }

    pub fn is_draining(&self) -> bool {
        !self.acks.is_empty()
    }

    pub fn hold(&mut self, batch: IoList) {
        batch.inspect_all(|_| self.held_count += 1);
        self.held.append(batch);
    }

    /// Call it when the device has none of the channel's requests.
    pub fn acknowledge(&mut self) {
        self.acks.clear();
    }

    /// Removes the requests that may start.
    pub fn take_startable(&mut self) -> IoList {
        let mut startable = IoList::default();
        if self.is_draining() {
            return startable;
        }
        for io in self.held.drain() {
            if self.ranges.iter().any(|range| covers(range, &io)) {
                self.held.push(io);
            } else {
                self.held_count -= 1;
                startable.push(io);
            }
        }
        startable
    }

    pub fn take_all(&mut self) -> IoList {
        self.held_count = 0;
        self.held.drain()
    }
}

fn covers(range: &Range<u64>, io: &Io) -> bool {
    let (start, end) = (io.offset_bytes(), io.offset_bytes() + io.len_bytes());
    *range == EVERYTHING || io.op() != Op::Flush && start < range.end && range.start < end
}
