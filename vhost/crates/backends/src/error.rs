//! Passes requests to its base, except those that it is told to fail, corrupt or hold.
//!
//! A held request fails after its time-out, as on a drive, so nothing waits for one for ever.

use bdev::{
    Access, Backend, Bdev, Capabilities, Channel, Claim, Engine, Error, Io, IoList, IoPool,
    MAX_SEGMENTS, Op, Route, Spec, Status,
};
use dma::{Mapping, Scatter, Segment};
use reactor::{Address, Mailbox, Poll, Poller, Ticks, Waker, clock};
use serde_json::{Value, json};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use uuid::Uuid;

/// The requests that can be given a fault.
pub const OPS: [Op; 4] = [Op::Read, Op::Write, Op::Unmap, Op::Flush];
/// How many requests one reactor has on the base. The rest wait.
const DEPTH: u16 = 1024;

#[derive(Debug, Clone, Copy)]
pub enum Effect {
    Fail,
    /// Holds the request until it is resumed, and fails it if that takes longer than this.
    Hold(Duration),
    Corrupt(Flip),
}

/// An exclusive or on one byte of a request's data.
#[derive(Debug, Clone, Copy)]
pub struct Flip {
    pub offset_bytes: usize,
    pub mask: u8,
}

#[derive(Debug, Clone, Copy)]
pub struct Fault {
    pub effect: Effect,
    /// How many more requests it hits.
    pub count: u32,
    /// It hits only while the reactor has this many requests on the base.
    pub min_depth: usize,
}

#[derive(Default)]
struct Plan {
    /// In the order of `OPS`.
    faults: [Option<Fault>; OPS.len()],
    /// Each reactor's queue. It is sent whether its held requests go on or fail.
    queues: Vec<Address<bool>>,
    /// How many flushes and durable writes it has failed.
    failed_syncs: u64,
}

impl Plan {
    fn draw(&mut self, op: Op, depth: usize) -> Option<Effect> {
        let fault = self.faults[OPS.iter().position(|known| *known == op)?].as_mut()?;
        (fault.count > 0 && depth >= fault.min_depth).then(|| {
            fault.count -= 1;
            fault.effect
        })
    }
}

pub struct Injector {
    claim: Claim,
    plan: Arc<Mutex<Plan>>,
}

pub fn create(name: String, uuid: Option<Uuid>, base: &Arc<Bdev>) -> Result<Arc<Bdev>, Error> {
    let claim = base.claim(format!("error bdev {name:?}"), Access::Write)?;
    let (block_bytes, size_blocks) = (base.block_bytes(), base.size_blocks());
    let spec = Spec { name, uuid, block_bytes, size_blocks, read_only: base.read_only() };
    Bdev::new(spec, Injector { claim, plan: Arc::default() })
}

impl Injector {
    /// Replaces the fault of each of `ops`. Requests that are held stay so.
    pub fn inject(&self, ops: &[Op], fault: Option<Fault>) {
        let faults = &mut self.plan.lock().unwrap().faults;
        let chosen = faults.iter_mut().zip(OPS).filter(|(_, op)| ops.contains(op));
        chosen.for_each(|(place, _)| *place = fault);
    }

    /// Sends the held requests on to the base.
    pub fn resume(&self) {
        self.plan.lock().unwrap().queues.iter().for_each(|queue| queue.send(true));
    }

    /// Fails the held requests, and holds no more.
    pub fn give_up(&self) {
        let mut plan = self.plan.lock().unwrap();
        for fault in plan.faults.iter_mut().flatten() {
            if let Effect::Hold(_) = fault.effect {
                fault.effect = Effect::Fail;
            }
        }
        plan.queues.iter().for_each(|queue| queue.send(false));
    }
}

impl Backend for Injector {
    fn product_name(&self) -> &'static str {
        "Error Injection Disk"
    }

    fn open(&self) -> Result<Route, Error> {
        let (waker, failed) = (Waker::new(), |cause| Error::os("cannot open a queue", cause));
        let (releases, address) = Mailbox::new(&waker).map_err(failed)?;
        let relay = Relay {
            plan: self.plan.clone(),
            base: Channel::open(self.claim.bdev(), false, &waker)?.uncounted(),
            pool: IoPool::new(DEPTH).map_err(failed)?,
            originals: (0..DEPTH).map(|_| None).collect(),
            flipped: Mapping::anonymous(DEPTH.into()).map_err(failed)?,
            scratch: Vec::with_capacity(MAX_SEGMENTS + 2),
            waiting: IoList::default(),
            held: Vec::new(),
            resumed: IoList::default(),
            releases,
            waker: waker.clone(),
        };
        let queues = &mut self.plan.lock().unwrap().queues;
        queues.retain(Address::is_open);
        queues.push(address);
        Ok(Route::to(bdev::polled(waker, relay)))
    }

    fn config(&self, bdev: &Bdev) -> Option<(&'static str, Value)> {
        let params = json!({"base_name": self.claim.bdev().name(), "uuid": bdev.uuid()});
        Some(("bdev_error_create", params))
    }

    fn describe(&self, _bdev: &Bdev) -> Value {
        json!({"error_disk": {"base_bdev": self.claim.bdev().name()}})
    }

    fn release_held_requests(&self) {
        self.give_up();
    }

    fn cache_losses(&self) -> u64 {
        self.plan.lock().unwrap().failed_syncs + self.claim.bdev().backend().cache_losses()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::inherited(self.bases())
    }

    fn bases(&self) -> &[Arc<Bdev>] {
        std::slice::from_ref(self.claim.bdev())
    }
}

