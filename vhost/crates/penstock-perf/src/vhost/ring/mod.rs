//! The driver's side of a virtqueue of either format. Chains are written once, to a table in the
//! split form. A split ring names them by their heads, and a packed ring copies them.

mod packed;
mod split;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::memory::{GuestMemory, Shared};
use packed::Packed;
use split::Split;

/// A pair of cache lines, which processors fetch together. The parts of a ring never share one.
pub const ALIGN_BYTES: usize = 128;

/// The address, then length, flags and next packed into a word.
pub type Descriptor = [AtomicU64; 2];

pub fn write_descriptor(to: &Descriptor, address: u64, bytes: u32, flags: u32, next: usize) {
    to[0].store(address, Relaxed);
    to[1].store(u64::from(bytes) | u64::from(flags) << 32 | (next as u64) << 48, Relaxed);
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the target moved the used index by {completed} with {in_flight} requests in flight")]
pub struct RingError {
    completed: u16,
    in_flight: u16,
}

pub enum Ring {
    Split(Split),
    Packed(Packed),
}

macro_rules! either {
    ($self:ident, $ring:ident => $action:expr) => {
        match $self {
            Self::Split($ring) => $action,
            Self::Packed($ring) => $action,
        }
    };
}

impl Ring {
    /// An upper bound on the guest memory that a ring takes.
    pub fn footprint_bytes(size: usize) -> usize {
        Split::footprint_bytes(size).max(Packed::footprint_bytes(size))
    }

    pub fn split(memory: &mut GuestMemory, size: usize, event_idx: bool) -> Self {
        Self::Split(Split::new(memory, size, event_idx))
    }

    /// Each chain has `chain_slots` descriptors in the table, one after the other.
    pub fn packed(
        memory: &mut GuestMemory,
        size: usize,
        chain_slots: usize,
        event_idx: bool,
    ) -> Self {
        Self::Packed(Packed::new(memory, size, chain_slots, event_idx))
    }

    #[inline]
    pub fn descriptors(&self) -> &Shared<Descriptor> {
        either!(self, ring => &ring.descriptors)
    }

    /// What SET_VRING_BASE says of a new ring.
    pub fn base(&self) -> u64 {
        if matches!(self, Self::Packed(_)) { packed::NEW_BASE } else { 0 }
    }

    /// The descriptors, the device's area and the driver's, as SET_VRING_ADDR orders them.
    pub fn host_addresses(&self) -> [u64; 3] {
        either!(self, ring => ring.host_addresses())
    }

    /// Adds a chain, which the target sees after the next [`Self::publish`].
    #[inline]
    pub fn push(&mut self, head: u16) {
        either!(self, ring => ring.push(head))
    }

    /// Shows the pushed chains to the target and returns whether it wants a kick.
    #[inline]
    pub fn publish(&mut self) -> bool {
        either!(self, ring => ring.publish())
    }

    #[inline]
    pub fn in_flight(&self) -> u16 {
        either!(self, ring => ring.in_flight())
    }

    /// How many used entries are waiting.
    #[inline]
    pub fn completed(&self) -> Result<u16, RingError> {
        either!(self, ring => ring.completed())
    }

    /// Prefetches the cache lines that `count` pops and as many pushes will touch.
    #[inline]
    pub fn prefetch_batch(&self, count: usize) {
        either!(self, ring => ring.prefetch_batch(count))
    }

    /// Takes one of the entries that [`Self::completed`] counted. Its id is unchecked.
    #[inline]
    pub fn pop(&mut self) -> u32 {
        either!(self, ring => ring.pop())
    }

    /// Asks for an interrupt on the next completion. A completion may come before the target sees
    /// this, so call [`Self::publish`] and check [`Self::completed`] once more before sleeping.
    #[inline]
    pub fn enable_interrupts(&mut self) {
        either!(self, ring => ring.enable_interrupts())
    }

    /// Asks for no interrupts. With EVENT_IDX the effect expires, so repeat it for each batch.
    #[inline]
    pub fn suppress_interrupts(&mut self) {
        either!(self, ring => ring.suppress_interrupts())
    }

    /// Plays the target of a split ring: completes the chain with this id.
    #[cfg(test)]
    pub fn complete_as_target(&self, id: u32) {
        let Self::Split(ring) = self else { panic!("the ring is packed") };
        ring.complete_as_target(id);
    }
}
