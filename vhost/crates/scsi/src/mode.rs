//! MODE SENSE and MODE SELECT (SPC-4, 6.11 to 6.14). Two bits are changeable: the write cache's,
//! and software write protection.

use crate::unit::Edit;
use crate::{Action, Cdb, Change, DataOut, Disk, Reply, Sense, Unit, field, opcode, parameters};

const ALL_PAGES: u8 = 0x3f;
const ALL_SUBPAGES: u8 = 0xff;
const CACHING: u8 = 0x08;
const CONTROL: u8 = 0x0a;

struct Page {
    /// The default values, from the page's code and length on.
    bytes: &'static [u8],
    /// The byte and the bit that may differ from them.
    changeable: (usize, u8),
}

const PAGES: [Page; 4] = [
    // Read-write error recovery: AWRE and ARRE.
    Page { bytes: &[0x01, 10, 0xc0, 0, 0, 0, 0, 0, 0, 0, 0, 0], changeable: (2, 0) },
    // WCE, which is also the changeable bit.
    Page {
        bytes: &[CACHING, 18, 0x04, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
        changeable: (2, 0x04),
    },
    // Unrestricted reordering, and no limit on BUSY. SWP is changeable.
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
        let (values, wanted) = (cdb[2] >> 6, cdb[2] & 0x3f);
        if values == SAVED {
            return Err(Sense::SAVING_NOT_SUPPORTED);
        }
        let pages = PAGES.iter().filter(|page| wanted == page.code() || wanted == ALL_PAGES);
        if pages.clone().next().is_none() || !matches!(cdb[3], 0 | ALL_SUBPAGES) {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        let short = cdb[0] == opcode::MODE_SENSE_6;
        let flags = DPOFUA | if self.is_protected(unit) { WP } else { 0 };
        let long_lba = !short && cdb[1] & (LLBAA | DBD) == LLBAA;
        let descriptor_bytes = if cdb[1] & DBD == 0 { 8 << u8::from(long_lba) } else { 0 };
        if short {
            reply.put(&[0, 0, flags, descriptor_bytes]);
        } else {
            reply.put(&[0, 0, 0, flags, long_lba.into(), 0, 0, descriptor_bytes]);
        }
        if long_lba {
            reply.put_be::<8>(self.size_blocks);
            reply.put_be::<8>(self.block_bytes.into());
        } else if descriptor_bytes > 0 {
            reply.put_be::<4>(self.size_blocks.min(u32::MAX.into()));
            reply.put_be::<4>(self.block_bytes.into());
        }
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
                reply.put(&[byte ^ flip]);
            }
        }
        if short {
            reply.set_length::<1>(0);
            reply.limit(cdb[4].into());
        } else {
            reply.set_length::<2>(0);
            reply.limit(field::<2>(cdb, 7));
        }
        Ok(())
    }

    pub(crate) fn mode_select(&self, cdb: &Cdb, data: &dyn DataOut) -> Result<Action, Sense> {
        const PF: u8 = 0x10;
        const SP: u8 = 0x01;
        const PS: u8 = 0x80;
        let cut_short = Sense::PARAMETER_LIST_LENGTH;
        let short = cdb[0] == opcode::MODE_SELECT_6;
        let mut room = [0; 255];
        let list_bytes = if short { cdb[4].into() } else { field::<2>(cdb, 7) };
        let list = parameters(data, list_bytes, &mut room)?;
        if cdb[1] & SP != 0 {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        } else if list.is_empty() {
            return Ok(Action::Done);
        }
        let (header, rest) = list.split_at_checked(if short { 4 } else { 8 }).ok_or(cut_short)?;
        let descriptor_bytes = if short { header[3].into() } else { field::<2>(header, 6) };
        let (descriptor, mut rest) =
            rest.split_at_checked(descriptor_bytes as usize).ok_or(cut_short)?;
        self.check_block_descriptor(descriptor)?;
        if cdb[1] & PF == 0 && !rest.is_empty() {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        let (mut write_through, mut write_protected) = (None, None);
        while let Some(&code) = rest.first() {
            let page = PAGES.iter().find(|page| page.code() == code & !PS);
            let page = page.ok_or(Sense::INVALID_PARAMETER)?;
            let len = 2 + usize::from(*rest.get(1).ok_or(cut_short)?);
            let flipped = page.is_flipped_in(rest.split_off(..len).ok_or(cut_short)?)?;
            match page.code() {
                CACHING => write_through = Some(flipped),
                CONTROL => write_protected = Some(flipped),
                _ => {}
            }
        }
        Ok(Action::Change(Change(Edit::Mode { write_through, write_protected })))
    }

    /// It may only repeat the disk's shape. Zero blocks, or all ones, leave the size alone.
    fn check_block_descriptor(&self, descriptor: &[u8]) -> Result<(), Sense> {
        let (blocks, all_ones, block_bytes) = match descriptor.len() {
            0 => return Ok(()),
            8 => (field::<4>(descriptor, 0), u32::MAX.into(), field::<3>(descriptor, 5)),
            16 => (field::<8>(descriptor, 0), u64::MAX, field::<4>(descriptor, 12)),
            _ => return Err(Sense::INVALID_PARAMETER),
        };
        let is_same = [0, all_ones, self.size_blocks].contains(&blocks)
            && block_bytes == u64::from(self.block_bytes);
        if is_same { Ok(()) } else { Err(Sense::INVALID_PARAMETER) }
    }
}
