//! Sends one thread's requests to one drive, and completes them. The caller repeats `submit`,
//! `ring_doorbell` and `reap`.
//!
//! Each request in progress has an index. A request that fits in one command uses that index as its
//! command identifier. Any other is sent in parts, whose identifiers come from a separate range.
//! That is in `queue_pair/parts.rs`. Retries, resets and time-outs are in `queue_pair/recovery.rs`.

mod parts;
mod recovery;

use crate::identify::NAMESPACE_SHIFT;
use crate::part::read_write_command;
use crate::shared::{Counters, SharedState};
use crate::transport::TransportQueue;
use crate::{Error, Identity, InvalidArgument, Namespace, PcieQueue};
use bdev::{Io, IoList, Op, Status};
use parts::Bulk;
use reactor::{EventFd, Ticks};
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// One command identifier in this many is reserved for parts.
const PART_SHARE: u16 = 8;
const IDLE: u16 = u16::MAX;
/// Marks the index of a request that is one command, and whose data is in a bounce buffer.
const COPIED: u16 = 1 << 15;

/// What one read or write command may cover.
struct Limits {
    max_transfer_bytes: u64,
    /// One less than that if no command should cross a multiple of it, and otherwise 0.
    stripe_mask: u64,
}

impl Limits {
    fn of(identity: &Identity) -> Self {
        let max_transfer_bytes = identity.max_transfer_bytes as u64;
        let stripe_mask = if identity.quirks.has_stripes { max_transfer_bytes - 1 } else { 0 };
        Self { max_transfer_bytes, stripe_mask }
    }

    fn max_bytes_from(&self, offset_bytes: u64) -> u64 {
        self.max_transfer_bytes - (offset_bytes & self.stripe_mask)
    }

    #[inline]
    fn fit_one_command(&self, io: &Io) -> bool {
        matches!(io.op(), Op::Read | Op::Write)
            && (io.offset_bytes() & self.stripe_mask) + io.len_bytes() <= self.max_transfer_bytes
    }
}

/// Whether a request is being sent again without a feature that the drive has refused.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fallback {
    No,
    /// It will be, once its commands have completed.
    Due,
    Taken,
}

/// The state of a request that is sent in parts or has been retried.
#[derive(Clone, Copy)]
struct Progress {
    sent_bytes: u64,
    commands_in_flight: u16,
    /// Whether the request is in the `unsent` list.
    is_unsent: bool,
    /// The first error of this attempt, and whether another attempt may succeed.
    error: Option<(Status, bool)>,
    retries: u32,
    fallback: Fallback,
}

impl Progress {
    const NEW: Self = Self {
        sent_bytes: 0,
        commands_in_flight: 0,
        is_unsent: false,
        error: None,
        retries: 0,
        fallback: Fallback::No,
    };
}

/// What one command identifier is being used for.
#[derive(Clone, Copy)]
struct CommandSlot {
    /// The index of the command's request, perhaps with `COPIED`, or `IDLE` while no command has
    /// this identifier.
    request: u16,
    timed_out: bool,
    /// The time-out period in which the command was sent.
    period: u32,
}

impl CommandSlot {
    #[inline]
    fn new(request: u16, period: u32) -> Self {
        Self { request, timed_out: false, period }
    }
}

pub struct QueuePair<Q: TransportQueue = PcieQueue> {
    /// `None` during a reset and after a failure.
    queue: Option<Q>,
    namespaces: Box<[Namespace]>,
    limits: Limits,
    /// Indexed by command identifier.
    slots: Box<[CommandSlot]>,
    /// The requests in progress. `progress` has the same indexes.
    requests: Box<[Option<Io>]>,
    progress: Box<[Progress]>,
    free_requests: Vec<u16>,
    free_part_ids: Vec<u16>,
    /// The requests that have parts left to send, in the order of their turns.
    unsent: VecDeque<u16>,
    bulk: Bulk,
    /// Requests that wait for a free index.
    waiting: IoList,
    /// Requests that have their status without the drive's answer. The next `reap` completes them.
    completed: IoList,
    /// How many commands have been queued since the last doorbell.
    commands_since_doorbell: u64,
    /// The controller's epoch when this pair last followed its state.
    epoch: u64,
    /// Whether requests must fail, because the drive has failed or cannot be reached.
    failed: bool,
    /// The controller's count of crashes when this pair last got a queue. A change means that a
    /// command in flight may have caused one.
    crashes: Option<u64>,
    /// The number of the current time-out period, and when it ends.
    period: u32,
    period_end: Ticks,
    shared: Arc<SharedState<Q>>,
    /// This pair's slot in the shared state.
    index: usize,
    state_signal: Arc<EventFd>,
}

