//! The calls of librados and librbd 16 or later that we use. They are looked up at first use, so a
//! host without Ceph runs all else. Any of them may block, so none is made on a reactor.

use bdev::Error;
use dma::SegmentRef;
use libloading::Library;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::sync::OnceLock;

/// Loading it also loads librados.
const LIBRARY: &str = "librbd.so.1";

pub type Handle = *mut c_void;
type CharPtr = *const c_char;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Watcher {
    pub address: CharPtr,
    pub client: u64,
    pub cookie: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Setting {
    pub name: CharPtr,
    pub value: CharPtr,
    pub source: c_int,
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        fn load() -> Result<Api, libloading::Error> {
            // SAFETY: the types are those of Ceph's headers for this soname, and the library is
            // never unloaded.
            unsafe {
                let library = std::mem::ManuallyDrop::new(Library::new(LIBRARY)?);
                Ok(Api { $($name: *library.get(stringify!($name).as_bytes())?,)* })
            }
        }
    };
}

// A negative result is a negated errno.
functions! {
    rados_create2(*mut Handle, CharPtr, CharPtr, u64) -> c_int;
    rados_conf_read_file(Handle, CharPtr) -> c_int;
    rados_conf_set(Handle, CharPtr, CharPtr) -> c_int;
    rados_connect(Handle) -> c_int;
    rados_shutdown(Handle);
    rados_cluster_fsid(Handle, *mut c_char, usize) -> c_int;
    rados_get_instance_id(Handle) -> u64;
    rados_blocklist_add(Handle, CharPtr, u32) -> c_int;
    rados_ioctx_create(Handle, CharPtr, *mut Handle) -> c_int;
    rados_ioctx_destroy(Handle);
    rados_setxattr(Handle, CharPtr, CharPtr, CharPtr, usize) -> c_int;
    rados_rmxattr(Handle, CharPtr, CharPtr) -> c_int;
    rados_getxattrs(Handle, CharPtr, *mut Handle) -> c_int;
    rados_getxattrs_next(Handle, *mut CharPtr, *mut CharPtr, *mut usize) -> c_int;
    rados_getxattrs_end(Handle);
    rbd_open(Handle, CharPtr, *mut Handle, CharPtr) -> c_int;
    rbd_open_read_only(Handle, CharPtr, *mut Handle, CharPtr) -> c_int;
    rbd_close(Handle) -> c_int;
    rbd_get_id(Handle, *mut c_char, usize) -> c_int;
    rbd_get_size(Handle, *mut u64) -> c_int;
    rbd_get_features(Handle, *mut u64) -> c_int;
    rbd_resize2(Handle, u64, bool, extern "C" fn(u64, u64, Handle) -> c_int, Handle) -> c_int;
    rbd_lock_acquire(Handle, c_int) -> c_int;
    rbd_lock_release(Handle) -> c_int;
    rbd_lock_get_owners(Handle, *mut c_int, *mut *mut c_char, *mut usize) -> c_int;
    rbd_lock_get_owners_cleanup(*mut *mut c_char, usize);
    rbd_watchers_list(Handle, *mut Watcher, *mut usize) -> c_int;
    rbd_watchers_list_cleanup(*mut Watcher, usize);
    rbd_config_image_list(Handle, *mut Setting, *mut c_int) -> c_int;
    rbd_config_image_list_cleanup(*mut Setting, c_int);
    rbd_aio_create_completion(Handle, unsafe extern "C" fn(Handle, Handle), *mut Handle) -> c_int;
    rbd_aio_get_return_value(Handle) -> isize;
    rbd_aio_release(Handle);
    rbd_aio_readv(Handle, *const SegmentRef<'_>, c_int, u64, Handle) -> c_int;
    rbd_aio_writev(Handle, *const SegmentRef<'_>, c_int, u64, Handle) -> c_int;
    rbd_aio_discard(Handle, u64, u64, Handle) -> c_int;
    rbd_aio_write_zeroes(Handle, u64, usize, Handle, c_int, c_int) -> c_int;
}

/// A failure is not remembered, so installing the libraries takes no restart.
pub fn get() -> Result<&'static Api, Error> {
    static API: OnceLock<Api> = OnceLock::new();
    if let Some(api) = API.get() {
        return Ok(api);
    }
    let api = load().map_err(|cause| Error::Os {
        what: "cannot load Ceph's libraries".into(),
        cause: io::Error::other(cause.to_string()),
        fix: "; install librbd1, version 16 or later",
    })?;
    Ok(API.get_or_init(|| api))
}

pub fn check(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::from_raw_os_error(-result)) } else { Ok(()) }
}

/// The error leaves the text out, since it may be a key.
pub fn c_string(text: &str) -> io::Result<CString> {
    CString::new(text).map_err(|_| io::Error::from_raw_os_error(libc::EINVAL))
}

/// # Safety
/// `text` must point to a C string.
pub unsafe fn owned(text: CharPtr) -> String {
    // SAFETY: the caller says so.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
