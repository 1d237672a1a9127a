//! What the aio and uring bdevs share: reads, writes and flushes go to the kernel in batches,
//! straight from guest memory, and all else is offloaded to the blocking thread pool.

use crate::flushes::Flushes;
use crate::offload::OffloadChannel;
use bdev::{Engine, Io, IoList, Op, Status};
use reactor::{Poll, Poller, Ticks, Waker};
use std::time::Duration;

/// How many requests one reactor has in the kernel for one file. The rest wait in a list.
pub(crate) const DEPTH: usize = 512;

/// While there are writes, the file is checked this often for deletion and truncation.
const CHECK_PERIOD: Duration = Duration::from_micros(100);

/// An asynchronous kernel interface, bound to one file.
pub(crate) trait KernelInterface: 'static {
    /// Called at the start of each poll.
    fn begin(&mut self) {}

    /// Whether it takes another request now. If not, a completion is still to come.
    fn has_room(&self) -> bool {
        true
    }

    /// Whether it can be used at all. While it cannot, every request is offloaded.
    fn is_available(&mut self, _now: Ticks) -> bool {
        true
    }

    /// Prepares a read, write or flush. Fewer than `DEPTH` are prepared or in the kernel.
    fn prepare(&mut self, io: Io);

    /// Sees to it that what is prepared is submitted, and passes on what has finished with its byte
    /// count or negated errno. Returns false if the poller must not sleep, because no event would
    /// wake it.
    fn drive(&mut self, finish: impl FnMut(Io, i64)) -> bool;
}

pub(crate) struct KernelQueue<I> {
    interface: I,
    in_kernel: usize,
    may_sleep: bool,
    waiting: IoList,
    flushes: Flushes,
    offload: OffloadChannel,
    /// Until then, writes go to the kernel without another check of the file.
    checked_until: Ticks,
}

impl<I> KernelQueue<I> {
    pub fn new(interface: I, offload: OffloadChannel, waker: &Waker) -> Self {
        let (waiting, flushes, checked_until) = (IoList::default(), Flushes::new(waker), 0);
        Self { interface, in_kernel: 0, may_sleep: true, waiting, flushes, offload, checked_until }
    }

    /// Completes a request, and if it is a flush, those that were merged with it.
    fn complete(&mut self, io: Io, now: Ticks) {
        match (io.op(), io.status()) {
            (Op::Flush, _) => self.flushes.end_sync(io, self.offload.file(), now),
            (_, status) => io.complete(status),
        }
    }

    #[cold]
    fn check_file(&mut self, now: Ticks) -> bool {
        let is_intact = self.offload.file().damage().is_none();
        if is_intact {
            self.checked_until = now + reactor::clock::ticks(CHECK_PERIOD);
        }
        is_intact
    }
}

/// Whether a request that came back short or failed may be done again. The kernel reports a lost
/// write to one sync only, so repeating a sync that reached the device could hide the loss.
fn may_retry(io: &Io, result: i64) -> bool {
    let syncs = io.op() == Op::Flush || io.durable();
    match -result as i32 {
        ..=0 | libc::EAGAIN | libc::EINTR | libc::EINVAL => true,
        libc::ENOSPC | libc::EDQUOT | libc::EOPNOTSUPP => io.op() != Op::Flush,
        _ => !syncs,
    }
}

impl<I: KernelInterface> KernelQueue<I> {
    #[inline]
    fn has_room(&self) -> bool {
        self.in_kernel < DEPTH && self.interface.has_room()
    }

    /// Prepares a request for the kernel, or offloads it.
    #[inline]
    fn start(&mut self, io: Io, now: Ticks) {
        let can_submit = match io.op() {
            Op::Read => true,
            Op::Write | Op::Flush => now < self.checked_until || self.check_file(now),
            _ => false,
        };
        if can_submit && self.offload.file().is_aligned(&io) && self.interface.is_available(now) {
            self.in_kernel += 1;
            self.interface.prepare(io);
        } else {
            self.offload.send(io);
        }
    }

    /// Returns whether a sync was due.
    #[inline]
    fn start_sync(&mut self, now: Ticks) -> bool {
        let flush = self.has_room().then(|| self.flushes.begin_sync(now)).flatten();
        flush.map(|flush| self.start(flush, now)).is_some()
    }
}

impl<I: KernelInterface> Engine for KernelQueue<I> {
    fn accept(&mut self, batch: IoList) -> bool {
        self.waiting.append(batch);
        true
    }
}

impl<I: KernelInterface> Poller for KernelQueue<I> {
    fn poll(&mut self, now: Ticks) -> Poll {
        self.interface.begin();
        let offloaded = self.offload.reap();
        let mut worked = !offloaded.is_empty();
        offloaded.for_each(|io| self.complete(io, now));
        // A sync that found no room in the last poll goes first.
        worked |= self.start_sync(now);
        while self.has_room()
            && let Some(io) = self.waiting.pop()
        {
            worked = true;
            match io.op() {
                Op::Flush => self.flushes.add(io, self.offload.file()),
                _ => self.start(io, now),
            }
        }
        worked |= self.start_sync(now);
        if self.in_kernel > 0 {
            let (mut done, mut has_synced) = (IoList::default(), false);
            self.may_sleep = self.interface.drive(|mut io, result| {
                worked = true;
                self.in_kernel -= 1;
                if result == io.len_bytes() as i64 {
                    has_synced |= io.op() == Op::Flush;
                    return done.push(io);
                }
                if !may_retry(&io, result) {
                    self.offload.file().note_failed_sync();
                    io.set_status(Status::Failed);
                }
                self.offload.send(io);
            });
            // Checked after completion, since the file may have been truncated while these ran.
            if !done.is_empty() && self.offload.file().is_truncated() {
                done.for_each(|io| self.offload.send(io));
            } else if has_synced {
                done.for_each(|io| self.complete(io, now));
            } else {
                done.complete_all();
            }
        }
        Poll::busy_if(worked)
    }

    fn sleep(&mut self) -> bool {
        self.may_sleep
    }
}
