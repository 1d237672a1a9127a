//! What control threads see: starting reactors, sending them jobs, and choosing one for a queue.

use crate::event_loop::{EventLoop, MAILBOX};
use crate::task::Local;
use crate::{CpuSet, Error, EventFd, IDLE_POLL_TIME, TaskId, Ticks, clock};
use rustix::event::epoll;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};

pub(crate) enum Message {
    Job(Box<dyn FnOnce() + Send>),
    Wake(TaskId),
    TakeLoads(mpsc::Sender<Vec<(TaskId, Ticks)>>),
    End,
}

/// What a reactor publishes. Aligned so that two reactors never write one cache line.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct SharedStats {
    pub busy_ticks: AtomicU64,
    pub sleeping: AtomicBool,
}

struct HandleState {
    core: usize,
    tid: i32,
    started: Ticks,
    messages: mpsc::Sender<Message>,
    doorbell: Arc<EventFd>,
    shared: Arc<SharedStats>,
    /// The names of the queues placed here.
    queue_names: Mutex<Vec<String>>,
}

impl HandleState {
    fn send(&self, message: Message) {
        self.messages.send(message).expect("a reactor outlives its handles");
        self.doorbell.signal();
    }
}

impl Drop for HandleState {
    fn drop(&mut self) {
        self.send(Message::End);
    }
}

#[derive(Debug)]
pub struct Stats {
    pub core: usize,
    pub tid: i32,
    pub busy_ticks: Ticks,
    pub idle_ticks: Ticks,
    pub sleeping: bool,
    pub queue_names: Vec<String>,
}

/// A reactor, from any thread. The reactor ends with its last handle.
#[derive(Clone)]
pub struct Handle(Arc<HandleState>);

impl Handle {
    fn start(core: usize, on_start: fn()) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let doorbell = Arc::new(EventFd::new()?);
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&epoll, &doorbell, epoll::EventData::new_u64(MAILBOX), flags)?;
        let (messages, mailbox) = mpsc::channel();
        let (report, started) = mpsc::channel();
        let shared = Arc::<SharedStats>::default();
        // The thread holds the doorbell too. If the last handle closed it, epoll would forget the
        // event that announces `Message::End`.
        let held = (shared.clone(), doorbell.clone());
        std::thread::Builder::new().name(format!("reactor_{core}")).spawn(move || {
            let (shared, _doorbell) = held;
            let pinned = CpuSet::single(core).pin_current_thread();
            match pinned.and_then(|()| Local::install(epoll)) {
                Err(error) => drop(report.send(Err(error))),
                Ok(local) => {
                    local.interrupts.open_ring();
                    let _ = report.send(Ok(rustix::thread::gettid().as_raw_nonzero().get()));
                    on_start();
                    // A thread's first interruptible call allocates, so make it before the I/O path
                    // does.
                    crate::interruptible(|| ());
                    EventLoop::new(local, IDLE_POLL_TIME).run(&shared, &mailbox);
                }
            }
        })?;
        let tid = started.recv().expect("the thread reports")?;
        let (started, queue_names) = (clock::now(), Mutex::default());
        Ok(Self(Arc::new(HandleState {
            core,
            tid,
            started,
            messages,
            doorbell,
            shared,
            queue_names,
        })))
    }

    pub fn core(&self) -> usize {
        self.0.core
    }

    /// Runs a short job on the reactor, after those sent before it.
    pub fn send(&self, job: impl FnOnce() + Send + 'static) {
        self.0.send(Message::Job(Box::new(job)));
    }

    /// Has a poller polled once more. If it is gone, another may be polled needlessly.
    pub fn wake(&self, task: TaskId) {
        self.0.send(Message::Wake(task));
    }

    /// Runs a short job on the reactor and waits for its result. Never call it on a reactor.
    pub fn call<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        let (sender, result) = mpsc::channel();
        self.send(move || drop(sender.send(job())));
        result.recv().expect("a reactor runs every job")
    }

    /// Leaves this much free and resident memory in the heap of the reactor's thread. The reactor
    /// polls nothing meanwhile. Never call it on a reactor.
    pub fn grow_heap(&self, bytes: usize) {
        /// malloc gives a block of twice this size a mapping of its own.
        const BLOCK_BYTES: usize = 64 << 10;
        self.call(move || {
            let mut blocks =
                Vec::from_iter((0..bytes / BLOCK_BYTES).map(|_| vec![1u8; BLOCK_BYTES]));
            // malloc returns only the top of a heap to the kernel, so the last block stays there.
            std::mem::forget(std::hint::black_box(&mut blocks).pop());
        });
    }

    /// The pollers that had work since the last call, and for how long. Never call it on a reactor.
    pub fn take_loads(&self) -> Vec<(TaskId, Ticks)> {
        let (reply, loads) = mpsc::channel();
        self.0.send(Message::TakeLoads(reply));
        loads.recv().expect("a reactor answers every message")
    }

    pub fn stats(&self) -> Stats {
        let HandleState { core, tid, started, shared, queue_names, .. } = &*self.0;
        let busy_ticks = shared.busy_ticks.load(Relaxed);
        Stats {
            core: *core,
            tid: *tid,
            busy_ticks,
            idle_ticks: clock::now().saturating_sub(started + busy_ticks),
            sleeping: shared.sleeping.load(Relaxed),
            queue_names: queue_names.lock().unwrap().clone(),
        }
    }
}

