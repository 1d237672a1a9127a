//! Tells this process's own connections from other hosts'. A guest reaches a volume that its
//! own target exports through the initiator, whose stores and drives must open before other hosts
//! are let in, and close after they have left.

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

/// The local and remote address of each IP socket that is connected, and of each RDMA queue pair
/// of the initiator.
pub fn connections() -> HashSet<(SocketAddr, SocketAddr)> {
    let ends = |entry: std::fs::DirEntry| {
        let number = entry.file_name().to_str()?.parse().ok()?;
        // SAFETY: it may have been closed or used again since, but it is only asked for its names.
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
