//! Allocation and copy-on-write: moves granules into clusters that their volume owns. Many are
//! planned together as one round, so that they share one flush and one commit.
//!
//! Safety rests on the order: write the data, flush, then commit. A map that survives a power cut
//! therefore never points at data that did not. A device without a cache needs no flush for that.

use super::{SCRATCH_BYTES, Store};
use crate::entry::Entry;
use crate::format::record::{MIXED_BYTES, Record};
use crate::geometry::{Cluster, Index, Mask};
use crate::map::LEAF_ENTRIES;
use crate::{Error, Host, Map, Place, Transfer, VolumeId};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use uuid::Uuid;

/// The planned change to one cluster of a volume.
pub(super) struct Plan {
    pub entry: Entry,
    /// The granules that are new in the top piece and must be written before it is committed.
    pub fill: Mask,
    /// The bytes of the cluster that requests supply. The rest of `fill` is copied.
    pub supplied: Vec<Range<u64>>,
    /// Whether the top cluster is known to be all zeroes.
    is_zeroed: bool,
}

/// A part of a plan's new granules that no request writes, so it must keep what it shows now.
pub(super) struct Gap {
    /// Where its bytes are now.
    pub place: Place,
    /// Its offset in the volume, and the offset on the device that its bytes must be copied to.
    pub at: u64,
    pub to: u64,
    pub len: u64,
}

impl Plan {
    /// For a cluster whose top piece the volume owns.
    pub fn in_place(map: &Map, index: Index) -> Self {
        Self { entry: map.entry(index), fill: 0, supplied: Vec::new(), is_zeroed: false }
    }

    /// For a cluster that gets `top` as its new top piece.
    pub fn moving(map: &Map, index: Index, top: Cluster, is_zeroed: bool) -> Self {
        let (old, supplied) = (map.entry(index), Vec::new());
        if is_zeroed && !old.is_mapped() && map.rest_is_zeroes(index) {
            // It already holds what the volume should show, so it needs no fill and no flush.
            let entry = Entry::whole(top, map.geometry.full_mask());
            return Self { entry, fill: 0, supplied, is_zeroed };
        }
        let entry = old.with_new_top(top);
        Self { entry, fill: entry.top.mask, supplied, is_zeroed }
    }

    /// Puts these granules in the top piece.
    pub fn add(&mut self, mask: Mask) {
        self.fill |= mask & !self.entry.top.mask;
        self.entry = self.entry.with_top_granules(mask);
    }

    /// The gaps that must be written. `map` is the volume's map before the change.
    pub fn gaps(&mut self, map: &Map, index: Index) -> impl Iterator<Item = Gap> {
        self.supplied.sort_by_key(|range| range.start);
        let Self { entry, fill, ref supplied, is_zeroed } = *self;
        let (start, top_start) = (map.geometry.start(index), map.geometry.start(entry.top.cluster));
        let ranges = map.geometry.runs(fill).flat_map(|run| uncovered(run, supplied));
        ranges
            .flat_map(move |range| map.extents(start + range.start, range.end - range.start))
            .filter(move |(place, ..)| !(is_zeroed && *place == Place::Zeroes))
            .map(move |(place, at, len)| Gap { place, at, to: top_start + (at - start), len })
    }
}

enum Source {
    Device(u64),
    External(Uuid, u64),
    Zeroes,
}

/// Bytes that pass through the scratch buffer on their way to `to`.
struct Copy {
    source: Source,
    to: u64,
    len: usize,
}

#[derive(Default)]
pub(super) struct Round {
    pub plans: BTreeMap<(VolumeId, Index), Plan>,
    copies: Vec<Copy>,
    taken: Vec<Cluster>,
    /// What the plans will use up once they are committed.
    thin_clusters: u64,
    metadata_bytes: u64,
    leaves: BTreeSet<(VolumeId, usize)>,
}

impl Round {
    /// Plans a write of zeroes to a range of the device.
    pub fn zero(&mut self, to: u64, len: u64) {
        self.copy(to, len, |_| Source::Zeroes);
    }

    fn copy(&mut self, to: u64, len: u64, source: impl Fn(u64) -> Source) {
        for done in (0..len).step_by(SCRATCH_BYTES) {
            let len = SCRATCH_BYTES.min((len - done) as usize);
            self.copies.push(Copy { source: source(done), to: to + done, len });
        }
    }
}

/// The parts of `range` that are in none of `sorted`.
fn uncovered(range: Range<u64>, sorted: &[Range<u64>]) -> impl Iterator<Item = Range<u64>> {
    let Range { start: mut from, end } = range;
    let parts = sorted.iter().cloned().chain(std::iter::once(end..end)).map(move |cover| {
        let part = from..cover.start.min(end);
        from = from.max(cover.end);
        part
    });
    parts.filter(|part| !part.is_empty())
}

impl<H: Host> Store<H> {
    /// Plans to make these granules of a volume's clusters its own. Without enough space for all,
    /// it plans none.
    pub(super) fn plan(
        &mut self,
        round: &mut Round,
        id: VolumeId,
        wanted: &[(Index, Mask)],
    ) -> Result<(), Error> {
        match self.admit(round, id, wanted) {
            Err(Error::NoSpace { .. } | Error::MetadataFull) => {
                // A held cluster may turn out to belong to this volume alone once it is released.
                self.sync()?;
                self.admit(round, id, wanted)?;
            }
            result => result?,
        }
        for &(index, mask) in wanted {
            if !round.plans.contains_key(&(id, index)) {
                let plan = self.first_plan(round, id, index)?;
                round.plans.insert((id, index), plan);
            }
            round.plans.get_mut(&(id, index)).expect("just made").add(mask);
        }
        Ok(())
    }

