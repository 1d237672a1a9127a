//! A reactor's loop. Each poller is either awake and polled on every turn, or asleep and free.

use crate::pool::{Mail, Shared};
use crate::task::{Local, Poll, Poller, Waker};
use crate::{Ticks, clock};
use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::time::Duration;

/// How long a poller stays awake without work. It covers the gap between a guest's completion
/// and its next request, which would otherwise cost that guest a VM exit.
pub const LINGER: Duration = Duration::from_micros(100);
/// How often a busy reactor looks at its sleepers' descriptors, which costs a system call.
pub(crate) const BUSY_EVENT_PERIOD: Duration = Duration::from_micros(25);
/// The same for a reactor whose last turn found no work.
pub(crate) const IDLE_EVENT_PERIOD: Duration = Duration::from_micros(2);
/// The epoll key of the mailbox. Tasks' keys are their ids.
pub(crate) const MAILBOX: u64 = u64::MAX;
pub(crate) const TIMER: u64 = u64::MAX - 1;

#[derive(PartialEq)]
pub(crate) enum Woken {
    ByMail,
    /// For a signal, or for work that io_uring left to this thread.
    ByKernel,
    Otherwise,
}

struct Entry {
    poller: Box<dyn Poller>,
    last_busy: Ticks,
    waker: Waker,
}

pub(crate) struct EventLoop {
    local: Rc<Local>,
    awake: Vec<Entry>,
    /// Indexed by task id.
    asleep: Vec<Option<Entry>>,
    events: Vec<epoll::Event>,
    linger: Ticks,
}

impl EventLoop {
    pub fn new(local: Rc<Local>, linger: Duration) -> Self {
        let (events, linger) = (Vec::with_capacity(256), clock::ticks(linger));
        Self { local, awake: Vec::new(), asleep: Vec::new(), events, linger }
    }

    /// Runs until every handle to the reactor is gone.
    pub fn run(mut self, shared: &Shared, mailbox: &Receiver<Mail>) {
        let periods = [IDLE_EVENT_PERIOD, BUSY_EVENT_PERIOD].map(clock::ticks);
        let (mut now, mut last_events, mut busy_ticks) = (clock::now(), 0, 0);
        loop {
            let start = now;
            let busy = self.turn(&mut now);
            if busy {
                busy_ticks += now.saturating_sub(start);
                shared.busy_ticks.store(busy_ticks, Relaxed);
            }
            let block = self.all_sleep();
            if block || now.wrapping_sub(last_events) >= periods[usize::from(busy)] {
                shared.sleeping.store(block, Relaxed);
                let has_mail = self.wait((!block).then_some(Duration::ZERO)) == Woken::ByMail;
                shared.sleeping.store(false, Relaxed);
                if has_mail && !self.read_mail(mailbox) {
                    return;
                }
                now = clock::now();
                last_events = now;
            }
        }
    }

    #[inline]
    pub fn all_sleep(&self) -> bool {
        self.awake.is_empty() && !self.local.changed.get()
    }

    pub fn sleepers(&self) -> impl Iterator<Item = &Waker> {
        self.asleep.iter().flatten().map(|entry| &entry.waker)
    }

    fn admit(&mut self, now: Ticks) {
        for (waker, poller) in self.local.spawned.take() {
            if waker.id().0 >= self.asleep.len() {
                self.asleep.resize_with(waker.id().0 + 1, || None);
            }
            self.awake.reserve(self.asleep.len());
            self.awake.push(Entry { poller, last_busy: now, waker });
        }
        // A poller's `wake` may wake others, so the list is not borrowed across the call.
        while let Some(id) = { self.local.woken.borrow_mut().pop() } {
            let mut entry = self.asleep[id].take().expect("only sleepers are woken");
            entry.poller.wake();
            entry.last_busy = now;
            self.awake.push(entry);
        }
    }

    /// Polls each awake poller once. Returns whether any had work.
    #[inline]
    pub fn turn(&mut self, now: &mut Ticks) -> bool {
        if self.local.timers.is_due(*now) {
            self.local.timers.expire(*now, |id| self.wake(id));
        }
        if self.local.changed.replace(false) {
            self.admit(*now);
        }
        let (mut index, mut busy) = (0, false);
        while let Some(entry) = self.awake.get_mut(index) {
            match entry.poller.poll(*now) {
                Poll::Busy => {
                    busy = true;
                    *now = clock::now();
                    entry.last_busy = *now;
                }
                Poll::Idle if now.wrapping_sub(entry.last_busy) < self.linger => {}
                Poll::Idle if !entry.poller.sleep() => entry.last_busy = *now,
                Poll::Idle => {
                    let entry = self.awake.swap_remove(index);
                    entry.waker.mark_asleep();
                    let id = entry.waker.id().0;
                    self.asleep[id] = Some(entry);
                    continue;
                }
                Poll::Finished => {
                    self.awake.swap_remove(index);
                    continue;
                }
            }
            index += 1;
        }
        if !busy {
            *now = clock::now();
        }
        busy
    }

    /// Wakes the pollers whose descriptors fired.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Woken {
        if timeout != Some(Duration::ZERO) {
            self.local.timers.arm();
        }
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        match epoll::wait(&self.local.epoll, spare_capacity(&mut self.events), timeout.as_ref()) {
            Ok(_) => {}
            Err(rustix::io::Errno::INTR) => return Woken::ByKernel,
            Err(error) => panic!("epoll_wait on a reactor's own descriptor failed: {error}"),
        }
        let mut has_mail = false;
        for key in self.events.iter().map(|event| event.data.u64()) {
            has_mail |= key == MAILBOX;
            self.wake(key as usize);
        }
        self.events.clear();
        if has_mail { Woken::ByMail } else { Woken::Otherwise }
    }

    /// An awake poller needs no wake: it is polled again before it can sleep.
    fn wake(&self, id: usize) {
        if let Some(Some(entry)) = self.asleep.get(id) {
            entry.waker.wake();
        }
    }

    /// Returns false when the reactor is to end.
    fn read_mail(&self, mailbox: &Receiver<Mail>) -> bool {
        for mail in mailbox.try_iter() {
            match mail {
                Mail::Job(job) => job(),
                Mail::Wake(task) => self.wake(task.0),
                Mail::End => return false,
            }
        }
        true
    }
}
