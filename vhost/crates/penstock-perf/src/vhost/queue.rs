//! A request queue as a fixed set of slots, each with its own chain, control block and buffer.
//! A slot's chain is built once and rewritten only when the direction of its request changes.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use virtio_bindings::virtio_ring::{VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};

use super::error::Fault;
use super::memory::{GuestMemory, PAGE_BYTES, Shared};
use super::protocol::Framing;
use super::ring::{ALIGN_BYTES, Descriptor, Ring, write_descriptor};
use crate::pattern::Direction;

/// QEMU's default and its limit, which targets are built for.
const MIN_RING_SIZE: usize = 128;
const MAX_RING_SIZE: usize = 1024;
const CHAIN_PARTS: usize = 3;
/// Each chain takes four descriptors, so that it has a cache line of its own.
const CHAIN_SHIFT: u32 = 2;

#[derive(Clone, Copy)]
pub struct QueueLayout {
    pub slots: usize,
    pub io_bytes: u32,
    pub indirect: bool,
    pub packed: bool,
}

impl QueueLayout {
    /// For a queue that the target expects to exist but that carries nothing.
    pub const UNUSED: Self = Self { slots: 0, io_bytes: 0, indirect: false, packed: false };

    pub fn max_slots(indirect: bool) -> usize {
        MAX_RING_SIZE >> Self { indirect, ..Self::UNUSED }.head_shift()
    }

    /// An upper bound on the guest memory that a queue of this shape takes.
    pub fn footprint_bytes(self, framing: Framing) -> usize {
        let chain_bytes = size_of::<Descriptor>() << CHAIN_SHIFT;
        let slot_bytes = self.io_bytes as usize + framing.control_words * 8 + chain_bytes;
        let padding_bytes = 2 * ALIGN_BYTES + PAGE_BYTES;
        Ring::footprint_bytes(self.ring_size()) + self.slots * slot_bytes + padding_bytes
    }

    /// A slot's number, shifted by this, is the head of its chain.
    fn head_shift(self) -> u32 {
        if self.indirect { 0 } else { CHAIN_SHIFT }
    }

    fn ring_size(self) -> usize {
        (self.slots << self.head_shift()).next_power_of_two().max(MIN_RING_SIZE)
    }
}

pub struct Queue {
    pub ring: Ring,
    pub kick: OwnedFd,
    pub call: OwnedFd,
    layout: QueueLayout,
    framing: Framing,
    indirect_tables: Shared<Descriptor>,
    controls: Shared<AtomicU64>,
    buffers: Shared<AtomicU64>,
}

impl Queue {
    pub fn new(
        memory: &mut GuestMemory,
        layout: QueueLayout,
        framing: Framing,
        event_idx: bool,
    ) -> Result<Self, Fault> {
        let notifier = || {
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
                .map_err(Fault::system("create an eventfd"))
        };
        let table_descriptors = if layout.indirect { layout.slots << CHAIN_SHIFT } else { 0 };
        let ring = if layout.packed {
            let chain_slots = if layout.indirect { 1 } else { CHAIN_PARTS };
            Ring::packed(memory, layout.ring_size(), chain_slots, event_idx)
        } else {
            Ring::split(memory, layout.ring_size(), event_idx)
        };
        Ok(Self {
            ring,
            kick: notifier()?,
            call: notifier()?,
            layout,
            framing,
            indirect_tables: memory.allocate(table_descriptors, ALIGN_BYTES),
            controls: memory.allocate(layout.slots * framing.control_words, ALIGN_BYTES),
            buffers: memory.allocate(layout.slots * layout.io_bytes as usize / 8, PAGE_BYTES),
        })
    }

    #[inline]
    pub fn control(&self, slot: usize) -> &[AtomicU64] {
        &self.controls[slot * self.framing.control_words..][..self.framing.control_words]
    }

    pub fn buffer(&self, slot: usize) -> &[AtomicU64] {
        let words = self.layout.io_bytes as usize / 8;
        &self.buffers[slot * words..][..words]
    }

    /// Describes a transfer of the first `data_bytes` of the slot's buffer.
    pub fn build_chain(&self, slot: usize, direction: Direction, data_bytes: u32) {
        let buffer = self.buffers.guest_address(slot * self.layout.io_bytes as usize / 8);
        self.build_chain_at(slot, direction, buffer, data_bytes);
    }

    /// The same for a buffer at any guest address.
    #[inline]
    pub fn build_chain_at(&self, slot: usize, direction: Direction, buffer: u64, data_bytes: u32) {
        let framing = self.framing;
        let control = self.controls.guest_address(slot * framing.control_words);
        let header = (control, framing.header_bytes, 0);
        let response =
            (control + framing.response_offset_bytes, framing.response_bytes, VRING_DESC_F_WRITE);
        let read_data = (buffer, data_bytes, VRING_DESC_F_WRITE);
        let parts: [_; CHAIN_PARTS] = match direction {
            Direction::Write => [header, (buffer, data_bytes, 0), response],
            Direction::Read if framing.response_precedes_read_data => [header, response, read_data],
            Direction::Read => [header, read_data, response],
        };

        let first = slot << CHAIN_SHIFT;
        let (table, first) = if self.layout.indirect {
            let address = self.indirect_tables.guest_address(first);
            let bytes = (parts.len() * size_of::<Descriptor>()) as u32;
            let head = &self.ring.descriptors()[slot];
            write_descriptor(head, address, bytes, VRING_DESC_F_INDIRECT, 0);
            (&self.indirect_tables[first..], 0)
        } else {
            (&self.ring.descriptors()[..], first)
        };
        let last = first + parts.len() - 1;
        for (index, (address, bytes, access)) in (first..).zip(parts) {
            let (link, next) = if index == last { (0, 0) } else { (VRING_DESC_F_NEXT, index + 1) };
            // A packed ring's indirect table has no links, and has its flags in their place.
            let is_list = self.layout.packed && self.layout.indirect;
            let (flags, next) = if is_list { (0, access as usize) } else { (access | link, next) };
            write_descriptor(&table[index], address, bytes, flags, next);
        }
    }

    #[inline]
    pub fn head(&self, slot: usize) -> u16 {
        (slot << self.layout.head_shift()) as u16
    }

    /// The slot whose chain starts at descriptor `id`, if there is one.
    #[inline]
    pub fn slot(&self, id: u32) -> Option<usize> {
        let slot = (id >> self.layout.head_shift()) as usize;
        (slot < self.layout.slots && u32::from(self.head(slot)) == id).then_some(slot)
    }

    /// Publishes what was pushed, kicks if the ring asks for it, and returns whether it did.
    #[inline]
    pub fn submit(&mut self) -> Result<bool, Fault> {
        if !self.ring.publish() {
            return Ok(false);
        }
        match rustix::io::write(&self.kick, &1u64.to_ne_bytes()) {
            // If the eventfd's counter is full, the target is woken anyway.
            Ok(_) | Err(Errno::AGAIN) => Ok(true),
            Err(errno) => Err(Fault::System("kick the queue", errno.into())),
        }
    }

    /// How many interrupts the target has sent since the last call.
    pub fn take_interrupt_count(&self) -> u64 {
        let mut count = [0; 8];
        rustix::io::read(&self.call, &mut count).map_or(0, |_| u64::from_ne_bytes(count))
    }
}
