//! Sets up one device in the order that QEMU does: features, memory, rings, then the disk's size.
//! Opening fails unless the device can do everything that the flags ask.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;

use virtio_bindings::virtio_config::{VIRTIO_F_RING_PACKED, VIRTIO_F_VERSION_1};
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use super::connection::{Connection, Message};
use super::error::{Fault, Unsuitable};
use super::flags::{Address, Flags};
use super::memory::{GUEST_BASE, GuestMemory, PAGE_BYTES, Shared};
use super::protocol::{Capacity, Protocol};
use super::queue::{Queue, QueueLayout};
use super::{blk, probe, scsi};
use crate::pattern::Geometry;

const F_INDIRECT: u64 = 1 << VIRTIO_RING_F_INDIRECT_DESC;
const F_EVENT_IDX: u64 = 1 << VIRTIO_RING_F_EVENT_IDX;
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

impl Device {
    /// Returns the running device and its request queues.
    pub fn open(address: &Address, flags: &Flags) -> Result<(Self, Vec<Queue>), Fault> {
        let mut connection = Connection::open(&address.socket, flags.load.timeout)?;
        let negotiated = negotiate(&mut connection, address.protocol, flags)?;
        let start =
            |service_queues| start_queues(&connection, &negotiated, address, flags, service_queues);
        let (capacity, (queues, probe_buffer), service_queues) = match address.protocol {
            Protocol::Blk => (read_blk_capacity(&connection, &negotiated, flags)?, start(0)?, 0),
            Protocol::Scsi { target } => {
                let (mut queues, probe_buffer) = start(scsi::SERVICE_QUEUES)?;
                let capacity = probe::scsi_capacity(&mut queues[0], target, flags.load.timeout)?;
                (capacity, (queues, probe_buffer), scsi::SERVICE_QUEUES)
            }
        };
        let geometry = cut_into_chunks(capacity, flags.load.io_size)?;
        let rings = service_queues + queues.len();
        let size_bytes = capacity.blocks.saturating_mul(capacity.block_bytes.into());
        let address = address.clone();
        Ok((Self { address, connection, geometry, size_bytes, probe_buffer, rings }, queues))
    }

    /// Stops the rings, so that the target is ready for the next front end when we exit.
    pub fn stop(&self) -> Result<(), Fault> {
        (0..self.rings as u64)
            .try_for_each(|ring| self.connection.get(Message::GetVringBase, Some(ring)).map(drop))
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
    if flags.indirect {
        wanted |= F_INDIRECT;
    }
    if flags.inflight {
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
        connection.set(Message::SetProtocolFeatures, &[protocol_features], None)?;
        connection.acknowledged = protocol_features & PROTOCOL_F_REPLY_ACK != 0;
    }
    require(
        !flags.inflight || protocol_features & PROTOCOL_F_INFLIGHT_SHMFD != 0,
        Unsuitable::NoInflight,
    )?;
    connection.set(Message::SetOwner, &[], None)?;
    Ok(Negotiated { features, protocol_features })
}

/// Shares memory and starts every ring. Returns the request queues alone, and the probe buffer.
fn start_queues(
    connection: &Connection,
    negotiated: &Negotiated,
    address: &Address,
    flags: &Flags,
    service_queues: usize,
) -> Result<(Vec<Queue>, Shared<AtomicU64>), Fault> {
    let mut layouts =
        vec![QueueLayout { packed: flags.packed, ..QueueLayout::UNUSED }; service_queues];
    layouts.extend(vec![flags.layout(); flags.queues.into()]);
    let limit = match negotiated.protocol_features & PROTOCOL_F_MQ {
        0 => service_queues as u64 + 1,
        _ => connection.get(Message::GetQueueNum, None)?,
    };
    let limit = limit.saturating_sub(service_queues as u64);
    require(limit > 0, Unsuitable::NoRequestQueue)?;
    require_queues(limit, flags)?;

    let framing = address.protocol.framing();
    let queue_bytes: usize = layouts.iter().map(|layout| layout.footprint_bytes(framing)).sum();
    let bytes = queue_bytes + PAGE_BYTES + probe::BUFFER_BYTES;
    let mut memory = if flags.hugepages {
        GuestMemory::on_hugepages(bytes)
            .map_err(Fault::system("get hugepages (raise vm.nr_hugepages)"))?
    } else {
        GuestMemory::new(bytes).map_err(Fault::system("create guest memory"))?
    };
    let event_idx = negotiated.features & F_EVENT_IDX != 0;
    let make = |layout| Queue::new(&mut memory, layout, framing, event_idx);
    let mut queues = layouts.into_iter().map(make).collect::<Result<Vec<_>, _>>()?;
    let probe_buffer = memory.allocate(probe::BUFFER_BYTES / 8, PAGE_BYTES);

    // SPDK learns how many rings there are from these, and must know before the first starts.
    for (ring, queue) in (0..).zip(&queues) {
        connection.set(Message::SetVringCall, &[ring], Some(queue.call.as_fd()))?;
    }
    connection.set(Message::SetFeatures, &[negotiated.features], None)?;
    if flags.inflight {
        let largest = queues.iter().map(|queue| queue.ring.descriptors().len()).max().unwrap_or(0);
        connection.share_inflight(queues.len() as u16, largest as u16)?;
    }
    let (regions, file_offset) = (1, 0);
    let table =
        [regions, GUEST_BASE, memory.size_bytes() as u64, memory.host_address(), file_offset];
    connection.set(Message::SetMemTable, &table, Some(memory.file()))?;
    for (ring, queue) in (0..).zip(&queues) {
        let size = queue.ring.descriptors().len() as u64;
        let [descriptors, used, avail] = queue.ring.host_addresses();
        let log = 0;
        connection.set(Message::SetVringNum, &[pair(ring, size)], None)?;
        connection.set(Message::SetVringBase, &[pair(ring, queue.ring.base())], None)?;
        connection.set(Message::SetVringAddr, &[ring, descriptors, used, avail, log], None)?;
        connection.set(Message::SetVringKick, &[ring], Some(queue.kick.as_fd()))?;
    }
    if negotiated.features & F_PROTOCOL_FEATURES != 0 {
        for ring in 0..queues.len() as u64 {
            connection.set(Message::SetVringEnable, &[pair(ring, 1)], None)?;
        }
    }
    // Messages are handled in order, so this answer shows that the target has seen them all.
    connection.get(Message::GetFeatures, None)?;
    Ok((queues.split_off(service_queues), probe_buffer))
}

fn require_queues(limit: u64, flags: &Flags) -> Result<(), Fault> {
    let wanted = flags.queues;
    require(u64::from(wanted) <= limit, Unsuitable::TooFewQueues { wanted, limit })
}

fn read_blk_capacity(
    connection: &Connection,
    negotiated: &Negotiated,
    flags: &Flags,
) -> Result<Capacity, Fault> {
    require(negotiated.protocol_features & PROTOCOL_F_CONFIG != 0, Unsuitable::NoConfigSpace)?;
    let config = blk::Config::parse(&connection.get_config()?, negotiated.features);
    require_queues(config.queues.into(), flags)?;
    require(!config.read_only || flags.load.read_percent() == 100, Unsuitable::ReadOnly)?;
    Ok(config.capacity)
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
