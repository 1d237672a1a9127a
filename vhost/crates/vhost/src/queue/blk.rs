//! virtio-blk (virtio 1.2, 5.2). A request is a run of bytes, however the driver cuts it into
//! descriptors: the header comes first, and the status is the last byte.

mod wire;

use super::MAX_REQUEST_QUEUES;
use super::protocol::{Protocol, Request};
use crate::Disk;
use crate::disk::MAX_SERIAL_BYTES;
use bdev::{Command, Op, Status};
use dma::{Scatter, SegmentMut};
use virtio_bindings::virtio_blk::*;
use virtqueue::{Chain, Error, SimpleChain};
use wire::{Config, RequestHeader, SectorRange};
use zerocopy::IntoBytes;

const SECTOR_BYTES: u64 = 512;
/// A sector with more bits than this has no offset in bytes that fits 64 bits.
const MAX_SECTOR_BITS: u32 = u64::BITS - SECTOR_BYTES.ilog2();
/// With the header and the status, this fills QEMU's default ring of 128.
const ADVERTISED_SEGMENTS: u32 = 126;
/// The most that one discard or write-zeroes covers: 1 GiB.
const MAX_ERASE_SECTORS: u32 = 1 << 21;
/// Another name for a flush, which legacy drivers may use (5.2.6.3).
const FLUSH_OUT: u32 = 5;

/// They do not depend on the device beneath, since a guest cannot migrate to a host that lacks one.
pub fn features(disk: &Disk) -> u64 {
    let always = 1 << VIRTIO_BLK_F_SEG_MAX
        | 1 << VIRTIO_BLK_F_BLK_SIZE
        | 1 << VIRTIO_BLK_F_TOPOLOGY
        | 1 << VIRTIO_BLK_F_FLUSH
        | 1 << VIRTIO_BLK_F_MQ;
    match disk.read_only() {
        true => always | 1 << VIRTIO_BLK_F_RO,
        false => always | 1 << VIRTIO_BLK_F_DISCARD | 1 << VIRTIO_BLK_F_WRITE_ZEROES,
    }
}

/// The device's configuration space.
pub fn config(disk: &Disk) -> Vec<u8> {
    let (bdev, topology) = (disk.bdev(), disk.topology());
    let granularity_bytes = bdev.capabilities().unmap_granularity_bytes.max(bdev.block_bytes());
    let config = Config {
        capacity: (bdev.size_bytes() / SECTOR_BYTES).into(),
        seg_max: ADVERTISED_SEGMENTS.into(),
        blk_size: bdev.block_bytes().into(),
        physical_block_exp: topology.physical_exponent,
        alignment_offset: topology.lowest_aligned_lba,
        min_io_size: topology.granularity_blocks.into(),
        writeback: 1,
        num_queues: MAX_REQUEST_QUEUES.into(),
        max_discard_sectors: MAX_ERASE_SECTORS.into(),
        max_discard_seg: 1.into(),
        discard_sector_alignment: (granularity_bytes / SECTOR_BYTES as u32).into(),
        max_write_zeroes_sectors: MAX_ERASE_SECTORS.into(),
        max_write_zeroes_seg: 1.into(),
        write_zeroes_may_unmap: 1,
        ..Config::default()
    };
    config.as_bytes().to_vec()
}

pub struct Blk {
    serial: [u8; MAX_SERIAL_BYTES],
    /// Set if the driver did not negotiate flushes. It then assumes that every completed write is
    /// durable (5.2.6.2).
    write_through: bool,
}

#[derive(Default)]
pub struct Pending {
    /// The status byte in guest memory.
    status: SegmentMut<'static>,
    /// How many bytes a successful request writes to its chain, not counting the status. A
    /// successful read is whole blocks, so adding the status cannot overflow.
    read_bytes: u32,
}

impl Protocol for Blk {
    type Pending = Pending;

