//! NVMe/RDMA: one queue pair for each queue.
//!
//! The target gets a key to the queue's bounce buffers and to nothing else. They are in a protection
//! domain of their own, and hold only what has gone to or come from that target.

mod dial;

use super::link::{Broken, Dial, Link, MAX_PAYLOAD_BYTES, Payload};
use fabrics::{Command, Completion, Sgl};
use rdma::{Access, Batch, Completions, Domain, Events, Pages, Pair, Receives, Region, Run, Work};
use rustix::event::{PollFlags, epoll};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

/// Each command has so much bounce buffer of its own, and as much room in its capsule.
const SMALL_BYTES: usize = 4096;
const CAPSULE_BYTES: usize = Command::BYTES + SMALL_BYTES;
/// What an I/O queue has for longer payloads.
const POOL_BYTES: usize = 32 * MAX_PAYLOAD_BYTES;
/// In the tag of a receive, beside its buffer's number. A send's tag is its command's identifier.
const RECEIVE: u64 = 1 << 32;
/// Asking for a disconnection takes a system call, so a reactor that never sleeps does it seldom.
const EMPTY_POLLS_FOR_A_CHECK: u32 = 4096;

/// A command ends when the device is done with its capsule and the target has answered.
struct Out {
    payload: Payload,
    bounce_at: usize,
    run: Run,
    is_sent: bool,
    response: Option<[u8; Completion::BYTES]>,
}

struct Queue {
    pair: Pair,
    completions: Arc<Completions>,
    events: Arc<Events>,
    /// An epoll set of those two.
    either: OwnedFd,
    /// A capsule for each command, and then as many responses.
    messages: Region,
    /// The pool, and then each command's own buffer.
    bounce: Region,
    pool: Pages,
    pool_bytes: usize,
    in_capsule_bytes: usize,
    commands: Box<[Option<Out>]>,
    unposted: Vec<Work>,
    batch: Batch,
    unseen: Range<usize>,
    empty_polls: u32,
    error: Option<Broken>,
}

