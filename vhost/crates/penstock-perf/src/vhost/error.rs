//! Everything that ends a run early. A [`Fault`] says what went wrong; an [`Error`] adds where.

use std::io;

use super::flags::Address;
use super::ring::RingError;
use crate::pattern::Request;
use crate::source::TooSmallToVerify;
use crate::verify::Mismatch;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{device}: {fault}")]
    Device { device: String, fault: Fault },
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
}

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
    #[error("the target closed the connection")]
    Disconnected,
    #[error("{message}: {problem}")]
    Message { message: String, problem: String },
    #[error(transparent)]
    Unsuitable(#[from] Unsuitable),
    #[error(transparent)]
    TooSmallToVerify(#[from] TooSmallToVerify),
    #[error("it holds {0}, which writing would destroy; choose another disk, or add --force")]
    HoldsData(&'static str),
    #[error("cannot tell whether it holds data ({0}); add --force to write to it in any case")]
    Unchecked(String),
    #[error(transparent)]
    Ring(#[from] RingError),
    #[error("stalled: none of {0} requests completed within --timeout")]
    Stalled(usize),
    #[error("the target completed requests but sent no call within --timeout")]
    MissingInterrupt,
    #[error("{request} failed: {status}")]
    Io { request: Request, status: String },
    #[error("the flush after the {request} failed: {status}")]
    Flush { request: Request, status: String },
    #[error(transparent)]
    Mismatch(#[from] Mismatch),
}

/// Why a device cannot do what the flags ask of it.
#[derive(Debug, thiserror::Error)]
pub enum Unsuitable {
    #[error("the target does not offer virtio 1.0")]
    NoVersion1,
    #[error("the target does not offer indirect descriptors; add --no-indirect")]
    NoIndirect,
    #[error("the target does not offer packed rings; make the controller with packed_ring")]
    NoPackedRing,
    #[error("the target does not offer an in-flight region; leave out --inflight")]
    NoInflight,
    #[error("the device has no write cache to flush; leave out --flush")]
    NoFlush,
    #[error("the target has no request queue; if it is a blk socket, use --blk")]
    NoRequestQueue,
    #[error("the target has no configuration space; if it is a scsi socket, use --scsi")]
    NoConfigSpace,
    #[error("the device is read-only; use -w read or -w randread")]
    ReadOnly,
    #[error("--queues is {wanted}, but the device has {limit}")]
    TooFewQueues { wanted: u8, limit: u64 },
    #[error("the target reports an unusable block size of {block_bytes} bytes")]
    BlockSize { block_bytes: u32 },
    #[error("-o {io_bytes} is not a multiple of the block size, {block_bytes}")]
    UnalignedIo { io_bytes: u32, block_bytes: u32 },
    #[error("-o {io_bytes} is larger than the device")]
    IoTooLarge { io_bytes: u32 },
}

impl Fault {
    /// For `map_err`: a system call failed while trying to do `action`.
    pub fn system<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |error| Self::System(action, error.into())
    }

    pub fn on(self, address: &Address) -> Error {
        Error::Device { device: address.to_string(), fault: self }
    }
}
