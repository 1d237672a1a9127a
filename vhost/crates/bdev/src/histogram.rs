//! Latency histograms, with eight buckets for each doubling. They count every request, from the
//! times that the statistics have anyway.
//!
//! A bucket is named by the leading bits of a latency in ms, as a floating-point number. So the
//! bounds are the same on every host, and 1 ms is one of them. It is also faster than finding an
//! integer's highest bit, which some processors do in microcode.

use reactor::Ticks;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// This leaves the exponent and three bits of the fraction.
const DROPPED_BITS: u32 = f64::MANTISSA_DIGITS - 4;
/// The first bucket also takes everything below it, and the last one everything above.
const FIRST: u64 = leading_bits(1.0 / 1024.0);
const LAST: u64 = leading_bits(65_536.0);
const BUCKETS: usize = (LAST - FIRST + 1) as usize;

static IS_ENABLED: AtomicBool = AtomicBool::new(true);

/// Stops or resumes the counting for all bdevs, so that its cost can be measured.
pub fn set_enabled(is_enabled: bool) {
    IS_ENABLED.store(is_enabled, Relaxed);
}

#[inline]
const fn leading_bits(ms: f64) -> u64 {
    ms.to_bits() >> DROPPED_BITS
}

#[inline]
fn bucket_of(ms: f64) -> usize {
    (leading_bits(ms).clamp(FIRST, LAST) - FIRST) as usize
}

fn least_ms(bucket: usize) -> f64 {
    f64::from_bits((FIRST + bucket as u64) << DROPPED_BITS)
}

/// A histogram that one channel writes and any thread reads.
pub(crate) struct LiveHistogram([AtomicU64; BUCKETS]);

impl Default for LiveHistogram {
    fn default() -> Self {
        Self([const { AtomicU64::new(0) }; BUCKETS])
    }
}

impl LiveHistogram {
    /// Counts `ios` requests that each took `ticks`.
    #[inline]
    pub fn record(&self, ticks: Ticks, ms_per_tick: f64, ios: u64) {
        if IS_ENABLED.load(Relaxed) {
            // Only a signed number is converted in one instruction.
            let count = &self.0[bucket_of(ticks.cast_signed() as f64 * ms_per_tick)];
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
        for (bucket, count) in live.0.iter().enumerate() {
            if let ios @ 1.. = count.load(Relaxed) {
                self.0.resize(self.0.len().max(bucket + 1), 0);
                self.0[bucket] += ios;
            }
        }
    }

    /// The upper bound in µs and the count of each bucket that has requests. The last bucket of all
    /// has no bound.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<f64>, u64)> {
        let bound_us = |bucket| least_ms(bucket + 1) * 1000.0;
        let used = self.0.iter().enumerate().filter(|&(_, &ios)| ios > 0);
        used.map(move |(bucket, &ios)| ((bucket < BUCKETS - 1).then(|| bound_us(bucket)), ios))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_leave_no_gap_and_are_an_eighth_wide_at_most() {
        for bucket in 0..BUCKETS - 1 {
            let (least, next) = (least_ms(bucket), least_ms(bucket + 1));
            let found = [least, next.next_down(), next].map(bucket_of);
            assert_eq!(found, [bucket, bucket, bucket + 1]);
            assert!(next - least <= least / 8.0);
        }
    }

    #[test]
    fn each_request_is_counted_under_the_next_bound() {
        let (live, mut sum) = (LiveHistogram::default(), Histogram::default());
        for (us, ios) in [(990, 2), (1010, 3), (999, 4), (9900, 5), (3_600_000_000, 1), (0, 7)] {
            live.record(us, 0.001, ios);
        }
        sum.add(&live);
        let first = Some(1125.0 / 1024.0);
        let wanted =
            [(first, 7), (Some(1000.0), 6), (Some(1125.0), 3), (Some(10_000.0), 5), (None, 1)];
        assert_eq!(Vec::from_iter(sum.buckets()), wanted);
    }
}
