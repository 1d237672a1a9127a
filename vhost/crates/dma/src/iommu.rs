//! The I/O address space that all of this process's drives share. Memory is *exposed* while it is
//! mapped there, and a drive can reach nothing else.
//!
//! I/O virtual addresses (IOVAs) are allocated from the bottom. They differ from host addresses,
//! which do not fit an IOMMU with 39 address bits.

use crate::segment::Segment;
use crate::vfio::Container;
use crate::{Error, SegmentMut, SegmentRef};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, RwLock, Weak};

const PAGE_BYTES: usize = 4096;
/// An IOVA has the same offset within a 2 MiB page as its host address, so that the IOMMU can use
/// large pages.
const LARGE_PAGE_BYTES: u64 = 2 << 20;
/// The lowest IOVA. The interrupt window and firmware's reserved ranges lie below it.
const LOWEST: u64 = 4 << 30;
/// The HyperTransport range, which AMD's IOMMUs reserve.
const HOLE: Range<u64> = 0xfd_0000_0000..0x100_0000_0000;

/// An I/O virtual address, as a drive uses it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Iova(pub u64);

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Region {
    /// It is valid until the region's [`Exposure`] is dropped.
    pub host: SegmentMut<'static>,
    pub iova: u64,
    /// Identifies the region. Unlike its addresses, it is never reused.
    serial: u64,
}

impl Region {
    /// It wraps around if the segment starts below the region.
    #[inline]
    fn offset_of<A: Copy>(&self, segment: Segment<'_, A>) -> usize {
        segment.as_ptr().addr().wrapping_sub(self.host.as_ptr().addr())
    }

    #[inline]
    fn translate<A: Copy>(&self, segment: Segment<'_, A>) -> Option<Iova> {
        let offset = self.offset_of(segment);
        self.host.get(offset, segment.len()).map(|_| Iova(self.iova + offset as u64))
    }
}

struct Table {
    /// By IOVA: each region that has an address, and whether drives can reach it.
    regions: BTreeMap<u64, (Region, bool)>,
    /// The reachable regions, sorted by host address.
    published: Option<Arc<[Region]>>,
}

/// Never held across a system call, so that a reactor may take it.
static TABLE: Mutex<Table> = Mutex::new(Table { regions: BTreeMap::new(), published: None });
static GENERATION: AtomicU64 = AtomicU64::new(0);
/// Held for reading across a map or unmap. `None` while no drive is open.
pub(crate) static CONTAINER: RwLock<Option<Container>> = RwLock::new(None);

impl Table {
    fn reserve(&mut self, host: SegmentMut<'static>) -> Region {
        let len = host.len() as u64;
        let skew = host.as_ptr().addr() as u64 % LARGE_PAGE_BYTES;
        let from = |free: u64| {
            let start = free.next_multiple_of(LARGE_PAGE_BYTES) + skew;
            if start < HOLE.end && start + len > HOLE.start { HOLE.end + skew } else { start }
        };
        let mut iova = from(LOWEST);
        for (taken, _) in self.regions.values() {
            if iova + len <= taken.iova {
                break;
            }
            iova = iova.max(from(taken.iova + taken.host.len() as u64));
        }
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(1);
        let region = Region { host, iova, serial: NEXT_SERIAL.fetch_add(1, Ordering::Relaxed) };
        self.regions.insert(iova, (region, false));
        region
    }

    fn set_reachable(&mut self, region: Region, reachable: bool) {
        self.regions.insert(region.iova, (region, reachable));
        let mut regions: Vec<_> = self.reachable().collect();
        regions.sort_by_key(|region| region.host.as_ptr());
        self.published = Some(regions.into());
        GENERATION.fetch_add(1, Ordering::Release);
    }

    fn reachable(&self) -> impl Iterator<Item = Region> {
        self.regions.values().filter(|(_, reachable)| *reachable).map(|(region, _)| *region)
    }
}

/// Maps the regions that were exposed before the container was opened.
pub(crate) fn map_exposed_regions(container: &Container) {
    let regions: Vec<_> = TABLE.lock().unwrap().reachable().collect();
    for region in regions.into_iter().filter(|region| container.map(*region).is_err()) {
        TABLE.lock().unwrap().set_reachable(region, false);
    }
}

/// Keeps a range mapped in the IOMMU. It must be dropped before the memory is freed.
#[derive(Debug)]
pub(crate) struct Exposure(Region);

impl Exposure {
    /// Exposes `host`, which must start on a page boundary, unless `place` is already set.
    pub fn once(place: &OnceLock<Self>, host: SegmentMut<'static>) -> Result<Iova, Error> {
        if place.get().is_none() {
            let mib = host.len().div_ceil(1 << 20) as u64;
            let _ = place.set(Self::new(host).map_err(|cause| Error::Expose { mib, cause })?);
        }
        Ok(Iova(place.get().expect("just set").0.iova))
    }

