//! Guest memory: a sealed memfd shared with one target, handed out as slices of atomics. As QEMU
//! does, it appears as two regions, one on each side of the PCI hole.
//!
//! The target may write any byte at any time, so nothing here is ever seen as plain data.

#[cfg(target_arch = "x86_64")]
use std::arch::asm;
use std::ops::{Deref, Range};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::pattern::Random;

/// Where the PCI hole of QEMU's q35 machine starts and ends.
const HOLE: Range<u64> = 2 << 30..4 << 30;
pub const LINE_BYTES: usize = 64;
pub const PAGE_BYTES: usize = 4096;
/// SPDK registers guest memory in units of this size.
const REGION_UNIT_BYTES: usize = 2 << 20;

/// A type that can live in memory which another process writes.
///
/// # Safety
/// It must be valid for every bit pattern and be accessed only atomically.
pub unsafe trait Atomic: Sync {}
// SAFETY: an atomic integer.
unsafe impl Atomic for AtomicU8 {}
// SAFETY: an atomic integer.
unsafe impl Atomic for AtomicU16 {}
// SAFETY: an atomic integer.
unsafe impl Atomic for AtomicU32 {}
// SAFETY: an atomic integer.
unsafe impl Atomic for AtomicU64 {}
// SAFETY: an array has nothing but its elements.
unsafe impl<T: Atomic, const N: usize> Atomic for [T; N] {}

struct Mapping {
    base: NonNull<u8>,
    size_bytes: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Mapping {}
// SAFETY: its fields never change, and its contents are reached only as `Atomic` types.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that mmap returned, and each slice of it holds an `Arc` of us.
        let _ = unsafe { munmap(self.base.as_ptr().cast(), self.size_bytes) };
    }
}

/// Below or above the PCI hole. Linux takes memory from above for as long as there is some, so
/// whatever a driver sets up at boot is there.
#[derive(Clone, Copy)]
pub enum Side {
    Low,
    High,
}

/// What a guest's memory must have room for.
#[derive(Clone, Copy)]
pub struct Demand {
    /// For [`GuestMemory::allocate`], on either side.
    pub driver_bytes: usize,
    /// For [`GuestMemory::scatter`].
    pub segments: usize,
    pub segment_bytes: usize,
    pub hugepages: bool,
}

impl Demand {
    /// What could not be done if [`GuestMemory::new`] fails.
    pub fn action(self) -> &'static str {
        if self.hugepages { "get hugepages (raise vm.nr_hugepages)" } else { "create guest memory" }
    }
}

/// A part of the file, which is allocated from its start and never freed.
struct Region {
    guest_address: u64,
    offsets: Range<usize>,
    free_offset: usize,
}

pub struct GuestMemory {
    file: OwnedFd,
    mapping: Arc<Mapping>,
    regions: [Region; 2],
    demand: Demand,
    /// Decides where things lie. The same seed gives every target the same guest.
    pub random: Random,
}

impl GuestMemory {
    pub fn new(demand: Demand, seed: u64) -> std::io::Result<Self> {
        // Each side may lose a part of a segment to alignment, and another at its end.
        let data_bytes = (demand.segments / 2 + 2) * demand.segment_bytes;
        let half_bytes = (demand.driver_bytes + data_bytes).next_multiple_of(REGION_UNIT_BYTES);
        let (low_bytes, size_bytes) = (half_bytes.min(HOLE.start as usize), 2 * half_bytes);
        let pages = match demand.hugepages {
            true => MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB,
            false => MemfdFlags::empty(),
        };
        let file =
            memfd_create("penstock-perf", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | pages)?;
        ftruncate(&file, size_bytes as u64)?;
        // Otherwise the target could truncate the file and kill us with SIGBUS.
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let base =
            unsafe { mmap(std::ptr::null_mut(), size_bytes, access, MapFlags::SHARED, &file, 0)? };
        let base = NonNull::new(base.cast()).expect("mmap does not pick address zero");
        // Linux never uses the first page, and a target may take address zero for none.
        let low = Region { guest_address: 0, offsets: 0..low_bytes, free_offset: PAGE_BYTES };
        let high = Region {
            guest_address: HOLE.end,
            offsets: low_bytes..size_bytes,
            free_offset: low_bytes,
        };
        let mapping = Arc::new(Mapping { base, size_bytes });
        Ok(Self { file, mapping, regions: [low, high], demand, random: Random(seed) })
    }

    #[cfg(test)]
    pub fn for_test() -> Self {
        let demand =
            Demand { driver_bytes: 1 << 20, segments: 64, segment_bytes: 4096, hugepages: false };
        Self::new(demand, 0).unwrap()
    }

    pub fn either_side(&mut self) -> Side {
        if self.random.next() & 1 == 0 { Side::Low } else { Side::High }
    }

    /// Takes `count` zeroed elements at a multiple of `align_bytes`. Panics if they exceed the
    /// demand.
    pub fn allocate<T: Atomic>(
        &mut self,
        side: Side,
        count: usize,
        align_bytes: usize,
    ) -> Shared<T> {
        let region = &mut self.regions[side as usize];
        let offset = region.free_offset.next_multiple_of(align_bytes);
        region.free_offset = offset + count * size_of::<T>();
        self.slice(side, offset, count)
    }