impl<Q: TransportQueue> QueuePair<Q> {
    pub(crate) fn new(shared: Arc<SharedState<Q>>) -> Result<Self, Error> {
        let state_signal = Arc::new(EventFd::new()?);
        let index = shared.register(state_signal.clone());
        let index = index.ok_or(InvalidArgument::NoFreeQueuePair)?;
        let capacity = shared.capacity;
        let request_count = capacity - capacity.div_ceil(PART_SHARE);
        let mut pair = Self {
            queue: None,
            namespaces: shared.identity.namespaces.as_slice().into(),
            limits: Limits::of(&shared.identity),
            slots: vec![CommandSlot::new(IDLE, 0); capacity.into()].into(),
            requests: (0..request_count).map(|_| None).collect(),
            progress: vec![Progress::NEW; request_count.into()].into(),
            free_requests: (0..request_count).rev().collect(),
            free_part_ids: (request_count..capacity).collect(),
            unsent: VecDeque::with_capacity(request_count.into()),
            bulk: Bulk::new(request_count, capacity - request_count),
            waiting: IoList::default(),
            completed: IoList::default(),
            commands_since_doorbell: 0,
            epoch: 0,
            failed: false,
            crashes: None,
            period: 0,
            period_end: 0,
            shared,
            index,
            state_signal,
        };
        pair.sync_with_controller();
        Ok(pair)
    }

    /// Signalled when `reap` must be called even though no request is in flight, because a reset
    /// waits for that call.
    pub fn state_signal(&self) -> &Arc<EventFd> {
        &self.state_signal
    }

    /// The descriptor that signals completions, if the transport has one. It changes after a reset.
    #[inline]
    pub(crate) fn signal(&self) -> Option<&Arc<OwnedFd>> {
        self.queue.as_ref()?.signal()
    }

    /// Whether the thread may sleep until a signal arrives or the `deadline` passes.
    pub(crate) fn may_sleep(&mut self) -> bool {
        let is_idle = self.free_requests.len() == self.requests.len() && self.waiting.is_empty();
        self.epoch == self.shared.epoch()
            && self.completed.is_empty()
            && match &mut self.queue {
                Some(queue) if queue.signal().is_some() => queue.arm(),
                Some(_) => is_idle,
                None => is_idle || !self.failed,
            }
    }

    /// When `reap` must next be called to check for time-outs.
    pub(crate) fn deadline(&self) -> Option<Ticks> {
        (self.queue.is_some() && self.free_requests.len() < self.requests.len())
            .then_some(self.period_end)
    }

    /// Replaces a transport queue whose descriptor cannot be watched.
    pub(crate) fn request_reset(&self) {
        self.shared.request_reset();
    }

    fn counters(&self) -> &Counters {
        &self.shared.counters[self.index]
    }

    /// Queues a command for each request, and never refuses one. The drive sees the commands at the
    /// next `ring_doorbell`. Each request must cover whole blocks within one namespace, and must
    /// not be empty.
    #[inline]
    pub fn submit(&mut self, batch: IoList) {
        self.waiting.append(batch);
        while let Some(io) = self.send_whole_requests() {
            self.submit_unusual(io);
        }
    }

