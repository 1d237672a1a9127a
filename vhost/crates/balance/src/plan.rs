//! The policy: relieve busy cores, bring queues back to their device's node, and gather light ones.
//!
//! Relief goes by the last period's load and starts at `busy`. The other two go by peaks and stop at
//! `full`, so none undoes another. A queue without work costs nothing anywhere and is left alone.

use crate::{Core, Limits, Move, Queue};

/// Less than this is no work.
const NO_LOAD: f64 = 1e-5;
/// Less than this of the target's own work does not count as keeping a core awake.
const NO_FIXED_LOAD: f64 = 1e-3;
/// A queue is moved off a busy core only to one that then has this much less.
const MARGIN: f64 = 0.05;
/// On a saturated core, queues with this part of the largest share are taken to want more.
const HUNGRY: f64 = 0.7;
/// Between saturated cores, a queue is moved only if its share grows by this factor.
const FAIRER: f64 = 1.25;

/// The moves to make now. No queue is moved twice.
pub fn plan(cores: &[Core], queues: &[Queue], limits: Limits) -> Vec<Move> {
    let mut board = Board::new(cores, queues, limits);
    let is_busy = |&core: &usize| board.load(core).min(cores[core].earlier_load) >= limits.busy;
    let busy: Vec<_> = (0..cores.len()).filter(is_busy).collect();
    for &core in &busy {
        if !board.relieve(core) {
            board.share_fairly(core, &busy);
        }
    }
    board.bring_home();
    board.gather();
    board.moves
}

/// The cores as they will be after the moves so far.
#[derive(Clone)]
struct Board<'a> {
    cores: &'a [Core],
    queues: &'a [Queue],
    limits: Limits,
    /// For each core, its queues that have work.
    residents: Vec<Vec<usize>>,
    loads: Vec<f64>,
    peaks: Vec<f64>,
    /// Whether each core has given or taken a queue. Its real load is then known only next time.
    is_changed: Vec<bool>,
    moves: Vec<Move>,
}

impl<'a> Board<'a> {
    fn new(cores: &'a [Core], queues: &'a [Queue], limits: Limits) -> Self {
        let mut residents = vec![Vec::new(); cores.len()];
        let mut loads: Vec<_> = cores.iter().map(|core| core.fixed_load).collect();
        let mut peaks = loads.clone();
        for (index, queue) in queues.iter().enumerate().filter(|it| it.1.demand.peak >= NO_LOAD) {
            residents[queue.core].push(index);
            loads[queue.core] += queue.demand.load;
            peaks[queue.core] += queue.demand.peak;
        }
        let (is_changed, moves) = (vec![false; cores.len()], Vec::new());
        Self { cores, queues, limits, residents, loads, peaks, is_changed, moves }
    }

    fn load(&self, core: usize) -> f64 {
        self.loads[core]
    }

    fn is_asleep(&self, core: usize) -> bool {
        self.residents[core].is_empty() && self.cores[core].fixed_load < NO_FIXED_LOAD
    }

    /// The queues of a core that may move, the heaviest first.
    fn movable(&self, core: usize) -> Vec<usize> {
        let is_free = |&queue: &usize| {
            self.queues[queue].core == core && !self.queues[queue].demand.is_resting
        };
        let mut free: Vec<_> = self.residents[core].iter().copied().filter(is_free).collect();
        free.sort_by(|&a, &b| self.queues[b].demand.load.total_cmp(&self.queues[a].demand.load));
        free
    }

    /// The other cores that may serve a queue.
    fn choices(&self, queue: usize) -> impl Iterator<Item = usize> {
        let Queue { core, allowed, .. } = &self.queues[queue];
        allowed.iter().copied().filter(move |other| other != core)
    }

    /// Whether a core is on the device's node. If that is not known, it is the node that the queue is on.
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

    fn shift(&mut self, queue: usize, to: usize) {
        let Queue { core, demand, .. } = self.queues[queue];
        self.residents[core].retain(|&other| other != queue);
        self.residents[to].push(queue);
        for (core, sign) in [(core, -1.0), (to, 1.0)] {
            self.loads[core] += sign * demand.load;
            self.peaks[core] += sign * demand.peak;
            self.is_changed[core] = true;
        }
        self.moves.push(Move { queue, to });
    }

