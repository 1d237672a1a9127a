//! Turns counts into rates and latencies, for each device and in total, as a table or as JSON.
//! The JSON field names are an interface: the benchmark and users' scripts read them.

use serde::Serialize;

use crate::clock::Clock;
use crate::flags::{Format, Load, Workload};
use crate::stats::{Errors, Stats};

/// What a run counted on one device.
pub struct Outcome {
    pub name: String,
    pub protocol: &'static str,
    pub stats: Stats,
    pub errors: Errors,
}

#[derive(Serialize)]
pub struct Report {
    workload: Workload,
    read_percent: u8,
    io_size: u32,
    queue_depth: u16,
    devices: Vec<Device>,
    total: Figures,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_ns: Option<CpuNs>,
    /// The share of its time that the busiest `vhost` thread spent on requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub busy_percent: Option<f64>,
}

/// The time that this process's own threads spend on one request.
#[derive(Serialize)]
pub struct CpuNs {
    pub submit: f64,
    pub complete: f64,
    /// All CPU time as the kernel counts it, including polls that found nothing.
    pub total: f64,
}

#[derive(Serialize)]
struct Bucket {
    up_to_us: f64,
    ios: u64,
}

/// The buckets that hold requests. JSON has the same as fio, 64 for each doubling of nanoseconds, so
/// that percentiles can be compared. A table has four, so that it fits on a screen.
fn histogram(stats: &Stats, clock: Clock, format: Format) -> Vec<Bucket> {
    let per_doubling: u64 = match format {
        Format::Json => 64,
        Format::Table => 4,
    };
    let mut buckets = std::collections::BTreeMap::new();
    for value in stats.latency_ticks.iter_recorded() {
        let ns = (clock.seconds(value.value_iterated_to()) * 1e9).round() as u64;
        let width_ns = ((1 << ns.max(1).ilog2()) / per_doubling).max(1);
        *buckets.entry((ns / width_ns + 1) * width_ns).or_default() += value.count_at_value();
    }
    let bucket = |(end_ns, ios): (u64, u64)| Bucket { up_to_us: end_ns as f64 / 1000.0, ios };
    buckets.into_iter().map(bucket).collect()
}

#[derive(Serialize)]
struct Device {
    name: String,
    protocol: &'static str,
    #[serde(flatten)]
    figures: Figures,
    first_error: Option<String>,
}

#[derive(Serialize)]
struct Figures {
    seconds: f64,
    ios: u64,
    reads: u64,
    writes: u64,
    errors: u64,
    kicks: u64,
    calls: u64,
    iops: f64,
    mib_per_second: f64,
    latency_us: Latency,
    #[serde(skip_serializing_if = "Option::is_none")]
    histogram: Option<Vec<Bucket>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    interval_iops: Vec<f64>,
}

#[derive(Serialize)]
struct Latency {
    mean: f64,
    p50: f64,
    p90: f64,
    p99: f64,
    p99_9: f64,
    p99_99: f64,
    max: f64,
}

impl Figures {
    fn new(stats: &Stats, errors: &Errors, io_bytes: u32, clock: Clock) -> Self {
        let ios = stats.latency_ticks.len();
        let seconds = clock.seconds(stats.elapsed_ticks);
        let iops = if ios == 0 { 0.0 } else { ios as f64 / seconds };
        let us_per_tick = clock.seconds(1) * 1e6;
        let quantile = |share| stats.latency_ticks.value_at_quantile(share) as f64 * us_per_tick;
        Self {
            seconds,
            ios,
            reads: ios - stats.writes,
            writes: stats.writes,
            errors: errors.count,
            kicks: stats.kicks,
            calls: stats.calls,
            iops,
            mib_per_second: iops * f64::from(io_bytes) / f64::from(1 << 20),
            latency_us: Latency {
                mean: stats.latency_sum_ticks as f64 / ios.max(1) as f64 * us_per_tick,
                p50: quantile(0.5),
                p90: quantile(0.9),
                p99: quantile(0.99),
                p99_9: quantile(0.999),
                p99_99: quantile(0.9999),
                max: quantile(1.0),
            },
            histogram: None,
            interval_iops: stats.interval_rates.iter().map(|it| it / clock.seconds(1)).collect(),
        }
    }

    fn cells(&self) -> [String; 8] {
        let Latency { mean, p50, p99, p99_9, max, .. } = self.latency_us;
        let [rate, mean, p50, p99, p99_9, max] =
            [self.mib_per_second, mean, p50, p99, p99_9, max].map(|value| format!("{value:.1}"));
        [format!("{:.0}", self.iops), rate, self.errors.to_string(), mean, p50, p99, p99_9, max]
    }
}

