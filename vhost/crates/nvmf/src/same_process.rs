//! Tells connections that come from this process apart from those of other hosts.
//!
//! A guest uses the initiator even for a volume that its own daemon exports. The initiator's stores
//! and drives must open before other hosts are let in, and close after they have left.

use rustix::net::{
    AddressFamily, SocketFlags, SocketType, bind, getpeername, getsockname, socket_with,
};
use std::collections::HashSet;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

/// Whether the IP address is one of this host's. It costs far less than [`connections`].
pub fn is_local(mut address: SocketAddr) -> bool {
    address.set_port(0);
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)
        .is_ok_and(|probe| bind(probe, &address).is_ok())
}

/// The local and remote addresses of each of this process's connected IP sockets, and of each of
/// its initiator's RDMA queue pairs.
pub fn connections() -> HashSet<(SocketAddr, SocketAddr)> {
    let ends = |entry: std::fs::DirEntry| {
        let number = entry.file_name().to_str()?.parse().ok()?;
        // SAFETY: the descriptor may have been closed or reused since it was listed, which is
        // harmless because only its addresses are read.
        let fd = unsafe { BorrowedFd::borrow_raw(number) };
        Some((getsockname(fd).ok()?.try_into().ok()?, getpeername(fd).ok()??.try_into().ok()?))
    };
    std::fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(ends)
        .chain(rdma::outgoing())
        .collect()
}
