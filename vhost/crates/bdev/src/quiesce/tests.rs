use super::*;
use crate::limits::Groups;
use crate::testing::{BLOCK, TestDisk, complete_stalled, spec, start_reactors};
use crate::{
    Backend, Bdev, Capabilities, Channel, Command, Error, IoPool, Op, Registry, Route, Status,
    split,
};
use reactor::{Handle, Mailbox, MailboxSender, Poll, Poller, Ticks, Waker};
use serde_json::Value;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

/// How long to wait for something that must happen.
const TIMEOUT: Duration = Duration::from_secs(30);
/// How long to watch for something that must not.
const MOMENT: Duration = Duration::from_millis(30);
const WRITE: Op = Op::WriteZeroes;

/// A front end that, like the real ones, touches its channel only while it has requests.
struct FrontEnd {
    channel: Channel,
    pool: IoPool,
    commands: Mailbox<(Command, mpsc::Sender<()>)>,
    results: mpsc::Sender<Status>,
}

impl Poller for FrontEnd {
    fn poll(&mut self, now: Ticks) -> Poll {
        let mut worked = false;
        while let Some((command, _submitted)) = self.commands.receive() {
            self.channel.push(self.pool.alloc(command), now);
            self.channel.submit();
            worked = true;
        }
        if self.pool.in_flight() > 0 {
            self.channel.reap(now, |io| {
                let status = io.status();
                self.pool.put(io);
                let _ = self.results.send(status);
                worked = true;
            });
        }
        Poll::busy_if(worked)
    }
}

struct Client {
    commands: MailboxSender<(Command, mpsc::Sender<()>)>,
    results: mpsc::Receiver<Status>,
}

impl Client {
    fn open(bdev: &Arc<Bdev>, reactor: &Handle) -> Self {
        let (bdev, (sender, results)) = (bdev.clone(), mpsc::channel());
        let commands = reactor.call(move || {
            let waker = Waker::new();
            let (commands, address) = Mailbox::new(&waker).unwrap();
            let channel = Channel::open(&bdev, false, &waker).unwrap();
            let pool = IoPool::new(16).unwrap();
            reactor::spawn(&waker, FrontEnd { channel, pool, commands, results: sender });
            address
        });
        Self { commands, results }
    }

    /// Returns once the channel has been given the command.
    fn submit(&self, command: Command) {
        let (sender, submitted) = mpsc::channel();
        self.commands.send((command, sender));
        let _ = submitted.recv();
    }

    fn write(&self, first_block: u64, blocks: u64) {
        self.submit(Command::new(WRITE, first_block * BLOCK, blocks * BLOCK));
    }

    #[track_caller]
    fn expect(&self, count: usize, status: Status) {
        (0..count).for_each(|_| assert_eq!(self.results.recv_timeout(TIMEOUT), Ok(status)));
    }
}

#[test]
fn quiesce_holds_requests_of_idle_and_new_channels_until_it_ends() {
    let (pool, (bdev, disk)) = (start_reactors(), TestDisk::create("disk", 8));
    let reactors = pool.reactors();
    let old = Client::open(&bdev, &reactors[0]);
    old.write(0, 1);
    old.expect(1, Status::Ok);

    let quiesced = bdev.quiesce(reactors);
    let new = Client::open(&bdev, reactors.last().unwrap());
    old.write(1, 1);
    new.submit(Command::FLUSH);
    thread::sleep(MOMENT);
    assert_eq!(disk.log(), [(WRITE, 0)]);

    drop(quiesced);
    old.expect(1, Status::Ok);
    new.expect(1, Status::Ok);
    assert_eq!(disk.log().len(), 3);
}

#[test]
fn quiesce_returns_only_once_requests_in_flight_have_completed() {
    let (pool, (bdev, disk)) = (start_reactors(), TestDisk::create("disk", 8));
    let reactors = pool.reactors();
    let client = Client::open(&bdev, &reactors[0]);
    disk.stalls.store(true, SeqCst);
    client.write(0, 1);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| drop(bdev.quiesce_range(0..BLOCK, reactors)));
        thread::sleep(MOMENT);
        let returned_early = waiter.is_finished();
        reactors[0].call(complete_stalled);
        assert!(!returned_early);
    });
    client.expect(1, Status::Ok);
}

