//! The backends that hold data, and the layers that delay, fail or count requests to another bdev.
//! `docs/dev/layers.md` says how to add one.

pub mod aio;
mod blocking_io;
pub mod delay;
pub mod error;
pub mod file;
mod flushes;
mod kernel;
pub mod malloc;
pub mod null;
mod offload;
mod passthru;
pub mod rbd;
pub mod uring;

use bdev::{Bdev, Kind};
use serde_json::{Value, json};

/// The kinds whose RPC methods the control plane generates.
pub const KINDS: &[Kind] = &[passthru::KIND];

/// The parameters that make a bdev with no backing store again.
fn sized_config(bdev: &Bdev) -> Value {
    let mut params = json!({
        "name": bdev.name(),
        "num_blocks": bdev.size_blocks(),
        "block_size": bdev.block_bytes(),
        "uuid": bdev.uuid(),
    });
    let physical_bytes = bdev.physical_block().size_bytes();
    if physical_bytes != bdev.block_bytes() {
        params["physical_block_size"] = physical_bytes.into();
    }
    params
}
