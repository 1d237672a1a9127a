//! The records of the log. Each is a change to the state, and a checkpoint is simply the records
//! that build the state from nothing.

use super::bytes::{Field, struct_field};
use crate::entry::{Entry, Piece};
use crate::geometry::{Cluster, Index};
use crate::{External, Info, VolumeId};

// Upper bounds on what each part of the state takes in a checkpoint.
pub const VOLUME_BYTES: u64 = 160;
pub const LEAF_BYTES: u64 = 9;
pub const LINK_BYTES: u64 = 8;
pub const WHOLE_BYTES: u64 = 6;
pub const MIXED_BYTES: u64 = 27;

#[derive(Debug, Clone)]
pub enum Record {
    /// Names the store.
    Name(String),
    /// Makes a volume, or replaces all that is known of it but its map.
    Volume(VolumeId, Info),
    Delete(VolumeId),
    /// Gives the second volume, which has an empty map, the map of the first.
    Share(VolumeId, VolumeId),
    Set(VolumeId, Index, Entry),
    /// In a checkpoint: the next leaf, as its whole and its mixed entries.
    Leaf(Vec<(u16, Cluster)>, Vec<(u16, Entry)>),
    /// In a checkpoint: a volume's leaves, each as its place in the map and its number.
    Links(VolumeId, Vec<(u32, u32)>),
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
struct_field!(Info { uuid, name, size_clusters, thin, read_only, snapshot, parent, external });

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
    2 => Volume(id, info),
    3 => Delete(id),
    4 => Share(from, to),
    5 => Set(id, index, entry),
    6 => Leaf(whole, mixed),
    7 => Links(id, links)
);
