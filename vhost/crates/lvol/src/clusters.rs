//! Which clusters of the device are in use. It is never stored: opening a store counts afresh, so
//! a crash cannot leak a cluster.
//!
//! A cluster that loses a reference is *held*: a power cut could bring the reference back, and
//! I/O through it may still be in flight. Until the store has settled, a held cluster is neither
//! given out nor written in place.

use crate::geometry::Cluster;
use std::ops::Range;

const HELD: u32 = 1 << 31;
/// Set aside for an allocation that is not committed yet.
const TAKEN: u32 = 1 << 30;
const COUNT: u32 = TAKEN - 1;

#[derive(Debug)]
pub(crate) struct Clusters {
    /// For each cluster, how many leaves refer to it, and the two flags. Only as long as the last
    /// cluster that was ever used needs.
    words: Vec<u32>,
    total: u32,
    /// The header and the metadata areas.
    metadata: [Range<Cluster>; 2],
    used: u64,
    held: Vec<Cluster>,
    /// No cluster before this one is free.
    first_free: Cluster,
}

impl Clusters {
    pub fn new(total: u32, metadata: [Range<Cluster>; 2]) -> Self {
        Self { words: Vec::new(), total, metadata, used: 0, held: Vec::new(), first_free: 0 }
    }

    pub fn reshape(&mut self, total: u32, metadata: [Range<Cluster>; 2]) {
        (self.total, self.metadata, self.first_free) = (total, metadata, 0);
    }

    fn word(&self, cluster: Cluster) -> u32 {
        self.words.get(cluster as usize).copied().unwrap_or(0)
    }

    fn word_mut(&mut self, cluster: Cluster) -> &mut u32 {
        let needed = cluster as usize + 1;
        if needed > self.words.len() {
            self.words.resize(needed, 0);
        }
        &mut self.words[cluster as usize]
    }

    pub fn is_data(&self, cluster: Cluster) -> bool {
        cluster < self.total && !self.metadata.iter().any(|range| range.contains(&cluster))
    }

    pub fn data_count(&self) -> u64 {
        u64::from(self.total) - self.metadata.iter().map(|range| range.len() as u64).sum::<u64>()
    }

    pub fn used_count(&self) -> u64 {
        self.used
    }

    pub fn references(&self, cluster: Cluster) -> u32 {
        self.word(cluster) & COUNT
    }

    /// Whether one leaf alone refers to the cluster, and no power cut can change that.
    pub fn is_exclusive(&self, cluster: Cluster) -> bool {
        self.word(cluster) == 1
    }

    pub fn is_free(&self, cluster: Cluster) -> bool {
        self.word(cluster) == 0 && self.is_data(cluster)
    }

    pub fn has_held(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn add_reference(&mut self, cluster: Cluster) {
        self.used += u64::from(self.references(cluster) == 0);
        let word = self.word_mut(cluster);
        *word = (*word & !TAKEN) + 1;
    }

    pub fn drop_reference(&mut self, cluster: Cluster) {
        if self.word(cluster) & HELD == 0 {
            self.held.push(cluster);
        }
        let word = self.word_mut(cluster);
        *word = (*word - 1) | HELD;
        self.used -= u64::from(self.references(cluster) == 0);
    }

    /// Ends every hold. Returns the clusters that became free.
    pub fn release(&mut self) -> Vec<Cluster> {
        let mut freed = std::mem::take(&mut self.held);
        freed.iter().for_each(|&cluster| *self.word_mut(cluster) &= !HELD);
        freed.retain(|&cluster| self.word(cluster) == 0);
        self.first_free = freed.iter().copied().fold(self.first_free, Cluster::min);
        freed
    }

    /// Sets aside up to `count` free clusters, the lowest first.
    pub fn take(&mut self, count: usize) -> Vec<Cluster> {
        let free = (self.first_free..self.total).filter(|&cluster| self.is_free(cluster));
        let taken: Vec<_> = free.take(count).collect();
        taken.iter().for_each(|&cluster| *self.word_mut(cluster) = TAKEN);
        self.first_free = taken.last().map_or(self.first_free, |last| last + 1);
        taken
    }

    /// Frees a cluster that was set aside, unless it has come into use.
    pub fn give_back(&mut self, cluster: Cluster) {
        *self.word_mut(cluster) &= !TAKEN;
        self.first_free = self.first_free.min(cluster);
    }

    /// The clusters that are set aside.
    pub fn taken_count(&self) -> usize {
        self.words.iter().filter(|&&word| word & TAKEN != 0).count()
    }
}
