//! Property Get and Property Set, with which a host on a fabric reaches a controller's registers.

use crate::fctype;
use nvme_spec::{Command, impl_dwords, opcode, register, wire_struct};
use zerocopy::little_endian::{U32, U64};

impl_dwords!(PropertyDwords);

wire_struct! {
    struct PropertyDwords (24 bytes) {
        /// The three lowest bits give the property's size: 0 for four bytes, and 1 for eight.
        0 => attrib: u8,
        1 => rsvd1: [u8; 3],
        4 => ofst: U32,
        /// The new value, for Property Set.
        8 => value: U64,
        16 => rsvd16: [u8; 8],
    }
}

/// Property Get, whose result is the value, or Property Set.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Property {
    /// One of the offsets in [`register`].
    pub offset: usize,
    pub is_64_bit: bool,
    /// The value to set, or `None` for Property Get.
    pub value: Option<u64>,
}

impl Property {
    pub fn get(offset: usize) -> Self {
        Self { offset, is_64_bit: offset == register::CAP, value: None }
    }

    pub fn set(offset: usize, value: u32) -> Self {
        Self { offset, is_64_bit: false, value: Some(value.into()) }
    }

    pub fn encode(&self) -> Command {
        let fctype = self.value.map_or(fctype::PROPERTY_GET, |_| fctype::PROPERTY_SET);
        Command::new(opcode::FABRICS, fctype.into()).with_dwords(PropertyDwords {
            attrib: self.is_64_bit.into(),
            ofst: (self.offset as u32).into(),
            value: self.value.unwrap_or(0).into(),
            ..Default::default()
        })
    }

    /// Returns `None` for any other command.
    pub fn decode(command: &Command) -> Option<Self> {
        let dwords: &PropertyDwords = command.dwords();
        let value = match command.fctype()? {
            fctype::PROPERTY_GET => None,
            fctype::PROPERTY_SET => Some(dwords.value.get()),
            _ => return None,
        };
        Some(Self { offset: dwords.ofst.get() as usize, is_64_bit: dwords.attrib & 7 != 0, value })
    }
}
