//! The control plane: everything that happens on a controller's vhost-user socket.
//!
//! One thread waits on all sockets (`epoll`), and schedules the controller's `server` on the
//! blocking thread pool. A message is framed (`wire`), validated (`message`), and only then acted
//! on (`session`). A controller never runs on two threads at once, and has none while it is idle.

pub(crate) mod access;
mod context;
mod epoll;
mod handle;
mod message;
mod protocol;
mod scsi_control;
mod server;
mod session;
mod shared_memory;
mod wire;
mod writer_locks;

pub use context::Status;
pub(crate) use handle::{Command, ServerHandle};
pub use handle::{Description, Resumption};
pub use session::{Checkpoint, PreparedSession, ResumeError};
pub use wire::Packet;
