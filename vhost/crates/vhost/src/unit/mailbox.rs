//! How other threads reach a SCSI request queue: with the result of a command, or with the news
//! that a unit's state has changed. The queue pays one relaxed load for each poll.

use reactor::{Handle, TaskId};
use scsi::{Failure, Reply};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

/// The slot of a request, and how its command ended.
type Answer = (usize, Result<Reply, Failure>);

/// It has cache lines of its own, since its queue reads it on every poll.
#[repr(align(128))]
pub struct QueueMailbox {
    has_news: AtomicBool,
    answers: Mutex<Vec<Answer>>,
    reactor: Handle,
    task: TaskId,
}

impl QueueMailbox {
    /// It begins with news, so that the queue reads its units' states first of all.
    pub fn new(reactor: Handle, task: TaskId) -> Arc<Self> {
        Arc::new(Self { has_news: true.into(), answers: Mutex::default(), reactor, task })
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.has_news.load(Ordering::Relaxed)
    }

    pub fn take_news(&self) -> bool {
        // Pairs with `notify`.
        self.has_news.swap(false, Ordering::Acquire)
    }

    pub fn take_answers(&self) -> Vec<Answer> {
        std::mem::take(&mut self.answers.lock().unwrap())
    }

    pub fn answer(&self, answer: Answer) {
        self.answers.lock().unwrap().push(answer);
        self.notify();
    }

    pub(super) fn notify(&self) {
        self.has_news.store(true, Ordering::Release);
        self.reactor.wake(self.task);
    }
}
