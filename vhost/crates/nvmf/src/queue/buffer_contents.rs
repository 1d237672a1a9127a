//! Not every device fills a buffer, and it has held other hosts' data. So it is cleared before a
//! command fetches data into it, unless it can hold only what that command may see anyway.

use dma::SegmentMut;
use nvme_spec::{Command, Direction};

/// What a buffer may hold. Whoever else writes to the buffer must go back to [`Self::ANYTHING`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct BufferContents(Option<(u64, usize)>);

impl BufferContents {
    pub const ANYTHING: Self = Self(None);

    /// Makes `data` fit for a command. `source` is the serial number of the namespace, for a read.
    #[inline]
    pub(super) fn prepare(&mut self, command: &Command, data: SegmentMut<'_>, source: Option<u64>) {
        let before = std::mem::replace(self, Self(source.map(|serial| (serial, data.len()))));
        if command.direction() != Direction::ToController && (source.is_none() || before != *self) {
            data.zero();
        }
    }
}
