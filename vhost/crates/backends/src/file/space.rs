//! The space beneath a sparse file: how much is left, reserving it and giving it back.

use super::BackingFile;
use bdev::Error;
use rustix::fs::{self, FallocateFlags};
use rustix::io::Errno;
use std::ops::Range;

/// Cuts a range at the multiples of `step_bytes`.
pub(crate) fn steps(range: Range<u64>, step_bytes: u64) -> impl Iterator<Item = Range<u64>> {
    let next = move |start: u64| range.end.min((start / step_bytes + 1) * step_bytes);
    std::iter::successors(Some(range.start), move |&start| Some(next(start)))
        .take_while(move |&start| start < range.end)
        .map(move |start| start..next(start))
}

impl BackingFile {
    /// Never changes the file's size.
    pub fn fallocate(&self, mode: FallocateFlags, range: &Range<u64>) -> Result<(), Errno> {
        let (mode, len) = (mode | FallocateFlags::KEEP_SIZE, range.end - range.start);
        rustix::io::retry_on_intr(|| fs::fallocate(&self.fd, mode, range.start, len))
    }

    /// The file system's free space, or `None` if the file has no holes and so needs none.
    pub fn room_bytes(&self) -> Option<u64> {
        let stat = fs::fstat(&self.fd).ok().filter(|_| !self.is_device)?;
        if stat.st_blocks * 512 >= stat.st_size {
            return None;
        }
        // A file system that reports no size, as ramfs does, has no limit that we could know.
        let space = fs::fstatvfs(&self.fd).ok().filter(|space| space.f_blocks > 0)?;
        Some(space.f_bavail.saturating_mul(space.f_frsize))
    }

    /// After an error, a part of the range may be allocated.
    pub fn reserve(&self, range_bytes: Range<u64>) -> Result<(), Error> {
        /// All other I/O to the file waits during a step. Allocating is quicker than freeing.
        const STEP_BYTES: u64 = 64 << 20;
        if self.is_device || self.read_only {
            return Ok(());
        }
        if let Some(fault) = self.fault() {
            return Err(Error::os(fault, Errno::IO));
        }
        let len_bytes = range_bytes.end.saturating_sub(range_bytes.start);
        let allocate = |step| self.fallocate(FallocateFlags::empty(), &step);
        let (errno, fix) = match steps(range_bytes, STEP_BYTES).try_for_each(allocate) {
            // NFS before 4.2 cannot do it.
            Ok(()) | Err(Errno::OPNOTSUPP) => return Ok(()),
            Err(Errno::NOSPC | Errno::DQUOT) => (Errno::NOSPC, "; free space on its file system"),
            Err(errno) => (errno, ""),
        };
        let what = format!("cannot reserve {len_bytes} bytes in {:?}", self.filename);
        Err(Error::Os { what, cause: errno.into(), fix })
    }

    pub fn zeroes_are_cheap(&self) -> bool {
        if self.is_device {
            return self.has_queue_attribute("write_zeroes_max_bytes")
                && self.has_queue_attribute("discard_max_bytes");
        }
        // A hole beyond the end changes nothing, and shows whether holes can be made.
        let Ok(end) = self.size_bytes() else { return false };
        self.fallocate(FallocateFlags::PUNCH_HOLE, &(end..end + 1)).is_ok()
    }

    pub fn may_have_data(&self, offset_bytes: u64, len_bytes: u64) -> bool {
        match fs::seek(&self.fd, fs::SeekFrom::Data(offset_bytes)) {
            Ok(data_at) => data_at < offset_bytes + len_bytes || self.is_truncated(),
            // The part that a truncation removed was data, not a hole.
            Err(errno) => errno != Errno::NXIO || self.damage().is_some(),
        }
    }
}
