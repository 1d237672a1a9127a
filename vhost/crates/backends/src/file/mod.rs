//! The file or block device under an aio or uring bdev. It is opened for direct I/O, and is locked
//! against other writers for as long as it is open.

mod alignment;
mod backend;
mod drive;
mod error;
mod health;
mod identity;
mod locks;
mod open;
mod reservation;
mod space;
mod writers;

pub(crate) use backend::IoEngine;
pub use backend::{FileBackend, descriptor_of};
pub use error::FileError;
pub(crate) use health::Damage;
pub use identity::Identity;
pub use open::{absolute, expect_predecessor, without_waiting};
pub(crate) use space::steps;

use alignment::Alignment;
use bdev::{Bdev, Error, Io, PhysicalBlock, Spec};
use drive::Drive;
use health::Health;
use rustix::fs::{self, Access, AtFlags, OFlags};
use serde_json::{Value, json};
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use uuid::Uuid;
use writers::Writers;

#[derive(Debug, Default)]
pub struct Options {
    pub name: String,
    pub uuid: Option<Uuid>,
    pub filename: String,
    /// `None` takes the smallest that the file allows.
    pub block_bytes: Option<u32>,
    pub read_only: bool,
    /// Other targets may write to it too, as during a live migration.
    pub shared: bool,
    /// What `filename` must be, as a saved configuration has it. `None` takes whatever is there.
    pub identity: Option<Identity>,
    /// The file as the previous process of an upgrade has opened and locked it. That process may
    /// still be using it.
    pub inherited: Option<File>,
}

pub(crate) struct BackingFile {
    pub fd: File,
    pub filename: String,
    pub is_device: bool,
    pub read_only: bool,
    pub shared: bool,
    /// `Other` for a block device.
    pub file_system: FileSystem,
    identity: Identity,
    drive: Drive,
    physical_block: Option<PhysicalBlock>,
    numa_node: Option<u32>,
    /// The size of the bdev.
    served_bytes: AtomicU64,
    health: Health,
    failed_syncs: AtomicU64,
    writers: Mutex<Writers>,
    /// Whether its file system allows direct I/O, in any block size.
    has_direct_io: bool,
    /// The bits that direct I/O needs to be zero in a segment's address, and in its length.
    address_mask: usize,
    len_mask: usize,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum FileSystem {
    /// ext4, XFS or Btrfs.
    Local,
    /// tmpfs.
    Memory,
    /// NFS or SMB.
    Network,
    Fuse,
    #[default]
    Other,
}

impl FileSystem {
    pub fn of(file: &File) -> Self {
        // The numbers are from linux/magic.h.
        match fs::fstatfs(file).map_or(0, |stat| stat.f_type as u32) {
            0xef53 | 0x5846_5342 | 0x9123_683e => Self::Local,
            0x0102_1994 => Self::Memory,
            0x6573_5546 => Self::Fuse,
            0x6969 | 0xff53_4d42 | 0xfe53_4d42 => Self::Network,
            _ => Self::Other,
        }
    }
}

/// The block size in which a file is served, and the alignment that its requests need. Opening the
/// file and checking that it could be opened again both ask this.
fn choose_blocks(
    file: &File,
    filename: &str,
    is_device: bool,
    has_direct_io: bool,
    block_bytes: Option<u32>,
) -> Result<(u32, Alignment), FileError> {
    let alignment = if has_direct_io { Alignment::of(file, is_device) } else { Alignment::NONE };
    alignment.fit(filename, (!is_device).then(|| FileSystem::of(file)), block_bytes)
}

impl BackingFile {
    pub fn open(options: Options) -> Result<(Self, Spec), Error> {
        let Options {
            name,
            uuid,
            filename: given,
            block_bytes,
            read_only,
            shared,
            identity: saved,
            inherited,
        } = options;
        let filename = open::locate(&name, &given, saved.as_ref())?;
        let (mut file, is_device, has_direct_io) = match inherited {
            Some(file) => open::inherit(file).map_err(|errno| Error::os(&filename, errno))?,
            None => {
                let (file, is_device) = open::open_locked(&filename, read_only, shared)?;
                let has_direct_io = fs::fcntl_setfl(&file, OFlags::DIRECT).is_ok();
                (file, is_device, has_direct_io)
            }
        };
        let identity = Identity::of(&file).map_err(|errno| Error::os(&filename, errno))?;
        // The path may have been given to another file while we waited for the lock.
        if saved.is_some_and(|saved| !saved.matches(&identity)) {
            return Err(open::identity_mismatch(
                &name,
                &filename,
                "was replaced while it was opened",
            ));
        }
        let (block_bytes, alignment) =
            choose_blocks(&file, &filename, is_device, has_direct_io, block_bytes)?;
        if alignment == Alignment::NONE {
            fs::fcntl_setfl(&file, OFlags::empty()).map_err(|it| Error::os(&filename, it))?;
            tracing::warn!(
                "{filename:?} has no direct I/O in blocks of {block_bytes} bytes; {name} uses the \
                 page cache"
            );
        }
        let size_bytes =
            file.seek(SeekFrom::End(0)).map_err(|cause| Error::os(&filename, cause))?;
        let size_blocks = size_bytes / u64::from(block_bytes);
        if size_blocks == 0 {
            return Err(FileError::FileTooSmall { filename, size_bytes }.into());
        }
        // Derived, so that a guest sees the same identifier after a restart.
        let key = format!("{name}:{given}");
        let uuid = uuid.or_else(|| Some(Uuid::new_v5(&Uuid::NAMESPACE_URL, key.as_bytes())));
        let served_bytes = size_blocks * u64::from(block_bytes);
        let (file_system, health) = match is_device {
            true => Default::default(),
            false => (FileSystem::of(&file), Health::of_file(&file, served_bytes, read_only)),
        };
        let drive = Drive::of(&file, is_device);
        let file = Self {
            physical_block: drive.physical_block(),
            numa_node: drive.numa_node(),
            drive,
            fd: file,
            filename,
            is_device,
            read_only,
            shared,
            file_system,
            identity,
            served_bytes: served_bytes.into(),
            health,
            failed_syncs: 0.into(),
            writers: Mutex::default(),
            has_direct_io,
            address_mask: alignment.address_bytes as usize - 1,
            len_mask: alignment.unit_bytes as usize - 1,
        };
        file.check_sharing()?;
        if file.filename != absolute(&given)? {
            tracing::warn!("{name} was at {given:?}, and is now at {:?}", file.filename);
        }
        Ok((file, Spec { name, uuid, block_bytes, size_blocks, read_only }))
    }

