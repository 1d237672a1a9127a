//! The control plane: a target's bdevs, stores and controllers, the pools and disks made of them,
//! the RPC methods that change them, and the configuration that makes them again.
//!
//! The modules are declared from the bottom up. Each imports only from the groups before its own,
//! and within a group or a folder there is no cycle. `tests/layers.rs` holds this.

#![forbid(unsafe_code)]

// Helpers.
mod errors;
mod parallel;
mod params;

// The graph of what needs what, the saved records and their journal. These are pure.
mod graph;
mod journal;
mod records;
mod resource;

// The parts of a target. None knows the whole.
mod before_images;
mod call_gate;
mod clusters;
mod controllers;
mod drives;
mod file_paths;
mod job_table;
mod object_locks;
mod scheduler;
mod state_dir;
mod unsaved;

// The target, and the description of a method.
mod target;

// Saving and restoring the configuration, whatever its methods are.
mod bindings;
mod client;
mod reconcile;
mod restore;
mod retry;
mod save;
mod startup;

// SPDK's methods.
mod methods;

// The methods for pools, disks, snapshots and jobs.
mod objects;

// The table of all methods, and the files that are checked against it.
mod api;
mod config_file;

// What a program does with a whole target.
pub mod embedded;
mod handover;
mod inventory;
mod maintenance;
mod shutdown;

pub use call_gate::{Admission, CallGate, ClosedGate, GateError};
pub use client::Client;
pub use config_file::ConfigError;
pub use handover::{Handover, HandoverError, Release};
pub use methods::framework::UPGRADE;
pub use shutdown::ShutdownError;
pub use state_dir::{StateDir, StateDirError};
pub use target::{ConfigFile, Start, Target};
pub use vhost::{Packet, SocketAccess};
