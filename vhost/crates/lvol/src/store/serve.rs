//! The requests that a map cannot serve: first writes, copy-on-write, unmap, write-zeroes, and
//! the flushes that depend on the log.

use super::Store;
use super::plan::Round;
use crate::entry::Entry;
use crate::format::record::{MIXED_BYTES, RESERVED_BYTES, Record, runs_of};
use crate::geometry::{Cluster, Index, Mask, Span};
use crate::map::LEAF_ENTRIES;
use crate::{Error, Host, Map, Place, Transfer, VolumeId};
use bdev::{Command, Op, Status};
use std::collections::{BTreeMap, BTreeSet};

pub struct Request<'a, P> {
    pub volume: VolumeId,
    /// It must not be a read, and only a flush may have a length of zero.
    pub command: Command,
    pub payload: &'a P,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Done(Status),
    /// The volume's new map has space for the write. The caller must submit it again.
    Retry,
}

/// The granules of a span that can be made to read as zeroes by changing the map alone.
fn erasable(map: &Map, span: &Span) -> std::ops::Range<u64> {
    let whole = span.within == (0..map.geometry.cluster_bytes());
    // Writes never make this false, so a range that is erasable before a round still is after it.
    let hides_external = map.entry(span.index).mask() == map.geometry.full_mask();
    match whole || hides_external || map.rest_is_zeroes(span.index) {
        true => map.geometry.inner(&span.within),
        false => span.within.end..span.within.end,
    }
}

/// The spans in which a request needs bytes written.
fn spans_to_write(map: &Map, command: Command) -> Vec<Span> {
    let spans = map.geometry.spans(command.offset_bytes, command.len_bytes);
    match command.op {
        Op::Write => spans.collect(),
        Op::WriteZeroes | Op::UnmapZeroes => {
            let edges = spans.flat_map(|span| {
                let (erased, index) = (erasable(map, &span), span.index);
                [span.within.start..erased.start, erased.end..span.within.end]
                    .map(|within| Span { index, within })
            });
            let has_data = |Span { index, within }: &Span| {
                let mut extents = map
                    .extents(map.geometry.start(*index) + within.start, within.end - within.start);
                extents.any(|(place, ..)| place != Place::Zeroes)
            };
            edges.filter(has_data).collect()
        }
        _ => Vec::new(),
    }
}

