//! Holds reads and writes back before it passes them to its base, to stand in for a slow device.

use bdev::{Access, Backend, Bdev, Claim, Engine, Error, IoList, Op, Route, Spec};
use reactor::{Poll, Poller, Ticks, Timer, Waker, clock};
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::Duration;
use uuid::Uuid;

const MAX_LATENCY_US: u64 = 3_600_000_000;

/// Every hundredth request of a kind waits its p99 latency, and the others the average.
#[derive(Debug, Clone, Copy)]
pub struct Latency {
    pub avg_us: u64,
    pub p99_us: u64,
}

pub struct Delay {
    claim: Claim,
    read: Latency,
    write: Latency,
}

pub fn create(
    name: String,
    uuid: Option<Uuid>,
    base: &Arc<Bdev>,
    read: Latency,
    write: Latency,
) -> Result<Arc<Bdev>, Error> {
    if [read, write].iter().any(|kind| kind.p99_us < kind.avg_us || kind.p99_us > MAX_LATENCY_US) {
        return Err(Error::Invalid(format!(
            "{name}: each p99 latency must lie between its average and an hour, in microseconds"
        )));
    }
    let claim = base.claim(format!("delay bdev {name:?}"), Access::Write)?;
    let (block_bytes, size_blocks) = (base.block_bytes(), base.size_blocks());
    let spec = Spec { name, uuid, block_bytes, size_blocks, read_only: base.read_only() };
    Bdev::new(spec, Delay { claim, read, write })
}

impl Delay {
    fn params(&self, bdev: &Bdev) -> Value {
        json!({
            "name": bdev.name(),
            "base_bdev_name": self.claim.bdev().name(),
            "uuid": bdev.uuid(),
            "avg_read_latency": self.read.avg_us,
            "p99_read_latency": self.read.p99_us,
            "avg_write_latency": self.write.avg_us,
            "p99_write_latency": self.write.p99_us,
        })
    }
}

impl Backend for Delay {
    fn product_name(&self) -> &'static str {
        "delay"
    }

    fn open(&self) -> Result<Route, Error> {
        let waker = Waker::new();
        let timer = Timer::new(&waker).map_err(|cause| Error::os("cannot make a timer", cause))?;
        let lines = [self.read.avg_us, self.read.p99_us, self.write.avg_us, self.write.p99_us, 0]
            .map(|us| (clock::ticks(Duration::from_micros(us)), IoList::default()));
        let holder = Holder { base: self.claim.bdev().route()?, lines, counts: [0; 2], timer };
        Ok(Route::to(bdev::polled(waker, holder)))
    }

    fn config(&self, bdev: &Bdev) -> Option<(&'static str, Value)> {
        Some(("bdev_delay_create", self.params(bdev)))
    }

    fn describe(&self, bdev: &Bdev) -> Value {
        json!({"delay": self.params(bdev)})
    }

    fn base(&self) -> Option<&Arc<Bdev>> {
        Some(self.claim.bdev())
    }
}

struct Holder {
    base: Route,
    /// A wait and the requests that serve it, oldest first: average and p99 for reads, the same
    /// for writes, and none for the rest.
    lines: [(Ticks, IoList); 5],
    counts: [u64; 2],
    timer: Timer,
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
            self.timer.set(deadline);
        }
        true
    }
}
