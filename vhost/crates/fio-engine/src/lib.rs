//! An external engine for fio. `shim.c` speaks to fio and calls the functions here; `bdevs` holds
//! what all jobs share, and `job` what one thread owns.
//!
//! A function that fails has printed the cause.

mod bdevs;
mod error;
mod job;

use bdev::{Command, Op};
use dma::SegmentMut;
use job::Job;
use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::fmt::Display;
use std::ptr::null_mut;
use std::time::Duration;

unsafe extern "C" {
    safe fn penstock_shim_engine() -> *mut c_void;
    fn log_err(format: *const c_char, ...) -> isize;
}

#[repr(C)]
#[expect(dead_code, reason = "the shim makes the values")]
enum FioOp {
    Read,
    Write,
    DurableWrite,
    Trim,
    Sync,
}

#[repr(C)]
struct Geometry {
    size_bytes: u64,
    block_bytes: u64,
}

/// Prints an error through fio, which sends it to the client if it is a server.
fn reported<T>(result: Result<T, impl Display>) -> Option<T> {
    let print = |error: &dyn Display| {
        let text = CString::new(error.to_string().replace('\0', "")).expect("no NUL is left");
        // SAFETY: the format takes one string.
        unsafe { log_err(c"penstock: %s\n".as_ptr(), text.as_ptr()) };
    };
    result.map_err(|error| print(&error)).ok()
}

/// What fio looks for in the library.
#[unsafe(no_mangle)]
extern "C" fn get_ioengine(engine: &mut *mut c_void) {
    *engine = penstock_shim_engine();
}

#[unsafe(no_mangle)]
extern "C" fn penstock_measure(
    options: &bdevs::FileOptions,
    geometry: &mut std::mem::MaybeUninit<Geometry>,
) -> bool {
    let Some(bdev) = reported(bdevs::find(options)) else { return false };
    geometry
        .write(Geometry { size_bytes: bdev.size_bytes(), block_bytes: bdev.block_bytes().into() });
    true
}

/// The job must be used and freed on the calling thread.
#[unsafe(no_mangle)]
extern "C" fn penstock_job_new(depth: c_uint) -> Option<Box<Job>> {
    reported(Job::new(depth)).map(Box::new)
}

#[unsafe(no_mangle)]
extern "C" fn penstock_job_free(_job: Box<Job>) {}

/// Returns the file's number in the job, or -1.
#[unsafe(no_mangle)]
extern "C" fn penstock_job_open(job: &mut Job, options: &bdevs::FileOptions) -> c_int {
    let opened = bdevs::find(options).and_then(|bdev| job.open(bdev, !options.writes));
    reported(opened).map_or(-1, |number| number as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn penstock_job_allocate(job: &mut Job, len_bytes: usize) -> *mut u8 {
    reported(job.allocate(len_bytes)).unwrap_or(null_mut())
}

/// # Safety
/// The data of a read or write must stay valid until its event.
#[unsafe(no_mangle)]
unsafe extern "C" fn penstock_job_queue(
    job: &mut Job,
    file: c_uint,
    op: FioOp,
    offset_bytes: u64,
    data: *mut u8,
    len_bytes: u64,
    io_u: *mut c_void,
) {
    let ranged = |op| Command::new(op, offset_bytes, len_bytes);
    let command = match op {
        FioOp::Read => ranged(Op::Read),
        FioOp::Write => ranged(Op::Write),
        FioOp::DurableWrite => Command { durable: true, ..ranged(Op::Write) },
        FioOp::Trim => ranged(Op::Unmap),
        FioOp::Sync => Command::FLUSH,
    };
    // SAFETY: the caller keeps it valid, and other commands do not use it.
    unsafe { job.queue(file as usize, command, SegmentMut::new(data, len_bytes as usize), io_u) };
}

#[unsafe(no_mangle)]
extern "C" fn penstock_job_wait(
    job: &mut Job,
    min: c_uint,
    max: c_uint,
    timeout: Option<&libc::timespec>,
) -> c_uint {
    let timeout = timeout.map(|time| Duration::new(time.tv_sec as u64, time.tv_nsec as u32));
    job.wait(min as usize, max as usize, timeout) as c_uint
}

#[unsafe(no_mangle)]
extern "C" fn penstock_job_event(
    job: &Job,
    number: c_uint,
    error: &mut std::mem::MaybeUninit<c_int>,
) -> *mut c_void {
    let (io_u, errno) = job.event(number as usize);
    error.write(errno);
    io_u
}
