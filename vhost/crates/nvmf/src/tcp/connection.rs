//! One TCP connection. It parses PDUs, passes commands to its [`Queue`], and sends the replies.
//!
//! Received bytes are consumed at once, so a connection needs no receive buffer of its own, and a
//! command that waits for a buffer never blocks the data of commands that have one.

use super::batching::Batching;
use super::buffers::{CommandBuffer, PrivateBuffers, SharedBuffers};
use super::send_queue::{Message, SendBatch, SendQueue};
use crate::queue::BufferContents;
use crate::transport::ADMIN_ENTRIES;
use crate::{Options, Queue};
use dma::SegmentMut;
use fabrics::tcp::{Event, Framing, InitParams, MAX_HEADER_BYTES, Pdu, PduError, Reader, Transfer};
use nvme_spec::{Command, Direction, Sgl, Status};
use reactor::Ticks;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send, sockopt};
use std::collections::VecDeque;
use std::net::TcpStream;
use std::time::Duration;

/// If this much of a PDU's data is still to come, it is received directly into the command's
/// buffer. The extra system call then costs less than the copy.
const DIRECT_BYTES: usize = 32 << 10;

/// What the connections on a reactor share.
pub struct GroupState {
    pub options: Options,
    pub shared_buffers: SharedBuffers,
    pub batch: SendBatch,
}

/// A command, from its capsule until its reply is sent.
#[derive(Clone, Copy)]
struct Slot {
    command: Command,
    buffer: Option<CommandBuffer>,
    /// The part of the buffer that the command uses.
    data: SegmentMut<'static>,
    received_bytes: usize,
    /// Whether its R2T has been sent, and H2CData headers have not yet covered all of its data.
    awaits_data: bool,
}

/// Detects a transfer that has stalled.
#[derive(Default)]
struct Progress {
    has_moved: bool,
    stuck_since: Option<Ticks>,
}

impl Progress {
    fn has_stalled(&mut self, should_move: bool, now: Ticks, stall_ticks: Ticks) -> bool {
        if std::mem::take(&mut self.has_moved) || !should_move {
            self.stuck_since = None;
            return false;
        }
        now.saturating_sub(*self.stuck_since.get_or_insert(now)) >= stall_ticks
    }
}

/// Why a connection ends.
enum End {
    ByPeer,
    PduError(PduError),
}

impl From<PduError> for End {
    fn from(error: PduError) -> Self {
        Self::PduError(error)
    }
}

impl From<Errno> for End {
    fn from(_: Errno) -> Self {
        Self::ByPeer
    }
}

pub struct Connection {
    pub queue: Queue,
    /// Whether the socket may have bytes to read, and room to write. These are remembered because
    /// its events are edge-triggered.
    pub is_readable: bool,
    pub is_writable: bool,
    pub batching: Batching,
    is_initialised: bool,
    reader: Reader,
    /// The slot whose data is arriving.
    filling: u16,
    send_queue: SendQueue,
    /// The commands, indexed by tag.
    slots: Box<[Slot]>,
    free: Vec<u16>,
    /// Commands that wait for a large buffer, and the length of each.
    waiting: VecDeque<(u16, usize)>,
    r2ts_outstanding: usize,
    buffers: PrivateBuffers,
    receiving: Progress,
    sending: Progress,
}

impl Connection {
    pub fn new(queue: Queue, buffers: PrivateBuffers, options: &Options) -> Self {
        let count = usize::from(options.slots());
        let (command, data) = (Command::new(0, 0), SegmentMut::EMPTY);
        let slot = Slot { command, buffer: None, data, received_bytes: 0, awaits_data: false };
        Self {
            queue,
            is_readable: false,
            is_writable: true,
            batching: Batching::default(),
            is_initialised: false,
            reader: Reader::from_host(),
            filling: 0,
            send_queue: SendQueue::new(count, options.c2h_success),
            slots: vec![slot; count].into(),
            free: (0..options.slots()).rev().collect(),
            waiting: VecDeque::with_capacity(count),
            r2ts_outstanding: 0,
            buffers,
            receiving: Progress::default(),
            sending: Progress::default(),
        }
    }

    /// Whether it has work that no socket event will announce.
    #[inline]
    pub fn wants_poll(&self) -> bool {
        self.is_readable || self.is_writable && !self.send_queue.is_empty() || self.queue.is_busy()
    }

