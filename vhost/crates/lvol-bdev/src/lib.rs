//! Runs lvol stores on bdevs, and shows their volumes as bdevs.
//!
//! A request to a mapped range is translated on its reactor (`queue`) and goes straight to the
//! device. A first write stays on its reactor too, unless it needs a flush (`first_writes`). The
//! rest goes to the store's own thread (`worker`), which also makes all changes to volumes
//! (`handle`), so no reactor ever waits for metadata.

mod catalog;
mod first_writes;
mod handle;
mod host;
mod identity;
mod locks;
mod queue;
mod shared_store;
pub mod signature;
mod splitter;
mod stores;
mod volume;
mod worker;

pub use bdev::DEFAULT_FULL_WAIT_MS;
pub use catalog::Listing;
pub use handle::{StoreHandle, VolumeHandle};
pub use lvol::{ClearMethod, Options, Report, Space, Unshare};
pub use stores::Stores;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Bdev(#[from] bdev::Error),
    /// `on` names the store, or the bdev of one that is not open.
    #[error("{on}: {cause}")]
    Store { on: String, cause: lvol::Error },
    #[error("there is no lvol store {0:?}; bdev_lvol_get_lvstores lists them")]
    NoStore(String),
    #[error("there is no lvol {0:?}; bdev_lvol_get_lvols lists them")]
    NoVolume(String),
    #[error("{0:?} already names an lvol store; delete that one or choose another name")]
    NameInUse(String),
    #[error(
        "{bdev} holds {found}, which a new store would destroy; choose another bdev, or force it"
    )]
    Signature { bdev: String, found: &'static str },
    #[error(
        "{bdev} holds the lvol store {found}, not {expected}; check that it is the right device"
    )]
    OtherStore { bdev: String, found: uuid::Uuid, expected: uuid::Uuid },
    #[error(
        "{bdev} holds the lvol store {uuid}, which this host neither made nor opened last, so a \
         guest may have written it; if it is yours, open it with bdev_examine or with \
         `penstock pool open --bdev`"
    )]
    NotAdopted { bdev: String, uuid: uuid::Uuid },
    #[error(
        "{0} is shared with other targets, and an lvol store can have only one; make the bdev \
         without `shared`"
    )]
    SharedDevice(String),
    #[error(
        "the store on {bdev} has the name or UUID of {other:?} on {other_bdev}; rename or close \
         that one"
    )]
    Duplicate { bdev: String, other: String, other_bdev: String },
    #[error("{volume} is unusable until the bdev that it is a clone of is back: {cause}")]
    ExternalMissing { volume: String, cause: Box<Error> },
    #[error("{0} is in the store itself; use bdev_lvol_clone")]
    ExternalInStore(String),
    #[error(
        "{bdev} must have blocks of at most {block_bytes} bytes, and {size_bytes} bytes or more"
    )]
    ExternalDoesNotFit { bdev: String, block_bytes: u32, size_bytes: u64 },
    #[error("the snapshot is in another store; name one of the volume's own")]
    SnapshotInOtherStore,
    #[error("the snapshot's outside bdev is missing; add it first")]
    SnapshotDegraded,
}

impl Error {
    pub fn errno(&self) -> i32 {
        match self {
            Self::Bdev(error) => error.errno(),
            Self::NoStore(_) | Self::NoVolume(_) | Self::OtherStore { .. } => libc::ENODEV,
            Self::NameInUse(_) | Self::Signature { .. } => libc::EEXIST,
            Self::NotAdopted { .. } => libc::EPERM,
            Self::SharedDevice(_)
            | Self::Duplicate { .. }
            | Self::ExternalMissing { .. }
            | Self::ExternalInStore(_)
            | Self::ExternalDoesNotFit { .. }
            | Self::SnapshotInOtherStore
            | Self::SnapshotDegraded => libc::EINVAL,
            Self::Store { cause, .. } => match cause {
                lvol::Error::Invalid(_) => libc::EINVAL,
                lvol::Error::NameInUse(_) => libc::EEXIST,
                lvol::Error::Owned(_) | lvol::Error::TakenOver(_) => libc::EBUSY,
                lvol::Error::NoVolume | lvol::Error::NoStore | lvol::Error::Closed => libc::ENODEV,
                lvol::Error::NoSpace { .. } | lvol::Error::MetadataFull | lvol::Error::NoRoom => {
                    libc::ENOSPC
                }
                lvol::Error::Version(_) | lvol::Error::Damaged(_) => libc::EILSEQ,
                lvol::Error::Device(_) => libc::EIO,
                lvol::Error::Memory(_) => libc::ENOMEM,
            },
        }
    }
}
