//! Synchronous commands: a control thread sends one over a link and waits for its completion.

use super::link::{Link, LinkError, Payload};
use crate::Error;
use dma::SegmentMut;
use nvme_spec::{Command, Completion, Direction, opcode};
use reactor::EventFd;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

const COMMAND_ID: u16 = 0;
const EVENT_ID: u16 = 1;

/// A flag that is set once, and that `poll` can wait for.
pub(super) struct Latch(AtomicBool, EventFd);

impl Latch {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self(false.into(), EventFd::new()?))
    }

    pub fn set(&self) {
        self.0.store(true, Ordering::Release);
        self.1.signal();
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }

    pub fn signal(&self) -> &EventFd {
        &self.1
    }

    pub fn wait(&self, timeout: Duration) {
        wait_for_any(&mut [PollFd::new(&self.1, PollFlags::IN)], Some(timeout));
    }
}

/// Waits until a descriptor is ready or the time is up. It may also return early.
pub(super) fn wait_for_any(fds: &mut [PollFd<'_>], timeout: Option<Duration>) {
    let _ = poll(fds, timeout.and_then(|it| Timespec::try_from(it).ok()).as_ref());
}

/// Waits until the link may have work, `deadline` passes or `stop` is set.
pub(super) fn wait_for_work(link: &mut dyn Link, stop: &Latch, deadline: Instant) {
    if let Some(events) = link.arm() {
        let mut fds =
            [PollFd::from_borrowed_fd(link.fd(), events), PollFd::new(&stop.1, PollFlags::IN)];
        wait_for_any(&mut fds, Some(deadline.saturating_duration_since(Instant::now())));
    }
}

/// A link that has one command in flight at a time, plus one Asynchronous Event Request.
pub(super) struct Queue {
    /// The link is dropped at the first error, because a command may then be in flight whose buffer
    /// is no longer borrowed.
    pub link: Option<Box<dyn Link>>,
    /// The completion of the Asynchronous Event Request, once it has arrived.
    pub event: Option<Completion>,
}

impl Queue {
    pub fn new(link: Box<dyn Link>) -> Self {
        Self { link: Some(link), event: None }
    }

    fn using<T>(
        &mut self,
        work: impl FnOnce(&mut dyn Link, &mut Option<Completion>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let link = self.link.as_deref_mut().ok_or(LinkError::Closed)?;
        work(link, &mut self.event).inspect_err(|_| self.link = None)
    }

    /// Sends a command with at most a page of `data`, and returns its completion whatever the
    /// status.
    pub fn execute(
        &mut self,
        command: Command,
        data: &mut [u8],
        stop: &Latch,
        timeout: Duration,
    ) -> Result<Completion, Error> {
        let is_read = command.direction() == Direction::ToHost;
        let segment = SegmentMut::from(data).read_only();
        // SAFETY: `data` is writable, and stays borrowed until the command has completed or the link
        // has been dropped.
        let payload = unsafe { Payload::new(&[segment], 0, segment.len(), is_read) };
        let deadline = Instant::now() + timeout;
        self.using(|link, event| {
            send(link, COMMAND_ID, command, payload);
            loop {
                // Read the clock first, so that a thread that was descheduled still polls once
                // more.
                let is_late = Instant::now() > deadline;
                if let Some(done) = receive(link, event)? {
                    return Ok(done);
                }
                if is_late || stop.is_set() {
                    return Err(Error::Timeout("answer"));
                }
                wait_for_work(link, stop, deadline);
            }
        })
    }

    pub fn request_event(&mut self) -> Result<(), Error> {
        self.using(|link, _| {
            send(link, EVENT_ID, Command::new(opcode::ASYNC_EVENT, 0), Payload::NONE);
            Ok(())
        })
    }

    /// Processes what has arrived. Returns what to wait for next, or `None` if there is more to
    /// process.
    pub fn listen(&mut self) -> Result<Option<(OwnedFd, PollFlags)>, Error> {
        self.using(|link, event| {
            receive(link, event)?;
            let events = link.arm();
            Ok(Some(link.fd().try_clone_to_owned()?).zip(events))
        })
    }
}

fn send(link: &mut dyn Link, id: u16, command: Command, payload: Payload) {
    assert!(link.send(id, command.with_cid(id), payload), "a link has room for a page");
    link.flush();
}

fn receive(
    link: &mut dyn Link,
    event: &mut Option<Completion>,
) -> Result<Option<Completion>, LinkError> {
    while let Some(done) = link.receive()? {
        if done.cid != EVENT_ID {
            return Ok(Some(done));
        }
        *event = Some(done);
    }
    Ok(None)
}
