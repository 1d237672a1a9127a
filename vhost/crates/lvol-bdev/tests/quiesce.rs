//! A volume bypasses channels on its way to the store's device, and must still obey its quiesce.

use bdev::{Backend, Bdev, Blocking, Capabilities, Command, Error, Registry, Route, Spec};
use lvol_bdev::{Options, Stores};
use reactor::{CpuSet, Reactors};
use serde_json::Value;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

const SIZE_BYTES: u64 = 8 << 20;

/// Sends requests to one of its two bases, as a disk that is moving does.
struct Switch([Arc<Bdev>; 2], Arc<AtomicUsize>);

impl Backend for Switch {
    fn product_name(&self) -> &'static str {
        "switch"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::inherited(&self.0)
    }

    fn bases(&self) -> &[Arc<Bdev>] {
        &self.0
    }

    fn open(&self) -> Result<Route, Error> {
        self.0[self.1.load(SeqCst)].route()
    }

    fn config(&self, _bdev: &Bdev) -> Option<(&'static str, Value)> {
        None
    }
}

fn spec(name: &str) -> Spec {
    let size_blocks = SIZE_BYTES / 512;
    Spec { name: name.into(), uuid: None, block_bytes: 512, size_blocks, read_only: false }
}

#[test]
fn store_moves_to_another_device_while_a_volume_is_written() {
    let pool = Reactors::start(&CpuSet::single(CpuSet::allowed().first()), || ()).unwrap();
    let (reactors, reactor) = (pool.reactors(), &pool.reactors()[0]);
    let [old, new] = ["old", "new"].map(|name| backends::malloc::create(spec(name)).unwrap());
    let (registry, choice) = (Arc::<Registry>::default(), Arc::<AtomicUsize>::default());
    let device = Bdev::new(spec("device"), Switch([old.clone(), new.clone()], choice.clone()));
    let (device, stores) = (device.unwrap(), Stores::new(registry.clone(), reactor.clone()));
    let options = Options { name: "pool".into(), ..Options::default() };
    let store = stores.create(&device, options, false).unwrap();
    store.create_volume("disk", 1 << 20, true).unwrap();
    let mut volume = Blocking::open(&registry.get("pool/disk").unwrap(), reactor).unwrap();
    // After the first write and a flush, a write goes straight to the device.
    for _ in 0..2 {
        volume.write(0, &[1; 8192]).unwrap();
        volume.execute(Command::FLUSH).unwrap();
    }

    let quiesced = device.quiesce(reactors);
    thread::scope(|scope| {
        let writer = scope.spawn(|| volume.write(4096, &[2; 4096]).unwrap());
        thread::sleep(Duration::from_millis(30));
        let wrote_early = writer.is_finished();
        bdev::copy(&old, &new, 0..SIZE_BYTES, reactor).unwrap();
        choice.store(1, SeqCst);
        quiesced.swap_route();
        drop(quiesced);
        assert!(!wrote_early);
    });

    let erase = Command::new(bdev::Op::WriteZeroes, 0, SIZE_BYTES);
    Blocking::open(&old, reactor).unwrap().execute(erase).unwrap();
    let mut data = [0; 8192];
    volume.read(0, &mut data).unwrap();
    assert_eq!(data[..], [[1; 4096], [2; 4096]].concat());
    stores.volume("pool/disk").unwrap().snapshot("after").unwrap();
    drop(volume);
    stores.close(&store, false).unwrap();
    assert_eq!(stores.check(&device).unwrap().name, "pool");
}
