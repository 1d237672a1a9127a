//! The general path: walks descriptor chains of any shape into lists of host segments, and says
//! what is wrong with a malformed one.

use crate::descriptor::{DESCRIPTOR_BYTES, Descriptor, INDIRECT, NEXT, WRITE};
use crate::memory::GuestSegment;
use crate::{Error, GuestAddr, GuestMemory};
use dma::{Scatter, SegmentMut, SegmentRef, prefetch, prefetch_for_write};

/// The most descriptors, and the most segments, in one chain. It does not depend on the ring's
/// size, because Windows drivers send indirect chains of up to 515 whatever the device advertises.
pub const MAX_CHAIN: usize = 1024;
/// The most chains in a batch.
pub(crate) const MAX_BATCH: usize = 32;
/// The segments in a batch: enough for a full batch of short chains, plus one of the longest.
const CAPACITY: usize = MAX_CHAIN + MAX_BATCH * 8;

/// One request's buffers. They are lent only for the call that receives the chain.
pub struct Chain<'a> {
    /// Identifies the chain when it is returned to the guest.
    pub head: u16,
    /// The buffers that the device reads, and then those that it writes.
    pub readable: Scatter<'a>,
    pub writable: Scatter<'a>,
}

/// How many of a batch's segments belong to one chain.
#[derive(Clone, Copy, Default)]
struct ChainBounds {
    head: u16,
    readable: u16,
    writable: u16,
}

/// The chains of one fetch. Their segments are stored back to back in preallocated memory.
pub(crate) struct ChainBatch {
    bounds: [ChainBounds; MAX_BATCH],
    count: usize,
    segments: Box<[GuestSegment; CAPACITY]>,
    used: usize,
    /// A copy of an indirect table that spans more than one region.
    gathered: Vec<u8>,
}

