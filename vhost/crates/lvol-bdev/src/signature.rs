//! Recognises data that a new store would destroy.

use bdev::{Blocking, Error};
use dma::Buffer;

/// How much of each end of a device is looked at.
const WINDOW_BYTES: u64 = 256 << 10;

/// What a magic at one of these offsets from the start means. A partition table comes last,
/// because boot sectors end the same way.
const AT_START: &[(&str, &[usize], &[u8])] = &[
    ("a Penstock lvol store", &[0, 96 << 10], b"PENSLVOL"),
    ("an SPDK blobstore", &[0], b"SPDKBLOB"),
    ("an LVM physical volume", &[0, 512, 1024, 1536], b"LABELONE"),
    ("an encrypted LUKS volume", &[0], b"LUKS\xba\xbe"),
    ("a member of a RAID array", &[0, 4096], RAID),
    ("an ext2, ext3 or ext4 file system", &[1080], b"\x53\xef"),
    ("an XFS file system", &[0], b"XFSB"),
    ("a Btrfs file system", &[65600], b"_BHRfS_M"),
    ("an F2FS file system", &[1024], b"\x10\x20\xf5\xf2"),
    ("a ZFS pool", &[16 << 10], b"\x01\x01\0\0\0\0\0\0\0\0\0\x01"),
    ("an NTFS file system", &[3], b"NTFS    "),
    ("an exFAT file system", &[3], b"EXFAT   "),
    ("an ISO 9660 file system", &[32769], b"CD001"),
    ("a squashfs file system", &[0], b"hsqs"),
    ("a bcache device", &[4120], b"\xc6\x85\x73\xf6\x4e\x1a\x45\xca"),
    ("a Ceph OSD", &[0], b"bluestore block device"),
    ("a qcow2 image", &[0], b"QFI\xfb"),
    ("swap space", &[4086, 16374, 65526], b"SWAPSPACE2"),
    ("a GPT partition table", &[512, 4096], GPT),
    ("a partition table or a FAT file system", &[510], b"\x55\xaa"),
];
/// These lie at the start of some sector near the end.
const NEAR_END: &[(&str, &[u8])] =
    &[("a GPT partition table", GPT), ("a member of a RAID array", RAID)];
const GPT: &[u8] = b"EFI PART";
const RAID: &[u8] = b"\xfc\x4e\x2b\xa9";

/// Says what the device holds, if that is known.
pub fn find(device: &mut Blocking) -> Result<Option<&'static str>, Error> {
    let size_bytes = device.bdev().size_bytes();
    let mut window = Buffer::zeroed(WINDOW_BYTES.min(size_bytes) as usize)?;
    device.read(0, &mut window)?;
    let has = |&(_, offsets, magic): &&(_, &[usize], &[u8])| {
        offsets
            .iter()
            .any(|&offset| window.get(offset..).is_some_and(|rest| rest.starts_with(magic)))
    };
    if let Some((name, ..)) = AT_START.iter().find(has) {
        return Ok(Some(name));
    }
    device.read(size_bytes - window.len() as u64, &mut window)?;
    let has = |(_, magic): &&(_, &[u8])| window.chunks(512).any(|sector| sector.starts_with(magic));
    Ok(NEAR_END.iter().find(has).map(|(name, _)| *name))
}
