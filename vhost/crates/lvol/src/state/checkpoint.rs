//! Writes the state as a checkpoint, and rebuilds it from the commits of a log. A leaf that several
//! volumes share is written once.

use super::{Applied, State};
use crate::entry::Entry;
use crate::format::bytes::Field;
use crate::format::record::{self, Record};
use crate::map::{LEAF_ENTRIES, Leaf};
use crate::{BadRecord, ClearMethod};
use std::collections::HashMap;

impl State {
    /// Applies a commit from the log.
    pub fn replay(&mut self, mut commit: &[u8]) -> Result<(), BadRecord> {
        while !commit.is_empty() {
            self.apply(Record::get(&mut commit).ok_or(BadRecord::Malformed)?)?;
        }
        // Loading counted as one sharer of each leaf.
        for leaf in std::mem::take(&mut self.loading) {
            self.drop_sharer(&leaf, ClearMethod::default());
        }
        Ok(())
    }

    pub(super) fn load_leaf(
        &mut self,
        whole: Vec<(u16, u32)>,
        mixed: Vec<(u16, Entry)>,
    ) -> Applied {
        let (mut leaf, full_mask) = (Leaf::new(0), self.geometry.full_mask());
        let whole =
            whole.into_iter().map(|(slot, cluster)| (slot, Entry::whole(cluster, full_mask)));
        for (slot, entry) in whole.chain(mixed) {
            self.check_entry(entry)?;
            if usize::from(slot) >= LEAF_ENTRIES {
                return Err(BadRecord::EntryBeyondLeaf);
            }
            leaf.set(slot.into(), entry, full_mask);
        }
        let leaf = self.register_leaf(leaf, 0);
        self.loading.push(leaf);
        Ok(())
    }

    /// The records that build this state from nothing.
    pub fn checkpoint(&self) -> Vec<u8> {
        let full_mask = self.geometry.full_mask();
        let mut out = Vec::with_capacity(self.metadata_bytes as usize);
        Record::Name(self.name.clone()).put(&mut out);
        let mut numbers = HashMap::new();
        for (&id, volume) in &self.volumes {
            let mut links = Vec::new();
            for (leaf, place) in volume.map.leaves.iter().zip(0..) {
                let Some(leaf) = leaf else { continue };
                let next = numbers.len() as u32;
                let number = numbers.entry(leaf.id).or_insert_with(|| {
                    let (mut whole, mut mixed) = (Vec::with_capacity(LEAF_ENTRIES), Vec::new());
                    for (slot, entry) in leaf.entries(full_mask) {
                        match entry.top.mask == full_mask {
                            true => whole.push((slot as u16, entry.top.cluster)),
                            false => mixed.push((slot as u16, entry)),
                        }
                    }
                    Record::Leaf(whole, mixed).put(&mut out);
                    next
                });
                links.push((place, *number));
            }
            Record::Volume(id, volume.info.clone()).put(&mut out);
            Record::Links(id, links).put(&mut out);
        }
        Record::Reserve(record::runs_of(self.clusters.reserved())).put(&mut out);
        out
    }
}
