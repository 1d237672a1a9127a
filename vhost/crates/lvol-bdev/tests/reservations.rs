//! When opening a store reserves its drive, and when it takes the reservation by force.

use bdev::{
    Backend, Bdev, Blocking, Capabilities, DataLocation, DataPath, Error, Registry, Route, Spec,
};
use dma::Buffer;
use lvol_bdev::{Options, Stores};
use reactor::{CpuSet, Reactors};
use serde_json::Value;
use std::sync::{Arc, Mutex};

/// Places in the owner's claim, from `docs/dev/formats.md`.
const OWNER_AT: u64 = 32 << 10;
const HOST_ID_AT: usize = 41;
const HOST_NAME_AT: usize = 57;
const CHECKSUM_AT: usize = 508;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Holder {
    Nobody,
    ThisConnection,
    AnotherConnection,
}

struct Drive {
    media: Arc<Bdev>,
    holder: Arc<Mutex<Holder>>,
}

impl Backend for Drive {
    fn product_name(&self) -> &'static str {
        "Drive"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            location: DataLocation::Persistent,
            data_path: DataPath::ZeroCopy,
            is_shared: false,
            unmap_granularity_bytes: 0,
        }
    }

    fn open(&self) -> Result<Route, Error> {
        self.media.route()
    }

    fn config(&self, _bdev: &Bdev) -> Option<(&'static str, Value)> {
        None
    }

    fn exclude_others(&self) -> Result<(), Error> {
        if *self.holder.lock().unwrap() == Holder::AnotherConnection {
            return Err(Error::os("reserved", std::io::Error::from_raw_os_error(libc::EBUSY)));
        }
        self.retake_reservation()
    }

    fn admit_others(&self) -> Result<(), Error> {
        *self.holder.lock().unwrap() = Holder::Nobody;
        Ok(())
    }

    fn retake_reservation(&self) -> Result<(), Error> {
        *self.holder.lock().unwrap() = Holder::ThisConnection;
        Ok(())
    }
}

fn same_boot(_claim: &mut [u8]) {}

fn earlier_boot(claim: &mut [u8]) {
    let boot_id_at = HOST_NAME_AT + 1 + usize::from(claim[HOST_NAME_AT]);
    claim[boot_id_at] ^= 1;
}

fn another_host(claim: &mut [u8]) {
    earlier_boot(claim);
    claim[HOST_ID_AT] ^= 1;
}

/// Opens a store whose claim `owner` has edited, and which was left open or closed. Returns whether
/// it opened, and who has the reservation then.
fn open(owner: fn(&mut [u8]), was_open: bool, holder: Holder) -> (bool, Holder) {
    let pool = Reactors::start(&CpuSet::single(CpuSet::allowed().first()), || ()).unwrap();
    let reactor = &pool.reactors()[0];
    let spec = |name: &str| Spec {
        name: name.into(),
        uuid: None,
        block_bytes: 512,
        size_blocks: 16 << 10,
        read_only: false,
    };
    let (media, shared) =
        (backends::malloc::create(spec("media")).unwrap(), Arc::new(Mutex::new(Holder::Nobody)));
    let drive = Bdev::new(spec("drive"), Drive { media, holder: shared.clone() }).unwrap();
    let stores = Stores::new(Arc::<Registry>::default(), reactor.clone());
    let mut device = Blocking::open(&drive, reactor).unwrap();
    let mut claim = Buffer::zeroed(512).unwrap();

    let options = Options { name: "pool".into(), ..Options::default() };
    let store = stores.create(&drive, options, false).unwrap();
    device.read(OWNER_AT, &mut claim).unwrap();
    stores.close(&store, false).unwrap();
    if !was_open {
        device.read(OWNER_AT, &mut claim).unwrap();
    }
    owner(&mut claim);
    let checksum = crc32c::crc32c(&claim[..CHECKSUM_AT]);
    claim[CHECKSUM_AT..].copy_from_slice(&checksum.to_le_bytes());
    device.write(OWNER_AT, &claim).unwrap();
    *shared.lock().unwrap() = holder;

    let opened = stores.open(&drive).is_ok();
    let holder = *shared.lock().unwrap();
    for store in stores.list() {
        stores.close(&store, false).unwrap();
        assert_eq!(*shared.lock().unwrap(), Holder::Nobody, "a closed store keeps its reservation");
    }
    (opened, holder)
}

#[test]
fn refused_host_does_not_reserve_the_owners_drive() {
    assert_eq!(open(another_host, true, Holder::Nobody), (false, Holder::Nobody));
    assert_eq!(open(another_host, false, Holder::Nobody), (true, Holder::ThisConnection));
}

#[test]
fn reservation_is_retaken_only_if_this_host_went_down_with_the_store_open() {
    let other = Holder::AnotherConnection;
    assert_eq!(open(earlier_boot, true, other), (true, Holder::ThisConnection));
    assert_eq!(open(earlier_boot, false, other), (false, other));
    assert_eq!(open(same_boot, true, other), (false, other));
    assert_eq!(open(another_host, true, other), (false, other));
}
