//! Makes and deletes the volumes of disks and snapshots, as steps of a change.

use super::change::Change;
use super::diagnosis;
use super::step::call;
use crate::errors::{busy, invalid, lvol_error, size_text};
use crate::records::{Cleanup, Disk, LockKey, Pool, Work, bdev_name_for};
use crate::target::Target;
use bdev::Bdev;
use lvol_bdev::StoreHandle;
use rpc::Error;
use serde_json::{Value, json};
use std::sync::Arc;
use uuid::Uuid;

/// The longest name that a store allows for a volume.
const MAX_NAME_BYTES: usize = 63;

/// The store of a pool that must be up.
pub fn open_store(target: &Target, pool: &Pool) -> Result<Arc<StoreHandle>, Error> {
    target.store_of_pool(pool).ok_or_else(|| {
        busy(format!("pool {} is down: {}", pool.name, diagnosis::why_pool_is_down(target, pool)))
    })
}

pub fn store_named(target: &Target, pool: &str) -> Result<Arc<StoreHandle>, Error> {
    let pool = target.records().pool(pool)?.clone();
    open_store(target, &pool)
}

/// The volume of a disk that must be in a pool, be up and not be shared.
pub fn volume_of(target: &Target, disk: &Disk) -> Result<(Arc<StoreHandle>, Arc<Bdev>), Error> {
    let name = &disk.name;
    if disk.share.is_some() || disk.is_imported() {
        return Err(busy(format!(
            "disk {name} is shared; run `penstock disk unshare` on its host first"
        )));
    }
    let bdev =
        target.bdevs.get(&disk.bdev).map_err(|_| diagnosis::refusal_while_down(target, disk))?;
    let store = target.store_of_volume(&bdev).ok_or_else(|| {
        invalid(format!(
            "disk {name} is not in a pool; `penstock disk import` copies a file into one"
        ))
    })?;
    Ok((store, bdev))
}

/// What a volume's bdev says of it, such as `thin_provision`.
pub fn details(volume: &Bdev) -> Value {
    volume.backend().describe(volume)["lvol"].take()
}

pub fn free_bytes(store: &StoreHandle) -> u64 {
    store.space().free_clusters * store.geometry().cluster_bytes()
}

pub fn check_size(disk: &str, size_bytes: u64) -> Result<(), Error> {
    match (1..=i64::MAX as u64).contains(&size_bytes) {
        true => Ok(()),
        false => {
            Err(invalid(format!("disk {disk}: {size_bytes} bytes is no size for a disk; try 20G")))
        }
    }
}

/// Refuses a new disk whose volume's name is taken.
pub fn check_name_is_free(target: &Target, store: &StoreHandle, disk: &str) -> Result<(), Error> {
    let alias = format!("{}/{}", store.name(), bdev_name_for(disk));
    target.stores.volume(&alias).map_or(Ok(()), |_| {
        Err(invalid(format!(
            "pool {} holds the data of an earlier disk {disk}; choose another name, or serve it \
             again with `penstock disk create {disk} --bdev {alias}`",
            store.name()
        )))
    })
}

/// A volume that has only a random name so far, and is deleted unless its change commits.
pub struct NewVolume {
    pub uuid: Uuid,
    undo_record: Uuid,
}

impl NewVolume {
    /// `make` gets the name, and returns the method and parameters that make the volume.
    pub fn make(
        change: &mut Change<'_>,
        store: &StoreHandle,
        was_thick: Option<Uuid>,
        make: impl FnOnce(&str) -> (&'static str, Value),
    ) -> Result<Self, Error> {
        let (target, name) = (change.target, format!("new-{}", Uuid::new_v4()));
        let work = Work::Volume { store: store.uuid(), name_or_uuid: name.clone(), was_thick };
        let undo_record = change.save_undo_record(change.lock_key(), work)?;
        // Deleting the pool checks that it is empty under this lock, so it cannot miss this volume.
        let _pool_lock = target.object_locks.lock(vec![LockKey::Pool(store.name())])?;
        let (method, params) = make(&name);
        let uuid = serde_json::from_value(call(target, method, params)?).map_err(invalid)?;
        Ok(Self { uuid, undo_record })
    }

    pub fn empty(
        change: &mut Change<'_>,
        store: &StoreHandle,
        size_bytes: u64,
        thin: bool,
    ) -> Result<Self, Error> {
        let free_bytes = free_bytes(store);
        if !thin && size_bytes > free_bytes {
            let (pool, free, size) = (store.name(), size_text(free_bytes), size_text(size_bytes));
            let text = format!(
                "pool {pool} has {free} free, too little to reserve {size}; ask for less, or for a \
                 thin disk"
            );
            return Err(Error::new(-libc::ENOSPC, text));
        }
        Self::make(change, store, None, |name| {
            let (uuid, size) = (store.uuid(), size_bytes);
            (
                "bdev_lvol_create",
                json!({"uuid": uuid, "lvol_name": name, "size": size, "thin_provision": thin}),
            )
        })
    }

    /// A read-only volume with what `origin` holds now.
    pub fn snapshot(
        change: &mut Change<'_>,
        store: &StoreHandle,
        origin: &Bdev,
    ) -> Result<Self, Error> {
        let was_thick = (details(origin)["thin_provision"] == false).then(|| origin.uuid());
        Self::make(change, store, was_thick, |name| {
            ("bdev_lvol_snapshot", json!({"lvol_name": origin.name(), "snapshot_name": name}))
        })
    }

    /// Gives it a name that a person can read. One that is too long for the store is replaced.
    pub fn rename(self, change: &mut Change<'_>, name: &str) -> Result<Uuid, Error> {
        change.update_undo_record(self.undo_record, |work| work.set_uuid(self.uuid))?;
        let name = if name.len() <= MAX_NAME_BYTES {
            name.into()
        } else {
            format!("snapshot-{}", self.uuid)
        };
        let volume = change.target.stores.volume(&self.uuid.to_string());
        volume.and_then(|it| it.rename(name)).map_err(lvol_error).map(|()| self.uuid)
    }
}

/// The clean-up that deletes a volume. It is refused if anything uses the volume.
pub fn deletion(
    change: &Change<'_>,
    pool: &Pool,
    volume: &str,
    what: &str,
) -> Result<Cleanup, Error> {
    let target = change.target;
    if let Some((holder, _)) = target.bdevs.get(volume).ok().and_then(|it| it.holders().pop()) {
        let records = target.records();
        return Err(busy(match records.disks.iter().find(|it| it.data_bdev() == volume) {
            Some(disk) if holder.starts_with("vhost") => {
                format!("disk {} serves {what}; delete that disk first", disk.name)
            }
            _ => format!("{what} is in use by {holder}; end that first"),
        }));
    }
    let store = pool.uuid.unwrap_or_default();
    let work = Work::Volume { store, name_or_uuid: volume.into(), was_thick: None };
    Ok(Cleanup::new(change.lock_key(), work))
}
