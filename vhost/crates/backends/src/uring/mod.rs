//! A bdev on a file or block device, through io_uring.
//!
//! Only reactors leave requests in flight on a ring, so the kernel's io-wq workers belong to the
//! reactors, and their number does not depend on the number of files.

mod registered;
mod ring;

use crate::file::{BackingFile, FileBackend, FileError, IoEngine, Options};
use crate::kernel::KernelQueue;
use crate::offload::Offload;
use bdev::{Bdev, Error, Route};
use reactor::Waker;
use ring::{Ring, Rings};
use serde_json::{Value, json};
use std::sync::Arc;

/// Optional io_uring features that make requests cheaper. A request that cannot use one goes
/// without.
#[derive(Debug, Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Tuning {
    pub registered_files: bool,
    pub registered_buffers: bool,
    pub sqpoll: bool,
    pub iopoll: bool,
}

impl Tuning {
    pub const KEYS: [&str; 4] = ["registered_files", "registered_buffers", "sqpoll", "iopoll"];

    /// Adds the options that are set to an object.
    fn add_to(self, mut object: Value) -> Value {
        let all = json!(self);
        Self::KEYS
            .iter()
            .filter(|&&key| all[key] == true)
            .for_each(|&key| object[key] = true.into());
        object
    }
}

pub type Uring = FileBackend<Tuning>;

pub fn create(options: Options, tuning: Tuning) -> Result<Arc<Bdev>, Error> {
    let (file, spec) = BackingFile::open(options)?;
    // The options are tried here, so that a mistake shows now and not when a guest starts.
    if tuning.iopoll && !file.has_queue_attribute("io_poll") {
        return Err(FileError::NoPollQueues(file.filename.clone()).into());
    }
    Ring::new(&file, tuning)?.probe(&file, spec.block_bytes)?;
    Bdev::new(spec, Uring::new(file, tuning))
}

impl IoEngine for Tuning {
    const PRODUCT_NAME: &str = "URING bdev";

    fn open(&self, offload: &Offload) -> Result<Route, Error> {
        let waker = Waker::new();
        let channel = offload.channel(&waker).map_err(ring::setup_error)?;
        let rings = Rings::new(&channel, *self, &waker)?;
        let queue = KernelQueue::new(rings, channel, &waker);
        Ok(Route::to(bdev::polled(waker, queue)))
    }

    fn wants_exposed_memory(&self) -> bool {
        self.registered_buffers
    }

    fn config(&self, file: &BackingFile, bdev: &Bdev) -> (&'static str, Value) {
        let mut params = self.add_to(file.config(bdev));
        // SPDK has no such parameter, so it appears only when it matters.
        if file.read_only {
            params["readonly"] = true.into();
        }
        ("bdev_uring_create", params)
    }

    fn describe(&self, file: &BackingFile) -> Value {
        json!({"uring": self.add_to(json!({"filename": file.filename}))})
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use bdev::{Blocking, Command, Job};
    use dma::Buffer;
    use reactor::{CpuSet, Reactors};

    /// `create` refuses this where the drive cannot poll, but a drive may also stop being able to.
    #[test]
    fn polled_ring_serves_every_request_whether_or_not_the_drive_polls() {
        let image = tempfile::NamedTempFile::new_in("/var/tmp").unwrap();
        image.as_file().set_len(1 << 20).unwrap();
        let pool = Reactors::start(&CpuSet::single(CpuSet::allowed().first()), || ()).unwrap();
        for (byte, others) in [(1, false), (2, true)] {
            let (name, filename) = ("disk".into(), image.path().display().to_string());
            let (uuid, block_bytes) = (None, Some(4096));
            let options = Options { name, uuid, filename, block_bytes, ..Default::default() };
            let (file, spec) = BackingFile::open(options).unwrap();
            let tuning = Tuning {
                iopoll: true,
                sqpoll: others,
                registered_files: others,
                registered_buffers: others,
            };
            let bdev = Bdev::new(spec, Uring::new(file, tuning)).unwrap();
            let mut device = Blocking::open(&bdev, &pool.reactors()[0]).unwrap();

            let mut data = Buffer::zeroed(4096).unwrap();
            data.expose().unwrap();
            data.fill(byte);
            let write = |block: u64| {
                let from = vec![data[..].into()];
                Job::Write { offset_bytes: block * 4096, from, durable: block < 2 }
            };
            device.run((0..64).map(write).collect()).unwrap();
            device.execute(Command::FLUSH).unwrap();
            let mut read = Buffer::zeroed(65 * 4096).unwrap();
            read.expose().unwrap();
            device.read(0, &mut read).unwrap();
            assert!(read[..] == [vec![byte; 64 * 4096], vec![0; 4096]].concat());
        }
    }
}
