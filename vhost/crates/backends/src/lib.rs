//! The bdevs that hold data, and two that delay or fail requests. Each module has a `create`.

pub mod aio;
mod blocking_io;
pub mod delay;
pub mod error;
pub mod file;
mod kernel;
pub mod malloc;
pub mod null;
mod offload;
pub mod rbd;
pub mod uring;

use bdev::{Bdev, Kind};
use serde_json::{Value, json};

/// The kinds whose RPC methods the control plane generates.
pub const KINDS: &[Kind] = &[];

/// The parameters that make a bdev with no backing store again.
fn sized_config(bdev: &Bdev) -> Value {
    json!({
        "name": bdev.name(),
        "num_blocks": bdev.size_blocks(),
        "block_size": bdev.block_bytes(),
        "uuid": bdev.uuid(),
    })
}
