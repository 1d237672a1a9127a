//! Everything outside the store: the device, its faults, and reactors that use published maps. The
//! reactors' I/O stays in flight while the store works, and may reach the device at any moment.

use crate::disk::{BLOCK, Disk, SECTOR};
use crate::model::{Model, Tag, external_tag, sector_of, tag_of};
use bdev::Status;
use lvol::{Error, Host, Info, Map, Place, Process, Transfer, VolumeId};
use std::cell::{RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use uuid::Uuid;

/// One sector's I/O, translated and not yet at the device.
pub struct InFlight {
    pub volume: String,
    pub sector: usize,
    pub offset: u64,
    /// `None` for a read.
    pub writes: Option<Tag>,
    /// The values that a read may return: what the sector could hold at the start, and each later
    /// write.
    pub seen: Vec<Tag>,
    pub raced: bool,
}

pub type Published = BTreeMap<VolumeId, (Info, Map)>;

pub struct World {
    pub rng: fastrand::Rng,
    pub disk: Disk,
    pub zeroes_are_cheap: bool,
    /// Without a cache, a write that succeeds is durable. One that fails still is not.
    pub has_cache: bool,
    pub errors_in_1000: u32,
    /// The process dies when this reaches zero.
    pub transfers_left: u32,
    /// Whether failed flushes, and resets at any moment, lose the device's cache.
    pub loses_cache: bool,
    pub cache_losses: u64,
    pub now_ms: u64,
    /// The process whose guests the model describes. Earlier processes on its host have ended.
    pub process: Process,
    pub published: Published,
    /// The volumes whose maps have been published since the last quiesce.
    pub replaced: BTreeSet<VolumeId>,
    pub in_flight: Vec<InFlight>,
    pub model: Model,
}

impl World {
    pub fn is_dead(&self) -> bool {
        self.transfers_left == 0
    }

    pub fn find(&self, name: &str) -> (VolumeId, Map) {
        let (&id, (_, map)) =
            self.published.iter().find(|(_, (info, _))| info.name == name).unwrap();
        (id, map.clone())
    }

    fn tag_at(&self, offset: u64) -> Tag {
        let mut sector = [0; SECTOR as usize];
        self.disk.read(offset, &mut sector);
        tag_of(&sector)
    }

    /// Reads through a map as a reactor does, and checks that the fast and the full lookup agree.
    pub fn read(&self, map: &Map, offset: u64, len: u64) -> Vec<Tag> {
        let mut tags = Vec::new();
        let in_one_piece = map.extent(offset, len).1 == len;
        assert!(in_one_piece || map.locator()(offset, len, false).is_none());
        for (place, at, len) in map.extents(offset, len) {
            for (write, located) in
                [false, true].map(|write| (write, map.locator()(at, len, write)))
            {
                let agrees = |found| matches!(place, Place::Device { offset, writable } if offset == found && (writable || !write));
                assert!(located.is_none_or(agrees));
            }
            tags.extend((0..len).step_by(SECTOR as usize).map(|step| match place {
                Place::Device { offset, .. } => self.tag_at(offset + step),
                Place::External => external_tag(at + step),
                Place::Zeroes => 0,
            }));
        }
        tags
    }

    /// Lets the I/O for which `lands` is true reach the device.
    pub fn land(&mut self, mut lands: impl FnMut(&mut fastrand::Rng, &InFlight) -> bool) {
        let rng = &mut self.rng;
        for io in self.in_flight.extract_if(.., |io| lands(rng, io)).collect::<Vec<_>>() {
            let Some(tag) = io.writes else {
                let tag = self.tag_at(io.offset);
                assert!(io.seen.contains(&tag), "a slow read of {} got {tag:#x}", io.volume);
                continue;
            };
            assert!(self.disk.is_allocated(io.offset), "a write in place could run out of space");
            self.disk.write(io.offset, &sector_of(tag), || true);
            if !self.has_cache {
                self.disk.flush_range(io.offset, SECTOR);
            }
            if !io.raced {
                self.model.get_mut(&io.volume).unwrap().sectors[io.sector].now = vec![tag];
            }
        }
    }

    pub fn lose_cache(&mut self) {
        self.disk.lose_cache(&mut self.rng);
        self.cache_losses += 1;
        self.model.values_mut().for_each(|volume| volume.lose_cache());
        for io in &mut self.in_flight {
            // A volume that is being renamed or deleted has no I/O in flight.
            io.seen.extend(&self.model[&io.volume].sectors[io.sector].now);
        }
    }

    /// Carries out one transfer. One that fails, or that the process dies in, may land in part.
    pub fn transfer(&mut self, transfer: Transfer<'_, Vec<u8>>) -> Result<(), Status> {
        if self.is_dead() {
            return Err(Status::Failed);
        }
        self.land(|rng, _| rng.u8(..20) == 0);
        self.transfers_left -= 1;
        let loses_cache = self.loses_cache && self.has_cache;
        if loses_cache && self.rng.u8(..60) == 0 {
            self.lose_cache();
        }
        let has_room = match transfer {
            Transfer::Write { offset, from } => self.disk.allocate(offset, from.len() as u64),
            Transfer::WritePayload { offset, len, .. } | Transfer::WriteZeroes { offset, len } => {
                self.disk.allocate(offset, len)
            }
            Transfer::Zero { offset, len } | Transfer::Discard { offset, len } => {
                self.disk.deallocate(offset, len);
                true
            }
            _ => true,
        };
        if !has_room {
            return Err(Status::NoSpace);
        }
        let fails = self.is_dead() || self.rng.u32(..1000) < self.errors_in_1000;
        let changed = match transfer {
            Transfer::Write { offset, from } => Some((offset, from.len() as u64)),
            Transfer::WritePayload { offset, len, .. }
            | Transfer::WriteZeroes { offset, len }
            | Transfer::Zero { offset, len } => Some((offset, len)),
            _ => None,
        };
        let percent_landing = if fails { [0, 50, 100][self.rng.usize(..3)] } else { 100 };
        let mut lands = || self.rng.u8(..100) < percent_landing;
        match transfer {
            Transfer::Read { into, .. } | Transfer::ReadExternal { into, .. } if fails => {
                into.fill(0xbd)
            }
            Transfer::Read { offset, into } => self.disk.read(offset, into),
            Transfer::ReadExternal { offset, into, .. } => {
                for (part, at) in
                    into.chunks_mut(SECTOR as usize).zip((offset..).step_by(SECTOR as usize))
                {
                    part.copy_from_slice(&sector_of(external_tag(at)));
                }
            }
            Transfer::Write { offset, from } => self.disk.write(offset, from, lands),
            Transfer::WritePayload { offset, payload, skip, len } => {
                self.disk.write(offset, &payload[skip as usize..][..len as usize], lands);
            }
            Transfer::Zero { offset, len } | Transfer::WriteZeroes { offset, len } => {
                self.disk.zero(offset, len, lands)
            }
            Transfer::Discard { offset, len } => {
                self.disk.write(offset, &vec![0xdd; len as usize], lands)
            }
            Transfer::Flush if fails && loses_cache => self.lose_cache(),
            Transfer::Flush if lands() => self.disk.flush(),
            Transfer::Flush => {}
        }
        if let Some((offset, len)) = changed.filter(|_| !fails && !self.has_cache) {
            self.disk.flush_range(offset, len);
        }
        if fails { Err(Status::Failed) } else { Ok(()) }
    }
}

/// What one process has published and written.
#[derive(Default)]
pub struct Account {
    /// Only while it is not [`World::process`].
    pub published: Published,
    pub fault: Option<Error>,
    /// How many transfers it has made that change the device.
    pub writes: u64,
}

/// Called before each batch of a host's transfers.
pub type Interruption = Box<dyn FnMut()>;

/// One process's view of the world.
#[derive(Clone)]
pub struct SimHost {
    pub world: Rc<RefCell<World>>,
    pub process: Process,
    pub own: Rc<RefCell<Account>>,
    pub interruption: Rc<RefCell<Option<Interruption>>>,
}

impl SimHost {
    pub fn new(world: &Rc<RefCell<World>>, process: Process) -> Self {
        Self { world: world.clone(), process, own: Rc::default(), interruption: Rc::default() }
    }

    fn published(&self) -> RefMut<'_, Published> {
        let is_current = self.world.borrow().process == self.process;
        match is_current {
            true => RefMut::map(self.world.borrow_mut(), |world| &mut world.published),
            false => RefMut::map(self.own.borrow_mut(), |own| &mut own.published),
        }
    }
}

