//! The driver's side of a virtqueue of either format, used as Linux's `virtio_ring.c` uses it.
//! Each request takes its descriptors from a free list and writes all of them, so the target
//! finds none of them in its cache.

mod ids;
mod packed;
mod split;
mod tables;

use std::sync::atomic::AtomicU64;

use virtio_bindings::virtio_ring::VRING_DESC_F_INDIRECT;
use zerocopy::IntoBytes;

use super::chain::{FRAMING_PARTS, Part};
use super::memory::{GuestMemory, overwrite, prefetch_all_for_write};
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

/// When the target may see the requests of one submission.
#[derive(Clone, Copy, PartialEq)]
pub enum Publication {
    /// Each as soon as it is written, as with Linux.
    OneByOne,
    Together,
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
        self.segments + FRAMING_PARTS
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

    /// Writes and publishes requests, each of which is a slot and its chain.
    #[inline(always)]
    pub fn submit<'a>(
        &mut self,
        requests: impl ExactSizeIterator<Item = (u16, &'a [Part])>,
        publication: Publication,
    ) {
        self.in_flight += requests.len() as u16;
        let ids = &mut self.ids;
        match (&mut self.format, &self.tables) {
            (Format::Split(ring), Some(tables)) => {
                ring.push_all(requests, publication, |descriptors, (slot, chain)| {
                    let id = ids.take(1, InFlight { slot, descriptors: 1 });
                    let (table, address) = tables.get(id);
                    let head = indirect(address, chain, ids.next(id));
                    overwrite(table, chain.as_bytes());
                    split::write(&descriptors[usize::from(id)], head);
                    id
                });
            }
            (Format::Split(ring), None) => {
                ring.push_all(requests, publication, |descriptors, (slot, chain)| {
                    let head =
                        ids.take(chain.len(), InFlight { slot, descriptors: chain.len() as u16 });
                    chain.iter().fold(head, |id, &part| {
                        split::write(
                            &descriptors[usize::from(id)],
                            Part { next: ids.next(id), ..part },
                        );
                        ids.next(id)
                    });
                    head
                });
            }
            (Format::Packed(ring), tables) => {
                for (slot, chain) in requests {
                    add_packed(ring, ids, tables.as_ref(), slot, chain);
                    if publication == Publication::OneByOne {
                        ring.publish();
                    }
                }
                ring.publish();
            }
        }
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
    pub fn has_used(&self) -> bool {
        match &self.format {
            Format::Split(ring) => ring.has_used(),
            Format::Packed(ring) => ring.peek().is_some(),
        }
    }

    /// Adds the slot of each completion to `slots`. The next requests will reuse their
    /// descriptors, so this starts to fetch those.
    pub fn take_used(&mut self, slots: &mut Vec<u16>) -> Result<(), RingError> {
        let (ids, tables, before) = (&mut self.ids, self.tables.as_ref(), slots.len());
        match &mut self.format {
            Format::Split(ring) => {
                for id in ring.take_used(self.in_flight)? {
                    slots.push(release(ids, tables, id)?.slot);
                }
            }
            Format::Packed(ring) => {
                while let Some(id) = ring.peek() {
                    let request = release(ids, tables, id)?;
                    ring.consume(request.descriptors);
                    slots.push(request.slot);
                }
            }
        }
        self.in_flight -= (slots.len() - before) as u16;
        Ok(())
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

/// The descriptor that refers to a table which holds `chain`.
#[inline]
fn indirect(table_address: u64, chain: &[Part], next: u16) -> Part {
    let (bytes, flags) = (size_of_val(chain) as u32, VRING_DESC_F_INDIRECT as u16);
    Part { address: table_address, bytes, flags, next }
}

fn add_packed(
    ring: &mut Packed,
    ids: &mut Ids,
    tables: Option<&Tables>,
    slot: u16,
    chain: &[Part],
) {
    let descriptors = if tables.is_some() { 1 } else { chain.len() as u16 };
    let id = ids.take(1, InFlight { slot, descriptors });
    let Some(tables) = tables else { return chain.iter().for_each(|&part| ring.push(id, part)) };
    let (table, address) = tables.get(id);
    table.iter().zip(chain).for_each(|(to, &part)| packed::write_in_table(to, part));
    ring.push(id, indirect(address, chain, 0));
}

#[inline(always)]
fn release(ids: &mut Ids, tables: Option<&Tables>, id: u32) -> Result<InFlight, RingError> {
    let request = ids.release(id).ok_or(RingError::UsedId(id))?;
    if let Some(tables) = tables {
        prefetch_all_for_write(tables.get(id as u16).0);
    }
    Ok(request)
}
