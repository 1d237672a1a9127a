//! Why a file or block device cannot be served. A failed system call is a [`bdev::Error::Os`].

use std::ffi::OsString;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("{0:?} is not a file or a block device")]
    WrongType(String),
    #[error("{0:?} is not UTF-8 text; rename it")]
    PathNotUtf8(OsString),
    #[error(
        "{filename:?} takes I/O in units of {unit_bytes} bytes, not {block_bytes}; give a \
         block_size of {} or more",
        (*unit_bytes).max(512)
    )]
    BlockTooSmall { filename: String, unit_bytes: u32, block_bytes: u32 },
    #[error(
        "{filename:?} has {size_bytes} bytes, less than one block; give it a size, for example \
         with truncate -s 1G"
    )]
    FileTooSmall { filename: String, size_bytes: u64 },
    #[error(
        "{filename:?} is not the device that {bdev} was on, and all of {candidates:?} claim to be; \
         choose one with `penstock rpc penstock_state_accept_file name={bdev} filename=PATH`"
    )]
    AmbiguousDevice { bdev: String, filename: String, candidates: Vec<PathBuf> },
    #[error(
        "{0:?} cannot be shared, since other hosts would not see its locks; mount its file system \
         without nolock, local_lock or nobrl"
    )]
    LocalLocks(String),
    /// `fault` is what [`bdev::Backend::fault`] reports.
    #[error("{bdev} cannot be opened again: {fault}; delete its bdev")]
    Damaged { bdev: String, fault: String },
    #[error("{bdev} cannot be opened again: {cause}")]
    CannotReopen { bdev: String, cause: Box<bdev::Error> },
    #[error(
        "iopoll: the drive of {0:?} has no poll queues; give it some, for example with \
         nvme.poll_queues=2 on the kernel's command line, or leave iopoll out"
    )]
    NoPollQueues(String),
    #[error(
        "iopoll: {0:?} takes no polled I/O; use a block device or a file on ext4 or XFS, or leave \
         iopoll out"
    )]
    NoPolledIo(String),
    #[error(
        "registered_buffers: the locked-memory limit is below 4 MiB; raise it to twice the guests' \
         memory, grant CAP_IPC_LOCK, or leave registered_buffers out"
    )]
    LockedMemoryTooLow,
}

impl From<FileError> for bdev::Error {
    fn from(error: FileError) -> Self {
        Self::backend(libc::EINVAL, error)
    }
}
