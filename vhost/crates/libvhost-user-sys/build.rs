//! Compiles libvhost-user from the source that `make deps` fetched, together with our shim.

use std::{env, path::PathBuf};

fn main() {
    println!("cargo::rerun-if-env-changed=LIBVHOST_USER_SRC");
    let dir = env::var_os("LIBVHOST_USER_SRC").map_or_else(
        || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../../build/libvhost-user"),
        PathBuf::from,
    );
    let source = dir.join("libvhost-user.c");
    assert!(source.exists(), "{} is missing; run `make deps`", source.display());
    println!("cargo::rerun-if-changed={}", source.display());
    println!("cargo::rerun-if-changed=src/shim.c");

    let mut build = cc::Build::new();
    build.include(&dir).define("_GNU_SOURCE", "");
    build.clone().file("src/shim.c").warnings_into_errors(true).compile("shim");
    build.file(source).warnings(false).compile("vhost-user");
}
