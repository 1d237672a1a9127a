//! What a file or block device is, whatever its name: facts that the kernel keeps about it, which
//! survive a reboot and which no guest can write.

use super::FileSystem;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, StatxFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};

/// Begins the `device` field of a device that has no identifier. Its bus address follows, if any.
const ANONYMOUS: &str = "anonymous";

/// It is saved in the configuration, so it may gain only optional fields.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Identity {
    /// The kind of a block device's identifier, and then its value. `None` for a file.
    #[serde(skip_serializing_if = "Option::is_none")]
    device: Option<String>,
    /// Where a partition starts on its disk, or a loop device in its file.
    #[serde(skip_serializing_if = "Option::is_none")]
    offset_bytes: Option<u64>,
    /// The inode number of a file, or of a loop device's file. It is text, since not every client
    /// keeps 64 bits.
    #[serde(skip_serializing_if = "Option::is_none")]
    inode: Option<String>,
    /// Tells a file from a later one that reuses its inode.
    #[serde(skip_serializing_if = "Option::is_none")]
    birth_time: Option<String>,
    /// Does the same where there is no birth time. It includes the inode's generation.
    #[serde(skip_serializing_if = "Option::is_none")]
    handle: Option<String>,
    /// The file lost data while it was in use, and is not to be served until it is accepted.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) truncated: bool,
}

/// Why the file or device of an identity cannot be served.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum LocateError {
    Os(Errno),
    /// The name leads nowhere, and the file is now at this path.
    Moved(PathBuf),
    /// The name leads to something else.
    Replaced,
    /// Each of these devices has the identity.
    Ambiguous(Vec<PathBuf>),
}

/// The file's handle, prefixed with its file system's type, since handles of different types cannot
/// be compared.
fn handle(file: &File) -> Option<String> {
    #[repr(C)]
    struct FileHandle {
        len_bytes: u32,
        kind: i32,
        bytes: [u8; 128],
    }
    // FUSE's handles change at each mount.
    if FileSystem::of(file) == FileSystem::Fuse {
        return None;
    }
    let (mut handle, mut mount) = (FileHandle { len_bytes: 128, kind: 0, bytes: [0; 128] }, 0i32);
    let (call, fd, flags) = (libc::SYS_name_to_handle_at, file.as_raw_fd(), libc::AT_EMPTY_PATH);
    // SAFETY: the structure is the kernel's `file_handle`, and has the room that it states.
    if unsafe { libc::syscall(call, fd, c"".as_ptr(), &raw mut handle, &raw mut mount, flags) } != 0
    {
        return None;
    }
    let bytes = handle.bytes.get(..handle.len_bytes as usize)?;
    let digits: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    Some(format!("{:x}:{digits}", fs::fstatfs(file).ok()?.f_type))
}

fn attribute(folder: &Path, name: &str) -> Option<String> {
    let bytes = std::fs::read(folder.join(name)).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let text = text.trim_matches(|it: char| it.is_whitespace() || it == '\0');
    (!text.is_empty()).then(|| text.into())
}

