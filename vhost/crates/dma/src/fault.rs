//! Survives SIGBUS in memory that can disappear: a guest's memory file that is truncated, or the
//! registers of an unplugged drive. The missing page is replaced with zeroes, and its owner is
//! told.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

/// After this many faults the whole range is replaced, since each page costs a kernel mapping.
const SINGLE_PAGES: usize = 16;

/// One guarded range. Entries are reused and never freed, so the signal handler needs no lock.
#[derive(Debug, Default)]
struct Entry {
    /// Zero while the entry is free.
    start: AtomicUsize,
    len_bytes: AtomicUsize,
    page_bytes: AtomicUsize,
    faults: AtomicUsize,
    eventfd: AtomicI32,
    next: Option<&'static Entry>,
}

static FIRST: AtomicPtr<Entry> = AtomicPtr::new(null_mut());
static FREE: Mutex<Vec<&'static Entry>> = Mutex::new(Vec::new());
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

fn first() -> Option<&'static Entry> {
    // SAFETY: the pointer is null or to an entry that was leaked.
    unsafe { FIRST.load(Acquire).as_ref() }
}

impl Entry {
    /// Replaces the page at `address` if it is in this range. Returns whether it can now be
    /// accessed.
    fn replace_page(&self, address: usize) -> bool {
        let (start, len_bytes) = (self.start.load(Acquire), self.len_bytes.load(Acquire));
        // `start` is read again to check that the entry was not reused while the length was read.
        if start == 0
            || address.wrapping_sub(start) >= len_bytes
            || self.start.load(Acquire) != start
        {
            return false;
        }
        let page_bytes = self.page_bytes.load(Relaxed);
        let (at, len) = match self.faults.fetch_add(1, Release) {
            ..SINGLE_PAGES => (address - (address - start) % page_bytes, page_bytes),
            _ => (start, len_bytes),
        };
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let (protection, one) = (libc::PROT_READ | libc::PROT_WRITE, 1u64);
        // SAFETY: the faulting code keeps the mapping alive, and only raw pointers refer to it.
        // Both functions are plain system calls, and the eventfd is open or -1.
        unsafe {
            let mapped = libc::mmap(at as *mut c_void, len, protection, flags, -1, 0);
            libc::write(self.eventfd.load(Relaxed), (&raw const one).cast(), size_of::<u64>());
            mapped != libc::MAP_FAILED
        }
    }
}

extern "C" fn handle(_signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    // SAFETY: the kernel passes a valid record, and errno is this thread's own.
    let (address, errno) = unsafe { ((*info).si_addr().addr(), *libc::__errno_location()) };
    let is_replaced =
        std::iter::successors(first(), |entry| entry.next).any(|entry| entry.replace_page(address));
    // SAFETY: the action is the one that was in place before, and deals with the repeated fault.
    unsafe {
        if let (false, Some(previous)) = (is_replaced, PREVIOUS.get()) {
            libc::sigaction(libc::SIGBUS, previous, null_mut());
        }
        *libc::__errno_location() = errno;
    }
}

fn install() -> libc::sigaction {
    // SAFETY: all zeroes is a valid action, and the handler makes only signal-safe calls.
    unsafe {
        let (mut action, mut previous): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
        action.sa_sigaction = handle as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

/// Handles SIGBUS in one mapping. It must be dropped before the range is unmapped.
#[derive(Debug)]
pub(crate) struct Guard {
    entry: &'static Entry,
    eventfd: OnceLock<Arc<OwnedFd>>,
}

impl Guard {
    pub fn new(start: usize, len_bytes: usize, page_bytes: usize) -> Self {
        PREVIOUS.get_or_init(install);
        let mut free = FREE.lock().unwrap();
        let entry = free.pop().unwrap_or_else(|| {
            let entry: &Entry = Box::leak(Box::new(Entry { next: first(), ..Entry::default() }));
            FIRST.store(std::ptr::from_ref(entry).cast_mut(), Release);
            entry
        });
        entry.faults.store(0, Relaxed);
        entry.eventfd.store(-1, Relaxed);
        entry.page_bytes.store(page_bytes, Relaxed);
        entry.len_bytes.store(len_bytes, Release);
        entry.start.store(start, Release);
        Self { entry, eventfd: OnceLock::new() }
    }

    pub fn signal_on_fault(&self, eventfd: Arc<OwnedFd>) {
        self.entry.eventfd.store(self.eventfd.get_or_init(|| eventfd).as_raw_fd(), Relaxed);
    }

    pub fn has_faulted(&self) -> bool {
        self.entry.faults.load(Acquire) > 0
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.entry.start.store(0, Release);
        FREE.lock().unwrap().push(self.entry);
    }
}
