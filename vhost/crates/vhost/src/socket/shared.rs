//! The files that a front end shares with us: guest memory, the in-flight region and the dirty log.
//!
//! They are mapped here and not by libvhost-user, which unmaps at once and cannot unmap part of a
//! hugepage. Their descriptors are kept, for an upgrade to pass on.

use super::guard::{InflightSpec, RegionSpec, Span};
use dma::Mapping;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fstat, ftruncate, memfd_create};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use virtqueue::{Format, GuestMemory, Inflight, Region};

pub const MAX_REGIONS: usize = 256;
/// A sparse file costs its maker nothing, and all guests share our address space of 128 TiB.
const MAX_MEMORY_TIB: u64 = 8;
/// For the in-flight region, and for the log. A log of this size covers 128 TiB.
const MAX_RECORD_GIB: u64 = 4;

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
    #[error("{0} is larger than {MAX_RECORD_GIB} GiB")]
    RecordTooLarge(String),
    #[error(transparent)]
    Memory(#[from] virtqueue::Error),
    #[error("a file that it shares has shrunk, or the host has no page to back it")]
    Shrunk,
}

#[derive(Clone)]
pub struct File {
    pub fd: Arc<OwnedFd>,
    pub mapping: Arc<Mapping>,
}

impl File {
    /// Lets drives reach it, unless pinning would fill a sparse file with more than half of the
    /// memory that the host has left. Hugepages come from a pool of their own.
    pub fn expose(&self) -> Result<(), Box<dyn std::error::Error>> {
        let stat = fstat(&self.fd)?;
        let missing_bytes =
            (stat.st_size - stat.st_blocks * 512).clamp(0, self.mapping.len_bytes() as i64);
        let meminfo = std::fs::read_to_string("/proc/meminfo")?;
        let available =
            meminfo.split_whitespace().skip_while(|word| *word != "MemAvailable:").nth(1);
        let available_kib: i64 = available.unwrap_or_default().parse()?;
        if missing_bytes / 1024 > available_kib / 2 && !self.mapping.has_hugepages() {
            return Err(format!(
                "the host has too little memory to pin {} MiB more",
                missing_bytes >> 20
            )
            .into());
        }
        Ok(self.mapping.expose()?)
    }
}

/// A guest's memory map and the files behind it.
#[derive(Default)]
pub struct Table {
    pub files: Vec<(RegionSpec, File)>,
    pub memory: Arc<GuestMemory>,
}

impl Table {
    fn new(files: Vec<(RegionSpec, File)>) -> Result<Self, Error> {
        if files.len() > MAX_REGIONS {
            return Err(Error::TooManyRegions);
        }
        let region = |(spec, file): &(RegionSpec, File)| Region {
            guest: spec.guest,
            user: spec.user,
            mapping: file.mapping.clone(),
        };
        Ok(Self { memory: Arc::new(GuestMemory::new(files.iter().map(region).collect())?), files })
    }
}

pub struct Shared {
    pub table: Table,
    pub inflight: Option<(InflightSpec, File)>,
    pub log: Option<(Span, File)>,
    /// Rung when a file turns out to have shrunk.
    bell: Arc<OwnedFd>,
}

impl Shared {
    pub fn new(bell: OwnedFd) -> Self {
        Self { table: Table::default(), inflight: None, log: None, bell: Arc::new(bell) }
    }

    /// Maps an in-flight region or a log.
    pub fn map(&self, what: &str, span: Span, fd: OwnedFd) -> Result<File, Error> {
        if span.size_bytes > MAX_RECORD_GIB << 30 {
            return Err(Error::RecordTooLarge(what.into()));
        }
        self.map_any(what, span, fd)
    }

    fn map_any(&self, what: &str, span: Span, fd: OwnedFd) -> Result<File, Error> {
        let mapping = Mapping::shared(fd.as_fd(), span.offset_bytes, span.size_bytes);
        let mapping = mapping.map_err(|cause| Error::Map(what.into(), cause))?;
        mapping.ring_on_fault(self.bell.clone());
        Ok(File { fd: Arc::new(fd), mapping: Arc::new(mapping) })
    }

    /// A table of `new` regions, with the present ones if they are to be kept.
    pub fn with(&self, keep: bool, new: Vec<(RegionSpec, OwnedFd)>) -> Result<Table, Error> {
        let mut files = if keep { self.table.files.clone() } else { Vec::new() };
        let specs = files.iter().map(|(spec, _)| spec).chain(new.iter().map(|(spec, _)| spec));
        if specs.map(|spec| spec.span.size_bytes).fold(0, u64::saturating_add)
            > MAX_MEMORY_TIB << 40
        {
            return Err(Error::TooMuchMemory);
        }
        for (spec, fd) in new {
            files.push((
                spec,
                self.map_any(&format!("the memory region at {:#x}", spec.guest.0), spec.span, fd)?,
            ));
        }
        Table::new(files)
    }

    pub fn without(&self, old: RegionSpec) -> Result<Table, Error> {
        let mut files = self.table.files.clone();
        let is_it = |spec: &RegionSpec| {
            (spec.guest, spec.span.size_bytes) == (old.guest, old.span.size_bytes)
        };
        files.remove(
            files.iter().position(|(spec, _)| is_it(spec)).ok_or(Error::NoRegion(old.guest.0))?,
        );
        Table::new(files)
    }

    pub fn inflight_of(&self, queue: usize, format: Format) -> Option<Inflight> {
        let (spec, file) =
            self.inflight.as_ref().filter(|(spec, _)| queue < spec.queue_count.into())?;
        Inflight::new(&file.mapping, format, queue, spec.queue_size)
    }

    pub fn check(&self) -> Result<(), Error> {
        let regions = self.table.files.iter().map(|(_, file)| file);
        let mut files = regions
            .chain(self.inflight.iter().map(|it| &it.1))
            .chain(self.log.iter().map(|it| &it.1));
        if files.any(|file| file.mapping.has_faulted()) { Err(Error::Shrunk) } else { Ok(()) }
    }
}

/// Makes an empty in-flight region for the queues of `spec`. One for packed rings fits split ones.
pub fn new_inflight(spec: InflightSpec, format: Format) -> Result<(InflightSpec, OwnedFd), Error> {
    let size_bytes =
        (usize::from(spec.queue_count) * Inflight::bytes(format, spec.queue_size)) as u64;
    let make = || {
        let fd =
            memfd_create("penstock-inflight", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&fd, size_bytes)?;
        fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(fd)
    };
    let fd = make().map_err(|cause| Error::Map("a new in-flight region".into(), cause))?;
    Ok((InflightSpec { span: Span { size_bytes, offset_bytes: 0 }, ..spec }, fd))
}