    /// Takes the segments of the demand from random places on both sides. Nothing can be
    /// allocated afterwards.
    pub fn scatter(&mut self) -> Vec<Shared<AtomicU64>> {
        let Demand { segments, segment_bytes, .. } = self.demand;
        let mut places = Vec::new();
        for (side, region) in [Side::Low, Side::High].into_iter().zip(&mut self.regions) {
            let end = region.offsets.end;
            let start =
                std::mem::replace(&mut region.free_offset, end).next_multiple_of(PAGE_BYTES);
            let count = (end - start) / segment_bytes;
            places.extend((0..count).map(|index| (side, start + index * segment_bytes)));
        }
        self.random.shuffle(&mut places);
        let segment = |&(side, offset): &(Side, usize)| self.slice(side, offset, segment_bytes / 8);
        places[..segments].iter().map(segment).collect()
    }

    fn slice<T: Atomic>(&self, side: Side, offset: usize, count: usize) -> Shared<T> {
        let Region { guest_address, offsets, .. } = &self.regions[side as usize];
        let room_bytes = offsets.end.checked_sub(offset).expect("guest memory is too small");
        assert!(count <= room_bytes / size_of::<T>(), "guest memory is too small");
        assert!(offset.is_multiple_of(align_of::<T>()));
        Shared {
            // SAFETY: `offset` was just checked to be within the mapping.
            first: unsafe { self.mapping.base.add(offset) }.cast(),
            count,
            guest_address: guest_address + (offset - offsets.start) as u64,
            _mapping: self.mapping.clone(),
        }
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Each region as SET_MEM_TABLE gives it: guest address, size, host address and file offset.
    pub fn table(&self) -> [[u64; 4]; 2] {
        self.regions.each_ref().map(|Region { guest_address, offsets, .. }| {
            let host_address = self.mapping.base.addr().get() + offsets.start;
            [*guest_address, offsets.len() as u64, host_address as u64, offsets.start as u64]
        })
    }
}

/// A slice of guest memory that keeps its mapping alive.
pub struct Shared<T> {
    first: NonNull<T>,
    count: usize,
    guest_address: u64,
    _mapping: Arc<Mapping>,
}

// SAFETY: it gives out only `&[T]`, and `Atomic` types are `Sync`.
unsafe impl<T: Atomic> Send for Shared<T> {}
// SAFETY: for the same reason, and a shared one has no other state to change.
unsafe impl<T: Atomic> Sync for Shared<T> {}

impl<T> Shared<T> {
    /// The address of an element as descriptors give it.
    #[inline]
    pub fn guest_address(&self, index: usize) -> u64 {
        self.guest_address + (index * size_of::<T>()) as u64
    }

    /// The address of the slice as vhost-user messages give it.
    pub fn host_address(&self) -> u64 {
        self.first.addr().get() as u64
    }
}

impl<T: Atomic> Deref for Shared<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: `GuestMemory` checked bounds and alignment and gave the range to us alone;
        // `_mapping` keeps it mapped; and `T: Atomic` tolerates whatever the target writes.
        unsafe { std::slice::from_raw_parts(self.first.as_ptr(), self.count) }
    }
}

/// Starts to fetch a cache line that is about to be read.
#[inline]
pub fn prefetch<T: Atomic>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: PREFETCHT0 is a hint that changes no register, flag or memory.
    unsafe {
        asm!("prefetcht0 [{}]", in(reg) value, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = value;
}

/// Starts to take a cache line over, because it is about to be written.
#[inline]
pub fn prefetch_for_write<T: Atomic>(value: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: PREFETCHW is a hint that changes no register, flag or memory, whatever its address.
    unsafe {
        asm!("prefetchw [{}]", in(reg) value, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = value;
}

/// The same for every cache line of a slice.
#[inline]
pub fn prefetch_all_for_write<T: Atomic>(values: &[T]) {
    let Range { start, end } = values.as_ptr_range();
    let mut line = start.map_addr(|address| address & !(LINE_BYTES - 1));
    while line < end {
        prefetch_for_write(line);
        line = line.wrapping_byte_add(LINE_BYTES);
    }
}

/// Overwrites the start of a slice that the target has no right to touch at the moment.
#[inline]
pub fn overwrite<T: Atomic>(to: &[T], bytes: &[u8]) {
    assert!(bytes.len() <= size_of_val(to));
    // SAFETY: the range lies in `to`, which is valid for every bit pattern and may be written
    // through a shared reference. Only one thread of ours has it, and we never read it back.
    unsafe {
        to.as_ptr().cast::<u8>().cast_mut().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn segments_lie_on_both_sides_and_overlap_nothing() {
        let mut memory = GuestMemory::for_test();
        let taken = [Side::Low, Side::High].map(|side| memory.allocate(side, 512, PAGE_BYTES));
        let segments = memory.scatter();
        let high = segments.iter().filter(|it| it.guest_address(0) >= HOLE.end).count();
        assert!((16..=48).contains(&high), "{high} of 64");
        let mut pages: Vec<_> = segments.iter().chain(&taken).map(Shared::host_address).collect();
        pages.sort_unstable();
        assert!(pages.windows(2).all(|pair| pair[1] - pair[0] >= PAGE_BYTES as u64));
    }
}
