//! Methods for Ceph's clusters and images.

use super::{bdevs, saved_call};
use crate::errors::bdev_error;
use crate::params::params;
use crate::resource::{Call, Resource, Subject};
use crate::target::{Method, Reply, Target};
use backends::rbd::{self, Cluster, Rbd, Settings, without_keys};
use reactor::CpuSet;
use rpc::Error;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;
use uuid::Uuid;

const REGISTER: &str = "bdev_rbd_register_cluster";

pub const METHODS: &[Method] = &[
    Method::change("bdev_rbd_create", create)
        .alias("construct_rbd_bdev")
        .subject(Subject::Device, "name")
        .declares(|it| {
            it.needs(Resource::CephCluster, "cluster_name").provides(Resource::Bdev, "name")
        })
        .deleted_by("bdev_rbd_delete")
        .may_reveal_store(),
    Method::change("bdev_rbd_delete", bdevs::delete::<Rbd>).alias("delete_rbd_bdev"),
    Method::change("bdev_rbd_resize", resize),
    Method::change(REGISTER, register)
        .subject(Subject::Device, "name")
        .declares(|it| it.provides(Resource::CephCluster, "name"))
        .deleted_by("bdev_rbd_unregister_cluster"),
    Method::change("bdev_rbd_unregister_cluster", unregister),
    Method::query("bdev_rbd_get_clusters_info", list),
];

/// Decodes Ceph's options by hand, because serde's errors quote the value, which may be a secret
/// key.
fn options(param: &str, given: Option<Value>) -> Result<BTreeMap<String, String>, Error> {
    let entry = |(name, value)| match value {
        Value::String(text) => Some((name, text)),
        Value::Number(_) | Value::Bool(_) => Some((name, value.to_string())),
        _ => None,
    };
    let options = match given {
        None => Some(BTreeMap::new()),
        Some(Value::Object(options)) => options.into_iter().map(entry).collect(),
        Some(_) => None,
    };
    options.ok_or_else(|| {
        Error::invalid_params(format!(
            "{param} must be an object of Ceph's options, such as {{\"mon_host\": \"ADDRESS\"}}"
        ))
    })
}

/// Removes and decodes the parameters that say how to reach a cluster.
fn take_settings(params: &mut Value, options_key: &str) -> Result<Settings, Error> {
    const KEYS: [&str; 5] =
        ["user_id", "config_file", "key_file", "core_mask", "penstock_timeout_ms"];
    let mut take = |key: &str| params.as_object_mut()?.remove_entry(key);
    let given = take(options_key).map(|(_, value)| value).filter(|value| !value.is_null());
    params!(Value::Object(KEYS.into_iter().filter_map(take).collect()) => {
        user_id: Option<String>,
        config_file: Option<String>,
        key_file: Option<String>,
        core_mask: Option<String>,
        penstock_timeout_ms: Option<NonZeroU32>,
    });
    let parse = |mask: String| {
        let cores: CpuSet = mask.parse()?;
        cores.check_within(&CpuSet::usable()).map(|()| cores)
    };
    Ok(Settings {
        user_id,
        options: options(options_key, given)?,
        config_file,
        key_file,
        core_mask: core_mask.map(parse).transpose().map_err(Error::invalid_params)?,
        timeout: penstock_timeout_ms
            .map_or(rbd::DEFAULT_TIMEOUT, |ms| Duration::from_millis(ms.get().into())),
    })
}

/// By default Ceph's threads keep off the reactors' cores, if there are others.
fn connect(
    target: &Target,
    name: Option<String>,
    settings: Settings,
) -> Result<Cluster, bdev::Error> {
    Cluster::connect(name, settings, CpuSet::allowed().avoiding(target.reactors.cores()))
}

fn create(target: &Arc<Target>, mut params: Value) -> Reply {
    let settings = take_settings(&mut params, "config")?;
    params!(params => {
        name: Option<String>,
        uuid: Option<Uuid>,
        pool_name: String,
        rbd_name: String,
        block_size: Option<u32>,
        cluster_name: Option<String>,
        #[serde(default)] read_only: bool,
        #[serde(default)] shared: bool,
        penstock_fsid: Option<String>,
        penstock_image_id: Option<String>,
    });
    // As in SPDK, a registered cluster takes the place of the settings.
    let registered = cluster_name.map(|name| target.clusters.get(&name)).transpose()?;
    bdevs::add(target, name.unwrap_or_else(|| bdevs::free_name(target, "Ceph")), |name| {
        let cluster = registered.map_or_else(|| connect(target, None, settings).map(Arc::new), Ok);
        let block_bytes = block_size.filter(|&size| size != 0).unwrap_or(512);
        let (pool, image) = (pool_name, rbd_name);
        let identity = rbd::Identity { fsid: penstock_fsid, image_id: penstock_image_id };
        let options =
            rbd::Options { name, uuid, pool, image, block_bytes, read_only, shared, identity };
        rbd::create(options, cluster?)
    })
}

fn resize(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String, new_size: u64 });
    let bdev = bdevs::of_kind::<Rbd>(target, &name)?;
    let size_bytes = bdevs::check_growth(target, &bdev, new_size.saturating_mul(1 << 20))?;
    let image = bdev.backend_as::<Rbd>().expect("it is of that kind");
    bdevs::grow(target, &bdev, image.grow(size_bytes).map_err(bdev_error)?)
}

fn register(target: &Arc<Target>, mut params: Value) -> Reply {
    let settings = take_settings(&mut params, "config_param")?;
    params!(params => { name: String });
    if name.is_empty() {
        return Err(Error::invalid_params("a cluster's name cannot be empty; give it one"));
    }
    let connect = || connect(target, Some(name.clone()), settings).map_err(bdev_error);
    target.clusters.add(&name, connect)?;
    Ok(name.into())
}

fn unregister(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String });
    target.clusters.remove(&name).map(|()| true.into())
}

fn list(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: Option<String> });
    let describe = |it: &Cluster| without_keys(it.config(json!({"cluster_name": it.name})));
    match name {
        Some(name) => Ok(describe(&*target.clusters.get(&name)?)),
        None => Ok(target.clusters.map(describe).into()),
    }
}

/// The calls that register the clusters again.
pub fn clusters_config(target: &Target) -> Vec<Call> {
    target.clusters.map(|it| saved_call(REGISTER, it.config(json!({"name": it.name}))))
}
