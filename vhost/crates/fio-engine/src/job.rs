//! One fio job: a reactor on fio's own thread, with a channel to each of the job's bdevs.
//!
//! Requests gather while fio works through the completions that it has been given, and reach the
//! device as one batch when it asks for more, as a guest's do.

use crate::error::Error;
use bdev::{Bdev, Channel, Command, IoPool, Status};
use dma::{Buffer, SegmentMut};
use reactor::{InlineReactor, Ticks, Waker, clock};
use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// fio's request.
type IoU = *mut c_void;

/// The fields are in the order in which they must be dropped.
pub struct Job {
    files: Vec<(Arc<Bdev>, Channel)>,
    pool: IoPool,
    /// fio's requests, by the index of ours in the pool.
    in_flight: Vec<IoU>,
    /// Completed requests and their errors. fio has been told of the first `announced`.
    done: VecDeque<(IoU, c_int)>,
    announced: usize,
    now: Ticks,
    waker: Waker,
    reactor: InlineReactor,
    memory: Option<Buffer>,
}

fn errno(status: Status) -> c_int {
    match status {
        Status::Ok => 0,
        Status::OutOfRange => libc::EINVAL,
        Status::ReadOnly => libc::EROFS,
        Status::NoSpace => libc::ENOSPC,
        Status::Failed => libc::EIO,
    }
}

impl Job {
    pub fn new(depth: u32) -> Result<Self, Error> {
        let depth = u16::try_from(depth).map_err(|_| Error::TooDeep(depth))?;
        // Only fio's own thread brings work, so there is nothing to stay awake for.
        let reactor = InlineReactor::new(Duration::ZERO)?;
        Ok(Self {
            files: Vec::new(),
            pool: IoPool::new(depth)?,
            in_flight: vec![std::ptr::null_mut(); depth.into()],
            done: VecDeque::with_capacity(depth.into()),
            announced: 0,
            now: clock::now(),
            waker: Waker::new(),
            reactor,
            memory: None,
        })
    }

    /// Returns the bdev's number in this job.
    pub fn open(&mut self, bdev: Arc<Bdev>, read_only: bool) -> Result<usize, Error> {
        if let Some(number) = self.files.iter().position(|(open, _)| Arc::ptr_eq(open, &bdev)) {
            return Ok(number);
        }
        let channel = Channel::open(&bdev, read_only, &self.waker);
        self.files.push((bdev, channel?));
        Ok(self.files.len() - 1)
    }

    /// Replaces the memory that fio cuts its buffers from.
    pub fn allocate(&mut self, len_bytes: usize) -> Result<*mut u8, dma::Error> {
        self.drain();
        // A job that only trims asks for no memory.
        let memory = Buffer::zeroed(len_bytes.max(1))?;
        if self.files.iter().any(|(bdev, _)| bdev.capabilities().wants_exposed_memory()) {
            memory.expose()?;
        }
        Ok(self.memory.insert(memory).as_mut_ptr())
    }

    /// The pool cannot run out, because fio has no more requests in flight than its size.
    ///
    /// # Safety
    /// The data must stay valid until the request has been reported as an event.
    #[inline]
    pub unsafe fn queue(&mut self, file: usize, command: Command, data: SegmentMut<'_>, io_u: IoU) {
        // SAFETY: the caller keeps the data valid.
        let io = unsafe { self.pool.alloc_with_data(command, &[data]) };
        self.in_flight[io.index()] = io_u;
        self.files[file].1.push(io, self.now);
    }

    /// Waits for `min` completions. Returns how many, up to `max`, fio can now fetch with `event`.
    pub fn wait(&mut self, min: usize, max: usize, timeout: Option<Duration>) -> usize {
        self.done.drain(..self.announced);
        if self.done.len() < min.max(1) {
            let deadline = timeout.map(|timeout| Instant::now() + timeout);
            self.run_until(deadline, |job| job.done.len() >= min.max(1));
        }
        self.announced = self.done.len().min(max);
        self.announced
    }

    pub fn event(&self, number: usize) -> (IoU, c_int) {
        self.done[number]
    }

    fn run_until(&mut self, deadline: Option<Instant>, is_done: impl Fn(&Self) -> bool) {
        self.files.iter_mut().for_each(|(_, channel)| channel.submit());
        loop {
            let busy = self.reactor.turn(&mut self.now);
            for (_, channel) in &mut self.files {
                channel.reap(self.now, |io| {
                    self.done.push_back((self.in_flight[io.index()], errno(io.status())));
                    self.pool.put(io);
                });
            }
            if is_done(self) || self.pool.in_flight() == 0 {
                return;
            }
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if !busy {
                self.reactor.wait_for_events(left);
            }
            if left == Some(Duration::ZERO) {
                return;
            }
        }
    }

    fn drain(&mut self) {
        self.run_until(None, |_| false);
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.drain();
    }
}
