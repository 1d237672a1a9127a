//! `penstockd`: starts the reactors, loads the configuration, serves RPC, and shuts down cleanly.

#![forbid(unsafe_code)]

mod cli;
mod daemon;
mod error;
mod paths;
mod sandbox;
mod seccomp;
mod service;
mod upgrade;

use control::{ConfigFile, Start, StateDir, Target};
use daemon::Daemon;
use dma::eal::{self, Memory};
use error::Error;
use reactor::{CpuSet, Reactors};
use rpc::open_files;
use rpc::socket::SocketFile;
use sd_notify::NotifyState;
use service::Service;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use upgrade::{InheritedFiles, Predecessor};

/// Whoever can call RPC can read and write any file that we can.
const RPC_MODE: u32 = 0o600;

fn main() {
    let flags: cli::Flags = manual::parse();
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    let result = sandbox::enter(&flags).map_err(Error::from).and_then(|()| run(&flags));
    if let Err(error) = &result {
        eprintln!("penstockd: {error}");
    }
    // This skips the libraries' destructors, because a call to Ceph that timed out may still run.
    signal_hook::low_level::exit(result.map_or_else(|error| error.exit_status(), |()| 0))
}

/// Tells the service manager, if there is one.
fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot notify the service manager: {error}");
    }
}

fn start_reactors(flags: &cli::Flags) -> Result<Reactors, Error> {
    let cores = flags.cpumask.clone().unwrap_or_else(|| CpuSet::single(CpuSet::allowed().first()));
    cores.check_within(&CpuSet::usable())?;
    // In an upgrade the old process still holds its hugepages, so too few may be free to reserve.
    let can_reserve = |mib| !flags.take_over || mib <= eal::free_hugepages_mib();
    let mem_size_mib = flags.mem_size.map(|mib| if can_reserve(mib) { mib } else { 0 });
    let (main_core, no_huge) = (cores.first(), flags.no_huge);
    match eal::init(eal::Options { main_core, mem_size_mib, no_huge })? {
        Memory::Hugepages => tracing::info!("DMA memory is on hugepages"),
        Memory::Ordinary if no_huge => tracing::info!("DMA memory is on ordinary pages"),
        Memory::Ordinary if eal::free_hugepages_mib() > 0 => tracing::info!(
            "DMA memory is on ordinary pages, since the only free hugepages are large ones; give \
             --mem-size to use them"
        ),
        Memory::Ordinary => tracing::warn!("no hugepages are free; falling back to ordinary pages"),
    }
    Ok(Reactors::start(&cores, eal::register_thread)?)
}

fn new_target(
    flags: &cli::Flags,
    socket_dir: PathBuf,
    start: Start,
    state: Option<StateDir>,
) -> Result<Arc<Target>, Error> {
    let target = Target::new(start_reactors(flags)?, socket_dir, start, state);
    target.drives.no_pci.store(flags.no_pci, Ordering::Relaxed);
    *target.socket_access.lock().unwrap() = flags.socket_access();
    Ok(Arc::new(target))
}

/// A target that serves its guests, and its RPC socket.
type Started = (Arc<Target>, PathBuf, UnixListener, SocketFile);

fn start_afresh(flags: &cli::Flags) -> Result<Started, Error> {
    let given = flags.json.as_deref().map(ConfigFile::read).transpose()?;
    let paths = paths::choose(flags)?;
    let state = paths::state_dir(flags)?.as_deref().map(StateDir::open).transpose()?;
    let saved = state.as_ref().and_then(StateDir::saved_config);
    let saved = saved.as_deref().map(ConfigFile::read).transpose()?;
    let start = saved.map_or(Start::Given(given), Start::Saved);
    let target = new_target(flags, paths.socket_dir, start, state)?;
    let open = || -> Result<_, Error> {
        if !flags.wait_for_rpc {
            target.initialise()?;
        }
        Ok(open_files::with_reserve(|| rpc::socket::listen(&paths.rpc_socket, RPC_MODE))?)
    };
    let (listener, file) = open().inspect_err(|_| drop(target.shut_down()))?;
    notify(&[NotifyState::Ready]);
    Ok((target, paths.rpc_socket, listener, file))
}

fn take_over(flags: &cli::Flags) -> Result<Started, Error> {
    let (predecessor, InheritedFiles { paths, listener, state_lock }) = Predecessor::connect()?;
    let state = match (paths::state_dir(flags), state_lock) {
        (dir, Some(lock)) => dir?.map(|dir| StateDir::inherit(&dir, lock)),
        // The old process kept no state. The folder is used only if it holds no configuration yet.
        (dir, None) => dir.ok().flatten().and_then(|dir| match StateDir::open(&dir) {
            Ok(state) if state.saved_config().is_none() => Some(state),
            _ => {
                tracing::warn!("{dir:?} is another daemon's, so no state is kept until a restart");
                None
            }
        }),
    };
    let target = new_target(flags, paths.socket_dir, Start::Inherited, state)?;
    predecessor.take_over(&target, || {
        notify(&[NotifyState::MainPid(std::process::id()), NotifyState::Ready])
    })?;
    let mut file = SocketFile::borrowed(&paths.rpc_socket);
    file.is_ours = true;
    Ok((target, paths.rpc_socket, listener, file))
}

fn run(flags: &cli::Flags) -> Result<(), Error> {
    // Signals are caught from here on, so that a signal during start-up also leaves no socket
    // behind.
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP, SIGQUIT])?;
    open_files::raise_limit();
    let program = std::env::current_exe().unwrap_or_else(|_| "penstockd".into());
    let (target, rpc_socket, listener, mut file) =
        if flags.take_over { take_over(flags) } else { start_afresh(flags) }?;
    match &target.state_dir {
        Some(state) => tracing::info!("the configuration is kept in {}", state.path().display()),
        None => tracing::info!("the configuration is not kept, since there is no state folder"),
    }
    tracing::info!(
        "ready: reactors on {}, RPC on {}",
        target.reactors.cores(),
        rpc_socket.display()
    );
    let service = Service::new(Daemon {
        target: target.clone(),
        listener,
        rpc_socket,
        program,
        signals: signals.handle(),
        is_successor_serving: Default::default(),
    });
    let server = service.clone();
    let spawned = std::thread::Builder::new().name("rpc".into()).spawn(move || server.serve());
    let spawned = spawned.and_then(|_| target.start_maintenance());
    if spawned.is_ok() {
        signals.forever().next();
    }
    // This waits for an upgrade that is under way, and allows no other.
    target.gate.stop();
    if let Some(&is_served) = service.daemon.is_successor_serving.get() {
        file.is_ours = false;
        service.linger();
        return if is_served { Ok(()) } else { Err(Error::SuccessorSilent) };
    }
    notify(&[NotifyState::Stopping]);
    tracing::info!("shutting down");
    drop(file);
    let flushed = target.shut_down().map_err(Error::from);
    spawned?;
    target.start_failure().map_or(flushed, |error| Err(error.into()))
}
