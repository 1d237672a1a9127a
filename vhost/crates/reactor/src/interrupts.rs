//! Interrupts guests, by writing to their call eventfds. On a reactor that sends many interrupts,
//! those of a few microseconds share one system call, through a small io_uring. A lone interrupt is
//! sent at once, and none waits beyond the end of the reactor's turn.

use crate::{Ticks, Waker, clock, interruptible, signal};
use io_uring::{IoUring, opcode, types};
use std::cell::{Cell, RefCell};
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

const MAX_BATCH: usize = 16;
/// How long an interrupt may wait for others to batch with, beyond the poll that is under way.
const MAX_DELAY: Duration = Duration::from_micros(4);
static ONE: u64 = 1;

/// A virtqueue's call eventfd, which interrupts the guest when it is written.
pub struct CallFd {
    fd: OwnedFd,
    owner: Waker,
    /// Set once a batched write to it has failed to complete at once. It is then written directly.
    is_unbatched: Cell<bool>,
    blocks: Cell<bool>,
}

impl CallFd {
    /// `owner` is woken if the descriptor turns out to block.
    pub fn new(fd: OwnedFd, owner: &Waker) -> Rc<Self> {
        Rc::new(Self { fd, owner: owner.clone(), is_unbatched: false.into(), blocks: false.into() })
    }

    /// Signals it before the end of the reactor's turn.
    #[inline]
    pub fn signal(self: &Rc<Self>, now: Ticks) {
        self.owner.local().interrupts.add(self, now);
    }

    /// Whether the peer has made the descriptor block. It is then never written again.
    #[inline]
    pub fn blocks(&self) -> bool {
        self.blocks.get()
    }

    fn signal_now(&self) {
        if !self.blocks() && !signal(&self.fd) {
            self.blocks.set(true);
            self.owner.wake();
        }
    }
}

pub(crate) struct InterruptBatcher {
    /// `None` where io_uring is not available.
    ring: RefCell<Option<IoUring>>,
    waiting: RefCell<Vec<Rc<CallFd>>>,
    due: Cell<Ticks>,
    max_delay: Ticks,
    /// How many interrupts this turn has had.
    count_in_turn: Cell<usize>,
    /// Whether the last turn that had any interrupt had several.
    is_batching: Cell<bool>,
}

impl InterruptBatcher {
    pub fn new() -> Self {
        Self {
            ring: RefCell::default(),
            waiting: Vec::with_capacity(MAX_BATCH).into(),
            due: Ticks::MAX.into(),
            max_delay: clock::ticks(MAX_DELAY),
            count_in_turn: 0.into(),
            is_batching: false.into(),
        }
    }

    pub fn open_ring(&self) {
        self.ring.replace(IoUring::new(MAX_BATCH as u32).ok());
    }

    #[inline]
    fn add(&self, call: &Rc<CallFd>, now: Ticks) {
        self.count_in_turn.set(self.count_in_turn.get() + 1);
        if !self.is_batching.get() || call.is_unbatched.get() {
            return call.signal_now();
        }
        self.due.set(self.due.get().min(now + self.max_delay));
        self.waiting.borrow_mut().push(call.clone());
        if self.waiting.borrow().len() == MAX_BATCH {
            self.flush();
        }
    }

    /// Returns whether it sent interrupts.
    #[inline]
    pub fn flush_if_due(&self, now: Ticks) -> bool {
        let is_due = now >= self.due.get();
        if is_due {
            self.flush();
        }
        is_due
    }

    /// Returns whether it sent interrupts.
    #[inline]
    pub fn end_turn(&self) -> bool {
        let count = self.count_in_turn.get();
        count > 0 && {
            self.count_in_turn.set(0);
            self.is_batching.set(count > 1);
            self.flush_if_due(Ticks::MAX - 1)
        }
    }

    #[inline(never)]
    fn flush(&self) {
        self.due.set(Ticks::MAX);
        let mut waiting = self.waiting.borrow_mut();
        // A bit for each interrupt that is still to be sent.
        let mut unsent = (1u32 << waiting.len()) - 1;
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
            let sent =
                ring.completion().filter(|it| it.result() > 0 || it.result() == -libc::EAGAIN);
            sent.for_each(|entry| unsent &= !(1 << entry.user_data()));
            is_stuck = unsent != 0;
        }
        if is_stuck {
            // Replacing the ring cancels the writes that a peer has made block.
            self.open_ring();
        }
        for (call, number) in waiting.drain(..).zip(0..) {
            if unsent & 1 << number != 0 {
                call.is_unbatched.set(call.is_unbatched.get() || is_stuck);
                call.signal_now();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::InlineReactor;
    use rustix::event::{EventfdFlags, eventfd};

    #[test]
    fn every_interrupt_of_a_busy_turn_arrives_though_one_peer_blocks() {
        let (mut reactor, waker) = (InlineReactor::new(Duration::ZERO).unwrap(), Waker::new());
        waker.local().interrupts.open_ring();
        let new = |flags| CallFd::new(eventfd(0, flags).unwrap(), &waker);
        let mut interrupts: Vec<_> = (0..40).map(|_| new(EventfdFlags::NONBLOCK)).collect();
        interrupts[20] = new(EventfdFlags::empty());
        let mut round = || {
            interrupts.iter().for_each(|call| call.signal(0));
            reactor.turn(&mut clock::now());
        };
        round();
        rustix::io::write(&interrupts[20].fd, &(u64::MAX - 2).to_ne_bytes()).unwrap();
        round();
        round();
        assert!(interrupts.remove(20).blocks());
        for call in interrupts {
            let mut count = [0; 8];
            rustix::io::read(&call.fd, &mut count).unwrap();
            assert!(u64::from_ne_bytes(count) >= 3 && !call.blocks());
        }
    }
}
