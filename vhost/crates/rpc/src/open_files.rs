//! The process's limit on open files. The last few that it allows are kept in reserve, so that a
//! daemon whose disks and guests have taken all the others still answers and saves.
//!
//! The reserve is the gap between the soft limit and the hard one. A descriptor from it returns
//! there when it is closed.

use crate::Error;
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Mutex;

const RESERVE: u64 = 32;
/// No new disk is made with fewer than this left, so that some guests can still connect.
const HEADROOM: u64 = 64;

/// Raises the soft limit as far as the reserve allows. If that fails, the old one serves.
pub fn raise_limit() {
    const TABLE: u64 = 16384;
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum.map(|it| it - RESERVE.min(it / 4));
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    // The kernel's table is grown now, because with threads each doubling takes many milliseconds.
    let last = current.unwrap_or(TABLE).min(TABLE) - 1;
    let _ = fcntl_dupfd_cloexec(io::stderr(), last as i32);
}

/// Runs `open` with the reserve available. It must be quick, since other threads can draw on the
/// reserve meanwhile.
pub fn with_reserve<T>(open: impl FnOnce() -> T) -> T {
    static LIFTING: Mutex<()> = Mutex::new(());
    let _lifting = LIFTING.lock().unwrap();
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let result = open();
    let _ = setrlimit(Resource::Nofile, limit);
    result
}

/// Runs `open`, and once more with the reserve if no other descriptor was left.
pub fn or_from_reserve<T>(open: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match open() {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => with_reserve(open),
        result => result,
    }
}

fn advice() -> String {
    format!(
        "penstockd may have only {} files open, and a connected disk takes 20 or more; raise the \
         hard limit (ulimit -Hn, or LimitNOFILE= in its unit) and restart it",
        getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX)
    )
}

/// Fails if too few descriptors are left to add a disk.
pub fn check_headroom() -> Result<(), Error> {
    // The kernel gives out the lowest free number, so all below that one are in use.
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let lowest_free = fcntl_dupfd_cloexec(io::stderr(), 0).map(|it| it.as_raw_fd() as u64);
    match lowest_free {
        Ok(number) if number + HEADROOM <= limit => Ok(()),
        Ok(_) | Err(Errno::MFILE) => Err(Error::new(-Errno::MFILE.raw_os_error(), advice())),
        Err(_) => Ok(()),
    }
}

/// If the error's cause is the limit, names that in place of whatever fix it suggests. The text is
/// searched because many methods have one code for all of their errors.
pub fn explain(error: Error) -> Error {
    let cause = io::Error::from(Errno::MFILE).to_string();
    match error.message.split_once(&cause) {
        Some((what, _)) => Error::new(error.code, format!("{what}{cause}; {}", advice())),
        None => error,
    }
}
