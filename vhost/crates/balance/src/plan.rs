//! The policy has three steps: offload busy cores, move queues back to their device's NUMA node,
//! and consolidate light queues so that cores can sleep.
//!
//! Offloading uses the last period's load and starts at `busy`. The other two use peak loads and
//! stop at `full`, so no step undoes another. An idle queue costs nothing anywhere and is never
//! moved.

use crate::{Core, Limits, Move, Queue};

/// A load below this counts as idle.
const NO_LOAD: f64 = 1e-5;
/// A core's fixed load keeps it awake only if it is at least this.
const NO_FIXED_LOAD: f64 = 1e-3;
/// A queue is moved off a busy core only if the destination's load stays lower by this much.
const MARGIN: f64 = 0.05;
/// On a saturated core, a queue whose load is at least this fraction of the largest is assumed to
/// want more time than it gets.
const STARVED_FRACTION: f64 = 0.7;
/// Between saturated cores, a queue is moved only if its share grows by this factor.
const MIN_SHARE_GAIN: f64 = 1.25;

/// The moves to make now. No queue is moved twice.
pub fn plan(cores: &[Core], queues: &[Queue], limits: Limits) -> Vec<Move> {
    let mut placement = Placement::new(cores, queues, limits);
    let is_busy = |&core: &usize| placement.load(core).min(cores[core].earlier_load) >= limits.busy;
    let busy: Vec<_> = (0..cores.len()).filter(is_busy).collect();
    for &core in &busy {
        if !placement.offload(core) {
            placement.share_fairly(core, &busy);
        }
    }
    placement.move_to_device_node();
    placement.consolidate();
    placement.moves
}

/// The cores as they will be after the moves so far.
#[derive(Clone)]
struct Placement<'a> {
    cores: &'a [Core],
    queues: &'a [Queue],
    limits: Limits,
    /// For each core, its queues that have work.
    active_queues: Vec<Vec<usize>>,
    loads: Vec<f64>,
    peaks: Vec<f64>,
    /// Whether each core has gained or lost a queue. Its real load is then unknown until the next
    /// period.
    is_changed: Vec<bool>,
    moves: Vec<Move>,
}

impl<'a> Placement<'a> {
    fn new(cores: &'a [Core], queues: &'a [Queue], limits: Limits) -> Self {
        let mut active_queues = vec![Vec::new(); cores.len()];
        let mut loads: Vec<_> = cores.iter().map(|core| core.fixed_load).collect();
        let mut peaks = loads.clone();
        for (index, queue) in queues.iter().enumerate().filter(|it| it.1.demand.peak >= NO_LOAD) {
            active_queues[queue.core].push(index);
            loads[queue.core] += queue.demand.load;
            peaks[queue.core] += queue.demand.peak;
        }
        let (is_changed, moves) = (vec![false; cores.len()], Vec::new());
        Self { cores, queues, limits, active_queues, loads, peaks, is_changed, moves }
    }

    fn load(&self, core: usize) -> f64 {
        self.loads[core]
    }

    fn is_asleep(&self, core: usize) -> bool {
        self.active_queues[core].is_empty() && self.cores[core].fixed_load < NO_FIXED_LOAD
    }

    /// The queues of a core that may move, the heaviest first.
    fn movable(&self, core: usize) -> Vec<usize> {
        let is_free = |&queue: &usize| {
            self.queues[queue].core == core && !self.queues[queue].demand.is_resting
        };
        let mut free: Vec<_> = self.active_queues[core].iter().copied().filter(is_free).collect();
        free.sort_by(|&a, &b| self.queues[b].demand.load.total_cmp(&self.queues[a].demand.load));
        free
    }

    /// The other cores that may serve a queue.
    fn choices(&self, queue: usize) -> impl Iterator<Item = usize> {
        let Queue { core, allowed, .. } = &self.queues[queue];
        allowed.iter().copied().filter(move |other| other != core)
    }

    /// Whether a core is on the queue's preferred node: its device's, or if that is unknown, its
    /// current one.
    fn is_near(&self, queue: usize, to: usize) -> bool {
        let Queue { core, near, .. } = &self.queues[queue];
        if near.is_empty() {
            self.cores[to].node == self.cores[*core].node
        } else {
            near.contains(&to)
        }
    }

    fn has_room_for_peak(&self, queue: usize, to: usize) -> bool {
        self.peaks[to] + self.queues[queue].demand.peak <= self.limits.full
    }

    fn move_queue(&mut self, queue: usize, to: usize) {
        let Queue { core, demand, .. } = self.queues[queue];
        self.active_queues[core].retain(|&other| other != queue);
        self.active_queues[to].push(queue);
        for (core, sign) in [(core, -1.0), (to, 1.0)] {
            self.loads[core] += sign * demand.load;
            self.peaks[core] += sign * demand.peak;
            self.is_changed[core] = true;
        }
        self.moves.push(Move { queue, to });
    }

