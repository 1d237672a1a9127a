//! The declarations of shim.c.

use crate::{Limits, Sge, WorkCompletion, WorkRequest};
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io;
use std::ptr::NonNull;

pub const BATCH: usize = 32;

/// One of rdma-core's objects. Its owner's type says which.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Handle(NonNull<c_void>);

// SAFETY: rdma-core's objects may be used from any thread, and lock what they share.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

pub fn check_handle(handle: Option<Handle>) -> io::Result<Handle> {
    handle.ok_or_else(io::Error::last_os_error)
}

#[inline]
pub fn check_status(result: c_int) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))
}

#[repr(C)]
pub struct Event {
    pub id: Option<Handle>,
    pub listener: Option<Handle>,
    pub kind: u32,
    pub status: i32,
    pub reads: u8,
    pub private_bytes: u8,
    pub private: [u8; 255],
}

#[repr(C)]
#[derive(Default)]
pub struct Address {
    pub is_v6: bool,
    pub ip: [u8; 16],
    pub port: u16,
    pub scope: u32,
}

#[rustfmt::skip]
unsafe extern "C" {
    pub fn shim_rdma_load() -> *const c_char;
    pub fn shim_rdma_device_count() -> c_int;

    pub fn shim_rdma_events_new(fd: &mut c_int) -> Option<Handle>;
    pub fn shim_rdma_events_free(events: Handle);
    pub fn shim_rdma_events_next(events: Handle, to: &mut Event) -> c_int;
    pub fn shim_rdma_id_new(events: Handle) -> Option<Handle>;
    pub fn shim_rdma_id_free(id: Handle);
    pub fn shim_rdma_address(id: Handle, of_peer: c_int, to: &mut Address);
    pub fn shim_rdma_listen(id: Handle, address: &Address, backlog: c_int) -> c_int;
    pub fn shim_rdma_resolve_address(id: Handle, source: Option<&Address>, address: &Address,
        timeout_ms: c_int) -> c_int;
    pub fn shim_rdma_resolve_route(id: Handle, timeout_ms: c_int) -> c_int;
    pub fn shim_rdma_join(id: Handle, accept: c_int, private: *const u8, private_bytes: u8,
        reads_in: u8, reads_out: u8) -> c_int;
    pub fn shim_rdma_reject(id: Handle, private: *const u8, private_bytes: u8) -> c_int;
    pub fn shim_rdma_disconnect(id: Handle);

    pub fn shim_rdma_device(id: Handle) -> Option<Handle>;
    pub fn shim_rdma_limits(device: Handle, to: &mut Limits) -> c_int;
    pub fn shim_rdma_domain_new(device: Handle) -> Option<Handle>;
    pub fn shim_rdma_domain_free(domain: Handle);
    pub fn shim_rdma_region_new(domain: Handle, base: *mut u8, bytes: usize, for_peer: c_int,
        local_key: &mut u32, remote_key: &mut u32) -> Option<Handle>;
    pub fn shim_rdma_region_free(region: Handle);

    pub fn shim_rdma_cq_new(device: Handle, entries: c_int, vector: c_uint, fd: &mut c_int)
        -> Option<Handle>;
    pub fn shim_rdma_cq_free(cq: Handle);
    pub fn shim_rdma_cq_arm(cq: Handle) -> c_int;
    pub fn shim_rdma_cq_poll(cq: Handle, to: &mut [WorkCompletion; BATCH]) -> c_int;
    pub fn shim_rdma_status_text(status: u32) -> *const c_char;

    pub fn shim_rdma_srq_new(domain: Handle, entries: u32) -> Option<Handle>;
    pub fn shim_rdma_srq_free(srq: Handle);
    pub fn shim_rdma_qp_new(id: Handle, domain: Handle, cq: Handle, srq: Option<Handle>,
        sends: u32, receives: u32, number: &mut u32) -> c_int;
    pub fn shim_rdma_qp_free(id: Handle);
    pub fn shim_rdma_receive(srq: Option<Handle>, id: Option<Handle>, tag: u64, to: Sge) -> c_int;
    pub fn shim_rdma_post(id: Handle, from: *mut WorkRequest, count: usize, posted: &mut usize) -> c_int;
}
