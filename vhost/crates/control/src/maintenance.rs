//! The threads that finish what is left over. One retries the pending calls, so that a device is
//! served when it returns. The other runs the clean-ups that are due, which may wait for a device,
//! keeps the reactors pinned, and logs what is running out.

use crate::objects::{self, PoolLevels};
use crate::retry::{Retry, retry_pending};
use crate::save::save;
use crate::target::Target;
use std::sync::Arc;
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_secs(2);
/// After a slow round the thread sleeps for this many times the length of that round.
const BACKOFF_FACTOR: u32 = 3;

fn save_or_log(target: &Target) {
    save(target).unwrap_or_else(|error| tracing::error!("{error}"));
}

#[derive(Default)]
struct Retries {
    /// How many calls were pending after the last round, if there was one.
    pending_count: Option<usize>,
}

impl Retries {
    fn run_round(&mut self, target: &Arc<Target>) {
        // Before the first round, the start-up has just tried every call.
        if self.pending_count.is_some() {
            retry_pending(target, Retry::Periodic);
        }
        let count = target.pending.lock().len();
        if self.pending_count.replace(count) != Some(count) {
            save_or_log(target);
        }
    }
}

#[derive(Default)]
struct Maintenance {
    faulty_bdevs: usize,
    levels: PoolLevels,
    lacks_descriptors: bool,
}

impl Maintenance {
    fn run_round(&mut self, target: &Arc<Target>) {
        target.reactors.repin();
        // A backend may record its fault in its saved call, for the next start to see.
        let leaves = target.bdevs.list().into_iter().filter(|it| it.bases().is_empty());
        let faulty = leaves.filter(|it| it.backend().fault().is_some()).count();
        if std::mem::replace(&mut self.faulty_bdevs, faulty) != faulty {
            save_or_log(target);
        }
        objects::run_due_cleanups(target);
        self.levels.log_changes(target);
        let shortage = rpc::open_files::check_headroom().err();
        if !std::mem::replace(&mut self.lacks_descriptors, shortage.is_some()) {
            shortage.inspect(|error| tracing::error!("more guests may fail to connect: {error}"));
        }
    }
}

impl Target {
    /// Call it once this process serves the guests.
    pub fn start_maintenance(self: &Arc<Self>) -> std::io::Result<()> {
        let (mut retries, mut maintenance) = (Retries::default(), Maintenance::default());
        self.repeat("retries", move |target| retries.run_round(target))?;
        self.repeat("maintenance", move |target| maintenance.run_round(target))
    }

    fn repeat(
        self: &Arc<Self>,
        thread_name: &str,
        mut round: impl FnMut(&Arc<Self>) + Send + 'static,
    ) -> std::io::Result<()> {
        let target = self.clone();
        let run = move || {
            while !target.gate.is_stopping() {
                let began = Instant::now();
                if let Some(_admission) = target.gate.try_enter_background()
                    && target.is_initialised()
                {
                    round(&target);
                }
                std::thread::sleep(PERIOD.max(began.elapsed() * BACKOFF_FACTOR));
            }
        };
        std::thread::Builder::new().name(thread_name.into()).spawn(run).map(drop)
    }
}
