//! A guest's memory map. It never changes: a new map replaces it, and a region stays mapped for
//! as long as any map that has it is in use.

use crate::Error;
use dma::{Mapping, Segment};
use std::sync::Arc;

/// A guest-physical address, as descriptors hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct GuestAddr(pub u64);

/// An address in the front end's own process, by which it names the rings.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct UserAddr(pub u64);

#[derive(Debug, Clone)]
pub struct Region {
    pub guest: GuestAddr,
    pub user: UserAddr,
    pub mapping: Arc<Mapping>,
}

impl Region {
    fn window(&self) -> Window {
        // SAFETY: segments leave this crate only through a `Ring`, which holds the map, and whose
        // constructor makes its caller keep it for as long as they are used.
        Window { start: self.guest.0, host: unsafe { self.mapping.segment() } }
    }
}

/// One region, in the form that the I/O path translates by.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Window {
    start: u64,
    host: Segment,
}

impl Window {
    #[inline]
    pub fn get(self, address: GuestAddr, len: usize) -> Option<Segment> {
        self.host.get(address.0.wrapping_sub(self.start) as usize, len)
    }

    /// The same for a range that must not be empty.
    #[inline(always)]
    pub fn get_some(self, address: GuestAddr, len: usize) -> Option<Segment> {
        let offset = address.0.wrapping_sub(self.start) as usize;
        let room = self.host.len().checked_sub(offset)?;
        // SAFETY: the range is part of a segment.
        let part = || unsafe { Segment::new(self.host.as_ptr().wrapping_add(offset), len) };
        (len.wrapping_sub(1) < room).then(part)
    }

    /// As much of the range as lies in the window, which has `address`.
    pub fn prefix(self, address: GuestAddr, len: usize) -> Segment {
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

    pub(crate) fn largest(&self) -> Window {
        let windows = self.regions.iter().map(Region::window);
        windows.max_by_key(|window| window.host.len()).unwrap_or_default()
    }

    /// The region that has `address`.
    pub(crate) fn find(&self, address: GuestAddr) -> Option<Window> {
        let after = self.regions.partition_point(|region| region.guest <= address);
        let window = self.regions.get(after.checked_sub(1)?)?.window();
        window.get(address, 1).map(|_| window)
    }

    /// Where the guest has a range of one region.
    pub(crate) fn guest_address(&self, host: Segment) -> Option<GuestAddr> {
        self.regions.iter().find_map(|region| {
            let offset = host.as_ptr().addr().wrapping_sub(region.mapping.as_ptr().addr());
            region
                .window()
                .host
                .get(offset, host.len().max(1))
                .map(|_| GuestAddr(region.guest.0 + offset as u64))
        })
    }

    /// A part of a ring, by the front end's address. It must lie within one region.
    pub(crate) fn locate(
        &self,
        part: &'static str,
        address: UserAddr,
        len: usize,
        align: usize,
    ) -> Result<Segment, Error> {
        let found = self.regions.iter().find_map(|region| {
            region.window().host.get(address.0.checked_sub(region.user.0)? as usize, len)
        });
        found
            .filter(|segment| segment.as_ptr().addr().is_multiple_of(align))
            .ok_or(Error::Placement { part, address: address.0 })
    }
}