pub fn connect(dial: &Dial) -> Result<impl Link + use<>, Broken> {
    let call = dial::Call::new(dial)?;
    let id = call.resolve()?;
    let (entries, count) = (u32::from(dial.entries), usize::from(dial.entries));
    let domain = Domain::new(&id)?;
    let completions = Completions::new(&domain, 2 * entries, dial.queue_id.into())?;
    let either = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(io::Error::from)?;
    for fd in [completions.as_fd(), call.events.as_fd()] {
        epoll::add(&either, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
            .map_err(io::Error::from)?;
    }
    let pool_bytes = if dial.queue_id == 0 { 0 } else { POOL_BYTES };
    let queue = Queue {
        pair: Pair::new(&id, &completions, entries, Receives::Own(entries))?,
        completions,
        events: call.events.clone(),
        either,
        messages: Region::new(&domain, count * (CAPSULE_BYTES + Completion::BYTES), Access::Local)?,
        bounce: Region::new(&domain, pool_bytes + count * SMALL_BYTES, Access::Peer)?,
        pool: Pages::new(pool_bytes),
        pool_bytes,
        in_capsule_bytes: dial.in_capsule_bytes.min(SMALL_BYTES),
        commands: (0..count).map(|_| None).collect(),
        unposted: Vec::with_capacity(count),
        batch: Batch::default(),
        unseen: 0..0,
        empty_polls: 0,
        error: None,
    };
    (0..count).try_for_each(|buffer| queue.await_response(buffer))?;
    call.ask_for_queue(&queue.pair)?;
    Ok(queue)
}

impl Queue {
    fn response_at(&self, buffer: usize) -> usize {
        self.commands.len() * CAPSULE_BYTES + buffer * Completion::BYTES
    }

    fn await_response(&self, buffer: usize) -> io::Result<()> {
        let span = self.messages.span(self.response_at(buffer), Completion::BYTES);
        self.pair.receive(RECEIVE | buffer as u64, span)
    }

    /// Whether there are completions to look at.
    fn poll(&mut self) -> io::Result<bool> {
        if self.unseen.is_empty() {
            self.unseen = 0..self.completions.poll(&mut self.batch)?.len();
        }
        Ok(!self.unseen.is_empty())
    }

    /// Once a connection stands, every event means its end.
    fn check_connection(&self) -> Result<(), Broken> {
        self.events.next()?.map_or(Ok(()), |_| Err(Broken::Closed))
    }

    /// Notes one completion. Returns the identifier of its command.
    fn note(&mut self, done: rdma::Completion) -> Result<usize, Broken> {
        if done.is_flushed() {
            return Err(Broken::Closed);
        } else if !done.is_success() {
            return Err(Broken::Protocol("is out of reach, or an RDMA operation has failed"));
        } else if done.tag & RECEIVE == 0 {
            let id = done.tag as usize;
            self.commands[id].as_mut().expect("a command outlasts its send").is_sent = true;
            return Ok(id);
        } else if done.len_bytes as usize != Completion::BYTES {
            return Err(Broken::Protocol("sent a response of the wrong length"));
        }
        let (buffer, mut response) = ((done.tag & !RECEIVE) as usize, [0; Completion::BYTES]);
        self.messages.read(self.response_at(buffer), &mut response);
        self.await_response(buffer)?;
        let id = usize::from(Completion::decode(&response).id);
        match self.commands.get_mut(id) {
            Some(Some(out)) if out.response.is_none() => out.response = Some(response),
            _ => return Err(Broken::Protocol("answered a command that is not out")),
        }
        Ok(id)
    }

    fn end(&mut self, id: usize) -> Option<[u8; Completion::BYTES]> {
        let out = self.commands[id].take_if(|out| out.is_sent && out.response.is_some())?;
        let response = out.response?;
        if out.payload.is_read() && Completion::decode(&response).status.is_success() {
            // SAFETY: the segment ends here.
            let bounced = unsafe { self.bounce.segment(out.bounce_at, out.payload.len_bytes()) };
            out.payload.fill_from(bounced);
        }
        self.pool.give_back(out.run);
        Some(response)
    }
}

impl Link for Queue {
    fn send(&mut self, id: u16, command: [u8; 64], payload: Payload) -> bool {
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
            // SAFETY: the segment ends here.
            payload
                .copy_to(unsafe { self.messages.segment(capsule_at + capsule_bytes, len_bytes) });
            capsule_bytes += len_bytes;
            Sgl::InCapsule { offset: 0, len }
        } else {
            if !payload.is_read() {
                // SAFETY: the segment ends here.
                payload.copy_to(unsafe { self.bounce.segment(bounce_at, len_bytes) });
            }
            let rdma::Remote { address, key } = self.bounce.remote(bounce_at);
            Sgl::Keyed { address, len, key, invalidate: false }
        };
        self.messages.write(capsule_at, &Command(command).with_sgl(sgl).0);
        self.unposted.push(Work::send(id.into(), self.messages.span(capsule_at, capsule_bytes)));
        self.commands[index] =
            Some(Out { payload, bounce_at, run, is_sent: false, response: None });
        true
    }

    fn ring(&mut self) {
        if let Err(cause) = self.pair.post(&mut self.unposted) {
            self.error.get_or_insert(cause.into());
        }
    }

    fn receive(&mut self) -> Result<Option<[u8; 16]>, Broken> {
        if let Some(error) = self.error.take() {
            return Err(error);
        }
        // Each command has two completions at most, which bounds this.
        while self.poll()? {
            let done = self.batch[self.unseen.next().expect("it is not empty")];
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
        let mut has_work = || -> Result<bool, Broken> {
            self.completions.arm()?;
            // Answers that came before a disconnection still count.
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
        self.either.as_fd()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.pair.disconnect();
    }
}
