//! Why a target could not be handed to another process.

use crate::target::PendingCall;

#[derive(Debug, thiserror::Error)]
pub enum HandoverError {
    #[error("the lvol store on {bdev} cannot be opened again: {fault}")]
    StoreFailed { bdev: String, fault: String },
    #[error("an NVMe-oF host's request is still in flight; raise drain_timeout_ms")]
    NvmfNotDrained,
    #[error("some bdevs could not be closed: {0}")]
    BdevStillOpen(bdev::Error),
    #[error("some bdevs could not be closed: {0}")]
    StoreStillOpen(lvol_bdev::Error),
    #[error(transparent)]
    StoreNotActivated(lvol_bdev::Error),
    #[error("{name} was not shut down: {cause}")]
    DriveNotShutDown { name: String, cause: nvme::Error },
    #[error("a descriptor is missing")]
    MissingDescriptor,
    #[error("the state of a controller is missing")]
    MissingCheckpoint,
    /// A call of the configuration failed in the process that was to serve it.
    #[error("{method}: {cause}")]
    CallFailed { method: &'static str, cause: rpc::Error },
    #[error(transparent)]
    UnknownMethod(rpc::Error),
    #[error(transparent)]
    Manifest(#[from] serde_json::Error),
    #[error(transparent)]
    Bdev(#[from] bdev::Error),
    #[error(transparent)]
    Controller(#[from] vhost::Error),
    #[error("a session cannot be resumed: {0}")]
    Session(#[from] vhost::ResumeError),
    /// A packet could not be sent to the other process.
    #[error(transparent)]
    Link(std::io::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl From<&PendingCall> for HandoverError {
    fn from(PendingCall { call, error }: &PendingCall) -> Self {
        Self::CallFailed { method: call.method.name, cause: error.clone() }
    }
}
