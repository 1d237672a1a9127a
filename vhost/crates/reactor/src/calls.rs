//! Signals to peers' eventfds. On a reactor that makes many, those of a few microseconds share one
//! system call, through a small io_uring. A lone one goes out at once.

use crate::{Ticks, Waker, clock, interruptible, signal};
use io_uring::{IoUring, opcode, types};
use std::cell::{Cell, RefCell};
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

const MAX_BATCH: usize = 16;
/// How long a call may wait for others, beyond the poll that is under way.
const PATIENCE: Duration = Duration::from_micros(4);
static ONE: u64 = 1;

/// A peer's eventfd.
pub struct Call {
    fd: OwnedFd,
    owner: Waker,
    /// Set once the ring could not write to it at once.
    goes_alone: Cell<bool>,
    blocks: Cell<bool>,
}

impl Call {
    /// `owner` is woken if the descriptor turns out to block.
    pub fn new(fd: OwnedFd, owner: &Waker) -> Rc<Self> {
        Rc::new(Self { fd, owner: owner.clone(), goes_alone: false.into(), blocks: false.into() })
    }

    /// Signals it before the end of the reactor's turn.
    #[inline]
    pub fn make(self: &Rc<Self>, now: Ticks) {
        self.owner.local().calls.add(self, now);
    }

    /// Whether the peer has made it block. No more calls are made then.
    #[inline]
    pub fn blocks(&self) -> bool {
        self.blocks.get()
    }

    fn make_alone(&self) {
        if !self.blocks() && !signal(&self.fd) {
            self.blocks.set(true);
            self.owner.wake();
        }
    }
}

pub(crate) struct Calls {
    /// `None` where io_uring cannot be had.
    ring: RefCell<Option<IoUring>>,
    waiting: RefCell<Vec<Rc<Call>>>,
    due: Cell<Ticks>,
    patience: Ticks,
    /// How many calls this turn has had, and whether the last turn with any had several.
    in_turn: Cell<usize>,
    is_crowded: Cell<bool>,
}

impl Calls {
    pub fn new() -> Self {
        Self {
            ring: RefCell::default(),
            waiting: Vec::with_capacity(MAX_BATCH).into(),
            due: Ticks::MAX.into(),
            patience: clock::ticks(PATIENCE),
            in_turn: 0.into(),
            is_crowded: false.into(),
        }
    }

    pub fn open_ring(&self) {
        self.ring.replace(IoUring::new(MAX_BATCH as u32).ok());
    }

    #[inline]
    fn add(&self, call: &Rc<Call>, now: Ticks) {
        self.in_turn.set(self.in_turn.get() + 1);
        if !self.is_crowded.get() || call.goes_alone.get() {
            return call.make_alone();
        }
        self.due.set(self.due.get().min(now + self.patience));
        self.waiting.borrow_mut().push(call.clone());
        if self.waiting.borrow().len() == MAX_BATCH {
            self.flush();
        }
    }

    /// Returns whether it made calls.
    #[inline]
    pub fn flush_if_due(&self, now: Ticks) -> bool {
        let is_due = now >= self.due.get();
        if is_due {
            self.flush();
        }
        is_due
    }

    /// Returns whether it made calls.
    #[inline]
    pub fn end_turn(&self) -> bool {
        let count = self.in_turn.get();
        count > 0 && {
            self.in_turn.set(0);
            self.is_crowded.set(count > 1);
            self.flush_if_due(Ticks::MAX - 1)
        }
    }

    #[inline(never)]
    fn flush(&self) {
        self.due.set(Ticks::MAX);
        let mut waiting = self.waiting.borrow_mut();
        // A bit for each call that is still to be made.
        let mut left = (1u32 << waiting.len()) - 1;
        let mut is_stuck = false;
        if let Some(ring) = self.ring.borrow_mut().as_mut().filter(|_| waiting.len() > 1) {
            for (call, number) in waiting.iter().zip(0..) {
                let (fd, data) = (types::Fd(call.fd.as_raw_fd()), (&raw const ONE).cast());
                let write = opcode::Write::new(fd, data, 8).build().user_data(number);
                // SAFETY: the data is static, and the descriptor is open until the entry is taken
                // or the ring is closed.
                unsafe { ring.submission().push(&write) }.expect("the ring was empty");
            }
            let _ = interruptible(|| ring.submit());
            // As for a plain write, an eventfd that is full has been signalled already.
            let made =
                ring.completion().filter(|it| it.result() > 0 || it.result() == -libc::EAGAIN);
            made.for_each(|entry| left &= !(1 << entry.user_data()));
            is_stuck = left != 0;
        }
        if is_stuck {
            // Closing the ring cancels what a peer has made wait.
            self.open_ring();
        }
        for (call, number) in waiting.drain(..).zip(0..) {
            if left & 1 << number != 0 {
                call.goes_alone.set(call.goes_alone.get() || is_stuck);
                call.make_alone();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Inline;
    use rustix::event::{EventfdFlags, eventfd};

    #[test]
    fn every_call_of_a_crowded_turn_arrives_though_one_peer_blocks() {
        let (mut reactor, waker) = (Inline::new(Duration::ZERO).unwrap(), Waker::new());
        waker.local().calls.open_ring();
        let new = |flags| Call::new(eventfd(0, flags).unwrap(), &waker);
        let mut calls: Vec<_> = (0..40).map(|_| new(EventfdFlags::NONBLOCK)).collect();
        calls[20] = new(EventfdFlags::empty());
        let mut round = || {
            calls.iter().for_each(|call| call.make(0));
            reactor.turn(&mut clock::now());
        };
        round();
        rustix::io::write(&calls[20].fd, &(u64::MAX - 2).to_ne_bytes()).unwrap();
        round();
        round();
        assert!(calls.remove(20).blocks());
        for call in calls {
            let mut count = [0; 8];
            rustix::io::read(&call.fd, &mut count).unwrap();
            assert!(u64::from_ne_bytes(count) >= 3 && !call.blocks());
        }
    }
}
