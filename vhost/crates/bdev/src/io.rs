//! The block layer's request, [`Io`]. Its memory is preallocated in an [`IoPool`], and every queue
//! that it passes through is an [`IoList`], so nothing on its way allocates or can be full.
//!
//! An `Io` has one owner at a time. It cannot be copied, and dropping it without an answer panics.

mod list;
mod pool;

pub use list::{IoList, SendList};
pub use pool::IoPool;

use crate::inbox::Inbox;
use dma::{SegmentMut, SegmentRef};
use reactor::Ticks;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

/// The most segments in one request, which is also the kernel's `IOV_MAX`.
pub const MAX_SEGMENTS: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    // `Channel::push` and the histograms rely on these two coming first.
    Read,
    Write,
    /// Makes every write that completed before it survive power loss.
    Flush,
    /// Frees the range's space. It then reads as zeroes or as it did before, or on some drives as
    /// all ones.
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

/// The memory of one request, which is exactly one cache line.
#[repr(C, align(64))]
struct Slot {
    offset_bytes: u64,
    len_bytes: u64,
    /// The next request in the list that this one is in.
    next: Option<NonNull<Slot>>,
    /// Where the request goes when it completes.
    inbox: *const Inbox,
    started: Ticks,
    /// The only segment or, if there are several, the memory that holds their list.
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
        // SAFETY: this is the slot's only owner, and a pool is never freed with requests in flight.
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

    /// The offset on the device that currently owns the request. Address maps change it on the way
    /// down.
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

    /// The request's index in its pool. The submitter uses it to find its own state for the
    /// request.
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

    /// Sends the request back to the channel that it came from.
    #[inline]
    pub fn complete(mut self, status: Status) {
        self.set_status(status);
        // SAFETY: an inbox is kept alive while its requests are in flight, and an `Io` never leaves
        // the inbox's thread.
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

    /// Turns the request into a number that a device can return with its completion.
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
