//! The driver's side of a virtqueue of either format, used as Linux's `virtio_ring.c` uses it.
//! Each request takes its descriptors from a free list and writes all of them, so the target
//! finds none of them in its cache.

mod ids;
mod packed;
mod split;
mod tables;

use std::sync::atomic::AtomicU64;

use virtio_bindings::virtio_ring::VRING_DESC_F_INDIRECT;

use super::chain::{Chain, Part};
use super::memory::{GuestMemory, prefetch_all_for_write};
use ids::{Ids, InFlight};
use packed::Packed;
use split::Split;
use tables::Tables;

/// QEMU's default and its limit, which targets are built for.
const MIN_SIZE: usize = 128;
const MAX_SIZE: usize = 1024;

/// The address, and then the length and two 16-bit fields packed into a word.
pub type Descriptor = [AtomicU64; 2];

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum RingError {
    #[error("the target moved the used index by {completed} with {in_flight} requests in flight")]
    UsedIndex { completed: u16, in_flight: u16 },
    #[error("the target completed descriptor {0}, which heads no request in flight")]
    UsedId(u32),
}

#[derive(Clone, Copy)]
pub struct RingLayout {
    /// The most requests in flight, and the most data segments in each.
    pub slots: usize,
    pub segments: usize,
    pub indirect: bool,
    pub packed: bool,
    pub event_idx: bool,
}

impl RingLayout {
    pub fn max_slots(self) -> usize {
        MAX_SIZE / self.descriptors_per_request()
    }

    pub fn size(self) -> usize {
        (self.slots * self.descriptors_per_request()).next_power_of_two().max(MIN_SIZE)
    }

    /// An upper bound on the guest memory that the ring and its tables take.
    pub fn footprint_bytes(self) -> usize {
        let ring_bytes =
            Split::footprint_bytes(self.size()).max(Packed::footprint_bytes(self.size()));
        ring_bytes + Tables::footprint_bytes(self.slots, self.parts())
    }

    fn parts(self) -> usize {
        self.segments + Chain::FRAMING_PARTS
    }

    fn descriptors_per_request(self) -> usize {
        if self.indirect { 1 } else { self.parts() }
    }
}

enum Format {
    Split(Split),
    Packed(Packed),
}

macro_rules! either {
    ($format:expr, $ring:ident => $action:expr) => {
        match $format {
            Format::Split($ring) => $action,
            Format::Packed($ring) => $action,
        }
    };
}

pub struct Ring {
    format: Format,
    ids: Ids,
    /// `None` if chains lie in the ring itself.
    tables: Option<Tables>,
    size: usize,
    in_flight: u16,
}

