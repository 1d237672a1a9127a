//! Methods for rate limits, for the groups that share one, and for latency promises.

use super::saved_call;
use crate::errors::{bdev_error, lvol_error, not_found};
use crate::params::params;
use crate::resource::{Call, Resource, Subject, Timing};
use crate::target::{Footprint, Method, Reply, Target};
use bdev::Bdev;
use bdev::limits::{Policy, members, volumes};
use bdev::promises::is_behind_gate;
use qos::{Rate, Share, Spec};
use reactor::clock;
use rpc::Error;
use serde_json::{Map, Value, json};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub const METHODS: &[Method] = &[
    Method::change("bdev_set_qos_limit", set_as_spdk).alias("set_bdev_qos_limit").on_base("name"),
    Method::change(SET, set)
        .runs_in_standby()
        .alters(Footprint::Subject)
        .subject(Subject::Limit, "name")
        .on_base("name")
        .declares(|it| it.needs(Resource::LimitGroup, "group").provides(Resource::Limit, "name")),
    Method::change(SET_GROUP, set_group)
        .runs_in_standby()
        .subject(Subject::Limit, "name")
        .declares(|it| it.provides(Resource::LimitGroup, "name")),
    Method::change("penstock_qos_delete_group", delete_group),
    Method::change(SET_POOL, set_pool).runs_in_standby().subject(Subject::Limit, "name").declares(
        |mut it| {
            // A volume's minimum needs its pool's limit, and the volume's call does not name the pool.
            it.dependencies.timing = Some(Timing::Earliest);
            it.needs(Resource::Store, "name")
        },
    ),
    Method::change("penstock_qos_clear_pool", clear_pool),
    Method::query("penstock_qos_get", get),
];

const SET: &str = "penstock_qos_set";
const SET_GROUP: &str = "penstock_qos_set_group";
const SET_POOL: &str = "penstock_qos_set_pool";
const MIB: u64 = 1 << 20;
/// SPDK's parameters, and the size of each one's unit.
const SPDK_RATES: [(&str, Rate, u64); 4] = [
    ("rw_ios_per_sec", Rate::Ios, 1),
    ("rw_mbytes_per_sec", Rate::Bytes, MIB),
    ("r_mbytes_per_sec", Rate::ReadBytes, MIB),
    ("w_mbytes_per_sec", Rate::WriteBytes, MIB),
];

