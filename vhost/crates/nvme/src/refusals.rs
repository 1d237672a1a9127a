//! The optional features that a drive lists and has then refused. Each queue pair finds that out
//! for itself, and does without the feature from then on.

use nvme_spec::Status;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[derive(Clone, Copy)]
pub(crate) enum Feature {
    WriteZeroes,
    Deallocate,
    Sgl,
}

/// In the order of [`Feature`].
const WORKAROUNDS: [&str; 3] = [
    "writes zeroes as data, since Write Zeroes was refused",
    "drops discards, since deallocation was refused",
    "uses no SGLs, since one was refused",
];

/// Whether a status says that the drive does not understand a command, its flags or its SGL.
pub(crate) fn is_refusal(status: Status) -> bool {
    const INVALID_OPCODE_OR_FIELD: [u16; 2] = [0x01, 0x02];
    const INVALID_SGL: [u16; 6] = [0x0d, 0x0e, 0x0f, 0x11, 0x16, 0x1e];
    INVALID_OPCODE_OR_FIELD.contains(&status.code()) || INVALID_SGL.contains(&status.code())
}

#[derive(Default)]
pub(crate) struct Refusals([AtomicBool; 3]);

impl Refusals {
    pub fn record(&self, feature: Feature, serial: &str) {
        if !self.0[feature as usize].swap(true, Relaxed) {
            tracing::warn!("drive {serial}: the driver {}", WORKAROUNDS[feature as usize]);
        }
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.0[feature as usize].load(Relaxed)
    }

    pub fn workarounds(&self) -> impl Iterator<Item = &'static str> {
        self.0.iter().zip(WORKAROUNDS).filter_map(|(it, text)| it.load(Relaxed).then_some(text))
    }
}
