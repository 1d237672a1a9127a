//! A promised disk beside flooding neighbours on one drive, on a simulated clock of one tick a
//! nanosecond. The drive serves in order, at a speed that the promise is never told.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use qos::{Promise, PromiseState, Sample, Ticks};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

const US: Ticks = 1000;
const MS: Ticks = 1000 * US;
const SECOND: Ticks = 1000 * MS;
/// What 71 neighbours keep in flight when nothing holds them back.
const FLOOD: u64 = 71 * 32;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    /// The promised disk sends a request.
    Arrival,
    Completion {
        started: Ticks,
        ahead: u64,
    },
    NeighbourCompletion,
}

struct World {
    promise: Promise,
    is_enforced: bool,
    /// The promised disk's requests come at random, at this mean rate.
    disk_iops: u64,
    /// How long a limit has delayed each of them.
    limit_wait: Ticks,
    flood: u64,
    drive_iops: u64,
    base_latency: Ticks,
    /// For each request in flight, the chance in a million that a new one takes 5 ms more, as a
    /// read does that meets an erase.
    collisions_ppm: u64,
    /// The same chance, whatever the load.
    hiccups_ppm: u64,
    random: fastrand::Rng,
    events: BinaryHeap<Reverse<(Ticks, Event)>>,
    busy_until: Ticks,
    neighbours_in_flight: u64,
    now: Ticks,
}

#[derive(Debug)]
struct Figures {
    p99: Ticks,
    /// The requests that the drive did, as a share of what it could have.
    utilisation: f64,
}

impl World {
    fn new(p99_us: u32, drive_iops: u64, seed: u64) -> Self {
        Self {
            promise: Promise::new(p99_us, SECOND),
            is_enforced: true,
            disk_iops: 1000,
            limit_wait: 0,
            flood: FLOOD,
            drive_iops,
            base_latency: 80 * US,
            collisions_ppm: 0,
            hiccups_ppm: 0,
            random: fastrand::Rng::with_seed(seed),
            events: BinaryHeap::from([Reverse((SECOND, Event::Arrival))]),
            busy_until: 0,
            neighbours_in_flight: 0,
            now: SECOND,
        }
    }

    fn submit(&mut self, completion: Event) {
        let mean = SECOND / self.drive_iops;
        self.busy_until = self.busy_until.max(self.now) + self.random.u64(mean / 2..=mean * 3 / 2);
        let collides = self.random.u64(..1_000_000)
            < self.hiccups_ppm + self.collisions_ppm * self.neighbours_in_flight;
        let end = self.busy_until + self.base_latency + if collides { 5 * MS } else { 0 };
        self.events.push(Reverse((end, completion)));
    }

    fn arrive(&mut self) {
        let mean_gap = SECOND.checked_div(self.disk_iops).unwrap_or(MS);
        let gap = -(1.0 - self.random.f64()).ln() * mean_gap as f64;
        self.events.push(Reverse((self.now + gap as Ticks, Event::Arrival)));
        if self.disk_iops > 0 {
            self.promise.note_activity(self.now);
            self.submit(Event::Completion { started: self.now, ahead: self.neighbours_in_flight });
        }
    }

    fn run(&mut self, time: Ticks) -> Figures {
        let (end, mut latencies, mut neighbours_done) = (self.now + time, Vec::new(), 0);
        while self.now < end {
            let Reverse((at, event)) = self.events.pop().expect("an arrival is always due");
            self.now = at;
            match event {
                Event::Arrival => self.arrive(),
                Event::Completion { started, ahead } => {
                    let (drive_ticks, total_ticks) = (at - started, at - started + self.limit_wait);
                    self.promise.record(Sample { total_ticks, drive_ticks, ahead }, at);
                    latencies.push(total_ticks);
                }
                Event::NeighbourCompletion => {
                    self.neighbours_in_flight -= 1;
                    neighbours_done += 1;
                }
            }
            let depth = self.promise.depth(at).filter(|_| self.is_enforced).unwrap_or(u64::MAX);
            while self.neighbours_in_flight < depth.min(self.flood) {
                self.submit(Event::NeighbourCompletion);
                self.neighbours_in_flight += 1;
            }
        }
        latencies.sort_unstable();
        let possible = self.drive_iops * time / SECOND;
        Figures {
            p99: latencies.get(latencies.len() * 99 / 100).copied().unwrap_or(0),
            utilisation: (latencies.len() + neighbours_done) as f64 / possible as f64,
        }
    }

    fn state(&self) -> PromiseState {
        self.promise.state(self.now)
    }

    #[track_caller]
    fn assert_kept_on_a_busy_drive(&mut self, p99: Ticks, time: Ticks) {
        let got = self.run(time);
        assert!(got.p99 <= p99 && got.utilisation >= 0.85, "{got:?}");
    }
}

#[test]
fn promise_is_kept_while_the_speed_halves_and_without_it_the_latency_is_five_times_as_long() {
    let (mut world, mut free) = (World::new(1000, 100_000, 1), World::new(1000, 100_000, 1));
    free.is_enforced = false;
    for drive_iops in [100_000, 50_000, 100_000] {
        (world.drive_iops, free.drive_iops) = (drive_iops, drive_iops);
        world.assert_kept_on_a_busy_drive(MS, SECOND);
        assert!(free.run(SECOND / 4).p99 > 5 * MS);
    }
    assert_eq!([world.state(), free.state()], [PromiseState::Kept, PromiseState::Missed]);
}

