//! Drives on other hosts: NVMe over Fabrics, with the queue pairs of any other drive.
//!
//! A [`Remote`] has paths. Each path's thread keeps an association with the target, which is an
//! admin queue and its keep-alives. One association at a time also has the I/O queues, and the
//! remote's own thread moves those when it ends. Each queue is a [`link::Link`] of a transport.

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
