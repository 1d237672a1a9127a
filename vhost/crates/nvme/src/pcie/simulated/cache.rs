//! The simulated controller's volatile cache, kept as a second copy of the data that lacks what the
//! cache holds.

use dma::{Mapping, SegmentMut};
use std::ops::Range;
use std::sync::Mutex;

/// Beyond this many dirty ranges, one that spans them all takes their place.
const MAX_RANGES: usize = 1 << 16;

pub struct Cache {
    /// The data as it would be if the cache were lost.
    durable: Mapping,
    /// Where the two copies may differ.
    dirty: Mutex<Vec<Range<usize>>>,
}

fn copy(from: SegmentMut<'_>, to: SegmentMut<'_>, range: Range<usize>) {
    let [from, to] =
        [from, to].map(|it| it.get(range.start, range.len()).expect("both copies have the range"));
    to.copy_from(from);
}

impl Cache {
    pub fn new(durable: Mapping) -> Self {
        Self { durable, dirty: Mutex::default() }
    }

    /// Call it after a range of the data has changed.
    pub fn hold(&self, range: Range<usize>) {
        let mut dirty = self.dirty.lock().unwrap();
        dirty.push(range);
        if dirty.len() > MAX_RANGES {
            let all = dirty.drain(..).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
            dirty.extend(all);
        }
    }

    /// Makes a range of `data` durable, as FUA does.
    pub fn write_through(&self, data: SegmentMut<'_>, range: Range<usize>) {
        copy(data, self.durable.as_segment(), range);
    }

    /// Makes what the cache holds of a range of `data` durable.
    pub fn flush(&self, data: SegmentMut<'_>, within: Range<usize>) {
        self.dirty.lock().unwrap().retain(|range| {
            let common = range.start.max(within.start)..range.end.min(within.end);
            if !common.is_empty() {
                self.write_through(data, common.clone());
            }
            common != *range
        });
    }

    pub fn lose(&self, data: SegmentMut<'_>) {
        for range in self.dirty.lock().unwrap().drain(..) {
            copy(self.durable.as_segment(), data, range);
        }
    }
}
