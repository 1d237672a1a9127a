//! A submission queue and its completion queue: two rings in memory that the drive accesses by DMA
//! (4.1). The host writes commands at one's tail, and reads completions at the other's head.
//!
//! The caller keeps fewer commands in flight than the submission queue has entries, so that queue
//! is never full.

use super::function::RegisterWrite;
use crate::Error;
use crate::identify::PAGE_BYTES;
use dma::Buffer;
use dma::iommu::Iova;
use nvme_spec::{Command, Completion, register};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering, fence};

pub struct Rings {
    /// The submission queue, followed at the next page by the completion queue. The drive changes
    /// this memory, so it is never borrowed as a slice.
    memory: Buffer,
    iova: Iova,
    completions_offset: usize,
    entries: u16,
    tail: u16,
    completion_entries: u16,
    head: u16,
    /// The phase tag that a new completion has. It flips each time the head wraps around.
    phase: u32,
    /// How many completions have been read since the head doorbell was last written.
    unreleased: u16,
    /// At this many, the doorbell is written. A write is slow, so entries are released only when
    /// the drive could otherwise run out of them.
    release_at: u16,
    function: Arc<dyn RegisterWrite>,
    /// The offset of the submission queue's tail doorbell. The completion queue's head doorbell is
    /// `stride` bytes after it.
    doorbell: usize,
    stride: usize,
}

impl Rings {
    pub fn new(
        function: Arc<dyn RegisterWrite>,
        id: u16,
        stride: usize,
        entries: u16,
        completion_entries: u16,
        node: Option<u32>,
    ) -> Result<Self, Error> {
        assert!(completion_entries >= entries);
        let completions_offset =
            (usize::from(entries) * Command::BYTES).next_multiple_of(PAGE_BYTES);
        let memory = Buffer::zeroed_on(
            completions_offset + usize::from(completion_entries) * Completion::BYTES,
            node,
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
            release_at: if function.needs_polling() { 0 } else { completion_entries - entries + 1 },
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
        let entry = self.at(usize::from(self.tail) * Command::BYTES);
        // SAFETY: the tail is within the queue, and the drive is not reading that entry because the
        // queue is not full.
        unsafe { entry.cast::<Command>().write(command) };
        self.tail = if self.tail + 1 == self.entries { 0 } else { self.tail + 1 };
    }

    /// Tells the drive the submission queue's new tail.
    #[inline]
    pub fn ring_doorbell(&mut self) {
        // The commands and their lists must be in memory before the drive sees the doorbell.
        fence(Ordering::Release);
        self.function.write(self.doorbell, self.tail.into());
    }

    /// Takes the entry at the head of the completion queue, if the drive has written a new one.
    /// Only its identifier, its status and the first dword of its result are read.
    #[inline]
    pub fn pop(&mut self) -> Option<Completion> {
        let entry = self.at(self.completions_offset + usize::from(self.head) * Completion::BYTES);
        // SAFETY: the head is within the queue, and each entry is four aligned dwords.
        let dword = |index| unsafe { AtomicU32::from_ptr(entry.cast::<u32>().add(index)) };
        // The drive writes the dword with the phase tag last, after the rest of the entry and the
        // command's data.
        let mut completion: Completion =
            zerocopy::transmute!([0, 0, 0, dword(3).load(Ordering::Acquire)]);
        if completion.phase() != self.phase {
            if self.unreleased >= self.release_at {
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
