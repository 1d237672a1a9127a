//! An I/O queue's commands, as requests to its namespaces' bdevs. Once a namespace has been used,
//! they take no lock and allocate nothing.

use super::reservations::Reservations;
use super::{ABORTED, BufferContents, CommandRef, Response};
use crate::association::{QueueIdentity, QueueNotifier};
use crate::reservation::{Grant, Rights};
use crate::subsystem::{MAX_NAMESPACES, Namespace};
use crate::tables::{Shared, Tables};
use bdev::{Channel, HeldWrites, IoPool, Op, Verdict};
use dma::SegmentMut;
use fabrics::vendor::HOLDS_WRITES_MARK;
use nvme_spec::dwords::{DatasetManagement, DatasetRange, ReadWrite};
use nvme_spec::{Command, Status, opcode};
use reactor::{Ticks, Waker};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

struct NamespaceChannel {
    channel: Channel,
    nsid: u32,
    block_shift: u32,
    /// Whether writes that find no room wait here, and not on the host.
    holds_writes: bool,
    /// Whether it is among the busy ones.
    is_listed: bool,
    is_removed: bool,
    /// The channel is read-only unless this allows writes.
    grant: Arc<Grant>,
    /// After the channel, which must close first.
    namespace: Arc<Namespace>,
}

impl NamespaceChannel {
    /// A range that would overflow comes out as one that the channel refuses.
    #[inline]
    fn command(&self, op: Op, first: u64, blocks: u64, durable: bool) -> bdev::Command {
        let offset_bytes = first.saturating_mul(1 << self.block_shift);
        bdev::Command { op, offset_bytes, len_bytes: blocks << self.block_shift, durable }
    }

    /// Takes the first of a deallocation's ranges.
    fn unmap(&self, ranges: &mut SegmentMut<'static>, durable: bool) -> Option<bdev::Command> {
        let range: DatasetRange = ranges.load(0)?;
        *ranges = ranges.split_at(DatasetRange::BYTES).1;
        Some(self.command(Op::Unmap, range.slba.get(), range.nlb.get().into(), durable))
    }
}

/// What a request is for.
#[derive(Clone, Copy, Default)]
struct RequestContext {
    command_ref: CommandRef,
    /// Those of a deallocation that are still to do. They go one at a time.
    ranges: SegmentMut<'static>,
    /// The request's own offset is changed on its way.
    first_block: u64,
}

/// A write that waits for room in a full pool. Each try checks it as a new command.
#[derive(Clone, Copy)]
struct WaitingWrite {
    command_ref: CommandRef,
    command: Command,
    data: SegmentMut<'static>,
    /// Of its namespace, whose id may come to name another.
    serial: u64,
}

impl NamespaceChannel {
    /// Decides on a write that found no room. Returns its status, unless it is to wait.
    #[cold]
    fn refused(
        &self,
        io: &bdev::Io,
        context: RequestContext,
        awaiting_space: &mut HeldWrites<WaitingWrite>,
        now: Ticks,
    ) -> Option<Status> {
        let (code, flags) = match io.op() {
            Op::Write => (opcode::WRITE, 0),
            Op::UnmapZeroes => (opcode::WRITE_ZEROES, ReadWrite::DEALLOCATE),
            _ => (opcode::WRITE_ZEROES, 0),
        };
        let blocks = (io.len_bytes() >> self.block_shift) as u32;
        let control = flags | if io.durable() { ReadWrite::FUA } else { 0 };
        let command = Command::read_write(code, self.nsid, context.first_block, blocks, control);
        let data = io.data().first().map_or(SegmentMut::EMPTY, |data| {
            // SAFETY: `push` made the request from the command's writable buffer, which the
            // transport keeps until the command has finished.
            unsafe { SegmentMut::new(data.as_ptr(), data.len()) }
        });
        let write = WaitingWrite {
            command_ref: context.command_ref,
            command,
            data,
            serial: self.namespace.serial,
        };
        let start = context.first_block << self.block_shift;
        match awaiting_space.refused(
            write,
            io.index(),
            start..start + io.len_bytes(),
            &self.channel,
            now,
        ) {
            Verdict::Hold => None,
            Verdict::Fail => Some(Status::CAPACITY_EXCEEDED),
            Verdict::Resend => Some(ABORTED),
        }
    }
}

