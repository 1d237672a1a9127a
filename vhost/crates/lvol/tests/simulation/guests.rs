//! Random guest I/O, routed as a reactor routes it.

use crate::Run;
use crate::disk::SECTOR;
use crate::model::{Tag, sector_of};
use crate::world::InFlight;
use bdev::{Command, Op, Status};
use lvol::{Outcome, Place, Request, Transfer};
use std::ops::Range;

pub struct Change {
    pub volume: String,
    first: usize,
    tags: Vec<Tag>,
    pub command: Command,
    pub data: Vec<u8>,
    /// Whether another change of the same batch has one of its sectors.
    overlaps: bool,
    /// The device's count of cache losses when it was sent. If that grows, it may have been lost.
    cache_losses: u64,
}

impl Change {
    pub fn sectors(&self) -> Range<usize> {
        self.first..self.first + self.tags.len()
    }
}

impl Run {
    /// Notes that `tag` is on its way to a sector.
    fn send(&self, volume: &str, sector: usize, tag: Tag) {
        let mut world = self.world();
        let allowed = &mut world.model.get_mut(volume).unwrap().sectors[sector];
        allowed.now.push(tag);
        allowed.after_power_cut.push(tag);
        for io in world.in_flight.iter_mut().filter(|io| io.volume == volume && io.sector == sector)
        {
            io.seen.push(tag);
            io.raced = true;
        }
    }

    fn new_tag(&mut self) -> Tag {
        self.last_tag += 1;
        self.last_tag
    }

    fn random_change(&mut self, ops: &[Op]) -> Option<Change> {
        let volume = self.pick(|volume| !volume.read_only)?;
        let (size, cluster) = (self.world().model[&volume].sectors.len(), self.cluster_sectors());
        let op = *self.rng.choice(ops)?;
        let unit = if self.rng.u8(..4) == 0 { cluster } else { 1 };
        let first = self.rng.usize(..size) / unit * unit;
        let most = if self.rng.bool() { 3 } else { 3 * cluster };
        let count = self.rng.usize(1..=most).next_multiple_of(unit).min(size - first);
        let tags: Vec<_> =
            (0..count).map(|_| if op == Op::Write { self.new_tag() } else { 0 }).collect();
        let command = Command::new(op, self.offset_of(first), count as u64 * SECTOR);
        let command = Command { durable: self.rng.u8(..8) == 0, ..command };
        let data = tags.iter().flat_map(|&tag| sector_of(tag)).collect();
        let cache_losses = self.world().cache_losses;
        Some(Change { volume, first, tags, command, data, overlaps: false, cache_losses })
    }

    /// Writes in place, if the published map allows it.
    fn try_in_place(&self, change: &Change) -> Option<Status> {
        let mut world = self.world();
        let Command { op, offset_bytes, len_bytes, durable } = change.command;
        let map = world.find(&change.volume).1;
        // The fast lookup may refuse a range that the full one accepts, but never the reverse.
        let is_located = map.locator()(offset_bytes, len_bytes, true).is_some();
        assert!(!is_located || map.is_writable(offset_bytes, len_bytes));
        if op != Op::Write
            || durable && !map.is_durable()
            || !map.is_writable(offset_bytes, len_bytes)
        {
            return None;
        }
        let written = map.extents(offset_bytes, len_bytes).try_for_each(|(place, at, len)| {
            let Place::Device { offset, .. } = place else { unreachable!() };
            assert!(world.disk.is_allocated(offset), "a write in place could run out of space");
            let from = &change.data[(at - offset_bytes) as usize..][..len as usize];
            world.transfer(Transfer::Write { offset, from })?;
            if durable {
                world.disk.flush_range(offset, len);
            }
            Ok(())
        });
        Some(written.err().unwrap_or(Status::Ok))
    }

    pub fn complete(&mut self, change: &Change, status: Status) {
        assert!(matches!(status, Status::Ok | Status::NoSpace | Status::Failed));
        assert!(status != Status::Failed || self.has_faults());
        // Only metadata that has outgrown the whole store can leave a thick volume without space.
        let is_thick =
            self.world().published.values().any(|(it, _)| it.name == change.volume && !it.thin);
        assert!(status != Status::NoSpace || !is_thick || self.grows_metadata);
        self.tally.no_space += u64::from(status == Status::NoSpace);
        let world = &mut *self.host.world.borrow_mut();
        if status != Status::Ok
            || world.is_dead()
            || change.overlaps
            || change.command.op == Op::Unmap
        {
            return;
        }
        self.tally.writes += 1;
        for (&tag, sector) in change.tags.iter().zip(change.first..) {
            let allowed = &mut world.model.get_mut(&change.volume).unwrap().sectors[sector];
            if change.command.durable || change.cache_losses == world.cache_losses {
                allowed.now = vec![tag];
            }
            if change.command.durable || !world.has_cache {
                allowed.after_power_cut = vec![tag];
            }
        }
    }

    /// A batch of writes, unmaps and write-zeroes that are all outstanding at once.
    pub fn change_data(&mut self) {
        let count = self.rng.usize(1..5);
        let ops = [Op::Write, Op::Write, Op::Write, Op::Unmap, Op::WriteZeroes];
        let changes = self.send_changes(count, &ops);
        self.serve_changes(changes);
    }

