//! Moves a running queue to another reactor.
//!
//! It is a stop and a start, as for any change to a queue, so no request, dirty page or deferred
//! command ever changes threads. What is slow or likely to fail is done first, while the queue
//! runs.

use super::Session;
use super::open_routes::OpenRoutes;
use super::queues::RunningQueue;
use crate::MoveError;
use std::time::Duration;

impl Session {
    /// Pauses the queue for at most about `timeout`. After an error it is served where it was.
    pub fn move_queue(
        &mut self,
        index: usize,
        to: usize,
        timeout: Duration,
    ) -> Result<(), MoveError> {
        let queue = self.queues.get(index).and_then(|state| state.running.as_ref());
        let Some(RunningQueue::Request(running)) = queue else { return Err(MoveError::NotRunning) };
        let (old, settings) = (running.reactor(), &self.context.settings);
        let from = old.core();
        let new = settings.reactors.on_core(to).filter(|_| settings.cores().contains(to));
        let new =
            new.ok_or_else(|| MoveError::CoreNotAllowed { allowed: settings.cores().clone() })?;
        if from == to {
            return Ok(());
        }
        // The old reactor's routes are held open too: closing them may be slow, and the queue needs
        // them again if the move fails.
        let hold = |reactor| {
            OpenRoutes::open(reactor, &self.disks).map_err(|cause| MoveError::Start(cause.into()))
        };
        let _routes = (hold(new)?, hold(old)?);
        let outcome = running.stop_within(timeout).ok_or(MoveError::DrainTimeout(timeout))?;
        self.queues[index].running = None;
        let moved = match self.record_stop(index, outcome) {
            None => self.start_on(index, to).inspect_err(|_| self.queues[index].core = Some(from)),
            Some(fault) => Err(MoveError::Ring(fault)),
        };
        // This starts it where it was, if it could not start on the new reactor.
        self.reconcile();
        moved
    }

    fn start_on(&mut self, index: usize, core: usize) -> Result<(), MoveError> {
        self.queues[index].core = Some(core);
        self.start_if_ready(index).map_err(MoveError::Start)
    }
}
