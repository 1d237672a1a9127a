//! The dynamic scheduler: a thread that reads the reactors' loads once in each period, and has
//! queues moved as the `balance` crate says. It never waits for a controller.

use crate::controllers::Controllers;
use balance::{Core, History, Limits, Move, Queue};
use reactor::{CpuSet, Reactors, Ticks, clock};
use std::collections::HashMap;
use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::Duration;
use vhost::{Controller, QueueMove};

/// How long a queue may pause for its requests to end, before a move is given up.
pub const MOVE_TIMEOUT: Duration = Duration::from_millis(10);
const MIN_PERIOD: Duration = Duration::from_millis(10);

/// The limits are SPDK's, in percent of a core.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Settings {
    pub is_dynamic: bool,
    pub period_us: u64,
    pub load_limit: u8,
    pub core_limit: u8,
    pub core_busy: u8,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            is_dynamic: false,
            period_us: 1_000_000,
            load_limit: 20,
            core_limit: 80,
            core_busy: 95,
        }
    }
}

impl Settings {
    fn limits(&self) -> Limits {
        /// A core is filled only to this fraction below `busy`, or it would soon be emptied again.
        const HYSTERESIS: f64 = 0.1;
        let [light, full, busy] =
            [self.load_limit, self.core_limit, self.core_busy].map(|it| f64::from(it) / 100.0);
        Limits { light, full: full.min(busy * (1.0 - HYSTERESIS)), busy }
    }
}

#[derive(Default)]
pub struct Scheduler {
    settings: Mutex<Settings>,
    /// The thread ends when the sender is dropped. The lock is held across a change.
    thread: Mutex<Option<(mpsc::Sender<()>, JoinHandle<()>)>>,
}

impl Scheduler {
    pub fn settings(&self) -> Settings {
        *self.settings.lock().unwrap()
    }

    pub fn change(
        &self,
        reactors: &Reactors,
        controllers: &Arc<Controllers>,
        change: impl FnOnce(&mut Settings),
    ) -> io::Result<()> {
        let mut thread = self.thread.lock().unwrap();
        let mut settings = self.settings();
        change(&mut settings);
        let start = || {
            let (keep, ended) = mpsc::channel();
            let (reactors, controllers) = (reactors.clone(), Arc::downgrade(controllers));
            let builder = std::thread::Builder::new().name("scheduler".into());
            builder
                .spawn(move || run(&reactors, &controllers, settings, &ended))
                .map(|handle| (keep, handle))
        };
        let is_needed = settings.is_dynamic && reactors.reactors().len() > 1;
        if let Some((keep, old)) =
            std::mem::replace(&mut *thread, is_needed.then(start).transpose()?)
        {
            drop(keep);
            old.join().expect("a panic aborts");
        }
        *self.settings.lock().unwrap() = settings;
        Ok(())
    }
}

fn run(
    reactors: &Reactors,
    controllers: &Weak<Controllers>,
    settings: Settings,
    ended: &mpsc::Receiver<()>,
) {
    let mut balancer = Balancer::new(reactors);
    let period = Duration::from_micros(settings.period_us).max(MIN_PERIOD);
    while ended.recv_timeout(period) == Err(RecvTimeoutError::Timeout)
        && let Some(controllers) = controllers.upgrade()
    {
        balancer.balance(reactors, &controllers, settings.limits());
    }
}

/// The NUMA node of a core. A host without NUMA shows none, and counts as node 0.
fn node_of(core: usize) -> usize {
    let entries = std::fs::read_dir(format!("/sys/devices/system/cpu/cpu{core}"));
    let mut names = entries.into_iter().flatten().flatten().map(|entry| entry.file_name());
    names.find_map(|name| name.to_str()?.strip_prefix("node")?.parse().ok()).unwrap_or(0)
}

#[derive(Default)]
struct TrackedQueue {
    history: History,
    /// The core on which it is expected. If it is found on another, it was moved by an RPC call.
    core: Option<usize>,
    moving: Option<QueueMove>,
}

