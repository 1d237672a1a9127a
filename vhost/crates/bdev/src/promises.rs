//! Latency promises, as the queues of a drive share them.
//!
//! All promises of one length on one drive have one [`Gate`]. It limits the requests in flight of
//! the drive's other bdevs: those with a longer promise, and those with none. Each promised channel
//! has a [`Probe`], which reports its requests and so sets the gate's depth.

use crate::limits::Budget;
use crate::{Bdev, DriveId, Io, IoList, Op, Status, generation};
use qos::{PromiseState, Sample, Spec};
use reactor::{Ticks, clock};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

/// The promises that can be made.
pub const P99_US: RangeInclusive<u32> = 10..=10_000_000;
/// The depth of a gate whose promised bdevs are all idle.
const OPEN: u32 = u32::MAX;
/// A gate lets this many requests through in a second even when it is full, so that a few which are
/// stuck cannot stop every other disk.
const LEAST_STARTS_PER_SECOND: u64 = 10;
/// The deepest vhost queue. A probe grows only for a deeper queue of another kind.
const USUAL_DEPTH: usize = 256;

/// Every gate that has a promise.
static GATES: Mutex<Vec<Arc<Gate>>> = Mutex::new(Vec::new());

/// By the id of the promised bdev.
type Promises = BTreeMap<u64, qos::Promise>;

pub(crate) struct Gate {
    drive: DriveId,
    p99_us: u32,
    /// What the bdevs behind the gate share.
    pub budget: Arc<Budget>,
    /// On the I/O path this lock is only ever tried.
    promises: Mutex<Promises>,
    /// The lowest depth that a promise asks for, and when that promise's bdev becomes idle.
    depth: AtomicU64,
    depth_until: AtomicU64,
    /// When a full gate next lets a request through.
    overdue_at: AtomicU64,
    /// The requests that have passed within their minimums since one last passed in its turn.
    out_of_turn: AtomicU64,
}

impl Gate {
    fn new(drive: DriveId, p99_us: u32) -> Self {
        Self {
            drive,
            p99_us,
            budget: Budget::new(Spec { depth: OPEN, ..Spec::default() }),
            promises: Mutex::default(),
            depth: u64::from(OPEN).into(),
            depth_until: Ticks::MAX.into(),
            overdue_at: 0.into(),
            out_of_turn: 0.into(),
        }
    }

    /// The most requests that may be in flight now.
    pub fn depth(&self, now: Ticks) -> u64 {
        if now >= self.depth_until.load(Relaxed)
            && let Ok(promises) = self.promises.try_lock()
        {
            self.publish(&promises, now);
        }
        // Minimums alone can keep the gate full. The other requests then get a turn each time that
        // as many have passed as are in flight, which comes to about one place.
        let in_flight = self.budget.in_flight.load(Relaxed);
        let is_overdue =
            now >= self.overdue_at.load(Relaxed) || self.out_of_turn.load(Relaxed) > in_flight;
        self.depth.load(Relaxed).max(if is_overdue { in_flight + 1 } else { 0 })
    }

    /// Notes that a request has passed in its turn.
    pub fn note_turn(&self, now: Ticks) {
        self.overdue_at.store(now + clock::rate() / LEAST_STARTS_PER_SECOND, Relaxed);
        self.out_of_turn.store(0, Relaxed);
    }

    /// Notes requests that have passed within their minimum.
    pub fn note_out_of_turn(&self, ios: u64) {
        self.out_of_turn.fetch_add(ios, Relaxed);
    }

    fn publish(&self, promises: &Promises, now: Ticks) {
        let asked = promises.values().filter_map(|it| Some((it.depth(now)?, it.active_until())));
        let (depth, until) = asked.min().unwrap_or((OPEN.into(), Ticks::MAX));
        self.depth.store(depth, Relaxed);
        self.depth_until.store(until, Relaxed);
    }
}

/// How a promise is doing.
#[derive(Debug, Clone, Copy)]
pub struct PromiseStatus {
    pub state: PromiseState,
    pub ios: u64,
    pub late_ios: u64,
    /// The depth to which it holds the other bdevs, unless its own is idle.
    pub others_depth: Option<u64>,
}

/// Says which promise a channel's requests count towards.
#[derive(Clone)]
pub(crate) struct PromiseKey {
    gate: Arc<Gate>,
    bdev_id: u64,
}

impl PartialEq for PromiseKey {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.gate, &other.gate) && self.bdev_id == other.bdev_id
    }
}

/// A bdev's promise, which holds until it is dropped.
pub(crate) struct Registration(pub PromiseKey);

