//! The receiving process's part: it makes the configuration again, and then serves the guests.
//!
//! Until `resume` it changes no ring, so that it can still be killed without harm.

use super::error::HandoverError;
use super::memory::copy_in;
use super::wire::Pending;
use crate::resource::Call;
use crate::restore::{keep_pending, restore};
use crate::target::{Invocation, PendingCall, Target};
use lvol_bdev::StoreHandle;
use std::collections::HashMap;
use std::fs::File;
use std::mem::take;
use std::sync::Arc;
use vhost::{Controller, Resumption};

/// What is still to be made and resumed of a target.
#[derive(Default)]
pub struct Handover {
    pub(super) calls: Vec<Invocation>,
    pending: Vec<PendingCall>,
    /// Each bdev whose data is in memory, with a file of that data.
    pub(super) memories: Vec<(String, File)>,
    pub(super) standby_stores: Vec<Arc<StoreHandle>>,
    /// By the name of their controller, whose listener the target keeps until that is made.
    pub(super) sessions: Vec<(String, Resumption)>,
}

fn look_up(target: &Target, (method, params): Call) -> Result<Invocation, HandoverError> {
    target.table.invocation(&method, params).map_err(HandoverError::UnknownMethod)
}

impl Handover {
    pub(super) fn new(
        target: &Target,
        calls: Vec<Call>,
        pending: Vec<Pending>,
    ) -> Result<Self, HandoverError> {
        let mut handover = Self::default();
        for (method, params, code, message) in pending {
            let (call, error) =
                (look_up(target, (method, params))?, rpc::Error::new(code, message));
            handover.pending.push(PendingCall { call, error });
        }
        handover.add_calls(target, calls).map(|()| handover)
    }

    pub(super) fn add_calls(
        &mut self,
        target: &Target,
        calls: Vec<Call>,
    ) -> Result<(), HandoverError> {
        calls.into_iter().try_for_each(|call| look_up(target, call).map(|it| self.calls.push(it)))
    }
}

impl Target {
    /// Makes the rest of the configuration, with its controllers suspended. Returns the first
    /// error, and keeps the calls that failed as pending.
    pub fn take_over(self: &Arc<Self>, handover: &mut Handover) -> Result<(), HandoverError> {
        let _untracked = self.unsaved.begin_untracked();
        for store in take(&mut handover.standby_stores) {
            self.stores.activate(&store).map_err(HandoverError::StoreNotActivated)?;
        }

        // Each bdev in memory is filled as soon as it exists, before a later call opens a store on
        // it.
        let (unfilled, mut copies) = (&mut handover.memories, Vec::new());
        let mut failed = restore(self, take(&mut handover.calls), || {
            for (name, file) in unfilled.extract_if(.., |(name, _)| self.bdevs.get(name).is_ok()) {
                let bdev = self.bdevs.get(&name).map_err(Into::into);
                copies.push(bdev.and_then(|bdev| copy_in(self, &bdev, &file)));
            }
        });
        self.controllers.drop_kept_listeners();

        let first_failure = failed.first().map(HandoverError::from);
        failed.append(&mut handover.pending);
        keep_pending(self, failed);
        first_failure.map_or_else(|| copies.into_iter().collect(), Err)
    }

    /// Serves the guests again. From here on the sockets are this process's alone.
    pub fn resume(&self, handover: Handover) {
        let mut sessions: HashMap<_, _> = handover.sessions.into_iter().collect();
        let controllers = self.controllers.list();
        let with_session = |controller: &Arc<Controller>| {
            (controller.clone(), sessions.remove(controller.name()).unwrap_or_default())
        };
        vhost::resume(controllers.iter().map(with_session));
        self.nvmf.resume();
        // Pinning holds up any thread that maps memory, so it begins only when all guests run.
        controllers.iter().for_each(|controller| controller.pin());
    }
}
