//! Notices a promise that is out of reach even with the neighbours at their least depth. Keeping
//! them there would only waste the drive, so for a while something else stands in for the promise.

use crate::Ticks;

/// A promise is out of reach once this many requests of a trial were late.
const LATE_REQUESTS: u64 = 32;
/// A trial ends without that finding after this many, since the late ones are then under 1%.
const TRIAL_REQUESTS: u64 = 100 * LATE_REQUESTS;
/// How long it is until the promise is tried again.
const LASTS_MS: u64 = 10_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fallback {
    /// Every request was late. Twice their latency stands in for the promise.
    Slow { bound_ticks: Ticks },
    /// Some were, as when the drive or the host stalls. Only the timely ones steer the depth.
    Erratic,
}

/// The requests that had the drive almost to themselves.
#[derive(Default)]
struct Trial {
    requests: u64,
    late_requests: u64,
    late_ticks: Ticks,
}

pub(super) struct Reach {
    lasts_ticks: Ticks,
    trial: Trial,
    /// With the time at which it ends.
    fallback: Option<(Fallback, Ticks)>,
}

impl Reach {
    pub fn new(ticks_per_ms: Ticks) -> Self {
        Self { lasts_ticks: LASTS_MS * ticks_per_ms, trial: Trial::default(), fallback: None }
    }

    pub fn fallback(&self) -> Option<Fallback> {
        self.fallback.map(|(fallback, _)| fallback)
    }

    /// Notes a request. `late_ticks` is its time at the drive, if that broke the promise.
    pub fn record(&mut self, late_ticks: Option<Ticks>, was_alone: bool, now: Ticks) {
        self.fallback.take_if(|&mut (fallback, until)| {
            now >= until || late_ticks.is_none() && fallback != Fallback::Erratic
        });
        if !was_alone {
            return;
        }
        let trial = &mut self.trial;
        trial.requests += 1;
        trial.late_requests += u64::from(late_ticks.is_some());
        trial.late_ticks += late_ticks.unwrap_or(0);
        if trial.late_requests == LATE_REQUESTS {
            let slow = Fallback::Slow { bound_ticks: 2 * trial.late_ticks / LATE_REQUESTS };
            let fallback = if trial.requests == LATE_REQUESTS { slow } else { Fallback::Erratic };
            self.fallback = Some((fallback, now + self.lasts_ticks));
        }
        if trial.late_requests == LATE_REQUESTS || trial.requests == TRIAL_REQUESTS {
            *trial = Trial::default();
        }
    }
}
