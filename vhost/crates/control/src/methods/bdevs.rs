//! Methods that make and delete bdevs.

use crate::errors::{bdev_error, lvol_error};
use crate::params::params;
use crate::resource::{Resource, Subject};
use crate::target::{Footprint, Method, Reply, Target};
use backends::{aio, file, malloc, null, uring};
use bdev::{Backend, Bdev, Kind, PhysicalBlock, Spec, split};
use rpc::Error;
use serde_json::Value;
use std::sync::Arc;
use uuid::Uuid;

const PROTECTION: &[&str] =
    &["md_size", "md_interleave", "dif_type", "dif_is_head_of_md", "dif_pi_format"];
const GEOMETRY_HINTS: &[&str] = &[
    "numa_id",
    "optimal_io_boundary",
    "optimal_write_size",
    "preferred_unmap_alignment",
    "preferred_unmap_granularity",
    "preferred_write_alignment",
    "preferred_write_granularity",
];

pub const METHODS: &[Method] = &[
    Method::change("bdev_null_create", |target, params| {
        in_memory(target, params, "Null", null::create_with)
    })
    .alias("construct_null_bdev")
    .creates_bdev()
    .deleted_by("bdev_null_delete")
    .runs_in_standby()
    .alters(Footprint::Subject)
    .ignores(GEOMETRY_HINTS)
    .unsupported(PROTECTION),
    Method::change("bdev_null_delete", delete::<null::Null>)
        .alias("delete_null_bdev")
        .alters(Footprint::DeletedBdev),
    Method::change("bdev_malloc_create", |target, params| {
        in_memory(target, params, "Malloc", malloc::create_with)
    })
    .alias("construct_malloc_bdev")
    .creates_bdev()
    .deleted_by("bdev_malloc_delete")
    .alters(Footprint::Subject)
    .ignores(GEOMETRY_HINTS)
    .unsupported(PROTECTION),
    Method::change("bdev_malloc_delete", delete::<malloc::Malloc>)
        .alias("delete_malloc_bdev")
        .alters(Footprint::DeletedBdev),
    Method::change("bdev_aio_create", |target, params| on_file(target, params, aio::create))
        .alias("construct_aio_bdev")
        .creates_bdev()
        .deleted_by("bdev_aio_delete")
        .runs_in_standby()
        .alters(Footprint::Subject)
        .ignores(&["fallocate", "nowait"])
        .may_reveal_store(),
    Method::change("bdev_aio_delete", delete::<aio::Aio>)
        .alias("delete_aio_bdev")
        .alters(Footprint::DeletedBdev),
    Method::change("bdev_uring_create", create_uring)
        .creates_bdev()
        .deleted_by("bdev_uring_delete")
        .runs_in_standby()
        .alters(Footprint::Subject)
        // A killed target's writes can outlive it in io_uring. Only an exclusive lock waits for
        // them.
        .unsupported(&["shared"])
        .may_reveal_store(),
    Method::change("bdev_uring_delete", delete::<uring::Uring>).alters(Footprint::DeletedBdev),
    Method::change("bdev_aio_rescan", rescan),
    Method::change("bdev_uring_rescan", rescan),
    Method::change("bdev_null_resize", resize_null),
    Method::action("penstock_bdev_copy", copy),
    Method::change("bdev_split_create", create_split)
        .alias("construct_split_vbdev")
        .runs_in_standby()
        .subject(Subject::Device, "base_bdev")
        .on_base("base_bdev")
        .declares(|it| it.provides(|base| Resource::NumberedBdevs(base + "p"), "base_bdev"))
        .may_reveal_store(),
    Method::change("bdev_split_delete", delete_split).alias("destruct_split_vbdev"),
];

/// The two methods of a kind of bdev that is registered in [`backends::KINDS`].
pub fn methods_of_kind(kind: &'static Kind) -> [Method; 2] {
    let create = Method::for_kind(kind.create_method, create_of_kind, kind);
    let create = kind.base_param.map_or(create, |param| create.on_base(param));
    [create.creates_bdev(), Method::for_kind(kind.delete_method, delete_of_kind, kind)]
}

fn create_of_kind(target: &Target, kind: &Kind, params: Value) -> Reply {
    let name =
        params["name"].as_str().ok_or_else(|| Error::invalid_params("give the bdev a name"))?;
    add(target, name.into(), |_| (kind.create)(&target.bdevs, params))
}

