//! The connections of one device on one reactor. They share a receive queue, a completion queue
//! and a pool of buffers, and so one poller, which sleeps on the completion channel.
//!
//! A capsule is copied out as it arrives, so no host can keep the shared receives from the others.

use super::connection::{Arrival, Common, Connection, Tag};
use super::manager::Farewells;
use super::pool::{self, Pool};
use crate::transport::{Bell, Options};
use fabrics::Command;
use rdma::{Access, Batch, Completion, Completions, Domain, Id, Region, SharedReceives};
use reactor::{Mailbox, Poll, Poller, Ticks, Waker, Watch};
use std::collections::BTreeMap;
use std::error::Error;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// For the sends of about a hundred connections of the default depth.
const SEND_COMPLETIONS: u32 = 60 << 10;

/// A group's part of the device.
pub struct Resources {
    pub completions: Arc<Completions>,
    pub receives: Arc<SharedReceives>,
    /// Entries of the completion queue that are left for sends.
    pub room: u32,
    pub data: Region,
    pub can_invalidate: bool,
    capsules: Region,
    capsule_bytes: usize,
}

impl Resources {
    pub fn new(id: &Arc<Id>, options: &Options, core: usize) -> Result<Self, Box<dyn Error>> {
        let domain = Domain::new(id)?;
        let limits = *domain.limits();
        if limits.is_iwarp || limits.shared_receives == 0 {
            Err("the RDMA device is iWARP or has no shared receive queues; listen on TCP there")?;
        }
        let depth = options.max_srq_depth.min(limits.shared_receives).min(limits.completions / 2);
        let room = SEND_COMPLETIONS.min(limits.completions - depth);
        let capsule_bytes = Command::BYTES + options.in_capsule_bytes as usize;
        let resources = Self {
            completions: Completions::new(&domain, depth + room, core as u32)?,
            receives: SharedReceives::new(&domain, depth)?,
            room,
            data: Region::new(&domain, pool::REGION_BYTES, Access::Local)?,
            can_invalidate: limits.invalidates,
            capsules: Region::new(&domain, depth as usize * capsule_bytes, Access::Local)?,
            capsule_bytes,
        };
        // Without it, a drive's driver copies.
        _ = resources.data.expose();
        (0..depth).try_for_each(|buffer| resources.await_capsule(buffer))?;
        Ok(resources)
    }

    #[inline]
    fn await_capsule(&self, buffer: u32) -> io::Result<()> {
        let span = self.capsules.span(buffer as usize * self.capsule_bytes, self.capsule_bytes);
        self.receives.receive(Tag::Capsule(buffer).encode(), span)
    }
}

impl AsFd for Resources {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.completions.as_fd()
    }
}

/// From the manager. A number is that of a pair.
pub enum Mail {
    Arrived(Box<Arrival>),
    HungUp(u32),
    Destroyed(u32),
    Stop,
}

pub struct Group {
    /// By the numbers of their pairs.
    connections: BTreeMap<u32, Box<Connection>>,
    /// Those of them that need the next poll.
    busy: Vec<u32>,
    /// Connections whose pair is gone, and whose commands are still at a device.
    orphans: Vec<Connection>,
    batch: Batch,
    /// How much of the batch was polled just before a sleep, and has yet to be handled.
    unseen: usize,
    is_stopping: bool,
    bell: Bell,
    mailbox: Mailbox<Mail>,
    common: Common,
    watch: Watch<Arc<Resources>>,
}

impl Group {
    /// Call it on the reactor.
    pub fn spawn(
        resources: Arc<Resources>,
        options: Options,
        farewells: Farewells,
    ) -> io::Result<reactor::Address<Mail>> {
        let waker = Waker::new();
        let (mailbox, address) = Mailbox::new(&waker)?;
        let group = Self {
            connections: BTreeMap::new(),
            busy: Vec::new(),
            orphans: Vec::new(),
            batch: Batch::default(),
            unseen: 0,
            is_stopping: false,
            bell: Bell::new(&waker)?,
            mailbox,
            watch: waker.watch(resources.clone())?,
            common: Common {
                resources,
                pool: Pool::new(),
                max_io_bytes: options.max_io_bytes,
                stall_ticks: options.stall_ticks(),
                farewells,
            },
        };
        reactor::spawn(&waker, group);
        Ok(address)
    }

