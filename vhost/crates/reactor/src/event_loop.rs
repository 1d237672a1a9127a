//! A reactor's loop. Each poller is either awake and polled on every turn, or asleep at no cost
//! until its descriptor, its timer or another poller wakes it. With all asleep, the thread blocks.

use crate::idle::{GapPredictor, IdleTimes};
use crate::reactors::{Message, SharedStats};
use crate::task::{Local, Poll, Poller, TaskId, Waker};
use crate::{Ticks, clock};
use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::time::Duration;

/// How often a busy reactor checks its sleeping pollers' descriptors, which costs a system call.
pub(crate) const BUSY_EVENT_PERIOD: Duration = Duration::from_micros(25);
/// The same for a reactor whose last turn found no work.
pub(crate) const IDLE_EVENT_PERIOD: Duration = Duration::from_micros(2);
/// Once those checks have found nothing for this long, a reactor makes them less often.
const QUIET_AFTER: Duration = Duration::from_millis(20);
const SLOW_EVENT_PERIOD: Duration = Duration::from_micros(60);
/// For each step of [`Poller::prefetch`], how many polls before a poller's own it comes.
const PREFETCH_LEADS: [usize; 5] = [6, 5, 4, 3, 2];
/// The epoll key of the mailbox. Tasks' keys are their ids.
pub(crate) const MAILBOX: u64 = u64::MAX;
pub(crate) const TIMER: u64 = u64::MAX - 1;

#[derive(PartialEq)]
pub(crate) enum Woken {
    ByMessage,
    /// For a signal, or for work that io_uring left to this thread.
    ByKernel,
    Otherwise,
}

struct Entry {
    poller: Box<dyn Poller>,
    /// Until then it stays awake even if it is idle.
    awake_until: Ticks,
    /// Whether it has been idle since it last had work.
    is_in_gap: bool,
    /// Whether it has a further step of prefetching to do.
    is_prefetching: bool,
    predictor: GapPredictor,
    last_busy: Ticks,
    /// The loop's `busy_polls` at `last_busy`.
    last_busy_poll: u64,
    last_woken: Ticks,
    /// Its time in polls that found work, since the last report of loads.
    busy_ticks: Ticks,
    waker: Waker,
}

impl Entry {
    /// Notes a poll that found work. It is the loop's `poll`th, and ran from `start` to `end`.
    #[inline]
    fn note_work(&mut self, idle_times: &IdleTimes, poll: u64, start: Ticks, end: Ticks) {
        if std::mem::take(&mut self.is_in_gap) {
            let gap = start.saturating_sub(self.last_busy);
            self.predictor.note(idle_times.is_short(gap, poll - self.last_busy_poll));
        }
        (self.last_busy, self.last_busy_poll) = (end, poll);
        self.busy_ticks += end.saturating_sub(start);
        self.awake_until = end
            + if self.predictor.expects_short_gap() { idle_times.full } else { idle_times.brief };
    }

    /// Puts an idle poller to sleep once `awake_until` has passed, or extends that time. Returns
    /// whether it now sleeps.
    #[inline(never)]
    fn try_sleep(
        &mut self,
        idle_times: &IdleTimes,
        polls: u64,
        has_deadline: bool,
        now: Ticks,
    ) -> bool {
        // A poller with a timer is usually throttled, and gets more work only by asking the limiter
        // again. The predictor cannot foresee that, so it gets the full polling time.
        let full_until = self.last_busy.max(self.last_woken) + idle_times.full;
        if has_deadline && now < full_until {
            self.awake_until = full_until;
            return false;
        }
        let (gap, others) = (now.saturating_sub(self.last_busy), polls - self.last_busy_poll);
        self.awake_until = now + idle_times.full;
        !(self.predictor.expects_short_gap() && idle_times.is_under_load(gap, others))
            && self.poller.sleep()
    }
}

