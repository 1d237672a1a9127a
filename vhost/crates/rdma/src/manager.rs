//! The connection manager: addresses, and the events that make and end connections.

use crate::sys::{self, Handle, check_handle, check_status};
use crate::{Error, cannot};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

/// The values of `enum rdma_cm_event_type`.
mod kind {
    pub const ADDR_RESOLVED: u32 = 0;
    pub const ADDR_ERROR: u32 = 1;
    pub const ROUTE_RESOLVED: u32 = 2;
    pub const ROUTE_ERROR: u32 = 3;
    pub const CONNECT_REQUEST: u32 = 4;
    pub const CONNECT_ERROR: u32 = 6;
    pub const UNREACHABLE: u32 = 7;
    pub const REJECTED: u32 = 8;
    pub const ESTABLISHED: u32 = 9;
    pub const DISCONNECTED: u32 = 10;
    pub const DEVICE_REMOVAL: u32 = 11;
    pub const ADDR_CHANGE: u32 = 14;
}

/// Identifies a [`CmId`] for as long as that lives.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CmIdKey(Handle);

/// Identifies a device for as long as a [`CmId`] on it lives.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Device(pub(crate) Handle);

/// A peer's request to a listener for a connection.
pub struct Request {
    pub id: Arc<CmId>,
    pub private: Vec<u8>,
    /// How many RDMA reads the peer can serve at once.
    pub reads: u8,
}

pub enum Event {
    /// The address or the route has been resolved.
    Resolved,
    Request(Request),
    /// Carries the peer's private data, if we asked for the connection.
    Established(Vec<u8>),
    /// Carries the peer's private data, which is empty or all zeroes if nothing listens there.
    Rejected(Vec<u8>),
    Disconnected,
    DeviceRemoved,
    Failed(io::Error),
}

/// The channel on which the events of some [`CmId`]s arrive. Its descriptor is readable while an
/// event is pending.
pub struct EventChannel {
    handle: Handle,
    fd: RawFd,
}

impl EventChannel {
    pub fn new() -> Result<Arc<Self>, Error> {
        crate::check_host()?;
        let mut fd = -1;
        // SAFETY: the libraries are loaded.
        match check_handle(unsafe { sys::shim_rdma_events_new(&mut fd) }) {
            Ok(handle) => Ok(Arc::new(Self { handle, fd })),
            Err(cause) if cause.raw_os_error() == Some(libc::ENODEV) => Err(Error::NoDevice),
            Err(cause) => Err(Error::Os("open /dev/infiniband/rdma_cm", cause)),
        }
    }

    /// Returns the next event and the identifier that it concerns, which for a request is the
    /// listener's. It never blocks.
    pub fn next(self: &Arc<Self>) -> Result<Option<(CmIdKey, Event)>, Error> {
        loop {
            let private = [0; 255];
            let mut raw = sys::Event {
                id: None,
                listener: None,
                kind: 0,
                status: 0,
                reads: 0,
                private_bytes: 0,
                private,
            };
            // SAFETY: the channel is alive.
            match check_status(unsafe { sys::shim_rdma_events_next(self.handle, &mut raw) }) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(None),
                other => other.map_err(cannot("read an event"))?,
            };
            let handle = raw.id.expect("an event has an identifier");
            let private = raw.private[..raw.private_bytes.into()].to_vec();
            let event = match raw.kind {
                kind::ADDR_RESOLVED | kind::ROUTE_RESOLVED => Event::Resolved,
                kind::CONNECT_REQUEST => {
                    let id = Arc::new(CmId { handle, _events: self.clone() });
                    Event::Request(Request { id, private, reads: raw.reads })
                }
                kind::ADDR_ERROR | kind::ROUTE_ERROR | kind::CONNECT_ERROR | kind::UNREACHABLE => {
                    Event::Failed(io::Error::from_raw_os_error(match raw.status {
                        ..0 => -raw.status,
                        _ => libc::EHOSTUNREACH,
                    }))
                }
                kind::REJECTED => Event::Rejected(private),
                kind::ESTABLISHED => Event::Established(private),
                kind::DISCONNECTED => Event::Disconnected,
                kind::DEVICE_REMOVAL => Event::DeviceRemoved,
                kind::ADDR_CHANGE => Event::Failed(ErrorKind::AddrNotAvailable.into()),
                _ => continue,
            };
            return Ok(Some((
                CmIdKey(
                    raw.listener.filter(|_| raw.kind == kind::CONNECT_REQUEST).unwrap_or(handle),
                ),
                event,
            )));
        }
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps it open.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: each of its identifiers holds a reference, so none is left.
        unsafe { sys::shim_rdma_events_free(self.handle) }
    }
}

