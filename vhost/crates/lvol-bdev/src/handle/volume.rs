//! The changes to one volume of an open store.

use super::{OpenStore, StoreHandle};
use crate::Error;
use bdev::{Access, Claim};
use lvol::{ClearMethod, Unshare, VolumeId};
use std::sync::Arc;
use uuid::Uuid;

pub struct VolumeHandle {
    pub(super) store: Arc<StoreHandle>,
    pub(super) id: VolumeId,
}

impl VolumeHandle {
    /// Claims the volume's bdev, if it has one, for a change that cannot be made under I/O.
    fn claim(&self, open: &OpenStore, why: &str) -> Result<Option<Claim>, Error> {
        Ok(open
            .bdevs
            .get(&self.id)
            .map(|bdev| bdev.claim(why.into(), Access::Write))
            .transpose()?)
    }

    pub fn uuid(&self) -> Result<Uuid, Error> {
        Ok(self.store.info(self.id)?.uuid)
    }

    pub fn snapshot(&self, name: &str) -> Result<Uuid, Error> {
        let Self { ref store, id } = *self;
        store.change(|_| store.add(name, move |store, name| store.snapshot(id, name)))
    }

    pub fn clone_as(&self, name: &str) -> Result<Uuid, Error> {
        let Self { ref store, id } = *self;
        store.change(|_| store.add(name, move |store, name| store.clone_volume(id, name)))
    }

    pub fn rename(&self, name: String) -> Result<(), Error> {
        let Self { ref store, id } = *self;
        store.check_alias(&name)?;
        store.change(|_| store.call(move |store| store.rename_volume(id, &name)))
    }

    pub fn set_read_only(&self) -> Result<(), Error> {
        let Self { ref store, id } = *self;
        store.change(|_| store.call(move |store| store.set_read_only(id)))
    }

    /// A volume grows online, and shrinks only while nobody uses it.
    pub fn resize(&self, size_bytes: u64) -> Result<(), Error> {
        let Self { ref store, id } = *self;
        let _claim = store.change(|open| {
            let shrinks = size_bytes.div_ceil(store.geometry.cluster_bytes())
                < store.info(id)?.size_clusters.into();
            let claim = if shrinks { self.claim(open, "a resize")? } else { None };
            store.call(move |store| store.resize(id, size_bytes)).map(|()| claim)
        })?;
        Ok(())
    }

    pub fn roll_back(&self, snapshot: &Self) -> Result<(), Error> {
        let (Self { store, id }, to) = (self, snapshot.id);
        let id = *id;
        if !Arc::ptr_eq(store, &snapshot.store) {
            return Err(Error::SnapshotInOtherStore);
        }
        let _claim = store.change(|open| {
            if store.catalog.listing(to).is_some_and(|listing| listing.is_degraded) {
                return Err(Error::SnapshotDegraded);
            }
            let claim = self.claim(open, "a rollback")?;
            store.call(move |store| store.roll_back(id, to)).map(|()| claim)
        })?;
        Ok(())
    }

    /// Copies into the volume what it shares with its ancestors. Guests' requests are served
    /// between the steps of that.
    pub fn unshare(&self, what: Unshare) -> Result<(), Error> {
        self.store.change(|_| self.store.unshare(self.id, what))
    }

    /// If the clear method is `WriteZeroes`, the data has been overwritten when this returns. An
    /// unmap is done in the background.
    pub fn delete(&self) -> Result<(), Error> {
        let clear_method = self.store.info(self.id)?.clear_method;
        self.remove()?;
        if clear_method == ClearMethod::WriteZeroes { self.store.finish_zeroing() } else { Ok(()) }
    }

    fn remove(&self) -> Result<(), Error> {
        let Self { ref store, id } = *self;
        store.change(|open| {
            store.registry.remove(&Vec::from_iter(open.bdevs.get(&id).cloned()))?;
            open.bdevs.remove(&id);
            let clones: Vec<_> = {
                let mut tables = store.catalog.lock();
                tables.stale.insert(id);
                tables.clones(id).collect()
            };
            store.call(move |store| store.delete(&[id]))?;
            // If there was one clone, it now owns the clusters that it shared with this snapshot,
            // and can free the pieces of them that it has overwritten.
            if let [clone] = clones[..]
                && let Err(error) = store.unshare(clone, Unshare::MergePieces)
            {
                tracing::warn!("some space of a deleted snapshot is still in use: {error}");
            }
            Ok(())
        })
    }
}
