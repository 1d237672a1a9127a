//! Starts DPDK's Environment Abstraction Layer (EAL), which allocates our hugepage memory. It runs
//! in memory only, with no files, sockets or bus scan, and not at all without hugepages.

use crate::Error;
use std::ffi::{CString, c_char, c_int};
use std::sync::atomic::{AtomicBool, Ordering};

const MIB: u64 = 1 << 20;
const HOST_POOLS: &str = "/sys/kernel/mm/hugepages";
/// A larger page, such as one of 1 GiB, is far more than the daemon needs, and a guest may not
/// start without it. So it is taken only if a size is given.
const MAX_SMALL_PAGE_BYTES: u64 = 2 * MIB;
/// DPDK's default for `RTE_MAX_NUMA_NODES`.
const MAX_SOCKETS: c_int = 32;

/// Where DMA memory comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Memory {
    Hugepages,
    Ordinary,
}

#[derive(Debug, Clone, Copy)]
pub struct Options {
    /// A core that this process may run on.
    pub main_core: usize,
    /// Hugepage memory to reserve at start. If it is given, starting fails without enough
    /// hugepages, and pages of any size are used.
    pub mem_size_mib: Option<u64>,
    pub no_huge: bool,
}

static IS_RUNNING: AtomicBool = AtomicBool::new(false);
static MAY_TAKE_LARGE_PAGES: AtomicBool = AtomicBool::new(false);

/// What [`init`] chose. Until then, as in unit tests, memory is ordinary.
pub fn memory() -> Memory {
    if IS_RUNNING.load(Ordering::Acquire) { Memory::Hugepages } else { Memory::Ordinary }
}

/// The free memory in a folder of hugepage pools, in pages of the sizes that `takes`.
fn free_mib_in(folder: &str, takes: impl Fn(u64) -> bool) -> Option<u64> {
    let free_mib = |pool: std::fs::DirEntry| {
        let count = |file| -> Option<u64> {
            std::fs::read_to_string(pool.path().join(file)).ok()?.trim().parse().ok()
        };
        let name = pool.file_name().into_string().ok()?;
        let page_kib: u64 = name.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()?;
        // A node's pools do not count reservations.
        let pages = count("free_hugepages")?.saturating_sub(count("resv_hugepages").unwrap_or(0));
        takes(page_kib << 10).then_some(pages * page_kib / 1024)
    };
    Some(std::fs::read_dir(folder).ok()?.flatten().filter_map(free_mib).sum())
}

fn is_small(page_bytes: u64) -> bool {
    page_bytes <= MAX_SMALL_PAGE_BYTES
}

/// The hugepage memory, of all page sizes, that is neither in use nor reserved.
pub fn free_hugepages_mib() -> u64 {
    free_mib_in(HOST_POOLS, |_| true).unwrap_or(0)
}

/// The part of that which may be taken without being asked for.
fn free_small_pages_mib() -> u64 {
    free_mib_in(HOST_POOLS, is_small).unwrap_or(0)
}

pub(crate) fn too_few_hugepages(needed_bytes: u64) -> Error {
    let may_take_large = MAY_TAKE_LARGE_PAGES.load(Ordering::Relaxed);
    let free_mib = if may_take_large { free_hugepages_mib() } else { free_small_pages_mib() };
    Error::TooFewHugepages { needed_mib: needed_bytes.div_ceil(MIB), free_mib }
}

/// The EAL's sockets to ask for an allocation, in order, with the NUMA node `preferred` first.
pub(crate) fn sockets_for(len_bytes: usize, preferred: Option<u32>) -> Vec<c_int> {
    let preferred = preferred.and_then(|node| c_int::try_from(node).ok());
    if memory() == Memory::Ordinary {
        return Vec::new();
    }
    let small_mib = free_small_pages_mib();
    if MAY_TAKE_LARGE_PAGES.load(Ordering::Relaxed) || free_hugepages_mib() == small_mib {
        return preferred.into_iter().chain([dpdk_sys::SOCKET_ID_ANY]).collect();
    }
    // The EAL takes a large page once a node has too few small ones, and has no option against
    // that. So it is asked only for the nodes that have enough, with a page to spare on each side.
    let needed_mib = (len_bytes as u64 + 2 * MAX_SMALL_PAGE_BYTES).div_ceil(MIB);
    let has_enough = |node: &c_int| {
        let on_node =
            free_mib_in(&format!("/sys/devices/system/node/node{node}/hugepages"), is_small);
        // A kernel without NUMA has no such folders.
        on_node.or((*node == 0).then_some(small_mib)).unwrap_or(0).min(small_mib) >= needed_mib
    };
    preferred.into_iter().chain(0..MAX_SOCKETS).filter(has_enough).collect()
}

