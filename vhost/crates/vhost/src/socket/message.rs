//! Turns a framed message into a typed one. Each size, count, index and descriptor is checked
//! here, and a request for anything that we do not advertise is refused.

use super::protocol::{
    ConfigHeader, InflightDescription, LogDescription, MAX_CONFIG_BYTES, MemoryRegion, MemoryTable,
    SingleMemoryRegion, VringAddr, VringState,
};
use super::wire::Frame;
use libvhost_user_sys::{Event, Forward, NO_FD, protocol_feature, request};
use rustix::fs::{FileType, OFlags, fcntl_getfl, fcntl_setfl, fstat, fstatfs};
use std::mem::offset_of;
use std::os::fd::OwnedFd;
use virtio_bindings::virtio_config::{
    VIRTIO_F_ACCESS_PLATFORM, VIRTIO_F_IN_ORDER, VIRTIO_F_RING_PACKED,
};
use virtqueue::{GuestAddr, Layout, UserAddr};
use zerocopy::{FromBytes, IntoBytes};

pub const SCSI_PROTOCOL_FEATURES: u64 = protocol_feature::MQ
    | protocol_feature::LOG_SHMFD
    | protocol_feature::REPLY_ACK
    | protocol_feature::INFLIGHT_SHMFD
    | protocol_feature::CONFIGURE_MEM_SLOTS;
/// Only virtio-blk has a configuration space here. QEMU keeps virtio-scsi's itself.
pub const BLK_PROTOCOL_FEATURES: u64 =
    SCSI_PROTOCOL_FEATURES | protocol_feature::BACKEND_REQ | protocol_feature::CONFIG;
/// The file system type that an eventfd reports.
const ANON_INODE_FS_MAGIC: u64 = 0x0904_1934;
/// Features that we never offer, and that would change how rings work. QEMU passes on others that
/// it emulates itself, such as `VIRTIO_SCSI_F_CHANGE`, whether we offered them or not, and those
/// are harmless.
const UNSUPPORTED_FEATURES: u64 = 1 << VIRTIO_F_ACCESS_PLATFORM | 1 << VIRTIO_F_IN_ORDER;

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
    #[error("its descriptor is not an eventfd, a pipe or a socket")]
    FdKind,
    #[error("its descriptor cannot be made non-blocking: {0}")]
    Fd(#[from] rustix::io::Errno),
}

/// The part of a shared file that is to be mapped.
#[derive(Debug, Clone, Copy)]
pub struct FileRange {
    pub size_bytes: u64,
    pub offset_bytes: u64,
}

#[derive(Debug, Clone, Copy)]
pub struct RegionSpec {
    pub guest: GuestAddr,
    pub user: UserAddr,
    pub range: FileRange,
}

impl RegionSpec {
    fn from_wire(region: MemoryRegion) -> Self {
        let MemoryRegion { guest_address, size_bytes, user_address, offset_bytes } = region;
        let range = FileRange { size_bytes, offset_bytes };
        Self { guest: GuestAddr(guest_address), user: UserAddr(user_address), range }
    }

