//! Sends the input to the RPC server of a new target. Every reply must be a JSON-RPC one, and the
//! target must shut down afterwards.
//!
//! A caller is trusted with files, devices, memory and time, so only methods that touch no path
//! outside a temporary folder get through, with their sizes and waits cut down.

#![no_main]

use control::{Client, Start, Target};
use reactor::{CpuSet, Reactors};
use serde_json::Value;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, LazyLock, Mutex};
use tempfile::TempDir;

const HARMLESS: &[&str] = &[
    "bdev_null_",
    "bdev_malloc_",
    "bdev_split_",
    "bdev_delay_",
    "bdev_error_",
    "bdev_lvol_",
    "bdev_get_",
    "bdev_examine",
    "bdev_set_options",
    "bdev_wait_for_examine",
    "vhost_",
    "framework_get_",
    "rpc_get_methods",
    "penstock_bdev_",
    "penstock_lvol_",
];
/// The most for each number whose name has this in it.
const CEILINGS: &[(&str, u64)] = &[
    ("num_blocks", 8192),
    ("block_size", 4096),
    ("new_size", 64),
    ("size_in_mib", 64),
    ("split_count", 16),
    ("latency", 100),
];

struct Confined(Client);

impl rpc::Handler for Confined {
    fn call(&mut self, method: &str, mut params: Value) -> Result<Value, rpc::Error> {
        if !HARMLESS.iter().any(|start| method.starts_with(start)) {
            return self.0.call("no such method", params);
        }
        if let Some(params) = params.as_object_mut() {
            for (key, value) in params.iter_mut() {
                let ceiling = CEILINGS.iter().find(|(part, _)| key.contains(part));
                if let (Some(number), Some((_, most))) = (value.as_u64(), ceiling) {
                    *value = number.min(*most).into();
                }
            }
            if method == "bdev_error_inject_error" {
                params.insert("penstock_timeout_ms".into(), 1.into());
            }
        }
        self.0.call(method, params)
    }
}

static TARGET: Mutex<Option<Arc<Target>>> = Mutex::new(None);
static SERVER: LazyLock<(TempDir, Reactors)> = LazyLock::new(|| {
    let folder = TempDir::new().unwrap();
    let listener = UnixListener::bind(folder.path().join("rpc")).unwrap();
    let client = || Confined(Client::new(TARGET.lock().unwrap().take().unwrap()));
    std::thread::spawn(move || rpc::serve(&listener, || Some(()), client));
    (folder, Reactors::start(&CpuSet::single(CpuSet::allowed().first()), || {}).unwrap())
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (folder, reactors) = &*SERVER;
    let sockets = TempDir::new_in(folder).unwrap();
    let target =
        Arc::new(Target::new(reactors.clone(), sockets.path().into(), Start::Given(None), None));
    target.initialise().unwrap();
    *TARGET.lock().unwrap() = Some(target.clone());

    let mut stream = UnixStream::connect(folder.path().join("rpc")).unwrap();
    // The server hangs up on what it cannot frame, so any of these may fail.
    let mut replies = Vec::new();
    let _ = stream.write_all(bytes);
    let _ = stream.shutdown(Shutdown::Write);
    let _ = stream.read_to_end(&mut replies);
    for reply in serde_json::Deserializer::from_slice(&replies).into_iter::<Value>() {
        let reply = reply.unwrap();
        for one in reply.as_array().map_or(std::slice::from_ref(&reply), Vec::as_slice) {
            assert!(
                one["jsonrpc"] == "2.0"
                    && one.get("result").is_some() != one.get("error").is_some()
            );
        }
    }
    // An injected fault may fail the last flush.
    let _ = target.shut_down();
});
