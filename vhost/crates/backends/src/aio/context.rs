//! The kernel's aio contexts. The files on a reactor share them, because each one counts in full
//! against the host's `fs.aio-max-nr`, and so that one system call submits for all of those files.
//!
//! A file has a few of its context's slots to itself and borrows the rest, so files whose requests
//! are stuck cannot stop another.

use super::sys::{Event, io_destroy, io_getevents, io_setup, io_submit};
use crate::kernel::DEPTH;
use libc::{c_int, c_long, iocb, timespec};
use reactor::{EventFd, Poll, Poller, Ticks, Waker, Watch};
use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::rc::{Rc, Weak};

/// How many requests a context holds. It lets a file that is alone reach `DEPTH`.
const SLOTS: usize = 2 * DEPTH;
/// The slots that each file has to itself.
const OWN_SLOTS: usize = 2;
/// A request's `aio_data` has the number of its file in the top byte, which no address uses.
const FILE_SHIFT: u32 = 56;
const MAX_FILES: usize = 1 << (u64::BITS - FILE_SHIFT);

thread_local! {
    /// This reactor's contexts. Each is owned by its poller.
    static CONTEXTS: RefCell<Vec<Weak<RefCell<Context>>>> = RefCell::default();
}

/// A request that the kernel has completed or refused.
#[derive(Clone, Copy)]
pub(super) struct Completion {
    /// The `aio_data` that it was submitted with.
    pub token: u64,
    /// Its byte count, or a negated errno.
    pub result: i64,
}

/// Where a file's completions wait for its poller.
struct Inbox {
    completions: Vec<Completion>,
    waker: Waker,
}

struct Context {
    id: usize,
    eventfd: Watch<EventFd>,
    waker: Waker,
    /// Indexed by the file's number.
    inboxes: Vec<Option<Inbox>>,
    file_count: usize,
    /// The slots that no file owns or has borrowed.
    spare_slots: usize,
    /// The requests of all files that are prepared, deferred or in the kernel.
    unfinished: usize,
    prepared: Vec<iocb>,
    pointers: Vec<*mut iocb>,
    events: Vec<Event>,
    /// A reactor keeps its first context while it has no files, since many come and go at once.
    is_permanent: bool,
}

impl Context {
    fn start(is_permanent: bool) -> io::Result<Rc<RefCell<Self>>> {
        let (waker, mut id) = (Waker::new(), 0);
        let eventfd = waker.watch(EventFd::new()?)?;
        // SAFETY: the pointer is to a zeroed context, as the call requires.
        let status = unsafe { io_setup(SLOTS as c_int, &mut id) };
        if status < 0 {
            return Err(io::Error::from_raw_os_error(-status));
        }
        let context = Rc::new(RefCell::new(Self {
            id,
            eventfd,
            waker: waker.clone(),
            inboxes: (0..MAX_FILES).map(|_| None).collect(),
            file_count: 0,
            spare_slots: SLOTS,
            unfinished: 0,
            prepared: Vec::with_capacity(SLOTS),
            pointers: Vec::with_capacity(SLOTS),
            events: vec![Event::default(); SLOTS],
            is_permanent,
        }));
        reactor::spawn(&waker, ContextPoller(context.clone()));
        Ok(context)
    }

    fn has_room_for_a_file(&self) -> bool {
        self.file_count < MAX_FILES && self.spare_slots >= OWN_SLOTS
    }

    #[inline]
    fn deliver(&mut self, data: u64, result: i64) {
        let inbox = self.inboxes[(data >> FILE_SHIFT) as usize].as_mut();
        let inbox = inbox.expect("an inbox outlives its file's requests");
        inbox.completions.push(Completion { token: data & ((1 << FILE_SHIFT) - 1), result });
        inbox.waker.wake();
        self.unfinished -= 1;
    }

    fn submit(&mut self) {
        self.pointers.clear();
        self.pointers.extend(self.prepared.iter_mut().map(std::ptr::from_mut));
        let mut done = 0;
        while done < self.pointers.len() {
            let rest = &mut self.pointers[done..];
            // SAFETY: the kernel copies the blocks; the buffers and the files outlive the requests.
            let taken = unsafe { io_submit(self.id, rest.len() as c_long, rest.as_mut_ptr()) };
            if taken <= 0 {
                // The error is about the first block.
                self.deliver(self.prepared[done].aio_data, taken.min(-1).into());
            }
            done += taken.max(1) as usize;
        }
        self.prepared.clear();
    }

    /// Returns whether any request had completed.
    fn reap(&mut self) -> bool {
        let mut no_wait = timespec { tv_sec: 0, tv_nsec: 0 };
        let events = self.events.as_mut_ptr();
        // SAFETY: `events` has room for SLOTS entries.
        let count = unsafe { io_getevents(self.id, 0, SLOTS as c_long, events, &mut no_wait) };
        for index in 0..count.max(0) as usize {
            let Event { data, result, .. } = self.events[index];
            self.deliver(data, result);
        }
        count > 0
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let id = self.id;
        // SAFETY: the context is ours and is not used again.
        let destroy = move || _ = unsafe { io_destroy(id) };
        // It takes tens of milliseconds, for which a reactor must not block.
        reactor::blocking::spawn(destroy);
    }
}

