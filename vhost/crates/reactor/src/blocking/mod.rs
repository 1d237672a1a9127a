//! Runs work that may block, on one thread pool that the whole process shares.
//!
//! An idle owner has no thread, busy owners take turns on a few, and work that stays blocked is
//! left its thread while a new one serves the others. So no owner can hold up another for long.
//!
//! Successive runs may be on different threads, and an idle thread exits. Work must therefore keep
//! no state in thread-local storage, and leave no io_uring request in flight, since the kernel
//! cancels those when the thread that submitted them exits.

mod threads;

use threads::Position;
pub use threads::expect_to_block;
pub(crate) use threads::start;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::AcqRel, Ordering::Acquire};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

/// When a [`Work`] wants to run next, apart from when it is scheduled.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rerun {
    No,
    /// As soon as the work that is already waiting has had its turn.
    Now,
    /// After this long at the latest. The function must check for itself whether its time has come.
    After(Duration),
}

impl Rerun {
    pub fn now_if(has_more: bool) -> Self {
        if has_more { Self::Now } else { Self::No }
    }
}

type Function = Box<dyn FnMut() -> Rerun + Send>;

/// What the handles of one [`Work`] share with the thread pool.
struct Item {
    /// Locked during a run. `None` once the work is cancelled.
    function: Mutex<Option<Function>>,
    /// Calls of `schedule` that no finished run has covered. The item is queued or running exactly
    /// while this is not zero.
    requests: AtomicUsize,
    _slot: threads::QueueSlot,
}

impl Item {
    fn schedule(self: Arc<Self>, position: Position) {
        if self.requests.fetch_add(1, AcqRel) == 0 {
            threads::enqueue(self, position);
        }
    }

    /// Runs the function once. After [`Rerun::Now`] the caller must queue the item again.
    fn run(&self) -> Rerun {
        let covered = self.requests.load(Acquire);
        let rerun = self.function.lock().unwrap().as_mut().map_or(Rerun::No, |function| function());
        let is_requested =
            rerun == Rerun::Now || self.requests.fetch_sub(covered, AcqRel) > covered;
        if is_requested { Rerun::Now } else { rerun }
    }
}

/// A function that runs on the thread pool whenever it is scheduled, and never twice at once.
///
/// The function should do one step and return, so that other owners get their turns.
#[derive(Clone)]
pub struct Work(Arc<Item>);

impl Work {
    pub fn new(function: impl FnMut() -> Rerun + Send + 'static) -> Self {
        Self(Arc::new(Item {
            function: Mutex::new(Some(Box::new(function))),
            requests: AtomicUsize::new(0),
            _slot: threads::QueueSlot::reserve(),
        }))
    }

    /// Makes sure that a run begins after this call. Several calls may share one run. It neither
    /// allocates nor starts a thread, so a reactor may call it.
    pub fn schedule(&self) {
        self.0.clone().schedule(Position::Last);
    }

    /// Like `schedule`, but ahead of the work that is waiting. It is for work that another run is
    /// about to wait for, which would otherwise hold its thread until the whole queue had passed.
    pub fn schedule_first(&self) {
        self.0.clone().schedule(Position::First);
    }

    /// Waits for a run that is under way and drops the function, with all that it owns. Never call
    /// it on a reactor, or from the function itself.
    pub fn cancel(&self) {
        let function = self.0.function.lock().unwrap_or_else(PoisonError::into_inner).take();
        drop(function);
    }
}

type Job = Box<dyn FnOnce() + Send>;

/// One owner's jobs, which run on the thread pool one at a time and in order. Jobs that were
/// submitted still run after the queue is dropped.
#[derive(Clone)]
pub struct SerialQueue {
    jobs: Arc<Mutex<VecDeque<Job>>>,
    work: Work,
}

impl Default for SerialQueue {
    fn default() -> Self {
        let jobs = Arc::<Mutex<VecDeque<Job>>>::default();
        let waiting = jobs.clone();
        let work = Work::new(move || {
            let Some(job) = waiting.lock().unwrap().pop_front() else { return Rerun::No };
            job();
            Rerun::now_if(!waiting.lock().unwrap().is_empty())
        });
        Self { jobs, work }
    }
}

impl SerialQueue {
    /// Returns at once. It allocates; where that is not allowed, use a [`Work`].
    pub fn submit(&self, job: impl FnOnce() + Send + 'static) {
        self.jobs.lock().unwrap().push_back(Box::new(job));
        self.work.schedule();
    }
}

/// Runs one job on the thread pool, in no order with any other.
pub fn spawn(job: impl FnOnce() + Send + 'static) {
    SerialQueue::default().submit(job);
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::mpsc;
    use std::time::Instant;

    const TIMEOUT: Duration = Duration::from_secs(30);

    #[test]
    fn jobs_of_one_queue_run_in_order() {
        let (queue, (log, logged)) = (SerialQueue::default(), mpsc::channel());
        for number in 0..1000 {
            let log = log.clone();
            queue.submit(move || log.send(number).unwrap());
        }
        drop((queue, log));
        assert!(logged.iter().eq(0..1000));
    }

    #[test]
    fn blocked_owners_do_not_hold_up_another() {
        let block = |_| {
            let (release, released) = mpsc::channel::<()>();
            spawn(move || _ = released.recv());
            release
        };
        let _blocked: Vec<_> = (0..100).map(block).collect();
        let (log, logged) = mpsc::channel();
        spawn(move || log.send(()).unwrap());
        assert_eq!(logged.recv_timeout(TIMEOUT), Ok(()));
    }

    #[test]
    fn work_that_is_scheduled_during_its_run_runs_again() {
        let ((log, logged), (release, released)) = (mpsc::channel(), mpsc::channel());
        let work = Work::new(move || {
            log.send(()).unwrap();
            released.recv().unwrap();
            Rerun::No
        });
        work.schedule();
        logged.recv_timeout(TIMEOUT).unwrap();
        work.schedule();
        release.send(()).unwrap();
        logged.recv_timeout(TIMEOUT).unwrap();
        release.send(()).unwrap();
    }

    #[test]
    fn delayed_work_repeats_until_it_is_cancelled() {
        let (delay, (log, logged)) = (Duration::from_millis(5), mpsc::channel());
        let work = Work::new(move || {
            log.send(Instant::now()).unwrap();
            Rerun::After(delay)
        });
        work.schedule();
        let [first, second] = [(); 2].map(|()| logged.recv_timeout(TIMEOUT).unwrap());
        assert!(second - first >= delay);
        work.cancel();
        logged.try_iter().for_each(drop);
        assert_eq!(logged.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    }
}
