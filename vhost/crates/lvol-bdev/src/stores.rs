//! The open stores: making one, finding one on a bdev, and looking stores and volumes up by name.

mod standby;

use crate::handle::Closing;
use crate::host::BdevHost;
use crate::locks::{Guard, Key, Locks};
use crate::{Error, StoreHandle, VolumeHandle, signature};
use bdev::{Access, Bdev, Blocking, Claim, Registry, split};
use lvol::{Host, LastOwner, Options, Report, Store};
use reactor::Handle;
use std::sync::{Arc, Mutex};
use uuid::Uuid;

pub struct Stores {
    registry: Arc<Registry>,
    /// The reactor that carries out the stores' own I/O.
    reactor: Handle,
    open: Mutex<Vec<Arc<StoreHandle>>>,
    locks: Locks,
}

/// Names the bdev in an error of a store that is not open yet.
fn on(bdev: &Bdev) -> impl Fn(lvol::Error) -> Error {
    |cause| Error::Store { on: bdev.name().into(), cause }
}

/// A store keeps its allocations in memory, so a second writer would hand them out again.
fn check_not_shared(bdev: &Bdev) -> Result<(), Error> {
    match bdev.capabilities().is_shared {
        false => Ok(()),
        true => Err(Error::SharedDevice(bdev.name().into())),
    }
}

fn check_uuid(bdev: &Bdev, found: Uuid, expected: Option<Uuid>) -> Result<(), Error> {
    match expected.filter(|&expected| expected != found) {
        Some(expected) => Err(Error::OtherStore { bdev: bdev.name().into(), found, expected }),
        None => Ok(()),
    }
}

/// The drives, files or namespaces at the bottom of a stack of bdevs.
fn leaves(bdev: &Bdev) -> impl Iterator<Item = &Bdev> {
    bdev.stack().filter(|layer| layer.bases().is_empty())
}

/// Gives up the reservations under a closed store, so that the next host can write. Those on the
/// leaves that are `in_use` stay.
fn admit_others(bdev: &Bdev, in_use: impl Fn(&Bdev) -> bool) {
    for leaf in leaves(bdev).filter(|leaf| !bdev.read_only() && !in_use(leaf)) {
        if let Err(error) = leaf.backend().admit_others() {
            tracing::warn!("any reservation under {} stays: {error}", bdev.name());
        }
    }
}

/// Records this process as the owner of a store that it has just opened, and logs that.
fn claim_opened(
    store: &mut Store<BdevHost>,
    notes: Vec<String>,
    bdev: &Bdev,
) -> Result<(), lvol::Error> {
    // A store that no other process can reach records its owner only at its first change. It
    // may lie on a volume, and opening it must not change that volume's store.
    if !bdev.read_only() && store.host().is_reachable_by_others() {
        match store.claim_or_show_fault() {
            // It can still be read, and writes nothing until a claim succeeds.
            Err(error @ lvol::Error::Device(_)) => {
                tracing::warn!("lvol store {:?}: cannot record its owner: {error}", store.name())
            }
            result => result?,
        }
    }
    for note in notes {
        tracing::warn!(
            "lvol store {:?}: {note}; its copy is used until the next change repairs it",
            store.name()
        );
    }
    tracing::info!("opened lvol store {:?} on {}", store.name(), bdev.name());
    Ok(())
}

impl Stores {
    pub fn new(registry: Arc<Registry>, reactor: Handle) -> Self {
        Self { registry, reactor, open: Mutex::default(), locks: Locks::default() }
    }

    pub fn list(&self) -> Vec<Arc<StoreHandle>> {
        self.open.lock().unwrap().clone()
    }

    /// Finds a store by its name or UUID.
    pub fn get(&self, name: &str) -> Result<Arc<StoreHandle>, Error> {
        let uuid = Uuid::try_parse(name).ok();
        let found = self
            .list()
            .into_iter()
            .find(|store| store.name() == name || Some(store.uuid()) == uuid);
        found.ok_or_else(|| Error::NoStore(name.into()))
    }

    pub fn on_bdev(&self, bdev: &Arc<Bdev>) -> Option<Arc<StoreHandle>> {
        self.list().into_iter().find(|store| Arc::ptr_eq(store.device(), bdev))
    }

    /// Finds a volume by its UUID or as `store/name`, even if it has no bdev.
    pub fn volume(&self, name: &str) -> Result<VolumeHandle, Error> {
        let found = match (name.split_once('/'), Uuid::try_parse(name)) {
            (Some((store, name)), _) => {
                self.get(store).ok().and_then(|store| store.find(|it| it.by_name.get(name)))
            }
            (_, Ok(uuid)) => {
                self.list().iter().find_map(|store| store.find(|it| it.by_uuid.get(&uuid)))
            }
            _ => None,
        };
        found.ok_or_else(|| Error::NoVolume(name.into()))
    }

