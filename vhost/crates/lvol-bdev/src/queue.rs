//! A volume's queue on one reactor. A request to a mapped range costs one lookup here. It then goes
//! to the device, and back to its channel without passing through this queue again.
//!
//! Every request that a map has translated is counted until it completes, so that the store can
//! wait until no request uses an old map. Requests handed to the store's thread are not counted, or
//! that thread would wait for itself. Nor are first writes, which end before that thread works.

use crate::catalog::MapSlot;
use crate::first_writes::FirstWrites;
use crate::splitter::{Splitter, ZEROED_AT_ONCE_BYTES};
use crate::volume::Volume;
use crate::worker::{Message, RequestBatch, StoreRequest};
use bdev::quiesce::{InFlight, Participant, RouteWatch, Wake};
use bdev::{Engine, Error, Io, IoList, Op, Route, Status};
use lvol::{FirstWriteScope, Map, Outcome, Place};
use reactor::{Mailbox, MailboxSender, Poll, Poller, Ticks, Waker};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

/// A version that no map has.
const NO_VERSION: u64 = u64::MAX;

/// What other threads tell a queue.
pub enum Notice {
    /// The store's answers, each with the tag of its request.
    Outcomes(Vec<(usize, Outcome)>),
    /// One of the queue's quiescers has new orders.
    Quiesce,
}

/// The requests in flight on one path to the device.
struct Translated {
    /// Flushes and durable writes, for which the store sometimes waits alone.
    syncs: InFlight,
    others: InFlight,
}

impl Translated {
    fn new(waker: &Waker) -> Self {
        Self { syncs: InFlight::new(waker), others: InFlight::new(waker) }
    }

    #[inline]
    fn add(&mut self, io: &mut Io, volume: &Volume) {
        if io.op() == Op::Flush || io.durable() {
            volume.catalog.has_direct_syncs.store(true, SeqCst);
            self.syncs.add(io);
        } else {
            self.others.add(io);
        }
    }

    fn both(&mut self) -> [&mut InFlight; 2] {
        [&mut self.syncs, &mut self.others]
    }
}

pub struct VolumeQueue {
    /// Between batches it is `None` while first writes are under way. They can then change the
    /// store's map in place, where they would have to copy it if we shared it.
    map: Option<Map>,
    version: u64,
    published_map: Arc<MapSlot>,
    device: Route,
    /// What went straight down `device`, and what went to the splitter.
    direct: Translated,
    via_splitter: Translated,
    splitter: Splitter,
    /// Whether the device is quiesced, whole or in part. Everything then goes through the splitter,
    /// whose channel holds back what it must.
    is_device_quiesced: bool,
    device_watch: RouteWatch,
    /// Our places in the volume's quiescer and in the store's two.
    own_requests: Participant,
    all_requests: Participant,
    sync_requests: Participant,
    /// It is opened for the first write that needs it.
    first_writes: Option<FirstWrites>,
    /// The requests that the store's thread is working on, by tag.
    with_store: Vec<Option<Io>>,
    free_tags: Vec<usize>,
    /// Those of them that have yet to be sent.
    unsent: Vec<StoreRequest>,
    notices: Mailbox<Notice>,
    address: MailboxSender<Notice>,
    volume: Volume,
    waker: Waker,
}

impl VolumeQueue {
    pub fn open(volume: &Volume, waker: &Waker) -> Result<Self, Error> {
        let (notices, address) = Mailbox::new(waker).map_err(Error::opening_queue)?;
        let own = address.clone();
        let wake: Wake = Arc::new(move || own.send(Notice::Quiesce));
        // The queue joins before it reads the map, so that no drain of that map can miss it.
        let own_requests = volume.slot.requests.join(wake.clone());
        let all_requests = volume.catalog.all_requests.join(wake.clone());
        let sync_requests = volume.catalog.sync_requests.join(wake.clone());
        let external = volume.catalog.lock().external_of(volume.id);
        let (device, device_watch) = RouteWatch::open(&volume.device, wake)?;
        let mut queue = Self {
            version: volume.slot.version(),
            map: Some(volume.slot.map()),
            published_map: volume.slot.clone(),
            device,
            direct: Translated::new(waker),
            via_splitter: Translated::new(waker),
            splitter: Splitter::new(&volume.device, external.as_ref(), waker)?,
            is_device_quiesced: false,
            device_watch,
            own_requests,
            all_requests,
            sync_requests,
            first_writes: None,
            with_store: Vec::new(),
            free_tags: Vec::new(),
            unsent: Vec::new(),
            notices,
            address,
            volume: volume.clone(),
            waker: waker.clone(),
        };
        queue.follow_device();
        Ok(queue)
    }

