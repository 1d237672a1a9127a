//! Makes the files, bdevs and NVMe controllers that pools and disks lie on, as steps of a change.

use super::change::Change;
use super::diagnosis;
use super::step::{device_made_by, sync_folder_of};
use crate::drives::DriveKind;
use crate::errors::{busy, invalid, os_error, size_text};
use crate::methods::nvme::ATTACH;
use crate::records::{self, Device, LockKey, Work};
use crate::resource::Subject;
use crate::target::{PendingCall, Target};
use rpc::Error;
use serde::Deserialize;
use serde_json::{Value, json};
use std::fs::{File, OpenOptions};
use std::io::{ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::sync::MutexGuard;

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    #[default]
    Aio,
    Uring,
    Null,
    Malloc,
}

impl Backend {
    pub fn create_method(self) -> &'static str {
        match self {
            Self::Aio => "bdev_aio_create",
            Self::Uring => "bdev_uring_create",
            Self::Null => "bdev_null_create",
            Self::Malloc => "bdev_malloc_create",
        }
    }

    pub fn is_on_file(self) -> bool {
        matches!(self, Self::Aio | Self::Uring)
    }
}

pub fn make(change: &mut Change<'_>, method: &str, params: Value) -> Result<Device, Error> {
    let device = device_made_by(change.target, method, &params)?;
    // A second attach under one name would not fail. It would add a path to that controller.
    if !change.record_before_image(Subject::Device(device.name.clone()))?.is_empty() {
        let name = &device.name;
        return Err(busy(format!("{name:?} already names a device; delete that one first")));
    }
    change.call(method, params)?;
    change.call_on_undo(&device.delete_method, json!({"name": device.name}));
    Ok(device)
}

/// Keeps the pending calls of a pool's or a disk's bdev and devices from being tried.
pub fn pause_retries<'a>(
    target: &'a Target,
    bdev: &str,
    devices: &[Device],
) -> Result<MutexGuard<'a, ()>, Error> {
    let names: Vec<_> = devices.iter().map(|it| it.name.as_str()).chain([bdev]).collect();
    target.pending.pause_retries(&names)
}

pub fn check_block_size(block_bytes: Option<u32>) -> Result<(), Error> {
    match block_bytes {
        None | Some(512 | 4096) => Ok(()),
        Some(other) => Err(invalid(format!("{other} is no block size; use 512 or 4096"))),
    }
}

/// The key that locks a path. All ways to write one path give the same key.
pub fn lock_key_of(path: &Path) -> Result<LockKey, Error> {
    if !path.is_absolute() {
        return Err(invalid(format!("{path:?} is a relative path; give it in full")));
    }
    let in_folder = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    let real = path.canonicalize().ok().or_else(in_folder).unwrap_or_else(|| path.into());
    Ok(LockKey::Device(real.to_string_lossy().into()))
}

/// Opens a file or block device for reading. Returns it with its size, or `None` if it is missing.
pub fn open_existing(path: &Path) -> Result<Option<(File, u64)>, Error> {
    let failed = |cause| os_error(format!("cannot read {path:?}"), cause);
    // Its type is checked first, because opening a FIFO would block.
    let kind = match path.metadata() {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
        found => found.map_err(failed)?.file_type(),
    };
    if !kind.is_file() && !kind.is_block_device() {
        return Err(invalid(format!("{path:?} is neither a file nor a block device")));
    }
    let mut file = File::open(path).map_err(failed)?;
    let size_bytes = file.seek(SeekFrom::End(0)).map_err(failed)?;
    Ok(Some((file, size_bytes)))
}

/// Makes a sparse file that only our user can read. It goes again unless the change commits.
pub fn make_file(
    change: &mut Change<'_>,
    key: LockKey,
    path: &Path,
    size_bytes: u64,
) -> Result<(), Error> {
    let failed =
        |cause| os_error(format!("cannot make {path:?} of {}", size_text(size_bytes)), cause);
    let undo_record =
        change.save_undo_record(key, Work::File { path: path.into(), inode: None })?;
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path).map_err(
        |cause| {
            // Another process may have made the file just now, and it is not ours to remove.
            change.target.records().cleanups.retain(|it| it.id != undo_record);
            failed(cause)
        },
    )?;
    let inode = Some(records::inode(&file.metadata().map_err(failed)?));
    change
        .update_undo_record(undo_record, |work| *work = Work::File { path: path.into(), inode })?;
    let finish = || {
        file.set_len(size_bytes)?;
        file.sync_all()?;
        sync_folder_of(path)
    };
    finish().map_err(failed)
}