impl ChainBatch {
    pub(crate) fn new() -> Self {
        Self {
            bounds: Default::default(),
            count: 0,
            segments: Box::new([SegmentMut::EMPTY; CAPACITY]),
            used: 0,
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
        self.bounds[..self.count].iter().map(move |bounds| {
            let (readable, tail) = std::mem::take(&mut rest).split_at_mut(bounds.readable.into());
            let (writable, tail) = tail.split_at_mut(bounds.writable.into());
            rest = tail;
            Chain {
                head: bounds.head,
                readable: Scatter::new(readable),
                writable: Scatter::new(writable),
            }
        })
    }

    /// Adds the chain at `head` to the batch, which must have room. `PACKED` selects the layout of
    /// indirect tables.
    #[inline]
    pub(crate) fn walk<const PACKED: bool>(
        &mut self,
        memory: &GuestMemory,
        mut table: SegmentRef<'_>,
        head: u16,
    ) -> Result<(), Error> {
        let start = self.used;
        let (mut end, mut readable_end) = (start, start);
        let (mut index, mut indirect, mut writing) = (head, false, false);
        let mut visited = 0;
        while visited <= MAX_CHAIN {
            visited += 1;
            let mut descriptor = Descriptor::read(table, index).ok_or_else(|| {
                Error::DescriptorIndex { index, size: (table.len() / DESCRIPTOR_BYTES) as u32 }
            })?;
            if PACKED && indirect {
                descriptor = descriptor.to_split_layout(table, index);
            }
            if descriptor.flags() & INDIRECT != 0 {
                if indirect || descriptor.flags() & NEXT != 0 {
                    return Err(Error::IndirectUse);
                }
                (table, index, indirect) = (self.indirect_table(memory, descriptor)?, 0, true);
                continue;
            }
            match memory.translate_quickly(descriptor.address(), descriptor.len_bytes()) {
                Some(segment) if end < start + MAX_CHAIN => {
                    self.segments[end] = segment;
                    end += 1;
                }
                _ => end = self.add_buffer_slowly(memory, descriptor, end, start + MAX_CHAIN)?,
            }
            index = descriptor.next();
            if descriptor.flags() & NEXT != 0 && end > start + 1 && (indirect || !PACKED) {
                let room = &mut self.segments[end..start + MAX_CHAIN];
                let count = add_run::<PACKED>(memory, table, index, descriptor.flags(), room);
                (index, end, visited) = (index + count as u16, end + count, visited + count);
            }
            if descriptor.flags() & WRITE != 0 {
                writing = true;
            } else if writing {
                return Err(Error::Order);
            } else {
                readable_end = end;
            }
            if descriptor.flags() & NEXT == 0 {
                prefetch_header_and_status(&self.segments[start..end], readable_end - start);
                let (readable, writable) =
                    ((readable_end - start) as u16, (end - readable_end) as u16);
                self.bounds[self.count] = ChainBounds { head, readable, writable };
                (self.count, self.used) = (self.count + 1, end);
                return Ok(());
            }
        }
        Err(Error::ChainTooLong)
    }

    /// Passes each contiguous part of a descriptor's buffer to `take`.
    fn each_part(
        memory: &GuestMemory,
        descriptor: Descriptor,
        mut take: impl FnMut(GuestSegment) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let outside =
            Error::Address { address: descriptor.address().0, len: descriptor.len_bytes() as u64 };
        let (mut address, mut left) = (descriptor.address(), descriptor.len_bytes());
        while left > 0 {
            let part = memory.find(address).ok_or(outside)?.prefix(address, left);
            take(part)?;
            // No region ends beyond the address space, so this cannot wrap.
            (address, left) = (GuestAddr(address.0 + part.len() as u64), left - part.len());
        }
        Ok(())
    }

    /// Adds a buffer that is empty, lies outside its likeliest region, or spans several regions.
    /// Returns the new end of the chain's segments.
    #[inline(never)]
    fn add_buffer_slowly(
        &mut self,
        memory: &GuestMemory,
        descriptor: Descriptor,
        mut end: usize,
        limit: usize,
    ) -> Result<usize, Error> {
        Self::each_part(memory, descriptor, |part| {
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
    ) -> Result<SegmentRef<'static>, Error> {
        let len = descriptor.len_bytes();
        if len == 0 || !len.is_multiple_of(DESCRIPTOR_BYTES) {
            return Err(Error::IndirectLength(len as u32));
        }
        match memory.translate(descriptor.address(), len) {
            Some(table) => Ok(table.read_only()),
            None => self.gather_table(memory, descriptor),
        }
    }

    #[inline(never)]
    fn gather_table(
        &mut self,
        memory: &GuestMemory,
        descriptor: Descriptor,
    ) -> Result<SegmentRef<'static>, Error> {
        self.gathered.clear();
        Self::each_part(memory, descriptor, |part| {
            let done = self.gathered.len();
            if done + part.len() > MAX_CHAIN * DESCRIPTOR_BYTES {
                return Err(Error::ChainTooLong);
            }
            self.gathered.resize(done + part.len(), 0);
            part.read(&mut self.gathered[done..]);
            Ok(())
        })?;
        // SAFETY: the table is used only until this chain is walked, and a chain has one table.
        Ok(unsafe { SegmentRef::from(&self.gathered[..]).detach() })
    }
}

/// Translates the run of descriptors from `first` on that have these `flags` and each link to the
/// next in the table, as the pages of a large request do. Returns how many it put in `room`.
///
/// Following a link makes each load wait for the one before. Only checking it lets them overlap.
#[inline(never)]
fn add_run<const PACKED: bool>(
    memory: &GuestMemory,
    table: SegmentRef<'_>,
    first: u16,
    flags: u16,
    room: &mut [GuestSegment],
) -> usize {
    let in_table = (table.len() / DESCRIPTOR_BYTES).min(u16::MAX.into());
    let most = in_table.saturating_sub(first.into()).min(room.len());
    for (count, place) in room[..most].iter_mut().enumerate() {
        let index = usize::from(first) + count;
        let Some(segment) = Descriptor::read_at(table, index)
            .map(|it| if PACKED { it.to_split_layout(table, index as u16) } else { it })
            .filter(|it| it.has_flags_and_next(flags, index as u32 + 1))
            .and_then(|it| memory.translate_quickly(it.address(), it.len_bytes()))
        else {
            return count;
        };
        *place = segment;
    }
    most
}

/// The status is the shorter of the first and the last writable buffer.
#[inline]
fn prefetch_header_and_status(segments: &[GuestSegment], readable: usize) {
    if let (Some(first), Some(last)) = (segments.get(readable), segments.last()) {
        prefetch_for_write(if first.len() < last.len() { first } else { last }.as_ptr());
        prefetch(segments[0].as_ptr());
    }
}
