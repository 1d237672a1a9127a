//! One counter that tells all channels of a change: to any limit, or to any bdev's quiesce.
//!
//! A channel compares it once for each batch, which is all that either costs while there are none.

use std::sync::atomic::{AtomicU64, Ordering};

/// A value that the counter never has. A channel that remembers it takes the slow path.
pub(crate) const STALE: u64 = u64::MAX;

/// It has cache lines of its own, since every reactor reads it for each batch.
#[repr(align(128))]
struct Generation(AtomicU64);

static GENERATION: Generation = Generation(AtomicU64::new(0));

#[inline]
pub(crate) fn current() -> u64 {
    // Pairs with `advance`.
    GENERATION.0.load(Ordering::Acquire)
}

/// Call it after the change.
pub(crate) fn advance() {
    GENERATION.0.fetch_add(1, Ordering::Release);
}
