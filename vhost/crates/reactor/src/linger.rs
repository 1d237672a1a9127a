//! How long a poller stays awake without work.
//!
//! Polling through a short gap saves the guest a VM exit and us a wake-up. Polling into a long one
//! only burns the core. So each poller learns which kind of gap follows its last few, as a branch
//! predictor does: one request may well bring a short gap (the drive) and a long one (the guest).

use crate::{Ticks, clock};
use std::time::Duration;

/// How long a poller waits for work that it expects soon.
pub const LINGER: Duration = Duration::from_micros(100);
/// How long it waits otherwise, which covers a request's way through the reactor's other pollers.
const BRIEF: Duration = Duration::from_micros(2);
/// A reactor that finds work this often is awake anyway, and a look at one more ring costs it far
/// less than a kick.
const CROWDED_GAP: Duration = Duration::from_micros(20);
/// On such a reactor, a gap of this many lingers still counts as short.
const CROWDED_LINGERS: u64 = 10;

const PATTERNS: usize = 8;
/// A short gap adds two and a long one takes one away, so a poller lingers if about a third are short.
const MAX_TRUST: u8 = 3;

/// A reactor's spans of time, in ticks.
#[derive(Clone, Copy)]
pub(crate) struct Spans {
    pub full: Ticks,
    pub brief: Ticks,
    crowded_gap: Ticks,
}

impl Spans {
    pub fn new(linger: Duration) -> Self {
        let [full, brief, crowded_gap] = [linger, BRIEF.min(linger), CROWDED_GAP].map(clock::ticks);
        Self { full, brief, crowded_gap }
    }

    /// Whether to go on polling through a gap in which `others` polls have found work.
    pub fn is_crowded(&self, gap: Ticks, others: u64) -> bool {
        gap < self.full * CROWDED_LINGERS && gap <= others.saturating_mul(self.crowded_gap)
    }

    /// A gap that was slept through includes the wake-up, so the bound is above the linger.
    pub fn is_short(&self, gap: Ticks, others: u64) -> bool {
        gap < 2 * self.full || self.is_crowded(gap, others)
    }
}

/// What one poller's gaps have been like.
pub(crate) struct Habit {
    /// A bit for each of the last gaps, set if it was short.
    pattern: u8,
    /// For each pattern, how much a short gap is expected next.
    trust: [u8; PATTERNS],
}

impl Habit {
    pub const NEW: Self = Self { pattern: 0, trust: [MAX_TRUST; PATTERNS] };

    #[inline]
    pub fn expects_short_gap(&self) -> bool {
        self.trust[usize::from(self.pattern) % PATTERNS] > 0
    }

    #[inline]
    pub fn note(&mut self, is_short: bool) {
        let trust = &mut self.trust[usize::from(self.pattern) % PATTERNS];
        *trust = if is_short { MAX_TRUST.min(*trust + 2) } else { trust.saturating_sub(1) };
        self.pattern = self.pattern << 1 | u8::from(is_short);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeating_gaps_are_foreseen_whatever_came_before() {
        let mut habit = Habit::NEW;
        for cycle in ["L", "S", "SL", "SSL", "LLS", "SSSL", "L", "S"] {
            for (count, gap) in cycle.chars().cycle().take(60).enumerate() {
                assert!(count < 20 || habit.expects_short_gap() == (gap == 'S'), "{cycle}");
                habit.note(gap == 'S');
            }
        }
    }

    #[test]
    fn rare_pauses_do_not_end_the_polling_of_a_busy_queue() {
        let mut habit = Habit::NEW;
        for count in 0..1000 {
            assert!(habit.expects_short_gap());
            habit.note(count % 10 != 0);
        }
    }

    #[test]
    fn longer_gap_is_short_only_on_a_reactor_that_is_awake_anyway() {
        let (spans, us) = (Spans::new(LINGER), |us| clock::ticks(Duration::from_micros(us)));
        assert!(spans.is_short(us(150), 0) && spans.is_short(us(500), 71));
        assert!(!spans.is_short(us(500), 5) && !spans.is_short(us(10_000), 10_000));
    }
}