    /// Gives up to half of a core's load away, since what a saturated core's queues really want is
    /// not known. Returns whether any found a place.
    fn relieve(&mut self, core: usize) -> bool {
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
            // Near before far, and then a core that is awake anyway, and the one with most room.
            let rank = |to| (!self.is_near(queue, to), self.is_asleep(to));
            let best = self
                .choices(queue)
                .filter(fits)
                .min_by(|&a, &b| rank(a).cmp(&rank(b)).then(self.load(a).total_cmp(&self.load(b))));
            if let Some(to) = best {
                self.shift(queue, to);
            }
        }
        self.moves.len() > before
    }

    /// With no room anywhere, moves one queue to a busy core where fewer compete.
    fn share_fairly(&mut self, core: usize, busy: &[usize]) {
        let shares =
            |core: usize| self.residents[core].iter().map(|&it| self.queues[it].demand.load);
        let hungry_from = |core| HUNGRY * shares(core).fold(0.0, f64::max);
        let share_on = |to| {
            let least = hungry_from(to);
            let hungry: Vec<_> = shares(to).filter(|&share| share >= least).collect();
            hungry.iter().sum::<f64>() / (hungry.len() + 1) as f64
        };
        let least = hungry_from(core);
        let fairer = |queue: usize| {
            let load = self.queues[queue].demand.load;
            let open =
                |&to: &usize| busy.contains(&to) && !self.is_changed[to] && self.is_near(queue, to);
            let offers = self.choices(queue).filter(open).map(|to| (to, share_on(to)));
            let (to, share) = offers.max_by(|a, b| a.1.total_cmp(&b.1))?;
            (load >= least && share > FAIRER * load).then_some((queue, to))
        };
        if !self.is_changed[core]
            && let Some((queue, to)) = self.movable(core).into_iter().find_map(fairer)
        {
            self.shift(queue, to);
        }
    }

    fn bring_home(&mut self) {
        for core in 0..self.cores.len() {
            for queue in self.movable(core) {
                let near = &self.queues[queue].near;
                let fits = |&to: &usize| {
                    !self.is_changed[to] && self.is_asleep(to) || self.has_room_for_peak(queue, to)
                };
                if !near.contains(&core)
                    && let Some(to) = self.fullest(near.iter().copied().filter(fits))
                {
                    self.shift(queue, to);
                }
            }
        }
    }

    fn fullest(&self, cores: impl Iterator<Item = usize>) -> Option<usize> {
        cores.max_by(|&a, &b| self.peaks[a].total_cmp(&self.peaks[b]))
    }

    /// Empties the lightest cores. Moving only some of a core's queues would not let it sleep.
    fn gather(&mut self) {
        let mut order: Vec<_> = (0..self.cores.len()).collect();
        order.sort_by(|&a, &b| self.peaks[a].total_cmp(&self.peaks[b]));
        for core in order {
            if let Some(emptied) = self.without(core) {
                *self = emptied;
            }
        }
    }

    /// The board once all of a core's queues have gone to others that are awake, if they can.
    fn without(&self, core: usize) -> Option<Self> {
        let queues = self.movable(core);
        if queues.is_empty()
            || queues.len() < self.residents[core].len()
            || self.is_changed[core]
            || self.cores[core].fixed_load >= NO_FIXED_LOAD
            || queues.iter().any(|&queue| self.queues[queue].demand.peak >= self.limits.light)
        {
            return None;
        }
        let mut board = self.clone();
        for queue in queues {
            let fits = |&to: &usize| {
                // A core that was just relieved is fuller than it looks.
                !board.is_asleep(to)
                    && self.cores[to].earlier_load < self.limits.busy
                    && board.is_near(queue, to)
                    && board.has_room_for_peak(queue, to)
            };
            let to = board.fullest(board.choices(queue).filter(fits))?;
            board.shift(queue, to);
        }
        Some(board)
    }
}
