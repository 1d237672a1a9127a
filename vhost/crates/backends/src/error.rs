//! A layer that passes requests to its base, except those that it is told to fail, corrupt or hold.
//!
//! A held request fails after its time-out, as on a drive, so no drain waits for ever.

use bdev::layer::{Bases, Children, Finished, Layer};
use bdev::{Backend, Bdev, Capabilities, Error, Io, IoList, MAX_SEGMENTS, Op, Route, Status};
use dma::SegmentRef;
use reactor::{Mailbox, MailboxSender, Ticks, Waker, clock};
use serde_json::{Value, json};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use uuid::Uuid;

/// The requests that can be given a fault.
pub const OPS: [Op; 4] = [Op::Read, Op::Write, Op::Unmap, Op::Flush];

/// Every value of a byte. A corrupted write takes its wrong byte from here, which leaves the
/// sender's buffer as it is.
static BYTE_VALUES: [u8; 256] = {
    let (mut values, mut value) = ([0; 256], 0);
    while value < 256 {
        values[value] = value as u8;
        value += 1;
    }
    values
};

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

/// What a queue is to do with the requests that it holds.
enum Release {
    Resume,
    Fail,
}

#[derive(Default)]
struct Faults {
    /// In the order of `OPS`.
    by_op: [Option<Fault>; OPS.len()],
    /// Each reactor's queue.
    queues: Vec<MailboxSender<Release>>,
    /// How many flushes and durable writes it has failed.
    failed_syncs: u64,
}

impl Faults {
    fn next_effect(&mut self, op: Op, depth: usize) -> Option<Effect> {
        let fault = self.by_op[OPS.iter().position(|known| *known == op)?].as_mut()?;
        (fault.count > 0 && depth >= fault.min_depth).then(|| {
            fault.count -= 1;
            fault.effect
        })
    }
}

pub struct Injector {
    bases: Bases,
    faults: Arc<Mutex<Faults>>,
}

pub fn create(name: String, uuid: Option<Uuid>, base: &Arc<Bdev>) -> Result<Arc<Bdev>, Error> {
    let bases = Bases::claim(&format!("error bdev {name:?}"), vec![base.clone()])?;
    Bdev::new(bases.spec(name, uuid), Injector { bases, faults: Arc::default() })
}

impl Injector {
    /// Replaces the fault of each of `ops`. Requests that are already held stay held.
    pub fn inject(&self, ops: &[Op], fault: Option<Fault>) {
        let faults = &mut self.faults.lock().unwrap().by_op;
        let chosen = faults.iter_mut().zip(OPS).filter(|(_, op)| ops.contains(op));
        chosen.for_each(|(place, _)| *place = fault);
    }

    /// Sends the held requests on to the base.
    pub fn resume(&self) {
        self.faults.lock().unwrap().queues.iter().for_each(|queue| queue.send(Release::Resume));
    }
}

impl Backend for Injector {
    fn product_name(&self) -> &'static str {
        "Error Injection Disk"
    }

    fn open(&self) -> Result<Route, Error> {
        let waker = Waker::new();
        let (releases, address) = Mailbox::new(&waker).map_err(Error::opening_queue)?;
        {
            let queues = &mut self.faults.lock().unwrap().queues;
            queues.retain(MailboxSender::is_open);
            queues.push(address);
        }
        let (faults, held, resumed) = (self.faults.clone(), Vec::new(), IoList::default());
        self.bases.open(waker, InjectorQueue { faults, held, resumed, releases })
    }

    fn config(&self, bdev: &Bdev) -> Option<(&'static str, Value)> {
        let params = json!({"base_name": self.bases[0].name(), "uuid": bdev.uuid()});
        Some(("bdev_error_create", params))
    }

    fn describe(&self, _bdev: &Bdev) -> Value {
        json!({"error_disk": {"base_bdev": self.bases[0].name()}})
    }

    /// Faults that would hold later requests now fail them at once.
    fn release_held_requests(&self) {
        let mut faults = self.faults.lock().unwrap();
        for fault in faults.by_op.iter_mut().flatten() {
            if let Effect::Hold(_) = fault.effect {
                fault.effect = Effect::Fail;
            }
        }
        faults.queues.iter().for_each(|queue| queue.send(Release::Fail));
    }

    /// A flush that it fails counts as a lost cache, whatever its base is.
    fn has_volatile_cache(&self) -> bool {
        true
    }

    fn cache_losses(&self) -> u64 {
        self.faults.lock().unwrap().failed_syncs + self.bases[0].backend().cache_losses()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::inherited(&self.bases)
    }

    fn bases(&self) -> &[Arc<Bdev>] {
        &self.bases
    }
}

