//! Fences off targets that were killed on this host. Ceph takes 30 s to give a silent client up,
//! and until then its lock stands and its last writes may still arrive.
//!
//! Each writer registers in an attribute of the image's header, with the name of an abstract socket
//! that lives as long as its process. A client is fenced only when that socket is gone: never for
//! being slow.

use super::api::{self, c_string, check};
use super::image::{Image, IoContext};
use std::ffi::{CStr, CString};
use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::ptr::{null, null_mut};
use std::sync::{Arc, OnceLock};
use uuid::Uuid;

/// A registration is an extended attribute whose name is this and the client's number.
const PREFIX: &str = "penstock.client.";

/// The prefix of the socket names that we can probe: those of this boot and network namespace.
fn scope() -> io::Result<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let namespace = std::fs::read_link("/proc/self/ns/net")?;
    Ok(format!("penstock/{}/{}/", boot.trim(), namespace.display()))
}

/// The name of this process's socket.
fn own_socket(scope: &str) -> io::Result<&'static str> {
    static SOCKET: OnceLock<(String, UnixDatagram)> = OnceLock::new();
    let name = format!("{scope}{}", Uuid::new_v4().simple());
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
    Ok(&SOCKET.get_or_init(|| (name, socket)).0)
}

fn is_gone(socket: &str) -> bool {
    let connect =
        || UnixDatagram::unbound()?.connect_addr(&SocketAddr::from_abstract_name(socket)?);
    connect().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

/// The number and socket name of each registered client.
pub fn registered_clients(pool: &IoContext, header: &CStr) -> io::Result<Vec<(u64, String)>> {
    attributes(pool, header, PREFIX)
}

/// The client and value of each attribute that is named by `prefix` and a client's number.
pub fn attributes(pool: &IoContext, header: &CStr, prefix: &str) -> io::Result<Vec<(u64, String)>> {
    let (api, mut list, mut found) = (pool.connection.api, null_mut(), Vec::new());
    let (mut name, mut value, mut len) = (null(), null(), 0);
    // SAFETY: the pool is open. Each name is a C string and each value has `len` bytes, until the
    // next call on the list.
    unsafe {
        check((api.rados_getxattrs)(pool.handle, header.as_ptr(), &mut list))?;
        while (api.rados_getxattrs_next)(list, &mut name, &mut value, &mut len) == 0
            && !name.is_null()
        {
            if let Some(Ok(client)) = api::owned(name).strip_prefix(prefix).map(str::parse)
                && len > 0
            {
                let bytes = std::slice::from_raw_parts(value.cast(), len);
                found.push((client, String::from_utf8_lossy(bytes).into_owned()));
            }
        }
        (api.rados_getxattrs_end)(list);
    }
    Ok(found)
}

/// One client's attribute. Dropping it takes it off the image.
pub struct ClientAttribute {
    pool: Arc<IoContext>,
    header: CString,
    name: CString,
}

impl ClientAttribute {
    pub fn named(image: &Image, header: &CStr, prefix: &str, client: u64) -> io::Result<Self> {
        let name = c_string(&format!("{prefix}{client}"))?;
        Ok(Self { pool: image.pool.clone(), header: header.into(), name })
    }

    pub fn set(&self, value: &str) -> io::Result<()> {
        let Self { pool, header, name } = self;
        let set = pool.connection.api.rados_setxattr;
        // SAFETY: the pool is open, the names are C strings, and the value has that length.
        check(unsafe {
            set(pool.handle, header.as_ptr(), name.as_ptr(), value.as_ptr().cast(), value.len())
        })
    }

    /// Fences the image's dead clients, unregisters those that have left, and registers us.
    pub fn register_client(image: &Image) -> io::Result<Self> {
        let (pool, header, scope) = (&image.pool, image.header()?, scope()?);
        // In this order, since a client watches before it registers.
        let (clients, watchers) = (registered_clients(pool, &header)?, image.watchers()?);
        for (client, socket) in clients {
            if let Some((_, address)) = watchers.iter().find(|(watcher, _)| *watcher == client) {
                if !(socket.starts_with(&scope) && is_gone(&socket)) {
                    continue;
                }
                pool.connection.blocklist(address)?;
                tracing::info!("fenced the dead client {address} off {:?}", image.spec);
            }
            drop(Self::named(image, &header, PREFIX, client)?);
        }
        let attribute = Self::named(image, &header, PREFIX, pool.connection.client())?;
        attribute.set(own_socket(&scope)?)?;
        Ok(attribute)
    }
}

impl Drop for ClientAttribute {
    fn drop(&mut self) {
        let Self { pool, header, name } = self;
        // SAFETY: the pool is open, and the names are C strings. If it fails, the next client to
        // open the image removes the attribute.
        unsafe { (pool.connection.api.rados_rmxattr)(pool.handle, header.as_ptr(), name.as_ptr()) };
    }
}