    /// Adds the clusters and metadata that `wanted` needs to the round, if the store has room.
    fn admit(
        &mut self,
        round: &mut Round,
        id: VolumeId,
        wanted: &[(Index, Mask)],
    ) -> Result<(), Error> {
        let volume = self.volume(id)?;
        let (mut clusters, mut bytes, mut leaves) = (0, 0, BTreeSet::new());
        for &(index, _) in
            wanted.iter().filter(|(index, _)| !round.plans.contains_key(&(id, *index)))
        {
            // An entry that the volume owns can only gain granules, which never needs more
            // metadata.
            if !self.state.owns(&volume.map, index) {
                let leaf = (id, index as usize / LEAF_ENTRIES);
                if !round.leaves.contains(&leaf) && leaves.insert(leaf) {
                    bytes += self.state.leaf_cost(&volume.map, index);
                }
                bytes += MIXED_BYTES;
                clusters += u64::from(volume.info.thin);
            }
        }
        let (all_clusters, all_bytes) =
            (round.thin_clusters + clusters, round.metadata_bytes + bytes);
        if clusters > 0 {
            self.check_free(all_clusters)?;
            self.make_metadata_room(all_bytes, all_clusters)?;
        } else {
            self.make_metadata_margin(all_bytes, all_clusters)?;
        }
        round.thin_clusters += clusters;
        round.metadata_bytes += bytes;
        round.leaves.append(&mut leaves);
        Ok(())
    }

    fn first_plan(&mut self, round: &mut Round, id: VolumeId, index: Index) -> Result<Plan, Error> {
        let volume = self.volume(id)?;
        if self.state.owns(&volume.map, index) {
            return Ok(Plan::in_place(&volume.map, index));
        }
        let cluster = self.take_cluster(!volume.info.thin)?;
        round.taken.push(cluster);
        Ok(Plan::moving(&self.volume(id)?.map, index, cluster, self.device.host.zeroes_are_cheap()))
    }

    /// Writes `payloads` and whatever else the plans need, and commits them.
    pub(super) fn execute_round(
        &mut self,
        mut round: Round,
        payloads: Vec<Transfer<'_, H::Payload>>,
    ) -> Result<(), Error> {
        let plans = std::mem::take(&mut round.plans);
        let needs_flush = self.has_cache && plans.values().any(|plan| plan.fill != 0);
        let (mut records, mut keys) = (Vec::new(), Vec::new());
        for ((id, index), plan) in plans {
            if plan.entry != self.volume(id)?.map.entry(index) {
                records.push(Record::Set(id, index, plan.entry));
            }
            keys.push((id, index));
            self.plan_copies(&mut round, id, index, plan);
        }
        let written = self.repair_log().and_then(|()| self.write_data(&round.copies, payloads));
        if let Err(error) = written.and_then(|()| if needs_flush { self.flush() } else { Ok(()) }) {
            self.give_back_allocated(round.taken);
            return Err(error);
        }
        self.commit(records)?;
        for (id, index) in keys {
            // From now on, writes in place can change the volume without the store seeing them.
            if !self.state.volumes[&id].info.read_only {
                self.written.insert(id);
            }
            self.state.grant(id, index);
        }
        Ok(())
    }

    /// Plans copies of the old data into the parts of the new granules that no request writes.
    fn plan_copies(&self, round: &mut Round, id: VolumeId, index: Index, mut plan: Plan) {
        let volume = &self.state.volumes[&id];
        for Gap { place, at, to, len } in plan.gaps(&volume.map, index) {
            match (place, volume.info.external) {
                (Place::Device { offset, .. }, _) => {
                    round.copy(to, len, |done| Source::Device(offset + done))
                }
                (Place::External, Some(external)) => {
                    round.copy(to, len, |done| Source::External(external.uuid, at + done))
                }
                _ => round.zero(to, len),
            }
        }
    }

    /// Copies in batches that fit the scratch buffer. The payloads are written with the first
    /// batch.
    fn write_data(
        &mut self,
        mut copies: &[Copy],
        mut payloads: Vec<Transfer<'_, H::Payload>>,
    ) -> Result<(), Error> {
        while !copies.is_empty() || !payloads.is_empty() {
            let (mut reads, mut count, mut rest) = (Vec::new(), 0, &mut self.scratch[..]);
            for copy in copies {
                let Some(into) = rest.split_off_mut(..copy.len) else { break };
                match copy.source {
                    Source::Device(offset) => reads.push(Transfer::Read { offset, into }),
                    Source::External(source, offset) => {
                        reads.push(Transfer::ReadExternal { source, offset, into })
                    }
                    Source::Zeroes => into.fill(0),
                }
                count += 1;
            }
            self.device.run(reads)?;
            let (mut writes, mut rest) = (std::mem::take(&mut payloads), &self.scratch[..]);
            for copy in copies.split_off(..count).expect("they were counted") {
                let from = rest.split_off(..copy.len).expect("it fitted for the read");
                writes.push(Transfer::Write { offset: copy.to, from });
            }
            self.device.run(writes)?;
        }
        Ok(())
    }
}
