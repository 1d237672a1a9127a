//! The folder of `--state-dir`. One daemon has it locked, and either replaces its `config.json`
//! atomically or adds an entry to that file's journal.
//!
//! The previous file is kept as a spare and written over next time. A save thus needs no new
//! space, and a disk can be deleted to make room on a full file system that also holds this folder.

use crate::journal::{self, Entry};
use rustix::fs::{CWD, FallocateFlags, FlockOperation, RenameFlags, fallocate, renameat_with};
use std::fs::{self, File, OpenOptions};
use std::io::ErrorKind::{NotFound, QuotaExceeded, StorageFull};
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::time::SystemTime;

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

/// A file's inode number, size and time of change. It shows that someone else has put a file in the
/// place of ours, or has copied one over it.
type Stamp = (u64, u64, SystemTime);

/// What is known about `config.json`.
#[derive(Default)]
enum Saved {
    #[default]
    Unknown,
    /// It holds this text, and no journal.
    Text(String),
    Journal {
        /// As our last write left it. No entry goes into a file with another.
        stamp: Stamp,
        room_bytes: Range<u64>,
    },
}

pub struct StateDir {
    path: PathBuf,
    /// The folder, open and locked against a second daemon.
    folder: File,
    /// It is locked across a save.
    saved: Mutex<Saved>,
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
        Self { path: dir.into(), folder: lock.into(), saved: Mutex::default() }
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

    /// Whether the file has a journal, and is as this process left it.
    pub(crate) fn has_own_journal(&self) -> bool {
        let found = fs::metadata(self.path.join(NAME)).and_then(stamp_of).ok();
        matches!(*self.saved.lock().unwrap(), Saved::Journal { stamp, .. } if Some(stamp) == found)
    }

    /// Waits for any other save. Take it before the lock of the before-images, if both are needed.
    pub(crate) fn writer(&self) -> ConfigWriter<'_> {
        ConfigWriter { dir: self, saved: self.saved.lock().unwrap() }
    }
}

/// The exclusive right to change `config.json`.
pub struct ConfigWriter<'a> {
    pub dir: &'a StateDir,
    saved: MutexGuard<'a, Saved>,
}

impl ConfigWriter<'_> {
    /// Makes `text` the durable content of the file.
    pub fn write(&mut self, text: String) -> io::Result<()> {
        if !matches!(&*self.saved, Saved::Text(saved) if *saved == text) {
            self.replace(&text)?;
            *self.saved = Saved::Text(text);
        }
        Ok(())
    }

    /// The same, but the file gets room for a journal if the file system has that much.
    pub fn write_with_journal(&mut self, text: &str) -> io::Result<()> {
        let (roomy, room_bytes) = journal::with_room(text);
        match self.replace(&roomy) {
            Err(cause) if matches!(cause.kind(), StorageFull | QuotaExceeded) => {
                self.write(text.into())?
            }
            replaced => *self.saved = Saved::Journal { stamp: replaced?, room_bytes },
        }
        Ok(())
    }

    /// Makes an entry durable in the journal. Returns false if there is no room for it, or that
    /// fails. The file must then be replaced.
    pub fn append(&mut self, entry: &Entry) -> bool {
        let Saved::Journal { stamp, room_bytes } = &mut *self.saved else { return false };
        let (lines, start) = (entry.to_lines(), room_bytes.start);
        room_bytes.start += lines.len() as u64;
        let mut write = || -> io::Result<()> {
            let file = open(OpenOptions::new().write(true), &self.dir.path.join(NAME))?;
            if stamp_of(file.metadata()?)? != *stamp {
                return Err(NotFound.into());
            }
            let written =
                file.write_all_at(lines.as_bytes(), start).and_then(|()| file.sync_data());
            if written.is_err() {
                // The change may be undone next, and a restart must not find it then.
                file.write_all_at(&vec![b' '; lines.len()], start)?;
                file.sync_data()?;
            }
            *stamp = stamp_of(file.metadata()?)?;
            written
        };
        let is_saved = room_bytes.start <= room_bytes.end && write().is_ok();
        if !is_saved {
            *self.saved = Saved::Unknown;
        }
        is_saved
    }

    fn replace(&mut self, text: &str) -> io::Result<Stamp> {
        // After a failure the file may hold either text.
        *self.saved = Saved::Unknown;
        let (spare, current) = (self.dir.path.join(SPARE_NAME), self.dir.path.join(NAME));
        let stamp = write_over(&spare, text)?;
        if renameat_with(CWD, &spare, CWD, &current, RenameFlags::EXCHANGE).is_err() {
            // This is the first save, or the file system cannot exchange names.
            fs::rename(&spare, &current)?;
        }
        self.dir.folder.sync_all()?;
        // What the journal gains must fit into the spare too.
        let _ = open_spare(&spare).map(|spare| reserve(&spare, text));
        Ok(stamp)
    }
}

fn open(options: &OpenOptions, path: &Path) -> io::Result<File> {
    rpc::open_files::or_from_reserve(|| options.open(path))
}

fn open_spare(path: &Path) -> io::Result<File> {
    open(OpenOptions::new().write(true).create(true).truncate(false).mode(0o600), path)
}

fn stamp_of(file: fs::Metadata) -> io::Result<Stamp> {
    Ok((file.ino(), file.len(), file.modified()?))
}

/// Keeps space for `text` and more, where the file system can.
fn reserve(file: &File, text: &str) {
    let _ = fallocate(file, FallocateFlags::KEEP_SIZE, 0, text.len() as u64 + HEADROOM_BYTES);
}

/// Makes `text` the durable content of the spare file.
fn write_over(spare: &Path, text: &str) -> io::Result<Stamp> {
    let mut file = open_spare(spare)?;
    file.write_all(text.as_bytes())?;
    // Cutting the file would give its space up, so the rest becomes white space.
    let rest = file.metadata()?.len().saturating_sub(text.len() as u64);
    if rest > HEADROOM_BYTES {
        file.set_len(text.len() as u64)?;
    } else {
        file.write_all(&vec![b' '; rest as usize])?;
    }
    reserve(&file, text);
    file.sync_all()?;
    stamp_of(file.metadata()?)
}
