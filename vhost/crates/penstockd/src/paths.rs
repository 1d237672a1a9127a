//! Decides where the sockets go, before anything is started.

use crate::cli::Flags;
use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

const SYSTEM_DIR: &str = "/run/penstock";
const RPC_NAME: &str = "rpc.sock";

pub struct Paths {
    pub rpc_socket: PathBuf,
    pub socket_dir: PathBuf,
}

/// Makes `dir` if need be. Returns whether it is ours, so that nobody can swap our sockets.
fn own_dir(dir: &Path) -> bool {
    let _ = DirBuilder::new().mode(0o755).create(dir);
    let uid = rustix::process::geteuid().as_raw();
    dir.symlink_metadata().is_ok_and(|found| found.is_dir() && found.uid() == uid)
}

/// For a user who could not make it. One that is there already is left as it is.
pub fn make_system_dir_for(uid: u32, gid: u32) -> std::io::Result<()> {
    match DirBuilder::new().mode(0o755).create(SYSTEM_DIR) {
        Ok(()) => std::os::unix::fs::lchown(SYSTEM_DIR, Some(uid), Some(gid)),
        Err(_) => Ok(()),
    }
}

fn default_rpc_socket() -> Result<PathBuf, String> {
    if own_dir(SYSTEM_DIR.as_ref()) {
        return Ok(Path::new(SYSTEM_DIR).join(RPC_NAME));
    }
    let runtime = std::env::var_os("XDG_RUNTIME_DIR").map(|dir| Path::new(&dir).join("penstock"));
    let temporary =
        std::env::temp_dir().join(format!("penstock-{}", rustix::process::geteuid().as_raw()));
    let dir = runtime.into_iter().chain([temporary]).find(|dir| own_dir(dir));
    let dir = dir.ok_or(format!("{SYSTEM_DIR} is not this user's; choose a socket with -r"))?;
    tracing::warn!("{SYSTEM_DIR} is not this user's; falling back to {}", dir.display());
    Ok(dir.join(RPC_NAME))
}

pub fn choose(flags: &Flags) -> Result<Paths, String> {
    let rpc_socket = flags.rpc_socket.clone().map_or_else(default_rpc_socket, Ok)?;
    rpc::socket::check(&rpc_socket).map_err(|error| error.to_string())?;
    let folder = |dir: &Path, flag| {
        let found = std::path::absolute(Path::new(".").join(dir)).ok().filter(|dir| dir.is_dir());
        found.ok_or_else(|| format!("{dir:?} is not a folder; create it, or change {flag}"))
    };
    let rpc_dir = folder(rpc_socket.parent().unwrap_or(&rpc_socket), "-r")?;
    let socket_dir = flags.socket_dir.as_ref().map_or(Ok(rpc_dir), |dir| folder(dir, "-S"))?;
    Ok(Paths { rpc_socket, socket_dir })
}
