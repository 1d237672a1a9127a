//! A volume's address map. It has two levels: a list of leaves, each with the entries of 512
//! clusters. A published map is immutable, and a volume shares its leaves with its snapshots.

use crate::entry::Entry;
use crate::geometry::{Cluster, Geometry, Index, Mask};
use std::ops::Range;
use std::sync::Arc;

pub(crate) const LEAF_ENTRIES: usize = 512;
/// A map of up to this many leaves takes 32 KiB.
const CACHED_LEAVES: usize = 16;

// Each entry of a leaf is one word, which is zero if the entry is empty. If WHOLE is set, the upper
// bits are a device cluster that holds all the data. Otherwise they are an index into `mixed`, plus
// one.
const WHOLE: u32 = 1;
/// The top piece may be written in place. It is worked out at run time and never stored.
const OWN: u32 = 2;
const FLAG_BITS: u32 = 2;

/// The words come last, so that all the other fields share a cache line or two.
#[derive(Debug, Clone)]
#[repr(C)]
pub(crate) struct Leaf {
    /// The `OWN` bits are valid only in a map of the same epoch.
    pub epoch: u64,
    /// The entries that are not one whole cluster, each with its place in the leaf.
    mixed: Vec<(u16, Entry)>,
    /// How many words are not zero.
    used: usize,
    /// The leaf's index in the store's table of how many volumes share each leaf.
    pub id: usize,
    words: [u32; LEAF_ENTRIES],
}

impl Leaf {
    pub fn new(id: usize) -> Self {
        Self { epoch: 0, words: [0; LEAF_ENTRIES], mixed: Vec::new(), used: 0, id }
    }

    /// How many entries are one whole cluster, and how many are mixed.
    pub fn counts(&self) -> (usize, usize) {
        (self.used - self.mixed.len(), self.mixed.len())
    }

    #[inline]
    pub fn get(&self, slot: usize, full_mask: Mask) -> Entry {
        match self.words[slot] {
            0 => Entry::default(),
            word if word & WHOLE != 0 => Entry::whole(word >> FLAG_BITS, full_mask),
            word => self.mixed[(word >> FLAG_BITS) as usize - 1].1,
        }
    }

    /// The device cluster that holds all of a range, for an entry that is not one whole cluster.
    /// This is out of line so that the loop over whole clusters keeps its values in registers.
    #[inline(never)]
    fn piece_with(
        &self,
        number: u32,
        geometry: Geometry,
        within: Range<u64>,
        write: bool,
    ) -> Option<Cluster> {
        let (_, Entry { top, base, .. }) = self.mixed.get((number as usize).wrapping_sub(1))?;
        let wanted = geometry.touched(&within);
        let (in_top, in_base) = (wanted & !top.mask == 0, !write & (wanted & !base.mask == 0));
        (in_top | in_base).then_some(if in_top { top.cluster } else { base.cluster })
    }

    /// The entries that are not empty.
    pub fn entries(&self, full_mask: Mask) -> impl Iterator<Item = (usize, Entry)> {
        let slots = (0..LEAF_ENTRIES).filter(|&slot| self.words[slot] != 0).take(self.used);
        slots.map(move |slot| (slot, self.get(slot, full_mask)))
    }

    /// The new entry is not writable in place until `set_own` says so.
    pub fn set(&mut self, slot: usize, entry: Entry, full_mask: Mask) {
        let old = self.words[slot];
        if old != 0 && old & WHOLE == 0 {
            let place = (old >> FLAG_BITS) as usize - 1;
            self.mixed.swap_remove(place);
            if let Some(&(moved, _)) = self.mixed.get(place) {
                let word = &mut self.words[usize::from(moved)];
                *word = old & !OWN | *word & OWN;
            }
        }
        let word = if entry == Entry::default() {
            0
        } else if entry.top.mask == full_mask {
            entry.top.cluster << FLAG_BITS | WHOLE
        } else {
            // Grow in small steps, since doubling could waste half of a store's memory.
            if self.mixed.len() == self.mixed.capacity() {
                self.mixed.reserve_exact(16);
            }
            self.mixed.push((slot as u16, entry));
            (self.mixed.len() as u32) << FLAG_BITS
        };
        self.used = self.used + usize::from(word != 0) - usize::from(old != 0);
        self.words[slot] = word;
    }

