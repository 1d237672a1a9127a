//! One request as a list of guest buffers, in the order in which its descriptors name them.

use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};

/// What one descriptor says, apart from its link.
#[derive(Clone, Copy)]
pub struct Part {
    pub address: u64,
    pub bytes: u32,
    pub flags: u32,
}

/// A request's data, in segments of one size. The last may be short.
#[derive(Clone, Copy)]
pub struct Data<'a> {
    pub addresses: &'a [u64],
    pub segment_bytes: u32,
    pub total_bytes: u32,
}

impl Data<'_> {
    pub const NONE: Self = Self { addresses: &[], segment_bytes: 0, total_bytes: 0 };
}

#[derive(Clone, Copy)]
pub struct Chain<'a> {
    pub header_address: u64,
    pub header_bytes: u32,
    pub response_address: u64,
    pub response_bytes: u32,
    pub data: Data<'a>,
    pub target_writes_data: bool,
    pub response_precedes_data: bool,
}

impl Chain<'_> {
    /// The descriptors that a chain has besides those of its data.
    pub const FRAMING_PARTS: usize = 2;

    #[inline]
    pub fn parts(&self) -> usize {
        self.data.addresses.len() + Self::FRAMING_PARTS
    }

    /// Gives each part and its position. All but the last have the flag NEXT.
    #[inline(always)]
    pub fn for_each(&self, mut visit: impl FnMut(usize, Part)) {
        let (mut position, last) = (0, self.parts() - 1);
        let mut next = |address, bytes, access| {
            let link = if position == last { 0 } else { VRING_DESC_F_NEXT };
            visit(position, Part { address, bytes, flags: access | link });
            position += 1;
        };
        next(self.header_address, self.header_bytes, 0);
        if self.response_precedes_data {
            next(self.response_address, self.response_bytes, VRING_DESC_F_WRITE);
        }
        let access = if self.target_writes_data { VRING_DESC_F_WRITE } else { 0 };
        let mut left_bytes = self.data.total_bytes;
        for &address in self.data.addresses {
            let bytes = left_bytes.min(self.data.segment_bytes);
            next(address, bytes, access);
            left_bytes -= bytes;
        }
        if !self.response_precedes_data {
            next(self.response_address, self.response_bytes, VRING_DESC_F_WRITE);
        }
    }
}
