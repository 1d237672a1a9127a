//! This daemon's identity, which a store records as its owner, and the test of whether a recorded
//! owner still runs. When in doubt, an owner is taken to be alive.

use lvol::Process;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;
use uuid::Uuid;

/// Takes the place of the machine id, as in a container that has none of its own.
const MACHINE_ID_VARIABLE: &str = "PENSTOCK_MACHINE_ID";
const MACHINE_ID_FILES: [&str; 2] = ["/etc/machine-id", "/var/lib/dbus/machine-id"];
const MAX_HOST_NAME_CHARS: usize = 63;

fn read_line(path: &str) -> Option<String> {
    let text = std::fs::read_to_string(path).ok()?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty() && text != "uninitialized")
}

/// Nil if it cannot be read.
static BOOT_ID: LazyLock<Uuid> = LazyLock::new(|| {
    read_line("/proc/sys/kernel/random/boot_id").and_then(|id| id.parse().ok()).unwrap_or_default()
});

/// The host's secret. Only hashes of it reach a device, so no guest can learn it.
static KEY: LazyLock<Uuid> = LazyLock::new(|| {
    let given = std::env::var(MACHINE_ID_VARIABLE).ok().filter(|id| !id.is_empty());
    match given.or_else(|| MACHINE_ID_FILES.into_iter().find_map(read_line)) {
        Some(id) => Uuid::new_v5(&Uuid::NAMESPACE_OID, id.as_bytes()),
        None => {
            tracing::warn!(
                "this host has no machine id, so after a reboot its lvol stores count as another \
                 host's; run systemd-machine-id-setup, or set {MACHINE_ID_VARIABLE}"
            );
            Some(*BOOT_ID).filter(|id| !id.is_nil()).unwrap_or_else(Uuid::new_v4)
        }
    }
});

static THIS_PROCESS: LazyLock<Process> = LazyLock::new(|| {
    let host_name = read_line("/proc/sys/kernel/hostname").unwrap_or_default();
    let pid = std::process::id();
    Process {
        host_id: Uuid::new_v5(&KEY, b"lvol owner"),
        host_name: host_name.chars().take(MAX_HOST_NAME_CHARS).collect(),
        boot_id: *BOOT_ID,
        pid_namespace: std::fs::metadata("/proc/self/ns/pid").map_or(0, |link| link.ino()),
        pid,
        start_ticks: status_of(pid).map_or(0, |status| status.start_ticks),
    }
});

struct Status {
    is_zombie: bool,
    start_ticks: u64,
}

/// Reads fields 3 and 22 of `/proc/PID/stat`, which follow a name that may hold anything.
fn status_of(pid: u32) -> Option<Status> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    let is_zombie = matches!(fields.next()?, "Z" | "X");
    Some(Status { is_zombie, start_ticks: fields.nth(18)?.parse().ok()? })
}

pub fn this_process() -> Process {
    THIS_PROCESS.clone()
}

/// A keyed hash of the store's UUID.
pub fn proof(store: Uuid) -> Uuid {
    Uuid::new_v5(&KEY, &[b"lvol store", &store.as_bytes()[..]].concat())
}

/// True only if that is certain, which it never is of a process on another host.
pub fn has_ended(other: &Process) -> bool {
    let own = &*THIS_PROCESS;
    if other.host_id != own.host_id {
        return false;
    }
    if other.boot_id != own.boot_id {
        return !other.boot_id.is_nil() && !own.boot_id.is_nil();
    }
    if other.pid_namespace != own.pid_namespace {
        return false;
    }
    match (status_of(other.pid), libc::pid_t::try_from(other.pid)) {
        (Some(status), _) => status.is_zombie || status.start_ticks != other.start_ticks,
        // `/proc` may hide another user's process.
        (None, Ok(pid @ 1..)) => {
            // SAFETY: signal 0 only asks whether the process exists.
            let exists = unsafe { libc::kill(pid, 0) } == 0;
            !exists && std::io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH)
        }
        (None, _) => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn process_has_ended_only_if_this_host_can_tell() {
        let own = this_process();
        let earlier = Process { start_ticks: own.start_ticks - 1, ..own.clone() };
        assert!(!has_ended(&own));
        assert!(has_ended(&earlier));
        assert!(has_ended(&Process { pid: i32::MAX as u32, ..own.clone() }));
        assert!(has_ended(&Process { boot_id: Uuid::max(), ..own }));
        assert!(!has_ended(&Process { pid_namespace: 1, ..earlier.clone() }));
        assert!(!has_ended(&Process { host_id: Uuid::max(), boot_id: Uuid::max(), ..earlier }));
    }
}
