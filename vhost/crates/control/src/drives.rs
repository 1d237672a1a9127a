//! The NVMe controllers that are attached.

use crate::all_at_once;
use bdev::Bdev;
use nvme::{Address, Controller, SharedOptions};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

pub struct Drive {
    pub controller: Arc<Controller>,
    pub address: Address,
    pub bdevs: Vec<Arc<Bdev>>,
}

#[derive(Default)]
pub struct Drives {
    pub options: SharedOptions,
    /// Set by `--no-pci`.
    pub no_pci: AtomicBool,
    /// Threads beside the reactors that need a queue pair.
    pub(crate) tool_threads: AtomicUsize,
    pub(crate) attached: Mutex<Vec<Arc<Drive>>>,
}

impl Drives {
    pub fn list(&self) -> Vec<Arc<Drive>> {
        self.attached.lock().unwrap().clone()
    }

    pub fn get(&self, name: &str) -> Result<Arc<Drive>, rpc::Error> {
        self.list().into_iter().find(|drive| drive.controller.name() == name).ok_or_else(|| {
            let text = format!(
                "there is no NVMe controller {name:?}; bdev_nvme_get_controllers lists them"
            );
            rpc::Error::new(-libc::ENODEV, text)
        })
    }

    /// Lets the drives on the bus go. Their bdevs must be removed already. An error has the names
    /// of those that may not have saved their caches, and the first reason.
    pub(crate) fn release(&self) -> Result<(), (Vec<String>, String)> {
        let mut attached = self.attached.lock().unwrap();
        let released: Vec<_> =
            attached.extract_if(.., |drive| matches!(drive.address, Address::Pci(_))).collect();
        let failures = all_at_once(released, |drive| {
            let it = &drive.controller;
            let error = it.check().and_then(|()| it.shut_down()).err()?;
            Some((it.name().to_owned(), format!("{} was not shut down: {error}", it.name())))
        });
        let (names, reasons): (Vec<_>, Vec<_>) = failures.into_iter().flatten().unzip();
        reasons.into_iter().next().map_or(Ok(()), |reason| Err((names, reason)))
    }

    /// Has every drive save its cache, all at once.
    pub fn shut_down(&self) -> Result<(), String> {
        let end =
            |it: &Controller| it.shut_down().map_err(|error| format!("{}: {error}", it.name()));
        all_at_once(self.list(), |drive| end(&drive.controller)).into_iter().collect()
    }
}
