//! Keeps the writes of an earlier process, or of a detached controller, from reaching the media
//! after ours.
//!
//! Before a remote sends I/O, it creates a file that describes its association. It removes the file
//! once it knows that no write is in flight. An attach that finds such a file either asks the
//! target to end that association, or waits until the target's keep-alive timer must have ended it.
//!
//! The file is empty and its name holds all the information, so it can be created on a full file
//! system.

use super::Settings;
use super::association::Association;
use crate::{Error, RemoteError};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use uuid::Uuid;

/// The wait for a file whose name cannot be parsed: three times the longest timer that we accept
/// from a target.
const UNKNOWN_TIME_TO_STOP: Duration = Duration::from_secs(180);

/// The files that this process has seen. Each maps to the time since which its association has sent
/// nothing, or to `None` while a remote of this process uses it.
static FILES: Mutex<BTreeMap<PathBuf, Option<Instant>>> = Mutex::new(BTreeMap::new());

struct Record {
    host_id: Uuid,
    address: SocketAddr,
    target_instance: Option<Uuid>,
    time_to_stop: Duration,
}

impl Record {
    fn of(association: &Association, settings: &Settings) -> Self {
        Self {
            host_id: settings.host_id(),
            address: association.address(),
            target_instance: association.target_instance,
            time_to_stop: association.time_to_stop,
        }
    }

    /// The part of the file's name that encodes this record.
    fn suffix(&self) -> String {
        let instance = self.target_instance.map(|it| it.simple().to_string()).unwrap_or_default();
        let (host_id, time_ms) = (self.host_id.simple(), self.time_to_stop.as_millis());
        format!("+{host_id}+{}+{instance}+{time_ms}", self.address)
    }

    fn from_name(path: &Path) -> Option<Self> {
        let fields: Vec<_> = path.file_name()?.to_str()?.split('+').collect();
        let [_, host_id, address, instance, time_ms] = fields[..] else { return None };
        Some(Self {
            host_id: host_id.parse().ok()?,
            address: address.parse().ok()?,
            target_instance: instance.parse().ok(),
            time_to_stop: Duration::from_millis(time_ms.parse().ok()?),
        })
    }

    /// Whether the target of `new` can end this association. It can if it is the same process, or
    /// has taken over that process's address.
    fn can_be_ended_by(&self, new: &Self) -> bool {
        new.target_instance.is_some()
            && self.host_id == new.host_id
            && (self.target_instance == new.target_instance || self.address == new.address)
    }
}

fn prefix(settings: &Settings) -> String {
    let subsystem = Uuid::new_v5(&Uuid::NAMESPACE_OID, settings.subnqn.as_bytes());
    format!("nvme-host-{}-", subsystem.simple())
}

fn failure(folder: &Path, cause: io::Error) -> Error {
    RemoteError::Record { folder: folder.into(), cause }.into()
}

fn remove(path: &Path) {
    // If this fails, the only cost is that the next attach waits.
    let _ = fs::remove_file(path);
    FILES.lock().unwrap().remove(path);
}

/// Returns once no write that an earlier remote sent to the subsystem can still be executed.
pub(super) fn wait_for_stale_writes(
    name: &str,
    association: &Association,
    settings: &Settings,
) -> Result<(), Error> {
    let Some(folder) = &settings.record_folder else { return Ok(()) };
    let (prefix, new) = (prefix(settings), Record::of(association, settings));
    let mut abandoned = Vec::new();
    for entry in fs::read_dir(folder).map_err(|cause| failure(folder, cause))? {
        let entry = entry.map_err(|cause| failure(folder, cause))?;
        if entry.file_name().to_string_lossy().starts_with(&prefix) {
            let silent = *FILES.lock().unwrap().entry(entry.path()).or_insert(Some(Instant::now()));
            abandoned.extend(silent.map(|since| (entry.path(), since)));
        }
    }
    for (path, silent_since) in abandoned {
        let time_to_stop = match Record::from_name(&path) {
            // The remote that made the file has removed it since the folder was read.
            _ if path.try_exists().is_ok_and(|exists| !exists) => Duration::ZERO,
            Some(old) if old.can_be_ended_by(&new) => {
                association.end_other_controllers()?;
                Duration::ZERO
            }
            Some(old) => old.time_to_stop,
            None => UNKNOWN_TIME_TO_STOP,
        };
        let left = time_to_stop.saturating_sub(silent_since.elapsed());
        if !left.is_zero() {
            tracing::warn!(
                "{name}: an earlier connection may have writes in the network; the attach waits \
                 {left:.0?} for the target to end it"
            );
            std::thread::sleep(left);
        }
        remove(&path);
    }
    Ok(())
}

/// One remote's file.
#[derive(Default)]
pub(super) struct Marker(Mutex<Option<PathBuf>>);

impl Marker {
    /// Call this before an association carries I/O, and after the previous one can no longer write.
    pub fn write(&self, association: &Association, settings: &Settings) -> Result<(), Error> {
        let Some(folder) = &settings.record_folder else { return Ok(()) };
        let suffix = Record::of(association, settings).suffix();
        let new = folder.join(format!("{}{}{suffix}", prefix(settings), Uuid::new_v4().simple()));
        FILES.lock().unwrap().insert(new.clone(), None);
        let made = File::create(&new).and_then(|file| file.sync_all());
        if let Err(cause) = made.and_then(|()| File::open(folder)?.sync_all()) {
            remove(&new);
            return Err(failure(folder, cause));
        }
        if let Some(old) = self.0.lock().unwrap().replace(new) {
            remove(&old);
        }
        Ok(())
    }

    /// Call this when the remote has stopped sending. `is_quiet` says that none of its writes can
    /// still be executed.
    pub fn end(&self, is_quiet: bool) {
        match self.0.lock().unwrap().take() {
            Some(path) if is_quiet => remove(&path),
            Some(path) => drop(FILES.lock().unwrap().insert(path, Some(Instant::now()))),
            None => {}
        }
    }
}
