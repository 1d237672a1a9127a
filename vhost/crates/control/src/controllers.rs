//! The vhost controllers of a target, by name.

use crate::errors::not_found;
use bdev::Bdev;
use rpc::Error;
use std::collections::{BTreeMap, HashMap};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::{Arc, Mutex};
use vhost::{Controller, Disks, Settings};

#[derive(Default)]
struct Tables {
    /// By a number that gives the order of their creation.
    in_order: BTreeMap<u64, Arc<Controller>>,
    numbers: HashMap<String, u64>,
}

#[derive(Default)]
pub struct Controllers {
    all: Mutex<Tables>,
    /// By name, the sockets for controllers that are about to be made again.
    kept_listeners: Mutex<HashMap<String, UnixListener>>,
}

impl Controllers {
    pub fn list(&self) -> Vec<Arc<Controller>> {
        self.all.lock().unwrap().in_order.values().cloned().collect()
    }

    /// Finds a controller by its name or its socket's path.
    pub fn get(&self, name: &str) -> Result<Arc<Controller>, Error> {
        let file_name = Path::new(name).file_name().and_then(|it| it.to_str());
        let all = self.all.lock().unwrap();
        let found = file_name.and_then(|it| all.numbers.get(it)).map(|it| &all.in_order[it]);
        found.filter(|it| it.name() == name || it.path() == name).cloned().ok_or_else(|| {
            not_found(format!("there is no controller {name:?}; vhost_get_controllers lists them"))
        })
    }

    /// The controllers that serve a bdev, and perhaps others. It takes a search only if the bdev's
    /// claims do not name them, as when SCSI controllers share it.
    pub fn that_may_serve(&self, bdev: &Bdev) -> Vec<Arc<Controller>> {
        let named = |(holder, _): (String, _)| self.get(vhost::controller_of_claim(&holder)?).ok();
        bdev.holders().into_iter().map(named).collect::<Option<_>>().unwrap_or_else(|| self.list())
    }

    /// `disks` is called only once the name is known to be free. Every error has SPDK's one code.
    pub fn add(
        &self,
        settings: Settings,
        disks: impl FnOnce() -> Result<Disks, vhost::Error>,
    ) -> Result<(), Error> {
        let mut all = self.all.lock().unwrap();
        if all.numbers.contains_key(&settings.name) {
            return Err(Error::invalid_params(vhost::Error::NameInUse(settings.name)));
        }
        let disks = disks().map_err(Error::invalid_params)?;
        let listener = self.kept_listeners.lock().unwrap().remove(&settings.name);
        let controller = Controller::create(settings, disks, listener);
        let controller = Arc::new(controller.map_err(Error::invalid_params)?);
        let number = all.in_order.last_key_value().map_or(0, |(last, _)| last + 1);
        all.numbers.insert(controller.name().into(), number);
        all.in_order.insert(number, controller);
        Ok(())
    }

    /// Fails while a VM is connected.
    pub fn remove(&self, controller: &Arc<Controller>) -> Result<(), vhost::Error> {
        controller.stop(false)?;
        let all = &mut *self.all.lock().unwrap();
        if let Some(&number) = all.numbers.get(controller.name())
            && Arc::ptr_eq(&all.in_order[&number], controller)
        {
            all.numbers.remove(controller.name());
            all.in_order.remove(&number);
        }
        Ok(())
    }

    /// Has the next controller of this name take over an existing socket, and start suspended.
    pub fn keep_listener(&self, name: &str, listener: UnixListener) {
        self.kept_listeners.lock().unwrap().insert(name.into(), listener);
    }

    pub fn drop_kept_listeners(&self) {
        self.kept_listeners.lock().unwrap().clear();
    }
}
