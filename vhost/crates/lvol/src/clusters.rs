//! Tracks which clusters of the device are in use. This is never stored: opening a store counts the
//! references again, so a crash cannot leak a cluster.
//!
//! A cluster that loses a reference is *held* until the store next syncs. Until then a power cut
//! could bring the reference back, and I/O through it may still be in flight. A held cluster is
//! neither allocated nor written in place.
//!
//! A cluster that loses its last reference is *dirty* until it is cleared or reused. On a sparse
//! device, some free clusters are *reserved*: their space is allocated and kept for thick volumes.

use crate::ClearMethod;
use crate::geometry::Cluster;
use std::ops::Range;

const HELD: u32 = 1 << 31;
/// Taken for an allocation that is not committed yet.
const TAKEN: u32 = 1 << 30;
const RESERVED: u32 = 1 << 29;
/// Part of one of the log's segments.
const METADATA: u32 = 1 << 28;
/// This flag and the next two mark a dirty cluster, and say how to clear it.
const TO_ZERO: u32 = 1 << 27;
const TO_UNMAP: u32 = 1 << 26;
const TO_LEAVE: u32 = 1 << 25;
const PENDING: u32 = TO_ZERO | TO_UNMAP;
const DIRTY: u32 = PENDING | TO_LEAVE;
const COUNT: u32 = TO_LEAVE - 1;

