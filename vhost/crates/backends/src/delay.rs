//! Holds reads and writes back before it passes them to its base, to stand in for a slow device.

use bdev::{Access, Backend, Bdev, Capabilities, Claim, Engine, Error, IoList, Op, Route, Spec};
use reactor::{Address, Mailbox, Poll, Poller, Ticks, Waker, clock};
use serde_json::{Value, json};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use uuid::Uuid;

const MAX_LATENCY_US: u64 = 3_600_000_000;

/// Every hundredth request of a kind waits its p99 latency, and the others the average.
#[derive(Debug, Clone, Copy)]
pub struct Latency {
    pub avg_us: u64,
    pub p99_us: u64,
}

impl Latency {
    /// The p99 rises to it if need be, so that the pair can always be saved and loaded.
    pub fn set_avg(&mut self, us: u64) {
        *self = Self { avg_us: us, p99_us: self.p99_us.max(us) };
    }

    /// The average falls to it if need be.
    pub fn set_p99(&mut self, us: u64) {
        *self = Self { avg_us: self.avg_us.min(us), p99_us: us };
    }
}

/// For reads, and for writes.
type Latencies = [Latency; 2];

pub struct Delay {
    claim: Claim,
    /// With each reactor's queue, to tell of a change.
    latencies: Mutex<(Latencies, Vec<Address<Latencies>>)>,
}

fn check(name: &str, latencies: Latencies) -> Result<Latencies, Error> {
    if latencies.iter().any(|kind| kind.p99_us < kind.avg_us || kind.p99_us > MAX_LATENCY_US) {
        return Err(Error::Invalid(format!(
            "{name}: each p99 latency must lie between its average and an hour, in microseconds"
        )));
    }
    Ok(latencies)
}

pub fn create(
    name: String,
    uuid: Option<Uuid>,
    base: &Arc<Bdev>,
    read: Latency,
    write: Latency,
) -> Result<Arc<Bdev>, Error> {
    let latencies = Mutex::new((check(&name, [read, write])?, Vec::new()));
    let claim = base.claim(format!("delay bdev {name:?}"), Access::Write)?;
    let (block_bytes, size_blocks) = (base.block_bytes(), base.size_blocks());
    let spec = Spec { name, uuid, block_bytes, size_blocks, read_only: base.read_only() };
    Bdev::new(spec, Delay { claim, latencies })
}

impl Delay {
    /// The change also applies to the requests that are held now.
    pub fn update(&self, name: &str, change: impl FnOnce(&mut Latencies)) -> Result<(), Error> {
        let (latencies, queues) = &mut *self.latencies.lock().unwrap();
        let mut new = *latencies;
        change(&mut new);
        *latencies = check(name, new)?;
        queues.iter().for_each(|queue| queue.send(new));
        Ok(())
    }

    fn params(&self, bdev: &Bdev) -> Value {
        let [read, write] = self.latencies.lock().unwrap().0;
        json!({
            "name": bdev.name(),
            "base_bdev_name": self.claim.bdev().name(),
            "uuid": bdev.uuid(),
            "avg_read_latency": read.avg_us,
            "p99_read_latency": read.p99_us,
            "avg_write_latency": write.avg_us,
            "p99_write_latency": write.p99_us,
        })
    }
}

impl Backend for Delay {
    fn product_name(&self) -> &'static str {
        "delay"
    }

    fn open(&self) -> Result<Route, Error> {
        let waker = Waker::new();
        let failed = |cause| Error::os("cannot open a queue", cause);
        let base = self.claim.bdev().route()?;
        let (updates, address) = Mailbox::new(&waker).map_err(failed)?;
        let (lines, counts) = Default::default();
        let mut holder = Holder { base, lines, counts, waker: waker.clone(), updates };
        let (latencies, queues) = &mut *self.latencies.lock().unwrap();
        holder.set_waits(*latencies);
        queues.retain(Address::is_open);
        queues.push(address);
        Ok(Route::to(bdev::polled(waker, holder)))
    }

    fn config(&self, bdev: &Bdev) -> Option<(&'static str, Value)> {
        Some(("bdev_delay_create", self.params(bdev)))
    }

    fn describe(&self, bdev: &Bdev) -> Value {
        json!({"delay": self.params(bdev)})
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::inherited(self.bases())
    }

    fn bases(&self) -> &[Arc<Bdev>] {
        std::slice::from_ref(self.claim.bdev())
    }
}

struct Holder {
    base: Route,
    /// A wait and the requests that serve it, oldest first: average and p99 for reads, the same
    /// for writes, and none for the rest.
    lines: [(Ticks, IoList); 5],
    counts: [u64; 2],
    waker: Waker,
    updates: Mailbox<Latencies>,
}

impl Holder {
    fn set_waits(&mut self, latencies: Latencies) {
        let waits = latencies.iter().flat_map(|kind| [kind.avg_us, kind.p99_us]);
        for ((wait, _), us) in self.lines.iter_mut().zip(waits) {
            *wait = clock::ticks(Duration::from_micros(us));
        }
    }
}

impl Engine for Holder {
    fn accept(&mut self, batch: IoList) -> bool {
        for io in batch {
            let kind = [Op::Read, Op::Write].iter().position(|op| *op == io.op());
            let line = kind.map_or(4, |kind| {
                self.counts[kind] += 1;
                kind * 2 + usize::from(self.counts[kind].is_multiple_of(100))
            });
            self.lines[line].1.push(io);
        }
        true
    }
}

impl Poller for Holder {
    fn poll(&mut self, now: Ticks) -> Poll {
        while let Some(latencies) = self.updates.receive() {
            self.set_waits(latencies);
        }
        let mut due = IoList::default();
        for (wait, line) in &mut self.lines {
            while line.first_started().is_some_and(|started| started + *wait <= now) {
                let mut io = line.pop().expect("it has a first");
                self.base.map(&mut io);
                due.push(io);
            }
        }
        if due.is_empty() {
            return Poll::Idle;
        }
        self.base.queue.submit(due);
        Poll::Busy
    }

    fn sleep(&mut self) -> bool {
        let deadlines =
            self.lines.iter().filter_map(|(wait, line)| Some(line.first_started()? + wait));
        if let Some(deadline) = deadlines.min() {
            self.waker.wake_at(deadline);
        }
        true
    }
}
