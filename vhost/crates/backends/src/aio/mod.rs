//! A bdev on a file or block device, through libaio.
//!
//! `io_submit` waits for a file's locks, which a hole punch holds, and for its file system to
//! allocate. So a reactor asks it not to wait, and passes what it then refuses to the blocking
//! thread pool.

mod deferred;

use crate::file::{BackingFile, FileBackend, FileSystem, IoEngine, Options};
use crate::kernel::{DEPTH, KernelInterface, KernelQueue};
use crate::offload::Offload;
use bdev::{Bdev, Error, Io, Op, Route};
use deferred::DeferredSubmitter;
use libc::{c_int, c_long, iocb, timespec};
use reactor::Waker;
use serde_json::{Value, json};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};

// From linux/aio_abi.h.
const IOCB_CMD_PREAD: u16 = 0;
const IOCB_CMD_FDSYNC: u16 = 3;
const IOCB_CMD_PREADV: u16 = 7;
const IOCB_CMD_PWRITEV: u16 = 8;
const IOCB_FLAG_RESFD: u32 = 1;

/// Set in the token of a request that was deferred. No address has this bit.
const WAS_DEFERRED: u64 = 1 << 63;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Event {
    data: u64,
    iocb: u64,
    result: i64,
    result2: i64,
}

// Each returns a negated errno on failure.
#[link(name = "aio")]
unsafe extern "C" {
    fn io_setup(events: c_int, context: *mut usize) -> c_int;
    fn io_destroy(context: usize) -> c_int;
    fn io_submit(context: usize, count: c_long, list: *mut *mut iocb) -> c_int;
    fn io_getevents(
        context: usize,
        min: c_long,
        max: c_long,
        events: *mut Event,
        timeout: *mut timespec,
    ) -> c_int;
}

struct Context(usize);

impl Context {
    fn new() -> Result<Self, Error> {
        let mut context = 0;
        // SAFETY: the pointer is to a zeroed context, as the call requires.
        match unsafe { io_setup(DEPTH as c_int, &mut context) } {
            0 => Ok(Self(context)),
            error => Err(Error::Os {
                what: "cannot set up libaio".into(),
                cause: io::Error::from_raw_os_error(-error),
                fix: "; raise fs.aio-max-nr, or use bdev_uring_create",
            }),
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let context = self.0;
        // SAFETY: the context is ours and is not used again.
        let destroy = move || _ = unsafe { io_destroy(context) };
        // It takes tens of milliseconds, which would add up to a long pause in an upgrade.
        reactor::blocking::spawn(destroy);
    }
}

/// Contexts that no reactor uses now. Destroying one blocks, so a reactor leaves it here.
type SpareContexts = Arc<Mutex<Vec<Context>>>;

pub type Aio = FileBackend<Libaio>;

pub struct Libaio {
    /// `None` where `io_submit` has nothing to wait for. It is dropped before the contexts.
    deferred: Option<DeferredSubmitter>,
    spares: SpareContexts,
}

pub fn create(options: Options) -> Result<Arc<Bdev>, Error> {
    let (file, spec) = BackingFile::open(options)?;
    let spares = Arc::new(Mutex::new(vec![Context::new()?]));
    let may_block = !file.is_device && file.file_system != FileSystem::Memory;
    let deferred = may_block.then(DeferredSubmitter::new);
    Bdev::new(spec, Aio::new(file, Libaio { deferred, spares }))
}

impl IoEngine for Libaio {
    const PRODUCT_NAME: &str = "AIO disk";

