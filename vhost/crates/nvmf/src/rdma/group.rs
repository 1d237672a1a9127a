//! The connections of one RDMA device on one reactor. They share a receive queue, a completion
//! queue, a pool of buffers and one poller, which sleeps on the completion channel.
//!
//! A capsule is copied out as soon as it arrives, so no host can keep the shared receive buffers
//! from the others.

use super::connection::{Connection, GroupState, NewConnection, Tag};
use super::manager::{ReleaseSender, SetupError};
use super::pool::{self, BufferPool};
use crate::transport::{Options, PollTrigger};
use nvme_spec::Command;
use rdma::{
    Access, Batch, CmId, CompletionQueue, MemoryRegion, ProtectionDomain, SharedReceiveQueue,
    WorkCompletion,
};
use reactor::{Mailbox, Poll, Poller, Ticks, Waker, Watch};
use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// This is enough for the sends of about a hundred connections of the default depth.
const SEND_COMPLETIONS: u32 = 60 << 10;

/// A group's queues and registered memory on the device.
pub struct Resources {
    pub completions: Arc<CompletionQueue>,
    pub receives: Arc<SharedReceiveQueue>,
    /// Entries of the completion queue that are left for sends.
    pub free_entries: u32,
    pub data: MemoryRegion,
    pub can_invalidate: bool,
    capsules: MemoryRegion,
    capsule_bytes: usize,
}

impl Resources {
    pub fn new(id: &Arc<CmId>, options: &Options, core: usize) -> Result<Self, SetupError> {
        let domain = ProtectionDomain::new(id)?;
        let limits = *domain.limits();
        if limits.is_iwarp || limits.shared_receives == 0 {
            return Err(SetupError::UnsupportedDevice);
        }
        let depth = options.max_srq_depth.min(limits.shared_receives).min(limits.completions / 2);
        let free_entries = SEND_COMPLETIONS.min(limits.completions - depth);
        let capsule_bytes = Command::BYTES + options.in_capsule_bytes as usize;
        let resources = Self {
            completions: CompletionQueue::new(&domain, depth + free_entries, core as u32)?,
            receives: SharedReceiveQueue::new(&domain, depth)?,
            free_entries,
            data: MemoryRegion::new(&domain, pool::REGION_BYTES, Access::Local)?,
            can_invalidate: limits.invalidates,
            capsules: MemoryRegion::new(&domain, depth as usize * capsule_bytes, Access::Local)?,
            capsule_bytes,
        };
        // If this fails, the NVMe driver copies the data instead.
        _ = resources.data.expose();
        (0..depth).try_for_each(|buffer| resources.await_capsule(buffer))?;
        Ok(resources)
    }

    #[inline]
    fn await_capsule(&self, buffer: u32) -> io::Result<()> {
        let sge = self.capsules.sge(buffer as usize * self.capsule_bytes, self.capsule_bytes);
        self.receives.receive(Tag::Capsule(buffer).encode(), sge)
    }
}

impl AsFd for Resources {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.completions.as_fd()
    }
}

/// What the manager thread tells a group. Each number is that of a queue pair.
pub enum Message {
    Connected(Box<NewConnection>),
    Disconnected(u32),
    Destroyed(u32),
    Stop,
}

pub struct Group {
    /// The connections, by queue pair number.
    connections: BTreeMap<u32, Box<Connection>>,
    /// The connections that the next poll must serve.
    busy: Vec<u32>,
    /// Connections whose queue pair has been destroyed, and whose commands are still in flight on a
    /// bdev.
    orphans: Vec<Connection>,
    batch: Batch,
    /// How many entries of `batch` have been polled and not yet handled. `sleep` may leave some.
    unhandled: usize,
    is_stopping: bool,
    trigger: PollTrigger,
    mailbox: Mailbox<Message>,
    group_state: GroupState,
    _watch: Watch<Arc<Resources>>,
}

impl Group {
    /// Call this on the group's reactor.
    pub fn spawn(
        resources: Arc<Resources>,
        options: Options,
        releases: ReleaseSender,
    ) -> io::Result<reactor::MailboxSender<Message>> {
        let waker = Waker::new();
        let (mailbox, address) = Mailbox::new(&waker)?;
        let group = Self {
            connections: BTreeMap::new(),
            busy: Vec::new(),
            orphans: Vec::new(),
            batch: Batch::default(),
            unhandled: 0,
            is_stopping: false,
            trigger: PollTrigger::new(&waker)?,
            mailbox,
            _watch: waker.watch(resources.clone())?,
            group_state: GroupState {
                resources,
                pool: BufferPool::new(),
                max_io_bytes: options.max_io_bytes,
                stall_ticks: options.stall_ticks(),
                releases,
            },
        };
        reactor::spawn(&waker, group);
        Ok(address)
    }

