//! Walks descriptor chains into host segments.

use crate::memory::Window;
use crate::{Error, GuestAddr, GuestMemory};
use dma::{Scatter, Segment, prefetch};

/// The most descriptors in a chain, and the most segments. It does not depend on the ring's size:
/// Windows drivers send indirect chains of up to 515 whatever the device advertises.
pub const MAX_CHAIN: usize = 1024;
/// The most chains in a batch.
pub(crate) const MAX_BATCH: usize = 32;
/// Room for a batch of ordinary chains and then for the longest one.
const CAPACITY: usize = MAX_CHAIN + MAX_BATCH * 8;

pub(crate) const DESCRIPTOR_BYTES: usize = 16;
pub(crate) const NEXT: u16 = 1;
pub(crate) const WRITE: u16 = 2;
pub(crate) const INDIRECT: u16 = 4;

#[derive(Clone, Copy)]
struct Descriptor {
    address: GuestAddr,
    len: u32,
    flags: u16,
    next: u16,
}

impl Descriptor {
    #[inline]
    fn parse(bytes: [u8; DESCRIPTOR_BYTES]) -> Self {
        let bits = u128::from_le_bytes(bytes);
        let (address, len) = (GuestAddr(bits as u64), (bits >> 64) as u32);
        Self { address, len, flags: (bits >> 96) as u16, next: (bits >> 112) as u16 }
    }

    #[inline]
    fn read(table: Segment, index: u16) -> Result<Self, Error> {
        let Some(place) = table.get(usize::from(index) * DESCRIPTOR_BYTES, DESCRIPTOR_BYTES) else {
            let size = (table.len() / DESCRIPTOR_BYTES) as u32;
            return Err(Error::DescriptorIndex { index, size });
        };
        let mut bytes = [0; DESCRIPTOR_BYTES];
        place.read(&mut bytes);
        Ok(Self::parse(bytes))
    }

    /// A packed ring's indirect table is a list without links. Its flags are where a split
    /// descriptor has its link, and only `WRITE` counts (2.8.7).
    #[inline]
    fn listed(self, table: Segment, index: u16) -> Self {
        let next = index + 1;
        let more = if usize::from(next) * DESCRIPTOR_BYTES < table.len() { NEXT } else { 0 };
        Self { flags: self.next & WRITE | more, next, ..self }
    }
}

/// One request's buffers.
pub struct Chain<'a> {
    pub head: u16,
    pub readable: Scatter<'a>,
    pub writable: Scatter<'a>,
}

#[derive(Clone, Copy, Default)]
struct Extent {
    head: u16,
    readable: u16,
    writable: u16,
}

/// The chains of one fetch, and the room to hold them.
pub(crate) struct Batch {
    extents: [Extent; MAX_BATCH],
    count: usize,
    segments: Box<[Segment; CAPACITY]>,
    used: usize,
    /// The region of the last translation, which is nearly always that of the next.
    window: Window,
    /// Holds an indirect table that lies in more than one region.
    gathered: Vec<u8>,
}

