//! A unit's state, and the barrier that fencing and COMPARE AND WRITE rest on.
//!
//! Reads and writes never come here: each queue keeps a copy of what it may do. So closing the
//! gate means telling every queue, and waiting until each has seen it and has nothing of the
//! unit's in flight. The lock is never held across a wait for I/O, as reactors take it.

use reactor::{Handle, TaskId};
use scsi::{Failure, Reply};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

/// The slot of a request, and how its command ended.
type Answer = (usize, Result<Reply, Failure>);

/// The way to a request queue from other threads. It has cache lines of its own.
#[repr(align(128))]
pub struct Tie {
    news: AtomicBool,
    answers: Mutex<Vec<Answer>>,
    reactor: Handle,
    task: TaskId,
}

impl Tie {
    pub fn new(reactor: Handle, task: TaskId) -> Arc<Self> {
        Arc::new(Self { news: true.into(), answers: Mutex::default(), reactor, task })
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.news.load(Ordering::Relaxed)
    }

    pub fn take_news(&self) -> bool {
        // Pairs with `tell`.
        self.news.swap(false, Ordering::Acquire)
    }

    pub fn take_answers(&self) -> Vec<Answer> {
        std::mem::take(&mut self.answers.lock().unwrap())
    }

    pub fn answer(&self, answer: Answer) {
        self.answers.lock().unwrap().push(answer);
        self.tell();
    }

    fn tell(&self) {
        self.news.store(true, Ordering::Release);
        self.reactor.wake(self.task);
    }
}

struct Inner {
    state: scsi::Unit,
    closed: bool,
    /// Each queue, and whether it has yet to confirm `closed`.
    queues: Vec<(Arc<Tie>, bool)>,
}

pub struct Gate {
    inner: Mutex<Inner>,
    confirmed: Condvar,
}

impl Gate {
    pub fn new(state: scsi::Unit) -> Self {
        let inner = Mutex::new(Inner { state, closed: false, queues: Vec::new() });
        Self { inner, confirmed: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap()
    }

    /// The queue must [`look`](Self::look) before it submits anything.
    pub fn add_queue(&self, tie: &Arc<Tie>) {
        self.lock().queues.push((tie.clone(), false));
    }

    pub fn remove_queue(&self, tie: &Arc<Tie>) {
        self.lock().queues.retain(|(other, _)| !Arc::ptr_eq(other, tie));
        self.confirmed.notify_one();
    }

    /// A queue's look at the state. `None` tells it to submit nothing more, and to look again
    /// when it [`has_news`](Tie::has_news), or becomes idle if it was not.
    pub fn look<T>(
        &self,
        tie: &Arc<Tie>,
        is_idle: bool,
        read: impl FnOnce(&scsi::Unit) -> T,
    ) -> Option<T> {
        let Inner { state, closed, queues } = &mut *self.lock();
        if (is_idle || !*closed)
            && let Some((_, owes @ true)) = queues.iter_mut().find(|(it, _)| Arc::ptr_eq(it, tie))
        {
            *owes = false;
            self.confirmed.notify_one();
        }
        (!*closed).then(|| read(state))
    }

    pub fn state(&self) -> scsi::Unit {
        self.lock().state.clone()
    }

    /// For work that at most takes an attention, so that no queue has to be told.
    pub fn with_state<T>(&self, work: impl FnOnce(&mut scsi::Unit) -> T) -> T {
        work(&mut self.lock().state)
    }

    /// Returns whether the state has changed. The queues hear of it in their own time.
    pub fn edit(&self, change: impl FnOnce(&mut scsi::Unit)) -> bool {
        let mut inner = self.lock();
        let before = inner.state.clone();
        change(&mut inner.state);
        let changed = inner.state != before;
        if changed && !inner.closed {
            tell_all(inner);
        }
        changed
    }

    /// Does `work` with no request of any queue in flight. Only the steward calls it.
    pub fn at_rest<T>(&self, work: impl FnOnce() -> T) -> T {
        // Every queue sees each opening, so one closing after another cannot starve it.
        self.await_queues();
        self.announce(true);
        self.await_queues();
        let result = work();
        self.announce(false);
        result
    }

    fn await_queues(&self) {
        let any_owes = |inner: &mut Inner| inner.queues.iter().any(|&(_, owes)| owes);
        drop(self.confirmed.wait_while(self.lock(), any_owes).unwrap());
    }

    fn announce(&self, closed: bool) {
        let mut inner = self.lock();
        inner.closed = closed;
        inner.queues.iter_mut().for_each(|(_, owes)| *owes = true);
        tell_all(inner);
    }
}

/// Waking takes a system call for each queue, so it is done without the lock.
fn tell_all(inner: MutexGuard<'_, Inner>) {
    let queues = inner.queues.clone();
    drop(inner);
    queues.iter().for_each(|(tie, _)| tie.tell());
}
