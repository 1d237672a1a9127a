//! Keeps one host's data from leaking to another through a reused buffer. Not every device fills a
//! read's buffer, so the buffer is zeroed first, unless it holds only data from the same namespace.

use dma::SegmentMut;
use nvme_spec::{Command, Direction};

/// What a buffer may hold: either anything, or the result of a read of this length from the
/// namespace with this serial number. Any other writer of the buffer must reset this to
/// [`Self::ANYTHING`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct BufferContents(Option<(u64, usize)>);

impl BufferContents {
    pub const ANYTHING: Self = Self(None);

    /// Zeroes `data` if the command could expose its old contents. For a read, `source` is the
    /// namespace's serial number.
    #[inline]
    pub(super) fn prepare(&mut self, command: &Command, data: SegmentMut<'_>, source: Option<u64>) {
        let before = std::mem::replace(self, Self(source.map(|serial| (serial, data.len()))));
        if command.direction() != Direction::ToController && (source.is_none() || before != *self) {
            data.zero();
        }
    }
}
