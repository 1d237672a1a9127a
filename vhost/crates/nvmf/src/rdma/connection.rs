//! One RDMA connection. Each command arrives in a capsule, has its data fetched by an RDMA read if
//! it is a write, runs in the [`Queue`], and ends with an RDMA write of any data and a response.

use super::group::Resources;
use super::manager::ReleaseSender;
use super::pool::{Buffer, BufferPool, Class};
use crate::Queue;
use crate::transport::{Admission, Options, PAGE_BYTES, PollTrigger};
use dma::{Mapping, SegmentMut};
use nvme_spec::{Command, Direction, Sgl, Status};
use rdma::{QueuePair, RemoteAddress, WorkRequest};
use reactor::Ticks;
use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::Arc;
use std::{io, mem};
use zerocopy::IntoBytes;

/// The size of the send queue. A host may reuse a queue entry before we learn that its response has
/// arrived, so twice as many responses as entries may be in flight. Each takes a write and a send.
pub fn max_sends(entries: u16) -> u32 {
    4 * u32::from(entries)
}

/// Memory for in-capsule data that arrives while the buffer pool is empty. It is not resident until
/// it is used.
pub fn spare_memory(options: &Options, entries: u16) -> io::Result<Mapping> {
    let each = options.in_capsule_bytes.max(1).next_multiple_of(PAGE_BYTES);
    Mapping::sparse(usize::from(entries) * each as usize)
}

/// What a work request is for.
#[derive(Clone, Copy)]
pub enum Tag {
    /// The receive of a capsule, with the number of its buffer.
    Capsule(u32),
    /// A read, write or send, with its connection's serial number. The queue pair's own number
    /// would not do, because the device reuses it.
    Transfer(u32),
}

impl Tag {
    #[inline]
    pub fn encode(self) -> u64 {
        match self {
            Self::Capsule(buffer) => buffer.into(),
            Self::Transfer(serial) => 1 << 32 | u64::from(serial),
        }
    }

    #[inline]
    pub fn decode(tag: u64) -> Self {
        if tag >> 32 == 0 { Self::Capsule(tag as u32) } else { Self::Transfer(tag as u32) }
    }
}

/// What a group's connections share.
pub struct GroupState {
    pub resources: Arc<Resources>,
    pub pool: BufferPool,
    pub max_io_bytes: u32,
    pub stall_ticks: Ticks,
    pub releases: ReleaseSender,
}

pub struct NewConnection {
    pub pair: Arc<QueuePair>,
    pub serial: u32,
    pub entries: u16,
    pub spare: Mapping,
    pub admission: Admission,
}

struct Slot {
    command: Command,
    buffer: Buffer,
}

impl Slot {
    /// The host's buffer, its length, and whether the response must invalidate its key.
    #[inline]
    fn remote(&self) -> Option<(RemoteAddress, usize, bool)> {
        let Sgl::Keyed { address, len, key, invalidate } = self.command.sgl() else { return None };
        (len > 0).then_some((RemoteAddress { address, key }, len as usize, invalidate))
    }
}

/// A work request whose completion we wait for. A queue pair completes them in order.
enum Transfer {
    /// The RDMA read of the data of the command in this slot.
    Fetch(u16),
    /// The send of a response, with the buffer of the RDMA write that precedes it.
    Response(Buffer),
}

pub struct Connection {
    /// Whether it is in its group's `busy` list.
    pub is_listed: bool,
    /// `None` once the queue pair has been released to the manager.
    pair: Option<Arc<QueuePair>>,
    serial: u32,
    slots: Box<[Slot]>,
    free_slots: Vec<u16>,
    /// Slots that wait for a buffer.
    waiting: VecDeque<u16>,
    transfers: VecDeque<Transfer>,
    /// How many of the transfers are responses.
    responses: usize,
    unposted: Vec<WorkRequest>,
    held_bytes: usize,
    /// When a transfer last completed, or none was in flight.
    last_progress: Ticks,
    spare: Mapping,
    queue: Queue,
}

