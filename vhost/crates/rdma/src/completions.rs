//! A completion queue, with a descriptor to sleep on.

use crate::sys::{self, BATCH, Handle, check_handle, check_status};
use crate::{Error, ProtectionDomain, cannot};
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::Arc;

#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct WorkCompletion {
    pub tag: u64,
    status: u32,
    /// The length of the message, for a receive.
    pub len_bytes: u32,
    /// See [`QueuePair::number`](crate::QueuePair::number).
    pub pair: u32,
}

impl WorkCompletion {
    #[inline]
    pub fn is_success(&self) -> bool {
        self.status == 0
    }

    /// Whether the request failed only because its queue pair had been closed.
    pub fn is_flushed(&self) -> bool {
        const WR_FLUSH_ERR: u32 = 5;
        self.status == WR_FLUSH_ERR
    }

    pub fn status_text(&self) -> String {
        // SAFETY: only a loaded library makes a failed completion, and it gives a static string.
        let text = || unsafe { CStr::from_ptr(sys::shim_rdma_status_text(self.status)) };
        if self.is_success() { "success".into() } else { text().to_string_lossy().into_owned() }
    }
}

/// Room for the results of one poll.
pub type Batch = [WorkCompletion; BATCH];

/// A completion queue must have room for all the work requests of its queue pairs, because an
/// overrun breaks them all.
pub struct CompletionQueue {
    pub(crate) handle: Handle,
    pub(crate) domain: Arc<ProtectionDomain>,
    fd: RawFd,
}

impl CompletionQueue {
    /// Queues with different `vector`s get different interrupts, as far as the device has them.
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        entries: u32,
        vector: u32,
    ) -> Result<Arc<Self>, Error> {
        let (device, mut fd) = (domain.device.0, -1);
        // SAFETY: the domain keeps the device open.
        let handle =
            check_handle(unsafe { sys::shim_rdma_cq_new(device, entries as i32, vector, &mut fd) })
                .map_err(cannot("make a completion queue"))?;
        Ok(Arc::new(Self { handle, domain: domain.clone(), fd }))
    }

    #[inline]
    pub fn poll<'a>(&self, batch: &'a mut Batch) -> io::Result<&'a [WorkCompletion]> {
        // SAFETY: the queue is alive.
        let count = check_status(unsafe { sys::shim_rdma_cq_poll(self.handle, batch) })?;
        Ok(&batch[..count])
    }

    /// Makes the next completion signal the descriptor. Poll once more before sleeping.
    pub fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue is alive.
        check_status(unsafe { sys::shim_rdma_cq_arm(self.handle) }).map(drop)
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the queue's channel keeps it open.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: each queue pair holds a reference, so none is left. Each event was acknowledged
        // as it was read.
        unsafe { sys::shim_rdma_cq_free(self.handle) }
    }
}
