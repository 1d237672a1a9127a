//! What differs between virtio-blk and virtio-scsi once a queue runs, behind one type.
//! A request's header and response form its control block, which lies where Linux puts it.

use std::sync::atomic::AtomicU64;

use super::{blk, scsi};
use crate::pattern::{Geometry, Request};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Blk,
    Scsi { target: u8 },
}

/// Where a control block lies, and how it is cut into descriptors. The header comes first in it.
#[derive(Clone, Copy)]
pub struct Framing {
    /// Linux keeps the block inside a larger structure for each tag, of this size in 6.1.
    pub stride_words: usize,
    /// Where the block starts in that structure.
    pub first_word: usize,
    pub control_words: usize,
    pub header_bytes: u32,
    pub response_offset_bytes: u64,
    pub response_bytes: u32,
    /// Whether a read's chain has the response before the data.
    pub response_precedes_read_data: bool,
}

/// The size of a disk, as its target reports it.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub block_bytes: u32,
    pub blocks: u64,
}

impl Protocol {
    pub fn name(self) -> &'static str {
        match self {
            Self::Blk => "blk",
            Self::Scsi { .. } => "scsi",
        }
    }

    /// How many queues come before the request queues.
    pub fn service_queues(self) -> usize {
        match self {
            Self::Blk => 0,
            Self::Scsi { .. } => scsi::SERVICE_QUEUES,
        }
    }

    pub fn framing(self) -> Framing {
        match self {
            Self::Blk => blk::FRAMING,
            Self::Scsi { .. } => scsi::FRAMING,
        }
    }

    /// Writes the header, and a response that reads as failure until the target replaces it.
    #[inline]
    pub fn encode(self, control: &[AtomicU64], request: Request, geometry: &Geometry) {
        match self {
            Self::Blk => blk::encode(control, request, geometry),
            Self::Scsi { target } => scsi::encode(control, target, scsi::cdb(request, geometry)),
        }
    }

    /// The same for a flush of the whole disk.
    #[inline]
    pub fn encode_flush(self, control: &[AtomicU64]) {
        match self {
            Self::Blk => blk::encode_flush(control),
            Self::Scsi { target } => scsi::encode(control, target, scsi::SYNCHRONIZE_CACHE_10),
        }
    }

    #[inline]
    pub fn succeeded(self, control: &[AtomicU64]) -> bool {
        match self {
            Self::Blk => blk::succeeded(control),
            Self::Scsi { .. } => scsi::succeeded(control),
        }
    }

    #[cold]
    pub fn describe_failure(self, control: &[AtomicU64]) -> String {
        match self {
            Self::Blk => blk::describe_failure(control),
            Self::Scsi { .. } => scsi::describe_failure(control),
        }
    }
}
