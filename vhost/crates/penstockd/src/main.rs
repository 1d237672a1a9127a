//! `penstockd`: starts the reactors, loads the configuration, serves RPC, and shuts down cleanly.

#![forbid(unsafe_code)]

mod cli;
mod paths;
mod sandbox;
mod seccomp;

use control::{Client, Start, State, Target, config};
use dma::eal::{self, Memory};
use reactor::{CpuSet, Pool};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;
use std::error::Error;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering;

/// Whoever can call RPC can read and write any file that we can.
const RPC_MODE: u32 = 0o600;

fn main() -> ExitCode {
    let flags: cli::Flags = manual::parse();
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    match sandbox::enter(&flags).and_then(|()| run(&flags)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("penstockd: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Tells the service manager, if there is one.
fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot notify the service manager: {error}");
    }
}

fn start_reactors(flags: &cli::Flags) -> Result<Pool, Box<dyn Error>> {
    let allowed = CpuSet::allowed();
    let cores = flags.cpumask.clone().unwrap_or_else(|| CpuSet::single(allowed.first()));
    cores.check_within(&allowed)?;
    let (main_core, mem_size_mib, no_huge) = (cores.first(), flags.mem_size, flags.no_huge);
    match eal::init(eal::Options { main_core, mem_size_mib, no_huge })? {
        Memory::Hugepages => tracing::info!("DMA memory is on hugepages"),
        Memory::Ordinary if no_huge => tracing::info!("DMA memory is on ordinary pages"),
        Memory::Ordinary => tracing::warn!("no hugepages are free; falling back to ordinary pages"),
    }
    Ok(Pool::start(&cores, eal::register_thread)?)
}

fn run(flags: &cli::Flags) -> Result<(), Box<dyn Error>> {
    // Caught from here on, so that a signal during start-up also leaves no socket behind.
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP, SIGQUIT])?;
    let given = flags.json.as_deref().map(config::File::read).transpose()?;
    let paths = paths::choose(flags)?;
    let (state, saved) = flags.state_dir.as_deref().map(State::open).transpose()?.unzip();
    let start = saved.flatten().map_or(Start::Given(given), Start::Saved);
    // Each queue needs several descriptors. If the limit cannot be raised, the old one serves.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    let target = Arc::new(Target::new(start_reactors(flags)?, paths.socket_dir, start, state));
    target.drives.no_pci.store(flags.no_pci, Ordering::Relaxed);
    *target.socket_access.lock().unwrap() = flags.socket_access();
    let served = (|| -> Result<(), Box<dyn Error>> {
        if !flags.wait_for_rpc {
            target.initialise()?;
        }
        let (listener, _socket) = rpc::socket::listen(&paths.rpc_socket, RPC_MODE)?;
        let cores = target.reactors.cores();
        tracing::info!("ready: reactors on {cores}, RPC on {}", paths.rpc_socket.display());
        let (starter, target) = (&target, target.clone());
        let serve = move || rpc::serve(&listener, || Client::new(target.clone()));
        std::thread::Builder::new().name("rpc".into()).spawn(serve)?;
        notify(&[NotifyState::Ready]);
        signals.forever().next();
        notify(&[NotifyState::Stopping]);
        tracing::info!("shutting down");
        Ok(starter.start_failure().map_or(Ok(()), Err)?)
    })();
    let flushed = target.shut_down();
    served.and(flushed)
}
