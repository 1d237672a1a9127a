//! A polled NVMe driver. Section numbers are those of the NVMe base specification 1.4.
//!
//! A [`Controller`] starts, resets and ends a drive. Each thread that does I/O takes a
//! [`QueuePair`] of its own, and calls `submit`, `ring` and `reap` on it; [`bdevs`] does that on the
//! reactors. A queue pair does not know how commands travel: that is its [`TransportQueue`]. A drive on
//! another host has the same queue pairs, and a [`fabrics::Remote`] in place of the controller.
//!
//! A controller is one range of offsets, in which each [`Namespace`] starts at its `base_bytes`.

mod backend;
mod cache_losses;
mod controller;
mod error;
pub mod fabrics;
mod identify;
mod options;
mod part;
mod pcie;
mod queue_pair;
mod shared;
mod transport;

pub use backend::bdevs;
pub use controller::Controller;
pub use error::{ControllerError, Error, Holder, InvalidArgument, RemoteError};
pub use identify::{Health, Identity, Namespace};
pub use options::{OnTimeout, Options, SharedOptions};
pub use pcie::{Address, Fault, Pcie, PcieQueue};
pub use queue_pair::QueuePair;
pub use shared::{State, Stats};
pub use transport::{Transport, TransportQueue};
