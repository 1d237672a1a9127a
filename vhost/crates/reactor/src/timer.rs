//! Each poller's deadline. A busy reactor only compares the earliest with its clock, so setting
//! one costs no system call. Only a reactor that blocks sets the kernel's timer.

use crate::{Ticks, clock};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

const NEVER: Ticks = Ticks::MAX;

pub(crate) struct Timers {
    /// By task id.
    deadlines: RefCell<Vec<Ticks>>,
    earliest: Cell<Ticks>,
    pub fd: OwnedFd,
}

impl Timers {
    pub fn new() -> io::Result<Self> {
        let fd = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        Ok(Self { deadlines: RefCell::default(), earliest: Cell::new(NEVER), fd })
    }

    pub fn resize(&self, tasks: usize) {
        self.deadlines.borrow_mut().resize(tasks, NEVER);
    }

    #[inline]
    pub fn set(&self, id: usize, deadline: Ticks) {
        let own = &mut self.deadlines.borrow_mut()[id];
        *own = deadline.min(*own);
        self.earliest.set(deadline.min(self.earliest.get()));
    }

    pub fn is_set(&self, id: usize) -> bool {
        self.deadlines.borrow()[id] != NEVER
    }

    #[inline]
    pub fn is_due(&self, now: Ticks) -> bool {
        self.earliest.get() <= now
    }

    /// Passes the id of each task whose deadline has come to `wake`.
    pub fn expire(&self, now: Ticks, mut wake: impl FnMut(usize)) {
        let mut earliest = NEVER;
        for (id, deadline) in self.deadlines.borrow_mut().iter_mut().enumerate() {
            if *deadline <= now {
                *deadline = NEVER;
                wake(id);
            }
            earliest = earliest.min(*deadline);
        }
        self.earliest.set(earliest);
    }

    /// Has the descriptor fire at the earliest deadline.
    pub fn arm(&self) {
        if self.earliest.get() == NEVER {
            return;
        }
        let ticks = self.earliest.get().saturating_sub(clock::now());
        // A delay of zero would turn the timer off.
        let delay =
            Duration::from_secs_f64(ticks as f64 / clock::rate() as f64) + Duration::from_nanos(1);
        let spec = Itimerspec {
            it_interval: Timespec { tv_sec: 0, tv_nsec: 0 },
            it_value: Timespec::try_from(delay).expect("64 bits of ticks fit in a timespec"),
        };
        timerfd_settime(&self.fd, TimerfdTimerFlags::empty(), &spec).expect("the time is valid");
    }
}
