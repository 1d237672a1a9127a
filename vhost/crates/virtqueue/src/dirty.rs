//! The dirty log of a live migration: one bit for each page of guest memory that we write.
//!
//! A bit is set after its page is written. The front end clears it before it copies the page, so
//! it copies each page at least once after its last change.

use crate::{Chain, GuestMemory};
use dma::{Mapping, Segment};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

const PAGE_SHIFT: u32 = 12;

pub(crate) struct DirtyLog {
    bits: Arc<Mapping>,
    memory: Arc<GuestMemory>,
    /// By head: the writable buffers of each request that is out. Only a migration allocates them.
    buffers: Vec<Vec<Segment>>,
}

impl DirtyLog {
    /// `None` if the log is misaligned.
    pub fn new(bits: Arc<Mapping>, memory: Arc<GuestMemory>, size: u16) -> Option<Self> {
        let buffers = vec![Vec::new(); size.into()];
        bits.as_ptr().addr().is_multiple_of(8).then_some(Self { bits, memory, buffers })
    }

    #[cold]
    pub fn fetched(&mut self, chain: &Chain<'_>) {
        // A guest that offers one head twice only adds to what is logged, up to a bound.
        let buffers = &mut self.buffers[usize::from(chain.head)];
        if buffers.len() < crate::MAX_CHAIN {
            buffers.extend(chain.writable.segments());
        }
    }

    /// All of the buffers count, since a request that failed may have written to any.
    #[cold]
    pub fn used(&mut self, head: u16) {
        std::mem::take(&mut self.buffers[usize::from(head)])
            .into_iter()
            .for_each(|it| self.mark(it));
    }

    /// Pages beyond the log are the front end's mistake, and are left out.
    #[cold]
    pub fn mark(&self, written: Segment) {
        let Some(start) = self.memory.guest_address(written) else { return };
        let (first, last) =
            (start.0 >> PAGE_SHIFT, (start.0 + written.len() as u64 - 1) >> PAGE_SHIFT);
        for index in first / 64..(last / 64 + 1).min(self.bits.len_bytes() as u64 / 8) {
            let (low, high) = (first.max(index * 64) % 64, last.min(index * 64 + 63) % 64);
            // SAFETY: the word is within the mapping, which is aligned.
            let word = unsafe {
                AtomicU64::from_ptr(self.bits.as_ptr().cast::<u64>().add(index as usize))
            };
            // Pairs with the front end's exchange, after which it reads the page.
            word.fetch_or((u64::MAX << low & u64::MAX >> (63 - high)).to_le(), Ordering::SeqCst);
        }
    }
}
