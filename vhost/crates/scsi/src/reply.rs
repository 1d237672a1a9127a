//! The data-in buffer of a command that the target answers without reading the medium.

use zerocopy::{Immutable, IntoBytes};

/// Larger than any reply but the lists of commands, runs of blocks and registrations.
const CAPACITY: usize = 256;

#[derive(Debug)]
pub struct Reply(Vec<u8>);

impl Default for Reply {
    fn default() -> Self {
        Self(Vec::with_capacity(CAPACITY))
    }
}

impl Reply {
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    pub(crate) fn len_bytes(&self) -> usize {
        self.0.len()
    }

    /// Appends a wire struct, or plain bytes.
    pub(crate) fn put(&mut self, value: &(impl IntoBytes + Immutable + ?Sized)) {
        self.0.extend_from_slice(value.as_bytes());
    }

    /// Inserts a header at the start. It comes last, since it holds the length of what follows.
    pub(crate) fn prepend(&mut self, header: &(impl IntoBytes + Immutable)) {
        self.0.splice(..0, header.as_bytes().iter().copied());
    }

    /// Fills the reply with zeroes up to `len` bytes.
    pub(crate) fn pad_to(&mut self, len: usize) {
        self.0.resize(len, 0);
    }

    /// Cuts the reply to the command's allocation length.
    pub(crate) fn limit(&mut self, allocation_bytes: impl Into<u64>) {
        self.0.truncate(allocation_bytes.into() as usize);
    }
}
