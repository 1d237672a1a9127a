//! Decides where the sockets and the saved state go, before anything is started.

use crate::cli::Flags;
use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

const SYSTEM_DIR: &str = "/run/penstock";
const SYSTEM_STATE_DIR: &str = "/var/lib/penstock";
const RPC_NAME: &str = "rpc.sock";

#[derive(Debug, thiserror::Error)]
pub enum PathError {
    #[error(
        "{SYSTEM_STATE_DIR} is not this user's; choose a folder with --state-dir, or pass --no-state"
    )]
    NoStateDir,
    #[error("{SYSTEM_DIR} is not this user's; choose a socket with -r")]
    NoSocketDir,
    #[error("{dir:?} is not a folder; create it, or change {flag}")]
    NotAFolder { dir: PathBuf, flag: &'static str },
    #[error(transparent)]
    Socket(#[from] rpc::socket::Error),
}

pub struct Paths {
    pub rpc_socket: PathBuf,
    pub socket_dir: PathBuf,
}

/// Makes `dir` if need be. Returns whether it is ours, so that nobody can swap our sockets.
fn make_own_dir(dir: &Path) -> bool {
    let _ = DirBuilder::new().mode(0o755).create(dir);
    let uid = rustix::process::geteuid().as_raw();
    dir.symlink_metadata().is_ok_and(|found| found.is_dir() && found.uid() == uid)
}

/// Makes the default folders for a user who could not make them. An existing one is left as it is.
pub fn make_system_dirs_for(flags: &Flags, uid: u32, gid: u32) -> std::io::Result<()> {
    let sockets = flags.rpc_socket.is_none().then_some((SYSTEM_DIR, 0o755));
    let state = keeps_default_state(flags).then_some((SYSTEM_STATE_DIR, 0o700));
    for (dir, mode) in sockets.into_iter().chain(state) {
        if DirBuilder::new().mode(mode).create(dir).is_ok() {
            std::os::unix::fs::lchown(dir, Some(uid), Some(gid))?;
        }
    }
    Ok(())
}

/// The default state folder is for the host's one usual daemon. A daemon with another RPC socket
/// may be one of several, and one with `--json` already has a configuration.
fn keeps_default_state(flags: &Flags) -> bool {
    let is_usual = |socket: &PathBuf| *socket == Path::new(SYSTEM_DIR).join(RPC_NAME);
    let is_settled = flags.no_state || flags.state_dir.is_some() || flags.json.is_some();
    !is_settled && flags.rpc_socket.as_ref().is_none_or(is_usual)
}

/// The folder of the saved state, if the daemon keeps any.
pub fn state_dir(flags: &Flags) -> Result<Option<PathBuf>, PathError> {
    if !keeps_default_state(flags) {
        return Ok(flags.state_dir.clone());
    }
    let _ = DirBuilder::new().mode(0o700).create(SYSTEM_STATE_DIR);
    // The folder may be a link to a larger file system. Root never falls back to another one.
    let uid = rustix::process::geteuid();
    if uid.is_root() || std::fs::metadata(SYSTEM_STATE_DIR).is_ok_and(|it| it.uid() == uid.as_raw())
    {
        return Ok(Some(SYSTEM_STATE_DIR.into()));
    }
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|it| it.is_absolute());
    let home = variable("XDG_STATE_HOME").or_else(|| Some(variable("HOME")?.join(".local/state")));
    Ok(Some(home.ok_or(PathError::NoStateDir)?.join("penstock")))
}

fn default_rpc_socket() -> Result<PathBuf, PathError> {
    if make_own_dir(SYSTEM_DIR.as_ref()) {
        return Ok(Path::new(SYSTEM_DIR).join(RPC_NAME));
    }
    let runtime = std::env::var_os("XDG_RUNTIME_DIR").map(|dir| Path::new(&dir).join("penstock"));
    let temporary =
        std::env::temp_dir().join(format!("penstock-{}", rustix::process::geteuid().as_raw()));
    let dir = runtime.into_iter().chain([temporary]).find(|dir| make_own_dir(dir));
    let dir = dir.ok_or(PathError::NoSocketDir)?;
    tracing::warn!("{SYSTEM_DIR} is not this user's; falling back to {}", dir.display());
    Ok(dir.join(RPC_NAME))
}

pub fn choose(flags: &Flags) -> Result<Paths, PathError> {
    let rpc_socket = flags.rpc_socket.clone().map_or_else(default_rpc_socket, Ok)?;
    rpc::socket::check(&rpc_socket)?;
    let folder = |dir: &Path, flag| {
        let found = std::path::absolute(Path::new(".").join(dir)).ok().filter(|dir| dir.is_dir());
        found.ok_or_else(|| PathError::NotAFolder { dir: dir.into(), flag })
    };
    let rpc_dir = folder(rpc_socket.parent().unwrap_or(&rpc_socket), "-r")?;
    let socket_dir = flags.socket_dir.as_ref().map_or(Ok(rpc_dir), |dir| folder(dir, "-S"))?;
    Ok(Paths { rpc_socket, socket_dir })
}
