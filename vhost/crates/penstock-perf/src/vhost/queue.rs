//! A request queue: a ring, and a fixed set of slots that each have a control block and a buffer.
//! A slot is what Linux calls a tag. Its descriptors are taken and written anew for each request.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

use super::chain::{Chain, Data};
use super::error::Fault;
use super::memory::{GuestMemory, PAGE_BYTES, Shared, Side, prefetch_all_for_write};
use super::protocol::Framing;
use super::ring::{Ring, RingLayout};
use crate::pattern::Direction;

pub struct Queue {
    pub ring: Ring,
    pub kick: OwnedFd,
    pub call: OwnedFd,
    framing: Framing,
    controls: Shared<AtomicU64>,
}

impl Queue {
    /// An upper bound on the guest memory that a queue takes, without its data buffers.
    pub fn footprint_bytes(layout: RingLayout, framing: Framing) -> usize {
        layout.footprint_bytes() + layout.slots * framing.stride_words * 8 + PAGE_BYTES
    }

    pub fn new(
        memory: &mut GuestMemory,
        layout: RingLayout,
        framing: Framing,
    ) -> Result<Self, Fault> {
        let notifier = || {
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
                .map_err(Fault::system("create an eventfd"))
        };
        Ok(Self {
            ring: Ring::new(memory, layout),
            kick: notifier()?,
            call: notifier()?,
            framing,
            controls: memory.allocate(Side::High, layout.slots * framing.stride_words, PAGE_BYTES),
        })
    }

    #[inline]
    fn first_word(&self, slot: usize) -> usize {
        slot * self.framing.stride_words + self.framing.first_word
    }

    #[inline]
    pub fn control(&self, slot: usize) -> &[AtomicU64] {
        &self.controls[self.first_word(slot)..][..self.framing.control_words]
    }

    /// Adds the request that the slot's control block holds. [`Ring::publish`] must follow.
    #[inline(always)]
    pub fn add(&mut self, slot: usize, direction: Direction, data: Data) {
        let (framing, is_read) = (&self.framing, direction == Direction::Read);
        let header_address = self.controls.guest_address(self.first_word(slot));
        let chain = Chain {
            header_address,
            header_bytes: framing.header_bytes,
            response_address: header_address + framing.response_offset_bytes,
            response_bytes: framing.response_bytes,
            data,
            target_writes_data: is_read,
            response_precedes_data: is_read && framing.response_precedes_read_data,
        };
        self.ring.add(slot as u16, &chain);
    }

    /// Takes a completion and returns its slot, whose control block it starts to fetch.
    #[inline(always)]
    pub fn pop(&mut self) -> Result<Option<u16>, Fault> {
        let Some(slot) = self.ring.pop()? else { return Ok(None) };
        prefetch_all_for_write(self.control(slot.into()));
        Ok(Some(slot))
    }

    /// Kicks if the target asks for that, and returns whether it did. A full fence must lie
    /// between publishing and this, as for [`Ring::needs_kick`].
    #[inline]
    pub fn kick_if_asked(&mut self) -> Result<bool, Fault> {
        if !self.ring.needs_kick() {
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
