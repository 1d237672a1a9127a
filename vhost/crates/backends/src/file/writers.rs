//! Keeps a second writer away from a file or drive that several hosts can reach. A file has
//! byte-range locks for that, and a whole drive has a persistent reservation too.

use super::{BackingFile, FileError, FileSystem, locks, reservation};
use bdev::{Error, WriterLock};
use rustix::io::Errno;
use std::ops::Range;
use std::sync::{Arc, Weak};

/// What this target holds of one file or device, beyond the locks that it took on opening it.
#[derive(Default)]
pub(super) struct Writers {
    /// The ranges that guests of this target have the right to write.
    ranges: Vec<Range<u64>>,
    has_reservation: bool,
}

struct RangeLock {
    /// Weak, so that a lock which outlives its bdev does not keep the file open.
    file: Weak<BackingFile>,
    range_bytes: Range<u64>,
}

impl Drop for RangeLock {
    fn drop(&mut self) {
        let Some(file) = self.file.upgrade() else { return };
        let mut writers = file.writers.lock().unwrap();
        writers.ranges.retain(|range| *range != self.range_bytes);
        // The reservation goes first. It belongs to the whole host, so releasing it later could
        // take it from the next target here.
        file.release_drive(&mut writers);
        file.unlock(&self.range_bytes);
    }
}

impl Drop for BackingFile {
    fn drop(&mut self) {
        self.release_drive(&mut self.writers.lock().unwrap());
    }
}

/// Whether an NFS mount keeps byte locks from the server, by the lines of `/proc/self/mountinfo`.
fn keeps_locks_local(mounts: &str, device: &str) -> bool {
    let lines = mounts.lines().filter(|line| line.split(' ').nth(2) == Some(device));
    let mut options = lines.flat_map(|line| line.rsplit(' ').next().unwrap_or("").split(','));
    options.any(|it| matches!(it, "nolock" | "local_lock=all" | "local_lock=posix" | "nobrl"))
}

impl BackingFile {
    /// Refuses to share a file whose locks would not reach other hosts.
    pub(super) fn check_sharing(&self) -> Result<(), Error> {
        if !self.shared || self.read_only || self.file_system != FileSystem::Network {
            return Ok(());
        }
        let stat = rustix::fs::fstat(&self.fd).map_err(|it| Error::os(&self.filename, it))?;
        let (major, minor) = (rustix::fs::major(stat.st_dev), rustix::fs::minor(stat.st_dev));
        let mounts = std::fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
        if keeps_locks_local(&mounts, &format!("{major}:{minor}")) {
            return Err(FileError::LocalLocks(self.filename.clone()).into());
        }
        Ok(())
    }

    pub fn lock_writer(
        self: &Arc<Self>,
        range_bytes: Range<u64>,
    ) -> Result<Option<WriterLock>, Error> {
        if !self.shared || self.read_only || range_bytes.is_empty() {
            return Ok(None);
        }
        let taken = |holder: &str| Error::Os {
            what: format!("a guest of {holder} writes to {:?}", self.filename),
            cause: Errno::BUSY.into(),
            fix: "; stop that guest, or migrate it",
        };
        let mut writers = self.writers.lock().unwrap();
        // Locks taken through one open file never conflict in the kernel, so check our own here.
        if writers.ranges.iter().any(|it| it.start < range_bytes.end && range_bytes.start < it.end)
        {
            return Err(taken("this target"));
        }
        locks::lock_range(&self.fd, &range_bytes).map_err(|errno| match errno {
            Errno::WOULDBLOCK => taken("another target"),
            _ => Error::os(format!("cannot lock {:?} for writing", self.filename), errno),
        })?;
        // The parts of a split may have writers on different hosts, so they cannot reserve.
        let is_reserved = range_bytes == (0..self.served_bytes())
            && self
                .reserve_drive(&mut writers, false)
                .inspect_err(|_| self.unlock(&range_bytes))?;
        if self.is_device && !is_reserved {
            let name = &self.filename;
            tracing::warn!(
                "{name:?} cannot be reserved, so other hosts do not see its writer lock"
            );
        }
        writers.ranges.push(range_bytes.clone());
        Ok(Some(Box::new(RangeLock { file: Arc::downgrade(self), range_bytes })))
    }

    fn unlock(&self, range_bytes: &Range<u64>) {
        if let Err(errno) = locks::unlock_range(&self.fd, range_bytes) {
            tracing::error!("cannot give up the right to write {:?}: {errno}", self.filename);
        }
    }

    /// A file has been locked since it was opened. A drive is reserved until `admit_others`, or
    /// until it is closed.
    pub fn exclude_others(&self) -> Result<(), Error> {
        self.reserve_drive(&mut self.writers.lock().unwrap(), false).map(drop)
    }

    pub fn admit_others(&self) {
        self.release_drive(&mut self.writers.lock().unwrap());
    }

    pub fn fence_others(&self) -> Result<bool, Error> {
        if self.shared || self.read_only {
            return Ok(false);
        }
        // Only this kernel writes to a local file system, and it has granted us the file's locks.
        let is_local = matches!(self.file_system, FileSystem::Local | FileSystem::Memory);
        Ok(is_local || self.reserve_drive(&mut self.writers.lock().unwrap(), true)?)
    }

    /// Returns false if it is not a drive with persistent reservations.
    fn reserve_drive(&self, writers: &mut Writers, by_force: bool) -> Result<bool, Error> {
        if !self.is_device || self.read_only {
            return Ok(false);
        }
        let is_taken = reservation::take(&self.fd, by_force).map_err(|errno| match errno {
            Errno::BUSY => Error::Os {
                what: format!("another host writes to {:?}, and has reserved it", self.filename),
                cause: errno.into(),
                fix: "; stop using it there, or if that host is dead, clear the persistent \
                      reservation with sg_persist or nvme resv-release",
            },
            _ => Error::os(format!("cannot reserve the drive {:?}", self.filename), errno),
        })?;
        writers.has_reservation |= is_taken;
        Ok(is_taken)
    }

    fn release_drive(&self, writers: &mut Writers) {
        if std::mem::take(&mut writers.has_reservation)
            && let Err(errno) = reservation::release(&self.fd)
        {
            tracing::error!("cannot release the reservation of {:?}: {errno}", self.filename);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_files_own_mount_decides_whether_locks_are_local() {
        let mounts = "\
            90 25 0:50 / /a rw,relatime shared:1 - nfs4 s:/a rw,vers=4.2,local_lock=none,addr=::1\n\
            91 25 0:51 / /b rw,relatime - nfs s:/b rw,vers=3,nolock,local_lock=all,addr=::1\n\
            92 25 0:52 / /c rw,relatime - nfs s:/c rw,vers=3,local_lock=flock,addr=::1\n";
        let local = ["0:50", "0:51", "0:52"].map(|device| keeps_locks_local(mounts, device));
        assert_eq!(local, [false, true, false]);
    }
}