pub struct IoQueue {
    pool: IoPool,
    /// By the index of the request.
    contexts: Box<[RequestContext]>,
    /// By namespace id, those that have been used. Beyond the ids lie those whose grants were
    /// revoked, until their requests have ended.
    channels: Vec<Option<Box<NamespaceChannel>>>,
    /// The ids of those that have requests out.
    busy: Vec<u32>,
    /// Commands that wait behind the host's fence.
    behind_fence: VecDeque<(CommandRef, Command, SegmentMut<'static>)>,
    awaiting_space: HeldWrites<WaitingWrite>,
    /// Requests out that change data.
    writes: usize,
    writes_through: bool,
    is_stopping: bool,
    has_stopped_writing: bool,
    /// Deallocations between two of their ranges.
    unfinished_deallocations: Vec<RequestContext>,
    reservations: Reservations,
    identity: QueueIdentity,
    shared: Arc<Shared>,
    waker: Waker,
}

#[cold]
fn failure(op: Op, status: bdev::Status, grant: &Grant) -> Status {
    match status {
        bdev::Status::Ok => Status::SUCCESS,
        bdev::Status::OutOfRange => Status::LBA_OUT_OF_RANGE,
        bdev::Status::ReadOnly if grant.rights != Rights::Write => Status::RESERVATION_CONFLICT,
        bdev::Status::ReadOnly => Status::WRITE_PROTECTED,
        bdev::Status::NoSpace => Status::CAPACITY_EXCEEDED,
        bdev::Status::Failed if op == Op::Read => Status::READ_ERROR,
        bdev::Status::Failed => Status::WRITE_FAULT,
    }
}

impl IoQueue {
    pub fn new(
        identity: QueueIdentity,
        pool: IoPool,
        shared: Arc<Shared>,
        waker: Waker,
        notifier: Arc<QueueNotifier>,
    ) -> Self {
        Self {
            reservations: Reservations::new(notifier),
            contexts: vec![RequestContext::default(); pool.available()].into(),
            unfinished_deallocations: Vec::with_capacity(pool.available()),
            awaiting_space: HeldWrites::new(pool.available(), Default::default(), &waker),
            pool,
            channels: Vec::new(),
            busy: Vec::new(),
            behind_fence: VecDeque::new(),
            writes: 0,
            writes_through: false,
            is_stopping: false,
            has_stopped_writing: false,
            identity,
            shared,
            waker,
        }
    }

    #[inline]
    fn is_fenced(&self) -> bool {
        self.identity.fence.load(Ordering::Acquire) > 0
    }

    /// Returns the command's status if it is over already.
    #[inline]
    pub fn start(
        &mut self,
        command_ref: CommandRef,
        command: &Command,
        data: SegmentMut<'static>,
        contents: &mut BufferContents,
        now: Ticks,
    ) -> Option<Status> {
        let must_wait = self.is_fenced() || !self.behind_fence.is_empty();
        // By the time that one which waits starts, its id may name another namespace.
        let is_read = command.opcode == opcode::READ && !must_wait;
        let ns = self.channels.get(command.nsid.get() as usize).and_then(Option::as_ref);
        contents.prepare(command, data, ns.filter(|_| is_read).map(|it| it.namespace.serial));
        if must_wait {
            self.behind_fence.push_back((command_ref, *command, data));
            return None;
        }
        self.push(command_ref, command, data, now).err()
    }

