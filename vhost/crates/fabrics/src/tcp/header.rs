//! The layout of each NVMe/TCP PDU header. `Framing` writes them and `Reader` checks them.

use nvme_spec::{Command, Completion, wire_struct};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{transmute_mut, transmute_ref};

pub mod pdu_type {
    use super::*;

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
    pub fn header_bytes(pdu_type: u8) -> usize {
        const { assert!(TermHeader::BYTES == DataHeader::BYTES) };
        const { assert!(ResponseHeader::BYTES == DataHeader::BYTES) };
        match pdu_type {
            IC_REQ | IC_RESP => InitHeader::BYTES,
            COMMAND => CommandHeader::BYTES,
            _ => DataHeader::BYTES,
        }
    }

    /// The PDUs that initialise and terminate a connection have neither digests nor padding.
    #[inline]
    pub fn is_connection_control(pdu_type: u8) -> bool {
        pdu_type <= C2H_TERM
    }
}

/// The bits of [`CommonHeader::flags`]. [`InitHeader::dgst`] uses the first two as well.
pub mod flag {
    pub const HEADER_DIGEST: u8 = 1;
    pub const DATA_DIGEST: u8 = 2;
    pub const LAST: u8 = 4;
    pub const SUCCESS: u8 = 8;
}

wire_struct! {
    /// The start of every PDU.
    pub struct CommonHeader (8 bytes) {
        0 => pdu_type: u8,
        1 => flags: u8,
        /// The length of the header, without its digest.
        2 => hlen: u8,
        /// The offset of the data in the PDU.
        3 => pdo: u8,
        /// The length of the whole PDU.
        4 => plen: U32,
    }

    /// ICReq and ICResp, which initialise a connection.
    pub struct InitHeader (128 bytes) {
        0 => common: CommonHeader,
        /// PDU format version.
        8 => pfv: U16,
        /// PDU data alignment (HPDA or CPDA).
        10 => pda: u8,
        11 => dgst: u8,
        /// MAXR2T or MAXH2CDATA.
        12 => limit: U32,
        16 => rsvd16: [u8; 112],
    }

    /// H2CTermReq and C2HTermReq.
    pub struct TermHeader (24 bytes) {
        0 => common: CommonHeader,
        /// Fatal error status.
        8 => fes: U16,
        /// Fatal error information.
        10 => fei: U32,
        14 => rsvd14: [u8; 10],
    }

    /// CapsuleCmd.
    pub struct CommandHeader (72 bytes) {
        0 => common: CommonHeader,
        8 => ccsqe: Command,
    }

    /// CapsuleResp.
    pub struct ResponseHeader (24 bytes) {
        0 => common: CommonHeader,
        8 => rccqe: Completion,
    }

    /// H2CData, C2HData and R2T.
    pub struct DataHeader (24 bytes) {
        0 => common: CommonHeader,
        /// The command's identifier.
        8 => cccid: U16,
        /// Transfer tag.
        10 => ttag: U16,
        /// The offset and length of this transfer within the command's data.
        12 => datao: U32,
        16 => datal: U32,
        20 => rsvd20: [u8; 4],
    }
}

/// A header or digest that can be viewed in place. This is used instead of zerocopy's
/// `ref_from_prefix`, which adds a check of the address to every PDU.
pub trait View {
    fn view(bytes: &[u8]) -> &Self;
    fn view_mut(bytes: &mut [u8]) -> &mut Self;
}

macro_rules! impl_view {
    ($($name:ty),*) => {$(
        impl View for $name {
            #[inline(always)]
            fn view(bytes: &[u8]) -> &Self {
                transmute_ref!(bytes.first_chunk::<{ size_of::<$name>() }>().expect("it fits"))
            }

            #[inline(always)]
            fn view_mut(bytes: &mut [u8]) -> &mut Self {
                transmute_mut!(bytes.first_chunk_mut::<{ size_of::<$name>() }>().expect("it fits"))
            }
        }
    )*};
}

impl_view!(CommonHeader, InitHeader, TermHeader, CommandHeader, ResponseHeader, DataHeader, U32);

/// Views the start of `bytes` as a `T`. The caller has made sure that there are enough.
#[inline(always)]
pub fn view<T: View>(bytes: &[u8]) -> &T {
    T::view(bytes)
}

#[inline(always)]
pub fn view_mut<T: View>(bytes: &mut [u8]) -> &mut T {
    T::view_mut(bytes)
}
