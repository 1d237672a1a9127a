//! The NVMe queue of one connection, on any transport. Every command that is started or failed is
//! finished exactly once, in a later poll. Only then may the transport reuse its tag and its
//! buffer.

mod admin;
mod buffer_contents;
mod io;
mod namespace_channel;
mod reservations;

pub use buffer_contents::BufferContents;

use crate::association::{ConnectError, QueueNotifier};
use crate::transport::{Admission, PollTrigger};
use admin::AdminQueue;
use dma::SegmentMut;
use fabrics::{Connect, ConnectData};
use io::IoQueue;
use nvme_spec::{Command, Completion, Status};
use reactor::{Ticks, Waker};
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering;

/// Identifies a command by the transport's tag and by the host's command identifier.
#[derive(Clone, Copy, Default)]
struct CommandRef {
    tag: u16,
    id: u16,
}

/// A command's status and result.
type Response = (Status, u64);
/// The status of commands that are cut short because their queue closes.
const ABORTED: Status = Status::ABORTED_BY_QUEUE_DELETION;

enum Role {
    /// The queue has not yet had a successful Connect.
    Unconnected,
    Admin(Box<AdminQueue>),
    Io(Box<IoQueue>),
}

pub struct Queue {
    role: Role,
    /// The responses to commands that needed no device, which the next poll delivers.
    responses: Vec<(CommandRef, Response)>,
    notifier: Arc<QueueNotifier>,
    waker: Waker,
    id: u16,
    head: u16,
    entries: u16,
    reports_head: bool,
    /// When the queue is closed unless it has connected or, later, has had a keep-alive.
    deadline: Ticks,
    is_closed: bool,
    /// This field is dropped last, so that a thread waiting for the queue to end finds its
    /// namespaces released.
    admission: Admission,
}

impl Queue {
    /// Call this on the reactor that the admission names.
    pub fn new(admission: Admission, trigger: &PollTrigger, now: Ticks) -> Self {
        // Check for changes at once, since the connection may have been told to close on its way
        // here.
        let notifier =
            Arc::new(QueueNotifier { has_changes: true.into(), poller: trigger.poller.clone() });
        admission.shared.lock().connection(admission.id).notifier = Some(notifier.clone());
        Self {
            role: Role::Unconnected,
            responses: Vec::with_capacity(admission.options.slots().into()),
            notifier,
            waker: trigger.waker.clone(),
            id: 0,
            head: 0,
            entries: 1,
            reports_head: true,
            deadline: now + admission.options.stall_ticks(),
            is_closed: false,
            admission,
        }
    }

    /// Starts a command. `tag` is the transport's number for it, and at most
    /// [`Options::slots`](crate::Options::slots) commands may be in flight.
    ///
    /// `data` has the length that the command's SGL gives, and must stay valid until the command
    /// has finished. For a write, it already holds all of the data. For a read, it is filled
    /// completely if the command succeeds.
    #[inline]
    pub fn start(&mut self, tag: u16, command: &Command, data: SegmentMut<'static>, now: Ticks) {
        self.start_in_buffer(tag, command, data, BufferContents::ANYTHING, now);
    }

    /// Like `start`, for a buffer whose contents are known. Returns what the buffer will hold
    /// afterwards.
    #[inline]
    pub fn start_in_buffer(
        &mut self,
        tag: u16,
        command: &Command,
        data: SegmentMut<'static>,
        mut contents: BufferContents,
        now: Ticks,
    ) -> BufferContents {
        // Check first, so that a command never overtakes a change that its host has already seen.
        self.check_for_changes();
        let command_ref = self.accept(tag, command);
        let answer = match &mut self.role {
            _ if self.is_closed => Some((ABORTED, 0)),
            _ if command.is_fused() => Some((Status::INVALID_FIELD, 0)),
            Role::Io(io) => {
                io.start(command_ref, command, data, &mut contents, now).map(|status| (status, 0))
            }
            _ => {
                contents.prepare(command, data, None);
                self.start_admin_or_connect(command_ref, command, data, now)
            }
        };
        if let Some(answer) = answer {
            self.responses.push((command_ref, answer));
        }
        contents
    }

    /// Fails a command whose data the transport cannot transfer.
    pub fn fail(&mut self, tag: u16, command: &Command, status: Status) {
        let command_ref = self.accept(tag, command);
        self.responses.push((command_ref, (status, 0)));
    }

    #[inline]
    fn accept(&mut self, tag: u16, command: &Command) -> CommandRef {
        self.head = if self.head + 1 >= self.entries { 0 } else { self.head + 1 };
        CommandRef { tag, id: command.cid.get() }
    }

    #[cold]
    fn start_admin_or_connect(
        &mut self,
        command_ref: CommandRef,
        command: &Command,
        data: SegmentMut<'static>,
        now: Ticks,
    ) -> Option<Response> {
        if let Role::Admin(admin) = &mut self.role {
            let answer =
                admin.execute(&self.admission, command_ref, command, data, &mut self.responses);
            self.deadline = admin.deadline(now);
            return answer;
        }
        let Some(connect) = Connect::decode(command) else {
            return Some((Status::SEQUENCE_ERROR, 0));
        };
        Some(match self.connect(connect, data, now) {
            Ok(controller) => (Status::SUCCESS, controller.into()),
            Err(error) => {
                self.log_peer_problem(&format_args!("refused: {error}"));
                error.response()
            }
        })
    }

