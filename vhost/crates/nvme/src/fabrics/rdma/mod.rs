//! The initiator's NVMe/RDMA transport, with one RDMA queue pair for each NVMe queue.
//!
//! The target gets a key to the queue's bounce buffers and to nothing else. They are in their own
//! protection domain, and hold only data that was sent to or received from that target.

mod connect;

use super::link::{ConnectParams, Link, LinkError, MAX_PAYLOAD_BYTES, Payload};
use nvme_spec::{Command, Completion, Sgl};
use rdma::{
    Access, Batch, CompletionQueue, EventChannel, MemoryRegion, PageAllocator, PageRun,
    ProtectionDomain, QueuePair, ReceiveQueue, WorkRequest,
};
use rustix::event::{PollFlags, epoll};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use zerocopy::IntoBytes;

/// The size of each command's private bounce buffer, and of the room for data in its capsule.
const SMALL_BYTES: usize = 4096;
const CAPSULE_BYTES: usize = Command::BYTES + SMALL_BYTES;
/// The size of the bounce memory that an I/O queue's longer payloads share.
const POOL_BYTES: usize = 32 * MAX_PAYLOAD_BYTES;
/// This bit marks the tag of a receive, whose low bits are its buffer's number. The tag of a send
/// is its command's identifier.
const RECEIVE: u64 = 1 << 32;
/// Checking for a disconnection takes a system call, so a reactor that never sleeps does it only
/// once in this many polls.
const EMPTY_POLLS_FOR_A_CHECK: u32 = 4096;

/// A command in flight. It is complete once its send has completed and its response has arrived.
struct InFlight {
    payload: Payload,
    bounce_at: usize,
    run: PageRun,
    is_sent: bool,
    response: Option<Completion>,
}

struct Queue {
    pair: QueuePair,
    completions: Arc<CompletionQueue>,
    events: Arc<EventChannel>,
    /// An epoll set of the completion channel and the event channel.
    epoll: OwnedFd,
    /// A capsule for each command, followed by a response buffer for each.
    messages: MemoryRegion,
    /// The shared bounce memory, followed by each command's private buffer.
    bounce: MemoryRegion,
    pool: PageAllocator,
    pool_bytes: usize,
    in_capsule_bytes: usize,
    commands: Box<[Option<InFlight>]>,
    unposted: Vec<WorkRequest>,
    batch: Batch,
    unhandled: Range<usize>,
    empty_polls: u32,
    error: Option<LinkError>,
}

