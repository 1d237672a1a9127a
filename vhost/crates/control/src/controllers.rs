//! The vhost controllers of a target, by name.

use crate::errors::not_found;
use rpc::Error;
use std::collections::HashMap;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex};
use vhost::{Controller, Disks, Settings};

#[derive(Default)]
pub struct Controllers {
    all: Mutex<Vec<Arc<Controller>>>,
    /// By name, the sockets for controllers that are about to be made again.
    kept_listeners: Mutex<HashMap<String, UnixListener>>,
}

impl Controllers {
    pub fn list(&self) -> Vec<Arc<Controller>> {
        self.all.lock().unwrap().clone()
    }

    /// Finds a controller by its name or its socket's path.
    pub fn get(&self, name: &str) -> Result<Arc<Controller>, Error> {
        let found = self.list().into_iter().find(|it| it.name() == name || it.path() == name);
        found.ok_or_else(|| {
            not_found(format!("there is no controller {name:?}; vhost_get_controllers lists them"))
        })
    }

    /// `disks` is called only once the name is known to be free. Every error has SPDK's one code.
    pub fn add(
        &self,
        settings: Settings,
        disks: impl FnOnce() -> Result<Disks, vhost::Error>,
    ) -> Result<(), Error> {
        let mut all = self.all.lock().unwrap();
        if all.iter().any(|other| other.name() == settings.name) {
            return Err(Error::invalid_params(vhost::Error::NameInUse(settings.name)));
        }
        let disks = disks().map_err(Error::invalid_params)?;
        let listener = self.kept_listeners.lock().unwrap().remove(&settings.name);
        let controller = Controller::create(settings, disks, listener);
        all.push(Arc::new(controller.map_err(Error::invalid_params)?));
        Ok(())
    }

    /// Fails while a VM is connected.
    pub fn remove(&self, controller: &Arc<Controller>) -> Result<(), vhost::Error> {
        controller.stop(false)?;
        self.all.lock().unwrap().retain(|other| !Arc::ptr_eq(other, controller));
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
