//! What sysfs says of a block device, or of the one that a file's file system is on.

use bdev::PhysicalBlock;
use rustix::fs;
use std::fs::File;
use std::path::{Path, PathBuf};

pub(super) struct Drive {
    /// Its folder in sysfs. A file system without a device, such as NFS, has none.
    folder: Option<PathBuf>,
    is_device: bool,
    /// The device number of the whole disk, or that of a file system which has none.
    pub disk_number: Option<u64>,
}

/// The number of the disk beneath the block device with this folder in sysfs. It looks through
/// partitions, and through mapped devices that have a single base, such as most logical volumes.
fn disk_number(folder: &Path) -> Option<u64> {
    if folder.join("partition").exists() {
        return disk_number(folder.parent()?);
    }
    let bases = std::fs::read_dir(folder.join("slaves")).into_iter().flatten().flatten();
    if let [base] = &Vec::from_iter(bases)[..] {
        return disk_number(&std::fs::canonicalize(base.path()).ok()?);
    }
    let text = std::fs::read_to_string(folder.join("dev")).ok()?;
    let (major, minor) = text.trim().split_once(':')?;
    Some(fs::makedev(major.parse().ok()?, minor.parse().ok()?))
}

impl Drive {
    pub fn of(file: &File, is_device: bool) -> Self {
        let number = fs::fstat(file).map(|stat| if is_device { stat.st_rdev } else { stat.st_dev });
        let link = number.map(|it| format!("/sys/dev/block/{}:{}", fs::major(it), fs::minor(it)));
        let folder = link.ok().and_then(|link| std::fs::canonicalize(link).ok());
        let disk_number = folder.as_deref().and_then(disk_number).or(number.ok());
        Self { folder, is_device, disk_number }
    }

    /// Reads the nearest attribute of that name. A partition has its disk's, and a disk has those
    /// of the adapter that it is on.
    fn text(&self, name: &str) -> Option<String> {
        let mut folders = self.folder.as_ref()?.ancestors();
        folders.find_map(|folder| std::fs::read_to_string(folder.join(name)).ok())
    }

    pub fn attribute(&self, name: &str) -> Option<u32> {
        let text = self.text(name)?;
        // Some sizes exceed 32 bits, and -1 stands for no value.
        text.trim().parse::<u64>().ok().map(|value| value.try_into().unwrap_or(u32::MAX))
    }

    /// Whether the kernel drops flushes, because the drive has no volatile cache.
    pub fn is_write_through(&self) -> bool {
        self.text("queue/write_cache").is_some_and(|it| it.trim() == "write through")
    }

    /// Whether it has request queues of its own, unlike a device that maps or mirrors others.
    pub fn has_own_queues(&self) -> bool {
        self.text("mq/0/nr_tags").is_some()
    }

    pub fn numa_node(&self) -> Option<u32> {
        self.attribute("numa_node")
    }

    pub fn physical_block(&self) -> Option<PhysicalBlock> {
        let block = PhysicalBlock::aligned(self.attribute("queue/physical_block_size")?);
        if !self.is_device {
            // A file lies on its drive in the file system's blocks, which are 4 KiB as a rule.
            return Some(block.at_most(4096));
        }
        let first_border = self.attribute("alignment_offset").unwrap_or(0);
        Some(block.seen_from(u64::from(first_border).wrapping_neg()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partitions_and_volumes_of_one_disk_have_its_number_and_a_stripe_has_its_own() {
        let root = tempfile::tempdir().unwrap();
        let device = |name: &str, number: &str, bases: &[&str]| {
            let folder = root.path().join(name);
            std::fs::create_dir_all(folder.join("slaves")).unwrap();
            std::fs::write(folder.join("dev"), format!("{number}\n")).unwrap();
            for (index, base) in bases.iter().enumerate() {
                let link = folder.join(format!("slaves/{index}"));
                std::os::unix::fs::symlink(root.path().join(base), link).unwrap();
            }
            folder
        };
        let (disk, partition) = (device("sda", "8:0", &[]), device("sda/sda1", "8:1", &[]));
        std::fs::write(partition.join("partition"), "1\n").unwrap();
        device("sdb", "8:16", &[]);
        let volume = device("dm-0", "253:0", &["sda/sda1"]);
        let stripe = device("dm-1", "253:1", &["sda/sda1", "sdb"]);
        assert_eq!([disk, partition, volume].map(|it| disk_number(&it)), [Some(0x800); 3]);
        assert_eq!(disk_number(&stripe), Some(fs::makedev(253, 1)));
    }
}
