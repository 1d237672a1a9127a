//! Writes the configuration to the state folder: the live calls of each section, and then a section
//! named `pending` with the before-images and the pending calls.
//!
//! A call is in the file as live or as pending, and never as both. A change to a disk only adds an
//! entry to the file's journal, so that its cost does not depend on how many disks there are.

use crate::before_images::BeforeImages;
use crate::errors::os_code;
use crate::journal::Entry;
use crate::reconcile::{reconcile, reconcile_if_due};
use crate::resource::{Call, Subject};
use crate::state_dir::{ConfigWriter, StateDir};
use crate::target::{Export, Invocation, Method, Reply, Section, Target};
use rpc::Error;
use serde_json::{Value, json};
use std::io;
use std::ops::Deref;

/// Calls in the form that they have in a configuration file.
pub fn to_json(calls: impl IntoIterator<Item = Call>) -> Value {
    let entry = |(method, params): Call| match params {
        Value::Null => json!({"method": method}),
        _ => json!({"method": method, "params": params}),
    };
    calls.into_iter().map(entry).collect()
}

fn render(target: &Target, before_images: &BeforeImages) -> String {
    let describe = |section: &Section| {
        let mut calls = (section.calls)(target, Export::StateDir);
        if !before_images.is_empty() {
            calls.retain(|(method, params)| {
                !is_changing(before_images, target.table.subject_of(method, params))
            });
        }
        json!({"subsystem": section.name, "config": to_json(calls)})
    };
    let mut sections: Vec<_> = target.table.sections.iter().map(describe).collect();
    let pending = target.pending.list().into_iter().map(|it| it.call.into());
    let calls = to_json(before_images.calls().cloned().chain(pending));
    sections.push(json!({"subsystem": "pending", "config": calls}));
    format!("{:#}\n", json!({"subsystems": sections}))
}

fn is_changing(before_images: &BeforeImages, subject: Option<Subject>) -> bool {
    subject.is_some_and(|it| before_images.contains(&it))
}

fn write_error(dir: &StateDir, outcome: &str, cause: &io::Error, fix: &str) -> Error {
    let text = format!("{outcome}, since {:?} cannot be written: {cause}; {fix}", dir.path());
    Error::new(os_code(cause), text)
}

/// The error of a change that is undone because it cannot be saved.
fn undone(dir: &StateDir, cause: &io::Error) -> Error {
    write_error(dir, "nothing is changed", cause, "mend that and try again")
}

/// The error of a change that stays in force although it cannot be saved.
fn not_durable(dir: &StateDir, cause: &io::Error) -> Error {
    let outcome = "the change is made but will not survive a restart";
    write_error(dir, outcome, cause, "mend that and call penstock_state_retry")
}

/// The entry that brings the file up to date, or `None` if only a new file can.
fn next_entry(target: &Target, before_images: &BeforeImages) -> Option<Entry> {
    // The records go first. A clean-up's record is dropped last, so whoever sees it gone also sees
    // the subjects that it has changed.
    let records = target.records().take_changes();
    let with_calls = |subject: Subject| {
        let image = before_images.get(&subject).cloned();
        let mut calls = image.unwrap_or_else(|| target.calls_of(&subject));
        let pending = target.pending.lock();
        let own = pending.iter().filter(|it| it.call.subject().as_ref() == Some(&subject));
        calls.extend(own.map(|it| it.call.clone().into()));
        (subject, calls)
    };
    Some(Entry { subjects: target.unsaved.take()?.into_iter().map(with_calls).collect(), records })
}

/// Counts everything as saved from now on.
fn clear_unsaved(target: &Target) {
    target.records().clear_changes();
    target.unsaved.take();
}

fn render_all(target: &Target, before_images: &BeforeImages) -> String {
    clear_unsaved(target);
    render(target, before_images)
}

/// Saves what is unsaved, in the journal if that can be done. The before-images are locked for as
/// long as a result of `lock_images` is kept.
fn write_changes<Images: Deref<Target = BeforeImages>>(
    target: &Target,
    writer: Option<&mut ConfigWriter<'_>>,
    lock_images: impl Fn() -> Images,
    error: fn(&StateDir, &io::Error) -> Error,
) -> Result<(), Error> {
    let Some(writer) = writer else {
        clear_unsaved(target);
        return Ok(());
    };
    let entry = next_entry(target, &lock_images());
    if entry.is_some_and(|entry| entry.is_empty() || writer.append(&entry)) {
        return Ok(());
    }
    let text = render_all(target, &lock_images());
    let written = writer.write_with_journal(&text);
    written.inspect_err(|_| target.unsaved.demand_rewrite()).map_err(|it| error(writer.dir, &it))
}

/// Brings the records up to date, and makes the configuration durable if there is a state folder.
pub fn save(target: &Target) -> Result<(), Error> {
    reconcile(target, &target.before_images.lock());
    save_without_reconciling(target)
}

/// Writes the whole configuration, with no journal.
pub fn save_without_reconciling(target: &Target) -> Result<(), Error> {
    let Some(dir) = &target.state_dir else {
        clear_unsaved(target);
        return Ok(());
    };
    let mut writer = dir.writer();
    let text = render_all(target, &target.before_images.lock());
    let written = writer.write(text);
    written.inspect_err(|_| target.unsaved.demand_rewrite()).map_err(|it| not_durable(dir, &it))
}

/// Saves in the middle of a change, which is undone if this fails.
pub fn save_step(target: &Target) -> Result<(), Error> {
    let mut writer = target.state_dir.as_ref().map(StateDir::writer);
    write_changes(target, writer.as_mut(), || target.before_images.lock(), undone)
}

/// The save that commits a change. The caller holds both locks, and undoes the change if it fails.
pub fn save_commit(
    target: &Target,
    writer: Option<&mut ConfigWriter<'_>>,
    before_images: &BeforeImages,
) -> Result<(), Error> {
    write_changes(target, writer, || before_images, undone)
}

/// Saves what clean-ups have done.
pub fn save_cleanups(target: &Target) -> Result<(), Error> {
    reconcile_if_due(target, &target.before_images.lock());
    let mut writer = target.state_dir.as_ref().map(StateDir::writer);
    write_changes(target, writer.as_mut(), || target.before_images.lock(), not_durable)
}

/// Runs a client's call that changes the configuration, and saves the result. The call is refused
/// if it would take a pending call's name. If it deletes what a pending call builds on, that goes
/// too.
pub fn run_and_save(
    target: &Target,
    method: &Method,
    params: Value,
    run: impl FnOnce(Value) -> Reply,
) -> Reply {
    target.pending.check_not_reserved(method, &params)?;
    let has_parent = |call: &Invocation| call.parent().is_some_and(|it| target.has(&it));
    let mut orphans: Vec<_> =
        target.pending.list().into_iter().map(|it| it.call).filter(has_parent).collect();
    let untracked = target.unsaved.begin_untracked();
    let result = run(params);
    let before_images = target.before_images.lock();
    // A parent that another change has taken down for a moment has not been deleted.
    orphans.retain(|call| !has_parent(call) && !is_changing(&before_images, call.subject()));
    target.pending.take(|call| orphans.contains(call));
    drop((before_images, untracked));
    // It saves after an error too. That error may come from a deferred call that this one released.
    let saved = save(target);
    result.and_then(|value| saved.map(|()| value))
}
