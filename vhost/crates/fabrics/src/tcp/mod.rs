//! NVMe/TCP's protocol data units (PDUs), and how they are encoded. A PDU is a header, optionally
//! followed by the header's digest, padding, data and the data's digest.

mod header;
mod reader;
mod receive_buffer;

pub use reader::{Event, PduError, Reader};
pub use receive_buffer::ReceiveBuffer;

use header::{
    CommandHeader, CommonHeader, DataHeader, InitHeader, ResponseHeader, TermHeader, flag,
    pdu_type, view_mut,
};
use nvme_spec::{Command, Completion};
use zerocopy::little_endian::U32;

/// The most that [`Framing::encode`] writes.
pub const MAX_HEADER_BYTES: usize = 160;
pub const COMMAND_HEADER_BYTES: usize = CommandHeader::BYTES;
pub const DATA_HEADER_BYTES: usize = DataHeader::BYTES;
pub const DIGEST_BYTES: usize = 4;
/// The limit on a termination request's data, which is a copy of the header that caused it.
pub const MAX_TERMINATION_BYTES: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Digests {
    pub header: bool,
    pub data: bool,
}

/// The parameters that each side sends first, in ICReq or ICResp.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct InitParams {
    /// The PDU format version. Only 0 is defined.
    pub version: u16,
    /// The sender wants data to start at a multiple of `4 * (alignment + 1)` bytes. At most 31.
    pub alignment: u8,
    pub digests: Digests,
    /// From a host, the most R2Ts that one command may have outstanding, minus one. From a target,
    /// the most bytes in one H2CData PDU.
    pub limit: u32,
}

/// The contents of a termination request, which says why a connection ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Termination {
    pub status: u16,
    /// For most statuses, this is the offset of the invalid field.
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
    /// The tag that the target gives to an R2T. The host repeats it in H2CData.
    pub tag: u16,
    pub offset: u32,
    pub len: u32,
}

/// A PDU's header.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pdu {
    IcReq(InitParams),
    IcResp(InitParams),
    H2cTerm(Termination),
    C2hTerm(Termination),
    Command(Command),
    Response(Completion),
    H2cData {
        transfer: Transfer,
        last: bool,
    },
    /// If `success` is set, the command is complete and no response PDU follows.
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
    /// The alignment that the peer asked for in its [`InitParams`].
    pub alignment: u8,
}

impl Framing {
    /// Writes everything that comes before a PDU's data, and returns its length. `out` must hold at
    /// least [`MAX_HEADER_BYTES`].
    ///
    /// The caller then sends `data_bytes` of data. If there is any data and data digests are on, it
    /// ends the PDU with their [`digest`] in little-endian order.
    #[inline(always)]
    pub fn encode(&self, pdu: &Pdu, data_bytes: u32, out: &mut [u8]) -> usize {
        let out = &mut out[..MAX_HEADER_BYTES];
        let (pdu_type, mut flags) = encode_fields(pdu, out);
        let (header_bytes, is_connection_control) =
            (pdu_type::header_bytes(pdu_type), pdu_type::is_connection_control(pdu_type));
        let has_digest = self.digests.header && !is_connection_control;
        let mut end = header_bytes + if has_digest { DIGEST_BYTES } else { 0 };
        let (mut data_offset, mut trailer_bytes) = (0, 0);
        if data_bytes > 0 && !is_connection_control {
            if self.alignment > 0 {
                let padded = end.next_multiple_of((usize::from(self.alignment & 31) + 1) * 4);
                out[end..padded].fill(0);
                end = padded;
            }
            data_offset = end as u8;
            if self.digests.data {
                flags |= flag::DATA_DIGEST;
                trailer_bytes = DIGEST_BYTES;
            }
        }
        flags |= if has_digest { flag::HEADER_DIGEST } else { 0 };
        *view_mut(out) = CommonHeader {
            pdu_type,
            flags,
            hlen: header_bytes as u8,
            pdo: data_offset,
            plen: ((end + trailer_bytes) as u32 + data_bytes).into(),
        };
        if has_digest {
            let sum = digest(0, &out[..header_bytes]);
            *view_mut(&mut out[header_bytes..]) = U32::new(sum);
        }
        end
    }
}

/// Writes the fields that follow the common header. Returns the PDU's type and the flags that
/// belong to that type.
#[inline(always)]
fn encode_fields(pdu: &Pdu, out: &mut [u8]) -> (u8, u8) {
    let flag_if = |is_set: bool, flag: u8| if is_set { flag } else { 0 };
    match pdu {
        Pdu::IcReq(params) | Pdu::IcResp(params) => {
            *view_mut(out) = InitHeader {
                pfv: params.version.into(),
                pda: params.alignment,
                dgst: flag_if(params.digests.header, flag::HEADER_DIGEST)
                    | flag_if(params.digests.data, flag::DATA_DIGEST),
                limit: params.limit.into(),
                ..Default::default()
            };
        }
        Pdu::H2cTerm(termination) | Pdu::C2hTerm(termination) => {
            let (fes, fei) = (termination.status.into(), termination.information.into());
            *view_mut(out) = TermHeader { fes, fei, ..Default::default() };
        }
        Pdu::Command(command) => view_mut::<CommandHeader>(out).ccsqe = *command,
        Pdu::Response(completion) => view_mut::<ResponseHeader>(out).rccqe = *completion,
        Pdu::H2cData { transfer, .. } | Pdu::C2hData { transfer, .. } | Pdu::R2t(transfer) => {
            let header: &mut DataHeader = view_mut(out);
            header.cccid = transfer.command_id.into();
            header.ttag = transfer.tag.into();
            header.datao = transfer.offset.into();
            header.datal = transfer.len.into();
            header.rsvd20 = [0; 4];
        }
    }
    match *pdu {
        Pdu::IcReq(_) => (pdu_type::IC_REQ, 0),
        Pdu::IcResp(_) => (pdu_type::IC_RESP, 0),
        Pdu::H2cTerm(_) => (pdu_type::H2C_TERM, 0),
        Pdu::C2hTerm(_) => (pdu_type::C2H_TERM, 0),
        Pdu::Command(_) => (pdu_type::COMMAND, 0),
        Pdu::Response(_) => (pdu_type::RESPONSE, 0),
        Pdu::H2cData { last, .. } => (pdu_type::H2C_DATA, flag_if(last, flag::LAST)),
        Pdu::C2hData { last, success, .. } => {
            (pdu_type::C2H_DATA, flag_if(last, flag::LAST) | flag_if(success, flag::SUCCESS))
        }
        Pdu::R2t(_) => (pdu_type::R2T, 0),
    }
}
