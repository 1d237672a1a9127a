//! The load on one queue: checks each completion and puts a new request in its slot.
//! This is the hot path. Completions are taken in one step and examined in another, so that the
//! cache lines which the target has just used are fetched together.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, fence};

use super::buffers::Buffers;
use super::chain::{Chains, Operation};
use super::device::Device;
use super::error::Fault;
use super::flags::Flags;
use super::pace::Pace;
use super::protocol::Protocol;
use super::queue::Queue;
use super::ring::Publication;
use crate::pattern::{Direction, Geometry, Request, Share};
use crate::source::Source;
use crate::stats::{Errors, Stats};
use crate::verify::Writer;

#[derive(Clone, Copy)]
struct Slot {
    /// The latest read or write.
    request: Request,
    submitted_ticks: u64,
    /// Whether the write is complete, and the flush that follows it is in flight.
    is_flushing: bool,
}

/// What is the same for all the queues of a device.
#[derive(Clone, Copy)]
struct Settings {
    protocol: Protocol,
    geometry: Geometry,
    depth: u16,
    polls: bool,
    flushes: bool,
}

pub struct Job {
    /// The number of the device that the queue belongs to.
    pub device: usize,
    pub queue: Queue,
    /// Set once the time is up: no new work starts.
    pub draining: bool,
    /// If set, requests are started only by [`Self::release`].
    pub pace: Option<Pace>,
    /// When requests last completed or were released.
    pub progress_ticks: u64,
    pub measured: Stats,
    pub errors: Errors,
    counting: Stats,
    /// The requests that earlier intervals have counted.
    in_intervals: u64,
    settings: Settings,
    source: Source,
    buffers: Buffers,
    chains: Chains,
    /// A contiguous copy of one slot's data, on which a verifier works.
    staging: Vec<AtomicU64>,
    slots: Vec<Slot>,
    /// The slots whose completions are taken but not yet examined.
    completed: Vec<u16>,
    /// The slots whose control blocks hold a request that is not yet in the ring.
    prepared: Vec<(u16, Operation)>,
    /// The slots that wait for [`Self::release`].
    idle: Vec<u16>,
}

impl Job {
    pub fn for_each_queue(
        device: &Device,
        queues: Vec<(Queue, Buffers)>,
        writer: Writer,
        flags: &Flags,
    ) -> Result<Vec<Self>, Fault> {
        let (geometry, count) = (device.geometry, queues.len() as u64);
        let settings = Settings {
            protocol: device.address.protocol,
            geometry,
            depth: flags.load.queue_depth,
            polls: flags.poll,
            flushes: flags.flush,
        };
        let make = |(index, (queue, buffers))| {
            let source = Source::new(&flags.load, geometry, writer, Share { index, count })?;
            Ok(Self::new(writer.device as usize, queue, buffers, source, settings))
        };
        (0..).zip(queues).map(make).collect()
    }

    fn new(
        device: usize,
        queue: Queue,
        buffers: Buffers,
        source: Source,
        settings: Settings,
    ) -> Self {
        buffers.fill_with_noise(device as u64);
        let staging_bytes = match source {
            Source::Pattern(_) => 0,
            Source::Verify(_) => settings.geometry.chunk_bytes(),
        };
        let (request, depth) =
            (Request { direction: Direction::Read, lba: 0 }, settings.depth.into());
        let chains = Chains::new(depth, |slot, operation| {
            queue.chain(slot, operation, &buffers.extents(slot))
        });
        Self {
            device,
            queue,
            draining: false,
            pace: None,
            progress_ticks: 0,
            measured: Stats::new(),
            errors: Errors::default(),
            counting: Stats::new(),
            in_intervals: 0,
            settings,
            source,
            buffers,
            chains,
            staging: (0..staging_bytes / 8).map(|_| AtomicU64::new(0)).collect(),
            slots: vec![Slot { request, submitted_ticks: 0, is_flushing: false }; depth],
            completed: Vec::with_capacity(depth),
            prepared: Vec::with_capacity(depth),
            idle: Vec::with_capacity(depth),
        }
    }

    /// Fills every slot for the first time. [`Self::kick_if_asked`] must follow.
    pub fn fill(&mut self, now: u64) {
        self.progress_ticks = now;
        match self.settings.polls {
            true => self.queue.ring.suppress_interrupts(),
            false => self.queue.ring.enable_interrupts(),
        }
        (0..self.slots.len()).for_each(|slot| self.refill(slot));
        self.submit(Publication::OneByOne);
    }

