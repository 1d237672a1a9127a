//! Preallocated memory for the requests of one queue. Making a request that has data is the one
//! place where a caller promises how long that memory lives.

use super::{Command, Io, MAX_SEGMENTS, Op, Slot, Status};
use dma::{Mapping, SegmentMut, SegmentRef};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

/// The requests that one queue can have in flight.
pub struct IoPool {
    slots: ManuallyDrop<Mapping>,
    /// The start of `slots`, which the fast path can get in one load.
    first_slot: *mut Slot,
    /// Room for `MAX_SEGMENTS` for each slot. Only pages that a long list has used are resident.
    lists: ManuallyDrop<Mapping>,
    /// A stack, so that a shallow queue keeps using the same few cache lines.
    free: Vec<u16>,
    capacity: usize,
}

// SAFETY: the pointer is into a mapping that the pool owns, and the pool never accesses the slot of
// a request that is in flight.
unsafe impl Send for IoPool {}

impl IoPool {
    /// The odd number of cache lines at the end spreads the starts of the lists over the cache.
    const LIST_BYTES: usize = MAX_SEGMENTS * size_of::<SegmentRef<'_>>() + 9 * 64;

    pub fn new(capacity: u16) -> std::io::Result<Self> {
        let slots = Mapping::sparse(usize::from(capacity) * size_of::<Slot>())?;
        let lists = Mapping::sparse(usize::from(capacity) * Self::LIST_BYTES)?;
        Ok(Self {
            first_slot: slots.as_ptr().cast(),
            slots: ManuallyDrop::new(slots),
            lists: ManuallyDrop::new(lists),
            free: (0..capacity).rev().collect(),
            capacity: capacity.into(),
        })
    }

