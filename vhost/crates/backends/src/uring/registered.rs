//! A ring's registered buffers: chunks of exposed memory, each registered when it is first used,
//! so that no reactor waits while a whole guest is pinned.
//!
//! A registration holds pages, not addresses. It is therefore tied to its region's serial number,
//! and ends before any request is prepared that could lie in new memory at the same address.

use crate::file::FileError;
use bdev::Error;
use dma::iommu::View;
use dma::{Mapping, SegmentRef};
use io_uring::IoUring;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Once};

const CHUNK_BYTES: usize = 2 << 20;
/// The kernel's limit, which makes 32 GiB for a ring.
const SLOTS: u16 = 1 << 14;

/// How many more chunks the process may pin. They get half of the locked-memory limit, because
/// new rings count against it too.
static PINNABLE_CHUNKS: LazyLock<AtomicU64> = LazyLock::new(|| pinnable_chunks().into());

fn pinnable_chunks() -> u64 {
    let exempt = capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    let limit_bytes = getrlimit(Resource::Memlock).current.filter(|_| !exempt);
    limit_bytes.unwrap_or(u64::MAX) / 2 / CHUNK_BYTES as u64
}

#[derive(Clone, Copy)]
enum Chunk {
    Unused,
    Refused,
    Registered(u16),
}

struct Region {
    serial: u64,
    host: SegmentRef<'static>,
    chunks: Box<[Chunk]>,
}

pub struct Buffers {
    view: View,
    /// Sorted by address.
    regions: Vec<Region>,
    free_slots: Vec<u16>,
}

/// Puts memory in a slot, or with `None` empties it.
fn update(ring: &IoUring, slot: u16, memory: Option<SegmentRef<'_>>) -> io::Result<()> {
    let (base, iov_len) = memory.map_or((std::ptr::null_mut(), 0), |it| (it.as_ptr(), it.len()));
    let range = libc::iovec { iov_base: base.cast(), iov_len };
    // SAFETY: the kernel holds the pages itself, and a slot is used only while its region lasts.
    unsafe { ring.submitter().register_buffers_update(slot.into(), &[range], None) }
}

impl Buffers {
    pub fn new(ring: &IoUring) -> Result<Self, Error> {
        if pinnable_chunks() == 0 {
            return Err(FileError::LockedMemoryTooLow.into());
        }
        let set_up = || {
            ring.submitter().register_buffers_sparse(SLOTS.into())?;
            let page = Mapping::anonymous(1)?;
            update(ring, 0, Some(page.as_segment().read_only()))?;
            update(ring, 0, None)
        };
        set_up().map_err(|cause| Error::Os {
            what: "registered_buffers: the kernel refuses them".into(),
            cause,
            fix: "; they need Linux 5.19 and locked memory, or leave registered_buffers out",
        })?;
        Ok(Self {
            view: View::default(),
            regions: Vec::new(),
            free_slots: (0..SLOTS).rev().collect(),
        })
    }

    /// Call it after requests have arrived and before they are prepared.
    #[inline]
    pub fn refresh(&mut self, ring: &IoUring) {
        let before = self.view.generation();
        self.view.refresh();
        if self.view.generation() != before {
            self.sync_regions(ring);
        }
    }

    #[cold]
    fn sync_regions(&mut self, ring: &IoUring) {
        let mut old = std::mem::take(&mut self.regions);
        // SAFETY: the segments are only compared, or passed to the kernel, which checks them.
        for (serial, host) in unsafe { self.view.exposed_regions() } {
            self.regions.push(match old.iter().position(|region| region.serial == serial) {
                Some(index) => old.swap_remove(index),
                None => {
                    let chunks = vec![Chunk::Unused; host.len().div_ceil(CHUNK_BYTES)].into();
                    Region { serial, host, chunks }
                }
            });
        }
        for chunk in old.iter().flat_map(|region| &region.chunks) {
            // A slot that cannot be emptied is simply never used again.
            if let Chunk::Registered(slot) = *chunk
                && update(ring, slot, None).is_ok()
            {
                self.free_slots.push(slot);
                PINNABLE_CHUNKS.fetch_add(1, Relaxed);
            }
        }
    }

    /// The slot that holds all of `data`, if there is or can be one.
    #[inline]
    pub fn slot(&mut self, ring: &IoUring, data: SegmentRef<'_>) -> Option<u16> {
        let after = self.regions.partition_point(|region| region.host.as_ptr() <= data.as_ptr());
        let region = &mut self.regions[after.checked_sub(1)?];
        let offset = data.as_ptr().addr() - region.host.as_ptr().addr();
        let start = offset - offset % CHUNK_BYTES;
        let memory =
            region.host.get(start, CHUNK_BYTES.min(region.host.len().checked_sub(start)?))?;
        memory.get(offset - start, data.len())?;
        let chunk = &mut region.chunks[start / CHUNK_BYTES];
        if let Chunk::Unused = chunk {
            *chunk = register(ring, &mut self.free_slots, memory);
        }
        if let Chunk::Registered(slot) = *chunk { Some(slot) } else { None }
    }
}

#[cold]
fn register(ring: &IoUring, free_slots: &mut Vec<u16>, memory: SegmentRef<'_>) -> Chunk {
    let mut attempt = || {
        let slot = *free_slots.last().ok_or("a ring holds at most 32 GiB")?;
        let taken = PINNABLE_CHUNKS.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        taken.map_err(|_| "half of the locked-memory limit is used; raise it")?;
        update(ring, slot, Some(memory))
            .inspect_err(|_| _ = PINNABLE_CHUNKS.fetch_add(1, Relaxed))?;
        free_slots.pop();
        Ok::<_, Box<dyn std::error::Error>>(slot)
    };
    attempt().map_or_else(
        |cause| {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                tracing::warn!("registered_buffers: some memory stays unregistered: {cause}");
            });
            Chunk::Refused
        },
        Chunk::Registered,
    )
}

impl Drop for Buffers {
    fn drop(&mut self) {
        PINNABLE_CHUNKS.fetch_add(u64::from(SLOTS) - self.free_slots.len() as u64, Relaxed);
    }
}
