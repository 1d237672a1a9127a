//! `penstock-perf nvmf`: an NVMe/TCP host that does as little as it can, so that the target is the
//! bottleneck. It discards the data that it reads, and all of its writes carry the same bytes.

mod connection;
mod controller;
mod worker;

use std::error::Error;
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;

use clap::{Args, value_parser};

use self::connection::Connection;
use self::controller::Controller;
use crate::clock::Clock;
use crate::flags::{Load, Workload};
use crate::pattern::Share;
use crate::report::{Outcome, Report};
use crate::schedule::{Schedule, on_threads};
use crate::source::Source;
use crate::stats::{Errors, Stats};
use crate::usage::UsageError;
use crate::verify::Writer;

/// Each write takes two of the 1,024 buffers that one `writev` accepts.
const MAX_DEPTH: u16 = 512;

#[derive(Args)]
pub struct Flags {
    /// Where the target listens, such as 192.0.2.1:4420
    address: SocketAddr,

    /// The subsystem
    #[arg(long, value_name = "NQN", value_parser = parse_nqn)]
    subnqn: String,

    /// The name by which the subsystem allows this host
    #[arg(long, value_name = "NQN", value_parser = parse_nqn)]
    hostnqn: String,

    /// The namespace
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    nsid: u32,

    /// I/O queues, which are dealt out to the cores of -m
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    connections: u16,

    /// Allow a workload that writes. It destroys the namespace's data
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    pub load: Load,
}

fn parse_nqn(text: &str) -> Result<String, String> {
    fabrics::nqn::check(text).map(|()| text.into()).map_err(|cause| cause.to_string())
}

impl Flags {
    pub fn check(&self) -> Result<(), UsageError> {
        self.load.check()?;
        Err(if self.load.workload == Workload::Verify {
            UsageError::NvmfVerify
        } else if self.load.read_percent() < 100 && !self.force {
            UsageError::NvmfWriteNotForced
        } else if self.load.queue_depth > MAX_DEPTH {
            UsageError::NvmfQueueTooDeep { max: MAX_DEPTH }
        } else {
            return Ok(());
        })
    }
}

pub fn run(flags: &Flags, interrupted: &AtomicBool) -> Result<Report, Box<dyn Error>> {
    measure(flags, interrupted).map_err(|cause| format!("{}: {cause}", flags.address).into())
}

fn measure(flags: &Flags, interrupted: &AtomicBool) -> Result<Report, Box<dyn Error>> {
    let (load, controller) = (&flags.load, Controller::open(flags)?);
    let open = |index: u16| -> Result<_, Box<dyn Error>> {
        let share = Share { index: index.into(), count: flags.connections.into() };
        let Source::Pattern(pattern) =
            Source::new(load, controller.geometry, Writer { run: 0, device: 0 }, share)?
        else {
            unreachable!("verify is refused")
        };
        Ok(Connection::new(controller.open_queue(index + 1)?, pattern, load.queue_depth)?)
    };
    let connections = (0..flags.connections).map(open).collect::<Result<_, _>>()?;

    let (clock, failed) = (Clock::calibrate(), AtomicBool::new(false));
    let schedule = Schedule::starting_now(load, clock, interrupted, &failed);
    let (mut stats, mut errors) = (Stats::new(), Errors::default());
    let work =
        |core, connections| worker::run(flags, controller.geometry, &schedule, core, connections);
    for result in on_threads(load, connections, work) {
        let counted = result?;
        stats.merge(&counted.0);
        errors.merge(&counted.1);
    }
    let outcome = Outcome { name: flags.subnqn.clone(), protocol: "nvmf", stats, errors };
    Ok(Report::new(load, clock, vec![outcome]))
}
