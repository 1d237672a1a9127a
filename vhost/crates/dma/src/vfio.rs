//! Drives a PCI function from this process through VFIO. All functions share one container, and so
//! the address space of [`iommu`](crate::iommu).

use crate::Mapping;
use crate::iommu::{self, CONTAINER, Region};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use vfio_bindings::bindings::vfio::*;

// Offsets from VFIO_BASE, as in <linux/vfio.h>.
const SET_IOMMU: u32 = 2;
const GROUP_GET_STATUS: u32 = 3;
const GROUP_SET_CONTAINER: u32 = 4;
const GROUP_GET_DEVICE_FD: u32 = 6;
const DEVICE_GET_REGION_INFO: u32 = 8;
const DEVICE_SET_IRQS: u32 = 10;
const DEVICE_RESET: u32 = 11;
const IOMMU_MAP_DMA: u32 = 13;
const IOMMU_UNMAP_DMA: u32 = 14;

/// The kernel locks the process's memory map while it pins pages. So a large guest is mapped in
/// pieces of this size, and other threads can run in between.
const PIECE_BYTES: usize = 128 << 20;

const PCI_COMMAND: u64 = 4;
const COMMAND_MEMORY_NO_INTX: u16 = 1 << 1 | 1 << 10;
const COMMAND_BUS_MASTER: u16 = 1 << 2;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no such PCI device; `penstock nvme list` shows the drives")]
    Absent,
    #[error("it is in no IOMMU group; turn the IOMMU on, as `penstock doctor` says")]
    NoIommu,
    #[error("its driver is {0}, not vfio-pci; run `penstock nvme bind`")]
    Driver(String),
    #[error("IOMMU group {0} has devices that host drivers hold; move the drive to another slot")]
    SharedGroup(String),
    #[error("it is open in another process or under another name; release it there first")]
    Busy,
    #[error("cannot {what}: {cause}{fix}")]
    Os { what: &'static str, cause: io::Error, fix: &'static str },
}

fn failed(what: &'static str) -> impl Fn(io::Error) -> Error {
    move |cause| match cause.raw_os_error() {
        Some(libc::EBUSY) => Error::Busy,
        Some(libc::EACCES) => Error::Os { what, cause, fix: "; give penstockd's user /dev/vfio" },
        Some(libc::EPERM) => Error::Os { what, cause, fix: "; turn interrupt remapping on" },
        _ => Error::Os { what, cause, fix: "" },
    }
}

