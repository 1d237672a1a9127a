//! Reactors: one pinned thread for each core, which runs [`Poller`]s.
//!
//! A poller belongs to one reactor and shares nothing with the others. It is polled while it has
//! work and sleeps on its descriptors when it has none, so an idle one costs nothing. It never
//! blocks: whatever might is passed to the [`blocking`] thread pool.

pub mod blocking;
pub mod clock;
mod cpuset;
mod event_loop;
mod eventfd;
mod idle;
mod inline;
mod interrupts;
mod log_limiter;
mod mailbox;
mod reactors;
mod task;
mod timer;
mod watchdog;

pub use clock::Ticks;
pub use cpuset::CpuSet;
pub use eventfd::{EventFd, signal};
pub use idle::IDLE_POLL_TIME;
pub use inline::InlineReactor;
pub use interrupts::CallFd;
pub use log_limiter::LogLimiter;
pub use mailbox::{Mailbox, MailboxSender};
pub use reactors::{Handle, Placement, Reactors, Stats};
pub use task::{Poll, Poller, TaskId, Waker, Watch, spawn};
pub use watchdog::interruptible;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is not a set of cores; write a mask such as 0x3 or a list such as [0,1]")]
    BadCpuSet(String),
    #[error(
        "core {core} is not available to this process, since it is offline or outside the \
         process's cpuset; choose from {allowed}"
    )]
    NoSuchCore { core: usize, allowed: String },
    #[error("cannot start a reactor: {0}")]
    Os(#[from] std::io::Error),
}