    /// Sends each waiting request as one command, while indexes are free. Returns the first that
    /// cannot be sent so.
    #[inline]
    fn send_whole_requests(&mut self) -> Option<Io> {
        let queue = self.queue.as_mut()?;
        queue.begin_batch();
        loop {
            let request = *self.free_requests.last()?;
            let io = self.waiting.pop()?;
            if !self.limits.fit_one_command(&io) {
                return Some(io);
            }
            let namespace = &self.namespaces[(io.offset_bytes() >> NAMESPACE_SHIFT) as usize];
            let command = || read_write_command(namespace, &io, 0, io.len_bytes());
            // SAFETY: a request's buffers stay valid until it completes, which is only after the
            // command has completed or the queue has been dropped. A read's buffers are writable.
            let marked_request = unsafe {
                if queue.send_whole(request, command(), io.data()) {
                    request
                } else if queue.send_copied(request, command(), io.data(), io.len_bytes() as usize)
                {
                    self.shared.counters[self.index].bounced_commands.add(1);
                    request | COPIED
                } else {
                    return Some(io);
                }
            };
            self.free_requests.pop();
            self.slots[usize::from(request)] = CommandSlot::new(marked_request, self.period);
            self.commands_since_doorbell += 1;
            self.requests[usize::from(request)] = Some(io);
        }
    }

    /// Sends any pending parts, and then tells the drive about all new commands with one doorbell
    /// write.
    #[inline]
    pub fn ring_doorbell(&mut self) {
        if !self.waiting.is_empty() {
            self.submit(IoList::default());
        }
        if !self.unsent.is_empty() {
            self.send_parts();
        }
        if let (1.., Some(queue)) = (self.commands_since_doorbell, &mut self.queue) {
            queue.ring_doorbell();
            let count = std::mem::take(&mut self.commands_since_doorbell);
            self.counters().commands.add(count);
        }
    }

    /// Collects the drive's completions, and passes each finished request to `finish`. Returns
    /// whether there was any work.
    #[inline]
    pub fn reap(&mut self, now: Ticks, mut finish: impl FnMut(Io, Status)) -> bool {
        let has_changed = self.epoch != self.shared.epoch();
        if has_changed {
            self.sync_with_controller();
        }
        let mut worked = has_changed;
        worked |=
            (self.failed || !self.completed.is_empty()) && self.complete_without_drive(&mut finish);
        // These requests are finished only after their data has left the bounce buffers.
        let mut copying = IoList::default();
        while let Some((id, nvme_status)) =
            self.queue.as_mut().and_then(TransportQueue::next_completion)
        {
            worked = true;
            let Some(slot) =
                self.slots.get_mut(usize::from(id)).filter(|slot| slot.request != IDLE)
            else {
                // The drive completed a command that is not in flight, which counts as a crash.
                self.crashes = None;
                self.shared.request_reset();
                break;
            };
            let request = std::mem::replace(&mut slot.request, IDLE);
            // The usual case: the command was the whole request, and it succeeded.
            if request == id && nvme_status.is_success() {
                finish(self.retire(request), Status::Ok);
            } else if request == id | COPIED && nvme_status.is_success() {
                copying.push(self.retire_copied(id));
            } else if let Some(status) = self.end_command(id, request, nvme_status) {
                let mut io = self.retire_slow(request & !COPIED);
                io.set_status(status);
                copying.push(io);
            }
        }
        self.queue.iter_mut().for_each(Q::finish_copies);
        for io in copying {
            let status = io.status();
            finish(io, status);
        }
        if now >= self.period_end {
            self.check_timeouts(now);
        }
        worked
    }

    /// Frees a request's index, and returns the request.
    #[inline]
    fn retire(&mut self, request: u16) -> Io {
        self.free_requests.push(request);
        self.requests[usize::from(request)].take().expect("the index is in use")
    }

    /// Like `retire`, for a `COPIED` request that has succeeded.
    #[inline(never)]
    fn retire_copied(&mut self, request: u16) -> Io {
        let mut io = self.retire(request);
        let queue = self.queue.as_mut().expect("the completion came from it");
        // SAFETY: `reap` finishes the copies before it gives up the request or returns.
        unsafe { queue.end_part(request, io.data_mut()) };
        io.set_status(Status::Ok);
        io
    }

    /// Like `retire`, for a request whose `progress` has been used.
    fn retire_slow(&mut self, request: u16) -> Io {
        self.progress[usize::from(request)] = Progress::NEW;
        let io = self.retire(request);
        if parts::is_bulk(&io)
            && let Some(next) = self.bulk.end_request()
        {
            self.waiting.push(next);
        }
        io
    }
}

impl<Q: TransportQueue> Drop for QueuePair<Q> {
    fn drop(&mut self) {
        self.shared.sync_queue(self.index, &mut self.queue, true);
    }
}
