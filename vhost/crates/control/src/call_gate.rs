//! Counts the work that is under way on a target, so that an upgrade or a shutdown can wait for it.
//!
//! Client calls wait while an upgrade has the gate closed. Background work never waits at the gate,
//! because the upgrade may be waiting for it. Nothing is admitted once the target is stopping.

use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum GateError {
    #[error("penstockd is shutting down")]
    Stopping,
    #[error("another call is still running; try again when it has returned")]
    CallRunning,
}

impl From<GateError> for rpc::Error {
    fn from(error: GateError) -> Self {
        Self::new(Self::INVALID_STATE, error)
    }
}

#[derive(Default)]
struct State {
    calls: usize,
    background_tasks: usize,
    is_closed: bool,
    is_stopping: bool,
}

#[derive(Default)]
pub struct CallGate {
    state: Mutex<State>,
    changed: Condvar,
}

/// Counts as work under way until it is dropped.
pub struct Admission<'a> {
    gate: &'a CallGate,
    is_background: bool,
}

/// Keeps the gate closed until it is dropped.
pub struct ClosedGate<'a>(&'a CallGate);

impl CallGate {
    fn wait_while(&self, condition: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        self.changed.wait_while(self.state.lock().unwrap(), |state| condition(state)).unwrap()
    }

    fn update(&self, update: impl FnOnce(&mut State)) {
        update(&mut self.state.lock().unwrap());
        self.changed.notify_all();
    }

    /// Admits a client's call, after any upgrade that is under way.
    pub fn enter(&self) -> Result<Admission<'_>, GateError> {
        let mut state = self.wait_while(|state| state.is_closed);
        if state.is_stopping {
            return Err(GateError::Stopping);
        }
        state.calls += 1;
        Ok(Admission { gate: self, is_background: false })
    }

    /// Admits background work, unless an upgrade or a shutdown has begun.
    pub fn try_enter_background(&self) -> Option<Admission<'_>> {
        let mut state = self.state.lock().unwrap();
        (!state.is_closed && !state.is_stopping).then(|| {
            state.background_tasks += 1;
            Admission { gate: self, is_background: true }
        })
    }

    /// Closes the gate at a moment when no client's call runs. Calls are admitted until then.
    pub fn close(&self, timeout: Duration) -> Result<ClosedGate<'_>, GateError> {
        let is_busy = |state: &mut State| state.is_closed || state.calls > 0;
        let (mut state, wait) =
            self.changed.wait_timeout_while(self.state.lock().unwrap(), timeout, is_busy).unwrap();
        if wait.timed_out() {
            return Err(GateError::CallRunning);
        }
        if state.is_stopping {
            return Err(GateError::Stopping);
        }
        state.is_closed = true;
        Ok(ClosedGate(self))
    }

    /// Admits nothing from now on. An upgrade that is under way is waited for first.
    pub fn stop(&self) {
        self.wait_while(|state| state.is_closed).is_stopping = true;
    }

    pub fn is_stopping(&self) -> bool {
        self.state.lock().unwrap().is_stopping
    }

    /// Waits until all that was admitted has ended. Call it when the gate is closed or stopped.
    pub fn wait_until_idle(&self) {
        drop(self.wait_while(|state| state.calls + state.background_tasks > 0));
    }
}

impl ClosedGate<'_> {
    /// Refuses the calls that wait at the gate, and all later ones.
    pub fn stop(self) {
        self.0.update(|state| state.is_stopping = true);
    }
}

impl Drop for ClosedGate<'_> {
    fn drop(&mut self) {
        self.0.update(|state| state.is_closed = false);
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        self.gate.update(|state| match self.is_background {
            true => state.background_tasks -= 1,
            false => state.calls -= 1,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clients_call_keeps_the_gate_from_closing() {
        let gate = CallGate::default();
        let (call, _job) = (gate.enter().unwrap(), gate.try_enter_background().unwrap());
        assert_eq!(gate.close(Duration::ZERO).err(), Some(GateError::CallRunning));
        drop(call);
        let closed = gate.close(Duration::ZERO).unwrap();
        assert!(gate.try_enter_background().is_none());
        drop(closed);
        assert!(gate.try_enter_background().is_some());
    }

    #[test]
    fn call_that_waits_at_the_gate_is_refused_if_the_upgrade_goes_through() {
        let gate = CallGate::default();
        let closed = gate.close(Duration::ZERO).unwrap();
        std::thread::scope(|scope| {
            let caller = scope.spawn(|| gate.enter().err());
            closed.stop();
            assert_eq!(caller.join().unwrap(), Some(GateError::Stopping));
        });
    }
}
