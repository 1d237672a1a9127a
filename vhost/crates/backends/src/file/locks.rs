//! The advisory locks that keep a file's users apart: other targets, QEMU and its tools.
//!
//! All are open file description locks on single bytes or on ranges, which NFS carries to other
//! hosts. They last until the file is closed and its last request has ended.

use super::FileSystem;
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;

/// QEMU's protocol, from its `block/file-posix.c`: a user read-locks `USES + permission` for what
/// it does and `FORBIDS + permission` for what others must not do, and then looks for conflicts.
const USES: i64 = 100;
const FORBIDS: i64 = 200;
const READ: i64 = 0;
const WRITE: i64 = 1;
const RESIZE: i64 = 3;

/// Every target holds one of these two, which says whether it was given `shared`.
const PRIVATE_TARGET: i64 = 0x5045_4e53;
const SHARING_TARGET: i64 = PRIVATE_TARGET + 1;
/// Held by a sharing writer once it has found no conflict with QEMU.
const CHECKED_WRITER: i64 = PRIVATE_TARGET + 2;
/// Each byte from here on stands for one sector of a shared file, and is held by its writer.
const SECTORS: i64 = 1 << 62;
const SECTOR_BYTES: u64 = 512;

/// Why a file could not be locked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum LockError {
    /// A program that follows QEMU's protocol has it.
    Qemu,
    /// Another bdev has it, or a program that uses `flock`.
    Busy,
    Os(Errno),
}

impl From<Errno> for LockError {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::WOULDBLOCK | Errno::BUSY => Self::Busy,
            _ => Self::Os(errno),
        }
    }
}

/// Returns the kind of lock that the kernel leaves in the request.
fn fcntl(file: &File, command: i32, kind: i32, bytes: Range<i64>) -> Result<i32, Errno> {
    let mut lock = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: bytes.start,
        l_len: bytes.end - bytes.start,
        l_pid: 0,
    };
    // SAFETY: the lock commands take a pointer to a `flock`.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } == 0 {
        return Ok(lock.l_type.into());
    }
    match Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO) {
        // POSIX allows either number for a conflict.
        Errno::ACCESS => Err(Errno::WOULDBLOCK),
        errno => Err(errno),
    }
}

fn hold(file: &File, byte: i64) -> Result<(), Errno> {
    fcntl(file, libc::F_OFD_SETLK, libc::F_RDLCK, byte..byte + 1).map(drop)
}

fn is_held_by_another(file: &File, byte: i64) -> Result<bool, Errno> {
    Ok(fcntl(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte..byte + 1)? != libc::F_UNLCK)
}

/// Locks a file that has just been opened. After a refusal the caller must close it, which gives
/// back the locks that were taken so far.
pub(super) fn lock(
    file: &File,
    is_device: bool,
    read_only: bool,
    shared: bool,
) -> Result<(), LockError> {
    let uses: &[i64] = if read_only { &[READ] } else { &[READ, WRITE] };
    let forbids: &[i64] = if read_only && shared { &[RESIZE] } else { &[WRITE, RESIZE] };
    let (own_mark, other_mark) =
        if shared { (SHARING_TARGET, PRIVATE_TARGET) } else { (PRIVATE_TARGET, SHARING_TARGET) };

    // Each user takes its own locks before it looks for those of others, so of two that race, at
    // least one sees the other.
    hold(file, own_mark)?;
    uses.iter().try_for_each(|permission| hold(file, USES + permission))?;
    forbids.iter().try_for_each(|permission| hold(file, FORBIDS + permission))?;
    if is_held_by_another(file, other_mark)? {
        return Err(LockError::Busy);
    }
    // Sharing writers also forbid writing, to keep QEMU out, so their locks look like QEMU's. The
    // first of them has checked for QEMU and has excluded it since, so later ones skip the check.
    if !(shared && is_held_by_another(file, CHECKED_WRITER)?) {
        let conflicts = uses.iter().map(|permission| FORBIDS + permission);
        for byte in conflicts.chain(forbids.iter().map(|permission| USES + permission)) {
            if is_held_by_another(file, byte)? {
                let is_target = is_held_by_another(file, own_mark)?;
                return Err(if is_target { LockError::Busy } else { LockError::Qemu });
            }
        }
    }
    // NFS and SMB turn `flock` into a lock on every byte, which would conflict with those above.
    if !is_device && FileSystem::of(file) != FileSystem::Network {
        let operation = match read_only || shared {
            true => FlockOperation::NonBlockingLockShared,
            false => FlockOperation::NonBlockingLockExclusive,
        };
        flock(file, operation)?;
    }
    if shared && !read_only {
        hold(file, CHECKED_WRITER)?;
    }
    Ok(())
}

fn sectors(range_bytes: &Range<u64>) -> Range<i64> {
    let byte_of = |sector: u64| SECTORS + sector as i64;
    byte_of(range_bytes.start / SECTOR_BYTES)..byte_of(range_bytes.end.div_ceil(SECTOR_BYTES))
}

/// Becomes the one target that writes to a range of a shared file. The range must not be empty.
pub(super) fn lock_range(file: &File, range_bytes: &Range<u64>) -> Result<(), Errno> {
    fcntl(file, libc::F_OFD_SETLK, libc::F_WRLCK, sectors(range_bytes)).map(drop)
}

pub(super) fn unlock_range(file: &File, range_bytes: &Range<u64>) -> Result<(), Errno> {
    fcntl(file, libc::F_OFD_SETLK, libc::F_UNLCK, sectors(range_bytes)).map(drop)
}
