//! A latency promise: finds how many requests a disk's neighbours may have at their common drive,
//! so that 99% of the disk's own requests end in time.
//!
//! On a busy drive a request's latency is about proportional to the requests ahead of it. So each
//! completion tells how many would have fitted, and the drive's speed need not be known. A late
//! request lowers the neighbours' depth at once. The depth rises again only after enough requests
//! were on time to make up for the late ones, which also holds the percentile on an erratic drive.

mod compliance;
mod fallback;

pub use compliance::PromiseState;

use crate::Ticks;
use compliance::{Compliance, Outcome};
use fallback::{Fallback, Reach};

/// The neighbours always keep this depth, so that they are never starved.
const LEAST_DEPTH: u64 = 1;
const FIRST_DEPTH: u64 = 16;
/// The latency to steer for, as a share of the promise. The rest is room for jitter.
const AIM_PERCENT: u64 = 75;
/// A disk that has had no request for this long holds nobody back.
const IDLE_AFTER_MS: u64 = 2000;

/// How many timely requests make up for a late one. It is over 99, to leave a margin.
const LATE_COST: i64 = 150;
/// The bound on the credit and on the debt.
const MAX_CREDIT: i64 = 20 * LATE_COST;
/// A debt is dropped this long after the last late request, since a quiet disk pays it off slowly.
const DEBT_LASTS_MS: u64 = 60_000;

/// The depth may rise after this many timely requests, or after fewer that took `ROUND_MS`.
const ROUND_REQUESTS: u64 = 32;
const LEAST_ROUND_REQUESTS: u64 = 4;
const ROUND_MS: u64 = 100;
/// After this many timely requests in a row, a depth may be tried that could make one late.
const CALM_REQUESTS: u64 = 2 * LATE_COST as u64;

/// One completed read or write of the promised disk.
#[derive(Debug, Clone, Copy)]
pub struct Sample {
    /// Its whole time in the target.
    pub total_ticks: Ticks,
    /// Its time since it passed the disk's limits. Only this part depends on the neighbours' depth.
    pub drive_ticks: Ticks,
    /// How many requests the neighbours had in flight when it passed them.
    pub ahead: u64,
}

/// The timely requests since the depth last changed or could have.
#[derive(Default)]
struct Round {
    began: Ticks,
    requests: u64,
    slowest_ticks: Ticks,
    most_ahead: u64,
}

pub struct Promise {
    p99_ticks: Ticks,
    ticks_per_ms: Ticks,
    depth: u64,
    active_until: Ticks,
    /// Whether no request has been on time since the disk was idle. Those that are late until then
    /// have met a backlog which built up while nobody was held back, so they cost no credit.
    is_waking: bool,
    credit: i64,
    last_late: Ticks,
    timely_in_a_row: u64,
    /// The slowest request of the fastest round, since the disk last had the drive to itself.
    floor_ticks: Ticks,
    round: Round,
    reach: Reach,
    compliance: Compliance,
}

impl Promise {
    /// `tick_rate` ticks pass in a second.
    pub fn new(p99_us: u32, tick_rate: u64) -> Self {
        let ticks_per_ms = tick_rate / 1000;
        Self {
            p99_ticks: u64::from(p99_us) * ticks_per_ms / 1000,
            ticks_per_ms,
            depth: FIRST_DEPTH,
            active_until: 0,
            is_waking: true,
            credit: 0,
            last_late: 0,
            timely_in_a_row: 0,
            floor_ticks: Ticks::MAX,
            round: Round::default(),
            reach: Reach::new(ticks_per_ms),
            compliance: Compliance::new(ticks_per_ms),
        }
    }

    /// The most requests that the neighbours may have in flight. `None` while the disk is idle.
    pub fn depth(&self, now: Ticks) -> Option<u64> {
        (now < self.active_until).then_some(self.depth)
    }

    /// When the disk becomes idle, unless it has more requests.
    pub fn active_until(&self) -> Ticks {
        self.active_until
    }

    pub fn state(&self, now: Ticks) -> PromiseState {
        self.compliance.state(now)
    }

    /// How many requests there have been, and how many of them were late.
    pub fn totals(&self) -> (u64, u64) {
        self.compliance.totals()
    }

    /// Notes that the disk has started or completed a request.
    pub fn note_activity(&mut self, now: Ticks) {
        self.is_waking |= now >= self.active_until;
        self.active_until = self.active_until.max(now + IDLE_AFTER_MS * self.ticks_per_ms);
    }

