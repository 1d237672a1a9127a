//! The data that the Identify command returns (5.15.2). A field named `other` covers a run of
//! fields that Penstock neither reads nor sets.

use crate::wire_struct;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

/// The length of every structure that Identify returns.
pub const DATA_BYTES: usize = 4096;

/// Values of CNS, which selects the structure.
pub mod cns {
    pub const NAMESPACE: u8 = 0;
    pub const CONTROLLER: u8 = 1;
    pub const ACTIVE_NAMESPACES: u8 = 2;
    pub const NAMESPACE_DESCRIPTORS: u8 = 3;
    pub const COMMAND_SET_CONTROLLER: u8 = 6;
}

/// Values of NIDT, which is the type of a namespace identification descriptor.
pub mod nidt {
    pub const EUI64: u8 = 1;
    pub const NGUID: u8 = 2;
    pub const UUID: u8 = 3;
    pub const COMMAND_SET: u8 = 4;
}

wire_struct! {
    pub struct IdentifyController (4096 bytes) {
        0 => other0: [u8; 4],
        /// Serial number.
        4 => sn: [u8; 20],
        /// Model number.
        24 => mn: [u8; 40],
        /// Firmware revision.
        64 => fr: [u8; 8],
        72 => other72: [u8; 4],
        /// Multi-path and namespace sharing capabilities.
        76 => cmic: u8,
        /// Maximum data transfer size, as a power of two of pages. 0 means that there is no limit.
        77 => mdts: u8,
        78 => cntlid: U16,
        /// The version of the specification.
        80 => ver: U32,
        84 => other84: [u8; 8],
        /// Optional asynchronous events that are supported.
        92 => oaes: U32,
        /// Controller attributes.
        96 => ctratt: U32,
        100 => other100: [u8; 11],
        111 => cntrltype: u8,
        112 => other112: [u8; 147],
        /// The limit on outstanding Asynchronous Event Requests, minus one.
        259 => aerl: u8,
        /// Firmware updates.
        260 => frmw: u8,
        /// Log page attributes.
        261 => lpa: u8,
        262 => other262: [u8; 58],
        /// The granularity of the keep-alive timer, in units of 100 ms.
        320 => kas: U16,
        322 => other322: [u8; 64],
        /// Command quiesce time in milliseconds, from revision 2.1.
        386 => cqt: U16,
        388 => other388: [u8; 124],
        /// The sizes of submission and completion queue entries, as powers of two.
        512 => sqes: u8,
        513 => cqes: u8,
        /// The most commands that may be outstanding on one queue.
        514 => maxcmd: U16,
        /// The highest namespace ID.
        516 => nn: U32,
        /// Optional NVM commands that are supported.
        520 => oncs: U16,
        522 => other522: [u8; 3],
        /// Volatile write cache.
        525 => vwc: u8,
        526 => awun: U16,
        /// The most blocks, minus one, in a write that a power cut cannot tear.
        528 => awupf: U16,
        530 => other530: [u8; 6],
        /// SGL support.
        536 => sgls: U32,
        540 => other540: [u8; 228],
        768 => subnqn: [u8; 256],
        1024 => other1024: [u8; 768],
        /// The size of an I/O queue's command capsule, in units of 16 bytes.
        1792 => ioccsz: U32,
        /// The size of an I/O queue's response capsule, in units of 16 bytes.
        1796 => iorcsz: U32,
        /// The offset of in-capsule data.
        1800 => icdoff: U16,
        1802 => fcatt: u8,
        /// The most SGL Data Block descriptors in one capsule.
        1803 => msdbd: u8,
        1804 => other1804: [u8; 1268],
        /// Vendor specific.
        3072 => vs: [u8; 1024],
    }

    pub struct IdentifyNamespace (4096 bytes) {
        /// Size, capacity and utilisation, in logical blocks.
        0 => nsze: U64,
        8 => ncap: U64,
        16 => nuse: U64,
        /// Namespace features, which say which of the fields below are valid.
        24 => nsfeat: u8,
        /// The number of entries in `lbaf`, minus one.
        25 => nlbaf: u8,
        /// Selects the entry of `lbaf` with which the namespace is formatted.
        26 => flbas: u8,
        27 => other27: [u8; 3],
        /// Multi-path and namespace sharing capabilities.
        30 => nmic: u8,
        /// Reservation capabilities: bit 0 for persistence, and then one for each type.
        31 => rescap: u8,
        32 => fpi: u8,
        /// How deallocated blocks behave.
        33 => dlfeat: u8,
        34 => nawun: U16,
        /// This namespace's value of the controller's `awupf`, or 0 if it is the same.
        36 => nawupf: U16,
        38 => other38: [u8; 4],
        /// The block at which the first atomic boundary lies.
        42 => nabo: U16,
        44 => other44: [u8; 20],
        /// The preferred write granularity, in blocks minus one.
        64 => npwg: U16,
        /// The preferred write alignment, in blocks minus one.
        66 => npwa: U16,
        68 => other68: [u8; 4],
        /// The optimal write size, in blocks minus one.
        72 => nows: U16,
        74 => other74: [u8; 25],
        99 => nsattr: u8,
        100 => other100: [u8; 4],
        104 => nguid: [u8; 16],
        120 => eui64: [u8; 8],
        /// Revision 2.0 raised the number of formats from 16 to 64.
        128 => lbaf: [LbaFormat; 64],
        384 => vs: [u8; 3712],
    }

    pub struct LbaFormat (4 bytes) {
        /// Bytes of metadata in each block.
        0 => ms: U16,
        /// The block size, as a power of two.
        2 => lbads: u8,
        /// Relative performance in the two lowest bits, where 0 is the best.
        3 => rp: u8,
    }

    /// Namespace IDs in increasing order, followed by zeroes.
    pub struct NamespaceList (4096 bytes) {
        0 => nsids: [U32; 1024],
    }

    /// Namespace identification descriptors, back to back and followed by zeroes.
    pub struct NamespaceDescriptors (4096 bytes) {
        0 => bytes: [u8; 4096],
    }

    /// The start of one descriptor. Its identifier follows.
    struct DescriptorHeader (4 bytes) {
        0 => nidt: u8,
        /// The identifier's length in bytes.
        1 => nidl: u8,
        2 => rsvd2: [u8; 2],
    }
}

