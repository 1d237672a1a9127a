//! The submission queue entry (4.2), which is the same on every transport.

use crate::dwords::{self, Dwords};
use crate::{DataPointer, Sgl, wire_struct};
use zerocopy::little_endian::{U16, U32, U64};

/// The namespace ID that stands for every namespace.
pub const ALL_NAMESPACES: u32 = u32::MAX;

pub mod opcode {
    // Commands for I/O queues.
    pub const FLUSH: u8 = 0x00;
    pub const WRITE: u8 = 0x01;
    pub const READ: u8 = 0x02;
    pub const WRITE_ZEROES: u8 = 0x08;
    pub const DATASET_MANAGEMENT: u8 = 0x09;
    pub const RESERVATION_REGISTER: u8 = 0x0d;
    pub const RESERVATION_REPORT: u8 = 0x0e;
    pub const RESERVATION_ACQUIRE: u8 = 0x11;
    pub const RESERVATION_RELEASE: u8 = 0x15;

    // Commands for the admin queue.
    pub const CREATE_SQ: u8 = 0x01;
    pub const GET_LOG_PAGE: u8 = 0x02;
    pub const CREATE_CQ: u8 = 0x05;
    pub const IDENTIFY: u8 = 0x06;
    pub const ABORT: u8 = 0x08;
    pub const SET_FEATURES: u8 = 0x09;
    pub const GET_FEATURES: u8 = 0x0a;
    pub const ASYNC_EVENT: u8 = 0x0c;
    pub const KEEP_ALIVE: u8 = 0x18;

    /// A Fabrics command, which may be on any queue. See [`Command::fctype`](crate::Command::fctype).
    pub const FABRICS: u8 = 0x7f;
}

/// Which way a command's data moves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    None,
    ToController,
    ToHost,
    Both,
}

wire_struct! {
    /// A submission queue entry.
    pub struct Command (64 bytes) {
        0 => opcode: u8,
        /// FUSE in bits 0 and 1, and PSDT (PRPs or an SGL) in bits 6 and 7.
        1 => flags: u8,
        /// Command identifier, which the completion repeats.
        2 => cid: U16,
        /// Namespace ID. A Fabrics command has its type in the first byte instead.
        4 => nsid: U32,
        8 => rsvd8: [u8; 8],
        /// Metadata pointer.
        16 => mptr: U64,
        24 => dptr: DataPointer,
        /// Dwords 10 to 15, whose meaning depends on the opcode. See [`Command::dwords`].
        40 => cdw10_15: [u8; 24],
    }
}

impl Command {
    /// The value of `flags` that says that `dptr` is an SGL descriptor.
    pub const USES_SGL: u8 = 1 << 6;
    const FUSE: u8 = 0b11;

    #[inline]
    pub fn new(opcode: u8, nsid: u32) -> Self {
        Self { opcode, nsid: nsid.into(), ..Self::default() }
    }

    /// A Read, Write or Write Zeroes of 1 to 65,536 blocks. `control` has the flags of
    /// [`dwords::ReadWrite`].
    #[inline]
    pub fn read_write(opcode: u8, nsid: u32, lba: u64, blocks: u32, control: u16) -> Self {
        Self::new(opcode, nsid).with_dwords(dwords::ReadWrite {
            slba: lba.into(),
            nlb: ((blocks - 1) as u16).into(),
            control: control.into(),
            ..Default::default()
        })
    }

    /// A Dataset Management command that deallocates one range. The range is the command's data.
    pub fn deallocate(nsid: u32, lba: u64, blocks: u32) -> (Self, dwords::DatasetRange) {
        let attributes = dwords::DatasetManagement::DEALLOCATE.into();
        let command = Self::new(opcode::DATASET_MANAGEMENT, nsid)
            .with_dwords(dwords::DatasetManagement { attributes, ..Default::default() });
        let range = dwords::DatasetRange { cattr: 0.into(), nlb: blocks.into(), slba: lba.into() };
        (command, range)
    }

