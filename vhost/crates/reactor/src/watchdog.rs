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
/// Nothing else in the process uses this signal.
const SIGNAL: i32 = libc::SIGURG;

/// What one thread shows the watchdog, on cache lines of its own.
#[repr(align(128))]
struct ThreadState {
    /// Rises at the start and at the end of each interruptible call, so it is odd during one.
    count: AtomicU64,
    tid: i32,
}

/// Each thread, and its count at the last check.
static THREADS: Mutex<Vec<(Weak<ThreadState>, u64)>> = Mutex::new(Vec::new());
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
    static THIS_THREAD: Arc<ThreadState> = {
        let tid = rustix::thread::gettid().as_raw_nonzero().get();
        let state = Arc::new(ThreadState { count: 0.into(), tid });
        THREADS.lock().unwrap().push((Arc::downgrade(&state), 0));
        state
    };
}

/// Call it before any thread is pinned, since the watchdog inherits the caller's affinity.
pub(crate) fn start() {
    LazyLock::force(&WATCHDOG);
}

/// With `interrupt`, signals each thread that is still in the same call as at the last check.
/// Returns whether any thread is in a call or has made one since.
fn check_threads(interrupt: bool) -> bool {
    let mut is_active = false;
    THREADS.lock().unwrap().retain_mut(|(state, last_count)| {
        let Some(state) = state.upgrade() else { return false };
        let count = state.count.load(SeqCst);
        if interrupt && count == *last_count && count % 2 == 1 {
            // SAFETY: the call takes plain numbers, and reaches only a thread of this process.
            unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), state.tid, SIGNAL) };
        }
        is_active |= std::mem::replace(last_count, count) != count || count % 2 == 1;
        true
    });
    is_active
}

fn watch() {
    loop {
        std::thread::sleep(PERIOD);
        if !check_threads(true) {
            // Either this check sees a new call, or that call sees the flag.
            ASLEEP.store(true, SeqCst);
            if !check_threads(false) {
                std::thread::park();
            }
            ASLEEP.store(false, SeqCst);
        }
    }
}

/// Runs `call`, in which a system call that blocks fails with EINTR within two periods.
#[inline]
pub fn interruptible<T>(call: impl FnOnce() -> T) -> T {
    THIS_THREAD.with(|state| {
        let before = state.count.fetch_add(1, SeqCst);
        if ASLEEP.load(SeqCst) {
            WATCHDOG.unpark();
        }
        let result = call();
        state.count.store(before + 2, Release);
        result
    })
}
