//! Survives SIGBUS in memory that someone else can take away: a guest's file that shrinks, or the
//! registers of a drive that is pulled. The missing page is replaced with zeroes and its owner told.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

/// After this many faults the whole range is replaced, since each page costs a kernel mapping.
const SINGLE_PAGES: usize = 16;

/// Entries are reused and never freed, so the handler walks them with no lock.
#[derive(Debug, Default)]
struct Entry {
    /// Zero while the entry is free.
    start: AtomicUsize,
    len_bytes: AtomicUsize,
    page_bytes: AtomicUsize,
    faults: AtomicUsize,
    bell: AtomicI32,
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
    /// Returns whether `address` is this entry's, and can now be touched.
    fn mend(&self, address: usize) -> bool {
        let (start, len_bytes) = (self.start.load(Acquire), self.len_bytes.load(Acquire));
        // The second reading shows that the length is not that of a later user of the entry.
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
        // SAFETY: the range is in a mapping that the faulting code holds, to which there are only
        // raw pointers. Both are bare system calls, and the bell is open or -1.
        unsafe {
            let mapped = libc::mmap(at as *mut c_void, len, protection, flags, -1, 0);
            libc::write(self.bell.load(Relaxed), (&raw const one).cast(), size_of::<u64>());
            mapped != libc::MAP_FAILED
        }
    }
}

extern "C" fn handle(_signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    // SAFETY: the kernel passes a valid record, and errno is this thread's own.
    let (address, errno) = unsafe { ((*info).si_addr().addr(), *libc::__errno_location()) };
    let mended =
        std::iter::successors(first(), |entry| entry.next).any(|entry| entry.mend(address));
    // SAFETY: the action is the one that was in place before, and deals with the repeated fault.
    unsafe {
        if let (false, Some(previous)) = (mended, PREVIOUS.get()) {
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

/// Covers one mapping. It must be dropped before the range is unmapped.
#[derive(Debug)]
pub(crate) struct Guard {
    entry: &'static Entry,
    bell: OnceLock<Arc<OwnedFd>>,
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
        entry.bell.store(-1, Relaxed);
        entry.page_bytes.store(page_bytes, Relaxed);
        entry.len_bytes.store(len_bytes, Release);
        entry.start.store(start, Release);
        Self { entry, bell: OnceLock::new() }
    }

    pub fn ring_on_fault(&self, bell: Arc<OwnedFd>) {
        self.entry.bell.store(self.bell.get_or_init(|| bell).as_raw_fd(), Relaxed);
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
