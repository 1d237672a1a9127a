//! The load on one queue: checks each completion and puts a new request in its slot.
//! This is the hot path. A batch costs one clock reading and one published index.

use std::sync::atomic::Ordering::Relaxed;

use super::device::Device;
use super::error::Fault;
use super::memory::prefetch_for_write;
use super::pace::Pace;
use super::protocol::Protocol;
use super::queue::Queue;
use crate::clock::now_ticks;
use crate::flags::Load;
use crate::pattern::{Direction, Geometry, Random, Request, Share};
use crate::source::Source;
use crate::stats::{Errors, Stats};
use crate::verify::Writer;

#[derive(Clone, Copy)]
struct Slot {
    /// The latest request. The slot's chain is built for its direction.
    request: Request,
    submitted_ticks: u64,
    in_flight: bool,
}

pub struct Job {
    /// The number of the device that the queue belongs to.
    pub device: usize,
    pub queue: Queue,
    /// Set once the time is up: no new work starts.
    pub draining: bool,
    /// If set, requests are started only by [`Self::release`].
    pub pace: Option<Pace>,
    /// When the latest batch was taken.
    pub progress_ticks: u64,
    pub measured: Stats,
    pub errors: Errors,
    counting: Stats,
    /// The requests that earlier intervals have counted.
    in_intervals: u64,
    protocol: Protocol,
    geometry: Geometry,
    source: Source,
    slots: Vec<Slot>,
    /// The slots of the batch of completions that is being processed.
    batch: Vec<u16>,
}

impl Job {
    pub fn for_each_queue(
        device: &Device,
        queues: Vec<Queue>,
        writer: Writer,
        load: &Load,
    ) -> Result<Vec<Self>, Fault> {
        let (geometry, count) = (device.geometry, queues.len() as u64);
        let make = |(index, queue)| {
            let source = Source::new(load, geometry, writer, Share { index, count })?;
            let (protocol, depth) = (device.address.protocol, load.queue_depth.into());
            Ok(Self::new(writer.device as usize, queue, protocol, geometry, source, depth))
        };
        (0..).zip(queues).map(make).collect()
    }

