//! When to call a guest that has asked for it. A call costs us a system call and the guest an
//! interrupt, so one that follows hard on another waits for more completions to join it.
//!
//! It waits only while the device still has most of the queue's requests. So a queue with one
//! request is never delayed, and a deep one never runs dry for it.

use reactor::{Call, Ticks, clock};
use std::rc::Rc;
use std::time::Duration;

/// The longest that a call waits.
const GAP: Duration = Duration::from_micros(30);

pub struct Calls {
    call: Option<Rc<Call>>,
    gap_ticks: Ticks,
    last: Ticks,
    /// While a call waits, how few requests in flight end the wait.
    owed_at_depth: Option<usize>,
}

impl Calls {
    pub fn new(call: Option<Rc<Call>>) -> Self {
        Self { call, gap_ticks: clock::ticks(GAP), last: 0, owed_at_depth: None }
    }

    /// The guest wants a call, for requests that were among `in_flight_before`.
    #[inline]
    pub fn owe(&mut self, in_flight_before: usize) {
        self.owed_at_depth.get_or_insert(in_flight_before - in_flight_before / 4);
    }

    #[inline]
    pub fn is_owed(&self) -> bool {
        self.owed_at_depth.is_some()
    }

    #[inline]
    pub fn call_if_due(&mut self, in_flight: usize, now: Ticks) {
        let is_due = |depth: &mut usize| {
            in_flight < (*depth).max(1) || now.wrapping_sub(self.last) >= self.gap_ticks
        };
        if self.owed_at_depth.take_if(is_due).is_some() {
            self.last = now;
            self.call.iter().for_each(|call| call.make(now));
        }
    }

    /// Whether the peer has made a call block since this was last asked. No more are made then.
    #[inline]
    pub fn take_blocked(&mut self) -> bool {
        self.call.take_if(|call| call.blocks()).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_put_off(before: usize, after: usize, since_last: Duration) -> bool {
        let mut calls = Calls::new(None);
        calls.owe(before);
        calls.call_if_due(after, clock::ticks(since_last));
        calls.is_owed()
    }

    #[test]
    fn call_waits_only_soon_after_another_and_while_most_requests_are_out() {
        assert!(is_put_off(32, 24, GAP / 2));
        assert!(!is_put_off(32, 24, GAP));
        for (before, after) in [(0, 0), (1, 0), (2, 1), (3, 2), (32, 23)] {
            assert!(!is_put_off(before, after, Duration::ZERO), "{before} to {after}");
        }
    }
}
