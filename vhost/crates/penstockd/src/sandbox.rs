//! Gives up the user, capabilities and system calls that the daemon does not need.
//!
//! All of these belong to a thread, so they are dropped before a second thread starts. An upgrade's
//! new process inherits them, so each step must also pass where it has been taken already.

use crate::cli::Flags;
use crate::{paths, seccomp};
use nix::unistd::{self, Gid, Group, Uid, User};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use std::ffi::CString;

#[derive(Debug, thiserror::Error)]
pub enum SandboxError {
    #[error("cannot drop capabilities: {0}")]
    Capabilities(rustix::io::Errno),
    #[error("cannot become {user}: {cause}; start as root, or leave --user out")]
    ChangeUser { user: String, cause: Box<dyn std::error::Error> },
    #[error(
        "this user cannot give sockets to another, or to a group that it is not in; start as root, \
         or change --socket-owner and --socket-group"
    )]
    CannotChownSockets,
    #[error(transparent)]
    Seccomp(#[from] seccomp::SeccompError),
}

/// To pin memory for VFIO and io_uring.
const FOR_ANY_USER: CapabilitySet = CapabilitySet::IPC_LOCK;
/// To give a socket away, and change its mode afterwards.
const FOR_SOCKETS: CapabilitySet = CapabilitySet::CHOWN.union(CapabilitySet::FOWNER);
/// To open anyone's image, and to place memory on a NUMA node.
const FOR_ROOT: CapabilitySet = CapabilitySet::DAC_OVERRIDE.union(CapabilitySet::SYS_NICE);

pub fn parse_user(text: &str) -> Result<User, &'static str> {
    let found = match text.parse() {
        Ok(uid) => User::from_uid(Uid::from_raw(uid)),
        Err(_) => User::from_name(text),
    };
    found.ok().flatten().ok_or("there is no such user; `getent passwd` lists them")
}

/// A number needs no entry in the user database, as for chown.
pub fn parse_uid(text: &str) -> Result<u32, &'static str> {
    text.parse().or_else(|_| Ok(parse_user(text)?.uid.as_raw()))
}

pub fn parse_gid(text: &str) -> Result<u32, &'static str> {
    let by_name = || Some(Group::from_name(text).ok()??.gid.as_raw());
    text.parse().ok().or_else(by_name).ok_or("there is no such group; `getent group` lists them")
}

pub fn parse_mode(text: &str) -> Result<u32, &'static str> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|&mode| mode <= 0o777);
    mode.ok_or("write permission bits in octal, such as 660")
}

pub fn enter(flags: &Flags) -> Result<(), SandboxError> {
    let gives_sockets_away =
        flags.socket_owner.is_some_and(|owner| owner != final_uid(flags).as_raw());
    let kept = match &flags.user {
        None => FOR_ANY_USER | FOR_SOCKETS | FOR_ROOT,
        Some(_) if gives_sockets_away => FOR_ANY_USER | FOR_SOCKETS,
        Some(_) => FOR_ANY_USER,
    };
    let failed = SandboxError::Capabilities;
    narrow_bounding_set(kept).map_err(failed)?;
    if let Some(user) = flags.user.as_ref().filter(|user| user.uid != Uid::effective()) {
        change_user(user, flags)
            .map_err(|cause| SandboxError::ChangeUser { user: user.name.clone(), cause })?;
    }
    let held = keep_only(kept).map_err(failed)?;
    let is_ours =
        |gid| gid == Gid::effective() || unistd::getgroups().is_ok_and(|all| all.contains(&gid));
    let needs_chown =
        gives_sockets_away || flags.socket_group.is_some_and(|gid| !is_ours(Gid::from_raw(gid)));
    if needs_chown && !held.contains(CapabilitySet::CHOWN) {
        return Err(SandboxError::CannotChownSockets);
    }
    thread::set_no_new_privs(true).map_err(failed)?;
    Ok(seccomp::install(flags.seccomp, !flags.no_network)?)
}

fn final_uid(flags: &Flags) -> Uid {
    flags.user.as_ref().map_or_else(Uid::effective, |user| user.uid)
}

/// Without CAP_SETPCAP the bounding set cannot shrink. `no_new_privs` then keeps an exec from using
/// it.
fn narrow_bounding_set(kept: CapabilitySet) -> rustix::io::Result<()> {
    if !thread::capabilities(None)?.effective.contains(CapabilitySet::SETPCAP) {
        return Ok(());
    }
    let all = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    all.filter(|&one| !kept.contains(one) && thread::capability_is_in_bounding_set(one) == Ok(true))
        .try_for_each(thread::remove_capability_from_bounding_set)
}

fn change_user(user: &User, flags: &Flags) -> Result<(), Box<dyn std::error::Error>> {
    let mut groups = unistd::getgrouplist(&CString::new(user.name.as_str())?, user.gid)?;
    // A member can give a socket to its group with no capability.
    groups.extend(flags.socket_group.map(Gid::from_raw));
    unistd::setgroups(&groups)?;
    paths::make_system_dirs_for(flags, user.uid.as_raw(), user.gid.as_raw())?;
    unistd::setresgid(user.gid, user.gid, user.gid)?;
    thread::set_keep_capabilities(true)?;
    unistd::setresuid(user.uid, user.uid, user.uid)?;
    Ok(thread::set_keep_capabilities(false)?)
}

/// Drops all capabilities but `kept`, and returns those of them that the process has. They are made
/// ambient, so that they last through an upgrade.
fn keep_only(kept: CapabilitySet) -> rustix::io::Result<CapabilitySet> {
    let held = thread::capabilities(None)?.permitted & kept;
    let inheritable = if Uid::effective().is_root() { CapabilitySet::empty() } else { held };
    thread::set_capabilities(
        None,
        CapabilitySets { effective: held, permitted: held, inheritable },
    )?;
    inheritable
        .iter()
        .try_for_each(|one| thread::configure_capability_in_ambient_set(one, true))?;
    Ok(held)
}
