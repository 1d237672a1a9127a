//! One disk's writer lock. Taking and releasing it may wait for a network, so that is done on the
//! blocking thread pool, apart from the session, and the front end always gets its replies.

use crate::Disk;
use crate::socket::context::Context;
use bdev::{Bdev, DataLocation, DriveId, WriterLock};
use reactor::blocking::{self, Rerun, Work};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

/// How long a VM waits for a disk that is new to it. The last VM may have only just ended.
const NEW_DISK_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a VM waits for a disk that it has used before. If the guest was paused, the source of
/// its migration is never told of the migration, and keeps the lock until its QEMU ends.
const USED_DISK_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_PERIOD: Duration = Duration::from_millis(50);
const UNREACHABLE_RETRY_PERIOD: Duration = Duration::from_secs(1);
/// The longest that a session waits for the first try, or for a lock to be released.
pub const MAX_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Trying,
    Held,
    Refused,
}

/// The session's side of a lock.
pub struct Lock {
    bdev: Arc<Bdev>,
    pub state: State,
    /// The result of each try. It closes once the holder has released the lock and the bdev.
    results: Receiver<State>,
    holder: Option<HolderHandle>,
    /// Whether the VM has used the disk before. `None` once it is certain that it has not.
    pub was_used_before: Option<Arc<AtomicBool>>,
    /// Whether the disk was added to a running VM, which runs on without it until the lock is held.
    pub is_deferred: bool,
}

/// Whether nobody else can write to a bdev: its data is in our memory, or in files that are locked
/// for as long as they are open.
fn is_private(bdev: &Bdev) -> bool {
    bdev.stack().filter(|layer| layer.bases().is_empty()).all(|leaf| {
        let (capabilities, is_file) =
            (leaf.capabilities(), matches!(leaf.drive(), DriveId::Kernel(_)));
        !capabilities.is_shared && (is_file || capabilities.location != DataLocation::Persistent)
    })
}

impl Lock {
    /// Waits for the first try, but no longer than [`MAX_WAIT`].
    pub fn acquire(bdev: &Arc<Bdev>, context: &Arc<Context>) -> Self {
        if is_private(bdev) {
            return Self::settled(bdev, State::Held);
        }
        let (sender, results) = mpsc::channel();
        let was_used_before = Arc::new(AtomicBool::new(false));
        let holder = HolderHandle::start(Holder {
            lock: None,
            bdev: bdev.clone(),
            context: context.clone(),
            was_used_before: was_used_before.clone(),
            first_conflict: None,
            was_unreachable: false,
            results: sender,
        });
        blocking::expect_to_block();
        Self {
            bdev: bdev.clone(),
            state: results.recv_timeout(MAX_WAIT).unwrap_or(State::Trying),
            results,
            holder: Some(holder),
            was_used_before: Some(was_used_before),
            is_deferred: false,
        }
    }

    /// A lock that an earlier process was refused, and that is not tried again.
    pub fn refused(bdev: &Arc<Bdev>) -> Self {
        Self::settled(bdev, State::Refused)
    }

    fn settled(bdev: &Arc<Bdev>, state: State) -> Self {
        Self {
            bdev: bdev.clone(),
            state,
            results: mpsc::channel().1,
            holder: None,
            was_used_before: None,
            is_deferred: false,
        }
    }

    pub fn update(&mut self) {
        self.state = self.results.try_iter().last().unwrap_or(self.state);
    }

    pub fn is_for(&self, disk: &Disk) -> bool {
        Arc::ptr_eq(&self.bdev, disk.bdev())
    }

    /// Waits until the lock is released, or the holder has been silent for `timeout`. In that case
    /// it is released later.
    pub fn release(mut self, timeout: Duration) {
        self.holder = None;
        while self.results.recv_timeout(timeout).is_ok() {}
    }
}

/// Dropping it makes the holder release the lock, or stop trying for it.
struct HolderHandle {
    is_wanted: Arc<AtomicBool>,
    work: Work,
}

impl HolderHandle {
    fn start(holder: Holder) -> Self {
        let is_wanted = Arc::new(AtomicBool::new(true));
        let (mut holder, is_still_wanted) = (Some(holder), is_wanted.clone());
        let work = Work::new(move || {
            let wanted = holder.as_mut().filter(|_| is_still_wanted.load(Relaxed));
            wanted.and_then(Holder::step).unwrap_or_else(|| {
                holder = None;
                Rerun::No
            })
        });
        work.schedule_first();
        Self { is_wanted, work }
    }
}

impl Drop for HolderHandle {
    fn drop(&mut self) {
        self.is_wanted.store(false, Relaxed);
        self.work.schedule_first();
    }
}

/// Tries for the lock, and then keeps it.
struct Holder {
    lock: Option<WriterLock>,
    bdev: Arc<Bdev>,
    context: Arc<Context>,
    was_used_before: Arc<AtomicBool>,
    first_conflict: Option<Instant>,
    was_unreachable: bool,
    /// The last field, so that it closes after the lock and the bdev are released.
    results: Sender<State>,
}

impl Holder {
    /// Tries once, unless the lock is held. Returns `None` when there is nothing to keep or retry.
    fn step(&mut self) -> Option<Rerun> {
        if self.lock.is_some() {
            return Some(Rerun::No);
        }
        match self.bdev.backend().lock_writer(0..self.bdev.size_bytes()) {
            Ok(lock) => {
                self.lock = lock;
                self.publish(State::Held);
                // Storage that no other host can reach has no lock to keep.
                self.lock.is_some().then_some(Rerun::No)
            }
            Err(error) => {
                let delay = self.retry_delay(&error);
                self.publish(if delay.is_some() { State::Trying } else { State::Refused });
                delay.map(Rerun::After)
            }
        }
    }

    /// `None` if the refusal is final.
    fn retry_delay(&mut self, error: &bdev::Error) -> Option<Duration> {
        let name = self.bdev.name();
        if error.errno() != libc::EBUSY {
            if !std::mem::replace(&mut self.was_unreachable, true) {
                self.context.report(format!("the VM waits until {name} can be locked: {error}"));
            }
            return Some(UNREACHABLE_RETRY_PERIOD);
        }
        let timeout =
            if self.was_used_before.load(Relaxed) { USED_DISK_TIMEOUT } else { NEW_DISK_TIMEOUT };
        if self.first_conflict.get_or_insert_with(Instant::now).elapsed() < timeout {
            return Some(RETRY_PERIOD);
        }
        self.context.report(format!(
            "the VM is refused {name}, which has another writer: {error}; this VM must then be \
             stopped and started"
        ));
        None
    }

    fn publish(&self, state: State) {
        let _ = self.results.send(state);
        self.context.wakeup.signal();
    }
}
