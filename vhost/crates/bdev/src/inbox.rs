//! Where completed requests go: to their channel's inbox, through any counters on the way.
//!
//! An inbox stays on one reactor, and lives for as long as any request points at it.

use crate::{Io, IoList};
use reactor::Waker;
use std::cell::Cell;
use std::rc::Rc;

pub(crate) struct Inbox {
    done: Cell<IoList>,
    /// For a counter, where it passes requests on to. Null for a channel's inbox.
    upstream: *const Inbox,
    /// For a counter, how many requests have yet to pass.
    expected: Cell<usize>,
    /// For a counter, whether the last of them is to wake its owner.
    watched: Cell<bool>,
    pub waker: Waker,
}

impl Inbox {
    pub fn new(waker: &Waker) -> Self {
        Self::before(std::ptr::null(), waker)
    }

    fn before(upstream: *const Self, waker: &Waker) -> Self {
        let (done, expected, watched) = Default::default();
        Self { done, upstream, expected, watched, waker: waker.clone() }
    }

    #[inline]
    pub fn deliver(&self, io: Io) {
        let mut list = IoList::default();
        list.push(io);
        self.deliver_all(list, 1);
    }

    #[inline]
    pub fn deliver_all(&self, list: IoList, count: usize) {
        let mut inbox = self;
        // SAFETY: the request came from upstream, which is kept alive while it has requests out.
        while let Some(upstream) = unsafe { inbox.upstream.as_ref() } {
            inbox.expected.set(inbox.expected.get() - count);
            if inbox.expected.get() == 0 && inbox.watched.get() {
                inbox.waker.wake();
            }
            inbox = upstream;
        }
        // SAFETY: the inbox is on one thread, and no other access to the cell overlaps this one.
        unsafe { &mut *inbox.done.as_ptr() }.append(list);
        inbox.waker.wake();
    }

    #[inline]
    pub fn take(&self) -> IoList {
        self.done.take()
    }

    /// Shows the completed requests to `look`, and keeps them.
    pub fn peek(&self, look: impl FnOnce(&IoList)) {
        let done = self.done.take();
        look(&done);
        self.done.set(done);
    }
}

/// Counts requests from one sender until they complete. With it, a queue that passes requests on
/// can tell when they are done, without getting them back.
pub struct CompletionCounter(Rc<Inbox>);

impl CompletionCounter {
    /// A counter for requests from the sender of `io`.
    pub fn new(io: &Io, waker: &Waker) -> Self {
        Self(Rc::new(Inbox::before(io.inbox(), waker)))
    }

    /// Counts a request, unless it is from another sender.
    #[inline]
    pub fn attach(&self, io: &mut Io) -> bool {
        let fits = io.inbox() == self.0.upstream;
        if fits {
            io.set_inbox(Rc::as_ptr(&self.0));
            self.0.expected.set(self.0.expected.get() + 1);
        }
        fits
    }

    /// Counts and removes the requests at the front of a batch for which `map` gives a new offset.
    #[inline]
    pub fn attach_mapped(&self, batch: &mut IoList, map: impl Fn(&Io) -> Option<u64>) -> IoList {
        let (upstream, own, mut count) = (self.0.upstream, Rc::as_ptr(&self.0), 0);
        let mapped = batch.split_while(|io| {
            let Some(offset_bytes) = map(io).filter(|_| io.inbox() == upstream) else {
                return false;
            };
            io.set_offset_bytes(offset_bytes);
            io.set_inbox(own);
            count += 1;
            true
        });
        self.0.expected.set(self.0.expected.get() + count);
        mapped
    }

    pub fn is_idle(&self) -> bool {
        self.0.expected.get() == 0
    }

    /// Has the last completion wake the counter's owner.
    pub fn watch(&self) {
        self.0.watched.set(true);
    }
}

impl Drop for CompletionCounter {
    fn drop(&mut self) {
        if !self.is_idle() {
            // Those requests point at it.
            std::mem::forget(self.0.clone());
            assert!(std::thread::panicking(), "a counter was dropped with requests out");
        }
    }
}
