//! Why an operation on a store fails. Each message says what to do about it.

use crate::Process;
use crate::format::PAGE_BYTES;
use crate::geometry::CLUSTER_BYTES;
use crate::volume::MAX_NAME_BYTES;
use bdev::Status;
use std::sync::Arc;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] InvalidRequest),
    #[error("{0:?} already names a volume of the store; delete that one or choose another name")]
    NameInUse(String),
    #[error("the volume has been deleted")]
    NoVolume,
    #[error(
        "{needed} clusters are needed and the store has {free} free; delete or trim volumes, or \
         grow the store"
    )]
    NoSpace { needed: u64, free: u64 },
    #[error(
        "the store has no free space for more metadata; delete snapshots or volumes, or grow the \
         store"
    )]
    MetadataFull,
    #[error("the file system under the store is too full; make room on it, or delete volumes")]
    NoRoom,
    #[error(
        "its store is in use by {0}; close it there, or if that host is dead, take it over \
         with `penstock pool open --take-over` or the method penstock_lvol_take_over"
    )]
    Owned(Box<Process>),
    #[error("the store has been taken over by {0}; stop its guests here, and delete its bdev")]
    TakenOver(Box<Process>),
    #[error("the store has been closed")]
    Closed,
    #[error("there is no lvol store on it")]
    NoStore,
    #[error("its store has format version {0}, which is newer than this release; upgrade Penstock")]
    Version(u32),
    #[error("its store is damaged: {0}; restore the device from a backup")]
    Damaged(#[from] Damage),
    #[error("I/O to the store's device failed: {0}")]
    Device(#[from] Status),
    #[error(transparent)]
    Memory(OutOfMemory),
}

impl From<dma::Error> for Error {
    fn from(error: dma::Error) -> Self {
        Self::Memory(OutOfMemory(Arc::new(error)))
    }
}

impl Error {
    /// The status of an I/O request that fails with this error.
    pub(crate) fn status(&self) -> Status {
        match self {
            Self::NoSpace { .. }
            | Self::MetadataFull
            | Self::NoRoom
            | Self::Device(Status::NoSpace) => Status::NoSpace,
            _ => Status::Failed,
        }
    }
}

/// A buffer could not be allocated. The cause is shared so that [`Error`] can be cloned.
#[derive(Debug, Clone, thiserror::Error)]
#[error(transparent)]
pub struct OutOfMemory(pub Arc<dma::Error>);

/// They are all equal, so that a store reports a recurring shortage as one fault.
impl PartialEq for OutOfMemory {
    fn eq(&self, _other: &Self) -> bool {
        true
    }
}

impl Eq for OutOfMemory {}

/// A request that cannot be carried out as it is.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum InvalidRequest {
    #[error(
        "{0:?} cannot name a store or a volume; use 1 to {MAX_NAME_BYTES} bytes of printable text \
         with no slash"
    )]
    Name(String),
    #[error(
        "clusters of {cluster_bytes} bytes on blocks of {block_bytes} are not supported; use a \
         power of two from {} to {}, on blocks of at most {PAGE_BYTES}",
        CLUSTER_BYTES.start(),
        CLUSTER_BYTES.end()
    )]
    Geometry { cluster_bytes: u64, block_bytes: u32 },
    #[error(
        "the bdev has {size_bytes} bytes, and this store needs {needed_bytes}; use a larger one"
    )]
    DeviceTooSmall { size_bytes: u64, needed_bytes: u64 },
    #[error("its store has blocks of {0} bytes; give the bdev a block size of {0}")]
    BlockSize(u32),
    #[error("a volume cannot have {size_bytes} bytes; give from 1 to {max_mib} MiB")]
    VolumeSize { size_bytes: u64, max_mib: u64 },
    #[error("the bdev's {size_bytes} bytes are not whole blocks of {block_bytes}; pad it")]
    ExternalSize { size_bytes: u64, block_bytes: u32 },
    #[error("{name} is read-only and cannot be {operation}; use a clone of it")]
    ReadOnly { name: String, operation: &'static str },
    #[error("{0} is writable; clone a snapshot of it")]
    CloneOfWritable(String),
    #[error("{0} is not a snapshot; name one to go back to")]
    NotSnapshot(String),
    #[error("{0} has no parent to be decoupled from")]
    NoParent(String),
}

/// What is wrong with a store's metadata.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    #[error("no copy of the superblock is whole")]
    NoSuperblock,
    #[error("the two superblocks are of different stores")]
    SuperblocksDiffer,
    #[error("its header was overwritten while it was open")]
    HeaderOverwritten,
    #[error("the device has {device_bytes} bytes, and the store {store_bytes}")]
    DeviceShrunk { device_bytes: u64, store_bytes: u64 },
    #[error("{0} is bad or out of date in both mirrors")]
    LostPage(LogPage),
    #[error("the commit that ends at log page {last_page} {cause}")]
    BadCommit { last_page: u32, cause: BadRecord },
    #[error("its log lies in cluster {0}, which has another use")]
    LogClusterInUse(u32),
    #[error("its log does not describe a store")]
    NotAStore,
    #[error("two volumes have the name or UUID of {0:?}")]
    DuplicateVolume(String),
    #[error("the parent of {0:?} is not a snapshot")]
    ParentNotSnapshot(String),
    #[error("cluster {cluster} of {name:?} is owned twice")]
    ClusterOwnedTwice { cluster: u32, name: String },
    #[error("{name:?} has {counted} clusters, not {recorded}")]
    MappedCount { name: String, counted: u32, recorded: u32 },
    #[error("the count of its clusters does not add up")]
    ClusterCounts,
}

/// A page of the log, and its offsets in the two mirrors if it lies within the log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LogPage {
    pub number: u32,
    pub offsets: Option<[u64; 2]>,
}

impl std::fmt::Display for LogPage {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "log page {}", self.number)?;
        self.offsets.map_or(Ok(()), |[one, other]| write!(out, " (at bytes {one} and {other})"))
    }
}

/// Why a record in the log cannot be applied.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BadRecord {
    #[error("has a malformed record")]
    Malformed,
    #[error("has a bad name for the store")]
    StoreName,
    #[error("lists a segment that cannot be")]
    Segment,
    #[error("describes a volume that cannot be")]
    Volume,
    #[error("names a missing volume")]
    MissingVolume,
    #[error("shares a missing volume")]
    MissingSource,
    #[error("links a missing leaf")]
    MissingLeaf,
    #[error("gives a volume a second map")]
    SecondMap,
    #[error("puts a leaf where none can be")]
    MisplacedLeaf,
    #[error("has an entry beyond its leaf")]
    EntryBeyondLeaf,
    #[error("maps a cluster beyond its volume's end")]
    EntryBeyondVolume,
    #[error("maps a cluster that is not one for data")]
    NotDataCluster,
    #[error("takes a cluster for free that is not")]
    ClusterNotFree,
}
