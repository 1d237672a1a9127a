//! The NVMe over Fabrics initiator. A remote drive has the same queue pairs as a local one.
//!
//! A [`Remote`] has one or more paths. Each path's thread maintains an association with the target,
//! which is an admin queue and its keep-alives. One association at a time also carries the I/O
//! queues. When it ends, the remote's supervisor thread moves them to another. Each queue runs over
//! a [`link::Link`], which is a TCP or RDMA connection.

mod admin;
mod association;
mod backend;
mod endpoint;
pub mod link;
mod path;
mod queue;
mod rdma;
mod remote;
mod reservations;
mod settings;
mod stale_writes;
mod supervisor;
mod tcp;
mod write_through;
mod writer_locks;

pub use backend::bdevs;
pub use endpoint::{Endpoint, PathParams};
pub use link::LinkError;
pub use path::PathReport;
pub use queue::FabricsQueue;
pub use remote::Remote;
pub use settings::{Settings, default_host_nqn};
