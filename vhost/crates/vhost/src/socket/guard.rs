//! Turns a framed message into a typed one. Each size, count, index and descriptor is checked
//! here, and a request for anything that we do not advertise is refused.

use super::wire::Frame;
use libvhost_user_sys::{Event, Forward, NO_FD, request};
use rpc::descriptors::MAX_FDS;
use rustix::fs::{FileType, OFlags, fcntl_getfl, fcntl_setfl, fstat, fstatfs};
use std::os::fd::OwnedFd;
use virtio_bindings::virtio_config::{
    VIRTIO_F_ACCESS_PLATFORM, VIRTIO_F_IN_ORDER, VIRTIO_F_RING_PACKED, VIRTIO_F_VERSION_1,
};
use virtqueue::{GuestAddr, Layout, UserAddr};

pub const CONFIG_HEADER_BYTES: usize = 12;
pub const MAX_CONFIG_BYTES: usize = 256;
const REGION_BYTES: usize = 32;
/// MQ, LOG_SHMFD, REPLY_ACK, INFLIGHT_SHMFD and CONFIGURE_MEM_SLOTS.
pub const PROTOCOL_FEATURES: u64 = 1 << 0 | 1 << 1 | 1 << 3 | 1 << 12 | 1 << 15;
/// BACKEND_REQ and CONFIG. QEMU keeps virtio-scsi's configuration itself.
pub const BLK_PROTOCOL_FEATURES: u64 = PROTOCOL_FEATURES | 1 << 5 | 1 << 9;
const ANON_INODE_FS_MAGIC: u64 = 0x0904_1934;
/// Features that change what we must do. QEMU passes on others that it emulates itself, such as
/// `VIRTIO_SCSI_F_CHANGE`, whether we offered them or not, and those are harmless.
const BINDING_FEATURES: u64 = 1 << VIRTIO_F_ACCESS_PLATFORM | 1 << VIRTIO_F_IN_ORDER;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is not supported")]
    Unsupported,
    #[error("its payload has {got} bytes, not {expected}")]
    Size { got: usize, expected: usize },
    #[error("it came with {got} descriptors, not {expected}")]
    FdCount { got: usize, expected: usize },
    #[error("queue {index} is beyond the {count} that a controller has; give the VM fewer queues")]
    Queue { index: u64, count: u16 },
    #[error("{0} is not a valid {1}")]
    Value(u64, &'static str),
    #[error("it accepts features {0:#x}, which were not offered")]
    Features(u64),
    #[error(
        "it accepts packed rings, which were not offered; \
         make the controller with packed_ring, or take packed=on from the VM's device"
    )]
    Packed,
    #[error("the driver is a legacy one; use a guest driver for virtio 1.0 or later")]
    Legacy,
    #[error("its descriptor is not an eventfd, a pipe or a socket")]
    FdKind,
    #[error("its descriptor cannot be made non-blocking: {0}")]
    Fd(#[from] rustix::io::Errno),
}

/// A part of a file.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    pub size_bytes: u64,
    pub offset_bytes: u64,
}

#[derive(Debug, Clone, Copy)]
pub struct RegionSpec {
    pub guest: GuestAddr,
    pub user: UserAddr,
    pub span: Span,
}

#[derive(Debug, Clone, Copy)]
pub struct InflightSpec {
    pub span: Span,
    pub queue_count: u16,
    pub queue_size: u16,
}

impl InflightSpec {
    /// As a payload.
    pub fn words(self) -> [u64; 3] {
        let queues = u64::from(self.queue_count) | u64::from(self.queue_size) << 16;
        [self.span.size_bytes, self.span.offset_bytes, queues]
    }
}

#[derive(Debug)]
pub enum Message {
    Forward(Forward),
    GetFeatures,
    GetProtocolFeatures,
    GetMaxMemSlots,
    /// The range lies within `MAX_CONFIG_BYTES`.
    GetConfig {
        offset: usize,
        size: usize,
    },
    /// It asks for something that changes nothing here.
    Harmless,
    ResetOwner,
    SetMemTable(Vec<(RegionSpec, OwnedFd)>),
    AddMemReg(RegionSpec, OwnedFd),
    RemMemReg(RegionSpec),
    SetLog(Span, OwnedFd),
    GetInflight(InflightSpec),
    SetInflight(InflightSpec, OwnedFd),
    /// A socket for our own requests.
    SetChannel(OwnedFd),
    SetVringAddr {
        queue: u16,
        layout: Layout,
    },
    SetVringEnable {
        queue: u16,
        enabled: bool,
    },
}

struct Checker {
    frame: Frame,
    queue_count: u16,
}

