//! Runs the policy on simulated hosts with many cores and two NUMA nodes. A saturated core divides
//! its time evenly among its queues, so the policy sees what each queue gets and never what it
//! wants.

use balance::{Core, History, Limits, Move, Queue, plan};
use fastrand::Rng;
use std::collections::BTreeSet;

const LIMITS: Limits = Limits { light: 0.2, full: 0.8, busy: 0.95 };

/// `make soak` asks for more.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("PENSTOCK_BALANCE_SEEDS").map_or(6, |count| count.parse().unwrap())
}

struct Host {
    cores: Vec<Core>,
    queues: Vec<Queue>,
    wants: Vec<f64>,
    histories: Vec<History>,
    /// The largest relative error of a measurement.
    noise: f64,
    rng: Rng,
}

impl Host {
    fn new(cores: usize, seed: u64) -> Self {
        let node = |core| Core { node: 2 * core / cores, ..Core::default() };
        let (queues, wants, histories) = Default::default();
        let (cores, rng) = ((0..cores).map(node).collect(), Rng::with_seed(seed));
        Self { cores, queues, wants, histories, noise: 0.0, rng }
    }

    fn add(&mut self, core: usize, wants: f64) -> &mut Queue {
        self.wants.push(wants);
        self.histories.push(History::default());
        self.queues.push(Queue {
            core,
            allowed: (0..self.cores.len()).collect(),
            ..Queue::default()
        });
        self.queues.last_mut().unwrap()
    }

    fn node(&self, node: usize) -> Vec<usize> {
        (0..self.cores.len()).filter(|&core| self.cores[core].node == node).collect()
    }

    /// The time that each queue gets.
    fn shares(&self) -> Vec<f64> {
        let mut order: Vec<_> = (0..self.queues.len()).collect();
        order.sort_by(|&a, &b| self.wants[a].total_cmp(&self.wants[b]));
        let mut left: Vec<_> = self.cores.iter().map(|core| (1.0 - core.fixed_load, 0.0)).collect();
        self.queues.iter().for_each(|queue| left[queue.core].1 += 1.0);
        let mut shares = vec![0.0; order.len()];
        for index in order {
            let (time, count) = &mut left[self.queues[index].core];
            shares[index] = self.wants[index].min(*time / *count);
            (*time, *count) = (*time - shares[index], *count - 1.0);
        }
        shares
    }

    /// Runs for so many periods, and returns the number of moves.
    fn run(&mut self, periods: usize) -> usize {
        (0..periods).map(|_| self.period()).sum()
    }

    fn period(&mut self) -> usize {
        let mut loads: Vec<_> = self.cores.iter().map(|core| core.fixed_load).collect();
        for (index, share) in self.shares().into_iter().enumerate() {
            let seen = share * (1.0 + self.noise * (2.0 * self.rng.f64() - 1.0));
            self.queues[index].demand = self.histories[index].observe(seen);
            loads[self.queues[index].core] += seen;
        }
        let moves = plan(&self.cores, &self.queues, LIMITS);
        self.cores.iter_mut().zip(loads).for_each(|(core, load)| core.earlier_load = load);
        assert_eq!(moves.iter().map(|it| it.queue).collect::<BTreeSet<_>>().len(), moves.len());
        for &Move { queue, to } in &moves {
            let Queue { core, allowed, demand, .. } = &mut self.queues[queue];
            assert!(allowed.contains(&to) && to != *core && !demand.is_resting);
            *core = to;
            self.histories[queue].note_move();
        }
        moves.len()
    }

    fn awake(&self) -> BTreeSet<usize> {
        self.queues.iter().zip(&self.wants).filter(|it| *it.1 > 0.0).map(|it| it.0.core).collect()
    }

    fn served(&self) -> f64 {
        self.shares().iter().sum()
    }
}

#[test]
fn greedy_queues_of_one_core_each_get_a_core_and_fill_their_node_first() {
    for count in [2, 7, 16, 24] {
        let mut host = Host::new(32, 0);
        for _ in 0..count {
            host.add(0, 1.0).near = (0..16).collect();
        }
        host.run(120);
        assert_eq!(host.awake().len(), count);
        assert_eq!(host.awake().range(..16).count(), count.min(16));
        assert_eq!(host.run(300), 0);
    }
}