    /// Marks the entry writable in place if `is_exclusive` holds for its top cluster.
    pub fn set_own(&mut self, slot: usize, is_exclusive: impl Fn(Cluster) -> bool) {
        let entry = self.get(slot, 1);
        let own = entry.is_mapped() && is_exclusive(entry.top.cluster);
        self.words[slot] = self.words[slot] & !OWN | if own { OWN } else { 0 };
    }
}

/// Where a range of a volume's bytes is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    /// At this offset of the store's device.
    Device {
        offset: u64,
        writable: bool,
    },
    /// At the same offset of the external bdev.
    External,
    Zeroes,
}

#[derive(Debug, Clone)]
pub struct Map {
    /// The list may end after the last leaf that is in use.
    pub(crate) leaves: Arc<[Option<Arc<Leaf>>]>,
    pub(crate) geometry: Geometry,
    /// Changing the epoch stops all writes in place, without touching any leaf.
    pub(crate) epoch: u64,
    /// How many bytes at the start of the volume are backed by the external bdev.
    pub(crate) external_bytes: u64,
    /// Whether the map would survive power loss as it is.
    pub(crate) durable: bool,
    /// A flush may bypass the store while the device's count of cache losses has this value.
    pub(crate) flushable_at: Option<u64>,
    pub(crate) revoked: bool,
}

impl Map {
    pub(crate) fn empty(geometry: Geometry) -> Self {
        Self {
            leaves: Arc::new([]),
            geometry,
            epoch: 0,
            external_bytes: 0,
            durable: true,
            flushable_at: None,
            revoked: false,
        }
    }

    pub fn cluster_bytes(&self) -> u64 {
        self.geometry.cluster_bytes()
    }

    /// Whether a flush may go straight to the device, given its current count of cache losses. If
    /// not, the store must handle it, since the commits behind this map may not be durable.
    pub fn allows_direct_flush(&self, cache_losses: u64) -> bool {
        self.flushable_at == Some(cache_losses)
    }

    /// Whether the store belongs to another process now. Such a map is empty, and every request
    /// must fail.
    #[inline]
    pub fn is_revoked(&self) -> bool {
        self.revoked
    }

    #[inline]
    pub(crate) fn leaf(&self, index: Index) -> Option<&Leaf> {
        self.leaves.get(index as usize / LEAF_ENTRIES)?.as_deref()
    }

    pub(crate) fn entry(&self, index: Index) -> Entry {
        let get = |leaf: &Leaf| leaf.get(index as usize % LEAF_ENTRIES, self.geometry.full_mask());
        self.leaf(index).map(get).unwrap_or_default()
    }

    /// Whether the map itself would survive power loss. Only then may a durable write bypass the
    /// store: otherwise its data would survive, and the mapping that leads to it would not.
    #[inline]
    pub fn is_durable(&self) -> bool {
        self.durable
    }

    /// Whether its entries are unlikely to be in a core's own cache.
    #[inline]
    pub fn is_large(&self) -> bool {
        self.leaves.len() > CACHED_LEAVES
    }

    /// Starts loading what the [`locator`](Self::locator) reads for this offset.
    #[inline]
    pub fn prefetch(&self, offset: u64, write: bool) {
        let index = (offset >> self.geometry.cluster_shift) as Index;
        if let Some(leaf) = self.leaf(index) {
            dma::prefetch((&raw const leaf.words[index as usize % LEAF_ENTRIES]).cast());
            if write {
                dma::prefetch((&raw const leaf.epoch).cast());
            }
        }
    }

