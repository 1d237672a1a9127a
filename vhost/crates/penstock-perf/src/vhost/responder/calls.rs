//! Sends the responder's calls, several with one system call where the kernel has io_uring.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use io_uring::{IoUring, opcode, types::Fd};

static ONE: [u8; 8] = 1u64.to_ne_bytes();

pub struct Caller(Option<IoUring>);

impl Caller {
    /// Makes room for `max_calls` in each [`Self::call`].
    pub fn new(max_calls: usize) -> Self {
        Self(IoUring::new(max_calls as u32).ok())
    }

    /// A write that fails is left at that. If the eventfd is full, its reader is woken anyway.
    pub fn call<'a>(&mut self, eventfds: impl Iterator<Item = BorrowedFd<'a>>) -> io::Result<()> {
        let Some(ring) = &mut self.0 else {
            eventfds.for_each(|eventfd| _ = rustix::io::write(eventfd, &ONE));
            return Ok(());
        };
        for eventfd in eventfds {
            let write = opcode::Write::new(Fd(eventfd.as_raw_fd()), ONE.as_ptr(), 8).build();
            // SAFETY: the bytes are static, and the kernel takes the descriptor before we return.
            unsafe { ring.submission().push(&write) }.map_err(io::Error::other)?;
        }
        if !ring.submission().is_empty() {
            ring.submit()?;
            ring.completion().for_each(drop);
        }
        Ok(())
    }
}
