//! Sets up one device in the order that QEMU does: features, memory, rings, then the disk's size.
//! Opening fails unless the device can do everything that the flags ask.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;

use virtio_bindings::virtio_config::{VIRTIO_F_RING_PACKED, VIRTIO_F_VERSION_1};
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use super::buffers::Buffers;
use super::connection::{Connection, Message};
use super::error::{Fault, Unsuitable};
use super::flags::{Address, Flags};
use super::memory::{Demand, GuestMemory, PAGE_BYTES, Shared, Side};
use super::protocol::{Capacity, Protocol};
use super::queue::Queue;
use super::ring::RingLayout;
use super::{blk, probe};
use crate::pattern::Geometry;

pub const F_INDIRECT: u64 = 1 << VIRTIO_RING_F_INDIRECT_DESC;
pub const F_EVENT_IDX: u64 = 1 << VIRTIO_RING_F_EVENT_IDX;
pub const F_PROTOCOL_FEATURES: u64 = 1 << 30;
pub const F_VERSION_1: u64 = 1 << VIRTIO_F_VERSION_1;
const F_PACKED: u64 = 1 << VIRTIO_F_RING_PACKED;
const PROTOCOL_F_MQ: u64 = 1 << 0;
const PROTOCOL_F_REPLY_ACK: u64 = 1 << 3;
pub const PROTOCOL_F_CONFIG: u64 = 1 << 9;
const PROTOCOL_F_INFLIGHT_SHMFD: u64 = 1 << 12;

pub struct Device {
    pub address: Address,
    pub connection: Connection,
    pub geometry: Geometry,
    pub size_bytes: u64,
    /// Guest memory for reads before the load, whose own buffers may be as small as one block.
    pub probe_buffer: Shared<AtomicU64>,
    rings: usize,
}

/// The features that both sides have agreed on.
struct Negotiated {
    features: u64,
    protocol_features: u64,
}

/// The guest's side of a device.
struct Guest {
    memory: GuestMemory,
    /// Every queue, in the order of their rings.
    queues: Vec<Queue>,
    /// Which of them carry the load. Each of those has its `buffers`.
    loaded: Range<usize>,
    buffers: Vec<Buffers>,
    probe_buffer: Shared<AtomicU64>,
}

impl Device {
    /// Returns the running device and the queues to load. `number` decides its memory's layout.
    pub fn open(
        address: &Address,
        number: u64,
        flags: &Flags,
    ) -> Result<(Self, Vec<(Queue, Buffers)>), Fault> {
        let (protocol, timeout) = (address.protocol, flags.load.timeout);
        let mut connection = Connection::open(&address.socket, timeout)?;
        let negotiated = negotiate(&mut connection, protocol, flags)?;
        let start = |max_queues| {
            let count =
                count_request_queues(&connection, &negotiated, protocol, max_queues, flags)?;
            let guest = Guest::new(protocol, count, negotiated.features, number, flags)?;
            start_rings(&connection, &negotiated, &guest).map(|()| guest)
        };
        let (capacity, mut guest) = match protocol {
            Protocol::Blk => {
                let config = read_blk_config(&connection, &negotiated, flags)?;
                (config.capacity, start(config.queues.into())?)
            }
            Protocol::Scsi { target } => {
                let mut guest = start(u64::MAX)?;
                let queue = &mut guest.queues[guest.loaded.start];
                (probe::scsi_capacity(queue, &guest.probe_buffer, target, timeout)?, guest)
            }
        };
        let device = Self {
            address: address.clone(),
            connection,
            geometry: cut_into_chunks(capacity, flags.load.io_size)?,
            size_bytes: capacity.blocks.saturating_mul(capacity.block_bytes.into()),
            probe_buffer: guest.probe_buffer,
            rings: guest.queues.len(),
        };
        Ok((device, guest.queues.drain(guest.loaded).zip(guest.buffers).collect()))
    }

    /// Stops the rings, so that the target is ready for the next front end when we exit.
    pub fn stop(&self) -> Result<(), Fault> {
        (0..self.rings as u64)
            .try_for_each(|ring| self.connection.get(Message::GetVringBase, Some(ring)).map(drop))
    }
}