    fn open(&self, offload: &Offload) -> Result<Route, Error> {
        let waker = Waker::new();
        let channel =
            offload.channel(&waker).map_err(|cause| Error::os("cannot open a queue", cause))?;
        let spare = self.spares.lock().unwrap().pop();
        // SAFETY: the structure is integers only, so zeroes are a valid value.
        let mut template: iocb = unsafe { std::mem::zeroed() };
        template.aio_fildes = channel.file().fd.as_raw_fd() as u32;
        template.aio_flags = IOCB_FLAG_RESFD;
        template.aio_resfd = channel.eventfd().as_raw_fd() as u32;
        template.aio_rw_flags = if self.deferred.is_some() { libc::RWF_NOWAIT } else { 0 };
        let submitter = Submitter {
            context: Some(spare.map_or_else(Context::new, Ok)?),
            spares: self.spares.clone(),
            deferred: self.deferred.as_ref().map(DeferredSubmitter::queue),
            template,
            prepared: Vec::with_capacity(DEPTH),
            pointers: Vec::with_capacity(DEPTH),
            events: vec![Event::default(); DEPTH],
        };
        Ok(Route::to(bdev::polled(waker, KernelQueue::new(submitter, channel))))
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

struct Submitter {
    /// `None` only during drop.
    context: Option<Context>,
    spares: SpareContexts,
    deferred: Option<Arc<deferred::Queue>>,
    template: iocb,
    prepared: Vec<iocb>,
    pointers: Vec<*mut iocb>,
    events: Vec<Event>,
}

impl Submitter {
    #[inline]
    fn control_block(&self, io: Io) -> iocb {
        let mut block = self.template;
        block.aio_lio_opcode = match io.op() {
            Op::Read => IOCB_CMD_PREADV,
            Op::Write => IOCB_CMD_PWRITEV,
            _ => IOCB_CMD_FDSYNC,
        };
        if io.op() == Op::Flush {
            // A sync takes no flags, and never waits in `io_submit`.
            block.aio_rw_flags = 0;
        } else {
            block.aio_buf = io.data().as_ptr() as u64;
            block.aio_nbytes = io.data().len() as u64;
            block.aio_offset = io.offset_bytes() as i64;
            block.aio_rw_flags |= if io.durable() { libc::RWF_DSYNC } else { 0 };
        }
        block.aio_data = io.into_token();
        block
    }

    /// Defers a request that failed only because it would have had to wait, or because its file
    /// system lacks `RWF_NOWAIT`. Returns any other failed request.
    #[cold]
    fn defer(&self, context: usize, token: u64, result: i64) -> Option<Io> {
        // SAFETY: the token is from `control_block`, and the kernel has refused or completed it,
        // once.
        let io = unsafe { Io::from_token(token & !WAS_DEFERRED) };
        let would_wait = matches!(-result as i32, libc::EAGAIN | libc::EOPNOTSUPP);
        let is_first_try = token & WAS_DEFERRED == 0 && io.op() != Op::Flush;
        let Some(queue) = self.deferred.as_ref().filter(|_| would_wait && is_first_try) else {
            return Some(io);
        };
        let mut block = self.control_block(io);
        block.aio_rw_flags &= !libc::RWF_NOWAIT;
        block.aio_data |= WAS_DEFERRED;
        // SAFETY: the queue has not taken the block, so the token is still ours.
        (!queue.send(context, block)).then(|| unsafe { Io::from_token(token) })
    }
}

impl KernelInterface for Submitter {
    #[inline]
    fn prepare(&mut self, io: Io) {
        self.prepared.push(self.control_block(io));
    }

    fn drive(&mut self, mut finish: impl FnMut(Io, i64)) -> bool {
        let context = self.context.as_ref().expect("set until drop").0;
        let mut finish = |this: &Self, token: u64, result: i64| {
            if result >= 0 {
                // SAFETY: each token is from `control_block`, and is either refused or completed,
                // once.
                finish(unsafe { Io::from_token(token & !WAS_DEFERRED) }, result);
            } else if let Some(io) = this.defer(context, token, result) {
                finish(io, result);
            }
        };
        self.pointers.clear();
        self.pointers.extend(self.prepared.iter_mut().map(std::ptr::from_mut));
        let mut done = 0;
        while done < self.pointers.len() {
            let rest = &mut self.pointers[done..];
            // SAFETY: the kernel copies the blocks; the buffers and the file outlive the requests.
            let taken = unsafe { io_submit(context, rest.len() as c_long, rest.as_mut_ptr()) };
            if taken <= 0 {
                // The error is about the first block.
                finish(self, self.prepared[done].aio_data, taken.min(-1).into());
            }
            done += taken.max(1) as usize;
        }
        self.prepared.clear();

        let mut no_wait = timespec { tv_sec: 0, tv_nsec: 0 };
        let events = self.events.as_mut_ptr();
        // SAFETY: `events` has room for DEPTH entries.
        let count = unsafe { io_getevents(context, 0, DEPTH as c_long, events, &mut no_wait) };
        for event in &self.events[..count.max(0) as usize] {
            finish(self, event.data, event.result);
        }
        true
    }
}

impl Drop for Submitter {
    fn drop(&mut self) {
        self.spares.lock().unwrap().extend(self.context.take());
    }
}
