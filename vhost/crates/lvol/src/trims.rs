//! Remembers trims that cover only part of a granule. A map cannot express those, so they are kept
//! here until further trims complete the granule. Forgetting one only wastes space.
//!
//! A cluster that is listed here is not written in place, so the store sees every write to it.

use crate::VolumeId;
use crate::geometry::Index;
use std::collections::BTreeMap;
use std::ops::Range;

const MAX_CLUSTERS: usize = 1 << 16;
const MAX_RANGES_IN_CLUSTER: usize = 64;

#[derive(Default)]
pub(crate) struct Trims {
    /// Bytes from each cluster's start. The ranges of one cluster do not touch each other.
    ranges: BTreeMap<(VolumeId, Index), Vec<Range<u64>>>,
}

impl Trims {
    pub fn has(&self, id: VolumeId, index: Index) -> bool {
        self.ranges.contains_key(&(id, index))
    }

    /// Takes out the ranges that touch `range`, and returns them joined with it.
    pub fn take_joined(&mut self, id: VolumeId, index: Index, range: Range<u64>) -> Range<u64> {
        let Some(ranges) = self.ranges.get_mut(&(id, index)) else { return range };
        let Range { start, end } = range;
        let touching = ranges.extract_if(.., |other| other.start <= end && start <= other.end);
        let joined =
            touching.fold(range, |all, other| all.start.min(other.start)..all.end.max(other.end));
        if ranges.is_empty() {
            self.forget(id, index);
        }
        joined
    }

    pub fn add(&mut self, id: VolumeId, index: Index, range: Range<u64>) {
        if self.ranges.len() >= MAX_CLUSTERS && !self.has(id, index) {
            self.ranges.pop_first();
        }
        let ranges = self.ranges.entry((id, index)).or_default();
        if ranges.len() < MAX_RANGES_IN_CLUSTER {
            ranges.push(range);
        }
    }

    /// Returns whether there was anything to forget.
    pub fn forget(&mut self, id: VolumeId, index: Index) -> bool {
        self.ranges.remove(&(id, index)).is_some()
    }

    /// Forgets a volume's clusters from `first` on.
    pub fn truncate(&mut self, id: VolumeId, first: Index) {
        self.ranges.retain(|&(volume, index), _| volume != id || index < first);
    }
}
