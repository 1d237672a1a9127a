//! The bdevs by name, in the order of their making, which is an order that can make them again.

use crate::{Bdev, Error};
use std::sync::{Arc, Mutex};
use uuid::Uuid;

#[derive(Default)]
pub struct Registry(Mutex<Vec<Arc<Bdev>>>);

fn find<'a>(bdevs: &'a [Arc<Bdev>], name: &str) -> Option<&'a Arc<Bdev>> {
    let uuid = Uuid::try_parse(name).ok();
    bdevs.iter().find(|bdev| bdev.name() == name || Some(bdev.uuid()) == uuid)
}

impl Registry {
    /// Adds all of `new`, or none if a name or UUID is taken.
    pub fn add(&self, new: &[Arc<Bdev>]) -> Result<(), Error> {
        let mut bdevs = self.0.lock().unwrap();
        let mut names = new.iter().flat_map(|bdev| [bdev.name().into(), bdev.uuid().to_string()]);
        if let Some(name) = names.find(|name| find(&bdevs, name).is_some()) {
            return Err(Error::NameInUse(name));
        }
        bdevs.extend_from_slice(new);
        Ok(())
    }

    /// Removes all of `old`, or none if one is claimed.
    pub fn remove(&self, old: &[Arc<Bdev>]) -> Result<(), Error> {
        let mut bdevs = self.0.lock().unwrap();
        Bdev::retire(old)?;
        bdevs.retain(|bdev| !old.iter().any(|gone| Arc::ptr_eq(gone, bdev)));
        Ok(())
    }

    /// Finds a bdev by its name or UUID.
    pub fn get(&self, name: &str) -> Result<Arc<Bdev>, Error> {
        find(&self.0.lock().unwrap(), name).cloned().ok_or_else(|| Error::NotFound(name.into()))
    }

    pub fn list(&self) -> Vec<Arc<Bdev>> {
        self.0.lock().unwrap().clone()
    }
}
