//! A request queue: a ring, and a fixed set of slots that each have a control block and a buffer.
//! A slot is what Linux calls a tag. Its descriptors are taken and written anew for each request.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

use super::chain::{self, Operation, Part};
use super::error::Fault;
use super::memory::{GuestMemory, PAGE_BYTES, Shared, Side, prefetch_all_for_write};
use super::protocol::Framing;
use super::ring::{Ring, RingLayout};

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

    /// The chain for the slot's control block and these data segments.
    pub fn chain(&self, slot: usize, operation: Operation, segments: &[(u64, u32)]) -> Vec<Part> {
        let control_address = self.controls.guest_address(self.first_word(slot));
        chain::build(self.framing, control_address, operation, segments)
    }

    /// Adds the slot of each completion to `slots`, and starts to fetch their control blocks.
    #[inline]
    pub fn take_used(&mut self, slots: &mut Vec<u16>) -> Result<(), Fault> {
        let before = slots.len();
        self.ring.take_used(slots)?;
        slots[before..].iter().for_each(|&slot| prefetch_all_for_write(self.control(slot.into())));
        Ok(())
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
