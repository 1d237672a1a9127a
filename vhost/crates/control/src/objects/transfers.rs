//! The jobs that copy a raw image into a new disk, and a disk or a snapshot into a new raw image.

use super::change::Change;
use super::devices;
use super::jobs::{self, Progress};
use super::serving::{self, Bus, FrontEndOptions};
use super::step::sync_folder_of;
use super::volumes::{self, NewVolume};
use crate::errors::{bdev_error, invalid, os_error, size_text};
use crate::params::params;
use crate::records::{Disk, LockKey, bdev_name_for};
use crate::target::{Reply, Target};
use backends::{aio, file};
use bdev::{Access, Bdev, Blocking, Command};
use rpc::Error;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use serde_json::Value;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Opens an image as a bdev that is not registered. It takes the same file locks as any other.
fn open(path: &Path, read_only: bool) -> Result<Arc<Bdev>, Error> {
    let (name, filename) = ("the image".into(), path.to_string_lossy().into());
    aio::create(file::Options { name, filename, read_only, ..Default::default() })
        .map_err(bdev_error)
}

/// Copies the whole blocks of the first `size_bytes`. Returns how many bytes those are.
fn copy(
    target: &Target,
    from: &Arc<Bdev>,
    to: &Arc<Bdev>,
    size_bytes: u64,
    progress: &Progress<'_>,
) -> Result<u64, Error> {
    let end = size_bytes - size_bytes % u64::from(from.block_bytes().max(to.block_bytes()));
    let advance =
        |done_bytes| progress.advance(done_bytes).map_err(|it| bdev::Error::backend(-it.code, it));
    bdev::copy_in_steps(from, to, 0..end, target.reactor(), advance).map_err(bdev_error)?;
    progress.advance(size_bytes).map(|()| end)
}

/// Whether the parts of an image that are not zeroes fit in `free_bytes` of a pool's clusters. The
/// image is read only if its holes do not settle that, and then only as far as need be.
fn fits(
    (file, image): (&File, &Bdev),
    cluster_bytes: u64,
    free_bytes: u64,
    progress: &Progress<'_>,
) -> Result<bool, Error> {
    const PIECE_BYTES: u64 = 64 << 10;
    let (size_bytes, unit_bytes) = (image.size_bytes(), cluster_bytes.max(PIECE_BYTES));
    let room = (free_bytes / unit_bytes) as usize;
    let units = (0..size_bytes).step_by(unit_bytes as usize);
    let allocated = units.filter(|&start| image.backend().may_have_data(start, unit_bytes));
    if size_bytes <= free_bytes || allocated.clone().nth(room).is_none() {
        return Ok(true);
    }
    let (mut piece, mut needed) = (vec![0; PIECE_BYTES as usize], 0);
    for start in allocated {
        progress.advance(0)?;
        let end = size_bytes.min(start + unit_bytes);
        for offset in (start..end).step_by(piece.len()) {
            let piece = &mut piece[..PIECE_BYTES.min(end - offset) as usize];
            let read = file.read_exact_at(piece, offset);
            read.map_err(|cause| os_error("cannot read the image", cause))?;
            if piece.iter().fold(0, |any, byte| any | byte) != 0 {
                needed += 1;
                break;
            }
        }
        if needed > room {
            return Ok(false);
        }
    }
    Ok(true)
}

