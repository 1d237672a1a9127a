//! Removes things from storage: the remains of a change that did not commit, and the data of what a
//! change has deleted. Each clean-up is saved, so it is done even after a crash or an absence.
//!
//! A clean-up runs only under the object lock of its key.

use super::step::{call, device_made_by, sync_folder_of};
use crate::errors::{bdev_error, busy, lvol_error, os_error};
use crate::object_locks::ObjectGuard;
use crate::records::{Cleanup, Device, Inode, Work, inode};
use crate::resource::{Call, Subject};
use crate::save::save_cleanups;
use crate::target::Target;
use rpc::Error;
use rustix::fs::{FlockOperation, flock};
use serde_json::json;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use uuid::Uuid;

/// Runs the clean-ups of the locked objects, oldest first. One that fails stays for another
/// attempt.
pub fn run_for(target: &Arc<Target>, locks: &ObjectGuard<'_>) {
    let records = target.records();
    let due = records.cleanups.iter().filter(|it| locks.keys.contains(&it.key));
    let due: Vec<_> = due.map(|it| (it.id, matches!(it.work, Work::Store { .. }))).collect();
    drop(records);
    let mut has_progressed = false;
    for (id, is_store) in due {
        match run(target, id) {
            Ok(()) => has_progressed = true,
            // A later one would take away the device that the store is on.
            Err(_) if is_store => break,
            Err(_) => {}
        }
    }
    if has_progressed {
        // If this fails they are run again after a restart, and find nothing to do.
        let _ = save_cleanups(target);
    }
}

/// Runs the clean-ups whose objects are not locked at the moment.
pub fn run_due_cleanups(target: &Arc<Target>) {
    let mut keys: Vec<_> = target.records().cleanups.iter().map(|it| it.key.clone()).collect();
    keys.dedup();
    for locks in keys.iter().filter_map(|key| target.object_locks.try_lock(key)) {
        run_for(target, &locks);
    }
}

/// Runs one clean-up, and drops its record if it succeeds.
pub fn run(target: &Arc<Target>, id: Uuid) -> Result<(), Error> {
    let found = target.records().cleanups.iter().find(|it| it.id == id).cloned();
    let Some(cleanup) = found else { return Ok(()) };
    let result = match &cleanup.work {
        Work::Volume { store, name_or_uuid, was_thick } => {
            remove_volume(target, *store, name_or_uuid, *was_thick)
        }
        Work::Store { bdev, call, .. } => remove_store(target, &cleanup, bdev, call.as_ref()),
        Work::File { path, inode } => remove_file(path, *inode)
            .map_err(|cause| os_error(format!("cannot remove {path:?}"), cause)),
        Work::Socket(name) => {
            let path = target.socket_dir.join(name);
            // A socket that is in use, by this daemon or another, accepts the connection.
            if UnixStream::connect(&path).is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused)
                && fs::symlink_metadata(&path).is_ok_and(|it| it.file_type().is_socket())
            {
                let _ = fs::remove_file(path);
            }
            Ok(())
        }
        Work::Device(device) => {
            remove_device(target, device);
            Ok(())
        }
    };
    if let (Ok(()), Work::Volume { name_or_uuid, .. } | Work::Store { name_or_uuid, .. }) =
        (&result, &cleanup.work)
    {
        // A crash may have come after the removal, while a limit on it was still saved.
        target.forget_pending(|call| call.mentions(name_or_uuid));
    }
    let cleanups = &mut target.records().cleanups;
    match &result {
        Ok(()) => cleanups.retain(|it| it.id != id),
        Err(error) if cleanup.error.as_ref() == Some(&error.message) => {}
        Err(error) => {
            tracing::error!("clean-up {id} will be tried again: {error}");
            cleanups.update(|it| it.id == id, |it| it.error = Some(error.to_string()));
        }
    }
    result
}

fn remove_volume(
    target: &Arc<Target>,
    store: Uuid,
    name_or_uuid: &str,
    was_thick: Option<Uuid>,
) -> Result<(), Error> {
    if target.stores.get(&store.to_string()).is_err() {
        let is_down = target.records().pools.iter().any(|it| it.uuid == Some(store));
        return if is_down { Err(busy("its pool is down")) } else { Ok(()) };
    }
    let find = |name: &str| target.stores.volume(name);
    if let Ok(volume) = find(&format!("{store}/{name_or_uuid}")).or_else(|_| find(name_or_uuid)) {
        call(target, "bdev_lvol_delete", json!({"name": volume.uuid().map_err(lvol_error)?}))?;
    }
    if let Some(origin) = was_thick.filter(|it| find(&it.to_string()).is_ok()) {
        call(target, "bdev_lvol_inflate", json!({"name": origin}))?;
    }
    Ok(())
}

fn remove_store(
    target: &Arc<Target>,
    cleanup: &Cleanup,
    bdev: &str,
    create_call: Option<&Call>,
) -> Result<(), Error> {
    let erase = || {
        let device = target.bdevs.get(bdev).map_err(bdev_error)?;
        let is_ours = |it: lvol_bdev::Report| cleanup.removes(&it.name, it.label.uuid);
        if target.stores.on_bdev(&device).is_none()
            && target.stores.check(&device).is_ok_and(is_ours)
        {
            call(target, "bdev_examine", json!({"name": bdev}))?;
        }
        match target.stores.on_bdev(&device) {
            Some(it) if cleanup.removes(&it.name(), it.uuid()) && it.listings().is_empty() => {
                call(target, "bdev_lvol_delete_lvstore", json!({"uuid": it.uuid()})).map(drop)
            }
            _ => Ok(()),
        }
    };
    if target.bdevs.get(bdev).is_ok() {
        return erase();
    }
    let Some((method, params)) = create_call else {
        return target.pending.root_cause(bdev).map_or(Ok(()), |it| Err(it.error));
    };
    let device = device_made_by(target, method, params)?;
    // The device is made only for this, so an empty before-image keeps it out of every save.
    let subject = Subject::Device(device.name.clone());
    if !target.before_images.lock().insert(subject.clone(), Vec::new()) {
        return Err(busy(format!("{} is being changed", device.name)));
    }
    let erased = call(target, method, params.clone()).and_then(|_| {
        let erased = erase();
        remove_device(target, &device);
        erased
    });
    target.before_images.lock().remove(&subject);
    erased
}

fn remove_file(path: &Path, made: Option<Inode>) -> std::io::Result<()> {
    let found = match fs::symlink_metadata(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(()),
        found => found?,
    };
    let is_ours = found.is_file() && made.map_or(found.len() == 0, |it| it == inode(&found));
    // The lock fails if another target has opened the file meanwhile, and the file then stays.
    if is_ours && flock(&File::open(path)?, FlockOperation::NonBlockingLockExclusive).is_ok() {
        fs::remove_file(path)?;
        sync_folder_of(path)?;
    }
    Ok(())
}

/// A device that has found another user meanwhile stays.
fn remove_device(target: &Arc<Target>, device: &Device) {
    let subject = Some(Subject::Device(device.name.clone()));
    target.forget_pending(|call| call.subject() == subject);
    if let Err(error) = call(target, &device.delete_method, json!({"name": device.name}))
        && error.code != -libc::ENODEV
    {
        tracing::info!("{} stays: {error}", device.name);
    }
}