    /// Fails with the status of a command that needs no request, which may be success.
    #[inline]
    fn push(
        &mut self,
        command_ref: CommandRef,
        command: &Command,
        data: SegmentMut<'static>,
        now: Ticks,
    ) -> Result<(), Status> {
        let dwords: &ReadWrite = command.dwords();
        let op = match command.opcode {
            opcode::READ => Op::Read,
            opcode::WRITE => Op::Write,
            opcode::FLUSH => Op::Flush,
            opcode::WRITE_ZEROES if dwords.has(ReadWrite::DEALLOCATE) => Op::UnmapZeroes,
            opcode::WRITE_ZEROES => Op::WriteZeroes,
            opcode::DATASET_MANAGEMENT => Op::Unmap,
            _ => return self.push_other(command_ref, command, data),
        };
        let nsid = command.nsid.get();
        let ns = match self.channels.get_mut(nsid as usize) {
            Some(Some(ns)) if !ns.is_removed => ns,
            // The host asks again, and by then the id is free or names another namespace.
            Some(Some(_)) => return Err(Status::NAMESPACE_NOT_READY),
            _ => {
                self.open_namespace(nsid)?;
                self.channels[nsid as usize].as_mut().expect("it was just opened")
            }
        };
        let durable = op.modifies() && (self.writes_through || dwords.has(ReadWrite::FUA));
        let (request, mut ranges) =
            (ns.command(op, dwords.slba.get(), dwords.blocks(), durable), SegmentMut::EMPTY);
        let io = match op {
            Op::Read | Op::Write if request.len_bytes != data.len() as u64 => {
                return Err(Status::SGL_LENGTH_INVALID);
            }
            // SAFETY: the transport keeps the buffer until the command has finished, which is only
            // after this request has completed.
            Op::Read | Op::Write => unsafe { self.pool.alloc_contiguous(request, data) },
            Op::Flush => self.pool.alloc(bdev::Command::FLUSH),
            Op::WriteZeroes | Op::UnmapZeroes => self.pool.alloc(request),
            Op::Unmap => {
                let DatasetManagement { nr, attributes, .. } = command.dwords();
                let count = usize::from(*nr) + 1;
                // Linux may send room for more ranges than it names.
                ranges =
                    data.get(0, count * DatasetRange::BYTES).ok_or(Status::SGL_LENGTH_INVALID)?;
                if attributes.get() & DatasetManagement::DEALLOCATE == 0 {
                    return Err(Status::SUCCESS);
                }
                let first = ns.unmap(&mut ranges, durable).expect("there is at least one");
                self.pool.alloc(first)
            }
        };
        self.contexts[io.index()] =
            RequestContext { command_ref, ranges, first_block: dwords.slba.get() };
        self.writes += usize::from(op.modifies());
        ns.channel.push(io, now);
        if !std::mem::replace(&mut ns.is_listed, true) {
            self.busy.push(nsid);
        }
        Ok(())
    }

    /// Like `push`, for a command that is no request to a bdev.
    #[cold]
    fn push_other(
        &mut self,
        command_ref: CommandRef,
        command: &Command,
        data: SegmentMut<'static>,
    ) -> Result<(), Status> {
        match command.opcode {
            opcode::RESERVATION_REGISTER
            | opcode::RESERVATION_REPORT
            | opcode::RESERVATION_ACQUIRE
            | opcode::RESERVATION_RELEASE => {
                let reservation = self.namespace(command.nsid.get())?.reservation.clone();
                let context = (&self.identity, &*self.shared);
                self.reservations.start(command_ref, command, data, reservation, context)
            }
            opcode::FABRICS => Err(Status::SEQUENCE_ERROR),
            _ => Err(Status::INVALID_OPCODE),
        }
    }

