//! A bdev on a file or block device, through libaio.
//!
//! `io_submit` waits for a file's locks, which a hole punch holds, for its file system to allocate,
//! and for room in a drive's queue. So a reactor asks it not to wait, and passes what it then
//! refuses to the blocking thread pool.

mod context;
mod deferred;
mod sys;

use crate::file::{BackingFile, FileBackend, FileSystem, IoEngine, Options};
use crate::kernel::{KernelInterface, KernelQueue};
use crate::offload::Offload;
use bdev::{Bdev, Error, Io, Op, Route};
use context::{Completion, Share};
use deferred::DeferredSubmitter;
use libc::iocb;
use reactor::{Ticks, Waker, clock};
use serde_json::{Value, json};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;
use sys::{
    IOCB_CMD_FDSYNC, IOCB_CMD_PREAD, IOCB_CMD_PREADV, IOCB_CMD_PWRITE, IOCB_CMD_PWRITEV,
    IOCB_FLAG_RESFD,
};

/// Set in the token of a request that was deferred. A request's address is aligned, and lacks it.
const WAS_DEFERRED: u64 = 1;
/// How often a busy queue that got no aio context asks for one again.
const SETUP_RETRY_PERIOD: Duration = Duration::from_secs(1);

pub type Aio = FileBackend<Libaio>;

pub struct Libaio {
    /// `None` where `io_submit` has nothing to wait for, or cannot be asked not to.
    deferred: Option<DeferredSubmitter>,
}

pub fn create(options: Options) -> Result<Arc<Bdev>, Error> {
    let (file, spec) = BackingFile::open(options)?;
    // Some versions of MD take the refusal of a member drive for its failure.
    let defers = match file.is_device {
        true => file.is_device_with_own_queues(),
        false => file.file_system != FileSystem::Memory,
    };
    let deferred = defers.then(DeferredSubmitter::new);
    Bdev::new(spec, Aio::new(file, Libaio { deferred }))
}

impl IoEngine for Libaio {
    const PRODUCT_NAME: &str = "AIO disk";

    fn open(&self, offload: &Offload) -> Result<Route, Error> {
        let waker = Waker::new();
        let channel =
            offload.channel(&waker).map_err(|cause| Error::os("cannot open a queue", cause))?;
        let share = Share::new(&waker).inspect_err(|cause| {
            tracing::warn!(
                "{:?} is served slowly, by threads, until the kernel grants an aio context: \
                 {cause}; raise fs.aio-max-nr, or use the uring backend",
                channel.file().filename
            );
        });
        // SAFETY: the structure is integers only, so zeroes are a valid value.
        let mut template: iocb = unsafe { std::mem::zeroed() };
        template.aio_fildes = channel.file().fd.as_raw_fd() as u32;
        template.aio_rw_flags = if self.deferred.is_some() { libc::RWF_NOWAIT } else { 0 };
        // Reads and writes of a file in memory complete within `io_submit`, so they need no signal.
        let is_in_memory = channel.file().file_system == FileSystem::Memory;
        template.aio_flags = if is_in_memory { 0 } else { IOCB_FLAG_RESFD };
        let submitter = Submitter {
            share: share.ok(),
            next_setup: 0,
            waker: waker.clone(),
            deferred: self.deferred.as_ref().map(DeferredSubmitter::queue),
            template,
        };
        let queue = KernelQueue::new(submitter, channel, &waker);
        Ok(Route::to(bdev::polled(waker, queue)))
    }

    fn config(&self, file: &BackingFile, bdev: &Bdev) -> (&'static str, Value) {
        let mut params = file.config(bdev);
        params["readonly"] = file.read_only.into();
        if file.shared {
            params["shared"] = true.into();
        }
        ("bdev_aio_create", params)
    }

    fn describe(&self, file: &BackingFile) -> Value {
        json!({"aio": {"filename": file.filename, "readonly": file.read_only}})
    }
}

