//! The records of pools, disks, snapshots and clean-ups, as the saved configuration has them. They
//! say what the bdevs and controllers underneath cannot, such as what was made for which disk.
//!
//! Every later release must read them, so they may gain only fields with defaults.

mod cleanup;
mod table;

pub use cleanup::{Cleanup, Inode, Work, inode};

use crate::errors::{invalid, not_found};
use rpc::Error;
use serde::{Deserialize, Serialize};
use table::{Changes, Edit, Row, Table};
use uuid::Uuid;

/// The method that deletes a [`Device`] which is an NVMe controller.
pub const DETACH_NVME: &str = "bdev_nvme_detach_controller";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Records {
    pub pools: Vec<Pool>,
    pub disks: Table<Disk>,
    pub snapshots: Table<Snapshot>,
    pub cleanups: Table<Cleanup>,
}

/// The records that differ from the saved ones. A change to a pool has all of them saved instead.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RecordChanges {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    disks: Changes<Disk>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    snapshots: Changes<Snapshot>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    cleanups: Changes<Cleanup>,
}

impl RecordChanges {
    pub fn is_empty(&self) -> bool {
        self.disks.is_empty() && self.snapshots.is_empty() && self.cleanups.is_empty()
    }
}

/// What it takes to undo a [`Records::transact`].
pub struct Transaction {
    pools: Vec<Pool>,
    disks: Vec<Edit<Disk>>,
    snapshots: Vec<Edit<Snapshot>>,
    cleanups: Vec<Edit<Cleanup>>,
}

/// Names an object for `object_locks`. It is saved as part of a [`Cleanup`].
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LockKey {
    /// A disk with its snapshots, and the controller of that name.
    Disk(String),
    Pool(String),
    /// A path, or the name or address of a device.
    Device(String),
    Job(Uuid),
}

/// A bdev, NVMe controller or Ceph cluster that was made for a pool or disk, and is deleted with
/// it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub delete_method: String,
    pub name: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SpaceSettings {
    pub warn_percent: u8,
    pub critical_percent: u8,
    pub full_wait_s: u32,
}

impl Default for SpaceSettings {
    fn default() -> Self {
        let full_wait_s = (lvol_bdev::DEFAULT_FULL_WAIT_MS / 1000) as u32;
        Self { warn_percent: 80, critical_percent: 95, full_wait_s }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Pool {
    pub id: Uuid,
    pub name: String,
    /// Its store's UUID, which is unknown until the store has been opened once.
    pub uuid: Option<Uuid>,
    pub bdev: String,
    pub devices: Vec<Device>,
    pub space: SpaceSettings,
    pub owner: Option<String>,
    /// It comes from a release that kept no records, so its volumes are adopted when its store
    /// opens.
    pub awaits_takeover: bool,
    /// Its file has been replaced, and may hold snapshots that have no record.
    pub is_replaced: bool,
}

/// A libvirt domain.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Domain {
    pub name: String,
    pub uuid: Uuid,
    pub uri: String,
}

/// How a disk is exported over NVMe-oF.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Share {
    pub nqn: String,
    /// The exported bdev, which holds the data. The disk's own bdev reaches it through the fabric.
    pub bdev: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Disk {
    pub id: Uuid,
    pub name: String,
    /// The bdev that its controller serves.
    pub bdev: String,
    /// The id of the pool that its data was last seen in.
    pub pool: Option<Uuid>,
    /// Whether its volume was made for it, and is deleted with it.
    pub owns_volume: bool,
    pub devices: Vec<Device>,
    pub domain: Option<Domain>,
    pub share: Option<Share>,
    pub owner: Option<String>,
}

impl Row for Disk {
    fn id(&self) -> Uuid {
        self.id
    }
}

impl Disk {
    pub fn new(name: &str, bdev: &str) -> Self {
        Self { id: Uuid::new_v4(), name: name.into(), bdev: bdev.into(), ..Self::default() }
    }

    /// The bdev that holds its data. A volume's bdev is named by its UUID.
    pub fn data_bdev(&self) -> &str {
        self.share.as_ref().map_or(&self.bdev, |share| &share.bdev)
    }

