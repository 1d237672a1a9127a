//! Drives a store with random work on a hostile device, kills it or cuts its power at a random
//! transfer, and holds what comes back to a model. A failure names its seed, and replays with
//! `PENSTOCK_SIM_SEED`. `PENSTOCK_SIM_CRASHES` sets the length.

mod disk;
mod guests;
mod model;
mod operator;
mod world;

use disk::{Disk, SECTOR};
use lvol::{Options, Store};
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
    operations: u64,
    no_space: u64,
}

/// One store's life.
struct Run {
    rng: fastrand::Rng,
    host: SimHost,
    store: Store<SimHost>,
    /// Where in each volume the I/O goes. Some runs put it across the border of two leaves.
    window_at_bytes: u64,
    last_tag: Tag,
    tally: Tally,
}

impl Run {
    fn new(seed: u64, tally: Tally) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let cluster_bytes = 4096 << rng.u8(..2);
        let world = World {
            disk: Disk::new((272 << 10) + rng.u64(12..50) * cluster_bytes),
            zeroes_are_cheap: rng.bool(),
            rng: rng.fork(),
            errors_in_1000: 0,
            transfers_left: u32::MAX,
            published: Default::default(),
            in_flight: Vec::new(),
            model: Model::new(),
        };
        let host = SimHost(Rc::new(RefCell::new(world)));
        // Metadata areas of 8 pages, so that checkpoints are frequent.
        let options =
            Options { name: "store".into(), cluster_bytes, metadata_percent: 7, on_part: false };
        let store = Store::create(host.clone(), options).unwrap();
        let window_at_bytes = if rng.u8(..4) == 0 { 508 * cluster_bytes } else { 0 };
        Self { rng, host, store, window_at_bytes, last_tag: 0, tally }
    }

    fn world(&self) -> RefMut<'_, World> {
        self.host.0.borrow_mut()
    }

    fn cluster_sectors(&self) -> usize {
        (self.store.geometry().cluster_bytes() / SECTOR) as usize
    }

    fn offset_of(&self, sector: usize) -> u64 {
        self.window_at_bytes + sector as u64 * SECTOR
    }

    fn has_faults(&self) -> bool {
        let world = self.world();
        world.is_dead() || world.errors_in_1000 > 0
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

    /// Holds the published volumes to a model, and narrows it to what a snapshot shows: from then
    /// on it may never show anything else.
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

    /// Works until the process dies. Returns the other model of a change that is in doubt.
    fn work(&mut self) -> Option<Model> {
        let errors_in_1000 = [0, 0, 10, 60][self.rng.usize(..4)];
        let transfers = self.rng.u32(1..200);
        (self.world().errors_in_1000, self.world().transfers_left) = (errors_in_1000, transfers);
        while !self.world().is_dead() {
            match self.rng.u8(..100) {
                0..45 => self.change_data(),
                45..65 => self.start_slow_io(),
                65..73 => self.flush(),
                73..77 => drop(self.store.tidy()),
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
                        (self.world().errors_in_1000, self.world().transfers_left) = (0, u32::MAX);
                        self.store.tidy().unwrap();
                        self.verify(Some(other), false);
                        (self.world().errors_in_1000, self.world().transfers_left) =
                            (errors_in_1000, transfers);
                    }
                    None if self.rng.u8(..4) == 0 => self.verify(None, false),
                    None => {}
                },
            }
        }
        None
    }

    fn reopen(&mut self, power_cut: bool) {
        {
            let world = &mut *self.world();
            // What the kernel has of a dead process's I/O ends before its lock is free.
            world.land(|rng, _| rng.bool());
            world.in_flight.clear();
            world.published.clear();
            (world.errors_in_1000, world.transfers_left) = (0, u32::MAX);
            if power_cut {
                world.disk.cut_power(&mut world.rng);
            }
        }
        self.store = Store::open(self.host.clone()).expect("the store opens after every crash").0;
    }

    fn crash(&mut self) {
        let other = self.work();
        let power_cut = self.rng.u8(..3) > 0;
        self.reopen(power_cut);
        let was_in_doubt = other.is_some();
        if was_in_doubt && !power_cut {
            // Whichever way the change went, a power cut could still undo it until this.
            self.store.tidy().unwrap();
        }
        self.verify(other, power_cut);
        self.tally.crashes += 1;
    }

    /// With every volume deleted, all space is free again.
    fn finish(mut self) -> Tally {
        let ids: Vec<_> = self.world().published.keys().copied().collect();
        self.store.delete(&ids).unwrap();
        let space = self.store.space();
        assert_eq!(space.free_clusters, space.data_clusters);
        self.tally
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
}
