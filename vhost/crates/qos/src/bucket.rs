//! A token bucket for one rate, stored as the time up to which the rate is used (virtual
//! scheduling). A request may start once that time has come, and then advances it by its cost. So a
//! request of any size gets through, and nothing is rounded to whole requests in a time slice.

use crate::Ticks;

/// Times have this many bits of fraction, since a byte can cost far less than a tick.
const FRACTION_BITS: u32 = 32;
/// The unused time that is saved when no burst is set. It lets a guest's batch pass whole while the
/// guest is below the limit.
const SLACK_MS: u64 = 2;
/// The unused time that is saved while requests are being throttled, so that a guest or a reactor
/// that was descheduled can catch up.
pub const CATCH_UP_MS: u64 = 50;

pub struct Bucket {
    unit_cost: i128,
    paid_until: i128,
    saved_ticks: Ticks,
    catch_up_ticks: Ticks,
    catches_up_until: Ticks,
    /// Whether catching up is limited to twice the rate. `paced_until` is the clock of that second
    /// limit.
    pub is_paced: bool,
    paced_until: i128,
}

#[inline]
fn to_fixed_point(ticks: Ticks) -> i128 {
    i128::from(ticks) << FRACTION_BITS
}

fn to_ticks(time: i128) -> Ticks {
    (time >> FRACTION_BITS).clamp(0, i64::MAX.into()) as Ticks
}

impl Bucket {
    /// It starts full.
    pub fn new(per_second: u64, burst_ms: u64, tick_rate: u64) -> Self {
        let ticks = |least_ms: u64| burst_ms.max(least_ms) * (tick_rate / 1000);
        Self {
            unit_cost: to_fixed_point(tick_rate) / i128::from(per_second),
            paid_until: i128::MIN >> 1,
            saved_ticks: ticks(SLACK_MS),
            catch_up_ticks: ticks(CATCH_UP_MS),
            catches_up_until: 0,
            is_paced: false,
            paced_until: i128::MIN >> 1,
        }
    }

    /// When the next request may start.
    pub fn due(&self) -> Ticks {
        to_ticks(self.paid_until.max(self.paced_until))
    }

    pub fn ticks_for(&self, units: u64) -> Ticks {
        to_ticks(self.unit_cost * i128::from(units))
    }

    #[inline]
    fn paid_after(&self, units: u64, now: Ticks) -> i128 {
        let saved =
            if now < self.catches_up_until { self.catch_up_ticks } else { self.saved_ticks };
        self.paid_until.max(to_fixed_point(now) - to_fixed_point(saved))
            + self.unit_cost * i128::from(units)
    }

    fn paced_after(&self, units: u64, now: Ticks) -> i128 {
        self.paced_until.max(to_fixed_point(now) - to_fixed_point(self.saved_ticks))
            + self.unit_cost * i128::from(units) / 2
    }

    /// Whether enough is saved for this many units.
    #[inline]
    pub fn covers(&self, units: u64, now: Ticks) -> bool {
        self.paid_after(units, now) <= to_fixed_point(now)
            && (!self.is_paced || self.paced_after(units, now) <= to_fixed_point(now))
    }

    #[inline]
    pub fn charge(&mut self, units: u64, now: Ticks) {
        self.paid_until = self.paid_after(units, now);
        if self.is_paced {
            self.paced_until = self.paced_after(units, now);
        }
    }

    /// Notes that a request had to wait, which allows catching up for a while.
    pub fn note_throttled(&mut self, now: Ticks) {
        self.catches_up_until = now + 4 * self.catch_up_ticks;
    }
}
