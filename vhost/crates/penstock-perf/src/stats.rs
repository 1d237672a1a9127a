//! What one queue, one device or the whole run counted. Recording never allocates.
//! Latencies are in clock ticks; percentiles are within 1%, and the mean is exact.

use hdrhistogram::Histogram;

/// Over 20 minutes at 3 GHz. Anything longer is recorded as this.
const MAX_LATENCY_TICKS: u64 = 1 << 42;

pub struct Stats {
    /// Completed requests, failed ones included, by latency.
    pub latency_ticks: Histogram<u64>,
    pub latency_sum_ticks: u128,
    pub writes: u64,
    pub kicks: u64,
    pub calls: u64,
    /// How long counting went on.
    pub elapsed_ticks: u64,
    /// For each interval, the requests completed per tick.
    pub interval_rates: Vec<f64>,
}

impl Stats {
    pub fn new() -> Self {
        Self {
            latency_ticks: Histogram::new_with_max(MAX_LATENCY_TICKS, 2).expect("valid bounds"),
            latency_sum_ticks: 0,
            writes: 0,
            kicks: 0,
            calls: 0,
            elapsed_ticks: 0,
            interval_rates: Vec::new(),
        }
    }

    /// Records `count` requests that each took `ticks`.
    #[inline]
    pub fn record(&mut self, ticks: u64, count: u64) {
        self.latency_ticks.saturating_record_n(ticks, count);
        self.latency_sum_ticks += u128::from(ticks) * u128::from(count);
    }

    /// Adds what was counted elsewhere over the same time.
    pub fn merge(&mut self, other: &Self) {
        self.latency_ticks.add(&other.latency_ticks).expect("all histograms have the same bounds");
        self.latency_sum_ticks += other.latency_sum_ticks;
        let intervals = self.interval_rates.len().max(other.interval_rates.len());
        self.interval_rates.resize(intervals, 0.0);
        self.interval_rates.iter_mut().zip(&other.interval_rates).for_each(|(sum, it)| *sum += it);
        self.writes += other.writes;
        self.kicks += other.kicks;
        self.calls += other.calls;
        self.elapsed_ticks = self.elapsed_ticks.max(other.elapsed_ticks);
    }
}

/// Failed requests. Unlike [`Stats`], these count during the ramp and the drain too.
#[derive(Default)]
pub struct Errors {
    pub count: u64,
    pub first: Option<String>,
}

impl Errors {
    #[cold]
    pub fn record(&mut self, describe: impl FnOnce() -> String) {
        self.count += 1;
        self.first.get_or_insert_with(describe);
    }

    pub fn merge(&mut self, other: &Self) {
        self.count += other.count;
        if self.first.is_none() {
            self.first.clone_from(&other.first);
        }
    }
}
