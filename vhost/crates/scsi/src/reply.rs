//! The data of a command that the target answers itself.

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

    pub(crate) fn put(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    /// Adds the low `N` bytes of `value`, big-endian.
    pub(crate) fn put_be<const N: usize>(&mut self, value: u64) {
        self.put(&value.to_be_bytes()[8 - N..]);
    }

    /// Fills the reply with zeroes up to `len` bytes.
    pub(crate) fn pad_to(&mut self, len: usize) {
        self.0.resize(len, 0);
    }

    /// Sets the field of `N` bytes at `offset` to the number of bytes after it.
    pub(crate) fn set_length<const N: usize>(&mut self, offset: usize) {
        let following = (self.0.len() - offset - N) as u64;
        self.0[offset..offset + N].copy_from_slice(&following.to_be_bytes()[8 - N..]);
    }

    /// Cuts the reply to the command's allocation length.
    pub(crate) fn limit(&mut self, allocation_bytes: u64) {
        self.0.truncate(allocation_bytes as usize);
    }
}
