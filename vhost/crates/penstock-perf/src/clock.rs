//! A clock cheap enough to read once per batch: the time-stamp counter where there is one.
//! Times stay in ticks on the I/O path and become seconds only in the report.

use std::time::Duration;

pub use reactor::clock::now as now_ticks;

/// The rate of [`now_ticks`].
#[derive(Clone, Copy)]
pub struct Clock {
    pub ticks_per_second: f64,
}

impl Clock {
    pub fn calibrate() -> Self {
        Self { ticks_per_second: reactor::clock::rate() as f64 }
    }

    pub fn ticks(self, duration: Duration) -> u64 {
        (duration.as_secs_f64() * self.ticks_per_second) as u64
    }

    pub fn seconds(self, ticks: u64) -> f64 {
        ticks as f64 / self.ticks_per_second
    }
}