    /// Moves up to half of a core's load away. It is no more than half because the real demand of a
    /// saturated core's queues is unknown. Returns whether any queue was moved.
    fn offload(&mut self, core: usize) -> bool {
        let (half, before) = (self.load(core) / 2.0, self.moves.len());
        for queue in self.movable(core) {
            let load = self.queues[queue].demand.load;
            if self.load(core) <= half + MARGIN || load < NO_LOAD {
                break;
            }
            let fits = |&to: &usize| {
                let after = self.load(to) + load;
                after + MARGIN <= self.load(core)
                    && (after <= self.limits.full || self.load(to) < MARGIN)
            };
            // Prefer a core on the right node, then one that is already awake, then the least
            // loaded.
            let rank = |to| (!self.is_near(queue, to), self.is_asleep(to));
            let best = self
                .choices(queue)
                .filter(fits)
                .min_by(|&a, &b| rank(a).cmp(&rank(b)).then(self.load(a).total_cmp(&self.load(b))));
            if let Some(to) = best {
                self.move_queue(queue, to);
            }
        }
        self.moves.len() > before
    }

    /// When every core is busy, moves one queue to a core where it gets a larger share.
    fn share_fairly(&mut self, core: usize, busy: &[usize]) {
        let shares =
            |core: usize| self.active_queues[core].iter().map(|&it| self.queues[it].demand.load);
        let starved_from = |core| STARVED_FRACTION * shares(core).fold(0.0, f64::max);
        let share_on = |to| {
            let least = starved_from(to);
            let starved: Vec<_> = shares(to).filter(|&share| share >= least).collect();
            starved.iter().sum::<f64>() / (starved.len() + 1) as f64
        };
        let least = starved_from(core);
        let fairer = |queue: usize| {
            let load = self.queues[queue].demand.load;
            let open =
                |&to: &usize| busy.contains(&to) && !self.is_changed[to] && self.is_near(queue, to);
            let offers = self.choices(queue).filter(open).map(|to| (to, share_on(to)));
            let (to, share) = offers.max_by(|a, b| a.1.total_cmp(&b.1))?;
            (load >= least && share > MIN_SHARE_GAIN * load).then_some((queue, to))
        };
        if !self.is_changed[core]
            && let Some((queue, to)) = self.movable(core).into_iter().find_map(fairer)
        {
            self.move_queue(queue, to);
        }
    }

    fn move_to_device_node(&mut self) {
        for core in 0..self.cores.len() {
            for queue in self.movable(core) {
                let near = &self.queues[queue].near;
                let fits = |&to: &usize| {
                    !self.is_changed[to] && self.is_asleep(to) || self.has_room_for_peak(queue, to)
                };
                if !near.contains(&core)
                    && let Some(to) = self.fullest(near.iter().copied().filter(fits))
                {
                    self.move_queue(queue, to);
                }
            }
        }
    }

    fn fullest(&self, cores: impl Iterator<Item = usize>) -> Option<usize> {
        cores.max_by(|&a, &b| self.peaks[a].total_cmp(&self.peaks[b]))
    }

    /// Empties the lightest cores. Moving only some of a core's queues would not let it sleep.
    fn consolidate(&mut self) {
        let mut order: Vec<_> = (0..self.cores.len()).collect();
        order.sort_by(|&a, &b| self.peaks[a].total_cmp(&self.peaks[b]));
        for core in order {
            if let Some(emptied) = self.with_core_emptied(core) {
                *self = emptied;
            }
        }
    }

    /// The placement after all of a core's queues have moved to other cores that are awake, if they
    /// fit.
    fn with_core_emptied(&self, core: usize) -> Option<Self> {
        let queues = self.movable(core);
        if queues.is_empty()
            || queues.len() < self.active_queues[core].len()
            || self.is_changed[core]
            || self.cores[core].fixed_load >= NO_FIXED_LOAD
            || queues.iter().any(|&queue| self.queues[queue].demand.peak >= self.limits.light)
        {
            return None;
        }
        let mut placement = self.clone();
        for queue in queues {
            let fits = |&to: &usize| {
                // A core that was offloaded in the last period has more demand than its load shows.
                !placement.is_asleep(to)
                    && self.cores[to].earlier_load < self.limits.busy
                    && placement.is_near(queue, to)
                    && placement.has_room_for_peak(queue, to)
            };
            let to = placement.fullest(placement.choices(queue).filter(fits))?;
            placement.move_queue(queue, to);
        }
        Some(placement)
    }
}
