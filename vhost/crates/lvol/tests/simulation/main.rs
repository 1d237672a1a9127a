//! Drives a store with random work on a hostile device, kills it or cuts its power at a random
//! transfer, and checks the reopened store against a model. Meanwhile the device loses its cache,
//! or has none, its file system fills, the metadata grows and shrinks, and other hosts try to open
//! the store.
//!
//! A failure prints its seed, which `PENSTOCK_SIM_SEED` replays. `PENSTOCK_SIM_CRASHES` sets the
//! number of crashes.

mod disk;
mod first_writes;
mod guests;
mod model;
mod operator;
mod owners;
mod world;

use bdev::{Command, Op, Status};
use disk::{Disk, SECTOR};
use lvol::{ClearMethod, Options, Outcome, Place, Process, Request, Store};
use model::{Allowed, Model, Tag, Volume};
use std::cell::{RefCell, RefMut};
use std::rc::Rc;
use world::{SimHost, World};

const CRASHES_IN_A_RUN: u64 = 25;
/// The most clusters of a volume that see I/O.
const WINDOW_CLUSTERS: usize = 10;

#[derive(Debug, Default)]
struct Tally {
    crashes: u64,
    writes: u64,
    /// The writes that reactors finished without the store's thread.
    first_writes: u64,
    overlapping_commits: u64,
    operations: u64,
    no_space: u64,
    cache_losses: u64,
    takeovers: u64,
    /// The crashes after which the metadata had grown beyond its areas.
    grown_metadata: u64,
}

/// One store's life.
struct Run {
    rng: fastrand::Rng,
    host: SimHost,
    store: Store<SimHost>,
    options: Options,
    grows_metadata: bool,
    first_metadata_limit_bytes: u64,
    /// The device's count of cache losses when the store last made everything durable.
    healed_cache_losses: u64,
    /// Where in each volume the I/O goes. Some runs put it across the border of two leaves.
    window_at_bytes: u64,
    last_tag: Tag,
    tally: Tally,
}

