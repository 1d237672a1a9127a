//! Carries out, on the reactor, a read or an in-place write whose range lies in several places.
//! Each place gets a child request that uses the request's own buffers, so nothing is copied.

use bdev::layer::{Children, Parent};
use bdev::{Bdev, Channel, Command, Error, Io, Op, Status};
use lvol::{Map, Place};
use reactor::{Ticks, Waker};
use std::collections::VecDeque;
use std::sync::Arc;

/// The most requests that are being split at one time.
const DEPTH: u16 = 128;
/// How much one poll clears, so that a huge read of unmapped space cannot hold up a reactor.
const BUDGET_BYTES: u64 = 1 << 20;
/// The longest read of unmapped space that needs no splitter. A batch of them fits the budget.
pub const ZEROED_AT_ONCE_BYTES: u64 = BUDGET_BYTES / 32;

/// The numbers of the two bases: the store's device, and the bdev that the volume is a clone of.
const DEVICE: usize = 0;
const EXTERNAL: usize = 1;

/// The request whose children are being started.
struct Current {
    parent: Parent,
    map: Map,
    started_bytes: u64,
}

pub struct Splitter {
    /// Each request comes with the map that it was accepted under.
    waiting: VecDeque<(Io, Map)>,
    current: Option<Current>,
    children: Children<()>,
    /// Whether the external base is to be closed once no request can need it.
    is_closing_external: bool,
}

impl Splitter {
    pub fn new(
        device: &Arc<Bdev>,
        external: Option<&Arc<Bdev>>,
        waker: &Waker,
    ) -> Result<Self, Error> {
        let mut bases = vec![Channel::open(device, false, waker)?.uncounted()];
        let external = external.map(|bdev| Channel::open(bdev, true, waker)).transpose()?;
        bases.extend(external.map(Channel::outside_promises));
        Ok(Self {
            waiting: VecDeque::with_capacity(256),
            current: None,
            children: Children::new(bases, DEPTH)?,
            is_closing_external: false,
        })
    }

    /// Takes a read, a write that `map` allows in place, or a flush.
    pub fn push(&mut self, io: Io, map: Map) {
        self.waiting.push_back((io, map));
    }

    pub fn has_external(&self) -> bool {
        self.children.base_count() > EXTERNAL
    }

    pub fn close_external(&mut self) {
        self.is_closing_external = true;
    }

    /// Returns whether it did anything.
    pub fn poll(&mut self, now: Ticks) -> bool {
        self.children.set_time(now);
        let (mut worked, mut budget_bytes) = (false, BUDGET_BYTES);
        // The loop needs a bound of its own, since extents that read as zeroes take no child.
        for _ in 0..DEPTH {
            if budget_bytes == 0 || !self.start_extent(&mut budget_bytes) {
                break;
            }
            worked = true;
        }
        worked |= self.children.poll();
        while let Some(finished) = self.children.next_finished() {
            finished.io.complete(finished.status);
        }
        let is_idle =
            || self.waiting.is_empty() && self.current.is_none() && self.children.in_flight() == 0;
        if self.is_closing_external && is_idle() {
            self.children.truncate_bases(EXTERNAL);
        }
        worked
    }

    /// The request to work on, if there is one and there is room for a child of it.
    fn next_request(&mut self) -> Option<Current> {
        if self.current.is_some() {
            return self.current.take_if(|_| self.children.has_room_for_child());
        }
        let (io, map) = self.children.has_room().then(|| self.waiting.pop_front())??;
        Some(Current { parent: self.children.adopt(io, ()), map, started_bytes: 0 })
    }

    /// Starts the next extent of a request, and returns whether there was one. What it clears comes
    /// out of `budget_bytes`.
    fn start_extent(&mut self, budget_bytes: &mut u64) -> bool {
        let Some(Current { parent, map, started_bytes }) = self.next_request() else {
            return false;
        };
        let (has_external, children) = (self.has_external(), &mut self.children);
        let request = children.io(&parent).command();
        if request.op == Op::Flush {
            children.submit(&parent, DEVICE, Command::FLUSH, 0);
            children.seal(parent);
            return true;
        }
        let volume_offset = request.offset_bytes + started_bytes;
        let (place, mut len_bytes) = map.extent(volume_offset, request.len_bytes - started_bytes);
        let at = |offset_bytes| Command { offset_bytes, len_bytes, ..request };
        match place {
            Place::Device { offset, .. } => {
                children.submit(&parent, DEVICE, at(offset), started_bytes);
            }
            Place::External if has_external => {
                children.submit(&parent, EXTERNAL, at(volume_offset), started_bytes);
            }
            Place::External => children.fail(&parent, Status::Failed),
            Place::Zeroes => {
                len_bytes = len_bytes.min(*budget_bytes);
                *budget_bytes -= len_bytes;
                let data = children.io(&parent).data_mut();
                dma::window(data, started_bytes as usize, len_bytes as usize)
                    .for_each(|segment| segment.zero());
            }
        }
        match started_bytes + len_bytes {
            started_bytes if started_bytes < request.len_bytes => {
                self.current = Some(Current { parent, map, started_bytes });
            }
            _ => children.seal(parent),
        }
        true
    }
}
