//! A hostile device. Until a flush succeeds, each sector that was written may end up with any of
//! the contents that it has had, so writes are lost, reordered and torn. It may also be a sparse
//! file on a file system that fills.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

pub const SECTOR: u64 = 512;
/// The unit in which a sparse device is allocated.
pub const BLOCK: u64 = 4096;

/// `None` is zeroes.
type Content = Option<Rc<[u8]>>;

pub struct Disk {
    pub size_bytes: u64,
    current: BTreeMap<u64, Rc<[u8]>>,
    /// For each sector, the other contents that a power cut could leave there.
    earlier: BTreeMap<u64, Vec<Content>>,
    /// How many more blocks can be allocated. `None` if it is not sparse.
    pub room_blocks: Option<u64>,
    allocated: BTreeSet<u64>,
}

impl Disk {
    /// It starts full of somebody else's bytes.
    pub fn new(size_bytes: u64) -> Self {
        let junk: Rc<[u8]> = [0xee; SECTOR as usize].into();
        let current = (0..size_bytes / SECTOR).map(|sector| (sector, junk.clone())).collect();
        Self {
            size_bytes,
            current,
            earlier: BTreeMap::new(),
            room_blocks: None,
            allocated: BTreeSet::new(),
        }
    }

    /// Returns false if space runs out. Part of the range may then be allocated.
    pub fn allocate(&mut self, offset: u64, len: u64) -> bool {
        let Some(room) = &mut self.room_blocks else { return true };
        for block in offset / BLOCK..(offset + len).div_ceil(BLOCK) {
            if *room == 0 && !self.allocated.contains(&block) {
                return false;
            }
            *room -= u64::from(self.allocated.insert(block));
        }
        true
    }

    pub fn deallocate(&mut self, offset: u64, len: u64) {
        let Some(room) = &mut self.room_blocks else { return };
        let blocks = offset.div_ceil(BLOCK)..(offset + len) / BLOCK;
        *room += blocks.filter(|block| self.allocated.remove(block)).count() as u64;
    }

    pub fn is_allocated(&self, offset: u64) -> bool {
        self.room_blocks.is_none() || self.allocated.contains(&(offset / BLOCK))
    }

    fn sectors(&self, offset: u64, len: u64) -> std::ops::Range<u64> {
        assert!((offset | len).is_multiple_of(SECTOR) && offset + len <= self.size_bytes);
        offset / SECTOR..(offset + len) / SECTOR
    }

    fn replace(&mut self, sector: u64, content: Content) -> Content {
        match content {
            Some(bytes) => self.current.insert(sector, bytes),
            None => self.current.remove(&sector),
        }
    }

    fn set(&mut self, sector: u64, content: Content) {
        let old = self.replace(sector, content);
        self.earlier.entry(sector).or_default().push(old);
    }

    pub fn read(&self, offset: u64, into: &mut [u8]) {
        for (sector, part) in
            self.sectors(offset, into.len() as u64).zip(into.chunks_mut(SECTOR as usize))
        {
            match self.current.get(&sector) {
                Some(bytes) => part.copy_from_slice(bytes),
                None => part.fill(0),
            }
        }
    }

    /// Writes the sectors for which `lands` is true.
    pub fn write(&mut self, offset: u64, from: &[u8], mut lands: impl FnMut() -> bool) {
        for (sector, part) in
            self.sectors(offset, from.len() as u64).zip(from.chunks(SECTOR as usize))
        {
            if lands() {
                self.set(sector, Some(part.into()));
            }
        }
    }

    pub fn zero(&mut self, offset: u64, len: u64, mut lands: impl FnMut() -> bool) {
        let written: Vec<_> =
            self.current.range(self.sectors(offset, len)).map(|(&sector, _)| sector).collect();
        written.into_iter().filter(|_| lands()).for_each(|sector| self.set(sector, None));
    }

    pub fn flush(&mut self) {
        self.earlier.clear();
    }

    /// What a FUA write does.
    pub fn flush_range(&mut self, offset: u64, len: u64) {
        self.sectors(offset, len).for_each(|sector| drop(self.earlier.remove(&sector)));
    }

    /// Loses the write cache, as a power cut does, and as a reset or a failed flush may.
    pub fn lose_cache(&mut self, rng: &mut fastrand::Rng) {
        // Often a page's sectors all survive or are all lost. Otherwise no page of metadata would
        // survive.
        let (percent_kept, sectors_together) = (rng.u8(..=100), if rng.bool() { 8 } else { 1 });
        let mut fates = BTreeMap::new();
        for (sector, mut contents) in std::mem::take(&mut self.earlier) {
            let fate = fates
                .entry(sector / sectors_together)
                .or_insert_with(|| (rng.u8(..100), rng.usize(..)));
            if fate.0 >= percent_kept {
                self.replace(sector, contents.swap_remove(fate.1 % contents.len()));
            }
        }
    }
}
