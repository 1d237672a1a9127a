//! First writes as reactors carry them out: several batches at once, with their steps in any order.

use crate::disk::SECTOR;
use crate::guests::Change;
use crate::model::{Allowed, Volume};
use crate::{Replay, Run, Tally, WINDOW_CLUSTERS, setting};
use bdev::{Op, Status};
use lvol::{Admission, Batch, DataSource, DataWrite, PAGE_BYTES, PageWrite, Transfer};

struct Started {
    batch: Batch,
    changes: Vec<Change>,
    unwritten: Vec<DataWrite>,
    /// Only batches of one reactor share a commit.
    reactor: u8,
}

struct Page {
    write: PageWrite,
    bytes: [u8; PAGE_BYTES],
    unwritten: Vec<u64>,
    status: Status,
}

#[derive(Default)]
struct Reactors {
    new: Vec<Change>,
    started: Vec<Started>,
    pages: Vec<Page>,
    for_store: Vec<Change>,
}

impl Run {
    /// Offers writes to the reactors, and runs until they are all done or have gone to the store.
    pub fn first_writes(&mut self) {
        let count = self.rng.usize(1..8);
        let new = self.send_changes(count, &[Op::Write]);
        let sectors: Vec<_> = new.iter().map(|it| (it.volume.clone(), it.sectors())).collect();
        let mut reactors = Reactors { new, ..Reactors::default() };
        while !reactors.new.is_empty() || !reactors.started.is_empty() {
            match self.rng.u8(..20) {
                0..3 => self.start_batch(&mut reactors),
                3..10 => self.write_data(&mut reactors),
                10..14 => self.start_commit(&mut reactors),
                14 => self.write_mirror(&mut reactors),
                15..18 => self.finish_batch(&mut reactors),
                18 => self.start_slow_io_outside(&sectors),
                _ => self.flush_if(|is_direct| is_direct),
            }
        }
        self.serve_changes(reactors.for_store);
    }

    fn random_place(&mut self, len: usize) -> Option<usize> {
        (len > 0).then(|| self.rng.usize(..len))
    }

    fn start_batch(&mut self, reactors: &mut Reactors) {
        let (mut batch, mut changes) = (self.store.new_batch(), Vec::new());
        for _ in 0..self.rng.u8(1..3) {
            let Some(place) = self.random_place(reactors.new.len()) else { break };
            let change = reactors.new.swap_remove(place);
            let id = self.world().find(&change.volume).0;
            match self.store.admit_write(&mut batch, id, change.command) {
                Admission::Planned => changes.push(change),
                Admission::Blocked => reactors.new.push(change),
                Admission::Refused => reactors.for_store.push(change),
            }
        }
        if !changes.is_empty() {
            let (unwritten, reactor) = (self.store.start_batch(&mut batch), self.rng.u8(..2));
            reactors.started.push(Started { batch, changes, unwritten, reactor });
        }
    }

    fn write_data(&mut self, reactors: &mut Reactors) {
        let Some(place) = self.random_place(reactors.started.len()) else { return };
        let Started { batch, changes, unwritten, .. } = &mut reactors.started[place];
        let Some(place) = self.random_place(unwritten.len()) else { return };
        let DataWrite { offset, len, source } = unwritten.swap_remove(place);
        let (mut world, mut bytes) = (self.world(), vec![0; len as usize]);
        assert!(offset.is_multiple_of(SECTOR) && len > 0);
        let read = match source {
            DataSource::Request { number, skip } => {
                bytes.copy_from_slice(&changes[number].data[skip as usize..][..len as usize]);
                Ok(())
            }
            DataSource::Device(offset) => {
                world.transfer(Transfer::Read { offset, into: &mut bytes })
            }
            DataSource::Zeroes => Ok(()),
        };
        let written = read.and_then(|()| world.transfer(Transfer::Write { offset, from: &bytes }));
        batch.note_data(len, written.err().unwrap_or(Status::Ok));
    }

    fn start_commit(&mut self, reactors: &mut Reactors) {
        let (reactor, mut bytes) = (self.rng.u8(..2), [0; PAGE_BYTES]);
        let own = reactors.started.iter_mut().filter(|it| it.reactor == reactor);
        if let Some(write) = self.store.start_commit(own.map(|it| &mut it.batch), &mut bytes) {
            // The faults of single transfers would seldom lose both mirrors.
            if self.world().errors_in_1000 > 0 && self.rng.u8(..6) == 0 {
                return self.store.end_commit(write, Status::Failed);
            }
            let unwritten = write.offsets.into();
            reactors.pages.push(Page { write, bytes, unwritten, status: Status::Ok });
            self.tally.overlapping_commits += u64::from(reactors.pages.len() > 1);
        }
    }

    fn write_mirror(&mut self, reactors: &mut Reactors) {
        let Some(place) = self.random_place(reactors.pages.len()) else { return };
        let page = &mut reactors.pages[place];
        let offset = page.unwritten.swap_remove(self.rng.usize(..page.unwritten.len()));
        if let Err(status) = self.world().transfer(Transfer::Write { offset, from: &page.bytes }) {
            page.status = status;
        }
        if page.unwritten.is_empty() {
            let Page { write, status, .. } = reactors.pages.swap_remove(place);
            self.store.end_commit(write, status);
        }
    }

    fn finish_batch(&mut self, reactors: &mut Reactors) {
        let has_ended = |it: &Started| self.store.has_ended(&it.batch);
        let Some(place) = reactors.started.iter().rposition(has_ended) else { return };
        let Started { batch, mut changes, .. } = reactors.started.remove(place);
        if self.store.finish_batch(batch) {
            changes.iter().for_each(|change| self.complete(change, Status::Ok));
            self.tally.first_writes += changes.len() as u64;
        } else {
            reactors.for_store.append(&mut changes);
        }
    }
}

/// The mixed work of the other test seldom leaves many clusters unwritten, or many commits under way.
#[test]
fn store_survives_a_crash_among_first_writes() {
    let mut tally = Tally::default();
    let runs = setting("PENSTOCK_SIM_CRASHES", 4000) / 4;
    for seed in (setting("PENSTOCK_SIM_SEED", 0)..).take(runs as usize) {
        let _replay = Replay(seed);
        let mut run = Run::new(seed, tally);
        run.world().disk.room_blocks = None;
        run.reopen(false);
        let sectors = vec![Allowed::only(0); WINDOW_CLUSTERS * run.cluster_sectors()];
        for name in ["one", "two"] {
            run.store.create_volume(name, run.offset_of(sectors.len()), true, None).unwrap();
            let volume = Volume { sectors: sectors.clone(), read_only: false };
            run.world().model.insert(name.into(), volume);
        }
        run.change_data();
        let faults = (run.rng.u32(..2), run.rng.u32(5..60));
        {
            let world = &mut *run.world();
            (world.errors_in_1000, world.transfers_left) = faults;
        }
        while !run.world().is_dead() {
            run.first_writes();
            let changes = run.send_changes(2, &[Op::Write]);
            run.serve_changes(changes);
        }
        run.reopen(true);
        run.verify(None, true);
        tally = run.tally;
    }
    println!("{tally:?}");
    assert!(tally.overlapping_commits > runs / 20, "commits were seldom under way together");
}
