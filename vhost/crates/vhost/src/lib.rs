//! vhost-user-blk and vhost-user-scsi.
//!
//! A [`Controller`] is a socket and its disks. `socket` speaks vhost-user on the blocking thread
//! pool, and hands each request queue to a reactor, where `queue` does the I/O.

mod controller;
mod disk;
mod error;
mod peer;
mod pinning;
mod queue;
mod socket;
mod unit;

pub use controller::handover::{prepare_reactors, resume, suspend};
pub use controller::{Controller, DomainLookup, MAX_TARGETS, QueueMove, Settings, SocketAccess};
pub use disk::{Disk, Disks, MAX_SERIAL_BYTES, check_serial, controller_of_claim};
pub use error::{Error, MoveError, TargetError};
pub use pinning::Pinning;
pub use socket::{
    Checkpoint, Description, Packet, PreparedSession, ResumeError, Resumption, Status,
};
pub use unit::{StateStore, TargetOptions, UnitError, Units};
