//! A bdev in DMA memory. Its data ends with the process.

use bdev::{
    Backend, Bdev, Capabilities, DataLocation, DataPath, Engine, Error, Io, IoList, Op,
    PhysicalBlock, Route, Spec, Status,
};
use dma::{Buffer, CopyBatch};
use reactor::{Poll, Poller, Ticks, Waker};
use serde_json::Value;
use std::sync::Arc;

/// How much one poll copies or clears, so that a huge request cannot hold up a reactor.
const BUDGET_BYTES: usize = 1 << 20;

pub struct Malloc {
    buffer: Arc<Buffer>,
    physical_block: Option<PhysicalBlock>,
}

pub fn create(spec: Spec) -> Result<Arc<Bdev>, Error> {
    create_with(spec, None)
}

pub fn create_with(spec: Spec, physical_block: Option<PhysicalBlock>) -> Result<Arc<Bdev>, Error> {
    let buffer = Buffer::zeroed_strictly(spec.size_bytes()? as usize)?;
    Bdev::new(spec, Malloc { buffer: Arc::new(buffer), physical_block })
}

impl Backend for Malloc {
    fn product_name(&self) -> &'static str {
        "Malloc disk"
    }

    fn has_volatile_cache(&self) -> bool {
        false
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            location: DataLocation::Memory,
            data_path: DataPath::ZeroCopy,
            is_shared: false,
            unmap_granularity_bytes: 0,
        }
    }

    fn open(&self) -> Result<Route, Error> {
        let queue = MallocQueue {
            buffer: self.buffer.clone(),
            waiting: IoList::default(),
            current: None,
            reads: CopyBatch::cached(),
            writes: CopyBatch::streaming(),
        };
        Ok(Route::to(bdev::polled(Waker::new(), queue)))
    }

    fn physical_block(&self) -> Option<PhysicalBlock> {
        self.physical_block
    }

    fn config(&self, bdev: &Bdev) -> Option<(&'static str, Value)> {
        Some(("bdev_malloc_create", crate::sized_config(bdev)))
    }
}

struct MallocQueue {
    buffer: Arc<Buffer>,
    waiting: IoList,
    /// A request that is partly done, and how many of its bytes are.
    current: Option<(Io, usize)>,
    /// The copies of one poll. Both are empty between polls.
    reads: CopyBatch<'static>,
    writes: CopyBatch<'static>,
}

impl MallocQueue {
    /// Starts on `len` bytes of a request, from `done` bytes into it.
    ///
    /// # Safety
    /// The request must not complete until both batches have been run.
    unsafe fn start(&mut self, io: &Io, done: usize, len: usize) {
        // SAFETY: the buffer is never borrowed as a slice, and lasts as long as the batches.
        let disk = unsafe { self.buffer.as_segment().detach() };
        let range = disk.get(io.offset_bytes() as usize + done, len);
        let mut rest = range.expect("the channel has checked the range");
        let mut next_part = |part_bytes| {
            let part;
            (part, rest) = rest.split_at(part_bytes);
            part
        };
        match io.op() {
            Op::Read => dma::window(io.data_mut(), done, len).for_each(|guest| {
                // SAFETY: a request's buffers are valid until it completes.
                self.reads.push(unsafe { guest.detach() }, next_part(guest.len()).read_only());
            }),
            Op::Write => dma::window(io.data(), done, len).for_each(|guest| {
                // SAFETY: as above.
                self.writes.push(next_part(guest.len()), unsafe { guest.detach() });
            }),
            Op::Unmap | Op::WriteZeroes | Op::UnmapZeroes => {
                self.writes.run();
                next_part(len).zero();
            }
            Op::Flush => {}
        }
    }
}

impl Engine for MallocQueue {
    fn accept(&mut self, batch: IoList) -> bool {
        self.waiting.append(batch);
        true
    }
}

impl Poller for MallocQueue {
    fn poll(&mut self, _now: Ticks) -> Poll {
        let mut budget = BUDGET_BYTES;
        let (mut finished, mut worked) = (IoList::default(), false);
        while let Some((mut io, done)) =
            self.current.take().or_else(|| Some((self.waiting.pop()?, 0)))
        {
            let len = budget.min(io.len_bytes() as usize - done);
            // SAFETY: the batches are run below, before any request completes.
            unsafe { self.start(&io, done, len) };
            (budget, worked) = (budget - len, true);
            if done + len < io.len_bytes() as usize {
                self.current = Some((io, done + len));
                break;
            }
            io.set_status(Status::Ok);
            finished.push(io);
        }
        self.writes.run();
        self.reads.run();
        finished.complete_all();
        Poll::busy_if(worked)
    }
}
