//! What can go wrong in making, finding, claiming or limiting a bdev. A request's own result is a
//! [`Status`](crate::Status).

use crate::device::{MAX_BLOCK_BYTES, MAX_NAME_BYTES};
use crate::split::MAX_PARTS;
use qos::{Rate, Share};
use std::ops::Range;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no bdev {0:?}; bdev_get_bdevs lists them")]
    NotFound(String),
    #[error("{0:?} already names a bdev; delete that one or choose another")]
    NameInUse(String),
    #[error("{bdev} is claimed by {holder}; delete that first or choose another bdev")]
    Claimed { bdev: String, holder: String },
    #[error("{name:?} cannot name a {kind}; use 1 to {MAX_NAME_BYTES} bytes of printable text")]
    BadName { name: String, kind: &'static str },
    #[error(
        "{bdev}: a block size of {block_bytes} is not supported; use a power of two from 512 to \
         {MAX_BLOCK_BYTES}, such as 512 or 4096"
    )]
    BadBlockSize { bdev: String, block_bytes: u32 },
    #[error("{bdev}: {size_blocks} blocks is not a usable size; give from one block to 8 EiB")]
    BadSize { bdev: String, size_blocks: u64 },
    #[error("{bdev} cannot be split in {count}; give a split_count from 1 to {MAX_PARTS}")]
    BadSplitCount { bdev: String, count: u32 },
    #[error(
        "{bdev} has {size_bytes} bytes, too few for that split; ask for fewer or smaller parts"
    )]
    TooSmallToSplit { bdev: String, size_bytes: u64 },
    #[error(
        "bytes {range_bytes:?} cannot be copied; give whole blocks of {block_bytes} within the \
         first {size_bytes}"
    )]
    BadCopyRange { range_bytes: Range<u64>, block_bytes: u64, size_bytes: u64 },
    #[error(transparent)]
    Limit(#[from] LimitError),
    /// The parameters of a [`Kind`](crate::Kind)'s method do not decode.
    #[error(transparent)]
    BadParams(#[from] serde_json::Error),
    /// A backend's own error. [`Error::backend_error`] gives it back with its type.
    #[error("{cause}")]
    Backend { errno: i32, cause: Box<dyn std::error::Error + Send + Sync> },
    #[error("{what}: {cause}{fix}")]
    Os { what: String, cause: std::io::Error, fix: &'static str },
    #[error(transparent)]
    Memory(#[from] dma::Error),
}

/// Why a limit cannot be set.
#[derive(Debug, thiserror::Error)]
pub enum LimitError {
    #[error("there is no group {0:?}; make it with penstock_qos_set_group")]
    NoGroup(String),
    #[error("{member} is in group {group:?}; take it out first, with a group of \"\"")]
    GroupNotEmpty { group: String, member: String },
    /// `whose` names the group or the pool.
    #[error(
        "the minimums in {whose} would add up to {sum} IOPS, above its {} of {limit}; lower a \
         minimum or raise the limit",
        .rate.key()
    )]
    MinimumsTooHigh { whose: String, sum: u128, rate: Rate, limit: u64 },
    #[error("{bdev}: give a weight from 1 to {}", Share::MAX_WEIGHT)]
    BadWeight { bdev: String, weight: u64 },
    #[error(
        "{0} is in no group, so a minimum or a weight has nothing to divide; give a group too, or \
         limit its pool"
    )]
    NothingToShare(String),
    #[error("{bdev}: a p99 of {p99_us} us cannot be promised; give one from 10 us to 10 s")]
    BadPromise { bdev: String, p99_us: u32 },
}

impl Error {
    pub fn os(what: impl Into<String>, cause: impl Into<std::io::Error>) -> Self {
        Self::Os { what: what.into(), cause: cause.into(), fix: "" }
    }

    /// For a descriptor or memory that a reactor's queue could not get.
    pub fn opening_queue(cause: std::io::Error) -> Self {
        Self::os("cannot open a queue", cause)
    }

    /// Carries a backend's own error, with the `errno` that RPC reports for it.
    pub fn backend(errno: i32, cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::Backend { errno, cause: Box::new(cause) }
    }

    /// The backend's own error, if it is an `E`.
    pub fn backend_error<E: std::error::Error + 'static>(&self) -> Option<&E> {
        let Self::Backend { cause, .. } = self else { return None };
        cause.downcast_ref()
    }

    pub fn errno(&self) -> i32 {
        match self {
            Self::NotFound(_) => libc::ENODEV,
            Self::NameInUse(_) => libc::EEXIST,
            Self::Claimed { .. } => libc::EBUSY,
            Self::BadName { .. }
            | Self::BadBlockSize { .. }
            | Self::BadSize { .. }
            | Self::BadSplitCount { .. }
            | Self::TooSmallToSplit { .. }
            | Self::BadCopyRange { .. }
            | Self::Limit(_)
            | Self::BadParams(_) => libc::EINVAL,
            Self::Backend { errno, .. } => *errno,
            Self::Os { cause, .. } => cause.raw_os_error().unwrap_or(libc::EIO),
            Self::Memory(_) => libc::ENOMEM,
        }
    }
}
