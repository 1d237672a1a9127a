//! The part of libaio and of linux/aio_abi.h that the libc crate lacks.

use libc::{c_int, c_long, iocb, timespec};

pub const IOCB_CMD_PREAD: u16 = 0;
pub const IOCB_CMD_PWRITE: u16 = 1;
pub const IOCB_CMD_FDSYNC: u16 = 3;
pub const IOCB_CMD_PREADV: u16 = 7;
pub const IOCB_CMD_PWRITEV: u16 = 8;
pub const IOCB_FLAG_RESFD: u32 = 1;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Event {
    pub data: u64,
    iocb: u64,
    pub result: i64,
    result2: i64,
}

// Each returns a negated errno on failure.
#[link(name = "aio")]
unsafe extern "C" {
    pub fn io_setup(events: c_int, context: *mut usize) -> c_int;
    pub fn io_destroy(context: usize) -> c_int;
    pub fn io_submit(context: usize, count: c_long, list: *mut *mut iocb) -> c_int;
    pub fn io_getevents(
        context: usize,
        min: c_long,
        max: c_long,
        events: *mut Event,
        timeout: *mut timespec,
    ) -> c_int;
}
