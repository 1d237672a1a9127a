//! virtio-blk's requests and configuration space (virtio 1.2, section 5.2).
//! As in Linux's driver, a request's header and status byte share a cache line.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_MQ, VIRTIO_BLK_F_RO,
    VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_IN,
    VIRTIO_BLK_T_OUT,
};
use zerocopy::little_endian::{U16, U32, U64};

use super::protocol::{Capacity, Framing};
use crate::pattern::{Direction, Geometry, Request};

/// A real guest negotiates FLUSH. Without it, the target would make each write durable.
pub const FEATURES: u64 = 1 << VIRTIO_BLK_F_RO
    | 1 << VIRTIO_BLK_F_BLK_SIZE
    | 1 << VIRTIO_BLK_F_FLUSH
    | 1 << VIRTIO_BLK_F_MQ;

/// The configuration space as far as `num_queues`.
#[derive(zerocopy::FromBytes)]
#[repr(C)]
struct ConfigSpace {
    capacity: U64,
    size_max: U32,
    seg_max: U32,
    geometry: [u8; 4],
    blk_size: U32,
    topology: [u8; 8],
    writeback: u8,
    unused: u8,
    num_queues: U16,
}

pub const CONFIG_BYTES: usize = size_of::<ConfigSpace>();

pub const FRAMING: Framing = Framing {
    stride_words: 48,
    first_word: 34,
    control_words: 3,
    header_bytes: 16,
    response_offset_bytes: STATUS_WORD as u64 * 8,
    response_bytes: 1,
    response_precedes_read_data: false,
};

const SECTOR_BYTES: u32 = 512;
const STATUS_WORD: usize = 2;
const STATUS_UNWRITTEN: u32 = 0xff;

pub struct Config {
    pub capacity: Capacity,
    pub queues: u16,
    pub read_only: bool,
    pub can_flush: bool,
}

impl Config {
    pub fn parse(space: &[u8; CONFIG_BYTES], features: u64) -> Self {
        let has = |feature: u32| features >> feature & 1 == 1;
        let space: ConfigSpace = zerocopy::transmute!(*space);
        let block_bytes =
            if has(VIRTIO_BLK_F_BLK_SIZE) { space.blk_size.get() } else { SECTOR_BYTES };
        let blocks = space.capacity.get() / u64::from(block_bytes / SECTOR_BYTES).max(1);
        Self {
            capacity: Capacity { block_bytes, blocks },
            queues: if has(VIRTIO_BLK_F_MQ) { space.num_queues.get() } else { 1 },
            read_only: has(VIRTIO_BLK_F_RO),
            can_flush: has(VIRTIO_BLK_F_FLUSH),
        }
    }
}

#[inline]
pub fn encode(control: &[AtomicU64], request: Request, geometry: &Geometry) {
    let kind = match request.direction {
        Direction::Read => VIRTIO_BLK_T_IN,
        Direction::Write => VIRTIO_BLK_T_OUT,
    };
    write_header(control, kind, request.lba * u64::from(geometry.block_bytes / SECTOR_BYTES));
}

#[inline]
pub fn encode_flush(control: &[AtomicU64]) {
    write_header(control, VIRTIO_BLK_T_FLUSH, 0);
}

#[inline]
fn write_header(control: &[AtomicU64], kind: u32, sector: u64) {
    control[STATUS_WORD].store(STATUS_UNWRITTEN.into(), Relaxed);
    control[0].store(kind.into(), Relaxed);
    control[1].store(sector, Relaxed);
}

#[inline]
fn status(control: &[AtomicU64]) -> u32 {
    (control[STATUS_WORD].load(Relaxed) & 0xff) as u32
}

#[inline]
pub fn succeeded(control: &[AtomicU64]) -> bool {
    status(control) == VIRTIO_BLK_S_OK
}

pub fn describe_failure(control: &[AtomicU64]) -> String {
    match status(control) {
        VIRTIO_BLK_S_IOERR => "I/O error".into(),
        VIRTIO_BLK_S_UNSUPP => "unsupported request".into(),
        STATUS_UNWRITTEN => "the target wrote no status".into(),
        other => format!("unknown status {other:#04x}"),
    }
}
