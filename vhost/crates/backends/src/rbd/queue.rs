//! The I/O path. librbd's submission takes locks and waits for its throttles, so a reactor sends
//! each request to the image's submitter on the blocking thread pool, and librbd's callback sends
//! it back.
//!
//! There is no cache: Ceph answers a write once every replica has it on disk. So each completed
//! write is durable, and a flush has nothing to wait for.

use super::api::{Api, Handle};
use super::health::Health;
use super::image::Image;
use bdev::{Command, Engine, Io, IoList, Op, SendList, Status};
use dma::SegmentRef;
use reactor::blocking::{Rerun, Work};
use reactor::{Mailbox, MailboxSender, Poll, Poller, Ticks, Waker};
use std::ffi::c_int;
use std::io;
use std::ops::ControlFlow;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

/// How many requests one reactor has with librbd for one image. The rest wait in a list.
const DEPTH: usize = 128;
/// librbd copies all the data of a call, and makes a request for each object that it touches, so a
/// large request goes in steps.
const DATA_STEP_BYTES: u64 = 4 << 20;
const OTHER_STEP_BYTES: u64 = 256 << 20;
const THICK_PROVISION: c_int = 1;
/// How many jobs the submitter does before other disks get their turn.
const BATCH: usize = 32;
const LOG_PERIOD: Duration = Duration::from_secs(5);
/// How long requests must pause before a temporary lock is given back. A guest that starts on
/// another host waits longer than this.
const TEMPORARY_LOCK_IDLE: Duration = Duration::from_millis(200);

pub enum Job {
    /// Starts the request's next step.
    Step(Box<Request>),
    /// Logs a failure, with its errno, and ends the request.
    Fail(Box<Request>, i32),
    /// Makes the submitter notice a temporary lock that was taken elsewhere.
    Wake,
    /// Releases the image, fails all later jobs, and then closes the channel.
    End(Sender<()>),
}

/// Sends jobs to an image's submitter, from any thread.
#[derive(Clone)]
pub struct JobSender {
    jobs: Sender<Job>,
    submitter: Work,
}

impl JobSender {
    /// Starts a submitter, which holds `image` until it gets [`Job::End`].
    pub fn new(image: Arc<Image>) -> Self {
        let (sender, jobs) = mpsc::channel();
        let mut submitter =
            Some(Submitter { image, jobs, last_job: Instant::now(), last_logged: None });
        let submitter = Work::new(move || match submitter.as_mut().map(Submitter::run) {
            Some(ControlFlow::Continue(rerun)) => rerun,
            Some(ControlFlow::Break(_ended)) => {
                submitter = None;
                Rerun::No
            }
            None => Rerun::No,
        });
        Self { jobs: sender, submitter }
    }

    pub fn send(&self, job: Job) {
        if self.jobs.send(job).is_ok() {
            self.submitter.schedule();
        }
    }
}

pub struct Request {
    io: SendList,
    status: Status,
    command: Command,
    segments: Vec<SegmentRef<'static>>,
    done_bytes: u64,
    /// The data of the step that is under way. librbd keeps the list's address.
    step: Vec<SegmentRef<'static>>,
    /// Set while librbd has the request.
    health: Option<Arc<Health>>,
    api: &'static Api,
    jobs: JobSender,
    completion_sender: MailboxSender<SendList>,
}

impl Request {
    fn step_bytes(&self) -> u64 {
        let max_bytes = if self.segments.is_empty() { OTHER_STEP_BYTES } else { DATA_STEP_BYTES };
        max_bytes.min(self.command.len_bytes - self.done_bytes)
    }

    fn start(mut self: Box<Self>, image: &Image) {
        self.health.insert(image.health.clone()).note_submission();
        if self.command.op.modifies() {
            image.prepare_write();
        }
        let (api, image, op, len) = (image.api, image.handle, self.command.op, self.step_bytes());
        let offset = self.command.offset_bytes + self.done_bytes;
        self.step = dma::window(&self.segments, self.done_bytes as usize, len as usize).collect();
        let (data, count) = (self.step.as_ptr(), self.step.len() as c_int);
        let (request, mut done) = (Box::into_raw(self).cast(), null_mut());
        // SAFETY: segments are laid out as iovecs, and their memory stays until the request is
        // back on its reactor. librbd calls `on_done` once, unless it refuses the request here.
        unsafe {
            let result = match (api.rbd_aio_create_completion)(request, on_done, &mut done) {
                error @ ..0 => error,
                _ => match op {
                    Op::Read => (api.rbd_aio_readv)(image, data, count, offset, done),
                    Op::Write => (api.rbd_aio_writev)(image, data, count, offset, done),
                    Op::Unmap => (api.rbd_aio_discard)(image, offset, len, done),
                    Op::WriteZeroes | Op::UnmapZeroes => {
                        let flags = if op == Op::WriteZeroes { THICK_PROVISION } else { 0 };
                        (api.rbd_aio_write_zeroes)(image, offset, len as usize, done, flags, 0)
                    }
                    Op::Flush => unreachable!("a flush is answered on the reactor"),
                },
            };
            if result < 0 {
                if !done.is_null() {
                    (api.rbd_aio_release)(done);
                }
                Box::from_raw(request.cast::<Self>()).end_step(result as isize);
            }
        }
    }

