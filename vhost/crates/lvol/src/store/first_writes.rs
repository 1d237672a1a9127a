//! First writes that reactors carry out themselves, many batches at a time. Nothing here waits: the
//! store plans, and the caller does the I/O. Whatever would need a flush, or any other I/O of the
//! store's own, is refused and left to [`Store::serve`].
//!
//! A batch writes its data, then its commit, and only then changes the maps. No other change to the
//! store may begin until every batch has finished.

use super::Store;
use super::plan::Plan;
use crate::format::PAGE_BYTES;
use crate::format::bytes::Field;
use crate::format::log::{PAYLOAD_BYTES, PageWrite};
use crate::format::record::{MIXED_BYTES, Record, SET_BYTES};
use crate::geometry::{Cluster, Index, Span};
use crate::{Host, Map, Place, VolumeId};
use bdev::{Command, Status};
use std::collections::HashMap;
use std::collections::hash_map::Entry;

/// The most clusters that one write may touch.
const MAX_WRITE_CLUSTERS: usize = 32;
/// The most clusters of a batch, so that its commit fits in one page.
const MAX_BATCH_CLUSTERS: usize = PAYLOAD_BYTES / SET_BYTES;

/// Which first writes are worth offering to [`Store::admit_write`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FirstWriteScope {
    None,
    /// The device has a cache. A write then needs a flush, unless it goes to a zeroed cluster.
    ToZeroes,
    All,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    Planned,
    /// Another batch is changing one of its clusters. Offer it again when a batch has finished.
    Blocked,
    /// It must go to [`Store::serve`].
    Refused,
}

/// Bytes that a batch must write to the device.
#[derive(Debug, Clone, Copy)]
pub struct DataWrite {
    pub offset: u64,
    pub len: u64,
    pub source: DataSource,
}

#[derive(Debug, Clone, Copy)]
pub enum DataSource {
    /// The data of a write from `skip` on. A batch numbers its writes as it admits them.
    Request {
        number: usize,
        skip: u64,
    },
    /// What the device holds at this offset.
    Device(u64),
    Zeroes,
}

/// What unfinished batches will use up.
#[derive(Default, Clone, Copy)]
struct Cost {
    thin_clusters: u64,
    metadata_bytes: u64,
}

/// What the store knows of its unfinished batches.
#[derive(Default)]
pub(super) struct Unfinished {
    /// For each cluster that is being changed, the number of its batch and its place in that.
    changes: HashMap<(VolumeId, Index), (u64, usize)>,
    cost: Cost,
    last_number: u64,
}

impl Unfinished {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }
}

struct Change {
    volume: VolumeId,
    index: Index,
    plan: Plan,
    /// The cluster that was taken for it, if any.
    taken: Option<Cluster>,
}

