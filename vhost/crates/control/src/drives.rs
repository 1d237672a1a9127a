//! The NVMe controllers that are attached, on the PCI bus or over a network.

use crate::errors::not_found;
use bdev::Bdev;
use nvme::fabrics::Remote;
use nvme::{Address, Controller, Identity, SharedOptions};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

pub enum DriveKind {
    Local(Arc<Controller>, Address),
    Remote(Arc<Remote>),
}

pub struct Drive {
    pub kind: DriveKind,
    pub bdevs: Vec<Arc<Bdev>>,
}

/// Calls a method that both kinds of controller have.
macro_rules! either {
    ($drive:expr, $method:ident) => {
        match &$drive.kind {
            $crate::drives::DriveKind::Local(it, _) => it.$method(),
            $crate::drives::DriveKind::Remote(it) => it.$method(),
        }
    };
}
pub(crate) use either;

impl Drive {
    pub fn name(&self) -> &str {
        either!(self, name)
    }

    pub fn identity(&self) -> &Identity {
        either!(self, identity)
    }

    /// Whether completed writes may sit in a volatile cache.
    pub fn may_cache_writes(&self) -> bool {
        self.remote().is_none_or(|remote| remote.settings().write_back)
    }

    pub fn remote(&self) -> Option<&Arc<Remote>> {
        if let DriveKind::Remote(remote) = &self.kind { Some(remote) } else { None }
    }
}

#[derive(Default)]
pub struct Drives {
    pub options: SharedOptions,
    /// Set by `--no-pci`.
    pub no_pci: AtomicBool,
    /// How many threads of an embedding program need a queue pair, beside the reactors.
    pub(crate) embedder_threads: AtomicUsize,
    attached: Mutex<Vec<Arc<Drive>>>,
}

impl Drives {
    pub fn list(&self) -> Vec<Arc<Drive>> {
        self.attached.lock().unwrap().clone()
    }

    pub fn get(&self, name: &str) -> Result<Arc<Drive>, rpc::Error> {
        self.list().into_iter().find(|drive| drive.name() == name).ok_or_else(|| {
            let text = format!(
                "there is no NVMe controller {name:?}; bdev_nvme_get_controllers lists them"
            );
            not_found(text)
        })
    }

    pub(crate) fn add(&self, drive: Drive) {
        self.attached.lock().unwrap().push(Arc::new(drive));
    }

    pub(crate) fn remove(&self, drive: &Arc<Drive>) {
        self.attached.lock().unwrap().retain(|other| !Arc::ptr_eq(other, drive));
    }

    /// Has requests to remote drives that are down fail, where they would wait. Returns the bdevs
    /// of the drives that cache no writes, whose flush may therefore fail with nothing lost.
    pub(crate) fn stop_waiting(&self) -> Vec<Arc<Bdev>> {
        let mut written_through = Vec::new();
        for drive in self.list() {
            let Some(remote) = drive.remote() else { continue };
            remote.stop_waiting();
            if !drive.may_cache_writes() {
                written_through.extend_from_slice(&drive.bdevs);
            }
        }
        written_through
    }
}
