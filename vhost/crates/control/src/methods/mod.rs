//! SPDK's RPC methods, and our additions at the same level: each works on one bdev, store or
//! controller. Names, parameters, results and error codes are SPDK's.
//!
//! Each module lists its methods in `METHODS`, and writes the calls that make its things again.

pub mod bdevs;
pub mod faults;
pub mod framework;
pub mod inspect;
pub mod limits;
pub mod lvols;
pub mod nvme;
mod nvme_common;
mod nvme_remote;
pub mod nvmf;
pub mod rbd;
pub mod scheduler;
pub mod scsi_state;
pub mod tuning;
pub mod vhost;

use crate::resource::Call;
use serde_json::Value;

fn saved_call(method: &str, params: Value) -> Call {
    (method.into(), params)
}