impl Host for SimHost {
    type Payload = Vec<u8>;

    fn size_bytes(&self) -> u64 {
        self.world.borrow().disk.size_bytes
    }

    fn block_bytes(&self) -> u32 {
        SECTOR as u32
    }

    fn is_reachable_by_others(&self) -> bool {
        true
    }

    fn is_read_only(&self) -> bool {
        false
    }

    fn zeroes_are_cheap(&self) -> bool {
        self.world.borrow().zeroes_are_cheap
    }

    fn has_volatile_cache(&self) -> bool {
        self.world.borrow().has_cache
    }

    fn run(&mut self, mut transfers: Vec<Transfer<'_, Vec<u8>>>) -> Result<(), Status> {
        self.interruption.borrow_mut().iter_mut().for_each(|interruption| interruption());
        let writes =
            transfers.iter().filter(|it| !matches!(it, Transfer::Read { .. } | Transfer::Flush));
        self.own.borrow_mut().writes += writes.count() as u64;
        let mut world = self.world.borrow_mut();
        world.rng.shuffle(&mut transfers);
        let results: Vec<_> =
            transfers.into_iter().map(|transfer| world.transfer(transfer)).collect();
        results.into_iter().collect()
    }

    fn publish(&mut self, id: VolumeId, volume: Option<(&Info, &Map)>) {
        self.world.borrow_mut().replaced.insert(id);
        match volume {
            Some((info, map)) => self.published().insert(id, (info.clone(), map.clone())),
            None => self.published().remove(&id),
        };
    }

