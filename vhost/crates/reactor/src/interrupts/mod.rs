//! Interrupts guests, by writing to their call eventfds. On a reactor that sends many interrupts,
//! those of a few microseconds share one system call. A lone interrupt is sent at once, and none
//! waits beyond the end of the reactor's turn.

mod ring;

use crate::{Ticks, Waker, clock, signal};
use ring::{MAX_BATCH, Target, WriteRing};
use std::cell::{Cell, RefCell};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

/// How long an interrupt may wait for others to batch with, beyond the poll that is under way.
const MAX_DELAY: Duration = Duration::from_micros(8);

/// A virtqueue's call eventfd, which interrupts the guest when it is written.
pub struct CallFd {
    target: Target,
    owner: Waker,
    /// Set once a batched write to it has failed to complete at once. It is then written directly.
    is_unbatched: Cell<bool>,
    blocks: Cell<bool>,
}

impl CallFd {
    /// `owner` is woken if the descriptor turns out to block.
    pub fn new(fd: OwnedFd, owner: &Waker) -> Rc<Self> {
        let (target, owner) = (Target::new(fd), owner.clone());
        Rc::new(Self { target, owner, is_unbatched: false.into(), blocks: false.into() })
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
        if !self.blocks() && !signal(&self.target.fd) {
            self.blocks.set(true);
            self.owner.wake();
        }
    }
}

impl Drop for CallFd {
    fn drop(&mut self) {
        let mut ring = self.owner.local().interrupts.ring.borrow_mut();
        ring.iter_mut().for_each(|ring| ring.forget(&self.target));
    }
}

pub(crate) struct InterruptBatcher {
    /// `None` where io_uring is not available.
    ring: RefCell<Option<WriteRing>>,
    rings_opened: Cell<u64>,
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
            rings_opened: 0.into(),
            waiting: Vec::with_capacity(MAX_BATCH).into(),
            due: Ticks::MAX.into(),
            max_delay: clock::ticks(MAX_DELAY),
            count_in_turn: 0.into(),
            is_batching: false.into(),
        }
    }

    pub fn open_ring(&self) {
        self.rings_opened.update(|count| count + 1);
        self.ring.replace(WriteRing::open(self.rings_opened.get()));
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
        let batched = (self.ring.borrow_mut().as_mut().filter(|_| waiting.len() > 1))
            .map(|ring| ring.signal(waiting.iter().map(|call| &call.target)));
        // A bit for each interrupt that is still to be sent.
        let (unsent, is_stuck) = batched.map_or((u64::MAX, false), |unsent| (unsent, unsent != 0));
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
    use std::io::Read;
    use std::os::unix::net::UnixStream;

    #[test]
    fn every_interrupt_of_a_busy_turn_arrives_though_one_peer_blocks() {
        crate::watchdog::start();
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
        rustix::io::write(&interrupts[20].target.fd, &(u64::MAX - 2).to_ne_bytes()).unwrap();
        round();
        round();
        assert!(interrupts.remove(20).blocks());
        for call in interrupts {
            let mut count = [0; 8];
            rustix::io::read(&call.target.fd, &mut count).unwrap();
            assert!(u64::from_ne_bytes(count) >= 3 && !call.blocks());
        }
    }

    #[test]
    fn eventfd_that_takes_the_slot_of_a_closed_one_gets_only_its_own_interrupts() {
        let (mut reactor, waker) = (InlineReactor::new(Duration::ZERO).unwrap(), Waker::new());
        waker.local().interrupts.open_ring();
        let mut peers = Vec::new();
        for rounds in [2, 3] {
            let fds = [(); 3].map(|()| eventfd(0, EventfdFlags::NONBLOCK).unwrap());
            let calls = fds.each_ref().map(|fd| CallFd::new(fd.try_clone().unwrap(), &waker));
            for _ in 0..rounds {
                calls.iter().for_each(|call| call.signal(0));
                reactor.turn(&mut clock::now());
            }
            peers.extend(fds);
        }
        let count = |fd| {
            let mut count = [0; 8];
            rustix::io::read(fd, &mut count).unwrap();
            u64::from_ne_bytes(count)
        };
        assert_eq!(Vec::from_iter(peers.iter().map(count)), [2, 2, 2, 3, 3, 3]);
    }

    #[test]
    fn ring_keeps_no_dropped_descriptor_open() {
        let (mut reactor, waker) = (InlineReactor::new(Duration::ZERO).unwrap(), Waker::new());
        waker.local().interrupts.open_ring();
        // Unlike an eventfd, a socket shows its peer when it is closed.
        let (ours, mut peer) = UnixStream::pair().unwrap();
        let call = CallFd::new(ours.into(), &waker);
        for _ in 0..4 {
            call.signal(0);
            call.signal(0);
            reactor.turn(&mut clock::now());
        }
        drop(call);
        peer.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        assert_eq!(peer.read_to_end(&mut Vec::new()).unwrap(), size_of::<[u64; 8]>());
    }
}