    #[inline(always)]
    fn decode_simple<'a>(
        &self,
        chain: &SimpleChain<'a>,
        pending: &mut Pending,
    ) -> Option<(usize, Command, SegmentMut<'a>)> {
        let ([header, data, status], is_read) = (chain.parts, chain.middle_is_writable);
        let has_usual_sizes = header.len() == size_of::<RequestHeader>() && status.len() == 1;
        let header: RequestHeader = header.load(0).filter(|_| has_usual_sizes)?;
        let (kind, sector) = (header.kind.get(), header.sector.get());
        // This avoids a branch, which a mix of reads and writes would make unpredictable.
        let (wanted, op, read_bytes) = std::hint::select_unpredictable(
            is_read,
            (VIRTIO_BLK_T_IN, Op::Read, data.len() as u32),
            (VIRTIO_BLK_T_OUT, Op::Write, 0),
        );
        // One test covers both a wrong type and a sector that would overflow.
        if u64::from(kind ^ wanted) | sector >> MAX_SECTOR_BITS != 0 {
            return None;
        }
        // SAFETY: the status is written only while the request is unanswered, as `Protocol` allows.
        *pending = Pending { status: unsafe { status.detach() }, read_bytes };
        let (offset_bytes, len_bytes) = (sector * SECTOR_BYTES, data.len() as u64);
        Some((0, Command { op, offset_bytes, len_bytes, durable: self.write_through }, data))
    }

    #[inline]
    fn decode<'a>(
        &mut self,
        mut chain: Chain<'a>,
        pending: &mut Pending,
    ) -> Result<Request<'a>, Error> {
        let header: RequestHeader = chain.readable.take().ok_or(Error::TooShort("header"))?;
        let (kind, sector) = (header.kind.get(), header.sector.get());
        let status = chain.writable.pop_back(1).ok_or(Error::TooShort("status"))?;
        // SAFETY: as in `decode_simple`.
        pending.status = unsafe { status.detach() };
        pending.read_bytes = 0;
        let (op, data) = match kind {
            // A data buffer in the wrong direction must fail, and not succeed with nothing moved.
            VIRTIO_BLK_T_IN
                if chain.readable.is_empty() && chain.writable.len() < u32::MAX as usize =>
            {
                pending.read_bytes = chain.writable.len() as u32;
                (Op::Read, chain.writable)
            }
            VIRTIO_BLK_T_OUT if chain.writable.is_empty() => (Op::Write, chain.readable),
            _ => return Ok(self.decode_other(kind, chain, pending)),
        };
        Ok(Request::Submit { disk: 0, command: self.command(op, sector, data.len() as u64), data })
    }

    #[inline]
    fn finish(pending: &Pending, _op: Op, status: Status) -> u32 {
        let (code, written_bytes) = match status {
            Status::Ok => (VIRTIO_BLK_S_OK, pending.read_bytes + 1),
            _ => (VIRTIO_BLK_S_IOERR, 1),
        };
        pending.status.write(&[code as u8]);
        written_bytes
    }
}

impl Blk {
    pub fn new(disk: &Disk, features: u64) -> Self {
        let mut serial = [0; MAX_SERIAL_BYTES];
        serial.iter_mut().zip(disk.serial().bytes()).for_each(|(to, from)| *to = from);
        Self { serial, write_through: features & 1 << VIRTIO_BLK_F_FLUSH == 0 }
    }

    /// An offset that would overflow saturates, so that the channel refuses it as out of range.
    #[inline]
    fn command(&self, op: Op, sector: u64, len_bytes: u64) -> Command {
        let offset_bytes =
            if sector <= u64::MAX / SECTOR_BYTES { sector * SECTOR_BYTES } else { u64::MAX };
        Command { op, offset_bytes, len_bytes, durable: self.write_through }
    }

    /// Decodes a discard or write-zeroes, or gives the status that refuses it.
    fn decode_erase(&self, kind: u32, mut ranges: Scatter<'_>) -> Result<Command, u32> {
        let range: SectorRange = ranges.take().ok_or(VIRTIO_BLK_S_IOERR)?;
        let (sector, sectors) = (range.sector.get(), range.num_sectors.get());
        let op = match (kind, range.flags.get()) {
            _ if !ranges.is_empty() => return Err(VIRTIO_BLK_S_UNSUPP),
            (VIRTIO_BLK_T_DISCARD, 0) => Op::Unmap,
            (VIRTIO_BLK_T_WRITE_ZEROES, 0) => Op::WriteZeroes,
            (VIRTIO_BLK_T_WRITE_ZEROES, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP) => Op::UnmapZeroes,
            _ => return Err(VIRTIO_BLK_S_UNSUPP),
        };
        if sectors > MAX_ERASE_SECTORS {
            return Err(VIRTIO_BLK_S_IOERR);
        }
        Ok(self.command(op, sector, u64::from(sectors) * SECTOR_BYTES))
    }

    /// Decodes any request other than a well-formed read or write.
    #[cold]
    fn decode_other<'a>(&self, kind: u32, chain: Chain<'a>, pending: &mut Pending) -> Request<'a> {
        let answer = |status: u32, data_bytes: usize| {
            pending.status.write(&[status as u8]);
            Request::Answered(data_bytes as u32 + 1)
        };
        let command = match kind {
            VIRTIO_BLK_T_FLUSH | FLUSH_OUT => Ok(Command::FLUSH),
            VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES => {
                self.decode_erase(kind, chain.readable)
            }
            VIRTIO_BLK_T_GET_ID => {
                let copied = dma::copy_in(chain.writable.segments(), 0, &self.serial);
                return answer(VIRTIO_BLK_S_OK, copied);
            }
            VIRTIO_BLK_T_IN | VIRTIO_BLK_T_OUT => Err(VIRTIO_BLK_S_IOERR),
            _ => Err(VIRTIO_BLK_S_UNSUPP),
        };
        match command {
            Ok(command) => Request::Submit { disk: 0, command, data: Scatter::default() },
            Err(status) => answer(status, 0),
        }
    }
}
