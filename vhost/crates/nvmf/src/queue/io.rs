//! Turns an I/O queue's commands into requests to its namespaces' bdevs. After a namespace's first
//! use, a command takes no lock and allocates nothing.

use super::namespace_channel::{NamespaceChannel, RequestContext, WaitingWrite};
use super::reservations::Reservations;
use super::{ABORTED, BufferContents, CommandRef, Response};
use crate::association::{QueueIdentity, QueueNotifier};
use crate::reservation::{Grant, Rights};
use crate::subsystem::{MAX_NAMESPACES, Namespace};
use crate::tables::{Shared, Tables};
use bdev::{Channel, HeldWrites, IoPool, Op};
use dma::SegmentMut;
use fabrics::vendor::HOLDS_WRITES_MARK;
use nvme_spec::dwords::{DatasetManagement, DatasetRange, ReadWrite};
use nvme_spec::{Command, Status, opcode};
use reactor::{Ticks, Waker};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

pub struct IoQueue {
    pool: IoPool,
    /// Indexed like the requests in `pool`.
    contexts: Box<[RequestContext]>,
    /// The channels that have been opened, indexed by namespace ID. A channel whose grant was
    /// revoked moves to an index above all valid IDs, and stays there until its requests have
    /// completed.
    channels: Vec<Option<Box<NamespaceChannel>>>,
    /// The indexes of the channels that have requests in flight.
    busy: Vec<u32>,
    /// Commands that wait behind the host's fence.
    behind_fence: VecDeque<(CommandRef, Command, SegmentMut<'static>)>,
    awaiting_space: HeldWrites<WaitingWrite>,
    /// How many requests that change data are in flight.
    writes: usize,
    writes_through: bool,
    is_stopping: bool,
    has_stopped_writing: bool,
    /// Deallocations whose next range has to be submitted.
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

    /// Returns the command's status if it has finished already.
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
        // A command that waits has no known source, since its ID may name another namespace by the
        // time it starts.
        let is_read = command.opcode == opcode::READ && !must_wait;
        let ns = self.channels.get(command.nsid.get() as usize).and_then(Option::as_ref);
        contents.prepare(command, data, ns.filter(|_| is_read).map(|it| it.namespace.serial));
        if must_wait {
            self.behind_fence.push_back((command_ref, *command, data));
            return None;
        }
        self.push(command_ref, command, data, now).err()
    }

    /// Pushes the command's request to its channel. `Err` carries the status of a command that
    /// needs no request, and that status may be success.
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
            // The host will retry, and by then the ID is either free or names another namespace.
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
                // Linux may send a buffer with room for more ranges than the command counts.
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

    /// Like `push`, for the commands that do not become requests to a bdev.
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

    /// The namespace with this ID, unless the host may still believe that the ID names an earlier
    /// one.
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
        // A guest's virtqueue cannot stop while one of its writes is held here, so Penstock's
        // initiator holds such writes itself.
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

    /// Retries the writes that wait for space, if their time has come.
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
            let ns = entry.as_mut().expect("a busy channel is kept");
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
                    if let Some(status) = ns.handle_no_space(&io, context, awaiting_space, now) {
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
                // Loop to reap again: a device may complete these at once, and that would wake
                // nobody.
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

    /// Moves aside the channels whose grants were revoked, so that the next command opens a new one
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

    /// Applies changes of reservations and of the write cache, and starts to close the channels of
    /// namespaces that were removed or whose grants were revoked.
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

    /// Returns true exactly once, when a stopping queue has no more writes in flight.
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
