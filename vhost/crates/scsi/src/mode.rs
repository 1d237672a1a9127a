//! MODE SENSE and MODE SELECT (SPC-4, 6.11 to 6.14). Only two bits can be changed: write cache
//! enable (WCE) and software write protect (SWP).

use crate::unit::ChangeKind;
use crate::wire::{U16, U32, U64, u24, wire_structs, zeroed};
use crate::{Action, Cdb, Change, DataOut, Disk, Reply, Sense, Unit, opcode, parameters};
use zerocopy::FromBytes;

pub(crate) const ALL_PAGES: u8 = 0x3f;
pub(crate) const ALL_SUBPAGES: u8 = 0xff;
const CACHING: u8 = 0x08;
const CONTROL: u8 = 0x0a;

wire_structs! {
    /// MODE SENSE (6) and MODE SELECT (6). The latter has no page fields.
    struct Mode6Cdb {
        opcode: u8,
        flags: u8,
        page_control_and_code: u8,
        subpage_code: u8,
        length: u8,
    }

    struct Mode10Cdb {
        opcode: u8,
        flags: u8,
        page_control_and_code: u8,
        subpage_code: u8,
        reserved: [u8; 3],
        length: U16,
    }

    struct Header6 {
        /// The number of bytes after this field.
        data_length: u8,
        medium_type: u8,
        device_flags: u8,
        block_descriptor_length: u8,
    }

    struct Header10 {
        /// The number of bytes after this field.
        data_length: U16,
        medium_type: u8,
        device_flags: u8,
        long_lba: u8,
        reserved: u8,
        block_descriptor_length: U16,
    }

    struct ShortBlockDescriptor {
        blocks: U32,
        reserved: u8,
        block_bytes: [u8; 3],
    }

    struct LongBlockDescriptor {
        blocks: U64,
        reserved: U32,
        block_bytes: U32,
    }
}

/// The allocation length of a MODE SENSE, or the parameter list length of a MODE SELECT.
fn length_field(cdb: &Cdb) -> u64 {
    match cdb.opcode {
        opcode::MODE_SENSE_6 | opcode::MODE_SELECT_6 => cdb.parse::<Mode6Cdb>().length.into(),
        _ => cdb.parse::<Mode10Cdb>().length.into(),
    }
}

struct Page {
    /// The page with its default values, including its code and length.
    bytes: &'static [u8],
    /// The offset and mask of the one bit that can be changed.
    changeable: (usize, u8),
}

