//! Carries out, on the reactor, a read or an in-place write whose range lies in several places.
//! The parts use the request's own buffers, so nothing is copied.

use bdev::{Bdev, Channel, Command, Error, Io, IoPool, MAX_SEGMENTS, Status};
use dma::{Scatter, Segment};
use lvol::{Map, Place};
use reactor::{Ticks, Waker};
use std::collections::VecDeque;
use std::sync::Arc;

/// The most parts in flight, and so the most requests that can have one.
const DEPTH: u16 = 128;
/// How much one poll clears, so that a huge read of unmapped space cannot hold up a reactor.
const BUDGET_BYTES: u64 = 1 << 20;
/// The longest such read that needs no splitter: a batch of them stays within the budget.
pub const ZEROED_AT_ONCE_BYTES: u64 = BUDGET_BYTES / 32;

/// A request whose parts have started.
struct Whole {
    io: Io,
    /// Its parts in flight, and one more until all have started.
    unfinished: usize,
}

pub struct Splitter {
    /// Each with the map that it was accepted under.
    waiting: VecDeque<(Io, Map)>,
    /// The request whose parts are being started: its place, its map, and the bytes done.
    current: Option<(usize, Map, u64)>,
    wholes: Vec<Option<Whole>>,
    spare_places: Vec<usize>,
    /// By a part's index in the pool, the place of its whole.
    owners: Vec<usize>,
    pool: IoPool,
    device: Channel,
    external: Option<Channel>,
    /// Whether `external` is to be closed once nothing can need it.
    is_closing: bool,
    scratch: Vec<Segment>,
}

impl Splitter {
    pub fn new(
        device: &Arc<Bdev>,
        external: Option<&Arc<Bdev>>,
        waker: &Waker,
    ) -> Result<Self, Error> {
        let places = usize::from(DEPTH) + 1;
        Ok(Self {
            waiting: VecDeque::with_capacity(256),
            current: None,
            wholes: (0..places).map(|_| None).collect(),
            spare_places: (0..places).collect(),
            owners: vec![0; DEPTH.into()],
            pool: IoPool::new(DEPTH).map_err(|cause| Error::os("cannot open a queue", cause))?,
            device: Channel::open(device, false, waker)?.uncounted(),
            external: external.map(|bdev| Channel::open(bdev, true, waker)).transpose()?,
            is_closing: false,
            scratch: Vec::with_capacity(MAX_SEGMENTS),
        })
    }

    pub fn push(&mut self, io: Io, map: Map) {
        self.waiting.push_back((io, map));
    }

    pub fn has_external(&self) -> bool {
        self.external.is_some()
    }

    pub fn close_external(&mut self) {
        self.is_closing = true;
    }

    /// Returns whether it did anything.
    pub fn poll(&mut self, now: Ticks) -> bool {
        let mut worked = false;
        // Bounded, since parts that read as zeroes use up nothing.
        let mut budget = BUDGET_BYTES;
        for _ in 0..DEPTH {
            if self.pool.available() == 0 || budget == 0 || !self.start_part(&mut budget, now) {
                break;
            }
            worked = true;
        }
        let Self { wholes, spare_places, owners, pool, .. } = self;
        for channel in std::iter::once(&mut self.device).chain(&mut self.external) {
            channel.submit();
            channel.reap(now, |part| {
                finish_part(wholes, spare_places, owners[part.index()], part.status());
                pool.put(part);
                worked = true;
            });
        }
        if self.is_closing
            && self.waiting.is_empty()
            && self.spare_places.len() == self.wholes.len()
        {
            self.external = None;
        }
        worked
    }

    /// Returns false if there is none to start. What it clears comes out of `budget`.
    fn start_part(&mut self, budget: &mut u64, now: Ticks) -> bool {
        let Some((place, map, done)) = self.current.take().or_else(|| {
            let (io, map) = self.waiting.pop_front()?;
            let place = self.spare_places.pop().expect("each other whole has a part in flight");
            self.wholes[place] = Some(Whole { io, unfinished: 1 });
            Some((place, map, 0))
        }) else {
            return false;
        };
        let Whole { io, unfinished } = self.wholes[place].as_mut().expect("it is current");
        let (at, total) = (io.offset_bytes() + done, io.len_bytes());
        let (source, mut len) = map.extent(at, total - done);
        if let Place::Zeroes = source {
            len = len.min(*budget);
            *budget -= len;
        }
        self.scratch.clear();
        self.scratch.extend(dma::window(io.segments(), done as usize, len as usize));
        let target = match source {
            Place::Device { offset, .. } => Some((Some(&mut self.device), offset)),
            Place::External => Some((self.external.as_mut(), at)),
            Place::Zeroes => None,
        };
        match target {
            None => self.scratch.iter().for_each(|segment| segment.zero()),
            Some((None, _)) => io.set_status(Status::Failed),
            Some((Some(channel), offset_bytes)) => {
                let command = Command { offset_bytes, len_bytes: len, ..io.command() };
                let part = self.pool.get(command, &Scatter::new(&mut self.scratch));
                self.owners[part.index()] = place;
                *unfinished += 1;
                channel.push(part, now);
            }
        }
        if done + len < total {
            self.current = Some((place, map, done + len));
        } else {
            finish_part(&mut self.wholes, &mut self.spare_places, place, Status::Ok);
        }
        true
    }
}

fn finish_part(
    wholes: &mut [Option<Whole>],
    spare_places: &mut Vec<usize>,
    place: usize,
    status: Status,
) {
    let whole = wholes[place].as_mut().expect("a whole outlives its parts");
    if status != Status::Ok {
        whole.io.set_status(status);
    }
    whole.unfinished -= 1;
    if let Some(Whole { io, .. }) = wholes[place].take_if(|whole| whole.unfinished == 0) {
        spare_places.push(place);
        let status = io.status();
        io.complete(status);
    }
}
