//! Protection domains, and memory that is registered with a device.

use crate::sys::{self, Handle, check_handle, check_status};
use crate::{CmId, Device, Error, cannot};
use dma::{Buffer, SegmentMut};
use std::sync::Arc;

/// What a device can do.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct Limits {
    pub completions: u32,
    pub work_requests: u32,
    /// Zero if it has no shared receive queues.
    pub shared_receives: u32,
    pub reads_in: u8,
    pub reads_out: u8,
    /// Whether a send can invalidate one of the peer's keys.
    pub invalidates: bool,
    /// On iWARP, the memory that an RDMA read fills must be accessible to the peer.
    pub is_iwarp: bool,
}

/// A region's keys work only on the queue pairs of its own protection domain.
pub struct ProtectionDomain {
    pub(crate) handle: Handle,
    pub(crate) device: Device,
    limits: Limits,
    /// This is kept because librdmacm closes a removed device along with its last identifier.
    _id: Arc<CmId>,
}

impl ProtectionDomain {
    /// A new domain on the device of `id`.
    pub fn new(id: &Arc<CmId>) -> Result<Arc<Self>, Error> {
        let (device, mut limits) = (id.device().ok_or(Error::NoDevice)?, Limits::default());
        // SAFETY: `id` keeps the device open.
        check_status(unsafe { sys::shim_rdma_limits(device.0, &mut limits) })
            .map_err(cannot("query the device"))?;
        // SAFETY: as above.
        let handle = check_handle(unsafe { sys::shim_rdma_domain_new(device.0) })
            .map_err(cannot("make a protection domain"))?;
        Ok(Arc::new(Self { handle, device, limits, _id: id.clone() }))
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: each object in the domain holds a reference, so none is left.
        unsafe { sys::shim_rdma_domain_free(self.handle) }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Only our own work requests can access it.
    Local,
    /// Every peer in the domain may read and write all of it, at any time.
    Peer,
}

/// A scatter-gather element: the part of a region that a work request transfers.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct Sge {
    address: u64,
    pub(crate) len_bytes: u32,
    key: u32,
}

/// An address in the peer's memory, with the key that gives access to it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RemoteAddress {
    pub address: u64,
    pub key: u32,
}

/// Zeroed, pinned memory.
pub struct MemoryRegion {
    handle: Handle,
    local_key: u32,
    remote_key: u32,
    buffer: Buffer,
    _domain: Arc<ProtectionDomain>,
}

impl MemoryRegion {
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        len_bytes: usize,
        access: Access,
    ) -> Result<Self, Error> {
        let buffer = Buffer::zeroed(len_bytes)?;
        let (mut local_key, mut remote_key) = (0, 0);
        // SAFETY: the buffer outlives the registration, and is never borrowed as a slice.
        let handle = check_handle(unsafe {
            sys::shim_rdma_region_new(
                domain.handle,
                buffer.as_segment().as_ptr(),
                len_bytes,
                (access == Access::Peer).into(),
                &mut local_key,
                &mut remote_key,
            )
        })
        .map_err(|cause| Error::Register { mib: len_bytes.div_ceil(1 << 20), cause })?;
        Ok(Self { handle, local_key, remote_key, buffer, _domain: domain.clone() })
    }

    /// Maps the region for NVMe drives too, so that their I/O needs no copy.
    pub fn expose(&self) -> Result<(), dma::Error> {
        self.buffer.expose().map(drop)
    }

    /// Panics if the range is not within the region.
    #[inline]
    pub fn segment(&self, offset_bytes: usize, len_bytes: usize) -> SegmentMut<'_> {
        // SAFETY: the buffer is never borrowed as a slice.
        unsafe { self.buffer.as_segment() }.get(offset_bytes, len_bytes).expect("within the region")
    }

    #[inline]
    pub fn read(&self, offset_bytes: usize, to: &mut [u8]) {
        self.segment(offset_bytes, to.len()).read(to)
    }

    #[inline]
    pub fn write(&self, offset_bytes: usize, from: &[u8]) {
        self.segment(offset_bytes, from.len()).write(from)
    }

    #[inline]
    pub fn sge(&self, offset_bytes: usize, len_bytes: usize) -> Sge {
        let address = self.segment(offset_bytes, len_bytes).as_ptr() as u64;
        Sge { address, len_bytes: len_bytes as u32, key: self.local_key }
    }

    /// The address and key with which a peer can access this offset, if the region has
    /// [`Access::Peer`].
    #[inline]
    pub fn remote(&self, offset_bytes: usize) -> RemoteAddress {
        RemoteAddress { address: self.sge(offset_bytes, 0).address, key: self.remote_key }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: the region is registered. A work request that still names it will fail.
        unsafe { sys::shim_rdma_region_free(self.handle) }
    }
}
