//! One queue pair's commands: from a capsule, through the fetching of its data and the [`Queue`],
//! to the writing of its data and the response.

use super::group::Resources;
use super::manager::Farewells;
use super::pool::{Class, Loan, Pool};
use crate::Queue;
use crate::transport::{Admission, Bell, Options, PAGE_BYTES};
use dma::{Mapping, Segment};
use fabrics::{Command, Direction, Sgl, Status};
use rdma::{Pair, Remote, Work};
use reactor::Ticks;
use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::Arc;
use std::{io, mem};

/// A host may reuse an entry before we hear that its response has arrived, so as many responses
/// again may be under way. Each takes a write and a send.
pub fn most_sends(entries: u16) -> u32 {
    4 * u32::from(entries)
}

/// For data that comes in a capsule while the pool has no room. It takes no memory until then.
pub fn spare_memory(options: &Options, entries: u16) -> io::Result<Mapping> {
    let each = options.in_capsule_bytes.max(1).next_multiple_of(PAGE_BYTES);
    Mapping::sparse(usize::from(entries) * each as usize)
}

/// What a piece of work is for.
#[derive(Clone, Copy)]
pub enum Tag {
    /// With the number of its buffer.
    Capsule(u32),
    /// With the serial number of its connection, since a pair's own number is used again.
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
pub struct Common {
    pub resources: Arc<Resources>,
    pub pool: Pool,
    pub max_io_bytes: u32,
    pub stall_ticks: Ticks,
    pub farewells: Farewells,
}

pub struct Arrival {
    pub pair: Arc<Pair>,
    pub serial: u32,
    pub entries: u16,
    pub spare: Mapping,
    pub admission: Admission,
}

struct Slot {
    command: Command,
    loan: Loan,
}

impl Slot {
    /// The host's buffer, its length, and whether the response is to end its key.
    #[inline]
    fn remote(&self) -> Option<(Remote, usize, bool)> {
        let Sgl::Keyed { address, len, key, invalidate } = self.command.sgl() else { return None };
        (len > 0).then_some((Remote { address, key }, len as usize, invalidate))
    }
}

/// Work whose completion we wait for. A pair completes it in order.
enum Transfer {
    /// Of the data of the command in this slot.
    Fetch(u16),
    /// With the buffer that is written before it.
    Response(Loan),
}

pub struct Connection {
    /// Whether its group has it among the busy ones.
    pub is_listed: bool,
    /// `None` once the manager has been told to end it.
    pair: Option<Arc<Pair>>,
    serial: u32,
    slots: Box<[Slot]>,
    free_slots: Vec<u16>,
    /// Slots that wait for a buffer.
    waiting: VecDeque<u16>,
    transfers: VecDeque<Transfer>,
    /// How many of them are responses.
    responses: usize,
    unposted: Vec<Work>,
    held_bytes: usize,
    /// When a transfer last ended, or there was none.
    moved_at: Ticks,
    spare: Mapping,
    queue: Queue,
}

impl Connection {
    pub fn new(arrival: Arrival, bell: &Bell, now: Ticks) -> Self {
        let Arrival { pair, serial, entries, spare, admission } = arrival;
        let slot = |_| Slot { command: Command([0; Command::BYTES]), loan: Loan::default() };
        Self {
            is_listed: false,
            pair: Some(pair),
            serial,
            slots: (0..entries).map(slot).collect(),
            free_slots: (0..entries).rev().collect(),
            waiting: VecDeque::with_capacity(entries.into()),
            transfers: VecDeque::with_capacity(2 * usize::from(entries)),
            unposted: Vec::with_capacity(most_sends(entries) as usize),
            responses: 0,
            held_bytes: 0,
            moved_at: now,
            spare,
            queue: Queue::new(admission, bell, now),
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
    pub fn receive(&mut self, capsule: Segment, common: &mut Common, now: Ticks) {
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
        head.read(&mut command.0);
        if let Err(status) = self.begin(tag, data, common, now) {
            self.queue.fail(tag, &self.slots[usize::from(tag)].command, status);
        }
    }

    #[inline]
    fn begin(
        &mut self,
        tag: u16,
        in_capsule: Segment,
        common: &mut Common,
        now: Ticks,
    ) -> Result<(), Status> {
        let command = self.slots[usize::from(tag)].command;
        match (command.direction(), command.sgl()) {
            (Direction::None, _)
            | (_, Sgl::Keyed { len: 0, .. } | Sgl::InCapsule { len: 0, .. }) => {
                self.queue.start(tag, &command, Segment::EMPTY, now);
            }
            (Direction::Both, _) => return Err(Status::INVALID_OPCODE),
            (_, Sgl::Keyed { len, .. }) if len > common.max_io_bytes => {
                return Err(Status::SGL_LENGTH_INVALID);
            }
            (_, Sgl::Keyed { .. }) => self.waiting.push_back(tag),
            (Direction::ToTarget, Sgl::InCapsule { offset, .. })
                if offset > in_capsule.len() as u64 =>
            {
                return Err(Status::SGL_OFFSET_INVALID);
            }
            (Direction::ToTarget, Sgl::InCapsule { offset, len }) => {
                let from = in_capsule.get(offset as usize, len as usize);
                let from = from.ok_or(Status::SGL_LENGTH_INVALID)?;
                let data = self.borrow(tag, from.len(), common).unwrap_or_else(|| {
                    let at = self.spare.len_bytes() / self.slots.len() * usize::from(tag);
                    // SAFETY: the connection is kept until its queue has finished every command.
                    unsafe { self.spare.segment() }.get(at, from.len()).expect("a capsule fits")
                });
                data.copy_from(from);
                self.queue.start(tag, &command, data, now);
            }
            _ => return Err(Status::SGL_TYPE_INVALID),
        }
        Ok(())
    }

    #[inline]
    fn borrow(&mut self, tag: u16, len_bytes: usize, common: &mut Common) -> Option<Segment> {
        let class = if self.queue.is_io() { Class::Io } else { Class::Open };
        let loan = common.pool.lend(class, len_bytes, &mut self.held_bytes)?;
        self.slots[usize::from(tag)].loan = loan;
        Some(self.data(tag, common))
    }

    #[inline]
    fn data(&self, tag: u16, common: &Common) -> Segment {
        // SAFETY: the group keeps the region until each connection has finished every command.
        unsafe { self.slots[usize::from(tag)].loan.segment(&common.resources.data) }
    }

    #[inline]
    pub fn end_transfer(&mut self, common: &mut Common, now: Ticks) {
        // After an error, completions and transfers are out of step.
        if self.queue.is_closed() {
            return;
        }
        self.moved_at = now;
        match self.transfers.pop_front().expect("only posted work completes") {
            Transfer::Fetch(tag) => {
                let data = self.data(tag, common);
                self.queue.start(tag, &self.slots[usize::from(tag)].command, data, now);
            }
            Transfer::Response(loan) => {
                self.responses -= 1;
                common.pool.take_back(loan, &mut self.held_bytes);
            }
        }
    }

    /// Starts the commands that can get a buffer. Returns whether there were any.
    #[inline]
    fn start_waiting(&mut self, common: &mut Common, now: Ticks) -> bool {
        let before = self.waiting.len();
        while let Some(&tag) = self.waiting.front() {
            let (remote, len, _) = self.slots[usize::from(tag)].remote().expect("it is keyed");
            let Some(data) = self.borrow(tag, len, common) else { break };
            let Slot { command, loan } = &self.slots[usize::from(tag)];
            self.waiting.pop_front();
            if command.direction() == Direction::ToHost {
                self.queue.start(tag, command, data, now);
            } else {
                let to = loan.span(&common.resources.data);
                self.unposted.push(Work::read(Tag::Transfer(self.serial).encode(), remote, to));
                self.transfers.push_back(Transfer::Fetch(tag));
            }
        }
        self.waiting.len() < before
    }

    /// Does all that can be done now. Returns whether that was anything.
    #[inline]
    pub fn serve(&mut self, common: &mut Common, now: Ticks) -> bool {
        if self.transfers.is_empty() {
            self.moved_at = now;
        } else if now.saturating_sub(self.moved_at) > common.stall_ticks {
            self.close(Some(&"it has left a transfer at a standstill"));
        }
        let mut worked = !self.queue.is_closed() && self.start_waiting(common, now);
        let Self { slots, free_slots, transfers, responses, unposted, held_bytes, .. } = self;
        let (ours, is_closed) = (Tag::Transfer(self.serial).encode(), self.queue.is_closed());
        self.queue.poll(now, |tag, completion| {
            let slot = &mut slots[usize::from(tag)];
            let (mut loan, remote) = (mem::take(&mut slot.loan), slot.remote());
            let has_data = completion.status.is_success()
                && slot.command.direction() == Direction::ToHost
                && !is_closed;
            match remote.filter(|_| has_data) {
                Some((to, ..)) => {
                    unposted.push(Work::write(ours, loan.span(&common.resources.data), to));
                }
                None => common.pool.take_back(mem::take(&mut loan), held_bytes),
            }
            if !is_closed {
                let ended = remote.filter(|&(.., asked)| asked && common.resources.can_invalidate);
                let key = ended.map(|(remote, ..)| remote.key);
                unposted.push(Work::send_small(ours, completion.encode(), key));
                transfers.push_back(Transfer::Response(loan));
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
            common.farewells.say(pair);
            worked = true;
        }
        worked
    }

    /// Gives back what the pair could still have read or written.
    pub fn forget_pair(&mut self, common: &mut Common) {
        for transfer in self.transfers.drain(..) {
            let loan = match transfer {
                Transfer::Fetch(tag) => mem::take(&mut self.slots[usize::from(tag)].loan),
                Transfer::Response(loan) => loan,
            };
            common.pool.take_back(loan, &mut self.held_bytes);
        }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.queue.is_busy() || !self.waiting.is_empty()
    }
}