/// A queue's place on a reactor. It counts as load there until it is dropped.
pub struct Placement {
    pub reactor: Handle,
    name: String,
}

impl Drop for Placement {
    fn drop(&mut self) {
        let mut queue_names = self.reactor.0.queue_names.lock().unwrap();
        let index = queue_names.iter().position(|name| *name == self.name).expect("it was placed");
        queue_names.remove(index);
    }
}

/// One reactor for each core of a set.
#[derive(Clone)]
pub struct Reactors {
    cores: CpuSet,
    reactors: Arc<[Handle]>,
}

impl Reactors {
    /// `on_start` runs first on each reactor, once it is pinned.
    pub fn start(cores: &CpuSet, on_start: fn()) -> Result<Self, Error> {
        cores.check_within(&CpuSet::usable())?;
        crate::watchdog::start();
        crate::blocking::start(Some(cores));
        let reactors = cores.iter().map(|core| Handle::start(core, on_start));
        Ok(Self { cores: cores.clone(), reactors: reactors.collect::<io::Result<_>>()? })
    }

    pub fn cores(&self) -> &CpuSet {
        &self.cores
    }

    pub fn reactors(&self) -> &[Handle] {
        &self.reactors
    }

    pub fn on_core(&self, core: usize) -> Option<&Handle> {
        self.reactors.iter().find(|reactor| reactor.core() == core)
    }

    /// Pins each reactor again whose affinity has widened. Before Linux 6.2, that happens to every
    /// thread when the cpusets change, as they do when libvirt starts its first domain.
    pub fn repin(&self) {
        for HandleState { core, tid, .. } in self.reactors.iter().map(|reactor| &*reactor.0) {
            let thread = rustix::process::Pid::from_raw(*tid);
            let allowed = rustix::thread::sched_getaffinity(thread);
            if allowed.is_ok_and(|allowed| allowed.is_set(*core) && allowed.count() > 1) {
                let mut own = rustix::thread::CpuSet::new();
                own.set(*core);
                // If the cpusets have changed again meanwhile, the next call sees that.
                let _ = rustix::thread::sched_setaffinity(thread, &own);
            }
        }
    }

    /// Places a queue on the reactor of `cores`, a subset of our own, that has the fewest.
    pub fn place(&self, cores: &CpuSet, name: String) -> Placement {
        // All candidates stay locked, so that queues which start together still spread out.
        let (reactor, mut queue_names) = (self.reactors.iter())
            .filter(|reactor| cores.contains(reactor.core()))
            .map(|reactor| (reactor, reactor.0.queue_names.lock().unwrap()))
            .collect::<Vec<_>>()
            .into_iter()
            .min_by_key(|(_, queue_names)| queue_names.len())
            .expect("the cores have reactors");
        queue_names.push(name.clone());
        Placement { reactor: reactor.clone(), name }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Poll, Poller, Waker, Watch, spawn};
    use std::time::Duration;