    /// The namespace with that id, unless the host may still take the id for an earlier one's.
    fn namespace(&self, nsid: u32) -> Result<Arc<Namespace>, Status> {
        let tables = self.shared.lock();
        let subsystem =
            tables.subsystems.get(&self.identity.nqn).ok_or(Status::INVALID_NAMESPACE)?;
        let controller = subsystem.controllers.get(&self.identity.controller);
        let earlier = controller.and_then(|it| it.removed.get(&nsid));
        let found = subsystem.namespaces.get(&nsid);
        let found = found.filter(|it| earlier.is_none_or(|&uuid| uuid == it.spec.uuid));
        found.cloned().ok_or(Status::INVALID_NAMESPACE)
    }

    #[cold]
    fn open_namespace(&mut self, nsid: u32) -> Result<(), Status> {
        let namespace = self.namespace(nsid)?;
        let grant = namespace.reservation.grant(&self.identity.host());
        if grant.rights == Rights::None {
            return Err(Status::RESERVATION_CONFLICT);
        }
        let bdev = &namespace.spec.bdev;
        let read_only = namespace.is_read_only() || grant.rights == Rights::Read;
        let channel = Channel::open(bdev, read_only, &self.waker);
        let channel = channel.map_err(|_| Status::INTERNAL_ERROR)?;
        let block_shift = bdev.block_bytes().ilog2();
        // A guest's queue cannot stop while its write is held here, so our own initiator holds them.
        let holds_writes = !self.identity.host_id.ends_with(&HOLDS_WRITES_MARK);
        let channel = if holds_writes { channel.holding_writes() } else { channel };
        let ns = NamespaceChannel {
            channel,
            nsid,
            block_shift,
            holds_writes,
            is_listed: false,
            is_removed: false,
            grant,
            namespace,
        };
        self.channels.resize_with(self.channels.len().max(nsid as usize + 1), || None);
        self.channels[nsid as usize] = Some(Box::new(ns));
        Ok(())
    }

    /// Starts a write that waits for room again, if it is time to.
    #[cold]
    fn retry_awaiting_space(&mut self, now: Ticks, finish: &mut dyn FnMut(CommandRef, Status)) {
        while let Some(write) = self.awaiting_space.next_due(&self.pool, now) {
            let WaitingWrite { command_ref, command, data, serial } = write;
            let pushed = match self.namespace(command.nsid.get()) {
                Ok(found) if found.serial == serial => self.push(command_ref, &command, data, now),
                _ => Err(Status::INVALID_NAMESPACE),
            };
            if let Err(status) = pushed {
                self.awaiting_space.note_answers(&self.pool);
                finish(command_ref, status);
            }
        }
    }

    #[inline]
    pub fn poll(&mut self, now: Ticks, mut finish: impl FnMut(CommandRef, Status)) {
        while !self.behind_fence.is_empty() && !self.is_fenced() {
            let (command_ref, command, data) =
                self.behind_fence.pop_front().expect("it is not empty");
            if let Err(status) = self.push(command_ref, &command, data, now) {
                finish(command_ref, status);
            }
        }
        if !self.awaiting_space.is_empty() && !self.is_fenced() {
            self.retry_awaiting_space(now, &mut finish);
        }
        let Self {
            pool,
            contexts,
            channels,
            busy,
            awaiting_space,
            writes,
            unfinished_deallocations,
            ..
        } = self;
        busy.retain(|&nsid| {
            let entry = &mut channels[nsid as usize];
            let ns = entry.as_mut().expect("a busy disk stays");
            ns.channel.submit();
            let mut refused = bdev::IoList::default();
            loop {
                ns.channel.reap(now, |io| {
                    let (context, op, status) = (contexts[io.index()], io.op(), io.status());
                    *writes -= usize::from(op.modifies());
                    if status != bdev::Status::Ok && io.found_no_room() && ns.holds_writes {
                        return refused.push(io);
                    }
                    pool.put(io);
                    match status {
                        bdev::Status::Ok if context.ranges.is_empty() => {
                            finish(context.command_ref, Status::SUCCESS);
                        }
                        bdev::Status::Ok if self.is_stopping => {
                            finish(context.command_ref, ABORTED)
                        }
                        bdev::Status::Ok => unfinished_deallocations.push(context),
                        _ => finish(context.command_ref, failure(op, status, &ns.grant)),
                    }
                });
                for io in refused.drain() {
                    let context = contexts[io.index()];
                    if let Some(status) = ns.refused(&io, context, awaiting_space, now) {
                        finish(context.command_ref, status);
                    }
                    pool.put(io);
                }
                if !awaiting_space.is_empty() {
                    awaiting_space.note_answers(pool);
                }
                if unfinished_deallocations.is_empty() {
                    break;
                }
                for mut context in unfinished_deallocations.drain(..) {
                    let next = ns.unmap(&mut context.ranges, self.writes_through);
                    let io = pool.alloc(next.expect("ranges are whole"));
                    (contexts[io.index()], *writes) = (context, *writes + 1);
                    ns.channel.push(io, now);
                }
                // A device may finish them at once, which would wake nobody.
                ns.channel.submit();
            }
            let is_busy = !ns.channel.is_idle();
            ns.is_listed = is_busy;
            if ns.is_removed && !is_busy {
                *entry = None;
            }
            is_busy
        });
    }