impl IdentifyController {
    pub const CMIC_MULTIPLE_PORTS: u8 = 1;
    pub const CMIC_MULTIPLE_CONTROLLERS: u8 = 1 << 1;
    pub const CTRATT_128_BIT_HOST_ID: u32 = 1;
    /// TBKAS: any command restarts the keep-alive timer.
    pub const CTRATT_TRAFFIC_KEEPS_ALIVE: u32 = 1 << 6;
    pub const CNTRLTYPE_IO: u8 = 1;
    pub const CNTRLTYPE_DISCOVERY: u8 = 2;
    pub const FRMW_ONE_READ_ONLY_SLOT: u8 = 0b11;
    /// A log page can be read in parts.
    pub const LPA_EXTENDED_DATA: u8 = 1 << 2;
    pub const ONCS_DATASET_MANAGEMENT: u16 = 1 << 2;
    pub const ONCS_WRITE_ZEROES: u16 = 1 << 3;
    pub const ONCS_RESERVATIONS: u16 = 1 << 5;
    pub const VWC_PRESENT: u8 = 1;
    /// The two lowest bits of SGLS have one of these values if SGLs are supported.
    pub const SGLS_BYTE_ALIGNED: u32 = 1;
    pub const SGLS_DWORD_ALIGNED: u32 = 2;
    pub const SGLS_KEYED: u32 = 1 << 2;
    pub const SGLS_OFFSETS: u32 = 1 << 20;
    pub const SGLS_TRANSPORT: u32 = 1 << 21;

    /// `command` is one of the `ONCS_` bits.
    pub fn supports(&self, command: u16) -> bool {
        self.oncs.get() & command != 0
    }

    pub fn supports_sgls(&self) -> bool {
        matches!(self.sgls.get() & 0b11, Self::SGLS_BYTE_ALIGNED | Self::SGLS_DWORD_ALIGNED)
    }

    pub fn has_volatile_cache(&self) -> bool {
        self.vwc & Self::VWC_PRESENT != 0
    }

    /// How much data fits directly behind the command in a capsule. It is 0 if the controller
    /// wants the data at an offset, because the padding would cost more than the capsule saves.
    pub fn in_capsule_bytes(&self) -> usize {
        let capsule_bytes = self.ioccsz.get() as usize * 16;
        if self.icdoff == 0 { capsule_bytes.saturating_sub(crate::Command::BYTES) } else { 0 }
    }
}

impl IdentifyNamespace {
    /// NSABP: `nawupf` and `nabo` are valid.
    pub const NSFEAT_ATOMICS: u8 = 1 << 1;
    /// OPTPERF: `npwg` and `nows` are valid.
    pub const NSFEAT_PREFERRED_SIZES: u8 = 1 << 4;
    pub const NMIC_SHARED: u8 = 1;
    /// The three lowest bits of DLFEAT have this value if deallocated blocks read as zeroes.
    pub const DLFEAT_READS_ZEROES: u8 = 1;
    pub const DLFEAT_READS_ONES: u8 = 2;
    pub const DLFEAT_WRITE_ZEROES_DEALLOCATES: u8 = 1 << 3;
    pub const NSATTR_WRITE_PROTECTED: u8 = 1;

    /// The format in use. Its index is split between bits 0 to 3 and bits 5 and 6 of FLBAS.
    pub fn format(&self) -> LbaFormat {
        self.lbaf[usize::from(self.flbas & 0xf | self.flbas >> 1 & 0x30)]
    }

    pub fn deallocated_blocks_read_zeroes(&self) -> bool {
        self.dlfeat & 0b111 == Self::DLFEAT_READS_ZEROES
    }
}

impl NamespaceDescriptors {
    /// Lists identifiers, each with its [`nidt`].
    pub fn new<'a>(identifiers: impl IntoIterator<Item = (u8, &'a [u8])>) -> Self {
        let mut bytes = Vec::new();
        for (nidt, identifier) in identifiers {
            let header = DescriptorHeader { nidt, nidl: identifier.len() as u8, rsvd2: [0; 2] };
            bytes.extend([header.as_bytes(), identifier].concat());
        }
        let mut list = Self::default();
        list.bytes[..bytes.len()].copy_from_slice(&bytes);
        list
    }

    /// The first identifier of that type. It is never empty.
    pub fn find(&self, nidt: u8) -> Option<&[u8]> {
        let mut rest = &self.bytes[..];
        loop {
            let (header, after) = DescriptorHeader::ref_from_prefix(rest).ok()?;
            let identifier;
            (identifier, rest) = after.split_at_checked(header.nidl.into())?;
            if identifier.is_empty() {
                return None;
            } else if header.nidt == nidt {
                return Some(identifier);
            }
        }
    }
}
