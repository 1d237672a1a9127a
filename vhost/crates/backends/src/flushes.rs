//! Merges the flushes that one reactor has for a file, so that one sync serves all its disks.
//!
//! One sync runs at a time. It covers only the flushes that arrived before it began, and so every
//! write that had completed when they were sent. Later flushes share the next sync.

use crate::file::BackingFile;
use bdev::{Io, IoList, Op, Status};

#[derive(Default, PartialEq)]
enum Sync {
    #[default]
    None,
    /// It began in this poll, so after the arrival of every request that this poll takes.
    Open,
    Closed,
}

#[derive(Default)]
pub(crate) struct Flushes {
    sync: Sync,
    /// The file's count of failed syncs when this one began.
    failed_syncs: u64,
    covered: IoList,
    uncovered: IoList,
}

impl Flushes {
    /// Returns a request that must be carried out: any but a flush, or the flush that is to be the
    /// next sync.
    #[inline]
    pub fn merge(&mut self, io: Io, file: &BackingFile) -> Option<Io> {
        match self.sync {
            _ if io.op() != Op::Flush => return Some(io),
            Sync::None => {
                (self.sync, self.failed_syncs) = (Sync::Open, file.failed_syncs());
                return Some(io);
            }
            Sync::Open => self.covered.push(io),
            Sync::Closed => self.uncovered.push(io),
        }
        None
    }

    /// Call it before any more requests can arrive.
    #[inline]
    pub fn close_sync(&mut self) {
        if self.sync == Sync::Open {
            self.sync = Sync::Closed;
        }
    }

    /// Completes the sync and the flushes that it covered. Returns those that must be merged again.
    pub fn end_sync(&mut self, sync: Io, file: &BackingFile) -> IoList {
        self.sync = Sync::None;
        // The kernel reports lost writes to one sync only, which may have been another reactor's
        // or a durable write. The writes of any flush that waits here may be among them.
        let has_lost = file.failed_syncs() != self.failed_syncs;
        let status = if has_lost { Status::Failed } else { sync.status() };
        if has_lost {
            self.covered.append(self.uncovered.drain());
        }
        sync.complete(status);
        self.covered.drain().for_each(|io| io.complete(status));
        self.uncovered.drain()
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
            let queue = KernelQueue::new(kernel, offload.channel(&waker).unwrap());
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

        /// Returns the statuses of the flushes that the end of the sync completes.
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