    pub fn size_bytes(&self) -> std::io::Result<u64> {
        (&self.fd).seek(SeekFrom::End(0))
    }

    fn served_bytes(&self) -> u64 {
        self.served_bytes.load(Relaxed)
    }

    fn set_served_bytes(&self, size_bytes: u64) {
        self.served_bytes.store(size_bytes, Relaxed);
        if !self.is_device {
            self.health.expect_size(&self.fd, size_bytes);
        }
    }

    /// Whether the file is known to have been truncated. It makes no system call.
    #[inline]
    pub fn is_truncated(&self) -> bool {
        self.health.is_truncated()
    }

    /// Checks for truncation and deletion, with one system call that does not block.
    pub fn damage(&self) -> Option<Damage> {
        self.health.check(&self.fd)
    }

    /// The kernel drops what it could not write, and reports that to one sync only. Call this
    /// before the failed request completes, so that whoever syncs next can learn of the loss.
    pub fn note_failed_sync(&self) {
        self.failed_syncs.fetch_add(1, SeqCst);
    }

    pub fn failed_syncs(&self) -> u64 {
        self.failed_syncs.load(SeqCst)
    }

    pub fn fault(&self) -> Option<String> {
        let problem = match self.health.check_with_name(&self.fd) {
            Some(Damage::Truncated) => "was truncated while in use, so all I/O to it fails",
            Some(Damage::Deleted) => &format!(
                "was deleted or replaced while in use, so writes to it fail, and its data is lost \
                 once penstockd closes it; copy /proc/{}/fd/{} to keep that",
                std::process::id(),
                self.fd.as_raw_fd()
            ),
            None if self.is_device && self.size_bytes().ok()? < self.served_bytes() => {
                "has shrunk or was removed while in use"
            }
            None => return None,
        };
        Some(format!("{:?} {problem}", self.filename))
    }

    /// Fails unless [`open`](Self::open) would find this file again, whole, and may open it.
    pub fn check_reopening(&self, bdev: &Bdev) -> Result<(), Error> {
        let name = bdev.name();
        let access =
            if self.read_only { Access::READ_OK } else { Access::READ_OK | Access::WRITE_OK };
        if let Some(fault) = self.fault() {
            return Err(FileError::Damaged { bdev: name.into(), fault }.into());
        }
        let check = || {
            let filename = open::locate(name, &self.filename, Some(&self.identity))?;
            let block_bytes = Some(bdev.block_bytes());
            choose_blocks(&self.fd, &filename, self.is_device, self.has_direct_io, block_bytes)?;
            let cause = fs::accessat(fs::CWD, &filename, access, AtFlags::EACCESS).err();
            let fix = "; give penstockd's user access to it";
            cause.map_or(Ok(()), |it| Err(Error::Os { what: filename, cause: it.into(), fix }))
        };
        check().map_err(|cause| {
            FileError::CannotReopen { bdev: name.into(), cause: cause.into() }.into()
        })
    }

    /// Whether a sysfs attribute of the block device, or of the one under the file, is not zero.
    pub fn has_queue_attribute(&self, name: &str) -> bool {
        self.drive.attribute(&format!("queue/{name}")).is_some_and(|value| value != 0)
    }

    /// A file always needs a sync, for its file system's own records.
    fn has_volatile_cache(&self) -> bool {
        !(self.is_device && self.has_direct_io && self.drive.is_write_through())
    }

    /// Whether it is a block device that reliably refuses a request for which it has no room.
    pub fn is_device_with_own_queues(&self) -> bool {
        self.is_device && self.drive.has_own_queues()
    }

    /// The parameters that open it again as `bdev`.
    pub fn config(&self, bdev: &Bdev) -> Value {
        let mut identity = self.identity.clone();
        identity.truncated = self.damage() == Some(Damage::Truncated);
        json!({
            "name": bdev.name(),
            "filename": self.filename,
            "block_size": bdev.block_bytes(),
            "uuid": bdev.uuid(),
            "identity": identity,
        })
    }

    /// Whether the request's buffers are aligned for direct I/O.
    #[inline]
    pub fn is_aligned(&self, io: &Io) -> bool {
        io.data().iter().all(|segment| {
            segment.as_ptr().addr() & self.address_mask == 0 && segment.len() & self.len_mask == 0
        })
    }
}
