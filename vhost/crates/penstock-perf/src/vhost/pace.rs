//! Paces a queue's requests for `--rate` and `--batches`. Without those, a request starts as soon
//! as a slot is free.

use std::time::Duration;

use super::flags::Flags;
use super::ring::Publication;
use crate::clock::{Clock, now_ticks};

/// How often to see whether a batch is complete.
const BATCH_PERIOD: Duration = Duration::from_micros(500);

pub struct Pace {
    /// When to [`Self::take`] again.
    pub due_ticks: u64,
    period_ticks: u64,
    /// `None` for one request in each period.
    batches_left: Option<u64>,
}

impl Pace {
    /// `phase`, from 0 to 1, places this queue's turn in the period, so that queues do not bunch.
    pub fn of(flags: &Flags, clock: Clock, phase: f64) -> Option<Self> {
        let period = match flags.rate {
            Some(iops) => Duration::from_secs(flags.queues.into()) / iops,
            None => flags.batches.map(|_| BATCH_PERIOD)?,
        };
        Some(Self {
            due_ticks: now_ticks() + clock.ticks(period.mul_f64(phase)),
            period_ticks: clock.ticks(period).max(1),
            batches_left: flags.batches,
        })
    }

    /// How many requests to start now. One that is due while no slot is free is skipped.
    pub fn take(&mut self, now: u64, slots: usize, in_flight: usize) -> usize {
        let Some(late_ticks) = now.checked_sub(self.due_ticks) else { return 0 };
        let turns = late_ticks / self.period_ticks + 1;
        self.due_ticks += turns * self.period_ticks;
        match &mut self.batches_left {
            None => (turns as usize).min(slots - in_flight),
            Some(left) if *left > 0 && in_flight == 0 => {
                *left -= 1;
                slots
            }
            Some(_) => 0,
        }
    }

    /// A batch reaches the target whole, so that the target does the same work for each.
    pub fn publication(&self) -> Publication {
        if self.batches_left.is_some() { Publication::Together } else { Publication::OneByOne }
    }

    pub fn is_finished(&self) -> bool {
        self.batches_left == Some(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rate_makes_up_late_turns_as_far_as_there_are_slots() {
        let mut pace = Pace { due_ticks: 10, period_ticks: 10, batches_left: None };
        assert_eq!([9, 10, 19, 45, 200, 205].map(|now| pace.take(now, 5, 1)), [0, 1, 0, 3, 4, 0]);
    }

    #[test]
    fn batch_waits_for_an_empty_queue() {
        let mut pace = Pace { due_ticks: 0, period_ticks: 1, batches_left: Some(2) };
        let taken = [(0, 0), (1, 1), (2, 0), (3, 0)].map(|(now, out)| pace.take(now, 8, out));
        assert_eq!((taken, pace.is_finished()), ([8, 0, 8, 0], true));
    }
}
