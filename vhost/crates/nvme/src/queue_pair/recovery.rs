//! A queue pair's slow paths: finishing requests that were sent in parts, retries, resets and
//! time-outs.
//!
//! After an error or a reset, a request starts again from its beginning. That is safe because the
//! request has not completed, so its sender cannot depend on any part of it.

use super::parts::is_bulk;
use super::{COPIED, Fallback, IDLE, Progress, QueuePair};
use crate::OnTimeout;
use crate::identify::NAMESPACE_SHIFT;
use crate::refusals::{Feature, is_refusal};
use crate::transport::TransportQueue;
use bdev::{Io, Op, Status};
use nvme_spec::Status as NvmeStatus;
use reactor::{Ticks, clock};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// How often commands are checked for time-outs. A command's age is counted in these periods, so
/// submitting it does not read the clock.
const CHECK_PERIOD: Duration = Duration::from_millis(100);
/// The status code type of media and data integrity errors.
const MEDIA_ERRORS: u16 = 2;

impl<Q: TransportQueue> QueuePair<Q> {
    /// Handles the completion of a part, or of a whole command that failed. Returns the request's
    /// status if the request is now finished.
    #[inline(never)]
    pub(super) fn end_command(
        &mut self,
        id: u16,
        marked_request: u16,
        nvme_status: NvmeStatus,
    ) -> Option<Status> {
        let request = marked_request & !COPIED;
        if !nvme_status.is_success() {
            self.note_error(request, nvme_status);
        }
        let io = self.requests[usize::from(request)].as_ref().expect("the index is in use");
        let progress = &mut self.progress[usize::from(request)];
        if id != marked_request {
            let queue = self.queue.as_mut().expect("the completion came from it");
            let segments = if nvme_status.is_success() { io.data_mut() } else { &[] };
            // SAFETY: `reap` finishes the copies before it gives up the request or returns.
            unsafe { queue.end_part(id, segments) };
        }
        if id != request {
            self.free_part_ids.push(id);
            progress.commands_in_flight -= 1;
            if is_bulk(io) {
                self.unsent.extend(self.bulk.end_command());
            }
        }
        if progress.commands_in_flight > 0 || progress.is_unsent {
            return None;
        }
        let (error, op) = (progress.error, io.op());
        let falls_back = progress.fallback == Fallback::Due;
        match error {
            // An unmap that was refused has left the data as it is, which it may.
            None if falls_back && op != Op::Unmap => {
                self.restart(request);
                self.progress[usize::from(request)].fallback = Fallback::Taken;
                None
            }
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

    /// Sends no more parts of a request of which one command has failed.
    #[cold]
    fn note_error(&mut self, request: u16, nvme_status: NvmeStatus) {
        let falls_back = is_refusal(nvme_status)
            && self.progress[usize::from(request)].fallback != Fallback::Taken
            && self.give_up_feature(request);
        let progress = &mut self.progress[usize::from(request)];
        if falls_back {
            progress.fallback = Fallback::Due;
        } else {
            progress.error.get_or_insert((request_status(nvme_status), nvme_status.may_retry()));
        }
        if std::mem::take(&mut progress.is_unsent) {
            self.unsent.retain(|&other| other != request);
            self.bulk.parked.retain(|&other| other != request);
        }
        if nvme_status.code() >> 8 == MEDIA_ERRORS {
            self.shared.has_media_error.store(true, Relaxed);
        }
    }

    /// Stops using the optional feature for which the drive may have refused a request's command.
    /// Returns false if there is none.
    fn give_up_feature(&mut self, request: u16) -> bool {
        let io = self.requests[usize::from(request)].as_ref().expect("the index is in use");
        let (index, identity) =
            ((io.offset_bytes() >> NAMESPACE_SHIFT) as usize, &self.shared.identity);
        let queue = self.queue.as_mut().expect("the completion came from it");
        let feature = match io.op() {
            Op::Read | Op::Write => queue.give_up_sgls().then_some(Feature::Sgl),
            Op::WriteZeroes | Op::UnmapZeroes => {
                self.namespaces[index].has_write_zeroes = false;
                identity.namespaces[index].has_write_zeroes.then_some(Feature::WriteZeroes)
            }
            Op::Unmap => {
                self.namespaces[index].deallocates = false;
                Some(Feature::Deallocate)
            }
            Op::Flush => None,
        };
        feature.inspect(|&it| self.shared.refusals.record(it, &identity.serial)).is_some()
    }

    /// Whether this is a flush whose success would claim that writes are durable, though a reset
    /// may have lost them.
    fn hides_cache_loss(&self, request: u16) -> bool {
        let io = self.requests[usize::from(request)].as_ref().expect("the index is in use");
        io.op() == Op::Flush && self.shared.cache_losses.take_unreported(io.offset_bytes())
    }

    /// A drive that fails a flush may have dropped its cache, and with it other disks' writes.
    fn note_failure(&self, request: u16) {
        let io = self.requests[usize::from(request)].as_ref().expect("the index is in use");
        if io.op() == Op::Flush && self.shared.identity.has_cache {
            self.shared.cache_losses.record();
            self.shared.cache_losses.take_unreported(io.offset_bytes());
        }
    }

    /// Counts a retry, and returns whether it is allowed. A failed flush is never retried: the
    /// second one would succeed with nothing left to save, and hide the loss.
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

    /// Sends a request again from its beginning. None of its commands may be in flight.
    fn restart(&mut self, request: u16) {
        let progress = &mut self.progress[usize::from(request)];
        *progress = Progress { is_unsent: true, retries: progress.retries, ..Progress::NEW };
        self.unsent.push_back(request);
    }

    /// Follows a change of the controller's state: returns the transport queue before a reset, or
    /// takes a new one after it and resends the requests.
    #[cold]
    pub(super) fn sync_with_controller(&mut self) {
        let had_queue = self.queue.is_some();
        // Requests may fail once the queue has gone, so it must keep no copies from their buffers.
        self.queue.iter_mut().for_each(Q::finish_copies);
        (self.epoch, self.failed) = self.shared.sync_queue(self.index, &mut self.queue, false);
        if had_queue || self.queue.is_none() {
            return;
        }
        // The drive has been reset, and has forgotten every command.
        let crashes = Some(self.shared.crashes.get());
        let crashed = std::mem::replace(&mut self.crashes, crashes) != crashes;
        self.unsent.clear();
        self.bulk.forget_commands();
        self.free_part_ids.clear();
        self.free_part_ids.extend(self.requests.len() as u16..self.slots.len() as u16);
        for request in 0..self.requests.len() as u16 {
            if self.requests[usize::from(request)].is_none() {
                continue;
            }
            // These count as retries, so that a command that crashes the drive every time is not
            // sent for ever.
            let is_suspect = self
                .slots
                .iter()
                .any(|slot| slot.request & !COPIED == request && (slot.timed_out || crashed));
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

    /// Completes the requests that need no answer from the drive. If the controller has failed,
    /// that is all of them.
    #[cold]
    pub(super) fn complete_without_drive(&mut self, finish: &mut impl FnMut(Io, Status)) -> bool {
        if self.failed {
            for request in 0..self.requests.len() as u16 {
                if self.requests[usize::from(request)].is_some() {
                    self.fail_request(request);
                }
            }
            self.unsent.clear();
            self.bulk.forget_commands();
            self.waiting.append(self.bulk.waiting.drain());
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

    /// Starts a new period, and looks for commands that have timed out.
    #[cold]
    pub(super) fn check_timeouts(&mut self, now: Ticks) {
        (self.period, self.period_end) =
            (self.period.wrapping_add(1), now + clock::ticks(CHECK_PERIOD));
        if self.queue.is_none() || self.free_requests.len() == self.requests.len() {
            return;
        }
        let options = self.shared.options.get();
        let (mut is_slow, mut late) = (false, 0);
        for slot in self.slots.iter_mut().filter(|slot| slot.request != IDLE) {
            // The period in which the command was sent does not count, as it may have been nearly
            // over.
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
            // A drive that was removed or has crashed simply stops answering, so have it checked.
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
