//! Finds a file or block device by its identity, opens it and locks it.

use super::FileError;
use super::identity::{Identity, LocateError};
use super::locks::{self, LockError};
use bdev::Error;
use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::Errno;
use std::cell::Cell;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

fn open_error(filename: &str, error: LockError) -> Error {
    let (errno, fix) = match error {
        LockError::Qemu => (
            Errno::BUSY,
            "; it is in use by QEMU or one of its tools, which holds its image lock, so stop that \
             first",
        ),
        LockError::Busy => (
            Errno::BUSY,
            "; it is mounted, or in use by another bdev or program, so release it first",
        ),
        LockError::Os(errno @ Errno::NOENT) => {
            (errno, "; create it first, for example with truncate -s 1G")
        }
        LockError::Os(errno @ (Errno::ACCESS | Errno::PERM | Errno::ROFS)) => {
            (errno, "; give penstockd's user access to it")
        }
        LockError::Os(errno) => (errno, ""),
    };
    Error::Os { what: format!("cannot open {filename:?}"), cause: errno.into(), fix }
}

static STARTUP_DEADLINE: OnceLock<Instant> = OnceLock::new();

/// Makes opening wait longer for a busy file while this process is new. Its predecessor may have
/// been killed with much I/O in flight, and guests would hang if we gave up on their file.
pub fn expect_predecessor() {
    STARTUP_DEADLINE.get_or_init(|| Instant::now() + Duration::from_secs(15));
}

thread_local! {
    static MAY_WAIT: Cell<bool> = const { Cell::new(true) };
}

/// Runs `work`, during which this thread does not wait for a busy file. It is for a caller that
/// will try again anyway.
pub fn without_waiting<T>(work: impl FnOnce() -> T) -> T {
    let before = MAY_WAIT.replace(false);
    let result = work();
    MAY_WAIT.set(before);
    result
}

/// Tries for a while if the file is busy. The kernel tears a killed daemon's io_uring down after
/// the process is gone, and the file stays locked until its last request has ended.
fn retry_while_busy<T>(attempt: impl Fn() -> Result<T, LockError>) -> Result<T, LockError> {
    const TIMEOUT: Duration = Duration::from_secs(2);
    const RETRY_PERIOD: Duration = Duration::from_millis(10);
    let usual = Instant::now() + TIMEOUT;
    let deadline = STARTUP_DEADLINE.get().map_or(usual, |&until| until.max(usual));
    // A target that unlocks between two of our checks is mistaken for QEMU, so check once more.
    let attempt =
        || attempt().or_else(|it| if it == LockError::Qemu { attempt() } else { Err(it) });
    loop {
        match attempt() {
            Err(LockError::Busy) if MAY_WAIT.get() && Instant::now() < deadline => {
                std::thread::sleep(RETRY_PERIOD)
            }
            result => return result,
        }
    }
}

/// Opens and locks the file. Returns it and whether it is a block device.
pub(super) fn open_locked(
    filename: &str,
    read_only: bool,
    shared: bool,
) -> Result<(File, bool), Error> {
    // The type is checked first, because opening a FIFO or a character device can block or have
    // effects.
    let stat = fs::stat(filename).map_err(|errno| open_error(filename, errno.into()))?;
    let is_device = match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => false,
        FileType::BlockDevice => true,
        _ => return Err(FileError::WrongType(filename.into()).into()),
    };
    let mut flags = OFlags::CLOEXEC | if read_only { OFlags::RDONLY } else { OFlags::RDWR };
    // On a block device this excludes mounts and other exclusive users.
    flags.set(OFlags::EXCL, is_device);
    let attempt = || {
        let mut file = File::from(fs::open(filename, flags, Mode::empty())?);
        if is_device && shared {
            // The exclusive open proved that it is not mounted. Reopen without O_EXCL, so that the
            // other target can make the same check.
            file = fs::open(filename, flags - OFlags::EXCL, Mode::empty())?.into();
        }
        locks::lock(&file, is_device, read_only, shared)?;
        Ok((file, is_device))
    };
    retry_while_busy(attempt).map_err(|error| open_error(filename, error))
}

/// Returns an open file, whether it is a block device, and whether it is open for direct I/O. Its
/// flags and locks are shared with the process that passed it on, so they are left as they are.
pub(super) fn inherit(file: File) -> Result<(File, bool, bool), Errno> {
    let is_device = FileType::from_raw_mode(fs::fstat(&file)?.st_mode) == FileType::BlockDevice;
    let is_direct = fs::fcntl_getfl(&file)?.contains(OFlags::DIRECT);
    Ok((file, is_device, is_direct))
}

fn utf8_path(path: PathBuf) -> Result<String, Error> {
    Ok(path.into_os_string().into_string().map_err(FileError::PathNotUtf8)?)
}

/// The full path, so that it means the same to a daemon that starts in another folder.
pub fn absolute(filename: &str) -> Result<String, Error> {
    utf8_path(std::path::absolute(filename).map_err(|_| open_error(filename, Errno::NOENT.into()))?)
}

/// The error for a file that is not what the bdev last used. It says how to accept the file anyway.
pub(super) fn identity_mismatch(name: &str, filename: &str, problem: &str) -> Error {
    let what = format!(
        "{filename:?} {problem}; put the right one back, or accept this one with `penstock rpc \
         penstock_state_accept_file name={name}`, or by taking identity out of the call"
    );
    Error::os(what, Errno::STALE)
}

/// The full path of the file or device with this identity, which was last seen at `filename`.
pub(super) fn locate(
    name: &str,
    filename: &str,
    identity: Option<&Identity>,
) -> Result<String, Error> {
    let filename = absolute(filename)?;
    let Some(identity) = identity else { return Ok(filename) };
    let found = identity.find(Path::new(&filename)).map_err(|error| match error {
        LocateError::Os(Errno::NOENT) => Error::Os {
            what: format!("cannot open {filename:?}"),
            cause: Errno::NOENT.into(),
            fix: "; put it back, or attach its drive",
        },
        LocateError::Os(errno) => open_error(&filename, errno.into()),
        LocateError::Moved(path) => Error::Os {
            what: format!("cannot open {filename:?}, which was renamed to {path:?}"),
            cause: Errno::NOENT.into(),
            fix: "; rename it back",
        },
        LocateError::Replaced => identity_mismatch(
            name,
            &filename,
            &format!("is not the file or device that {name} was on"),
        ),
        LocateError::Ambiguous(candidates) => {
            let (bdev, filename) = (name.into(), filename.clone());
            FileError::AmbiguousDevice { bdev, filename, candidates }.into()
        }
    })?;
    if identity.truncated {
        return Err(identity_mismatch(
            name,
            &utf8_path(found)?,
            "was truncated while in use, and has lost data",
        ));
    }
    utf8_path(found)
}
