//! The pinned regions of all guests. A guest gives each of its controllers the same memory, and
//! they share one mapping of it, so that it is pinned once. It stays pinned while any of them has it.

use dma::Mapping;
use reactor::EventFd;
use rustix::fs::fstat;
use rustix::process::Pid;
use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, LazyLock, Mutex, Weak};

/// Why guest memory cannot be pinned. Its data is then copied.
#[derive(Debug, thiserror::Error)]
pub enum PinError {
    #[error("the host has too little memory to pin {missing_mib} MiB more")]
    LowMemory { missing_mib: i64 },
    #[error(transparent)]
    Dma(#[from] dma::Error),
    #[error(transparent)]
    Os(#[from] io::Error),
}

/// Identifies a region. The process is part of it because the inode numbers of memory files can
/// wrap around, and two guests must never be taken for one.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    process: Pid,
    device: u64,
    inode: u64,
    offset_bytes: u64,
    len_bytes: u64,
}

/// It is locked while its region is being pinned, so that the guest's other controllers wait.
type Slot = Arc<Mutex<Weak<Mapping>>>;

static SLOTS: LazyLock<Mutex<HashMap<Key, Slot>>> = LazyLock::new(Mutex::default);

/// The eventfd that is signalled when the file of any pinned region turns out to have shrunk.
pub fn fault_signal() -> io::Result<Arc<OwnedFd>> {
    static SIGNAL: Mutex<Option<Arc<OwnedFd>>> = Mutex::new(None);
    let mut signal = SIGNAL.lock().unwrap();
    match &*signal {
        Some(signal) => Ok(signal.clone()),
        None => Ok(signal.insert(EventFd::new()?.as_fd().try_clone_to_owned()?.into()).clone()),
    }
}

/// A pinned mapping of a part of `file`. The caller must have mapped that part itself, which proves
/// its right to write it. Without a known `process`, the mapping is not shared.
pub fn pin(
    process: Option<Pid>,
    file: BorrowedFd<'_>,
    offset_bytes: u64,
    len_bytes: u64,
) -> Result<Arc<Mapping>, PinError> {
    let stat = fstat(file).map_err(io::Error::from)?;
    let (device, inode) = (stat.st_dev, stat.st_ino);
    let key = process.map(|process| Key { process, device, inode, offset_bytes, len_bytes });
    let slot = key.map(slot_of).unwrap_or_default();
    let mut pinned = slot.lock().unwrap();
    if let Some(mapping) = pinned.upgrade().filter(|mapping| !mapping.has_faulted()) {
        return Ok(mapping);
    }
    let mapping = Arc::new(Mapping::shared(file, offset_bytes, len_bytes)?);
    mapping.signal_on_fault(fault_signal()?);
    // Hugepages are reserved already.
    if !mapping.has_hugepages() {
        check_room((stat.st_size - stat.st_blocks * 512).clamp(0, len_bytes as i64))?;
    }
    mapping.expose()?;
    *pinned = Arc::downgrade(&mapping);
    Ok(mapping)
}

fn slot_of(key: Key) -> Slot {
    let mut slots = SLOTS.lock().unwrap();
    // Nobody else can have locked a slot that only the table refers to.
    slots.retain(|_, slot| Arc::strong_count(slot) > 1 || slot.lock().unwrap().strong_count() > 0);
    slots.entry(key).or_default().clone()
}

/// Pinning fills the holes of a sparse file, which may take half of the memory that the host has
/// left.
fn check_room(missing_bytes: i64) -> Result<(), PinError> {
    let meminfo = std::fs::read_to_string("/proc/meminfo")?;
    let available = meminfo.split_whitespace().skip_while(|word| *word != "MemAvailable:").nth(1);
    let available_kib: i64 = available.unwrap_or_default().parse().map_err(io::Error::other)?;
    if missing_bytes / 1024 > available_kib / 2 {
        return Err(PinError::LowMemory { missing_mib: missing_bytes >> 20 });
    }
    Ok(())
}
