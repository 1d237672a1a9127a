//! What sysfs says of a block device, or of the one that a file's file system is on.

use bdev::PhysicalBlock;
use rustix::fs;
use std::fs::File;
use std::path::PathBuf;

pub(super) struct Drive {
    /// Its folder in sysfs. A file system without a device, such as NFS, has none.
    folder: Option<PathBuf>,
    is_device: bool,
}

impl Drive {
    pub fn of(file: &File, is_device: bool) -> Self {
        let number = fs::fstat(file).map(|stat| if is_device { stat.st_rdev } else { stat.st_dev });
        let link = number.map(|it| format!("/sys/dev/block/{}:{}", fs::major(it), fs::minor(it)));
        Self { folder: link.ok().and_then(|link| std::fs::canonicalize(link).ok()), is_device }
    }

    /// Reads the nearest attribute of that name. A partition has its disk's, and a disk has those
    /// of the adapter that it is on.
    pub fn attribute(&self, name: &str) -> Option<u32> {
        let mut folders = self.folder.as_ref()?.ancestors();
        let text = folders.find_map(|folder| std::fs::read_to_string(folder.join(name)).ok())?;
        // Some sizes exceed 32 bits, and -1 stands for no value.
        text.trim().parse::<u64>().ok().map(|value| value.try_into().unwrap_or(u32::MAX))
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
