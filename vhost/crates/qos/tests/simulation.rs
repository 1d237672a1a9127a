//! Queues at a limiter in front of a device, on a simulated clock of one tick a nanosecond.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use qos::{
    Direction, Lease, Limiter, Load, QueueId, Rate, Rates, Request, Share, Spec, Ticks, Wait,
};
use std::collections::VecDeque;

const US: Ticks = 1000;
const MS: Ticks = 1000 * US;
const SECOND: Ticks = 1000 * MS;

/// Replaces each request as it completes.
struct Queue {
    id: QueueId,
    direction: Direction,
    bytes: u64,
    held: VecDeque<Ticks>,
    not_before: Ticks,
    done: u64,
}

struct World {
    limiter: Limiter,
    queues: Vec<Queue>,
    /// When each request in flight ends, and whose it is. The device serves one at a time.
    device: VecDeque<(Ticks, usize)>,
    service: Ticks,
    now: Ticks,
}

fn spec(limits: &[(Rate, u64)]) -> Spec {
    let mut rates = Rates::default();
    limits.iter().for_each(|&(rate, value)| rates[rate] = value);
    Spec { rates, ..Spec::default() }
}

fn weight(weight: u32) -> Share {
    Share { weight, ..Share::default() }
}

impl World {
    fn new(spec: Spec, service: Ticks) -> Self {
        let limiter = Limiter::new(&spec, SECOND);
        Self { limiter, queues: Vec::new(), device: VecDeque::new(), service, now: SECOND }
    }

    fn add(&mut self, key: u64, share: Share, depth: usize, direction: Direction, bytes: u64) {
        let (id, held) = (self.limiter.join(key, share), vec![self.now; depth].into());
        self.queues.push(Queue { id, direction, bytes, held, not_before: 0, done: 0 });
    }

    fn add_reader(&mut self, key: u64, share: Share, depth: usize) {
        self.add(key, share, depth, Direction::Read, 4096);
    }

    /// Returns how many requests each queue completed.
    fn run(&mut self, time: Ticks) -> Vec<f64> {
        let end = self.now + time;
        while self.now < end {
            while self.device.front().is_some_and(|&(ends, _)| ends <= self.now) {
                let queue = &mut self.queues[self.device.pop_front().unwrap().1];
                queue.done += 1;
                queue.held.push_back(self.now);
            }
            (0..self.queues.len()).for_each(|index| self.poll(index));
            self.now += 10 * US;
        }
        self.queues.iter_mut().map(|queue| std::mem::take(&mut queue.done) as f64).collect()
    }

    fn poll(&mut self, index: usize) {
        let (queue, now) = (&mut self.queues[index], self.now);
        if queue.held.is_empty() || now < queue.not_before {
            return;
        }
        let mut session = self.limiter.session(queue.id, self.device.len() as u64, now);
        while let Some(&since) = queue.held.front() {
            match session.admit(Request { direction: queue.direction, bytes: queue.bytes, since }) {
                Ok(()) => drop(queue.held.pop_front()),
                Err(Wait::Until(time)) => return queue.not_before = time,
                Err(Wait::Others(_)) => return,
            }
            let free = self.device.back().map_or(now, |&(ends, _)| ends);
            self.device.push_back((free + self.service, index));
        }
    }
}

#[track_caller]
fn assert_near(got: f64, wanted: f64, percent: f64) {
    assert!((got - wanted).abs() <= wanted * percent / 100.0 + 1.0, "{got} is not {wanted}");
}

#[test]
fn any_rate_holds_in_total_and_in_every_tenth_of_a_second() {
    for (iops, depth) in [(1, 4), (50, 1), (1500, 1), (1500, 128), (10_000, 32), (333_333, 32)] {
        let mut world = World::new(spec(&[(Rate::Ios, iops)]), US);
        world.add_reader(0, Share::default(), depth);
        let tenths: Vec<_> = (0..50).map(|_| world.run(100 * MS)[0]).collect();
        tenths.iter().for_each(|&got| assert_near(got, iops as f64 / 10.0, 3.0));
        assert_near(tenths.iter().sum(), iops as f64 * 5.0, 0.1);
    }
}

