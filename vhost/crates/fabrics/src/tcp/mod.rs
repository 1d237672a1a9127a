//! NVMe/TCP's PDUs. Each is a header, then perhaps its digest, padding, data and the data's digest.

mod inbox;
mod reader;

pub use inbox::Inbox;
pub use reader::{Event, Fault, Reader};

use crate::field::put;
use crate::{Command, Completion};

/// The most that [`Framing::encode`] writes.
pub const MAX_HEADER_BYTES: usize = 160;
pub const DIGEST_BYTES: usize = 4;
/// The most data in a termination request, which is the header that caused it.
pub const MAX_TERMINATION_BYTES: usize = 128;

const COMMON_BYTES: usize = 8;

mod kind {
    pub const IC_REQ: u8 = 0;
    pub const IC_RESP: u8 = 1;
    pub const H2C_TERM: u8 = 2;
    pub const C2H_TERM: u8 = 3;
    pub const COMMAND: u8 = 4;
    pub const RESPONSE: u8 = 5;
    pub const H2C_DATA: u8 = 6;
    pub const C2H_DATA: u8 = 7;
    pub const R2T: u8 = 9;

    #[inline]
    pub fn header_bytes(kind: u8) -> usize {
        match kind {
            IC_REQ | IC_RESP => 128,
            COMMAND => 72,
            _ => 24,
        }
    }

    /// Those that begin and end a connection have neither digests nor padding.
    #[inline]
    pub fn is_bare(kind: u8) -> bool {
        kind <= C2H_TERM
    }
}

mod flag {
    pub const HEADER_DIGEST: u8 = 1;
    pub const DATA_DIGEST: u8 = 2;
    pub const LAST: u8 = 4;
    pub const SUCCESS: u8 = 8;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Digests {
    pub header: bool,
    pub data: bool,
}

/// What each side says first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Greeting {
    /// Only 0 is defined.
    pub version: u16,
    /// The sender wants data to start at a multiple of this plus one, times four. At most 31.
    pub alignment: u8,
    pub digests: Digests,
    /// From a host, one less than the R2Ts that a command may have open. From a target, the most
    /// bytes in one H2CData.
    pub limit: u32,
}

/// Why a connection ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Termination {
    pub status: u16,
    /// For most, the offset of the field at fault.
    pub information: u32,
}

impl Termination {
    pub const INVALID_FIELD: u16 = 1;
    pub const SEQUENCE_ERROR: u16 = 2;
    pub const HEADER_DIGEST: u16 = 3;
    pub const OUT_OF_RANGE: u16 = 4;
    pub const LIMIT_EXCEEDED: u16 = 5;
    pub const UNSUPPORTED: u16 = 6;
}

/// A part of a command's data.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Transfer {
    pub command_id: u16,
    /// The target's name for an R2T, which the H2CData repeats.
    pub tag: u16,
    pub offset: u32,
    pub len: u32,
}

/// A PDU's header.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pdu {
    IcReq(Greeting),
    IcResp(Greeting),
    H2cTerm(Termination),
    C2hTerm(Termination),
    Command(Command),
    Response(Completion),
    H2cData {
        transfer: Transfer,
        last: bool,
    },
    /// With `success`, no response follows.
    C2hData {
        transfer: Transfer,
        last: bool,
        success: bool,
    },
    R2t(Transfer),
}

/// The CRC-32C of `bytes`, continued from that of the bytes before them. Start with 0.
#[inline]
pub fn digest(so_far: u32, bytes: &[u8]) -> u32 {
    crc32c::crc32c_append(so_far, bytes)
}

/// How a sender lays out its PDUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Framing {
    pub digests: Digests,
    /// From the peer's [`Greeting`].
    pub alignment: u8,
}

impl Framing {
    /// Writes all that comes before a PDU's data, and returns its length. The caller sends
    /// `data_bytes` after it and then, if there were any and data digests are on, their [`digest`]
    /// in little-endian order. `out` must have [`MAX_HEADER_BYTES`].
    #[inline(always)]
    pub fn encode(&self, pdu: &Pdu, data_bytes: u32, out: &mut [u8]) -> usize {
        let out = &mut out[..MAX_HEADER_BYTES];
        let (kind, mut flags) = encode_fields(pdu, out);
        let (header_bytes, is_bare) = (kind::header_bytes(kind), kind::is_bare(kind));
        let has_digest = self.digests.header && !is_bare;
        let mut end = header_bytes + if has_digest { DIGEST_BYTES } else { 0 };
        let (mut data_at, mut trailer_bytes) = (0, 0);
        if data_bytes > 0 && !is_bare {
            if self.alignment > 0 {
                let padded = end.next_multiple_of((usize::from(self.alignment & 31) + 1) * 4);
                out[end..padded].fill(0);
                end = padded;
            }
            data_at = end as u8;
            if self.digests.data {
                flags |= flag::DATA_DIGEST;
                trailer_bytes = DIGEST_BYTES;
            }
        }
        flags |= if has_digest { flag::HEADER_DIGEST } else { 0 };
        put(out, 0, [kind, flags, header_bytes as u8, data_at]);
        put(out, 4, ((end + trailer_bytes) as u32 + data_bytes).to_le_bytes());
        if has_digest {
            let sum = digest(0, &out[..header_bytes]);
            put(out, header_bytes, sum.to_le_bytes());
        }
        end
    }
}

/// Writes what follows the common header. Returns the PDU's kind and its own flags.
#[inline(always)]
fn encode_fields(pdu: &Pdu, out: &mut [u8]) -> (u8, u8) {
    let flag_if = |is_set: bool, flag: u8| if is_set { flag } else { 0 };
    match pdu {
        Pdu::IcReq(it) | Pdu::IcResp(it) => {
            out[COMMON_BYTES..kind::header_bytes(kind::IC_REQ)].fill(0);
            put(out, 8, it.version.to_le_bytes());
            put(
                out,
                10,
                [it.alignment, u8::from(it.digests.header) | u8::from(it.digests.data) << 1],
            );
            put(out, 12, it.limit.to_le_bytes());
        }
        Pdu::H2cTerm(it) | Pdu::C2hTerm(it) => {
            put(out, 8, (u128::from(it.status) | u128::from(it.information) << 16).to_le_bytes());
        }
        Pdu::Command(command) => put(out, 8, command.0),
        Pdu::Response(completion) => put(out, 8, completion.encode()),
        Pdu::H2cData { transfer, .. } | Pdu::C2hData { transfer, .. } | Pdu::R2t(transfer) => {
            put(out, 8, transfer.command_id.to_le_bytes());
            put(out, 10, transfer.tag.to_le_bytes());
            put(out, 12, transfer.offset.to_le_bytes());
            put(out, 16, u64::from(transfer.len).to_le_bytes());
        }
    }
    match *pdu {
        Pdu::IcReq(_) => (kind::IC_REQ, 0),
        Pdu::IcResp(_) => (kind::IC_RESP, 0),
        Pdu::H2cTerm(_) => (kind::H2C_TERM, 0),
        Pdu::C2hTerm(_) => (kind::C2H_TERM, 0),
        Pdu::Command(_) => (kind::COMMAND, 0),
        Pdu::Response(_) => (kind::RESPONSE, 0),
        Pdu::H2cData { last, .. } => (kind::H2C_DATA, flag_if(last, flag::LAST)),
        Pdu::C2hData { last, success, .. } => {
            (kind::C2H_DATA, flag_if(last, flag::LAST) | flag_if(success, flag::SUCCESS))
        }
        Pdu::R2t(_) => (kind::R2T, 0),
    }
}
