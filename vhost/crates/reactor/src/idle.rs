//! How long a poller stays awake without work.
//!
//! Polling through a short gap saves the guest a VM exit and us a wake-up. Polling into a long one
//! only burns the core. So each poller learns which kind of gap follows its last few, as a branch
//! predictor does: one request may well bring a short gap (the drive) and a long one (the guest).

use crate::{Ticks, clock};
use std::time::Duration;

/// How long a poller waits for work that it expects soon.
pub const IDLE_POLL_TIME: Duration = Duration::from_micros(100);
/// How long it waits otherwise: enough for a request to pass through the reactor's other pollers.
const BRIEF_POLL_TIME: Duration = Duration::from_micros(2);
/// A reactor that finds work this often is under load and awake anyway. Polling one more ring then
/// costs far less than a kick.
const LOADED_GAP: Duration = Duration::from_micros(20);
/// On such a reactor, a gap of up to this many times the full polling time still counts as short.
const LOADED_FACTOR: u64 = 10;

/// Three bits of history.
const HISTORIES: usize = 8;
/// A short gap adds two and a long one takes one away, so a poller keeps polling if about a third
/// of its gaps are short.
const MAX_CONFIDENCE: u8 = 3;

/// The times above, in ticks.
#[derive(Clone, Copy)]
pub(crate) struct IdleTimes {
    pub full: Ticks,
    pub brief: Ticks,
    loaded_gap: Ticks,
}

impl IdleTimes {
    pub fn new(idle_poll_time: Duration) -> Self {
        let [full, brief, loaded_gap] =
            [idle_poll_time, BRIEF_POLL_TIME.min(idle_poll_time), LOADED_GAP].map(clock::ticks);
        Self { full, brief, loaded_gap }
    }

    /// Whether to go on polling through a gap during which other pollers found work `busy_polls`
    /// times.
    pub fn is_under_load(&self, gap: Ticks, busy_polls: u64) -> bool {
        gap < self.full * LOADED_FACTOR && gap <= busy_polls.saturating_mul(self.loaded_gap)
    }

    /// A gap that was slept through includes the wake-up, so the bound is twice the polling time.
    pub fn is_short(&self, gap: Ticks, busy_polls: u64) -> bool {
        gap < 2 * self.full || self.is_under_load(gap, busy_polls)
    }
}

/// Predicts from one poller's last three gaps whether its next will be short.
pub(crate) struct GapPredictor {
    /// A bit for each of the last gaps, set if it was short.
    history: u8,
    /// For each history, a saturating counter of how often a short gap has followed it.
    confidence: [u8; HISTORIES],
}

impl GapPredictor {
    pub const NEW: Self = Self { history: 0, confidence: [MAX_CONFIDENCE; HISTORIES] };

    #[inline]
    pub fn expects_short_gap(&self) -> bool {
        self.confidence[usize::from(self.history) % HISTORIES] > 0
    }

    #[inline]
    pub fn note(&mut self, is_short: bool) {
        let confidence = &mut self.confidence[usize::from(self.history) % HISTORIES];
        *confidence = if is_short {
            MAX_CONFIDENCE.min(*confidence + 2)
        } else {
            confidence.saturating_sub(1)
        };
        self.history = self.history << 1 | u8::from(is_short);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeating_gaps_are_foreseen_whatever_came_before() {
        let mut predictor = GapPredictor::NEW;
        for cycle in ["L", "S", "SL", "SSL", "LLS", "SSSL", "L", "S"] {
            for (count, gap) in cycle.chars().cycle().take(60).enumerate() {
                assert!(count < 20 || predictor.expects_short_gap() == (gap == 'S'), "{cycle}");
                predictor.note(gap == 'S');
            }
        }
    }

    #[test]
    fn rare_pauses_do_not_end_the_polling_of_a_busy_queue() {
        let mut predictor = GapPredictor::NEW;
        for count in 0..1000 {
            assert!(predictor.expects_short_gap());
            predictor.note(count % 10 != 0);
        }
    }

    #[test]
    fn longer_gap_is_short_only_on_a_reactor_that_is_awake_anyway() {
        let (idle_times, us) =
            (IdleTimes::new(IDLE_POLL_TIME), |us| clock::ticks(Duration::from_micros(us)));
        assert!(idle_times.is_short(us(150), 0) && idle_times.is_short(us(500), 71));
        assert!(!idle_times.is_short(us(500), 5) && !idle_times.is_short(us(10_000), 10_000));
    }
}
