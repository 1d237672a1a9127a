//! The layouts and flags of vhost-user messages, from "Message Specification" in QEMU's
//! `docs/interop/vhost-user.rst`. Numbers are in the host's byte order. Nothing here is validated.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Bits of [`Header::flags`].
pub const VERSION_MASK: u32 = 0x3;
pub const VERSION: u32 = 1;
pub const REPLY: u32 = 1 << 2;
pub const NEED_REPLY: u32 = 1 << 3;

/// Feature bits that vhost adds to virtio's.
pub const VHOST_F_LOG_ALL: u64 = 1 << 26;
pub const VHOST_USER_F_PROTOCOL_FEATURES: u64 = 1 << 30;

/// The one request that we send to the front end.
pub const BACKEND_CONFIG_CHANGE_MSG: u32 = 2;

pub const MAX_CONFIG_BYTES: usize = 256;

#[repr(C)]
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Header {
    pub request: u32,
    pub flags: u32,
    pub payload_bytes: u32,
}

/// "A vring state description". The meaning of `num` depends on the request.
#[repr(C)]
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct VringState {
    pub index: u32,
    pub num: u32,
}

/// "A vring address description". The addresses are in the front end's address space.
#[repr(C)]
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct VringAddr {
    pub index: u32,
    pub flags: u32,
    pub descriptors: u64,
    pub used: u64,
    pub avail: u64,
    pub log: u64,
}

/// "Memory region description".
#[repr(C)]
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct MemoryRegion {
    pub guest_address: u64,
    pub size_bytes: u64,
    pub user_address: u64,
    pub offset_bytes: u64,
}

/// "Single memory region description".
#[repr(C)]
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct SingleMemoryRegion {
    pub padding: u64,
    pub region: MemoryRegion,
}

/// "Multiple memory regions description". A message may end after the regions that are in use.
#[repr(C)]
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct MemoryTable {
    pub count: u32,
    pub padding: u32,
    pub regions: [MemoryRegion; 8],
}

/// "Log description".
#[repr(C)]
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct LogDescription {
    pub size_bytes: u64,
    pub offset_bytes: u64,
}

/// "Inflight description". QEMU sends the padding of its C structure, and other front ends do not.
#[repr(C)]
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct InflightDescription {
    pub size_bytes: u64,
    pub offset_bytes: u64,
    pub queue_count: u16,
    pub queue_size: u16,
    pub padding: u32,
}

/// "Virtio device config space", which `size_bytes` of the space follow.
#[repr(C)]
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct ConfigHeader {
    pub offset_bytes: u32,
    pub size_bytes: u32,
    pub flags: u32,
}

impl ConfigHeader {
    /// Where the access starts within the space. Before version 51, cloud-hypervisor counts from
    /// 0x100, where virtio-mmio has the space. That is just past its end, so it is unambiguous.
    pub fn start_bytes(self) -> usize {
        const MMIO_OFFSET_BYTES: u32 = 0x100;
        self.offset_bytes.checked_sub(MMIO_OFFSET_BYTES).unwrap_or(self.offset_bytes) as usize
    }
}
