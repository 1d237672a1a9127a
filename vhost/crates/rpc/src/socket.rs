//! Listening sockets in the file system. A dead process's socket is replaced; a live one, or any
//! other file, is never touched.

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, lchown};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

/// `sun_path`, less its terminator.
const MAX_PATH_BYTES: usize = 107;
const BACKLOG: i32 = 128;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "socket path {0:?} is too long: it has {len} bytes and Linux allows {MAX_PATH_BYTES}; \
         use a shorter folder or name",
        len = .0.as_os_str().len()
    )]
    TooLong(PathBuf),
    #[error("another process is listening on {0:?}; stop it or choose another path")]
    InUse(PathBuf),
    #[error("{0:?} exists and is not a socket; remove it or choose another path")]
    NotASocket(PathBuf),
    #[error("cannot make socket {0:?}: {1}; choose a folder that exists and that you can write")]
    Os(PathBuf, io::Error),
}

/// Removes the socket's file when it is dropped, if it is this process's.
#[derive(Debug)]
pub struct SocketFile {
    path: PathBuf,
    pub is_ours: bool,
}

impl SocketFile {
    /// The file of a socket that another process has passed on, and may yet take back.
    pub fn borrowed(path: &Path) -> Self {
        Self { path: path.into(), is_ours: false }
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.is_ours {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn new_socket(flags: SocketFlags) -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags | SocketFlags::CLOEXEC, None)
}

/// Fails as [`listen`] would for a path that is too long or taken, and changes nothing.
/// Returns whether a dead process's socket is in the way.
pub fn check(path: &Path) -> Result<bool, Error> {
    if path.as_os_str().len() > MAX_PATH_BYTES {
        return Err(Error::TooLong(path.into()));
    }
    let Ok(metadata) = fs::symlink_metadata(path) else { return Ok(false) };
    if !metadata.file_type().is_socket() {
        return Err(Error::NotASocket(path.into()));
    }
    let connect = || net::connect(new_socket(SocketFlags::NONBLOCK)?, &SocketAddrUnix::new(path)?);
    match connect() {
        Err(Errno::CONNREFUSED) => Ok(true),
        Ok(()) | Err(Errno::AGAIN) => Err(Error::InUse(path.into())),
        Err(errno) => Err(Error::Os(path.into(), errno.into())),
    }
}

/// Listens on `path`, which has `mode` before anyone can connect.
pub fn listen(path: &Path, mode: u32) -> Result<(UnixListener, SocketFile), Error> {
    listen_as(path, mode, None, None)
}

/// As [`listen`], with an owner and a group too.
pub fn listen_as(
    path: &Path,
    mode: u32,
    uid: Option<u32>,
    gid: Option<u32>,
) -> Result<(UnixListener, SocketFile), Error> {
    let stale = check(path)?;
    let open = || {
        if stale {
            fs::remove_file(path)?;
        }
        let socket = new_socket(SocketFlags::empty())?;
        net::bind(&socket, &SocketAddrUnix::new(path)?)?;
        let file = SocketFile { path: path.into(), is_ours: true };
        fs::set_permissions(path, Permissions::from_mode(mode))?;
        if uid.or(gid).is_some() {
            lchown(path, uid, gid)?;
        }
        net::listen(&socket, BACKLOG)?;
        Ok((socket.into(), file))
    };
    open().map_err(|cause| Error::Os(path.into(), cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_dead_socket_is_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("s");
        let (listener, file) = listen(&path, 0o600).unwrap();
        assert!(matches!(listen(&path, 0o600), Err(Error::InUse(_))));
        std::mem::forget(file);
        drop(listener);
        drop(listen(&path, 0o600).unwrap());
        assert!(!path.exists());

        fs::write(&path, "data").unwrap();
        assert!(matches!(listen(&path, 0o600), Err(Error::NotASocket(_))));
        assert_eq!(fs::read(&path).unwrap(), b"data");
    }
}
