//! Lists of requests. They are linked through the requests themselves, so they never allocate and
//! are never full.

use super::{Io, Slot, Status};
use reactor::Ticks;
use std::mem::{self, ManuallyDrop};
use std::ptr::{self, NonNull};

/// A first-in, first-out list of requests.
pub struct IoList {
    head: Option<NonNull<Slot>>,
    /// The last request. It is meaningless while the list is empty.
    tail: *mut Slot,
}

impl Default for IoList {
    #[inline]
    fn default() -> Self {
        Self { head: None, tail: ptr::null_mut() }
    }
}

impl IoList {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head.is_none()
    }

    #[inline]
    pub fn push(&mut self, mut io: Io) {
        io.slot_mut().next = None;
        let slot = io.leak();
        self.append(Self { head: Some(slot), tail: slot.as_ptr() });
    }

    #[inline]
    pub fn append(&mut self, other: Self) {
        let other = ManuallyDrop::new(other);
        if other.is_empty() {
            return;
        }
        match self.head {
            // SAFETY: the list owns its slots, and the tail is current while there is a head.
            Some(_) => unsafe { (*self.tail).next = other.head },
            None => self.head = other.head,
        }
        self.tail = other.tail;
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Io> {
        let io = Io(self.head?);
        self.head = io.slot().next;
        Some(io)
    }

    #[inline]
    pub fn drain(&mut self) -> Self {
        mem::take(self)
    }

    /// Removes the requests at the front for which `accept` is true, without relinking them.
    #[inline]
    pub(crate) fn split_while(&mut self, mut accept: impl FnMut(&mut Io) -> bool) -> Self {
        let (head, mut tail) = (self.head, None);
        while let Some(slot) = self.head {
            // The list still owns the request, so this handle must not be dropped.
            let mut io = ManuallyDrop::new(Io(slot));
            if !accept(&mut io) {
                break;
            }
            (self.head, tail) = (io.slot().next, Some(slot));
        }
        let Some(mut last) = tail else { return Self::default() };
        // SAFETY: the slot is in the part that has just left this list.
        unsafe { last.as_mut().next = None };
        Self { head, tail: last.as_ptr() }
    }

    /// Completes every request with its own status, which is `Ok` unless it was set. Adjacent
    /// requests from one channel are delivered together.
    #[inline]
    pub fn complete_all(mut self) {
        while let Some(head) = self.head {
            // SAFETY: the list owns its slots.
            let (inbox, mut count) = (unsafe { head.as_ref().inbox }, 0);
            let run = self.split_while(|io| {
                count += usize::from(io.inbox() == inbox);
                io.inbox() == inbox
            });
            // SAFETY: as in `Io::complete`.
            unsafe { inbox.as_ref() }.expect("it came through a channel").deliver_all(run, count);
        }
    }

    #[inline]
    pub fn inspect_all(&self, mut look: impl FnMut(&Io)) {
        let mut next = self.head;
        while let Some(slot) = next {
            // The list still owns the request, so this handle must not be dropped.
            let io = ManuallyDrop::new(Io(slot));
            look(&io);
            next = io.slot().next;
        }
    }

    /// When the oldest request was submitted.
    pub fn first_started(&self) -> Option<Ticks> {
        // SAFETY: the list owns its slots.
        self.head.map(|head| unsafe { head.as_ref().started })
    }
}

impl Iterator for IoList {
    type Item = Io;

    #[inline]
    fn next(&mut self) -> Option<Io> {
        self.pop()
    }
}

impl Drop for IoList {
    #[inline]
    fn drop(&mut self) {
        drop(self.pop());
    }
}

/// A list that can be sent to another thread. That thread can read the requests and set their
/// status, but cannot complete them.
#[derive(Default)]
pub struct SendList(IoList);

// SAFETY: the only part of a request that is bound to a thread is its inbox, and this type gives no
// access to that.
unsafe impl Send for SendList {}

impl SendList {
    pub fn push(&mut self, io: Io) {
        self.0.push(io);
    }

    pub fn append(&mut self, other: Self) {
        self.0.append(other.0);
    }

    /// Works on each request and records the result.
    pub fn execute(&mut self, mut work: impl FnMut(&Io) -> Status) {
        for mut io in self.0.drain() {
            io.set_status(work(&io));
            self.0.push(io);
        }
    }

    /// # Safety
    /// The requests must be back on the thread that packed them.
    pub unsafe fn unpack(self) -> IoList {
        self.0
    }
}
