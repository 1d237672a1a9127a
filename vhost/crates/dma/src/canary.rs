//! Detects, without a system call, whether a file has ever been truncated.
//!
//! A write to a private mapping of a file makes a private copy of the page. Linux keeps that copy
//! through writes and hole punches, and drops it only when the file is truncated below the page. It
//! drops it before the file can grow again, and so before a read can return zeroes in place of
//! data.

use crate::fault::Guard;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

#[derive(Debug)]
pub struct Canary {
    page: *mut u64,
    mark: u64,
    /// `None` only during drop.
    guard: Option<Guard>,
}

// SAFETY: the mapping belongs to the process, and is only read once it is set up.
unsafe impl Send for Canary {}
// SAFETY: as above.
unsafe impl Sync for Canary {}

impl Canary {
    /// Watches the page that contains `offset_bytes`. `mark` must not be zero, and must be
    /// unguessable for anyone who writes to the file.
    pub fn new(file: BorrowedFd<'_>, offset_bytes: u64, mark: u64) -> io::Result<Self> {
        let page_bytes = rustix::param::page_size();
        let start = offset_bytes - offset_bytes % page_bytes as u64;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let page = unsafe { mmap(null_mut(), page_bytes, access, MapFlags::PRIVATE, file, start) }?;
        let guard = Some(Guard::new(page.addr(), page_bytes, page_bytes));
        let canary = Self { page: page.cast(), mark, guard };
        // SAFETY: the page is mapped and is ours alone, and the guard covers a fault in it. The
        // advice only turns off read-ahead and keeps a guest's data out of core dumps.
        unsafe {
            let _ = madvise(page, page_bytes, Advice::Random);
            let _ = madvise(page, page_bytes, Advice::LinuxDontDump);
            canary.page.write_volatile(mark);
        }
        // After a fault the mark is in the guard's replacement page, which truncation never drops.
        if canary.guard.as_ref().is_some_and(Guard::has_faulted) {
            return Err(io::Error::other("the page cannot be read"));
        }
        Ok(canary)
    }

    /// False if the file has been truncated below the page.
    #[inline]
    pub fn is_intact(&self) -> bool {
        // SAFETY: the page is mapped, and the guard makes it read as zeroes if it is past the end.
        unsafe { self.page.read_volatile() == self.mark }
    }
}

impl Drop for Canary {
    fn drop(&mut self) {
        self.guard = None;
        // SAFETY: this is exactly the range that was mapped, and nothing points into it.
        unsafe { munmap(self.page.cast(), rustix::param::page_size()) }.expect("a page unmaps");
    }
}
