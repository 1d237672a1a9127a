//! One reactor's io_uring for one file, and a second, polled one if `iopoll` is set. Only that
//! reactor submits to them and reaps them.

use super::Tuning;
use super::registered::Buffers;
use crate::file::{BackingFile, FileError};
use crate::kernel::{DEPTH, KernelInterface};
use crate::offload::OffloadChannel;
use bdev::{Error, Io, Op};
use dma::iommu::{self, Listener};
use io_uring::squeue::Flags;
use io_uring::{IoUring, opcode, types};
use reactor::{Waker, Watch};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

/// How long the kernel's submission thread polls without work before it sleeps.
const SQPOLL_IDLE_MS: u32 = 10;

fn failed(what: &'static str, fix: &'static str) -> impl Fn(io::Error) -> Error {
    move |cause| Error::Os { what: what.into(), cause, fix }
}

pub fn setup_error(cause: io::Error) -> Error {
    let fix = "; allow io_uring and raise the locked-memory limit, or use bdev_aio_create";
    failed("cannot set up io_uring", fix)(cause)
}

fn new_ring(tuning: Tuning) -> Result<IoUring, Error> {
    let mut builder = IoUring::builder();
    if tuning.iopoll {
        builder.setup_iopoll();
    }
    if !tuning.sqpoll {
        // Completions then wait for the reactor's next system call and do not interrupt it. It
        // makes one at least every few microseconds. Kernels before 5.19 lack the flag.
        let cooperative = builder.clone().setup_coop_taskrun().build(DEPTH as u32);
        return cooperative.or_else(|_| builder.build(DEPTH as u32)).map_err(setup_error);
    }
    // The kernel's thread may complete a batch before it gives the batch's entries back.
    let ring = builder.setup_sqpoll(SQPOLL_IDLE_MS).build(2 * DEPTH as u32).and_then(|ring| {
        let is_recent = ring.params().is_feature_sqpoll_nonfixed();
        if is_recent { Ok(ring) } else { Err(io::ErrorKind::Unsupported.into()) }
    });
    let fix = "; it needs Linux 5.11 and room for another thread, or leave sqpoll out";
    ring.map_err(failed("sqpoll: cannot start the kernel's thread", fix))
}

pub struct Ring {
    ring: IoUring,
    /// The file, or its index among the registered files if `flags` say so.
    fd: types::Fd,
    flags: Flags,
    buffers: Option<Buffers>,
    in_kernel: usize,
}

impl Ring {
    pub fn new(file: &BackingFile, tuning: Tuning) -> Result<Self, Error> {
        let (ring, mut fd, mut flags) = (new_ring(tuning)?, file.fd.as_raw_fd(), Flags::empty());
        if tuning.registered_files {
            let fix = "; leave registered_files out";
            let registered = ring.submitter().register_files(&[fd]);
            registered.map_err(failed("registered_files: the kernel refuses the file", fix))?;
            (fd, flags) = (0, Flags::FIXED_FILE);
        }
        let buffers = tuning.registered_buffers.then(|| Buffers::new(&ring)).transpose()?;
        Ok(Self { ring, fd: types::Fd(fd), flags, buffers, in_kernel: 0 })
    }

    /// Checks that the file takes polled I/O, which only a request can show, by reading its first
    /// block.
    pub fn probe(mut self, file: &BackingFile, block_bytes: u32) -> Result<(), Error> {
        if !self.ring.params().is_setup_iopoll() {
            return Ok(());
        }
        let mut block = dma::Buffer::zeroed(block_bytes as usize)?;
        let read = opcode::Read::new(self.fd, block.as_mut_ptr(), block_bytes).build();
        // SAFETY: the buffer is kept until the read has ended, and is leaked if we cannot wait for
        // that.
        unsafe { self.ring.submission().push(&read.flags(self.flags)) }.expect("the ring is empty");
        let result = loop {
            match self.ring.submit_and_wait(1) {
                Err(cause) if cause.kind() != io::ErrorKind::Interrupted => {
                    std::mem::forget(block);
                    return Err(setup_error(cause));
                }
                _ => {}
            }
            if let Some(entry) = self.ring.completion().next() {
                break entry.result();
            }
        };
        if result != -libc::EOPNOTSUPP {
            return Ok(());
        }
        Err(FileError::NoPolledIo(file.filename.clone()).into())
    }

