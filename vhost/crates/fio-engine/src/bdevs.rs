//! The process's bdevs. The first job makes them and they last until fio exits, so that a later
//! job finds what an earlier one wrote to memory.

use bdev::Bdev;
use control::tool::{Tool, Use};
use reactor::CpuSet;
use std::ffi::{CStr, OsStr, c_char, c_uint};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

/// A job's options for one file. Only the shim makes it, with strings that outlive the call.
#[repr(C)]
pub struct Wish {
    config: *const c_char,
    bdev: *const c_char,
    jobs: c_uint,
    no_huge: bool,
    pub writes: bool,
    force: bool,
}

static OPENED: OnceLock<(PathBuf, Result<Tool, String>)> = OnceLock::new();

pub fn find(wish: &Wish) -> Result<Arc<Bdev>, String> {
    // SAFETY: see `Wish`. The shim has checked that there is a configuration.
    let (config, name) = unsafe { (CStr::from_ptr(wish.config), CStr::from_ptr(wish.bdev)) };
    let config = Path::new(OsStr::from_bytes(config.to_bytes()));
    let (first, tool) = OPENED.get_or_init(|| {
        let tool =
            Tool::open(Some(config), CpuSet::allowed().first(), wish.jobs as usize, wish.no_huge);
        // SAFETY: the library is never unloaded, so the handler is there at exit.
        unsafe { libc::atexit(shut_down) };
        (config.into(), tool.map_err(|error| error.to_string()))
    });
    if first != config {
        let (first, config) = (first.display(), config.display());
        return Err(format!(
            "jobs name both {first} and {config}; give all the same penstock_config"
        ));
    }
    let purpose = match (wish.writes, wish.force) {
        (false, _) => Use::Read,
        (true, false) => Use::Write("add penstock_force=1"),
        (true, true) => Use::Overwrite,
    };
    tool.as_ref()?.bdev(&name.to_string_lossy(), purpose)
}

extern "C" fn shut_down() {
    let Some((_, Ok(tool))) = OPENED.get() else { return };
    // On a thread of its own, because the exiting thread's local storage is gone.
    let closing = std::thread::spawn(|| tool.target.shut_down().map_err(|error| error.to_string()));
    if let Ok(Err(error)) = closing.join() {
        eprintln!("penstock: {error}");
        // SAFETY: both calls are allowed in an exit handler. Nothing else can change the status.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(1)
        }
    }
}