impl<H: Host> Store<H> {
    /// Serves a batch of requests. One that is `Done` without an error survives a crash of the
    /// process, and if it is durable, also power loss.
    pub fn serve(&mut self, requests: &[Request<'_, H::Payload>]) -> Vec<Outcome> {
        let mut outcomes: Vec<_> =
            requests.iter().map(|it| Outcome::Done(self.validate(it.volume, it.command))).collect();
        let served = self.serve_together(requests, &mut outcomes);
        self.note_cache_losses();
        let is_flush = |request: &Request<'_, H::Payload>| request.command.op == Op::Flush;
        let flushed: Vec<_> =
            requests.iter().filter(|it| is_flush(it)).map(|it| it.volume).collect();
        let has_lost: Vec<_> =
            requests.iter().map(|it| self.flush_failures.contains(&it.volume)).collect();
        self.flush_failures.retain(|id| !flushed.contains(id));
        self.publish();
        for ((request, outcome), has_lost) in requests.iter().zip(&mut outcomes).zip(has_lost) {
            *outcome = match &served {
                // A second try would succeed, and hide that writes may have been lost.
                _ if is_flush(request) && has_lost => Outcome::Done(Status::Failed),
                Ok(()) => *outcome,
                // One request's bad sector must not fail the others.
                Err(_) if requests.len() > 1 && !is_flush(request) => {
                    self.serve(std::slice::from_ref(request))[0]
                }
                Err(error) => Outcome::Done(error.status()),
            };
        }
        outcomes
    }

    pub(super) fn validate(&self, id: VolumeId, command: Command) -> Status {
        let Command { op, offset_bytes, len_bytes, .. } = command;
        match self.volume(id) {
            Err(_) => Status::Failed,
            Ok(_) if op == Op::Flush => Status::Ok,
            Ok(volume) if volume.info.read_only => Status::ReadOnly,
            Ok(volume)
                if offset_bytes + len_bytes > self.geometry().start(volume.info.size_clusters) =>
            {
                Status::OutOfRange
            }
            Ok(_) => Status::Ok,
        }
    }

    fn serve_together(
        &mut self,
        requests: &[Request<'_, H::Payload>],
        outcomes: &mut [Outcome],
    ) -> Result<(), Error> {
        const IN_PROGRESS: Outcome = Outcome::Done(Status::Ok);
        let is_in_progress = |(request, outcome): &(&Request<'_, H::Payload>, &mut Outcome)| {
            **outcome == IN_PROGRESS && request.command.op != Op::Flush
        };
        let has_flush = requests.iter().any(|request| request.command.op == Op::Flush);
        self.begin()?;
        let (mut round, mut payloads) = (Round::default(), Vec::new());
        for (request, outcome) in requests.iter().zip(&mut *outcomes).filter(is_in_progress) {
            self.written.insert(request.volume);
            *outcome = self
                .plan_request(&mut round, request, &mut payloads)
                .unwrap_or_else(|error| Outcome::Done(error.status()));
        }
        self.execute_round(round, payloads)?;

        let (mut erasure, mut is_durable) = (Erasure::default(), has_flush);
        for (request, outcome) in requests.iter().zip(outcomes).filter(is_in_progress) {
            is_durable |= request.command.durable && self.has_cache;
            if request.command.op != Op::Write {
                match self.plan_erasure(&mut erasure, request) {
                    Err(Error::MetadataFull) => *outcome = Outcome::Done(Status::NoSpace),
                    result => result?,
                }
            }
        }
        self.commit(erasure.into_records())?;
        if is_durable { self.flush() } else { Ok(()) }
    }

    fn plan_request<'a>(
        &mut self,
        round: &mut Round,
        request: &Request<'a, H::Payload>,
        payloads: &mut Vec<Transfer<'a, H::Payload>>,
    ) -> Result<Outcome, Error> {
        let Request { volume: id, command, payload } = *request;
        let geometry = self.geometry();
        let spans = spans_to_write(&self.volume(id)?.map, command);
        let mut wanted: Vec<(Index, Mask)> =
            spans.iter().map(|span| (span.index, geometry.touched(&span.within))).collect();
        wanted.dedup_by(|next, first| {
            next.0 == first.0 && {
                first.1 |= next.1;
                true
            }
        });
        let mut was_trimmed = false;
        for &(index, _) in wanted.iter().filter(|_| command.op == Op::Write) {
            was_trimmed |= self.state.trims.forget(id, index);
        }
        self.plan(round, id, &wanted)?;

        let fills = wanted.iter().any(|&(index, mask)| round.plans[&(id, index)].fill & mask != 0);
        // A write to a cluster that keeps being trimmed could be retried forever, so it is done
        // here.
        if command.op == Op::Write && !fills && !command.durable && !was_trimmed {
            return Ok(Outcome::Retry);
        }
        for Span { index, within } in spans {
            let plan = round.plans.get_mut(&(id, index)).expect("it was planned");
            let (offset, len) =
                (geometry.start(plan.entry.top.cluster) + within.start, within.end - within.start);
            let skip = geometry.start(index) + within.start - command.offset_bytes;
            plan.supplied.push(within);
            match command.op {
                Op::Write => payloads.push(Transfer::WritePayload { offset, payload, skip, len }),
                _ => round.zero(offset, len),
            }
        }
        Ok(Outcome::Done(Status::Ok))
    }

    /// Plans to unmap the granules that a request covers, alone or together with earlier trims. If
    /// the metadata runs out of room, the part that was already planned stays planned.
    fn plan_erasure(
        &mut self,
        erasure: &mut Erasure,
        request: &Request<'_, H::Payload>,
    ) -> Result<(), Error> {
        let (id, geometry) = (request.volume, self.geometry());
        let volume = self.volume(id)?;
        // A thick volume keeps the space of a cluster that it trims.
        let (map, keeps_space) = (volume.map.clone(), self.is_sparse && !volume.info.thin);
        for Span { index, within } in
            geometry.spans(request.command.offset_bytes, request.command.len_bytes)
        {
            let span = Span { index, within: self.state.trims.take_joined(id, index, within) };
            let mask = geometry.touched(&erasable(&map, &span));
            let old =
                erasure.entries.get(&(id, index)).copied().unwrap_or_else(|| map.entry(index));
            let mut new = old.without(mask);
            new.zeroed |= mask != 0 && geometry.start(index) < map.external_bytes;
            let shows_external = !new.zeroed && geometry.start(index) < map.external_bytes;
            if shows_external || new.mask() & geometry.touched(&span.within) != 0 {
                self.state.note_trim(id, index, span.within);
            }
            if new == old {
                continue;
            }
            let leaf = (id, index as usize / LEAF_ENTRIES);
            let kept =
                (keeps_space && old.is_mapped() && !new.is_mapped()).then_some(old.top.cluster);
            let mut cost = if new == Entry::default() { 0 } else { MIXED_BYTES };
            cost += kept.map_or(0, |_| RESERVED_BYTES);
            if !erasure.leaves.contains(&leaf) {
                cost += self.state.leaf_cost(&map, index);
            }
            self.make_metadata_margin(erasure.metadata_bytes + cost, 0)?;
            erasure.metadata_bytes += cost;
            erasure.leaves.insert(leaf);
            erasure.entries.insert((id, index), new);
            erasure.kept.extend(kept);
        }
        Ok(())
    }
}

#[derive(Default)]
struct Erasure {
    entries: BTreeMap<(VolumeId, Index), Entry>,
    /// The freed clusters that are to be reserved.
    kept: BTreeSet<Cluster>,
    leaves: BTreeSet<(VolumeId, usize)>,
    metadata_bytes: u64,
}

impl Erasure {
    fn into_records(self) -> Vec<Record> {
        let sets =
            self.entries.into_iter().map(|((id, index), entry)| Record::Set(id, index, entry));
        sets.chain((!self.kept.is_empty()).then(|| Record::Reserve(runs_of(self.kept)))).collect()
    }
}
