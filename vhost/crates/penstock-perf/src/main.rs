//! `penstock-perf`: a load generator with one subcommand for each way to reach a device.
//! Exits with 0 after a clean run, 1 after any failure, 2 for bad flags and 130 if interrupted.

mod clock;
mod cpus;
mod flags;
mod local;
mod memcpy;
mod nvmf;
mod pattern;
mod report;
mod schedule;
mod signature;
mod source;
mod stats;
mod usage;
mod verify;
mod vhost;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::{Parser, Subcommand};
use signal_hook::consts::{SIGINT, SIGTERM};

#[cfg(target_endian = "big")]
compile_error!("virtio structures are little-endian and are written in the host's byte order");

const EXIT_USAGE: u8 = 2;
const EXIT_INTERRUPTED: u8 = 130;

/// Measure and verify storage targets.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Drive vhost-user-blk and vhost-user-scsi sockets as a guest would, without a VM
    Vhost(vhost::Flags),
    /// Drive the bdevs of a configuration file in this process, through the block layer
    Bdev(local::bdev::Flags),
    /// Drive NVMe drives in this process, with the bare driver
    Nvme(local::nvme::Flags),
    /// Drive an NVMe/TCP target as a host that keeps no data
    Nvmf(nvmf::Flags),
    /// Copy requests' data in a bare loop, to compare with a target that copies
    Memcpy(memcpy::Flags),
    /// Serve vhost-user sockets by answering the ring and no more: the ceiling of the generator
    Respond(vhost::responder::Flags),
    /// Name the known data in a file or block device, for which a load that writes is refused
    Signature(signature::Flags),
}

impl Command {
    fn check(&self) -> Result<(), usage::UsageError> {
        match self {
            Self::Vhost(flags) => flags.check(),
            Self::Bdev(flags) => flags.common.load.check(),
            Self::Nvme(flags) => flags.common.load.check(),
            Self::Nvmf(flags) => flags.check(),
            Self::Memcpy(flags) => flags.check(),
            Self::Respond(_) | Self::Signature(_) => Ok(()),
        }
    }
}

fn main() -> ExitCode {
    let command = manual::parse::<Cli>().command;
    if let Err(message) = command.check() {
        eprintln!("penstock-perf: {message}");
        return ExitCode::from(EXIT_USAGE);
    }
    run(&command).unwrap_or_else(|error| {
        eprintln!("penstock-perf: {error}");
        ExitCode::FAILURE
    })
}

fn run(command: &Command) -> Result<ExitCode, Box<dyn std::error::Error>> {
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        // The first signal drains and reports. The second finds the flag set and exits at once.
        let status = EXIT_INTERRUPTED.into();
        signal_hook::flag::register_conditional_shutdown(signal, status, interrupted.clone())?;
        signal_hook::flag::register(signal, interrupted.clone())?;
    }

    raise_descriptor_limit();
    let (report, load) = match command {
        Command::Vhost(flags) => (vhost::run(flags, &interrupted)?, &flags.load),
        Command::Bdev(flags) => (local::bdev::run(flags, &interrupted)?, &flags.common.load),
        Command::Nvme(flags) => (local::nvme::run(flags, &interrupted)?, &flags.common.load),
        Command::Nvmf(flags) => (nvmf::run(flags, &interrupted)?, &flags.load),
        Command::Memcpy(flags) => (memcpy::run(flags, &interrupted)?, &flags.load),
        Command::Respond(flags) => {
            vhost::responder::run(flags, &interrupted)?;
            return Ok(ExitCode::SUCCESS);
        }
        Command::Signature(flags) => {
            signature::run(flags)?;
            return Ok(ExitCode::SUCCESS);
        }
    };
    writeln!(std::io::stdout(), "{}", report.render(load.format))?;
    for failure in report.failures() {
        eprintln!("penstock-perf: {failure}");
    }
    Ok(if report.failures().next().is_some() {
        ExitCode::FAILURE
    } else if interrupted.load(Ordering::Relaxed) {
        ExitCode::from(EXIT_INTERRUPTED)
    } else {
        ExitCode::SUCCESS
    })
}

/// A device takes at least three descriptors, so a few hundred exceed the usual soft limit.
fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails and it matters, the call that runs out of descriptors says so.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