    const TIMEOUT: Duration = Duration::from_secs(30);

    struct Sleeper {
        _watch: Watch<Arc<EventFd>>,
        log: mpsc::Sender<&'static str>,
    }

    impl Poller for Sleeper {
        fn poll(&mut self, _now: Ticks) -> Poll {
            Poll::Idle
        }

        fn sleep(&mut self) -> bool {
            self.log.send("sleep").is_ok()
        }

        fn wake(&mut self) {
            self.log.send("wake").unwrap();
        }
    }

    #[test]
    fn idle_poller_sleeps_until_each_signal_and_ends_with_its_reactor() {
        let reactors = Reactors::start(&CpuSet::single(CpuSet::allowed().first()), || ()).unwrap();
        let kick = Arc::new(EventFd::new().unwrap());
        let (log, logged) = mpsc::channel();
        let fd = kick.clone();
        reactors.reactors()[0].call(move || {
            let waker = Waker::new();
            spawn(&waker, Sleeper { _watch: waker.watch(fd).unwrap(), log });
        });
        for _ in 0..3 {
            assert_eq!(logged.recv_timeout(TIMEOUT), Ok("sleep"));
            assert!(logged.recv_timeout(Duration::from_millis(20)).is_err());
            kick.signal();
            assert_eq!(logged.recv_timeout(TIMEOUT), Ok("wake"));
        }
        assert_eq!(logged.recv_timeout(TIMEOUT), Ok("sleep"));
        drop(reactors);
        assert_eq!(logged.recv_timeout(TIMEOUT), Err(mpsc::RecvTimeoutError::Disconnected));
    }

    /// Has work once, for this long.
    struct Once {
        work: Option<Duration>,
        is_helper: bool,
        done: mpsc::Sender<()>,
    }

    impl Poller for Once {
        fn poll(&mut self, _now: Ticks) -> Poll {
            let Some(work) = self.work.take() else { return Poll::Idle };
            std::thread::sleep(work);
            self.done.send(()).unwrap();
            Poll::Busy
        }

        fn is_helper(&self) -> bool {
            self.is_helper
        }
    }

    #[test]
    fn load_includes_the_time_of_helpers_and_is_reported_once() {
        let reactors = Reactors::start(&CpuSet::single(CpuSet::allowed().first()), || ()).unwrap();
        let (reactor, (done, logged)) = (&reactors.reactors()[0], mpsc::channel());
        let [task, ..] =
            [(Some(1), false), (Some(20), true), (None, false)].map(|(ms, is_helper)| {
                let once =
                    Once { work: ms.map(Duration::from_millis), is_helper, done: done.clone() };
                reactor.call(|| {
                    let waker = Waker::new();
                    spawn(&waker, once);
                    waker.id()
                })
            });
        (0..2).for_each(|_| logged.recv_timeout(TIMEOUT).unwrap());
        let [(busy, ticks)] = reactor.take_loads()[..] else { panic!("one poller has load") };
        assert!(busy == task && ticks > clock::ticks(Duration::from_millis(20)));
        assert_eq!(reactor.take_loads(), []);
    }

    #[test]
    fn queues_spread_over_the_allowed_reactors() {
        let reactors = Reactors::start(&CpuSet::allowed(), || ()).unwrap();
        let count = reactors.reactors().len() * 2;
        let placed: Vec<_> =
            (0..count).map(|n| reactors.place(reactors.cores(), n.to_string())).collect();
        assert!(reactors.reactors().iter().all(|reactor| reactor.stats().queue_names.len() == 2));
        drop(placed);
        assert!(reactors.reactors().iter().all(|reactor| reactor.stats().queue_names.is_empty()));
    }
}
