//! A change of several steps that happens whole or not at all, even if the daemon is killed.
//!
//! The saved configuration shows none of it until `commit`, because each subject that it touches
//! has a before-image. Before it makes anything on storage, it saves an undo record: a `Cleanup`
//! that would remove that, and that the commit withdraws. What it deletes on storage becomes a
//! `Cleanup` in the commit. A change that is dropped without a commit undoes its steps.

use super::cleanup;
use super::step::call;
use crate::bindings::Binding;
use crate::errors::{bdev_error, busy};
use crate::methods::scsi_state;
use crate::object_locks::ObjectGuard;
use crate::reconcile::{pool_of, reconcile_if_due, reconcile_records};
use crate::records::{Cleanup, Disk, LockKey, Records, Work};
use crate::resource::{Call, Subject};
use crate::save::{save, save_commit, save_step};
use crate::state_dir::StateDir;
use crate::target::{Invocation, Reply, Target};
use crate::unsaved::Epoch;
use rpc::Error;
use serde_json::Value;
use std::sync::Arc;
use uuid::Uuid;
use vhost::Resumption;

type Undo<'a> = Box<dyn FnOnce() -> Result<(), Error> + 'a>;
type CallFilter = Box<dyn Fn(&Invocation) -> bool>;

pub struct Change<'a> {
    pub target: &'a Arc<Target>,
    pub locks: ObjectGuard<'a>,
    began_at: Epoch,
    /// The subjects whose before-images it has recorded.
    subjects: Vec<Subject>,
    /// The commit drops the pending calls that any of these selects.
    forgotten: Vec<CallFilter>,
    /// The ids of the clean-ups that the commit withdraws.
    undo_records: Vec<Uuid>,
    /// Run in reverse if the change is dropped without a commit.
    undo_steps: Vec<Undo<'a>>,
    /// The controllers that let no VM in until the change has ended, with or without a commit.
    pub suspended: Vec<String>,
}

impl<'a> Change<'a> {
    /// Locks the objects, and finishes what an earlier change to them left behind.
    pub fn begin(target: &'a Arc<Target>, keys: Vec<LockKey>) -> Result<Self, Error> {
        let locks = target.object_locks.lock(keys)?;
        cleanup::run_for(target, &locks);
        let began_at = target.unsaved.epoch();
        reconcile_if_due(target, &target.before_images.lock());
        let (subjects, forgotten, undo_records, undo_steps, suspended) = Default::default();
        Ok(Self {
            target,
            locks,
            began_at,
            subjects,
            forgotten,
            undo_records,
            undo_steps,
            suspended,
        })
    }

    /// The key of the object that the change is mainly about.
    pub fn lock_key(&self) -> LockKey {
        self.locks.keys[0].clone()
    }

    /// Has saves show a subject as it is now, unless the change has done so already. Returns the
    /// calls that make the subject as it is now.
    pub fn record_before_image(&mut self, subject: Subject) -> Result<Vec<Call>, Error> {
        let mut before_images = self.target.before_images.lock();
        let calls = self.target.calls_of(&subject);
        if !self.subjects.contains(&subject) {
            if !before_images.insert(subject.clone(), calls.clone()) {
                return Err(busy(format!("{subject:?} is being changed or restored; try again")));
            }
            self.subjects.push(subject);
            // A SCSI disk's state has no subject, and changes when its target goes.
            let mut bdevs = calls.iter().filter_map(|(_, params)| params["bdev_name"].as_str());
            if bdevs.any(|bdev| scsi_state::is_saved(self.target, bdev)) {
                self.target.unsaved.note_untracked();
            }
        }
        Ok(calls)
    }

    /// Records the before-image of a call's subject, and makes the call.
    pub fn call(&mut self, method: &str, params: Value) -> Reply {
        let subject = self.target.table.subject_of(method, &params);
        if let Some(subject) = subject.filter(|it| !self.subjects.contains(it)) {
            self.record_before_image(subject)?;
        }
        call(self.target, method, params)
    }

    /// Calls `penstock_qos_set`, in a way that can be undone.
    pub fn set_limit(&mut self, params: Value) -> Result<(), Error> {
        let (target, name) = (self.target, params["name"].as_str().unwrap_or_default());
        let bdev = target.bdevs.get(name).map_err(bdev_error)?;
        let before = bdev.limits().policy();
        self.call("penstock_qos_set", params)?;
        self.on_undo(move || {
            target
                .groups
                .apply(&target.bdevs, &bdev, |_| 0, |now| *now = before)
                .map_err(bdev_error)
        });
        Ok(())
    }

    pub fn on_undo(&mut self, undo: impl FnOnce() -> Result<(), Error> + 'a) {
        self.undo_steps.push(Box::new(undo));
    }

    pub fn call_on_undo(&mut self, method: &str, params: Value) {
        let (target, method) = (self.target, method.to_owned());
        self.on_undo(move || call(target, &method, params).map(drop));
    }

