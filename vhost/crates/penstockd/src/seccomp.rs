//! The system calls that the daemon may make. A filter outlives exec, so the list also covers an
//! upgrade: spawning the new binary, its loader, and its start-up.
//!
//! Any other call fails with ENOSYS, on which a newer libc falls back to an older call.

use libc::*;
use seccompiler::SeccompCmpOp::{self, Eq, MaskedEq};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule,
};
use std::collections::BTreeMap;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    /// Refuse unlisted system calls
    On,
    /// Allow them, and have the kernel log them
    Log,
    Off,
}

#[derive(Debug, thiserror::Error)]
pub enum SeccompError {
    #[error("--no-network needs the seccomp filter; leave --seccomp out")]
    NeededForNoNetwork,
    #[error("cannot install the seccomp filter: {0}; use --seccomp off")]
    Install(seccompiler::Error),
}

#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // I/O and waiting.
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev,
    SYS_preadv2, SYS_pwritev2, SYS_lseek, SYS_fsync, SYS_fdatasync, SYS_fallocate, SYS_ftruncate,
    SYS_io_uring_setup, SYS_io_uring_enter, SYS_io_uring_register,
    SYS_io_setup, SYS_io_submit, SYS_io_getevents, SYS_io_cancel, SYS_io_destroy,
    SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_ppoll, SYS_pselect6,
    SYS_eventfd2, SYS_timerfd_create, SYS_timerfd_settime, SYS_futex, SYS_sched_yield,
    // Files.
    SYS_name_to_handle_at,
    SYS_openat, SYS_close, SYS_close_range, SYS_dup, SYS_dup3, SYS_pipe2, SYS_fcntl, SYS_flock,
    SYS_fstat, SYS_newfstatat, SYS_statx, SYS_statfs, SYS_fstatfs, SYS_faccessat, SYS_faccessat2,
    SYS_getdents64, SYS_getcwd, SYS_readlinkat, SYS_mkdirat, SYS_unlinkat, SYS_renameat2,
    SYS_fchmod, SYS_fchmodat, SYS_fchown, SYS_fchownat, SYS_umask, SYS_lsetxattr, SYS_lremovexattr,
    // Sockets. Which ones can be made is checked below.
    SYS_bind, SYS_listen, SYS_accept4, SYS_connect, SYS_shutdown, SYS_getsockname, SYS_getpeername,
    SYS_getsockopt, SYS_setsockopt, SYS_recvfrom, SYS_recvmsg, SYS_sendto, SYS_sendmsg,
    // libc's resolver, for the names of Ceph's monitors.
    SYS_sendmmsg,
    // Memory.
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_msync, SYS_mlock,
    SYS_munlock, SYS_memfd_create, SYS_mbind, SYS_get_mempolicy, SYS_set_mempolicy, SYS_membarrier,
    // Threads, signals and time.
    SYS_set_tid_address, SYS_set_robust_list, SYS_rseq, SYS_exit, SYS_exit_group, SYS_prctl,
    SYS_sched_getaffinity, SYS_sched_setaffinity, SYS_getcpu, SYS_rt_sigaction, SYS_rt_sigprocmask,
    SYS_rt_sigreturn, SYS_rt_sigsuspend, SYS_rt_sigtimedwait, SYS_sigaltstack, SYS_tgkill,
    SYS_restart_syscall, SYS_clock_gettime, SYS_clock_getres, SYS_clock_nanosleep, SYS_nanosleep,
    SYS_gettimeofday, SYS_timer_create, SYS_timer_settime, SYS_timer_delete,
    // About itself.
    SYS_getpid, SYS_getppid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid,
    SYS_getgroups, SYS_getrusage, SYS_prlimit64, SYS_uname, SYS_sysinfo, SYS_getrandom,
    // An upgrade.
    SYS_execve, SYS_wait4, SYS_waitid, SYS_kill, SYS_pidfd_open, SYS_pidfd_send_signal,
    SYS_capget, SYS_capset, SYS_seccomp,
];

/// Calls that newer architectures have only in their later forms.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const OLDER_FORMS: &[c_long] = &[
    SYS_open, SYS_stat, SYS_lstat, SYS_access, SYS_readlink, SYS_mkdir, SYS_unlink, SYS_rename,
    SYS_renameat, SYS_chmod, SYS_lchown, SYS_dup2, SYS_pipe, SYS_poll, SYS_epoll_create,
    SYS_epoll_wait, SYS_time, SYS_vfork, SYS_arch_prctl,
];
#[cfg(not(target_arch = "x86_64"))]
const OLDER_FORMS: &[c_long] = &[];

