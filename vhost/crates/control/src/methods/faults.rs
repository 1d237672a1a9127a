//! Methods for the bdevs that stand in for a failing or a slow device.

use super::bdevs::{add, delete, of_kind};
use crate::errors::bdev_error;
use crate::params::params;
use crate::resource::Resource;
use crate::target::{Method, Reply, Target};
use backends::delay::{self, Delay, Latency};
use backends::error::{self, Effect, Fault, Flip, Injector};
use bdev::Op;
use rpc::Error;
use serde::Deserialize;
use serde_json::Value;
use std::sync::Arc;
use std::time::Duration;
use uuid::Uuid;

/// Linux's own time-out for a disk command.
const DEFAULT_HOLD_MS: u32 = 30_000;

pub const METHODS: &[Method] = &[
    Method::change("bdev_delay_create", create_delay).creates_bdev().on_base("base_bdev_name"),
    Method::change("bdev_delay_delete", delete::<Delay>),
    Method::change("bdev_delay_update_latency", update_latency),
    Method::change("bdev_error_create", create_error)
        .alias("construct_error_bdev")
        .on_base("base_name")
        .declares(|it| it.provides(|base| Resource::Bdev(format!("EE_{base}")), "base_name")),
    Method::change("bdev_error_delete", delete::<Injector>).alias("delete_error_bdev"),
    Method::change("bdev_error_inject_error", inject).alias("bdev_inject_error"),
    Method::action("bdev_error_resume_pending", resume),
];

fn create_delay(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {
        name: String,
        uuid: Option<Uuid>,
        base_bdev_name: String,
        avg_read_latency: u64,
        p99_read_latency: u64,
        avg_write_latency: u64,
        p99_write_latency: u64,
    });
    let read = Latency { avg_us: avg_read_latency, p99_us: p99_read_latency };
    let write = Latency { avg_us: avg_write_latency, p99_us: p99_write_latency };
    add(target, name, |name| {
        delay::create(name, uuid, &target.bdevs.get(&base_bdev_name)?, read, write)
    })
}

fn update_latency(target: &Arc<Target>, params: Value) -> Reply {
    #[derive(Deserialize)]
    #[serde(rename_all = "snake_case")]
    enum Kind {
        AvgRead,
        P99Read,
        AvgWrite,
        P99Write,
    }
    params!(params => { delay_bdev_name: String, latency_type: Kind, latency_us: u64 });
    let bdev = target.bdevs.get(&delay_bdev_name).map_err(Error::invalid_params)?;
    let delay = bdev.backend_as::<Delay>().ok_or_else(|| {
        let text = format!("{delay_bdev_name} is not a delay bdev; bdev_delay_create makes one");
        Error::new(Error::INVALID_REQUEST, text)
    })?;
    let updated = delay.update(bdev.name(), |[read, write]| match latency_type {
        Kind::AvgRead => read.set_avg(latency_us),
        Kind::P99Read => read.set_p99(latency_us),
        Kind::AvgWrite => write.set_avg(latency_us),
        Kind::P99Write => write.set_p99(latency_us),
    });
    updated.map(|()| true.into()).map_err(Error::invalid_params)
}

fn create_error(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { base_name: String, uuid: Option<Uuid> });
    // By the base's own name, which is what a saved configuration will call it.
    let base = target.bdevs.get(&base_name).map_err(bdev_error)?;
    add(target, format!("EE_{}", base.name()), |name| error::create(name, uuid, &base))?;
    Ok(true.into())
}

fn with_injector(target: &Target, name: &str, act: impl FnOnce(&Injector)) -> Reply {
    act(of_kind::<Injector>(target, name)?.backend_as().expect("its kind was checked"));
    Ok(true.into())
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum IoType {
    Clear,
    Read,
    Write,
    Unmap,
    Flush,
    All,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum ErrorType {
    Failure,
    NvmeFailure,
    Pending,
    CorruptData,
    Nomem,
}

fn inject(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {
        name: String,
        io_type: IoType,
        error_type: ErrorType,
        num: Option<u32>,
        penstock_timeout_ms: Option<u32>,
        #[serde(default)] nvme_sct: u32,
        #[serde(default)] nvme_sc: u32,
        #[serde(default)] queue_depth: usize,
        #[serde(default)] corrupt_offset: u32,
        #[serde(default)] corrupt_value: u8,
    });
    let invalid = |text| Err(Error::new(-libc::EINVAL, text));
    if (error_type == ErrorType::NvmeFailure) != (nvme_sct | nvme_sc != 0) {
        return invalid("give nvme_sct or nvme_sc with nvme_failure, and with no other error_type");
    }
    let timeout = Duration::from_millis(penstock_timeout_ms.unwrap_or(DEFAULT_HOLD_MS).into());
    let flip = Flip { offset_bytes: corrupt_offset as usize, mask: corrupt_value };
    let effect = match error_type {
        ErrorType::CorruptData if flip.mask == 0 => {
            return invalid("a corrupt_value of 0 changes nothing; give one from 1 to 255");
        }
        _ if io_type == IoType::Clear => None,
        ErrorType::Failure | ErrorType::NvmeFailure => Some(Effect::Fail),
        ErrorType::Pending => Some(Effect::Hold(timeout)),
        ErrorType::CorruptData => Some(Effect::Corrupt(flip)),
        // SPDK's block layer retries these unseen, and no queue of ours refuses a request.
        ErrorType::Nomem => None,
    };
    let ops: &[Op] = match io_type {
        IoType::Read => &[Op::Read],
        IoType::Write => &[Op::Write],
        IoType::Unmap => &[Op::Unmap],
        IoType::Flush => &[Op::Flush],
        IoType::All | IoType::Clear => &error::OPS,
    };
    let fault =
        effect.map(|effect| Fault { effect, count: num.unwrap_or(1), min_depth: queue_depth });
    with_injector(target, &name, |injector| injector.inject(ops, fault))
}

fn resume(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String });
    with_injector(target, &name, Injector::resume)
}
