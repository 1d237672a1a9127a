//! How an initiator finds and identifies a disk: INQUIRY, its VPD pages, and REPORT LUNS.

use crate::block::MAX_TRANSFER_BLOCKS;
use crate::mode::{ALL_PAGES, ALL_SUBPAGES};
use crate::provisioning::{MAX_UNMAP_RANGES, granule_blocks};
use crate::wire::{U16, U32, U64, wire_structs, zeroed};
use crate::{Cdb, Disk, Reply, Sense};
use std::mem::offset_of;

const VENDOR: &[u8; 8] = b"PENSTOCK";
const PRODUCT: &[u8; 16] = b"vhost disk      ";
const REVISION: &[u8; 4] = b"0001";

// The codes of the vital product data (VPD) pages.
const SUPPORTED_PAGES: u8 = 0x00;
const SERIAL_NUMBER: u8 = 0x80;
const IDENTIFICATION: u8 = 0x83;
const EXTENDED: u8 = 0x86;
const MODE_PAGE_POLICY: u8 = 0x87;
const BLOCK_LIMITS: u8 = 0xb0;
const CHARACTERISTICS: u8 = 0xb1;
const PROVISIONING: u8 = 0xb2;

/// The size of the fixed-length VPD pages, without their header.
const FIXED_PAGE_BYTES: usize = 60;

wire_structs! {
    struct InquiryCdb {
        opcode: u8,
        flags: u8,
        page_code: u8,
        allocation_length: U16,
    }

    /// SPC-4, 6.6.2.
    struct StandardData {
        peripheral: u8,
        removable: u8,
        version: u8,
        response_format: u8,
        additional_length: u8,
        flags: [u8; 3],
        vendor: [u8; 8],
        product: [u8; 16],
        revision: [u8; 4],
        vendor_specific: [u8; 22],
        version_descriptors: [U16; 8],
        reserved: [u8; 22],
    }

    struct VpdHeader {
        peripheral: u8,
        page_code: u8,
        page_length: U16,
    }

    /// The start of a descriptor in the Device Identification page.
    struct DesignatorHeader {
        code_set: u8,
        designator_type: u8,
        reserved: u8,
        length: u8,
    }

    /// SBC-3, 6.6.3.
    struct BlockLimits {
        flags: u8,
        max_compare_and_write_blocks: u8,
        optimal_transfer_granularity: U16,
        max_transfer_blocks: U32,
        optimal_transfer_blocks: U32,
        max_prefetch_blocks: U32,
        max_unmap_blocks: U32,
        max_unmap_descriptors: U32,
        optimal_unmap_granularity: U32,
        unmap_granularity_alignment: U32,
        max_write_same_blocks: U64,
        reserved: [u8; 20],
    }

    struct LogicalBlockProvisioning {
        threshold_exponent: u8,
        flags: u8,
        provisioning_type: u8,
        reserved: u8,
    }

    struct ReportLunsCdb {
        opcode: u8,
        reserved_1: u8,
        select_report: u8,
        reserved_3: [u8; 3],
        allocation_length: U32,
    }

    struct LunListHeader {
        list_length: U32,
        reserved: U32,
    }
}

/// `disk` is `None` for a LUN that does not exist.
pub(crate) fn inquiry(disk: Option<&Disk>, cdb: &Cdb, reply: &mut Reply) -> Result<(), Sense> {
    const EVPD: u8 = 0x01;
    const CMDDT: u8 = 0x02;
    let InquiryCdb { flags, page_code, allocation_length, .. } = cdb.parse();
    match (flags & (EVPD | CMDDT), page_code, disk) {
        (0, 0, _) => reply.put(&standard_data(disk.is_some())),
        (EVPD, page, Some(disk)) => vital_product_data(disk, page, reply)?,
        (EVPD, _, None) => return Err(Sense::LUN_NOT_SUPPORTED),
        _ => return Err(Sense::INVALID_FIELD_IN_CDB),
    }
    reply.limit(allocation_length);
    Ok(())
}

fn standard_data(present: bool) -> StandardData {
    const DIRECT_ACCESS: u8 = 0x00;
    const NO_DEVICE: u8 = 0x7f;
    const SPC_4: u8 = 6;
    const HISUP_AND_FORMAT: u8 = 0x12;
    const CMDQUE: u8 = 0x02;
    StandardData {
        peripheral: if present { DIRECT_ACCESS } else { NO_DEVICE },
        version: SPC_4,
        response_format: HISUP_AND_FORMAT,
        additional_length: (size_of::<StandardData>() - offset_of!(StandardData, flags)) as u8,
        flags: [0, 0, CMDQUE],
        vendor: *VENDOR,
        product: *PRODUCT,
        revision: *REVISION,
        // SAM-5, SPC-4 and SBC-3.
        version_descriptors: [0x00a0, 0x0460, 0x04c0, 0, 0, 0, 0, 0].map(U16::new),
        ..zeroed()
    }
}

