//! What direct I/O needs of a file's requests, and which block sizes the file can be served in.

use super::{FileError, FileSystem};
use rustix::fs::{self, AtFlags, StatxFlags};
use std::fs::File;

const SECTOR_BYTES: u32 = 512;
/// The largest block that guests and pools take.
const MAX_BLOCK_BYTES: u32 = 4096;

/// The multiples in which a file takes I/O.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Alignment {
    pub address_bytes: u32,
    /// That of offsets and lengths.
    pub unit_bytes: u32,
}

impl Alignment {
    /// Of I/O through the page cache.
    pub const NONE: Self = Self { address_bytes: 1, unit_bytes: 1 };

    /// Of direct I/O, as the kernel reports it now.
    pub fn of(file: &File, is_device: bool) -> Self {
        let wanted = StatxFlags::DIOALIGN | StatxFlags::from_bits_retain(STATX_DIO_READ_ALIGN);
        match fs::statx(file, "", AtFlags::EMPTY_PATH, wanted) {
            Ok(stat) if stat.stx_dio_offset_align > 0 => Self {
                address_bytes: stat.stx_dio_mem_align.max(1),
                // XFS asks for whole blocks in the writes to a reflinked file. It still takes any
                // that a read could match, and passes those through the page cache itself.
                unit_bytes: match stat.stx_dio_read_offset_align {
                    0 => stat.stx_dio_offset_align,
                    read_bytes => read_bytes,
                },
            },
            _ => {
                let sector = is_device.then(|| fs::ioctl_blksszget(file).ok()).flatten();
                let bytes = sector.unwrap_or(SECTOR_BYTES);
                Self { address_bytes: bytes, unit_bytes: bytes }
            }
        }
    }

    /// Decides the block size, and the alignment that requests then need. `file_system` is `None`
    /// for a block device.
    pub fn fit(
        self,
        filename: &str,
        file_system: Option<FileSystem>,
        block_bytes: Option<u32>,
    ) -> Result<(u32, Self), FileError> {
        let unit_bytes = self.unit_bytes;
        // ZFS reports a page or its record size, neither of which is a limit of the drive's.
        let may_use_cache = file_system == Some(FileSystem::Other);
        let block_bytes = block_bytes.unwrap_or(match unit_bytes {
            _ if may_use_cache && unit_bytes > MAX_BLOCK_BYTES => SECTOR_BYTES,
            _ => unit_bytes.max(SECTOR_BYTES),
        });
        match block_bytes >= unit_bytes {
            true => Ok((block_bytes, self)),
            false if may_use_cache => Ok((block_bytes, Self::NONE)),
            false => {
                Err(FileError::BlockTooSmall { filename: filename.into(), unit_bytes, block_bytes })
            }
        }
    }
}

/// From linux/stat.h, since Linux 6.14.
const STATX_DIO_READ_ALIGN: u32 = 0x2_0000;

#[cfg(test)]
mod tests {
    use super::*;

    const ZFS: Alignment = Alignment { address_bytes: 4096, unit_bytes: 128 << 10 };

    #[test]
    fn file_that_reports_a_record_size_keeps_its_blocks_and_uses_the_cache() {
        for (asked, block_bytes) in [(None, 512), (Some(512), 512), (Some(4096), 4096)] {
            let fitted = ZFS.fit("image", Some(FileSystem::Other), asked).unwrap();
            assert_eq!(fitted, (block_bytes, Alignment::NONE));
        }
    }

    #[test]
    fn drives_sector_is_the_default_block_and_the_least() {
        let sector = Alignment { address_bytes: 512, unit_bytes: 4096 };
        for file_system in [None, Some(FileSystem::Local), Some(FileSystem::Network)] {
            assert_eq!(sector.fit("image", file_system, None).unwrap(), (4096, sector));
            assert!(sector.fit("image", file_system, Some(512)).is_err());
        }
    }
}
