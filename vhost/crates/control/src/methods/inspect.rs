//! Methods that describe bdevs.

use super::limits;
use crate::errors::bdev_error;
use crate::params::params;
use crate::target::{Method, Reply, Target};
use bdev::{Access, Bdev, Op};
use reactor::clock;
use rpc::Error;
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::Duration;

pub const METHODS: &[Method] = &[
    Method::query("bdev_get_bdevs", get_bdevs).alias("get_bdevs"),
    Method::query("bdev_get_iostat", get_iostat)
        .alias("get_bdevs_iostat")
        .unsupported(&["per_channel"]),
    Method::action("penstock_bdev_set_histograms", set_histograms),
];

/// The named bdevs, or all if none is named.
fn select(target: &Target, names: Vec<String>) -> Result<Vec<Arc<Bdev>>, Error> {
    if names.is_empty() {
        return Ok(target.bdevs.list());
    }
    names.iter().map(|name| target.bdevs.get(name).map_err(bdev_error)).collect()
}

fn get_bdevs(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: Option<String>, timeout: Option<u64> });
    if let (Some(name), Some(timeout_ms)) = (&name, timeout) {
        target
            .wait_until(Some(Duration::from_millis(timeout_ms)), || target.bdevs.get(name).is_ok());
    }
    Ok(select(target, Vec::from_iter(name))?.iter().map(|bdev| describe(bdev)).collect())
}

fn describe(bdev: &Bdev) -> Value {
    let (writable, holders) = (!bdev.read_only(), bdev.holders());
    let mut info = json!({
        "name": bdev.name(),
        "aliases": [bdev.alias().unwrap_or_else(|| bdev.uuid().to_string())],
        "product_name": bdev.backend().product_name(),
        "block_size": bdev.block_bytes(),
        "physical_block_size": bdev.physical_block().size_bytes(),
        "num_blocks": bdev.size_blocks(),
        "uuid": bdev.uuid(),
        "assigned_rate_limits": limits::assigned(bdev),
        "claimed": !holders.is_empty(),
        "claimed_by": holders.iter().map(|(holder, _)| holder.as_str()).collect::<Value>(),
        "zoned": false,
        "supported_io_types": {
            "read": true, "write": writable, "unmap": writable, "flush": true, "write_zeroes": writable,
            "reset": false, "compare": false, "compare_and_write": false, "abort": false,
            "nvme_admin": false, "nvme_io": false,
        },
        "driver_specific": bdev.backend().describe(bdev),
    });
    match holders.first() {
        Some((_, Access::Write)) => info["claim_type"] = "exclusive_write".into(),
        Some((_, Access::Read)) => info["claim_type"] = "read_many_write_none".into(),
        None => {}
    }
    info
}

fn get_iostat(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: Option<String>, names: Option<Vec<String>>, reset_mode: Option<String> });
    if reset_mode.is_some_and(|mode| mode != "none") {
        return Err(Error::invalid_params("reset_mode is not supported; subtract two readings"));
    }
    let bdevs = select(target, names.into_iter().flatten().chain(name).collect())?;
    let bdevs: Value = bdevs.iter().map(|bdev| iostat(bdev)).collect();
    Ok(json!({"tick_rate": clock::rate(), "ticks": clock::now(), "bdevs": bdevs}))
}

fn set_histograms(_target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { enable: bool });
    bdev::histogram::set_enabled(enable);
    Ok(true.into())
}

fn iostat(bdev: &Bdev) -> Value {
    let stats = bdev.stats();
    let mut info = json!({"name": bdev.name()});
    for (kind, moved, of) in [
        ("read", "read", stats.of(Op::Read)),
        ("write", "written", stats.of(Op::Write)),
        ("unmap", "unmapped", stats.of(Op::Unmap)),
        ("copy", "copied", Default::default()),
        ("write_zeroes", "zeroed", stats.of(Op::WriteZeroes).plus(stats.of(Op::UnmapZeroes))),
    ] {
        info[format!("bytes_{moved}")] = of.bytes.into();
        info[format!("num_{kind}_ops")] = of.ops.into();
        info[format!("{kind}_latency_ticks")] = of.ticks.into();
        info[format!("max_{kind}_latency_ticks")] = of.max_ticks.into();
        info[format!("min_{kind}_latency_ticks")] = of.min_ticks.min(of.max_ticks).into();
    }
    for (kind, histogram) in ["read", "write"].into_iter().zip(bdev.histograms()) {
        info[format!("{kind}_latency_histogram")] = json!(Vec::from_iter(histogram.buckets()));
    }
    info["num_flush_ops"] = stats.of(Op::Flush).ops.into();
    info["io_error"] = if stats.errors > 0 { json!({"failed": stats.errors}) } else { json!({}) };
    info
}
