//! Passes a store from one process to the next in an upgrade, while its volumes' bdevs exist in
//! both. With many volumes, making and closing those would take most of the guests' pause.
//!
//! The new process opens the store in *standby*, while the old one still changes it. It then knows
//! the volumes, but their maps are out of date and it may not write. So no request may reach them
//! until the old process has retired the store and the new one has activated it.

use super::{Stores, claim_opened, on};
use crate::handle::Closing;
use crate::host::BdevHost;
use crate::{Error, StoreHandle};
use bdev::Bdev;
use lvol::Store;
use std::sync::Arc;
use uuid::Uuid;

impl Stores {
    /// It writes nothing. If the owner rewrites the store's log meanwhile, it fails or gives `None`.
    pub fn open_in_standby(
        &self,
        bdev: &Arc<Bdev>,
        uuid: Uuid,
    ) -> Result<Option<Arc<StoreHandle>>, Error> {
        let (mut claim, _uuid) = self.claim_to_open(bdev, Some(uuid))?;
        let (mut store, _) = Store::open_ignoring_owner(self.host(bdev)?).map_err(on(bdev))?;
        if store.is_log_replaced().map_err(on(bdev))? {
            return Ok(None);
        }
        claim.rename(format!("lvol store {:?}", store.name()));
        self.add(store, claim).map(Some)
    }

    /// Makes a store durable and gives it up. Its bdevs must have no requests, and can only be
    /// closed from now on.
    pub fn retire(&self, store: &StoreHandle) -> Result<(), Error> {
        store.finish(Closing::HandOver)
    }

    /// Opens a store that is in standby again, as its owner. Its volumes keep their bdevs.
    pub fn activate(&self, store: &StoreHandle) -> Result<(), Error> {
        let bdev = store.device().clone();
        self.exclude_others(&bdev)?;
        let mut host = self.host(&bdev)?;
        let replace = move |standby: &mut Store<BdevHost>| {
            host.catalog = standby.host().catalog.clone();
            host.catalog.lock().fault = None;
            let (mut opened, notes) = Store::open(host)?;
            claim_opened(&mut opened, notes, &bdev)?;
            Ok(std::mem::replace(standby, opened))
        };
        let standby = store.change(|_| store.call(replace))?;
        // Freeing large maps takes time.
        reactor::blocking::spawn(move || drop(standby));
        Ok(())
    }
}