/// Takes the rates that are given out of the parameters.
fn take_rates(
    params: &mut Value,
    keys: impl IntoIterator<Item = (&'static str, Rate, u64)>,
) -> Result<Vec<(Rate, u64)>, Error> {
    let mut rates = Vec::new();
    for (key, rate, unit) in keys {
        let given = params.as_object_mut().and_then(|params| params.remove(key));
        if let Some(value) = given.filter(|value| !value.is_null()) {
            let count = value.as_u64().ok_or_else(|| {
                Error::invalid_params(format!(
                    "{key} = {value}: give a whole number, or 0 for none"
                ))
            })?;
            rates.push((rate, count.saturating_mul(unit)));
        }
    }
    Ok(rates)
}

fn our_rates() -> impl Iterator<Item = (&'static str, Rate, u64)> {
    Rate::ALL.into_iter().map(|rate| (rate.key(), rate, 1))
}

fn amend(spec: &mut Spec, rates: &[(Rate, u64)], burst_ms: Option<u32>) {
    rates.iter().for_each(|&(rate, per_second)| spec.rates[rate] = per_second);
    spec.burst_ms = burst_ms.unwrap_or(spec.burst_ms);
}

/// The saved settings of a group's members that could not be restored.
fn absent_members(target: &Target, group: &str) -> Vec<Value> {
    let pending = target.pending.list().into_iter();
    let is_absent = |params: &Value| {
        params["group"] == group
            && params["name"].as_str().is_some_and(|it| target.bdevs.get(it).is_err())
    };
    pending.map(|it| it.call.params).filter(is_absent).collect()
}

fn absent_minimums(target: &Target) -> impl Fn(&str) -> u128 {
    let minimum = |params: Value| params["min_ios_per_sec"].as_u64().map(u128::from);
    move |group| absent_members(target, group).into_iter().filter_map(minimum).sum()
}

fn check_group_exists(target: &Target, name: &str) -> Result<(), Error> {
    if target.has(&Resource::LimitGroup(name.into())) {
        return Ok(());
    }
    Err(not_found(format!("there is no group {name:?}; make it with penstock_qos_set_group")))
}

fn apply(target: &Target, name: &str, change: impl FnOnce(&mut Policy)) -> Reply {
    let bdev = target.bdevs.get(name).map_err(bdev_error)?;
    target
        .groups
        .apply(&target.bdevs, &bdev, absent_minimums(target), change)
        .map_err(bdev_error)?;
    Ok(true.into())
}

fn set_as_spdk(target: &Arc<Target>, mut params: Value) -> Reply {
    let rates = take_rates(&mut params, SPDK_RATES)?;
    params!(params => { name: String });
    if rates.is_empty() {
        let keys = SPDK_RATES.map(|(key, ..)| key).join(", ");
        return Err(Error::invalid_params(format!("no limit is given; give any of {keys}")));
    }
    apply(target, &name, |policy| amend(&mut policy.own, &rates, None))
}

fn set(target: &Arc<Target>, mut params: Value) -> Reply {
    let rates = take_rates(&mut params, our_rates())?;
    params!(params => {
        name: String,
        burst_ms: Option<u32>,
        group: Option<String>,
        min_ios_per_sec: Option<u64>,
        weight: Option<u32>,
        p99_us: Option<u32>,
    });
    group.iter().filter(|it| !it.is_empty()).try_for_each(|it| check_group_exists(target, it))?;
    apply(target, &name, |policy| {
        amend(&mut policy.own, &rates, burst_ms);
        policy.p99_us = p99_us.unwrap_or(policy.p99_us);
        match group {
            Some(group) if group.is_empty() => (policy.group, policy.share) = Default::default(),
            Some(group) => policy.group = Some(group),
            None => {}
        }
        let share = &mut policy.share;
        share.min_ios_per_sec = min_ios_per_sec.unwrap_or(share.min_ios_per_sec);
        share.weight = match weight {
            Some(0) => Share::default().weight,
            weight => weight.unwrap_or(share.weight),
        };
    })
}

/// The name of a group or a pool, and the change to what its members share.
fn shared_change(mut params: Value) -> Result<(String, impl FnOnce(&mut Spec)), Error> {
    let rates = take_rates(&mut params, our_rates())?;
    params!(params => { name: String, burst_ms: Option<u32>, queue_depth: Option<u32> });
    Ok((name, move |spec: &mut Spec| {
        amend(spec, &rates, burst_ms);
        spec.depth = queue_depth.unwrap_or(spec.depth);
    }))
}

fn set_group(target: &Arc<Target>, params: Value) -> Reply {
    let (name, change) = shared_change(params)?;
    target.groups.set(&target.bdevs, &name, absent_minimums(target), change).map_err(bdev_error)?;
    Ok(true.into())
}

fn set_pool(target: &Arc<Target>, params: Value) -> Reply {
    let (name, change) = shared_change(params)?;
    let store = target.stores.get(&name).map_err(lvol_error)?;
    target.groups.set_pool(&target.bdevs, store.device(), change).map_err(bdev_error)?;
    Ok(true.into())
}

fn clear_pool(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String });
    let store = target.stores.get(&name).map_err(lvol_error)?;
    if !target.groups.clear_pool(&target.bdevs, store.device()) {
        let text = format!("pool {name} has no limit; `penstock limit show` lists the limits");
        return Err(not_found(text));
    }
    Ok(true.into())
}

fn delete_group(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String, #[serde(default)] release_members: bool });
    if let Some(member) = absent_members(target, &name).first() {
        return Err(Error::invalid_params(format!(
            "{}, which could not be restored, is in group {name:?}; call penstock_state_retry or \
             penstock_state_forget first",
            member["name"]
        )));
    }
    check_group_exists(target, &name)?;
    target.groups.delete(&target.bdevs, &name, release_members).map_err(bdev_error)?;
    Ok(true.into())
}

