//! The NVMe controllers that are attached.

use bdev::Bdev;
use nvme::{Address, Controller, SharedOptions};
use std::sync::atomic::AtomicBool;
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

    /// Has every drive save its cache, all at once.
    pub fn shut_down(&self) -> Result<(), String> {
        let drives = self.list();
        std::thread::scope(|scope| {
            let end =
                |it: &Controller| it.shut_down().map_err(|error| format!("{}: {error}", it.name()));
            let threads: Vec<_> =
                drives.iter().map(|drive| scope.spawn(move || end(&drive.controller))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("a panic aborts"))
        })
    }
}
