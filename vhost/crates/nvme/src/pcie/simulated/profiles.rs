//! Named settings for the simulated controller. Each profile is a real drive, or has one habit that
//! real drives are known for.

/// What every profile starts from. It is about the time that a flash drive takes for a read.
pub const COMMON: &str = "latency_us=80";

pub const PROFILES: &[(&str, &str)] = &[
    // Intel's DC P4510, whose cache is backed by capacitors and so is not volatile.
    (
        "p4510",
        "pci_id=8086:0a54,version=1.2,mdts_kib=128,sgl=off,write_zeroes=off,write_unit_kib=4,\
         reset_wait_ms=200",
    ),
    // Samsung's PM1725, which must be left alone for a while after it is disabled.
    ("pm1725", "pci_id=144d:a821,version=1.2,write_zeroes=off,disable_wait_ms=2000"),
    // A desktop drive.
    ("cached", "cache=on,sgl=off"),
    ("trims-to-ones", "version=1.2,write_zeroes=off,trim=ones"),
    ("all-ones-in-reset", "blink_reads=20"),
    // It takes longer to start than CAP.TO says, and no longer than CRTO does.
    ("slow-start", "version=2.0,ready_ms=700"),
    ("fails-first-start", "failed_starts=1"),
    ("refuses-zeroes", "write_zeroes=refused"),
    ("refuses-sgl", "sgl=refused"),
    ("one-queue", "queues=1"),
    ("512e", "write_unit_kib=4,atomic_kib=4"),
    ("large-unit", "write_unit_kib=64,atomic_kib=4"),
    // A broken drive, which no driver can make right.
    ("drops-writes", "drop_every=50"),
];
