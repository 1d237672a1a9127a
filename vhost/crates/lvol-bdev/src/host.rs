//! Connects the pure `lvol` store to the daemon. It reaches its device through a reactor, and its
//! volumes' queues through the catalog.

use crate::catalog::{Catalog, MapSlot};
use crate::identity;
use crate::volume::Volume;
use bdev::{Blocking, Command, Job, Op, Status};
use dma::SegmentRef;
use lvol::{Error, Host, Info, Map, Process, Transfer, VolumeId};
use reactor::Handle;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use uuid::Uuid;

/// Up to this many volumes are drained one after the other. Beyond that it is quicker to wake all.
const MAX_SINGLE_DRAINS: usize = 4;

pub struct BdevHost {
    pub catalog: Arc<Catalog>,
    /// The catalog's slots, which a reactor reaches here without waiting for the catalog's lock.
    slots: BTreeMap<VolumeId, Arc<MapSlot>>,
    /// The volumes whose maps have been replaced since the last drain.
    replaced: BTreeSet<VolumeId>,
    device: Blocking,
    zeroes_are_cheap: bool,
    is_reachable_by_others: bool,
    reactor: Handle,
    /// Opened when a volume first copies from one.
    externals: HashMap<Uuid, Blocking>,
}

impl BdevHost {
    pub fn new(device: Blocking, reactor: &Handle) -> Self {
        let zeroes_are_cheap =
            !device.bdev().read_only() && device.bdev().backend().zeroes_are_cheap();
        let is_reachable_by_others = device.bdev().is_persistent()
            && device.bdev().stack().all(|layer| layer.backend_as::<Volume>().is_none());
        let (catalog, slots, replaced, externals) = Default::default();
        Self {
            catalog,
            slots,
            replaced,
            device,
            zeroes_are_cheap,
            is_reachable_by_others,
            reactor: reactor.clone(),
            externals,
        }
    }

    /// Lets go of the outside bdevs that no volume is a clone of any more.
    pub fn close_unneeded_externals(&mut self) {
        // Closing waits for a reactor, so it happens after the catalog's lock is released.
        self.externals.retain(|&uuid, _| self.catalog.lock().needs(uuid));
    }

    fn external(&mut self, uuid: Uuid) -> Option<&mut Blocking> {
        Some(match self.externals.entry(uuid) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(place) => {
                let bdev = self.catalog.lock().externals.get(&uuid)?.bdev().clone();
                place.insert(Blocking::open(&bdev, &self.reactor).ok()?)
            }
        })
    }
}

impl Host for BdevHost {
    type Payload = Vec<SegmentRef<'static>>;

    fn size_bytes(&self) -> u64 {
        self.device.bdev().size_bytes()
    }

    fn block_bytes(&self) -> u32 {
        self.device.bdev().block_bytes()
    }

    /// Other processes can reach neither our memory nor a volume of a store that we have open.
    fn is_reachable_by_others(&self) -> bool {
        self.is_reachable_by_others
    }

    fn is_read_only(&self) -> bool {
        self.device.bdev().read_only()
    }

    fn numa_node(&self) -> Option<u32> {
        self.device.bdev().numa_node()
    }

    fn zeroes_are_cheap(&self) -> bool {
        self.zeroes_are_cheap
    }

    fn has_volatile_cache(&self) -> bool {
        self.device.bdev().backend().has_volatile_cache()
    }