    /// The fast path of a lookup. The returned function takes an offset, a length and whether the
    /// request is a write. It gives the device offset if the range is contiguous on the device, and
    /// for a write, writable in place. For `None`, use [`extent`](Self::extent).
    #[inline]
    pub fn locator(&self) -> impl Fn(u64, u64, bool) -> Option<u64> {
        // Copied out, so that they stay in registers across a batch.
        let (leaves, epoch) = (&*self.leaves, self.epoch);
        let (shift, cluster_bytes) = (self.geometry.cluster_shift, self.geometry.cluster_bytes());
        move |offset, len, write| {
            let (index, within) = ((offset >> shift) as usize, offset & (cluster_bytes - 1));
            let leaf = leaves.get(index / LEAF_ENTRIES)?.as_deref()?;
            let word = leaf.words[index % LEAF_ENTRIES];
            if within + len > cluster_bytes || write && (word & OWN == 0 || leaf.epoch != epoch) {
                return None;
            }
            let mut cluster = word >> FLAG_BITS;
            if word & WHOLE == 0 {
                cluster = leaf.piece_with(cluster, self.geometry, within..within + len, write)?;
            }
            Some(u64::from(cluster) << shift | within)
        }
    }

    /// Where the byte at `offset` is stored, and how many of the `len` bytes continue from there.
    #[inline]
    pub fn extent(&self, offset: u64, len: u64) -> (Place, u64) {
        let geometry = self.geometry;
        let index = (offset >> geometry.cluster_shift) as Index;
        let within = offset - geometry.start(index);
        let (mut entry, mut own) = (Entry::default(), false);
        if let Some(leaf) = self.leaf(index) {
            let slot = index as usize % LEAF_ENTRIES;
            entry = leaf.get(slot, Mask::MAX);
            own = leaf.words[slot] & OWN != 0 && leaf.epoch == self.epoch;
        }
        let granule = geometry.granule_of(within);
        let on_device = |cluster, writable| Place::Device {
            offset: geometry.start(cluster) + within,
            writable,
        };
        let (place, mask, limit) = if entry.top.mask >> granule & 1 != 0 {
            (on_device(entry.top.cluster, own), entry.top.mask, len)
        } else if entry.base.mask >> granule & 1 != 0 {
            (on_device(entry.base.cluster, false), entry.base.mask, len)
        } else if !entry.zeroed && offset < self.external_bytes {
            (Place::External, !entry.mask(), len.min(self.external_bytes - offset))
        } else {
            (Place::Zeroes, !entry.mask(), len)
        };
        let end = geometry.granule_start(granule + (mask >> granule).trailing_ones());
        (place, limit.min(end.min(geometry.cluster_bytes()) - within))
    }

    /// The extents of a range, each with its offset in the volume and its length.
    pub fn extents(&self, mut offset: u64, len: u64) -> impl Iterator<Item = (Place, u64, u64)> {
        let end = offset + len;
        std::iter::from_fn(move || {
            let (place, len) = (offset < end).then(|| self.extent(offset, end - offset))?;
            offset += len;
            Some((place, offset - len, len))
        })
    }

    /// Whether all of a range may be written in place.
    pub fn is_writable(&self, offset: u64, len: u64) -> bool {
        self.extents(offset, len)
            .all(|(place, ..)| matches!(place, Place::Device { writable: true, .. }))
    }

    /// Whether the granules of a cluster that the store does not hold read as zeroes.
    pub(crate) fn rest_is_zeroes(&self, index: Index) -> bool {
        self.geometry.start(index) >= self.external_bytes || self.entry(index).zeroed
    }

    /// How many device clusters the volume uses that `parent` does not.
    pub fn clusters_beyond(&self, parent: Option<&Self>) -> u64 {
        let mut count = 0;
        for (leaf, first) in self.leaves.iter().zip((0..).step_by(LEAF_ENTRIES)) {
            let other = parent.and_then(|parent| parent.leaf(first));
            let Some(leaf) = leaf
                .as_deref()
                .filter(|leaf| !other.is_some_and(|other| std::ptr::eq(*leaf, other)))
            else {
                continue;
            };
            for (slot, entry) in leaf.entries(1) {
                let inherited = other.map(|other| other.get(slot, 1)).unwrap_or_default();
                count += entry.clusters().filter(|&cluster| !inherited.has(cluster)).count() as u64;
            }
        }
        count
    }
}
