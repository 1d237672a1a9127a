//! The block layer. A [`Bdev`] is shared by all threads; a [`Channel`] to it belongs to one
//! reactor and carries [`Io`]s to the bdev's [`Queue`]. That is a device's own, or that of a
//! volume or a layer, which passes them on.
//!
//! A kind of bdev implements [`Backend`]. One that works on the requests to other bdevs uses the
//! [`layer`] kit, and [`quiesce`] pauses I/O for a change.

mod backend;
mod blocking;
mod capabilities;
mod channel;
mod copy;
mod device;
mod error;
mod full;
mod generation;
pub mod histogram;
mod inbox;
mod io;
mod kind;
pub mod layer;
pub mod limits;
mod physical_block;
pub mod promises;
mod queue;
pub mod quiesce;
mod registry;
mod route;
pub mod split;
pub mod stats;
#[cfg(test)]
mod testing;
mod throttle;

pub use backend::{Backend, DriveId, WriterLock};
pub use blocking::{Blocking, Job};
pub use capabilities::{Capabilities, DataLocation, DataPath};
pub use channel::Channel;
pub use copy::{copy, copy_in_steps};
pub use device::{Access, Bdev, Claim, Spec};
pub use error::{Error, LimitError};
pub use full::{DEFAULT_FULL_WAIT_MS, HeldWrites, SpaceWait, Verdict, WaitTimes};
pub use inbox::CompletionCounter;
pub use io::{Command, Io, IoList, IoPool, MAX_SEGMENTS, Op, SendList, Status};
pub use kind::Kind;
pub use physical_block::PhysicalBlock;
pub use queue::{Engine, Queue, polled};
pub use registry::Registry;
pub use route::Route;
