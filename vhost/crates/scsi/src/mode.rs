//! MODE SENSE (SPC-4, 6.13). It tells the initiator of the write cache, and nothing is changeable.

use crate::{Cdb, Disk, Reply, Sense, field, opcode};

const CACHING: u8 = 0x08;
const CONTROL: u8 = 0x0a;
const ALL_PAGES: u8 = 0x3f;
const ALL_SUBPAGES: u8 = 0xff;
const CHANGEABLE_VALUES: u8 = 1;
const SAVED_VALUES: u8 = 3;

/// Each page's code, its length, and its first bytes after those two.
const PAGES: [(u8, u8, [u8; 2]); 2] = [
    // WCE.
    (CACHING, 18, [0x04, 0]),
    // Unrestricted reordering.
    (CONTROL, 10, [0, 0x10]),
];

impl Disk {
    pub(crate) fn mode_sense(&self, cdb: &Cdb, reply: &mut Reply) -> Result<(), Sense> {
        const WP: u8 = 0x80;
        const DPOFUA: u8 = 0x10;
        let (values, wanted) = (cdb[2] >> 6, cdb[2] & 0x3f);
        if values == SAVED_VALUES {
            return Err(Sense::SAVING_NOT_SUPPORTED);
        }
        if !matches!((wanted, cdb[3]), (CACHING | CONTROL | ALL_PAGES, 0 | ALL_SUBPAGES)) {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        let short = cdb[0] == opcode::MODE_SENSE_6;
        let flags = DPOFUA | if self.read_only { WP } else { 0 };
        let descriptor_bytes = if cdb[1] & 0x08 == 0 { 8 } else { 0 };
        if short {
            reply.put(&[0, 0, flags, descriptor_bytes]);
        } else {
            reply.put(&[0, 0, 0, flags, 0, 0, 0, descriptor_bytes]);
        }
        if descriptor_bytes > 0 {
            reply.put_be::<4>(self.size_blocks.min(u32::MAX.into()));
            reply.put_be::<4>(self.block_bytes.into());
        }
        for (code, len, first) in PAGES {
            if wanted == code || wanted == ALL_PAGES {
                let end = reply.bytes().len() + 2 + usize::from(len);
                reply.put(&[code, len]);
                reply.put(if values == CHANGEABLE_VALUES { &[] } else { &first });
                reply.pad_to(end);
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
}
