//! Memory that devices read and write. [`Buffer`] and [`Mapping`] own it, [`SegmentRef`] and
//! [`SegmentMut`] borrow ranges of it, and [`iommu`] lets drives reach it.

mod buffer;
mod canary;
mod copy;
pub mod eal;
mod fault;
pub mod iommu;
mod mapping;
mod prefetch;
mod scatter;
mod segment;
pub mod vfio;

pub use buffer::Buffer;
pub use canary::Canary;
pub use copy::CopyBatch;
pub use mapping::Mapping;
pub use prefetch::{prefetch, prefetch_for_write};
pub use scatter::{Scatter, copy_in, copy_out, window};
pub use segment::{ReadOnly, ReadWrite, Segment, SegmentMut, SegmentRef};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "too few hugepages: {needed_mib} MiB are needed and {free_mib} MiB are free; raise \
         vm.nr_hugepages, ask for less, or start with --no-huge"
    )]
    TooFewHugepages { needed_mib: u64, free_mib: u64 },
    #[error("cannot allocate {mib} MiB of memory ({cause}); ask for less")]
    NoMemory { mib: u64, cause: std::io::Error },
    #[error(
        "cannot map {mib} MiB for DMA ({cause}); raise the locked-memory limit, as with \
         LimitMEMLOCK=infinity"
    )]
    Expose { mib: u64, cause: std::io::Error },
    #[error("DPDK's EAL did not start; its own lines above give the cause; try --no-huge")]
    Eal,
}
