//! A command's data pointer: either two PRP entries (4.3) or one SGL descriptor (4.4).

use crate::wire_struct;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{transmute, transmute_ref};

wire_struct! {
    /// The data pointer, as physical region page (PRP) entries. [`DataPointer::as_sgl`] gives its
    /// other form.
    pub struct DataPointer (16 bytes) {
        /// Where the data starts.
        0 => prp1: U64,
        /// The data's second page or, if it has more than two, a list of all but the first.
        8 => prp2: U64,
    }

    /// A scatter gather list (SGL) descriptor.
    pub struct SglDescriptor (16 bytes) {
        0 => address: U64,
        8 => length: U32,
        12 => rsvd12: [u8; 3],
        /// The descriptor's type in the upper four bits, and its subtype in the lower four.
        15 => identifier: u8,
    }

    /// A Keyed SGL Data Block descriptor, which names memory for RDMA.
    struct KeyedSglDescriptor (16 bytes) {
        0 => address: U64,
        8 => length: [u8; 3],
        11 => key: U32,
        15 => identifier: u8,
    }
}

impl DataPointer {
    #[inline]
    pub fn prps(prp1: u64, prp2: u64) -> Self {
        Self { prp1: prp1.into(), prp2: prp2.into() }
    }

    #[inline]
    pub fn as_sgl(&self) -> &SglDescriptor {
        transmute_ref!(self)
    }
}

impl From<SglDescriptor> for DataPointer {
    #[inline]
    fn from(descriptor: SglDescriptor) -> Self {
        transmute!(descriptor)
    }
}

impl SglDescriptor {
    /// Names a range of data.
    pub const DATA_BLOCK: u8 = 0x00;
    /// Names a list of Data Block descriptors, which no other list follows.
    pub const LAST_SEGMENT: u8 = 0x30;
    const IN_CAPSULE: u8 = 0x01;
    const KEYED: u8 = 0x40;
    const KEYED_INVALIDATE: u8 = 0x4f;
    const TRANSPORT: u8 = 0x5a;

    #[inline]
    pub fn new(identifier: u8, address: u64, len_bytes: u32) -> Self {
        Self { address: address.into(), length: len_bytes.into(), rsvd12: [0; 3], identifier }
    }
}

/// Where the data of a command on a fabric is. Lengths are in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sgl {
    /// The data follows the command in its capsule.
    InCapsule { offset: u64, len: u32 },
    /// NVMe/TCP moves the data in separate PDUs.
    Transport { len: u32 },
    /// The data is in the host's memory, for RDMA, and `len` has 24 bits. With `invalidate`, the
    /// host asks that the response invalidate the key.
    Keyed { address: u64, len: u32, key: u32, invalidate: bool },
    /// A descriptor with any other identifier.
    Other(u8),
}

impl Sgl {
    #[inline]
    pub(crate) fn decode(pointer: &DataPointer) -> Self {
        let (plain, keyed): (_, &KeyedSglDescriptor) = (pointer.as_sgl(), transmute_ref!(pointer));
        let (address, len) = (plain.address.get(), plain.length.get());
        match plain.identifier {
            SglDescriptor::IN_CAPSULE => Self::InCapsule { offset: address, len },
            SglDescriptor::TRANSPORT => Self::Transport { len },
            identifier @ (SglDescriptor::KEYED | SglDescriptor::KEYED_INVALIDATE) => Self::Keyed {
                address,
                // This equals `keyed.length`, and takes one load instead of two.
                len: len & 0xff_ffff,
                key: keyed.key.get(),
                invalidate: identifier == SglDescriptor::KEYED_INVALIDATE,
            },
            identifier => Self::Other(identifier),
        }
    }

    #[inline]
    pub(crate) fn encode(self) -> DataPointer {
        let (identifier, address, len) = match self {
            Self::InCapsule { offset, len } => (SglDescriptor::IN_CAPSULE, offset, len),
            Self::Transport { len } => (SglDescriptor::TRANSPORT, 0, len),
            Self::Other(identifier) => (identifier, 0, 0),
            Self::Keyed { address, len, key, invalidate } => {
                let [length @ .., _] = len.to_le_bytes();
                let identifier =
                    if invalidate { SglDescriptor::KEYED_INVALIDATE } else { SglDescriptor::KEYED };
                let (address, key) = (address.into(), key.into());
                return transmute!(KeyedSglDescriptor { address, length, key, identifier });
            }
        };
        SglDescriptor::new(identifier, address, len).into()
    }
}
