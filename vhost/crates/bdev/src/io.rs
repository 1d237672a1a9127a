//! The request. Its memory is set aside beforehand in an [`IoPool`], and every queue that it
//! passes through is a linked list of requests, so nothing on the way can be full or allocate.
//!
//! An [`Io`] has one owner at a time. It cannot be copied, and dropping it is a panic.

use crate::inbox::Inbox;
use dma::{Mapping, Scatter, Segment, SegmentMut, SegmentRef};
use reactor::Ticks;
use std::mem::{self, ManuallyDrop};
use std::ptr::{self, NonNull};

/// The most segments in one request, which is also the kernel's `IOV_MAX`.
pub const MAX_SEGMENTS: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    // A channel relies on these two coming first.
    Read,
    Write,
    /// Makes every write that completed before it survive power loss.
    Flush,
    /// Gives space back. The range then reads as zeroes or as it did before.
    Unmap,
    /// The range reads as zeroes, and keeps its space.
    WriteZeroes,
    /// The range reads as zeroes, and may give its space back.
    UnmapZeroes,
}

impl Op {
    pub const COUNT: usize = 6;

    #[inline]
    pub fn modifies(self) -> bool {
        !matches!(self, Self::Read | Self::Flush)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Status {
    #[error("success")]
    Ok,
    #[error("the range is beyond the end of the bdev or not whole blocks")]
    OutOfRange,
    #[error("the bdev is read-only")]
    ReadOnly,
    #[error("no space is left")]
    NoSpace,
    #[error("the device failed")]
    Failed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Command {
    pub op: Op,
    pub offset_bytes: u64,
    pub len_bytes: u64,
    /// The change must survive power loss by the time it completes.
    pub durable: bool,
}

impl Command {
    pub const FLUSH: Self = Self::new(Op::Flush, 0, 0);

    #[inline]
    pub const fn new(op: Op, offset_bytes: u64, len_bytes: u64) -> Self {
        Self { op, offset_bytes, len_bytes, durable: false }
    }
}

/// One cache line.
#[repr(C, align(64))]
struct Slot {
    offset_bytes: u64,
    len_bytes: u64,
    next: Option<NonNull<Slot>>,
    inbox: *const Inbox,
    started: Ticks,
    /// The only segment, or if there are more, the memory that lists them.
    data: SegmentRef<'static>,
    segment_count: u16,
    index: u16,
    op: Op,
    durable: bool,
    status: Status,
}

const _: () = assert!(size_of::<Slot>() == 64);

#[must_use = "a request must be completed"]
pub struct Io(NonNull<Slot>);

impl Io {
    #[inline]
    fn slot(&self) -> &Slot {
        // SAFETY: this is the slot's only owner, and a pool with requests out never frees.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    fn slot_mut(&mut self) -> &mut Slot {
        // SAFETY: as in `slot`.
        unsafe { self.0.as_mut() }
    }

    #[inline]
    fn leak(self) -> NonNull<Slot> {
        ManuallyDrop::new(self).0
    }

    #[inline]
    pub fn op(&self) -> Op {
        self.slot().op
    }

    /// The offset on the device that has the request now.
    #[inline]
    pub fn offset_bytes(&self) -> u64 {
        self.slot().offset_bytes
    }

    #[inline]
    pub fn set_offset_bytes(&mut self, offset_bytes: u64) {
        self.slot_mut().offset_bytes = offset_bytes;
    }

    #[inline]
    pub fn len_bytes(&self) -> u64 {
        self.slot().len_bytes
    }

    #[inline]
    pub fn durable(&self) -> bool {
        self.slot().durable
    }

    pub fn command(&self) -> Command {
        let Slot { op, offset_bytes, len_bytes, durable, .. } = *self.slot();
        Command { op, offset_bytes, len_bytes, durable }
    }

    #[inline]
    pub fn status(&self) -> Status {
        self.slot().status
    }

    #[inline]
    pub fn started(&self) -> Ticks {
        self.slot().started
    }

    /// The request's place in its pool, for its maker to find its own notes by.
    #[inline]
    pub fn index(&self) -> usize {
        self.slot().index.into()
    }

    /// The data of a read or write, `len_bytes` in all. The list stays at the same address until
    /// the request completes, so it can be passed to the kernel as an array of `iovec`.
    ///
    /// ```
    /// fn first_byte(io: bdev::Io) -> u8 {
    ///     let mut byte = [0];
    ///     io.data()[0].read(&mut byte);
    ///     io.complete(bdev::Status::Ok);
    ///     byte[0]
    /// }
    /// ```
    ///
    /// A segment cannot outlive its request:
    ///
    /// ```compile_fail,E0505
    /// fn too_late(io: bdev::Io) {
    ///     let segment = io.data()[0];
    ///     io.complete(bdev::Status::Ok);
    ///     segment.read(&mut [0]);
    /// }
    /// ```
    ///
    /// It cannot be written either, since the data of a write may come from a `&[u8]`:
    ///
    /// ```compile_fail,E0599
    /// fn overwrite(io: &bdev::Io) {
    ///     io.data()[0].zero();
    /// }
    /// ```
    #[inline]
    pub fn data(&self) -> &[SegmentRef<'_>] {
        let slot = self.slot();
        match slot.segment_count {
            0 => &[],
            1 => std::slice::from_ref(&slot.data),
            // SAFETY: the pool wrote that many segments to this slot's own list.
            count => unsafe { std::slice::from_raw_parts(slot.data.as_ptr().cast(), count.into()) },
        }
    }

    /// The buffers that a read fills. For any other request the list is empty.
    #[inline]
    pub fn data_mut(&self) -> &[SegmentMut<'_>] {
        let list = if self.op() == Op::Read { self.data() } else { &[] };
        // SAFETY: the types have one layout, and the pool makes a read only from writable segments.
        unsafe { std::slice::from_raw_parts(list.as_ptr().cast(), list.len()) }
    }

    /// To be removed: use `data` or `data_mut`.
    #[inline]
    pub fn segments(&self) -> &[Segment] {
        // SAFETY: the types have one layout.
        unsafe { std::slice::from_raw_parts(self.data().as_ptr().cast(), self.data().len()) }
    }

    /// Sends the request back to the channel that it came from.
    #[inline]
    pub fn complete(mut self, status: Status) {
        self.set_status(status);
        // SAFETY: a channel or tap keeps its inbox alive while it has requests out, and an `Io` is only
        // ever on its channel's thread.
        let inbox = unsafe { self.slot().inbox.as_ref() };
        inbox.expect("the request came through a channel").deliver(self);
    }

    #[inline]
    pub fn set_status(&mut self, status: Status) {
        self.slot_mut().status = status;
    }

    #[inline]
    pub(crate) fn stamp(&mut self, inbox: *const Inbox, now: Ticks) {
        let slot = self.slot_mut();
        (slot.inbox, slot.started) = (inbox, now);
    }

    #[inline]
    pub(crate) fn inbox(&self) -> *const Inbox {
        self.slot().inbox
    }

    #[inline]
    pub(crate) fn set_inbox(&mut self, inbox: *const Inbox) {
        self.slot_mut().inbox = inbox;
    }

    /// Turns the request into a number for a device to carry.
    #[inline]
    pub fn into_token(self) -> u64 {
        self.leak().as_ptr().expose_provenance() as u64
    }

    /// # Safety
    /// The token must come from `into_token` on this thread, and be used once.
    #[inline]
    pub unsafe fn from_token(token: u64) -> Self {
        let slot = ptr::with_exposed_provenance_mut(token as usize);
        Self(NonNull::new(slot).expect("a token is an address"))
    }
}

impl Drop for Io {
    fn drop(&mut self) {
        assert!(std::thread::panicking(), "a {:?} was dropped without an answer", self.op());
    }
}

/// A first-in, first-out list, linked through the requests themselves.
#[derive(Default)]
pub struct IoList {
    head: Option<NonNull<Slot>>,
    tail: Option<NonNull<Slot>>,
}

impl IoList {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head.is_none()
    }

    #[inline]
    pub fn push(&mut self, mut io: Io) {
        io.slot_mut().next = None;
        let slot = Some(io.leak());
        self.append(Self { head: slot, tail: slot });
    }

    #[inline]
    pub fn append(&mut self, other: Self) {
        let other = ManuallyDrop::new(other);
        if other.is_empty() {
            return;
        }
        match self.tail.filter(|_| self.head.is_some()) {
            // SAFETY: the list owns its slots, and the tail is current while there is a head.
            Some(mut tail) => unsafe { tail.as_mut().next = other.head },
            None => self.head = other.head,
        }
        self.tail = other.tail;
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Io> {
        let io = Io(self.head?);
        self.head = io.slot().next;
        Some(io)
    }

    #[inline]
    pub fn drain(&mut self) -> Self {
        mem::take(self)
    }

    /// Removes the requests at the front that `accept` takes, without linking them anew.
    #[inline]
    pub(crate) fn split_while(&mut self, mut accept: impl FnMut(&mut Io) -> bool) -> Self {
        let (head, mut tail) = (self.head, None);
        while let Some(slot) = self.head {
            // The list still owns the request, so this handle must not be dropped.
            let mut io = ManuallyDrop::new(Io(slot));
            if !accept(&mut io) {
                break;
            }
            (self.head, tail) = (io.slot().next, Some(slot));
        }
        let Some(mut last) = tail else { return Self::default() };
        // SAFETY: the slot is in the part that has just left this list.
        unsafe { last.as_mut().next = None };
        Self { head, tail }
    }

    /// Completes every request with the status that it has, which is `Ok` unless it was set.
    /// Neighbours from one sender go back together.
    #[inline]
    pub fn complete_all(mut self) {
        while let Some(head) = self.head {
            // SAFETY: the list owns its slots.
            let (inbox, mut count) = (unsafe { head.as_ref().inbox }, 0);
            let run = self.split_while(|io| {
                count += usize::from(io.inbox() == inbox);
                io.inbox() == inbox
            });
            // SAFETY: as in `Io::complete`.
            unsafe { inbox.as_ref() }.expect("it came through a channel").deliver_all(run, count);
        }
    }

    #[inline]
    pub(crate) fn inspect_all(&self, mut look: impl FnMut(&Io)) {
        let mut next = self.head;
        while let Some(slot) = next {
            // The list still owns the request, so this handle must not be dropped.
            let io = ManuallyDrop::new(Io(slot));
            look(&io);
            next = io.slot().next;
        }
    }

    /// When the oldest request was submitted.
    pub fn first_started(&self) -> Option<Ticks> {
        // SAFETY: the list owns its slots.
        self.head.map(|head| unsafe { head.as_ref().started })
    }
}

impl Iterator for IoList {
    type Item = Io;

    #[inline]
    fn next(&mut self) -> Option<Io> {
        self.pop()
    }
}

impl Drop for IoList {
    #[inline]
    fn drop(&mut self) {
        drop(self.pop());
    }
}

/// Requests on a visit to another thread, which may read them and set their status.
#[derive(Default)]
pub struct Parcel(IoList);

// SAFETY: the only part of a request that is tied to a thread is its inbox, which a parcel gives
// no way to reach.
unsafe impl Send for Parcel {}

impl Parcel {
    pub fn push(&mut self, io: Io) {
        self.0.push(io);
    }

    pub fn append(&mut self, other: Self) {
        self.0.append(other.0);
    }

    /// Works on each request and records the result.
    pub fn execute(&mut self, mut work: impl FnMut(&Io) -> Status) {
        for mut io in self.0.drain() {
            io.set_status(work(&io));
            self.0.push(io);
        }
    }

    /// # Safety
    /// The requests must be back on the thread that packed them.
    pub unsafe fn unpack(self) -> IoList {
        self.0
    }
}

/// The requests that one queue can have in flight.
pub struct IoPool {
    slots: ManuallyDrop<Mapping>,
    /// Room for `MAX_SEGMENTS` for each slot. Only pages that a long list has used are resident.
    lists: ManuallyDrop<Mapping>,
    /// A stack, so that a shallow queue keeps using the same few cache lines.
    free: Vec<u16>,
    capacity: usize,
}

impl IoPool {
    const LIST_BYTES: usize = MAX_SEGMENTS * size_of::<Segment>();

    pub fn new(capacity: u16) -> std::io::Result<Self> {
        let slots = Mapping::sparse(usize::from(capacity) * size_of::<Slot>())?;
        let lists = Mapping::sparse(usize::from(capacity) * Self::LIST_BYTES)?;
        Ok(Self {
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

    /// Whether no request with this [`Io::index`] is out. It is not for the fast path.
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
        self.alloc_from_list(command, SegmentMut::read_only_list(data).iter().copied())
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

    /// To be removed: use `alloc` or `alloc_with_data`.
    #[inline]
    pub fn get(&mut self, command: Command, data: &Scatter<'_>) -> Io {
        // SAFETY: whoever made the segments keeps their memory valid.
        unsafe { self.alloc_with_data(command, data.segments()) }
    }

    /// To be removed: use `alloc_contiguous`.
    #[inline(always)]
    pub fn get_plain(&mut self, command: Command, data: Segment) -> Io {
        // SAFETY: whoever made the segment keeps its memory valid.
        unsafe { self.alloc_contiguous(command, data) }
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
        // SAFETY: only `Io::data` lends the segment out, and the caller of the `alloc` function keeps
        // the memory valid for as long as the `Io` exists.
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
            let place = self.slots.as_ptr().cast::<Slot>().add(index.into());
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
        let list = self.lists.as_ptr().wrapping_add(self.next_index() * Self::LIST_BYTES);
        let (mut count, mut len_bytes) = (0, 0);
        segments.for_each(|segment| {
            assert!(count < MAX_SEGMENTS);
            // SAFETY: the slot is free, so nobody uses its list, which has room for this entry.
            unsafe { list.cast::<SegmentRef<'a>>().add(count).write(segment) };
            (count, len_bytes) = (count + 1, len_bytes + segment.len());
        });
        // SAFETY: the list stays mapped while the request is in flight.
        (unsafe { SegmentRef::new(list, Self::LIST_BYTES) }, count as u16, len_bytes)
    }

    /// Takes a finished request back.
    #[inline]
    pub fn put(&mut self, io: Io) {
        let index = io.slot().index;
        let own = self.slots.as_ptr().cast::<Slot>().wrapping_add(index.into());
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
