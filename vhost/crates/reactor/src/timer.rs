//! Wakes a sleeping poller at a given time.

use crate::{Ticks, Waker, Watch, clock};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

pub struct Timer(Watch<OwnedFd>);

impl Timer {
    pub fn new(waker: &Waker) -> io::Result<Self> {
        let fd = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        Ok(Self(waker.watch(fd)?))
    }

    /// Replaces any earlier deadline.
    pub fn set(&self, deadline: Ticks) {
        let seconds = deadline.saturating_sub(clock::now()) as f64 / clock::rate() as f64;
        // A delay of zero would turn the timer off.
        let delay = Duration::from_secs_f64(seconds) + Duration::from_nanos(1);
        let spec = Itimerspec {
            it_interval: Timespec { tv_sec: 0, tv_nsec: 0 },
            it_value: Timespec::try_from(delay).expect("64 bits of ticks fit in a timespec"),
        };
        timerfd_settime(self.0.fd(), TimerfdTimerFlags::empty(), &spec).expect("the time is valid");
    }
}
