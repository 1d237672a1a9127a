//! The one way to wait out I/O: a control thread asks every queue of some set to finish what it has
//! in flight, and perhaps to hold back what comes next.
//!
//! Each bdev has a [`Quiescer`] for its channels, which [`Bdev::quiesce`](crate::Bdev::quiesce)
//! uses. An lvol store and a SCSI unit have their own, because they pause at other points: the
//! store after a volume's map, and the unit before a command is checked against reservations.

mod bdev;
mod in_flight;
mod pause;
#[cfg(test)]
mod tests;

pub use bdev::{QuiescedBdev, RouteWatch};
pub use in_flight::InFlight;
pub(crate) use pause::Pause;

use std::collections::HashMap;
use std::convert::Infallible;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, mpsc};

/// The range that stands for all requests, flushes included.
pub const EVERYTHING: Range<u64> = 0..u64::MAX;

/// Brings a participant's poller back, from any thread, so that it calls [`Participant::observe`].
pub type Wake = Arc<dyn Fn() + Send + Sync>;

/// A participant drops this once the requests that it had in flight on receiving it have completed.
#[derive(Clone)]
pub struct Ack(#[expect(dead_code, reason = "only its drop matters")] mpsc::Sender<Infallible>);

/// The waiting end of a set of [`Ack`]s.
struct PendingAcks(mpsc::Receiver<Infallible>);

impl PendingAcks {
    fn wait(self) {
        // Nothing is ever sent, so this returns when the last sender is dropped.
        let _ = self.0.recv();
    }
}

struct Member {
    wake: Wake,
    unseen_acks: Vec<Ack>,
}

#[derive(Default)]
struct State {
    held_bytes: Option<Range<u64>>,
    members: HashMap<u64, Member>,
    next_id: u64,
    /// How often the route has been swapped, if this is a bdev's quiescer.
    swaps: u64,
}

/// The control side. [`quiesce`](Self::quiesce) and [`drain`](Self::drain) block, so never call
/// them on a reactor.
#[derive(Default)]
pub struct Quiescer {
    /// Reactors take this lock, so it is never held across a wait or a system call.
    state: Mutex<State>,
    /// Locked for the length of a quiesce. It keeps the acks of the last one's end.
    turn: Mutex<Option<PendingAcks>>,
}

impl Quiescer {
    /// Adds a queue, which must [`observe`](Participant::observe) before it submits anything.
    pub fn join(self: &Arc<Self>, wake: Wake) -> Participant {
        let mut state = self.state();
        let id = state.next_id;
        state.next_id += 1;
        state.members.insert(id, Member { wake, unseen_acks: Vec::new() });
        Participant { quiescer: self.clone(), id }
    }

    /// Waits for the requests that are in flight now. Later ones are not held back.
    pub fn drain(&self) {
        self.announce(|_| ()).wait();
    }

    /// Returns once no request is in flight. None starts until the result is dropped. Callers take
    /// turns.
    pub fn quiesce(&self) -> Quiesced<'_> {
        self.quiesce_range(EVERYTHING, Box::new(|| ()))
    }

    /// Wakes every participant, for a change that nobody waits for.
    pub fn wake_all(&self) {
        wake_all(self.state());
    }

    /// `after_change` runs each time the held range has changed.
    fn quiesce_range<'a>(
        &'a self,
        range_bytes: Range<u64>,
        after_change: Box<dyn Fn() + 'a>,
    ) -> Quiesced<'a> {
        let mut turn = self.turn.lock().unwrap();
        // Every participant sees the end of one quiesce before the next begins, so that a series
        // of them cannot starve it.
        if let Some(resumed) = turn.take() {
            resumed.wait();
        }
        let drained = self.announce(|state| state.held_bytes = Some(range_bytes));
        after_change();
        drained.wait();
        Quiesced { quiescer: self, turn, after_change }
    }

    /// Makes a change, gives each participant an [`Ack`] and wakes it.
    fn announce(&self, change: impl FnOnce(&mut State)) -> PendingAcks {
        let (sender, receiver) = mpsc::channel();
        let mut state = self.state();
        change(&mut state);
        state.members.values_mut().for_each(|it| it.unseen_acks.push(Ack(sender.clone())));
        wake_all(state);
        PendingAcks(receiver)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

/// Waking takes a system call for each participant, so the lock is released first.
fn wake_all(state: MutexGuard<'_, State>) {
    let wakes: Vec<_> = state.members.values().map(|member| member.wake.clone()).collect();
    drop(state);
    wakes.iter().for_each(|wake| wake());
}

/// Requests are held back for as long as this exists.
#[must_use = "dropping it resumes I/O"]
pub struct Quiesced<'a> {
    quiescer: &'a Quiescer,
    turn: MutexGuard<'a, Option<PendingAcks>>,
    after_change: Box<dyn Fn() + 'a>,
}

impl Drop for Quiesced<'_> {
    fn drop(&mut self) {
        *self.turn = Some(self.quiescer.announce(|state| state.held_bytes = None));
        (self.after_change)();
    }
}

/// What a participant has been asked to do.
pub struct Orders {
    /// No request in this range may start until a later look says otherwise.
    pub held_bytes: Option<Range<u64>>,
    pub acks: Vec<Ack>,
    swaps: u64,
}

/// A queue's membership of a [`Quiescer`]. Drop it only with nothing in flight.
pub struct Participant {
    quiescer: Arc<Quiescer>,
    id: u64,
}

impl Participant {
    /// It takes a lock, so call it when woken and not for each request.
    pub fn observe(&self) -> Orders {
        let State { held_bytes, members, swaps, .. } = &mut *self.quiescer.state();
        let member = members.get_mut(&self.id).expect("a participant is a member");
        let acks = std::mem::take(&mut member.unseen_acks);
        Orders { held_bytes: held_bytes.clone(), acks, swaps: *swaps }
    }
}

impl Drop for Participant {
    fn drop(&mut self) {
        self.quiescer.state().members.remove(&self.id);
    }
}