    /// Frees the ids of namespaces whose grants were revoked, so that the next command opens them
    /// with the host's new rights.
    fn retire_revoked(&mut self) {
        const FIRST_SPARE: usize = MAX_NAMESPACES as usize + 1;
        for nsid in 0..self.channels.len().min(FIRST_SPARE) {
            let revoked = self.channels[nsid].take_if(|it| it.grant.is_revoked());
            let Some(ns) = revoked.filter(|it| it.is_listed) else { continue };
            let is_free = |&index: &usize| self.channels.get(index).is_none_or(Option::is_none);
            let spare = (FIRST_SPARE..).find(is_free).expect("the list ends");
            self.channels.resize_with(self.channels.len().max(spare + 1), || None);
            self.channels[spare] = Some(ns);
            let listed = self.busy.iter_mut().find(|it| **it == nsid as u32);
            *listed.expect("it is listed") = spare as u32;
        }
    }

    /// Follows reservations, and lets go of namespaces that were removed or retired.
    pub fn apply_changes(
        &mut self,
        tables: &mut Tables,
        connection_id: u64,
        responses: &mut Vec<(CommandRef, Response)>,
    ) {
        self.retire_revoked();
        self.reservations.take_responses(responses);
        self.writes_through = tables.controller(connection_id).is_some_and(|it| it.writes_through);
        let subsystem = tables.subsystems.get(&self.identity.nqn);
        for (nsid, ns) in (0..).zip(&mut self.channels) {
            let Some(ns) = ns else { continue };
            let current = subsystem.and_then(|it| it.namespaces.get(&nsid));
            if !current.is_some_and(|it| Arc::ptr_eq(it, &ns.namespace)) {
                ns.is_removed = true;
                ns.channel.hurry();
                if !std::mem::replace(&mut ns.is_listed, true) {
                    self.busy.push(nsid);
                }
            }
        }
    }

    pub fn stop(&mut self, responses: &mut Vec<(CommandRef, Response)>) {
        self.is_stopping = true;
        self.awaiting_space.withdraw();
        responses.extend(
            self.awaiting_space.give_up().0.iter().map(|write| (write.command_ref, (ABORTED, 0))),
        );
        responses.extend(
            self.behind_fence.drain(..).map(|(command_ref, ..)| (command_ref, (ABORTED, 0))),
        );
        self.channels.iter_mut().flatten().for_each(|ns| ns.channel.hurry());
    }

    /// True once, when a queue that is stopping can change no more data.
    pub fn has_just_stopped_writing(&mut self) -> bool {
        self.writes == 0 && !std::mem::replace(&mut self.has_stopped_writing, true)
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.busy.is_empty()
            || !self.awaiting_space.is_empty()
            || !self.behind_fence.is_empty()
            || !self.reservations.is_idle()
    }
}
