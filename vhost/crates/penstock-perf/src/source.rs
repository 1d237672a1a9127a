//! Where one queue's requests come from.

use crate::flags::{Load, Workload};
use crate::pattern::{Geometry, Pattern, Random, Share};
use crate::verify::{Verifier, Writer};

#[derive(Debug, thiserror::Error)]
#[error(
    "verify needs room for {needed} requests side by side, but the device holds {chunks}; \
     lower -q or -o"
)]
pub struct TooSmallToVerify {
    needed: u64,
    chunks: u64,
}

pub enum Source {
    Pattern(Pattern),
    /// One verifier for each slot.
    Verify(Vec<Verifier>),
}

impl Source {
    pub fn new(
        load: &Load,
        geometry: Geometry,
        writer: Writer,
        queue: Share,
    ) -> Result<Self, TooSmallToVerify> {
        if load.workload == Workload::Verify {
            let depth = u64::from(load.queue_depth);
            let count = queue.count * depth;
            if geometry.chunks < count {
                return Err(TooSmallToVerify { needed: count, chunks: geometry.chunks });
            }
            let share = |slot| Share { index: queue.index * depth + slot, count };
            let verifier = |slot| Verifier::new(writer, geometry, share(slot));
            return Ok(Self::Verify((0..depth).map(verifier).collect()));
        }
        // The same flags give the same requests, whichever target is under test.
        let seed = Random(writer.device << 32 | queue.index).next();
        Ok(Self::Pattern(match load.workload.is_random() {
            true => Pattern::random(geometry, load.read_percent(), seed),
            false => Pattern::sequential(geometry, load.read_percent(), seed, queue),
        }))
    }
}
