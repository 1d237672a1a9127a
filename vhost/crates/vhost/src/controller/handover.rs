//! Suspends controllers and resumes them, in this process or in the next. A VM stays connected
//! meanwhile, and its requests wait in their rings.
//!
//! An upgrade does this to every controller while all guests wait. So the commands are sent to many
//! at once, and their answers are collected under one time-out. The thread pool carries them out in
//! order, so a guest that is resumed late was also suspended late, and waits for only one of the two.

use super::Controller;
use crate::Error;
use crate::socket::{Checkpoint, Command, Description, PreparedSession, Resumption};
use reactor::Reactors;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// About what a reactor allocates when it starts a queue.
const QUEUE_HEAP_BYTES: usize = 48 << 10;

#[derive(Clone, Copy)]
struct Deadline {
    at: Instant,
    timeout: Duration,
}

impl Deadline {
    fn after(timeout: Duration) -> Self {
        Self { at: Instant::now() + timeout, timeout }
    }
}

impl Controller {
    fn ask<T>(&self, command: impl FnOnce(mpsc::Sender<T>) -> Command) -> mpsc::Receiver<T> {
        let (reply, answer) = mpsc::channel();
        self.server.send(command(reply));
        answer
    }

    fn await_answer<T>(&self, answer: &mpsc::Receiver<T>, deadline: Deadline) -> Result<T, Error> {
        let left = deadline.at.saturating_duration_since(Instant::now());
        answer.recv_timeout(left).map_err(|error| match error {
            mpsc::RecvTimeoutError::Disconnected => Error::Deleted(self.name().into()),
            mpsc::RecvTimeoutError::Timeout => {
                self.is_stuck.store(true, Relaxed);
                Error::DrainTimeout { controller: self.name().into(), timeout: deadline.timeout }
            }
        })
    }

    /// Describes its sockets and its session. So that this stays true, it takes no message or
    /// connection until it is resumed, even after an error. Queues that are running go on.
    pub fn describe(&self, timeout: Duration) -> Result<Description, Error> {
        let described =
            self.await_answer(&self.ask(Command::Describe), Deadline::after(timeout))?;
        described.map_err(|cause| Error::Os(self.name().into(), cause))
    }

    /// Chooses a reactor for each queue of a session that is to be resumed here, and opens the
    /// disks there.
    pub fn prepare_queues(&self, session: &mut PreparedSession) {
        self.disks().iter().for_each(|disks| session.place_queues(&self.settings, disks));
    }

    /// Says whether this process removes the socket's file when the controller stops.
    fn own_socket(&self, is_ours: bool) {
        self.socket.lock().unwrap().iter_mut().for_each(|file| file.is_ours = is_ours);
    }
}

/// Has each reactor get the memory for the queues that have been prepared on it. The page faults
/// would otherwise be half the time that it takes to start them.
pub fn prepare_reactors(reactors: &Reactors) {
    for reactor in reactors.reactors() {
        reactor.grow_heap(reactor.stats().queue_names.len() * QUEUE_HEAP_BYTES);
    }
}

/// Waits for all requests of these controllers, and gives their sockets and writer locks up.
/// Returns a checkpoint for each that has a VM. After an error too, they must be resumed.
pub fn suspend(
    controllers: &[Arc<Controller>],
    timeout: Duration,
) -> Result<Vec<Option<Checkpoint>>, Error> {
    let deadline = Deadline::after(timeout);
    let answers: Vec<_> = controllers.iter().map(|it| it.ask(Command::Suspend)).collect();
    let finish = |(controller, answer): (&Arc<Controller>, _)| {
        controller.await_answer(answer, deadline).inspect(|_| controller.own_socket(false))
    };
    // The last answer is awaited first, so that this thread is seldom woken. An error is returned
    // only after the first, so that all controllers that are stuck are known.
    let checkpoints: Vec<_> = controllers.iter().zip(&answers).rev().map(finish).collect();
    checkpoints.into_iter().rev().collect()
}

/// Takes the sockets back, or over from a predecessor, and serves the VMs again. It does not wait
/// for a controller that has timed out, which resumes once its requests have ended.
pub fn resume(controllers: impl IntoIterator<Item = (Arc<Controller>, Resumption)>) {
    let begin = |(controller, resumption): (Arc<Controller>, _)| {
        controller.own_socket(true);
        let resumed = controller.ask(|reply| Command::Resume(resumption, reply));
        (!controller.is_stuck.swap(false, Relaxed)).then_some(resumed)
    };
    let resumed: Vec<_> = controllers.into_iter().filter_map(begin).collect();
    // A controller that has been deleted does not answer.
    resumed.iter().rev().for_each(|it| _ = it.recv());
}
