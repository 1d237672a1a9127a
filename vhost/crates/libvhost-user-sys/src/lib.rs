//! QEMU's libvhost-user, driven one message at a time.
//!
//! The library trusts its peer, so [`Forward`] can express only the messages that it handles
//! safely, and every queue index is bounded here before the library sees it. It is never told
//! where a ring is, so it touches none, and it does not matter that it knows only split ones.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::ptr::NonNull;

#[repr(C)]
struct ShimMessage {
    request: u32,
    flags: u32,
    payload: *const u8,
    size: u32,
    fd: c_int,
    answer: u32,
    reply_size: u32,
    reply: *const u8,
    reply_fd: c_int,
}

#[repr(C)]
#[derive(Default)]
struct ShimQueue {
    size: u32,
    base: u16,
    started: bool,
    kick_fd: c_int,
    call_fd: c_int,
    err_fd: c_int,
}

unsafe extern "C" {
    fn shim_new(sock: c_int, max_queues: u16) -> *mut c_void;
    fn shim_free(shim: *mut c_void);
    fn shim_dispatch(shim: *mut c_void, message: *const ShimMessage) -> *const c_char;
    fn shim_get_queue(shim: *mut c_void, index: u16, out: *mut ShimQueue);
    fn shim_set_base(shim: *mut c_void, index: u16, base: u16);
    fn shim_stop(shim: *mut c_void, index: u16);
}

/// Request codes of the vhost-user protocol ("Front-end message types").
pub mod request {
    pub const GET_FEATURES: u32 = 1;
    pub const SET_FEATURES: u32 = 2;
    pub const SET_OWNER: u32 = 3;
    pub const RESET_OWNER: u32 = 4;
    pub const SET_MEM_TABLE: u32 = 5;
    pub const SET_LOG_BASE: u32 = 6;
    pub const SET_LOG_FD: u32 = 7;
    pub const SET_VRING_NUM: u32 = 8;
    pub const SET_VRING_ADDR: u32 = 9;
    pub const SET_VRING_BASE: u32 = 10;
    pub const GET_VRING_BASE: u32 = 11;
    pub const SET_VRING_KICK: u32 = 12;
    pub const SET_VRING_CALL: u32 = 13;
    pub const SET_VRING_ERR: u32 = 14;
    pub const GET_PROTOCOL_FEATURES: u32 = 15;
    pub const SET_PROTOCOL_FEATURES: u32 = 16;
    pub const GET_QUEUE_NUM: u32 = 17;
    pub const SET_VRING_ENABLE: u32 = 18;
    pub const SET_BACKEND_REQ_FD: u32 = 21;
    pub const GET_CONFIG: u32 = 24;
    pub const SET_CONFIG: u32 = 25;
    pub const GET_INFLIGHT_FD: u32 = 31;
    pub const SET_INFLIGHT_FD: u32 = 32;
    pub const GET_MAX_MEM_SLOTS: u32 = 36;
    pub const ADD_MEM_REG: u32 = 37;
    pub const REM_MEM_REG: u32 = 38;
}

/// Bits of the protocol features ("Protocol features").
pub mod protocol_feature {
    pub const MQ: u64 = 1 << 0;
    pub const LOG_SHMFD: u64 = 1 << 1;
    pub const REPLY_ACK: u64 = 1 << 3;
    pub const BACKEND_REQ: u64 = 1 << 5;
    pub const CONFIG: u64 = 1 << 9;
    pub const INFLIGHT_SHMFD: u64 = 1 << 12;
    pub const CONFIGURE_MEM_SLOTS: u64 = 1 << 15;
}

/// The protocol features that the library may be told of. Others would make it touch memory that it
/// was never given.
const PROTOCOL_FEATURES: u64 = protocol_feature::MQ
    | protocol_feature::REPLY_ACK
    | protocol_feature::CONFIG
    | protocol_feature::CONFIGURE_MEM_SLOTS;
/// In the payload of a kick, call or error message: no descriptor comes with it.
pub const NO_FD: u64 = 1 << 8;

const VERSION: u32 = 1;
const NEED_REPLY: u32 = 1 << 3;
/// Who answers a message. The values are those of the enum in `shim.c`.
const ANSWER_LIBRARY: u32 = 0;
const ANSWER_DONE: u32 = 1;
const ANSWER_REPLY: u32 = 2;

/// The library could not act on a message or send its reply, and the connection cannot go on. It
/// gives its reason only as text.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub struct Error {
    /// One of the codes in [`request`].
    pub request: u32,
    pub reason: String,
}

/// One of a ring's three event descriptors.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    Kick,
    Call,
    Error,
}

/// A message for the library to act on and answer.
#[derive(Debug)]
pub enum Forward {
    SetOwner,
    SetFeatures(u64),
    SetProtocolFeatures(u64),
    GetQueueNum,
    SetVringNum { queue: u16, size: u16 },
    SetVringBase { queue: u16, base: u16 },
    GetVringBase { queue: u16 },
    SetVringFd { queue: u16, event: Event, fd: Option<OwnedFd> },
}

impl Forward {
    /// The queue that the message changes.
    pub fn queue(&self) -> Option<u16> {
        match self {
            Self::SetVringNum { queue, .. }
            | Self::SetVringBase { queue, .. }
            | Self::GetVringBase { queue }
            | Self::SetVringFd { queue, .. } => Some(*queue),
            _ => None,
        }
    }

