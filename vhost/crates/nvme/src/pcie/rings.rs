//! A submission queue and its completion queue, in memory that the drive shares (4.1).
//!
//! The caller keeps fewer commands out than the submission queue has entries, so it is never full.

use super::function::{Function, register};
use crate::Error;
use crate::command::Outcome;
use crate::identify::PAGE_BYTES;
use dma::Buffer;
use dma::iommu::Iova;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering, fence};

pub const COMMAND_BYTES: usize = 64;
pub const COMPLETION_BYTES: usize = 16;

pub struct Completion {
    pub id: u16,
    pub outcome: Outcome,
    /// The command's own result.
    pub word: u32,
}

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
    phase: u32,
    /// Completions that were read and that the drive has not been told of.
    untold: u16,
    function: Arc<dyn Function>,
    doorbell: usize,
    stride: usize,
}

impl Rings {
    pub fn new(
        function: Arc<dyn Function>,
        id: u16,
        stride: usize,
        entries: u16,
        completion_entries: u16,
    ) -> Result<Self, Error> {
        assert!(completion_entries >= entries);
        let completions_offset =
            (usize::from(entries) * COMMAND_BYTES).next_multiple_of(PAGE_BYTES);
        let memory = Buffer::zeroed(
            completions_offset + usize::from(completion_entries) * COMPLETION_BYTES,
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
            untold: 0,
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
        // SAFETY: the pointer is used only while `self` lives.
        unsafe { self.memory.segment() }.as_ptr().wrapping_add(offset)
    }

    #[inline]
    pub fn push(&mut self, entry: [u64; 8]) {
        // SAFETY: the tail is an entry of the queue, which the drive has fetched or never seen.
        unsafe { self.at(usize::from(self.tail) * COMMAND_BYTES).cast::<[u64; 8]>().write(entry) };
        self.tail = if self.tail + 1 == self.entries { 0 } else { self.tail + 1 };
    }

    #[inline]
    pub fn ring(&mut self) {
        // The entries and their lists are in memory before the drive hears of them.
        fence(Ordering::Release);
        self.function.write(self.doorbell, self.tail.into());
    }

    #[inline]
    pub fn next(&mut self) -> Option<Completion> {
        let entry = self.at(self.completions_offset + usize::from(self.head) * COMPLETION_BYTES);
        // SAFETY: the head is an entry of the queue, which has four aligned words.
        let word = |index| unsafe { AtomicU32::from_ptr(entry.cast::<u32>().add(index)) };
        // The drive writes the phase last, after the entry and the command's data.
        let last = u32::from_le(word(3).load(Ordering::Acquire));
        if last >> 16 & 1 != self.phase {
            // A doorbell is slow, so the drive is told only when it could otherwise run out of room.
            if self.untold > self.completion_entries - self.entries {
                self.tell();
            }
            return None;
        }
        let word = u32::from_le(word(0).load(Ordering::Relaxed));
        (self.head, self.untold) = (self.head + 1, self.untold.saturating_add(1));
        if self.head == self.completion_entries {
            (self.head, self.phase) = (0, self.phase ^ 1);
        }
        Some(Completion { id: last as u16, outcome: Outcome((last >> 17) as u16), word })
    }

    fn tell(&mut self) {
        self.untold = 0;
        self.function.write(self.doorbell + self.stride, self.head.into());
    }
}