impl Batch {
    pub(crate) fn new() -> Self {
        Self {
            extents: Default::default(),
            count: 0,
            segments: Box::new([Segment::EMPTY; CAPACITY]),
            used: 0,
            window: Window::default(),
            gathered: Vec::with_capacity(MAX_CHAIN * DESCRIPTOR_BYTES),
        }
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        (self.count, self.used) = (0, 0);
    }

    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        self.used + MAX_CHAIN <= CAPACITY
    }

    #[inline]
    pub(crate) fn chains(&mut self) -> impl Iterator<Item = Chain<'_>> {
        let mut rest = &mut self.segments[..];
        self.extents[..self.count].iter().map(move |extent| {
            let (readable, tail) = std::mem::take(&mut rest).split_at_mut(extent.readable.into());
            let (writable, tail) = tail.split_at_mut(extent.writable.into());
            rest = tail;
            Chain {
                head: extent.head,
                readable: Scatter::new(readable),
                writable: Scatter::new(writable),
            }
        })
    }

    /// Starts loading what the head descriptor points at: an indirect table, or the header.
    /// This reading is a hint only; `walk` reads the descriptor that counts.
    #[inline]
    pub(crate) fn prefetch_behind(&self, table: Segment, head: u16) {
        if let Ok(descriptor) = Descriptor::read(table, head)
            && let Some(target) = self.window.get(descriptor.address, 0)
        {
            prefetch(target.as_ptr());
        }
    }

    /// Adds the chain at `head`. There must be room. `PACKED` is the form of an indirect table.
    #[inline]
    pub(crate) fn walk<const PACKED: bool>(
        &mut self,
        memory: &GuestMemory,
        mut table: Segment,
        head: u16,
    ) -> Result<(), Error> {
        let start = self.used;
        let (mut end, mut readable_end) = (start, start);
        let (mut index, mut indirect, mut writing) = (head, false, false);
        for _ in 0..=MAX_CHAIN {
            let mut descriptor = Descriptor::read(table, index)?;
            if PACKED && indirect {
                descriptor = descriptor.listed(table, index);
            }
            if descriptor.flags & INDIRECT != 0 {
                if indirect || descriptor.flags & NEXT != 0 {
                    return Err(Error::IndirectUse);
                }
                (table, index, indirect) = (self.indirect_table(memory, descriptor)?, 0, true);
                continue;
            }
            match self.window.get(descriptor.address, descriptor.len as usize) {
                Some(segment) if !segment.is_empty() && end < start + MAX_CHAIN => {
                    self.segments[end] = segment;
                    end += 1;
                }
                _ => end = self.add_slowly(memory, descriptor, end, start + MAX_CHAIN)?,
            }
            if descriptor.flags & WRITE != 0 {
                writing = true;
            } else if writing {
                return Err(Error::Order);
            } else {
                readable_end = end;
            }
            if descriptor.flags & NEXT == 0 {
                // The request's header.
                prefetch(self.segments[start].as_ptr());
                let (readable, writable) =
                    ((readable_end - start) as u16, (end - readable_end) as u16);
                self.extents[self.count] = Extent { head, readable, writable };
                (self.count, self.used) = (self.count + 1, end);
                return Ok(());
            }
            index = descriptor.next;
        }
        Err(Error::ChainTooLong)
    }

    /// Passes each contiguous part of a descriptor's buffer to `take`.
    fn each_part(
        window: &mut Window,
        memory: &GuestMemory,
        descriptor: Descriptor,
        mut take: impl FnMut(Segment) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let outside = Error::Address { address: descriptor.address.0, len: descriptor.len.into() };
        let (mut address, mut left) = (descriptor.address, descriptor.len as usize);
        while left > 0 {
            *window = memory.find(address).ok_or(outside)?;
            let part = window.prefix(address, left);
            take(part)?;
            // No region ends beyond the address space, so this cannot wrap.
            (address, left) = (GuestAddr(address.0 + part.len() as u64), left - part.len());
        }
        Ok(())
    }

    /// Adds a buffer that is empty, in another region or in several. Returns the new end.
    #[inline(never)]
    fn add_slowly(
        &mut self,
        memory: &GuestMemory,
        descriptor: Descriptor,
        mut end: usize,
        limit: usize,
    ) -> Result<usize, Error> {
        Self::each_part(&mut self.window, memory, descriptor, |part| {
            *self.segments[..limit].get_mut(end).ok_or(Error::ChainTooLong)? = part;
            end += 1;
            Ok(())
        })?;
        Ok(end)
    }

    #[inline]
    fn indirect_table(
        &mut self,
        memory: &GuestMemory,
        descriptor: Descriptor,
    ) -> Result<Segment, Error> {
        let len = descriptor.len as usize;
        if len == 0 || !len.is_multiple_of(DESCRIPTOR_BYTES) {
            return Err(Error::IndirectLength(descriptor.len));
        }
        match self.window.get(descriptor.address, len) {
            Some(table) => Ok(table),
            None => self.indirect_table_slowly(memory, descriptor),
        }
    }

    #[inline(never)]
    fn indirect_table_slowly(
        &mut self,
        memory: &GuestMemory,
        descriptor: Descriptor,
    ) -> Result<Segment, Error> {
        let len = descriptor.len as usize;
        let window = memory.find(descriptor.address);
        if let Some(table) = window.and_then(|window| window.get(descriptor.address, len)) {
            return Ok(table);
        }
        self.gathered.clear();
        Self::each_part(&mut self.window, memory, descriptor, |part| {
            let done = self.gathered.len();
            if done + part.len() > MAX_CHAIN * DESCRIPTOR_BYTES {
                return Err(Error::ChainTooLong);
            }
            self.gathered.resize(done + part.len(), 0);
            part.read(&mut self.gathered[done..]);
            Ok(())
        })?;
        // SAFETY: the table is used only until this chain is walked, and a chain has one table.
        Ok(unsafe { Segment::new(self.gathered.as_mut_ptr(), len) })
    }
}
