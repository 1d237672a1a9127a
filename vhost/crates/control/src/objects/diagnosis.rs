//! Says why a pool or a disk is down, by following the pending calls down to the first that failed.

use crate::bindings;
use crate::errors::busy;
use crate::records::{Disk, Pool};
use crate::target::{PendingCall, Target};
use rpc::Error;

pub fn why_pool_is_down(target: &Target, pool: &Pool) -> String {
    let opens_its_store =
        |it: &PendingCall| it.call.dependencies().store_bdev() == Some(&pool.bdev);
    let cause = target.pending.root_cause(&pool.bdev);
    let cause = cause.or_else(|| target.pending.list().into_iter().find(opens_its_store));
    cause.map_or("its store is closed".into(), |it| it.error.message)
}

/// `own` is the error of the pending call that would serve the disk.
pub fn why_disk_is_down(target: &Target, disk: &Disk, own: Option<&Error>) -> String {
    let pool = target.records().pool_by_id(disk.pool).cloned();
    if let Some(pool) = pool {
        let name = &pool.name;
        if target.store_of_pool(&pool).is_none() {
            return format!("pool {name} is down: {}", why_pool_is_down(target, &pool));
        }
        if target.stores.volume(disk.data_bdev()).is_err() {
            return format!(
                "pool {name} does not hold its volume, and may be a copy that is older than the disk"
            );
        }
    }
    let missing = target
        .pending
        .root_cause(disk.data_bdev())
        .or_else(|| target.pending.root_cause(&disk.bdev));
    missing
        .as_ref()
        .map(|it| &it.error)
        .or(own)
        .map_or("its bdev is missing".into(), Error::to_string)
}

/// The error for a change to a disk that is down.
pub fn refusal_while_down(target: &Target, disk: &Disk) -> Error {
    let own = bindings::of(target, disk).ok().and_then(|binding| binding.served.err());
    busy(format!("disk {} is down: {}", disk.name, why_disk_is_down(target, disk, own.as_ref())))
}

/// The file or block device that a bdev's data ends up in.
pub fn path_of(target: &Target, bdev: &str) -> Option<String> {
    let params = match target.bdevs.get(bdev) {
        Ok(bdev) => bdev.stack().last().and_then(|leaf| leaf.backend().config(leaf))?.1,
        Err(_) => target.pending.root_cause(bdev)?.call.params,
    };
    params["filename"].as_str().map(Into::into)
}