    /// Takes the ring's completions as Linux's interrupt handler does, and returns how many
    /// there were. [`Self::finish_and_refill`] must follow.
    #[inline]
    pub fn take_completions(&mut self) -> Result<usize, Fault> {
        let before = self.completed.len();
        while self.queue.ring.has_used() {
            match self.settings.polls {
                true => self.queue.ring.suppress_interrupts(),
                false => self.queue.ring.mask_interrupts(),
            }
            self.queue.take_used(&mut self.completed)?;
            if self.settings.polls {
                break;
            }
            self.queue.ring.enable_interrupts();
            if self.queue.ring.in_flight() == 0 {
                break;
            }
            // Pairs with the target's fence between publishing a completion and deciding to call.
            fence(SeqCst);
        }
        Ok(self.completed.len() - before)
    }

    /// Checks and counts the completions that were taken, and publishes a new request for each,
    /// one by one. [`Self::kick_if_asked`] must follow.
    pub fn finish_and_refill(&mut self, now: u64) -> Result<(), Fault> {
        if self.completed.is_empty() {
            return Ok(());
        }
        self.progress_ticks = now;
        // Requests that were submitted together share a latency and are recorded together.
        let (mut run_ticks, mut run_length) = (0, 0);
        for position in 0..self.completed.len() {
            let slot = usize::from(self.completed[position]);
            let Slot { request, submitted_ticks, is_flushing } = self.slots[slot];
            self.check(slot, request)?;
            let is_write = request.direction == Direction::Write;
            if self.settings.flushes && is_write && !is_flushing {
                self.flush(slot);
                continue;
            }
            if submitted_ticks != run_ticks && run_length > 0 {
                self.counting.record(now.saturating_sub(run_ticks), run_length);
                run_length = 0;
            }
            (run_ticks, run_length) = (submitted_ticks, run_length + 1);
            self.counting.writes += u64::from(is_write);
            self.refill(slot);
        }
        self.submit(Publication::OneByOne);
        if run_length > 0 {
            self.counting.record(now.saturating_sub(run_ticks), run_length);
        }
        self.completed.clear();
        Ok(())
    }

    /// A full fence must come first, as for [`Queue::kick_if_asked`].
    #[inline]
    pub fn kick_if_asked(&mut self) -> Result<(), Fault> {
        self.counting.kicks += u64::from(self.queue.kick_if_asked()?);
        Ok(())
    }

    /// Starts the requests that the pace has due, and returns whether there were any.
    /// [`Self::kick_if_asked`] must follow.
    pub fn release(&mut self, now: u64) -> bool {
        let Some(pace) = &mut self.pace else { return false };
        let count = pace.take(now, self.slots.len(), self.queue.ring.in_flight().into());
        let publication = pace.publication();
        for _ in 0..count {
            let Source::Pattern(pattern) = &mut self.source else { break };
            let (request, slot) = (pattern.next(), self.idle.pop().expect("the pace counts slots"));
            self.progress_ticks = now;
            self.prepare(slot.into(), request);
        }
        if count > 0 {
            self.submit(publication);
        }
        count > 0
    }

    /// Whether all the batches that were asked for are complete.
    pub fn is_finished(&self) -> bool {
        self.pace.as_ref().is_some_and(Pace::is_finished) && self.queue.ring.in_flight() == 0
    }

    /// Discards what was counted so far.
    pub fn start_measuring(&mut self) {
        // This allocates nothing, since a pause would show in the latencies of a paced load.
        std::mem::swap(&mut self.measured, &mut self.counting);
        self.queue.take_interrupt_count();
    }

    pub fn end_interval(&mut self, ticks: u64) {
        let ios = self.counting.latency_ticks.len();
        self.counting.interval_rates.push((ios - self.in_intervals) as f64 / ticks.max(1) as f64);
        self.in_intervals = ios;
    }

    pub fn stop_measuring(&mut self, elapsed_ticks: u64) {
        std::mem::swap(&mut self.measured, &mut self.counting);
        self.measured.calls = self.queue.take_interrupt_count();
        self.measured.elapsed_ticks = elapsed_ticks;
    }

