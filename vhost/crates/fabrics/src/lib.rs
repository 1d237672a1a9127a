//! The wire formats of NVMe over Fabrics, for hosts and targets alike. It has no sockets, threads
//! or clock, and no input can make it panic.

#![forbid(unsafe_code)]

mod command;
mod connect;
pub mod discovery;
pub mod field;
pub mod nqn;
pub mod rdma;
pub mod tcp;

pub use command::{Command, Completion, Direction, Sgl, Status, opcode};
pub use connect::{ANY_CONTROLLER, Connect, ConnectData, Property, fctype, register};

/// What Penstock's target puts at [`MARK_AT`], in the vendor's part of Identify Controller. It
/// promises that Write Zeroes heeds FUA, and that a deallocation is its bdev's own unmap.
pub const MARK: [u8; 8] = *b"Penstock";
pub const MARK_AT: usize = 3072;
