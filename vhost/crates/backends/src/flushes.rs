//! Merges the flushes that one reactor has for a file, so that one sync serves all its disks.
//!
//! One sync runs at a time. It covers only the flushes that arrived before it began, and so every
//! write that had completed when they were sent. Later flushes share the next sync.

use crate::file::BackingFile;
use bdev::{Io, IoList, Status};
use reactor::{Ticks, Waker, clock};
use std::time::Duration;

/// The longest that a sync is put off for the sake of flushes that have yet to arrive.
const MAX_DELAY: Duration = Duration::from_millis(2);

struct Sync {
    /// The flushes that it covers, but for the one that is carried out.
    covered: IoList,
    count: usize,
    began: Ticks,
}

pub(crate) struct Flushes {
    sync: Option<Sync>,
    waiting: IoList,
    waiting_count: usize,
    /// The file's count of failed syncs when the oldest unanswered flush arrived.
    failed_syncs: u64,
    /// Guests that flush tend to write and flush again at once. If the next sync did not wait for
    /// them, they would settle into two groups that wait for each other's syncs. So it waits for as
    /// many flushes as there were during the last, but for no longer than that one took.
    expected_count: usize,
    delayed_until: Ticks,
    waker: Waker,
}

impl Flushes {
    /// `waker` is woken when a sync that was put off is due.
    pub fn new(waker: &Waker) -> Self {
        Self {
            sync: None,
            waiting: IoList::default(),
            waiting_count: 0,
            failed_syncs: 0,
            expected_count: 0,
            delayed_until: 0,
            waker: waker.clone(),
        }
    }

    pub fn add(&mut self, flush: Io, file: &BackingFile) {
        if self.sync.is_none() && self.waiting.is_empty() {
            self.failed_syncs = file.failed_syncs();
        }
        self.waiting.push(flush);
        self.waiting_count += 1;
    }

    /// Returns a flush to carry out for all that wait, if it is time for that.
    #[inline]
    pub fn begin_sync(&mut self, now: Ticks) -> Option<Io> {
        if self.waiting.is_empty() || self.sync.is_some() {
            return None;
        }
        if self.waiting_count < self.expected_count && now < self.delayed_until {
            self.waker.wake_at(self.delayed_until);
            return None;
        }
        let (flush, count) = (self.waiting.pop(), std::mem::take(&mut self.waiting_count));
        self.sync = Some(Sync { covered: self.waiting.drain(), count, began: now });
        flush
    }

    /// Completes the flush that was carried out, and those that it covers.
    pub fn end_sync(&mut self, flush: Io, file: &BackingFile, now: Ticks) {
        let Sync { mut covered, count, began } = self.sync.take().expect("it was begun");
        self.expected_count = count + self.waiting_count;
        self.delayed_until = now + now.saturating_sub(began).min(clock::ticks(MAX_DELAY));
        let mut status = flush.status();
        // The kernel reports lost writes to one sync only, which may have been another reactor's
        // or a durable write. The writes of any flush that waits here may be among them.
        if file.failed_syncs() != self.failed_syncs {
            covered.append(self.waiting.drain());
            (status, self.waiting_count) = (Status::Failed, 0);
        }
        covered.push(flush);
        covered.for_each(|io| io.complete(status));
    }
}

#[cfg(test)]
mod tests {
    use crate::file::{BackingFile, FileBackend, IoEngine, Options};
    use crate::kernel::{KernelInterface, KernelQueue};
    use crate::offload::Offload;
    use bdev::{Bdev, Channel, Command, Error, Io, IoList, IoPool, Route, Status};
    use reactor::{InlineReactor, Waker, clock};
    use serde_json::Value;
    use std::sync::{Arc, Mutex};
    use std::time::{Duration, Instant};

    /// A kernel whose syncs end when the test says so.
    #[derive(Default)]
    struct Script {
        syncs: usize,
        next_result: Option<i64>,
    }

    type Scripted = Arc<Mutex<Script>>;

    impl KernelInterface for (Scripted, IoList) {
        fn prepare(&mut self, io: Io) {
            self.0.lock().unwrap().syncs += 1;
            self.1.push(io);
        }