/// One reactor's way to one file.
struct Submitter {
    /// `None` while the kernel grants no context. All requests are then offloaded, so that a guest
    /// is slowed and not stopped by other programs' use of `fs.aio-max-nr`.
    share: Option<Share>,
    next_setup: Ticks,
    waker: Waker,
    deferred: Option<Arc<deferred::Queue>>,
    template: iocb,
}

#[inline]
fn control_block(template: &iocb, io: Io) -> iocb {
    let mut block = *template;
    if io.op() == Op::Flush {
        // A sync takes no flags, never waits in `io_submit`, and never completes in it.
        (block.aio_lio_opcode, block.aio_rw_flags) = (IOCB_CMD_FDSYNC, 0);
        block.aio_flags = IOCB_FLAG_RESFD;
    } else {
        let (opcodes, buffer, len) = match io.data() {
            [only] => ([IOCB_CMD_PREAD, IOCB_CMD_PWRITE], only.as_ptr() as u64, only.len()),
            list => ([IOCB_CMD_PREADV, IOCB_CMD_PWRITEV], list.as_ptr() as u64, list.len()),
        };
        block.aio_lio_opcode = opcodes[usize::from(io.op() == Op::Write)];
        (block.aio_buf, block.aio_nbytes) = (buffer, len as u64);
        block.aio_offset = io.offset_bytes() as i64;
        block.aio_rw_flags |= if io.durable() { libc::RWF_DSYNC } else { 0 };
    }
    block.aio_data = io.into_token();
    block
}

/// Defers a request that failed only because it would have had to wait, or because its file system
/// lacks `RWF_NOWAIT`. Returns any other request.
#[cold]
fn defer(
    share: &Share,
    queue: &deferred::Queue,
    template: &iocb,
    io: Io,
    result: i64,
) -> Option<Io> {
    if !matches!(-result as i32, libc::EAGAIN | libc::EOPNOTSUPP) || io.op() == Op::Flush {
        return Some(io);
    }
    let mut block = control_block(template, io);
    let token = block.aio_data;
    block.aio_rw_flags &= !libc::RWF_NOWAIT;
    block.aio_data |= WAS_DEFERRED;
    let is_taken = share.resubmit_elsewhere(block, |context, block| queue.send(context, block));
    // SAFETY: the queue has not taken the block, so the token is still ours.
    (!is_taken).then(|| unsafe { Io::from_token(token) })
}

impl Submitter {
    #[cold]
    fn retry_setup(&mut self, now: Ticks) -> bool {
        if now >= self.next_setup {
            self.next_setup = now + clock::ticks(SETUP_RETRY_PERIOD);
            self.share = Share::new(&self.waker).ok();
        }
        self.share.is_some()
    }
}

impl KernelInterface for Submitter {
    #[inline]
    fn has_room(&self) -> bool {
        self.share.as_ref().is_none_or(Share::has_room)
    }

    #[inline]
    fn is_available(&mut self, now: Ticks) -> bool {
        self.share.is_some() || self.retry_setup(now)
    }

    #[inline]
    fn prepare(&mut self, io: Io) {
        self.share.as_mut().expect("it is available").submit(control_block(&self.template, io));
    }

    fn drive(&mut self, mut finish: impl FnMut(Io, i64)) -> bool {
        let Self { share, deferred, template, .. } = self;
        let share = share.as_mut().expect("it has taken requests");
        share.complete(|share, Completion { token, result }| {
            // SAFETY: each token is from `control_block`, and is either refused or completed, once.
            let io = unsafe { Io::from_token(token & !WAS_DEFERRED) };
            let finished = match deferred {
                Some(queue) if result < 0 && token & WAS_DEFERRED == 0 => {
                    defer(share, queue, template, io, result)
                }
                _ => Some(io),
            };
            finished.map(|io| finish(io, result)).is_some()
        });
        true
    }
}
