//! The dynamic scheduler: a thread that reads the reactors' loads once in each period, and has
//! queues moved as the `balance` crate says. It never waits for a controller.

use crate::target::Target;
use balance::{Core, History, Limits, Move, Queue};
use reactor::{CpuSet, Pool, Ticks, clock};
use std::collections::HashMap;
use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::Duration;
use vhost::{Controller, QueueMove};

/// How long a queue may pause for its requests to end, before a move is given up.
pub const MOVE_PATIENCE: Duration = Duration::from_millis(10);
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
        /// Cores are filled to at least this much under `busy`, or they would be emptied again.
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
        target: &Arc<Target>,
        change: impl FnOnce(&mut Settings),
    ) -> io::Result<()> {
        let mut thread = self.thread.lock().unwrap();
        let mut settings = self.settings();
        change(&mut settings);
        let start = || {
            let ((keep, ended), target) = (mpsc::channel(), Arc::downgrade(target));
            let builder = std::thread::Builder::new().name("scheduler".into());
            builder.spawn(move || run(&target, settings, &ended)).map(|handle| (keep, handle))
        };
        let is_needed = settings.is_dynamic && target.reactors.reactors().len() > 1;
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

fn run(target: &Weak<Target>, settings: Settings, ended: &mpsc::Receiver<()>) {
    let Some(mut view) = target.upgrade().map(|target| View::new(&target.reactors)) else { return };
    let period = Duration::from_micros(settings.period_us).max(MIN_PERIOD);
    while ended.recv_timeout(period) == Err(RecvTimeoutError::Timeout)
        && let Some(target) = target.upgrade()
    {
        view.balance(&target, settings.limits());
    }
}

/// A host without NUMA has no such link, and one node.
fn node_of(core: usize) -> usize {
    let entries = std::fs::read_dir(format!("/sys/devices/system/cpu/cpu{core}"));
    let mut names = entries.into_iter().flatten().flatten().map(|entry| entry.file_name());
    names.find_map(|name| name.to_str()?.strip_prefix("node")?.parse().ok()).unwrap_or(0)
}

#[derive(Default)]
struct Known {
    history: History,
    /// Where it should be. Anywhere else, it has been moved by hand.
    core: Option<usize>,
    moving: Option<QueueMove>,
}

/// What the thread keeps between periods. Its lists are in the order of the pool's reactors.
struct View {
    cores: Vec<Core>,
    busy_ticks: Vec<Ticks>,
    read_at: Ticks,
    /// By controller and queue index.
    known: HashMap<(String, usize), Known>,
}

impl View {
    fn new(pool: &Pool) -> Self {
        let core = |core| Core { node: node_of(core), ..Core::default() };
        let cores: Vec<_> = pool.cores().iter().map(core).collect();
        let mut view =
            Self { busy_ticks: vec![0; cores.len()], cores, read_at: 0, known: HashMap::new() };
        view.read_loads(pool);
        view
    }

    /// The load of each reactor's pollers since the last reading.
    fn read_loads(&mut self, pool: &Pool) -> Vec<HashMap<reactor::TaskId, f64>> {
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

    fn balance(&mut self, target: &Target, limits: Limits) {
        let (mut loads, numbers) = (self.read_loads(&target.reactors), target.reactors.cores());
        let numbers: Vec<_> = numbers.iter().collect();
        let totals: Vec<f64> = loads.iter().map(|tasks| tasks.values().sum()).collect();
        let places = |set: &CpuSet| {
            Vec::from_iter((0..numbers.len()).filter(|&it| set.contains(numbers[it])))
        };
        let (mut queues, mut owners) = (Vec::new(), Vec::<(Arc<Controller>, usize, Known)>::new());
        for controller in target.controllers() {
            let allowed = places(controller.settings().cores());
            let mut near = controller.local_cores().as_ref().map(places).unwrap_or_default();
            near.retain(|core| allowed.contains(core));
            for (index, number, task) in controller.status().running_queues() {
                let core = numbers.binary_search(&number).expect("it is a reactor's");
                let key = (controller.name().to_owned(), index);
                let mut known = self.known.remove(&key).unwrap_or_default();
                if let Some(result) = known.moving.as_ref().and_then(QueueMove::try_result) {
                    (known.moving, known.core) = (None, None);
                    if let Err(error) = result {
                        tracing::debug!("{error}");
                    }
                }
                if known.core.replace(core).is_some_and(|it| it != core) && known.moving.is_none() {
                    known.history.note_move();
                }
                let mut demand = known.history.observe(loads[core].remove(&task).unwrap_or(0.0));
                demand.is_resting |= known.moving.is_some();
                queues.push(Queue { core, allowed: allowed.clone(), near: near.clone(), demand });
                owners.push((controller.clone(), index, known));
            }
        }
        for (core, others) in self.cores.iter_mut().zip(&loads) {
            core.fixed_load = others.values().sum();
        }
        for Move { queue, to } in balance::plan(&self.cores, &queues, limits) {
            let (controller, index, known) = &mut owners[queue];
            known.history.note_move();
            known.moving = Some(controller.move_queue(*index, numbers[to], MOVE_PATIENCE));
        }
        self.cores.iter_mut().zip(totals).for_each(|(core, total)| core.earlier_load = total);
        let keyed =
            |(it, index, known): (Arc<Controller>, _, _)| ((it.name().into(), index), known);
        self.known = owners.into_iter().map(keyed).collect();
    }
}
