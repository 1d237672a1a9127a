//! A session that has no controller yet: the connection, the guest's memory and the set-up of its
//! rings.
//!
//! The new process of an upgrade prepares each session while the old one still serves it. That
//! changes nothing in a ring, and reads nothing from the socket.

use super::first_request_queue;
use super::handover::{Checkpoint, ResumeError};
use super::open_routes::OpenRoutes;
use super::queues::{Queues, place};
use crate::socket::message::{self, Message};
use crate::socket::shared_memory::SharedMemory;
use crate::socket::wire::{Framer, Packet};
use crate::{Disks, Settings};
use libvhost_user_sys::{Device, Forward};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;

pub struct PreparedSession {
    pub(super) socket: UnixStream,
    pub(super) framer: Framer,
    pub(super) device: Device,
    pub(super) memory: SharedMemory,
    pub(super) features: u64,
    pub(super) protocol_features: u64,
    pub(super) backend_channel: Option<OwnedFd>,
    pub(super) queues: Queues,
    pub(super) open_routes: Vec<OpenRoutes>,
    /// Whether the front end has read the disk's present size.
    pub(super) knows_size: bool,
    /// As in a [`Checkpoint`].
    pub(super) state: Vec<u8>,
}

impl PreparedSession {
    /// A connection on which nothing has been said.
    pub(super) fn blank(socket: UnixStream, is_scsi: bool) -> io::Result<Self> {
        let queues = Queues::new(is_scsi);
        Ok(Self {
            device: Device::new(socket.try_clone()?.into(), queues.max_count),
            socket,
            framer: Framer::default(),
            memory: SharedMemory::default(),
            features: 0,
            protocol_features: 0,
            backend_channel: None,
            queues,
            open_routes: Vec::new(),
            knows_size: false,
            state: Vec::new(),
        })
    }

    /// The session that the packets of a [`Description`](crate::Description) stand for.
    pub fn new(packets: Vec<Packet>, is_scsi: bool) -> Result<Box<Self>, ResumeError> {
        let mut packets = packets.into_iter();
        let mut next = || packets.next().ok_or(ResumeError::Missing("a part of it"));
        let (mut first, partial) = (next()?, next()?);
        let socket = first.fds.pop().ok_or(ResumeError::Missing("its socket"))?;
        let mut session = Box::new(Self::blank(socket.into(), is_scsi)?);
        (session.state, session.framer) = (first.bytes, Framer { partial });
        for packet in packets {
            let frame = packet.into_frame().ok_or(ResumeError::Truncated)?;
            // A ring's format was checked against its controller when the peer chose it.
            let (request, offers_packed) = (frame.request, true);
            let message = message::parse(frame, session.queues.max_count, offers_packed);
            session.apply(
                request,
                message.map_err(|cause| super::Error::Refused { request, cause })?,
            )?;
        }
        session.memory.fault_in(session.queues.iter().filter_map(|queue| queue.layout));
        Ok(session)
    }

    /// The peer has had its replies already.
    fn apply(&mut self, request: u32, message: Message) -> Result<(), super::Error> {
        let memory = &mut self.memory;
        match message {
            Message::AddMemReg(spec, fd) => memory.table = memory.table_with(spec, fd)?,
            Message::SetInflightFd(spec, fd) => memory.set_inflight(spec, fd)?,
            Message::SetLogBase(range, fd) => memory.set_log(range, fd)?,
            Message::GetConfig(_) => self.knows_size = true,
            Message::SetBackendReqFd(fd) => self.backend_channel = Some(fd),
            Message::SetVringAddr { queue, layout } => {
                self.queues.entry(queue).layout = Some(layout)
            }
            Message::SetVringEnable { queue, enabled } => {
                self.queues.entry(queue).is_enabled = enabled
            }
            Message::Forward(Forward::SetFeatures(features)) => {
                self.features = features;
                self.forward(Forward::SetFeatures(features | 1 << VIRTIO_F_VERSION_1))?
            }
            Message::Forward(message @ Forward::SetProtocolFeatures(features)) => {
                self.protocol_features = features;
                self.forward(message)?
            }
            Message::Forward(
                message @ (Forward::SetVringNum { .. }
                | Forward::SetVringBase { .. }
                | Forward::SetVringFd { .. }),
            ) => self.forward(message)?,
            _ => return Err(super::Error::Refused { request, cause: message::Error::Unsupported }),
        }
        Ok(())
    }

    fn forward(&mut self, message: Forward) -> Result<(), libvhost_user_sys::Error> {
        message.queue().into_iter().for_each(|queue| _ = self.queues.entry(queue));
        // The library writes to a new call eventfd, and the peer can make that write block.
        reactor::interruptible(|| self.device.forward(message, false))
    }

    /// Chooses a reactor for each request queue that will run, and opens the disks there.
    pub(crate) fn place_queues(&mut self, settings: &Settings, disks: &Disks) {
        for (index, queue) in self.queues.iter_mut().enumerate().skip(first_request_queue(disks)) {
            if self.device.queue(index as u16).started {
                let placement = queue.placement.insert(place(settings, disks, index, None));
                // After an error, the start of the queue tries again and reports it.
                self.open_routes.extend(OpenRoutes::open(&placement.reactor, disks));
            }
        }
    }

    /// Catches up with what the old process has served since it described the session.
    pub fn advance_to(&mut self, checkpoint: Checkpoint) -> Result<(), ResumeError> {
        self.state = checkpoint.state;
        for (queue, base) in checkpoint.bases {
            self.queues.get(usize::from(queue)).ok_or(ResumeError::Missing("a queue"))?;
            self.device.set_base(queue, base);
        }
        Ok(())
    }
}
