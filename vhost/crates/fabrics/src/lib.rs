//! The wire formats that NVMe over Fabrics adds to those of [`nvme_spec`], for hosts and targets
//! alike. This crate has no sockets, threads or clock, and no input can make it panic.

#![forbid(unsafe_code)]

mod connect;
pub mod discovery;
pub mod nqn;
mod property;
pub mod rdma;
pub mod tcp;
pub mod vendor;

pub use connect::{ANY_CONTROLLER, Connect, ConnectData};
pub use property::Property;

/// The types of Fabrics command.
mod fctype {
    pub const PROPERTY_SET: u8 = 0x00;
    pub const CONNECT: u8 = 0x01;
    pub const PROPERTY_GET: u8 = 0x04;
}
