//! Starts DPDK's Environment Abstraction Layer (EAL), which allocates our hugepage memory. It runs
//! in memory only, with no files, sockets or bus scan, and not at all without hugepages.

use crate::Error;
use std::ffi::{CString, c_char};
use std::sync::atomic::{AtomicBool, Ordering};

const MIB: u64 = 1 << 20;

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
    /// hugepages.
    pub mem_size_mib: Option<u64>,
    pub no_huge: bool,
}

static IS_RUNNING: AtomicBool = AtomicBool::new(false);

/// What [`init`] chose. Until then, as in unit tests, memory is ordinary.
pub fn memory() -> Memory {
    if IS_RUNNING.load(Ordering::Acquire) { Memory::Hugepages } else { Memory::Ordinary }
}

/// The hugepage memory, of all page sizes, that is neither in use nor reserved.
pub fn free_hugepages_mib() -> u64 {
    let pools = std::fs::read_dir("/sys/kernel/mm/hugepages").into_iter().flatten().flatten();
    let free_mib = |pool: std::fs::DirEntry| {
        let count = |file| -> Option<u64> {
            std::fs::read_to_string(pool.path().join(file)).ok()?.trim().parse().ok()
        };
        let name = pool.file_name().into_string().ok()?;
        let page_kib: u64 = name.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()?;
        Some(count("free_hugepages")?.saturating_sub(count("resv_hugepages")?) * page_kib / 1024)
    };
    pools.filter_map(free_mib).sum()
}

pub(crate) fn too_few_hugepages(needed_bytes: u64) -> Error {
    Error::TooFewHugepages {
        needed_mib: needed_bytes.div_ceil(MIB),
        free_mib: free_hugepages_mib(),
    }
}

fn choose(options: Options, free_mib: u64) -> Result<Memory, Error> {
    match options.mem_size_mib {
        _ if options.no_huge => Ok(Memory::Ordinary),
        Some(needed_mib) if needed_mib > free_mib => {
            Err(Error::TooFewHugepages { needed_mib, free_mib })
        }
        _ if free_mib == 0 => Ok(Memory::Ordinary),
        _ => Ok(Memory::Hugepages),
    }
}

/// Chooses the memory, and starts the EAL if that is hugepages. A process can do so once.
pub fn init(options: Options) -> Result<Memory, Error> {
    if choose(options, free_hugepages_mib())? == Memory::Ordinary {
        return Ok(Memory::Ordinary);
    }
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
        choose(Options { main_core: 0, mem_size_mib, no_huge }, free_mib).ok()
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