impl Checker {
    fn expect(&self, payload_bytes: usize, fd_count: usize) -> Result<(), Error> {
        match (self.frame.payload.len(), self.frame.fds.len()) {
            (got, _) if got != payload_bytes => Err(Error::Size { got, expected: payload_bytes }),
            (_, got) if got != fd_count => Err(Error::FdCount { got, expected: fd_count }),
            _ => Ok(()),
        }
    }

    /// A field that is missing reads as zero; `expect` then refuses the message.
    fn bytes<const N: usize>(&self, offset: usize) -> [u8; N] {
        let rest = self.frame.payload.get(offset..);
        rest.and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
    }

    fn u32(&self, offset: usize) -> u32 {
        u32::from_ne_bytes(self.bytes(offset))
    }

    fn u64(&self, offset: usize) -> u64 {
        u64::from_ne_bytes(self.bytes(offset))
    }

    fn queue(&self, index: u64) -> Result<u16, Error> {
        let count = self.queue_count;
        if index < count.into() { Ok(index as u16) } else { Err(Error::Queue { index, count }) }
    }

    fn bare(&self, message: Message) -> Result<Message, Error> {
        self.expect(0, 0).map(|()| message)
    }

    fn number(&self) -> Result<u64, Error> {
        self.expect(8, 0).map(|()| self.u64(0))
    }

    /// A queue and a value for it.
    fn state(&self, what: &'static str, valid: impl Fn(u32) -> bool) -> Result<(u16, u16), Error> {
        self.expect(8, 0)?;
        let (queue, value) = (self.queue(self.u32(0).into())?, self.u32(4));
        if valid(value) { Ok((queue, value as u16)) } else { Err(Error::Value(value.into(), what)) }
    }

    fn region(&self, index: usize) -> RegionSpec {
        let [guest, size_bytes, user, offset_bytes] =
            [0, 8, 16, 24].map(|offset| self.u64(8 + index * REGION_BYTES + offset));
        RegionSpec {
            guest: GuestAddr(guest),
            user: UserAddr(user),
            span: Span { size_bytes, offset_bytes },
        }
    }

    fn span(&self) -> Span {
        Span { size_bytes: self.u64(0), offset_bytes: self.u64(8) }
    }

    fn inflight(&self, fd_count: usize) -> Result<InflightSpec, Error> {
        // With or without the padding of the C structure.
        self.expect(if self.frame.payload.len() == 20 { 20 } else { 24 }, fd_count)?;
        let [queue_count, queue_size] =
            [16, 18].map(|offset| u16::from_ne_bytes(self.bytes(offset)));
        self.queue(queue_count.checked_sub(1).ok_or(Error::Value(0, "number of queues"))?.into())?;
        if !(1..=virtqueue::MAX_SIZE).contains(&queue_size) {
            return Err(Error::Value(queue_size.into(), "ring size"));
        }
        Ok(InflightSpec { span: self.span(), queue_count, queue_size })
    }

    fn memory_table(mut self) -> Result<Message, Error> {
        let count = self.u32(0) as usize;
        if count > MAX_FDS {
            return Err(Error::Value(count as u64, "number of regions"));
        }
        // Some front ends always send the whole table.
        let whole = self.frame.payload.len() == 8 + MAX_FDS * REGION_BYTES;
        self.expect(8 + if whole { MAX_FDS } else { count } * REGION_BYTES, count)?;
        let fds = std::mem::take(&mut self.frame.fds);
        Ok(Message::SetMemTable((0..count).map(|index| self.region(index)).zip(fds).collect()))
    }

    fn config_range(&self) -> Result<(usize, usize), Error> {
        let (offset, size) = (self.u32(0) as usize, self.u32(4) as usize);
        self.expect(CONFIG_HEADER_BYTES + size, 0)?;
        if offset + size > MAX_CONFIG_BYTES {
            return Err(Error::Value(offset as u64, "configuration offset"));
        }
        Ok((offset, size))
    }

    fn event(mut self, event: Event) -> Result<Message, Error> {
        let value = self.u64(0);
        self.expect(8, usize::from(value & NO_FD == 0))?;
        let (queue, fd) = (self.queue(value & !NO_FD)?, self.frame.fds.pop());
        if let Some(fd) = &fd {
            // A write to a file on a slow file system could not even be interrupted.
            let is_stream = matches!(
                FileType::from_raw_mode(fstat(fd)?.st_mode),
                FileType::Fifo | FileType::Socket
            );
            if !is_stream && fstatfs(fd)?.f_type as u64 != ANON_INODE_FS_MAGIC {
                return Err(Error::FdKind);
            }
            fcntl_setfl(fd, fcntl_getfl(fd)? | OFlags::NONBLOCK)?;
        }
        Ok(Message::Forward(Forward::SetVringFd { queue, event, fd }))
    }
}

