//! A logical unit's state: its reservations and unit attentions.
//!
//! Reads and writes never look at it, because each request queue keeps a copy of what its initiator
//! may do. So a change that takes a right away, and a COMPARE AND WRITE, first quiesce the queues.
//! They pause before a command is checked, so none that was checked earlier can start later.

use super::QueueMailbox;
use bdev::quiesce::{Ack, Participant, Quiesced, Quiescer};
use std::sync::{Arc, Mutex};

pub struct SharedState {
    /// Reactors take this lock, so it is never held across a wait for I/O.
    state: Mutex<scsi::Unit>,
    /// The unit has its own, and does not use its bdev's, because other units may read that bdev.
    queues: Arc<Quiescer>,
}

impl SharedState {
    pub fn new(state: scsi::Unit) -> Self {
        Self { state: Mutex::new(state), queues: Arc::default() }
    }

    /// Adds a request queue, which must [`update`](QueueAccess::update) before it submits anything.
    pub fn add_queue(&self, mailbox: &Arc<QueueMailbox>) -> QueueAccess {
        let mailbox = mailbox.clone();
        let participant = self.queues.join(Arc::new(move || mailbox.notify()));
        QueueAccess { participant, acks: Vec::new(), is_paused: true }
    }

    pub fn get(&self) -> scsi::Unit {
        self.with(|state| state.clone())
    }

    /// For work that at most takes a unit attention, so that no queue has to be told.
    pub fn with<T>(&self, work: impl FnOnce(&mut scsi::Unit) -> T) -> T {
        work(&mut self.state.lock().unwrap())
    }

    /// Returns whether the state has changed. The queues are told, but are not waited for.
    pub fn edit(&self, change: impl FnOnce(&mut scsi::Unit)) -> bool {
        let has_changed = self.with(|state| {
            let before = state.clone();
            change(state);
            *state != before
        });
        if has_changed {
            self.queues.wake_all();
        }
        has_changed
    }

    /// Returns once no queue has a request in flight. None starts until the result is dropped.
    pub fn quiesce(&self) -> Quiesced<'_> {
        self.queues.quiesce()
    }
}

/// One request queue's part in its unit's quiesces.
pub struct QueueAccess {
    participant: Participant,
    /// Kept until the queue's requests to the unit have completed.
    acks: Vec<Ack>,
    is_paused: bool,
}

impl QueueAccess {
    /// Call it when the queue's mailbox has news, and when a draining queue has become idle.
    pub fn update(&mut self, is_idle: bool) {
        let orders = self.participant.observe();
        self.is_paused = orders.held_bytes.is_some();
        self.acks.extend(orders.acks);
        if is_idle || !self.is_paused {
            self.acks.clear();
        }
    }

    /// Whether the queue must not start any command.
    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// Whether a quiesce is waiting for the queue's requests.
    pub fn is_draining(&self) -> bool {
        !self.acks.is_empty()
    }
}