impl Registration {
    pub fn new(bdev: &Bdev, p99_us: u32) -> Self {
        let (drive, mut gates) = (bdev.drive(), GATES.lock().unwrap());
        let known = gates.iter().find(|it| (it.drive, it.p99_us) == (drive, p99_us)).cloned();
        let gate = known.unwrap_or_else(|| {
            let gate = Arc::new(Gate::new(drive, p99_us));
            gates.push(gate.clone());
            gate
        });
        gate.promises.lock().unwrap().insert(bdev.id(), qos::Promise::new(p99_us, clock::rate()));
        Self(PromiseKey { gate, bdev_id: bdev.id() })
    }

    pub fn status(&self) -> PromiseStatus {
        let (promises, now) = (self.0.gate.promises.lock().unwrap(), clock::now());
        let promise = &promises[&self.0.bdev_id];
        let (ios, late_ios) = promise.totals();
        PromiseStatus { state: promise.state(now), ios, late_ios, others_depth: promise.depth(now) }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let PromiseKey { gate, bdev_id } = &self.0;
        let mut gates = GATES.lock().unwrap();
        let mut promises = gate.promises.lock().unwrap();
        promises.remove(bdev_id);
        gate.publish(&promises, clock::now());
        if promises.is_empty() {
            gates.retain(|it| !Arc::ptr_eq(it, gate));
        }
        generation::advance();
    }
}

/// The promise that covers a bdev: its own, or else that of a bdev which it is built on.
pub(crate) fn promise_of(bdev: &Bdev) -> Option<PromiseKey> {
    bdev.stack().find_map(|layer| layer.limits().promise_key())
}

/// The gates that a bdev's requests pass. The one with the longest promise comes first, so the
/// bdevs which that promise is for meet few rivals at the next.
pub(crate) fn gates_before(bdev: &Bdev) -> Vec<Arc<Gate>> {
    let (drive, own_us) = (bdev.drive(), promise_of(bdev).map_or(u32::MAX, |it| it.gate.p99_us));
    let mut gates = GATES.lock().unwrap().clone();
    gates.retain(|gate| gate.drive == drive && gate.p99_us < own_us);
    gates.sort_by_key(|gate| Reverse(gate.p99_us));
    gates
}

/// Whether another bdev's promise may hold this one back.
pub fn is_behind_gate(bdev: &Bdev) -> bool {
    !gates_before(bdev).is_empty()
}

/// When a request passed its limits, and how many requests were beyond the gate then.
#[derive(Clone, Copy, Default)]
struct Start {
    at: Ticks,
    ahead: u64,
}

/// Times one channel's requests for its promise.
pub(crate) struct Probe {
    pub key: PromiseKey,
    /// Indexed by [`Io::index`].
    starts: Vec<Start>,
    /// These wait here while another reactor has the gate's lock.
    unreported: Vec<Sample>,
}

impl Probe {
    pub fn new(key: PromiseKey) -> Self {
        let starts = vec![Start::default(); USUAL_DEPTH];
        Self { key, starts, unreported: Vec::with_capacity(USUAL_DEPTH) }
    }

    /// Notes requests that have just passed the bdev's limits.
    pub fn note_starts(&mut self, batch: &IoList, now: Ticks) {
        if batch.is_empty() {
            return;
        }
        let start = Start { at: now, ahead: self.key.gate.budget.in_flight.load(Relaxed) };
        batch.inspect_all(|io| {
            if io.index() >= self.starts.len() {
                self.starts.resize((io.index() + 1).next_power_of_two(), Start::default());
            }
            self.starts[io.index()] = start;
        });
        self.report(now);
    }

    pub fn note_completions(&mut self, done: &IoList, now: Ticks) {
        done.inspect_all(|io| self.unreported.extend(sample(&self.starts, io, now)));
        if !self.unreported.is_empty() {
            self.report(now);
        }
    }

    fn report(&mut self, now: Ticks) {
        let PromiseKey { gate, bdev_id } = &self.key;
        let Ok(mut promises) = gate.promises.try_lock() else { return };
        let samples = self.unreported.drain(..);
        if let Some(promise) = promises.get_mut(bdev_id) {
            promise.note_activity(now);
            samples.for_each(|sample| promise.record(sample, now));
            gate.publish(&promises, now);
        }
    }
}

/// `None` unless it is a successful read or write that the probe saw start.
fn sample(starts: &[Start], io: &Io, now: Ticks) -> Option<Sample> {
    let start = starts.get(io.index()).filter(|start| start.at >= io.started())?;
    (matches!(io.op(), Op::Read | Op::Write) && io.status() == Status::Ok).then(|| Sample {
        total_ticks: now.saturating_sub(io.started()),
        drive_ticks: now.saturating_sub(start.at),
        ahead: start.ahead,
    })
}
