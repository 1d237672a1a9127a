//! Limits how often a peer can make us log, so that it neither fills a disk nor pushes other
//! lines out of a journal.

use std::time::{Duration, Instant};

const BURST: u32 = 100;
const PERIOD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Ration {
    /// When all lines so far are paid for.
    paid_at: Option<Instant>,
    /// Whether the shortage has been announced since the ration was last whole.
    is_announced: bool,
}

impl Ration {
    /// Whether a line about `name` may be logged now.
    pub fn take(&mut self, name: &str) -> bool {
        let now = Instant::now();
        let owed_until = self.paid_at.filter(|time| *time > now);
        self.is_announced &= owed_until.is_some();
        let paid_at = owed_until.unwrap_or(now) + PERIOD;
        if paid_at <= now + BURST * PERIOD {
            self.paid_at = Some(paid_at);
            return true;
        }
        if !std::mem::replace(&mut self.is_announced, true) {
            tracing::warn!("{name}: too many messages; only one a second is logged");
        }
        false
    }
}
