//! Calls `io_submit` on the blocking thread pool, for the requests that would have to wait in it.
//!
//! They are submitted to the reactor's own context, so they complete there like any other, with no
//! copy. Unlike io_uring's, an aio request belongs to its context and outlives the submitting
//! thread.

use super::sys::{IOCB_CMD_PREAD, io_submit};
use crate::kernel::DEPTH;
use libc::iocb;
use reactor::blocking::{Rerun, Work};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// How many requests are submitted before other files get their turn.
const BATCH: usize = 32;
const RETRY_PERIOD: Duration = Duration::from_millis(10);

pub(super) struct Queue {
    /// Each control block with the context that it is for.
    blocks: Arc<Mutex<VecDeque<(usize, iocb)>>>,
    submitter: Work,
}

impl Queue {
    /// Returns false if the queue is full. It never grows, since a reactor must not allocate.
    pub fn send(&self, context: usize, block: iocb) -> bool {
        let mut blocks = self.blocks.lock().unwrap();
        if blocks.len() == blocks.capacity() {
            return false;
        }
        blocks.push_back((context, block));
        drop(blocks);
        self.submitter.schedule();
        true
    }
}

/// Owns a file's queue. Dropping it waits for a submission that is under way.
pub(super) struct DeferredSubmitter(Arc<Queue>);

fn submit(context: usize, mut block: iocb) {
    // SAFETY: the kernel copies the block. The reactor keeps the context, the file and the buffers
    // until it has the request's completion.
    while unsafe { io_submit(context, 1, &mut &raw mut block) } != 1 {
        if block.aio_nbytes == 0 {
            std::thread::sleep(RETRY_PERIOD);
        }
        // The reactor is waiting for a completion, so submit an empty read in the request's place.
        // The request then looks unfinished, and its retry with blocking calls finds the error.
        (block.aio_lio_opcode, block.aio_nbytes, block.aio_rw_flags) = (IOCB_CMD_PREAD, 0, 0);
        block.aio_offset = 0;
    }
}

impl DeferredSubmitter {
    pub fn new() -> Self {
        let blocks = Arc::new(Mutex::new(VecDeque::with_capacity(DEPTH)));
        let waiting = blocks.clone();
        let submitter = Work::new(move || {
            for _ in 0..BATCH {
                let Some((context, block)) = waiting.lock().unwrap().pop_front() else {
                    return Rerun::No;
                };
                submit(context, block);
            }
            Rerun::Now
        });
        Self(Arc::new(Queue { blocks, submitter }))
    }

    pub fn queue(&self) -> Arc<Queue> {
        self.0.clone()
    }
}

impl Drop for DeferredSubmitter {
    fn drop(&mut self) {
        self.0.submitter.cancel();
    }
}