    pub fn record(&mut self, sample: Sample, now: Ticks) {
        self.note_activity(now);
        let late_ticks = Some(sample.drive_ticks).filter(|&ticks| ticks > self.p99_ticks);
        let had_fallback = self.reach.fallback().is_some();
        self.reach.record(late_ticks, sample.ahead <= LEAST_DEPTH, now);
        let fallback = self.reach.fallback();
        if fallback.is_some() && !had_fallback {
            // The debt was not the neighbours' doing.
            self.credit = 0;
        }
        self.compliance.record(self.outcome(sample), now);
        if sample.drive_ticks <= self.bound_ticks() {
            self.note_timely(sample, now);
        } else if sample.ahead > 0 && fallback != Some(Fallback::Erratic) {
            self.note_late(sample, now);
        }
    }

    fn outcome(&self, sample: Sample) -> Outcome {
        if sample.total_ticks <= self.p99_ticks {
            Outcome::Timely
        } else if sample.drive_ticks <= self.p99_ticks {
            Outcome::LateByLimit
        } else if sample.ahead <= LEAST_DEPTH || self.reach.fallback().is_some() {
            Outcome::LateAlone
        } else {
            Outcome::LateByNeighbours
        }
    }

    /// The latency above which the neighbours are held back further.
    fn bound_ticks(&self) -> Ticks {
        match self.reach.fallback() {
            Some(Fallback::Slow { bound_ticks }) => bound_ticks,
            _ => self.p99_ticks,
        }
    }

    /// The depth that gives the aim, if a request with `ahead` others before it takes `ticks`.
    fn fitting_depth(&self, ahead: u64, ticks: Ticks) -> u64 {
        let aim_ticks = self.bound_ticks() * AIM_PERCENT / 100;
        // The request itself is one of those at the drive.
        (((ahead + 1) * aim_ticks + ticks / 2) / ticks.max(1)).saturating_sub(1)
    }

    fn note_late(&mut self, Sample { drive_ticks, ahead, .. }: Sample, now: Ticks) {
        // The cut starts from what the request met, so a batch of late requests cuts only once.
        // It is at most a half, because one stall says little about the drive's speed.
        let depth = self.fitting_depth(ahead, drive_ticks).max(ahead / 2);
        self.depth = self.depth.min(depth).max(LEAST_DEPTH);
        if !self.is_waking {
            (self.credit, self.last_late) = ((self.credit - LATE_COST).max(-MAX_CREDIT), now);
        }
        (self.round, self.timely_in_a_row) = (Round { began: now, ..Round::default() }, 0);
    }

    fn note_timely(&mut self, Sample { drive_ticks, ahead, .. }: Sample, now: Ticks) {
        (self.is_waking, self.timely_in_a_row) = (false, self.timely_in_a_row + 1);
        self.credit = MAX_CREDIT.min(self.credit + 1);
        if now >= self.last_late + DEBT_LASTS_MS * self.ticks_per_ms {
            self.credit = self.credit.max(0);
        }
        let round = &mut self.round;
        round.requests += 1;
        round.slowest_ticks = round.slowest_ticks.max(drive_ticks);
        round.most_ahead = round.most_ahead.max(ahead);
        let is_long = now >= round.began + ROUND_MS * self.ticks_per_ms;
        if round.requests < if is_long { LEAST_ROUND_REQUESTS } else { ROUND_REQUESTS } {
            return;
        }
        let round = std::mem::replace(round, Round { began: now, ..Round::default() });
        self.end_round(round);
    }

    fn end_round(&mut self, Round { slowest_ticks, most_ahead, .. }: Round) {
        if slowest_ticks < self.floor_ticks || most_ahead <= LEAST_DEPTH {
            self.floor_ticks = slowest_ticks;
        }
        if self.credit < 0 {
            return;
        }
        // It stays near a depth that has been tried, so that a sudden flood does no harm.
        let depth = self.fitting_depth(most_ahead, slowest_ticks).min(most_ahead * 3 / 2 + 2);
        self.depth = self.depth.max(depth);
        // An unloaded drive may take longer than the aim. No depth then seems to fit, so the depth
        // goes up in single steps, until half of the room that the drive leaves is used.
        let has_room = slowest_ticks <= self.floor_ticks.midpoint(self.bound_ticks());
        if has_room && self.timely_in_a_row >= CALM_REQUESTS {
            self.depth = self.depth.max(most_ahead + 1);
        }
    }
}