impl Guest {
    fn new(
        protocol: Protocol,
        request_queues: usize,
        features: u64,
        seed: u64,
        flags: &Flags,
    ) -> Result<Self, Fault> {
        let (framing, shape) = (protocol.framing(), flags.buffer_shape());
        let first = protocol.service_queues();
        let loaded = first..first + usize::from(flags.queues);
        let busy = RingLayout { event_idx: features & F_EVENT_IDX != 0, ..flags.ring_layout() };
        let layout =
            |ring| if loaded.contains(&ring) { busy } else { RingLayout { slots: 0, ..busy } };
        let layouts: Vec<_> = (0..first + request_queues).map(layout).collect();

        let queue_bytes: usize =
            layouts.iter().map(|&it| Queue::footprint_bytes(it, framing)).sum();
        let segments_per_queue = busy.slots * shape.segments;
        let demand = Demand {
            driver_bytes: queue_bytes + probe::BUFFER_BYTES + PAGE_BYTES,
            segments: loaded.len() * segments_per_queue,
            segment_bytes: shape.segment_bytes as usize,
            hugepages: flags.memory.hugepages,
        };
        let mut memory = GuestMemory::new(demand, seed).map_err(Fault::system(demand.action()))?;
        let make = |layout| Queue::new(&mut memory, layout, framing);
        let queues = layouts.into_iter().map(make).collect::<Result<_, _>>()?;
        let probe_buffer = memory.allocate(Side::High, probe::BUFFER_BYTES / 8, PAGE_BYTES);
        let mut segments = memory.scatter().into_iter();
        let deal = |_| Buffers::new(shape, segments.by_ref().take(segments_per_queue).collect());
        let buffers = loaded.clone().map(deal).collect();
        Ok(Self { memory, queues, loaded, buffers, probe_buffer })
    }
}

fn require(condition: bool, otherwise: Unsuitable) -> Result<(), Fault> {
    if condition { Ok(()) } else { Err(otherwise.into()) }
}

/// Two 32-bit fields as one word of a message.
fn pair(first: u64, second: u64) -> u64 {
    first | second << 32
}

fn negotiate(
    connection: &mut Connection,
    protocol: Protocol,
    flags: &Flags,
) -> Result<Negotiated, Fault> {
    let mut wanted = F_VERSION_1 | F_PROTOCOL_FEATURES;
    let mut wanted_protocol = PROTOCOL_F_MQ | PROTOCOL_F_REPLY_ACK;
    if protocol == Protocol::Blk {
        wanted |= blk::FEATURES;
        wanted_protocol |= PROTOCOL_F_CONFIG;
    }
    if !flags.no_indirect {
        wanted |= F_INDIRECT;
    }
    if !flags.no_inflight {
        wanted_protocol |= PROTOCOL_F_INFLIGHT_SHMFD;
    }
    if flags.packed {
        wanted |= F_PACKED;
    }
    if !flags.no_event_idx {
        wanted |= F_EVENT_IDX;
    }

    let features = connection.get(Message::GetFeatures, None)? & wanted;
    require(features & F_VERSION_1 != 0, Unsuitable::NoVersion1)?;
    require(features & F_INDIRECT == wanted & F_INDIRECT, Unsuitable::NoIndirect)?;
    require(features & F_PACKED == wanted & F_PACKED, Unsuitable::NoPackedRing)?;
    let mut protocol_features = 0;
    if features & F_PROTOCOL_FEATURES != 0 {
        protocol_features = connection.get(Message::GetProtocolFeatures, None)? & wanted_protocol;
        connection.set(Message::SetProtocolFeatures, &[protocol_features], &[])?;
        connection.acknowledged = protocol_features & PROTOCOL_F_REPLY_ACK != 0;
    }
    require(
        !flags.inflight || protocol_features & PROTOCOL_F_INFLIGHT_SHMFD != 0,
        Unsuitable::NoInflight,
    )?;
    connection.set(Message::SetOwner, &[], &[])?;
    Ok(Negotiated { features, protocol_features })
}

