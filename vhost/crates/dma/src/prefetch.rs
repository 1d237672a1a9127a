//! Cache prefetch hints, for memory that a guest has just written on another core.

/// Starts loading a cache line. Any address is allowed.
#[inline]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has SSE.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Starts taking a cache line from the core that has it. Any address is allowed.
#[inline]
pub fn prefetch_for_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it is a hint that never faults, and a processor that lacks it does nothing.
    unsafe {
        std::arch::asm!(
            "prefetchw [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags)
        );
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