pub fn connect(params: &ConnectParams) -> Result<impl Link + use<>, LinkError> {
    let connector = connect::Connector::new(params)?;
    let id = connector.resolve()?;
    let (entries, count) = (u32::from(params.entries), usize::from(params.entries));
    let domain = ProtectionDomain::new(&id)?;
    let completions = CompletionQueue::new(&domain, 2 * entries, params.queue_id.into())?;
    let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(io::Error::from)?;
    for fd in [completions.as_fd(), connector.events.as_fd()] {
        epoll::add(&epoll, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
            .map_err(io::Error::from)?;
    }
    let pool_bytes = if params.queue_id == 0 { 0 } else { POOL_BYTES };
    let queue = Queue {
        pair: QueuePair::new(&id, &completions, entries, ReceiveQueue::Private(entries))?,
        completions,
        events: connector.events.clone(),
        epoll,
        messages: MemoryRegion::new(
            &domain,
            count * (CAPSULE_BYTES + Completion::BYTES),
            Access::Local,
        )?,
        bounce: MemoryRegion::new(&domain, pool_bytes + count * SMALL_BYTES, Access::Peer)?,
        pool: PageAllocator::new(pool_bytes),
        pool_bytes,
        in_capsule_bytes: params.in_capsule_bytes.min(SMALL_BYTES),
        commands: (0..count).map(|_| None).collect(),
        unposted: Vec::with_capacity(count),
        batch: Batch::default(),
        unhandled: 0..0,
        empty_polls: 0,
        error: None,
    };
    (0..count).try_for_each(|buffer| queue.await_response(buffer))?;
    connector.ask_for_queue(&queue.pair)?;
    Ok(queue)
}

impl Queue {
    fn response_at(&self, buffer: usize) -> usize {
        self.commands.len() * CAPSULE_BYTES + buffer * Completion::BYTES
    }

    fn await_response(&self, buffer: usize) -> io::Result<()> {
        let sge = self.messages.sge(self.response_at(buffer), Completion::BYTES);
        self.pair.receive(RECEIVE | buffer as u64, sge)
    }

    /// Returns whether there are work completions to handle.
    fn poll(&mut self) -> io::Result<bool> {
        if self.unhandled.is_empty() {
            self.unhandled = 0..self.completions.poll(&mut self.batch)?.len();
        }
        Ok(!self.unhandled.is_empty())
    }

    /// Once a connection is established, any event means that it has ended.
    fn check_connection(&self) -> Result<(), LinkError> {
        self.events.next()?.map_or(Ok(()), |_| Err(LinkError::Closed))
    }

    /// Handles one work completion. Returns the identifier of its command.
    fn note(&mut self, done: rdma::WorkCompletion) -> Result<usize, LinkError> {
        if done.is_flushed() {
            return Err(LinkError::Closed);
        } else if !done.is_success() {
            return Err(LinkError::Protocol("is out of reach, or an RDMA operation has failed"));
        } else if done.tag & RECEIVE == 0 {
            let id = done.tag as usize;
            self.commands[id].as_mut().expect("a command outlasts its send").is_sent = true;
            return Ok(id);
        } else if done.len_bytes as usize != Completion::BYTES {
            return Err(LinkError::Protocol("sent a response of the wrong length"));
        }
        let (buffer, mut response) = ((done.tag & !RECEIVE) as usize, Completion::default());
        self.messages.read(self.response_at(buffer), response.as_mut_bytes());
        self.await_response(buffer)?;
        let id = usize::from(response.cid.get());
        match self.commands.get_mut(id) {
            Some(Some(out)) if out.response.is_none() => out.response = Some(response),
            _ => return Err(LinkError::Protocol("answered a command that is not out")),
        }
        Ok(id)
    }

    fn end(&mut self, id: usize) -> Option<Completion> {
        let out = self.commands[id].take_if(|out| out.is_sent && out.response.is_some())?;
        let response = out.response?;
        if out.payload.is_read() && response.status().is_success() {
            let bounced = self.bounce.segment(out.bounce_at, out.payload.len_bytes());
            out.payload.fill_from(bounced);
        }
        self.pool.release(out.run);
        Some(response)
    }
}

impl Link for Queue {
    fn send(&mut self, id: u16, command: Command, payload: Payload) -> bool {
        let (index, len_bytes) = (usize::from(id), payload.len_bytes());
        let is_small = len_bytes <= SMALL_BYTES;
        let Some(run) = self.pool.take(if is_small { 0 } else { len_bytes }) else { return false };
        let own_at = self.pool_bytes + index * SMALL_BYTES;
        let bounce_at = if is_small { own_at } else { run.offset_bytes() };
        let (capsule_at, len) = (index * CAPSULE_BYTES, len_bytes as u32);
        let mut capsule_bytes = Command::BYTES;
        let sgl = if len == 0 {
            Sgl::Keyed { address: 0, len, key: 0, invalidate: false }
        } else if !payload.is_read() && len_bytes <= self.in_capsule_bytes {
            payload.copy_to(self.messages.segment(capsule_at + capsule_bytes, len_bytes));
            capsule_bytes += len_bytes;
            Sgl::InCapsule { offset: 0, len }
        } else {
            if !payload.is_read() {
                payload.copy_to(self.bounce.segment(bounce_at, len_bytes));
            }
            let rdma::RemoteAddress { address, key } = self.bounce.remote(bounce_at);
            Sgl::Keyed { address, len, key, invalidate: false }
        };
        self.messages.write(capsule_at, command.with_sgl(sgl).as_bytes());
        self.unposted
            .push(WorkRequest::send(id.into(), self.messages.sge(capsule_at, capsule_bytes)));
        self.commands[index] =
            Some(InFlight { payload, bounce_at, run, is_sent: false, response: None });
        true
    }

    fn flush(&mut self) {
        if let Err(cause) = self.pair.post(&mut self.unposted) {
            self.error.get_or_insert(cause.into());
        }
    }

    fn receive(&mut self) -> Result<Option<Completion>, LinkError> {
        if let Some(error) = self.error.take() {
            return Err(error);
        }
        // Each command has at most two work completions, which bounds this loop.
        while self.poll()? {
            let done = self.batch[self.unhandled.next().expect("it is not empty")];
            let id = self.note(done)?;
            if let Some(response) = self.end(id) {
                return Ok(Some(response));
            }
        }
        self.empty_polls += 1;
        if self.empty_polls == EMPTY_POLLS_FOR_A_CHECK {
            self.empty_polls = 0;
            self.check_connection()?;
        }
        Ok(None)
    }

    fn arm(&mut self) -> Option<PollFlags> {
        let mut has_work = || -> Result<bool, LinkError> {
            self.completions.arm()?;
            // Responses that arrived before a disconnection are still delivered.
            Ok(self.poll()? || self.check_connection().map(|()| false)?)
        };
        match has_work() {
            Ok(false) if self.error.is_none() => return Some(PollFlags::IN),
            Ok(_) => {}
            Err(error) => _ = self.error.get_or_insert(error),
        }
        None
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.pair.disconnect();
    }
}
