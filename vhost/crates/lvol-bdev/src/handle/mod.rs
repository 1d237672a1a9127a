//! An open store as RPC sees it. Changes to one store happen one at a time, on its thread, and
//! after each the bdevs are brought in line with what the store has published.

mod volume;

pub use volume::VolumeHandle;

use crate::Error;
use crate::catalog::{Catalog, Listing, Tables};
use crate::host::BdevHost;
use crate::shared_store::SharedStore;
use crate::volume::Volume;
use crate::worker::{self, Message};
use bdev::{Access, Bdev, Claim, Registry, SpaceWait, Spec};
use lvol::{ClearMethod, Geometry, Info, Space, Store, Unshare, VolumeId};
use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use uuid::Uuid;

/// What exists only while the store is open. Holding it is the right to change the store.
pub(crate) struct OpenStore {
    bdevs: BTreeMap<VolumeId, Arc<Bdev>>,
    thread: JoinHandle<()>,
    _claim: Claim,
}

/// What becomes of a store that is closed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Closing {
    /// Any host may open it.
    Release,
    /// Only this host may open it.
    HandOver,
    Erase,
}

pub struct StoreHandle {
    uuid: Uuid,
    geometry: Geometry,
    device: Arc<Bdev>,
    catalog: Arc<Catalog>,
    messages: mpsc::Sender<Message>,
    shared: Arc<SharedStore>,
    registry: Arc<Registry>,
    open: Mutex<Option<OpenStore>>,
}

/// Returns whether there is more to clear.
fn clear_step(store: &mut Store<BdevHost>) -> Result<bool, lvol::Error> {
    store.do_background_work().map(|()| store.clusters_to_clear() > 0)
}

impl StoreHandle {
    pub(crate) fn start(
        mut store: Store<BdevHost>,
        claim: Claim,
        registry: Arc<Registry>,
    ) -> Result<Arc<Self>, Error> {
        worker::publish_summary(&mut store);
        let (uuid, geometry, catalog) =
            (store.label().uuid, store.geometry(), store.host().catalog.clone());
        let (messages, inbox) = mpsc::channel();
        let thread = std::thread::Builder::new().name("lvol_store".into());
        let shared = Arc::new(SharedStore::default());
        let lent_to = shared.clone();
        let thread = thread.spawn(move || worker::run(Box::new(store), &lent_to, &inbox));
        let thread = thread.map_err(|cause| bdev::Error::os("cannot start a thread", cause))?;
        let device = claim.bdev().clone();
        let open = Mutex::new(Some(OpenStore { bdevs: BTreeMap::new(), thread, _claim: claim }));
        Ok(Arc::new(Self { uuid, geometry, device, catalog, messages, shared, registry, open }))
    }

    pub fn uuid(&self) -> Uuid {
        self.uuid
    }

    pub fn name(&self) -> String {
        self.catalog.lock().name.clone()
    }

    pub fn geometry(&self) -> Geometry {
        self.geometry
    }

    pub fn device(&self) -> &Arc<Bdev> {
        &self.device
    }

    /// On a sparse device, only as much is free as the file system has room for.
    pub fn space(&self) -> Space {
        let space = *self.catalog.space.lock().unwrap();
        let room_bytes = self.device.backend().room_bytes();
        room_bytes.map_or(space, |room| space.within(room / self.geometry.cluster_bytes()))
    }

    /// How long writes wait for room in the store, and how many do.
    pub fn space_wait(&self) -> &SpaceWait {
        &self.catalog.space_wait
    }

    /// Why the store cannot serve all requests now, other than for lack of room.
    pub fn fault(&self) -> Option<String> {
        let own = self.catalog.lock().fault.clone();
        match own {
            Some(lost @ lvol::Error::TakenOver(_)) => Some(lost.to_string()),
            _ => self.device.backend().fault().or_else(|| Some(own?.to_string())),
        }
    }

    /// Fails if another process has taken the store over.
    pub(crate) fn check_owned(&self) -> Result<(), Error> {
        match self.catalog.lock().fault.clone() {
            Some(cause @ lvol::Error::TakenOver(_)) => {
                Err(Error::Store { on: self.device.name().into(), cause })
            }
            _ => Ok(()),
        }
    }

    pub fn listings(&self) -> Vec<Listing> {
        let ids: Vec<_> = self.catalog.lock().volumes.keys().copied().collect();
        ids.into_iter().filter_map(|id| self.catalog.listing(id)).collect()
    }

    pub(crate) fn find(
        self: &Arc<Self>,
        look_up: impl FnOnce(&Tables) -> Option<&VolumeId>,
    ) -> Option<VolumeHandle> {
        let id = *look_up(&self.catalog.lock())?;
        Some(VolumeHandle { store: self.clone(), id })
    }