    pub fn to_wire(self) -> MemoryRegion {
        let FileRange { size_bytes, offset_bytes } = self.range;
        MemoryRegion {
            guest_address: self.guest.0,
            size_bytes,
            user_address: self.user.0,
            offset_bytes,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct InflightSpec {
    pub range: FileRange,
    pub queue_count: u16,
    pub queue_size: u16,
}

impl InflightSpec {
    pub fn to_wire(self) -> InflightDescription {
        let Self { range: FileRange { size_bytes, offset_bytes }, queue_count, queue_size } = self;
        InflightDescription { size_bytes, offset_bytes, queue_count, queue_size, padding: 0 }
    }
}

#[derive(Debug)]
pub enum Message {
    Forward(Forward),
    GetFeatures,
    GetProtocolFeatures,
    GetMaxMemSlots,
    /// The range lies within `MAX_CONFIG_BYTES`.
    GetConfig(ConfigHeader),
    /// It asks for something that changes nothing here.
    NoOp,
    ResetOwner,
    SetMemTable(Vec<(RegionSpec, OwnedFd)>),
    AddMemReg(RegionSpec, OwnedFd),
    RemMemReg(RegionSpec),
    SetLogBase(FileRange, OwnedFd),
    GetInflightFd(InflightSpec),
    SetInflightFd(InflightSpec, OwnedFd),
    SetBackendReqFd(OwnedFd),
    SetVringAddr {
        queue: u16,
        layout: Layout,
    },
    SetVringEnable {
        queue: u16,
        enabled: bool,
    },
}

struct Parser {
    frame: Frame,
    queue_count: u16,
}

impl Parser {
    fn expect(&self, payload_bytes: usize, fd_count: usize) -> Result<(), Error> {
        match (self.frame.payload.len(), self.frame.fds.len()) {
            (got, _) if got != payload_bytes => Err(Error::Size { got, expected: payload_bytes }),
            (_, got) if got != fd_count => Err(Error::FdCount { got, expected: fd_count }),
            _ => Ok(()),
        }
    }

    /// The start of the payload. What is missing reads as zero, so call `expect` too.
    fn peek<T: FromBytes + IntoBytes>(&self) -> T {
        let mut value = T::new_zeroed();
        let len = self.frame.payload.len().min(size_of::<T>());
        value.as_mut_bytes()[..len].copy_from_slice(&self.frame.payload[..len]);
        value
    }

    /// The payload, which must be exactly a `T` and come with `fd_count` descriptors.
    fn payload<T: FromBytes + IntoBytes>(&self, fd_count: usize) -> Result<T, Error> {
        self.expect(size_of::<T>(), fd_count).map(|()| self.peek())
    }

    /// Call it once `expect` has made sure that there is one.
    fn take_fd(&mut self) -> OwnedFd {
        self.frame.fds.remove(0)
    }

    fn queue(&self, index: u64) -> Result<u16, Error> {
        let count = self.queue_count;
        if index < count.into() { Ok(index as u16) } else { Err(Error::Queue { index, count }) }
    }

    fn without_payload(&self, message: Message) -> Result<Message, Error> {
        self.expect(0, 0).map(|()| message)
    }

    /// A queue and a value for it. `what` names the value in an error.
    fn vring_state(
        &self,
        what: &'static str,
        is_valid: impl Fn(u32) -> bool,
    ) -> Result<(u16, u16), Error> {
        let VringState { index, num } = self.payload(0)?;
        let queue = self.queue(index.into())?;
        if is_valid(num) { Ok((queue, num as u16)) } else { Err(Error::Value(num.into(), what)) }
    }

    fn region(&self, fd_count: usize) -> Result<RegionSpec, Error> {
        Ok(RegionSpec::from_wire(self.payload::<SingleMemoryRegion>(fd_count)?.region))
    }

    fn inflight(&self, fd_count: usize) -> Result<InflightSpec, Error> {
        const UNPADDED_BYTES: usize = offset_of!(InflightDescription, padding);
        let is_unpadded = self.frame.payload.len() == UNPADDED_BYTES;
        self.expect(
            if is_unpadded { UNPADDED_BYTES } else { size_of::<InflightDescription>() },
            fd_count,
        )?;
        let InflightDescription { size_bytes, offset_bytes, queue_count, queue_size, .. } =
            self.peek();
        self.queue(queue_count.checked_sub(1).ok_or(Error::Value(0, "number of queues"))?.into())?;
        if !(1..=virtqueue::MAX_SIZE).contains(&queue_size) {
            return Err(Error::Value(queue_size.into(), "ring size"));
        }
        Ok(InflightSpec { range: FileRange { size_bytes, offset_bytes }, queue_count, queue_size })
    }

    fn memory_table(self) -> Result<Message, Error> {
        let table: MemoryTable = self.peek();
        let regions = table.regions.get(..table.count as usize);
        let regions = regions.ok_or(Error::Value(table.count.into(), "number of regions"))?;
        // Some front ends always send the whole table.
        let is_whole = self.frame.payload.len() == size_of::<MemoryTable>();
        let used_bytes = offset_of!(MemoryTable, regions) + size_of_val(regions);
        self.expect(if is_whole { size_of::<MemoryTable>() } else { used_bytes }, regions.len())?;
        let specs = regions.iter().copied().map(RegionSpec::from_wire);
        Ok(Message::SetMemTable(specs.zip(self.frame.fds).collect()))
    }

    fn config_range(&self) -> Result<ConfigHeader, Error> {
        let header: ConfigHeader = self.peek();
        let size = header.size_bytes as usize;
        self.expect(size_of::<ConfigHeader>() + size, 0)?;
        if header.start_bytes() + size > MAX_CONFIG_BYTES {
            return Err(Error::Value(header.offset_bytes.into(), "configuration offset"));
        }
        Ok(header)
    }

    fn event(mut self, event: Event) -> Result<Message, Error> {
        let value: u64 = self.peek();
        self.expect(size_of::<u64>(), usize::from(value & NO_FD == 0))?;
        let (queue, fd) = (self.queue(value & !NO_FD)?, self.frame.fds.pop());
        if let Some(fd) = &fd {
            // Regular files are refused, since a write to a hung file system cannot be interrupted.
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

/// A packed ring's base is two positions, of the next available descriptor and of the next used
/// one. They differ only if requests are in flight, which we could never complete. Some peers leave
/// the second out.
fn is_packed_base(base: u32) -> bool {
    [0, base & 0xffff].contains(&(base >> 16))
}

/// With `offers_packed`, sizes and bases pass if they suit either format; the ring checks again.
pub fn parse(frame: Frame, queue_count: u16, offers_packed: bool) -> Result<Message, Error> {
    let mut parser = Parser { frame, queue_count };
    let forward = |message| Ok(Message::Forward(message));
    match parser.frame.request {
        request::GET_FEATURES => parser.without_payload(Message::GetFeatures),
        request::GET_PROTOCOL_FEATURES => parser.without_payload(Message::GetProtocolFeatures),
        request::GET_MAX_MEM_SLOTS => parser.without_payload(Message::GetMaxMemSlots),
        request::GET_QUEUE_NUM => parser.without_payload(Message::Forward(Forward::GetQueueNum)),
        request::SET_OWNER => parser.without_payload(Message::Forward(Forward::SetOwner)),
        request::RESET_OWNER => parser.without_payload(Message::ResetOwner),
        request::SET_FEATURES => match parser.payload::<u64>(0)? {
            bits if bits & UNSUPPORTED_FEATURES != 0 => {
                Err(Error::Features(bits & UNSUPPORTED_FEATURES))
            }
            bits if bits & 1 << VIRTIO_F_RING_PACKED != 0 && !offers_packed => Err(Error::Packed),
            bits => forward(Forward::SetFeatures(bits)),
        },
        request::SET_PROTOCOL_FEATURES => match parser.payload::<u64>(0)? {
            bits if bits & !BLK_PROTOCOL_FEATURES != 0 => {
                Err(Error::Features(bits & !BLK_PROTOCOL_FEATURES))
            }
            bits => forward(Forward::SetProtocolFeatures(bits)),
        },
        request::GET_CONFIG => parser.config_range().map(Message::GetConfig),
        // The front end reads the log when it chooses, and needs no signal.
        request::SET_LOG_FD => parser.expect(0, 1).map(|()| Message::NoOp),
        request::SET_LOG_BASE => {
            let LogDescription { size_bytes, offset_bytes } = parser.payload(1)?;
            Ok(Message::SetLogBase(FileRange { size_bytes, offset_bytes }, parser.take_fd()))
        }
        request::GET_INFLIGHT_FD => parser.inflight(0).map(Message::GetInflightFd),
        request::SET_INFLIGHT_FD => {
            Ok(Message::SetInflightFd(parser.inflight(1)?, parser.take_fd()))
        }
        request::SET_BACKEND_REQ_FD => {
            parser.expect(0, 1)?;
            Ok(Message::SetBackendReqFd(parser.take_fd()))
        }
        // No field that we offer is writable.
        request::SET_CONFIG => parser.config_range().map(|_| Message::NoOp),
        request::SET_MEM_TABLE => parser.memory_table(),
        request::ADD_MEM_REG => Ok(Message::AddMemReg(parser.region(1)?, parser.take_fd())),
        request::REM_MEM_REG => {
            // Older front ends send the region's descriptor again.
            parser.region(parser.frame.fds.len().min(1)).map(Message::RemMemReg)
        }
        request::SET_VRING_NUM => {
            let valid = |size: u32| {
                (offers_packed || size.is_power_of_two())
                    && (1..=virtqueue::MAX_SIZE.into()).contains(&size)
            };
            let (queue, size) = parser.vring_state("ring size", valid)?;
            forward(Forward::SetVringNum { queue, size })
        }
        request::SET_VRING_BASE => {
            let valid = |base| base <= u16::MAX.into() || offers_packed && is_packed_base(base);
            let (queue, base) = parser.vring_state("ring index", valid)?;
            forward(Forward::SetVringBase { queue, base })
        }
        request::GET_VRING_BASE => {
            forward(Forward::GetVringBase { queue: parser.vring_state("", |_| true)?.0 })
        }
        request::SET_VRING_ENABLE => {
            let (queue, value) = parser.vring_state("enable flag", |value| value <= 1)?;
            Ok(Message::SetVringEnable { queue, enabled: value == 1 })
        }
        request::SET_VRING_ADDR => {
            let VringAddr { index, descriptors, used, avail, .. } = parser.payload(0)?;
            let [descriptors, used, avail] = [descriptors, used, avail].map(UserAddr);
            let (queue, layout) =
                (parser.queue(index.into())?, Layout { descriptors, avail, used });
            Ok(Message::SetVringAddr { queue, layout })
        }
        request::SET_VRING_KICK => parser.event(Event::Kick),
        request::SET_VRING_CALL => parser.event(Event::Call),
        request::SET_VRING_ERR => parser.event(Event::Error),
        _ => Err(Error::Unsupported),
    }
}
