//! Limits how often a peer can make us log, so that it neither fills a disk nor pushes other
//! lines out of a journal.

use std::time::{Duration, Instant};

const BURST: u32 = 100;
const PERIOD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct LogLimiter {
    /// When the bucket, which holds `BURST` lines and gains one each `PERIOD`, will be full again.
    full_at: Option<Instant>,
    /// Whether dropping lines has been announced since the bucket was last full.
    is_announced: bool,
}

impl LogLimiter {
    /// Whether a line about `name` may be logged now.
    pub fn take(&mut self, name: &str) -> bool {
        let now = Instant::now();
        let refilling_until = self.full_at.filter(|time| *time > now);
        self.is_announced &= refilling_until.is_some();
        let full_at = refilling_until.unwrap_or(now) + PERIOD;
        if full_at <= now + BURST * PERIOD {
            self.full_at = Some(full_at);
            return true;
        }
        if !std::mem::replace(&mut self.is_announced, true) {
            tracing::warn!("{name}: too many messages; only one a second is logged");
        }
        false
    }
}
