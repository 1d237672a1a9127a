//! A disk in memory whose requests a test can watch, stall and fail, for this crate's unit tests.

use crate::{
    Backend, Bdev, Capabilities, DataLocation, DataPath, Error, IoList, Op, Queue, Route, Spec,
    Status,
};
use serde_json::Value;
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

pub const BLOCK: u64 = 512;

#[derive(Default)]
pub struct TestDisk {
    pub data: Mutex<Vec<u8>>,
    /// The operation and first block of each request that has reached the disk.
    pub log: Mutex<Vec<(Op, u64)>>,
    /// While it is set, requests stay in flight until [`complete_stalled`] is called.
    pub stalls: AtomicBool,
    pub fails: AtomicBool,
}

thread_local! {
    static STALLED: RefCell<IoList> = RefCell::default();
}

/// Completes the calling reactor's stalled requests.
pub fn complete_stalled() {
    STALLED.take().complete_all();
}

pub fn spec(name: &str, size_blocks: u64) -> Spec {
    Spec { name: name.into(), uuid: None, block_bytes: BLOCK as u32, size_blocks, read_only: false }
}

impl TestDisk {
    pub fn create(name: &str, size_blocks: u64) -> (Arc<Bdev>, Arc<Self>) {
        let data = Mutex::new(vec![0; (size_blocks * BLOCK) as usize]);
        let disk = Arc::new(Self { data, ..Self::default() });
        (Bdev::new(spec(name, size_blocks), disk.clone()).unwrap(), disk)
    }

    pub fn log(&self) -> Vec<(Op, u64)> {
        self.log.lock().unwrap().clone()
    }
}

impl Backend for Arc<TestDisk> {
    fn product_name(&self) -> &'static str {
        "test"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            location: DataLocation::Memory,
            data_path: DataPath::ZeroCopy,
            is_shared: false,
            unmap_granularity_bytes: 0,
        }
    }

    fn open(&self) -> Result<Route, Error> {
        Ok(Route::to(Rc::new(self.clone())))
    }

    fn config(&self, _bdev: &Bdev) -> Option<(&'static str, Value)> {
        None
    }
}

impl Queue for Arc<TestDisk> {
    fn submit(&self, batch: IoList) {
        for io in batch {
            self.log.lock().unwrap().push((io.op(), io.offset_bytes() / BLOCK));
            if self.fails.load(SeqCst) {
                io.complete(Status::Failed);
                continue;
            }
            let mut data = self.data.lock().unwrap();
            let range = &mut data[io.offset_bytes() as usize..][..io.len_bytes() as usize];
            match io.op() {
                Op::Read => _ = dma::copy_in(io.data_mut(), 0, range),
                Op::Write => _ = dma::copy_out(io.data(), 0, range),
                _ => range.fill(0),
            }
            if self.stalls.load(SeqCst) {
                STALLED.with_borrow_mut(|stalled| stalled.push(io));
            } else {
                io.complete(Status::Ok);
            }
        }
    }
}

/// Two reactors, or one on a machine with one core.
pub fn start_reactors() -> reactor::Reactors {
    let cores: Vec<_> = reactor::CpuSet::allowed().iter().take(2).collect();
    reactor::Reactors::start(&format!("{cores:?}").replace(' ', "").parse().unwrap(), || ())
        .unwrap()
}
