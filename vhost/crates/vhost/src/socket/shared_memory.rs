//! The files that a front end shares with us: guest memory, the in-flight region and the dirty log.
//!
//! They are mapped here and not by libvhost-user, which unmaps at once and cannot unmap part of a
//! hugepage. Their descriptors are kept, for an upgrade to pass on.

use super::message::{FileRange, InflightSpec, RegionSpec};
use crate::pinning::{self, PinError};
use dma::Mapping;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::process::Pid;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use virtqueue::{Format, GuestMemory, Inflight, Layout, Region};

pub const MAX_REGIONS: usize = 256;
/// A limit is needed because a sparse file costs the peer nothing, while all guests share our
/// address space of 128 TiB.
const MAX_MEMORY_TIB: u64 = 8;
/// For the in-flight region, and for the log. A log of this size covers 128 TiB.
const MAX_METADATA_GIB: u64 = 4;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot map {0}: {1}")]
    Map(String, io::Error),
    #[error("there is no memory region at {0:#x} to remove")]
    NoRegion(u64),
    #[error("the guest has more than {MAX_REGIONS} memory regions")]
    TooManyRegions,
    #[error("the guest has more than {MAX_MEMORY_TIB} TiB of memory")]
    TooMuchMemory,
    #[error("{0} is larger than {MAX_METADATA_GIB} GiB")]
    MetadataTooLarge(String),
    #[error(transparent)]
    Memory(#[from] virtqueue::Error),
    #[error("a file that it shares has shrunk, or the host has no page to back it")]
    Shrunk,
}

#[derive(Clone)]
pub struct MappedFile {
    pub fd: Arc<OwnedFd>,
    pub mapping: Arc<Mapping>,
    pub is_pinned: bool,
}

/// A guest's memory map and the files behind it.
#[derive(Clone, Default)]
pub struct RegionTable {
    pub files: Vec<(RegionSpec, MappedFile)>,
    pub memory: Arc<GuestMemory>,
}

impl RegionTable {
    fn new(files: Vec<(RegionSpec, MappedFile)>) -> Result<Self, Error> {
        if files.len() > MAX_REGIONS {
            return Err(Error::TooManyRegions);
        }
        let region = |(spec, file): &(RegionSpec, MappedFile)| Region {
            guest: spec.guest,
            user: spec.user,
            mapping: file.mapping.clone(),
        };
        Ok(Self { memory: Arc::new(GuestMemory::new(files.iter().map(region).collect())?), files })
    }

    /// The same memory, pinned and mapped for DMA. `process` is the one that has shared it.
    pub fn pinned(&self, process: Option<Pid>) -> Result<Self, PinError> {
        let mut files = self.files.clone();
        for (spec, file) in files.iter_mut().filter(|(_, file)| !file.is_pinned) {
            let FileRange { offset_bytes, size_bytes } = spec.range;
            file.mapping = pinning::pin(process, file.fd.as_fd(), offset_bytes, size_bytes)?;
            file.is_pinned = true;
        }
        Ok(Self::new(files).expect("the regions are those of a valid table"))
    }
}

#[derive(Default)]
pub struct SharedMemory {
    pub table: RegionTable,
    pub inflight: Option<(InflightSpec, MappedFile)>,
    pub log: Option<(FileRange, MappedFile)>,
    /// An eventfd that is signalled when a file turns out to have shrunk.
    on_fault: Option<Arc<OwnedFd>>,
}

impl SharedMemory {
    fn files(&self) -> impl Iterator<Item = &MappedFile> {
        let regions = self.table.files.iter().map(|(_, file)| file);
        regions.chain(self.inflight.iter().map(|it| &it.1)).chain(self.log.iter().map(|it| &it.1))
    }

    /// Call it once, before any queue runs.
    pub fn signal_faults_to(&mut self, eventfd: OwnedFd) {
        let eventfd = Arc::new(eventfd);
        self.files().for_each(|file| file.mapping.signal_on_fault(eventfd.clone()));
        self.on_fault = Some(eventfd);
    }

    /// Reads the start of these rings and of the in-flight region, so that a reactor finds their
    /// pages mapped.
    pub fn fault_in(&self, rings: impl Iterator<Item = Layout>) {
        let read = |file: &MappedFile, offset: u64| {
            std::hint::black_box(file.mapping.as_segment().load::<u64>(offset as usize));
        };
        self.inflight.iter().for_each(|(_, file)| read(file, 0));
        for address in rings.flat_map(|ring| [ring.descriptors, ring.avail, ring.used]) {
            for (spec, file) in &self.table.files {
                address
                    .0
                    .checked_sub(spec.user.0)
                    .into_iter()
                    .for_each(|offset| read(file, offset));
            }
        }
    }

    pub fn set_inflight(&mut self, spec: InflightSpec, fd: OwnedFd) -> Result<(), Error> {
        self.inflight = Some((spec, self.map_metadata("the in-flight region", spec.range, fd)?));
        Ok(())
    }

    /// An empty range removes the log.
    pub fn set_log(&mut self, range: FileRange, fd: OwnedFd) -> Result<(), Error> {
        let file = (range.size_bytes > 0).then(|| self.map_metadata("the dirty log", range, fd));
        self.log = file.transpose()?.map(|file| (range, file));
        Ok(())
    }

