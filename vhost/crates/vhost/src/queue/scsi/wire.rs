//! The layouts of virtio-scsi's requests and responses (virtio 1.2, 5.6.6.1). QEMU allows only the
//! default CDB and sense sizes on a vhost device, so both have a fixed size.

use scsi::Cdb;
use virtio_bindings::virtio_scsi as linux;
use zerocopy::big_endian;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The `lun` field of a request, which addresses a logical unit.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct LunAddress {
    /// Always 1.
    bus: u8,
    target: u8,
    /// The top two bits are the addressing method.
    lun: big_endian::U16,
    zeroes: [u8; 4],
}

impl LunAddress {
    /// `None` if the address is malformed.
    #[inline]
    pub fn target_and_lun(self) -> Option<(usize, u16)> {
        (self.bus == 1).then_some((self.target.into(), self.lun.get() & 0x3fff))
    }
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct RequestHeader {
    pub address: LunAddress,
    tag: U64,
    task_attribute: u8,
    priority: u8,
    command_reference: u8,
    pub cdb: Cdb,
    /// The CDB field has 32 bytes, but no supported command has more than 16.
    cdb_padding: [u8; 16],
}

/// The start of a response. Sense data follows it.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct ResponseHeader {
    pub sense_bytes: U32,
    /// How much of the data buffer was not transferred.
    pub residual_bytes: U32,
    pub status_qualifier: U16,
    /// The SCSI status.
    pub status: u8,
    /// The virtio status, one of `VIRTIO_SCSI_S_*`.
    pub response: u8,
}

/// The size of a whole response, with its room for sense data.
pub const RESPONSE_BYTES: usize = size_of::<linux::virtio_scsi_cmd_resp>();

const _: () = {
    assert!(size_of::<RequestHeader>() == size_of::<linux::virtio_scsi_cmd_req>());
    assert!(
        size_of::<ResponseHeader>() == std::mem::offset_of!(linux::virtio_scsi_cmd_resp, sense)
    );
};
