//! What can go wrong in attaching or managing a controller. The result of an I/O request is a
//! [`bdev::Status`] instead.

use rustix::io::Errno;
use std::path::PathBuf;
use std::time::Duration;
use uuid::Uuid;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] InvalidArgument),
    #[error(transparent)]
    Vfio(#[from] dma::vfio::Error),
    #[error(transparent)]
    Memory(#[from] dma::Error),
    #[error("the drive {0}, which this driver cannot use; serve it with bdev_uring_create")]
    Unsupported(&'static str),
    #[error("the drive did not {0} in time")]
    Timeout(&'static str),
    #[error("the drive refused admin command {opcode:#04x} with status {status:#05x}")]
    Refused { opcode: u8, status: u16 },
    #[error("the drive reports a fatal error")]
    Fatal,
    #[error("the drive has stopped by itself, as after a loss of power")]
    Stopped,
    #[error("the drive was removed")]
    Removed,
    #[error("the drive's identity or namespaces have changed")]
    Changed,
    #[error("the controller has failed ({0}); detach it and attach it again")]
    Failed(String),
    #[error(transparent)]
    Remote(#[from] RemoteError),
    #[error("it is reserved by {0}")]
    Reserved(Holder),
    #[error(transparent)]
    Link(#[from] crate::fabrics::LinkError),
    #[error(transparent)]
    Os(#[from] std::io::Error),
}

/// An [`Error`] as the block layer carries it, with the controller's name.
#[derive(Debug, thiserror::Error)]
#[error("{controller}: {cause}")]
pub struct ControllerError {
    pub controller: String,
    pub cause: Error,
}

impl Error {
    pub(crate) fn on(self, controller: &str) -> bdev::Error {
        let error = ControllerError { controller: controller.into(), cause: self };
        bdev::Error::backend(Errno::INVAL.raw_os_error(), error)
    }
}

/// The caller asked for something that cannot be done.
#[derive(Debug, thiserror::Error)]
pub enum InvalidArgument {
    #[error("trtype {0:?} is not supported; use PCIe, TCP or RDMA")]
    TransportType(String),
    #[error("{0:?} is not a PCI address; write it as 0000:5e:00.0")]
    PciAddress(String),
    #[error("it is not an NVMe drive; `penstock nvme list` shows those")]
    NotNvme,
    #[error("the drive has {granted} queues, and each of {cores} cores needs one; use fewer cores")]
    TooFewQueues { granted: u32, cores: u16 },
    #[error("all of the drive's queue pairs are taken")]
    NoFreeQueuePair,

    // The simulated controller.
    #[error("only a controller of trtype memory can do that")]
    NotSimulated,
    #[error("it has no speed to change; attach it with a setting such as iops=100000")]
    NoBoundOnSpeed,
    #[error("{item:?}: give a number from {low} to {high}")]
    NotInRange { item: String, low: u64, high: u64 },
    #[error("{item:?}: give a power of two from {low} to {high}")]
    NotPowerOfTwo { item: String, low: u64, high: u64 },
    #[error("{item:?}: give {choices}")]
    NotAChoice { item: String, choices: String },
    #[error("{0:?}: write the vendor and the device as 8086:0a54")]
    PciId(String),
    #[error("{item:?} is unknown; use profile, {keys}")]
    UnknownSetting { item: String, keys: String },

    // Fabrics.
    #[error("trtype {0:?} is not a fabric; use TCP or RDMA")]
    NotAFabric(String),
    #[error("{key} {text:?} is not an IP address; write it as 192.0.2.1 or 2001:db8::1")]
    IpAddress { key: &'static str, text: String },
    #[error("{traddr} is {actual}, not {adrfam:?}; leave adrfam out")]
    AddressFamily { traddr: String, actual: &'static str, adrfam: String },
    #[error("hostaddr must be {0}, as traddr is")]
    HostAddressFamily(&'static str),
    #[error("trsvcid {0:?} is not a port; give 1 to 65535")]
    Port(String),
    #[error("only TCP has digests; leave hdgst and ddgst out")]
    DigestsWithoutTcp,
    #[error("{key}: {cause}")]
    Nqn { key: &'static str, cause: fabrics::nqn::Invalid },
    #[error("a discovery subsystem has no namespaces; give one that it lists")]
    DiscoverySubsystem,
    #[error("ctrlr_loss_timeout_sec is a time, or -1 for no limit")]
    LossTimeout(i32),
    #[error("fast_io_fail_timeout_sec is above ctrlr_loss_timeout_sec; lower it")]
    FastFailTimeout(u32),
    #[error("fabrics_connect_timeout_us must be from 1 ms to 10 minutes")]
    ConnectTimeout(Duration),
    #[error("it has that path already; give another address")]
    DuplicatePath,
    #[error("it has {max} paths already; detach one")]
    TooManyPaths { max: usize },
    #[error("its paths changed; try again")]
    PathsChanged,
    #[error("with penstock_write_back it must stay connected; add another path first")]
    WriteBackNeedsPath,
}

/// A subsystem on a fabric cannot be used, at least for now.
#[derive(Debug, thiserror::Error)]
pub enum RemoteError {
    /// Every path has failed to connect. `cause` is what the first one logged.
    #[error("{cause}")]
    NoPath { cause: String },
    #[error("it is reconnecting; try again once a path is up")]
    Reconnecting,
    #[error("the target requires authentication, which this driver lacks")]
    NeedsAuthentication,
    #[error("the target does not allow host {hostnqn}; add it there, or give another hostnqn")]
    HostNotAllowed { hostnqn: String },
    #[error("the target does not offer {subnqn} at this address; check subnqn")]
    NoSuchSubsystem { subnqn: String },
    #[error("the subsystem there is not {subnqn}")]
    WrongSubsystem { subnqn: String },
    #[error("the target refused queue {queue_id} with status {status:#05x}")]
    QueueRefused { queue_id: u16, status: u16 },
    #[error("the target has queues of under 4 entries")]
    QueuesTooShort,
    #[error("its queues are shorter than before; attach anew")]
    QueuesShrank,
    #[error("it has no namespace that can be used")]
    NoUsableNamespace,
    #[error("namespace {0} is missing; add it to the subsystem again, or attach anew")]
    NamespaceMissing(u32),
    #[error("namespace {0} is another one than before; give it its old UUID, or attach anew")]
    NamespaceReplaced(u32),
    /// `reason` is what [`Remote::fault`](crate::fabrics::Remote::fault) reports.
    #[error("{reason}")]
    NamespaceUnavailable { reason: String },
    #[error("the target's reservation report is malformed")]
    MalformedReport,
    #[error("no connection is left to flush by")]
    NoConnectionToFlush,
    #[error("the target did not flush namespace {nsid}")]
    FlushFailed { nsid: u32 },
    #[error("cannot keep a record in {folder:?}: {cause}; make that writable")]
    Record { folder: PathBuf, cause: std::io::Error },
}

/// Who holds the reservation that keeps this host from writing.
#[derive(Debug, thiserror::Error)]
pub enum Holder {
    #[error("host {0:?}")]
    Nqn(String),
    #[error("the host with ID {0}")]
    HostId(Uuid),
    #[error("a host that took it from this one")]
    Preemptor,
    #[error("another host")]
    Unknown,
}
