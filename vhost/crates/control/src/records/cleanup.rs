//! The record of something that is to be removed from storage. `objects::cleanup` carries it out.
//!
//! Each names its object by something that no other object can have, so it is safe to run twice.

use super::{Device, LockKey, Row};
use crate::resource::Call;
use serde::{Deserialize, Serialize};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;
use uuid::Uuid;

/// A file's inode number, and when it was made if the file system knows.
pub type Inode = (u64, Option<SystemTime>);

pub fn inode(metadata: &Metadata) -> Inode {
    (metadata.ino(), metadata.created().ok())
}

/// What to remove. A new volume or store has a random name until its UUID is saved here.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    Volume {
        store: Uuid,
        name_or_uuid: String,
        /// If it is a snapshot, the volume that was thick until it was taken, and is made so again.
        was_thick: Option<Uuid>,
    },
    Store {
        bdev: String,
        name_or_uuid: String,
        /// The call that makes the bdev, if the saved configuration has none.
        call: Option<Call>,
    },
    /// While `inode` is unknown, only an empty file is removed.
    File {
        path: PathBuf,
        inode: Option<Inode>,
    },
    Device(Device),
    /// The socket of a controller of this name, if there is no such controller.
    Socket(String),
}

impl Work {
    /// Replaces the random name of a new volume or store.
    pub fn set_uuid(&mut self, uuid: Uuid) {
        if let Self::Volume { name_or_uuid, .. } | Self::Store { name_or_uuid, .. } = self {
            *name_or_uuid = uuid.to_string();
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Cleanup {
    pub id: Uuid,
    /// The object lock under which it runs.
    pub key: LockKey,
    pub work: Work,
    /// Why the last attempt failed.
    #[serde(skip)]
    pub error: Option<String>,
}

impl Row for Cleanup {
    fn id(&self) -> Uuid {
        self.id
    }
}

impl Cleanup {
    pub fn new(key: LockKey, work: Work) -> Self {
        Self { id: Uuid::new_v4(), key, work, error: None }
    }

    /// Whether it is to remove the volume or the store that has this name and UUID.
    pub fn removes(&self, name: &str, uuid: Uuid) -> bool {
        match &self.work {
            Work::Volume { name_or_uuid, .. } | Work::Store { name_or_uuid, .. } => {
                name_or_uuid == name || *name_or_uuid == uuid.to_string()
            }
            _ => false,
        }
    }
}
