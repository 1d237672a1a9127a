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
        // SAFETY: only the map itself and a `Ring`, which holds the map, store these segments. A
        // ring lends them to its handler with the lifetime of one call.
        RegionView { start: self.guest.0, host: unsafe { self.mapping.as_segment().detach() } }
    }
}

/// A region's start and host memory, which is all that a translation needs.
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

/// How many equal zones the guest's address space is cut into, for translating without a search.
const ZONES: usize = 32;

#[derive(Debug, Default)]
pub struct GuestMemory {
    /// Sorted and disjoint by guest address.
    regions: Vec<Region>,
    /// For each zone, the region that has most of it. A guest's pages lie on both sides of the PCI
    /// hole and on all its nodes in no order, so a branch on the region would be mispredicted.
    likeliest: [RegionView; ZONES],
    /// The logarithm of a zone's size.
    zone_bits: u32,
}

impl GuestMemory {
    pub fn new(mut regions: Vec<Region>) -> Result<Self, Error> {
        regions.sort_by_key(|region| region.guest);
        let mut free_from = 0;
        for Region { guest, mapping, .. } in &regions {
            let end = guest.0.checked_add(mapping.len_bytes() as u64);
            free_from = end.filter(|_| guest.0 >= free_from).ok_or(Error::Overlap(guest.0))?;
        }
        let zone_bits = u64::BITS - (free_from.saturating_sub(1) / ZONES as u64).leading_zeros();
        let likeliest = std::array::from_fn(|zone| {
            let start = (zone as u64) << zone_bits;
            let end = start.saturating_add(1 << zone_bits);
            let overlap = |view: &RegionView| {
                (view.start + view.host.len() as u64).min(end).saturating_sub(view.start.max(start))
            };
            regions.iter().map(Region::view).max_by_key(overlap).unwrap_or_default()
        });
        Ok(Self { regions, likeliest, zone_bits })
    }

    pub fn regions(&self) -> &[Region] {
        &self.regions
    }

    /// Translates a range that is not empty and lies in the likeliest region for its address, as
    /// nearly all do.
    #[inline(always)]
    pub(crate) fn translate_quickly(&self, address: GuestAddr, len: usize) -> Option<GuestSegment> {
        self.likeliest[(address.0 >> self.zone_bits) as usize % ZONES].get_non_empty(address, len)
    }

    /// Translates a range that is not empty and lies within any one region.
    #[inline(always)]
    pub(crate) fn translate(&self, address: GuestAddr, len: usize) -> Option<GuestSegment> {
        self.translate_quickly(address, len).or_else(|| self.search(address, len))
    }

    #[cold]
    #[inline(never)]
    fn search(&self, address: GuestAddr, len: usize) -> Option<GuestSegment> {
        self.find(address)?.get_non_empty(address, len)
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

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: u64 = 4096;

    fn memory(starts_and_pages: &[(u64, u64)]) -> GuestMemory {
        let region = |&(start, pages)| Region {
            guest: GuestAddr(start),
            user: UserAddr(start),
            mapping: Arc::new(Mapping::sparse((pages * PAGE) as usize).unwrap()),
        };
        GuestMemory::new(starts_and_pages.iter().map(region).collect()).unwrap()
    }

    #[test]
    fn both_sides_of_the_pci_hole_need_no_search() {
        let memory = memory(&[(0, (2 << 30) / PAGE), (4 << 30, (6 << 30) / PAGE)]);
        for address in (0..12 << 30).step_by(1 << 26) {
            let is_memory = address < 2 << 30 || (4 << 30..10 << 30).contains(&address);
            assert_eq!(memory.translate_quickly(GuestAddr(address), 4096).is_some(), is_memory);
        }
    }

    #[test]
    fn regions_that_share_a_zone_translate_to_their_own_memory_and_no_further() {
        let memory = memory(&[(0, 1), (PAGE, 3), (1 << 40, 2), (u64::MAX - PAGE, 1)]);
        for Region { guest, mapping, .. } in memory.regions() {
            let (whole, len) = (mapping.as_segment(), mapping.len_bytes());
            assert_eq!(memory.translate(*guest, len), Some(whole));
            assert_eq!(memory.translate(GuestAddr(guest.0 + 8), 8), whole.get(8, 8));
            assert_eq!(memory.translate(*guest, len + 1), None);
            assert_eq!(memory.translate(*guest, 0), None);
        }
    }
}
