//! Compiles the shim against rdma-core's headers. Its libraries are not linked.

fn main() {
    println!("cargo::rerun-if-changed=src/shim.c");
    cc::Build::new()
        .file("src/shim.c")
        .warnings_into_errors(true)
        .try_compile("rdma-shim")
        .expect("the headers of librdmacm-dev are needed; run `make deps`");
}