    /// Receives at most once and sends at most once. Returns whether there was any work.
    #[inline]
    pub fn serve(
        &mut self,
        socket: &TcpStream,
        receive_buffer: &mut [u8],
        group_state: &mut GroupState,
        now: Ticks,
    ) -> bool {
        let mut exchange = || -> Result<bool, End> {
            let receives = self.is_readable && !self.queue.is_closed();
            let received = receives && self.receive(socket, receive_buffer, group_state, now)?;
            let Self { queue, slots, send_queue, .. } = self;
            let mut finished = false;
            queue.poll(now, |tag, completion| {
                let Slot { command, data, .. } = &slots[usize::from(tag)];
                let has_data =
                    completion.status().is_success() && command.direction() == Direction::ToHost;
                let data = if has_data { *data } else { SegmentMut::EMPTY };
                send_queue.push(tag, Message::Reply(completion, data));
                finished = true;
            });
            let may_send =
                self.is_writable && !self.send_queue.is_empty() && !self.queue.is_closed();
            let response_count =
                self.send_queue.responses_without_data().filter(|_| may_send).unwrap_or(0);
            let host_is_sending = self.is_readable || !self.reader.is_between_pdus();
            let sends = !self.batching.holds(response_count, host_is_sending, now) && may_send;
            if sends {
                self.send(socket, group_state, now)?;
            }
            Ok(received || finished || sends)
        };
        exchange().unwrap_or_else(|end| {
            self.end(socket, end);
            true
        })
    }

    #[cold]
    fn end(&mut self, socket: &TcpStream, end: End) {
        let End::PduError(error) = end else { return self.queue.close(None) };
        if let Some(termination) = error.termination().filter(|_| self.send_queue.is_between_pdus())
        {
            // The termination request is best effort, so a failure to send it is ignored.
            let _ = send_control_pdu(socket, &Pdu::C2hTerm(termination));
        }
        self.queue.close(Some(&error));
    }

    /// Closes the queue if the peer has stalled a transfer for too long.
    pub fn check_progress(&mut self, socket: &TcpStream, now: Ticks, stall_ticks: Ticks) {
        let owes_data = self.r2ts_outstanding > 0 || !self.reader.is_between_pdus();
        if self.receiving.has_stalled(owes_data && !self.is_readable, now, stall_ticks) {
            self.queue.close(Some(&"it stopped sending in the middle of a transfer"));
        } else if self.sending.has_stalled(!self.is_writable, now, stall_ticks) {
            // Without this, the kernel would keep our unsent data after the socket is closed.
            let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
            self.queue.close(Some(&"it stopped reading"));
        }
    }

    /// Polls a closed queue. Once no bdev is using its buffers, frees them all and returns true.
    pub fn drain(&mut self, shared_buffers: &mut SharedBuffers, now: Ticks) -> bool {
        self.send_queue.clear();
        self.queue.poll(now, |_, _| ());
        if self.queue.is_drained() {
            let in_use = self.slots.iter_mut().filter_map(|slot| slot.buffer.take());
            in_use.for_each(|buffer| self.buffers.put(buffer, shared_buffers));
        }
        self.queue.is_drained()
    }

