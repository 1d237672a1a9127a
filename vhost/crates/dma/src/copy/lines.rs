//! Copies one cache line. On x86-64 that is written in assembly, so that the stores stay in the
//! ascending order that the processor's prefetcher follows. Memory sets the pace, so vectors wider
//! than SSE's gain nothing.

pub const LINE_BYTES: usize = 64;

#[cfg(target_arch = "x86_64")]
macro_rules! move_line {
    ($store:literal, $to:expr, $from:expr) => {
        std::arch::asm!(
            "movups {a}, [{from}]",
            "movups {b}, [{from} + 16]",
            "movups {c}, [{from} + 32]",
            "movups {d}, [{from} + 48]",
            concat!($store, " [{to}], {a}"),
            concat!($store, " [{to} + 16], {b}"),
            concat!($store, " [{to} + 32], {c}"),
            concat!($store, " [{to} + 48], {d}"),
            to = in(reg) $to,
            from = in(reg) $from,
            a = out(xmm_reg) _,
            b = out(xmm_reg) _,
            c = out(xmm_reg) _,
            d = out(xmm_reg) _,
            options(nostack, preserves_flags),
        )
    };
}

#[cfg(not(target_arch = "x86_64"))]
macro_rules! move_line {
    ($store:literal, $to:expr, $from:expr) => {
        std::ptr::copy($from, $to, LINE_BYTES)
    };
}

/// # Safety
/// `from` must be readable and `to` writable for [`LINE_BYTES`].
#[inline(always)]
pub unsafe fn copy(to: *mut u8, from: *const u8) {
    // SAFETY: it touches only those bytes.
    unsafe { move_line!("movups", to, from) }
}

/// Like [`copy`], with non-temporal stores. Those go to memory without reading the line first.
///
/// # Safety
/// As for [`copy`]. `to` must also be aligned to a line, and must not be read until
/// [`finish_streaming`] has been called.
#[inline(always)]
pub unsafe fn stream(to: *mut u8, from: *const u8) {
    // SAFETY: it touches only those bytes, and they are aligned.
    unsafe { move_line!("movntps", to, from) }
}

/// Orders this thread's non-temporal stores before its later ones. Without it, another core could
/// see a request complete before it sees the request's data.
#[inline]
pub fn finish_streaming() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