impl Ring {
    pub fn new(memory: &mut GuestMemory, layout: RingLayout) -> Self {
        let size = layout.size();
        let format = match layout.packed {
            true => Format::Packed(Packed::new(memory, size, layout.event_idx)),
            false => Format::Split(Split::new(memory, size, layout.event_idx)),
        };
        // Each request then takes one id, and freed ids go first, so no id reaches `slots`.
        let tables = layout.indirect.then(|| Tables::new(memory, layout.slots, layout.parts()));
        Self { format, ids: Ids::new(size), tables, size, in_flight: 0 }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// What SET_VRING_BASE says of a new ring.
    pub fn base(&self) -> u64 {
        if matches!(self.format, Format::Packed(_)) { packed::NEW_BASE } else { 0 }
    }

    /// The descriptors, the device's area and the driver's, as SET_VRING_ADDR orders them.
    pub fn host_addresses(&self) -> [u64; 3] {
        either!(&self.format, ring => ring.host_addresses())
    }

    #[inline]
    pub fn in_flight(&self) -> u16 {
        self.in_flight
    }

    /// Adds the slot's request, which the target sees after the next [`Self::publish`].
    #[inline(always)]
    pub fn add(&mut self, slot: u16, chain: &Chain) {
        self.in_flight += 1;
        let Some(tables) = &self.tables else { return self.add_direct(slot, *chain) };
        let id = self.ids.take(1, InFlight { slot, descriptors: 1 });
        let (table, address) = tables.get(id);
        let bytes = (chain.parts() * size_of::<Descriptor>()) as u32;
        let head = Part { address, bytes, flags: VRING_DESC_F_INDIRECT };
        match &mut self.format {
            Format::Split(ring) => {
                chain.for_each(|at, part| split::write(&table[at], part, at as u16 + 1));
                split::write(ring.descriptor(id), head, self.ids.next(id));
                ring.push(id);
            }
            Format::Packed(ring) => {
                chain.for_each(|at, part| packed::write_in_table(&table[at], part));
                ring.push(id, head);
            }
        }
    }

    #[cold]
    fn add_direct(&mut self, slot: u16, chain: Chain) {
        let request = InFlight { slot, descriptors: chain.parts() as u16 };
        match &mut self.format {
            Format::Split(ring) => {
                let head = self.ids.take(chain.parts(), request);
                let mut id = head;
                chain.for_each(|_, part| {
                    let next = self.ids.next(id);
                    split::write(ring.descriptor(id), part, next);
                    id = next;
                });
                ring.push(head);
            }
            Format::Packed(ring) => {
                let id = self.ids.take(1, request);
                chain.for_each(|_, part| ring.push(id, part));
            }
        }
    }

    /// Shows what was added to the target.
    #[inline]
    pub fn publish(&mut self) {
        either!(&mut self.format, ring => ring.publish())
    }

    /// Whether the target wants a kick for what was published since the last call. A full fence
    /// must come first. It pairs with the target's fence between asking for kicks and reading the
    /// ring again.
    #[inline]
    pub fn needs_kick(&mut self) -> bool {
        either!(&mut self.format, ring => ring.needs_kick())
    }

    /// Starts to fetch the cache lines that taking the next completion touches.
    #[inline]
    pub fn prefetch_used(&self) {
        either!(&self.format, ring => ring.prefetch_used())
    }

    #[inline]
    pub fn has_used(&mut self) -> Result<bool, RingError> {
        Ok(self.peek()?.is_some())
    }

    /// Takes a completion and returns its slot. The next request will reuse its descriptors, so
    /// this starts to fetch them.
    #[inline(always)]
    pub fn pop(&mut self) -> Result<Option<u16>, RingError> {
        let Some(id) = self.peek()? else { return Ok(None) };
        let request = self.ids.release(id).ok_or(RingError::UsedId(id))?;
        self.in_flight -= 1;
        match &mut self.format {
            Format::Split(ring) => ring.consume(id as u16),
            Format::Packed(ring) => ring.consume(request.descriptors),
        }
        if let Some(tables) = &self.tables {
            prefetch_all_for_write(tables.get(id as u16).0);
        }
        Ok(Some(request.slot))
    }

    /// The id of the next completion, unchecked.
    #[inline(always)]
    fn peek(&mut self) -> Result<Option<u32>, RingError> {
        match &mut self.format {
            Format::Split(ring) => ring.peek(self.in_flight),
            Format::Packed(ring) => Ok(ring.peek()),
        }
    }

    /// Asks for an interrupt on the next completion. One may come before the target sees this, so
    /// while requests are in flight, a full fence and [`Self::has_used`] must follow.
    #[inline]
    pub fn enable_interrupts(&mut self) {
        either!(&mut self.format, ring => ring.enable_interrupts())
    }

    /// Asks for no interrupts while one is handled. With EVENT_IDX none comes in any case.
    #[inline]
    pub fn mask_interrupts(&mut self) {
        if !either!(&self.format, ring => ring.event_idx) {
            self.suppress_interrupts();
        }
    }

    /// Asks for no interrupts. With EVENT_IDX the effect expires, so repeat it for each batch.
    #[inline]
    pub fn suppress_interrupts(&mut self) {
        either!(&mut self.format, ring => ring.suppress_interrupts())
    }

    /// Plays the target of a split ring: completes the chain with this id.
    #[cfg(test)]
    pub fn complete_as_target(&self, id: u32) {
        let Format::Split(ring) = &self.format else { panic!("the ring is packed") };
        ring.complete_as_target(id);
    }
}