/// # Safety
/// `argument` must be what the kernel expects for that request.
unsafe fn ioctl<T>(file: &File, request: u32, argument: *const T) -> io::Result<i32> {
    let request = u32::from(VFIO_TYPE) << 8 | (VFIO_BASE + request);
    // SAFETY: the caller guarantees that the argument fits the request.
    match unsafe { libc::ioctl(file.as_raw_fd(), request.into(), argument) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

fn open(path: &str) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

pub(crate) struct Container {
    file: File,
    /// The open IOMMU groups by number, each with the PCI addresses of its open devices.
    groups: HashMap<String, (File, Vec<String>)>,
}

impl Container {
    pub fn map(&self, region: Region) -> io::Result<()> {
        for done in (0..region.host.len()).step_by(PIECE_BYTES) {
            let map = vfio_iommu_type1_dma_map {
                argsz: size_of::<vfio_iommu_type1_dma_map>() as u32,
                flags: VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE,
                vaddr: (region.host.as_ptr().addr() + done) as u64,
                iova: region.iova + done as u64,
                size: PIECE_BYTES.min(region.host.len() - done) as u64,
            };
            // SAFETY: the argument is the structure that this ioctl takes, and the memory's owner
            // has asked for it to be exposed.
            if let Err(error) = unsafe { ioctl(&self.file, IOMMU_MAP_DMA, &raw const map) } {
                self.unmap(region);
                return Err(error);
            }
        }
        Ok(())
    }

    pub fn unmap(&self, region: Region) {
        let mut unmap = vfio_iommu_type1_dma_unmap {
            argsz: size_of::<vfio_iommu_type1_dma_unmap>() as u32,
            iova: region.iova,
            size: region.host.len() as u64,
            ..Default::default()
        };
        // SAFETY: the argument is the structure that this ioctl takes. It fails only for a
        // range that was never mapped.
        let _ = unsafe { ioctl(&self.file, IOMMU_UNMAP_DMA, &raw mut unmap) };
    }

    fn join(&mut self, number: &str, address: &str) -> Result<File, Error> {
        let is_first = self.groups.is_empty();
        if let Entry::Vacant(place) = self.groups.entry(number.into()) {
            let group = open(&format!("/dev/vfio/{number}")).map_err(failed("open its group"))?;
            let (mut status, fd) =
                (vfio_group_status { argsz: 8, flags: 0 }, self.file.as_raw_fd());
            // SAFETY: the argument is the structure that this ioctl takes.
            unsafe { ioctl(&group, GROUP_GET_STATUS, &raw mut status) }
                .map_err(failed("read its group"))?;
            if status.flags & VFIO_GROUP_FLAGS_VIABLE == 0 {
                return Err(Error::SharedGroup(number.into()));
            }
            // SAFETY: the request reads a descriptor's number.
            unsafe { ioctl(&group, GROUP_SET_CONTAINER, &raw const fd) }
                .map_err(failed("share the IOMMU"))?;
            place.insert((group, Vec::new()));
        }
        if is_first {
            let kind = std::ptr::without_provenance::<()>(VFIO_TYPE1v2_IOMMU as usize);
            // SAFETY: the request takes a plain number.
            unsafe { ioctl(&self.file, SET_IOMMU, kind) }.map_err(failed("set the IOMMU up"))?;
            iommu::map_exposed_regions(self);
        }
        let (group, devices) = self.groups.get_mut(number).expect("it has joined");
        if devices.iter().any(|open| open == address) {
            return Err(Error::Busy);
        }
        let name = CString::new(address).map_err(|_| Error::Absent)?;
        // SAFETY: the request reads a string.
        let fd = unsafe { ioctl(group, GROUP_GET_DEVICE_FD, name.as_ptr()) }
            .map_err(failed("open it"))?;
        devices.push(address.into());
        // SAFETY: the request returned a new descriptor.
        Ok(unsafe { File::from_raw_fd(fd) })
    }
}

/// Closes the groups that have no open device, and the container with the last of them.
fn prune(container: &mut Option<Container>) {
    container.take_if(|container| {
        container.groups.retain(|_, (_, devices)| !devices.is_empty());
        container.groups.is_empty()
    });
}

/// Removes a device from the container's list when it is dropped.
struct Membership(String);

impl Drop for Membership {
    fn drop(&mut self) {
        let mut container = CONTAINER.write().unwrap();
        let groups = container.iter_mut().flat_map(|container| container.groups.values_mut());
        groups.for_each(|(_, devices)| devices.retain(|open| *open != self.0));
        prune(&mut container);
    }
}

/// Where the kernel describes a PCI function.
pub fn sysfs(address: &str) -> PathBuf {
    PathBuf::from("/sys/bus/pci/devices").join(address)
}

/// An open PCI function. When it is dropped, the kernel stops its DMA.
pub struct Device {
    registers: Mapping,
    file: File,
    config_offset: u64,
    _membership: Membership,
}

impl Device {
    /// `unplugged`, an eventfd, is signalled when the kernel wants the device back.
    pub fn open(address: &str, unplugged: BorrowedFd<'_>) -> Result<Self, Error> {
        let link = |name| {
            let target = sysfs(address).join(name).read_link().ok()?;
            Some(target.file_name()?.to_string_lossy().into_owned())
        };
        if !sysfs(address).exists() {
            return Err(Error::Absent);
        }
        let number = link("iommu_group").ok_or(Error::NoIommu)?;
        match link("driver") {
            Some(driver) if driver == "vfio-pci" => {}
            other => return Err(Error::Driver(other.unwrap_or("none".into()))),
        }
        let joined = {
            let mut container = CONTAINER.write().unwrap();
            if container.is_none() {
                let file = open("/dev/vfio/vfio").map_err(failed("open /dev/vfio/vfio"))?;
                *container = Some(Container { file, groups: HashMap::new() });
            }
            let joined = container.as_mut().expect("just made").join(&number, address);
            prune(&mut container);
            joined?
        };
        // In this order, so that on an error the device is closed before its group.
        let (membership, file) = (Membership(address.into()), joined);
        let (registers, config_offset) =
            set_up(&file, unplugged).map_err(failed("map its registers"))?;
        Ok(Self { registers, file, config_offset, _membership: membership })
    }

    /// The first BAR. Once it has faulted, the device is gone.
    pub fn registers(&self) -> &Mapping {
        &self.registers
    }

    /// A function-level reset, across which the kernel keeps the configuration space.
    pub fn reset(&self) -> io::Result<()> {
        // SAFETY: the request takes no argument.
        unsafe { ioctl(&self.file, DEVICE_RESET, std::ptr::null::<()>()) }.map(drop)
    }

    /// Allows or stops all of the function's DMA.
    pub fn set_bus_master(&self, on: bool) -> io::Result<()> {
        let (mut bytes, offset) = ([0; 2], self.config_offset + PCI_COMMAND);
        self.file.read_exact_at(&mut bytes, offset)?;
        let others = u16::from_le_bytes(bytes) & !COMMAND_BUS_MASTER | COMMAND_MEMORY_NO_INTX;
        let command = others | if on { COMMAND_BUS_MASTER } else { 0 };
        self.file.write_all_at(&command.to_le_bytes(), offset)?;
        // A read completion flushes the function's earlier posted writes, so none arrives after
        // this.
        self.file.read_exact_at(&mut bytes, offset)
    }
}

/// Returns the registers, and where the configuration space lies in the file.
fn set_up(file: &File, unplugged: BorrowedFd<'_>) -> io::Result<(Mapping, u64)> {
    let region = |index| {
        let argsz = size_of::<vfio_region_info>() as u32;
        let mut info = vfio_region_info { argsz, index, ..Default::default() };
        // SAFETY: the argument is the structure that this ioctl takes.
        unsafe { ioctl(file, DEVICE_GET_REGION_INFO, &raw mut info) }.map(|_| info)
    };
    // A `vfio_irq_set` for one vector, and its descriptor.
    let flags = VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER;
    let request = [24, flags, VFIO_PCI_REQ_IRQ_INDEX, 0, 1, unplugged.as_raw_fd() as u32];
    // SAFETY: it has the request's layout and says its own size.
    unsafe { ioctl(file, DEVICE_SET_IRQS, request.as_ptr()) }?;
    let bar = region(VFIO_PCI_BAR0_REGION_INDEX)?;
    let registers = Mapping::of_device(file.as_fd(), bar.offset, bar.size)?;
    Ok((registers, region(VFIO_PCI_CONFIG_REGION_INDEX)?.offset))
}