#[test]
fn range_holds_exactly_the_requests_that_overlap_it() {
    let (pool, (bdev, disk)) = (start_reactors(), TestDisk::create("disk", 8));
    let client = Client::open(&bdev, &pool.reactors()[0]);
    let quiesced = bdev.quiesce_range(2 * BLOCK..4 * BLOCK, pool.reactors());
    for (first_block, blocks) in [(1, 2), (0, 2), (3, 2), (4, 1)] {
        client.write(first_block, blocks);
    }
    client.submit(Command::FLUSH);
    client.expect(3, Status::Ok);
    assert_eq!(disk.log(), [(WRITE, 0), (WRITE, 4), (Op::Flush, 0)]);
    drop(quiesced);
    client.expect(2, Status::Ok);
    assert_eq!(disk.log()[3..], [(WRITE, 1), (WRITE, 3)]);
}

#[test]
fn request_outside_the_range_starts_once_its_channel_has_drained() {
    let (pool, (bdev, disk)) = (start_reactors(), TestDisk::create("disk", 8));
    let reactors = pool.reactors();
    let client = Client::open(&bdev, &reactors[0]);
    disk.stalls.store(true, SeqCst);
    client.write(0, 1);
    disk.stalls.store(false, SeqCst);
    let (end, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let bdev = &bdev;
        scope.spawn(move || {
            let _quiesced = bdev.quiesce_range(0..BLOCK, reactors);
            let _ = ended.recv();
        });
        thread::sleep(MOMENT);
        client.write(5, 1);
        reactors[0].call(complete_stalled);
        let _end = end;
        client.expect(2, Status::Ok);
    });
}

#[test]
fn base_holds_requests_to_its_parts_and_a_part_holds_only_its_own() {
    let (pool, (base, disk)) = (start_reactors(), TestDisk::create("disk", 8));
    let (reactors, registry) = (pool.reactors(), Registry::default());
    registry.add(std::slice::from_ref(&base)).unwrap();
    let parts = split::create(&registry, "disk", 2, 0).unwrap();
    let [first, second] = [0, 1].map(|index| Client::open(&parts[index], &reactors[0]));

    let block_five = base.quiesce_range(5 * BLOCK..6 * BLOCK, reactors);
    second.write(1, 1);
    first.write(1, 1);
    second.write(0, 1);
    assert_eq!(disk.log(), [(WRITE, 1), (WRITE, 4)]);
    drop(block_five);
    second.expect(2, Status::Ok);

    let block_six = parts[1].quiesce_range(2 * BLOCK..3 * BLOCK, reactors);
    second.write(2, 1);
    first.write(2, 1);
    assert_eq!(disk.log()[3..], [(WRITE, 2)]);
    drop(block_six);
    second.expect(1, Status::Ok);
}

/// Sends requests to one of its bases, as a disk that is moving does. With no such base, it fails.
struct Switch(Vec<Arc<Bdev>>, Arc<AtomicUsize>);

impl Backend for Switch {
    fn product_name(&self) -> &'static str {
        "switch"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::inherited(&self.0)
    }

    fn bases(&self) -> &[Arc<Bdev>] {
        &self.0
    }

    fn open(&self) -> Result<Route, Error> {
        self.0.get(self.1.load(SeqCst)).ok_or(Error::NotFound("base".into()))?.route()
    }

    fn config(&self, _bdev: &Bdev) -> Option<(&'static str, Value)> {
        None
    }
}

/// A bdev on `old`, which can move to blocks 8 to 16 of `new`.
struct Move {
    registry: Registry,
    bdev: Arc<Bdev>,
    choice: Arc<AtomicUsize>,
    old: Arc<TestDisk>,
    new: Arc<TestDisk>,
}

impl Move {
    fn new() -> Self {
        let ((old_bdev, old), (new_bdev, new)) =
            (TestDisk::create("old", 8), TestDisk::create("new", 16));
        let (registry, choice) = (Registry::default(), Arc::<AtomicUsize>::default());
        registry.add(&[new_bdev]).unwrap();
        let destination = split::create(&registry, "new", 2, 0).unwrap().remove(1);
        let switch = Switch(vec![old_bdev, destination], choice.clone());
        let bdev = Bdev::new(spec("moving", 8), switch).unwrap();
        registry.add(std::slice::from_ref(&bdev)).unwrap();
        Self { registry, bdev, choice, old, new }
    }

