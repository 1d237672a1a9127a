//! The process at the other end of a controller's socket.

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

/// `None` for a process outside our PID namespace, which rustix's `socket_peercred` cannot express.
pub fn pid(socket: &UnixStream) -> Option<Pid> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes, which is the size of `peer`.
    let status = unsafe {
        let place = (&raw mut peer).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut len)
    };
    Pid::from_raw(peer.pid).filter(|_| status == 0)
}

/// The peer's folder in /proc.
pub fn folder(socket: &UnixStream) -> io::Result<PathBuf> {
    // A /proc of another PID namespace would show some other process under that number.
    let is_ours = std::fs::read_link("/proc/self")? == Path::new(&std::process::id().to_string());
    match pid(socket).filter(|_| is_ours) {
        Some(pid) => Ok(format!("/proc/{}", pid.as_raw_nonzero()).into()),
        None => Err(io::Error::other("it is in another PID namespace")),
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("refused the QEMU of domain {peer}, since the disk is attached to domain {owner}")]
    OtherDomain { peer: String, owner: String },
    #[error("refused a connection whose process has ended, since its domain cannot be told")]
    Ended,
}

/// Refuses a QEMU that AppArmor confines as some other domain than one of `domains`, which are
/// UUIDs. AppArmor itself does not check connections to a socket on most kernels, and all domains
/// run as one user. Without any domain, all peers are admitted.
pub fn check_domain(socket: &UnixStream, domains: &[String]) -> Result<(), Refusal> {
    if domains.is_empty() {
        return Ok(());
    }
    let label = folder(socket)
        .and_then(|folder| std::fs::read_to_string(folder.join("attr/apparmor/current")));
    match label {
        Ok(label) => check_label(&label, domains),
        Err(_) if pid(socket).map(test_kill_process) == Some(Err(Errno::SRCH)) => {
            Err(Refusal::Ended)
        }
        Err(_) => Ok(()),
    }
}

fn check_label(label: &str, domains: &[String]) -> Result<(), Refusal> {
    const UUID_BYTES: usize = 36;
    match label.strip_prefix("libvirt-").and_then(|rest| rest.get(..UUID_BYTES)) {
        Some(peer) if !domains.iter().any(|domain| domain.eq_ignore_ascii_case(peer)) => {
            Err(Refusal::OtherDomain { peer: peer.into(), owner: domains.join(" and ") })
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_label_of_another_domain_is_refused() {
        let [owner, peer] = ["a", "b"].map(|it| format!("{it}1b2c3d4-0000-4000-8000-000000000000"));
        let check = |label: &str| check_label(label, std::slice::from_ref(&owner));
        assert_eq!(check(&format!("libvirt-{} (enforce)\n", owner.to_uppercase())), Ok(()));
        assert_eq!(check("unconfined\n"), Ok(()));
        assert_eq!(check("libvirtd (enforce)\n"), Ok(()));
        let refused = check(&format!("libvirt-{peer}//passt (enforce)\n"));
        assert_eq!(refused, Err(Refusal::OtherDomain { peer, owner }));
    }
}
