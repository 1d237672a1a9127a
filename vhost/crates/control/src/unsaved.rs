//! Keeps track of how the target differs from its saved calls and from its records, so that a
//! change to one disk need not look at the others.
//!
//! The steps of such a change say which subjects they touch. Whatever else alters the target is an
//! *untracked change*, after which all is reconciled and saved anew.

use crate::resource::Subject;
use std::sync::{Mutex, MutexGuard};

/// Tells whether there has been an untracked change between two moments.
#[derive(Clone, Copy)]
pub struct Epoch(u64);

#[derive(Default)]
struct State {
    /// The subjects whose calls may differ from the saved ones, in the order of their changes.
    subjects: Vec<Subject>,
    /// Whether any other call may differ too.
    needs_rewrite: bool,
    untracked_running: usize,
    untracked_ended: u64,
    reconciled_at: Option<Epoch>,
}

impl State {
    fn is_tracked_since(&self, epoch: Epoch) -> bool {
        self.untracked_running == 0 && self.untracked_ended == epoch.0
    }
}

#[derive(Default)]
pub struct Unsaved(Mutex<State>);

/// An untracked change that is under way.
pub struct UntrackedChange<'a>(&'a Unsaved);

impl Unsaved {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Call it after the subjects have changed.
    pub fn note(&self, subjects: impl IntoIterator<Item = Subject>) {
        self.state().subjects.extend(subjects);
    }

    /// Has the next save write the whole configuration.
    pub fn demand_rewrite(&self) {
        self.state().needs_rewrite = true;
    }

    pub fn begin_untracked(&self) -> UntrackedChange<'_> {
        self.state().untracked_running += 1;
        UntrackedChange(self)
    }

    pub fn note_untracked(&self) {
        drop(self.begin_untracked());
    }

    pub fn epoch(&self) -> Epoch {
        Epoch(self.state().untracked_ended)
    }

    pub fn is_tracked_since(&self, epoch: Epoch) -> bool {
        self.state().is_tracked_since(epoch)
    }

    pub fn is_reconciled(&self) -> bool {
        let state = self.state();
        state.reconciled_at.is_some_and(|epoch| state.is_tracked_since(epoch))
    }

    /// Call it before the records are reconciled.
    pub fn note_reconciling(&self) {
        let state = &mut *self.state();
        let before = state.reconciled_at.replace(Epoch(state.untracked_ended));
        // The records of pools may now change, and no entry of the journal holds those.
        state.needs_rewrite |= !before.is_some_and(|epoch| state.is_tracked_since(epoch));
    }

    /// The subjects that a save must write, or `None` if it must write everything. If that save
    /// fails, call [`demand_rewrite`](Self::demand_rewrite).
    pub fn take(&self) -> Option<Vec<Subject>> {
        let state = &mut *self.state();
        let subjects = std::mem::take(&mut state.subjects);
        let needs_rewrite = std::mem::take(&mut state.needs_rewrite);
        (!needs_rewrite && state.untracked_running == 0).then_some(subjects)
    }
}

impl Drop for UntrackedChange<'_> {
    fn drop(&mut self) {
        let state = &mut *self.0.state();
        state.untracked_running -= 1;
        state.untracked_ended += 1;
        state.needs_rewrite = true;
    }
}