    fn new(host: SegmentMut<'static>) -> std::io::Result<Self> {
        // SAFETY: the rest of the last page is mapped as long as its start is.
        let host =
            unsafe { SegmentMut::new(host.as_ptr(), host.len().next_multiple_of(PAGE_BYTES)) };
        let container = CONTAINER.read().unwrap();
        let region = TABLE.lock().unwrap().reserve(host);
        if let Some(Err(error)) = container.as_ref().map(|container| container.map(region)) {
            TABLE.lock().unwrap().regions.remove(&region.iova);
            return Err(error);
        }
        TABLE.lock().unwrap().set_reachable(region, true);
        Ok(Self(region))
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        let container = CONTAINER.read().unwrap();
        TABLE.lock().unwrap().set_reachable(self.0, false);
        container.iter().for_each(|container| container.unmap(self.0));
        TABLE.lock().unwrap().regions.remove(&self.0.iova);
        LISTENERS.lock().unwrap().iter().filter_map(Weak::upgrade).for_each(|call| call());
    }
}

pub type Listener = dyn Fn() + Send + Sync;

static LISTENERS: Mutex<Vec<Weak<Listener>>> = Mutex::new(Vec::new());

/// Calls `listener` whenever memory stops being exposed, until the listener is dropped. It must not
/// block.
pub fn on_withdrawal(listener: &Arc<Listener>) {
    let mut listeners = LISTENERS.lock().unwrap();
    listeners.retain(|other| other.strong_count() > 0);
    listeners.push(Arc::downgrade(listener));
}

/// One thread's copy of the table of exposed regions, so that translating takes no lock.
#[derive(Default)]
pub struct View {
    generation: u64,
    regions: Arc<[Region]>,
    /// The last two regions that were searched for. A guest's pages lie on both sides of its PCI
    /// hole, so the next translation nearly always hits one of them.
    recent: [Region; 2],
}

impl View {
    /// Call it before each batch, since an IOVA may have been unmapped and reused for other memory.
    #[inline]
    pub fn refresh(&mut self) {
        if GENERATION.load(Ordering::Acquire) != self.generation {
            self.reload();
        }
    }

    #[cold]
    fn reload(&mut self) {
        let table = TABLE.lock().unwrap();
        let (generation, regions) = (GENERATION.load(Ordering::Acquire), table.published.clone());
        *self = Self { generation, regions: regions.unwrap_or_default(), ..Self::default() };
    }

    /// `None` unless all of the segment is exposed.
    #[inline]
    pub fn translate<A: Copy>(&mut self, segment: Segment<'_, A>) -> Option<Iova> {
        // An index is used because a branch between the two would often be mispredicted.
        let is_second = self.recent[1].offset_of(segment) < self.recent[1].host.len();
        let region = &self.recent[usize::from(is_second)];
        region.translate(segment).or_else(|| self.search(segment.read_only()))
    }

    #[inline(never)]
    fn search(&mut self, segment: SegmentRef<'_>) -> Option<Iova> {
        let after = self.regions.partition_point(|region| region.host.as_ptr() <= segment.as_ptr());
        let region = self.regions[after.checked_sub(1)?];
        region.translate(segment).inspect(|_| self.recent = [region, self.recent[0]])
    }

    /// Changes whenever a refresh finds that regions have come or gone.
    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Each region's unique number and memory, in the order of host addresses.
    ///
    /// # Safety
    /// A region can be freed at any time. Its segment may be accessed only where something else,
    /// such as a request in flight, keeps that memory alive.
    pub unsafe fn exposed_regions(&self) -> impl Iterator<Item = (u64, SegmentRef<'static>)> {
        self.regions.iter().map(|region| (region.serial, region.host.read_only()))
    }

    /// What a drive would reach at an address.
    ///
    /// # Safety
    /// The memory must stay exposed for as long as the segment is used.
    pub unsafe fn locate(&self, iova: Iova, len: usize) -> Option<SegmentMut<'static>> {
        let within =
            |region: &Region| region.host.get(iova.0.checked_sub(region.iova)? as usize, len);
        self.regions.iter().find_map(within)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Mapping;

    #[test]
    fn memory_is_reachable_only_while_it_is_exposed() {
        let mut view = View::default();
        let [first, second] = [(); 2].map(|()| Mapping::anonymous(8192).unwrap());
        // SAFETY: the segments are only looked up.
        let [one, other] =
            [&first, &second].map(|mapping| unsafe { mapping.as_segment().detach() });
        first.expose().unwrap();
        view.refresh();
        let iova = view.translate(one.split_at(100).1).unwrap();
        // SAFETY: as above.
        assert_eq!(unsafe { view.locate(iova, 8092) }, Some(one.split_at(100).1));
        assert_eq!(view.translate(other), None);
        drop(first);
        view.refresh();
        assert_eq!(view.translate(one), None);
    }

    #[test]
    fn addresses_never_overlap_or_enter_the_hole_and_are_used_again() {
        let mut table = Table { regions: BTreeMap::new(), published: None };
        // SAFETY: the segment is only measured.
        let huge = unsafe { SegmentMut::new(std::ptr::without_provenance_mut(0x5000), 400 << 30) };
        let starts = [(); 3].map(|()| table.reserve(huge).iova);
        assert!(starts[0] + (400 << 30) <= starts[1] && starts[1] + (400 << 30) <= HOLE.start);
        assert_eq!(starts[2], HOLE.end + 0x5000);
        table.regions.remove(&starts[1]);
        assert_eq!(table.reserve(huge).iova, starts[1]);
    }
}