    /// Returns the controller's id.
    fn connect(
        &mut self,
        connect: &Connect,
        data: SegmentMut<'static>,
        now: Ticks,
    ) -> Result<u16, ConnectError> {
        if connect.recfmt != 0 {
            return Err(ConnectError::Malformed(Status::CONNECT_FORMAT));
        } else if data.len() != ConnectData::BYTES {
            return Err(ConnectError::Malformed(Status::SGL_LENGTH_INVALID));
        }
        let mut bytes = [0; ConnectData::BYTES];
        data.read(&mut bytes);
        let data =
            ConnectData::decode(&bytes).map_err(|offset| ConnectError::BadName { offset })?;
        let Admission { id, options, shared, .. } = &self.admission;
        // Allocate this first, so that nothing can fail once the queue has joined its controller.
        let pool = (connect.qid.get() > 0).then(|| bdev::IoPool::new(options.slots())).transpose();
        let pool = pool.map_err(ConnectError::NoMemory)?;
        let identity = shared.lock().connect(*id, connect, &data, options)?;
        let controller = identity.controller;
        (self.id, self.head, self.entries) = (connect.qid.get(), 1, connect.sqsize.get() + 1);
        self.reports_head = connect.cattr & Connect::NO_FLOW_CONTROL == 0;
        if let Some(pool) = pool {
            let io = IoQueue::new(
                identity,
                pool,
                shared.clone(),
                self.waker.clone(),
                self.notifier.clone(),
            );
            (self.role, self.deadline) = (Role::Io(Box::new(io)), Ticks::MAX);
            self.apply_changes();
        } else {
            let admin = AdminQueue::new(identity, connect.kato.get(), shared.lock().generation);
            (self.deadline, self.admission.placement) = (admin.deadline(now), None);
            self.role = Role::Admin(Box::new(admin));
        }
        Ok(controller)
    }

    /// Submits the commands that were started, and passes the tag and completion of each finished
    /// one to `finish`. Call this after starting any command, on every poll while the queue
    /// [`is_busy`](Self::is_busy), and whenever the [`PollTrigger`] fires.
    #[inline]
    pub fn poll(&mut self, now: Ticks, mut finish: impl FnMut(u16, Completion)) {
        self.check_for_changes();
        if now >= self.deadline {
            self.close(Some(match self.role {
                Role::Unconnected => &"it did not connect in time",
                _ => &"its keep-alive timer ran out",
            }));
        }
        let (sq_id, sq_head) = (self.id, if self.reports_head { self.head } else { u16::MAX });
        let mut answer = |CommandRef { tag, id }, (status, result): Response| {
            let (result, sqhd, sqid) = (result.into(), sq_head.into(), sq_id.into());
            finish(tag, Completion { result, sqhd, sqid, ..Completion::new(id, status) });
        };
        if let Role::Io(io) = &mut self.role {
            io.poll(now, |command_ref, status| answer(command_ref, (status, 0)));
            if self.is_closed && io.has_just_stopped_writing() {
                self.admission.shared.lock().lower_fence(self.admission.id);
            }
        }
        self.responses.drain(..).for_each(|(command_ref, it)| answer(command_ref, it));
    }

    #[inline]
    fn check_for_changes(&mut self) {
        let flag = &self.notifier.has_changes;
        if flag.load(Ordering::Relaxed) && flag.swap(false, Ordering::AcqRel) {
            self.apply_changes();
        }
    }

    #[cold]
    fn apply_changes(&mut self) {
        let mut tables = self.admission.shared.lock();
        let id = self.admission.id;
        let is_closing = tables.connection(id).is_closing;
        match &mut self.role {
            Role::Unconnected => {}
            Role::Admin(admin) => self.responses.extend(admin.event(&mut tables, id)),
            Role::Io(io) => io.apply_changes(&mut tables, id, &mut self.responses),
        }
        drop(tables);
        if is_closing {
            self.close(None);
        }
    }

    /// Closes the queue. Give a `reason` to log if the host is at fault. The transport must then
    /// drop the connection, and keep polling until the queue [`is_drained`](Self::is_drained).
    #[cold]
    pub fn close(&mut self, reason: Option<&dyn Display>) {
        if std::mem::replace(&mut self.is_closed, true) {
            return;
        }
        self.deadline = Ticks::MAX;
        self.admission.shared.lock().disconnect(self.admission.id);
        match &mut self.role {
            Role::Unconnected => {}
            Role::Admin(admin) => admin.abort_event_requests(&mut self.responses),
            Role::Io(io) => io.stop(&mut self.responses),
        }
        if let Some(reason) = reason {
            self.log_peer_problem(&format_args!("disconnected: {reason}"));
        }
    }

    fn log_peer_problem(&self, reason: &dyn Display) {
        self.admission.shared.log_peer_problem(self.admission.peer, reason);
    }

    /// Whether the transport or the target has closed the queue. Check this after each poll.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Whether it has connected as an I/O queue, which means that its host is an allowed one.
    #[inline]
    pub fn is_io(&self) -> bool {
        matches!(self.role, Role::Io(_))
    }

    /// Whether its peer could be anyone, because it has not connected yet or is for discovery.
    #[inline]
    pub fn is_anonymous(&self) -> bool {
        match &self.role {
            Role::Unconnected => true,
            Role::Admin(admin) => admin.is_discovery,
            Role::Io(_) => false,
        }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.responses.is_empty() || matches!(&self.role, Role::Io(io) if io.is_busy())
    }

    /// Whether it is closed and has finished every command, so that it may be dropped.
    #[inline]
    pub fn is_drained(&self) -> bool {
        self.is_closed && !self.is_busy()
    }
}
