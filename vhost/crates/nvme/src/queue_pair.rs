//! Sends one thread's requests to one drive, and completes them. The caller repeats `submit`,
//! `ring_doorbell` and `reap`.
//!
//! Each request in progress has an index. A request that fits in one command uses that index as its
//! command identifier. Any other is sent in parts, whose identifiers come from a separate range.
//! Retries, resets and time-outs are in `queue_pair/recovery.rs`.

mod recovery;

use crate::identify::NAMESPACE_SHIFT;
use crate::part::{Part, read_write_command};
use crate::shared::{Counters, SharedState};
use crate::transport::TransportQueue;
use crate::{Error, InvalidArgument, Namespace, PcieQueue};
use bdev::{Io, IoList, Op, Status};
use reactor::{EventFd, Ticks};
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// One command identifier in this many is reserved for parts.
const PART_SHARE: u16 = 8;
const IDLE: u16 = u16::MAX;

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
}

impl Progress {
    const NEW: Self =
        Self { sent_bytes: 0, commands_in_flight: 0, is_unsent: false, error: None, retries: 0 };
}

/// What one command identifier is being used for.
#[derive(Clone, Copy)]
struct CommandSlot {
    /// The index of the command's request, or `IDLE` while no command has this identifier.
    request: u16,
    timed_out: bool,
    /// The time-out period in which the command was sent.
    period: u32,
}

pub struct QueuePair<Q: TransportQueue = PcieQueue> {
    /// `None` during a reset and after a failure.
    queue: Option<Q>,
    namespaces: Box<[Namespace]>,
    max_transfer_bytes: u64,
    /// Indexed by command identifier.
    slots: Box<[CommandSlot]>,
    /// The requests in progress. `progress` has the same indexes.
    requests: Box<[Option<Io>]>,
    progress: Box<[Progress]>,
    free_requests: Vec<u16>,
    free_part_ids: Vec<u16>,
    /// The requests that have parts left to send, oldest first.
    unsent: VecDeque<u16>,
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
            max_transfer_bytes: shared.identity.max_transfer_bytes as u64,
            slots: vec![
                CommandSlot { request: IDLE, timed_out: false, period: 0 };
                capacity.into()
            ]
            .into(),
            requests: (0..request_count).map(|_| None).collect(),
            progress: vec![Progress::NEW; request_count.into()].into(),
            free_requests: (0..request_count).rev().collect(),
            free_part_ids: (request_count..capacity).collect(),
            unsent: VecDeque::with_capacity(request_count.into()),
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
        let Some(queue) = &mut self.queue else { return };
        queue.begin_batch();
        while let Some(&request) = self.free_requests.last()
            && let Some(io) = self.waiting.pop()
        {
            let namespace = &self.namespaces[(io.offset_bytes() >> NAMESPACE_SHIFT) as usize];
            let len_bytes = io.len_bytes();
            if io.op() == Op::Unmap && !namespace.deallocates {
                // An unmap is allowed to leave the data as it is.
                self.completed.push(io);
                continue;
            }
            self.free_requests.pop();
            let fits_one_command =
                matches!(io.op(), Op::Read | Op::Write) && len_bytes <= self.max_transfer_bytes;
            let is_sent = fits_one_command && {
                let command = read_write_command(namespace, &io, 0, len_bytes);
                // SAFETY: a request's buffers stay valid until it completes, which is only after the
                // command has completed or the queue has been dropped. A read's buffers are writable.
                unsafe { queue.send_whole(request, command, io.data()) }
            };
            if is_sent {
                self.slots[usize::from(request)] =
                    CommandSlot { request, timed_out: false, period: self.period };
                self.commands_since_doorbell += 1;
            } else {
                self.progress[usize::from(request)].is_unsent = true;
                self.unsent.push_back(request);
            }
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
            } else if let Some(status) = self.end_command(id, request, nvme_status) {
                finish(self.retire_slow(request), status);
            }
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

    /// Like `retire`, for a request whose `progress` has been used.
    fn retire_slow(&mut self, request: u16) -> Io {
        self.progress[usize::from(request)] = Progress::NEW;
        self.retire(request)
    }

    /// Sends parts until there are no more, or command identifiers or bounce buffers run out.
    #[inline(never)]
    fn send_parts(&mut self) {
        let Some(queue) = &mut self.queue else { return };
        let counters = &self.shared.counters[self.index];
        queue.begin_batch();
        while let (Some(&request), Some(&id)) = (self.unsent.front(), self.free_part_ids.last()) {
            let io = self.requests[usize::from(request)].as_ref().expect("the index is in use");
            let progress = &mut self.progress[usize::from(request)];
            let namespace = &self.namespaces[(io.offset_bytes() >> NAMESPACE_SHIFT) as usize];
            let part = Part {
                namespace,
                io,
                done: progress.sent_bytes,
                max_bytes: self.max_transfer_bytes,
            };
            let Some(len_bytes) = part.send(queue, id, &self.shared.zeroes) else { break };
            self.free_part_ids.pop();
            self.slots[usize::from(id)] =
                CommandSlot { request, timed_out: false, period: self.period };
            counters
                .split_requests
                .add((progress.sent_bytes == 0 && len_bytes < io.len_bytes()).into());
            progress.sent_bytes += len_bytes;
            progress.commands_in_flight += 1;
            self.commands_since_doorbell += 1;
            if progress.sent_bytes == io.len_bytes() {
                progress.is_unsent = false;
                self.unsent.pop_front();
            }
        }
        counters.bounced_commands.add(queue.take_bounces());
    }
}

impl<Q: TransportQueue> Drop for QueuePair<Q> {
    fn drop(&mut self) {
        self.shared.sync_queue(self.index, &mut self.queue, true);
    }
}
