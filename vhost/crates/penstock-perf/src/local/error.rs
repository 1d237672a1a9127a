//! Why a load on a device of this process cannot start, or ends early.

use std::path::PathBuf;

use bdev::Status;

use crate::pattern::Request;
use crate::source::TooSmallToVerify;
use crate::verify::Mismatch;

/// An error from another crate, which is only passed on.
pub type Cause = Box<dyn std::error::Error + Send + Sync>;

/// What ends a run.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{} makes no bdev that can take this load", .0.display())]
    NoBdev(PathBuf),
    #[error("{0} is given twice; use --queues for more load on it")]
    Duplicate(String),
    #[error(transparent)]
    Open(Cause),
    #[error("cannot start a thread: {0}")]
    Thread(std::io::Error),
    #[error("{name}: {fault}")]
    Device { name: String, fault: Fault },
    /// Requests are still in flight, so the devices cannot be closed.
    #[error("{0}: no request has completed within --timeout")]
    Stalled(String),
}

/// What went wrong on one device.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("its blocks have {block_bytes} bytes; make -o a multiple of that")]
    UnalignedIo { block_bytes: u32 },
    #[error("it has only {size_bytes} bytes; lower -o")]
    IoTooLarge { size_bytes: u64 },
    #[error(transparent)]
    TooSmallToVerify(#[from] TooSmallToVerify),
    #[error(transparent)]
    Open(Cause),
    #[error("{request} failed: {status}")]
    Io { request: Request, status: Status },
    #[error(transparent)]
    Mismatch(#[from] Mismatch),
}

impl Fault {
    pub fn on(self, device: &str) -> Failure {
        Failure::Device { name: device.into(), fault: self }
    }
}