const PAGES: [Page; 4] = [
    // Read-write error recovery: AWRE and ARRE.
    Page { bytes: &[0x01, 10, 0xc0, 0, 0, 0, 0, 0, 0, 0, 0, 0], changeable: (2, 0) },
    // Caching: WCE is set, and changeable.
    Page {
        bytes: &[CACHING, 18, 0x04, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
        changeable: (2, 0x04),
    },
    // Control: unrestricted reordering, and no limit on BUSY. SWP is changeable.
    Page { bytes: &[CONTROL, 10, 0, 0x10, 0, 0, 0, 0, 0xff, 0xff, 0, 0], changeable: (4, 0x08) },
    // Informational exceptions: DEXCPT, as no failure is predicted.
    Page { bytes: &[0x1c, 10, 0x08, 0, 0, 0, 0, 0, 0, 0, 0, 0], changeable: (2, 0) },
];

impl Page {
    fn code(&self) -> u8 {
        self.bytes[0]
    }

    /// Whether `sent` has the changeable bit flipped. Fails if anything else differs.
    fn is_flipped_in(&self, sent: &[u8]) -> Result<bool, Sense> {
        let (at, bit) = self.changeable;
        let mask = |index| if index == at { !bit } else { 0xff };
        let is_same = |index: usize| (sent[index] ^ self.bytes[index]) & mask(index) == 0;
        if sent.len() != self.bytes.len() || !(2..sent.len()).all(is_same) {
            return Err(Sense::INVALID_PARAMETER);
        }
        Ok(sent[at] != self.bytes[at])
    }
}

impl Disk {
    pub(crate) fn mode_sense(
        &self,
        unit: &Unit,
        cdb: &Cdb,
        reply: &mut Reply,
    ) -> Result<(), Sense> {
        const WP: u8 = 0x80;
        const DPOFUA: u8 = 0x10;
        const DBD: u8 = 0x08;
        const LLBAA: u8 = 0x10;
        const CURRENT: u8 = 0;
        const CHANGEABLE: u8 = 1;
        const SAVED: u8 = 3;
        // These fields are at the same place in both sizes of CDB.
        let Mode6Cdb { page_control_and_code, subpage_code, .. } = cdb.parse();
        let (values, wanted) = (page_control_and_code >> 6, page_control_and_code & ALL_PAGES);
        if values == SAVED {
            return Err(Sense::SAVING_NOT_SUPPORTED);
        }
        let pages = PAGES.iter().filter(|page| wanted == page.code() || wanted == ALL_PAGES);
        if pages.clone().next().is_none() || !matches!(subpage_code, 0 | ALL_SUBPAGES) {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        let short = cdb.opcode == opcode::MODE_SENSE_6;
        let device_flags = DPOFUA | if self.is_protected(unit) { WP } else { 0 };
        let long_lba = !short && cdb.flags & (LLBAA | DBD) == LLBAA;
        if long_lba {
            let (blocks, block_bytes) = (self.size_blocks.into(), self.block_bytes.into());
            reply.put(&LongBlockDescriptor { blocks, block_bytes, ..zeroed() });
        } else if cdb.flags & DBD == 0 {
            let blocks = u32::try_from(self.size_blocks).unwrap_or(u32::MAX).into();
            let [_, block_bytes @ ..] = self.block_bytes.to_be_bytes();
            reply.put(&ShortBlockDescriptor { blocks, reserved: 0, block_bytes });
        }
        let descriptor_bytes = reply.len_bytes();
        for page in pages {
            let flipped = match (values, page.code()) {
                (CHANGEABLE, _) => self.changeable,
                (CURRENT, CACHING) => unit.write_through,
                (CURRENT, CONTROL) => unit.write_protected,
                _ => false,
            };
            for (index, &byte) in page.bytes.iter().enumerate() {
                let byte = if values == CHANGEABLE && index >= 2 { 0 } else { byte };
                let flip =
                    if flipped && index == page.changeable.0 { page.changeable.1 } else { 0 };
                reply.put(&(byte ^ flip));
            }
        }
        if short {
            reply.prepend(&Header6 {
                data_length: (size_of::<Header6>() - size_of::<u8>() + reply.len_bytes()) as u8,
                medium_type: 0,
                device_flags,
                block_descriptor_length: descriptor_bytes as u8,
            });
        } else {
            let data_bytes = size_of::<Header10>() - size_of::<U16>() + reply.len_bytes();
            reply.prepend(&Header10 {
                data_length: (data_bytes as u16).into(),
                device_flags,
                long_lba: long_lba.into(),
                block_descriptor_length: (descriptor_bytes as u16).into(),
                ..zeroed()
            });
        }
        reply.limit(length_field(cdb));
        Ok(())
    }

    pub(crate) fn mode_select(&self, cdb: &Cdb, data: &dyn DataOut) -> Result<Action, Sense> {
        const PF: u8 = 0x10;
        const SP: u8 = 0x01;
        const PS: u8 = 0x80;
        let truncated = Sense::PARAMETER_LIST_LENGTH;
        let short = cdb.opcode == opcode::MODE_SELECT_6;
        let mut buffer = [0; 255];
        let list = parameters(data, length_field(cdb), &mut buffer)?;
        if cdb.flags & SP != 0 {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        } else if list.is_empty() {
            return Ok(Action::Done);
        }
        let (descriptor_bytes, rest) = if short {
            let (header, rest) = Header6::read_from_prefix(list).or(Err(truncated))?;
            (header.block_descriptor_length.into(), rest)
        } else {
            let (header, rest) = Header10::read_from_prefix(list).or(Err(truncated))?;
            (header.block_descriptor_length.into(), rest)
        };
        let (descriptor, mut rest) = rest.split_at_checked(descriptor_bytes).ok_or(truncated)?;
        self.check_block_descriptor(descriptor)?;
        if cdb.flags & PF == 0 && !rest.is_empty() {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        let (mut write_through, mut write_protected) = (None, None);
        while let Some(&code) = rest.first() {
            let page = PAGES.iter().find(|page| page.code() == code & !PS);
            let page = page.ok_or(Sense::INVALID_PARAMETER)?;
            let len = 2 + usize::from(*rest.get(1).ok_or(truncated)?);
            let flipped = page.is_flipped_in(rest.split_off(..len).ok_or(truncated)?)?;
            match page.code() {
                CACHING => write_through = Some(flipped),
                CONTROL => write_protected = Some(flipped),
                _ => {}
            }
        }
        Ok(Action::Change(Change(ChangeKind::Mode { write_through, write_protected })))
    }

    /// A block descriptor must repeat the disk's current geometry. A count of zero, or of all ones,
    /// also means the current size.
    fn check_block_descriptor(&self, descriptor: &[u8]) -> Result<(), Sense> {
        let (blocks, all_ones, block_bytes) = if descriptor.is_empty() {
            return Ok(());
        } else if let Ok(short) = ShortBlockDescriptor::read_from_bytes(descriptor) {
            (short.blocks.into(), u32::MAX.into(), u24(short.block_bytes))
        } else if let Ok(long) = LongBlockDescriptor::read_from_bytes(descriptor) {
            (long.blocks.get(), u64::MAX, long.block_bytes.get())
        } else {
            return Err(Sense::INVALID_PARAMETER);
        };
        let is_same =
            [0, all_ones, self.size_blocks].contains(&blocks) && block_bytes == self.block_bytes;
        if is_same { Ok(()) } else { Err(Sense::INVALID_PARAMETER) }
    }
}
