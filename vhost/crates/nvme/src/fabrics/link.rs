//! A link is the TCP or RDMA connection of one queue. Connect, keep-alives, time-outs, reconnecting
//! and paths are all built above it.
//!
//! The target is not trusted. It must reach no guest memory except a command's payload, and that
//! only while the command is in flight.

use dma::{SegmentMut, SegmentRef, copy_in, copy_out, window};
use nvme_spec::{Command, Completion};
use rustix::event::PollFlags;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::time::Duration;

/// The longest payload of one command.
pub const MAX_PAYLOAD_BYTES: usize = 128 << 10;

/// What a transport needs to open a link. Its `connect` function runs on a control thread, and may
/// block.
#[derive(Debug, Clone, Copy)]
pub struct ConnectParams {
    pub target: SocketAddr,
    pub source: Option<IpAddr>,
    /// 0 for the admin queue, whose payloads have at most 4 KiB.
    pub queue_id: u16,
    /// The ID that the admin queue's Connect returned. It is 0xffff for the admin queue itself.
    pub controller_id: u16,
    /// Connect's SQSIZE plus one. Command identifiers are below this, and fewer commands than this
    /// are in flight.
    pub entries: u16,
    /// How much data the controller takes in a capsule. It is 0 for the admin queue.
    pub in_capsule_bytes: usize,
    pub header_digest: bool,
    pub data_digest: bool,
    pub timeout: Duration,
}

/// Why a link has become unusable. Reactors create these, so doing so must not allocate.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("the target closed the connection")]
    Closed,
    /// The text completes a sentence that begins "the target".
    #[error("the target {0}")]
    Protocol(&'static str),
    #[error(transparent)]
    Os(#[from] io::Error),
}

/// One queue's connection. A reactor calls these methods, so none of them blocks or allocates. A
/// link is dropped on a control thread, and after that it touches no payload and sends nothing.
pub trait Link: Send {
    /// Queues a command that lacks only its data pointer. Returns false if there is no room until
    /// another command completes, which is allowed only for a payload of over 4 KiB. Errors are
    /// reported by the next `receive`.
    fn send(&mut self, id: u16, command: Command, payload: Payload) -> bool;

    /// Starts to transmit the commands that were queued.
    fn flush(&mut self);

    /// Does a bounded amount of work in both directions, and returns the next completion. The
    /// completion is always for a command in flight, and if it reports success, the whole payload
    /// has been transferred. After an error, the caller uses the link no further.
    fn receive(&mut self) -> Result<Option<Completion>, LinkError>;

    /// Prepares for the thread to sleep. Returns the events on `fd` that should wake it, or `None`
    /// if `receive` has work now. Old events must be consumed here, because a control thread's wait
    /// is level-triggered, unlike a reactor's.
    fn arm(&mut self) -> Option<PollFlags>;

    /// The descriptor to wait on, which stays the same for the link's whole life.
    fn fd(&self) -> BorrowedFd<'_>;
}

/// A command's data. A guest may change it at any time.
#[derive(Debug, Clone, Copy)]
pub struct Payload {
    list: List,
    offset_bytes: usize,
    len_bytes: usize,
    is_read: bool,
}

#[derive(Debug, Clone, Copy)]
enum List {
    One(SegmentRef<'static>),
    Many(NonNull<[SegmentRef<'static>]>),
}

// SAFETY: a payload holds only addresses, and the caller of `new` keeps the memory valid.
unsafe impl Send for Payload {}

impl Payload {
    pub const NONE: Self =
        Self { list: List::One(SegmentRef::EMPTY), offset_bytes: 0, len_bytes: 0, is_read: false };

    /// `len_bytes` of `segments`, from `offset_bytes` on.
    ///
    /// # Safety
    /// The memory must stay valid until the command has completed or its link has been dropped, and
    /// must be writable if `is_read`. A list of several segments must also stay in place, unchanged.
    pub(super) unsafe fn new(
        segments: &[SegmentRef<'_>],
        offset_bytes: usize,
        len_bytes: usize,
        is_read: bool,
    ) -> Self {
        // SAFETY: the caller keeps the memory valid for as long as the payload is used.
        let segments: &[SegmentRef<'static>] = unsafe { std::mem::transmute(segments) };
        let list =
            if let [only] = segments { List::One(*only) } else { List::Many(segments.into()) };
        Self { list, offset_bytes, len_bytes, is_read }
    }

    pub fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    /// Whether the data comes from the target.
    pub fn is_read(&self) -> bool {
        self.is_read
    }

    fn segments(&self) -> &[SegmentRef<'_>] {
        match &self.list {
            List::One(only) => std::slice::from_ref(only),
            // SAFETY: the caller of `new` keeps the list in place and unchanged.
            List::Many(list) => unsafe { list.as_ref() },
        }
    }

    /// The buffers of a read.
    #[inline]
    fn segments_mut(&self) -> &[SegmentMut<'_>] {
        assert!(self.is_read);
        let list = self.segments();
        // SAFETY: both types have the same layout, and `new` requires a read's memory to be writable.
        unsafe { std::slice::from_raw_parts(list.as_ptr().cast(), list.len()) }
    }

    /// Fills `to` with the bytes from `at` on, which must be within the payload.
    pub fn copy_out(&self, at: usize, to: &mut [u8]) {
        assert!(at + to.len() <= self.len_bytes);
        copy_out(self.segments(), self.offset_bytes + at, to);
    }

    /// Overwrites the bytes from `at` on, which must be within a read's payload.
    pub fn copy_in(&self, at: usize, from: &[u8]) {
        assert!(at + from.len() <= self.len_bytes);
        copy_in(self.segments_mut(), self.offset_bytes + at, from);
    }

    /// Copies the whole payload to `flat`, which has the same length.
    pub fn copy_to(&self, mut flat: SegmentMut<'_>) {
        for from in window(self.segments(), self.offset_bytes, self.len_bytes) {
            let to;
            (to, flat) = flat.split_at(from.len());
            to.copy_from(from);
        }
    }

    /// Overwrites a read's whole payload with `flat`, which has the same length.
    pub fn fill_from(&self, mut flat: SegmentMut<'_>) {
        for to in window(self.segments_mut(), self.offset_bytes, self.len_bytes) {
            let from;
            (from, flat) = flat.split_at(to.len());
            to.copy_from(from);
        }
    }
}