struct ContextPoller(Rc<RefCell<Context>>);

impl Poller for ContextPoller {
    fn poll(&mut self, _now: Ticks) -> Poll {
        let mut context = self.0.borrow_mut();
        if context.unfinished == 0 {
            let is_needed = context.file_count > 0 || context.is_permanent;
            return if is_needed { Poll::Idle } else { Poll::Finished };
        }
        let has_submitted = !context.prepared.is_empty();
        context.submit();
        Poll::busy_if(context.reap() || has_submitted)
    }

    fn is_helper(&self) -> bool {
        true
    }
}

/// One file's share of a context.
pub(super) struct Share {
    context: Rc<RefCell<Context>>,
    number: usize,
    /// The slots that the file's requests take.
    used_slots: usize,
    /// The empty list that is swapped for the inbox's.
    completions: Vec<Completion>,
}

impl Share {
    /// Joins one of the calling reactor's contexts, or starts another. `waker` is woken when a
    /// request has completed.
    pub fn new(waker: &Waker) -> io::Result<Self> {
        let context = CONTEXTS.with_borrow_mut(|contexts| {
            contexts.retain(|it| it.strong_count() > 0);
            let mut all = contexts.iter().filter_map(Weak::upgrade);
            match all.find(|it| it.borrow().has_room_for_a_file()) {
                Some(found) => Ok(found),
                None => Context::start(contexts.is_empty())
                    .inspect(|it| contexts.push(Rc::downgrade(it))),
            }
        })?;
        let mut joined = context.borrow_mut();
        let number = joined.inboxes.iter().position(Option::is_none).expect("it has room");
        joined.inboxes[number] =
            Some(Inbox { completions: Vec::with_capacity(DEPTH), waker: waker.clone() });
        joined.file_count += 1;
        joined.spare_slots -= OWN_SLOTS;
        drop(joined);
        Ok(Self { context, number, used_slots: 0, completions: Vec::with_capacity(DEPTH) })
    }

    /// A file borrows only while it leaves more than it has, so one alone takes half at most. A
    /// file without room has requests in flight, whose completions will wake it.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.used_slots < OWN_SLOTS + self.context.borrow().spare_slots
    }

    /// Has the context submit a request in its next poll. The file must have room.
    #[inline]
    pub fn submit(&mut self, mut block: iocb) {
        let mut context = self.context.borrow_mut();
        self.address(&context, &mut block);
        context.spare_slots -= usize::from(self.used_slots >= OWN_SLOTS);
        self.used_slots += 1;
        context.unfinished += 1;
        context.prepared.push(block);
        context.waker.wake();
    }

    /// Makes the request's completion come back to this file, and wake the context if it has
    /// `IOCB_FLAG_RESFD`.
    #[inline]
    fn address(&self, context: &Context, block: &mut iocb) {
        block.aio_data |= (self.number as u64) << FILE_SHIFT;
        block.aio_resfd = context.eventfd.fd().as_fd().as_raw_fd() as u32;
    }

    /// Passes on each completion and frees its slot, unless `finish` has used
    /// [`resubmit_elsewhere`](Self::resubmit_elsewhere) and returns false.
    #[inline]
    pub fn complete(&mut self, mut finish: impl FnMut(&Self, Completion) -> bool) {
        let mut context = self.context.borrow_mut();
        let inbox = context.inboxes[self.number].as_mut().expect("it is there until drop");
        if inbox.completions.is_empty() {
            return;
        }
        std::mem::swap(&mut inbox.completions, &mut self.completions);
        drop(context);
        let freed = self.completions.iter().filter(|&&it| finish(self, it)).count();
        self.completions.clear();
        let borrowed = self.used_slots.saturating_sub(OWN_SLOTS);
        self.used_slots -= freed;
        self.context.borrow_mut().spare_slots += borrowed.min(freed);
    }

    /// Offers `send` a request that has a slot already, with the context to which another thread
    /// is to submit it. Returns whether `send` took it.
    pub fn resubmit_elsewhere(&self, mut block: iocb, send: impl Fn(usize, iocb) -> bool) -> bool {
        let mut context = self.context.borrow_mut();
        self.address(&context, &mut block);
        let is_taken = send(context.id, block);
        context.unfinished += usize::from(is_taken);
        is_taken
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        // A queue is closed only when it is idle, unless its whole reactor ends.
        if self.used_slots == 0 {
            let mut context = self.context.borrow_mut();
            context.inboxes[self.number] = None;
            context.file_count -= 1;
            context.spare_slots += OWN_SLOTS;
            context.waker.wake();
        }
    }
}