    #[cold]
    fn handle(&mut self, message: Message, now: Ticks) {
        match message {
            Message::Connected(new_connection) => {
                let number = new_connection.pair.number();
                let connection = Connection::new(*new_connection, &self.trigger, now);
                self.connections.insert(number, Box::new(connection));
                self.busy.reserve(self.connections.len());
                self.with_connection(number, |_, _| {});
            }
            Message::Disconnected(number) => self.with_connection(number, |it, _| it.close(None)),
            Message::Destroyed(number) => {
                let mut connection = self.connections.remove(&number).expect("it had arrived");
                connection.forget_pair(&mut self.group_state);
                self.busy.retain(|&it| it != number);
                self.orphans.push(*connection);
            }
            Message::Stop => self.is_stopping = true,
        }
    }

    /// Calls `action` on a connection if it still exists, and marks it to be served in this poll.
    #[inline]
    fn with_connection(
        &mut self,
        number: u32,
        action: impl FnOnce(&mut Connection, &mut GroupState),
    ) {
        if let Some(connection) = self.connections.get_mut(&number) {
            action(connection, &mut self.group_state);
            if !std::mem::replace(&mut connection.is_listed, true) {
                self.busy.push(number);
            }
        }
    }

    #[inline]
    fn complete(&mut self, done: WorkCompletion, now: Ticks) -> io::Result<()> {
        let tag = Tag::decode(done.tag);
        if !done.is_success() {
            // A flushed request only follows a disconnection or an error that was reported already.
            let reason = (!done.is_flushed()).then(|| format!("RDMA: {}", done.status_text()));
            self.with_connection(done.pair, |it, _| {
                if it.owns(tag) {
                    it.close(reason.as_ref().map(|it| it as _));
                }
            });
        }
        match tag {
            Tag::Capsule(buffer) => {
                if done.is_success() {
                    let capsule = self.group_state.resources.capsules.segment(
                        buffer as usize * self.group_state.resources.capsule_bytes,
                        done.len_bytes as usize,
                    );
                    // SAFETY: the group keeps the region, and the buffer is posted again only
                    // after the connection has copied the capsule.
                    let capsule = unsafe { capsule.read_only().detach() };
                    self.with_connection(done.pair, |it, group_state| {
                        it.receive(capsule, group_state, now)
                    });
                }
                return self.group_state.resources.await_capsule(buffer);
            }
            Tag::Transfer(_) if done.is_success() => {
                self.with_connection(done.pair, |it, group_state| {
                    if it.owns(tag) {
                        it.end_transfer(group_state, now);
                    }
                })
            }
            Tag::Transfer(_) => {}
        }
        Ok(())
    }

    fn poll_device(&mut self) -> io::Result<usize> {
        if self.unhandled == 0 {
            self.unhandled = self.group_state.resources.completions.poll(&mut self.batch)?.len();
        }
        Ok(self.unhandled)
    }

    #[cold]
    fn close_all(&mut self, cause: &io::Error) {
        let reason = format_args!("the RDMA device has failed: {cause}");
        self.connections.values_mut().for_each(|it| it.close(Some(&reason)));
        self.list_all();
    }

    fn list_all(&mut self) {
        for (&number, connection) in &mut self.connections {
            if !std::mem::replace(&mut connection.is_listed, true) {
                self.busy.push(number);
            }
        }
    }
}

impl Poller for Group {
    fn poll(&mut self, now: Ticks) -> Poll {
        if let Err(cause) = self.poll_device() {
            self.close_all(&cause);
        }
        // Read messages after polling the device, so that every queue pair in the batch is known.
        while let Some(message) = self.mailbox.receive() {
            self.handle(message, now);
        }
        let mut worked = self.unhandled > 0;
        for index in 0..std::mem::take(&mut self.unhandled) {
            if let Err(cause) = self.complete(self.batch[index], now) {
                self.close_all(&cause);
            }
        }
        if self.trigger.take(now) {
            self.list_all();
        }
        let Self { connections, busy, orphans, group_state, .. } = self;
        busy.retain(|number| {
            let connection = connections.get_mut(number).expect("a listed one is here");
            worked |= connection.serve(group_state, now);
            connection.is_listed = connection.is_busy();
            connection.is_listed
        });
        orphans.retain_mut(|connection| {
            worked |= connection.serve(group_state, now);
            connection.is_busy()
        });
        if self.is_stopping && orphans.is_empty() { Poll::Finished } else { Poll::busy_if(worked) }
    }

    fn sleep(&mut self) -> bool {
        // If arming fails, the device is still polled on each tick until its hosts time out.
        _ = self.group_state.resources.completions.arm();
        !matches!(self.poll_device(), Ok(1..))
    }
}