impl Connection {
    pub fn new(new_connection: NewConnection, trigger: &PollTrigger, now: Ticks) -> Self {
        let NewConnection { pair, serial, entries, spare, admission } = new_connection;
        let slot = |_| Slot { command: Command::default(), buffer: Buffer::default() };
        Self {
            is_listed: false,
            pair: Some(pair),
            serial,
            slots: (0..entries).map(slot).collect(),
            free_slots: (0..entries).rev().collect(),
            waiting: VecDeque::with_capacity(entries.into()),
            transfers: VecDeque::with_capacity(2 * usize::from(entries)),
            unposted: Vec::with_capacity(max_sends(entries) as usize),
            responses: 0,
            held_bytes: 0,
            last_progress: now,
            spare,
            queue: Queue::new(admission, trigger, now),
        }
    }

    #[inline]
    pub fn owns(&self, tag: Tag) -> bool {
        !matches!(tag, Tag::Transfer(serial) if serial != self.serial)
    }

    pub fn close(&mut self, reason: Option<&dyn Display>) {
        self.queue.close(reason);
    }

    #[inline]
    pub fn receive(
        &mut self,
        capsule: dma::SegmentRef<'_>,
        group_state: &mut GroupState,
        now: Ticks,
    ) {
        if self.queue.is_closed() {
            return;
        } else if capsule.len() < Command::BYTES {
            return self.close(Some(&"it sent a capsule that is shorter than a command"));
        }
        let has_room = self.responses < self.slots.len() + self.free_slots.len();
        let Some(tag) = self.free_slots.pop().filter(|_| has_room) else {
            return self.close(Some(&"it sent more commands than its queue holds"));
        };
        let (head, data) = capsule.split_at(Command::BYTES);
        let command = &mut self.slots[usize::from(tag)].command;
        head.read(command.as_mut_bytes());
        if let Err(status) = self.begin(tag, data, group_state, now) {
            self.queue.fail(tag, &self.slots[usize::from(tag)].command, status);
        }
    }

    #[inline]
    fn begin(
        &mut self,
        tag: u16,
        in_capsule: dma::SegmentRef<'_>,
        group_state: &mut GroupState,
        now: Ticks,
    ) -> Result<(), Status> {
        let command = self.slots[usize::from(tag)].command;
        match (command.direction(), command.sgl()) {
            (Direction::None, _)
            | (_, Sgl::Keyed { len: 0, .. } | Sgl::InCapsule { len: 0, .. }) => {
                self.queue.start(tag, &command, SegmentMut::EMPTY, now);
            }
            (Direction::Both, _) => return Err(Status::INVALID_OPCODE),
            (_, Sgl::Keyed { len, .. }) if len > group_state.max_io_bytes => {
                return Err(Status::SGL_LENGTH_INVALID);
            }
            (_, Sgl::Keyed { .. }) => self.waiting.push_back(tag),
            (Direction::ToController, Sgl::InCapsule { offset, .. })
                if offset > in_capsule.len() as u64 =>
            {
                return Err(Status::SGL_OFFSET_INVALID);
            }
            (Direction::ToController, Sgl::InCapsule { offset, len }) => {
                let from = in_capsule.get(offset as usize, len as usize);
                let from = from.ok_or(Status::SGL_LENGTH_INVALID)?;
                let data = self.assign_buffer(tag, from.len(), group_state).unwrap_or_else(|| {
                    let at = self.spare.len_bytes() / self.slots.len() * usize::from(tag);
                    // SAFETY: the connection is kept until its queue has finished every command.
                    unsafe { self.spare.as_segment().detach() }
                        .get(at, from.len())
                        .expect("a capsule fits")
                });
                data.copy_from(from);
                self.queue.start(tag, &command, data, now);
            }
            _ => return Err(Status::SGL_TYPE_INVALID),
        }
        Ok(())
    }

