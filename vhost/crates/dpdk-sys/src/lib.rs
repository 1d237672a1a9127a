//! Bindings to the part of DPDK's environment abstraction layer (EAL) that Penstock uses.

use std::ffi::{c_char, c_int, c_uint, c_void};

/// The calling thread's NUMA node, or any other if that has no room.
pub const SOCKET_ID_ANY: c_int = -1;

unsafe extern "C" {
    pub fn rte_eal_init(argc: c_int, argv: *mut *mut c_char) -> c_int;
    pub fn rte_thread_register() -> c_int;
    pub fn rte_zmalloc_socket(
        tag: *const c_char,
        size: usize,
        align: c_uint,
        socket: c_int,
    ) -> *mut c_void;
    pub fn rte_free(ptr: *mut c_void);
}
