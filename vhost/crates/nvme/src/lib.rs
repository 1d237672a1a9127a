//! A polled NVMe driver. Section numbers are those of the NVMe base specification 1.4.
//!
//! A [`Controller`] starts, resets and shuts down a drive. Each thread that does I/O has its own
//! [`QueuePair`]. A drive on another host has the same queue pairs, and a [`fabrics::Remote`] in
//! place of the controller. A controller is one range of offsets, in which each [`Namespace`]
//! starts at its `base_bytes`.
//!
//! A read from a PCIe drive goes through these files, and its completion comes back the same way:
//!
//! 1. `backend.rs` receives the request in `accept`, from a channel or a volume's queue.
//! 2. `queue_pair.rs` gives it a command identifier, and has `part.rs` build the Read command.
//! 3. `pcie/queue.rs` adds the buffer's address, as the drive sees it.
//! 4. `pcie/rings.rs` writes the command to the submission queue and rings the doorbell.

mod backend;
mod cache_losses;
mod condition;
mod controller;
mod error;
pub mod fabrics;
mod identify;
mod options;
mod part;
mod pcie;
mod queue_pair;
mod quirks;
mod refusals;
mod shared;
mod transport;

pub use backend::{bdevs, bdevs_for};
pub use condition::Condition;
pub use controller::Controller;
pub use error::{ControllerError, Error, Holder, InvalidArgument, RemoteError};
pub use identify::{Health, Identity, Namespace};
pub use options::{OnTimeout, Options, SharedOptions};
pub use pcie::{Address, Fault, Pcie, PcieQueue};
pub use queue_pair::QueuePair;
pub use shared::{State, Stats};
pub use transport::{Transport, TransportQueue};
