//! A map entry says where one cluster of a volume has its data. That is in at most two clusters of
//! the device, however many snapshots the volume has, so a lookup takes constant time.

use crate::geometry::{Cluster, Mask};

/// Some granules of a device cluster. A granule has the same offset there as in the volume's
/// cluster.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(Rust, packed(4))]
pub(crate) struct Piece {
    pub cluster: Cluster,
    pub mask: Mask,
}

impl Piece {
    pub fn is_none(self) -> bool {
        self.mask == 0
    }

    pub fn without(self, mask: Mask) -> Self {
        match self.mask & !mask {
            0 => Self::default(),
            mask => Self { cluster: self.cluster, mask },
        }
    }
}

/// The two masks never overlap, and there is no base without a top.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Entry {
    /// The only piece that is ever written in place, and only while nothing else refers to it.
    pub top: Piece,
    pub base: Piece,
    /// If set, granules in neither piece read as zeroes, even in a clone of an external bdev.
    pub zeroed: bool,
}

impl Entry {
    pub fn whole(cluster: Cluster, full_mask: Mask) -> Self {
        Self { top: Piece { cluster, mask: full_mask }, ..Self::default() }
    }

    pub fn is_mapped(&self) -> bool {
        !self.top.is_none()
    }

    /// The granules that the store holds.
    pub fn mask(&self) -> Mask {
        self.top.mask | self.base.mask
    }

    pub fn clusters(self) -> impl Iterator<Item = Cluster> {
        [self.top, self.base]
            .into_iter()
            .filter(|piece| !piece.is_none())
            .map(|piece| piece.cluster)
    }

    pub fn has(&self, cluster: Cluster) -> bool {
        self.clusters().any(|own| own == cluster)
    }

    pub fn without(self, mask: Mask) -> Self {
        match (self.top.without(mask), self.base.without(mask)) {
            (top, base) if top.is_none() => Self { top: base, base: top, ..self },
            (top, base) => Self { top, base, ..self },
        }
    }

    /// The entry once these granules are in its top piece.
    pub fn with_top_granules(self, mask: Mask) -> Self {
        let top = Piece { cluster: self.top.cluster, mask: self.top.mask | mask };
        Self { top, base: self.base.without(mask), ..self }
    }

    /// The entry after copy-on-write into a new top cluster. Only the larger old piece can stay as
    /// the base. The smaller one, at most half a cluster, must be copied into the new top.
    pub fn with_new_top(self, cluster: Cluster) -> Self {
        let (small, large) = match self.top.mask.count_ones() <= self.base.mask.count_ones() {
            true => (self.top, self.base),
            false => (self.base, self.top),
        };
        Self { top: Piece { cluster, mask: small.mask }, base: large, ..self }
    }
}
