//! A volume's identity and properties, apart from its map.

use uuid::Uuid;

/// As in SPDK.
pub(crate) const MAX_NAME_BYTES: usize = 63;

/// Identifies a volume. An id is never reused while the store is open.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct VolumeId(pub(crate) u64);

/// The external bdev that a volume is a clone of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct External {
    pub uuid: Uuid,
    /// How many bytes at the start of the volume it backs.
    pub size_bytes: u64,
}

/// What becomes of a volume's data on the device once its clusters are freed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ClearMethod {
    #[default]
    Unmap,
    None,
    WriteZeroes,
}

impl ClearMethod {
    /// In the order of their numbers in the format.
    pub(crate) const ALL: [Self; 3] = [Self::Unmap, Self::None, Self::WriteZeroes];
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Info {
    pub uuid: Uuid,
    pub name: String,
    pub size_clusters: u32,
    /// A thick volume has a cluster reserved for each one that it has not written, and shares none.
    pub thin: bool,
    pub read_only: bool,
    pub snapshot: bool,
    /// The snapshot that it was cloned from. Lookups never follow this, since each map is complete.
    pub parent: Option<VolumeId>,
    pub external: Option<External>,
    pub clear_method: ClearMethod,
}

pub(crate) fn is_valid_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && !name.contains(|c: char| c == '/' || c.is_control())
}