impl Run {
    fn new(seed: u64, tally: Tally) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let cluster_bytes = 4096 << rng.u8(..2);
        let grows_metadata = rng.u8(..5) == 0;
        let clusters = rng.u64(12..50) + if grows_metadata { 60 } else { 0 };
        let mut disk = Disk::new((272 << 10) + clusters * cluster_bytes);
        disk.room_blocks = (rng.u8(..3) == 0).then_some(1000);
        let world = World {
            disk,
            zeroes_are_cheap: rng.bool(),
            has_cache: rng.u8(..3) > 0,
            rng: rng.fork(),
            errors_in_1000: 0,
            transfers_left: u32::MAX,
            loses_cache: false,
            cache_losses: 0,
            now_ms: 0,
            process: Process::default(),
            published: Default::default(),
            replaced: Default::default(),
            in_flight: Vec::new(),
            model: Model::new(),
        };
        let host = SimHost::new(&Rc::new(RefCell::new(world)), Process::default());
        // Metadata areas of 8 pages, so that checkpoints are frequent.
        let options = Options {
            name: "store".into(),
            cluster_bytes,
            metadata_percent: 7,
            ..Options::default()
        };
        let store = Store::create(host.clone(), options.clone()).unwrap();
        let window_at_clusters = match grows_metadata {
            true => 1532,
            false => [508, 0, 0, 0][rng.usize(..4)],
        };
        Self {
            first_metadata_limit_bytes: store.space().metadata_limit_bytes,
            window_at_bytes: window_at_clusters * cluster_bytes,
            healed_cache_losses: 0,
            last_tag: 0,
            rng,
            host,
            store,
            options,
            grows_metadata,
            tally,
        }
    }

    fn world(&self) -> RefMut<'_, World> {
        self.host.world.borrow_mut()
    }

    /// Ends all faults.
    fn calm(&self) {
        let world = &mut *self.world();
        (world.errors_in_1000, world.transfers_left, world.loses_cache) = (0, u32::MAX, false);
    }

    fn do_background_work(&mut self) -> bool {
        let cache_losses = self.world().cache_losses;
        let is_done = self.store.do_background_work().is_ok();
        if is_done {
            self.healed_cache_losses = cache_losses;
        }
        is_done
    }

    /// An operator turns the device's cache on or off, and the store notices.
    fn switch_cache(&mut self) {
        self.calm();
        self.world().has_cache ^= true;
        self.store.watch().unwrap();
    }

    fn cluster_sectors(&self) -> usize {
        (self.store.geometry().cluster_bytes() / SECTOR) as usize
    }

    fn offset_of(&self, sector: usize) -> u64 {
        self.window_at_bytes + sector as u64 * SECTOR
    }

    fn has_faults(&self) -> bool {
        let world = self.world();
        world.is_dead() || world.errors_in_1000 > 0 || world.loses_cache
    }

    fn pick(&mut self, fits: fn(&Volume) -> bool) -> Option<String> {
        let names: Vec<_> = self
            .world()
            .model
            .iter()
            .filter(|(_, it)| fits(it))
            .map(|(name, _)| name.clone())
            .collect();
        self.rng.choice(names)
    }

    /// Checks the published volumes against a model. A snapshot's model is then narrowed to what
    /// was read, since a snapshot must never change.
    fn compare(&self, mut model: Model, after_power_cut: bool) -> Result<Model, String> {
        let world = self.world();
        if world.published.len() != model.len() {
            return Err(format!("{} volumes, not {}", world.published.len(), model.len()));
        }
        for (info, map) in world.published.values() {
            let volume =
                model.get_mut(&info.name).ok_or(format!("{} should not exist", info.name))?;
            let size_bytes = u64::from(info.size_clusters) * self.store.geometry().cluster_bytes();
            if (size_bytes, info.read_only)
                != (self.offset_of(volume.sectors.len()), volume.read_only)
            {
                return Err(format!("{info:?} is not as it should be"));
            }
            let tags = world.read(map, self.window_at_bytes, size_bytes - self.window_at_bytes);
            for (number, (tag, allowed)) in tags.into_iter().zip(&mut volume.sectors).enumerate() {
                if !(if after_power_cut { &allowed.after_power_cut } else { &allowed.now })
                    .contains(&tag)
                {
                    return Err(format!(
                        "sector {number} of {} reads {tag}, not {allowed:?}",
                        info.name
                    ));
                }
                if after_power_cut || info.read_only {
                    *allowed = Allowed::only(tag);
                }
            }
        }
        Ok(model)
    }

    /// Checks the store against the model, or against `other` if a change was left in doubt.
    fn verify(&mut self, other: Option<Model>, after_power_cut: bool) {
        let model = self.world().model.clone();
        let compared = self.compare(model, after_power_cut).or_else(|error| match other {
            Some(other) => self
                .compare(other, after_power_cut)
                .map_err(|second| format!("{error}; or {second}")),
            None => Err(error),
        });
        self.world().model = compared.unwrap();
        self.store.recount().unwrap();
    }

    /// Now and then, makes the process die within the next step, just after some writes. A crash
    /// at a random transfer seldom meets the short windows of a rare step.
    fn aim_crash(&mut self) -> &mut Self {
        if self.rng.u8(..4) == 0 {
            (0..3).for_each(|_| self.start_slow_io());
            let transfers = self.rng.u32(1..6);
            self.world().transfers_left = transfers;
        }
        self
    }

    /// Works until the process dies. If that interrupts a change, returns the model without the
    /// change, since either outcome is valid.
    fn work(&mut self) -> Option<Model> {
        let errors_in_1000 = [0, 0, 10, 60][self.rng.usize(..4)];
        let faults = (errors_in_1000, self.rng.u32(1..200), self.rng.u8(..3) == 0);
        let begin_faults = |run: &Self| {
            let world = &mut *run.world();
            (world.errors_in_1000, world.transfers_left, world.loses_cache) = faults;
        };
        begin_faults(self);
        while !self.world().is_dead() {
            self.world().now_ms += self.rng.u64(..100);
            match self.rng.u8(..100) {
                0..6 if self.grows_metadata => self.add_metadata(),
                0..30 => self.change_data(),
                30..40 => {
                    // The store's own first change is what lets reactors write.
                    self.change_data();
                    self.first_writes();
                }
                40 if self.rng.u8(..4) == 0 => {
                    let transfers_left = self.world().transfers_left;
                    self.switch_cache();
                    begin_faults(self);
                    self.world().transfers_left = transfers_left;
                }
                40 | 41 => drop(self.store.watch()),
                42 => self.refuse_second_owner(),
                43 | 44 => {
                    // Other users of the file system take or give room.
                    let room_blocks = [0, 0, 5, 1000][self.rng.usize(..4)];
                    self.world().disk.room_blocks.iter_mut().for_each(|room| *room = room_blocks);
                }
                45..65 => self.start_slow_io(),
                65..73 => self.flush_if(|_| true),
                73..77 => drop(self.do_background_work()),
                77..80 => self.verify(None, false),
                80 | 81 => {
                    self.aim_crash();
                    let _ = self.store.close();
                    return None;
                }
                _ => match self.aim_crash().operate() {
                    Some(other) if self.world().is_dead() || self.rng.bool() => return Some(other),
                    Some(other) => {
                        // The device recovers, and the store with it.
                        self.calm();
                        assert!(self.do_background_work());
                        self.verify(Some(other), false);
                        begin_faults(self);
                    }
                    None if self.rng.u8(..4) == 0 => self.verify(None, false),
                    None => {}
                },
            }
        }
        None
    }

    fn reopen(&mut self, power_cut: bool) {
        self.calm();
        let process = {
            let world = &mut *self.world();
            // The kernel finishes a dead process's I/O before it releases that process's lock.
            world.land(|rng, _| rng.bool());
            world.in_flight.clear();
            world.published.clear();
            if power_cut {
                world.disk.lose_cache(&mut world.rng);
            }
            world.process.pid += 1;
            world.process.clone()
        };
        self.host = SimHost::new(&self.host.world, process);
        self.store = Store::open(self.host.clone()).expect("the store opens after every crash").0;
    }

    fn crash(&mut self) {
        let other = self.work();
        // A cache loss that the store has not recovered from has the same effect as a power cut.
        let cache_losses = self.world().cache_losses;
        let has_lost =
            std::mem::replace(&mut self.healed_cache_losses, cache_losses) != cache_losses;
        let power_cut = self.rng.u8(..3) > 0 || has_lost;
        self.reopen(power_cut);
        if other.is_some() && !power_cut {
            // Until this point, a power cut could still have undone the change.
            assert!(self.do_background_work());
        }
        self.verify(other, power_cut);
        self.store.claim().unwrap();
        if self.rng.u8(..10) == 0 {
            (0..3).for_each(|_| self.change_data());
            self.take_over();
            self.verify(None, false);
        }
        let has_grown = self.store.space().metadata_limit_bytes > self.first_metadata_limit_bytes;
        self.tally.grown_metadata += u64::from(self.grows_metadata && has_grown);
        self.tally.crashes += 1;
    }

    /// With every volume deleted, all space is free again.
    fn finish(mut self) -> Tally {
        let ids: Vec<_> = self.world().published.keys().copied().collect();
        self.store.delete(&ids).unwrap();
        let space = self.store.space();
        assert_eq!(space.free_clusters, space.data_clusters);
        let cache_losses = self.world().cache_losses;
        Tally { cache_losses: self.tally.cache_losses + cache_losses, ..self.tally }
    }
}