impl Identity {
    /// The identity of what the path leads to now. The file or device is not opened for I/O.
    pub fn at(path: &Path) -> Result<Self, Errno> {
        Self::of(&fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    pub(super) fn of(file: &File) -> Result<Self, Errno> {
        let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::BTIME;
        let stat = fs::statx(file, c"", AtFlags::EMPTY_PATH, wanted)?;
        if FileType::from_raw_mode(stat.stx_mode.into()) == FileType::BlockDevice {
            let folder = format!("/sys/dev/block/{}:{}", stat.stx_rdev_major, stat.stx_rdev_minor);
            return Ok(Self::of_device(Path::new(&folder)));
        }
        let birth = stat.stx_btime;
        let has_birth = stat.stx_mask & StatxFlags::BTIME.bits() != 0 && birth.tv_sec != 0;
        Ok(Self {
            inode: Some(stat.stx_ino.to_string()),
            birth_time: has_birth.then(|| format!("{}.{:09}", birth.tv_sec, birth.tv_nsec)),
            handle: if has_birth { None } else { handle(file) },
            ..Self::default()
        })
    }

    /// The identity of the block device that has this folder in sysfs.
    fn of_device(folder: &Path) -> Self {
        const IDENTIFIERS: [&str; 8] = [
            "dm/uuid",
            "dm/name",
            "md/uuid",
            "wwid",
            "device/wwid",
            "serial",
            "device/cid",
            "device/serial",
        ];
        let number = |name| attribute(folder, name)?.parse::<u64>().ok();
        // A partition's own UUID is in the partition table, which a guest may have written.
        if let Some(start_sector) = number("start") {
            let disk = Self::of_device(&folder.join(".."));
            let offset_bytes = Some(disk.offset_bytes.unwrap_or(0) + start_sector * 512);
            return Self { offset_bytes, ..disk };
        }
        if let Some(path) = attribute(folder, "loop/backing_file") {
            let offset_bytes = number("loop/offset").filter(|&offset| offset > 0);
            // The daemon's user may have access to the device only.
            let Ok(backing) = Self::at(Path::new(&path)) else {
                return Self {
                    device: Some(format!("loop {path}")),
                    offset_bytes,
                    ..Self::default()
                };
            };
            let device =
                backing.device.as_ref().map_or("loop".into(), |it| format!("loop on {it}"));
            let offset_bytes = [backing.offset_bytes, offset_bytes].into_iter().flatten();
            let offset_bytes = offset_bytes.reduce(|base, own| base + own);
            return Self { device: Some(device), offset_bytes, ..backing };
        }
        let identifier = |name: &&str| {
            Some(format!("{} {}", name.trim_start_matches("device/"), attribute(folder, name)?))
        };
        let device = IDENTIFIERS.iter().find_map(identifier).unwrap_or_else(|| {
            // The last part, such as virtio2, is numbered in the order of probing.
            let place = folder.join("device").canonicalize().ok();
            let place = place.as_deref().and_then(Path::parent);
            place.map_or(ANONYMOUS.into(), |place| format!("{ANONYMOUS} {}", place.display()))
        });
        Self { device: Some(device), ..Self::default() }
    }

    /// A kernel or a host that lacks the birth time or the handle can still compare the rest.
    pub(super) fn matches(&self, other: &Self) -> bool {
        let births = self.birth_time.as_ref().zip(other.birth_time.as_ref());
        let handles = self.handle.as_ref().zip(other.handle.as_ref());
        let handles = handles.filter(|(one, two)| one.split(':').next() == two.split(':').next());
        (&self.device, self.offset_bytes, &self.inode)
            == (&other.device, other.offset_bytes, &other.inode)
            && births.or(handles).is_none_or(|(one, two)| one == two)
    }

    /// The path of the file or device now, given its last known `path`.
    pub(super) fn find(&self, path: &Path) -> Result<PathBuf, LocateError> {
        let error = match Self::at(path) {
            Ok(found) if self.matches(&found) => return Ok(path.into()),
            Ok(_) => LocateError::Replaced,
            Err(Errno::NOENT) => LocateError::Os(Errno::NOENT),
            Err(errno) => return Err(LocateError::Os(errno)),
        };
        match &self.device {
            // A bus address alone is not searched for, since another device may have it by now.
            Some(device) if device.contains(ANONYMOUS) => Err(error),
            Some(_) => match <[_; 1]>::try_from(self.devices(Path::new("/sys/class/block"))) {
                Ok([only]) => Ok(only),
                Err(all) => Err(if all.is_empty() { error } else { LocateError::Ambiguous(all) }),
            },
            None => match (self.in_folder_of(path), error) {
                (Some(found), LocateError::Replaced) => Ok(found),
                // Moving a file aside is how one takes it out of service.
                (Some(found), _) => Err(LocateError::Moved(found)),
                (None, error) => Err(error),
            },
        }
    }

    /// The nodes of the devices in this folder of sysfs that have the identity.
    fn devices(&self, class: &Path) -> Vec<PathBuf> {
        let folders = std::fs::read_dir(class).into_iter().flatten().flatten().map(|it| it.path());
        let node = |folder: PathBuf| {
            let event = attribute(&folder, "uevent")?;
            let name = event.lines().find_map(|line| line.strip_prefix("DEVNAME="))?;
            Some(Path::new("/dev").join(name))
        };
        let mut nodes: Vec<_> =
            folders.filter(|it| self.matches(&Self::of_device(it))).filter_map(node).collect();
        nodes.sort();
        nodes
    }

    /// Looks beside the path, and beside its target if it is a symbolic link.
    fn in_folder_of(&self, path: &Path) -> Option<PathBuf> {
        let inode: u64 = self.inode.as_ref()?.parse().ok()?;
        let paths = [Some(path.to_owned()), path.canonicalize().ok()];
        let folders = paths.iter().filter_map(|it| std::fs::read_dir(it.as_ref()?.parent()?).ok());
        let is_link = |entry: &std::fs::DirEntry| entry.file_type().is_ok_and(|it| it.is_symlink());
        let entries = folders.flatten().flatten().filter(|it| it.ino() == inode || is_link(it));
        entries.map(|it| it.path()).find(|it| Self::at(it).is_ok_and(|found| self.matches(&found)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes a device in a stand-in for sysfs, where a partition's folder is inside its disk's.
    fn device(sysfs: &Path, place: &str, attributes: &[(&str, &str)]) -> Identity {
        let (folder, name) = (sysfs.join("devices").join(place), place.rsplit('/').next().unwrap());
        let event = format!("MAJOR=8\nDEVNAME={name}\n");
        for (attribute, value) in attributes.iter().chain(&[("uevent", event.as_str())]) {
            let path = folder.join(attribute);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{value}\n")).unwrap();
        }
        std::fs::create_dir_all(sysfs.join("class")).unwrap();
        std::os::unix::fs::symlink(folder, sysfs.join("class").join(name)).unwrap();
        Identity::of_device(&sysfs.join("class").join(name))
    }

    #[test]
    fn drives_and_their_partitions_are_found_after_swapping_names() {
        for name in ["wwid", "device/wwid", "serial", "dm/uuid", "md/uuid"] {
            let boot = |first, second| {
                let sysfs = tempfile::tempdir().unwrap();
                let identities = [
                    device(sysfs.path(), "sda", &[(name, first)]),
                    device(sysfs.path(), "sda/sda1", &[("start", "2048")]),
                    device(sysfs.path(), "sda/sda2", &[("start", "4096")]),
                    device(sysfs.path(), "sdb", &[(name, second)]),
                    device(sysfs.path(), "sdb/sdb1", &[("start", "2048")]),
                ];
                (sysfs, identities)
            };
            let ((_, saved), (sysfs, _)) = (boot("one", "two"), boot("two", "one"));
            let found = saved.map(|it| it.devices(&sysfs.path().join("class")));
            let found =
                found.map(|nodes| nodes.iter().map(|it| it.display().to_string()).collect());
            assert_eq!(
                found as [String; 5],
                ["/dev/sdb", "/dev/sdb1", "", "/dev/sda", "/dev/sda1"]
            );
        }
    }

    #[test]
    fn namespaces_of_one_controller_differ_though_they_share_its_serial() {
        let sysfs = tempfile::tempdir().unwrap();
        let [one, two] = [("nvme0n1", "eui.1"), ("nvme0n2", "eui.2")].map(|(name, wwid)| {
            device(sysfs.path(), name, &[("wwid", wwid), ("device/serial", "S1")])
        });
        assert!(!one.matches(&two));
    }

    #[test]
    fn handle_tells_a_file_from_another_with_its_inode_number() {
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let identity = |name| Identity {
            inode: Some("12".into()),
            handle: handle(&File::create(folder.path().join(name)).unwrap()),
            ..Identity::default()
        };
        assert!(identity("one").matches(&identity("one")));
        assert!(!identity("one").matches(&identity("two")));
    }
}
