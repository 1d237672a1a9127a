//! A clock cheap enough to read once per batch: the time-stamp counter where there is one.
//! Times stay in ticks on the I/O path and become seconds only in the report.

use std::time::{Duration, Instant};

const CALIBRATION: Duration = Duration::from_millis(20);

#[cfg(target_arch = "x86_64")]
#[inline]
pub fn now_ticks() -> u64 {
    // SAFETY: every x86-64 processor has RDTSC, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[cfg(not(target_arch = "x86_64"))]
pub fn now_ticks() -> u64 {
    static START: std::sync::LazyLock<Instant> = std::sync::LazyLock::new(Instant::now);
    START.elapsed().as_nanos() as u64
}

/// The rate of [`now_ticks`].
#[derive(Clone, Copy)]
pub struct Clock {
    pub ticks_per_second: f64,
}

impl Clock {
    pub fn calibrate() -> Self {
        let (start, start_ticks) = paired_reading();
        std::thread::sleep(CALIBRATION);
        let (end, end_ticks) = paired_reading();
        Self { ticks_per_second: (end_ticks - start_ticks) as f64 / (end - start).as_secs_f64() }
    }

    pub fn ticks(self, duration: Duration) -> u64 {
        (duration.as_secs_f64() * self.ticks_per_second) as u64
    }

    pub fn seconds(self, ticks: u64) -> f64 {
        ticks as f64 / self.ticks_per_second
    }
}

/// Both clocks at one moment. The tightest of several tries discards any that was preempted.
fn paired_reading() -> (Instant, u64) {
    let read = |_| (now_ticks(), Instant::now(), now_ticks());
    let (before, instant, after) = (0..8)
        .map(read)
        .min_by_key(|(before, _, after)| after.wrapping_sub(*before))
        .expect("the range is not empty");
    (instant, before.midpoint(after))
}