impl Change {
    /// There is none if the write lands in granules that the volume has by now.
    fn record(&self) -> Option<Record> {
        let is_new = self.taken.is_some() || self.plan.fill != 0;
        is_new.then_some(Record::Set(self.volume, self.index, self.plan.entry))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Commit {
    Due,
    NotNeeded,
    InPage(u32),
    GivenUp,
}

/// Writes that were planned together, and that succeed or fail together.
#[must_use = "a batch must be finished"]
pub struct Batch {
    number: u64,
    may_write: bool,
    request_count: usize,
    changes: Vec<Change>,
    data: Vec<DataWrite>,
    cost: Cost,
    unwritten_bytes: u64,
    commit: Commit,
}

impl Batch {
    /// Later batches have higher numbers.
    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn is_full(&self) -> bool {
        self.changes.len() + MAX_WRITE_CLUSTERS > MAX_BATCH_CLUSTERS
    }

    /// Reports the end of some of the batch's [`DataWrite`]s, or of a part of one.
    pub fn note_data(&mut self, len_bytes: u64, status: Status) {
        self.unwritten_bytes -= len_bytes;
        if status != Status::Ok {
            self.commit = Commit::GivenUp;
        }
    }

    /// Whether all its data has been written, or has failed.
    pub fn has_ended_data(&self) -> bool {
        self.unwritten_bytes == 0
    }

    /// A commit must never reach the device before the data that it maps.
    fn awaits_commit(&self) -> bool {
        self.commit == Commit::Due && self.has_ended_data()
    }
}

impl<H: Host> Store<H> {
    pub fn first_write_scope(&self) -> FirstWriteScope {
        match (self.has_cache, self.device.host.zeroes_are_cheap()) {
            // Allocating space on a sparse device blocks.
            _ if self.is_sparse || self.needs_checkpoint => FirstWriteScope::None,
            (false, _) => FirstWriteScope::All,
            (true, true) => FirstWriteScope::ToZeroes,
            (true, false) => FirstWriteScope::None,
        }
    }

    /// Whether the device may be written with no check or repair first.
    fn may_write_at_once(&self) -> bool {
        self.first_write_scope() != FirstWriteScope::None
            && !self.log.has_failed_page()
            && self.device.holds_lease()
            && self.device.host.cache_losses() == self.cache_losses
    }

    pub fn new_batch(&mut self) -> Batch {
        self.unfinished.last_number += 1;
        Batch {
            number: self.unfinished.last_number,
            may_write: self.may_write_at_once(),
            request_count: 0,
            changes: Vec::new(),
            data: Vec::new(),
            cost: Cost::default(),
            unwritten_bytes: 0,
            commit: Commit::Due,
        }
    }

    /// Adds a write to a batch that is neither full nor started.
    pub fn admit_write(&mut self, batch: &mut Batch, id: VolumeId, write: Command) -> Admission {
        let geometry = self.geometry();
        let spans = || geometry.spans(write.offset_bytes, write.len_bytes);
        if !batch.may_write
            || self.validate(id, write) != Status::Ok
            || write.durable && self.has_cache
            || spans().count() > MAX_WRITE_CLUSTERS
        {
            return Admission::Refused;
        }
        let volume = &self.state.volumes[&id];
        let (mut cost, mut clusters) = (Cost::default(), 0);
        for span in spans() {
            let changer = self.unfinished.changes.get(&(id, span.index)).map(|&(number, _)| number);
            if changer.is_some_and(|number| number != batch.number) {
                return Admission::Blocked;
            }
            if self.needs_flush(&volume.map, &span) || reads_external(&volume.map, &span) {
                return Admission::Refused;
            }
            if changer.is_none() && !self.state.owns(&volume.map, span.index) {
                clusters += 1;
                cost.thin_clusters += u64::from(volume.info.thin);
                cost.metadata_bytes += MIXED_BYTES + self.state.leaf_cost(&volume.map, span.index);
            }
        }
        if clusters > 0 && !(self.has_room_for(cost) && self.make_ready_at_once(clusters)) {
            return Admission::Refused;
        }
        for total in [&mut batch.cost, &mut self.unfinished.cost] {
            total.thin_clusters += cost.thin_clusters;
            total.metadata_bytes += cost.metadata_bytes;
        }
        self.written.insert(id);
        for span in spans() {
            let skip = geometry.start(span.index) + span.within.start - write.offset_bytes;
            self.plan_span(batch, id, span, skip);
        }
        batch.request_count += 1;
        Admission::Planned
    }

    /// Whether a write needs new granules that a power cut could leave with another's bytes.
    fn needs_flush(&self, map: &Map, Span { index, within }: &Span) -> bool {
        self.has_cache && {
            let entry = map.entry(*index);
            let gets_zeroed_cluster = !entry.is_mapped() && map.rest_is_zeroes(*index);
            let has_granules = map.geometry.touched(within) & !entry.top.mask == 0;
            !(gets_zeroed_cluster || has_granules && self.state.owns(map, *index))
        }
    }

    fn has_room_for(&self, more: Cost) -> bool {
        let Cost { thin_clusters, metadata_bytes } = self.unfinished.cost;
        let metadata_bytes = self.state.checkpoint_bytes() + metadata_bytes + more.metadata_bytes;
        thin_clusters + more.thin_clusters <= self.state.free_count()
            && metadata_bytes <= self.metadata_limit_bytes()
    }

    /// Plans the part of a write that lies in one cluster, and starts `skip` bytes into its data.
    fn plan_span(&mut self, batch: &mut Batch, id: VolumeId, span: Span, skip: u64) {
        let (geometry, Span { index, within }) = (self.geometry(), span);
        self.state.trims.forget(id, index);
        let place = match self.unfinished.changes.entry((id, index)) {
            Entry::Occupied(known) => known.get().1,
            Entry::Vacant(new) => {
                let map = &self.state.volumes[&id].map;
                let taken = (!self.state.owns(map, index))
                    .then(|| self.ready[0].pop_front().expect("it was made ready"));
                let plan = match taken {
                    Some(it) => Plan::moving(map, index, it, self.device.host.zeroes_are_cheap()),
                    None => Plan::in_place(map, index),
                };
                batch.changes.push(Change { volume: id, index, plan, taken });
                new.insert((batch.number, batch.changes.len() - 1)).1
            }
        };
        let plan = &mut batch.changes[place].plan;
        plan.add(geometry.touched(&within));
        batch.data.push(DataWrite {
            offset: geometry.start(plan.entry.top.cluster) + within.start,
            len: within.end - within.start,
            source: DataSource::Request { number: batch.request_count, skip },
        });
        plan.supplied.push(within);
    }

    /// Returns what the caller must write, by ascending offset. It may do so in any order, and
    /// reports to [`Batch::note_data`].
    pub fn start_batch(&self, batch: &mut Batch) -> Vec<DataWrite> {
        let mut data = std::mem::take(&mut batch.data);
        for Change { volume, index, plan, .. } in &mut batch.changes {
            let gaps = plan.gaps(&self.state.volumes[volume].map, *index);
            data.extend(gaps.map(|gap| {
                let source = match gap.place {
                    Place::Device { offset, .. } => DataSource::Device(offset),
                    Place::Zeroes => DataSource::Zeroes,
                    Place::External => unreachable!("such a write is refused"),
                };
                DataWrite { offset: gap.to, len: gap.len, source }
            }));
        }
        data.sort_unstable_by_key(|write| write.offset);
        batch.unwritten_bytes = data.iter().map(|write| write.len).sum();
        if batch.changes.iter().all(|change| change.record().is_none()) {
            batch.commit = Commit::NotNeeded;
        }
        data
    }

    /// Makes one commit of the started batches whose data is written, as far as they fit in a page.
    /// The caller writes `page` to both offsets, and then calls [`end_commit`](Self::end_commit).
    pub fn start_commit<'a>(
        &mut self,
        batches: impl Iterator<Item = &'a mut Batch>,
        page: &mut [u8; PAGE_BYTES],
    ) -> Option<PageWrite> {
        let (mut commit, mut included) = (Vec::new(), Vec::new());
        for batch in batches.filter(|batch| batch.awaits_commit()) {
            let most_bytes = batch.changes.len() * SET_BYTES;
            if commit.len() + most_bytes > PAYLOAD_BYTES {
                break;
            }
            commit.reserve(most_bytes);
            batch.changes.iter().filter_map(Change::record).for_each(|it| it.put(&mut commit));
            included.push(batch);
        }
        let may_append = !commit.is_empty() && self.may_write_at_once();
        let write = may_append.then(|| self.log.start_append(&commit, page)).flatten();
        for batch in included {
            batch.commit = write.as_ref().map_or(Commit::GivenUp, |it| Commit::InPage(it.number));
        }
        write
    }

    /// Reports that the writes to both mirrors have ended.
    pub fn end_commit(&mut self, write: PageWrite, status: Status) {
        self.log.end_append(write, status);
        if !self.has_cache {
            self.log.note_flush();
        }
    }

    /// Whether a started batch has succeeded or failed by now.
    pub fn has_ended(&self, batch: &Batch) -> bool {
        batch.has_ended_data()
            && match batch.commit {
                Commit::Due => false,
                // A commit counts only once all those before it are written too.
                Commit::InPage(number) => self.log.has_ended_through(number),
                Commit::NotNeeded | Commit::GivenUp => true,
            }
    }

    /// Finishes a batch that [has ended](Self::has_ended). Returns true if its writes are done.
    /// Otherwise they must go to [`serve`](Self::serve).
    pub fn finish_batch(&mut self, batch: Batch) -> bool {
        assert!(self.has_ended(&batch));
        for change in &batch.changes {
            self.unfinished.changes.remove(&(change.volume, change.index));
        }
        self.unfinished.cost.thin_clusters -= batch.cost.thin_clusters;
        self.unfinished.cost.metadata_bytes -= batch.cost.metadata_bytes;
        let is_done = match batch.commit {
            Commit::InPage(number) => self.log.is_whole_through(number),
            commit => commit == Commit::NotNeeded,
        };
        if is_done {
            let by_volume = batch.changes.chunk_by(|one, next| one.volume == next.volume);
            by_volume.for_each(|changes| self.apply_changes(changes));
        } else {
            self.give_back_allocated(batch.changes.iter().filter_map(|it| it.taken).collect());
        }
        is_done
    }

    /// Changes one volume's map, and publishes it.
    fn apply_changes(&mut self, changes: &[Change]) {
        let id = changes[0].volume;
        if self.has_cache && changes.iter().any(|change| change.record().is_some()) {
            self.unflushed.insert(id);
        }
        let (durability, state) = (self.durability(id), &mut self.state);
        self.device.host.update_map(id, || {
            let map = state.set_and_grant(id, changes.iter().map(|it| (it.index, it.plan.entry)));
            (map.durable, map.flushable_at) = durability;
            map.clone()
        });
    }
}

/// Whether a write touches a granule that the volume still reads from its external bdev.
fn reads_external(map: &Map, Span { index, within }: &Span) -> bool {
    !map.rest_is_zeroes(*index) && map.geometry.touched(within) & !map.entry(*index).mask() != 0
}
