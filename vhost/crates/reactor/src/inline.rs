//! A reactor on a thread that has a loop of its own, such as a load generator's.

use crate::event_loop::{BUSY_EVENT_PERIOD, EventLoop, IDLE_EVENT_PERIOD, Woken};
use crate::task::Local;
use crate::{Ticks, Waker, clock};
use rustix::event::epoll;
use std::io;
use std::time::Duration;

/// How often to call epoll while no poller sleeps. The call then only serves to let io_uring post
/// its completions.
const QUIET_EVENT_PERIOD: Duration = Duration::from_millis(1);

/// Makes the calling thread a reactor, whose pollers run only within [`InlineReactor::turn`].
pub struct InlineReactor {
    event_loop: EventLoop,
    last_events: Ticks,
    idle_period: Ticks,
    busy_period: Ticks,
    quiet_period: Ticks,
}

impl InlineReactor {
    /// A poller that expects work stays awake for `idle_poll_time`. A thread can do this once.
    pub fn new(idle_poll_time: Duration) -> io::Result<Self> {
        let local = Local::install(epoll::create(epoll::CreateFlags::CLOEXEC)?)?;
        Ok(Self {
            event_loop: EventLoop::new(local, idle_poll_time),
            last_events: 0,
            idle_period: clock::ticks(IDLE_EVENT_PERIOD),
            busy_period: clock::ticks(BUSY_EVENT_PERIOD),
            quiet_period: clock::ticks(QUIET_EVENT_PERIOD),
        })
    }

    /// Polls each awake poller once, and brings `now` up to date. Returns whether any had work.
    #[inline]
    pub fn turn(&mut self, now: &mut Ticks) -> bool {
        let busy = self.event_loop.turn(now);
        let since = now.wrapping_sub(self.last_events);
        if since >= self.busy_period
            && !self.event_loop.is_all_asleep()
            && (since >= self.quiet_period || self.event_loop.sleepers().next().is_some())
        {
            self.check_events(Some(Duration::ZERO));
        }
        busy
    }

    /// Call it after a turn without work. If all pollers sleep, it blocks until one is woken or
    /// `timeout` has passed.
    pub fn wait_for_events(&mut self, timeout: Option<Duration>) {
        if self.event_loop.is_all_asleep() {
            self.check_events(timeout);
        } else if clock::now().wrapping_sub(self.last_events) >= self.idle_period {
            self.check_events(Some(Duration::ZERO));
        }
    }

    fn check_events(&mut self, timeout: Option<Duration>) {
        if self.event_loop.wait(timeout) == Woken::ByKernel {
            // A ring has completions. Polling all is cheaper than a second call to learn which.
            self.event_loop.sleepers().for_each(Waker::wake);
        }
        self.last_events = clock::now();
    }
}

impl Drop for InlineReactor {
    /// Lets the pollers of closed queues finish.
    fn drop(&mut self) {
        self.event_loop.turn(&mut clock::now());
    }
}
