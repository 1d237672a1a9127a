//! The threads behind [`Work`](super::Work): workers that come and go, and one manager.
//!
//! At most `MAX_ACTIVE` workers are given work at a time, not counting those found blocked. Only
//! the manager starts workers, so a reactor never waits for that and no worker inherits its core.

use super::{Item, Rerun};
use crate::CpuSet;
use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

const MAX_ACTIVE: usize = 16;
/// A worker that is asleep in a run of this age counts as blocked. One that computes, or waits for
/// a core, does not: more threads would only slow it further.
const BLOCKED_AFTER: Duration = Duration::from_millis(4);
/// A run of this age counts as blocked whatever it does, such as pinning a large guest's memory.
const ALWAYS_BLOCKED_AFTER: Duration = Duration::from_millis(250);
/// How often the manager looks for blocked workers while work is waiting.
const CHECK_PERIOD: Duration = Duration::from_millis(2);
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
/// Under 2 MiB, so that the kernel cannot back it with a hugepage.
const STACK_BYTES: usize = 1 << 20;

/// A worker's thread id in the kernel.
type Tid = i32;

enum Activity {
    Idle,
    /// It has been handed this item, and has yet to wake up.
    Assigned(Arc<Item>),
    Running {
        since: Instant,
    },
    Blocked,
}

struct Worker {
    thread: Thread,
    activity: Activity,
}

struct State {
    /// Items that wait for a worker, oldest first.
    ready: VecDeque<Arc<Item>>,
    /// Items that have asked to run again later, by their address.
    delayed: BTreeMap<usize, (Instant, Arc<Item>)>,
    workers: BTreeMap<Tid, Worker>,
    /// A stack, so that light load keeps reusing one worker and the rest time out.
    idle: Vec<Tid>,
    /// Workers that are starting, assigned or running.
    active_count: usize,
    /// Workers that have yet to look at the ready queue.
    starting_count: usize,
}

static STATE: Mutex<State> = Mutex::new(State {
    ready: VecDeque::new(),
    delayed: BTreeMap::new(),
    workers: BTreeMap::new(),
    idle: Vec::new(),
    active_count: 0,
    starting_count: 0,
});
static MANAGER: OnceLock<Thread> = OnceLock::new();
static ITEM_COUNT: AtomicUsize = AtomicUsize::new(0);

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap()
}

/// Starts the manager, unless it runs already. It and its workers keep off `reactor_cores` if the
/// process has any other core.
pub(crate) fn start(reactor_cores: Option<&CpuSet>) {
    MANAGER.get_or_init(|| {
        let cores = reactor_cores.map(|cores| CpuSet::allowed().avoiding(cores));
        let manager = thread::Builder::new().name("blocking_mgr".into()).spawn(move || {
            if let Some(Err(error)) = cores.map(|cores| cores.pin_current_thread()) {
                tracing::warn!("cannot keep blocking work off the reactors' cores: {error}");
            }
            manage()
        });
        manager.expect("a thread can be started").thread().clone()
    });
}

fn wake_manager() {
    MANAGER.get().expect("started with the first item").unpark();
}

/// Room for one item in the ready queue, so that queueing it never allocates.
pub(super) struct QueueSlot(());

impl QueueSlot {
    pub fn reserve() -> Self {
        start(None);
        let count = ITEM_COUNT.fetch_add(1, Relaxed) + 1;
        state().ready.reserve(count);
        Self(())
    }
}

impl Drop for QueueSlot {
    fn drop(&mut self) {
        ITEM_COUNT.fetch_sub(1, Relaxed);
    }
}

/// Where an item joins the ready queue.
pub(super) enum Position {
    First,
    Last,
}

/// Tells the thread pool that the calling run is about to block, so that other work need not wait
/// until that is noticed. It has no effect on any other thread.
pub fn expect_to_block() {
    let mut state = state();
    if let Some(worker) = state.workers.get_mut(&current_tid())
        && matches!(worker.activity, Activity::Running { .. })
    {
        worker.activity = Activity::Blocked;
        state.active_count -= 1;
        if !state.ready.is_empty() {
            wake_manager();
        }
    }
}

fn current_tid() -> Tid {
    rustix::thread::gettid().as_raw_nonzero().get()
}

pub(super) fn enqueue(item: Arc<Item>, position: Position) {
    let mut state = state();
    match position {
        Position::First => state.ready.push_front(item),
        Position::Last => state.ready.push_back(item),
    }
    let (worker, is_first) = (state.assign_to_idle_worker(), state.ready.len() == 1);
    drop(state);
    match worker {
        Some(worker) => worker.unpark(),
        // With more items waiting, the manager is already checking periodically.
        None if is_first => wake_manager(),
        None => {}
    }
}

impl State {
    /// Hands the oldest ready item to an idle worker, and returns the thread to unpark.
    fn assign_to_idle_worker(&mut self) -> Option<Thread> {
        if self.active_count >= MAX_ACTIVE || self.ready.is_empty() {
            return None;
        }
        let worker = self.workers.get_mut(&self.idle.pop()?).expect("an idle worker is listed");
        worker.activity = Activity::Assigned(self.ready.pop_front()?);
        self.active_count += 1;
        Some(worker.thread.clone())
    }