    /// Whether another host shares it with this one.
    pub fn is_imported(&self) -> bool {
        self.devices.iter().any(|it| it.delete_method == DETACH_NVME)
    }
}

/// The name of a new disk's volume or bdev. It helps a person to find the data again if the state
/// folder is lost. Only the record says whether the disk owns it.
pub fn bdev_name_for(disk: &str) -> String {
    format!("disk-{disk}")
}

/// The name of the NVMe controller through which a shared disk is reached.
pub fn share_controller_for(disk: &str) -> String {
    format!("share-{disk}")
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Snapshot {
    /// The UUID of its volume.
    pub id: Uuid,
    /// `DISK@LABEL`, with the name that the disk had.
    pub name: String,
    /// The id of its pool.
    pub pool: Uuid,
    /// The UUID of the volume that it was taken of. No later disk of the same name has that.
    pub origin: Option<Uuid>,
}

impl Row for Snapshot {
    fn id(&self) -> Uuid {
        self.id
    }
}

impl Snapshot {
    pub fn label(&self) -> &str {
        self.name.split_once('@').map_or(&self.name, |(_, label)| label)
    }
}

impl Records {
    pub fn pool(&self, name: &str) -> Result<&Pool, Error> {
        self.pools.iter().find(|it| it.name == name).ok_or_else(|| {
            not_found(format!(
                "there is no pool named {}; `penstock pool list` shows them",
                name.escape_debug()
            ))
        })
    }

    pub fn pool_by_id(&self, id: Option<Uuid>) -> Option<&Pool> {
        self.pools.iter().find(|it| Some(it.id) == id)
    }

    pub fn disk(&self, name: &str) -> Result<&Disk, Error> {
        self.disks.iter().find(|it| it.name == name).ok_or_else(|| {
            not_found(format!(
                "there is no disk named {}; `penstock disk list` shows them",
                name.escape_debug()
            ))
        })
    }

    /// Finds `DISK@LABEL`, first among the snapshots of the disk that has that name now.
    pub fn snapshot(&self, name: &str) -> Result<&Snapshot, Error> {
        let Some((disk, label)) = name.split_once('@') else {
            return Err(invalid(format!(
                "{name:?} is not a snapshot's name; write DISK@SNAPSHOT. `penstock disk snapshot` \
                 takes one"
            )));
        };
        let own = self.disk(disk).ok().and_then(|disk| self.snapshot_of(disk, label));
        own.or_else(|| self.snapshots.iter().find(|it| it.name == name)).ok_or_else(|| {
            not_found(format!(
                "there is no snapshot {}; `penstock disk list --snapshots` shows them",
                name.escape_debug()
            ))
        })
    }

    pub fn snapshot_of(&self, disk: &Disk, label: &str) -> Option<&Snapshot> {
        self.snapshots_of(disk).find(|it| it.label() == label)
    }

    /// Oldest first.
    pub fn snapshots_of(&self, disk: &Disk) -> impl Iterator<Item = &Snapshot> + use<'_> {
        let volume = Uuid::try_parse(disk.data_bdev()).ok();
        self.snapshots.iter().filter(move |it| volume.is_some() && it.origin == volume)
    }

    /// Notes that the pool on a bdev has a new file, so that its snapshots are adopted again.
    pub fn mark_replaced(&mut self, bdev: &str) {
        self.pools.iter_mut().filter(|it| it.bdev == bdev).for_each(|it| it.is_replaced = true);
    }

    /// Adds saved records. They replace those that `reconcile` made for the same stores and disks.
    pub fn restore(&mut self, saved: Self) {
        self.pools.retain(|old| saved.pools.iter().all(|new| new.bdev != old.bdev));
        self.disks.retain(|old| saved.disks.iter().all(|new| new.name != old.name));
        self.snapshots.retain(|old| saved.snapshots.iter().all(|new| new.id != old.id));
        self.pools.extend(saved.pools);
        self.disks.extend(saved.disks);
        self.snapshots.extend(saved.snapshots);
        self.cleanups.extend(saved.cleanups);
    }

    /// The records for `save_config`. A target that was set up by SPDK's methods alone needs none,
    /// and SPDK can then load the file too.
    pub fn for_config_file(&self) -> Option<Self> {
        let pool_says_more = |it: &Pool| {
            !it.devices.is_empty() || it.owner.is_some() || it.space != SpaceSettings::default()
        };
        let disk_says_more = |it: &Disk| {
            let has_links = it.domain.is_some() || it.share.is_some() || it.owner.is_some();
            it.owns_volume || !it.devices.is_empty() || has_links
        };
        let is_needed = self.pools.iter().any(pool_says_more)
            || self.disks.iter().any(disk_says_more)
            || !self.snapshots.is_empty();
        is_needed.then(|| Self { cleanups: Table::default(), ..self.clone() })
    }

    /// Makes an update that can be undone.
    pub fn transact(&mut self, update: impl FnOnce(&mut Self)) -> Transaction {
        let (pools, disks) = (self.pools.clone(), self.disks.edits().len());
        let (snapshots, cleanups) = (self.snapshots.edits().len(), self.cleanups.edits().len());
        update(self);
        Transaction {
            pools,
            disks: self.disks.edits()[disks..].into(),
            snapshots: self.snapshots.edits()[snapshots..].into(),
            cleanups: self.cleanups.edits()[cleanups..].into(),
        }
    }

    /// All records must be saved next.
    pub fn undo(&mut self, transaction: Transaction) {
        self.pools = transaction.pools;
        self.disks.undo(transaction.disks);
        self.snapshots.undo(transaction.snapshots);
        self.cleanups.undo(transaction.cleanups);
    }

    /// What has changed since the last call, or since [`clear_changes`](Self::clear_changes).
    pub fn take_changes(&mut self) -> RecordChanges {
        RecordChanges {
            disks: self.disks.take_changes(),
            snapshots: self.snapshots.take_changes(),
            cleanups: self.cleanups.take_changes(),
        }
    }

    pub fn clear_changes(&mut self) {
        self.disks.clear_changes();
        self.snapshots.clear_changes();
        self.cleanups.clear_changes();
    }

    pub fn apply(&mut self, changes: RecordChanges) {
        self.disks.apply(changes.disks);
        self.snapshots.apply(changes.snapshots);
        self.cleanups.apply(changes.cleanups);
    }
}
