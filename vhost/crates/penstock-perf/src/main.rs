//! `penstock-perf`: a load generator with one subcommand for each way to reach a device.
//! Exits with 0 after a clean run, 1 after any failure, 2 for bad flags and 130 if interrupted.

mod clock;
mod cpus;
mod flags;
mod pattern;
mod report;
mod stats;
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
}

fn main() -> ExitCode {
    let Command::Vhost(flags) = manual::parse::<Cli>().command;
    if let Err(message) = flags.check() {
        eprintln!("penstock-perf: {message}");
        return ExitCode::from(EXIT_USAGE);
    }
    run(&flags).unwrap_or_else(|error| {
        eprintln!("penstock-perf: {error}");
        ExitCode::FAILURE
    })
}

fn run(flags: &vhost::Flags) -> Result<ExitCode, Box<dyn std::error::Error>> {
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        // The first signal drains and reports. The second finds the flag set and exits at once.
        let status = EXIT_INTERRUPTED.into();
        signal_hook::flag::register_conditional_shutdown(signal, status, interrupted.clone())?;
        signal_hook::flag::register(signal, interrupted.clone())?;
    }

    let report = vhost::run(flags, &interrupted)?;
    writeln!(std::io::stdout(), "{}", report.render(flags.load.format))?;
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