    fn run(&mut self, transfers: Vec<Transfer<'_, Self::Payload>>) -> Result<(), Status> {
        let has_flush = transfers.iter().any(|transfer| matches!(transfer, Transfer::Flush));
        let (mut jobs, mut outside) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        let bare = |op, offset, len| Job::NoData(Command::new(op, offset, len));
        for transfer in transfers {
            match transfer {
                Transfer::Read { offset, into } => jobs.push(Job::read(offset, into)),
                Transfer::ReadExternal { source, offset, into } => {
                    outside.entry(source).or_default().push(Job::read(offset, into));
                }
                Transfer::Write { offset, from } => jobs.push(Job::write(offset, from)),
                Transfer::WritePayload { offset, payload, skip, len } => {
                    let from = dma::window(payload, skip as usize, len as usize).collect();
                    jobs.push(Job::Write { offset_bytes: offset, from, durable: false });
                }
                Transfer::WriteZeroes { offset, len } => {
                    jobs.push(bare(Op::WriteZeroes, offset, len))
                }
                Transfer::Zero { offset, len } => jobs.push(bare(Op::UnmapZeroes, offset, len)),
                Transfer::Discard { offset, len } => jobs.push(bare(Op::Unmap, offset, len)),
                Transfer::Flush => jobs.push(bare(Op::Flush, 0, 0)),
            }
        }
        for (source, jobs) in outside {
            self.external(source).ok_or(Status::Failed)?.run(jobs)?;
        }
        self.device.run(jobs)?;
        // A device reports a lost cache once, and may have told a guest's flush in place of ours.
        // The loss is counted only when the guest's reactor sees that flush complete, and the store
        // reads the count next, so those flushes are waited for first.
        if has_flush && self.catalog.has_direct_syncs.swap(false, SeqCst) {
            self.catalog.sync_requests.drain();
        }
        Ok(())
    }

    fn publish(&mut self, id: VolumeId, volume: Option<(&Info, &Map)>) {
        match self.catalog.publish(id, volume) {
            Some(slot) => self.replaced.extend(self.slots.insert(id, slot).map(|_| id)),
            // A volume that is deleted has no I/O.
            None => _ = (self.slots.remove(&id), self.replaced.remove(&id)),
        }
    }

    fn update_map(&mut self, id: VolumeId, change: impl FnOnce() -> Map) {
        self.slots[&id].update(change);
        self.replaced.insert(id);
    }

    fn quiesce(&mut self) {
        let replaced = std::mem::take(&mut self.replaced);
        match replaced.len() {
            ..=MAX_SINGLE_DRAINS => replaced.iter().for_each(|id| self.slots[id].requests.drain()),
            _ => self.catalog.all_requests.drain(),
        }
    }

    fn publish_fault(&mut self, fault: Option<&Error>) {
        let name = {
            let mut tables = self.catalog.lock();
            tables.fault = fault.cloned();
            tables.name.clone()
        };
        match fault {
            Some(fault) => tracing::error!("lvol store {name:?} has failed: {fault}"),
            None => tracing::info!("lvol store {name:?} works again"),
        }
    }

    fn cache_losses(&self) -> u64 {
        self.device.bdev().backend().cache_losses()
    }

    fn room_bytes(&self) -> Option<u64> {
        self.device.bdev().backend().room_bytes()
    }

    fn reserve(&mut self, range_bytes: Range<u64>) -> Result<(), Status> {
        self.device.bdev().backend().reserve(range_bytes).map_err(|error| match error.errno() {
            libc::ENOSPC | libc::EDQUOT => Status::NoSpace,
            _ => Status::Failed,
        })
    }

    fn process(&self) -> Process {
        identity::this_process()
    }

    fn has_ended(&self, process: &Process) -> bool {
        identity::has_ended(process)
    }

    fn proof(&self, store: Uuid) -> Uuid {
        identity::proof(store)
    }

    fn now_ms(&self) -> u64 {
        // Unlike `Instant`, it counts the time for which the host was suspended.
        let now = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
        now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
    }

    fn sleep_ms(&mut self, duration_ms: u64) {
        std::thread::sleep(Duration::from_millis(duration_ms));
    }

    fn random(&mut self) -> u64 {
        // Each half has a few fixed bits, in places where the other has none.
        let (high, low) = Uuid::new_v4().as_u64_pair();
        high ^ low
    }
}