    fn encode(self) -> (u32, Option<u64>, Option<OwnedFd>) {
        let state = |queue: u16, value: u16| Some(u64::from(queue) | u64::from(value) << 32);
        match self {
            Self::SetOwner => (request::SET_OWNER, None, None),
            Self::SetFeatures(bits) => (request::SET_FEATURES, Some(bits), None),
            Self::SetProtocolFeatures(bits) => {
                (request::SET_PROTOCOL_FEATURES, Some(bits & PROTOCOL_FEATURES), None)
            }
            Self::GetQueueNum => (request::GET_QUEUE_NUM, None, None),
            Self::SetVringNum { queue, size } => (request::SET_VRING_NUM, state(queue, size), None),
            Self::SetVringBase { queue, base } => {
                (request::SET_VRING_BASE, state(queue, base), None)
            }
            Self::GetVringBase { queue } => (request::GET_VRING_BASE, state(queue, 0), None),
            Self::SetVringFd { queue, event, fd } => {
                let request = match event {
                    Event::Kick => request::SET_VRING_KICK,
                    Event::Call => request::SET_VRING_CALL,
                    Event::Error => request::SET_VRING_ERR,
                };
                (request, Some(u64::from(queue) | if fd.is_none() { NO_FD } else { 0 }), fd)
            }
        }
    }
}

/// What the library knows of one ring.
pub struct Queue<'a> {
    pub size: u16,
    pub base: u16,
    pub started: bool,
    pub kick: Option<BorrowedFd<'a>>,
    pub call: Option<BorrowedFd<'a>>,
    pub error: Option<BorrowedFd<'a>>,
}

/// The library's state for one connection.
pub struct Device {
    shim: NonNull<c_void>,
    max_queues: u16,
}

// SAFETY: the state is plain heap memory and descriptors, tied to no thread.
unsafe impl Send for Device {}

impl Device {
    /// The library writes replies to `socket`, which must be blocking: it spins on EAGAIN.
    pub fn new(socket: OwnedFd, max_queues: u16) -> Self {
        assert!((1..=256).contains(&max_queues), "a message has 8 bits for a queue index");
        // SAFETY: the descriptor is valid and now the library's, which closes it in `shim_free`.
        let shim = unsafe { shim_new(socket.into_raw_fd(), max_queues) };
        Self { shim: NonNull::new(shim).expect("out of memory"), max_queues }
    }

    /// Has the library act on a message and send whatever reply is due.
    pub fn forward(&mut self, message: Forward, need_reply: bool) -> Result<(), Error> {
        assert!(message.queue().is_none_or(|queue| queue < self.max_queues));
        let (request, payload, fd) = message.encode();
        let payload = payload.map(u64::to_ne_bytes);
        let payload = payload.as_ref().map_or(&[][..], |bytes| bytes);
        self.dispatch(request, need_reply, payload, fd, ANSWER_LIBRARY, (&[], None))
    }

    /// Ends a message that the caller has acted on, with an acknowledgement if one was asked for.
    pub fn acknowledge(&mut self, request: u32, need_reply: bool) -> Result<(), Error> {
        self.dispatch(request, need_reply, &[], None, ANSWER_DONE, (&[], None))
    }

    /// Ends a message with the caller's own reply.
    pub fn reply(
        &mut self,
        request: u32,
        payload: &[u8],
        fd: Option<BorrowedFd<'_>>,
    ) -> Result<(), Error> {
        self.dispatch(request, false, &[], None, ANSWER_REPLY, (payload, fd))
    }

    fn dispatch(
        &mut self,
        request: u32,
        need_reply: bool,
        payload: &[u8],
        fd: Option<OwnedFd>,
        answer: u32,
        (reply, reply_fd): (&[u8], Option<BorrowedFd<'_>>),
    ) -> Result<(), Error> {
        let message = ShimMessage {
            request,
            flags: VERSION | if need_reply { NEED_REPLY } else { 0 },
            payload: payload.as_ptr(),
            size: payload.len() as u32,
            fd: fd.map_or(-1, IntoRawFd::into_raw_fd),
            answer,
            reply_size: reply.len() as u32,
            reply: reply.as_ptr(),
            reply_fd: reply_fd.map_or(-1, |fd| fd.as_raw_fd()),
        };
        // SAFETY: both slices outlive the call and the shim bounds their sizes. The library acts
        // only on a `Forward`, whose queue index was checked.
        let error = unsafe { shim_dispatch(self.shim.as_ptr(), &message) };
        if error.is_null() {
            return Ok(());
        }
        // SAFETY: a non-null result is the shim's own NUL-terminated buffer.
        let reason = unsafe { CStr::from_ptr(error) }.to_string_lossy().into_owned();
        Err(Error { request, reason })
    }

    pub fn queue(&self, index: u16) -> Queue<'_> {
        assert!(index < self.max_queues);
        let mut raw = ShimQueue::default();
        // SAFETY: the index is in range and `raw` has the shim's layout.
        unsafe { shim_get_queue(self.shim.as_ptr(), index, &mut raw) };
        // SAFETY: the library closes a descriptor only in calls that need `&mut self`.
        let borrow = |fd: c_int| (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) });
        Queue {
            size: raw.size as u16,
            base: raw.base,
            started: raw.started,
            kick: borrow(raw.kick_fd),
            call: borrow(raw.call_fd),
            error: borrow(raw.err_fd),
        }
    }

    /// Does what `GET_VRING_BASE` does, and leaves the reply to the caller.
    pub fn stop(&mut self, index: u16) {
        assert!(index < self.max_queues);
        // SAFETY: the index is in range, and no descriptor is borrowed while `self` is.
        unsafe { shim_stop(self.shim.as_ptr(), index) }
    }

    /// Records how far a ring has been served, for the next `GET_VRING_BASE`.
    pub fn set_base(&mut self, index: u16, base: u16) {
        assert!(index < self.max_queues);
        // SAFETY: the index is in range.
        unsafe { shim_set_base(self.shim.as_ptr(), index, base) }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `shim_new` and is not used again.
        unsafe { shim_free(self.shim.as_ptr()) }
    }
}