    #[inline]
    pub fn available(&self) -> usize {
        self.free.len()
    }

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.capacity - self.free.len()
    }

    /// Whether the slot with this [`Io::index`] is free. It searches, so it is not for the fast
    /// path.
    pub fn is_free(&self, index: usize) -> bool {
        self.free.iter().any(|&free| usize::from(free) == index)
    }

    /// The [`Io::index`] of the next request. One must be [`available`](Self::available).
    #[inline]
    pub fn next_index(&self) -> usize {
        usize::from(*self.free.last().expect("room was checked before the request was fetched"))
    }

    /// Makes a request that has no data: a flush, an unmap or a write of zeroes. For this and the
    /// other `alloc` functions, a request must be [`available`](Self::available).
    #[inline]
    pub fn alloc(&mut self, command: Command) -> Io {
        // SAFETY: the request refers to no memory.
        unsafe { self.alloc_with_data(command, &[]) }
    }

    /// Makes a request of any kind. A read or write must come with exactly its length in `data`,
    /// and other requests ignore `data`.
    ///
    /// # Safety
    /// The memory must stay valid, and not be borrowed as a slice, until the request is
    /// [`put`](Self::put) back. A lifetime cannot express that, since a device holds the request.
    #[inline]
    pub unsafe fn alloc_with_data(&mut self, command: Command, data: &[SegmentMut<'_>]) -> Io {
        let data = SegmentMut::read_only_list(data);
        if data.len() < 2 || !matches!(command.op, Op::Read | Op::Write) {
            return self.alloc_from_list(command, data.iter().copied());
        }
        let len_bytes: usize = data.iter().map(|segment| segment.len()).sum();
        assert!(data.len() <= MAX_SEGMENTS && len_bytes as u64 == command.len_bytes);
        let list = self.next_list();
        // SAFETY: the slot is free, so nobody uses its list, which has room for all the entries.
        unsafe { ptr::copy_nonoverlapping(data.as_ptr(), list.as_ptr().cast(), data.len()) };
        self.fill_slot(command, list, data.len() as u16)
    }

    /// The fast path of [`alloc_with_data`](Self::alloc_with_data): a read or write of one whole
    /// segment, whose length replaces that of the command.
    ///
    /// # Safety
    /// As for `alloc_with_data`.
    #[inline(always)]
    pub unsafe fn alloc_contiguous(&mut self, command: Command, data: SegmentMut<'_>) -> Io {
        self.fill_slot(Command { len_bytes: data.len() as u64, ..command }, data.read_only(), 1)
    }

    /// Makes a write of read-only memory.
    ///
    /// # Safety
    /// The memory must stay valid until the request is [`put`](Self::put) back.
    pub unsafe fn alloc_write(
        &mut self,
        offset_bytes: u64,
        durable: bool,
        data: &[SegmentRef<'_>],
    ) -> Io {
        let len_bytes = data.iter().map(|segment| segment.len() as u64).sum();
        let command = Command { op: Op::Write, offset_bytes, len_bytes, durable };
        self.alloc_from_list(command, data.iter().copied())
    }

    /// Makes a request that shares the data of `parent`, from `skip_bytes` on. The child of a write
    /// cannot be a read, since the data of a write may be read-only.
    ///
    /// # Safety
    /// The parent must not complete until the child is [`put`](Self::put) back.
    #[inline]
    pub unsafe fn alloc_child(&mut self, command: Command, parent: &Io, skip_bytes: u64) -> Io {
        assert!(command.op != Op::Read || parent.op() == Op::Read);
        let data = dma::window(parent.data(), skip_bytes as usize, command.len_bytes as usize);
        self.alloc_from_list(command, data)
    }

    #[inline]
    fn alloc_from_list<'a>(
        &mut self,
        command: Command,
        mut segments: impl Iterator<Item = SegmentRef<'a>>,
    ) -> Io {
        if !matches!(command.op, Op::Read | Op::Write) {
            return self.fill_slot(command, SegmentRef::EMPTY, 0);
        }
        let (data, count, len_bytes) = match (segments.next(), segments.next()) {
            (None, _) => (SegmentRef::EMPTY, 0, 0),
            (Some(only), None) => (only, 1, only.len()),
            (Some(first), Some(second)) => {
                self.write_list([first, second].into_iter().chain(segments))
            }
        };
        assert!(len_bytes as u64 == command.len_bytes);
        self.fill_slot(command, data, count)
    }

    #[inline(always)]
    fn fill_slot(&mut self, command: Command, data: SegmentRef<'_>, segment_count: u16) -> Io {
        // SAFETY: only `Io::data` lends the segment out, and the caller of the `alloc` function
        // keeps the memory valid for as long as the `Io` exists.
        let data = unsafe { data.detach() };
        let Command { op, offset_bytes, len_bytes, durable } = command;
        let index = self.free.pop().expect("room was checked before the request was fetched");
        let slot = Slot {
            offset_bytes,
            len_bytes,
            next: None,
            inbox: ptr::null(),
            started: 0,
            data,
            segment_count,
            index,
            op,
            durable,
            status: Status::Ok,
        };
        // SAFETY: the index is within the page-aligned mapping, and was free, so nobody owns it.
        unsafe {
            let place = self.first_slot.add(index.into());
            place.write(slot);
            Io(NonNull::new_unchecked(place))
        }
    }

    /// Copies segments to the list of the next free slot. Returns the memory of that list, the
    /// number of segments and their total length.
    fn write_list<'a>(
        &mut self,
        segments: impl Iterator<Item = SegmentRef<'a>>,
    ) -> (SegmentRef<'a>, u16, usize) {
        let list = self.next_list();
        let (mut count, mut len_bytes) = (0, 0);
        segments.for_each(|segment| {
            assert!(count < MAX_SEGMENTS);
            // SAFETY: the slot is free, so nobody uses its list, which has room for this entry.
            unsafe { list.as_ptr().cast::<SegmentRef<'a>>().add(count).write(segment) };
            (count, len_bytes) = (count + 1, len_bytes + segment.len());
        });
        (list, count as u16, len_bytes)
    }

    /// The memory for the next free slot's list of segments.
    #[inline]
    fn next_list(&self) -> SegmentRef<'static> {
        let start = self.lists.as_ptr().wrapping_add(self.next_index() * Self::LIST_BYTES);
        // SAFETY: the list stays mapped while its request is in flight.
        unsafe { SegmentRef::new(start, Self::LIST_BYTES) }
    }

    /// Takes a finished request back.
    #[inline]
    pub fn put(&mut self, io: Io) {
        let index = io.slot().index;
        let own = self.first_slot.wrapping_add(index.into());
        assert!(io.leak().as_ptr() == own, "the request is from another pool");
        self.free.push(index);
    }
}

impl Drop for IoPool {
    fn drop(&mut self) {
        if self.in_flight() > 0 {
            // The memory is leaked, since a device may still use it.
            return assert!(std::thread::panicking(), "a pool was dropped with requests out");
        }
        // SAFETY: no request is out, and the fields are not used again.
        unsafe {
            ManuallyDrop::drop(&mut self.slots);
            ManuallyDrop::drop(&mut self.lists);
        }
    }
}
