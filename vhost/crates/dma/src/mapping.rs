//! An owned range of address space, unmapped on drop.

use crate::fault::Guard;
use crate::iommu::Exposure;
use crate::{Error, SegmentMut};
use rustix::fs::{FileType, fstat, fstatfs};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};
use std::ffi::c_void;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
/// The most NUMA nodes that Linux can be built for.
const MAX_NODES: usize = 1024;

#[derive(Debug)]
pub struct Mapping {
    base: *mut c_void,
    mapped_bytes: usize,
    /// Where the range that was asked for starts within the mapping.
    skip_bytes: usize,
    len_bytes: usize,
    has_hugepages: bool,
    /// Set for memory that can disappear: a peer's file, or a device's registers.
    guard: Option<Guard>,
    exposure: OnceLock<Exposure>,
}

// SAFETY: a mapping belongs to the process, and it hands out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed private memory. A page becomes resident when it is first touched.
    pub fn anonymous(len_bytes: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let base = unsafe { mmap_anonymous(null_mut(), len_bytes, READ_WRITE, MapFlags::PRIVATE) }?;
        let (guard, exposure) = Default::default();
        let (mapped_bytes, skip_bytes, has_hugepages) = (len_bytes, 0, false);
        Ok(Self { base, mapped_bytes, skip_bytes, len_bytes, has_hugepages, guard, exposure })
    }

    /// Like [`anonymous`](Self::anonymous), for memory of which little is used. It turns
    /// transparent hugepages off, since one touch would otherwise make 2 MiB resident.
    pub fn sparse(len_bytes: usize) -> io::Result<Self> {
        let mapping = Self::anonymous(len_bytes)?;
        // SAFETY: the range is the one just mapped, and the advice changes none of its contents.
        let _ = unsafe { madvise(mapping.base, len_bytes, Advice::LinuxNoHugepage) };
        Ok(mapping)
    }

    /// Has the pages that are not yet resident come from a NUMA node, while that has any free.
    pub(crate) fn prefer_node(&self, node: u32) -> io::Result<()> {
        let mut nodes = [0u64; MAX_NODES / 64];
        let word = nodes.get_mut(node as usize / 64).ok_or(io::ErrorKind::InvalidInput)?;
        *word = 1 << (node % 64);
        let (mode, mask) = (libc::MPOL_PREFERRED as usize, nodes.as_ptr());
        // SAFETY: the range is ours, and its contents stay. The kernel reads one bit fewer than it
        // is told, which is all of `nodes`.
        let status = unsafe {
            libc::syscall(
                libc::SYS_mbind,
                self.base,
                self.mapped_bytes,
                mode,
                mask,
                MAX_NODES + 1,
                0,
            )
        };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Maps part of a peer's memory file, at any alignment. No page is touched, so a large size
    /// costs nothing.
    pub fn shared(fd: BorrowedFd<'_>, offset_bytes: u64, len_bytes: u64) -> io::Result<Self> {
        let stat = fstat(fd)?;
        let end = offset_bytes.checked_add(len_bytes);
        if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
            return Err(io::Error::other("its descriptor is not a memory file"));
        }
        if len_bytes == 0 || end.is_none_or(|end| end > stat.st_size as u64) {
            return Err(io::Error::other(format!(
                "{len_bytes} bytes at offset {offset_bytes} do not lie in its file of {} bytes",
                stat.st_size
            )));
        }
        // hugetlbfs maps and unmaps whole hugepages only.
        let fs = fstatfs(fd)?;
        let page_bytes = if fs.f_type == libc::HUGETLBFS_MAGIC {
            fs.f_bsize as u64
        } else {
            rustix::param::page_size() as u64
        };
        Self::of_file(fd, offset_bytes, len_bytes, page_bytes)
    }

    pub(crate) fn of_device(
        fd: BorrowedFd<'_>,
        offset_bytes: u64,
        len_bytes: u64,
    ) -> io::Result<Self> {
        Self::of_file(fd, offset_bytes, len_bytes, rustix::param::page_size() as u64)
    }

    fn of_file(
        fd: BorrowedFd<'_>,
        offset_bytes: u64,
        len_bytes: u64,
        page_bytes: u64,
    ) -> io::Result<Self> {
        let skip_bytes = offset_bytes % page_bytes;
        let mapped_bytes = (skip_bytes + len_bytes).next_multiple_of(page_bytes) as usize;
        let (flags, start) = (MapFlags::SHARED | MapFlags::NORESERVE, offset_bytes - skip_bytes);
        // SAFETY: the kernel picks an unused address.
        let base = unsafe { mmap(null_mut(), mapped_bytes, READ_WRITE, flags, fd, start) }?;
        // SAFETY: the range is the one just mapped. The advice keeps guest data out of core dumps.
        let _ = unsafe { madvise(base, mapped_bytes, Advice::LinuxDontDump) };
        let (skip_bytes, len_bytes) = (skip_bytes as usize, len_bytes as usize);
        let guard = Some(Guard::new(base.addr(), mapped_bytes, page_bytes as usize));
        let (has_hugepages, exposure) =
            (page_bytes > rustix::param::page_size() as u64, OnceLock::new());
        Ok(Self { base, mapped_bytes, skip_bytes, len_bytes, has_hugepages, guard, exposure })
    }

    /// Maps the memory in the IOMMU until it is dropped. While a drive is open this pins every
    /// page, which is slow, so never call it on a reactor.
    pub fn expose(&self) -> Result<(), Error> {
        // SAFETY: the exposure ends before the range is unmapped.
        let whole = unsafe { SegmentMut::new(self.base.cast(), self.mapped_bytes) };
        Exposure::once(&self.exposure, whole).map(drop)
    }

    /// Whether its file is on hugetlbfs.
    pub fn has_hugepages(&self) -> bool {
        self.has_hugepages
    }

    /// Whether an access has hit a page that is gone from the file. That page now reads as zeroes.
    pub fn has_faulted(&self) -> bool {
        self.guard.as_ref().is_some_and(Guard::has_faulted)
    }

    /// Signals a non-blocking eventfd whenever such a fault occurs.
    pub fn signal_on_fault(&self, eventfd: Arc<OwnedFd>) {
        if let Some(guard) = &self.guard {
            guard.signal_on_fault(eventfd);
        }
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.base.cast::<u8>().wrapping_add(self.skip_bytes)
    }

    #[inline]
    pub fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    #[inline]
    pub fn as_segment(&self) -> SegmentMut<'_> {
        // SAFETY: the range stays mapped while `self` is borrowed, and is never lent as a slice.
        unsafe { SegmentMut::new(self.as_ptr(), self.len_bytes) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        drop((self.exposure.take(), self.guard.take()));
        // SAFETY: this is exactly the range that was mapped, and its users are gone.
        unsafe { munmap(self.base, self.mapped_bytes) }.expect("a whole mapping unmaps");
    }
}