    #[cold]
    fn read(&mut self, mail: Mail, now: Ticks) {
        match mail {
            Mail::Arrived(arrival) => {
                let number = arrival.pair.number();
                let connection = Connection::new(*arrival, &self.bell, now);
                self.connections.insert(number, Box::new(connection));
                self.busy.reserve(self.connections.len());
                self.with(number, |_, _| {});
            }
            Mail::HungUp(number) => self.with(number, |it, _| it.close(None)),
            Mail::Destroyed(number) => {
                let mut connection = self.connections.remove(&number).expect("it had arrived");
                connection.forget_pair(&mut self.common);
                self.busy.retain(|&it| it != number);
                self.orphans.push(*connection);
            }
            Mail::Stop => self.is_stopping = true,
        }
    }

    /// Calls `action` on a connection, if it is still here, and has it served in this poll.
    #[inline]
    fn with(&mut self, number: u32, action: impl FnOnce(&mut Connection, &mut Common)) {
        if let Some(connection) = self.connections.get_mut(&number) {
            action(connection, &mut self.common);
            if !std::mem::replace(&mut connection.is_listed, true) {
                self.busy.push(number);
            }
        }
    }

    #[inline]
    fn complete(&mut self, done: Completion, now: Ticks) -> io::Result<()> {
        let tag = Tag::decode(done.tag);
        if !done.is_success() {
            // A flush follows an error that has been told, or a disconnection.
            let reason = (!done.is_flushed()).then(|| format!("RDMA: {}", done.status_text()));
            self.with(done.pair, |it, _| {
                if it.owns(tag) {
                    it.close(reason.as_ref().map(|it| it as _));
                }
            });
        }
        match tag {
            Tag::Capsule(buffer) => {
                if done.is_success() {
                    let Resources { capsules, capsule_bytes, .. } = &**self.watch.fd();
                    let at = buffer as usize * capsule_bytes;
                    // SAFETY: the segment ends here.
                    let capsule = unsafe { capsules.segment(at, done.len_bytes as usize) };
                    self.with(done.pair, |it, common| it.receive(capsule, common, now));
                }
                return self.common.resources.await_capsule(buffer);
            }
            Tag::Transfer(_) if done.is_success() => self.with(done.pair, |it, common| {
                if it.owns(tag) {
                    it.end_transfer(common, now);
                }
            }),
            Tag::Transfer(_) => {}
        }
        Ok(())
    }

    fn poll_device(&mut self) -> io::Result<usize> {
        if self.unseen == 0 {
            self.unseen = self.common.resources.completions.poll(&mut self.batch)?.len();
        }
        Ok(self.unseen)
    }

    #[cold]
    fn give_up(&mut self, cause: &io::Error) {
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
            self.give_up(&cause);
        }
        // After the device, so that each pair in the batch has been announced.
        while let Some(mail) = self.mailbox.receive() {
            self.read(mail, now);
        }
        let mut worked = self.unseen > 0;
        for index in 0..std::mem::take(&mut self.unseen) {
            if let Err(cause) = self.complete(self.batch[index], now) {
                self.give_up(&cause);
            }
        }
        if self.bell.take(now) {
            self.list_all();
        }
        let Self { connections, busy, orphans, common, .. } = self;
        busy.retain(|number| {
            let connection = connections.get_mut(number).expect("a listed one is here");
            worked |= connection.serve(common, now);
            connection.is_listed = connection.is_busy();
            connection.is_listed
        });
        orphans.retain_mut(|connection| {
            worked |= connection.serve(common, now);
            connection.is_busy()
        });
        if self.is_stopping && orphans.is_empty() { Poll::Finished } else { Poll::busy_if(worked) }
    }

    fn sleep(&mut self) -> bool {
        // A device that cannot be armed is looked at on each tick, until its hosts time out.
        _ = self.common.resources.completions.arm();
        !matches!(self.poll_device(), Ok(1..))
    }
}
