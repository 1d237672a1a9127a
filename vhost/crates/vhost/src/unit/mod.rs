//! SCSI logical units: what the controllers that serve one bdev have in common. Each of them is
//! one initiator, known by its name. `gate` guards a unit's state and can hold all of its queues,
//! and `steward` is its thread, for whatever would be too slow on a reactor.

mod gate;
mod medium;
mod steward;

pub(crate) use gate::{Gate, Tie};
pub(crate) use medium::{DataOut, command, sense};
pub(crate) use steward::Steward;

use crate::{Controller, Disk, Error};
use bdev::{Access, Bdev, Claim};
use std::sync::{Arc, Mutex, Weak};

/// Makes changes to units durable.
pub trait Keeper: Send + Sync + 'static {
    /// Calls `change` and saves the result. [`Busy`](scsi::Failure::Busy) means neither was done.
    fn keep(&self, change: &mut dyn FnMut()) -> Result<(), scsi::Failure>;
}

/// It lasts for as long as a target serves its bdev.
struct Unit {
    claim: Arc<Claim>,
    shared: bool,
    steward: Arc<Steward>,
}

impl Drop for Unit {
    fn drop(&mut self) {
        self.steward.dismiss();
    }
}

/// One controller's place at a unit.
pub(crate) struct Nexus {
    unit: Arc<Unit>,
    pub initiator: Arc<str>,
}

impl Nexus {
    pub fn steward(&self) -> &Arc<Steward> {
        &self.unit.steward
    }

    pub fn is_shared(&self) -> bool {
        self.unit.shared
    }

    /// False for readers that did not ask to share. Each has a unit of its own, which stays blank.
    pub fn is_changeable(&self) -> bool {
        self.unit.shared || !self.unit.claim.read_only()
    }

    /// Makes a change that forbids no other initiator anything, and so waits for none.
    pub fn amend(&self, change: impl FnOnce(&mut scsi::Unit, &str)) {
        if self.steward().gate.edit(|state| change(state, &self.initiator)) {
            self.steward().save_soon();
        }
    }
}

impl Drop for Nexus {
    fn drop(&mut self) {
        self.steward().gate.edit(|state| state.leave(&self.initiator));
    }
}

/// How a target is to serve its bdev.
pub struct Terms {
    pub read_only: bool,
    pub shared: bool,
    pub serial: Option<String>,
    pub label: Option<String>,
}

struct Entry {
    bdev: Weak<Bdev>,
    unit: Weak<Unit>,
    /// A state that waits for the bdev's first target.
    waiting: Option<scsi::Unit>,
}

impl Entry {
    fn is_for(&self, bdev: &Arc<Bdev>) -> bool {
        self.bdev.as_ptr() == Arc::as_ptr(bdev)
    }
}

/// The daemon's changeable units.
#[derive(Default)]
pub struct Units(Mutex<Vec<Entry>>);

impl Units {
    fn with_entry<T>(&self, bdev: &Arc<Bdev>, work: impl FnOnce(&mut Entry) -> T) -> T {
        let mut entries = self.0.lock().unwrap();
        entries.retain(|entry| entry.bdev.strong_count() > 0);
        let known = entries.iter().position(|entry| entry.is_for(bdev));
        let index = known.unwrap_or_else(|| {
            entries.push(Entry { bdev: Arc::downgrade(bdev), unit: Weak::new(), waiting: None });
            entries.len() - 1
        });
        work(&mut entries[index])
    }

    /// Has `controller` serve `bdev` at a target number, or at the first free one.
    pub fn add_target(
        &self,
        controller: &Controller,
        number: Option<usize>,
        bdev: &Arc<Bdev>,
        Terms { read_only, shared, serial, label }: Terms,
        keeper: impl Keeper,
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
            let state = entry.waiting.clone().filter(|_| is_changeable).unwrap_or_default();
            let settings = controller.settings();
            let reactors = settings.reactors.reactors();
            let reactor = reactors.iter().find(|it| settings.cores().contains(it.core()));
            let reactor = reactor.expect("a controller's cores have reactors").clone();
            let steward = Steward::spawn(bdev, state, reactor, Box::new(keeper))
                .map_err(|cause| Error::Os(name.into(), cause))?;
            let unit = Arc::new(Unit { claim: Arc::new(claim), shared, steward });
            if is_changeable {
                entry.unit = Arc::downgrade(&unit);
            }
            Ok::<_, Error>(unit)
        })?;
        if !unit.steward.gate.edit(|state| state.join(name)) {
            return Err(Error::Invalid(format!(
                "controller {name:?} already serves {}; a second path needs a second controller",
                bdev.name()
            )));
        }
        let (claim, nexus) = (unit.claim.clone(), Nexus { unit, initiator: name.into() });
        let is_changeable = nexus.is_changeable();
        let number = controller
            .add_target(number, Disk::new(claim, read_only, serial, label, Some(nexus))?)?;
        if is_changeable {
            self.with_entry(bdev, |entry| entry.waiting = None);
        }
        Ok(number)
    }

    /// The state of `bdev`'s unit, or the one that waits for its first target.
    pub fn state(&self, bdev: &Arc<Bdev>) -> scsi::Unit {
        let entries = self.0.lock().unwrap();
        let entry = entries.iter().find(|entry| entry.is_for(bdev));
        let found = entry.map(|entry| (entry.unit.upgrade(), entry.waiting.clone()));
        drop(entries);
        match found.unwrap_or_default() {
            (Some(unit), _) => unit.steward.gate.state(),
            (None, waiting) => waiting.unwrap_or_default(),
        }
    }

    /// Replaces that state, once the unit's commands have ended.
    pub fn set_state(&self, bdev: &Arc<Bdev>, state: scsi::Unit) -> Result<(), Error> {
        state.check().map_err(|text| Error::Invalid(format!("{}: {text}", bdev.name())))?;
        let unit = self.with_entry(bdev, |entry| {
            let unit = entry.unit.upgrade();
            entry.waiting = unit.is_none().then(|| state.clone());
            unit
        });
        if let Some(unit) = unit {
            unit.steward.edit_at_rest("".into(), |current| current.restore(state));
        }
        Ok(())
    }
}
