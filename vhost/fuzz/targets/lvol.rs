//! Damages the metadata of a real store, with the checksums made good, and opens and uses it.
//!
//! No map may lead outside the device, and a store that passes the check must still add up after
//! any changes.

#![no_main]

use bdev::{Command, Op, Status};
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use lvol::{
    Error, Host, Info, Map, Options, Place, Process, Request, Store, Transfer, Unshare, VolumeId,
};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock};
use uuid::Uuid;

const PAGE: usize = 4096;
const CLUSTER_BYTES: u64 = 16 << 10;
const DEVICE_BYTES: u64 = 2 << 20;
/// Where a log page has the length of its records, and where they start.
const LENGTH_AT: usize = 16;
const RECORDS_AT: usize = 19;

/// It keeps whole pages of metadata. Volumes' data reads as zeroes.
#[derive(Clone, Default)]
struct Device {
    pages: BTreeMap<u64, Arc<[u8; PAGE]>>,
    volumes: BTreeMap<VolumeId, (Info, Map)>,
    draws: u64,
}

fn is_sealed(page: &[u8]) -> bool {
    page[PAGE - 4..] == crc32c::crc32c(&page[..PAGE - 4]).to_le_bytes()
}

fn is_metadata(page: &[u8]) -> bool {
    is_sealed(page) || page.starts_with(b"PENSOWNR")
}

impl Host for Device {
    type Payload = ();

    fn size_bytes(&self) -> u64 {
        DEVICE_BYTES
    }

    fn block_bytes(&self) -> u32 {
        512
    }

    fn is_reachable_by_others(&self) -> bool {
        true
    }

    fn is_read_only(&self) -> bool {
        false
    }

    fn zeroes_are_cheap(&self) -> bool {
        true
    }

    fn has_volatile_cache(&self) -> bool {
        true
    }

    fn run(&mut self, transfers: Vec<Transfer<'_, ()>>) -> std::result::Result<(), Status> {
        for transfer in transfers {
            let (offset, len) = match transfer {
                Transfer::Read { offset, into } => {
                    into.fill(0);
                    for (at, page) in self.pages.range(offset..offset + into.len() as u64) {
                        let part = &mut into[(at - offset) as usize..];
                        let len = part.len().min(PAGE);
                        part[..len].copy_from_slice(&page[..len]);
                    }
                    (offset, into.len() as u64)
                }
                Transfer::Write { offset, from } => {
                    let pages = from.as_chunks().0.iter().zip((offset..).step_by(PAGE));
                    let kept = pages.filter(|(page, _)| is_metadata(*page));
                    self.pages.extend(kept.map(|(page, at)| (at, Arc::new(*page))));
                    (offset, from.len() as u64)
                }
                Transfer::WritePayload { offset, len, .. }
                | Transfer::WriteZeroes { offset, len }
                | Transfer::Zero { offset, len }
                | Transfer::Discard { offset, len } => (offset, len),
                Transfer::ReadExternal { .. } | Transfer::Flush => continue,
            };
            assert!(offset + len <= DEVICE_BYTES, "{len} bytes at {offset}");
        }
        Ok(())
    }

    fn publish(&mut self, id: VolumeId, volume: Option<(&Info, &Map)>) {
        self.volumes.remove(&id);
        self.volumes.extend(volume.map(|(info, map)| (id, (info.clone(), map.clone()))));
    }

    fn update_map(&mut self, id: VolumeId, change: impl FnOnce() -> Map) {
        self.volumes.get_mut(&id).expect("it is published").1 = change();
    }

    fn quiesce(&mut self) {}

    fn publish_fault(&mut self, _fault: Option<&Error>) {}

    fn cache_losses(&self) -> u64 {
        0
    }

    /// It is sparse, so that the log has reservations.
    fn room_bytes(&self) -> Option<u64> {
        Some(DEVICE_BYTES)
    }

    fn reserve(&mut self, range: Range<u64>) -> std::result::Result<(), Status> {
        assert!(range.end <= DEVICE_BYTES, "{range:?}");
        Ok(())
    }

    fn process(&self) -> Process {
        Process::default()
    }

    fn has_ended(&self, _process: &Process) -> bool {
        true
    }

    fn proof(&self, store: Uuid) -> Uuid {
        store
    }

    fn now_ms(&self) -> u64 {
        0
    }

    fn sleep_ms(&mut self, _duration_ms: u64) {}

    fn random(&mut self) -> u64 {
        self.draws += 1;
        self.draws.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }
}

fn send(store: &mut Store<Device>, volume: VolumeId, op: Op, offset: u64, len: u64) {
    store.serve(&[Request { volume, command: Command::new(op, offset, len), payload: &() }]);
}