pub(crate) struct EventLoop {
    local: Rc<Local>,
    awake: Vec<Entry>,
    /// Indexed by task id.
    asleep: Vec<Option<Entry>>,
    events: Vec<epoll::Event>,
    idle_times: IdleTimes,
    /// How many polls have found work.
    busy_polls: u64,
    /// Whether several did in the last turn.
    is_loaded: bool,
    /// The time spent in epoll between busy turns, since the last report of loads.
    epoll_ticks: Ticks,
}

impl EventLoop {
    pub fn new(local: Rc<Local>, idle_poll_time: Duration) -> Self {
        let (events, idle_times) = (Vec::with_capacity(256), IdleTimes::new(idle_poll_time));
        Self {
            local,
            awake: Vec::new(),
            asleep: Vec::new(),
            events,
            idle_times,
            busy_polls: 0,
            is_loaded: false,
            epoll_ticks: 0,
        }
    }

    /// Runs until every handle to the reactor is gone.
    pub fn run(mut self, shared: &SharedStats, mailbox: &Receiver<Message>) {
        let fast = [IDLE_EVENT_PERIOD, BUSY_EVENT_PERIOD].map(clock::ticks);
        let slow = [clock::ticks(SLOW_EVENT_PERIOD); 2];
        let (mut periods, quiet_after, mut last_found) = (fast, clock::ticks(QUIET_AFTER), 0);
        let (mut now, mut last_events, mut busy_ticks) = (clock::now(), 0, 0);
        loop {
            let start = now;
            let busy = self.turn(&mut now);
            if busy {
                busy_ticks += now.saturating_sub(start);
                shared.busy_ticks.store(busy_ticks, Relaxed);
            }
            let block = self.is_all_asleep();
            if block || now.wrapping_sub(last_events) >= periods[usize::from(busy)] {
                shared.sleeping.store(block, Relaxed);
                let has_message = self.wait((!block).then_some(Duration::ZERO)) == Woken::ByMessage;
                shared.sleeping.store(false, Relaxed);
                if has_message && !self.handle_messages(mailbox) {
                    return;
                }
                let before = std::mem::replace(&mut now, clock::now());
                if busy && !block && !has_message {
                    // This is load too, since io_uring does its completion work in the call.
                    busy_ticks += now.saturating_sub(before);
                    self.epoll_ticks += now.saturating_sub(before);
                }
                last_events = now;
                // An event that ends a blocking wait does not show that periodic checks pay off.
                if has_message
                    || !block && self.local.changed.get()
                    || self.local.frequent_watches.get() > 0
                {
                    last_found = now;
                }
                periods = if now.wrapping_sub(last_found) < quiet_after { fast } else { slow };
            }
        }
    }

    #[inline]
    pub fn is_all_asleep(&self) -> bool {
        self.awake.is_empty() && !self.local.changed.get()
    }

    pub fn sleepers(&self) -> impl Iterator<Item = &Waker> {
        self.asleep.iter().flatten().map(|entry| &entry.waker)
    }

