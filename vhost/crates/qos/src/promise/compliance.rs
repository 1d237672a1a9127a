//! Whether a promise has been kept over the last seconds, and if not, why.

use crate::Ticks;

/// The state covers the current period of this length, and the one before it.
const PERIOD_MS: u64 = 5000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PromiseState {
    /// The disk has completed no request lately.
    Idle,
    Kept,
    /// Over 1% of the requests were late, mostly before the neighbours were held back far enough.
    Missed,
    /// Over 1% were late, mostly because a limit of the disk, its group or its pool delayed them.
    Limited,
    /// Over 1% were late, mostly while holding the neighbours back further could not have helped.
    Unkeepable,
}

impl PromiseState {
    /// Its name in RPC results.
    pub fn key(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Kept => "kept",
            Self::Missed => "missed",
            Self::Limited => "limited",
            Self::Unkeepable => "unkeepable",
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Timely,
    LateByNeighbours,
    LateByLimit,
    LateAlone,
}

/// The requests of one period, by [`Outcome`].
#[derive(Clone, Copy, Default)]
struct Period {
    number: u64,
    counts: [u64; 4],
}

pub(super) struct Compliance {
    period_ticks: Ticks,
    /// The latest even period and the latest odd one.
    periods: [Period; 2],
    requests: u64,
    late_requests: u64,
}

impl Compliance {
    pub fn new(ticks_per_ms: Ticks) -> Self {
        let period_ticks = PERIOD_MS * ticks_per_ms;
        Self { period_ticks, periods: Default::default(), requests: 0, late_requests: 0 }
    }

    pub fn record(&mut self, outcome: Outcome, now: Ticks) {
        let number = now / self.period_ticks;
        let period = &mut self.periods[number as usize % 2];
        if period.number < number {
            *period = Period { number, ..Period::default() };
        }
        period.counts[outcome as usize] += 1;
        self.requests += 1;
        self.late_requests += u64::from(outcome != Outcome::Timely);
    }

    pub fn totals(&self) -> (u64, u64) {
        (self.requests, self.late_requests)
    }

    pub fn state(&self, now: Ticks) -> PromiseState {
        let count = |outcome: Outcome| -> u64 {
            let recent = self.periods.iter().filter(|it| it.number + 1 >= now / self.period_ticks);
            recent.map(|period| period.counts[outcome as usize]).sum()
        };
        let causes = [
            (count(Outcome::LateByNeighbours), PromiseState::Missed),
            (count(Outcome::LateByLimit), PromiseState::Limited),
            (count(Outcome::LateAlone), PromiseState::Unkeepable),
        ];
        let (timely, late) = (count(Outcome::Timely), causes.iter().map(|it| it.0).sum::<u64>());
        if timely + late == 0 {
            PromiseState::Idle
        } else if 99 * late <= timely {
            PromiseState::Kept
        } else {
            causes.into_iter().max_by_key(|it| it.0).expect("there are causes").1
        }
    }
}