    #[inline]
    fn prepare(&mut self, io: Io) {
        let (fd, offset, segments) = (self.fd, io.offset_bytes(), io.data());
        let flags = if io.durable() { libc::RWF_DSYNC } else { 0 };
        let entry = match (io.op(), segments) {
            (Op::Flush, _) => opcode::Fsync::new(fd).flags(types::FsyncFlags::DATASYNC).build(),
            (op, &[only]) => {
                // One descriptor's length fits in 32 bits.
                let (data, len) = (only.as_ptr(), only.len() as u32);
                let slot = self.buffers.as_mut().and_then(|buffers| buffers.slot(&self.ring, only));
                match (op, slot) {
                    (Op::Read, None) => opcode::Read::new(fd, data, len).offset(offset).build(),
                    (Op::Read, Some(slot)) => {
                        opcode::ReadFixed::new(fd, data, len, slot).offset(offset).build()
                    }
                    (_, None) => {
                        opcode::Write::new(fd, data, len).offset(offset).rw_flags(flags).build()
                    }
                    (_, Some(slot)) => opcode::WriteFixed::new(fd, data, len, slot)
                        .offset(offset)
                        .rw_flags(flags)
                        .build(),
                }
            }
            (op, _) => {
                let (list, count) = (segments.as_ptr().cast(), segments.len() as u32);
                match op {
                    Op::Read => opcode::Readv::new(fd, list, count).offset(offset).build(),
                    _ => {
                        opcode::Writev::new(fd, list, count).offset(offset).rw_flags(flags).build()
                    }
                }
            }
        };
        let entry = entry.flags(self.flags).user_data(io.into_token());
        // SAFETY: the buffers, their list and the file all outlive the request.
        unsafe { self.ring.submission().push(&entry) }.expect("the ring holds DEPTH entries");
        self.in_kernel += 1;
    }

    /// Returns whether the poller may sleep: every request that is left will signal its completion.
    #[inline]
    fn drive(&mut self, finish: &mut impl FnMut(Io, i64)) -> bool {
        // Nothing completes on a polled ring unless it is entered.
        let is_polled = self.ring.params().is_setup_iopoll();
        if !self.ring.submission().is_empty() || is_polled && self.in_kernel > 0 {
            // Entries that the kernel refuses for lack of memory stay queued for the next poll.
            let _ = self.ring.submit();
        }
        for entry in self.ring.completion() {
            self.in_kernel -= 1;
            // SAFETY: the token is from `prepare`, and the kernel completes each entry once.
            finish(unsafe { Io::from_token(entry.user_data()) }, entry.result().into());
        }
        self.in_kernel == 0 || !is_polled && self.ring.submission().is_empty()
    }
}

impl Drop for Ring {
    /// The kernel tears a closed ring down later, and the file would stay locked until then.
    fn drop(&mut self) {
        if !self.flags.is_empty() {
            let _ = self.ring.submitter().unregister_files();
        }
    }
}

pub struct Rings {
    _watch: Watch<OwnedFd>,
    /// Wakes an idle ring, so that it unregisters the memory of a guest that has left.
    _listener: Option<Arc<Listener>>,
    /// The ring that uses interrupts. Beside a polled ring it takes only flushes and durable
    /// writes.
    ordinary: Ring,
    polled: Option<Ring>,
}

impl Rings {
    pub fn new(channel: &OffloadChannel, tuning: Tuning, waker: &Waker) -> Result<Self, Error> {
        let polled = tuning.iopoll.then(|| Ring::new(channel.file(), tuning)).transpose()?;
        let ordinary =
            Ring::new(channel.file(), if tuning.iopoll { Tuning::default() } else { tuning })?;
        // SAFETY: the ring keeps its descriptor open while it is duplicated.
        let ring_fd = unsafe { BorrowedFd::borrow_raw(ordinary.ring.as_raw_fd()) };
        let _watch = ring_fd.try_clone_to_owned().and_then(|fd| waker.watch(fd));
        let mut _listener = None;
        if tuning.registered_buffers {
            let signal = channel.eventfd().try_clone_to_owned().map_err(setup_error)?;
            let listener: Arc<Listener> = Arc::new(move || _ = reactor::signal(&signal));
            iommu::on_withdrawal(_listener.insert(listener));
        }
        Ok(Self {
            _watch: _watch.map_err(setup_error)?.checked_frequently(),
            _listener,
            ordinary,
            polled,
        })
    }
}

impl KernelInterface for Rings {
    #[inline]
    fn begin(&mut self) {
        let Ring { ring, buffers, .. } = self.polled.as_mut().unwrap_or(&mut self.ordinary);
        if let Some(buffers) = buffers {
            buffers.refresh(ring);
        }
    }

    #[inline]
    fn prepare(&mut self, io: Io) {
        let polled = self.polled.as_mut().filter(|_| io.op() != Op::Flush && !io.durable());
        polled.unwrap_or(&mut self.ordinary).prepare(io);
    }

    #[inline]
    fn drive(&mut self, mut finish: impl FnMut(Io, i64)) -> bool {
        self.ordinary.drive(&mut finish)
            & self.polled.as_mut().is_none_or(|it| it.drive(&mut finish))
    }
}
