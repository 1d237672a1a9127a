//! Writes many eventfds with one system call, through a small io_uring. Each is registered with the
//! ring when it is first written, which saves the kernel a seventh of the work.

use crate::interruptible;
use io_uring::{IoUring, opcode, types};
use std::cell::Cell;
use std::os::fd::{AsRawFd, OwnedFd};

pub(super) const MAX_BATCH: usize = 32;
/// Any further eventfds are written by their descriptors.
const SLOTS: u32 = 1024;
static ONE: u64 = 1;

/// An eventfd, and its place in a ring.
pub(super) struct Target {
    pub fd: OwnedFd,
    /// The serial number of the last ring that it met, and its slot there if it got one.
    place: Cell<Option<(u64, Option<u32>)>>,
}

impl Target {
    pub fn new(fd: OwnedFd) -> Self {
        Self { fd, place: None.into() }
    }
}

pub(super) struct WriteRing {
    ring: IoUring,
    /// Tells this ring from those that it replaced.
    serial: u64,
    free_slots: Vec<u32>,
}

impl WriteRing {
    /// `None` where io_uring is not available.
    pub fn open(serial: u64) -> Option<Self> {
        let ring = IoUring::new(MAX_BATCH as u32).ok()?;
        let slots = ring.submitter().register_files_sparse(SLOTS).map_or(0, |()| SLOTS);
        Some(Self { ring, serial, free_slots: (0..slots).rev().collect() })
    }

    /// Writes each of at most [`MAX_BATCH`] eventfds. Returns a bit for each write that did not
    /// complete at once. If there is any, the ring must be dropped, which cancels them.
    pub fn signal<'a>(&mut self, targets: impl Iterator<Item = &'a Target>) -> u64 {
        let mut unsent = 0;
        for (target, number) in targets.zip(0..) {
            let data = (&raw const ONE).cast();
            let write = match self.slot_of(target) {
                Some(slot) => opcode::Write::new(types::Fixed(slot), data, 8),
                None => opcode::Write::new(types::Fd(target.fd.as_raw_fd()), data, 8),
            };
            // SAFETY: the data is static, and the descriptor is open until the entry is taken or
            // the ring is closed.
            unsafe { self.ring.submission().push(&write.build().user_data(number)) }
                .expect("the ring was empty");
            unsent |= 1 << number;
        }
        let _ = interruptible(|| self.ring.submit());
        // As for a plain write, an eventfd that is full has been signalled already.
        let is_sent = |result| result > 0 || result == -libc::EAGAIN;
        let sent = self.ring.completion().filter(|entry| is_sent(entry.result()));
        sent.fold(unsent, |unsent, entry| unsent & !(1 << entry.user_data()))
    }

    #[inline]
    fn slot_of(&mut self, target: &Target) -> Option<u32> {
        match target.place.get() {
            Some((serial, slot)) if serial == self.serial => slot,
            _ => self.register(target),
        }
    }

    #[cold]
    fn register(&mut self, target: &Target) -> Option<u32> {
        let fd = [target.fd.as_raw_fd()];
        let submitter = self.ring.submitter();
        let slot =
            self.free_slots.pop_if(|slot| submitter.register_files_update(*slot, &fd).is_ok());
        target.place.set(Some((self.serial, slot)));
        slot
    }

    /// Lets go of an eventfd, which the ring would otherwise keep open.
    pub fn forget(&mut self, target: &Target) {
        if let Some((serial, Some(slot))) = target.place.take()
            && serial == self.serial
        {
            let _ = self.ring.submitter().register_files_update(slot, &[-1]);
            self.free_slots.push(slot);
        }
    }
}
