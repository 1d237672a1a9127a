//! A layer that holds reads and writes back before it passes them to its base, to stand in for a
//! slow device.

use bdev::layer::{Bases, Children, Layer};
use bdev::{Backend, Bdev, Capabilities, Error, Io, IoList, Op, Route};
use reactor::{Mailbox, MailboxSender, Ticks, Waker, clock};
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
    /// Raises the p99 too if it would be below the average, since such a pair could not be loaded.
    pub fn set_avg(&mut self, us: u64) {
        *self = Self { avg_us: us, p99_us: self.p99_us.max(us) };
    }

    /// Lowers the average too if it would be above the p99.
    pub fn set_p99(&mut self, us: u64) {
        *self = Self { avg_us: self.avg_us.min(us), p99_us: us };
    }
}

/// For reads, and for writes.
type Latencies = [Latency; 2];

pub struct Delay {
    bases: Bases,
    /// The current latencies, and the queues that have to be told when they change.
    latencies: Mutex<(Latencies, Vec<MailboxSender<Latencies>>)>,
}

#[derive(Debug, thiserror::Error)]
#[error("{bdev}: each p99 latency must lie between its average and an hour, in microseconds")]
pub struct BadLatency {
    pub bdev: String,
    pub latency: Latency,
}

fn check(name: &str, latencies: Latencies) -> Result<Latencies, Error> {
    match latencies.iter().find(|it| it.p99_us < it.avg_us || it.p99_us > MAX_LATENCY_US) {
        Some(&latency) => {
            Err(Error::backend(libc::EINVAL, BadLatency { bdev: name.into(), latency }))
        }
        None => Ok(latencies),
    }
}

pub fn create(
    name: String,
    uuid: Option<Uuid>,
    base: &Arc<Bdev>,
    read: Latency,
    write: Latency,
) -> Result<Arc<Bdev>, Error> {
    let latencies = Mutex::new((check(&name, [read, write])?, Vec::new()));
    let bases = Bases::claim(&format!("delay bdev {name:?}"), vec![base.clone()])?;
    Bdev::new(bases.spec(name, uuid), Delay { bases, latencies })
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
            "base_bdev_name": self.bases[0].name(),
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
        let (updates, address) = Mailbox::new(&waker).map_err(Error::opening_queue)?;
        let mut queue = DelayQueue { lists: Default::default(), counts: [0; 2], updates };
        {
            let (latencies, queues) = &mut *self.latencies.lock().unwrap();
            queue.set_delays(*latencies);
            queues.retain(MailboxSender::is_open);
            queues.push(address);
        }
        self.bases.open(waker, queue)
    }

    fn config(&self, bdev: &Bdev) -> Option<(&'static str, Value)> {
        Some(("bdev_delay_create", self.params(bdev)))
    }

    fn describe(&self, bdev: &Bdev) -> Value {
        json!({"delay": self.params(bdev)})
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::inherited(&self.bases)
    }

    fn bases(&self) -> &[Arc<Bdev>] {
        &self.bases
    }
}

/// The requests that have the same delay, oldest first.
#[derive(Default)]
struct DelayList {
    delay_ticks: Ticks,
    requests: IoList,
}

impl DelayList {
    fn deadline(&self) -> Option<Ticks> {
        Some(self.requests.first_started()? + self.delay_ticks)
    }
}

struct DelayQueue {
    /// Average and p99 for reads, and then the same for writes.
    lists: [DelayList; 4],
    /// How many reads and how many writes there have been.
    counts: [u64; 2],
    updates: Mailbox<Latencies>,
}

impl DelayQueue {
    fn set_delays(&mut self, latencies: Latencies) {
        let delays_us = latencies.iter().flat_map(|it| [it.avg_us, it.p99_us]);
        for (list, us) in self.lists.iter_mut().zip(delays_us) {
            list.delay_ticks = clock::ticks(Duration::from_micros(us));
        }
    }
}

impl Layer for DelayQueue {
    type State = ();

    fn start(&mut self, io: Io, children: &mut Children<()>) {
        let Some(direction) = [Op::Read, Op::Write].iter().position(|op| *op == io.op()) else {
            return children.forward(io, (), 0);
        };
        self.counts[direction] += 1;
        let is_p99 = self.counts[direction].is_multiple_of(100);
        self.lists[direction * 2 + usize::from(is_p99)].requests.push(io);
    }

    fn poll(&mut self, children: &mut Children<()>, now: Ticks) -> bool {
        while let Some(latencies) = self.updates.receive() {
            self.set_delays(latencies);
        }
        let mut worked = false;
        for list in &mut self.lists {
            while children.has_room() && list.deadline().is_some_and(|deadline| deadline <= now) {
                children.forward(list.requests.pop().expect("it has a deadline"), (), 0);
                worked = true;
            }
        }
        worked
    }

    fn deadline(&self, children: &Children<()>) -> Option<Ticks> {
        self.lists.iter().filter_map(DelayList::deadline).min().filter(|_| children.has_room())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use bdev::{Channel, IoPool, Spec, Status};
    use reactor::InlineReactor;
    use std::time::Instant;

    #[test]
    fn reactor_sleeps_while_overdue_requests_wait_for_room_on_the_base() {
        /// More than a layer has in flight on its base.
        const REQUESTS: u16 = 2000;
        let mut reactor = InlineReactor::new(Duration::ZERO).unwrap();
        let delayed = |name: &str, base: &Arc<Bdev>, us| {
            let latency = Latency { avg_us: us, p99_us: us };
            create(name.into(), None, base, latency, latency).unwrap()
        };
        let name = "null".into();
        let spec = Spec { name, uuid: None, block_bytes: 512, size_blocks: 1, read_only: false };
        let slow = delayed("slow", &crate::null::create(spec).unwrap(), MAX_LATENCY_US);
        let mut channel = Channel::open(&delayed("fast", &slow, 0), false, &Waker::new()).unwrap();
        let (mut pool, mut now) = (IoPool::new(REQUESTS).unwrap(), clock::now());
        static BLOCK: [u8; 512] = [0; 512];
        for _ in 0..REQUESTS {
            // SAFETY: the data is static.
            channel.push(unsafe { pool.alloc_write(0, false, &[BLOCK[..].into()]) }, now);
        }
        channel.submit();

        // A reactor that spins never rests, so it soon uses up its turns.
        let nap = Duration::from_millis(100);
        let has_slept = (0..10_000).any(|_| {
            reactor.turn(&mut now);
            let start = Instant::now();
            reactor.wait_for_events(Some(nap));
            start.elapsed() >= nap
        });

        let to_zero = |latencies: &mut Latencies| latencies[1].set_p99(0);
        slow.backend_as::<Delay>().unwrap().update("slow", to_zero).unwrap();
        while !channel.is_idle() {
            reactor.turn(&mut now);
            reactor.wait_for_events(Some(Duration::ZERO));
            channel.reap(now, |io| {
                assert_eq!(io.status(), Status::Ok);
                pool.put(io);
            });
        }
        assert!(has_slept);
    }
}