/// Names the seed of a run that panics.
struct Replay(u64);

impl Drop for Replay {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("replay with PENSTOCK_SIM_SEED={}", self.0);
        }
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a number"))
}

#[test]
fn store_survives_every_crash() {
    let mut tally = Tally::default();
    let runs = setting("PENSTOCK_SIM_CRASHES", 4000).div_ceil(CRASHES_IN_A_RUN);
    for seed in (setting("PENSTOCK_SIM_SEED", 0)..).take(runs as usize) {
        let _replay = Replay(seed);
        let mut run = Run::new(seed, tally);
        (0..CRASHES_IN_A_RUN).for_each(|_| run.crash());
        tally = run.finish();
    }
    println!("{tally:?}");
    assert!(tally.writes > tally.crashes && tally.operations > tally.crashes / 2);
    assert!(tally.no_space > 0 || runs < 20, "no store ever filled up");
    assert!(tally.first_writes > tally.crashes / 2 || runs < 20, "reactors did few writes");
    let rare =
        [tally.cache_losses, tally.takeovers, tally.grown_metadata, tally.overlapping_commits];
    assert!(!rare.contains(&0) || runs < 20, "a kind of event never happened");
}

/// A run whose store is new on this disk.
fn run_on(disk: Disk, options: fn(Options) -> Options) -> Run {
    let mut run = Run::new(0, Tally::default());
    run.store.close().unwrap();
    run.world().disk = disk;
    run.store = Store::create(run.host.clone(), options(run.options.clone())).unwrap();
    run
}

