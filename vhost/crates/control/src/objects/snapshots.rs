//! The methods that take a snapshot, go back to one and delete one.

use super::change::Change;
use super::names::check_name;
use super::step::call;
use super::volumes::{self, NewVolume};
use super::{listing, serving};
use crate::errors::{exists, not_found};
use crate::params::params;
use crate::records::{LockKey, Snapshot};
use crate::target::{Reply, Target};
use serde_json::{Value, json};
use std::sync::Arc;

pub fn take(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String, snapshot: String });
    check_name("snapshot", &snapshot)?;
    let (mut change, disk, _) = serving::begin(target, &name, None)?;
    let (store, origin) = volumes::volume_of(target, &disk)?;
    let name = format!("{name}@{snapshot}");
    if target.records().snapshot(&name).is_ok() {
        return Err(exists(format!("snapshot {name} exists already; choose another name")));
    }
    let id = NewVolume::snapshot(&mut change, &store, &origin)?.rename(&mut change, &name)?;
    let pool = disk.pool.unwrap_or_default();
    let record = Snapshot { id, name, pool, origin: Some(origin.uuid()) };
    let described = listing::describe_snapshot(target, &target.records(), &record, Some(&disk));
    change.commit(|records| records.snapshots.push(record)).map(|()| described)
}

pub fn roll_back(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String, snapshot: String });
    check_name("snapshot", &snapshot)?;
    let (mut change, disk, binding) = serving::begin(target, &name, None)?;
    volumes::volume_of(target, &disk)?;
    let found = target.records().snapshot_of(&disk, &snapshot).map(|it| it.id);
    let id = found.ok_or_else(|| {
        not_found(format!(
            "there is no snapshot {name}@{snapshot} of this disk; `penstock disk list --snapshots` \
             shows them"
        ))
    })?;
    let down = serving::take_down(&mut change, &binding)?;
    call(target, "penstock_lvol_rollback", json!({"lvol_name": disk.bdev, "snapshot_name": id}))?;
    down.bring_up(&mut change)?;
    listing::finish_disk(change, &disk)
}

pub fn delete(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String });
    let disk = name.split_once('@').map_or(&*name, |(disk, _)| disk);
    let change = Change::begin(target, vec![LockKey::Disk(disk.into())])?;
    let records = target.records();
    let snapshot = records.snapshot(&name)?.clone();
    let pool = records.pool_by_id(Some(snapshot.pool)).cloned().unwrap_or_default();
    drop(records);
    volumes::open_store(target, &pool)?;
    let cleanup = volumes::deletion(&change, &pool, &snapshot.id.to_string(), &name)?;
    change.commit(|records| {
        records.snapshots.retain(|it| it.id != snapshot.id);
        records.cleanups.push(cleanup);
    })?;
    Ok(true.into())
}
