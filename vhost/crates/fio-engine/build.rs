//! Compiles our shim against the headers of fio that `make deps` fetched.

use std::{env, path::PathBuf};

fn main() {
    println!("cargo::rerun-if-env-changed=FIO_HEADERS");
    let dir = env::var_os("FIO_HEADERS").map_or_else(
        || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../../build/fio-headers"),
        PathBuf::from,
    );
    let config = dir.join("config-host.h");
    assert!(config.exists(), "{} is missing; run `make deps`", config.display());
    println!("cargo::rerun-if-changed={}", config.display());
    println!("cargo::rerun-if-changed=src/shim.c");
    // fio closes the library after each job, while the bdevs' threads still run its code.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");

    cc::Build::new()
        .flag("-isystem")
        .flag(&dir)
        .define("_GNU_SOURCE", "")
        .define("BITS_PER_LONG", "__LONG_WIDTH__")
        .file("src/shim.c")
        .warnings_into_errors(true)
        .compile("fio-shim");
}
