//! Why a controller or one of its disks cannot be made or changed. What ends a VM's connection is
//! not here: it is logged, and shown in [`Status::last_error`](crate::Status).

use crate::MAX_TARGETS;
use crate::disk::MAX_SERIAL_BYTES;
use reactor::CpuSet;
use std::io;
use std::time::Duration;

/// A `String` that stands alone in a variant is the controller's name, unless it says otherwise.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Bdev(#[from] bdev::Error),
    #[error(transparent)]
    Socket(#[from] rpc::socket::Error),
    #[error(transparent)]
    Unit(#[from] crate::UnitError),
    #[error("{0:?} cannot name a controller; it names the socket, so use a plain file name")]
    BadName(String),
    #[error("{0:?} already names a controller; delete that one or choose another")]
    NameInUse(String),
    #[error("cpumask {wanted} has a core with no reactor; choose from {running}")]
    CoreWithoutReactor { wanted: CpuSet, running: CpuSet },
    #[error("mode {0} is more than permission bits; JSON has no octal, so 0660 is 432")]
    BadSocketMode(u32),
    #[error(
        "controller {0:?}: cannot change the socket's owner: {1}; without root, give a gid that \
         penstockd's user is in, or a mode"
    )]
    SocketOwner(String, io::Error),
    #[error(
        "{serial:?} cannot be a serial number; use 1 to {MAX_SERIAL_BYTES} printable ASCII characters"
    )]
    BadSerial { serial: String },
    #[error("there is no mode {mode:?}; use auto, always or never")]
    BadPinningMode { mode: String },
    #[error("controller {controller:?} {cause}")]
    Target { controller: String, cause: TargetError },
    #[error("cannot move queue {queue} of controller {controller:?} to core {core}: {cause}")]
    Move { controller: String, queue: usize, core: usize, cause: MoveError },
    #[error("controller {controller:?} has requests that did not end within {timeout:?}")]
    DrainTimeout { controller: String, timeout: Duration },
    #[error("a VM is connected to controller {0:?}; detach the disk or stop the VM first")]
    Connected(String),
    #[error("controller {0:?} has been deleted")]
    Deleted(String),
    #[error("controller {0:?}: {1}")]
    Os(String, io::Error),
}

/// Why a SCSI target cannot be added or removed. Each message follows the controller's name.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TargetError {
    #[error("is vhost-user-blk; only a scsi one has targets")]
    NotScsi,
    #[error("has all {MAX_TARGETS} targets in use; remove one or make another controller")]
    AllInUse,
    #[error("already has target {0}; give -1 for a free one")]
    InUse(usize),
    #[error("takes target numbers below {MAX_TARGETS}, not {0}")]
    OutOfRange(usize),
    #[error("has no target {0}; vhost_get_controllers lists them")]
    NotFound(usize),
}

/// Why a queue was not moved to another reactor.
#[derive(Debug, thiserror::Error)]
pub enum MoveError {
    #[error("the controller has been deleted")]
    Deleted,
    #[error("no VM is connected")]
    NotConnected,
    #[error("it is not a running request queue; framework_get_reactors lists those")]
    NotRunning,
    #[error("its cpumask lacks that core; choose from {allowed}")]
    CoreNotAllowed { allowed: CpuSet },
    #[error("its requests did not end within {0:?}; try again, or raise timeout_ms")]
    DrainTimeout(Duration),
    /// The guest has corrupted the ring.
    #[error(transparent)]
    Ring(virtqueue::Error),
    /// The queue, or a device queue under it, could not be opened on a reactor.
    #[error("{0}")]
    Start(Box<dyn std::error::Error + Send + Sync>),
}