    #[inline(always)]
    fn check(&mut self, slot: usize, request: Request) -> Result<(), Fault> {
        if !self.settings.protocol.succeeded(self.queue.control(slot)) {
            return self.fail(slot, request);
        }
        if let (Source::Verify(verifiers), Direction::Read) = (&self.source, request.direction) {
            self.buffers.gather(slot, &self.staging);
            verifiers[slot].check(request, &self.staging)?;
        }
        Ok(())
    }

    /// A failed request is counted, except under verify, which no longer knows the disk's contents.
    #[cold]
    fn fail(&mut self, slot: usize, request: Request) -> Result<(), Fault> {
        let fault = || {
            let status = self.settings.protocol.describe_failure(self.queue.control(slot));
            match self.slots[slot].is_flushing {
                true => Fault::Flush { request, status },
                false => Fault::Io { request, status },
            }
        };
        if matches!(self.source, Source::Verify(_)) {
            return Err(fault());
        }
        self.errors.record(|| fault().to_string());
        Ok(())
    }

    #[inline(always)]
    fn refill(&mut self, slot: usize) {
        let next = match &mut self.source {
            Source::Pattern(_) if self.draining || self.pace.is_some() => None,
            Source::Pattern(pattern) => Some(pattern.next()),
            Source::Verify(verifiers) => verifiers[slot]
                .next(&self.staging, self.draining)
                .inspect(|_| self.buffers.scatter(slot, &self.staging)),
        };
        let Some(request) = next else { return self.idle.push(slot as u16) };
        self.prepare(slot, request);
    }

    #[inline(always)]
    fn prepare(&mut self, slot: usize, request: Request) {
        self.slots[slot] =
            Slot { request, submitted_ticks: self.progress_ticks, is_flushing: false };
        self.settings.protocol.encode(self.queue.control(slot), request, &self.settings.geometry);
        self.prepared.push((slot as u16, request.direction.into()));
    }

    fn flush(&mut self, slot: usize) {
        self.slots[slot].is_flushing = true;
        self.settings.protocol.encode_flush(self.queue.control(slot));
        self.prepared.push((slot as u16, Operation::Flush));
    }

    fn submit(&mut self, publication: Publication) {
        let request = |&(slot, operation): &_| (slot, self.chains.get(slot, operation));
        self.queue.ring.submit(self.prepared.iter().map(request), publication);
        self.prepared.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::super::buffers::BufferShape;
    use super::super::memory::GuestMemory;
    use super::super::ring::{RingError, RingLayout};
    use super::*;
    use crate::pattern::Pattern;

    /// A job with two requests in flight, at heads 0 and 3, after the target completed `ids`.
    fn after_completing(ids: &[u32]) -> Result<Job, Fault> {
        let layout =
            RingLayout { slots: 2, segments: 1, indirect: false, packed: false, event_idx: true };
        let geometry = Geometry { block_bytes: 512, chunk_blocks: 1, chunks: 8 };
        let settings =
            Settings { protocol: Protocol::Blk, geometry, depth: 2, polls: false, flushes: false };
        let mut memory = GuestMemory::for_test();
        let queue = Queue::new(&mut memory, layout, Protocol::Blk.framing())?;
        let shape = BufferShape { io_bytes: 512, segment_bytes: 4096, segments: 1 };
        let buffers = Buffers::new(shape, memory.scatter());
        let pattern = Pattern::sequential(geometry, 100, 0, Share { index: 0, count: 1 });
        let mut job = Job::new(0, queue, buffers, Source::Pattern(pattern), settings);
        job.fill(0);
        ids.iter().for_each(|&id| job.queue.ring.complete_as_target(id));
        job.take_completions()?;
        job.finish_and_refill(1)?;
        Ok(job)
    }

    fn is_refused(ids: &[u32], bad: u32) -> bool {
        matches!(after_completing(ids), Err(Fault::Ring(error)) if error == RingError::UsedId(bad))
    }

    #[test]
    fn id_that_heads_no_chain_is_refused() {
        for id in [1, 6, 128, 1 << 16, u32::MAX] {
            assert!(is_refused(&[id], id), "{id}");
        }
    }

    #[test]
    fn request_completed_twice_is_refused() {
        assert!(is_refused(&[3, 3], 3));
    }

    #[test]
    fn completion_without_a_status_counts_as_an_error() {
        let job = after_completing(&[3, 0]).unwrap();
        assert_eq!((job.errors.count, job.counting.latency_ticks.len()), (2, 2));
        assert_eq!(job.errors.first.unwrap(), "read at block 1 failed: the target wrote no status");
    }
}