        fn drive(&mut self, mut finish: impl FnMut(Io, i64)) -> bool {
            if let Some(result) = self.0.lock().unwrap().next_result.take() {
                finish(self.1.pop().unwrap(), result);
            }
            false
        }
    }

    impl IoEngine for Scripted {
        const PRODUCT_NAME: &str = "scripted";

        fn open(&self, offload: &Offload) -> Result<Route, Error> {
            let (waker, kernel) = (Waker::new(), (self.clone(), IoList::default()));
            let queue = KernelQueue::new(kernel, offload.channel(&waker).unwrap(), &waker);
            Ok(Route::to(bdev::polled(waker, queue)))
        }

        fn config(&self, _: &BackingFile, _: &Bdev) -> (&'static str, Value) {
            unreachable!()
        }

        fn describe(&self, _: &BackingFile) -> Value {
            unreachable!()
        }
    }

    struct Rig {
        script: Scripted,
        channel: Channel,
        pool: IoPool,
        reactor: InlineReactor,
        bdev: Arc<Bdev>,
        _image: tempfile::NamedTempFile,
    }

    impl Rig {
        fn new() -> Self {
            let (image, script) = (tempfile::NamedTempFile::new().unwrap(), Scripted::default());
            image.as_file().set_len(1 << 20).unwrap();
            let (name, filename) = ("disk".into(), image.path().display().to_string());
            let options = Options { name, filename, ..Default::default() };
            let (file, spec) = BackingFile::open(options).unwrap();
            let bdev = Bdev::new(spec, FileBackend::new(file, script.clone())).unwrap();
            let reactor = InlineReactor::new(Duration::ZERO).unwrap();
            let channel = Channel::open(&bdev, false, &Waker::new()).unwrap();
            Self { script, channel, pool: IoPool::new(16).unwrap(), reactor, bdev, _image: image }
        }

        fn flush(&mut self, count: usize) {
            (0..count).for_each(|_| self.channel.push(self.pool.alloc(Command::FLUSH), 0));
            self.channel.submit();
            self.reactor.turn(&mut clock::now());
        }

        /// Returns the statuses of the flushes that the end of the next sync completes.
        fn end_sync(&mut self, result: i32) -> Vec<Status> {
            self.script.lock().unwrap().next_result = Some(result.into());
            let (mut statuses, deadline) = (Vec::new(), Instant::now() + Duration::from_secs(30));
            while statuses.is_empty() && Instant::now() < deadline {
                self.reactor.turn(&mut clock::now());
                self.channel.reap(0, |io| {
                    statuses.push(io.status());
                    self.pool.put(io);
                });
            }
            self.reactor.turn(&mut clock::now());
            statuses
        }

        fn syncs(&self) -> usize {
            self.script.lock().unwrap().syncs
        }
    }

    #[test]
    fn sync_covers_the_flushes_that_came_before_it_and_no_later_one() {
        let mut rig = Rig::new();
        [3, 1, 4].into_iter().for_each(|count| rig.flush(count));
        assert_eq!(rig.syncs(), 1);
        assert_eq!(rig.end_sync(0), [Status::Ok; 3]);
        assert_eq!(rig.end_sync(0), [Status::Ok; 5]);
        assert_eq!(rig.syncs(), 2);
    }

    #[test]
    fn failed_sync_fails_every_flush_that_waits_and_no_later_one() {
        let mut rig = Rig::new();
        [3, 2].into_iter().for_each(|count| rig.flush(count));
        assert_eq!(rig.end_sync(-libc::EIO), [Status::Failed; 5]);
        assert_eq!(rig.bdev.backend().cache_losses(), 1);
        rig.flush(1);
        assert_eq!(rig.end_sync(0), [Status::Ok]);
    }

    #[test]
    fn sync_that_is_redone_on_a_thread_completes_its_flushes_too() {
        let mut rig = Rig::new();
        [2, 1].into_iter().for_each(|count| rig.flush(count));
        assert_eq!(rig.end_sync(-libc::EINVAL), [Status::Ok; 2]);
        assert_eq!(rig.end_sync(0), [Status::Ok]);
    }
}
