//! Ends a system call that a peer has made block.
//!
//! A peer shares the flags of a descriptor that it sent, so it can make it blocking again at any
//! time, and no flag of a write to an eventfd overrides that. A thread that stays in such a call is
//! sent a signal, and the call fails with EINTR. The watchdog sleeps while no such call is made.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Release, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::thread::Thread;
use std::time::Duration;

const PERIOD: Duration = Duration::from_millis(20);
/// Nothing else here uses it.
const SIGNAL: i32 = libc::SIGURG;

/// One thread's calls, on cache lines of their own.
#[repr(align(128))]
struct Calls {
    /// Odd during a call.
    count: AtomicU64,
    tid: i32,
}

/// Each thread, and its count at the last look.
static THREADS: Mutex<Vec<(Weak<Calls>, u64)>> = Mutex::new(Vec::new());
static ASLEEP: AtomicBool = AtomicBool::new(false);
static WATCHDOG: LazyLock<Thread> = LazyLock::new(|| {
    extern "C" fn ignore(_signal: i32) {}
    // SAFETY: all zeroes is a valid action, without SA_RESTART, and the handler does nothing.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = ignore as *const () as usize;
        libc::sigaction(SIGNAL, &action, std::ptr::null_mut());
    }
    let thread = std::thread::Builder::new().name("watchdog".into()).spawn(watch);
    thread.expect("a thread can be started").thread().clone()
});

thread_local! {
    static CALLS: Arc<Calls> = {
        let tid = rustix::thread::gettid().as_raw_nonzero().get();
        let calls = Arc::new(Calls { count: 0.into(), tid });
        THREADS.lock().unwrap().push((Arc::downgrade(&calls), 0));
        calls
    };
}

/// Call it before any thread is pinned, since the watchdog inherits its maker's cores.
pub(crate) fn start() {
    LazyLock::force(&WATCHDOG);
}

/// Interrupts each thread that is in the call that it was in before. Returns whether any is active.
fn look(interrupt: bool) -> bool {
    let mut is_active = false;
    THREADS.lock().unwrap().retain_mut(|(calls, seen)| {
        let Some(calls) = calls.upgrade() else { return false };
        let count = calls.count.load(SeqCst);
        if interrupt && count == *seen && count % 2 == 1 {
            // SAFETY: the call takes plain numbers, and reaches only a thread of this process.
            unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), calls.tid, SIGNAL) };
        }
        is_active |= std::mem::replace(seen, count) != count || count % 2 == 1;
        true
    });
    is_active
}

fn watch() {
    loop {
        std::thread::sleep(PERIOD);
        if !look(true) {
            // Either this look sees a new call, or that call sees the flag.
            ASLEEP.store(true, SeqCst);
            if !look(false) {
                std::thread::park();
            }
            ASLEEP.store(false, SeqCst);
        }
    }
}

/// Runs `call`, in which a system call that blocks fails with EINTR within two periods.
#[inline]
pub fn interruptible<T>(call: impl FnOnce() -> T) -> T {
    CALLS.with(|calls| {
        let before = calls.count.fetch_add(1, SeqCst);
        if ASLEEP.load(SeqCst) {
            WATCHDOG.unpark();
        }
        let result = call();
        calls.count.store(before + 2, Release);
        result
    })
}
