//! Latency histograms, with eight buckets for each doubling. They count every request, from the
//! times that the statistics have anyway.
//!
//! Their unit is 1/1024 ms. So their bounds are the same on every host, and 1 ms is one of them.

use reactor::{Ticks, clock};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

const UNITS_PER_MS: u64 = 1024;
const STEP_BITS: u32 = 3;
const STEPS: usize = 1 << STEP_BITS;
/// The last bucket takes everything from 65.536 s up.
const BUCKETS: usize = 24 * STEPS + 1;

/// All histograms share this cache line, so that a request touches only one line of its own.
#[repr(align(128))]
struct Settings {
    is_enabled: AtomicBool,
    /// With 64 bits of fraction. It is set when a histogram is made.
    units_per_tick: AtomicU64,
}

static SETTINGS: Settings =
    Settings { is_enabled: AtomicBool::new(true), units_per_tick: AtomicU64::new(0) };

/// Stops or resumes the counting for all bdevs, so that its cost can be measured.
pub fn set_enabled(is_enabled: bool) {
    SETTINGS.is_enabled.store(is_enabled, Relaxed);
}

#[inline]
fn bucket_of(units: u64) -> usize {
    let shift = (units | STEPS as u64).ilog2() - STEP_BITS;
    (shift as usize * STEPS + (units >> shift) as usize).min(BUCKETS - 1)
}

fn least_units(bucket: usize) -> u64 {
    let shift = (bucket / STEPS).saturating_sub(1);
    ((bucket - shift * STEPS) as u64) << shift
}

/// A histogram that one channel writes and any thread reads.
pub(crate) struct LiveHistogram {
    counts: [AtomicU64; BUCKETS],
}

impl Default for LiveHistogram {
    fn default() -> Self {
        let units_per_tick = (u128::from(1000 * UNITS_PER_MS) << 64) / u128::from(clock::rate());
        SETTINGS.units_per_tick.store(units_per_tick as u64, Relaxed);
        Self { counts: [const { AtomicU64::new(0) }; BUCKETS] }
    }
}

impl LiveHistogram {
    /// Counts `ios` requests that each took `ticks`.
    #[inline]
    pub fn record(&self, ticks: Ticks, ios: u64) {
        if SETTINGS.is_enabled.load(Relaxed) {
            let units_per_tick = SETTINGS.units_per_tick.load(Relaxed);
            let units = (u128::from(ticks) * u128::from(units_per_tick)) >> 64;
            let count = &self.counts[bucket_of(units as u64)];
            // There is one writer, so no locked instruction is needed.
            count.store(count.load(Relaxed) + ios, Relaxed);
        }
    }
}

/// The sum of some channels' histograms. It ends with its last bucket that has requests.
#[derive(Debug, Clone, Default)]
pub struct Histogram(Vec<u64>);

impl Histogram {
    pub(crate) fn add(&mut self, live: &LiveHistogram) {
        for (bucket, count) in live.counts.iter().enumerate() {
            if let ios @ 1.. = count.load(Relaxed) {
                self.0.resize(self.0.len().max(bucket + 1), 0);
                self.0[bucket] += ios;
            }
        }
    }

    /// The upper bound in µs and the count of each bucket that has requests. The last bucket of all
    /// has no bound.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<f64>, u64)> {
        let bound_us = |bucket| least_units(bucket + 1) as f64 * 1000.0 / UNITS_PER_MS as f64;
        let used = self.0.iter().enumerate().filter(|&(_, &ios)| ios > 0);
        used.map(move |(bucket, &ios)| ((bucket < BUCKETS - 1).then(|| bound_us(bucket)), ios))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn buckets_leave_no_gap_and_are_an_eighth_wide_at_most() {
        for bucket in 0..BUCKETS - 1 {
            let (least, next) = (least_units(bucket), least_units(bucket + 1));
            assert_eq!([least, next - 1, next].map(bucket_of), [bucket, bucket, bucket + 1]);
            assert!(next - least <= (least / 8).max(1));
        }
    }

    #[test]
    fn each_request_is_counted_under_the_next_bound() {
        let (live, mut sum) = (LiveHistogram::default(), Histogram::default());
        for (us, ios) in [(990, 2), (1010, 3), (999, 4), (9900, 5), (3_600_000_000, 1)] {
            live.record(clock::ticks(Duration::from_micros(us)), ios);
        }
        sum.add(&live);
        let wanted = [(Some(1000.0), 6), (Some(1125.0), 3), (Some(10_000.0), 5), (None, 1)];
        assert_eq!(Vec::from_iter(sum.buckets()), wanted);
    }
}
