//! What is on the device: superblocks, which name a log; the log's pages; and the records in them.

pub mod bytes;
pub mod log;
pub mod record;
pub mod superblock;

/// The unit of metadata I/O. Each page carries its own checksum.
pub const PAGE_BYTES: usize = 4096;
const CHECKSUM_AT: usize = PAGE_BYTES - 4;

/// Puts the checksum in a page's last bytes.
fn seal(page: &mut [u8]) {
    let checksum = crc32c::crc32c(&page[..CHECKSUM_AT]);
    page[CHECKSUM_AT..].copy_from_slice(&checksum.to_le_bytes());
}

fn is_sealed(page: &[u8]) -> bool {
    page[CHECKSUM_AT..] == crc32c::crc32c(&page[..CHECKSUM_AT]).to_le_bytes()
}
