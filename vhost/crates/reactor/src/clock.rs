//! A clock cheap enough for the I/O path: the time-stamp counter, where there is one.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// A reading of the clock. [`rate`] of them pass each second.
pub type Ticks = u64;

#[cfg(target_arch = "x86_64")]
#[inline]
pub fn now() -> Ticks {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[cfg(not(target_arch = "x86_64"))]
pub fn now() -> Ticks {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_nanos() as Ticks
}

/// Ticks in a second. The first call measures it, which takes 10 ms.
pub fn rate() -> u64 {
    static RATE: LazyLock<u64> = LazyLock::new(|| {
        let (start_ticks, start) = paired_reading();
        std::thread::sleep(Duration::from_millis(10));
        let (end_ticks, end) = paired_reading();
        ((end_ticks - start_ticks) as f64 / (end - start).as_secs_f64()) as u64
    });
    *RATE
}

/// Both clocks at one moment: the closest of several tries, since any may be preempted.
fn paired_reading() -> (Ticks, Instant) {
    let tries = (0..8).map(|_| (now(), Instant::now(), now()));
    let (before, instant, after) =
        tries.min_by_key(|(before, _, after)| after.wrapping_sub(*before)).expect("eight tries");
    (before.midpoint(after), instant)
}

pub fn ticks(duration: Duration) -> Ticks {
    (duration.as_secs_f64() * rate() as f64) as Ticks
}