    /// `cns` is one of [`identify::cns`](crate::identify::cns).
    pub fn identify(cns: u8, nsid: u32) -> Self {
        Self::new(opcode::IDENTIFY, nsid)
            .with_dwords(dwords::Identify { cns, ..Default::default() })
    }

    /// Reads the first `len_bytes` of a log page.
    pub fn get_log_page(lid: u8, nsid: u32, len_bytes: usize) -> Self {
        let numd = (len_bytes as u32 / 4 - 1).into();
        Self::new(opcode::GET_LOG_PAGE, nsid).with_dwords(dwords::GetLogPage {
            lid,
            numd,
            ..Default::default()
        })
    }

    pub fn get_feature(fid: u8) -> Self {
        Self::new(opcode::GET_FEATURES, 0)
            .with_dwords(dwords::Features { fid, ..Default::default() })
    }

    pub fn set_feature(fid: u8, value: u32) -> Self {
        let dwords = dwords::Features { fid, value: value.into(), ..Default::default() };
        Self::new(opcode::SET_FEATURES, 0).with_dwords(dwords)
    }

    /// Dwords 10 to 15, in the layout that the caller chooses from the opcode.
    #[inline(always)]
    pub fn dwords<T: Dwords>(&self) -> &T {
        T::view(&self.cdw10_15)
    }

    #[inline(always)]
    pub fn dwords_mut<T: Dwords>(&mut self) -> &mut T {
        T::view_mut(&mut self.cdw10_15)
    }

    #[inline(always)]
    pub fn with_dwords<T: Dwords>(mut self, dwords: T) -> Self {
        *self.dwords_mut() = dwords;
        self
    }

    #[inline]
    pub fn with_cid(self, cid: u16) -> Self {
        Self { cid: cid.into(), ..self }
    }

    #[inline]
    pub fn is_fused(&self) -> bool {
        self.flags & Self::FUSE != 0
    }

    /// The Fabrics command type, or `None` if this is not a Fabrics command.
    #[inline]
    pub fn fctype(&self) -> Option<u8> {
        (self.opcode == opcode::FABRICS).then_some(self.nsid.to_bytes()[0])
    }

    /// The two lowest bits of the opcode, or of the Fabrics command type, give the direction.
    #[inline]
    pub fn direction(&self) -> Direction {
        match self.fctype().unwrap_or(self.opcode) & 0b11 {
            0 => Direction::None,
            1 => Direction::ToController,
            2 => Direction::ToHost,
            _ => Direction::Both,
        }
    }

    /// The data pointer of a command on a fabric, where it is always an SGL descriptor.
    #[inline]
    pub fn sgl(&self) -> Sgl {
        Sgl::decode(&self.dptr)
    }

    #[inline]
    pub fn with_sgl(mut self, sgl: Sgl) -> Self {
        self.flags |= Self::USES_SGL;
        self.dptr = sgl.encode();
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use zerocopy::IntoBytes;

    #[test]
    fn keyed_descriptor_has_a_length_of_three_bytes_and_then_its_key() {
        let sgl = Sgl::Keyed { address: 0x11, len: 0x03_0201, key: 0x0706_0504, invalidate: true };
        let command = Command::new(opcode::READ, 1).with_sgl(sgl);
        let expected = [0x11, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 0x4f];
        assert_eq!(command.as_bytes()[24..40], expected);
        assert_eq!(command.sgl(), sgl);
    }

    #[test]
    fn longest_write_has_its_count_and_flags_in_dword_12() {
        let flags = dwords::ReadWrite::FUA | dwords::ReadWrite::DEALLOCATE;
        let command = Command::read_write(opcode::WRITE_ZEROES, 7, 1 << 32 | 2, 65_536, flags);
        let dwords: [U32; 16] = zerocopy::transmute!(command.with_cid(0xabcd));
        assert_eq!(dwords[..2], [0xabcd_0008, 7]);
        assert_eq!(dwords[10..13], [2, 1, 1 << 30 | 1 << 25 | 0xffff]);
    }
}
