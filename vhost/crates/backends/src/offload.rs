//! Passes to the blocking thread pool the requests that a reactor cannot hand to the kernel as they
//! are: unaligned buffers, unmap and write-zeroes, and retries of whatever came back unfinished.
//!
//! Each file has a separate queue for unmaps and long write-zeroes, so nothing else waits for them.

use crate::blocking_io;
use crate::file::BackingFile;
use bdev::{Io, IoList, SendList, Status};
use reactor::blocking::{Rerun, Work};
use reactor::{EventFd, Waker, Watch};
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// Indices of a file's two queues.
const ORDINARY: usize = 0;
const BULK: usize = 1;
/// How many requests of each queue may be executing at once.
const CONCURRENCY: [usize; 2] = [2, 1];
/// How many requests one reactor may have in each queue. The rest wait on the reactor.
const DEPTH: usize = 16;
const LOG_PERIOD: Duration = Duration::from_secs(5);

/// Where one reactor's finished requests wait for it.
struct Completions {
    requests: Mutex<SendList>,
    is_ready: AtomicBool,
    eventfd: Arc<EventFd>,
}

struct QueueState {
    requests: VecDeque<(SendList, Arc<Completions>)>,
    /// Indices of the executors that will not look at `requests` until they are scheduled.
    idle_executors: Vec<usize>,
}

struct Queue {
    state: Arc<Mutex<QueueState>>,
    executors: Vec<Work>,
}

impl Queue {
    fn new(file: &Arc<BackingFile>, concurrency: usize) -> Self {
        let idle_executors = (0..concurrency).collect();
        let state = Arc::new(Mutex::new(QueueState { requests: VecDeque::new(), idle_executors }));
        let executor = |index| {
            let (file, queue) = (file.clone(), state.clone());
            let mut executor = Executor { index, file, queue, last_logged: None };
            Work::new(move || executor.execute_next())
        };
        Self { executors: (0..concurrency).map(executor).collect(), state }
    }

    fn push(&self, request: SendList, completions: Arc<Completions>) {
        let mut state = self.state.lock().unwrap();
        state.requests.push_back((request, completions));
        let idle = state.idle_executors.pop();
        drop(state);
        if let Some(index) = idle {
            self.executors[index].schedule();
        }
    }
}

fn queue_index(file: &BackingFile, io: &Io) -> usize {
    if blocking_io::is_bulk(file, io) { BULK } else { ORDINARY }
}

/// Takes one queue's requests, one at a time, on the thread pool.
struct Executor {
    index: usize,
    file: Arc<BackingFile>,
    queue: Arc<Mutex<QueueState>>,
    last_logged: Option<Instant>,
}

impl Executor {
    fn execute_next(&mut self) -> Rerun {
        let mut queue = self.queue.lock().unwrap();
        let Some((mut request, completions)) = queue.requests.pop_front() else {
            queue.idle_executors.push(self.index);
            return Rerun::No;
        };
        drop(queue);
        request.execute(|io| self.execute(io));
        completions.requests.lock().unwrap().append(request);
        completions.is_ready.store(true, Ordering::Release);
        completions.eventfd.signal();
        Rerun::Now
    }

    fn execute(&mut self, io: &Io) -> Status {
        // A request that has already failed comes here only to be logged off the reactor.
        let result = match io.status() {
            Status::Ok => blocking_io::execute(&self.file, io),
            _ => Err(io::Error::other("the device reported an error")),
        };
        let Err(error) = result else { return Status::Ok };
        if self.last_logged.is_none_or(|time| time.elapsed() > LOG_PERIOD) {
            self.last_logged = Some(Instant::now());
            let (op, offset, name) = (io.op(), io.offset_bytes(), &self.file.filename);
            tracing::error!("{op:?} at byte {offset} of {name:?} failed: {error}");
        }
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Status::NoSpace,
            _ => Status::Failed,
        }
    }
}

/// A file and its two queues, which all reactors share.
pub(crate) struct Offload {
    file: Arc<BackingFile>,
    queues: Arc<[Queue; 2]>,
}

impl Offload {
    pub fn new(file: BackingFile) -> Self {
        let file = Arc::new(file);
        Self { queues: Arc::new(CONCURRENCY.map(|count| Queue::new(&file, count))), file }
    }

    pub fn file(&self) -> &Arc<BackingFile> {
        &self.file
    }

    /// Connects the calling reactor to the queues. `waker` is woken when a request has finished.
    pub fn channel(&self, waker: &Waker) -> io::Result<OffloadChannel> {
        let eventfd = Arc::new(EventFd::new()?);
        let watch = waker.watch(eventfd.clone())?;
        let completions =
            Arc::new(Completions { requests: Mutex::default(), is_ready: false.into(), eventfd });
        let (queues, file) = (self.queues.clone(), self.file.clone());
        // Each channel holds a reference, so this is room for all of them, and pushing never
        // allocates.
        for queue in queues.iter() {
            queue.state.lock().unwrap().requests.reserve(DEPTH * Arc::strong_count(&queues));
        }
        let (in_flight, waiting) = Default::default();
        Ok(OffloadChannel { queues, file, completions, in_flight, waiting, watch })
    }
}

impl Drop for Offload {
    /// Waits for the executors, so that the file and its locks are released on return.
    fn drop(&mut self) {
        self.queues.iter().flat_map(|queue| &queue.executors).for_each(Work::cancel);
    }
}

/// One reactor's connection to a file's [`Offload`].
pub(crate) struct OffloadChannel {
    queues: Arc<[Queue; 2]>,
    file: Arc<BackingFile>,
    completions: Arc<Completions>,
    /// For each queue, how many of this reactor's requests it has.
    in_flight: [usize; 2],
    /// For each queue, the requests that wait for room in it.
    waiting: [IoList; 2],
    watch: Watch<Arc<EventFd>>,
}

impl OffloadChannel {
    #[inline]
    pub fn file(&self) -> &BackingFile {
        &self.file
    }

    /// An eventfd that wakes this channel's poller.
    pub fn eventfd(&self) -> BorrowedFd<'_> {
        self.watch.fd().as_fd()
    }

    pub fn send(&mut self, io: Io) {
        let index = queue_index(&self.file, &io);
        self.waiting[index].push(io);
        self.fill(index);
    }

    fn fill(&mut self, index: usize) {
        while self.in_flight[index] < DEPTH
            && let Some(io) = self.waiting[index].pop()
        {
            let mut request = SendList::default();
            request.push(io);
            self.in_flight[index] += 1;
            self.queues[index].push(request, self.completions.clone());
        }
    }

    /// The requests that have finished, each with its status.
    #[inline]
    pub fn reap(&mut self) -> IoList {
        let mut reaped = IoList::default();
        if self.in_flight == [0; 2] || !self.completions.is_ready.swap(false, Ordering::Acquire) {
            return reaped;
        }
        let finished = std::mem::take(&mut *self.completions.requests.lock().unwrap());
        // SAFETY: only this channel's own requests come back to it, and it stays on one thread.
        for io in unsafe { finished.unpack() } {
            let index = queue_index(&self.file, &io);
            self.in_flight[index] -= 1;
            reaped.push(io);
            self.fill(index);
        }
        reaped
    }
}
