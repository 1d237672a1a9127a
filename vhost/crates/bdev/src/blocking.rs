//! I/O for control threads: a reactor carries out a batch of jobs while the caller waits.
//!
//! Because the caller waits, the jobs can borrow its memory.

use crate::{Bdev, Channel, Command, Error, Io, IoPool, Op, Status};
use dma::{SegmentMut, SegmentRef};
use reactor::{Handle, Mailbox, MailboxSender, Poll, Poller, Ticks, Waker};
use std::sync::{Arc, mpsc};

const DEPTH: u16 = 256;

/// One request of a batch.
pub enum Job<'a> {
    Read {
        offset_bytes: u64,
        into: SegmentMut<'a>,
    },
    Write {
        offset_bytes: u64,
        from: Vec<SegmentRef<'a>>,
        durable: bool,
    },
    /// A flush, an unmap or a write of zeroes.
    NoData(Command),
}

impl<'a> Job<'a> {
    pub fn read(offset_bytes: u64, into: &'a mut [u8]) -> Self {
        Self::Read { offset_bytes, into: into.into() }
    }

    pub fn write(offset_bytes: u64, from: &'a [u8]) -> Self {
        Self::Write { offset_bytes, from: vec![from.into()], durable: false }
    }

    /// # Safety
    /// The job's memory must stay borrowed until its request has completed.
    unsafe fn detach(self) -> Job<'static> {
        // SAFETY: the caller keeps the memory borrowed.
        unsafe {
            match self {
                Self::Read { offset_bytes, into } => {
                    Job::Read { offset_bytes, into: into.detach() }
                }
                Self::Write { offset_bytes, from, durable } => {
                    let from = from.into_iter().map(|segment| segment.detach()).collect();
                    Job::Write { offset_bytes, from, durable }
                }
                Self::NoData(command) => Job::NoData(command),
            }
        }
    }
}

impl Job<'static> {
    fn into_request(self, pool: &mut IoPool) -> Io {
        match self {
            Self::Read { offset_bytes, into } => {
                let command = Command::new(Op::Read, offset_bytes, into.len() as u64);
                // SAFETY: `Blocking::run` keeps the memory borrowed until the request is put back.
                unsafe { pool.alloc_with_data(command, &[into]) }
            }
            Self::Write { offset_bytes, from, durable } => {
                // SAFETY: as for a read.
                unsafe { pool.alloc_write(offset_bytes, durable, &from) }
            }
            Self::NoData(command) => pool.alloc(command),
        }
    }
}

enum Message {
    Run(Vec<Job<'static>>),
    Close,
}

/// The reactor's side of a [`Blocking`].
struct Executor {
    channel: Channel,
    pool: IoPool,
    messages: Mailbox<Message>,
    jobs: std::vec::IntoIter<Job<'static>>,
    /// The first error of the batch that is under way.
    status: Status,
    /// The last field, so that it is dropped after the channel has closed.
    results: mpsc::Sender<Status>,
}

impl Poller for Executor {
    fn poll(&mut self, now: Ticks) -> Poll {
        match self.messages.receive() {
            Some(Message::Run(jobs)) => (self.jobs, self.status) = (jobs.into_iter(), Status::Ok),
            Some(Message::Close) => return Poll::Finished,
            None => {}
        }
        let mut worked = false;
        for job in self.jobs.by_ref().take(self.pool.available()) {
            self.channel.push(job.into_request(&mut self.pool), now);
            worked = true;
        }
        self.channel.submit();
        self.channel.reap(now, |io| {
            if self.status == Status::Ok {
                self.status = io.status();
            }
            self.pool.put(io);
            worked = true;
        });
        if worked && self.pool.in_flight() == 0 && self.jobs.len() == 0 {
            let _ = self.results.send(self.status);
        }
        Poll::busy_if(worked)
    }
}

/// A channel for a thread that is not a reactor. Dropping it waits until the channel has closed.
pub struct Blocking {
    bdev: Arc<Bdev>,
    messages: MailboxSender<Message>,
    results: mpsc::Receiver<Status>,
    _reactor: Handle,
}

impl Blocking {
    /// For the target's own work, which no rate limit holds back.
    pub fn open(bdev: &Arc<Bdev>, reactor: &Handle) -> Result<Self, Error> {
        Self::open_with(bdev, reactor, Channel::exempt)
    }

    /// For work on a guest's behalf. A write that finds no room fails at once here too, and the
    /// guest's queue decides whether its command waits.
    pub fn open_limited(bdev: &Arc<Bdev>, reactor: &Handle) -> Result<Self, Error> {
        Self::open_with(bdev, reactor, Channel::holding_writes)
    }

    fn open_with(
        bdev: &Arc<Bdev>,
        reactor: &Handle,
        prepare: fn(Channel) -> Channel,
    ) -> Result<Self, Error> {
        let (sender, results) = mpsc::channel();
        let device = bdev.clone();
        let messages = reactor.call(move || {
            let waker = Waker::new();
            let failed = |cause| Error::os(format!("cannot open {}", device.name()), cause);
            let channel = prepare(Channel::open(&device, false, &waker)?);
            let pool = IoPool::new(DEPTH).map_err(failed)?;
            let (messages, address) = Mailbox::new(&waker).map_err(failed)?;
            let (jobs, status) = (Default::default(), Status::Ok);
            reactor::spawn(
                &waker,
                Executor { channel, pool, messages, jobs, status, results: sender },
            );
            Ok::<_, Error>(address)
        })?;
        Ok(Self { bdev: bdev.clone(), messages, results, _reactor: reactor.clone() })
    }

    pub fn bdev(&self) -> &Arc<Bdev> {
        &self.bdev
    }

    /// Carries out all jobs, in any order, and returns the first error once all have ended.
    pub fn run(&mut self, jobs: Vec<Job<'_>>) -> Result<(), Status> {
        if jobs.is_empty() {
            return Ok(());
        }
        // SAFETY: this call returns only once every job has completed.
        let jobs = jobs.into_iter().map(|job| unsafe { job.detach() }).collect();
        self.messages.send(Message::Run(jobs));
        match self.results.recv().expect("every batch is answered") {
            Status::Ok => Ok(()),
            status => Err(status),
        }
    }

    /// Carries out one command that has no data.
    pub fn execute(&mut self, command: Command) -> Result<(), Error> {
        self.run_one(command.op, Job::NoData(command))
    }

    pub fn read(&mut self, offset_bytes: u64, into: &mut [u8]) -> Result<(), Error> {
        self.run_one(Op::Read, Job::read(offset_bytes, into))
    }

    pub fn write(&mut self, offset_bytes: u64, from: &[u8]) -> Result<(), Error> {
        self.run_one(Op::Write, Job::write(offset_bytes, from))
    }

    fn run_one(&mut self, op: Op, job: Job<'_>) -> Result<(), Error> {
        self.run(vec![job]).map_err(|status| self.error(op, status))
    }

    pub fn error(&self, op: Op, status: Status) -> Error {
        let what = format!("{op:?} on {} failed", self.bdev.name());
        match status {
            Status::NoSpace => Error::os(what, std::io::Error::from_raw_os_error(libc::ENOSPC)),
            _ => Error::os(what, std::io::Error::other(status)),
        }
    }
}

impl Drop for Blocking {
    fn drop(&mut self) {
        self.messages.send(Message::Close);
        let _ = self.results.recv();
    }
}