impl Flip {
    /// The changed byte, if the request's data reaches it.
    fn byte_of(self, io: &Io) -> Option<u8> {
        let mut byte = [0];
        (dma::copy_out(io.data(), self.offset_bytes, &mut byte) == 1).then_some(byte[0] ^ self.mask)
    }

    /// Sends the base a write with one byte replaced.
    fn write(self, io: Io, children: &mut Children<Option<Self>>) {
        let Some(byte) = self.byte_of(&io) else { return children.forward(io, None, 0) };
        let parent = children.adopt(io, None);
        let (data, at) = (children.io(&parent).data(), self.offset_bytes);
        let wrong = SegmentRef::from(std::slice::from_ref(&BYTE_VALUES[usize::from(byte)]));
        let spliced =
            dma::window(data, 0, at).chain([wrong]).chain(dma::window(data, at + 1, usize::MAX));
        // SAFETY: the list is used only for the child below, which completes before its parent.
        let spliced: Vec<_> = spliced.map(|segment| unsafe { segment.detach() }).collect();
        if spliced.len() > MAX_SEGMENTS {
            children.fail(&parent, Status::Failed);
        } else {
            // SAFETY: each segment is the parent's own data, or static.
            unsafe { children.submit_write(&parent, 0, &spliced) };
        }
        children.seal(parent);
    }
}

struct InjectorQueue {
    faults: Arc<Mutex<Faults>>,
    /// Each request comes with the time at which it fails.
    held: Vec<(Io, Ticks)>,
    /// Those that were held, and now wait only for room on the base.
    resumed: IoList,
    releases: Mailbox<Release>,
}

impl Layer for InjectorQueue {
    /// What to do to the data once it has been read.
    type State = Option<Flip>;

    fn start(&mut self, io: Io, children: &mut Children<Option<Flip>>) {
        let effect = self.faults.lock().unwrap().next_effect(io.op(), children.in_flight());
        match effect {
            Some(Effect::Corrupt(flip)) if io.op() == Op::Write => flip.write(io, children),
            Some(Effect::Corrupt(flip)) if io.op() == Op::Read => {
                children.forward(io, Some(flip), 0);
            }
            None | Some(Effect::Corrupt(_)) => children.forward(io, None, 0),
            Some(Effect::Fail) => {
                let syncs = io.op() == Op::Flush || io.durable();
                self.faults.lock().unwrap().failed_syncs += u64::from(syncs);
                io.complete(Status::Failed);
            }
            Some(Effect::Hold(timeout)) => {
                self.held.push((io, clock::now() + clock::ticks(timeout)));
            }
        }
    }

    fn finish(&mut self, finished: Finished<Option<Flip>>, _: &mut Children<Option<Flip>>) {
        let Finished { io, state, status, .. } = finished;
        if let Some(flip) = state
            && let Some(byte) = flip.byte_of(&io)
        {
            dma::copy_in(io.data_mut(), flip.offset_bytes, &[byte]);
        }
        io.complete(status);
    }

    fn poll(&mut self, children: &mut Children<Option<Flip>>, now: Ticks) -> bool {
        let mut worked = false;
        while let Some(release) = self.releases.receive() {
            for (io, _) in self.held.drain(..) {
                match release {
                    Release::Resume => self.resumed.push(io),
                    Release::Fail => io.complete(Status::Failed),
                }
            }
            worked = true;
        }
        for (io, _) in self.held.extract_if(.., |(_, deadline)| *deadline <= now) {
            io.complete(Status::Failed);
            worked = true;
        }
        while children.has_room()
            && let Some(io) = self.resumed.pop()
        {
            children.forward(io, None, 0);
            worked = true;
        }
        worked
    }

    fn deadline(&self, _: &Children<Option<Flip>>) -> Option<Ticks> {
        self.held.iter().map(|(_, deadline)| *deadline).min()
    }
}
