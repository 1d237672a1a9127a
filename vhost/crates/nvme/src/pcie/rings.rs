//! A submission queue and its completion queue, in memory that the drive shares (4.1).
//!
//! The caller keeps fewer commands out than the submission queue has entries, so it is never full.

use super::function::PciFunction;
use crate::Error;
use crate::identify::PAGE_BYTES;
use dma::Buffer;
use dma::iommu::Iova;
use nvme_spec::{Command, Completion, register};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering, fence};

pub struct Rings {
    /// The submissions, and from the next page on the completions. It is never borrowed as a slice.
    memory: Buffer,
    iova: Iova,
    completions_offset: usize,
    entries: u16,
    tail: u16,
    completion_entries: u16,
    head: u16,
    /// The phase bit of a new completion.
    phase: u16,
    /// Completions that were read and that the drive has not been told of.
    unreleased: u16,
    function: Arc<dyn PciFunction>,
    doorbell: usize,
    stride: usize,
}

impl Rings {
    pub fn new(
        function: Arc<dyn PciFunction>,
        id: u16,
        stride: usize,
        entries: u16,
        completion_entries: u16,
    ) -> Result<Self, Error> {
        assert!(completion_entries >= entries);
        let completions_offset =
            (usize::from(entries) * Command::BYTES).next_multiple_of(PAGE_BYTES);
        let memory = Buffer::zeroed(
            completions_offset + usize::from(completion_entries) * Completion::BYTES,
        )?;
        Ok(Self {
            iova: memory.expose()?,
            memory,
            completions_offset,
            entries,
            tail: 0,
            completion_entries,
            head: 0,
            phase: 1,
            unreleased: 0,
            function,
            doorbell: register::DOORBELLS + 2 * usize::from(id) * stride,
            stride,
        })
    }

    pub fn capacity(&self) -> u16 {
        self.entries - 1
    }

    pub fn submissions(&self) -> Iova {
        self.iova
    }

    pub fn completions(&self) -> Iova {
        Iova(self.iova.0 + self.completions_offset as u64)
    }

    #[inline]
    fn at(&self, offset: usize) -> *mut u8 {
        // SAFETY: the buffer is never borrowed as a slice.
        unsafe { self.memory.as_segment() }.as_ptr().wrapping_add(offset)
    }

    /// Writes a command at the tail of the submission queue. The drive sees it after the doorbell.
    #[inline]
    pub fn push(&mut self, command: Command) {
        // SAFETY: the tail is an entry of the queue, which the drive has fetched or never seen.
        unsafe {
            self.at(usize::from(self.tail) * Command::BYTES).cast::<Command>().write(command)
        };
        self.tail = if self.tail + 1 == self.entries { 0 } else { self.tail + 1 };
    }

    /// Tells the drive the submission queue's new tail.
    #[inline]
    pub fn ring_doorbell(&mut self) {
        // The entries and their lists are in memory before the drive hears of them.
        fence(Ordering::Release);
        self.function.write(self.doorbell, self.tail.into());
    }

    /// Takes the entry at the head of the completion queue, if the drive has written a new one.
    /// Only its identifier, its status and the first dword of its result are read.
    #[inline]
    pub fn pop(&mut self) -> Option<Completion> {
        let entry = self.at(self.completions_offset + usize::from(self.head) * Completion::BYTES);
        // SAFETY: the head is an entry of the queue, which has four aligned words.
        let dword = |index| unsafe { AtomicU32::from_ptr(entry.cast::<u32>().add(index)) };
        // The drive writes the phase last, after the entry and the command's data.
        let mut completion: Completion =
            zerocopy::transmute!([0, 0, 0, dword(3).load(Ordering::Acquire)]);
        if completion.phase() != self.phase {
            // A doorbell is slow, so the drive is told only when it could otherwise run out of room.
            if self.unreleased > self.completion_entries - self.entries {
                self.release_completions();
            }
            return None;
        }
        completion.result.set(u32::from_le(dword(0).load(Ordering::Relaxed)).into());
        (self.head, self.unreleased) = (self.head + 1, self.unreleased.saturating_add(1));
        if self.head == self.completion_entries {
            (self.head, self.phase) = (0, self.phase ^ 1);
        }
        Some(completion)
    }

    fn release_completions(&mut self) {
        self.unreleased = 0;
        self.function.write(self.doorbell + self.stride, self.head.into());
    }
}