/// A packed ring's base is two positions, of the next available descriptor and of the next used one.
/// They differ only if requests are out, which nobody could finish. Some peers leave the second out.
fn is_packed_base(base: u32) -> bool {
    [0, base & 0xffff].contains(&(base >> 16))
}

/// With `offers_packed`, sizes and bases pass if they suit either format; the ring checks again.
pub fn check(frame: Frame, queue_count: u16, offers_packed: bool) -> Result<Message, Error> {
    let mut it = Checker { frame, queue_count };
    let forward = |message| Ok(Message::Forward(message));
    match it.frame.code {
        request::GET_FEATURES => it.bare(Message::GetFeatures),
        request::GET_PROTOCOL_FEATURES => it.bare(Message::GetProtocolFeatures),
        request::GET_MAX_MEM_SLOTS => it.bare(Message::GetMaxMemSlots),
        request::GET_QUEUE_NUM => it.bare(Message::Forward(Forward::GetQueueNum)),
        request::SET_OWNER => it.bare(Message::Forward(Forward::SetOwner)),
        request::RESET_OWNER => it.bare(Message::ResetOwner),
        request::SET_FEATURES => match it.number()? {
            bits if bits & BINDING_FEATURES != 0 => Err(Error::Features(bits & BINDING_FEATURES)),
            bits if bits & 1 << VIRTIO_F_RING_PACKED != 0 && !offers_packed => Err(Error::Packed),
            bits if bits & 1 << VIRTIO_F_VERSION_1 == 0 => Err(Error::Legacy),
            bits => forward(Forward::SetFeatures(bits)),
        },
        request::SET_PROTOCOL_FEATURES => match it.number()? {
            bits if bits & !BLK_PROTOCOL_FEATURES != 0 => {
                Err(Error::Features(bits & !BLK_PROTOCOL_FEATURES))
            }
            bits => forward(Forward::SetProtocolFeatures(bits)),
        },
        request::GET_CONFIG => {
            it.config_range().map(|(offset, size)| Message::GetConfig { offset, size })
        }
        // The front end reads the log when it chooses, and needs no signal.
        request::SET_LOG_FD => it.expect(0, 1).map(|()| Message::Harmless),
        request::SET_LOG_BASE => {
            it.expect(16, 1)?;
            Ok(Message::SetLog(it.span(), it.frame.fds.remove(0)))
        }
        request::GET_INFLIGHT_FD => it.inflight(0).map(Message::GetInflight),
        request::SET_INFLIGHT_FD => {
            Ok(Message::SetInflight(it.inflight(1)?, it.frame.fds.remove(0)))
        }
        request::SET_BACKEND_REQ_FD => {
            it.expect(0, 1)?;
            Ok(Message::SetChannel(it.frame.fds.remove(0)))
        }
        // No field that we offer is writable.
        request::SET_CONFIG => it.config_range().map(|_| Message::Harmless),
        request::SET_MEM_TABLE => it.memory_table(),
        request::ADD_MEM_REG => {
            it.expect(8 + REGION_BYTES, 1)?;
            Ok(Message::AddMemReg(it.region(0), it.frame.fds.remove(0)))
        }
        request::REM_MEM_REG => {
            // Older front ends send the region's descriptor again.
            it.expect(8 + REGION_BYTES, it.frame.fds.len().min(1))?;
            Ok(Message::RemMemReg(it.region(0)))
        }
        request::SET_VRING_NUM => {
            let valid = |size: u32| {
                (offers_packed || size.is_power_of_two())
                    && (1..=virtqueue::MAX_SIZE.into()).contains(&size)
            };
            let (queue, size) = it.state("ring size", valid)?;
            forward(Forward::SetVringNum { queue, size })
        }
        request::SET_VRING_BASE => {
            let valid = |base| base <= u16::MAX.into() || offers_packed && is_packed_base(base);
            let (queue, base) = it.state("ring index", valid)?;
            forward(Forward::SetVringBase { queue, base })
        }
        request::GET_VRING_BASE => {
            forward(Forward::GetVringBase { queue: it.state("", |_| true)?.0 })
        }
        request::SET_VRING_ENABLE => {
            let (queue, value) = it.state("enable flag", |value| value <= 1)?;
            Ok(Message::SetVringEnable { queue, enabled: value == 1 })
        }
        request::SET_VRING_ADDR => {
            it.expect(40, 0)?;
            let [descriptors, used, avail] = [8, 16, 24].map(|offset| UserAddr(it.u64(offset)));
            let (queue, layout) =
                (it.queue(it.u32(0).into())?, Layout { descriptors, avail, used });
            Ok(Message::SetVringAddr { queue, layout })
        }
        request::SET_VRING_KICK => it.event(Event::Kick),
        request::SET_VRING_CALL => it.event(Event::Call),
        request::SET_VRING_ERR => it.event(Event::Error),
        _ => Err(Error::Unsupported),
    }
}
