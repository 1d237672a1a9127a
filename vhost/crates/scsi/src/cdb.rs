//! Command descriptor blocks (SPC-4, 4.2): the fields that all share, and the typical layouts of
//! 10, 12 and 16 bytes. A command with a layout of its own declares it beside its code.

use crate::wire::{U16, U32, U64, wire_structs};
use zerocopy::{FromBytes, IntoBytes, transmute};

pub const CDB_BYTES: usize = size_of::<Cdb>();

wire_structs! {
    /// Any CDB, padded to 16 bytes.
    #[derive(Debug, Default)]
    pub struct Cdb {
        pub opcode: u8,
        /// Flags, a service action, or both, depending on the command.
        pub flags: u8,
        pub rest: [u8; 14],
    }

    pub(crate) struct Cdb10 {
        opcode: u8,
        flags: u8,
        pub lba: U32,
        group_number: u8,
        /// The transfer, parameter list or allocation length.
        pub length: U16,
        control: u8,
        padding: [u8; 6],
    }

    pub(crate) struct Cdb12 {
        opcode: u8,
        flags: u8,
        pub lba: U32,
        pub length: U32,
        group_number: u8,
        control: u8,
    }

    pub(crate) struct Cdb16 {
        opcode: u8,
        flags: u8,
        pub lba: U64,
        pub length: U32,
        group_number: u8,
        control: u8,
    }
}

impl Cdb {
    /// The CDB in the layout of a particular command.
    pub(crate) fn parse<T: FromBytes>(&self) -> T {
        const { assert!(size_of::<T>() <= CDB_BYTES) };
        T::read_from_prefix(self.as_bytes()).expect("the size is checked above").0
    }

    /// Reads and writes use this and [`as_cdb16`](Self::as_cdb16), which cost nothing in any build.
    /// [`parse`](Self::parse) is a function call unless link-time optimisation removes it.
    #[inline(always)]
    pub(crate) fn as_cdb10(&self) -> Cdb10 {
        transmute!(*self)
    }

    #[inline(always)]
    pub(crate) fn as_cdb16(&self) -> Cdb16 {
        transmute!(*self)
    }

    pub(crate) fn service_action(&self) -> u8 {
        self.flags & 0x1f
    }

    /// The LBA and length fields of a CDB with a typical layout. The top three bits of the
    /// operation code, its group code, give the size.
    #[inline]
    pub(crate) fn lba_and_length(&self) -> (u64, u64) {
        const GROUP_16_BYTES: u8 = 4;
        const GROUP_12_BYTES: u8 = 5;
        match self.opcode >> 5 {
            GROUP_16_BYTES => self.as_cdb16().lba_and_length(),
            GROUP_12_BYTES => self.parse::<Cdb12>().lba_and_length(),
            _ => self.as_cdb10().lba_and_length(),
        }
    }
}

impl Cdb10 {
    #[inline(always)]
    pub fn lba_and_length(self) -> (u64, u64) {
        (self.lba.get().into(), self.length.get().into())
    }
}

impl Cdb12 {
    #[inline(always)]
    pub fn lba_and_length(self) -> (u64, u64) {
        (self.lba.get().into(), self.length.get().into())
    }
}

impl Cdb16 {
    #[inline(always)]
    pub fn lba_and_length(self) -> (u64, u64) {
        (self.lba.get(), self.length.get().into())
    }
}