const NAMESPACES: c_int = CLONE_NEWNS
    | CLONE_NEWCGROUP
    | CLONE_NEWUTS
    | CLONE_NEWIPC
    | CLONE_NEWUSER
    | CLONE_NEWPID
    | CLONE_NEWNET;
/// The byte of an ioctl's number that names its driver, and its value for those that we use.
const IOCTL_KIND: SeccompCmpOp = MaskedEq(0xff00);
const BLOCK_IOCTLS: u64 = 0x12 << 8;
const RESERVATION_IOCTLS: u64 = (b'p' as u64) << 8;
const VFIO_IOCTLS: u64 = (b';' as u64) << 8;
const RDMA_IOCTLS: u64 = 0x1b << 8;

type Rules = BTreeMap<c_long, Vec<SeccompRule>>;

fn argument(index: u8, test: SeccompCmpOp, value: u64) -> SeccompRule {
    let condition = SeccompCondition::new(index, SeccompCmpArgLen::Dword, test, value);
    SeccompRule::new(vec![condition.expect("a call has that argument")]).expect("it is not empty")
}

fn allowed(has_network: bool) -> Rules {
    let unix = || vec![argument(0, Eq, AF_UNIX as u64)];
    let mut sockets = unix();
    let mut ioctls = [BLOCK_IOCTLS, RESERVATION_IOCTLS, VFIO_IOCTLS]
        .map(|kind| argument(1, IOCTL_KIND, kind))
        .to_vec();
    ioctls.extend([FIONBIO, FIONREAD, FIOCLEX, TCGETS].map(|code| argument(1, Eq, code)));
    if has_network {
        // Netlink is how libc and rdma-core list addresses and devices.
        sockets.extend([AF_INET, AF_INET6, AF_NETLINK].map(|it| argument(0, Eq, it as u64)));
        ioctls.push(argument(1, IOCTL_KIND, RDMA_IOCTLS));
    }
    let checked = [
        (SYS_socket, sockets),
        (SYS_socketpair, unix()),
        (SYS_ioctl, ioctls),
        // clone3 is left out, since a filter cannot see its flags.
        (SYS_clone, vec![argument(0, MaskedEq(NAMESPACES as u64), 0)]),
    ];
    ALLOWED.iter().chain(OLDER_FORMS).map(|&call| (call, Vec::new())).chain(checked).collect()
}

fn apply(rules: Rules, listed: SeccompAction, other: SeccompAction) -> seccompiler::Result<()> {
    let filter = SeccompFilter::new(rules, other, listed, std::env::consts::ARCH.try_into()?)?;
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter)?)
}

/// With no `mode`, a host that allows no filter only gets a warning. With one, that is an error.
pub fn install(mode: Option<Mode>, has_network: bool) -> Result<(), SeccompError> {
    // Only the filter keeps the network away.
    let mode = mode.or((!has_network).then_some(Mode::On));
    if !has_network && mode != Some(Mode::On) {
        return Err(SeccompError::NeededForNoNetwork);
    }
    let unlisted = match mode.unwrap_or(Mode::On) {
        Mode::On => SeccompAction::Errno(ENOSYS as u32),
        Mode::Log => SeccompAction::Log,
        Mode::Off => return Ok(()),
    };
    // The second filter refuses further ones, in a way that tells an upgraded process that it has
    // inherited ours. Otherwise each upgrade would add to the cost of every call.
    let installed = apply(allowed(has_network), SeccompAction::Allow, unlisted).and_then(|()| {
        let again = [(SYS_seccomp, Vec::new())].into();
        apply(again, SeccompAction::Errno(EALREADY as u32), SeccompAction::Allow)
    });
    match installed {
        Ok(()) => {}
        Err(seccompiler::Error::Seccomp(cause)) if cause.raw_os_error() == Some(EALREADY) => {}
        Err(cause) if mode.is_none() => tracing::warn!("running with no seccomp filter: {cause}"),
        Err(cause) => return Err(SeccompError::Install(cause)),
    }
    Ok(())
}