    /// Makes up changes, and notes that they are on their way.
    pub fn send_changes(&mut self, count: usize, ops: &[Op]) -> Vec<Change> {
        let mut changes: Vec<_> = (0..count).filter_map(|_| self.random_change(ops)).collect();
        let ranges: Vec<_> = changes.iter().map(|it| (it.volume.clone(), it.sectors())).collect();
        for (change, (_, own)) in changes.iter_mut().zip(&ranges) {
            let meets = |(volume, other): &&(String, Range<usize>)| {
                *volume == change.volume && other.start < own.end && own.start < other.end
            };
            let is_racing = |io: &InFlight| {
                io.volume == change.volume && io.writes.is_some() && own.contains(&io.sector)
            };
            change.overlaps = ranges.iter().filter(meets).count() > 1
                || self.world().in_flight.iter().any(is_racing);
            change
                .tags
                .iter()
                .zip(own.clone())
                .for_each(|(&tag, sector)| self.send(&change.volume, sector, tag));
        }
        changes
    }

    /// Does each change in place, or else through the store's thread.
    pub fn serve_changes(&mut self, mut changes: Vec<Change>) {
        for _ in 0..20 {
            changes.retain(|change| {
                self.try_in_place(change).map(|status| self.complete(change, status)).is_none()
            });
            if changes.is_empty() {
                return;
            }
            let id = |change: &Change| self.world().find(&change.volume).0;
            let requests: Vec<_> = changes
                .iter()
                .map(|it| Request { volume: id(it), command: it.command, payload: &it.data })
                .collect();
            let mut outcomes = self.store.serve(&requests).into_iter();
            changes.retain(|change| match outcomes.next().unwrap() {
                Outcome::Done(status) => {
                    self.complete(change, status);
                    false
                }
                Outcome::Retry => true,
            });
        }
        panic!("a write is sent back to be retried for ever");
    }

    /// Zeroes clusters before the window. In a clone of an external bdev each takes a mixed entry.
    pub fn add_metadata(&mut self) {
        let Some(volume) = self.pick(|volume| !volume.read_only) else { return };
        let cluster_bytes = self.store.geometry().cluster_bytes();
        let count = self.window_at_bytes / cluster_bytes;
        let first = self.rng.u64(..count);
        let len = self.rng.u64(1..=count - first) * cluster_bytes;
        let command = Command::new(Op::WriteZeroes, first * cluster_bytes, len);
        let volume = self.world().find(&volume).0;
        self.store.serve(&[Request { volume, command, payload: &Vec::new() }]);
    }

    /// Translates a read or write now, and leaves it to land later.
    pub fn start_slow_io(&mut self) {
        self.start_slow_io_outside(&[]);
    }

    /// The same, but it writes none of these sectors.
    pub fn start_slow_io_outside(&mut self, busy: &[(String, Range<usize>)]) {
        let Some(volume) = self.pick(|_| true) else { return };
        let (map, size) = {
            let world = self.world();
            (world.find(&volume).1, world.model[&volume].sectors.len())
        };
        let sector = self.rng.usize(..size);
        let (Place::Device { offset, writable }, _) = map.extent(self.offset_of(sector), SECTOR)
        else {
            return;
        };
        let is_busy = busy.iter().any(|(name, range)| *name == volume && range.contains(&sector));
        let writes = (writable && !is_busy && self.rng.bool()).then(|| self.new_tag());
        let raced =
            self.world().in_flight.iter().any(|io| io.volume == volume && io.sector == sector);
        writes.into_iter().for_each(|tag| self.send(&volume, sector, tag));
        let seen = self.world().model[&volume].sectors[sector].now.clone();
        self.world().in_flight.push(InFlight { volume, sector, offset, writes, seen, raced });
    }

    /// A guest's flush, which goes straight to the device if the map allows that.
    /// `is_wanted` is told whether it would.
    pub fn flush_if(&mut self, is_wanted: fn(bool) -> bool) {
        let Some(volume) = self.pick(|_| true) else { return };
        let (id, map) = self.world().find(&volume);
        let (before, cache_losses) = {
            let world = self.world();
            (world.model[&volume].sectors.clone(), world.cache_losses)
        };
        let is_direct = map.allows_direct_flush(cache_losses);
        if !is_wanted(is_direct) {
            return;
        }
        let is_done = if is_direct {
            self.world().transfer(Transfer::Flush).is_ok()
        } else {
            let request = Request { volume: id, command: Command::FLUSH, payload: &Vec::new() };
            self.store.serve(&[request]) == [Outcome::Done(Status::Ok)]
        };
        let world = &mut *self.world();
        if !is_done || world.is_dead() || world.cache_losses != cache_losses {
            return;
        }
        let sectors = &mut world.model.get_mut(&volume).unwrap().sectors;
        for (allowed, before) in sectors.iter_mut().zip(before) {
            // A write in place may have landed at any time during the flush.
            allowed.after_power_cut = before.now;
        }
    }
}
