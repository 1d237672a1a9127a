//! The process's bdevs. The first job makes them and they last until fio exits, so that a later
//! job finds what an earlier one wrote to memory.

use crate::error::Error;
use bdev::Bdev;
use control::embedded::{self, EmbeddedTarget, Purpose};
use reactor::CpuSet;
use std::ffi::{CStr, OsStr, c_char, c_uint};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

/// A job's options for one file. Only the shim makes it, with strings that outlive the call.
#[repr(C)]
pub struct FileOptions {
    config: *const c_char,
    bdev: *const c_char,
    jobs: c_uint,
    no_huge: bool,
    pub writes: bool,
    force: bool,
}

static OPENED: OnceLock<(PathBuf, Result<EmbeddedTarget, embedded::Error>)> = OnceLock::new();

pub fn find(options: &FileOptions) -> Result<Arc<Bdev>, Error> {
    // SAFETY: see `FileOptions`. The shim has checked that there is a configuration.
    let (config, name) = unsafe { (CStr::from_ptr(options.config), CStr::from_ptr(options.bdev)) };
    let config = Path::new(OsStr::from_bytes(config.to_bytes()));
    let (first, embedded) = OPENED.get_or_init(|| {
        let embedded = EmbeddedTarget::open(
            Some(config),
            CpuSet::allowed().first(),
            options.jobs as usize,
            options.no_huge,
        );
        // SAFETY: the library is never unloaded, so the handler is there at exit.
        unsafe { libc::atexit(shut_down) };
        (config.into(), embedded)
    });
    if first != config {
        return Err(Error::TwoConfigs { first: first.clone(), other: config.into() });
    }
    let purpose = match (options.writes, options.force) {
        (false, _) => Purpose::Read,
        (true, false) => Purpose::Write("add penstock_force=1"),
        (true, true) => Purpose::Overwrite,
    };
    Ok(embedded.as_ref().map_err(Error::Load)?.bdev(&name.to_string_lossy(), purpose)?)
}

extern "C" fn shut_down() {
    let Some((_, Ok(embedded))) = OPENED.get() else { return };
    // It runs on a new thread, because the exiting thread's local storage is gone.
    let closing = std::thread::spawn(|| embedded.target.shut_down());
    if let Ok(Err(error)) = closing.join() {
        eprintln!("penstock: {error}");
        // SAFETY: both calls are allowed in an exit handler. Nothing else can change the status.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(1)
        }
    }
}
