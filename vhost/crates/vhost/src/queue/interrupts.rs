//! Interrupt coalescing. An interrupt costs us a write to the call eventfd and the guest a context
//! switch, so one that closely follows another waits briefly for more completions.
//!
//! It waits only while most of the queue's requests are still in flight. So a queue of depth 1 is
//! never delayed, and a deep queue never runs empty because of the wait.

use reactor::{CallFd, Ticks, clock};
use std::rc::Rc;
use std::time::Duration;

/// The longest that an interrupt is delayed.
const MAX_DELAY: Duration = Duration::from_micros(30);

pub struct InterruptCoalescer {
    call: Option<Rc<CallFd>>,
    max_delay_ticks: Ticks,
    last_sent: Ticks,
    /// Set while an interrupt is delayed. It is sent once fewer requests than this are in flight.
    send_below_depth: Option<usize>,
}

impl InterruptCoalescer {
    pub fn new(call: Option<Rc<CallFd>>) -> Self {
        Self {
            call,
            max_delay_ticks: clock::ticks(MAX_DELAY),
            last_sent: 0,
            send_below_depth: None,
        }
    }

    /// Notes that the guest wants an interrupt. `in_flight_before` is the queue's depth before the
    /// completions that it is for.
    #[inline]
    pub fn request(&mut self, in_flight_before: usize) {
        self.send_below_depth.get_or_insert(in_flight_before - in_flight_before / 4);
    }

    #[inline]
    pub fn is_pending(&self) -> bool {
        self.send_below_depth.is_some()
    }

    #[inline]
    pub fn send_if_due(&mut self, in_flight: usize, now: Ticks) {
        let is_due = |depth: &mut usize| {
            in_flight < (*depth).max(1) || now.wrapping_sub(self.last_sent) >= self.max_delay_ticks
        };
        if self.send_below_depth.take_if(is_due).is_some() {
            self.last_sent = now;
            self.call.iter().for_each(|call| call.signal(now));
        }
    }

    /// Whether a write to the call eventfd has blocked, as a hostile front end can arrange. It
    /// returns true once, and no more interrupts are sent afterwards.
    #[inline]
    pub fn take_blocked(&mut self) -> bool {
        self.call.take_if(|call| call.blocks()).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_delayed(before: usize, after: usize, since_last: Duration) -> bool {
        let mut interrupts = InterruptCoalescer::new(None);
        interrupts.request(before);
        interrupts.send_if_due(after, clock::ticks(since_last));
        interrupts.is_pending()
    }

    #[test]
    fn interrupt_waits_only_soon_after_another_and_while_most_requests_are_in_flight() {
        assert!(is_delayed(32, 24, MAX_DELAY / 2));
        assert!(!is_delayed(32, 24, MAX_DELAY));
        for (before, after) in [(0, 0), (1, 0), (2, 1), (3, 2), (32, 23)] {
            assert!(!is_delayed(before, after, Duration::ZERO), "{before} to {after}");
        }
    }
}