#[test]
fn request_larger_than_a_second_of_bandwidth_gets_through_and_is_paid_for() {
    let mut world = World::new(spec(&[(Rate::Bytes, 1 << 19)]), US);
    world.add(0, Share::default(), 8, Direction::Write, 1 << 20);
    assert_eq!([world.run(SECOND), world.run(4 * SECOND)], [[1.0], [2.0]]);
}

#[test]
fn burst_is_saved_while_idle_and_spent_once() {
    let mut world = World::new(Spec { burst_ms: 2000, ..spec(&[(Rate::Ios, 1000)]) }, US);
    world.add_reader(0, Share::default(), 32);
    for _ in 0..2 {
        assert_near(world.run(100 * MS)[0], 2100.0, 1.0);
        assert_near(world.run(SECOND)[0], 1000.0, 1.0);
        world.now += 10 * SECOND;
    }
}

#[test]
fn short_stall_is_made_up_and_a_long_rest_is_not() {
    let mut world = World::new(spec(&[(Rate::Ios, 10_000)]), US);
    world.add_reader(0, Share::default(), 4);
    world.run(100 * MS);
    world.now += 30 * MS;
    assert_near(world.run(70 * MS)[0], 1000.0, 1.0);
    world.now += SECOND;
    assert_near(world.run(100 * MS)[0], 1000.0, 3.0);
}

#[test]
fn stall_is_made_up_by_weight() {
    let mut world = World::new(spec(&[(Rate::Ios, 100_000)]), US);
    (0..).zip([100, 300]).for_each(|(key, it)| world.add_reader(key, weight(it), 128));
    world.run(100 * MS);
    world.now += 40 * MS;
    let got = world.run(60 * MS);
    [2500.0, 7500.0].into_iter().zip(got).for_each(|(wanted, got)| assert_near(got, wanted, 5.0));
}

#[test]
fn queues_of_one_disk_share_its_limit_and_none_starves() {
    let mut world = World::new(spec(&[(Rate::Ios, 2000)]), US);
    (0..4).for_each(|_| world.add_reader(7, Share::default(), 8));
    world.run(2 * SECOND).into_iter().for_each(|got| assert_near(got, 1000.0, 2.0));
}

#[test]
fn readers_at_their_limit_do_not_hold_a_writer_back() {
    let mut world = World::new(spec(&[(Rate::ReadIos, 100), (Rate::Ios, 5000)]), US);
    (0..2).for_each(|key| world.add_reader(key, Share::default(), 32));
    world.add(2, Share::default(), 32, Direction::Write, 4096);
    let got = world.run(4 * SECOND);
    [200.0, 200.0, 19_600.0]
        .iter()
        .zip(got)
        .for_each(|(&wanted, got)| assert_near(got, wanted, 2.0));
}

/// Two ways to have 20,000 IOPS: a limit, and a device that has no more.
fn saturated_pools() -> [World; 2] {
    let depth = Spec { depth: 32, ..Spec::default() };
    [World::new(spec(&[(Rate::Ios, 20_000)]), US), World::new(depth, 50 * US)]
}

#[test]
fn minimum_holds_beside_eight_deep_neighbours_who_share_the_rest() {
    for mut world in saturated_pools() {
        (0..8).for_each(|key| world.add_reader(key, Share::default(), 128));
        world.add_reader(8, Share { weight: 1, min_ios_per_sec: 12_000 }, 32);
        world.run(500 * MS);
        let got = world.run(SECOND);
        assert_near(got[8], 12_000.0, 1.0);
        got[..8].iter().for_each(|&got| assert_near(got, 1000.0, 3.0));
    }
}

#[test]
fn minimum_below_the_fair_share_adds_nothing_to_it() {
    for mut world in saturated_pools() {
        world.add_reader(0, Share { min_ios_per_sec: 5000, ..Share::default() }, 128);
        world.add_reader(1, Share::default(), 128);
        world.run(500 * MS);
        world.run(SECOND).into_iter().for_each(|got| assert_near(got, 10_000.0, 1.0));
    }
}

#[test]
fn latecomer_gets_its_share_and_no_arrears() {
    for mut world in saturated_pools() {
        (0..2).for_each(|key| world.add_reader(key, Share::default(), 128));
        world.run(SECOND);
        world.add_reader(2, weight(200), 128);
        assert_near(world.run(200 * MS)[2], 2000.0, 5.0);
    }
}

