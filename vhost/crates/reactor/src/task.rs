//! What code on a reactor sees: pollers, their wakers, and descriptor watches.

use crate::Ticks;
use crate::event_loop::TIMER;
use crate::interrupts::InterruptBatcher;
use crate::timer::Timers;
use rustix::event::epoll;
use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Poll {
    Busy,
    Idle,
    /// Drop the poller.
    Finished,
}

impl Poll {
    #[inline]
    pub fn busy_if(worked: bool) -> Self {
        if worked { Self::Busy } else { Self::Idle }
    }
}

pub trait Poller {
    /// Does a bounded amount of work and never blocks.
    fn poll(&mut self, now: Ticks) -> Poll;

    /// Starts loading memory that the next poll needs, while the pollers before it have their turn.
    /// It is called with the steps 0 to 4, or until it returns false, and there is time between the
    /// steps for their loads to arrive. It is a hint, which a reactor gives only under load.
    fn prefetch(&self, _step: usize) -> bool {
        false
    }

    /// Called straight after an idle poll. Turns notifications on and returns true, or returns
    /// false if work came in meanwhile.
    fn sleep(&mut self) -> bool {
        true
    }

    /// Called before the first poll after a sleep.
    fn wake(&mut self) {}

    /// Whether it works for the other pollers, as a device's queue does. Its time is then their
    /// load.
    fn is_helper(&self) -> bool {
        false
    }
}

/// The part of a reactor that its pollers share with its loop.
pub(crate) struct Local {
    pub epoll: OwnedFd,
    /// Ids of sleeping tasks to wake. Has room for all, so that waking never allocates.
    pub woken: RefCell<Vec<usize>>,
    pub spawned: RefCell<Vec<(Waker, Box<dyn Poller>)>>,
    /// Whether `woken` or `spawned` has entries.
    pub changed: Cell<bool>,
    pub timers: Timers,
    pub interrupts: InterruptBatcher,
    /// How many watches are [checked frequently](Watch::checked_frequently).
    pub frequent_watches: Cell<usize>,
    free_ids: RefCell<Vec<usize>>,
    id_count: Cell<usize>,
}

thread_local! {
    static LOCAL: OnceCell<Rc<Local>> = const { OnceCell::new() };
}

impl Local {
    pub fn install(epoll: OwnedFd) -> io::Result<Rc<Self>> {
        let (timers, flags) = (Timers::new()?, epoll::EventFlags::IN | epoll::EventFlags::ET);
        epoll::add(&epoll, &timers.fd, epoll::EventData::new_u64(TIMER), flags)?;
        let local = Rc::new(Self {
            epoll,
            woken: RefCell::default(),
            spawned: RefCell::default(),
            changed: Cell::new(false),
            timers,
            interrupts: InterruptBatcher::new(),
            frequent_watches: Cell::new(0),
            free_ids: RefCell::default(),
            id_count: Cell::new(0),
        });
        assert!(LOCAL.with(|cell| cell.set(local.clone()).is_ok()), "a thread has one reactor");
        Ok(local)
    }
}

struct Task {
    id: usize,
    asleep: Cell<bool>,
    local: Rc<Local>,
}

impl Drop for Task {
    fn drop(&mut self) {
        self.local.free_ids.borrow_mut().push(self.id);
    }
}

/// Identifies a poller to [`Handle::wake`](crate::Handle::wake), from any thread.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct TaskId(pub(crate) usize);

/// Identifies a poller, and wakes it from the same reactor.
#[derive(Clone)]
pub struct Waker(Rc<Task>);

impl Waker {
    /// Makes the waker for a poller that [`spawn`] will start. Panics off a reactor.
    #[expect(clippy::new_without_default, reason = "it works on a reactor only")]
    pub fn new() -> Self {
        let local = LOCAL.with(|cell| cell.get().expect("called on a reactor").clone());
        let reused = local.free_ids.borrow_mut().pop();
        let id = reused.unwrap_or_else(|| local.id_count.replace(local.id_count.get() + 1));
        local.woken.borrow_mut().reserve(local.id_count.get());
        local.timers.resize(local.id_count.get());
        Self(Rc::new(Task { id, asleep: Cell::new(false), local }))
    }

    #[inline]
    pub fn wake(&self) {
        if self.0.asleep.get() {
            self.wake_sleeper();
        }
    }

    /// Kept out of line, so that each completion inlines only the test in `wake`.
    #[cold]
    #[inline(never)]
    fn wake_sleeper(&self) {
        self.0.asleep.set(false);
        self.0.local.woken.borrow_mut().push(self.0.id);
        self.0.local.changed.set(true);
    }

    /// Wakes the poller at this time. A poller has one timer, so only its earliest deadline counts,
    /// and it must ask again for any later one.
    #[inline]
    pub fn wake_at(&self, deadline: Ticks) {
        self.0.local.timers.set(self.0.id, deadline);
    }

    /// Wakes the poller each time `fd` is signalled. The watch is edge-triggered, so an eventfd
    /// never has to be read.
    pub fn watch<F: AsFd>(&self, fd: F) -> io::Result<Watch<F>> {
        let data = epoll::EventData::new_u64(self.0.id as u64);
        epoll::add(&self.0.local.epoll, &fd, data, epoll::EventFlags::IN | epoll::EventFlags::ET)?;
        Ok(Watch { fd, is_frequent: false, local: self.0.local.clone() })
    }

    pub fn id(&self) -> TaskId {
        TaskId(self.0.id)
    }

    /// Like `watch`, and also when a socket that was full has room again.
    pub fn watch_read_write<F: AsFd>(&self, fd: F) -> io::Result<Watch<F>> {
        let (watch, data) = (self.watch(fd)?, epoll::EventData::new_u64(self.0.id as u64));
        let flags = epoll::EventFlags::IN | epoll::EventFlags::OUT | epoll::EventFlags::ET;
        epoll::modify(&self.0.local.epoll, &watch.fd, data, flags)?;
        Ok(watch)
    }

    #[inline]
    pub(crate) fn local(&self) -> &Local {
        &self.0.local
    }

    pub(crate) fn mark_asleep(&self) {
        self.0.asleep.set(true);
    }
}

/// Owns a watched descriptor. Closing alone would not end a watch that a peer's copy keeps alive.
pub struct Watch<F: AsFd> {
    fd: F,
    is_frequent: bool,
    local: Rc<Local>,
}

impl<F: AsFd> Watch<F> {
    /// Keeps the reactor from slowing its epoll checks. It is for a descriptor, such as an
    /// io_uring, that the kernel updates only when the thread makes a system call.
    pub fn checked_frequently(mut self) -> Self {
        let is_new = !std::mem::replace(&mut self.is_frequent, true);
        self.local.frequent_watches.update(|count| count + usize::from(is_new));
        self
    }

    pub fn fd(&self) -> &F {
        &self.fd
    }
}

impl<F: AsFd> Drop for Watch<F> {
    fn drop(&mut self) {
        self.local.frequent_watches.update(|count| count - usize::from(self.is_frequent));
        let _ = epoll::delete(&self.local.epoll, &self.fd);
    }
}

/// Starts a poller on the calling reactor.
pub fn spawn(waker: &Waker, poller: impl Poller + 'static) {
    let local = &waker.0.local;
    local.spawned.borrow_mut().push((waker.clone(), Box::new(poller)));
    local.changed.set(true);
}
