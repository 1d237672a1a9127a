//! The dirty log of a live migration: one bit for each page of guest memory that we write.
//!
//! We set a bit after writing its page, and the front end clears it before copying the page. So
//! each page is copied at least once after its last change.
//!
//! While logging is on, requests are returned to the guest in the order they were fetched. The
//! in-flight region does not migrate, so after a crash the ring alone must show which are done.

use crate::memory::GuestSegment;
use crate::{Chain, GuestMemory};
use dma::{Mapping, SegmentMut};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

const PAGE_SHIFT: u32 = 12;

pub(crate) struct DirtyLog {
    bits: Arc<Mapping>,
    memory: Arc<GuestMemory>,
    /// The requests in flight, oldest first. Allocating is acceptable here, since it happens only
    /// during a migration.
    requests: VecDeque<Request>,
    size: usize,
}

struct Request {
    head: u16,
    writable: Vec<GuestSegment>,
    /// `None` until the request has finished.
    written_bytes: Option<u32>,
}

impl DirtyLog {
    /// `None` if the log is misaligned.
    pub fn new(bits: Arc<Mapping>, memory: Arc<GuestMemory>, size: u16) -> Option<Self> {
        let (requests, size) = (VecDeque::new(), size.into());
        bits.as_ptr().addr().is_multiple_of(8).then_some(Self { bits, memory, requests, size })
    }

    #[cold]
    pub fn fetched(&mut self, chain: &Chain<'_>) {
        // SAFETY: the segments are in `self.memory`, and only their addresses are used.
        let writable = chain.writable.segments().iter().map(|it| unsafe { it.detach() }).collect();
        self.requests.push_back(Request { head: chain.head, writable, written_bytes: None });
    }

    /// Forgets a request until it is fetched again, so that later ones do not wait for it. It must
    /// not have written to guest memory.
    pub fn mark_held(&mut self, head: u16) {
        let is_it = |it: &Request| it.head == head && it.written_bytes.is_none();
        let place = self.requests.iter().position(is_it).expect("it was fetched");
        self.requests.remove(place);
    }

    /// Marks a finished request's writable buffers as dirty. All of them are marked, since a failed
    /// request may have written to any.
    pub fn finished(&mut self, head: u16, written_bytes: u32) {
        let is_it = |it: &&mut Request| it.head == head && it.written_bytes.is_none();
        let request = self.requests.iter_mut().find(is_it).expect("it was fetched");
        request.written_bytes = Some(written_bytes);
        let mut buffers = std::mem::take(&mut request.writable);
        // Overlaps are skipped, or a chain that repeats one huge buffer could stall the reactor.
        buffers.sort_unstable_by_key(|buffer| buffer.as_ptr());
        let mut marked_to = 0usize;
        for buffer in buffers {
            let start = buffer.as_ptr().addr();
            let (_, rest) = buffer.split_at(marked_to.saturating_sub(start).min(buffer.len()));
            if !rest.is_empty() {
                self.mark(rest);
                marked_to = start + buffer.len();
            }
        }
    }

    /// The head and written length of the oldest request, if that has finished.
    pub fn next_due(&mut self) -> Option<(u16, u32)> {
        // More requests than the ring holds means that the guest offered a head twice. Order is
        // then given up, so that the list stays bounded.
        let looked_at = if self.requests.len() > self.size { self.requests.len() } else { 1 };
        let index =
            self.requests.iter().take(looked_at).position(|it| it.written_bytes.is_some())?;
        self.requests.remove(index).and_then(|it| Some((it.head, it.written_bytes?)))
    }

    /// Marks the pages of a segment as dirty. Pages beyond the end of the log are skipped: the
    /// front end has made the log too small.
    #[cold]
    pub fn mark(&self, written: SegmentMut<'_>) {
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
