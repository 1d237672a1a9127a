//! Logical volumes: thin provisioning, snapshots and clones on one device. `docs/dev/formats.md`
//! specifies the on-disk layout and explains why it is safe.
//!
//! Reactors translate I/O through an immutable [`Map`]. A request that a map cannot serve goes to
//! the [`Store`], which allocates clusters, commits the change and publishes a new map. For most
//! first writes it only plans a [`Batch`], whose I/O the reactor does. The store has no thread,
//! clock or randomness of its own. All of those come through [`Host`], so a simulation can drive
//! it.

#![forbid(unsafe_code)]

mod clusters;
mod device;
mod entry;
mod error;
mod format;
mod geometry;
mod host;
mod map;
mod state;
mod store;
mod trims;
mod volume;

pub use device::{LEASE_MS, LastOwner, check_available, is_adopted, take_over};
pub use error::{BadRecord, Damage, Error, InvalidRequest, LogPage, OutOfMemory};
pub use format::PAGE_BYTES;
pub use format::log::PageWrite;
pub use format::owner::Process;
pub use format::superblock::{Label, Probe, probe};
pub use geometry::Geometry;
pub use host::{Host, Transfer};
pub use map::{Map, Place};
pub use store::{Admission, Batch, DataSource, DataWrite, FirstWriteScope};
pub use store::{Options, Outcome, Report, Request, Space, Store, Unshare};
pub use volume::{ClearMethod, External, Info, VolumeId};
