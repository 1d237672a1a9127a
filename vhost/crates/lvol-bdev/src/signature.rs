//! Recognises data that a new store or a test load would destroy. Every path that overwrites a
//! device asks this one table, however it reads the device.

use bdev::{Blocking, Error};
use dma::Buffer;

/// How much of each end of a device is looked at.
pub const WINDOW_BYTES: usize = 256 << 10;
const SECTOR_BYTES: usize = 512;

/// What a magic at one of these offsets from the start means.
const AT_START: &[(&str, &[usize], &[u8])] = &[
    ("a Penstock lvol store", &[0, 96 << 10], STORE),
    ("an SPDK blobstore", &[0], b"SPDKBLOB"),
    ("an LVM physical volume", &[0, 512, 1024, 1536], b"LABELONE"),
    ("an encrypted LUKS volume", &[0], b"LUKS\xba\xbe"),
    ("an encrypted BitLocker volume", &[3], b"-FVE-FS-"),
    ("a member of a RAID array", &[0, 4096], RAID),
    ("an XFS file system", &[0], b"XFSB"),
    ("a Btrfs file system", &[65600], b"_BHRfS_M"),
    ("an F2FS file system", &[1024], b"\x10\x20\xf5\xf2"),
    ("a JFS file system", &[32 << 10], b"JFS1"),
    ("an OCFS2 file system", &[1024, 2048, 4096, 8192], b"OCFSV2"),
    ("a GFS2 file system", &[64 << 10], b"\x01\x16\x19\x70"),
    ("a ZFS pool", &[16 << 10], b"\x01\x01\0\0\0\0\0\0\0\0\0\x01"),
    ("an NTFS file system", &[3], b"NTFS    "),
    ("an exFAT file system", &[3], b"EXFAT   "),
    ("an ISO 9660 file system", &[32769], b"CD001"),
    ("a UDF file system", &[32769], b"BEA01"),
    ("a squashfs file system", &[0], b"hsqs"),
    ("an EROFS file system", &[1024], b"\xe2\xe1\xf5\xe0"),
    ("a bcache or bcachefs device", &[4120], b"\xc6\x85\x73\xf6"),
    ("a Ceph OSD", &[0], b"bluestore block device"),
    ("swap space", &[4086, 16374, 65526], b"SWAPSPACE2"),
    ("a GPT partition table", &[512, 4096], GPT),
];
/// The containers of disk images: each one's format, what it is called, and its magic's offset.
const IMAGES: &[(&str, &str, usize, &[u8])] = &[
    ("qcow2", "a qcow2 image", 0, b"QFI\xfb"),
    ("QED", "a QED image", 0, b"QED\0"),
    ("VMDK", "a VMDK image", 0, b"KDMV"),
    ("VHD", "a VHD image", 0, b"conectix"),
    ("VHDX", "a VHDX image", 0, b"vhdxfile"),
    ("VDI", "a VDI image", 64, b"\x7f\x10\xda\xbe"),
];
/// These lie at the start of some sector near the end.
const NEAR_END: &[(&str, &[u8])] =
    &[("a GPT partition table", GPT), ("a member of a RAID array", RAID)];
const STORE: &[u8] = b"PENSLVOL";
const GPT: &[u8] = b"EFI PART";
const RAID: &[u8] = b"\xfc\x4e\x2b\xa9";

/// The format of the image container whose first sector this is, such as `qcow2`.
pub fn image_format(first_sector: &[u8]) -> Option<&'static str> {
    find_image(first_sector).map(|(format, _)| format)
}

/// Whether this is the first sector of an lvol store.
pub fn starts_store(first_sector: &[u8]) -> bool {
    first_sector.starts_with(STORE)
}

fn find_image(start: &[u8]) -> Option<(&'static str, &'static str)> {
    let has = |at: usize, magic| start.get(at..).is_some_and(|rest| rest.starts_with(magic));
    IMAGES.iter().find(|(.., at, magic)| has(*at, magic)).map(|(format, name, ..)| (*format, *name))
}

/// Says what a bdev holds, if that is known.
pub fn find(device: &mut Blocking) -> Result<Option<&'static str>, Error> {
    find_with(device.bdev().size_bytes(), |offset_bytes, len| {
        let mut window = Buffer::zeroed(len)?;
        device.read(offset_bytes, &mut window)?;
        Ok(window.to_vec())
    })
}

/// The same for any device. `read` is given an offset and a length of at most [`WINDOW_BYTES`].
/// Both are whole blocks if `size_bytes` is.
pub fn find_with<E>(
    size_bytes: u64,
    mut read: impl FnMut(u64, usize) -> Result<Vec<u8>, E>,
) -> Result<Option<&'static str>, E> {
    let len = size_bytes.min(WINDOW_BYTES as u64);
    if let Some(found) = at_start(&read(0, len as usize)?) {
        return Ok(Some(found));
    }
    let offset_bytes = (size_bytes - len).next_multiple_of(SECTOR_BYTES as u64);
    let end = read(offset_bytes, (size_bytes - offset_bytes) as usize)?;
    let has = |magic| end.chunks(SECTOR_BYTES).any(|sector| sector.starts_with(magic));
    Ok(NEAR_END.iter().find(|(_, magic)| has(magic)).map(|(name, _)| *name))
}

fn at_start(start: &[u8]) -> Option<&'static str> {
    let has = |offset: usize, magic: &[u8]| start.get(offset..offset + magic.len()) == Some(magic);
    if let Some((_, name)) = find_image(start) {
        return Some(name);
    }
    let listed =
        AT_START.iter().find(|(_, offsets, magic)| offsets.iter().any(|&at| has(at, magic)));
    if let Some((name, ..)) = listed {
        return Some(name);
    }
    // The other magics have two bytes, which the random data of an earlier load would match now
    // and then. So a second field must make sense too: for ext, the logarithm of the block size.
    if has(1080, b"\x53\xef") && has(1049, &[0; 3]) {
        return Some("an ext2, ext3 or ext4 file system");
    }
    let has_boot_flags = (446..510).step_by(16).all(|at| has(at, &[0]) || has(at, &[0x80]));
    let has_fat_sector_size = [512u16, 1024, 2048, 4096].iter().any(|n| has(11, &n.to_le_bytes()));
    (has(510, b"\x55\xaa") && (has_boot_flags || has_fat_sector_size))
        .then_some("a partition table or a FAT file system")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found_in(device: &[u8]) -> Option<&'static str> {
        let read = |offset, len| Ok::<_, ()>(device[offset as usize..][..len].to_vec());
        find_with(device.len() as u64, read).unwrap()
    }

    #[test]
    fn two_matching_bytes_among_other_data_are_no_signature() {
        let mut device = vec![0x5a; 4096];
        device[510..512].copy_from_slice(b"\x55\xaa");
        device[1080..1082].copy_from_slice(b"\x53\xef");
        assert_eq!(found_in(&device), None);
    }

    #[test]
    fn the_end_of_a_file_that_is_not_whole_sectors_is_searched() {
        let mut device = vec![0; 4 * WINDOW_BYTES + 100];
        device[4 * WINDOW_BYTES - SECTOR_BYTES..][..GPT.len()].copy_from_slice(GPT);
        assert_eq!(found_in(&device), Some("a GPT partition table"));
        assert_eq!(found_in(&[]), None);
    }
}
