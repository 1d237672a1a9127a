//! What each request's descriptors say. That depends only on its slot and its operation, so it is
//! worked out once, in private memory, and copied to the guest's for each request.

use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};

use super::protocol::Framing;
use crate::pattern::Direction;

/// The descriptors that a chain has besides those of its data: the header and the response.
pub const FRAMING_PARTS: usize = 2;

/// One descriptor, laid out as in the indirect table of a split ring.
#[derive(Clone, Copy, zerocopy::IntoBytes, zerocopy::Immutable)]
#[repr(C)]
pub struct Part {
    pub address: u64,
    pub bytes: u32,
    pub flags: u16,
    pub next: u16,
}

#[derive(Clone, Copy)]
pub enum Operation {
    Read,
    Write,
    Flush,
}

impl From<Direction> for Operation {
    #[inline]
    fn from(direction: Direction) -> Self {
        match direction {
            Direction::Read => Self::Read,
            Direction::Write => Self::Write,
        }
    }
}

/// The chain of a request, given its control block and the address and size of each data segment.
pub fn build(
    framing: Framing,
    control_address: u64,
    operation: Operation,
    segments: &[(u64, u32)],
) -> Vec<Part> {
    let header = [(control_address, framing.header_bytes, 0)];
    let response_address = control_address + framing.response_offset_bytes;
    let response = [(response_address, framing.response_bytes, VRING_DESC_F_WRITE)];
    let data = |access| -> Vec<_> {
        segments.iter().map(|&(address, bytes)| (address, bytes, access)).collect()
    };
    let buffers = match operation {
        Operation::Read if framing.response_precedes_read_data => {
            [&header[..], &response, &data(VRING_DESC_F_WRITE)].concat()
        }
        Operation::Read => [&header[..], &data(VRING_DESC_F_WRITE), &response].concat(),
        Operation::Write => [&header[..], &data(0), &response].concat(),
        Operation::Flush => [header, response].concat(),
    };
    let part = |(&(address, bytes, access), next): (&(u64, u32, u32), u16)| {
        let link = if usize::from(next) < buffers.len() { VRING_DESC_F_NEXT } else { 0 };
        Part { address, bytes, flags: (access | link) as u16, next }
    };
    buffers.iter().zip(1..).map(part).collect()
}

/// The chains of one queue.
pub struct Chains {
    /// For each operation, the length of a chain, and those of all slots end to end.
    by_operation: [(usize, Vec<Part>); 3],
}

impl Chains {
    pub fn new(slots: usize, build: impl Fn(usize, Operation) -> Vec<Part>) -> Self {
        let all = |operation| {
            let parts: Vec<_> = (0..slots).flat_map(|slot| build(slot, operation)).collect();
            (parts.len() / slots, parts)
        };
        Self { by_operation: [Operation::Read, Operation::Write, Operation::Flush].map(all) }
    }

    #[inline]
    pub fn get(&self, slot: u16, operation: Operation) -> &[Part] {
        let (length, parts) = &self.by_operation[operation as usize];
        &parts[usize::from(slot) * length..][..*length]
    }
}
