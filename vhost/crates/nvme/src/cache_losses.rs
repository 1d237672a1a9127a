//! Counts the times that a drive may have lost its volatile cache. After each loss, the next flush
//! of every disk on the drive fails, so that no flush reports lost writes as durable.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Default)]
pub(crate) struct CacheLosses {
    count: AtomicU64,
    /// For each disk, the value of `count` when a flush of it last failed for a loss. The key is
    /// the offset at which the disk starts, which a flush carries. It tells namespaces and the
    /// parts of a split apart.
    reported: Mutex<HashMap<u64, u64>>,
}

impl CacheLosses {
    pub fn count(&self) -> u64 {
        self.count.load(Ordering::Acquire)
    }

    /// Call this before the drive gets another command.
    pub fn record(&self) {
        self.count.fetch_add(1, Ordering::AcqRel);
    }

    /// Whether a flush of the disk at that offset is the first since a loss.
    pub fn take_unreported(&self, offset_bytes: u64) -> bool {
        let count = self.count();
        count > 0 && self.reported.lock().unwrap().insert(offset_bytes, count) != Some(count)
    }
}
