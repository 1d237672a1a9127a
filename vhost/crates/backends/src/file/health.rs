//! Notices that a file was truncated or deleted while in use.
//!
//! The kernel reports neither. It accepts writes to a deleted file, and a write past the end
//! extends a truncated one with a hole that reads as zeroes. Damage is final: it lasts until the
//! bdev is deleted, whatever becomes of the file.

use super::FileSystem;
use dma::Canary;
use rustix::fs::{AtFlags, Statx, StatxFlags, statx};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::sync::{Arc, Mutex};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Damage {
    /// Every request fails, since we cannot know how short the file has been.
    Truncated,
    /// Reads go on, so that the data can be rescued.
    Deleted,
}

#[derive(Default)]
pub(crate) struct Health {
    /// The bdev's size. It stays 0 for a block device, which refuses I/O past its end by itself.
    size_bytes: AtomicU64,
    /// False for a file that is only read, or that never had a name, such as a memfd.
    needs_name: bool,
    file_system: FileSystem,
    truncated: AtomicBool,
    deleted: AtomicBool,
    /// Null, or the last of `canaries`: a private page mapped over the file's end, which the kernel
    /// discards when the file is truncated.
    canary: AtomicPtr<Canary>,
    /// One for each size that the bdev has had. A reactor may still be reading an older one.
    canaries: Mutex<Vec<Arc<Canary>>>,
}

/// The size and link count as the kernel has cached them, so that no file server is asked.
fn cached_stat(file: &File) -> Option<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    statx(file, c"", flags, StatxFlags::SIZE | StatxFlags::NLINK).ok()
}

impl Health {
    pub fn of_file(file: &File, size_bytes: u64, read_only: bool) -> Self {
        let needs_name = !read_only && cached_stat(file).is_some_and(|stat| stat.stx_nlink > 0);
        let health = Self { needs_name, file_system: FileSystem::of(file), ..Self::default() };
        health.expect_size(file, size_bytes);
        health
    }

    /// From now on, a file shorter than this is truncated.
    pub fn expect_size(&self, file: &File, size_bytes: u64) {
        let mut canaries = self.canaries.lock().unwrap();
        // Check the old canary before it is replaced, or an earlier truncation would go unnoticed.
        self.check(file);
        if self.size_bytes.fetch_max(size_bytes, Relaxed) >= size_bytes {
            return;
        }
        // Other file systems may drop the canary's page without any truncation.
        if !matches!(self.file_system, FileSystem::Local | FileSystem::Memory) {
            return;
        }
        let mark = uuid::Uuid::new_v4().as_u64_pair().0 | 1;
        // If no canary can be made, as on a full tmpfs, the size checks still apply.
        if let Ok(canary) = Canary::new(file.as_fd(), size_bytes - 1, mark).map(Arc::new) {
            self.canary.store(Arc::as_ptr(&canary).cast_mut(), Release);
            canaries.push(canary);
        }
    }

    /// Whether the file is known to have been truncated. It makes no system call.
    #[inline]
    pub fn is_truncated(&self) -> bool {
        // SAFETY: the pointer is null or to a canary that `self.canaries` keeps.
        let canary = unsafe { self.canary.load(Acquire).as_ref() };
        self.truncated.load(Relaxed) || canary.is_some_and(|canary| !canary.is_intact())
    }

    /// Checks for truncation and deletion, with one system call that does not block.
    pub fn check(&self, file: &File) -> Option<Damage> {
        let size_bytes = self.size_bytes.load(Relaxed);
        if size_bytes == 0 {
            return None;
        }
        let stat = cached_stat(file);
        if self.is_truncated() || stat.is_some_and(|stat| stat.stx_size < size_bytes) {
            self.truncated.store(true, Relaxed);
            return Some(Damage::Truncated);
        }
        if stat.is_some_and(|stat| stat.stx_nlink == 0) {
            self.deleted.store(true, Relaxed);
        }
        (self.needs_name && self.deleted.load(Relaxed)).then_some(Damage::Deleted)
    }

    /// Like `check`, and also notices a deleted file that NFS or FUSE keeps under a hidden name
    /// while it is open.
    pub fn check_with_name(&self, file: &File) -> Option<Damage> {
        let prefix: &[u8] = match self.file_system {
            FileSystem::Network => b".nfs",
            FileSystem::Fuse => b".fuse_hidden",
            _ => return self.check(file),
        };
        let path = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()));
        if path.is_ok_and(|it| it.file_name().is_some_and(|it| it.as_bytes().starts_with(prefix))) {
            self.deleted.store(true, Relaxed);
        }
        self.check(file)
    }
}