/// `small_mib` is the part of `free_mib` that is in small pages.
fn choose(options: Options, free_mib: u64, small_mib: u64) -> Result<Memory, Error> {
    match options.mem_size_mib {
        _ if options.no_huge => Ok(Memory::Ordinary),
        Some(needed_mib) if needed_mib > free_mib => {
            Err(Error::TooFewHugepages { needed_mib, free_mib })
        }
        Some(_) if free_mib > 0 => Ok(Memory::Hugepages),
        None if small_mib > 0 => Ok(Memory::Hugepages),
        _ => Ok(Memory::Ordinary),
    }
}

/// Chooses the memory, and starts the EAL if that is hugepages. A process can do so once.
pub fn init(options: Options) -> Result<Memory, Error> {
    if choose(options, free_hugepages_mib(), free_small_pages_mib())? == Memory::Ordinary {
        return Ok(Memory::Ordinary);
    }
    MAY_TAKE_LARGE_PAGES.store(options.mem_size_mib.is_some(), Ordering::Relaxed);
    // Lcore 0 stands for the main core, whose number may exceed the EAL's limit on lcores.
    let mut args = format!(
        "penstock --lcores=0@{} --in-memory --no-pci --no-telemetry --iova-mode=va \
         --log-level=*:error",
        options.main_core
    );
    if let Some(mib @ 1..) = options.mem_size_mib {
        args += &format!(" -m {mib}");
    }
    // The EAL pins the thread that starts it, and new threads would inherit that affinity. So it is
    // started on a thread of its own.
    let start = move || {
        let own = |arg| CString::new(arg).expect("no NUL in the arguments").into_raw();
        let argv: &mut [*mut c_char] = args.split(' ').map(own).collect::<Vec<_>>().leak();
        // SAFETY: the strings and the array are leaked, so the EAL may keep and reorder them.
        unsafe { dpdk_sys::rte_eal_init(argv.len() as i32, argv.as_mut_ptr()) }
    };
    if std::thread::spawn(start).join().map_or(true, |status| status < 0) {
        return Err(Error::Eal);
    }
    IS_RUNNING.store(true, Ordering::Release);
    Ok(Memory::Hugepages)
}

/// Marks all descriptors close-on-exec, so that a program we start does not keep the EAL's
/// hugepages.
pub fn close_on_exec() {
    // SAFETY: with this flag nothing is closed now. Kernels before 5.11 refuse the call.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
}

/// Makes the calling thread, already pinned, an lcore, so that the EAL knows its NUMA node.
pub fn register_thread() {
    if memory() == Memory::Hugepages {
        // SAFETY: the EAL runs. If it is out of lcores, the thread simply stays unregistered.
        unsafe { dpdk_sys::rte_thread_register() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(mem_size_mib: Option<u64>, no_huge: bool, free_mib: u64) -> Option<Memory> {
        choose(Options { main_core: 0, mem_size_mib, no_huge }, free_mib, free_mib).ok()
    }

    #[test]
    fn large_pages_are_used_only_if_a_size_is_given() {
        let chosen = |mem_size_mib| {
            choose(Options { main_core: 0, mem_size_mib, no_huge: false }, 4096, 0).unwrap()
        };
        assert_eq!(chosen(None), Memory::Ordinary);
        assert_eq!([chosen(Some(0)), chosen(Some(1024))], [Memory::Hugepages; 2]);
    }

    #[test]
    fn hugepages_are_a_preference_until_a_size_is_given() {
        assert_eq!(chosen(None, false, 0), Some(Memory::Ordinary));
        assert_eq!(chosen(None, false, 2), Some(Memory::Hugepages));
        assert_eq!(chosen(Some(64), false, 64), Some(Memory::Hugepages));
        assert_eq!(chosen(Some(64), false, 62), None);
        assert_eq!(chosen(Some(64), true, 0), Some(Memory::Ordinary));
    }
}
