//! The requests that a map cannot serve: first writes, copy-on-write, unmap and write-zeroes.

use super::Store;
use super::plan::Round;
use crate::entry::Entry;
use crate::format::record::{MIXED_BYTES, Record};
use crate::geometry::{Index, Mask, Span};
use crate::map::LEAF_ENTRIES;
use crate::{Error, Host, Map, Place, Transfer, VolumeId};
use bdev::{Command, Op, Status};
use std::collections::{BTreeMap, BTreeSet};

pub struct Request<'a, P> {
    pub volume: VolumeId,
    /// Not a read or a flush, and not empty.
    pub command: Command,
    pub payload: &'a P,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Done(Status),
    /// The volume's new map has room for the write, which is still to be done.
    Retry,
}

/// The granules of a span that can be made to read as zeroes by changing the map alone.
fn erasable(map: &Map, span: &Span) -> std::ops::Range<u64> {
    let whole = span.within == (0..map.geometry.cluster_bytes());
    // Writes keep this true, so what was left to the map before a round can still be erased after.
    let hides_outside = map.entry(span.index).mask() == map.geometry.full_mask();
    match whole || hides_outside || map.rest_is_zeroes(span.index) {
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
    /// Serves requests together. Whatever is `Done` without an error survives the death of the
    /// process, and if it is durable, power loss.
    pub fn serve(&mut self, requests: &[Request<'_, H::Payload>]) -> Vec<Outcome> {
        let mut outcomes: Vec<_> =
            requests.iter().map(|request| Outcome::Done(self.vet(request))).collect();
        let served = self.serve_together(requests, &mut outcomes);
        self.publish();
        match served {
            Ok(()) => outcomes,
            // One request's bad sector must not fail the others.
            Err(_) if requests.len() > 1 => {
                requests.chunks(1).flat_map(|one| self.serve(one)).collect()
            }
            Err(error) => vec![Outcome::Done(error.status()); requests.len()],
        }
    }

    fn vet(&self, request: &Request<'_, H::Payload>) -> Status {
        let Command { offset_bytes, len_bytes, .. } = request.command;
        match self.volume(request.volume) {
            Err(_) => Status::Failed,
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
        const GOING: Outcome = Outcome::Done(Status::Ok);
        self.heal()?;
        let (mut round, mut payloads) = (Round::default(), Vec::new());
        for (request, outcome) in
            requests.iter().zip(&mut *outcomes).filter(|(_, outcome)| **outcome == GOING)
        {
            *outcome = self
                .plan_request(&mut round, request, &mut payloads)
                .unwrap_or_else(|error| Outcome::Done(error.status()));
        }
        self.carry_out(round, payloads)?;

        let mut erasure = Erasure::default();
        let mut is_durable = false;
        for (request, outcome) in
            requests.iter().zip(outcomes).filter(|(_, outcome)| **outcome == GOING)
        {
            is_durable |= request.command.durable;
            if request.command.op != Op::Write && !self.plan_erasure(&mut erasure, request) {
                *outcome = Outcome::Done(Status::NoSpace);
            }
        }
        self.commit(
            erasure
                .entries
                .into_iter()
                .map(|((id, index), entry)| Record::Set(id, index, entry))
                .collect(),
        )?;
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
        self.plan(round, id, &wanted)?;

        let fills = wanted.iter().any(|&(index, mask)| round.plans[&(id, index)].fill & mask != 0);
        if command.op == Op::Write && !fills && !command.durable {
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

    /// Plans to take a request's whole granules out of the map. Returns false, having planned a
    /// part, if the metadata has no room for the rest.
    fn plan_erasure(&self, erasure: &mut Erasure, request: &Request<'_, H::Payload>) -> bool {
        let (id, geometry) = (request.volume, self.geometry());
        let map = &self.state.volumes[&id].map;
        for span in geometry.spans(request.command.offset_bytes, request.command.len_bytes) {
            let (index, mask) = (span.index, geometry.touched(&erasable(map, &span)));
            let old =
                erasure.entries.get(&(id, index)).copied().unwrap_or_else(|| map.entry(index));
            let mut new = old.without(mask);
            new.zeroed |= mask != 0 && geometry.start(index) < map.external_bytes;
            if new == old {
                continue;
            }
            let leaf = (id, index as usize / LEAF_ENTRIES);
            let mut cost = if new == Entry::default() { 0 } else { MIXED_BYTES };
            if !erasure.leaves.contains(&leaf) {
                cost += self.state.leaf_cost(map, index);
            }
            if !self.has_metadata_margin(erasure.metadata_bytes + cost) {
                return false;
            }
            erasure.metadata_bytes += cost;
            erasure.leaves.insert(leaf);
            erasure.entries.insert((id, index), new);
        }
        true
    }
}

#[derive(Default)]
struct Erasure {
    entries: BTreeMap<(VolumeId, Index), Entry>,
    leaves: BTreeSet<(VolumeId, usize)>,
    metadata_bytes: u64,
}