pub fn import(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {
        name: String,
        pool: String,
        path: PathBuf,
        thin: Option<bool>,
        #[serde(default)] bus: Bus,
        serial: Option<String>,
        #[serde(default)] readonly: bool,
    });
    let front = FrontEndOptions { bus, serial, readonly, packed: false, cpumask: None };
    front.check()?;
    devices::lock_key_of(&path)?;
    jobs::start(target, "import", (name.clone(), path.clone()), move |target, progress| {
        let mut change = serving::begin_new(target, &name, None)?;
        let store = volumes::store_named(target, &pool)?;
        volumes::check_name_is_free(target, &store, &name)?;
        let (file, size_bytes) = devices::open_existing(&path)?
            .ok_or_else(|| invalid(format!("{path:?} does not exist; give an image of a disk")))?;
        if size_bytes == 0 {
            return Err(invalid(format!("{path:?} is empty; give an image of a disk")));
        }
        let image = (size_bytes >= 512).then(|| open(&path, true)).transpose()?;
        let free_bytes = volumes::free_bytes(&store);
        let new = NewVolume::empty(&mut change, &store, size_bytes, thin != Some(false))?;
        change.locks.assign_to_job(progress.id());
        progress.announce(size_bytes);

        let volume = target.bdevs.get(&new.uuid.to_string()).map_err(bdev_error)?;
        let too_large = || {
            let free = size_text(free_bytes);
            let text = format!("cannot import {path:?} into pool {pool}, which has {free} free");
            Error::new(-libc::ENOSPC, text)
        };
        // Filling the pool first would make the writes of its other disks wait.
        if let Some(image) = &image
            && !fits((&file, image), store.geometry().cluster_bytes(), free_bytes, progress)?
        {
            return Err(too_large());
        }
        let explain = |error: Error| if error.code == -libc::ENOSPC { too_large() } else { error };
        let copied =
            image.as_ref().map_or(Ok(0), |it| copy(target, it, &volume, size_bytes, progress));
        let copied = copied.map_err(explain)?;
        if copied < size_bytes {
            let rest = (size_bytes - copied) as usize;
            let mut padded = vec![0; rest.next_multiple_of(volume.block_bytes() as usize)];
            let read = file.read_exact_at(&mut padded[..rest], copied);
            read.map_err(|cause| os_error(format!("cannot read {path:?}"), cause))?;
            let mut device = Blocking::open(&volume, target.reactor()).map_err(bdev_error)?;
            device
                .write(copied, &padded)
                .and_then(|()| device.execute(Command::FLUSH))
                .map_err(bdev_error)?;
        }
        let bdev = new.rename(&mut change, &bdev_name_for(&name))?.to_string();
        let disk = Disk { owns_volume: true, ..Disk::new(&name, &bdev) };
        serving::serve(&mut change, &disk, front)?;
        change.commit_disk(disk)
    })
}

/// A volume that does not change: the named snapshot, or a temporary one of the named disk.
fn stable_volume(change: &mut Change<'_>, name: &str) -> Result<Arc<Bdev>, Error> {
    let target = change.target;
    let uuid = if name.contains('@') {
        target.records().snapshot(name)?.id
    } else {
        let (_disk_lock, disk, _) = serving::begin(target, name, None)?;
        match volumes::volume_of(target, &disk)? {
            (_, volume) if volume.read_only() => volume.uuid(),
            (store, volume) => NewVolume::snapshot(change, &store, &volume)?.uuid,
        }
    };
    target.bdevs.get(&uuid.to_string()).map_err(bdev_error)
}

/// Gives a finished image its name. Fails if that is taken.
fn publish(temporary: &Path, path: &Path) -> std::io::Result<()> {
    match renameat_with(CWD, temporary, CWD, path, RenameFlags::NOREPLACE) {
        // NFS has only the plain rename.
        Err(Errno::INVAL) if !path.try_exists()? => std::fs::rename(temporary, path)?,
        other => other?,
    }
    sync_folder_of(path)
}

pub fn export(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String, path: PathBuf });
    devices::lock_key_of(&path)?;
    if path.symlink_metadata().is_ok() {
        return Err(invalid(format!("{path:?} exists; choose another path")));
    }
    jobs::start(target, "export", (name.clone(), path.clone()), move |target, progress| {
        let key = LockKey::Job(progress.id());
        // It is never committed, so its end removes the temporary snapshot and the temporary file.
        let mut change = Change::begin(target, vec![key.clone()])?;
        change.locks.assign_to_job(progress.id());
        let volume = stable_volume(&mut change, &name)?;
        let _claim = volume
            .claim(format!("export job {}", progress.id()), Access::Read)
            .map_err(bdev_error)?;
        let temporary = path.with_file_name(format!(".penstock-{}", progress.id()));
        devices::make_file(&mut change, key, &temporary, volume.size_bytes())?;
        progress.announce(volume.size_bytes());
        copy(target, &volume, &open(&temporary, false)?, volume.size_bytes(), progress)?;
        publish(&temporary, &path).map_err(|cause| os_error(format!("cannot make {path:?}"), cause))
    })
}