#[test]
fn disk_with_ten_requests_a_second_is_protected_too() {
    let mut world = World { disk_iops: 10, ..World::new(20_000, 2000, 2) };
    world.assert_kept_on_a_busy_drive(20 * MS, 60 * SECOND);
    world.drive_iops /= 2;
    world.assert_kept_on_a_busy_drive(20 * MS, 60 * SECOND);
}

#[test]
fn neighbours_get_the_depth_that_a_distant_drive_needs() {
    let mut world = World { base_latency: 5 * MS, ..World::new(10_000, 50_000, 3) };
    world.run(SECOND);
    world.assert_kept_on_a_busy_drive(10 * MS, SECOND);
}

#[test]
fn drive_that_takes_most_of_the_promise_when_unloaded_is_filled_and_again_after_stalls() {
    let mut world = World { base_latency: 800 * US, ..World::new(1000, 40_000, 11) };
    world.run(2 * SECOND);
    world.assert_kept_on_a_busy_drive(MS, SECOND);
    for _ in 0..6 {
        world.busy_until = world.now + 3 * MS;
        world.run(10 * MS);
    }
    assert!(world.promise.depth(world.now) < Some(4));
    world.run(4 * SECOND);
    world.assert_kept_on_a_busy_drive(MS, SECOND);
}

#[test]
fn percentile_holds_on_a_drive_whose_rare_delays_grow_with_its_load() {
    let mut world = World { collisions_ppm: 500, disk_iops: 5000, ..World::new(1000, 30_000, 4) };
    let got = world.run(6 * SECOND);
    assert!(got.p99 <= MS && got.utilisation > 0.7, "{got:?}");
}

#[test]
fn idle_disk_lets_its_neighbours_go_and_is_protected_again_when_it_wakes() {
    let mut world = World::new(2000, 20_000, 5);
    world.run(SECOND);
    world.disk_iops = 0;
    world.run(2100 * MS);
    assert_eq!(world.neighbours_in_flight, FLOOD);
    world.disk_iops = 1000;
    // The drive needs 114 ms for the backlog.
    world.run(120 * MS);
    world.assert_kept_on_a_busy_drive(2 * MS, SECOND);
    assert_eq!(world.promise.state(world.now + 10 * SECOND), PromiseState::Idle);
}

#[test]
fn sudden_flood_does_not_find_the_gate_open() {
    let mut world = World { flood: 1, ..World::new(1000, 50_000, 6) };
    world.run(5 * SECOND);
    world.flood = FLOOD;
    world.assert_kept_on_a_busy_drive(MS, SECOND);
    assert_eq!(world.promise.totals().1, 0);
}

#[test]
fn stall_of_the_drive_costs_the_neighbours_little() {
    let mut world = World::new(1000, 50_000, 7);
    world.run(SECOND);
    world.busy_until += 30 * MS;
    assert!(world.run(SECOND).utilisation > 0.9);
}

#[test]
fn promise_out_of_reach_is_reported_wastes_little_and_is_kept_once_it_can_be() {
    let mut world = World { base_latency: 2 * MS, ..World::new(1000, 10_000, 8) };
    let got = world.run(21 * SECOND);
    assert_eq!(world.state(), PromiseState::Unkeepable);
    assert!(got.p99 < 5 * MS && got.utilisation > 0.85, "{got:?}");
    world.base_latency = 80 * US;
    world.run(11 * SECOND);
    assert!(world.run(10 * SECOND).p99 <= MS);
    assert_eq!(world.state(), PromiseState::Kept);
}

#[test]
fn delays_that_come_at_any_load_are_reported_and_waste_little() {
    let mut world = World { hiccups_ppm: 30_000, ..World::new(3000, 20_000, 10) };
    let got = world.run(12 * SECOND);
    assert_eq!(world.state(), PromiseState::Unkeepable);
    assert!(got.utilisation > 0.8, "{got:?}");
}

#[test]
fn delay_by_a_limit_is_reported_and_is_not_taken_out_on_the_neighbours() {
    let mut world = World { limit_wait: 30 * MS, ..World::new(1000, 50_000, 9) };
    assert!(world.run(SECOND).utilisation > 0.95);
    assert_eq!(world.state(), PromiseState::Limited);
}

proptest! {
    #![proptest_config(Config { cases: 16, rng_seed: RngSeed::Fixed(1), ..Config::default() })]

    /// The promise is as long as `turns` requests take the drive at first.
    #[test]
    fn promise_is_kept_on_any_drive_that_changes_its_speed(
        drive_iops in 200..1_000_000u64,
        turns in 100..1000u64,
        speed_percents in prop::array::uniform2(40..200u64),
        seed: u64,
    ) {
        let turn = SECOND / drive_iops;
        let mut world = World::new((turns * turn / US) as u32, drive_iops, seed);
        (world.base_latency, world.disk_iops) = (8 * turn, drive_iops / 20);
        world.run(10_000 * turn);
        for percent in speed_percents {
            world.drive_iops = drive_iops * percent / 100;
            // The backlog that was right for a drive five times as fast has to run out.
            world.run(10 * turns * turn);
            world.assert_kept_on_a_busy_drive(turns * turn, 20_000 * turn);
        }
    }
}