    fn switch(&self, quiesced: QuiescedBdev<'_>, base: usize) {
        self.choice.store(base, SeqCst);
        quiesced.swap_route();
    }
}

#[test]
fn swap_sends_held_and_later_requests_down_the_new_route() {
    let (pool, moving) = (start_reactors(), Move::new());
    let reactors = pool.reactors();
    let part = split::create(&moving.registry, "moving", 2, 0).unwrap().remove(1);
    let busy = Client::open(&part, &reactors[0]);
    let idle = Client::open(&moving.bdev, reactors.last().unwrap());
    busy.write(0, 1);
    idle.write(0, 1);

    let quiesced = moving.bdev.quiesce(reactors);
    busy.write(1, 1);
    moving.switch(quiesced, 1);
    busy.expect(2, Status::Ok);
    busy.write(2, 1);
    idle.write(3, 1);
    busy.expect(1, Status::Ok);
    idle.expect(2, Status::Ok);
    assert_eq!(moving.old.log(), [(WRITE, 4), (WRITE, 0)]);
    assert_eq!(moving.new.log(), [(WRITE, 13), (WRITE, 14), (WRITE, 11)]);

    // The channels now take part in the quiescers of the new route.
    let destination = moving.registry.get("new").unwrap();
    let quiesced = destination.quiesce(reactors);
    idle.write(0, 1);
    assert_eq!(moving.new.log().len(), 3);
    drop(quiesced);
    idle.expect(1, Status::Ok);
}

#[test]
fn request_that_a_limit_holds_does_not_delay_a_quiesce_and_follows_a_swap() {
    let (pool, moving) = (start_reactors(), Move::new());
    let limit_to = |ios| {
        let set = |policy: &mut crate::limits::Policy| policy.own.rates[qos::Rate::Ios] = ios;
        Groups::default().apply(&moving.registry, &moving.bdev, |_| 0, set).unwrap();
    };
    limit_to(1);
    let client = Client::open(&moving.bdev, &pool.reactors()[0]);
    (0..8).for_each(|block| client.write(block, 1));
    let quiesced = moving.bdev.quiesce(pool.reactors());
    let started = moving.old.log().len() as u64;
    moving.switch(quiesced, 1);
    limit_to(0);
    client.expect(8, Status::Ok);
    assert!(started < 8);
    assert_eq!(moving.new.log(), Vec::from_iter((started..8).map(|block| (WRITE, 8 + block))));
}

#[test]
fn requests_fail_if_the_new_route_cannot_be_opened() {
    let (pool, moving) = (start_reactors(), Move::new());
    let client = Client::open(&moving.bdev, &pool.reactors()[0]);
    let quiesced = moving.bdev.quiesce(pool.reactors());
    client.write(0, 1);
    moving.switch(quiesced, 2);
    client.expect(1, Status::Failed);
    assert_eq!(moving.old.log(), []);
}

/// A participant, and a channel that tells of each time it is woken.
fn join(quiescer: &Arc<Quiescer>) -> (Participant, mpsc::Receiver<()>) {
    let (wake, woken) = mpsc::channel();
    (quiescer.join(Arc::new(move || _ = wake.send(()))), woken)
}

#[test]
fn drain_holds_nothing_and_ends_with_the_last_ack() {
    let quiescer = Arc::<Quiescer>::default();
    let ((busy, woken), (closing, _)) = (join(&quiescer), join(&quiescer));
    thread::scope(|scope| {
        let waiter = scope.spawn(|| quiescer.drain());
        woken.recv().unwrap();
        drop(closing);
        let orders = busy.observe();
        thread::sleep(MOMENT);
        assert_eq!((&orders.held_bytes, waiter.is_finished()), (&None, false));
    });
}

#[test]
fn participant_sees_one_quiesce_end_before_the_next_begins() {
    let quiescer = Arc::<Quiescer>::default();
    let (participant, woken) = join(&quiescer);
    let mut seen = Vec::new();
    thread::scope(|scope| {
        scope.spawn(|| (0..2).for_each(|_| drop(quiescer.quiesce())));
        for _ in 0..4 {
            woken.recv().unwrap();
            thread::sleep(MOMENT);
            seen.push(participant.observe().held_bytes.is_some());
        }
    });
    assert_eq!(seen, [true, false, true, false]);
}