    /// Has the commit drop the pending calls of a subject.
    pub fn forget(&mut self, subject: Subject) {
        self.forgotten.push(Box::new(move |call| call.subject().as_ref() == Some(&subject)));
    }

    /// Has the commit drop the pending call that would add a disk to a SCSI controller.
    pub fn forget_binding(&mut self, binding: &Binding) {
        let (controller, bdev) = (binding.controller.clone(), binding.bdev.clone());
        let adds_it = move |it: &Invocation| {
            it.params["ctrlr"] == controller && it.params["bdev_name"] == bdev
        };
        self.forgotten.push(Box::new(adds_it));
    }

    /// Saves how to remove something from storage, before it is made. Returns the record's id.
    pub fn save_undo_record(&mut self, key: LockKey, work: Work) -> Result<Uuid, Error> {
        let id = self.add_undo_record(key, work);
        self.save().map(|()| id)
    }

    /// The same, but the record is saved only with the next step that saves.
    pub fn add_undo_record(&mut self, key: LockKey, work: Work) -> Uuid {
        let (target, cleanup) = (self.target, Cleanup::new(key, work));
        let id = cleanup.id;
        target.records().cleanups.push(cleanup);
        self.undo_records.push(id);
        self.on_undo(move || cleanup::run(target, id));
        id
    }

    /// Saves an undo record again, once more is known about what was made.
    pub fn update_undo_record(
        &mut self,
        id: Uuid,
        update: impl Fn(&mut Work),
    ) -> Result<(), Error> {
        self.target.records().cleanups.update(|it| it.id == id, |it| update(&mut it.work));
        self.save()
    }

    pub fn save(&self) -> Result<(), Error> {
        save_step(self.target)
    }

    /// Whether its subjects and its own updates of the records are all that it has to save.
    fn is_tracked(&self) -> bool {
        let is_of_a_pool = self.locks.keys.iter().any(|key| matches!(key, LockKey::Pool(_)));
        !is_of_a_pool && self.target.unsaved.is_tracked_since(self.began_at)
    }

    /// Commits with a disk's new record.
    pub fn commit_disk(self, disk: Disk) -> Result<(), Error> {
        let target = self.target;
        self.commit(|records| {
            records.disks.put(Disk { pool: pool_of(target, &records.pools, &disk), ..disk })
        })
    }

    /// Updates the records and makes the whole change durable, or fails and undoes it.
    pub fn commit(mut self, update: impl FnOnce(&mut Records)) -> Result<(), Error> {
        let target = self.target;
        // The writer is taken first. Otherwise another save could make the change durable, and this
        // one could then fail and undo it.
        let mut writer = target.state_dir.as_ref().map(StateDir::writer);
        let mut before_images = target.before_images.lock();
        let old_calls: Vec<_> = self.subjects.iter().map(|it| before_images.remove(it)).collect();
        let forgotten =
            target.forget_pending(|call| self.forgotten.iter().any(|selects| selects(call)));
        let is_tracked = self.is_tracked();
        let transaction = target.records().transact(|records| {
            records.cleanups.retain(|it| !self.undo_records.contains(&it.id));
            update(records);
            if !is_tracked {
                reconcile_records(target, &before_images, records);
                target.unsaved.demand_rewrite();
            }
        });
        target.unsaved.note(self.subjects.iter().cloned());
        if let Err(error) = save_commit(target, writer.as_mut(), &before_images) {
            target.records().undo(transaction);
            target.pending.lock().extend(forgotten);
            for (subject, calls) in self.subjects.iter().zip(old_calls) {
                before_images.insert(subject.clone(), calls.unwrap_or_default());
            }
            return Err(error);
        }
        drop((before_images, writer));
        self.subjects.clear();
        self.finish();
        Ok(())
    }

    /// Keeps the steps without a save. It is for a change that the configuration does not show.
    pub fn finish(mut self) {
        self.undo_steps.clear();
        cleanup::run_for(self.target, &self.locks);
    }
}

impl Drop for Change<'_> {
    fn drop(&mut self) {
        let target = self.target;
        let has_undone = !self.undo_steps.is_empty();
        while let Some(undo) = self.undo_steps.pop() {
            undo().unwrap_or_else(|error| tracing::error!("cannot undo a step: {error}"));
        }
        let mut before_images = target.before_images.lock();
        self.subjects.iter().for_each(|subject| drop(before_images.remove(subject)));
        drop(before_images);
        target.before_images.notify_removed();
        let suspended = self.suspended.iter().filter_map(|name| target.controllers.get(name).ok());
        vhost::resume(suspended.map(|controller| (controller, Resumption::Own)));
        if has_undone || !self.subjects.is_empty() && !self.is_tracked() {
            // The saved file is valid as it is. This drops the undo records from it, and adds what
            // the before-images have kept out of other calls' saves.
            let _ = save(target);
        }
    }
}