    #[inline]
    fn map(&self) -> &Map {
        self.map.as_ref().expect("a batch begins by fetching it")
    }

    /// Takes any request that the loop in `accept` does not: one that does not lie in one piece of
    /// the device, or the first from another channel. Returns whether the queue needs a poll.
    #[inline(never)]
    fn accept_other(&mut self, io: Io, to_device: &mut IoList) -> bool {
        if self.map().is_revoked() {
            io.complete(Status::Failed);
            return false;
        }
        let (offset, len) = (io.offset_bytes(), io.len_bytes());
        let in_place = match io.op() {
            Op::Flush
                if self.map().allows_direct_flush(self.volume.device.backend().cache_losses()) =>
            {
                return self.forward(io, 0, to_device);
            }
            Op::Read => true,
            Op::Write => {
                (!io.durable() || self.map().is_durable()) && self.map().is_writable(offset, len)
            }
            _ => false,
        };
        if !in_place {
            return self.change_map(io);
        }
        match self.map().extent(offset, len) {
            (Place::Device { offset, .. }, found) if found == len => {
                self.forward(io, offset, to_device)
            }
            (Place::Zeroes, found) if found == len && len <= ZEROED_AT_ONCE_BYTES => {
                io.data_mut().iter().for_each(|segment| segment.zero());
                io.complete(Status::Ok);
                false
            }
            _ => self.hand_to_splitter(io),
        }
    }

    /// Sends a request to `offset` on the device. Returns whether the queue needs a poll.
    #[inline]
    fn forward(&mut self, mut io: Io, offset: u64, to_device: &mut IoList) -> bool {
        if self.is_device_quiesced {
            return self.hand_to_splitter(io);
        }
        io.set_offset_bytes(offset + self.device.offset_bytes);
        self.direct.add(&mut io, &self.volume);
        to_device.push(io);
        false
    }

    /// Returns true, since the queue now needs a poll.
    fn hand_to_splitter(&mut self, mut io: Io) -> bool {
        self.via_splitter.add(&mut io, &self.volume);
        self.splitter.push(io, self.map().clone());
        true
    }

    /// Takes a request that the map cannot serve as it is. Returns whether the queue needs a poll.
    fn change_map(&mut self, io: Io) -> bool {
        let suits_reactor = io.op() == Op::Write
            && match self.volume.shared_store.scope() {
                FirstWriteScope::All => true,
                FirstWriteScope::ToZeroes => {
                    !io.durable() && self.map().extent(io.offset_bytes(), 1).0 == Place::Zeroes
                }
                FirstWriteScope::None => false,
            };
        if suits_reactor && self.first_writes.is_none() {
            // If memory or descriptors are short, the store's thread does the write.
            self.first_writes = FirstWrites::open(&self.volume, &self.waker).ok();
        }
        match self.first_writes.as_ref().filter(|_| suits_reactor) {
            Some(first_writes) => {
                first_writes.submit(io);
                self.version = NO_VERSION;
                false
            }
            None => {
                self.hand_to_store(io);
                true
            }
        }
    }

    /// Fetches the current map, unless we have it.
    #[inline]
    fn fetch_map(&mut self) {
        let version = self.published_map.version();
        if version != self.version {
            let is_writing = self.first_writes.as_ref().is_some_and(|it| !it.is_idle());
            self.version = if is_writing { NO_VERSION } else { version };
            self.map = Some(self.published_map.map());
        }
    }

    fn hand_to_store(&mut self, io: Io) {
        let tag = self.free_tags.pop().unwrap_or_else(|| {
            self.with_store.push(None);
            self.with_store.len() - 1
        });
        // SAFETY: the request stays in `with_store`, and so its memory stays valid, until the store
        // has answered it. The store does not use the data after that.
        let data = io.data().iter().map(|segment| unsafe { segment.detach() }).collect();
        self.unsent.push(StoreRequest { tag, command: io.command(), data });
        self.with_store[tag] = Some(io);
    }