fn delete_of_kind(target: &Target, kind: &Kind, params: Value) -> Reply {
    params!(params => { name: String });
    let is_of_kind = |bdev: &Bdev| bdev.backend().product_name() == kind.product_name;
    remove_and_flush(target, find_if(target, &name, is_of_kind)?)
}

pub type Made = Result<Arc<Bdev>, bdev::Error>;

/// Makes and registers a bdev. A name in use is refused before anything is opened or allocated.
pub fn add(target: &Target, name: String, make: impl FnOnce(String) -> Made) -> Reply {
    if target.bdevs.get(&name).is_ok() {
        return Err(bdev_error(bdev::Error::NameInUse(name)));
    }
    let bdev = make(name.clone()).map_err(bdev_error)?;
    target.bdevs.add(&[bdev]).map_err(bdev_error)?;
    Ok(name.into())
}

pub fn free_name(target: &Target, prefix: &str) -> String {
    let mut numbered = (0..).map(|number| format!("{prefix}{number}"));
    numbered.find(|name| target.bdevs.get(name).is_err()).expect("some number is free")
}

fn in_memory(
    target: &Target,
    params: Value,
    prefix: &str,
    create: fn(Spec, Option<PhysicalBlock>) -> Made,
) -> Reply {
    params!(params => {
        name: Option<String>,
        uuid: Option<Uuid>,
        num_blocks: u64,
        block_size: u32,
        physical_block_size: Option<u32>,
    });
    let physical_bytes = physical_block_size.filter(|&size| size != 0 && size != block_size);
    if let Some(size) = physical_bytes.filter(|&size| !size.is_power_of_two() || size < block_size)
    {
        return Err(Error::invalid_params(format!(
            "physical_block_size = {size} does not suit block_size; give a power of two that is no \
             smaller, or leave it out"
        )));
    }
    add(target, name.unwrap_or_else(|| free_name(target, prefix)), |name| {
        let (block_bytes, size_blocks) = (block_size, num_blocks);
        let spec = Spec { name, uuid, block_bytes, size_blocks, read_only: false };
        create(spec, physical_bytes.map(PhysicalBlock::aligned))
    })
}

fn on_file(target: &Target, params: Value, create: impl FnOnce(file::Options) -> Made) -> Reply {
    params!(params => {
        name: String,
        uuid: Option<Uuid>,
        filename: String,
        block_size: Option<u32>,
        #[serde(default)] readonly: bool,
        #[serde(default)] shared: bool,
        identity: Option<file::Identity>,
    });
    let block_bytes = block_size.filter(|&size| size != 0);
    add(target, name, |name| {
        let inherited = target.inherited_files.lock().unwrap().remove(&name);
        let bdev = create(file::Options {
            name,
            uuid,
            filename,
            block_bytes,
            read_only: readonly,
            shared,
            identity,
            inherited,
        })?;
        // The file may have been found at another path than the given one.
        if let Some((_, params)) = bdev.backend().config(&bdev)
            && let Some(path) = params["filename"].as_str()
        {
            target.file_paths.add(path.as_ref(), &bdev);
        }
        Ok(bdev)
    })
}

fn create_uring(target: &Arc<Target>, mut params: Value) -> Reply {
    let take =
        |key: &str| params.as_object_mut()?.remove_entry(key).filter(|(_, it)| !it.is_null());
    let tuning =
        rpc::decode(Value::Object(uring::Tuning::KEYS.into_iter().filter_map(take).collect()))?;
    on_file(target, params, |options| uring::create(options, tuning))
}

/// Finds a bdev for a method that only works on backends of type `B`.
pub fn of_kind<B: Backend>(target: &Target, name: &str) -> Result<Arc<Bdev>, Error> {
    find_if(target, name, |bdev| bdev.backend_as::<B>().is_some())
}

fn find_if(
    target: &Target,
    name: &str,
    is_of_kind: impl Fn(&Bdev) -> bool,
) -> Result<Arc<Bdev>, Error> {
    let bdev = target.bdevs.get(name).map_err(bdev_error)?;
    if !is_of_kind(&bdev) {
        let kind = bdev.backend().product_name();
        let text = format!("{name} is of another kind ({kind}); use that kind's method");
        return Err(Error::new(-libc::ENODEV, text));
    }
    Ok(bdev)
}

