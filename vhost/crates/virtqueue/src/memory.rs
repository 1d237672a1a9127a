//! A guest's memory map, which translates guest addresses into host segments. A map is immutable: a
//! change replaces it, and a region stays mapped while any map that contains it is in use.

use crate::Error;
use dma::{Mapping, SegmentMut};
use std::sync::Arc;

/// Guest memory that stays mapped for as long as its [`GuestMemory`] exists. The lifetime is not
/// really `'static`, so this type must never leave the crate.
pub(crate) type GuestSegment = SegmentMut<'static>;

/// A guest-physical address, as descriptors hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct GuestAddr(pub u64);

/// A virtual address in the front end's process. vhost-user gives the addresses of rings this way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct UserAddr(pub u64);

#[derive(Debug, Clone)]
pub struct Region {
    pub guest: GuestAddr,
    pub user: UserAddr,
    pub mapping: Arc<Mapping>,
}

impl Region {
    fn view(&self) -> RegionView {
        // SAFETY: only a `Ring` stores these segments, and it holds the map that keeps them mapped.
        // It lends them to its handler with the lifetime of one call.
        RegionView { start: self.guest.0, host: unsafe { self.mapping.as_segment().detach() } }
    }
}

/// A region's start and host memory, small enough to keep in registers while translating.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct RegionView {
    start: u64,
    host: GuestSegment,
}

impl RegionView {
    #[inline]
    pub fn get(self, address: GuestAddr, len: usize) -> Option<GuestSegment> {
        self.host.get(address.0.wrapping_sub(self.start) as usize, len)
    }

    /// Like `get`, but also refuses an empty range.
    #[inline(always)]
    pub fn get_non_empty(self, address: GuestAddr, len: usize) -> Option<GuestSegment> {
        self.host.get_non_empty(address.0.wrapping_sub(self.start) as usize, len)
    }

    /// The start of the range, as far as it lies in this region. `address` must be in the region.
    pub fn prefix(self, address: GuestAddr, len: usize) -> GuestSegment {
        let (_, rest) = self.host.split_at((address.0 - self.start) as usize);
        rest.split_at(len.min(rest.len())).0
    }
}

#[derive(Debug, Default)]
pub struct GuestMemory {
    /// Sorted and disjoint by guest address.
    regions: Vec<Region>,
}

impl GuestMemory {
    pub fn new(mut regions: Vec<Region>) -> Result<Self, Error> {
        regions.sort_by_key(|region| region.guest);
        let mut free_from = 0;
        for Region { guest, mapping, .. } in &regions {
            let end = guest.0.checked_add(mapping.len_bytes() as u64);
            free_from = end.filter(|_| guest.0 >= free_from).ok_or(Error::Overlap(guest.0))?;
        }
        Ok(Self { regions })
    }

    pub fn regions(&self) -> &[Region] {
        &self.regions
    }

    pub(crate) fn largest(&self) -> RegionView {
        let views = self.regions.iter().map(Region::view);
        views.max_by_key(|view| view.host.len()).unwrap_or_default()
    }

    /// The region that contains `address`.
    pub(crate) fn find(&self, address: GuestAddr) -> Option<RegionView> {
        let after = self.regions.partition_point(|region| region.guest <= address);
        let view = self.regions.get(after.checked_sub(1)?)?.view();
        view.get(address, 1).map(|_| view)
    }

    /// The guest address of a segment that lies within one region.
    pub(crate) fn guest_address(&self, host: SegmentMut<'_>) -> Option<GuestAddr> {
        self.regions.iter().find_map(|region| {
            let offset = host.as_ptr().addr().wrapping_sub(region.mapping.as_ptr().addr());
            region
                .view()
                .host
                .get(offset, host.len().max(1))
                .map(|_| GuestAddr(region.guest.0 + offset as u64))
        })
    }

    /// Finds a part of a ring by the front end's address. It must be aligned and lie within one
    /// region.
    pub(crate) fn locate(
        &self,
        part: &'static str,
        address: UserAddr,
        len: usize,
        align: usize,
    ) -> Result<GuestSegment, Error> {
        let found = self.regions.iter().find_map(|region| {
            region.view().host.get(address.0.checked_sub(region.user.0)? as usize, len)
        });
        found
            .filter(|segment| segment.as_ptr().addr().is_multiple_of(align))
            .ok_or(Error::Placement { part, address: address.0 })
    }
}
