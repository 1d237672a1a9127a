//! Loads on devices that this process drives itself. `bdev` and `nvme` differ only in their
//! [`Port`], so the difference between their figures is the cost of the block layer.

pub mod bdev;
mod error;
mod job;
pub mod nvme;
mod worker;

use std::error::Error;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use ::bdev::{Bdev, Io, Status};
use clap::{Args, value_parser};
use control::embedded::{EmbeddedTarget, Purpose, label};
use reactor::{CpuSet, Ticks};

use self::error::{Failure, Fault};
use self::worker::{CpuTime, Worker};
use crate::clock::Clock;
use crate::flags::Load;
use crate::pattern::{Geometry, Share};
use crate::report::{Outcome, Report};
use crate::schedule::{Schedule, on_threads};
use crate::source::Source;
use crate::stats::{Errors, Stats};
use crate::verify::Writer;

/// One thread's connection to one device: a channel, or an NVMe queue pair.
pub trait Port: Sized {
    /// What a thread needs to open it.
    type Key: Sync;
    const PROTOCOL: &str;
    /// Whether its requests make progress only while the thread runs a reactor.
    const NEEDS_REACTOR: bool;

    fn open(bdev: &Arc<Bdev>, key: &Self::Key) -> Result<Self, String>;
    fn push(&mut self, io: Io, now: Ticks);
    fn submit(&mut self);
    fn reap(&mut self, now: Ticks, finish: impl FnMut(Io, Status));
}

type Device<P> = (Arc<Bdev>, <P as Port>::Key);

#[derive(Args)]
pub struct Common {
    /// Queues on each device, which are dealt out to the cores of -m
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u8).range(1..=128))]
    queues: u8,

    /// Write even to a device that holds a partition table, a file system or other known data
    #[arg(long)]
    force: bool,

    /// Use ordinary memory even if the host has hugepages
    #[arg(long)]
    no_huge: bool,

    #[command(flatten)]
    pub load: Load,
}

impl Common {
    fn open_tool(&self, config: Option<&Path>) -> Result<EmbeddedTarget, Box<dyn Error>> {
        let loaded = self.load.cpumask.as_ref().map_or(&[][..], |mask| mask.cores());
        let allowed = CpuSet::allowed();
        let spare = allowed.iter().find(|core| !loaded.contains(core));
        Ok(EmbeddedTarget::open(
            config,
            spare.unwrap_or(allowed.first()),
            loaded.len().max(1),
            self.no_huge,
        )?)
    }

    fn purpose(&self) -> Purpose {
        match (self.load.read_percent(), self.force) {
            (100, _) => Purpose::Read,
            (_, false) => Purpose::Write("add --force"),
            (_, true) => Purpose::Overwrite,
        }
    }

    fn geometry(&self, bdev: &Bdev) -> Result<Geometry, Fault> {
        let (block_bytes, io_bytes) = (bdev.block_bytes(), self.load.io_size);
        if !io_bytes.is_multiple_of(block_bytes) {
            return Err(Fault::UnalignedIo { block_bytes });
        }
        match bdev.size_bytes() / u64::from(io_bytes) {
            0 => Err(Fault::IoTooLarge { size_bytes: bdev.size_bytes() }),
            chunks => Ok(Geometry { block_bytes, chunk_blocks: io_bytes / block_bytes, chunks }),
        }
    }
}

/// One queue of one device, before its thread opens it.
struct Plan<'a, P: Port> {
    device: usize,
    bdev: &'a Arc<Bdev>,
    key: &'a P::Key,
    geometry: Geometry,
    source: Source,
}

/// [`run_load`] for the NVMe driver, which describes a failure to attach in text.
fn run<P: Port>(
    flags: &Common,
    tool: &EmbeddedTarget,
    devices: Result<Vec<Device<P>>, String>,
    interrupted: &AtomicBool,
) -> Result<Report, Box<dyn Error>> {
    run_load::<P>(flags, tool, devices.map_err(|text| Failure::Open(text.into())), interrupted)
}

/// Runs the load until its time is up or `interrupted` is set, and then shuts the tool down.
fn run_load<P: Port>(
    flags: &Common,
    tool: &EmbeddedTarget,
    devices: Result<Vec<Device<P>>, Failure>,
    interrupted: &AtomicBool,
) -> Result<Report, Box<dyn Error>> {
    let report = devices.and_then(|devices| measure::<P>(flags, &devices, interrupted));
    let closed = match report {
        Err(Failure::Stalled(_)) => Ok(()),
        _ => tool.target.shut_down().map_err(Into::into),
    };
    let report = report?;
    closed.map(|()| report)
}

fn measure<P: Port>(
    flags: &Common,
    devices: &[Device<P>],
    interrupted: &AtomicBool,
) -> Result<Report, Failure> {
    let (load, run, count) = (&flags.load, RandomState::new().hash_one(()), flags.queues.into());
    let (mut plans, mut outcomes) = (Vec::new(), Vec::new());
    for (device, (bdev, key)) in devices.iter().enumerate() {
        let name = label(bdev);
        let geometry = flags.geometry(bdev).map_err(|fault| fault.on(&name))?;
        for index in 0..count {
            let writer = Writer { run, device: device as u64 };
            let source = Source::new(load, geometry, writer, Share { index, count });
            plans.push(Plan::<P> {
                device,
                bdev,
                key,
                geometry,
                source: source.map_err(|cause| Fault::from(cause).on(&name))?,
            });
        }
        let (stats, errors) = (Stats::new(), Errors::default());
        outcomes.push(Outcome { name, protocol: P::PROTOCOL, stats, errors });
    }

    let (clock, failed) = (Clock::calibrate(), AtomicBool::new(false));
    let schedule = Schedule::starting_now(load, clock, interrupted, &failed);
    let mut results =
        on_threads(load, plans, |core, plans| Worker::run(load, &schedule, core, plans));
    // A stall comes first, because it decides how to shut down.
    results.sort_by_key(|result| !matches!(result, Err(Failure::Stalled(_))));
    let mut cpu = CpuTime::default();
    for result in results {
        let (counts, thread_cpu) = result?;
        cpu.add(&thread_cpu);
        for (device, stats, errors) in counts {
            outcomes[device].stats.merge(&stats);
            outcomes[device].errors.merge(&errors);
        }
    }
    let ios = outcomes.iter().map(|outcome| outcome.stats.latency_ticks.len()).sum();
    let mut report = Report::new(load, clock, outcomes);
    report.cpu_ns = Some(cpu.for_each_of(ios, clock));
    Ok(report)
}
