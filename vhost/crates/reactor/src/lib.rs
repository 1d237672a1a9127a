//! Reactors: one pinned thread for each core, which runs [`Poller`]s.
//!
//! A poller belongs to one reactor and shares nothing with the others. It is polled while it has
//! work and sleeps on its descriptors when it has none, so an idle one costs nothing.

pub mod blocking;
mod calls;
pub mod clock;
mod cpuset;
mod event_loop;
mod inline;
mod linger;
mod mailbox;
mod pool;
mod ration;
mod signal;
mod task;
mod timer;
mod watchdog;

pub use calls::Call;
pub use clock::Ticks;
pub use cpuset::CpuSet;
pub use inline::Inline;
pub use linger::LINGER;
pub use mailbox::{Address, Mailbox};
pub use pool::{Handle, Placement, Pool, Stats};
pub use ration::Ration;
pub use signal::{Signal, signal};
pub use task::{Poll, Poller, TaskId, Waker, Watch, spawn};
pub use watchdog::interruptible;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is not a set of cores; write a mask such as 0x3 or a list such as [0,1]")]
    BadCpuSet(String),
    #[error("core {core} is not available to this process; choose from {allowed}")]
    NoSuchCore { core: usize, allowed: String },
    #[error("cannot start a reactor: {0}")]
    Os(#[from] std::io::Error),
}