fn vital_product_data(disk: &Disk, page_code: u8, reply: &mut Reply) -> Result<(), Sense> {
    match page_code {
        SUPPORTED_PAGES => reply.put(&[
            SUPPORTED_PAGES,
            SERIAL_NUMBER,
            IDENTIFICATION,
            EXTENDED,
            MODE_PAGE_POLICY,
            BLOCK_LIMITS,
            CHARACTERISTICS,
            PROVISIONING,
        ]),
        SERIAL_NUMBER => reply.put(disk.serial.as_bytes()),
        IDENTIFICATION => put_designators(disk, reply),
        EXTENDED => {
            const SIMPLE_TASKS: u8 = 0x01;
            const VOLATILE_CACHE: u8 = 0x01;
            reply.put(&[0, SIMPLE_TASKS, VOLATILE_CACHE]);
            reply.pad_to(FIXED_PAGE_BYTES);
        }
        // Every mode page and subpage is shared by all initiators.
        MODE_PAGE_POLICY => reply.put(&[ALL_PAGES, ALL_SUBPAGES, 0, 0]),
        BLOCK_LIMITS => reply.put(&block_limits(disk)),
        CHARACTERISTICS => {
            const NON_ROTATING: U16 = U16::new(1);
            reply.put(&NON_ROTATING);
            reply.pad_to(FIXED_PAGE_BYTES);
        }
        PROVISIONING => {
            const LBPU_LBPWS_LBPWS10: u8 = 0xe0;
            const THIN: u8 = 2;
            let (flags, provisioning_type) = (LBPU_LBPWS_LBPWS10, THIN);
            reply.put(&LogicalBlockProvisioning { flags, provisioning_type, ..zeroed() });
        }
        _ => return Err(Sense::INVALID_FIELD_IN_CDB),
    }
    let page_length = (reply.len_bytes() as u16).into();
    reply.prepend(&VpdHeader { peripheral: 0, page_code, page_length });
    Ok(())
}

fn put_designators(disk: &Disk, reply: &mut Reply) {
    const BINARY: u8 = 1;
    const ASCII: u8 = 2;
    const T10_VENDOR_ID: u8 = 1;
    const NAA: u8 = 3;
    // This type of NAA identifier needs no IEEE company id.
    const LOCALLY_ASSIGNED: u64 = 3 << 60;
    let header = |code_set, designator_type, length: usize| DesignatorHeader {
        code_set,
        designator_type,
        reserved: 0,
        length: length as u8,
    };
    let id = u128::from_be_bytes(disk.id);
    let folded = (id >> 64) as u64 ^ id as u64;
    reply.put(&header(BINARY, NAA, size_of::<U64>()));
    reply.put(&U64::new(LOCALLY_ASSIGNED | folded & u64::MAX >> 4));
    reply.put(&header(ASCII, T10_VENDOR_ID, VENDOR.len() + disk.serial.len()));
    reply.put(VENDOR);
    reply.put(disk.serial.as_bytes());
}

fn block_limits(disk: &Disk) -> BlockLimits {
    const WSNZ: u8 = 1;
    // With an alignment of zero, it says that the first unit of unmapping starts at block 0.
    const UGAVALID: u32 = 1 << 31;
    let granularity = disk.unmap_granularity_bytes / disk.block_bytes;
    BlockLimits {
        flags: WSNZ,
        max_compare_and_write_blocks: u8::MAX,
        optimal_transfer_granularity: disk.topology.granularity_blocks.into(),
        max_transfer_blocks: (MAX_TRANSFER_BLOCKS as u32).into(),
        max_unmap_blocks: (disk.max_unmap_blocks() as u32).into(),
        max_unmap_descriptors: (MAX_UNMAP_RANGES as u32).into(),
        optimal_unmap_granularity: granularity.max(granule_blocks(disk.block_bytes) as u32).into(),
        unmap_granularity_alignment: U32::new(if granularity > 0 { UGAVALID } else { 0 }),
        max_write_same_blocks: disk.max_write_same_blocks().into(),
        ..zeroed()
    }
}

/// A target has LUN 0 and no well-known LUNs.
pub(crate) fn report_luns(cdb: &Cdb, reply: &mut Reply) -> Result<(), Sense> {
    const ORDINARY: u8 = 0;
    const WELL_KNOWN: u8 = 1;
    const ALL: u8 = 2;
    let ReportLunsCdb { select_report, allocation_length, .. } = cdb.parse();
    match select_report {
        ORDINARY | ALL => reply.put(&U64::ZERO),
        WELL_KNOWN => {}
        _ => return Err(Sense::INVALID_FIELD_IN_CDB),
    }
    reply.prepend(&LunListHeader { list_length: (reply.len_bytes() as u32).into(), ..zeroed() });
    reply.limit(allocation_length);
    Ok(())
}
