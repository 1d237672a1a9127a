//! Why a target could not be handed to another process.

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
    #[error("{name} was not shut down: {cause}")]
    DriveNotShutDown { name: String, cause: nvme::Error },
    #[error("a descriptor is missing")]
    MissingDescriptor,
    #[error("a socket is missing")]
    MissingSocket,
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
    #[error(transparent)]
    Io(#[from] std::io::Error),
}
