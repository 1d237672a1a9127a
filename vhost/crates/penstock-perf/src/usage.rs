//! Combinations of flags that the parser accepts and that no run could satisfy. They are refused
//! before any device is opened, with exit status 2.

use std::path::PathBuf;

/// Why the flags cannot be used together.
#[derive(Debug, thiserror::Error)]
pub enum UsageError {
    #[error("-M applies only to -w rw and -w randrw")]
    MixWithoutMixedWorkload,
    #[error("-m names core {0}, which this process cannot use")]
    UnavailableCore(usize),
    #[error("-q can be at most {0}, because a ring has at most 1024 descriptors")]
    QueueTooDeep(usize),
    #[error("--flush follows each write, and this workload has none; choose another -w")]
    FlushWithoutWrites,
    #[error("--idle leaves no device to load; lower it or name more sockets")]
    AllIdle,
    #[error("-w verify sets its own pace; leave out --rate and --batches")]
    PacedVerify,
    #[error("{} is given twice; a socket takes one front end", .0.display())]
    DuplicateSocket(PathBuf),
    #[error("memcpy has nothing to verify; choose another -w")]
    MemcpyVerify,
    #[error("memcpy runs on one core; name only one in -m")]
    MemcpyOnSeveralCores,
    #[error("-o is larger than a disk; raise --size-mib")]
    MemcpyDiskTooSmall,
    #[error(
        "nvmf keeps no data; attach the target as a bdev, and verify with `penstock-perf bdev`"
    )]
    NvmfVerify,
    #[error("this workload destroys the namespace's data; add --force")]
    NvmfWriteNotForced,
    #[error("-q is at most {max} here; add --connections")]
    NvmfQueueTooDeep { max: u16 },
}
