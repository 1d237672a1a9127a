//! The records of the log. Each is a change to the state, and a checkpoint is simply the records
//! that build the state from nothing.

use super::bytes::{Field, struct_field};
use crate::entry::{Entry, Piece};
use crate::geometry::{Cluster, Index};
use crate::{ClearMethod, External, Info, VolumeId};

// Upper bounds on what each part of the state takes in a checkpoint.
pub const VOLUME_BYTES: u64 = 160;
pub const LEAF_BYTES: u64 = 9;
pub const LINK_BYTES: u64 = 8;
pub const WHOLE_BYTES: u64 = 6;
pub const MIXED_BYTES: u64 = 27;
pub const RESERVED_BYTES: u64 = 8;
/// The length of a [`Record::Set`].
pub const SET_BYTES: usize = 38;

/// Runs of adjacent clusters, each as its first cluster and its length.
pub type Runs = Vec<(Cluster, u32)>;

pub fn runs_of(ascending: impl IntoIterator<Item = Cluster>) -> Runs {
    let mut runs = Runs::new();
    for cluster in ascending {
        match runs.last_mut() {
            Some((first, count)) if *first + *count == cluster => *count += 1,
            _ => runs.push((cluster, 1)),
        }
    }
    runs
}

/// A volume as format version 1 describes it, with no clear method.
#[derive(Debug, Clone)]
pub struct InfoV1(pub Info);

#[derive(Debug, Clone)]
pub enum Record {
    /// Names the store.
    Name(String),
    /// Creates a volume, or replaces all its properties except its map.
    Volume(VolumeId, Info),
    VolumeV1(VolumeId, InfoV1),
    Delete(VolumeId),
    /// Gives the second volume, which has an empty map, the map of the first.
    Share(VolumeId, VolumeId),
    Set(VolumeId, Index, Entry),
    /// In a checkpoint: the next leaf, as its whole and its mixed entries.
    Leaf(Vec<(u16, Cluster)>, Vec<(u16, Entry)>),
    /// In a checkpoint: a volume's leaves, each as its index in the map and its number in the
    /// checkpoint.
    Links(VolumeId, Vec<(u32, u32)>),
    /// These free clusters are allocated on a sparse device, and kept for thick volumes.
    Reserve(Runs),
    Unreserve(Runs),
    /// In a checkpoint: these free clusters are still to be cleared.
    Dirty(ClearMethod, Runs),
    /// All clusters that have been freed so far have been cleared.
    Cleared(),
}

impl Field for ClearMethod {
    fn put(&self, out: &mut Vec<u8>) {
        (*self as u8).put(out);
    }

    fn get(bytes: &mut &[u8]) -> Option<Self> {
        Self::ALL.get(usize::from(u8::get(bytes)?)).copied()
    }
}

impl Field for VolumeId {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
    }

    fn get(bytes: &mut &[u8]) -> Option<Self> {
        u64::get(bytes).map(Self)
    }
}

impl Field for Piece {
    fn put(&self, out: &mut Vec<u8>) {
        (self.cluster, self.mask).put(out);
    }

    fn get(bytes: &mut &[u8]) -> Option<Self> {
        Field::get(bytes).map(|(cluster, mask)| Self { cluster, mask })
    }
}

struct_field!(Entry { top, base, zeroed });
struct_field!(External { uuid, size_bytes });

/// Encodes a volume as the listed fields, which are those of version 1, and its clear method.
macro_rules! info_fields {
    ($($field:ident),*) => {
        struct_field!(Info { $($field,)* clear_method });

        impl Field for InfoV1 {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.0.$field.put(out);)*
            }

            fn get(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self(Info { $($field: Field::get(bytes)?,)* clear_method: ClearMethod::Unmap }))
            }
        }
    };
}

info_fields!(uuid, name, size_clusters, thin, read_only, snapshot, parent, external);

macro_rules! record_kinds {
    ($($tag:literal => $kind:ident($($part:ident),*)),*) => {
        impl Field for Record {
            fn put(&self, out: &mut Vec<u8>) {
                match self {$(
                    Self::$kind($($part),*) => {
                        out.push($tag);
                        $($part.put(out);)*
                    }
                )*}
            }

            fn get(bytes: &mut &[u8]) -> Option<Self> {
                match u8::get(bytes)? {
                    $($tag => {
                        $(let $part = Field::get(bytes)?;)*
                        Some(Self::$kind($($part),*))
                    })*
                    _ => None,
                }
            }
        }
    };
}

record_kinds!(
    1 => Name(name),
    2 => VolumeV1(id, info),
    3 => Delete(id),
    4 => Share(from, to),
    5 => Set(id, index, entry),
    6 => Leaf(whole, mixed),
    7 => Links(id, links),
    8 => Volume(id, info),
    9 => Reserve(runs),
    10 => Unreserve(runs),
    11 => Dirty(method, runs),
    12 => Cleared()
);