    /// Whether an outside bdev that a volume is waiting for has appeared.
    pub(crate) fn can_recover(&self) -> bool {
        let tables = self.catalog.lock();
        let needed = tables.external_clones.keys();
        let mut missing = needed.filter(|uuid| !tables.externals.contains_key(uuid));
        missing.any(|uuid| self.registry.get(&uuid.to_string()).is_ok())
    }

    /// Runs a step on the store's thread, between rounds of requests.
    pub(crate) fn call<T: Send + 'static>(
        &self,
        step: impl FnOnce(&mut Store<BdevHost>) -> Result<T, lvol::Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (answer, result) = mpsc::channel();
        let call = move |store: &mut Store<BdevHost>| {
            let result = step(store);
            store.host().close_unneeded_externals();
            worker::publish_summary(store);
            drop(answer.send(result));
        };
        self.messages
            .send(Message::Call(Box::new(call)))
            .expect("the thread runs while it is open");
        let on = || format!("lvol store {:?}", self.name());
        result
            .recv()
            .expect("every call is answered")
            .map_err(|cause| Error::Store { on: on(), cause })
    }

    /// Waits for any other change, makes this one, and updates the bdevs whether it succeeds or
    /// not.
    pub(crate) fn change<T>(
        &self,
        change: impl FnOnce(&mut OpenStore) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut open = self.open.lock().unwrap();
        let open = open.as_mut().ok_or_else(|| Error::NoStore(self.name()))?;
        let result = change(open);
        self.update_bdevs(open);
        result
    }

    /// Makes a bdev for each volume that has none and can be read.
    pub(crate) fn refresh(&self) {
        // A store that has just been closed needs no bdevs.
        let _ = self.change(|_| {
            self.mark_all_stale();
            Ok(())
        });
    }

    fn mark_all_stale(&self) {
        let tables = &mut *self.catalog.lock();
        tables.stale.extend(tables.volumes.keys());
    }

    fn update_bdevs(&self, open: &mut OpenStore) {
        let stale = std::mem::take(&mut self.catalog.lock().stale);
        for id in stale {
            if let Err(error) = self.update_bdev(open, id) {
                tracing::warn!("lvol store {:?}: {error}", self.name());
            }
        }
        let tables = &mut *self.catalog.lock();
        let unneeded: Vec<_> =
            tables.externals.keys().copied().filter(|&uuid| !tables.needs(uuid)).collect();
        unneeded.iter().for_each(|uuid| drop(tables.externals.remove(uuid)));
    }

    fn update_bdev(&self, open: &mut OpenStore, id: VolumeId) -> Result<(), Error> {
        let Some((info, slot)) = self.catalog.lock().volumes.get(&id).cloned() else {
            return Ok(());
        };
        if let Some(external) = info.external {
            let missing = |cause| Error::ExternalMissing {
                volume: info.name.clone(),
                cause: Box::new(cause),
            };
            self.claim_external(&external.uuid.to_string(), external.size_bytes)
                .map_err(missing)?;
        }
        let size_bytes = u64::from(info.size_clusters) * self.geometry.cluster_bytes();
        let bdev = match open.bdevs.get(&id) {
            Some(bdev) => bdev,
            None => {
                let block_bytes = self.geometry.block_bytes();
                let (name, size_blocks) =
                    (info.uuid.to_string(), size_bytes / u64::from(block_bytes));
                let read_only = info.read_only || self.device.read_only();
                let volume = Volume {
                    id,
                    slot,
                    store_uuid: self.uuid,
                    store: self.messages.clone(),
                    shared_store: self.shared.clone(),
                    catalog: self.catalog.clone(),
                    device: self.device.clone(),
                };
                let bdev = Bdev::new(
                    Spec { name, uuid: Some(info.uuid), block_bytes, size_blocks, read_only },
                    volume,
                )?;
                self.registry.add(std::slice::from_ref(&bdev))?;
                open.bdevs.entry(id).or_insert(bdev)
            }
        };
        bdev.set_size_bytes(size_bytes);
        if info.read_only {
            bdev.set_read_only();
        }
        Ok(self.registry.set_alias(bdev, self.alias(&info.name))?)
    }

    /// Claims an outside bdev for reading, which shuts out all writers.
    fn claim_external(&self, name: &str, needed_bytes: u64) -> Result<Arc<Bdev>, Error> {
        let bdev = self.registry.get(name)?;
        let block_bytes = self.geometry.block_bytes();
        let is_own = |layer: &Bdev| {
            layer.backend_as::<Volume>().is_some_and(|it| it.store_uuid == self.uuid)
        };
        if bdev.stack().any(is_own) {
            return Err(Error::ExternalInStore(name.into()));
        }
        if bdev.block_bytes() > block_bytes || bdev.size_bytes() < needed_bytes {
            let (bdev, size_bytes) = (name.into(), needed_bytes);
            return Err(Error::ExternalDoesNotFit { bdev, block_bytes, size_bytes });
        }
        let holder = format!("clones in lvol store {}", self.uuid);
        let externals = &mut self.catalog.lock().externals;
        if let Entry::Vacant(place) = externals.entry(bdev.uuid()) {
            place.insert(bdev.claim(holder, Access::Read)?);
        }
        Ok(bdev)
    }

    fn alias(&self, name: &str) -> String {
        format!("{}/{name}", self.name())
    }

    /// Refuses a volume's new name if its alias names a bdev outside the store.
    fn check_alias(&self, name: &str) -> Result<(), Error> {
        match self.registry.get(&self.alias(name)) {
            Ok(other) if other.backend_as::<Volume>().is_none() => {
                Err(bdev::Error::NameInUse(self.alias(name)).into())
            }
            _ => Ok(()),
        }
    }

    fn info(&self, id: VolumeId) -> Result<Info, Error> {
        let info = self.catalog.lock().volumes.get(&id).map(|(info, _)| info.clone());
        info.ok_or_else(|| Error::Store { on: self.name(), cause: lvol::Error::NoVolume })
    }

    /// Makes a volume, and returns its UUID.
    fn add(
        &self,
        name: &str,
        make: impl FnOnce(&mut Store<BdevHost>, &str) -> Result<VolumeId, lvol::Error> + Send + 'static,
    ) -> Result<Uuid, Error> {
        self.check_alias(name)?;
        let name = name.to_owned();
        Ok(self.info(self.call(move |store| make(store, &name))?)?.uuid)
    }

    pub fn create_volume(&self, name: &str, size_bytes: u64, thin: bool) -> Result<Uuid, Error> {
        self.create_volume_with(name, size_bytes, thin, None)
    }

    /// The same with a clear method, for which `None` stands for the store's.
    pub fn create_volume_with(
        &self,
        name: &str,
        size_bytes: u64,
        thin: bool,
        clear_method: Option<ClearMethod>,
    ) -> Result<Uuid, Error> {
        self.change(|_| {
            self.add(name, move |store, name| {
                store.create_volume(name, size_bytes, thin, clear_method)
            })
        })
    }

    pub fn clone_external(&self, bdev: &str, name: &str) -> Result<Uuid, Error> {
        self.change(|_| {
            let bdev = self.claim_external(bdev, 0)?;
            self.add(name, move |store, name| {
                store.clone_external(bdev.uuid(), bdev.size_bytes(), name)
            })
        })
    }

    pub fn grow(&self) -> Result<(), Error> {
        self.change(|_| self.call(Store::grow))
    }

    /// Makes the store's next opening quick. Guests may go on meanwhile.
    pub fn shorten_log(&self) -> Result<(), Error> {
        self.change(|_| self.call(Store::shorten_log))
    }

    pub(crate) fn rename(&self, name: String) -> Result<(), Error> {
        self.change(|_| {
            self.mark_all_stale();
            self.call(move |store| store.rename(&name))
        })
    }

    /// Removes the volumes' bdevs, unless one is in use, and lets go of the device.
    pub(crate) fn close(&self, closing: Closing) -> Result<(), Error> {
        let mut slot = self.open.lock().unwrap();
        let open = slot.as_mut().ok_or_else(|| Error::NoStore(self.name()))?;
        self.registry.remove(&open.bdevs.values().cloned().collect::<Vec<_>>())?;
        open.bdevs.clear();
        if closing != Closing::Erase {
            // A store on a failed device must still be closable.
            self.finish(closing).unwrap_or_else(|error| tracing::error!("{error}"));
        } else if let Err(error) = self.erase() {
            self.mark_all_stale();
            self.update_bdevs(open);
            return Err(error);
        }
        self.messages.send(Message::End).expect("the thread runs while it is open");
        let _ = slot.take().expect("it was open").thread.join();
        self.catalog.lock().externals.clear();
        Ok(())
    }

    fn erase(&self) -> Result<(), Error> {
        let ids: Vec<_> = self.catalog.lock().volumes.keys().copied().collect();
        self.call(move |store| store.delete(&ids))?;
        while self.call(clear_step)? {}
        self.call(Store::destroy)
    }

    /// Makes everything durable, and records on the device where the log ends and who may open it
    /// next.
    pub(crate) fn finish(&self, closing: Closing) -> Result<(), Error> {
        match closing {
            _ if self.device.read_only() => Ok(()),
            Closing::HandOver => self.call(Store::hand_over),
            _ => self.call(Store::close),
        }
    }

    /// Waits until no freed cluster is left to zero. Other changes are made in between.
    fn finish_zeroing(&self) -> Result<(), Error> {
        let step =
            |store: &mut Store<BdevHost>| clear_step(store).map(|_| store.has_clusters_to_zero());
        while self.change(|_| self.call(step))? {}
        Ok(())
    }

    fn unshare(&self, id: VolumeId, what: Unshare) -> Result<(), Error> {
        let mut next = Some(0);
        while let Some(from) = next {
            next = self.call(move |store| store.unshare(id, what, from))?;
        }
        Ok(())
    }
}
