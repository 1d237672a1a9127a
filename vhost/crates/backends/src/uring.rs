//! A bdev on a file or block device, through io_uring.

use crate::file::{Disk, Options};
use crate::kernel::{DEPTH, Interface, KernelQueue};
use crate::slow_lane::SlowLane;
use bdev::{Backend, Bdev, Error, Io, Op, Route};
use io_uring::{IoUring, opcode, types};
use reactor::{Waker, Watch};
use serde_json::{Value, json};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

pub struct Uring(SlowLane);

pub fn create(options: Options) -> Result<Arc<Bdev>, Error> {
    // Found out now, and not when a guest starts.
    new_ring().map_err(setup_error)?;
    let (disk, spec) = Disk::open(options)?;
    Bdev::new(spec, Uring(SlowLane::start(disk)?))
}

fn new_ring() -> io::Result<IoUring> {
    // Completions then wait for the reactor's next system call and do not interrupt it. It makes
    // one at least every few microseconds. Kernels before 5.19 lack the flag.
    let cooperative = IoUring::builder().setup_coop_taskrun().build(DEPTH as u32);
    cooperative.or_else(|_| IoUring::new(DEPTH as u32))
}

fn setup_error(cause: io::Error) -> Error {
    let fix = "; allow io_uring and raise the locked-memory limit, or use bdev_aio_create";
    Error::Os { what: "cannot set up io_uring".into(), cause, fix }
}

impl Backend for Uring {
    fn product_name(&self) -> &'static str {
        "URING bdev"
    }

    fn open(&self) -> Result<Route, Error> {
        let open = || {
            let (waker, ring) = (Waker::new(), new_ring()?);
            // SAFETY: the ring keeps its descriptor open while it is duplicated.
            let ring_fd = unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) };
            let _watch = waker.watch(ring_fd.try_clone_to_owned()?)?;
            let port = self.0.port(&waker)?;
            let fd = types::Fd(port.disk().file.as_raw_fd());
            Ok(bdev::polled(waker, KernelQueue::new(Ring { _watch, ring, fd }, port)))
        };
        open().map(Route::to).map_err(setup_error)
    }

    fn zeroes_are_cheap(&self) -> bool {
        self.0.disk().zeroes_are_cheap()
    }

    fn may_have_data(&self, offset_bytes: u64, len_bytes: u64) -> bool {
        self.0.disk().may_have_data(offset_bytes, len_bytes)
    }

    fn check_reopening(&self, bdev: &Bdev) -> Result<(), Error> {
        self.0.disk().check_reopening(bdev.read_only())
    }

    fn measure(&self) -> Option<io::Result<u64>> {
        Some(self.0.disk().size_bytes())
    }

    fn config(&self, bdev: &Bdev) -> Option<(&'static str, Value)> {
        let mut params = self.0.disk().config(bdev);
        // SPDK has no such parameter, so it appears only when it matters.
        if bdev.read_only() {
            params["readonly"] = true.into();
        }
        Some(("bdev_uring_create", params))
    }

    fn describe(&self, _bdev: &Bdev) -> Value {
        json!({"uring": {"filename": self.0.disk().filename}})
    }
}

struct Ring {
    _watch: Watch<OwnedFd>,
    ring: IoUring,
    fd: types::Fd,
}

impl Interface for Ring {
    #[inline]
    fn prepare(&mut self, io: Io) {
        let (fd, offset, segments) = (self.fd, io.offset_bytes(), io.segments());
        let (list, count) = (segments.as_ptr().cast(), segments.len() as u32);
        let flags = if io.durable() { libc::RWF_DSYNC } else { 0 };
        // One descriptor's length fits in 32 bits.
        let entry = match (io.op(), segments) {
            (Op::Read, [only]) => {
                opcode::Read::new(fd, only.as_ptr(), only.len() as u32).offset(offset).build()
            }
            (Op::Write, [only]) => opcode::Write::new(fd, only.as_ptr(), only.len() as u32)
                .offset(offset)
                .rw_flags(flags)
                .build(),
            (Op::Read, _) => opcode::Readv::new(fd, list, count).offset(offset).build(),
            (Op::Write, _) => {
                opcode::Writev::new(fd, list, count).offset(offset).rw_flags(flags).build()
            }
            _ => opcode::Fsync::new(fd).flags(types::FsyncFlags::DATASYNC).build(),
        };
        // SAFETY: the buffers, their list and the file all outlive the request.
        let pushed = unsafe { self.ring.submission().push(&entry.user_data(io.into_token())) };
        pushed.expect("the ring holds DEPTH entries");
    }

    #[inline]
    fn drive(&mut self, mut finish: impl FnMut(Io, i64)) -> bool {
        if !self.ring.submission().is_empty() {
            // What the kernel does not take for want of memory stays queued for the next poll.
            let _ = self.ring.submit();
        }
        for entry in self.ring.completion() {
            // SAFETY: the token is from `prepare`, and the kernel completes each entry once.
            finish(unsafe { Io::from_token(entry.user_data()) }, entry.result().into());
        }
        self.ring.submission().is_empty()
    }
}