    /// Returns whether any bytes arrived.
    #[inline]
    fn receive(
        &mut self,
        socket: &TcpStream,
        receive_buffer: &mut [u8],
        group_state: &mut GroupState,
        now: Ticks,
    ) -> Result<bool, End> {
        let is_direct = self.reader.data_wanted() >= DIRECT_BYTES;
        let room = if is_direct {
            let place = self.place_for(self.reader.data_wanted());
            // SAFETY: the command has not started, so nothing else uses its buffer, and it starts
            // only after the reader is done with these bytes.
            unsafe { std::slice::from_raw_parts_mut(place.as_ptr(), place.len()) }
        } else {
            receive_buffer
        };
        let count = match recv(socket, &mut *room, RecvFlags::DONTWAIT) {
            Ok((0, _)) => return Err(End::ByPeer),
            Err(Errno::AGAIN) => 0,
            other => other?.0,
        };
        self.is_readable = count == room.len();
        self.receiving.has_moved |= count > 0;
        let (mut input, mut had_data) = (&room[..count], false);
        while let Some(event) = self.reader.next(&mut input)? {
            match event {
                Event::Header(Pdu::Command(command), data_bytes) if self.is_initialised => {
                    self.take_command(&command, data_bytes as usize, group_state, now)?;
                }
                Event::Header(Pdu::H2cData { transfer, .. }, _) => self.expect_data(transfer)?,
                Event::Header(Pdu::IcReq(params), _) if !self.is_initialised => {
                    self.initialise(socket, params, &group_state.options)?;
                }
                Event::Header(Pdu::H2cTerm(_), _) => return Err(End::ByPeer),
                Event::Header(..) => return Err(PduError::Sequence.into()),
                Event::Data(data) => {
                    had_data = true;
                    if !is_direct {
                        self.place_for(data.len()).write(data);
                    }
                    self.slots[usize::from(self.filling)].received_bytes += data.len();
                }
                Event::End => self.end_data(now),
            }
        }
        if had_data {
            self.batching.note_data();
        }
        Ok(count > 0)
    }

