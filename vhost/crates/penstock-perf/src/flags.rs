//! The flags that describe a load, which all subcommands share. The short ones match SPDK's
//! bdevperf.

use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};
use serde::Serialize;

use crate::cpus::CpuMask;
use crate::usage::UsageError;

const MAX_IO_BYTES: u32 = 64 << 20;
const MAX_SECONDS: f64 = 1e8;

#[derive(Args)]
#[command(next_help_heading = "Load")]
pub struct Load {
    /// Requests in flight on each queue
    #[arg(short = 'q', long, value_name = "N", default_value_t = 32)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    pub queue_depth: u16,

    /// Bytes in each request; takes the suffixes k and m
    #[arg(short = 'o', long, value_name = "BYTES", default_value = "4096")]
    #[arg(value_parser = parse_io_size)]
    pub io_size: u32,

    /// What to do. All but read and randread overwrite the device
    #[arg(short = 'w', long, value_name = "NAME", default_value = "randread")]
    pub workload: Workload,

    /// Share of reads in rw and randrw [default: 50]
    #[arg(short = 'M', long, value_name = "PERCENT")]
    #[arg(value_parser = value_parser!(u8).range(..=100))]
    rwmixread: Option<u8>,

    /// Time to measure for
    #[arg(short = 't', long, value_name = "SECONDS", default_value = "10")]
    #[arg(value_parser = parse_positive_seconds)]
    pub time: Duration,

    /// Time to run before measuring starts
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = parse_seconds)]
    pub ramp: Duration,

    /// Cores to run on, one thread each: 0x3 or [0,1] [default: one unpinned thread]
    #[arg(short = 'm', long, value_name = "MASK")]
    pub cpumask: Option<CpuMask>,

    /// Fail when the target keeps a queue or a message waiting for this long
    #[arg(long, value_name = "SECONDS", default_value = "30")]
    #[arg(value_parser = parse_positive_seconds)]
    pub timeout: Duration,

    /// Also show how many requests took how long
    #[arg(long)]
    pub histogram: bool,

    /// How to print the results
    #[arg(long, default_value = "table")]
    pub format: Format,
}

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Workload {
    Read,
    Write,
    Randread,
    Randwrite,
    Rw,
    Randrw,
    Verify,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Table,
    Json,
}

impl Workload {
    pub fn is_random(self) -> bool {
        matches!(self, Self::Randread | Self::Randwrite | Self::Randrw)
    }
}

impl Load {
    /// Refuses what the parser cannot: flags that contradict each other or the machine.
    pub fn check(&self) -> Result<(), UsageError> {
        if self.rwmixread.is_some() && !matches!(self.workload, Workload::Rw | Workload::Randrw) {
            return Err(UsageError::MixWithoutMixedWorkload);
        }
        match self.cpumask.as_ref().and_then(CpuMask::first_unavailable) {
            Some(core) => Err(UsageError::UnavailableCore(core)),
            None => Ok(()),
        }
    }

    pub fn read_percent(&self) -> u8 {
        match self.workload {
            Workload::Read | Workload::Randread => 100,
            Workload::Write | Workload::Randwrite => 0,
            Workload::Rw | Workload::Randrw | Workload::Verify => self.rwmixread.unwrap_or(50),
        }
    }
}

pub fn parse_io_size(text: &str) -> Result<u32, &'static str> {
    let (digits, unit) = match (text.strip_suffix(['k', 'K']), text.strip_suffix(['m', 'M'])) {
        (Some(digits), _) => (digits, 1 << 10),
        (_, Some(digits)) => (digits, 1 << 20),
        _ => (text, 1),
    };
    let bytes = digits.parse::<u32>().ok().and_then(|count| count.checked_mul(unit));
    bytes
        .filter(|bytes| (1..=MAX_IO_BYTES).contains(bytes) && bytes.is_multiple_of(512))
        .ok_or("expected a multiple of 512 bytes, up to 64m")
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=MAX_SECONDS).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds, such as 10 or 0.5")
}

pub fn parse_positive_seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = parse_seconds(text)?;
    if duration.is_zero() { Err("expected more than zero seconds") } else { Ok(duration) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn io_size_takes_binary_suffixes() {
        assert_eq!(["512", "4k", "1M"].map(parse_io_size), [Ok(512), Ok(4096), Ok(1 << 20)]);
    }

    #[test]
    fn io_size_must_be_whole_sectors_within_the_limit() {
        for text in ["0", "1000", "65m", "4194304k", "k", "-512"] {
            assert!(parse_io_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_must_be_finite_and_not_negative() {
        for text in ["-1", "nan", "inf", "1e30", "soon"] {
            assert!(parse_seconds(text).is_err(), "{text}");
        }
    }
}
