//! NVMe/RDMA's private data, which goes with the connection manager's messages.

use crate::field::{put, u16_at};

const PRIVATE_BYTES: usize = 32;
/// Of the records. No other is defined.
const FORMAT: u16 = 0;

/// A record's first word is its format.
fn record<const BYTES: usize>(words: &[u16]) -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    for (index, word) in [FORMAT].iter().chain(words).enumerate() {
        put(&mut bytes, 2 * index, word.to_le_bytes());
    }
    bytes
}

/// A host asks for a queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Request {
    pub queue_id: u16,
    /// How many responses the host has room for.
    pub receives: u16,
    /// One less than how many commands it sends at once.
    pub sq_size: u16,
    /// Zero for an admin queue, and from older hosts.
    pub controller_id: u16,
}

impl Request {
    pub fn encode(&self) -> [u8; PRIVATE_BYTES] {
        record(&[self.queue_id, self.receives, self.sq_size, self.controller_id])
    }

    /// A fabric may have padded `bytes`.
    pub fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        if bytes.len() < PRIVATE_BYTES {
            return Err(Refusal::Length);
        }
        let [format, queue_id, receives, sq_size, controller_id] =
            [0, 2, 4, 6, 8].map(|at| u16_at(bytes, at));
        let request = Self { queue_id, receives, sq_size, controller_id };
        (format == FORMAT).then_some(request).ok_or(Refusal::Format)
    }
}

/// The target grants a queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grant {
    /// How many commands it has room for.
    pub receives: u16,
}

impl Grant {
    pub fn encode(&self) -> [u8; PRIVATE_BYTES] {
        record(&[self.receives])
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        (bytes.len() >= 4 && u16_at(bytes, 0) == FORMAT)
            .then(|| Self { receives: u16_at(bytes, 2) })
    }
}

/// Why a target turns a request down.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    Length = 1,
    Format,
    QueueId,
    SqSize,
    Receives,
    NoResources,
    ReadsIn,
    ReadsOut,
    ControllerId,
}

impl Refusal {
    pub fn encode(self) -> [u8; 4] {
        record(&[self as u16])
    }

    /// `None` if no NVMe target wrote it.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        use Refusal::*;
        [Length, Format, QueueId, SqSize, Receives, NoResources, ReadsIn, ReadsOut, ControllerId]
            .into_iter()
            .find(|refusal| bytes.starts_with(&refusal.encode()))
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::Length => "the request is too short",
            Self::Format => "the request has an unknown format",
            Self::QueueId => "the queue's identifier is out of range",
            Self::SqSize => "the queue's size is out of range",
            Self::Receives => "the host has room for too few responses",
            Self::NoResources => "the target has no room for another queue",
            Self::ReadsIn | Self::ReadsOut => "the number of RDMA reads is out of range",
            Self::ControllerId => "there is no such controller",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn request_may_be_padded_but_neither_short_nor_of_another_format() {
        let request = Request { queue_id: 1, receives: 128, sq_size: 127, controller_id: 0x102 };
        let mut padded = [&request.encode()[..], &[0; 24]].concat();
        assert_eq!(padded[..10], [0, 0, 1, 0, 128, 0, 127, 0, 2, 1]);
        assert_eq!(Request::decode(&padded), Ok(request));
        assert_eq!(Request::decode(&padded[..31]), Err(Refusal::Length));
        padded[0] = 1;
        assert_eq!(Request::decode(&padded), Err(Refusal::Format));
    }

    #[test]
    fn empty_private_data_is_no_refusal_by_a_target() {
        assert_eq!(Refusal::decode(&[0, 0, 6, 0, 0]), Some(Refusal::NoResources));
        assert_eq!(Refusal::decode(&[0; 148]), None);
        assert_eq!(Refusal::decode(&[]), None);
    }
}
