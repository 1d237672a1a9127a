//! A persistent reservation on a SCSI or NVMe drive, which is the only lock on a block device that
//! other hosts see. The drive itself then refuses their writes.
//!
//! It covers a whole logical unit or namespace, and outlives a host that dies.

use rustix::io::Errno;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use uuid::Uuid;

// From linux/pr.h.
const IOC_PR_REGISTER: libc::Ioctl = libc::_IOW::<Registration>(b'p' as u32, 200);
const IOC_PR_RESERVE: libc::Ioctl = libc::_IOW::<Reservation>(b'p' as u32, 201);
const IOC_PR_CLEAR: libc::Ioctl = libc::_IOW::<Clear>(b'p' as u32, 205);
const PR_FL_IGNORE_KEY: u32 = 1;
const PR_WRITE_EXCLUSIVE_REG_ONLY: u32 = 3;

#[repr(C)]
struct Registration {
    old_key: u64,
    new_key: u64,
    flags: u32,
    padding: u32,
}

#[repr(C)]
struct Reservation {
    key: u64,
    kind: u32,
    flags: u32,
}

#[repr(C)]
struct Clear {
    key: u64,
    flags: u32,
    padding: u32,
}

/// `BUSY` stands for a reservation conflict, and `OPNOTSUPP` for a refusal of the command.
fn ioctl<T>(file: &File, request: libc::Ioctl, argument: &T) -> Result<(), Errno> {
    /// A drive fails one command for each unit attention, as after another host's release. The
    /// kernel does not tell us whether that was the reason.
    const ATTEMPTS: usize = 4;
    for _ in 0..ATTEMPTS {
        // SAFETY: the kernel only reads the argument, and each request has its own structure.
        match unsafe { libc::ioctl(file.as_raw_fd(), request, std::ptr::from_ref(argument)) } {
            0 => return Ok(()),
            -1 => {
                return Err(match Errno::from_io_error(&std::io::Error::last_os_error()) {
                    Some(Errno::NOTTY | Errno::NOSYS | Errno::PERM | Errno::INVAL) => {
                        Errno::OPNOTSUPP
                    }
                    errno => errno.unwrap_or(Errno::IO),
                });
            }
            // The path to the drive has failed.
            0x1_0000.. => return Err(Errno::IO),
            // RESERVATION CONFLICT is 0x18 in SCSI. Older kernels also pass on NVMe's 0x83.
            status if matches!(status & 0x7ff, 0x18 | 0x83) => return Err(Errno::BUSY),
            _ => {}
        }
    }
    Err(Errno::OPNOTSUPP)
}

/// A drive tells hosts apart by their connections. The key only shows an administrator who it is.
fn host_key() -> u64 {
    let name = std::fs::read("/proc/sys/kernel/hostname").unwrap_or_default();
    Uuid::new_v5(&Uuid::NAMESPACE_DNS, name.trim_ascii()).as_u64_pair().0
}

/// Whether a reservation would cover this device and nothing else. The device mapper passes one on
/// to the whole drive beneath a logical volume, and does not register a path that appears later.
fn is_whole_drive(file: &File) -> bool {
    let Ok(stat) = rustix::fs::fstat(file) else { return false };
    let (major, minor) = (rustix::fs::major(stat.st_rdev), rustix::fs::minor(stat.st_rdev));
    Path::new(&format!("/sys/dev/block/{major}:{minor}/device")).exists()
}

/// Key 0 ends the registration.
fn register(file: &File, new_key: u64) -> Result<(), Errno> {
    let registration = Registration { old_key: 0, new_key, flags: PR_FL_IGNORE_KEY, padding: 0 };
    ioctl(file, IOC_PR_REGISTER, &registration)
}

/// Takes the reservation, or takes up again one that this host has left behind. With `by_force`,
/// other hosts lose theirs. Returns false if the device has no reservations that we can use.
pub(super) fn take(file: &File, by_force: bool) -> Result<bool, Errno> {
    if !is_whole_drive(file) {
        return Ok(false);
    }
    let key = host_key();
    let reserve = || {
        match register(file, key) {
            Err(Errno::OPNOTSUPP) => return Ok(false),
            result => result?,
        }
        if by_force {
            ioctl(file, IOC_PR_CLEAR, &Clear { key, flags: 0, padding: 0 })?;
            register(file, key)?;
        }
        let reservation = Reservation { key, kind: PR_WRITE_EXCLUSIVE_REG_ONLY, flags: 0 };
        ioctl(file, IOC_PR_RESERVE, &reservation).map(|()| true)
    };
    let result = reserve();
    // Any registered host may write, and a registration that reported an error may have taken
    // effect.
    if result != Ok(true) {
        let _ = release(file);
    }
    result
}

/// A reservation ends with its holder's registration.
pub(super) fn release(file: &File) -> Result<(), Errno> {
    register(file, 0)
}
