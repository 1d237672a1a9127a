//! SCSI logical units: what the controllers that serve one bdev have in common. Each controller is
//! one initiator, known by its name.
//!
//! A unit has a `state`, which request queues cache, and a `device_server` for the commands that
//! are too slow for a reactor.

mod device_server;
mod mailbox;
mod medium;
mod state;

pub(crate) use device_server::DeviceServer;
pub(crate) use mailbox::QueueMailbox;
pub(crate) use medium::{DataOut, command, sense};
pub(crate) use state::{QueueAccess, SharedState};

use crate::{Controller, Disk, Error};
use bdev::{Access, Bdev, Claim};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

#[derive(Debug, thiserror::Error)]
pub enum UnitError {
    #[error(
        "controller {controller:?} already serves {bdev}; a second path needs a second controller"
    )]
    AlreadyServed { controller: String, bdev: String },
    #[error("{bdev}: {cause}")]
    BadState { bdev: String, cause: scsi::StateError },
}

/// Makes changes to the state of units durable.
pub trait StateStore: Send + Sync + 'static {
    /// Calls `change` and saves the result. [`Busy`](scsi::Failure::Busy) means neither was done.
    fn save(&self, change: &mut dyn FnMut()) -> Result<(), scsi::Failure>;
}

/// A logical unit. It lasts for as long as any target serves its bdev.
struct Unit {
    claim: Arc<Claim>,
    shared: bool,
    server: Arc<DeviceServer>,
}

impl Drop for Unit {
    fn drop(&mut self) {
        self.server.close();
    }
}

/// The I_T nexus between one controller and a unit.
pub(crate) struct Nexus {
    unit: Arc<Unit>,
    pub initiator: Arc<str>,
}

impl Nexus {
    pub fn server(&self) -> &Arc<DeviceServer> {
        &self.unit.server
    }

    pub fn is_shared(&self) -> bool {
        self.unit.shared
    }

    /// Whether guests can change the unit's state. Readers that did not ask to share cannot, and
    /// each of them has a unit of its own.
    pub fn is_changeable(&self) -> bool {
        self.unit.shared || !self.unit.claim.read_only()
    }

    /// Makes a change that takes no right from another initiator, and so needs no quiesce.
    pub fn amend(&self, change: impl FnOnce(&mut scsi::Unit, &str)) {
        if self.server().state.edit(|state| change(state, &self.initiator)) {
            self.server().save_soon();
        }
    }

    /// Changes the state while no initiator has a command running, and waits for that.
    pub fn edit_quiesced(&self, change: impl FnOnce(&mut scsi::Unit) + Send + 'static) {
        self.server().edit_quiesced(self.initiator.clone(), change);
    }
}

impl Drop for Nexus {
    fn drop(&mut self) {
        self.server().state.edit(|state| state.leave(&self.initiator));
    }
}

/// How a target is to serve its bdev.
pub struct TargetOptions {
    pub read_only: bool,
    pub shared: bool,
    pub serial: Option<String>,
    pub label: Option<String>,
}

struct Entry {
    bdev: Weak<Bdev>,
    unit: Weak<Unit>,
    /// A restored state, which the unit takes on when the bdev gets its first target.
    saved: Option<scsi::Unit>,
}

/// The daemon's units, apart from those whose state cannot change. They are listed by the address
/// of their bdev, which an entry's weak reference keeps from being reused.
#[derive(Default)]
pub struct Units(Mutex<HashMap<usize, Entry>>);

impl Units {
    fn with_entry<T>(&self, bdev: &Arc<Bdev>, work: impl FnOnce(&mut Entry) -> T) -> T {
        let mut entries = self.0.lock().unwrap();
        if entries.len() == entries.capacity() {
            entries.retain(|_, entry| entry.bdev.strong_count() > 0);
        }
        let new = || Entry { bdev: Arc::downgrade(bdev), unit: Weak::new(), saved: None };
        work(entries.entry(Arc::as_ptr(bdev).addr()).or_insert_with(new))
    }

    /// Has `controller` serve `bdev` at a target number, or at the first free one.
    pub fn add_target(
        &self,
        controller: &Controller,
        number: Option<usize>,
        bdev: &Arc<Bdev>,
        TargetOptions { read_only, shared, serial, label }: TargetOptions,
        store: impl StateStore,
    ) -> Result<usize, Error> {
        let name = controller.name();
        let unit = self.with_entry(bdev, |entry| {
            if let Some(unit) = entry.unit.upgrade().filter(|unit| shared && unit.shared) {
                return Ok(unit);
            }
            let claim = match shared {
                true => bdev.claim("scsi targets that all say shared".into(), Access::Write)?,
                false => Disk::sole_claim(bdev, name, read_only)?,
            };
            let is_changeable = shared || !claim.read_only();
            let state = entry.saved.clone().filter(|_| is_changeable).unwrap_or_default();
            let settings = controller.settings();
            let reactors = settings.reactors.reactors();
            let reactor = reactors.iter().find(|it| settings.cores().contains(it.core()));
            let reactor = reactor.expect("a controller's cores have reactors").clone();
            let server = DeviceServer::new(bdev, state, reactor, Box::new(store));
            let unit = Arc::new(Unit { claim: Arc::new(claim), shared, server });
            if is_changeable {
                entry.unit = Arc::downgrade(&unit);
            }
            Ok::<_, Error>(unit)
        })?;
        if !unit.server.state.edit(|state| state.join(name)) {
            let (controller, bdev) = (name.into(), bdev.name().into());
            return Err(UnitError::AlreadyServed { controller, bdev }.into());
        }
        let (claim, nexus) = (unit.claim.clone(), Nexus { unit, initiator: name.into() });
        let is_changeable = nexus.is_changeable();
        let number = controller
            .add_target(number, Disk::new(claim, read_only, serial, label, Some(nexus))?)?;
        if is_changeable {
            self.with_entry(bdev, |entry| entry.saved = None);
        }
        Ok(number)
    }

    /// The state of `bdev`'s unit, or the restored one if the bdev has no target yet.
    pub fn state(&self, bdev: &Arc<Bdev>) -> scsi::Unit {
        let entries = self.0.lock().unwrap();
        let entry = entries.get(&Arc::as_ptr(bdev).addr());
        let found = entry.map(|entry| (entry.unit.upgrade(), entry.saved.clone()));
        drop(entries);
        match found.unwrap_or_default() {
            (Some(unit), _) => unit.server.state.get(),
            (None, saved) => saved.unwrap_or_default(),
        }
    }

    /// Replaces that state, once the unit's commands have ended.
    pub fn set_state(&self, bdev: &Arc<Bdev>, state: scsi::Unit) -> Result<(), Error> {
        state.check().map_err(|cause| UnitError::BadState { bdev: bdev.name().into(), cause })?;
        let unit = self.with_entry(bdev, |entry| {
            let unit = entry.unit.upgrade();
            entry.saved = unit.is_none().then(|| state.clone());
            unit
        });
        if let Some(unit) = unit {
            unit.server.edit_quiesced("".into(), |current| current.restore(state));
        }
        Ok(())
    }
}