impl Report {
    pub fn new(load: &Load, clock: Clock, outcomes: Vec<Outcome>) -> Self {
        let (mut stats, mut errors) = (Stats::new(), Errors::default());
        let mut devices = Vec::new();
        let figures = |stats: &Stats, errors: &Errors| Figures {
            histogram: load.histogram.then(|| histogram(stats, clock, load.format)),
            ..Figures::new(stats, errors, load.io_size, clock)
        };
        for outcome in outcomes {
            stats.merge(&outcome.stats);
            errors.merge(&outcome.errors);
            devices.push(Device {
                figures: figures(&outcome.stats, &outcome.errors),
                name: outcome.name,
                protocol: outcome.protocol,
                first_error: outcome.errors.first,
            });
        }
        Self {
            workload: load.workload,
            read_percent: load.read_percent(),
            io_size: load.io_size,
            queue_depth: load.queue_depth,
            devices,
            total: figures(&stats, &errors),
            cpu_ns: None,
            busy_percent: None,
        }
    }

    /// One message for each device on which a request failed.
    pub fn failures(&self) -> impl Iterator<Item = String> {
        self.devices.iter().filter_map(|device| {
            let Device { name, figures, first_error, .. } = device;
            let first = first_error.as_ref()?;
            Some(format!("{name}: {} requests failed; the first: {first}", figures.errors))
        })
    }

    pub fn render(&self, format: Format) -> String {
        match format {
            Format::Table => self.table(),
            Format::Json => serde_json::to_string_pretty(self).expect("all keys are strings"),
        }
    }

    fn table(&self) -> String {
        let titles =
            ["IOPS", "MiB/s", "errors", "mean us", "p50 us", "p99 us", "p99.9 us", "max us"];
        let mut rows = vec![("device", titles.map(String::from))];
        rows.extend(self.devices.iter().map(|device| (&*device.name, device.figures.cells())));
        rows.push(("total", self.total.cells()));

        let name_width = rows.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
        let mut lines: Vec<_> = rows.iter().map(|row| format!("{:name_width$}", row.0)).collect();
        for column in 0..titles.len() {
            let width = rows.iter().map(|(_, cells)| cells[column].len()).max().unwrap_or(0);
            for (line, (_, cells)) in lines.iter_mut().zip(&rows) {
                *line += &format!("  {:>width$}", cells[column]);
            }
        }
        if let Some(CpuNs { submit, complete, total }) = self.cpu_ns {
            lines.push(format!(
                "\nCPU time of a request: {submit:.1} ns to submit, {complete:.1} ns to complete, \
                 {total:.1} ns in all"
            ));
        }
        if let Some(buckets) = &self.total.histogram {
            lines.push(format!("\n{:>12}  {:>12}  {:>9}", "up to us", "requests", "so far"));
            let mut so_far = 0;
            for Bucket { up_to_us, ios } in buckets {
                so_far += ios;
                let percent = 100.0 * so_far as f64 / self.total.ios as f64;
                lines.push(format!("{up_to_us:>12.2}  {ios:>12}  {percent:>8.4}%"));
            }
        }
        lines.join("\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEGAHERTZ: Clock = Clock { ticks_per_second: 1e6 };

    #[test]
    fn merged_queues_give_summed_rates_and_joint_percentiles() {
        let (mut fast, mut slow) = (Stats::new(), Stats::new());
        fast.record(10, 980);
        slow.record(110, 20);
        (fast.elapsed_ticks, slow.elapsed_ticks) = (2_000_000, 2_000_000);
        fast.merge(&slow);
        let figures = Figures::new(&fast, &Errors::default(), 1 << 19, MEGAHERTZ);
        assert_eq!(
            figures.cells(),
            ["500", "250.0", "0", "12.0", "10.0", "110.0", "110.0", "110.0"]
        );
    }

    #[test]
    fn histogram_puts_each_request_under_the_next_bound() {
        let mut stats = Stats::new();
        [(7, 1), (8, 2), (9, 4), (128, 8)].iter().for_each(|&(us, ios)| stats.record(us, ios));
        let rows = |format| -> Vec<_> {
            let buckets = histogram(&stats, MEGAHERTZ, format);
            buckets.iter().map(|it| format!("{} {}", it.up_to_us, it.ios)).collect()
        };
        assert_eq!(rows(Format::Json), ["7.04 1", "8.064 2", "9.088 4", "129.024 8"]);
        assert_eq!(rows(Format::Table), ["7.168 1", "8.192 2", "10.24 4", "131.072 8"]);
    }

    #[test]
    fn device_that_completed_nothing_reports_zeroes() {
        let figures = Figures::new(&Stats::new(), &Errors::default(), 4096, MEGAHERTZ);
        assert_eq!((figures.iops, figures.latency_us.mean), (0.0, 0.0));
    }
}