    #[inline]
    fn assign_buffer(
        &mut self,
        tag: u16,
        len_bytes: usize,
        group_state: &mut GroupState,
    ) -> Option<SegmentMut<'static>> {
        let class = if self.queue.is_io() { Class::Io } else { Class::Unconnected };
        let buffer = group_state.pool.allocate(class, len_bytes, &mut self.held_bytes)?;
        self.slots[usize::from(tag)].buffer = buffer;
        Some(self.data(tag, group_state))
    }

    #[inline]
    fn data(&self, tag: u16, group_state: &GroupState) -> SegmentMut<'static> {
        // SAFETY: the group keeps the region until each connection has finished every command.
        unsafe { self.slots[usize::from(tag)].buffer.segment(&group_state.resources.data) }
    }

    #[inline]
    pub fn end_transfer(&mut self, group_state: &mut GroupState, now: Ticks) {
        // After an error, work completions no longer match the list of transfers.
        if self.queue.is_closed() {
            return;
        }
        self.last_progress = now;
        match self.transfers.pop_front().expect("only posted work completes") {
            Transfer::Fetch(tag) => {
                let data = self.data(tag, group_state);
                self.queue.start(tag, &self.slots[usize::from(tag)].command, data, now);
            }
            Transfer::Response(buffer) => {
                self.responses -= 1;
                group_state.pool.free(buffer, &mut self.held_bytes);
            }
        }
    }

    /// Starts the commands that can get a buffer. Returns whether there were any.
    #[inline]
    fn start_waiting(&mut self, group_state: &mut GroupState, now: Ticks) -> bool {
        let before = self.waiting.len();
        while let Some(&tag) = self.waiting.front() {
            let (remote, len, _) = self.slots[usize::from(tag)].remote().expect("it is keyed");
            let Some(data) = self.assign_buffer(tag, len, group_state) else { break };
            let Slot { command, buffer } = &self.slots[usize::from(tag)];
            self.waiting.pop_front();
            if command.direction() == Direction::ToHost {
                self.queue.start(tag, command, data, now);
            } else {
                let to = buffer.sge(&group_state.resources.data);
                self.unposted.push(WorkRequest::read(
                    Tag::Transfer(self.serial).encode(),
                    remote,
                    to,
                ));
                self.transfers.push_back(Transfer::Fetch(tag));
            }
        }
        self.waiting.len() < before
    }

    /// Starts waiting commands, polls the queue and posts responses. Returns whether there was any
    /// work.
    #[inline]
    pub fn serve(&mut self, group_state: &mut GroupState, now: Ticks) -> bool {
        if self.transfers.is_empty() {
            self.last_progress = now;
        } else if now.saturating_sub(self.last_progress) > group_state.stall_ticks {
            self.close(Some(&"it has left a transfer at a standstill"));
        }
        let mut worked = !self.queue.is_closed() && self.start_waiting(group_state, now);
        let Self { slots, free_slots, transfers, responses, unposted, held_bytes, .. } = self;
        let (ours, is_closed) = (Tag::Transfer(self.serial).encode(), self.queue.is_closed());
        self.queue.poll(now, |tag, completion| {
            let slot = &mut slots[usize::from(tag)];
            let (mut buffer, remote) = (mem::take(&mut slot.buffer), slot.remote());
            let has_data = completion.status().is_success()
                && slot.command.direction() == Direction::ToHost
                && !is_closed;
            match remote.filter(|_| has_data) {
                Some((to, ..)) => {
                    unposted.push(WorkRequest::write(
                        ours,
                        buffer.sge(&group_state.resources.data),
                        to,
                    ));
                }
                None => group_state.pool.free(mem::take(&mut buffer), held_bytes),
            }
            if !is_closed {
                let ended = remote
                    .filter(|&(.., invalidate)| invalidate && group_state.resources.can_invalidate);
                let key = ended.map(|(remote, ..)| remote.key);
                unposted.push(WorkRequest::send_small(ours, zerocopy::transmute!(completion), key));
                transfers.push_back(Transfer::Response(buffer));
                *responses += 1;
            }
            free_slots.push(tag);
            worked = true;
        });
        if let Some(pair) = self.pair.as_ref().filter(|_| !self.queue.is_closed())
            && let Err(cause) = pair.post(&mut self.unposted)
        {
            self.close(Some(&format_args!("the RDMA device refused work: {cause}")));
        }
        if let Some(pair) = self.pair.take_if(|_| self.queue.is_closed()) {
            self.waiting.clear();
            group_state.releases.release(pair);
            worked = true;
        }
        worked
    }

    /// Frees the buffers of unfinished transfers. Call this only once the queue pair has been
    /// destroyed.
    pub fn forget_pair(&mut self, group_state: &mut GroupState) {
        for transfer in self.transfers.drain(..) {
            let buffer = match transfer {
                Transfer::Fetch(tag) => mem::take(&mut self.slots[usize::from(tag)].buffer),
                Transfer::Response(buffer) => buffer,
            };
            group_state.pool.free(buffer, &mut self.held_bytes);
        }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.queue.is_busy() || !self.waiting.is_empty()
    }
}
