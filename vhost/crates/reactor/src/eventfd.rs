//! Eventfds, by which one thread wakes another.

use rustix::event::{EventfdFlags, eventfd};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// Returns false if the write blocked and was interrupted. EAGAIN is no failure, since an eventfd
/// that is full has been signalled already.
fn write(fd: impl AsFd) -> bool {
    rustix::io::write(fd, &1u64.to_ne_bytes()) != Err(rustix::io::Errno::INTR)
}

/// Signals a peer's eventfd. Returns false if the peer has made that block.
pub fn signal(fd: impl AsFd) -> bool {
    crate::interruptible(|| write(fd))
}

/// An eventfd of our own.
pub struct EventFd(OwnedFd);

impl EventFd {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn signal(&self) {
        write(self);
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
