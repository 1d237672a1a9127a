//! Loads the configuration that a target starts with. Until that has succeeded, clients can call
//! only the methods that are allowed before `framework_start_init`.

use crate::client::Client;
use crate::reconcile::complete_records;
use crate::retry::restore_at_start;
use crate::save::save;
use crate::target::{ConfigFile, Start, Target};
use rpc::Error;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

impl Target {
    /// Loads the start-up configuration. A later call returns the result of the first.
    pub fn initialise(self: &Arc<Self>) -> Result<(), Error> {
        self.start_result.get_or_init(|| load(self)).clone()
    }
}

fn load(target: &Arc<Target>) -> Result<(), Error> {
    match &target.start {
        Start::Given(file) => {
            file.iter().try_for_each(|file| load_whole(target, file))?;
            save(target)?;
        }
        Start::Saved(file) => {
            backends::file::expect_predecessor();
            let calls = file.calls.iter().map(|(_, call)| call.clone()).collect();
            restore_at_start(target, calls);
            complete_records(target);
            // Guests are served even if the state folder cannot be written.
            save(target).unwrap_or_else(|error| tracing::error!("{error}"));
        }
        Start::Inherited => {
            // Records that came along are reconciled after the pause, by the first save.
            if !target.has_saved_records.load(Relaxed) {
                complete_records(target);
            }
            // NVMe-oF hosts are served only once the upgrade is sure to go through.
            return Ok(());
        }
    }
    target.nvmf.resume();
    Ok(())
}

/// Runs a user's file in its own order, as SPDK does, and stops at the first error.
fn load_whole(target: &Arc<Target>, file: &ConfigFile) -> Result<(), Error> {
    let located = |position: &str, error: Error| {
        Error::new(error.code, format!("{}: {position}: {error}", file.path.display()))
    };
    let mut client = Client::new(target.clone());
    for (position, call) in &file.calls {
        let result = client.run(call.clone());
        result.map_err(|error| located(&format!("{position}, {}", call.method.name), error))?;
    }
    client.close_brackets().map_err(|error| located("at its end", error))
}
