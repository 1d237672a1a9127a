//! The fast path for the chain that nearly every request uses: a header, one data buffer and a
//! status buffer.
//!
//! It reports no errors. Any chain that it does not accept is read again, and checked, by `chain`.

use crate::descriptor::{DESCRIPTOR_BYTES, Descriptor, INDIRECT, NEXT, WRITE};
use crate::memory::GuestSegment;
use crate::{Chain, GuestMemory};
use dma::{Scatter, SegmentMut, SegmentRef, prefetch, prefetch_for_write};

/// A chain of three non-empty buffers. The first is device-readable and the last device-writable.
#[derive(Clone, Copy, Default)]
pub struct SimpleChain<'a> {
    /// Identifies the chain when it is returned to the guest.
    pub head: u16,
    /// Whether the device writes the middle buffer, which means that the request is a read.
    pub middle_is_writable: bool,
    pub parts: [SegmentMut<'a>; 3],
}

impl SimpleChain<'_> {
    pub(crate) fn as_chain(&mut self) -> Chain<'_> {
        let (readable, writable) =
            self.parts.split_at_mut(2 - usize::from(self.middle_is_writable));
        Chain {
            head: self.head,
            readable: Scatter::new(readable),
            writable: Scatter::new(writable),
        }
    }

    /// Prefetches the header, and the status buffer for writing. The two often share a cache line,
    /// which then moves between cores only once.
    #[inline(always)]
    pub(crate) fn prefetch(&self) {
        let [header, middle, last] = self.parts;
        let middle_is_status = self.middle_is_writable & (middle.len() < last.len());
        prefetch_for_write(if middle_is_status { middle } else { last }.as_ptr());
        prefetch(header.as_ptr());
    }
}

/// Reads descriptors, and translates their buffers.
#[derive(Clone, Copy)]
pub(crate) struct Translator<'a>(pub &'a GuestMemory);

impl Translator<'_> {
    #[inline(always)]
    fn translate(self, descriptor: Descriptor) -> Option<GuestSegment> {
        self.0.translate(descriptor.address(), descriptor.len_bytes())
    }

    /// What the head of a chain points at, which is an indirect table or the request's header. It
    /// is only a hint for prefetching, so the descriptor is not checked.
    #[inline(always)]
    pub fn first_buffer(self, table: SegmentRef<'_>, head: u16) -> GuestSegment {
        let find = |it: Descriptor| self.0.translate_quickly(it.address(), it.len_bytes());
        Descriptor::read(table, head).and_then(find).unwrap_or(GuestSegment::EMPTY)
    }

    /// Reads a packed ring's indirect table of three descriptors.
    #[inline(always)]
    fn read_packed_indirect(
        self,
        table: SegmentRef<'_>,
        head: u16,
    ) -> Option<SimpleChain<'static>> {
        let read = |index| Descriptor::read(table, index);
        let (first, second, third) = (read(0)?, read(1)?, read(2)?);
        let parts = [self.translate(first)?, self.translate(second)?, self.translate(third)?];
        let simple =
            SimpleChain { head, middle_is_writable: second.packed_flags() & WRITE != 0, parts };
        (!first.packed_flags() & third.packed_flags() & WRITE != 0).then_some(simple)
    }

    /// Reads the chain at `head` if it is a simple one, either in `table` itself or in an indirect
    /// table. Sets `was_indirect` in the second case.
    #[inline(always)]
    pub fn read_chain<const PACKED: bool>(
        self,
        mut table: SegmentRef<'_>,
        head: u16,
        was_indirect: &mut bool,
    ) -> Option<SimpleChain<'static>> {
        let mut first = Descriptor::read(table, head)?;
        if first.flags() != NEXT {
            let indirect = self.translate(first)?;
            if first.flags() != INDIRECT || indirect.len() != 3 * DESCRIPTOR_BYTES {
                return None;
            }
            table = indirect.read_only();
            *was_indirect = true;
            if PACKED {
                return self.read_packed_indirect(table, head);
            }
            first = Descriptor::read(table, 0).filter(|it| it.flags() == NEXT)?;
        }
        let header = self.translate(first)?;
        let second =
            Descriptor::read(table, first.next()).filter(|it| it.flags() & !WRITE == NEXT)?;
        let middle = self.translate(second)?;
        let third = Descriptor::read(table, second.next()).filter(|it| it.flags() == WRITE)?;
        let parts = [header, middle, self.translate(third)?];
        Some(SimpleChain { head, middle_is_writable: second.flags() & WRITE != 0, parts })
    }
}