/// One for each vCPU as far as the device has them, and at least those that carry the load.
fn count_request_queues(
    connection: &Connection,
    negotiated: &Negotiated,
    protocol: Protocol,
    max_queues: u64,
    flags: &Flags,
) -> Result<usize, Fault> {
    let offered = match negotiated.protocol_features & PROTOCOL_F_MQ {
        0 => 1,
        _ => connection
            .get(Message::GetQueueNum, None)?
            .saturating_sub(protocol.service_queues() as u64),
    };
    require(offered > 0, Unsuitable::NoRequestQueue)?;
    let (wanted, limit) = (flags.queues, offered.min(max_queues));
    require(u64::from(wanted) <= limit, Unsuitable::TooFewQueues { wanted, limit })?;
    Ok(limit.min(flags.vcpus.max(wanted).into()) as usize)
}

/// Shares the guest's memory and starts every ring.
fn start_rings(
    connection: &Connection,
    negotiated: &Negotiated,
    guest: &Guest,
) -> Result<(), Fault> {
    let Guest { memory, queues, .. } = guest;
    // SPDK learns how many rings there are from these, and must know before the first starts.
    for (ring, queue) in (0..).zip(queues) {
        connection.set(Message::SetVringCall, &[ring], &[queue.call.as_fd()])?;
    }
    connection.set(Message::SetFeatures, &[negotiated.features], &[])?;
    if negotiated.protocol_features & PROTOCOL_F_INFLIGHT_SHMFD != 0 {
        let largest = queues.iter().map(|queue| queue.ring.size()).max().unwrap_or(0);
        connection.share_inflight(queues.len() as u16, largest as u16)?;
    }
    let regions = memory.table();
    let table = [&[regions.len() as u64], regions.as_flattened()].concat();
    connection.set(Message::SetMemTable, &table, &regions.map(|_| memory.file()))?;
    for (ring, queue) in (0..).zip(queues) {
        let [descriptors, used, avail] = queue.ring.host_addresses();
        let log = 0;
        connection.set(Message::SetVringNum, &[pair(ring, queue.ring.size() as u64)], &[])?;
        connection.set(Message::SetVringBase, &[pair(ring, queue.ring.base())], &[])?;
        connection.set(Message::SetVringAddr, &[ring, descriptors, used, avail, log], &[])?;
        connection.set(Message::SetVringKick, &[ring], &[queue.kick.as_fd()])?;
    }
    if negotiated.features & F_PROTOCOL_FEATURES != 0 {
        for ring in 0..queues.len() as u64 {
            connection.set(Message::SetVringEnable, &[pair(ring, 1)], &[])?;
        }
    }
    // Messages are handled in order, so this answer shows that the target has seen them all.
    connection.get(Message::GetFeatures, None).map(drop)
}

fn read_blk_config(
    connection: &Connection,
    negotiated: &Negotiated,
    flags: &Flags,
) -> Result<blk::Config, Fault> {
    require(negotiated.protocol_features & PROTOCOL_F_CONFIG != 0, Unsuitable::NoConfigSpace)?;
    let config = blk::Config::parse(&connection.get_config()?, negotiated.features);
    require(!config.read_only || flags.load.read_percent() == 100, Unsuitable::ReadOnly)?;
    require(config.can_flush || !flags.flush, Unsuitable::NoFlush)?;
    Ok(config)
}

fn cut_into_chunks(capacity: Capacity, io_bytes: u32) -> Result<Geometry, Fault> {
    let Capacity { block_bytes, blocks } = capacity;
    require(
        (512..=probe::BUFFER_BYTES as u32).contains(&block_bytes) && block_bytes.is_power_of_two(),
        Unsuitable::BlockSize { block_bytes },
    )?;
    require(
        io_bytes.is_multiple_of(block_bytes),
        Unsuitable::UnalignedIo { io_bytes, block_bytes },
    )?;
    let chunk_blocks = io_bytes / block_bytes;
    let chunks = blocks / u64::from(chunk_blocks);
    require(chunks > 0, Unsuitable::IoTooLarge { io_bytes })?;
    Ok(Geometry { block_bytes, chunk_blocks, chunks })
}
