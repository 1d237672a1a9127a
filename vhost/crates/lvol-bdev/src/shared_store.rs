//! Lets a store's thread and the reactors take turns with the store.
//!
//! The thread has the store to itself while it works, since it waits for I/O. In between it lends
//! the store to the reactors, which lock it only for steps that never wait. Neither side starves:
//! a recall admits no new batch, and each reactor that it turned away is admitted before the next.

use crate::host::BdevHost;
use lvol::{FirstWriteScope, Store};
use reactor::MailboxSender;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Condvar, Mutex, MutexGuard};

/// Tells a reactor that was turned away that it now counts as a user.
pub struct Admitted;

#[derive(Default)]
struct State {
    /// `None` while the thread has it.
    store: Option<Box<Store<BdevHost>>>,
    is_recalled: bool,
    /// The reactors' unfinished batches, and the reactors that are admitted to start some.
    users: usize,
    turned_away: Vec<MailboxSender<Admitted>>,
    /// Whether the thread knows that there is background work.
    is_work_scheduled: bool,
}

#[derive(Default)]
pub struct SharedStore {
    state: Mutex<State>,
    unused: Condvar,
    /// The store's [`FirstWriteScope`] when it was last lent.
    scope: AtomicU8,
    /// It grows with each step that another reactor may be waiting for.
    progress: AtomicU64,
}

impl SharedStore {
    pub fn lend(&self, store: Box<Store<BdevHost>>, is_work_scheduled: bool) {
        self.scope.store(store.first_write_scope() as u8, Relaxed);
        let mut state = self.state.lock().unwrap();
        let admitted = std::mem::take(&mut state.turned_away);
        let (store, users) = (Some(store), admitted.len());
        *state = State { store, users, is_work_scheduled, ..State::default() };
        drop(state);
        admitted.iter().for_each(|reactor| reactor.send(Admitted));
    }

    /// Waits for the batches that have started, and takes the store back.
    pub fn recall(&self) -> Box<Store<BdevHost>> {
        let mut state = self.state.lock().unwrap();
        state.is_recalled = true;
        let mut state = self.unused.wait_while(state, |state| state.users > 0).unwrap();
        state.store.take().expect("it was lent")
    }

    /// It is only a hint, since the store checks each write itself.
    pub fn scope(&self) -> FirstWriteScope {
        let all = [FirstWriteScope::None, FirstWriteScope::ToZeroes, FirstWriteScope::All];
        all[usize::from(self.scope.load(Relaxed))]
    }

    pub fn progress(&self) -> u64 {
        self.progress.load(Relaxed)
    }

    /// `None` while another thread is in one of its short steps.
    pub fn try_lock(&self) -> Option<Locked<'_>> {
        Some(Locked { shared: self, state: self.state.try_lock().ok()? })
    }
}

pub struct Locked<'a> {
    shared: &'a SharedStore,
    state: MutexGuard<'a, State>,
}

impl Locked<'_> {
    /// Counts the caller as a user, or returns false and has [`Admitted`] sent to it later.
    pub fn enter(&mut self, address: &MailboxSender<Admitted>) -> bool {
        let is_lent = self.state.store.is_some() && !self.state.is_recalled;
        match is_lent {
            true => self.add_user(),
            false => self.state.turned_away.push(address.clone()),
        }
        is_lent
    }

    /// Only a user may add another.
    pub fn add_user(&mut self) {
        self.state.users += 1;
    }

    pub fn remove_user(&mut self) {
        self.state.users -= 1;
        if self.state.users == 0 && self.state.is_recalled {
            self.shared.unused.notify_one();
        }
    }

    pub fn users(&self) -> usize {
        self.state.users
    }

    pub fn store(&mut self) -> &mut Store<BdevHost> {
        self.state.store.as_mut().expect("the caller is a user")
    }

    pub fn note_progress(&mut self) {
        self.shared.progress.store(self.shared.progress() + 1, Relaxed);
    }

    /// Whether there is background work that the thread does not know of. It is true only once.
    pub fn has_new_background_work(&mut self) -> bool {
        let is_new = !self.state.is_work_scheduled && self.store().has_background_work();
        self.state.is_work_scheduled |= is_new;
        is_new
    }
}
