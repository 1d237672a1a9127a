//! The load on one queue. A request's index in the pool is its slot, and each slot has a buffer.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bdev::{Command, Io, IoList, IoPool, Op, Status};
use dma::{Buffer, SegmentMut};
use reactor::Ticks;

use super::error::{Cause, Failure, Fault};
use super::{Plan, Port};
use crate::pattern::{Direction, Random, Request};
use crate::source::Source;
use crate::stats::{Errors, Stats};

/// What a queue may still start.
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Running,
    /// Only reads that check what the verify workload has written.
    Draining,
    Stopped,
}

/// The fields are in the order in which they must be dropped.
pub struct Job<P> {
    port: P,
    pool: IoPool,
    /// Placeholders that occupy the slots in which verify has finished, so that the pool offers
    /// only the others.
    parked: IoList,
    pub in_flight: usize,
    /// Each slot's latest request, and when it was submitted.
    slots: Box<[(Request, Ticks)]>,
    buffers: Buffers,
    block_bytes: u64,
    source: Source,
    pub device: usize,
    pub name: String,
    pub progress_ticks: Ticks,
    pub counting: Stats,
    pub errors: Errors,
    /// The error that ended the verify workload.
    pub fault: Option<Fault>,
}

struct Buffers {
    memory: Buffer,
    io_bytes: usize,
    /// Each buffer starts on a page, as a guest's does.
    stride_bytes: usize,
}

impl Buffers {
    #[inline]
    fn segment(&self, slot: usize) -> SegmentMut<'_> {
        // SAFETY: the memory is never borrowed as a slice of bytes.
        let all = unsafe { self.memory.as_segment() };
        all.get(slot * self.stride_bytes, self.io_bytes).expect("each slot has a buffer")
    }

    /// A slot's buffer. The slot must have no request in flight.
    fn words(&self, slot: usize) -> &[AtomicU64] {
        // SAFETY: the range is allocated and aligned, and no device is using it.
        unsafe { std::slice::from_raw_parts(self.segment(slot).as_ptr().cast(), self.io_bytes / 8) }
    }
}

impl<P: Port> Job<P> {
    pub fn open(plan: Plan<P>, depth: u16) -> Result<Self, Failure> {
        let Plan { device, bdev, key, geometry, source } = plan;
        let name = control::embedded::label(bdev);
        let failed = |cause: Cause| Fault::Open(cause).on(&name);
        let io_bytes = geometry.chunk_bytes() as usize;
        let stride_bytes = io_bytes.next_multiple_of(4096);
        let memory =
            Buffer::zeroed(stride_bytes * usize::from(depth)).map_err(|it| failed(it.into()))?;
        if bdev.capabilities().wants_exposed_memory() {
            memory.expose().map_err(|it| failed(it.into()))?;
        }
        let buffers = Buffers { memory, io_bytes, stride_bytes };
        // Faults the pages in, and gives writes data that no device can treat as a hole.
        let mut random = Random(device as u64);
        for slot in 0..depth.into() {
            buffers.words(slot).iter().for_each(|word| word.store(random.next(), Relaxed));
        }
        Ok(Self {
            port: P::open(bdev, key).map_err(|it| failed(it.into()))?,
            pool: IoPool::new(depth).map_err(|it| failed(it.into()))?,
            parked: IoList::default(),
            in_flight: 0,
            slots: vec![(Request { direction: Direction::Read, lba: 0 }, 0); depth.into()].into(),
            buffers,
            block_bytes: geometry.block_bytes.into(),
            source,
            device,
            name,
            progress_ticks: 0,
            counting: Stats::new(),
            errors: Errors::default(),
            fault: None,
        })
    }

    /// Puts a request in each free slot. Returns whether there was one.
    #[inline]
    pub fn refill(&mut self, phase: Phase, now: Ticks) -> bool {
        if phase == Phase::Stopped || self.fault.is_some() {
            return false;
        }
        let mut count = 0;
        while self.pool.available() > 0 {
            let slot = self.pool.next_index();
            let next = match &mut self.source {
                Source::Pattern(pattern) => (phase == Phase::Running).then(|| pattern.next()),
                Source::Verify(verifiers) => {
                    verifiers[slot].next(self.buffers.words(slot), phase == Phase::Draining)
                }
            };
            let Some(request) = next else {
                self.parked.push(self.pool.alloc(Command::FLUSH));
                continue;
            };
            self.slots[slot] = (request, now);
            let op = if request.direction == Direction::Read { Op::Read } else { Op::Write };
            let data = self.buffers.segment(slot);
            let command = Command::new(op, request.lba * self.block_bytes, data.len() as u64);
            // SAFETY: a job with requests in flight is never dropped, and a slot's buffer is not
            // touched until its request has completed.
            self.port.push(unsafe { self.pool.alloc_contiguous(command, data) }, now);
            count += 1;
        }
        if count > 0 {
            self.in_flight += count;
            self.progress_ticks = now;
            self.port.submit();
        }
        count > 0
    }

    /// Counts and checks what has completed. Returns whether anything had.
    #[inline]
    pub fn reap(&mut self, now: Ticks) -> bool {
        let Self { port, pool, slots, buffers, source, counting, errors, fault, .. } = self;
        // Requests that were submitted together share a latency and are recorded together.
        let (before, mut run_ticks, mut run_length) = (pool.available(), 0, 0);
        port.reap(now, |io: Io, status| {
            let slot = io.index();
            let (request, submitted_ticks) = slots[slot];
            pool.put(io);
            if submitted_ticks != run_ticks && run_length > 0 {
                counting.record(now.saturating_sub(run_ticks), std::mem::take(&mut run_length));
            }
            (run_ticks, run_length) = (submitted_ticks, run_length + 1);
            counting.writes += u64::from(request.direction == Direction::Write);
            match (&*source, status) {
                (Source::Pattern(_), Status::Ok) => {}
                (Source::Pattern(_), _) => {
                    errors.record(|| Fault::Io { request, status }.to_string())
                }
                // After a failed request, verify no longer knows the device's contents.
                (Source::Verify(verifiers), _) if fault.is_none() => {
                    *fault = match status {
                        Status::Ok => verifiers[slot]
                            .check(request, buffers.words(slot))
                            .err()
                            .map(Fault::Mismatch),
                        _ => Some(Fault::Io { request, status }),
                    }
                }
                (Source::Verify(_), _) => {}
            }
        });
        if run_length > 0 {
            counting.record(now.saturating_sub(run_ticks), run_length);
            self.in_flight -= pool.available() - before;
            self.progress_ticks = now;
        }
        run_length > 0
    }
}

impl<P> Drop for Job<P> {
    fn drop(&mut self) {
        self.parked.drain().for_each(|io| self.pool.put(io));
    }
}