/// A connection manager identifier. Like a TCP socket, it is either a listener or one end of a
/// connection.
pub struct CmId {
    pub(crate) handle: Handle,
    _events: Arc<EventChannel>,
}

impl CmId {
    fn new(events: &Arc<EventChannel>) -> Result<Arc<Self>, Error> {
        // SAFETY: the channel is alive.
        let handle = check_handle(unsafe { sys::shim_rdma_id_new(events.handle) });
        let handle = handle.map_err(cannot("make an identifier"))?;
        Ok(Arc::new(Self { handle, _events: events.clone() }))
    }

    pub fn listen(events: &Arc<EventChannel>, address: SocketAddr) -> Result<Arc<Self>, Error> {
        const BACKLOG: i32 = 256;
        let id = Self::new(events)?;
        // SAFETY: the identifier is alive.
        match check_status(unsafe {
            sys::shim_rdma_listen(id.handle, &raw_address(address), BACKLOG)
        }) {
            Ok(_) => Ok(id),
            Err(cause) => Err(match cause.raw_os_error() {
                Some(libc::ENODEV | libc::EADDRNOTAVAIL) => Error::NotLocal(address),
                _ => Error::Os("listen", cause),
            }),
        }
    }

    /// Starts to look for the device that leads to `peer`. After [`Event::Resolved`], call
    /// [`resolve_route`](Self::resolve_route) and wait for another.
    pub fn resolve(
        events: &Arc<EventChannel>,
        source: Option<IpAddr>,
        peer: SocketAddr,
        timeout: Duration,
    ) -> Result<Arc<Self>, Error> {
        let id = Self::new(events)?;
        let (from, to) = (source.map(|ip| raw_address((ip, 0).into())), raw_address(peer));
        // SAFETY: the identifier is alive.
        check_status(unsafe {
            sys::shim_rdma_resolve_address(id.handle, from.as_ref(), &to, ms(timeout))
        })
        .map_err(|cause| Error::NoRoute(peer, cause))?;
        Ok(id)
    }

    pub fn resolve_route(&self, timeout: Duration) -> Result<(), Error> {
        // SAFETY: the identifier is alive.
        let result =
            check_status(unsafe { sys::shim_rdma_resolve_route(self.handle, ms(timeout)) });
        result.map(drop).map_err(|cause| Error::NoRoute(self.peer_address(), cause))
    }

    /// Rejects a [`Request`]. Errors are ignored, since they mean that the peer has gone.
    pub fn reject(&self, private: &[u8]) {
        // SAFETY: the identifier is alive, and no more than the slice is read.
        unsafe { sys::shim_rdma_reject(self.handle, private.as_ptr(), private.len() as u8) };
    }

    pub fn key(&self) -> CmIdKey {
        CmIdKey(self.handle)
    }

    /// `None` until it is resolved, and for a listener on every address.
    pub fn device(&self) -> Option<Device> {
        // SAFETY: the identifier is alive.
        unsafe { sys::shim_rdma_device(self.handle) }.map(Device)
    }

    pub fn local_address(&self) -> SocketAddr {
        self.address(false)
    }

    pub fn peer_address(&self) -> SocketAddr {
        self.address(true)
    }

    fn address(&self, of_peer: bool) -> SocketAddr {
        let mut raw_address = sys::Address::default();
        // SAFETY: the identifier is alive.
        unsafe { sys::shim_rdma_address(self.handle, of_peer.into(), &mut raw_address) };
        match raw_address.ip {
            ip if raw_address.is_v6 => {
                SocketAddrV6::new(ip.into(), raw_address.port, 0, raw_address.scope).into()
            }
            [a, b, c, d, ..] => ([a, b, c, d], raw_address.port).into(),
        }
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: a queue pair holds a reference, so none is left. Each event was acknowledged as
        // it was read.
        unsafe { sys::shim_rdma_id_free(self.handle) }
    }
}

fn ms(duration: Duration) -> i32 {
    duration.as_millis().try_into().unwrap_or(i32::MAX)
}

fn raw_address(address: SocketAddr) -> sys::Address {
    let mut raw_address = sys::Address { port: address.port(), ..Default::default() };
    match address.ip() {
        IpAddr::V4(ip) => raw_address.ip[..4].copy_from_slice(&ip.octets()),
        IpAddr::V6(ip) => raw_address.ip = ip.octets(),
    }
    if let SocketAddr::V6(address) = address {
        (raw_address.is_v6, raw_address.scope) = (true, address.scope_id());
    }
    raw_address
}
