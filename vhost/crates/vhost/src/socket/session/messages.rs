//! Acts on the front end's messages and replies to them. Whatever a message changes, the queues
//! that use it are stopped first.

use super::queues::QueueState;
use super::{Error, MEMORY_SETTLE, Session};
use crate::Disks;
use crate::queue::{self, Setup};
use crate::socket::message::{self, FileRange, Message};
use crate::socket::protocol::{
    LogDescription, VHOST_F_LOG_ALL, VHOST_USER_F_PROTOCOL_FEATURES, VringState,
};
use crate::socket::shared_memory::{self, RegionTable};
use crate::socket::wire::{Frame, poll_now};
use libvhost_user_sys::{Event, Forward};
use rustix::event::PollFlags;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;
use virtio_bindings::virtio_config::{
    VIRTIO_F_ANY_LAYOUT, VIRTIO_F_RING_PACKED, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtqueue::Format;
use zerocopy::{Immutable, IntoBytes};

const RING_FEATURES: u64 = VHOST_USER_F_PROTOCOL_FEATURES
    | VHOST_F_LOG_ALL
    | 1 << VIRTIO_F_VERSION_1
    | 1 << VIRTIO_F_ANY_LAYOUT
    | 1 << VIRTIO_RING_F_INDIRECT_DESC
    | 1 << VIRTIO_RING_F_EVENT_IDX;

/// What is still to be sent for a message that has been acted on.
enum Reply {
    /// Nothing, since libvhost-user has replied.
    Sent,
    /// An acknowledgement, if the front end asked for one.
    Acknowledge,
    Payload(Vec<u8>, Option<OwnedFd>),
}

impl Reply {
    fn with(payload: impl IntoBytes + Immutable) -> Self {
        Self::Payload(payload.as_bytes().into(), None)
    }
}

impl Session {
    pub(super) fn handle(&mut self, frame: Frame) -> Result<(), Error> {
        let (request, need_reply) = (frame.request, frame.need_reply);
        let message = self.parse(frame)?;
        // libvhost-user's write would block on a full socket. One that is writable has room for any
        // reply, and one that is not has dozens of replies unread.
        if poll_now(self.socket.get(), PollFlags::OUT).is_empty() {
            return Err(Error::NotReading);
        }
        self.config.note_message();
        if let Message::Forward(Forward::SetVringFd { queue, event: Event::Kick, .. }) = message {
            self.rewind_base(queue);
        }
        match self.apply(message, need_reply)? {
            Reply::Sent => {}
            Reply::Acknowledge => self.device.acknowledge(request, need_reply)?,
            Reply::Payload(payload, fd) => {
                self.device.reply(request, &payload, fd.as_ref().map(AsFd::as_fd))?
            }
        }
        Ok(())
    }

    fn parse(&self, frame: Frame) -> Result<Message, Error> {
        let request = frame.request;
        message::parse(frame, self.queues.max_count, self.context.settings.packed_ring)
            .map_err(|cause| Error::Refused { request, cause })
    }

    fn apply(&mut self, message: Message, need_reply: bool) -> Result<Reply, Error> {
        match message {
            Message::Forward(Forward::GetVringBase { queue })
                if Setup::format(self.features) == Format::Packed =>
            {
                return Ok(Reply::with(self.stop_packed_ring(queue)));
            }
            Message::Forward(message) => {
                return self.forward(message, need_reply).map(|()| Reply::Sent);
            }
            Message::GetFeatures => return Ok(Reply::with(self.offered_features())),
            Message::GetProtocolFeatures => {
                return Ok(Reply::with(match self.disks {
                    Disks::Blk(_) => message::BLK_PROTOCOL_FEATURES,
                    Disks::Scsi(_) => message::SCSI_PROTOCOL_FEATURES,
                }));
            }
            Message::GetMaxMemSlots => return Ok(Reply::with(shared_memory::MAX_REGIONS as u64)),
            Message::GetConfig(range) => return Ok(Reply::Payload(self.read_config(range), None)),
            Message::NoOp => {}
            Message::ResetOwner => {
                self.stop_all();
                self.queues.fill_with(QueueState::default);
            }
            Message::SetMemTable(regions) => self.set_regions(self.memory.table_of(regions)?),
            Message::AddMemReg(spec, fd) => {
                self.set_regions(self.memory.table_with(spec, fd)?);
                self.settle_until = self.settle_until.map(|_| Instant::now() + MEMORY_SETTLE);
            }
            Message::RemMemReg(spec) => {
                self.set_regions(self.memory.table_without(spec)?);
                self.settle_until = Some(Instant::now() + MEMORY_SETTLE);
            }
            Message::SetLogBase(range, fd) => {
                // Once it has the reply, the front end reads the old log for the last time.
                self.stop_all();
                self.memory.set_log(range, fd)?;
                // QEMU takes any reply, but cloud-hypervisor waits for a whole description.
                let FileRange { size_bytes, offset_bytes } = range;
                return Ok(Reply::with(LogDescription { size_bytes, offset_bytes }));
            }
            Message::GetInflightFd(spec) => {
                // QEMU 7.2 asks for scsi's region before it says which format the guest has chosen.
                let format = Setup::format(self.offered_features());
                let (spec, fd) = shared_memory::new_inflight(spec, format)?;
                return Ok(Reply::Payload(spec.to_wire().as_bytes().into(), Some(fd)));
            }
            Message::SetInflightFd(spec, fd) => {
                self.stop_all();
                self.memory.set_inflight(spec, fd)?;
            }
            Message::SetBackendReqFd(fd) => self.backend_channel = Some(fd),
            Message::SetVringAddr { queue, layout } => {
                self.stop_for_change(queue).layout = Some(layout)
            }
            Message::SetVringEnable { queue, enabled } => {
                self.stop_for_change(queue).is_enabled = enabled
            }
        }
        Ok(Reply::Acknowledge)
    }

    fn offered_features(&self) -> u64 {
        let packed = u64::from(self.context.settings.packed_ring) << VIRTIO_F_RING_PACKED;
        RING_FEATURES | packed | queue::features(&self.disks)
    }

    fn forward(&mut self, mut message: Forward, need_reply: bool) -> Result<(), Error> {
        if let Some(queue) = message.queue() {
            self.stop_for_change(queue);
        }
        if let Forward::SetFeatures(features) = &mut message {
            self.stop_all();
            self.features = *features;
            // The library refuses a legacy driver, but it never touches the rings.
            *features |= 1 << VIRTIO_F_VERSION_1;
        }
        if let Forward::SetProtocolFeatures(features) = message {
            self.protocol_features = features;
        }
        // The library writes to a new call eventfd, in case a predecessor lost an interrupt. The
        // peer can make that write block.
        reactor::interruptible(|| self.device.forward(message, need_reply))?;
        self.clear_broken_if_reset();
        Ok(())
    }

    /// Does `GET_VRING_BASE` for a packed ring, whose reply has a used position after the available
    /// one. The library's own reply has no room for it.
    fn stop_packed_ring(&mut self, queue: u16) -> VringState {
        self.stop_for_change(queue);
        self.device.stop(queue);
        self.clear_broken_if_reset();
        let base = u32::from(self.device.queue(queue).base);
        VringState { index: queue.into(), num: base | base << 16 }
    }

    /// A reset stops every ring, and gives a broken device a fresh start.
    fn clear_broken_if_reset(&mut self) {
        self.is_broken &= self.has_started_rings();
    }

    fn set_regions(&mut self, table: RegionTable) {
        let table = self.pinned(&table, &self.disks.clone()).unwrap_or(table);
        self.stop_all();
        // With the queues stopped this drops the last reference to the old map, so the slow
        // unmapping happens here and not on a reactor.
        self.memory.table = table;
        self.unpark_all();
    }
}