fn describe(name: &str, spec: &Spec) -> Value {
    let mut info = json!({"name": name});
    Rate::ALL.into_iter().for_each(|rate| info[rate.key()] = spec.rates[rate].into());
    info["burst_ms"] = spec.burst_ms.into();
    info
}

fn describe_bdev(bdev: &Bdev) -> Option<Value> {
    let policy = Some(bdev.limits().policy()).filter(|it| *it != Policy::default())?;
    let mut info = describe(bdev.name(), &policy.own);
    info["group"] = policy.group.into();
    info["min_ios_per_sec"] = policy.share.min_ios_per_sec.into();
    info["weight"] = policy.share.weight.into();
    info["p99_us"] = policy.p99_us.into();
    Some(info)
}

/// A bdev's settings and counters. One without settings has counters if a promise can hold it back.
fn describe_with_counters(bdev: &Bdev) -> Option<Value> {
    let unset = || is_behind_gate(bdev).then(|| json!({"name": bdev.name()}));
    let (mut info, limits) = (describe_bdev(bdev).or_else(unset)?, bdev.limits());
    let seconds = limits.throttled_ticks.load(Relaxed) as f64 / clock::rate() as f64;
    info["throttled_ios"] = limits.throttled_ios.load(Relaxed).into();
    info["throttled_us"] = ((seconds * 1e6) as u64).into();
    if let Some(status) = limits.promise() {
        info["promise"] = json!({
            "state": status.state.key(),
            "requests": status.ios,
            "late_requests": status.late_ios,
            "others_depth": status.others_depth,
        });
    }
    Some(info)
}

fn get(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {});
    let bdevs = target.bdevs.list().into_iter().filter_map(|bdev| describe_with_counters(&bdev));
    let groups = target.groups.list().into_iter().map(|(name, spec, depth)| {
        let mut info = describe(&name, &spec);
        info["queue_depth"] = depth.into();
        info["bdevs"] = members(&target.bdevs, &name).iter().map(|it| it.name()).collect();
        info
    });
    let pools = target.stores.list().into_iter().filter_map(|store| {
        let (spec, depth) = store.device().limits().pool()?;
        let mut info = describe(&store.name(), &spec);
        info["queue_depth"] = depth.into();
        info["bdevs"] = volumes(&target.bdevs, store.device()).iter().map(|it| it.name()).collect();
        Some(info)
    });
    let (bdevs, groups): (Value, Value) = (bdevs.collect(), groups.collect());
    Ok(json!({"bdevs": bdevs, "groups": groups, "pools": pools.collect::<Value>()}))
}

/// The `assigned_rate_limits` of `bdev_get_bdevs`.
pub fn assigned(bdev: &Bdev) -> Value {
    let rates = bdev.limits().policy().own.rates;
    let entry =
        |(key, rate, unit): (&str, Rate, u64)| (key.into(), rates[rate].div_ceil(unit).into());
    Map::from_iter(SPDK_RATES.map(entry)).into()
}

/// The calls for the groups, the pools and these bdevs. They must stand before the controllers', so
/// that no guest is served without its limit.
pub fn config(target: &Target, bdevs: &[Arc<Bdev>]) -> Vec<Call> {
    let shared = |name: &str, spec: Spec| {
        let mut params = describe(name, &spec);
        params["queue_depth"] = spec.depth.into();
        params
    };
    let groups =
        target.groups.list().into_iter().map(|(name, spec, _)| (SET_GROUP, shared(&name, spec)));
    let pools = target.stores.list().into_iter().filter_map(|store| {
        let (spec, _) = store.device().limits().pool()?;
        Some((SET_POOL, shared(&store.uuid().to_string(), spec)))
    });
    let bdevs = bdevs.iter().filter_map(|bdev| Some((SET, describe_bdev(bdev)?)));
    let call = |(method, mut params): (&str, Value)| {
        params
            .as_object_mut()
            .expect("parameters are an object")
            .retain(|_, it| !it.is_null() && *it != 0);
        saved_call(method, params)
    };
    groups.chain(pools).chain(bdevs).map(call).collect()
}
