//! The I/O side of vhost: a request queue that runs on a reactor.
//!
//! A request goes downward through these modules:
//!
//! 1. `worker` is the poller that the reactor runs. It also decides when the queue stops.
//! 2. `io_path` fetches chains from the ring, submits them to a [`bdev::Channel`], and publishes
//!    their completions.
//! 3. `blk` or `scsi`, through the trait in `protocol`, decodes each chain and writes its status.
//! 4. `interrupts` decides when to interrupt the guest. The reactor then writes the call eventfd,
//!    in one batch with those of other queues.
//!
//! `deferred` and `held` keep the rare requests that must wait. `running` and `status` are how
//! a control thread starts, watches and stops a worker.

mod blk;
mod deferred;
mod held;
mod interrupts;
mod io_path;
mod protocol;
mod running;
mod scsi;
mod status;
mod worker;

pub use blk::config as blk_config;
pub use running::{Outcome, Running, Setup};
pub use scsi::target as scsi_target;
pub use status::{Drain, QueueStatus};

use crate::Disks;

/// QEMU asks for one queue for each vCPU. An unused queue costs almost nothing.
pub const MAX_REQUEST_QUEUES: u16 = 128;

/// Why a queue cannot start on a reactor.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Ring(#[from] virtqueue::Error),
    #[error(transparent)]
    Bdev(#[from] bdev::Error),
    #[error(transparent)]
    Os(#[from] std::io::Error),
}

/// The feature bits that are specific to the type of device.
pub fn features(disks: &Disks) -> u64 {
    match disks {
        Disks::Blk(disk) => blk::features(disk),
        Disks::Scsi(_) => scsi::FEATURES,
    }
}
