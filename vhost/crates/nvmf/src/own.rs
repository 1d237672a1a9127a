//! Tells this process's own connections from other hosts'. A guest reaches a volume that its
//! own target exports through the initiator, whose stores and drives must open before other hosts
//! are let in, and close after they have left.

use rustix::net::{getpeername, getsockname};
use std::collections::HashSet;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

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