#[test]
fn minimum_with_huge_requests_cannot_lift_the_bandwidth_of_its_group() {
    let mut world = World::new(spec(&[(Rate::Bytes, 10 << 20)]), US);
    world.add(0, Share { weight: 100, min_ios_per_sec: 10_000 }, 32, Direction::Read, 1 << 20);
    assert_near(world.run(2 * SECOND)[0], 20.0, 0.0);
}

#[test]
fn enormous_request_holds_no_neighbour_up() {
    let mut world = World::new(spec(&[(Rate::Bytes, 100 << 20)]), US);
    world.add(0, Share::default(), 4, Direction::Read, 4 << 30);
    world.add_reader(1, Share::default(), 32);
    let got = world.run(2 * SECOND);
    assert_eq!(got[0], 0.0);
    assert_near(got[1], 25_600.0, 5.0);
}

#[test]
fn restarting_a_queue_does_not_refill_its_minimum() {
    let mut limiter = Limiter::new(&Spec { depth: 1, ..Spec::default() }, SECOND);
    let request = Request { direction: Direction::Read, bytes: 512, since: 0 };
    let mut admitted = 0;
    for _ in 0..100 {
        let id = limiter.join(0, Share { weight: 1, min_ios_per_sec: 1000 });
        let mut session = limiter.session(id, 1, SECOND);
        admitted += (0..128).take_while(|_| session.admit(request).is_ok()).count();
        limiter.leave(id);
    }
    assert_eq!(admitted, 51);
}

#[test]
fn stopping_again_and_again_borrows_a_minute_at_most() {
    let mut limiter = Limiter::new(&spec(&[(Rate::Ios, 10)]), SECOND);
    let request = Request { direction: Direction::Write, bytes: 512, since: 0 };
    let mut admitted = 0;
    for _ in 0..100 {
        let id = limiter.join(0, Share::default());
        let mut session = limiter.session(id, 0, SECOND);
        session.hurry();
        admitted += (0..128).take_while(|_| session.admit(request).is_ok()).count();
        limiter.leave(id);
    }
    assert_eq!(admitted, 601);
}

#[test]
fn batch_passes_whole_only_below_the_limit_and_with_nobody_waiting() {
    let mut limiter = Limiter::new(&spec(&[(Rate::Ios, 100_000)]), SECOND);
    let (id, load) = (limiter.join(0, Share::default()), Load { ios: [90, 0], bytes: [0; 2] });
    assert_eq!([(); 3].map(|()| limiter.admit_all(&load, 0, SECOND)), [true, true, false]);
    let mut session = limiter.session(id, 0, SECOND);
    while session.admit(Request { direction: Direction::Read, bytes: 512, since: 0 }).is_ok() {}
    assert!(!limiter.admit_all(&load, 0, 2 * SECOND));
    limiter.leave(id);
    assert!(limiter.admit_all(&load, 0, 2 * SECOND));
}

#[test]
fn what_a_lease_covers_was_paid_for() {
    let spec = spec(&[(Rate::Ios, 1_000_000), (Rate::ReadBytes, 1 << 40)]);
    let (mut limiter, mut lease) = (Limiter::new(&spec, SECOND), Lease::new(&spec));
    let (load, mut leased, mut direct) = (Load { ios: [10, 0], bytes: [40_960, 0] }, 0, 0);
    for now in (SECOND..SECOND + 100 * MS).step_by(2000) {
        if lease.covers(&load) {
            lease.pay(&load);
            leased += 10;
        } else if limiter.admit_all(&load, 0, now) {
            limiter.renew(&mut lease, now);
            direct += 10;
        }
    }
    assert!(leased > 0);
    assert_near(f64::from(leased + direct), 102_000.0, 0.1);
}

proptest! {
    #![proptest_config(Config { cases: 12, rng_seed: RngSeed::Fixed(1), ..Config::default() })]

    #[test]
    fn weights_divide_a_saturated_pool(weights in prop::collection::vec(50..1000u32, 2..7)) {
        for mut world in saturated_pools() {
            (0..).zip(&weights).for_each(|(key, &it)| world.add_reader(key, weight(it), 128));
            world.run(100 * MS);
            let total = f64::from(weights.iter().sum::<u32>());
            for (got, &weight) in world.run(SECOND).into_iter().zip(&weights) {
                assert_near(got, 20_000.0 * f64::from(weight) / total, 3.0);
            }
        }
    }
}