    fn lock_devices(&self, bdev: &Bdev) -> Guard<'_> {
        self.locks.lock(leaves(bdev).map(|leaf| Key::Device(leaf.name().into())))
    }

    fn check_unused(&self, name: &str) -> Result<(), Error> {
        self.get(name).map_or(Ok(()), |_| Err(Error::NameInUse(name.into())))
    }

    fn add(&self, store: Store<BdevHost>, claim: Claim) -> Result<Arc<StoreHandle>, Error> {
        let store = StoreHandle::start(store, claim, self.registry.clone())?;
        self.open.lock().unwrap().push(store.clone());
        store.refresh();
        Ok(store)
    }

    /// Formats a bdev. One that holds known data is refused unless `force`d.
    pub fn create(
        &self,
        bdev: &Arc<Bdev>,
        options: Options,
        force: bool,
    ) -> Result<Arc<StoreHandle>, Error> {
        let _devices = self.lock_devices(bdev);
        let _name = self.locks.lock([Key::Name(options.name.clone())]);
        self.check_unused(&options.name)?;
        check_not_shared(bdev)?;
        let claim = bdev.claim(format!("lvol store {:?}", options.name), Access::Write)?;
        let mut device = Blocking::open(bdev, &self.reactor)?;
        if !force && let Some(found) = signature::find(&mut device)? {
            return Err(Error::Signature { bdev: bdev.name().into(), found });
        }
        self.exclude_others(bdev)?;
        let options = Options { on_part: split::is_part(bdev), ..options };
        self.add(
            Store::create(BdevHost::new(device, &self.reactor), options).map_err(on(bdev))?,
            claim,
        )
    }

    /// The known data, if any, for which `create` would refuse a bdev.
    pub fn signature(&self, bdev: &Arc<Bdev>) -> Result<Option<&'static str>, Error> {
        Ok(signature::find(&mut Blocking::open(bdev, &self.reactor)?)?)
    }

    fn host(&self, bdev: &Arc<Bdev>) -> Result<BdevHost, Error> {
        Ok(BdevHost::new(Blocking::open(bdev, &self.reactor)?, &self.reactor))
    }

    /// Shuts other hosts out of a bdev, unless a store on it has an owner. The owner is checked
    /// first because the exclusion lasts as long as the bdev, and would stop that owner's writes.
    fn exclude_others(&self, bdev: &Arc<Bdev>) -> Result<(), Error> {
        let last_owner = lvol::check_available(self.host(bdev)?).map_err(on(bdev))?;
        let backend = bdev.backend();
        match backend.exclude_others() {
            Err(error) if error.errno() == libc::EBUSY && last_owner == LastOwner::EarlierBoot => {
                backend.retake_reservation()?;
                Ok(backend.exclude_others()?)
            }
            result => Ok(result?),
        }
    }

    /// Opens the store on a bdev, unless it is open already, here or in another process. This host
    /// adopts it, so from then on [`examine`](Self::examine) opens it too.
    pub fn open(&self, bdev: &Arc<Bdev>) -> Result<(), Error> {
        self.open_expecting(bdev, None)
    }

    /// The same, but given a UUID it refuses any other store.
    pub fn open_expecting(&self, bdev: &Arc<Bdev>, uuid: Option<Uuid>) -> Result<(), Error> {
        let _devices = self.lock_devices(bdev);
        if let Some(store) = self.on_bdev(bdev) {
            return check_uuid(bdev, store.uuid(), uuid).and_then(|()| store.check_owned());
        }
        let (claim, _uuid) = self.claim_to_open(bdev, uuid)?;
        self.exclude_others(bdev)?;
        self.load(Store::open(self.host(bdev)?).map_err(on(bdev))?, claim)
    }

    /// Opens a store that another process has, or had when its host died. Returns whether the
    /// storage itself now refuses the former owner's writes. If not, the former owner stops only
    /// when it notices, for which it is given a few seconds.
    pub fn take_over(&self, bdev: &Arc<Bdev>, uuid: Option<Uuid>) -> Result<bool, Error> {
        let _devices = self.lock_devices(bdev);
        if let Some(store) = self.on_bdev(bdev) {
            check_uuid(bdev, store.uuid(), uuid)?;
            return store.check_owned().map(|()| false);
        }
        let (claim, _uuid) = self.claim_to_open(bdev, uuid)?;
        if bdev.read_only() {
            bdev.backend().exclude_others()?;
            let opened = Store::open_ignoring_owner(self.host(bdev)?).map_err(on(bdev))?;
            return self.load(opened, claim).map(|()| false);
        }
        // Before fencing the owner, make sure that the store's name is free here.
        if let Ok(report) = Store::check(self.host(bdev)?) {
            self.check_not_open(bdev, &report.name)?;
        }
        let is_fenced = bdev.backend().fence_others()?;
        let open = || {
            bdev.backend().exclude_others()?;
            lvol::take_over(self.host(bdev)?).map_err(on(bdev))?;
            self.load(Store::open(self.host(bdev)?).map_err(on(bdev))?, claim)
        };
        open().map(|()| is_fenced).inspect_err(|_| self.admit_others_if_unused(bdev))
    }

    /// A reservation covers all stores on a drive, so it stays while any of them is open.
    fn admit_others_if_unused(&self, bdev: &Arc<Bdev>) {
        let stores = self.list();
        admit_others(bdev, |leaf| {
            stores.iter().flat_map(|store| leaves(store.device())).any(|it| std::ptr::eq(it, leaf))
        });
    }

    /// Claims a bdev that has the expected store on it, and locks the store's UUID.
    fn claim_to_open(
        &self,
        bdev: &Arc<Bdev>,
        uuid: Option<Uuid>,
    ) -> Result<(Claim, Guard<'_>), Error> {
        check_not_shared(bdev)?;
        let claim = bdev.claim("an lvol store".into(), Access::Write)?;
        let found = lvol::probe(&mut self.host(bdev)?).map_err(on(bdev))?.label().uuid;
        check_uuid(bdev, found, uuid)?;
        let guard = self.locks.lock([Key::Uuid(found)]);
        self.check_not_open(bdev, &found.to_string())?;
        Ok((claim, guard))
    }

    fn check_not_open(&self, bdev: &Bdev, name_or_uuid: &str) -> Result<(), Error> {
        let Ok(other) = self.get(name_or_uuid) else { return Ok(()) };
        let (other_bdev, other) = (other.device().name().into(), other.name());
        Err(Error::Duplicate { bdev: bdev.name().into(), other, other_bdev })
    }

    fn load(&self, opened: (Store<BdevHost>, Vec<String>), mut claim: Claim) -> Result<(), Error> {
        let ((mut store, notes), bdev) = (opened, claim.bdev().clone());
        let _name = self.locks.lock([Key::Name(store.name().into())]);
        self.check_not_open(&bdev, store.name())?;
        claim_opened(&mut store, notes, &bdev).map_err(on(&bdev))?;
        claim.rename(format!("lvol store {:?}", store.name()));
        self.add(store, claim).map(drop)
    }

    /// Opens the store on a new bdev, if it has one of its own that this host made or adopted. Any
    /// other may be a guest's, and nothing of it is read but its header.
    pub fn examine(&self, bdev: &Arc<Bdev>) -> Result<(), Error> {
        let mut host = self.host(bdev)?;
        let label = match lvol::probe(&mut host) {
            Err(lvol::Error::NoStore) => return Ok(()),
            probed => probed.map_err(on(bdev))?.label(),
        };
        if label.on_part && !split::is_part(bdev) {
            return Ok(());
        }
        if !lvol::is_adopted(&mut host, label.uuid).map_err(on(bdev))? {
            return Err(Error::NotAdopted { bdev: bdev.name().into(), uuid: label.uuid });
        }
        drop(host);
        self.open_expecting(bdev, Some(label.uuid))
    }

    /// Brings back the clones whose outside bdev has appeared.
    pub fn retry_degraded(&self) {
        self.list().iter().filter(|store| store.can_recover()).for_each(|store| store.refresh());
    }

    /// Checks the store on a bdev that nobody writes to.
    pub fn check(&self, bdev: &Arc<Bdev>) -> Result<Report, Error> {
        let _claim = bdev.claim("a check".into(), Access::Read)?;
        Store::check(self.host(bdev)?).map_err(on(bdev))
    }

    pub fn rename(&self, store: &StoreHandle, name: String) -> Result<(), Error> {
        let _name = self.locks.lock([Key::Name(name.clone())]);
        if store.name() != name {
            self.check_unused(&name)?;
        }
        store.rename(name)
    }

    /// Closes a store none of whose volumes is in use. `erase` destroys it and all in it.
    pub fn close(&self, store: &Arc<StoreHandle>, erase: bool) -> Result<(), Error> {
        self.close_as(store, if erase { Closing::Erase } else { Closing::Release })
    }

    /// Closes a store for an upgrade. No other host can open it meanwhile.
    pub fn hand_over(&self, store: &Arc<StoreHandle>) -> Result<(), Error> {
        self.close_as(store, Closing::HandOver)
    }

    fn close_as(&self, store: &Arc<StoreHandle>, closing: Closing) -> Result<(), Error> {
        store.close(closing)?;
        self.open.lock().unwrap().retain(|other| !Arc::ptr_eq(other, store));
        if closing != Closing::HandOver {
            self.admit_others_if_unused(store.device());
        }
        Ok(())
    }

    /// Makes every store durable and gives it up, for a daemon that stops. The latest goes first,
    /// since it may lie on an earlier one's volume.
    pub fn finish(&self) -> Result<(), Error> {
        let stores = self.list();
        let results: Vec<_> =
            stores.iter().rev().map(|store| store.finish(Closing::Release)).collect();
        // A store that failed to close keeps its reservation. The next host must take it over
        // anyway, and its device may not be answering.
        for (store, _) in stores.iter().rev().zip(&results).filter(|(_, result)| result.is_ok()) {
            admit_others(store.device(), |_| false);
        }
        results.into_iter().collect()
    }
}
