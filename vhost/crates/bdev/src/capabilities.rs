//! What a backend states about itself. There is no default for any of it, because a wrong guess
//! about where data lives or who else can write it loses data.

use crate::Bdev;
use std::sync::Arc;

/// Where a bdev's data lives. It decides what a restart and an upgrade do with the bdev.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DataLocation {
    /// In this process's memory. A restart loses the data, and an upgrade copies it.
    Memory,
    /// Writes are discarded, so there is nothing to keep.
    Nowhere,
    /// On storage that outlives the process. An upgrade closes the bdev and opens it again.
    Persistent,
    /// On its [bases](crate::Backend::bases). An upgrade makes the bdev again on top of them.
    Bases,
}

/// How a request's data reaches the device, from the least demanding way to the most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum DataPath {
    /// Any memory is used in place.
    ZeroCopy,
    /// Any memory is used in place, and [exposed](dma::Mapping::expose) memory is faster.
    FasterIfExposed,
    /// Exposed memory is used in place, and other memory goes through a bounce buffer.
    CopiedUnlessExposed,
    /// All data is copied, as over a network.
    Copied,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capabilities {
    pub location: DataLocation,
    pub data_path: DataPath,
    /// Whether another target may write to the data too.
    pub is_shared: bool,
    /// The unit in which an unmap gives space back. 0 stands for one block.
    pub unmap_granularity_bytes: u32,
}

impl Capabilities {
    /// Those of a bdev that keeps its data on `bases`: in each respect, the weakest of theirs.
    pub fn inherited(bases: &[Arc<Bdev>]) -> Self {
        let strongest = Self {
            location: DataLocation::Bases,
            data_path: DataPath::ZeroCopy,
            is_shared: false,
            unmap_granularity_bytes: 0,
        };
        bases.iter().map(|base| base.capabilities()).fold(strongest, |all, base| Self {
            location: DataLocation::Bases,
            data_path: all.data_path.max(base.data_path),
            is_shared: all.is_shared || base.is_shared,
            unmap_granularity_bytes: all.unmap_granularity_bytes.max(base.unmap_granularity_bytes),
        })
    }

    /// Whether it pays to [expose](dma::Mapping::expose) the memory that requests use.
    pub fn wants_exposed_memory(&self) -> bool {
        matches!(self.data_path, DataPath::FasterIfExposed | DataPath::CopiedUnlessExposed)
    }

    /// Whether requests' data is copied on its way, for memory that is exposed or is not.
    pub fn copies_data(&self, is_exposed: bool) -> bool {
        match self.data_path {
            DataPath::ZeroCopy | DataPath::FasterIfExposed => false,
            DataPath::CopiedUnlessExposed => !is_exposed,
            DataPath::Copied => true,
        }
    }
}
