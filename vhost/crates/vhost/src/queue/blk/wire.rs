//! The layouts of virtio-blk's requests and configuration space (virtio 1.2, 5.2.4 and 5.2.6).

use std::mem::offset_of;
use virtio_bindings::virtio_blk as linux;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The start of every request.
#[derive(FromBytes, IntoBytes)]
#[repr(C, align(8))]
pub struct RequestHeader {
    pub kind: U32,
    reserved: U32,
    pub sector: U64,
}

/// The data of a discard or write-zeroes request.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct SectorRange {
    pub sector: U64,
    pub num_sectors: U32,
    pub flags: U32,
}

/// The configuration space, as far as we use it. The rest reads as zeroes.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct Config {
    pub capacity: U64,
    pub size_max: U32,
    pub seg_max: U32,
    pub geometry: [u8; 4],
    pub blk_size: U32,
    pub physical_block_exp: u8,
    pub alignment_offset: u8,
    pub min_io_size: U16,
    pub opt_io_size: U32,
    pub writeback: u8,
    pub unused_0: u8,
    pub num_queues: U16,
    pub max_discard_sectors: U32,
    pub max_discard_seg: U32,
    pub discard_sector_alignment: U32,
    pub max_write_zeroes_sectors: U32,
    pub max_write_zeroes_seg: U32,
    pub write_zeroes_may_unmap: u8,
    pub unused_1: [u8; 3],
}

const _: () = {
    assert!(size_of::<RequestHeader>() == size_of::<linux::virtio_blk_outhdr>());
    assert!(size_of::<SectorRange>() == size_of::<linux::virtio_blk_discard_write_zeroes>());
    assert!(size_of::<Config>() == offset_of!(linux::virtio_blk_config, max_secure_erase_sectors));
};
