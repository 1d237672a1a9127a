//! How a command fails: its status (SAM-5, 5.3) and sense data (SPC-4, 4.5).

use crate::wire::{U16, U32, wire_structs, zeroed};
use crate::{Cdb, Reply};
use std::mem::offset_of;
use zerocopy::transmute;

// The sense keys.
const MEDIUM_ERROR: u8 = 0x3;
const HARDWARE_ERROR: u8 = 0x4;
const ILLEGAL_REQUEST: u8 = 0x5;
const UNIT_ATTENTION: u8 = 0x6;
const DATA_PROTECT: u8 = 0x7;
const MISCOMPARE: u8 = 0xe;

wire_structs! {
    struct RequestSenseCdb {
        opcode: u8,
        flags: u8,
        reserved: U16,
        allocation_length: u8,
    }

    /// SPC-4, 4.5.3.
    struct FixedFormat {
        response_code: u8,
        obsolete: u8,
        key: u8,
        information: U32,
        additional_length: u8,
        command_specific: U32,
        asc: u8,
        ascq: u8,
        replaceable_unit: u8,
        field_pointer_flags: u8,
        field_pointer: U16,
    }

    /// SPC-4, 4.5.2, with no descriptors.
    struct DescriptorFormat {
        response_code: u8,
        key: u8,
        asc: u8,
        ascq: u8,
        reserved: [u8; 3],
        additional_length: u8,
    }
}

/// Any outcome of a command other than GOOD status.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    Check(Sense),
    /// A comparison failed at this offset in the data.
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
        const CHECK_CONDITION: u8 = 0x02;
        const BUSY: u8 = 0x08;
        const RESERVATION_CONFLICT: u8 = 0x18;
        match self {
            Self::Check(_) | Self::Miscompare { .. } => CHECK_CONDITION,
            Self::Busy => BUSY,
            Self::Conflict => RESERVATION_CONFLICT,
        }
    }

    pub fn sense_data(self) -> Option<[u8; size_of::<FixedFormat>()]> {
        const VALID: u8 = 0x80;
        match self {
            Self::Check(sense) => Some(transmute!(sense.fixed())),
            Self::Miscompare { offset_bytes } => {
                let mut data = Sense::new(MISCOMPARE, 0x1d, 0x00).fixed();
                data.response_code |= VALID;
                data.information = offset_bytes.into();
                Some(transmute!(data))
            }
            Self::Conflict | Self::Busy => None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sense {
    key: u8,
    /// The additional sense code, and its qualifier.
    asc: u8,
    ascq: u8,
    /// The offset of the bad byte in the CDB, or zero if it is not reported.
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
    fn fixed(self) -> FixedFormat {
        const CURRENT_FIXED: u8 = 0x70;
        const VALID_AND_IN_CDB: u8 = 0xc0;
        let additional_bytes = size_of::<FixedFormat>() - offset_of!(FixedFormat, command_specific);
        FixedFormat {
            response_code: CURRENT_FIXED,
            key: self.key,
            additional_length: additional_bytes as u8,
            asc: self.asc,
            ascq: self.ascq,
            field_pointer_flags: if self.cdb_byte == 0 { 0 } else { VALID_AND_IN_CDB },
            field_pointer: u16::from(self.cdb_byte).into(),
            ..zeroed()
        }
    }

    /// Answers REQUEST SENSE, in the format that it asks for.
    pub(crate) fn report(self, cdb: &Cdb, reply: &mut Reply) {
        const DESC: u8 = 0x01;
        const CURRENT_DESCRIPTOR: u8 = 0x72;
        let RequestSenseCdb { flags, allocation_length, .. } = cdb.parse();
        if flags & DESC == 0 {
            reply.put(&self.fixed());
        } else {
            let Self { key, asc, ascq, .. } = self;
            let response_code = CURRENT_DESCRIPTOR;
            reply.put(&DescriptorFormat { response_code, key, asc, ascq, ..zeroed() });
        }
        reply.limit(allocation_length);
    }
}
