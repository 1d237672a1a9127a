//! One rate, kept as the time until which it is paid for. A request may start once that time has
//! come, and moves it on by its cost. So a request of any size gets through, and nothing is
//! rounded to whole requests in a time slice.

use crate::Ticks;

/// Times have this many bits of fraction, since a byte can cost far less than a tick.
const FRACTION_BITS: u32 = 32;
/// What is saved without a burst: enough that a guest's batches pass whole below the limit.
const SLACK_MS: u64 = 2;
/// What is saved while the limit is being reached, so that a guest or a reactor that was kept off
/// its core makes the time up.
pub const CATCH_UP_MS: u64 = 50;

pub struct Bucket {
    unit_cost: i128,
    paid_until: i128,
    saved_ticks: Ticks,
    catch_up_ticks: Ticks,
    catches_up_until: Ticks,
    /// Whether it catches up at no more than twice its rate, and how far that is paid for.
    pub is_paced: bool,
    paced_until: i128,
}

#[inline]
fn fine(ticks: Ticks) -> i128 {
    i128::from(ticks) << FRACTION_BITS
}

fn whole(time: i128) -> Ticks {
    (time >> FRACTION_BITS).clamp(0, i64::MAX.into()) as Ticks
}

impl Bucket {
    /// It starts full.
    pub fn new(per_second: u64, burst_ms: u64, tick_rate: u64) -> Self {
        let ticks = |least_ms: u64| burst_ms.max(least_ms) * (tick_rate / 1000);
        Self {
            unit_cost: fine(tick_rate) / i128::from(per_second),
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
        whole(self.paid_until.max(self.paced_until))
    }

    pub fn ticks_for(&self, units: u64) -> Ticks {
        whole(self.unit_cost * i128::from(units))
    }

    #[inline]
    fn paid_after(&self, units: u64, now: Ticks) -> i128 {
        let saved =
            if now < self.catches_up_until { self.catch_up_ticks } else { self.saved_ticks };
        self.paid_until.max(fine(now) - fine(saved)) + self.unit_cost * i128::from(units)
    }

    fn paced_after(&self, units: u64, now: Ticks) -> i128 {
        self.paced_until.max(fine(now) - fine(self.saved_ticks))
            + self.unit_cost * i128::from(units) / 2
    }

    /// Whether so much has been saved.
    #[inline]
    pub fn covers(&self, units: u64, now: Ticks) -> bool {
        self.paid_after(units, now) <= fine(now)
            && (!self.is_paced || self.paced_after(units, now) <= fine(now))
    }

    #[inline]
    pub fn charge(&mut self, units: u64, now: Ticks) {
        self.paid_until = self.paid_after(units, now);
        if self.is_paced {
            self.paced_until = self.paced_after(units, now);
        }
    }

    /// Notes that a request has to wait for it.
    pub fn fall_short(&mut self, now: Ticks) {
        self.catches_up_until = now + 4 * self.catch_up_ticks;
    }
}
