//! A target's bdevs, stores and controllers, the RPC methods that change them, and the
//! configuration that makes them again. The daemon and the tools that open bdevs all start here.

#![forbid(unsafe_code)]

mod client;
pub mod config;
mod drives;
mod methods;
mod state;
mod target;

pub use client::Client;
pub use state::State;
pub use target::{Start, Target};
pub use vhost::SocketAccess;
