//! The completion queue entry (4.6) and its status codes.

use crate::wire_struct;
use zerocopy::little_endian::{U16, U64};

wire_struct! {
    /// A completion queue entry.
    pub struct Completion (16 bytes) {
        /// Dwords 0 and 1, whose meaning depends on the command.
        0 => result: U64,
        /// Submission queue head: how far the controller has read.
        8 => sqhd: U16,
        10 => sqid: U16,
        /// The identifier of the command that has completed.
        12 => cid: U16,
        /// The phase tag in bit 0, and the [`Status`] above it.
        14 => phase_and_status: U16,
    }
}

impl Completion {
    /// A completion whose other fields are zero.
    #[inline]
    pub fn new(cid: u16, status: Status) -> Self {
        Self { cid: cid.into(), phase_and_status: (status.0 << 1).into(), ..Self::default() }
    }

    #[inline]
    pub fn status(&self) -> Status {
        Status(self.phase_and_status.get() >> 1)
    }

    /// 0 or 1. A PCIe controller inverts it on each pass through the queue, which is how the host
    /// tells a new entry from an old one.
    #[inline]
    pub fn phase(&self) -> u32 {
        u32::from(self.phase_and_status.get() & 1)
    }
}

/// A completion's status field (4.6.1). The constants for errors that would only happen again have
/// [`DO_NOT_RETRY`](Self::DO_NOT_RETRY) set, so compare a peer's status by its [`code`](Self::code).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Status(pub u16);

impl Status {
    pub const DO_NOT_RETRY: u16 = 1 << 14;

    pub const SUCCESS: Self = Self(0);
    pub const INVALID_OPCODE: Self = Self::permanent(0x001);
    pub const INVALID_FIELD: Self = Self::permanent(0x002);
    pub const DATA_TRANSFER_ERROR: Self = Self::permanent(0x004);
    pub const INTERNAL_ERROR: Self = Self::permanent(0x006);
    pub const ABORTED_BY_QUEUE_DELETION: Self = Self(0x008);
    pub const INVALID_NAMESPACE: Self = Self::permanent(0x00b);
    pub const SEQUENCE_ERROR: Self = Self::permanent(0x00c);
    pub const SGL_LENGTH_INVALID: Self = Self::permanent(0x00f);
    pub const SGL_TYPE_INVALID: Self = Self::permanent(0x011);
    pub const SGL_OFFSET_INVALID: Self = Self::permanent(0x016);
    pub const HOST_ID_FORMAT: Self = Self::permanent(0x018);
    pub const WRITE_PROTECTED: Self = Self::permanent(0x020);
    pub const LBA_OUT_OF_RANGE: Self = Self::permanent(0x080);
    pub const CAPACITY_EXCEEDED: Self = Self::permanent(0x081);
    pub const NAMESPACE_NOT_READY: Self = Self(0x082);
    pub const RESERVATION_CONFLICT: Self = Self::permanent(0x083);
    pub const EVENT_LIMIT_EXCEEDED: Self = Self::permanent(0x105);
    pub const INVALID_LOG_PAGE: Self = Self::permanent(0x109);
    pub const NOT_SAVEABLE: Self = Self::permanent(0x10d);
    pub const NOT_CHANGEABLE: Self = Self::permanent(0x10e);
    pub const WRITE_TO_READ_ONLY_RANGE: Self = Self::permanent(0x182);
    pub const CONNECT_FORMAT: Self = Self::permanent(0x180);
    pub const CONNECT_BUSY: Self = Self(0x181);
    pub const CONNECT_INVALID_PARAMETER: Self = Self::permanent(0x182);
    pub const CONNECT_INVALID_HOST: Self = Self::permanent(0x184);
    pub const WRITE_FAULT: Self = Self::permanent(0x280);
    pub const READ_ERROR: Self = Self::permanent(0x281);

    const fn permanent(code: u16) -> Self {
        Self(code | Self::DO_NOT_RETRY)
    }

    /// The status code type and the status code, without the flags above them.
    #[inline]
    pub fn code(self) -> u16 {
        self.0 & 0x7ff
    }

    #[inline]
    pub fn is_success(self) -> bool {
        self.code() == 0
    }

    pub fn may_retry(self) -> bool {
        self.0 & Self::DO_NOT_RETRY == 0
    }

    /// Whether the queue is being deleted or the path has failed, so that another path may work.
    #[inline]
    pub fn is_path_error(self) -> bool {
        const PATH_RELATED: std::ops::RangeInclusive<u16> = 0x300..=0x3ff;
        self.code() == Self::ABORTED_BY_QUEUE_DELETION.code() || PATH_RELATED.contains(&self.code())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use zerocopy::IntoBytes;

    #[test]
    fn status_lies_above_the_phase_bit() {
        let done = Completion::new(7, Status::INVALID_FIELD);
        assert_eq!(done.as_bytes()[12..], [7, 0, 0x04, 0x80]);
        assert_eq!((done.status(), done.phase()), (Status::INVALID_FIELD, 0));
    }
}
