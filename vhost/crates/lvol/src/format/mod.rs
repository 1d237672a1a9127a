//! The on-disk format. A superblock points to a log, the log is made of pages, and the pages hold
//! records. Every page has a checksum.

pub mod bytes;
pub mod layout;
pub mod log;
pub mod owner;
pub mod record;
pub mod superblock;

/// The unit of metadata I/O. Each page carries its own checksum.
pub const PAGE_BYTES: usize = 4096;
const CHECKSUM_BYTES: usize = 4;

/// Puts the checksum in the last bytes of a page or sector.
fn set_checksum(page: &mut [u8]) {
    let (body, checksum) = page.split_at_mut(page.len() - CHECKSUM_BYTES);
    checksum.copy_from_slice(&crc32c::crc32c(body).to_le_bytes());
}

fn has_valid_checksum(page: &[u8]) -> bool {
    let (body, checksum) = page.split_at(page.len() - CHECKSUM_BYTES);
    checksum == crc32c::crc32c(body).to_le_bytes()
}