    /// Where the next bytes of data go.
    #[inline]
    fn place_for(&self, len: usize) -> SegmentMut<'static> {
        let slot = &self.slots[usize::from(self.filling)];
        slot.data.get(slot.received_bytes, len).expect("the PDU's length was checked")
    }

    #[cold]
    fn initialise(
        &mut self,
        socket: &TcpStream,
        host: InitParams,
        options: &Options,
    ) -> Result<(), End> {
        let InitParams { digests, alignment, .. } = host;
        self.send_queue.framing = Framing { digests, alignment };
        (self.reader.digests, self.is_initialised) = (digests, true);
        let ours = InitParams { version: 0, alignment: 0, digests, limit: options.max_io_bytes };
        send_control_pdu(socket, &Pdu::IcResp(ours))
    }

    #[inline]
    fn take_command(
        &mut self,
        command: &Command,
        capsule_bytes: usize,
        group_state: &mut GroupState,
        now: Ticks,
    ) -> Result<(), PduError> {
        if capsule_bytes > self.buffers.small_bytes() {
            return Err(PduError::TooLong);
        }
        // If no slot is free, the host has overrun its queue. An anonymous connection may use only
        // as many slots as an admin queue has.
        let is_allowed = |&tag: &u16| tag < ADMIN_ENTRIES || !self.queue.is_anonymous();
        let tag = self.free.pop().filter(is_allowed).ok_or(PduError::Sequence)?;
        let slot = &mut self.slots[usize::from(tag)];
        (slot.command, slot.data, slot.received_bytes) = (*command, SegmentMut::EMPTY, 0);
        if capsule_bytes > 0 {
            self.filling = tag;
            self.assign_buffer(tag, capsule_bytes, &mut group_state.shared_buffers)
                .expect("each slot has a buffer");
            return Ok(());
        }
        match (command.direction(), command.sgl()) {
            (Direction::None, _)
            | (_, Sgl::Transport { len: 0 } | Sgl::InCapsule { len: 0, .. }) => {
                self.queue.start(tag, command, SegmentMut::EMPTY, now);
            }
            (Direction::Both, _) => self.queue.fail(tag, command, Status::INVALID_OPCODE),
            (_, Sgl::Transport { len }) if len <= group_state.options.max_io_bytes => {
                let len = len as usize;
                let must_queue = len > self.buffers.small_bytes() && !self.waiting.is_empty();
                if must_queue || !self.begin(tag, len, &mut group_state.shared_buffers, now) {
                    self.waiting.push_back((tag, len));
                }
            }
            (_, Sgl::Transport { .. } | Sgl::InCapsule { .. }) => {
                self.queue.fail(tag, command, Status::SGL_LENGTH_INVALID);
            }
            _ => self.queue.fail(tag, command, Status::SGL_TYPE_INVALID),
        }
        Ok(())
    }

    /// Gives the slot a buffer, and returns what the buffer holds. Only an I/O queue whose host is
    /// reading our replies may use the shared buffers.
    #[inline]
    fn assign_buffer(
        &mut self,
        tag: u16,
        len: usize,
        shared_buffers: &mut SharedBuffers,
    ) -> Option<BufferContents> {
        let may_borrow = self.queue.is_io() && self.is_writable;
        let (buffer, old) = self.buffers.take(len, shared_buffers, may_borrow)?;
        let slot = &mut self.slots[usize::from(tag)];
        (slot.buffer, slot.data) = (Some(buffer), buffer.memory.split_at(len).0);
        Some(old)
    }

    /// Starts a read, or queues the R2T for a write. Returns false if there is no buffer for it.
    #[inline]
    fn begin(
        &mut self,
        tag: u16,
        len: usize,
        shared_buffers: &mut SharedBuffers,
        now: Ticks,
    ) -> bool {
        let Some(old) = self.assign_buffer(tag, len, shared_buffers) else { return false };
        let Slot { command, data, buffer, .. } = &mut self.slots[usize::from(tag)];
        if command.direction() == Direction::ToHost {
            let contents = self.queue.start_in_buffer(tag, command, *data, old, now);
            buffer.as_mut().expect("it was just given").contents = contents;
            self.batching.note_read(len);
        } else {
            let transfer =
                Transfer { command_id: command.cid.get(), tag, offset: 0, len: len as u32 };
            self.send_queue.push(tag, Message::R2t(transfer));
        }
        true
    }

    fn expect_data(
        &mut self,
        Transfer { command_id, tag, offset, len }: Transfer,
    ) -> Result<(), PduError> {
        let slot = self.slots.get_mut(usize::from(tag));
        let slot = slot.filter(|it| it.awaits_data && it.command.cid.get() == command_id);
        let slot = slot.ok_or(PduError::Sequence)?;
        let left = slot.data.len() - slot.received_bytes;
        if offset as usize != slot.received_bytes || len as usize > left {
            return Err(PduError::OutOfRange);
        }
        if len as usize == left {
            slot.awaits_data = false;
            self.r2ts_outstanding -= 1;
        }
        self.filling = tag;
        Ok(())
    }

    /// Handles the end of a PDU's data, and starts the command if all of its data has now arrived.
    #[inline]
    fn end_data(&mut self, now: Ticks) {
        let tag = self.filling;
        let Slot { command, data, awaits_data: false, .. } = &self.slots[usize::from(tag)] else {
            return;
        };
        let status = match command.sgl() {
            _ if command.direction() != Direction::ToController => Status::INVALID_FIELD,
            Sgl::InCapsule { offset: 1.., .. } => Status::SGL_OFFSET_INVALID,
            Sgl::InCapsule { len, .. } | Sgl::Transport { len } if len as usize == data.len() => {
                return self.queue.start(tag, command, *data, now);
            }
            Sgl::InCapsule { .. } | Sgl::Transport { .. } => Status::SGL_LENGTH_INVALID,
            _ => Status::SGL_TYPE_INVALID,
        };
        self.queue.fail(tag, command, status);
    }

    #[inline]
    fn send(
        &mut self,
        socket: &TcpStream,
        group_state: &mut GroupState,
        now: Ticks,
    ) -> Result<(), End> {
        let Self { send_queue, slots, free, buffers, r2ts_outstanding, .. } = self;
        let GroupState { shared_buffers, batch, .. } = group_state;
        let took_all = send_queue.flush(socket, batch, |tag, message| {
            let slot = &mut slots[usize::from(tag)];
            if let Message::R2t(_) = message {
                slot.awaits_data = true;
                *r2ts_outstanding += 1;
            } else {
                slot.buffer
                    .take()
                    .into_iter()
                    .for_each(|buffer| buffers.put(buffer, shared_buffers));
                free.push(tag);
            }
        })?;
        self.sending.has_moved |= took_all.is_some();
        self.is_writable = took_all == Some(true);
        while let Some(&(tag, len)) = self.waiting.front()
            && self.begin(tag, len, shared_buffers, now)
        {
            self.waiting.pop_front();
        }
        Ok(())
    }
}

/// Sends an ICResp or a termination request at once, bypassing the send queue.
fn send_control_pdu(socket: &TcpStream, pdu: &Pdu) -> Result<(), End> {
    let mut bytes = [0; MAX_HEADER_BYTES];
    let len = Framing::default().encode(pdu, 0, &mut bytes);
    let taken = send(socket, &bytes[..len], SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
    if taken == len { Ok(()) } else { Err(End::ByPeer) }
}
