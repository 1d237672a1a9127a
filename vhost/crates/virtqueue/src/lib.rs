//! The device side of a virtqueue, split or packed (virtio 1.2, 2.7 and 2.8).
//!
//! The guest may change its memory at any time. So each index and descriptor is copied once and the
//! copy is checked, every loop has a bound, and nothing outside the guest's regions is touched.
//!
//! A fetch goes downward through these modules: `ring` picks the format, `split` or `packed` finds
//! the heads of the available chains, and `walker` has `simple_chain` or `chain` turn each head
//! into host segments, which go to the caller's [`ChainHandler`].

mod chain;
mod descriptor;
mod dirty_log;
mod inflight;
mod memory;
mod packed;
mod ring;
mod simple_chain;
mod split;
mod walker;

pub use chain::{Chain, MAX_CHAIN};
pub use inflight::Inflight;
pub use memory::{GuestAddr, GuestMemory, Region, UserAddr};
pub use ring::{ChainHandler, Format, Layout, MAX_SIZE, Ring, RingConfig, Used};
pub use simple_chain::SimpleChain;
pub use split::oldest_unanswered;

/// Why a ring cannot be served.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("a ring size of {0} is not a power of two up to {MAX_SIZE}")]
    Size(u32),
    #[error("a packed ring of {size} has no descriptor {index} to start at")]
    Base { index: u16, size: u16 },
    #[error("a chain runs on into descriptors that have not been returned")]
    Overrun,
    #[error("the {part} at {address:#x} is misaligned or outside guest memory")]
    Placement { part: &'static str, address: u64 },
    #[error("the available index went from {from} to {to}, further than the ring is long")]
    AvailIndex { from: u16, to: u16 },
    #[error("descriptor {index} is beyond a table of {size}")]
    DescriptorIndex { index: u16, size: u32 },
    #[error("a chain loops or has more than {MAX_CHAIN} parts")]
    ChainTooLong,
    #[error("{len} bytes at {address:#x} are outside guest memory")]
    Address { address: u64, len: u64 },
    #[error("an indirect table of {0} bytes is not a whole number of descriptors")]
    IndirectLength(u32),
    #[error("an indirect descriptor is nested or has a successor")]
    IndirectUse,
    #[error("a readable descriptor follows a writable one")]
    Order,
    #[error("a request has no room for its {0}")]
    TooShort(&'static str),
    #[error("the {0} is misaligned or too small for the ring")]
    Record(&'static str),
    #[error("its call descriptor is full and blocks")]
    CallBlocks,
    #[error("memory region at {0:#x} overlaps another or wraps around")]
    Overlap(u64),
}
