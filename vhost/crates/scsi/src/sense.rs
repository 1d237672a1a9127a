//! How a command fails: its status (SAM-5, 5.3) and sense data (SPC-4, 4.5).

use crate::{Cdb, Reply};

const MEDIUM_ERROR: u8 = 0x3;
const HARDWARE_ERROR: u8 = 0x4;
const ILLEGAL_REQUEST: u8 = 0x5;
const UNIT_ATTENTION: u8 = 0x6;
const DATA_PROTECT: u8 = 0x7;
const MISCOMPARE: u8 = 0xe;

/// Any end but GOOD.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    Check(Sense),
    /// The first byte that differs is this far into the data.
    Miscompare {
        offset_bytes: u32,
    },
    /// A reservation forbids the command.
    Conflict,
    /// Nothing was done, and the initiator is to try again.
    Busy,
}

impl From<Sense> for Failure {
    fn from(sense: Sense) -> Self {
        Self::Check(sense)
    }
}

impl Failure {
    pub fn status(self) -> u8 {
        match self {
            Self::Check(_) | Self::Miscompare { .. } => 0x02,
            Self::Busy => 0x08,
            Self::Conflict => 0x18,
        }
    }

    pub fn sense_data(self) -> Option<[u8; 18]> {
        const VALID: u8 = 0x80;
        match self {
            Self::Check(sense) => Some(sense.fixed()),
            Self::Miscompare { offset_bytes } => {
                let mut data = Sense::new(MISCOMPARE, 0x1d, 0x00).fixed();
                data[0] |= VALID;
                data[3..7].copy_from_slice(&offset_bytes.to_be_bytes());
                Some(data)
            }
            Self::Conflict | Self::Busy => None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sense {
    key: u8,
    asc: u8,
    ascq: u8,
    /// The byte of the command that is wrong, or zero if that is not told.
    cdb_byte: u8,
}

impl Sense {
    pub const NONE: Self = Self::new(0, 0x00, 0x00);
    pub const WRITE_ERROR: Self = Self::new(MEDIUM_ERROR, 0x0c, 0x00);
    pub const READ_ERROR: Self = Self::new(MEDIUM_ERROR, 0x11, 0x00);
    pub const PARAMETER_LIST_LENGTH: Self = Self::new(ILLEGAL_REQUEST, 0x1a, 0x00);
    pub const INVALID_OPCODE: Self = Self::new(ILLEGAL_REQUEST, 0x20, 0x00);
    pub const LBA_OUT_OF_RANGE: Self = Self::new(ILLEGAL_REQUEST, 0x21, 0x00);
    pub const INVALID_FIELD_IN_CDB: Self = Self::new(ILLEGAL_REQUEST, 0x24, 0x00);
    pub const LUN_NOT_SUPPORTED: Self = Self::new(ILLEGAL_REQUEST, 0x25, 0x00);
    pub const INVALID_PARAMETER: Self = Self::new(ILLEGAL_REQUEST, 0x26, 0x00);
    pub const INVALID_RELEASE: Self = Self::new(ILLEGAL_REQUEST, 0x26, 0x04);
    pub const NO_ROOM_TO_REGISTER: Self = Self::new(ILLEGAL_REQUEST, 0x55, 0x04);
    pub const INTERNAL_FAILURE: Self = Self::new(HARDWARE_ERROR, 0x44, 0x00);
    pub const SAVING_NOT_SUPPORTED: Self = Self::new(ILLEGAL_REQUEST, 0x39, 0x00);
    pub const WRITE_PROTECTED: Self = Self::new(DATA_PROTECT, 0x27, 0x00);
    pub const NO_SPACE: Self = Self::new(DATA_PROTECT, 0x27, 0x07);

    const fn new(key: u8, asc: u8, ascq: u8) -> Self {
        Self { key, asc, ascq, cdb_byte: 0 }
    }

    pub(crate) const fn attention(asc: u8, ascq: u8) -> Self {
        Self::new(UNIT_ATTENTION, asc, ascq)
    }

    pub(crate) const fn at_byte(self, cdb_byte: u8) -> Self {
        Self { cdb_byte, ..self }
    }

    /// Fixed-format sense data for a current error.
    pub fn fixed(self) -> [u8; 18] {
        let mut data = [0; 18];
        (data[0], data[2], data[7], data[12], data[13]) = (0x70, self.key, 10, self.asc, self.ascq);
        if self.cdb_byte != 0 {
            const VALID_AND_IN_CDB: u8 = 0xc0;
            (data[15], data[17]) = (VALID_AND_IN_CDB, self.cdb_byte);
        }
        data
    }

    /// Answers REQUEST SENSE, in the format that it asks for.
    pub(crate) fn report(self, cdb: &Cdb, reply: &mut Reply) {
        if cdb[1] & 1 == 0 {
            reply.put(&self.fixed());
        } else {
            reply.put(&[0x72, self.key, self.asc, self.ascq, 0, 0, 0, 0]);
        }
        reply.limit(cdb[4].into());
    }
}