    fn set_activity(&mut self, tid: Tid, activity: Activity) -> Activity {
        let worker = self.workers.get_mut(&tid).expect("a worker is listed until it exits");
        std::mem::replace(&mut worker.activity, activity)
    }
}

/// A worker's life. It is counted as active before it starts.
fn work() {
    let tid = current_tid();
    let worker = Worker { thread: thread::current(), activity: Activity::Idle };
    let mut guard = state();
    guard.workers.insert(tid, worker);
    guard.starting_count -= 1;
    drop(guard);
    let mut unfinished = None;
    while let Some(item) = next_item(tid, unfinished.take()) {
        match item.run() {
            Rerun::No => {}
            Rerun::Now => unfinished = Some(item),
            Rerun::After(delay) => schedule_at(&item, Instant::now() + delay),
        }
    }
}

/// The earlier of two times wins, since the item may have run again on another worker by now.
fn schedule_at(item: &Arc<Item>, time: Instant) {
    let mut state = state();
    let entry = state.delayed.entry(Arc::as_ptr(item).addr());
    let (due, _) = entry.or_insert((time, item.clone()));
    if time <= *due {
        *due = time;
        drop(state);
        wake_manager();
    }
}

/// Queues the item that the worker has left `unfinished`, and waits for its next one. Returns
/// `None` when the worker is to exit.
fn next_item(tid: Tid, unfinished: Option<Arc<Item>>) -> Option<Arc<Item>> {
    let running = || Activity::Running { since: Instant::now() };
    let mut guard = state();
    guard.ready.extend(unfinished);
    if !matches!(guard.set_activity(tid, Activity::Idle), Activity::Blocked) {
        guard.active_count -= 1;
    }
    if guard.active_count < MAX_ACTIVE
        && let Some(item) = guard.ready.pop_front()
    {
        guard.active_count += 1;
        guard.set_activity(tid, running());
        return Some(item);
    }
    guard.idle.push(tid);
    if !guard.ready.is_empty() {
        wake_manager();
    }
    let deadline = Instant::now() + IDLE_TIMEOUT;
    loop {
        drop(guard);
        thread::park_timeout(deadline.saturating_duration_since(Instant::now()));
        guard = state();
        if let Activity::Assigned(item) = guard.set_activity(tid, Activity::Idle) {
            guard.set_activity(tid, running());
            return Some(item);
        }
        if Instant::now() >= deadline {
            guard.idle.retain(|&other| other != tid);
            guard.workers.remove(&tid);
            return None;
        }
    }
}

fn manage() -> ! {
    loop {
        let next_due = schedule_due_items();
        if !state().ready.is_empty() {
            mark_blocked_workers();
            add_workers();
        }
        let next_check = (!state().ready.is_empty()).then(|| Instant::now() + CHECK_PERIOD);
        match next_due.into_iter().chain(next_check).min() {
            Some(time) => thread::park_timeout(time.saturating_duration_since(Instant::now())),
            None => thread::park(),
        }
    }
}

/// Schedules the delayed items whose time has come. Returns the time of the next.
fn schedule_due_items() -> Option<Instant> {
    let (now, mut due, mut state) = (Instant::now(), Vec::new(), state());
    state.delayed.retain(|_, (time, item)| {
        if *time <= now {
            due.push(item.clone());
        }
        *time > now
    });
    let next = state.delayed.values().map(|&(time, _)| time).min();
    drop(state);
    due.into_iter().for_each(|item| item.schedule(Position::Last));
    next
}

/// Whether the thread is on a core or waiting for one. Without /proc, age alone decides.
fn is_runnable(tid: Tid) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/self/task/{tid}/stat"));
    stat.is_ok_and(|stat| stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with('R')))
}

fn mark_blocked_workers() {
    let old_run = |(&tid, worker): (&Tid, &Worker)| match worker.activity {
        Activity::Running { since } if since.elapsed() >= BLOCKED_AFTER => Some((tid, since)),
        _ => None,
    };
    let old_runs: Vec<_> = state().workers.iter().filter_map(old_run).collect();
    for (tid, began) in old_runs {
        if began.elapsed() < ALWAYS_BLOCKED_AFTER && is_runnable(tid) {
            continue;
        }
        let mut state = state();
        if let Some(worker) = state.workers.get_mut(&tid)
            && matches!(worker.activity, Activity::Running { since } if since == began)
        {
            worker.activity = Activity::Blocked;
            state.active_count -= 1;
        }
    }
}

/// Wakes or starts a worker for each ready item, as far as the limit allows.
fn add_workers() {
    let mut guard = state();
    while let Some(worker) = guard.assign_to_idle_worker() {
        worker.unpark();
    }
    let unserved = guard.ready.len().saturating_sub(guard.starting_count);
    let count = unserved.min(MAX_ACTIVE.saturating_sub(guard.active_count));
    guard.active_count += count;
    guard.starting_count += count;
    drop(guard);
    for _ in 0..count {
        let builder = thread::Builder::new().name("blocking".into()).stack_size(STACK_BYTES);
        if let Err(error) = builder.spawn(work) {
            // The item stays in the queue, so the next check tries again.
            let mut state = state();
            state.active_count -= 1;
            state.starting_count -= 1;
            drop(state);
            static WARNED: std::sync::Once = std::sync::Once::new();
            WARNED.call_once(|| {
                tracing::warn!("cannot start a thread: {error}; raise the limit on tasks");
            });
        }
    }
}
