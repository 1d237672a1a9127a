//! What can go wrong in configuring the target. The result of a host's command is an
//! [`nvme_spec::Status`] instead.

use crate::subsystem::MAX_CONTROLLER_ID;
use crate::{Address, Kind};
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    NotFound(#[from] Missing),
    #[error(transparent)]
    Exists(#[from] Duplicate),
    #[error(transparent)]
    Invalid(#[from] InvalidArgument),
    #[error("{what}: {cause}{}", fix(cause))]
    Os { what: String, cause: std::io::Error },
    #[error(transparent)]
    Name(#[from] fabrics::nqn::Invalid),
    #[error(transparent)]
    Bdev(#[from] bdev::Error),
}

fn fix(cause: &std::io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::ENOSYS | libc::EAFNOSUPPORT) => {
            "; penstockd may not make such sockets, as after an upgrade in place from a release \
             without NVMe over Fabrics; restart it, and leave --no-network out"
        }
        Some(libc::EADDRINUSE) => "; choose another trsvcid, or stop what listens there",
        Some(libc::EADDRNOTAVAIL) => "; give an address of this host as traddr",
        Some(libc::EACCES) => "; choose a trsvcid of 1024 or more",
        _ => "",
    }
}

impl Error {
    pub fn os(what: impl Into<String>, cause: impl Into<std::io::Error>) -> Self {
        Self::Os { what: what.into(), cause: cause.into() }
    }

    pub fn errno(&self) -> i32 {
        match self {
            Self::NotFound(_) => libc::ENODEV,
            Self::Exists(_) => libc::EEXIST,
            Self::Invalid(_) | Self::Name(_) => libc::EINVAL,
            Self::Os { cause, .. } => cause.raw_os_error().unwrap_or(libc::EIO),
            Self::Bdev(error) => error.errno(),
        }
    }
}

/// Something that a call names does not exist.
#[derive(Debug, thiserror::Error)]
pub enum Missing {
    #[error("there is no {} transport; call nvmf_create_transport first", .0.name())]
    Transport(Kind),
    #[error("there is no subsystem {0:?}; nvmf_get_subsystems lists them")]
    Subsystem(String),
    #[error("{nqn} has no namespace {nsid}; nvmf_get_subsystems lists them")]
    Namespace { nqn: String, nsid: u32 },
    #[error("{nqn} has no host {host:?}; nvmf_get_subsystems lists them")]
    Host { nqn: String, host: String },
    #[error("{nqn} does not listen on {address}; nvmf_subsystem_get_listeners shows where it does")]
    Listener { nqn: String, address: Address },
    /// This host has no RDMA library or no RDMA device.
    #[error(transparent)]
    Rdma(rdma::Error),
}

/// Something that a call would create exists already.
#[derive(Debug, thiserror::Error)]
pub enum Duplicate {
    #[error("the {} transport exists already; nvmf_get_transports shows it", .0.name())]
    Transport(Kind),
    #[error("{0} already names a subsystem; delete that one or choose another")]
    Subsystem(String),
    #[error("{nqn} has a namespace {nsid} already; remove it or choose another nsid")]
    Namespace { nqn: String, nsid: u32 },
    #[error("namespace {nsid} of {nqn} has the same uuid, nguid or eui64; give other ones")]
    NamespaceIdentifier { nqn: String, nsid: u32 },
    #[error("{nqn} listens on {address} already")]
    Listener { nqn: String, address: Address },
}

/// A call asks for something that cannot be done. `name` is always that of an RPC parameter.
#[derive(Debug, thiserror::Error)]
pub enum InvalidArgument {
    #[error("{name} is {value}; give {min} to {max}")]
    OutOfRange { name: &'static str, value: u32, min: u32, max: u32 },
    #[error("{name} is {text:?}; give up to {max_len} ASCII characters")]
    Text { name: &'static str, text: String, max_len: usize },
    #[error("give a power of two as max_io_size, and a multiple of 16 as in_capsule_data_size")]
    UnalignedSizes { max_io_bytes: u32, in_capsule_bytes: u32 },
    #[error("for RDMA, give a max_io_size of at most {max_bytes}")]
    RdmaIoSize { max_bytes: usize },
    #[error(
        "min_cntlid is {min} and max_cntlid {max}; give a range within 1 to {MAX_CONTROLLER_ID}"
    )]
    ControllerIds { min: u16, max: u16 },
    #[error("{nqn} has no room for namespace {nsid}; its ids end at {max}")]
    NamespaceId { nqn: String, nsid: u32, max: u32 },
    #[error("only the listeners of the discovery subsystem can change; name another")]
    DiscoverySubsystem,
    #[error(
        "the reservation in {path:?} is damaged ({cause}); delete that file once only one host \
         uses the namespace"
    )]
    DamagedReservation { path: PathBuf, cause: serde_json::Error },
    #[error(transparent)]
    Rdma(rdma::Error),
}