    fn add_woken_and_spawned(&mut self, now: Ticks) {
        for (waker, poller) in self.local.spawned.take() {
            if waker.id().0 >= self.asleep.len() {
                self.asleep.resize_with(waker.id().0 + 1, || None);
            }
            self.awake.reserve(self.asleep.len());
            self.awake.push(Entry {
                poller,
                awake_until: now + self.idle_times.full,
                is_in_gap: false,
                is_prefetching: false,
                predictor: GapPredictor::NEW,
                last_busy: now,
                last_busy_poll: self.busy_polls,
                last_woken: now,
                busy_ticks: 0,
                waker,
            });
        }
        // A poller's `wake` may wake others, so the list is not borrowed across the call.
        while let Some(id) = { self.local.woken.borrow_mut().pop() } {
            let mut entry = self.asleep[id].take().expect("only sleepers are woken");
            entry.poller.wake();
            (entry.last_woken, entry.awake_until) = (now, now + self.idle_times.brief);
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
            self.add_woken_and_spawned(*now);
        }
        let (mut index, mut busy, busy_before) = (0, false, self.busy_polls);
        while index < self.awake.len() {
            if self.is_loaded {
                self.prefetch_after(index);
            }
            let entry = &mut self.awake[index];
            match entry.poller.poll(*now) {
                Poll::Busy => {
                    busy = true;
                    self.busy_polls += 1;
                    // One reading of the clock both ends this poller's time and starts the next
                    // one's.
                    let start = std::mem::replace(now, clock::now());
                    if self.local.interrupts.flush_if_due(*now) {
                        *now = clock::now();
                    }
                    entry.note_work(&self.idle_times, self.busy_polls, start, *now);
                }
                Poll::Idle if *now < entry.awake_until => entry.is_in_gap = true,
                Poll::Idle => {
                    entry.is_in_gap = true;
                    let id = entry.waker.id().0;
                    let has_deadline = self.local.timers.is_set(id);
                    if entry.try_sleep(&self.idle_times, self.busy_polls, has_deadline, *now) {
                        entry.waker.mark_asleep();
                        self.asleep[id] = Some(self.awake.swap_remove(index));
                        continue;
                    }
                }
                Poll::Finished => {
                    self.awake.swap_remove(index);
                    continue;
                }
            }
            index += 1;
        }
        self.is_loaded = self.busy_polls > busy_before + 1;
        if self.local.interrupts.end_turn() || !busy {
            *now = clock::now();
        }
        busy
    }

    /// Has the pollers that follow the one at `index` each take their next step of prefetching.
    /// With one request in each of many queues, that overlaps the cache misses of several.
    #[inline]
    fn prefetch_after(&mut self, index: usize) {
        let count = self.awake.len();
        if count <= PREFETCH_LEADS[0] {
            return;
        }
        for (step, lead) in PREFETCH_LEADS.into_iter().enumerate() {
            let ahead = index + lead;
            let entry = &mut self.awake[if ahead < count { ahead } else { ahead - count }];
            if step == 0 || entry.is_prefetching {
                entry.is_prefetching = entry.poller.prefetch(step);
            }
        }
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
        let mut has_message = false;
        for key in self.events.iter().map(|event| event.data.u64()) {
            has_message |= key == MAILBOX;
            self.wake(key as usize);
        }
        self.events.clear();
        if has_message { Woken::ByMessage } else { Woken::Otherwise }
    }

    /// An awake poller needs no wake: it is polled again before it can sleep.
    fn wake(&self, id: usize) {
        if let Some(Some(entry)) = self.asleep.get(id) {
            entry.waker.wake();
        }
    }

    /// Each poller's time since the last call, with that of the helpers shared out among the rest.
    fn take_loads(&mut self) -> Vec<(TaskId, Ticks)> {
        let (mut loads, mut helper_ticks) = (Vec::new(), std::mem::take(&mut self.epoll_ticks));
        for entry in self.awake.iter_mut().chain(self.asleep.iter_mut().flatten()) {
            match std::mem::take(&mut entry.busy_ticks) {
                0 => {}
                ticks if entry.poller.is_helper() => helper_ticks += ticks,
                ticks => loads.push((entry.waker.id(), ticks)),
            }
        }
        let own: Ticks = loads.iter().map(|&(_, ticks)| ticks).sum();
        for (_, ticks) in &mut loads {
            *ticks += (u128::from(helper_ticks) * u128::from(*ticks) / u128::from(own)) as Ticks;
        }
        loads
    }

    /// Returns false when the reactor is to end.
    fn handle_messages(&mut self, mailbox: &Receiver<Message>) -> bool {
        for message in mailbox.try_iter() {
            match message {
                Message::Job(job) => job(),
                Message::Wake(task) => self.wake(task.0),
                Message::TakeLoads(reply) => drop(reply.send(self.take_loads())),
                Message::End => return false,
            }
        }
        true
    }
}