/// One page of the log lists 254 segments.
#[test]
fn metadata_grows_into_a_thousand_clusters_and_gives_them_back() {
    let mut run = run_on(Disk::new(32 << 20), |usual| Options { cluster_bytes: 4096, ..usual });
    let send = |store: &mut Store<SimHost>, volume, op, clusters: std::ops::Range<u64>| {
        let command =
            Command::new(op, clusters.start * 4096, (clusters.end - clusters.start) * 4096);
        store.serve(&[Request { volume, command, payload: &Vec::new() }])[0]
    };
    let size_bytes = 60_000 * 4096;
    let clone = run.store.clone_external(uuid::Uuid::max(), size_bytes, "clone").unwrap();
    for first in (0..60_000).step_by(5000) {
        let outcome = send(&mut run.store, clone, Op::WriteZeroes, first..first + 5000);
        assert_eq!(outcome, Outcome::Done(Status::Ok));
    }
    assert!(run.store.space().used_clusters > 4 * 254);
    run.reopen(false);
    let map = run.world().find("clone").1;
    assert!(map.extents(0, size_bytes).all(|(place, ..)| place == Place::Zeroes));
    run.store.recount().unwrap();
    run.finish();
}

#[test]
fn shortened_log_opens_with_fewer_reads_and_the_same_state() {
    let mut run = run_on(Disk::new(8 << 20), |usual| Options { metadata_percent: 200, ..usual });
    (0..200).for_each(|number| run.store.rename(&format!("name{number}")).unwrap());
    let transfers_to_open = |run: &mut Run| {
        run.reopen(true);
        u32::MAX - run.world().transfers_left
    };
    let before = transfers_to_open(&mut run);
    run.store.shorten_log().unwrap();
    assert!(transfers_to_open(&mut run) < before);
    assert_eq!(run.store.name(), "name199");
}

#[test]
fn grown_store_deletes_what_it_created_after_opening_on_a_full_file_system() {
    let mut sparse = Disk::new(512 << 10);
    sparse.room_blocks = Some(1000);
    let mut run = run_on(sparse, |usual| usual);
    run.world().disk.size_bytes = 256 << 20;
    run.store.grow().unwrap();

    run.world().disk.room_blocks = Some(0);
    run.reopen(false);
    let create = |number| run.store.create_volume(&format!("{number:060}"), 4096, true, None).ok();
    let volumes: Vec<_> = (0..10_000).map_while(create).collect();

    run.reopen(false);
    run.store.delete(&volumes).unwrap();
    assert!(volumes.len() * 60 > 8 * 4096, "they would fit the areas from before the growth");
}

#[test]
fn reader_beside_the_owner_notices_a_new_log_but_not_a_longer_one() {
    let mut run = run_on(Disk::new(8 << 20), |usual| Options { metadata_percent: 200, ..usual });
    run.store.rename("first").unwrap();
    let (mut reader, _) = Store::open_ignoring_owner(run.host.clone()).unwrap();

    run.store.rename("second").unwrap();
    assert!(!reader.is_log_replaced().unwrap());
    (0..200).for_each(|number| run.store.rename(&format!("name{number}")).unwrap());
    run.store.shorten_log().unwrap();
    assert!(reader.is_log_replaced().unwrap());
}

/// The simulated device shows junk after a discard, so only written zeroes read as zeroes.
#[test]
fn each_clear_method_is_carried_out_even_after_a_power_cut_and_a_checkpoint() {
    let methods =
        [(ClearMethod::WriteZeroes, 0), (ClearMethod::Unmap, 0xdd), (ClearMethod::None, 7)];
    for (seed, (method, left)) in (0..12).zip(methods.into_iter().cycle()) {
        let mut run = Run::new(seed, Tally::default());
        let volume = run.store.create_volume("disk", 4096, true, Some(method)).unwrap();
        let command = Command { durable: true, ..Command::new(Op::Write, 0, 4096) };
        run.store.serve(&[Request { volume, command, payload: &vec![7; 4096] }]);
        let (Place::Device { offset, .. }, _) = run.world().find("disk").1.extent(0, 4096) else {
            panic!("the write has no place");
        };
        run.store.delete(&[volume]).unwrap();
        run.reopen(true);
        run.store.rename("other").unwrap();
        run.reopen(true);
        assert!(run.do_background_work());
        assert_eq!(run.store.clusters_to_clear(), 0);
        let mut found = [1; 4096];
        run.world().disk.read(offset, &mut found);
        assert!(found == [left; 4096], "{method:?} left {}", found[0]);
    }
}