/// Sends the base a copy of each request, so that it sees them complete.
struct Relay {
    plan: Arc<Mutex<Plan>>,
    base: Channel,
    pool: IoPool,
    /// By a copy's index: its request, and what to do to the data once it is read.
    originals: Vec<Option<(Io, Option<Flip>)>>,
    /// By a copy's index, the byte that a write takes in place of the sender's, which is left alone.
    flipped: Mapping,
    scratch: Vec<Segment>,
    waiting: IoList,
    /// Each with the time at which it fails.
    held: Vec<(Io, Ticks)>,
    resumed: IoList,
    releases: Mailbox<bool>,
    waker: Waker,
}

impl Flip {
    /// The changed byte, if the request's data reaches it.
    fn byte_of(self, io: &Io) -> Option<[u8; 1]> {
        let mut byte = [0];
        (dma::copy_out(io.segments(), self.offset_bytes, &mut byte) == 1)
            .then_some([byte[0] ^ self.mask])
    }
}

impl Relay {
    fn pass_on(&mut self, io: Io, flip: Option<Flip>, now: Ticks) {
        let (index, data) = (self.pool.next_index(), io.segments());
        self.scratch.clear();
        let on_write = flip.filter(|_| io.op() == Op::Write);
        match on_write.and_then(|flip| Some((flip.offset_bytes, flip.byte_of(&io)?))) {
            None => self.scratch.extend(data),
            Some((at, byte)) => {
                // SAFETY: the mapping has a byte for each index, and outlives the pool's requests.
                let own = unsafe { Segment::new(self.flipped.as_ptr().add(index), 1) };
                own.write(&byte);
                let (before, after) =
                    (dma::window(data, 0, at), dma::window(data, at + 1, usize::MAX));
                self.scratch.extend(before.chain([own]).chain(after));
            }
        }
        if self.scratch.len() > MAX_SEGMENTS {
            return io.complete(Status::Failed);
        }
        self.base.push(self.pool.get(io.command(), &Scatter::new(&mut self.scratch)), now);
        let on_read = flip.filter(|_| io.op() == Op::Read);
        self.originals[index] = Some((io, on_read));
    }

    /// Returns false if there is none to start.
    fn start_next(&mut self, now: Ticks) -> bool {
        if let Some(io) = self.resumed.pop() {
            self.pass_on(io, None, now);
            return true;
        }
        let Some(io) = self.waiting.pop() else { return false };
        let effect = self.plan.lock().unwrap().draw(io.op(), self.pool.in_flight());
        match effect {
            None => self.pass_on(io, None, now),
            Some(Effect::Corrupt(flip)) => self.pass_on(io, Some(flip), now),
            Some(Effect::Fail) => {
                let syncs = io.op() == Op::Flush || io.durable();
                self.plan.lock().unwrap().failed_syncs += u64::from(syncs);
                io.complete(Status::Failed)
            }
            Some(Effect::Hold(timeout)) => self.held.push((io, now + clock::ticks(timeout))),
        }
        true
    }
}

impl Engine for Relay {
    fn accept(&mut self, batch: IoList) -> bool {
        self.waiting.append(batch);
        true
    }
}

impl Poller for Relay {
    fn poll(&mut self, now: Ticks) -> Poll {
        let mut worked = false;
        while self.pool.available() > 0 && self.start_next(now) {
            worked = true;
        }
        while let Some(go_on) = self.releases.receive() {
            for (io, _) in self.held.drain(..) {
                if go_on { self.resumed.push(io) } else { io.complete(Status::Failed) }
            }
            worked = true;
        }
        for (io, _) in self.held.extract_if(.., |(_, deadline)| *deadline <= now) {
            io.complete(Status::Failed);
            worked = true;
        }
        self.base.submit();
        self.base.reap(now, |copy| {
            let (io, flip) = self.originals[copy.index()].take().expect("each copy has one");
            let status = copy.status();
            self.pool.put(copy);
            if let Some(flip) = flip
                && let Some(byte) = flip.byte_of(&io)
            {
                dma::copy_in(io.segments(), flip.offset_bytes, &byte);
            }
            io.complete(status);
            worked = true;
        });
        Poll::busy_if(worked)
    }

    fn sleep(&mut self) -> bool {
        if let Some(deadline) = self.held.iter().map(|(_, deadline)| *deadline).min() {
            self.waker.wake_at(deadline);
        }
        true
    }
}