/// What the thread keeps between periods. Its lists are in the order of the reactors.
struct Balancer {
    cores: Vec<Core>,
    busy_ticks: Vec<Ticks>,
    read_at: Ticks,
    /// By controller and queue index.
    tracked: HashMap<(String, usize), TrackedQueue>,
}

impl Balancer {
    fn new(pool: &Reactors) -> Self {
        let core = |core| Core { node: node_of(core), ..Core::default() };
        let cores: Vec<_> = pool.cores().iter().map(core).collect();
        let mut balancer =
            Self { busy_ticks: vec![0; cores.len()], cores, read_at: 0, tracked: HashMap::new() };
        balancer.read_loads(pool);
        balancer
    }

    /// The load of each reactor's pollers since the last reading.
    fn read_loads(&mut self, pool: &Reactors) -> Vec<HashMap<reactor::TaskId, f64>> {
        let before = std::mem::replace(&mut self.read_at, clock::now());
        let period = self.read_at.saturating_sub(before).max(1) as f64;
        let read = |(reactor, seen): (&reactor::Handle, &mut Ticks)| {
            // A reactor that has had no work is left asleep.
            let has_worked = std::mem::replace(seen, reactor.stats().busy_ticks) != *seen;
            let loads = if has_worked { reactor.take_loads() } else { Vec::new() };
            loads.into_iter().map(|(task, ticks)| (task, ticks as f64 / period)).collect()
        };
        pool.reactors().iter().zip(&mut self.busy_ticks).map(read).collect()
    }

    fn balance(&mut self, reactors: &Reactors, controllers: &Controllers, limits: Limits) {
        let (mut loads, numbers) = (self.read_loads(reactors), reactors.cores());
        let numbers: Vec<_> = numbers.iter().collect();
        let totals: Vec<f64> = loads.iter().map(|tasks| tasks.values().sum()).collect();
        let indexes_of = |set: &CpuSet| {
            Vec::from_iter((0..numbers.len()).filter(|&it| set.contains(numbers[it])))
        };
        let (mut queues, mut owners) =
            (Vec::new(), Vec::<(Arc<Controller>, usize, TrackedQueue)>::new());
        for controller in controllers.list() {
            let allowed = indexes_of(controller.settings().cores());
            let mut near = controller.local_cores().as_ref().map(indexes_of).unwrap_or_default();
            near.retain(|core| allowed.contains(core));
            for (index, number, task) in controller.status().running_queues() {
                let core = numbers.binary_search(&number).expect("it is a reactor's");
                let key = (controller.name().to_owned(), index);
                let mut tracked = self.tracked.remove(&key).unwrap_or_default();
                if let Some(result) = tracked.moving.as_ref().and_then(QueueMove::try_result) {
                    (tracked.moving, tracked.core) = (None, None);
                    if let Err(error) = result {
                        tracing::debug!("{error}");
                    }
                }
                if tracked.core.replace(core).is_some_and(|it| it != core)
                    && tracked.moving.is_none()
                {
                    tracked.history.note_move();
                }
                let mut demand = tracked.history.observe(loads[core].remove(&task).unwrap_or(0.0));
                demand.is_resting |= tracked.moving.is_some();
                queues.push(Queue { core, allowed: allowed.clone(), near: near.clone(), demand });
                owners.push((controller.clone(), index, tracked));
            }
        }
        for (core, others) in self.cores.iter_mut().zip(&loads) {
            core.fixed_load = others.values().sum();
        }
        for Move { queue, to } in balance::plan(&self.cores, &queues, limits) {
            let (controller, index, tracked) = &mut owners[queue];
            tracked.history.note_move();
            tracked.moving = Some(controller.move_queue(*index, numbers[to], MOVE_TIMEOUT));
        }
        self.cores.iter_mut().zip(totals).for_each(|(core, total)| core.earlier_load = total);
        let keyed =
            |(it, index, tracked): (Arc<Controller>, _, _)| ((it.name().into(), index), tracked);
        self.tracked = owners.into_iter().map(keyed).collect();
    }
}