    fn take_outcomes(&mut self, outcomes: Vec<(usize, Outcome)>) {
        let mut again = IoList::default();
        for (tag, outcome) in outcomes {
            let io = self.with_store[tag].take().expect("the store answers a request once");
            self.free_tags.push(tag);
            match outcome {
                Outcome::Done(status) => io.complete(status),
                Outcome::Retry => again.push(io),
            }
        }
        self.accept(again);
    }

    /// Starts the drains that the store has asked for. Later requests see the store's new map,
    /// because `accept` checks its version for each batch.
    fn follow_store(&mut self) {
        let (mut all, syncs) =
            (self.all_requests.observe().acks, self.sync_requests.observe().acks);
        all.append(&mut self.own_requests.observe().acks);
        for path in [&mut self.direct, &mut self.via_splitter] {
            path.syncs.drain(&syncs);
            path.both().into_iter().for_each(|in_flight| in_flight.drain(&all));
        }
        if !all.is_empty()
            && self.splitter.has_external()
            && self.volume.catalog.lock().external_of(self.volume.id).is_none()
        {
            self.splitter.close_external();
        }
    }

    /// Follows a quiesce of the store's device. The splitter's channel answers for its own
    /// requests.
    fn follow_device(&mut self) {
        let (held, acks) = self.device_watch.observe(&mut self.device);
        self.is_device_quiesced = !held.is_empty();
        if self.is_device_quiesced {
            self.direct.both().into_iter().for_each(|in_flight| in_flight.drain(&acks));
            // This sends every request to `accept_other`, with no new check on the fast path.
            self.direct.others.forget_latest();
        }
    }
}

impl Engine for VolumeQueue {
    fn accept(&mut self, mut batch: IoList) -> bool {
        self.fetch_map();
        if let map = self.map()
            && map.is_large()
        {
            batch.inspect_all(|io| map.prefetch(io.offset_bytes(), io.op() != Op::Read));
        }
        let (mut to_device, mut needs_poll) = (IoList::default(), false);
        loop {
            // The fast path. It takes the leading reads and ordinary writes that come from the same
            // channel as the last request, gives each its offset on the device, and counts it as in
            // flight. The first request that does not qualify goes to `accept_other`.
            if let Some(counter) = self.direct.others.latest() {
                let (locate, device_offset) = (self.map().locator(), self.device.offset_bytes);
                to_device.append(counter.attach_mapped(&mut batch, |io| {
                    let write = io.op() != Op::Read;
                    let is_plain = !write || io.op() == Op::Write && !io.durable();
                    let offset =
                        is_plain.then(|| locate(io.offset_bytes(), io.len_bytes(), write))??;
                    Some(offset + device_offset)
                }));
            }
            let Some(io) = batch.pop() else { break };
            needs_poll |= self.accept_other(io, &mut to_device);
        }
        if self.version == NO_VERSION {
            self.map = None;
        }
        if !to_device.is_empty() {
            self.device.queue.submit(to_device);
        }
        needs_poll
    }

    fn has_large_map(&self) -> bool {
        self.map.as_ref().is_some_and(Map::is_large)
    }

    fn prefetch_entry(&self, offset_bytes: u64, op: Op) {
        self.map.iter().for_each(|map| map.prefetch(offset_bytes, op != Op::Read));
    }
}

impl Poller for VolumeQueue {
    fn poll(&mut self, now: Ticks) -> Poll {
        let mut worked = false;
        while let Some(notice) = self.notices.receive() {
            match notice {
                Notice::Outcomes(outcomes) => self.take_outcomes(outcomes),
                Notice::Quiesce => {
                    self.follow_store();
                    self.follow_device();
                }
            }
            worked = true;
        }
        let returned = self.first_writes.as_ref().map(FirstWrites::take_returned);
        returned.into_iter().flatten().for_each(|io| self.hand_to_store(io));
        if !self.unsent.is_empty() {
            let (requests, reply_to) = (std::mem::take(&mut self.unsent), self.address.clone());
            let batch = RequestBatch { volume: self.volume.id, requests, reply_to };
            let sent = self.volume.store.send(Message::Requests(batch));
            sent.expect("a store outlives its volumes' claims");
            worked = true;
        }
        worked |= self.splitter.poll(now);
        self.direct.both().into_iter().chain(self.via_splitter.both()).for_each(InFlight::poll);
        Poll::busy_if(worked)
    }
}
