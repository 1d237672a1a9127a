//! The NVMe over Fabrics target. A [`Target`] holds the subsystems and their listeners. Each
//! connection is one NVMe queue, which lives on one reactor and reaches its bdevs through channels.
//!
//! A transport (`tcp` or `rdma`) moves the bytes and owns the buffers, and `queue` executes the
//! commands.

mod association;
mod error;
mod identify;
mod queue;
mod rdma;
mod reservation;
mod same_process;
mod subsystem;
mod tables;
mod target;
mod tcp;
pub mod transport;

pub use error::{Duplicate, Error, InvalidArgument, Missing};
pub use queue::Queue;
pub use reservation::State as ReservationState;
pub use subsystem::{ControllerView, NamespaceSpec, QueueView, Settings, SubsystemView};
pub use target::Target;
pub use transport::{Address, Kind, Options};
