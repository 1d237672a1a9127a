//! The folder of `--state-dir`. One daemon has it locked, and replaces its `config.json`
//! atomically.
//!
//! The previous file is kept as a spare and written over next time. A save thus needs no new
//! space, and a disk can be deleted to make room on a full file system that also holds this folder.

use rustix::fs::{CWD, FallocateFlags, FlockOperation, RenameFlags, fallocate, renameat_with};
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

const NAME: &str = "config.json";
const SPARE_NAME: &str = "config.json.new";
/// How much the configuration can grow while the file system is full.
const HEADROOM_BYTES: u64 = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub enum StateDirError {
    #[error("cannot use {dir:?}: {cause}; change --state-dir")]
    Unusable { dir: PathBuf, cause: io::Error },
    #[error("another penstockd uses {0:?}; stop it or change --state-dir")]
    InUse(PathBuf),
}

pub struct StateDir {
    path: PathBuf,
    /// The folder, open and locked against a second daemon.
    folder: File,
    /// What `config.json` holds, or nothing if that is not known. It is locked across a save.
    saved_text: Mutex<String>,
}

impl StateDir {
    /// Makes the folder if need be, and locks it.
    pub fn open(dir: &Path) -> Result<Self, StateDirError> {
        let open = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
            // The parent is synced so that the folder itself survives power loss.
            File::open(dir.join(".."))?.sync_all()?;
            File::open(dir)
        };
        let folder = open().map_err(|cause| StateDirError::Unusable { dir: dir.into(), cause })?;
        rustix::fs::flock(&folder, FlockOperation::NonBlockingLockExclusive)
            .map_err(|_| StateDirError::InUse(dir.into()))?;
        Ok(Self::inherit(dir, folder.into()))
    }

    /// Takes a folder that the previous process has locked, and passed on as `lock`.
    pub fn inherit(dir: &Path, lock: OwnedFd) -> Self {
        Self { path: dir.into(), folder: lock.into(), saved_text: Mutex::default() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The path of the saved configuration, unless it is certain that there is none.
    pub fn saved_config(&self) -> Option<PathBuf> {
        Some(self.path.join(NAME)).filter(|path| path.try_exists().unwrap_or(true))
    }

    /// The lock, for the next process. It holds until both have closed it.
    pub fn share_lock(&self) -> io::Result<OwnedFd> {
        self.folder.try_clone().map(Into::into)
    }

    /// Waits for any other save. Take it before the lock of the before-images, if both are needed.
    pub(crate) fn writer(&self) -> ConfigWriter<'_> {
        ConfigWriter { dir: self, saved_text: self.saved_text.lock().unwrap() }
    }
}

/// The exclusive right to replace `config.json`.
pub struct ConfigWriter<'a> {
    pub dir: &'a StateDir,
    saved_text: MutexGuard<'a, String>,
}

impl ConfigWriter<'_> {
    /// Makes `text` the durable content of the file.
    pub fn write(&mut self, text: String) -> io::Result<()> {
        if text != *self.saved_text {
            // After a failure the file may hold either text.
            self.saved_text.clear();
            replace(&self.dir.path, &self.dir.folder, &text)?;
            *self.saved_text = text;
        }
        Ok(())
    }
}

/// Writes over a file, and keeps space for more beyond its end where the file system can.
fn write_over(path: &Path, text: &str) -> io::Result<File> {
    let mut file = rpc::open_files::or_from_reserve(|| {
        OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)
    })?;
    file.write_all(text.as_bytes())?;
    // Cutting the file would give its space up, so the rest becomes white space.
    let rest = file.metadata()?.len().saturating_sub(text.len() as u64);
    if rest > HEADROOM_BYTES {
        file.set_len(text.len() as u64)?;
    } else {
        file.write_all(&vec![b' '; rest as usize])?;
    }
    let _ = fallocate(&file, FallocateFlags::KEEP_SIZE, 0, text.len() as u64 + HEADROOM_BYTES);
    Ok(file)
}

/// `folder` is an open descriptor of `dir`.
fn replace(dir: &Path, folder: &File, text: &str) -> io::Result<()> {
    let (spare, current) = (dir.join(SPARE_NAME), dir.join(NAME));
    write_over(&spare, text)?.sync_all()?;
    if renameat_with(CWD, &spare, CWD, &current, RenameFlags::EXCHANGE).is_err() {
        // This is the first save, or the file system cannot exchange names.
        fs::rename(&spare, &current)?;
        let _ = write_over(&spare, "");
    }
    folder.sync_all()
}