    /// Ends a step, given its byte count or negated errno, and starts the next if there is one.
    fn end_step(mut self: Box<Self>, result: isize) {
        self.health.take().expect("it was started").note_completion(result);
        let len = self.step_bytes();
        self.done_bytes += len;
        if result < 0 {
            self.send(|request| Job::Fail(request, -result as i32));
        } else if self.command.op == Op::Read && result as u64 != len {
            // Someone has shrunk the image.
            self.send(|request| Job::Fail(request, libc::ERANGE));
        } else if self.done_bytes < self.command.len_bytes {
            self.send(Job::Step);
        } else {
            self.finish(Status::Ok);
        }
    }

    fn send(self: Box<Self>, job: impl FnOnce(Box<Self>) -> Job) {
        let jobs = self.jobs.clone();
        jobs.send(job(self));
    }

    fn finish(mut self, status: Status) {
        self.status = status;
    }
}

/// Dropping returns the request to its reactor, so one that meets a closing image fails and is not
/// lost.
impl Drop for Request {
    fn drop(&mut self) {
        self.io.execute(|_| self.status);
        self.completion_sender.send(std::mem::take(&mut self.io));
    }
}

/// # Safety
/// `request` must be what `start` gave with this completion.
unsafe extern "C" fn on_done(completion: Handle, request: Handle) {
    // SAFETY: the box is ours again, and librbd holds the completion until we return.
    unsafe {
        let request = Box::from_raw(request.cast::<Request>());
        let result = (request.api.rbd_aio_get_return_value)(completion);
        (request.api.rbd_aio_release)(completion);
        request.end_step(result);
    }
}

/// Does an image's jobs in order, on the blocking thread pool.
struct Submitter {
    image: Arc<Image>,
    jobs: Receiver<Job>,
    last_job: Instant,
    last_logged: Option<Instant>,
}

impl Submitter {
    /// Breaks with the channel of a [`Job::End`].
    fn run(&mut self) -> ControlFlow<Sender<()>, Rerun> {
        for _ in 0..BATCH {
            match self.jobs.try_recv() {
                Ok(Job::Step(request)) => request.start(&self.image),
                Ok(Job::Fail(request, errno)) => self.fail(*request, errno),
                Ok(Job::Wake) => {}
                Ok(Job::End(ended)) => return ControlFlow::Break(ended),
                Err(_) => return ControlFlow::Continue(self.release_lock_if_idle()),
            }
            self.last_job = Instant::now();
        }
        ControlFlow::Continue(Rerun::Now)
    }

    fn release_lock_if_idle(&self) -> Rerun {
        if !self.image.has_temporary_lock() {
            return Rerun::No;
        }
        if let Some(remaining) = TEMPORARY_LOCK_IDLE.checked_sub(self.last_job.elapsed()) {
            return Rerun::After(remaining);
        }
        if !self.image.health.is_idle() {
            return Rerun::After(TEMPORARY_LOCK_IDLE);
        }
        self.image.release_temporary_lock();
        Rerun::No
    }

    fn fail(&mut self, request: Request, errno: i32) {
        if self.last_logged.is_none_or(|time| time.elapsed() > LOG_PERIOD) {
            self.last_logged = Some(Instant::now());
            let Command { op, offset_bytes, .. } = request.command;
            let (spec, error) = (&self.image.spec, io::Error::from_raw_os_error(errno));
            tracing::error!("{op:?} at byte {offset_bytes} of {spec:?} failed: {error}");
        }
        request.finish(match errno {
            libc::ENOSPC | libc::EDQUOT => Status::NoSpace,
            _ => Status::Failed,
        });
    }
}

/// One reactor's connection to the image.
pub struct ImageChannel {
    api: &'static Api,
    jobs: JobSender,
    completions: Mailbox<SendList>,
    completion_sender: MailboxSender<SendList>,
    waiting: IoList,
    in_flight: usize,
}

impl ImageChannel {
    pub fn new(api: &'static Api, jobs: JobSender, waker: &Waker) -> io::Result<Self> {
        let (completions, completion_sender) = Mailbox::new(waker)?;
        Ok(Self {
            api,
            jobs,
            completions,
            completion_sender,
            waiting: IoList::default(),
            in_flight: 0,
        })
    }

    fn send(&mut self, io: Io) {
        // SAFETY: the segments are stored beside their request, and are not used once it has ended.
        let segments = io.data().iter().map(|segment| unsafe { segment.detach() }).collect();
        let mut request = Box::new(Request {
            io: SendList::default(),
            status: Status::Failed,
            command: io.command(),
            segments,
            done_bytes: 0,
            step: Vec::new(),
            health: None,
            api: self.api,
            jobs: self.jobs.clone(),
            completion_sender: self.completion_sender.clone(),
        });
        request.io.push(io);
        self.in_flight += 1;
        request.send(Job::Step);
    }
}

impl Engine for ImageChannel {
    fn accept(&mut self, batch: IoList) -> bool {
        self.waiting.append(batch);
        true
    }
}

impl Poller for ImageChannel {
    fn poll(&mut self, _now: Ticks) -> Poll {
        let mut worked = false;
        while let Some(finished) = self.completions.receive() {
            (self.in_flight, worked) = (self.in_flight - 1, true);
            // SAFETY: only requests sent through this channel come back to it, and it stays on one
            // thread.
            unsafe { finished.unpack() }.complete_all();
        }
        while self.in_flight < DEPTH
            && let Some(io) = self.waiting.pop()
        {
            worked = true;
            if io.op() == Op::Flush { io.complete(Status::Ok) } else { self.send(io) }
        }
        Poll::busy_if(worked)
    }

    fn sleep(&mut self) -> bool {
        true
    }
}