    fn new(
        device: usize,
        queue: Queue,
        protocol: Protocol,
        geometry: Geometry,
        source: Source,
        depth: usize,
    ) -> Self {
        let request = Request { direction: Direction::Read, lba: 0 };
        let mut random = Random(device as u64);
        for slot in 0..depth {
            queue.build_chain(slot, request.direction, geometry.chunk_bytes());
            // Faults the pages in, and gives writes data that no target can treat as a hole.
            queue.buffer(slot).iter().for_each(|word| word.store(random.next(), Relaxed));
        }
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
            protocol,
            geometry,
            source,
            slots: vec![Slot { request, submitted_ticks: 0, in_flight: false }; depth],
            batch: vec![0; depth],
        }
    }

    /// Fills every slot for the first time. [`Self::submit`] must follow.
    pub fn fill(&mut self) {
        self.progress_ticks = now_ticks();
        (0..self.slots.len()).for_each(|slot| self.refill(slot));
    }

    /// Takes `count` completions and refills their slots. [`Self::submit`] must follow.
    #[inline]
    pub fn complete_and_refill(&mut self, count: u16) -> Result<(), Fault> {
        let count = usize::from(count);
        self.queue.ring.prefetch_batch(count);
        // The target has just written each control block. Fetching them all before reading
        // any overlaps the cache misses.
        for entry in &mut self.batch[..count] {
            let id = self.queue.ring.pop();
            let slot = self.queue.slot(id).filter(|&slot| self.slots[slot].in_flight);
            let Some(slot) = slot else { return Err(Fault::BadUsedId(id)) };
            self.slots[slot].in_flight = false;
            prefetch_for_write(&self.queue.control(slot)[0]);
            *entry = slot as u16;
        }

        let now = now_ticks();
        self.progress_ticks = now;
        // Requests that were submitted together share a latency and are recorded together.
        let (mut run_ticks, mut run_length) = (0, 0);
        for position in 0..count {
            let slot = usize::from(self.batch[position]);
            let Slot { request, submitted_ticks, .. } = self.slots[slot];
            if submitted_ticks != run_ticks && run_length > 0 {
                self.counting.record(now.saturating_sub(run_ticks), run_length);
                run_length = 0;
            }
            (run_ticks, run_length) = (submitted_ticks, run_length + 1);
            self.counting.writes += u64::from(request.direction == Direction::Write);
            self.check(slot, request)?;
            self.refill(slot);
        }
        if run_length > 0 {
            self.counting.record(now.saturating_sub(run_ticks), run_length);
        }
        Ok(())
    }

    #[inline]
    pub fn submit(&mut self) -> Result<(), Fault> {
        self.counting.kicks += u64::from(self.queue.submit()?);
        Ok(())
    }

    /// Starts and submits the requests that the pace allows by `now`.
    pub fn release(&mut self, now: u64) -> Result<(), Fault> {
        let Some(pace) = self.pace.as_mut().filter(|_| !self.draining) else { return Ok(()) };
        let count = pace.take(now, self.slots.len(), self.queue.ring.in_flight().into());
        let mut slot = 0;
        for _ in 0..count {
            let Source::Pattern(pattern) = &mut self.source else { break };
            let request = pattern.next();
            while self.slots[slot].in_flight {
                slot += 1;
            }
            self.progress_ticks = now;
            self.start(slot, request);
        }
        if count > 0 { self.submit() } else { Ok(()) }
    }

    /// Whether all the batches that were asked for are complete.
    pub fn is_finished(&self) -> bool {
        self.pace.as_ref().is_some_and(Pace::is_finished) && self.queue.ring.in_flight() == 0
    }

    /// Discards what was counted so far.
    pub fn start_measuring(&mut self) {
        self.counting = Stats::new();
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

    #[inline]
    fn check(&mut self, slot: usize, request: Request) -> Result<(), Fault> {
        if !self.protocol.succeeded(self.queue.control(slot)) {
            return self.fail(slot, request);
        }
        if let Source::Verify(verifiers) = &self.source {
            verifiers[slot].check(request, self.queue.buffer(slot))?;
        }
        Ok(())
    }

    /// A failed request is counted, except under verify, which no longer knows the disk's contents.
    #[cold]
    fn fail(&mut self, slot: usize, request: Request) -> Result<(), Fault> {
        let control = self.queue.control(slot);
        let fault = || Fault::Io { request, status: self.protocol.describe_failure(control) };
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
            Source::Verify(verifiers) => {
                verifiers[slot].next(self.queue.buffer(slot), self.draining)
            }
        };
        if let Some(request) = next {
            self.start(slot, request);
        }
    }

    #[inline(always)]
    fn start(&mut self, slot: usize, request: Request) {
        if request.direction != self.slots[slot].request.direction {
            self.queue.build_chain(slot, request.direction, self.geometry.chunk_bytes());
        }
        self.slots[slot] = Slot { request, submitted_ticks: self.progress_ticks, in_flight: true };
        self.protocol.encode(self.queue.control(slot), request, &self.geometry);
        self.queue.ring.push(self.queue.head(slot));
    }
}

#[cfg(test)]
mod tests {
    use super::super::memory::GuestMemory;
    use super::super::queue::QueueLayout;
    use super::*;
    use crate::pattern::Pattern;

    /// A job with two requests in flight, at heads 0 and 4, after the target completed `ids`.
    fn after_completing(ids: &[u32]) -> Result<Job, Fault> {
        let layout = QueueLayout { slots: 2, io_bytes: 512, ..QueueLayout::UNUSED };
        let geometry = Geometry { block_bytes: 512, chunk_blocks: 1, chunks: 8 };
        let framing = Protocol::Blk.framing();
        let mut memory = GuestMemory::new(layout.footprint_bytes(framing)).unwrap();
        let queue = Queue::new(&mut memory, layout, framing, true)?;
        let pattern = Pattern::sequential(geometry, 100, 0, Share { index: 0, count: 1 });
        let mut job = Job::new(0, queue, Protocol::Blk, geometry, Source::Pattern(pattern), 2);
        job.fill();
        job.submit()?;
        ids.iter().for_each(|&id| job.queue.ring.complete_as_target(id));
        job.complete_and_refill(job.queue.ring.completed()?)?;
        Ok(job)
    }

    #[test]
    fn id_that_heads_no_chain_is_refused() {
        for id in [1, 8, 1 << 16, u32::MAX] {
            assert!(matches!(after_completing(&[id]), Err(Fault::BadUsedId(bad)) if bad == id));
        }
    }

    #[test]
    fn request_completed_twice_is_refused() {
        assert!(matches!(after_completing(&[4, 4]), Err(Fault::BadUsedId(4))));
    }

    #[test]
    fn completion_without_a_status_counts_as_an_error() {
        let job = after_completing(&[4, 0]).unwrap();
        assert_eq!((job.errors.count, job.counting.latency_ticks.len()), (2, 2));
        assert_eq!(job.errors.first.unwrap(), "read at block 1 failed: the target wrote no status");
    }
}