/// Whether an open file or a pending call has this path, whose key is `key`.
fn may_be_used(target: &Target, path: &Path, key: &LockKey) -> bool {
    let is_pending = |it: &PendingCall| {
        let filename = it.call.params["filename"].as_str();
        filename.is_some_and(|it| lock_key_of(it.as_ref()).as_ref() == Ok(key))
    };
    // A retry opens the file before its call stops being pending, so the calls are searched first.
    target.pending.list().iter().any(is_pending)
        || target.file_paths.is_open(path)
        || matches!(key, LockKey::Device(real) if target.file_paths.is_open(real.as_ref()))
}

/// Refuses the path of a pool or a writable disk. The backend's file lock could not name that user,
/// and would let a new file take the place of one that is missing for now.
fn check_path_is_unused(target: &Target, path: &Path) -> Result<(), Error> {
    let key = lock_key_of(path)?;
    if !may_be_used(target, path, &key) {
        return Ok(());
    }
    let records = target.records().clone();
    let pools = records.pools.iter().map(|it| ("pool", &it.name, it.bdev.as_str()));
    let disks = records.disks.iter().filter(|it| it.pool.is_none());
    let is_writable = |bdev: &str| !target.bdevs.get(bdev).is_ok_and(|it| it.read_only());
    let mut all = pools.chain(disks.map(|it| ("disk", &it.name, it.data_bdev())));
    let has_it = |bdev| {
        diagnosis::path_of(target, bdev)
            .is_some_and(|it| lock_key_of(it.as_ref()).as_ref() == Ok(&key))
    };
    all.find(|(.., bdev)| is_writable(bdev) && has_it(bdev)).map_or(Ok(()), |(kind, name, _)| {
        Err(busy(format!("{path:?} is in use by {kind} {name}; choose another path")))
    })
}

/// Returns the file or device at `path` if there is one, and otherwise makes a file of that size.
pub fn find_or_make_file(
    change: &mut Change<'_>,
    path: &Path,
    size_bytes: Option<u64>,
) -> Result<Option<File>, Error> {
    check_path_is_unused(change.target, path)?;
    match (open_existing(path)?, size_bytes) {
        (Some((_, actual)), Some(wanted)) if actual != wanted => Err(invalid(format!(
            "{path:?} exists and is {}; leave out --size to use it",
            size_text(actual)
        ))),
        (Some((file, _)), _) => Ok(Some(file)),
        (None, Some(size_bytes @ 1..)) => {
            make_file(change, lock_key_of(path)?, path, size_bytes).map(|()| None)
        }
        (None, _) => Err(invalid(format!("{path:?} does not exist; give --size to create it"))),
    }
}

/// Where an NVMe drive is.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DriveAddress {
    pub trtype: String,
    pub traddr: String,
}

/// Returns the bdev of a drive's namespace, or of its only one. A drive that is not attached yet
/// is attached, and is returned too.
pub fn find_namespace(
    change: &mut Change<'_>,
    DriveAddress { trtype, traddr }: &DriveAddress,
    namespace: Option<u32>,
) -> Result<(String, Option<Device>), Error> {
    let target = change.target;
    let wanted = nvme::Address::parse(trtype, traddr).map_err(invalid)?.to_string();
    let is_there =
        |kind: &DriveKind| matches!(kind, DriveKind::Local(_, at) if at.to_string() == wanted);
    let (drive, device) = match target.drives.list().into_iter().find(|it| is_there(&it.kind)) {
        Some(drive) => (drive, None),
        None => {
            // A saved drive that is missing for now keeps its name.
            let calls = target.live_and_pending_calls();
            let mut names = (0..).map(|number| format!("Nvme{number}"));
            let is_free = |name: &String| calls.iter().all(|it| it.params["name"] != **name);
            let name = names.find(is_free).expect("some number is free");
            let params = json!({"name": name, "trtype": trtype, "traddr": traddr});
            let device = make(change, ATTACH, params)?;
            (target.drives.get(&name)?, Some(device))
        }
    };
    let prefix = format!("{}n", drive.name());
    let numbers: Vec<_> =
        drive.bdevs.iter().filter_map(|it| it.name().strip_prefix(&prefix)).collect();
    match (namespace.map(|it| it.to_string()), &numbers[..]) {
        (None, [only]) => Ok((prefix + only, device)),
        (Some(number), _) if numbers.contains(&number.as_str()) => Ok((prefix + &number, device)),
        _ => Err(invalid(format!(
            "{traddr} has namespaces {}; choose one with --namespace",
            numbers.join(", ")
        ))),
    }
}
