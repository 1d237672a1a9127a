//! The chain that nearly every request is: a header, one buffer of data and room for the answer.
//!
//! This is a short cut only. Whatever it does not take is read afresh and judged by `batch`.

use crate::batch::{DESCRIPTOR_BYTES, INDIRECT, NEXT, WRITE};
use crate::memory::Window;
use crate::{Chain, GuestAddr, GuestMemory};
use dma::{Scatter, Segment, prefetch, prefetch_for_write};

/// Three buffers, none empty. The first is readable and the last writable.
#[derive(Clone, Copy, Default)]
pub struct Plain {
    pub head: u16,
    pub middle_is_writable: bool,
    pub parts: [Segment; 3],
}

impl Plain {
    pub(crate) fn as_chain(&mut self) -> Chain<'_> {
        let (readable, writable) =
            self.parts.split_at_mut(2 - usize::from(self.middle_is_writable));
        Chain {
            head: self.head,
            readable: Scatter::new(readable),
            writable: Scatter::new(writable),
        }
    }

    /// The answer often shares a line with the header, which then moves between cores only once.
    #[inline(always)]
    pub(crate) fn prefetch(&self) {
        let [header, middle, last] = self.parts;
        let is_answer = self.middle_is_writable & (middle.len() < last.len());
        prefetch_for_write(if is_answer { middle } else { last }.as_ptr());
        prefetch(header.as_ptr());
    }
}

/// A descriptor's two words.
#[derive(Clone, Copy)]
struct Words(u64, u64);

impl Words {
    #[inline(always)]
    fn read(table: Segment, index: u16) -> Option<Self> {
        let offset = usize::from(index) * DESCRIPTOR_BYTES;
        let [address, rest] = table.words(offset)?;
        Some(Self(address, rest))
    }

    #[inline(always)]
    fn flags(self) -> u16 {
        (self.1 >> 32) as u16
    }

    #[inline(always)]
    fn next(self) -> u16 {
        (self.1 >> 48) as u16
    }
}

/// Translates by the largest region, and looks the others up.
#[derive(Clone, Copy)]
pub(crate) struct Translator<'a> {
    pub largest: Window,
    pub memory: &'a GuestMemory,
}

impl Translator<'_> {
    #[inline(always)]
    fn buffer(self, descriptor: Words) -> Option<Segment> {
        let (address, len) = (GuestAddr(descriptor.0), descriptor.1 as u32 as usize);
        self.largest.get_some(address, len).or_else(|| elsewhere(self.memory, address, len))
    }

    /// Starts loading the indirect table of a chain, if it has one.
    #[inline(always)]
    pub fn prefetch_table(self, table: Segment, head: u16) {
        let indirect = Words::read(table, head).filter(|it| it.flags() == INDIRECT);
        if let Some(table) = indirect.and_then(|it| self.buffer(it)) {
            prefetch(table.as_ptr());
        }
    }

    /// The same as `plain` for a packed ring's indirect table, which has flags in place of links.
    #[inline(always)]
    fn listed(self, table: Segment, head: u16) -> Option<Plain> {
        let read = |index| Words::read(table, index);
        let (first, second, third) = (read(0)?, read(1)?, read(2)?);
        let parts = [self.buffer(first)?, self.buffer(second)?, self.buffer(third)?];
        let plain = Plain { head, middle_is_writable: second.next() & WRITE != 0, parts };
        (!first.next() & third.next() & WRITE != 0).then_some(plain)
    }

    /// Sets `was_indirect` if the chain is.
    #[inline(always)]
    pub fn plain<const PACKED: bool>(
        self,
        mut table: Segment,
        head: u16,
        was_indirect: &mut bool,
    ) -> Option<Plain> {
        let mut first = Words::read(table, head)?;
        if first.flags() != NEXT {
            table = self
                .buffer(first)
                .filter(|table| first.flags() == INDIRECT && table.len() == 3 * DESCRIPTOR_BYTES)?;
            *was_indirect = true;
            if PACKED {
                return self.listed(table, head);
            }
            first = Words::read(table, 0).filter(|it| it.flags() == NEXT)?;
        }
        let header = self.buffer(first)?;
        let second = Words::read(table, first.next()).filter(|it| it.flags() & !WRITE == NEXT)?;
        let middle = self.buffer(second)?;
        let third = Words::read(table, second.next()).filter(|it| it.flags() == WRITE)?;
        let parts = [header, middle, self.buffer(third)?];
        Some(Plain { head, middle_is_writable: second.flags() & WRITE != 0, parts })
    }
}

#[cold]
#[inline(never)]
fn elsewhere(memory: &GuestMemory, address: GuestAddr, len: usize) -> Option<Segment> {
    memory.find(address)?.get_some(address, len)
}
