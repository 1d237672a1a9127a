//! Other processes that reach the same device: they are refused, take it over, or race for it.

use crate::world::SimHost;
use crate::{Run, Tally};
use bdev::{Command, Op, Status};
use lvol::{Admission, Batch, Error, Outcome, PAGE_BYTES, Process, Request, Store};
use std::sync::{Arc, Condvar, Mutex};
use uuid::Uuid;

fn on_next_host(process: &Process) -> Process {
    Process { host_id: Uuid::from_u128(process.host_id.as_u128() + 1), ..process.clone() }
}

impl Run {
    /// While the store is open, or its owner has died, no other host can open or format it.
    pub fn refuse_second_owner(&mut self) {
        let host = SimHost::new(&self.host.world, on_next_host(&self.host.process));
        let refusal = match self.rng.bool() {
            true => Store::open(host.clone()).err(),
            false => Store::create(host.clone(), self.options.clone()).err(),
        };
        match refusal {
            Some(Error::Owned(owner)) => assert_eq!(*owner, self.host.process),
            Some(Error::Device(_)) => assert!(self.has_faults()),
            other => panic!("a second owner got {other:?}"),
        }
        assert_eq!(host.own.borrow().writes, 0);
    }

    /// A batch of one write, if the store admits that, whose data counts as written.
    fn batch_before_its_commit(&mut self) -> Option<Batch> {
        let volume = self.pick(|volume| !volume.read_only)?;
        let id = self.world().find(&volume).0;
        let mut batch = self.store.new_batch();
        let write = Command::new(Op::Write, self.window_at_bytes, 512);
        (self.store.admit_write(&mut batch, id, write) == Admission::Planned).then(|| {
            let data = self.store.start_batch(&mut batch);
            batch.note_data(data.iter().map(|it| it.len).sum(), Status::Ok);
            batch
        })
    }

    /// Another host takes the store from an owner that has only stalled, and that then goes on.
    pub fn take_over(&mut self) {
        self.calm();
        let (old_host, process) = (self.host.clone(), on_next_host(&self.host.process));
        self.world().land(|_, _| true);
        let stalled_batch = self.batch_before_its_commit();
        let published = std::mem::take(&mut self.world().published);
        old_host.own.borrow_mut().published = published;
        self.world().process = process.clone();
        self.host = SimHost::new(&old_host.world, process);
        lvol::take_over(self.host.clone()).unwrap();
        let mut new = Store::open(self.host.clone()).unwrap().0;
        new.claim().unwrap();
        let mut old = std::mem::replace(&mut self.store, new);

        let writes = old_host.own.borrow().writes;
        let volume = old_host.own.borrow().published.keys().next().copied();
        if let Some(mut batch) = stalled_batch {
            assert!(old.start_commit([&mut batch].into_iter(), &mut [0; PAGE_BYTES]).is_none());
            old.finish_batch(batch);
        }
        if let Some(volume) = volume {
            let (mut batch, write) = (old.new_batch(), Command::new(Op::Write, 0, 512));
            assert_eq!(old.admit_write(&mut batch, volume, write), Admission::Refused);
        }
        for _ in 0..3 {
            match (self.rng.u8(..4), volume) {
                (0, Some(volume)) => {
                    let command = Command::new(Op::Write, self.window_at_bytes, 512);
                    let command = Command { durable: true, ..command };
                    let served =
                        old.serve(&[Request { volume, command, payload: &vec![0xaa; 512] }]);
                    assert_ne!(served, [Outcome::Done(Status::Ok)]);
                }
                (1, Some(volume)) => assert!(old.delete(&[volume]).is_err()),
                (2, _) => drop(old.do_background_work()),
                _ => assert!(old.create_volume("late", 4096, true, None).is_err()),
            }
        }
        let lost = Error::TakenOver(self.host.process.clone().into());
        assert_eq!(old.watch(), Err(lost.clone()));
        old.close().unwrap();
        let own = old_host.own.borrow();
        assert_eq!((own.writes, &own.fault), (writes, &Some(lost)));
        assert!(own.published.values().all(|(_, map)| map.is_revoked()));
        self.tally.takeovers += 1;
    }
}

/// Where the records of ownership lie.
const CLAIMS_AT: u64 = 32 << 10;
const CLAIMS_BYTES: usize = 12 << 10;

/// Lets racing threads take turns in the order of their simulated clocks. Each has a world of its
/// own, and the records of ownership are passed from one to the next.
struct Race {
    clocks_ms: Vec<u64>,
    claims: Vec<u8>,
}

fn pass_turn(race: &(Mutex<Race>, Condvar), number: usize, host: &SimHost, clock_ms: u64) {
    let (world, mut state) = (&mut *host.world.borrow_mut(), race.0.lock().unwrap());
    // Until its first turn, a thread has nothing to pass on.
    if state.clocks_ms[number] > 0 || state.claims.is_empty() {
        state.claims.resize(CLAIMS_BYTES, 0);
        world.disk.read(CLAIMS_AT, &mut state.claims);
    }
    state.clocks_ms[number] = clock_ms;
    race.1.notify_all();
    let must_wait = |state: &mut Race| {
        let earliest = state.clocks_ms.iter().zip(0..).min().expect("there are racers");
        clock_ms != u64::MAX && earliest.1 != number
    };
    let state = race.1.wait_while(state, must_wait).unwrap();
    world.disk.write(CLAIMS_AT, &state.claims, || true);
}

/// Opens the closed store that `seed` makes. Returns whether it became the owner, and if it slept.
fn race_for_store(seed: u64, number: usize, race: Arc<(Mutex<Race>, Condvar)>) -> (bool, bool) {
    let mut run = Run::new(seed, Tally::default());
    run.store.close().unwrap();
    run.world().rng.seed(seed << 8 | number as u64);
    let process = Process { host_id: Uuid::from_u128(1 + number as u128), ..Process::default() };
    let host = SimHost::new(&run.host.world, process);
    let mut store = Store::open(host.clone()).unwrap().0;
    let (racing, shared) = (SimHost::new(&host.world, host.process.clone()), race.clone());
    *host.interruption.borrow_mut() = Some(Box::new(move || {
        let clock_ms = {
            let world = &mut *racing.world.borrow_mut();
            world.now_ms += world.rng.u64(1..20);
            world.now_ms
        };
        pass_turn(&shared, number, &racing, clock_ms);
    }));
    let claimed = store.claim();
    pass_turn(&race, number, &host, u64::MAX);
    assert!(matches!(claimed, Ok(()) | Err(Error::Owned(_))), "{claimed:?}");
    (claimed.is_ok(), run.world().now_ms > lvol::LEASE_MS)
}

#[test]
fn exactly_one_of_the_processes_that_open_a_store_at_once_gets_it() {
    let mut retried_wins = 0;
    for seed in 0..200 {
        let count = 2 + seed as usize % 2;
        let race = Race { clocks_ms: vec![0; count], claims: Vec::new() };
        let race = Arc::new((Mutex::new(race), Condvar::new()));
        let spawn = |number| {
            let race = race.clone();
            std::thread::spawn(move || race_for_store(seed, number, race))
        };
        let racers: Vec<_> = (0..count).map(spawn).collect();
        let results: Vec<_> = racers.into_iter().map(|racer| racer.join().unwrap()).collect();
        assert_eq!(results.iter().filter(|(has_won, _)| *has_won).count(), 1, "seed {seed}");
        retried_wins += usize::from(results.contains(&(true, true)));
    }
    assert!(retried_wins > 0, "no race was ever lost by all at first");
}
