//! Reliable RDMA connections, built on rdma-core's libraries, which are loaded at first use.
//!
//! An [`EventChannel`] and a [`CmId`] find a peer and connect a [`QueuePair`] to it. Each
//! [`WorkRequest`] names an [`Sge`] in a [`MemoryRegion`], and completes on a [`CompletionQueue`].
//!
//! Each object keeps alive the objects that it was made from. The device checks each SGE against
//! its region, and a region's bytes are accessed only as segments, so no order of calls here is
//! unsound.

mod completions;
mod manager;
mod memory;
mod pages;
mod pair;
mod sys;

pub use completions::{Batch, CompletionQueue, WorkCompletion};
pub use manager::{CmId, CmIdKey, Device, Event, EventChannel, Request};
pub use memory::{Access, Limits, MemoryRegion, ProtectionDomain, RemoteAddress, Sge};
pub use pages::{PageAllocator, PageRun};
pub use pair::{QueuePair, ReceiveQueue, SharedReceiveQueue, WorkRequest, outgoing};

use std::ffi::CStr;
use std::io;
use std::net::SocketAddr;
use std::sync::OnceLock;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("RDMA needs rdma-core ({0}); install librdmacm1 and ibverbs-providers, or use TCP")]
    NoLibrary(String),
    #[error(
        "this host has no RDMA device that can be used; see `rdma link`, install \
         ibverbs-providers and load the module rdma_ucm, or use TCP"
    )]
    NoDevice,
    #[error("no RDMA device has the address {0}; see `rdma link` and `ip address`")]
    NotLocal(SocketAddr),
    #[error("no RDMA device leads to {0} ({1})")]
    NoRoute(SocketAddr, io::Error),
    #[error(
        "cannot register {mib} MiB with the RDMA device ({cause}); raise the locked-memory limit, \
         as with LimitMEMLOCK=infinity"
    )]
    Register { mib: usize, cause: io::Error },
    #[error(transparent)]
    Memory(#[from] dma::Error),
    #[error("cannot {0} for RDMA: {1}")]
    Os(&'static str, io::Error),
}

fn cannot(what: &'static str) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Os(what, cause)
}

/// Fails, with the reason, on a host that cannot do RDMA.
pub fn check_host() -> Result<(), Error> {
    static MISSING: OnceLock<Option<String>> = OnceLock::new();
    // SAFETY: it runs once and before any other call, and gives null or a C string.
    let missing = MISSING.get_or_init(|| unsafe {
        let reason = sys::shim_rdma_load();
        (!reason.is_null()).then(|| CStr::from_ptr(reason).to_string_lossy().into_owned())
    });
    if let Some(reason) = missing {
        return Err(Error::NoLibrary(reason.clone()));
    }
    // SAFETY: the libraries are loaded.
    match unsafe { sys::shim_rdma_device_count() } {
        ..=0 => Err(Error::NoDevice),
        _ => Ok(()),
    }
}