/// Refuses to resize a bdev that is split. The parts may be laid out by its size, and would then
/// move at the next start.
pub fn check_not_split(target: &Target, bdev: &Arc<Bdev>) -> Result<(), Error> {
    if split::parts(&target.bdevs, bdev).is_empty() {
        return Ok(());
    }
    Err(Error::new(-libc::EBUSY, format!("{} is split; delete the split first", bdev.name())))
}

/// Removes all of `bdevs`, or none. A store on one of them is closed. It stays on the device, and
/// is found again when the bdev is made again.
pub fn remove(target: &Target, bdevs: &[Arc<Bdev>]) -> Result<(), Error> {
    let stores: Vec<_> = bdevs.iter().filter_map(|bdev| target.stores.on_bdev(bdev)).collect();
    let closed = stores.iter().try_for_each(|store| target.stores.close(store, false));
    let removed =
        closed.map_err(lvol_error).and_then(|()| target.bdevs.remove(bdevs).map_err(bdev_error));
    if removed.is_err() {
        stores
            .iter()
            .try_for_each(|store| target.stores.open(store.device()))
            .map_err(lvol_error)?;
    }
    removed
}

/// Checks that a bdev may grow to `size_bytes`. Returns that size, rounded down to whole blocks.
pub fn check_growth(target: &Target, bdev: &Arc<Bdev>, size_bytes: u64) -> Result<u64, Error> {
    let size_bytes = size_bytes - size_bytes % u64::from(bdev.block_bytes());
    if !(bdev.size_bytes()..=i64::MAX as u64).contains(&size_bytes) {
        let (name, has) = (bdev.name(), bdev.size_bytes());
        let text = format!(
            "{name} has {has} bytes and cannot have {size_bytes}; it can only grow, up to 8 EiB"
        );
        return Err(Error::new(-libc::EINVAL, text));
    }
    check_not_split(target, bdev).map(|()| size_bytes)
}

pub fn grow(target: &Target, bdev: &Arc<Bdev>, size_bytes: u64) -> Reply {
    bdev.set_size_bytes(check_growth(target, bdev, size_bytes)?);
    target.announce_new_size(bdev);
    Ok(true.into())
}

fn rescan(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String });
    let bdev = target.bdevs.get(&name).map_err(bdev_error)?;
    let not_a_file = || Error::new(-libc::ENODEV, format!("{name} is not an aio or uring bdev"));
    let measured = bdev.backend().measure().ok_or_else(not_a_file)?;
    grow(target, &bdev, measured.map_err(|cause| bdev_error(bdev::Error::os(&name, cause)))?)
}

fn resize_null(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String, new_size: u64 });
    grow(target, &of_kind::<null::Null>(target, &name)?, new_size.saturating_mul(1 << 20))
}

/// Returns how many of the bytes were not zeroes.
fn copy(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { src_name: String, dst_name: String, offset_bytes: u64, length_bytes: u64 });
    let range = offset_bytes..offset_bytes.saturating_add(length_bytes);
    let copy = || {
        bdev::copy(
            &target.bdevs.get(&src_name)?,
            &target.bdevs.get(&dst_name)?,
            range,
            target.reactor(),
        )
    };
    copy().map(Into::into).map_err(bdev_error)
}

pub fn delete<B: Backend>(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String });
    remove_and_flush(target, of_kind::<B>(target, &name)?)
}

fn remove_and_flush(target: &Target, bdev: Arc<Bdev>) -> Reply {
    remove(target, std::slice::from_ref(&bdev))?;
    // A failed device must still be deletable, so the call succeeds anyway.
    if let Err(error) = target.flush(&bdev) {
        tracing::error!("{error}");
    }
    Ok(true.into())
}

fn create_split(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { base_bdev: String, split_count: u32, split_size_mb: Option<u64>, part_bytes: Option<u64> });
    let parts = split::create(
        &target.bdevs,
        &base_bdev,
        split_count,
        part_bytes.unwrap_or(split_size_mb.unwrap_or(0).saturating_mul(1 << 20)),
    );
    Ok(parts.map_err(Error::invalid_params)?.iter().map(|part| part.name()).collect())
}

fn delete_split(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { base_bdev: String });
    let parts =
        split::parts(&target.bdevs, &target.bdevs.get(&base_bdev).map_err(Error::invalid_params)?);
    if parts.is_empty() {
        return Err(Error::invalid_params(format!(
            "{base_bdev} is not split; name the parts' base bdev"
        )));
    }
    remove(target, &parts).map_err(Error::invalid_params)?;
    Ok(true.into())
}
