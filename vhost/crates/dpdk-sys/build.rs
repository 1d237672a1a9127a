//! Links the distribution's EAL statically. The shared one loads every installed network driver
//! at start, which a storage target has no use for.

/// The EAL and what it calls. `rte_log` is a library of its own in newer releases.
const EAL: [&str; 4] = ["rte_eal", "rte_telemetry", "rte_kvargs", "rte_log"];
/// System libraries that an EAL may have been built with.
const SYSTEM: [&str; 3] = ["numa", "bsd", "archive"];

fn main() {
    let probe = |statik| {
        pkg_config::Config::new()
            .atleast_version("22.11")
            .statik(statik)
            .cargo_metadata(false)
            .probe("libdpdk")
            .expect("DPDK 22.11 or later is needed; run `make deps`")
    };
    let (dpdk, private) = (probe(false), probe(true));
    let libdir = pkg_config::get_variable("libdpdk", "libdir").expect("libdpdk.pc has a libdir");
    println!("cargo::rustc-link-search=native={libdir}");
    for name in EAL.iter().filter(|name| dpdk.libs.iter().any(|lib| lib == *name)) {
        println!("cargo::rustc-link-lib=static={name}");
    }
    for name in SYSTEM.iter().filter(|name| private.libs.iter().any(|lib| lib == *name)) {
        println!("cargo::rustc-link-lib={name}");
    }
}