    fn update_map(&mut self, id: VolumeId, change: impl FnOnce() -> Map) {
        let (info, _) = self.published().remove(&id).unwrap();
        self.publish(id, Some((&info, &change())));
    }

    fn quiesce(&mut self) {
        let mut world = self.world.borrow_mut();
        if !world.is_dead() {
            let ids = std::mem::take(&mut world.replaced);
            let volumes = ids.iter().filter_map(|id| world.published.get(id));
            let names: Vec<_> = volumes.map(|(info, _)| info.name.clone()).collect();
            world.land(|_, io| names.contains(&io.volume));
        }
    }

    fn publish_fault(&mut self, fault: Option<&Error>) {
        self.own.borrow_mut().fault = fault.cloned();
    }

    fn cache_losses(&self) -> u64 {
        self.world.borrow().cache_losses
    }

    fn room_bytes(&self) -> Option<u64> {
        self.world.borrow().disk.room_blocks.map(|blocks| blocks * BLOCK)
    }

    fn reserve(&mut self, range: Range<u64>) -> Result<(), Status> {
        let has_room = self.world.borrow_mut().disk.allocate(range.start, range.end - range.start);
        if has_room { Ok(()) } else { Err(Status::NoSpace) }
    }

    fn process(&self) -> Process {
        self.process.clone()
    }

    fn has_ended(&self, other: &Process) -> bool {
        other.host_id == self.process.host_id && other.pid < self.process.pid
    }

    fn proof(&self, store: Uuid) -> Uuid {
        Uuid::new_v5(&self.process.host_id, store.as_bytes())
    }

    fn now_ms(&self) -> u64 {
        self.world.borrow().now_ms
    }

    fn sleep_ms(&mut self, duration_ms: u64) {
        self.world.borrow_mut().now_ms += duration_ms;
    }

    fn random(&mut self) -> u64 {
        self.world.borrow_mut().rng.u64(..)
    }
}
