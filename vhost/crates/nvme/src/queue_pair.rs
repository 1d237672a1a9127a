//! One thread's requests to one drive.
//!
//! A request that fits one command goes out at once under its job's number. Any other is cut into
//! parts, which have identifiers of their own. After an error or a reset a request starts again
//! from its beginning, which is safe since its maker has not been answered.

use crate::identify::NAMESPACE_SHIFT;
use crate::part::{Part, transfer};
use crate::shared::{Counters, SharedState};
use crate::transport::TransportQueue;
use crate::{Error, InvalidArgument, Namespace, OnTimeout, PcieQueue};
use bdev::{Io, IoList, Op, Status};
use nvme_spec::Status as NvmeStatus;
use reactor::{Signal, Ticks, clock};
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

/// Commands' ages are counted in these, so that none needs a reading of the clock.
const CHECK_PERIOD: Duration = Duration::from_millis(100);
/// One identifier in this many is kept for parts.
const PART_SHARE: u16 = 8;
const IDLE: u16 = u16::MAX;

/// What a request needs beyond its `Io` once it has left the quick path.
#[derive(Clone, Copy)]
struct Progress {
    sent_bytes: u64,
    commands_in_flight: u16,
    /// Whether it is in the list of those with something to send.
    is_unsent: bool,
    /// The first error of this try, and whether another try may help.
    error: Option<(Status, bool)>,
    retries: u32,
}

impl Progress {
    const NEW: Self =
        Self { sent_bytes: 0, commands_in_flight: 0, is_unsent: false, error: None, retries: 0 };
}

/// A command identifier's use.
#[derive(Clone, Copy)]
struct CommandSlot {
    /// `IDLE` while no command has the identifier.
    request: u16,
    timed_out: bool,
    period: u32,
}

pub struct QueuePair<Q: TransportQueue = PcieQueue> {
    /// `None` during a reset and after a failure.
    queue: Option<Q>,
    namespaces: Box<[Namespace]>,
    max_transfer_bytes: u64,
    slots: Box<[CommandSlot]>,
    requests: Box<[Option<Io>]>,
    progress: Box<[Progress]>,
    free_requests: Vec<u16>,
    free_part_ids: Vec<u16>,
    /// Jobs with something to send, oldest first.
    unsent: VecDeque<u16>,
    /// Requests for which there is no job yet.
    waiting: IoList,
    /// Requests that have their status without the drive's answer.
    completed: IoList,
    /// Commands since the last doorbell.
    commands_since_doorbell: u64,
    epoch: u64,
    failed: bool,
    /// The drive's crashes that have been counted against the commands that were out.
    crashes: Option<u64>,
    period: u32,
    period_end: Ticks,
    shared: Arc<SharedState<Q>>,
    index: usize,
    state_signal: Arc<Signal>,
}

