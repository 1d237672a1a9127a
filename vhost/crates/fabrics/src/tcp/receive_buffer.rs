//! The buffer into which a socket's bytes are received.

use std::ops::{Deref, DerefMut};

const PAGE_BYTES: usize = 4096;

/// A buffer that starts in the middle of a page. The kernel often copies from the start of a page,
/// and on AMD's Zen 3 that copy takes 28 times as long if its destination is 1 to 31 bytes into a
/// page. That is exactly where `malloc` puts a large block.
pub struct ReceiveBuffer {
    bytes: Box<[u8]>,
    start: usize,
}

impl ReceiveBuffer {
    pub fn new(len_bytes: usize) -> Self {
        let bytes: Box<[u8]> = vec![0; len_bytes + PAGE_BYTES].into();
        Self { start: (PAGE_BYTES / 2).wrapping_sub(bytes.as_ptr().addr()) % PAGE_BYTES, bytes }
    }
}

impl Deref for ReceiveBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..][..self.bytes.len() - PAGE_BYTES]
    }
}

impl DerefMut for ReceiveBuffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let len_bytes = self.len();
        &mut self.bytes[self.start..][..len_bytes]
    }
}
