//! NVMe/RDMA's private data, which travels in the RDMA connection manager's request, accept and
//! reject messages. A fabric may pad it, so each decoder ignores extra bytes.

use nvme_spec::wire_struct;
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, IntoBytes, transmute};

/// The only record format that is defined.
const RECFMT: u16 = 0;

wire_struct! {
    /// A host's request for a queue.
    pub struct RequestData (32 bytes) {
        0 => recfmt: U16,
        2 => qid: U16,
        /// The size of the host's receive queue: how many responses it has room for.
        4 => hrqsize: U16,
        /// The size of the host's send queue, minus one.
        6 => hsqsize: U16,
        /// The controller's ID. It is zero for an admin queue, and from older hosts.
        8 => cntlid: U16,
        10 => rsvd10: [u8; 22],
    }

    /// A target's acceptance of a request.
    pub struct AcceptData (32 bytes) {
        0 => recfmt: U16,
        /// The size of the controller's receive queue: how many commands it has room for.
        2 => crqsize: U16,
        4 => rsvd4: [u8; 28],
    }

    struct RejectData (4 bytes) {
        0 => recfmt: U16,
        2 => sts: U16,
    }
}

impl RequestData {
    pub fn new(qid: u16, entries: u16, cntlid: u16) -> Self {
        let (hrqsize, hsqsize) = (entries.into(), (entries - 1).into());
        Self { qid: qid.into(), hrqsize, hsqsize, cntlid: cntlid.into(), ..Self::default() }
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, RejectReason> {
        let (request, _) = Self::read_from_prefix(bytes).map_err(|_| RejectReason::Length)?;
        if request.recfmt == RECFMT { Ok(request) } else { Err(RejectReason::Format) }
    }
}

impl AcceptData {
    pub fn new(crqsize: u16) -> Self {
        Self { crqsize: crqsize.into(), ..Self::default() }
    }

    /// The reserved bytes may be missing.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let used = bytes.get(..std::mem::offset_of!(Self, rsvd4))?;
        let mut accept = Self::default();
        accept.as_mut_bytes()[..used.len()].copy_from_slice(used);
        (accept.recfmt == RECFMT).then_some(accept)
    }
}

/// Why a target rejects a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum RejectReason {
    #[error("the request is too short")]
    Length = 1,
    #[error("the request has an unknown format")]
    Format,
    #[error("the queue's identifier is out of range")]
    QueueId,
    #[error("the queue's size is out of range")]
    HsqSize,
    #[error("the host has room for too few responses")]
    HrqSize,
    #[error("the target has no room for another queue")]
    NoResources,
    #[error("the number of RDMA reads is out of range")]
    InboundReads,
    #[error("the number of RDMA reads is out of range")]
    OutboundReads,
    #[error("there is no such controller")]
    ControllerId,
}

impl RejectReason {
    const ALL: [Self; 9] = [
        Self::Length,
        Self::Format,
        Self::QueueId,
        Self::HsqSize,
        Self::HrqSize,
        Self::NoResources,
        Self::InboundReads,
        Self::OutboundReads,
        Self::ControllerId,
    ];

    pub fn encode(self) -> [u8; RejectData::BYTES] {
        transmute!(RejectData { recfmt: RECFMT.into(), sts: (self as u16).into() })
    }

    /// Returns `None` if the rejection did not come from an NVMe target.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|reason| bytes.starts_with(&reason.encode()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn request_may_be_padded_but_neither_short_nor_of_another_format() {
        let request = RequestData::new(1, 128, 0x102);
        let mut padded = [request.as_bytes(), &[0; 24]].concat();
        assert_eq!(padded[..10], [0, 0, 1, 0, 128, 0, 127, 0, 2, 1]);
        assert_eq!(RequestData::decode(&padded), Ok(request));
        assert_eq!(RequestData::decode(&padded[..31]), Err(RejectReason::Length));
        padded[0] = 1;
        assert_eq!(RequestData::decode(&padded), Err(RejectReason::Format));
    }

    #[test]
    fn empty_private_data_is_no_rejection_by_a_target() {
        assert_eq!(RejectReason::decode(&[0, 0, 6, 0, 0]), Some(RejectReason::NoResources));
        assert_eq!(RejectReason::decode(&[0; 148]), None);
        assert_eq!(RejectReason::decode(&[]), None);
    }
}