impl<Q: TransportQueue> QueuePair<Q> {
    pub(crate) fn new(shared: Arc<SharedState<Q>>) -> Result<Self, Error> {
        let state_signal = Arc::new(Signal::new()?);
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

    /// Signalled when `reap` must be called though no request is out: a reset waits for it.
    pub fn state_signal(&self) -> &Arc<Signal> {
        &self.state_signal
    }

    /// What tells of answers, if anything does. It changes with the wire.
    #[inline]
    pub(crate) fn signal(&self) -> Option<&Arc<OwnedFd>> {
        self.queue.as_ref()?.signal()
    }

    /// Whether nothing can happen without a signal or the `deadline`.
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

    /// When `reap` must next look for commands that are late.
    pub(crate) fn deadline(&self) -> Option<Ticks> {
        (self.queue.is_some() && self.free_requests.len() < self.requests.len())
            .then_some(self.period_end)
    }

    /// For a wire whose signal cannot be watched.
    pub(crate) fn request_reset(&self) {
        self.shared.request_reset();
    }

    fn counters(&self) -> &Counters {
        &self.shared.counters[self.index]
    }

    /// Takes requests of whole blocks that are not empty and lie within a namespace. It never
    /// refuses one. The drive hears of them at the next `ring`.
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
                // The blocks keep their data, which an unmap allows.
                self.completed.push(io);
                continue;
            }
            self.free_requests.pop();
            let fits_one_command =
                matches!(io.op(), Op::Read | Op::Write) && len_bytes <= self.max_transfer_bytes;
            if fits_one_command
            // SAFETY: a request's buffers stay valid until it completes, which is only after the
            // command has completed or the queue has been dropped. A read's buffers are writable.
                && unsafe {
                    queue.send_whole(request, transfer(namespace, &io, 0, len_bytes), io.data())
                }
            {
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

    /// Tells the drive of all that was submitted, with one doorbell.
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
            let commands_since_doorbell = std::mem::take(&mut self.commands_since_doorbell);
            self.counters().commands.add(commands_since_doorbell);
        }
    }

    /// Passes each finished request to `finish`. Returns whether anything happened.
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
                self.crashes = None;
                self.shared.request_reset();
                break;
            };
            let request = std::mem::replace(&mut slot.request, IDLE);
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

    #[inline]
    fn retire(&mut self, request: u16) -> Io {
        self.free_requests.push(request);
        self.requests[usize::from(request)].take().expect("a job has its request")
    }

    fn retire_slow(&mut self, request: u16) -> Io {
        self.progress[usize::from(request)] = Progress::NEW;
        self.retire(request)
    }

    /// Sends parts until the jobs, the identifiers or the bounce buffers run out.
    #[inline(never)]
    fn send_parts(&mut self) {
        let Some(queue) = &mut self.queue else { return };
        let counters = &self.shared.counters[self.index];
        queue.begin_batch();
        while let (Some(&request), Some(&id)) = (self.unsent.front(), self.free_part_ids.last()) {
            let io = self.requests[usize::from(request)].as_ref().expect("a job has its request");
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

    /// Ends a part, or a whole command that failed. Returns the request's result, if it has one now.
    #[inline(never)]
    fn end_command(&mut self, id: u16, request: u16, nvme_status: NvmeStatus) -> Option<Status> {
        let progress = &mut self.progress[usize::from(request)];
        if id != request {
            let io = self.requests[usize::from(request)].as_ref().expect("a job has its request");
            let queue = self.queue.as_mut().expect("the answer came through it");
            queue.end_part(id, if nvme_status.is_success() { io.data_mut() } else { &[] });
            self.free_part_ids.push(id);
            progress.commands_in_flight -= 1;
        }
        if !nvme_status.is_success() {
            progress.error.get_or_insert((request_status(nvme_status), nvme_status.may_retry()));
            if std::mem::take(&mut progress.is_unsent) {
                self.unsent.retain(|&other| other != request);
            }
        }
        if progress.commands_in_flight > 0 || progress.is_unsent {
            return None;
        }
        let error = progress.error;
        match error {
            None if self.hides_cache_loss(request) => Some(Status::Failed),
            None => Some(Status::Ok),
            Some((_, true)) if self.may_retry(request) => {
                self.restart(request);
                None
            }
            Some((status, _)) => {
                self.note_failure(request);
                Some(status)
            }
        }
    }

    /// Whether a job is a flush whose success would vouch for writes that a reset may have lost.
    fn hides_cache_loss(&self, request: u16) -> bool {
        let io = self.requests[usize::from(request)].as_ref().expect("a job has its request");
        io.op() == Op::Flush && self.shared.cache_losses.take_unreported(io.offset_bytes())
    }

    /// A drive that fails a flush may have dropped its cache, and with it other disks' writes.
    fn note_failure(&self, request: u16) {
        let io = self.requests[usize::from(request)].as_ref().expect("a job has its request");
        if io.op() == Op::Flush && self.shared.identity.has_cache {
            self.shared.cache_losses.record();
            self.shared.cache_losses.take_unreported(io.offset_bytes());
        }
    }

    /// Counts a try against a job. A failed flush is never repeated: the second would succeed with
    /// nothing left to save, and hide the loss.
    fn may_retry(&mut self, request: u16) -> bool {
        let is_flush =
            self.requests[usize::from(request)].as_ref().is_some_and(|io| io.op() == Op::Flush);
        let progress = &mut self.progress[usize::from(request)];
        let lost = is_flush && progress.error.is_some();
        progress.retries = progress.retries.saturating_add(1);
        let allowed =
            !lost && progress.retries <= self.shared.options.get().bdev_retry_count as u32;
        self.counters().retries.add(allowed.into());
        allowed
    }

    /// None of the job's commands may be out.
    fn restart(&mut self, request: u16) {
        let progress = &mut self.progress[usize::from(request)];
        *progress = Progress { is_unsent: true, retries: progress.retries, ..Progress::NEW };
        self.unsent.push_back(request);
    }

    /// Gives the wire back, or takes a new one.
    #[cold]
    fn sync_with_controller(&mut self) {
        let had_queue = self.queue.is_some();
        (self.epoch, self.failed) = self.shared.sync_queue(self.index, &mut self.queue, false);
        if had_queue || self.queue.is_none() {
            return;
        }
        // The drive has been reset, and has forgotten every command.
        let crashes = Some(self.shared.crashes.get());
        let crashed = std::mem::replace(&mut self.crashes, crashes) != crashes;
        self.unsent.clear();
        self.free_part_ids.clear();
        self.free_part_ids.extend(self.requests.len() as u16..self.slots.len() as u16);
        for request in 0..self.requests.len() as u16 {
            if self.requests[usize::from(request)].is_none() {
                continue;
            }
            // So that a command which brings the drive down each time is not sent for ever.
            let is_suspect = self
                .slots
                .iter()
                .any(|slot| slot.request == request && (slot.timed_out || crashed));
            let has_failed =
                self.progress[usize::from(request)].error.is_some_and(|(_, again)| !again);
            if has_failed || is_suspect && !self.may_retry(request) {
                self.fail_request(request);
            } else {
                self.restart(request);
            }
        }
        self.slots.iter_mut().for_each(|slot| slot.request = IDLE);
    }

    #[cold]
    fn complete_without_drive(&mut self, finish: &mut impl FnMut(Io, Status)) -> bool {
        if self.failed {
            for request in 0..self.requests.len() as u16 {
                if self.requests[usize::from(request)].is_some() {
                    self.fail_request(request);
                }
            }
            self.unsent.clear();
            for mut io in self.waiting.drain() {
                io.set_status(Status::Failed);
                self.completed.push(io);
            }
        }
        let worked = !self.completed.is_empty();
        for io in self.completed.drain() {
            let status = io.status();
            finish(io, status);
        }
        worked
    }

    fn fail_request(&mut self, request: u16) {
        let mut io = self.retire_slow(request);
        io.set_status(Status::Failed);
        self.completed.push(io);
    }

    /// Looks for commands that are late.
    #[cold]
    fn check_timeouts(&mut self, now: Ticks) {
        (self.period, self.period_end) =
            (self.period.wrapping_add(1), now + clock::ticks(CHECK_PERIOD));
        if self.queue.is_none() || self.free_requests.len() == self.requests.len() {
            return;
        }
        let options = self.shared.options.get();
        let (mut is_slow, mut late) = (false, 0);
        for slot in self.slots.iter_mut().filter(|slot| slot.request != IDLE) {
            // The era in which it was sent may have been all but over.
            let whole_periods = u64::from(self.period.wrapping_sub(slot.period)) - 1;
            is_slow |= whole_periods > 0;
            if !slot.timed_out
                && (1..=whole_periods * CHECK_PERIOD.as_micros() as u64)
                    .contains(&options.timeout_us)
            {
                (slot.timed_out, late) = (true, late + 1);
            }
        }
        self.counters().timeouts.add(late);
        if late > 0 && options.action_on_timeout != OnTimeout::None {
            self.shared.request_reset();
        } else if is_slow {
            // A drive that is gone or has crashed just stops answering.
            self.shared.monitor_signal.signal();
        }
    }
}

/// What a request reports when one of its commands has failed.
fn request_status(nvme_status: NvmeStatus) -> Status {
    let is = |known: NvmeStatus| nvme_status.code() == known.code();
    if is(NvmeStatus::CAPACITY_EXCEEDED) {
        Status::NoSpace
    } else if is(NvmeStatus::WRITE_PROTECTED) || is(NvmeStatus::WRITE_TO_READ_ONLY_RANGE) {
        Status::ReadOnly
    } else {
        Status::Failed
    }
}

impl<Q: TransportQueue> Drop for QueuePair<Q> {
    fn drop(&mut self) {
        self.shared.sync_queue(self.index, &mut self.queue, true);
    }
}
