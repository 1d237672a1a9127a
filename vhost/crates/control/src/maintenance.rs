//! The thread that finishes what is left over. It retries the pending calls, so that a device is
//! served when it returns, runs the clean-ups that are due, and logs the pools that fill up.

use crate::objects::{self, PoolLevels};
use crate::restore::{Retry, retry_pending};
use crate::save::save;
use crate::target::Target;
use std::sync::Arc;
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_secs(2);
/// After a slow round the thread sleeps for this many times the length of that round.
const BACKOFF_FACTOR: u32 = 3;

/// What the thread remembers between rounds.
#[derive(Default)]
struct Maintenance {
    has_run: bool,
    faulty_bdevs: usize,
    levels: PoolLevels,
}

impl Maintenance {
    fn run_round(&mut self, target: &Arc<Target>) {
        let is_first = !std::mem::replace(&mut self.has_run, true);
        // Before the first round, the start-up has just tried every call.
        let has_restored = !is_first && retry_pending(target, Retry::Safe);
        // A backend may record its fault in its saved call, for the next start to see.
        let leaves = target.bdevs.list().into_iter().filter(|it| it.bases().is_empty());
        let faulty = leaves.filter(|it| it.backend().fault().is_some()).count();
        let have_faults_changed = std::mem::replace(&mut self.faulty_bdevs, faulty) != faulty;
        if is_first || has_restored || have_faults_changed {
            save(target).unwrap_or_else(|error| tracing::error!("{error}"));
        }
        objects::run_due_cleanups(target);
        self.levels.log_changes(target);
    }
}

impl Target {
    /// Call it once this process serves the guests.
    pub fn start_maintenance(self: &Arc<Self>) -> std::io::Result<()> {
        let (target, mut maintenance) = (self.clone(), Maintenance::default());
        let run = move || {
            while !target.gate.is_stopping() {
                let began = Instant::now();
                if let Some(_admission) = target.gate.try_enter_background()
                    && target.is_initialised()
                {
                    maintenance.run_round(&target);
                }
                std::thread::sleep(PERIOD.max(began.elapsed() * BACKOFF_FACTOR));
            }
        };
        std::thread::Builder::new().name("maintenance".into()).spawn(run).map(drop)
    }
}
