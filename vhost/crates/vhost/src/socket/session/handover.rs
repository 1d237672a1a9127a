//! Hands a session over to another process, in an upgrade.
//!
//! It travels as the vhost-user messages that would set it up, so that any two releases understand
//! each other, and the receiver validates it as it validates any peer.
//!
//! The packets are, in order:
//! 1. The socket, with the state that no message carries: one byte for whether the memory map is
//!    settling, the SCSI events that wait, and two bytes for the writer locks.
//! 2. What has arrived of the peer's next message.
//! 3. The messages, one in each packet.
//!
//! If the queues were still running then, a [`Checkpoint`] follows once they have stopped.

use super::open_routes::OpenRoutes;
use super::queues::RunningQueue;
use super::{MEMORY_SETTLE, PreparedSession, Session};
use crate::Disks;
use crate::socket::context::Context;
use crate::socket::protocol::{
    ConfigHeader, LogDescription, SingleMemoryRegion, VringAddr, VringState,
};
use crate::socket::wire::Packet;
use libvhost_user_sys::{NO_FD, request};
use reactor::blocking;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;
use zerocopy::IntoBytes;

/// Why a session that was handed over cannot be resumed.
#[derive(Debug, thiserror::Error)]
pub enum ResumeError {
    #[error("{0} is missing")]
    Missing(&'static str),
    #[error("a message is cut short")]
    Truncated,
    #[error(transparent)]
    Session(#[from] super::Error),
    #[error(transparent)]
    Os(#[from] io::Error),
}

/// All of a session that changes without a message from the front end.
#[derive(Clone)]
pub struct Checkpoint {
    /// The bytes of the session's first packet.
    pub state: Vec<u8>,
    /// Each started queue, and how far its ring has been served.
    pub bases: Vec<(u16, u16)>,
}

struct Packets(Vec<Packet>);

impl Packets {
    fn add(&mut self, request: u32, payload: &[u8], fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let fds = fd.iter().map(BorrowedFd::try_clone_to_owned).collect::<io::Result<_>>()?;
        self.0.push(Packet::message(request, payload, fds));
        Ok(())
    }
}

impl Session {
    fn state(&self) -> Vec<u8> {
        let mut state = vec![self.settle_until.is_some().into()];
        state.extend(self.events.waiting.iter().flatten());
        state.extend([self.locks.is_writer().into(), self.locks.refusals(&self.disks)]);
        state
    }

    /// Keeps the disks open on the reactors of the running queues, so that those stop sooner.
    pub fn hold_routes(&mut self) {
        for queue in self.queues.iter() {
            if let Some(RunningQueue::Request(running)) = &queue.running {
                self.open_routes.extend(OpenRoutes::open(running.reactor(), &self.disks));
            }
        }
    }

    pub fn release_routes(&mut self) {
        self.open_routes.clear();
    }

    /// Stops the queues, and gives the writer locks up.
    pub fn suspend(&mut self) -> Checkpoint {
        // An upgrade pauses every guest until the last has drained, so all must drain at once.
        if self.context.status.lock().unwrap().in_flight() > 0 {
            blocking::expect_to_block();
        }
        self.stop_all();
        let rings = (0..self.queues.len() as u16).map(|queue| (queue, self.device.queue(queue)));
        let bases = rings.filter(|(_, ring)| ring.started).map(|(queue, ring)| (queue, ring.base));
        let checkpoint = Checkpoint { state: self.state(), bases: bases.collect() };
        self.locks.release_all();
        self.checkpoint.insert(checkpoint).clone()
    }

    /// Goes on in this process, whether or not it has been suspended.
    pub fn resume(&mut self) {
        if let Some(Checkpoint { state, .. }) = self.checkpoint.take() {
            self.restore_state(&state);
            self.reconcile();
        }
        self.release_routes();
    }

    pub fn guest_memory(&self) -> Arc<virtqueue::GuestMemory> {
        self.memory.table.memory.clone()
    }

    pub fn describe(&self) -> io::Result<Vec<Packet>> {
        let state = self.checkpoint.as_ref().map_or_else(|| self.state(), |it| it.state.clone());
        let socket = Packet { bytes: state, fds: vec![self.socket.get().try_clone()?.into()] };
        let mut packets = Packets(vec![socket, self.framer.partial.try_clone()?]);
        self.describe_device(&mut packets)?;
        (0..self.queues.len() as u16)
            .try_for_each(|queue| self.describe_queue(queue, &mut packets))?;
        Ok(packets.0)
    }

    fn describe_device(&self, packets: &mut Packets) -> io::Result<()> {
        packets.add(request::SET_PROTOCOL_FEATURES, self.protocol_features.as_bytes(), None)?;
        if self.features != 0 {
            packets.add(request::SET_FEATURES, self.features.as_bytes(), None)?;
        }
        for (spec, file) in &self.memory.table.files {
            let region = SingleMemoryRegion { padding: 0, region: spec.to_wire() };
            packets.add(request::ADD_MEM_REG, region.as_bytes(), Some(file.fd.as_fd()))?;
        }
        if let Some((spec, file)) = &self.memory.inflight {
            packets.add(
                request::SET_INFLIGHT_FD,
                spec.to_wire().as_bytes(),
                Some(file.fd.as_fd()),
            )?;
        }
        if let Some((range, file)) = &self.memory.log {
            let log =
                LogDescription { size_bytes: range.size_bytes, offset_bytes: range.offset_bytes };
            packets.add(request::SET_LOG_BASE, log.as_bytes(), Some(file.fd.as_fd()))?;
        }
        // A read of the configuration tells the receiver that the front end knows the disk's size.
        if self.unread_size_bytes().is_none() {
            let header = ConfigHeader { offset_bytes: 0, size_bytes: 0, flags: 0 };
            packets.add(request::GET_CONFIG, header.as_bytes(), None)?;
        }
        if let Some(channel) = &self.backend_channel {
            packets.add(request::SET_BACKEND_REQ_FD, &[], Some(channel.as_fd()))?;
        }
        Ok(())
    }

    fn describe_queue(&self, queue: u16, packets: &mut Packets) -> io::Result<()> {
        let (state, ring) = (&self.queues[usize::from(queue)], self.device.queue(queue));
        let index = u32::from(queue);
        for (request, num) in [
            (request::SET_VRING_NUM, ring.size.into()),
            (request::SET_VRING_BASE, ring.base.into()),
            (request::SET_VRING_ENABLE, state.is_enabled.into()),
        ] {
            if num != 0 {
                packets.add(request, VringState { index, num }.as_bytes(), None)?;
            }
        }
        if let Some(layout) = state.layout {
            let (descriptors, used, avail) = (layout.descriptors.0, layout.used.0, layout.avail.0);
            let addresses = VringAddr { index, flags: 0, descriptors, used, avail, log: 0 };
            packets.add(request::SET_VRING_ADDR, addresses.as_bytes(), None)?;
        }
        for (request, fd, is_set) in [
            (request::SET_VRING_CALL, ring.call, ring.call.is_some()),
            (request::SET_VRING_ERR, ring.error, ring.error.is_some()),
            (request::SET_VRING_KICK, ring.kick, ring.started),
        ] {
            if is_set {
                let payload = u64::from(queue) | if fd.is_none() { NO_FD } else { 0 };
                packets.add(request, payload.as_bytes(), fd)?;
            }
        }
        Ok(())
    }

    /// Continues a session that was described here, or by another process.
    pub fn take_over(
        context: Arc<Context>,
        disks: Disks,
        mut prepared: PreparedSession,
    ) -> io::Result<Self> {
        let state = std::mem::take(&mut prepared.state);
        let mut session = Self::from_prepared(context, disks, prepared)?;
        session.is_upgrading = true;
        if session.disks.want_exposed_memory() {
            session.context.settings.pinning.note_upgrade();
        }
        session.restore_state(&state);
        session.reconcile();
        Ok(session)
    }

    fn restore_state(&mut self, state: &[u8]) {
        let (&is_settling, rest) = state.split_first().unwrap_or((&0, &[]));
        self.settle_until = (is_settling == 1).then(|| Instant::now() + MEMORY_SETTLE);
        // The bytes for the locks are fewer than an event's, so they are the remainder.
        let (events, locks) = rest.as_chunks();
        self.events.waiting = events.iter().copied().collect();
        if let [is_writer, refusals] = *locks {
            self.locks.restore_refusals(&self.disks, refusals, &self.context);
            // A paused guest has no started ring, so `reconcile` would not take its locks again.
            if is_writer == 1 {
                self.locks.acquire(&self.disks, &self.context);
                self.locks.note_earlier_use();
            }
        }
    }
}
