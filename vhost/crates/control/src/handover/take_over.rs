//! The receiving process's part: it makes the configuration again, and then serves the guests.
//!
//! Until `resume` it touches no ring, so that it can still be killed without harm.

use super::error::HandoverError;
use super::memory::copy_in;
use super::{Handover, file_of};
use crate::parallel::all_at_once;
use crate::restore::{keep_pending, restore};
use crate::target::{Export, PendingCall, Target};
use serde_json::Value;
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use vhost::Controller;

impl Target {
    /// Makes whatever of the configuration is missing, with its controllers suspended. Returns the
    /// first error, and keeps the calls that failed as pending.
    pub fn take_over(self: &Arc<Self>, handover: &Handover) -> Result<(), HandoverError> {
        let Handover { manifest, memories, controllers } = handover;
        let _untracked = self.unsaved.begin_untracked();
        let look_up = |method: &str, params: &Value| {
            self.table.invocation(method, params.clone()).map_err(HandoverError::UnknownMethod)
        };
        let present = self.live_calls(Export::Handover);
        let missing = manifest.calls.iter().filter(|call| !present.contains(call));
        let calls =
            missing.map(|(method, params)| look_up(method, params)).collect::<Result<_, _>>()?;
        for ((name, _), suspended) in manifest.controllers.iter().zip(controllers) {
            let listener = file_of(suspended.packets.first().ok_or(HandoverError::MissingSocket)?)?;
            self.controllers.keep_listener(name, OwnedFd::from(listener).into());
        }

        // Each bdev in memory is filled as soon as it exists, before a later call opens a store on
        // it.
        let mut unfilled: Vec<_> = manifest.memories.iter().zip(memories).collect();
        unfilled.retain(|(name, _)| self.bdevs.get(name).is_err());
        let mut copies = Vec::new();
        let mut failed = restore(self, calls, || {
            for (name, packet) in unfilled.extract_if(.., |(name, _)| self.bdevs.get(name).is_ok())
            {
                copies.push(
                    file_of(packet).and_then(|file| copy_in(self, &self.bdevs.get(name)?, &file)),
                );
            }
        });
        self.controllers.drop_kept_listeners();

        let first_failure = failed.first().cloned();
        for (method, params, code, message) in &manifest.pending {
            let error = rpc::Error::new(*code, message);
            failed.push(PendingCall { call: look_up(method, params)?, error });
        }
        keep_pending(self, failed);
        match first_failure {
            Some(PendingCall { call, error }) => {
                Err(HandoverError::CallFailed { method: call.method.name, cause: error })
            }
            None => copies.into_iter().collect(),
        }
    }

    /// Serves the guests again. From here on the sockets are this process's alone.
    pub fn resume(&self, handover: Handover) {
        let names = handover.manifest.controllers.into_iter().map(|(name, _)| name);
        let mut suspended: HashMap<_, _> = names.zip(handover.controllers).collect();
        let with_session = |controller: Arc<Controller>| {
            let session = suspended.get_mut(controller.name())?.packets.split_off(1);
            Some((controller, session))
        };
        let work = self.controllers.list().into_iter().filter_map(with_session).collect();
        all_at_once(work, |(controller, session)| {
            controller.resume(session).expect("no call can have deleted it")
        });
        self.nvmf.resume();
        // Pinning holds up any thread that maps memory, so it begins only when all guests run.
        self.controllers.list().iter().for_each(|controller| controller.pin());
    }
}