#[test]
fn saturated_cores_end_with_even_numbers_of_queues() {
    let mut host = Host::new(4, 0);
    for core in [0, 0, 0, 0, 0, 0, 0, 1, 2, 2, 2, 2, 2, 2, 2, 3] {
        host.add(core, 1.0);
    }
    host.run(30);
    assert!(host.shares().iter().all(|&share| share >= 0.2), "{:?}", host.shares());
    assert_eq!(host.run(300), 0);
}

#[test]
fn light_queues_gather_on_one_core_of_each_node_and_idle_ones_stay() {
    let mut host = Host::new(32, 0);
    for index in 0..192 {
        host.add(index % 32, if index < 96 { 0.01 } else { 0.0 });
    }
    host.run(30);
    let nodes: Vec<_> = host.awake().iter().map(|&core| host.cores[core].node).collect();
    assert_eq!(nodes, [0, 1]);
    assert!((96..192).all(|index| host.queues[index].core == index % 32));
}

#[test]
fn queue_goes_back_to_its_devices_node_once_there_is_room() {
    let mut host = Host::new(2, 0);
    for _ in 0..2 {
        host.add(0, 0.7).near = vec![0];
    }
    host.run(20);
    assert_eq!(host.awake().len(), 2);
    host.wants.fill(0.3);
    host.run(20);
    assert_eq!(host.awake(), [0].into());
}

#[test]
fn core_with_other_work_is_relieved_and_never_emptied() {
    let mut host = Host::new(4, 0);
    host.cores[0].fixed_load = 0.6;
    host.add(0, 0.05);
    host.add(1, 0.3);
    assert_eq!(host.run(20), 0);
    host.wants[0] = 0.9;
    host.run(20);
    assert_eq!(host.shares(), [0.9, 0.3]);
}

#[test]
fn single_busy_period_moves_nothing() {
    let mut host = Host::new(4, 0);
    host.add(0, 0.3);
    host.add(0, 0.3);
    for _ in 0..20 {
        host.wants.fill(0.3);
        let calm = host.run(5);
        host.wants.fill(1.0);
        assert_eq!(calm + host.run(1), 0);
    }
}

#[test]
fn load_that_comes_and_goes_moves_a_queue_seldom() {
    for half_cycle in [2, 5, 20, 40] {
        let (mut host, mut moves) = (Host::new(4, 0), 0);
        host.add(0, 0.0);
        host.add(0, 0.0);
        for half in 0..2000 / half_cycle {
            host.wants.fill(if half % 2 == 0 { 0.9 } else { 0.01 });
            moves += host.run(half_cycle);
        }
        assert!((1..=50).contains(&moves), "{moves} moves at {half_cycle}");
    }
}

/// Light and heavy queues, some bound to a few cores and some with a device on a node.
fn random_host(seed: u64) -> Host {
    let mut rng = Rng::with_seed(seed);
    let mut host = Host::new(2 * rng.usize(1..=24), seed);
    let (count, heavy) = (host.cores.len(), rng.f64() * rng.f64());
    for _ in 0..rng.usize(1..=4 * count) {
        let wants = if rng.f64() < heavy { 1.5 * rng.f64() } else { 0.1 * rng.f64() };
        let (core, node) = (rng.usize(..count).min(rng.usize(..count)), host.node(rng.usize(..2)));
        let queue = host.add(core, wants);
        if rng.u8(..5) == 0 {
            queue.allowed.retain(|&other| other == core || rng.u8(..8) == 0);
        }
        if rng.bool() {
            queue.near = node.into_iter().filter(|core| queue.allowed.contains(core)).collect();
        }
    }
    host
}

#[test]
fn steady_load_comes_to_rest_with_no_core_asleep_that_could_help() {
    for seed in seeds() {
        let mut host = random_host(seed);
        let before = host.served();
        host.run(400);
        assert_eq!(host.run(150), 0, "seed {seed}");
        assert!(host.served() >= before - 1e-9, "seed {seed}");
        let (awake, shares) = (host.awake(), host.shares());
        for (index, queue) in host.queues.iter().enumerate() {
            let is_short = shares[index] < host.wants[index].min(0.9) - 1e-9;
            let could_go = queue.allowed.iter().any(|core| !awake.contains(core));
            assert!(!(is_short && could_go), "seed {seed}, queue {index}");
        }
    }
}

#[test]
fn noisy_readings_hardly_move_a_settled_host() {
    for seed in seeds() {
        let mut host = random_host(seed);
        host.noise = 0.05;
        host.run(300);
        let (moves, queues) = (host.run(200), host.queues.len());
        assert!(moves <= 2 + queues / 10, "seed {seed}: {moves} moves of {queues} queues");
    }
}