/// A checkpoint and then commits, with each kind of record among them.
static HEALTHY: LazyLock<Device> = LazyLock::new(|| {
    let (name, cluster_bytes) = ("store".into(), CLUSTER_BYTES);
    let options = Options { name, cluster_bytes, metadata_percent: 25, ..Options::default() };
    let mut store = Store::create(Device::default(), options).unwrap();
    let thin = store.create_volume("thin", 16 << 20, true, None).unwrap();
    let thick = store.create_volume("thick", 4 * CLUSTER_BYTES, false, None).unwrap();
    send(&mut store, thin, Op::Write, 0, 3 * CLUSTER_BYTES);
    send(&mut store, thick, Op::Write, 512, 512);
    let snapshot = store.snapshot(thin, "snapshot").unwrap();
    send(&mut store, thin, Op::Write, 4096, 4096);
    store.grow().unwrap();
    let clone = store.clone_volume(snapshot, "clone").unwrap();
    send(&mut store, clone, Op::Write, CLUSTER_BYTES, 1024);
    let spare = store.create_volume("spare", CLUSTER_BYTES, true, None).unwrap();
    store.delete(&[spare]).unwrap();
    store.close().unwrap();
    Device { volumes: BTreeMap::new(), ..store.host().clone() }
});

/// Changes a page and its mirror alike, or only the one.
fn damage(device: &mut Device, input: &mut Unstructured<'_>) -> Result<()> {
    let index = input.choose_index(device.pages.len())?;
    let (&place, old) = device.pages.iter().nth(index).expect("it is in range");
    let (old, mut page) = (old.clone(), **old);
    let used_bytes = page[..PAGE - 4].iter().rposition(|&byte| byte != 0).unwrap_or(0) + 16;
    let len = input.int_in_range(1..=40)?;
    let bytes = input.bytes(len)?;
    let mut at = input.int_in_range(0..=used_bytes)?;
    if input.ratio(1, 4)? {
        // Further records.
        let length = usize::from(u16::from_le_bytes([page[LENGTH_AT], page[LENGTH_AT + 1]]));
        page[LENGTH_AT..][..2].copy_from_slice(&((length + len) as u16).to_le_bytes());
        at = RECORDS_AT + length;
    }
    page[at.min(PAGE - 4 - len)..][..len].copy_from_slice(bytes);
    let checksum = crc32c::crc32c(&page[..PAGE - 4]);
    page[PAGE - 4..].copy_from_slice(&checksum.to_le_bytes());
    let only_one = input.ratio(1, 8)?;
    for (&at, other) in &mut device.pages {
        if at == place || !only_one && *other == old {
            *other = Arc::new(page);
        }
    }
    Ok(())
}

fn operate(store: &mut Store<Device>, input: &mut Unstructured<'_>) -> Result<()> {
    let cluster_bytes = store.geometry().cluster_bytes();
    let block_bytes = u64::from(store.geometry().block_bytes());
    let volumes: Vec<_> = store.host().volumes.clone().into_iter().collect();
    let (id, (info, map)) = input.choose(&volumes)?.clone();
    let size_bytes = (u64::from(info.size_clusters) * cluster_bytes).min(32 << 20);
    for (place, _, len) in map.extents(0, size_bytes) {
        if let Place::Device { offset, .. } = place {
            assert!(offset > 0 && offset + len <= DEVICE_BYTES, "{len} bytes at {offset}");
        }
    }
    let name = format!("new{}", volumes.len());
    // Any of these may be refused.
    match input.int_in_range(0..=9)? {
        0 => drop(store.snapshot(id, &name)),
        1 => drop(store.clone_volume(id, &name)),
        2 => drop(store.delete(&[id])),
        3 => drop(store.resize(id, input.int_in_range(1..=8)? * cluster_bytes)),
        4 => drop(store.roll_back(id, input.choose(&volumes)?.0)),
        5 => {
            drop(store.unshare(id, *input.choose(&[Unshare::Inflate, Unshare::DecoupleParent])?, 0))
        }
        6 => drop(store.grow()),
        7 => drop(store.create_volume(&name, cluster_bytes, input.arbitrary()?, None)),
        _ => {
            let op = *input.choose(&[Op::Write, Op::Unmap, Op::WriteZeroes, Op::UnmapZeroes])?;
            let offset = input.int_in_range(0..=200)? * block_bytes;
            let len = input.int_in_range(1..=100)? * block_bytes;
            if offset + len <= size_bytes {
                send(store, id, op, offset, len);
            }
        }
    }
    Ok(())
}

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let mut device = HEALTHY.clone();
    for _ in 0..input.int_in_range(1..=4)? {
        damage(&mut device, input)?;
    }
    let Ok((mut store, _)) = Store::open(device) else { return Ok(()) };
    let was_sound = store.recount().is_ok();
    for _ in 0..8 {
        if input.is_empty() || operate(&mut store, input).is_err() {
            break;
        }
    }
    let _ = store.do_background_work();
    if was_sound && store.close().is_ok() {
        store.recount().unwrap();
        Store::check(store.host().clone()).unwrap();
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = run(&mut Unstructured::new(bytes));
});