fn dirty_flag(method: ClearMethod) -> u32 {
    match method {
        ClearMethod::WriteZeroes => TO_ZERO,
        ClearMethod::Unmap => TO_UNMAP,
        ClearMethod::None => TO_LEAVE,
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Counts {
    /// Clusters that a volume refers to, and those of the log's segments.
    pub used: u64,
    pub reserved: u64,
    /// Dirty, and not reserved.
    pub dirty: u64,
    /// Dirty, with a method other than none.
    pub pending: u64,
    pub to_zero: u64,
}

impl Counts {
    fn add(&mut self, word: u32, sign: i64) {
        let step = |count: &mut u64, applies: bool| {
            *count = count.wrapping_add_signed(sign * i64::from(applies));
        };
        step(&mut self.used, word & (COUNT | METADATA) != 0);
        step(&mut self.reserved, word & RESERVED != 0);
        step(&mut self.dirty, word & DIRTY != 0 && word & RESERVED == 0);
        step(&mut self.pending, word & PENDING != 0);
        step(&mut self.to_zero, word & TO_ZERO != 0);
    }
}

#[derive(Debug)]
pub(crate) struct Clusters {
    /// For each cluster, its flags and the number of leaves that refer to it. The list ends at the
    /// highest cluster that was ever used.
    words: Vec<u32>,
    total: u32,
    /// The header and the metadata areas.
    metadata: [Range<Cluster>; 2],
    counts: Counts,
    held: Vec<Cluster>,
    /// Search hints: no free, reserved or pending cluster lies below the respective one.
    first_free: Cluster,
    first_reserved: Cluster,
    first_pending: Cluster,
}

impl Clusters {
    pub fn new(total: u32, metadata: [Range<Cluster>; 2]) -> Self {
        let (words, counts, held) = Default::default();
        let (first_free, first_reserved, first_pending) = (0, total, total);
        Self { words, total, metadata, counts, held, first_free, first_reserved, first_pending }
    }

    pub fn reshape(&mut self, total: u32, metadata: [Range<Cluster>; 2]) {
        (self.total, self.metadata, self.first_free) = (total, metadata, 0);
    }

    fn word(&self, cluster: Cluster) -> u32 {
        self.words.get(cluster as usize).copied().unwrap_or(0)
    }

    /// Every change to a word goes through here, so that the counts and search hints stay right.
    fn update(&mut self, cluster: Cluster, change: impl FnOnce(u32) -> u32) {
        let needed = cluster as usize + 1;
        if needed > self.words.len() {
            self.words.resize(needed, 0);
        }
        let old = self.words[cluster as usize];
        let new = change(old);
        self.words[cluster as usize] = new;
        self.counts.add(old, -1);
        self.counts.add(new, 1);
        let lower = |first: &mut Cluster, applies: bool| {
            if applies {
                *first = cluster.min(*first);
            }
        };
        lower(&mut self.first_free, new & !DIRTY == 0);
        lower(&mut self.first_reserved, new & RESERVED != 0);
        lower(&mut self.first_pending, new & PENDING != 0);
    }

    /// The clusters from `from` on that have any of `flags`.
    fn flagged(&self, from: Cluster, flags: u32) -> impl Iterator<Item = Cluster> {
        (from..self.words.len() as Cluster).filter(move |&cluster| self.word(cluster) & flags != 0)
    }

    pub fn is_data(&self, cluster: Cluster) -> bool {
        cluster < self.total && !self.metadata.iter().any(|range| range.contains(&cluster))
    }

    pub fn data_count(&self) -> u64 {
        u64::from(self.total) - self.metadata.iter().map(|range| range.len() as u64).sum::<u64>()
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub fn references(&self, cluster: Cluster) -> u32 {
        self.word(cluster) & COUNT
    }

    /// Whether one leaf alone refers to the cluster, and no power cut can change that.
    pub fn is_exclusive(&self, cluster: Cluster) -> bool {
        self.word(cluster) == 1
    }

    pub fn is_free(&self, cluster: Cluster) -> bool {
        self.word(cluster) & !DIRTY == 0 && self.is_data(cluster)
    }

    pub fn is_reserved(&self, cluster: Cluster) -> bool {
        self.word(cluster) & RESERVED != 0
    }

    pub fn has_held(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn add_reference(&mut self, cluster: Cluster) {
        self.update(cluster, |word| (word & (HELD | COUNT)) + 1);
    }

    /// `method` says how to clear the cluster if this was its last reference.
    pub fn drop_reference(&mut self, cluster: Cluster, method: ClearMethod) {
        if self.word(cluster) & HELD == 0 {
            self.held.push(cluster);
        }
        let dirty = if self.references(cluster) == 1 { dirty_flag(method) } else { 0 };
        self.update(cluster, |word| (word - 1) | HELD | dirty);
    }

    /// Releases every held cluster.
    pub fn release(&mut self) {
        for cluster in std::mem::take(&mut self.held) {
            self.update(cluster, |word| word & !HELD);
        }
    }

    /// Takes the lowest free cluster, or the lowest reserved one, for an allocation.
    pub fn take(&mut self, reserved: bool) -> Option<Cluster> {
        let cluster = if reserved {
            let is_usable = |&cluster: &Cluster| self.word(cluster) & (HELD | TAKEN) == 0;
            let found = self.flagged(self.first_reserved, RESERVED).find(is_usable);
            // If this skips a held cluster, releasing that cluster lowers the hint again.
            self.first_reserved = found.unwrap_or(self.total);
            found
        } else {
            let found = (self.first_free..self.total).find(|&cluster| self.is_free(cluster));
            self.first_free = found.unwrap_or(self.total);
            found
        }?;
        self.update(cluster, |word| word | TAKEN);
        Some(cluster)
    }

    /// Undoes `take`. It has no effect on a cluster that has since gained a reference.
    pub fn give_back(&mut self, cluster: Cluster) {
        self.update(cluster, |word| word & !TAKEN);
    }

    /// How many clusters are taken and not yet committed.
    pub fn taken_count(&self) -> usize {
        self.flagged(0, TAKEN).count()
    }

    /// Assigns a taken cluster to the log's segments, or frees one of their clusters.
    pub fn set_metadata(&mut self, cluster: Cluster, is_metadata: bool) {
        self.update(cluster, |_| if is_metadata { METADATA } else { TO_UNMAP });
    }

    /// Keeps a cluster that nothing refers to for thick volumes, or stops doing so.
    pub fn set_reserved(&mut self, cluster: Cluster, is_reserved: bool) {
        self.update(cluster, |word| match (is_reserved, word & DIRTY) {
            (true, _) => word & !TAKEN | RESERVED,
            (false, 0) => word & !RESERVED | TO_UNMAP,
            (false, _) => word & !RESERVED,
        });
    }

    pub fn reserved(&self) -> impl Iterator<Item = Cluster> {
        self.flagged(0, RESERVED).take(self.counts.reserved as usize)
    }

    /// How a cluster is to be cleared, if it is dirty.
    pub fn clear_method(&self, cluster: Cluster) -> Option<ClearMethod> {
        ClearMethod::ALL.into_iter().find(|&method| self.word(cluster) & dirty_flag(method) != 0)
    }

    /// Marks an unreferenced cluster as dirty, or with `None`, as clean.
    pub fn set_clear_method(&mut self, cluster: Cluster, method: Option<ClearMethod>) {
        self.update(cluster, |word| word & !DIRTY | method.map_or(0, dirty_flag));
    }

    pub fn dirty(&self, method: ClearMethod) -> impl Iterator<Item = Cluster> {
        self.flagged(0, dirty_flag(method))
    }

    /// Up to `count` clusters that wait to be cleared and are neither held nor taken.
    pub fn pending(&mut self, count: usize) -> Vec<Cluster> {
        let first = self.flagged(self.first_pending, PENDING).next();
        self.first_pending = first.unwrap_or(self.total);
        let all = self.flagged(self.first_pending, PENDING).take(self.counts.pending as usize);
        all.filter(|&cluster| self.word(cluster) & (HELD | TAKEN) == 0).take(count).collect()
    }

    /// Up to `count` free clusters whose space a sparse device could get back.
    pub fn reclaimable(&self, count: usize) -> Vec<Cluster> {
        let all = self.flagged(self.first_free, DIRTY).filter(|&cluster| self.is_free(cluster));
        all.take(count.min(self.counts.dirty as usize)).collect()
    }

    /// Whether the running counts match a recount of the words.
    pub fn counts_add_up(&self) -> bool {
        let mut counts = Counts::default();
        self.words.iter().for_each(|&word| counts.add(word, 1));
        counts == self.counts
    }
}