    fn map_metadata(&self, what: &str, range: FileRange, fd: OwnedFd) -> Result<MappedFile, Error> {
        if range.size_bytes > MAX_METADATA_GIB << 30 {
            return Err(Error::MetadataTooLarge(what.into()));
        }
        self.map(what, range, fd)
    }

    fn map(&self, what: &str, range: FileRange, fd: OwnedFd) -> Result<MappedFile, Error> {
        let mapping = Mapping::shared(fd.as_fd(), range.offset_bytes, range.size_bytes);
        let mapping = mapping.map_err(|cause| Error::Map(what.into(), cause))?;
        self.on_fault.iter().for_each(|eventfd| mapping.signal_on_fault(eventfd.clone()));
        Ok(MappedFile { fd: Arc::new(fd), mapping: Arc::new(mapping), is_pinned: false })
    }

    /// A table of these regions alone.
    pub fn table_of(&self, regions: Vec<(RegionSpec, OwnedFd)>) -> Result<RegionTable, Error> {
        self.extend(Vec::new(), regions)
    }

    /// The present table in new mappings, which are not pinned.
    pub fn unpinned(&self) -> Result<RegionTable, Error> {
        let duplicate = |(spec, file): &(RegionSpec, MappedFile)| Ok((*spec, file.fd.try_clone()?));
        let regions: io::Result<_> = self.table.files.iter().map(duplicate).collect();
        self.table_of(regions.map_err(|cause| Error::Map("the guest's memory".into(), cause))?)
    }

    /// The present table with one more region.
    pub fn table_with(&self, spec: RegionSpec, fd: OwnedFd) -> Result<RegionTable, Error> {
        self.extend(self.table.files.clone(), vec![(spec, fd)])
    }

    fn extend(
        &self,
        mut files: Vec<(RegionSpec, MappedFile)>,
        new: Vec<(RegionSpec, OwnedFd)>,
    ) -> Result<RegionTable, Error> {
        let specs = files.iter().map(|(spec, _)| spec).chain(new.iter().map(|(spec, _)| spec));
        if specs.map(|spec| spec.range.size_bytes).fold(0, u64::saturating_add)
            > MAX_MEMORY_TIB << 40
        {
            return Err(Error::TooMuchMemory);
        }
        for (spec, fd) in new {
            files.push((
                spec,
                self.map(&format!("the memory region at {:#x}", spec.guest.0), spec.range, fd)?,
            ));
        }
        RegionTable::new(files)
    }

    pub fn table_without(&self, old: RegionSpec) -> Result<RegionTable, Error> {
        let mut files = self.table.files.clone();
        let is_old = |spec: &RegionSpec| {
            (spec.guest, spec.range.size_bytes) == (old.guest, old.range.size_bytes)
        };
        files.remove(
            files.iter().position(|(spec, _)| is_old(spec)).ok_or(Error::NoRegion(old.guest.0))?,
        );
        RegionTable::new(files)
    }

    pub fn inflight_of(&self, queue: usize, format: Format) -> Option<Inflight> {
        let (spec, file) =
            self.inflight.as_ref().filter(|(spec, _)| queue < spec.queue_count.into())?;
        // A region that an earlier release made has room only for the size that was asked for.
        let is_roomy = [format, Format::Packed]
            .into_iter()
            .any(|made_for| spec.range.size_bytes == inflight_bytes(*spec, made_for));
        let ring_size = if is_roomy { inflight_ring_size(*spec) } else { spec.queue_size };
        Inflight::new(&file.mapping, format, queue, ring_size)
    }

    /// Fails once any access has met a page that the peer has taken away.
    pub fn check_intact(&self) -> Result<(), Error> {
        if self.files().any(|it| it.mapping.has_faulted()) { Err(Error::Shrunk) } else { Ok(()) }
    }
}

/// The ring size that a new in-flight region has room for. QEMU asks for its `queue-size`, but lets
/// the guest use a ring of up to 1,024 entries, and some versions offer that by default.
fn inflight_ring_size(spec: InflightSpec) -> u16 {
    const QEMU_MAX_RING_SIZE: u16 = 1024;
    spec.queue_size.max(QEMU_MAX_RING_SIZE)
}

fn inflight_bytes(spec: InflightSpec, format: Format) -> u64 {
    (usize::from(spec.queue_count) * Inflight::bytes(format, inflight_ring_size(spec))) as u64
}

/// Makes an empty in-flight region for the queues of `spec`. One for packed rings fits split ones.
pub fn new_inflight(spec: InflightSpec, format: Format) -> Result<(InflightSpec, OwnedFd), Error> {
    let size_bytes = inflight_bytes(spec, format);
    let make = || {
        let fd =
            memfd_create("penstock-inflight", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&fd, size_bytes)?;
        fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(fd)
    };
    let fd = make().map_err(|cause| Error::Map("a new in-flight region".into(), cause))?;
    Ok((InflightSpec { range: FileRange { size_bytes, offset_bytes: 0 }, ..spec }, fd))
}
