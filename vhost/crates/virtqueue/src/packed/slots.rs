//! A packed ring's descriptor slots, and positions among them.
//!
//! We mark every slot of a returned chain as used, although the driver checks only the first. A
//! driver never changes a slot's `USED` bit, so those bits show how far the ring has been served.
//! Recovery needs that, because a front end cannot ask a crashed device for its position.

use crate::descriptor::{DESCRIPTOR_BYTES, NEXT};
use crate::inflight::store;
use crate::memory::GuestSegment;
use dma::prefetch;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

const AVAIL: u16 = 1 << 7;
const USED: u16 = 1 << 15;
const WRAP: u16 = 1 << 15;
const SLOTS_IN_A_LINE: usize = 4;

/// A slot's index, with the wrap counter in the top bit, as in event structures and vhost-user.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Position(pub u16);

impl Position {
    /// The position after `count` slots of a new ring.
    pub fn after(count: u64, size: u16) -> Self {
        let (lap, index) = (count / u64::from(size), count % u64::from(size));
        Self(index as u16 | if lap.is_multiple_of(2) { WRAP } else { 0 })
    }

    /// The smallest count for which `after` gives this position.
    #[inline]
    pub fn count(self, size: u16) -> u32 {
        u32::from(self.index()) + if self.0 & WRAP == 0 { size.into() } else { 0 }
    }

    #[inline]
    pub fn index(self) -> u16 {
        self.0 & !WRAP
    }

    /// `slots` is at most `size`.
    #[inline]
    pub fn plus(self, slots: u16, size: u16) -> Self {
        let (index, wrap) = (self.index() + slots, self.0 & WRAP);
        Self(if index < size { index | wrap } else { (index - size) | (wrap ^ WRAP) })
    }

    #[inline]
    fn used_flags(self) -> u16 {
        if self.0 & WRAP == 0 { 0 } else { AVAIL | USED }
    }
}

/// The second half of a descriptor: its length, id and flags. They are one aligned word, which is
/// always read and written atomically.
#[derive(Clone, Copy)]
pub(super) struct DescriptorTail(u64);

impl DescriptorTail {
    #[inline]
    pub fn new(len: u32, id: u16, flags: u16) -> Self {
        Self(u64::from(len) | u64::from(id) << 32 | u64::from(flags) << 48)
    }

    #[inline]
    pub fn len_bytes(self) -> u32 {
        self.0 as u32
    }

    #[inline]
    pub fn id(self) -> u16 {
        (self.0 >> 32) as u16
    }

    #[inline]
    pub fn flags(self) -> u16 {
        (self.0 >> 48) as u16
    }

    #[inline]
    pub fn is_available(self, at: Position) -> bool {
        self.flags() & (AVAIL | USED) == at.used_flags() ^ USED
    }

    fn is_used(self, at: Position) -> bool {
        self.flags() & (AVAIL | USED) == at.used_flags()
    }

    pub fn available(self, at: Position) -> Self {
        Self(self.used(at).0 ^ Self::new(0, 0, USED).0)
    }

    #[inline]
    pub fn used(self, at: Position) -> Self {
        Self(self.0 & !Self::new(0, 0, AVAIL | USED).0 | Self::new(0, 0, at.used_flags()).0)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Slots {
    /// Aligned, and kept mapped by the ring.
    pub area: GuestSegment,
    pub size: u16,
}

impl Slots {
    #[inline]
    fn words(&self, at: Position) -> &[AtomicU64; 2] {
        let count = self.area.len() / DESCRIPTOR_BYTES;
        // SAFETY: the area is aligned and mapped, and atomics tolerate writes by the guest.
        let slots = unsafe { std::slice::from_raw_parts(self.area.as_ptr().cast(), count) };
        &slots[usize::from(at.index())]
    }

    #[inline]
    pub fn next(self, at: Position) -> Position {
        if at.index() == self.size - 1 {
            return Position(!at.0 & WRAP);
        }
        Position(at.0 + 1)
    }

    #[inline]
    pub fn address(self, at: Position) -> u64 {
        u64::from_le(self.words(at)[0].load(Acquire))
    }

    pub fn set_address(self, at: Position, address: u64) {
        store(&self.words(at)[0], address.to_le());
    }

    /// Pairs with the guest's barrier before it writes the flags of a chain's first descriptor.
    #[inline]
    pub fn load(self, at: Position) -> DescriptorTail {
        DescriptorTail(u64::from_le(self.words(at)[1].load(Acquire)))
    }

    /// Pairs with the guest's barrier after it reads the flags.
    #[inline]
    pub fn store(self, at: Position, word: DescriptorTail) {
        store(&self.words(at)[1], word.0.to_le());
    }

    /// Prefetches the cache lines that follow the one of `at`, for the next `slots` slots.
    #[inline]
    pub fn prefetch(self, at: Position, slots: u16) {
        for ahead in (SLOTS_IN_A_LINE as u16..slots).step_by(SLOTS_IN_A_LINE) {
            let index = usize::from(at.plus(ahead, self.size).index());
            prefetch(self.area.as_ptr().wrapping_add(index * DESCRIPTOR_BYTES));
        }
    }

    /// Whether the slot has been returned in this lap, even if the driver has filled it again.
    pub fn is_past(self, at: Position) -> bool {
        (self.load(at).flags() ^ at.used_flags()) & USED == 0
    }

    /// The position of the next used descriptor, derived from the flags. `None` if they are
    /// ambiguous, as they are when another device implementation skipped slots in the last lap.
    pub fn read_position(self) -> Option<Position> {
        // For a slot, the position (index and lap) at which it will next be marked as used.
        let due = |index| Position(index | !self.load(Position(index)).flags() & WRAP);
        let places = || (0..self.size).map(due);
        // The device crashed after marking a chain's later slots and before marking its first.
        let is_torn = |&at: &Position| {
            let (word, next) = (self.load(at), self.next(at));
            word.is_available(at) && word.flags() & NEXT != 0 && self.load(next).is_used(next)
        };
        places().find(is_torn).or_else(|| {
            // Those positions are consecutive for exactly one lap. The one break in the sequence is
            // where the next used descriptor goes.
            let mut ends = places().map(|at| self.next(at)).filter(|&at| due(at.index()) != at);
            ends.next().filter(|_| ends.next().is_none()).map(|at| due(at.index()))
        })
    }

    /// Undoes a batch at `first` that a crashed process wrote only in part. The guest has seen none
    /// of it, but would see the remains once a shorter batch took its place.
    pub fn undo_partial_batch(self, first: Position) {
        let place = |ahead| first.plus(ahead, self.size);
        let marked =
            (1..self.size).take_while(|&ahead| self.load(place(ahead)).is_used(place(ahead)));
        // Work backward, so that another crash again leaves one contiguous run.
        for at in (1..=marked.count() as u16).rev().map(place) {
            self.store(at, DescriptorTail(self.load(at).0 ^ DescriptorTail::new(0, 0, USED).0));
        }
    }
}
