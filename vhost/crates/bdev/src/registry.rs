//! The bdevs by name. They are listed in the order in which they were created, so a base always
//! comes before the bdevs that are built on it.

use crate::{Bdev, Error};
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use uuid::Uuid;

#[derive(Default)]
struct Tables {
    by_id: BTreeMap<u64, Arc<Bdev>>,
    /// Names, UUIDs and aliases.
    by_name: HashMap<String, Arc<Bdev>>,
}

#[derive(Default)]
pub struct Registry(Mutex<Tables>);

fn names(bdev: &Bdev) -> impl Iterator<Item = String> {
    [bdev.name().into(), bdev.uuid().to_string()].into_iter().chain(bdev.alias())
}

impl Registry {
    /// Adds all of `new`, or none if a name or UUID is taken.
    pub fn add(&self, new: &[Arc<Bdev>]) -> Result<(), Error> {
        let mut tables = self.0.lock().unwrap();
        if let Some(name) =
            new.iter().flat_map(|bdev| names(bdev)).find(|name| tables.by_name.contains_key(name))
        {
            return Err(Error::NameInUse(name));
        }
        for bdev in new {
            tables.by_id.insert(bdev.id(), bdev.clone());
            tables.by_name.extend(names(bdev).map(|name| (name, bdev.clone())));
        }
        Ok(())
    }

    /// Removes all of `old`, or none if one is claimed.
    pub fn remove(&self, old: &[Arc<Bdev>]) -> Result<(), Error> {
        let mut tables = self.0.lock().unwrap();
        Bdev::mark_deleted(old)?;
        for bdev in old {
            if tables.by_id.remove(&bdev.id()).is_some() {
                names(bdev).for_each(|name| drop(tables.by_name.remove(&name)));
            }
        }
        Ok(())
    }

    /// Replaces a registered bdev's alias. If the new one is taken, it is left with none.
    pub fn set_alias(&self, bdev: &Arc<Bdev>, alias: String) -> Result<(), Error> {
        let by_name = &mut self.0.lock().unwrap().by_name;
        if let Some(old) = bdev.replace_alias(None) {
            by_name.remove(&old);
        }
        if by_name.contains_key(&alias) {
            return Err(Error::NameInUse(alias));
        }
        by_name.insert(alias.clone(), bdev.clone());
        bdev.replace_alias(Some(alias));
        Ok(())
    }

    /// Finds a bdev by its name, UUID or alias.
    pub fn get(&self, name: &str) -> Result<Arc<Bdev>, Error> {
        let by_name = &self.0.lock().unwrap().by_name;
        let found =
            by_name.get(name).or_else(|| by_name.get(&Uuid::try_parse(name).ok()?.to_string()));
        found.cloned().ok_or_else(|| Error::NotFound(name.into()))
    }

    pub fn count(&self) -> usize {
        self.0.lock().unwrap().by_id.len()
    }

    pub fn list(&self) -> Vec<Arc<Bdev>> {
        self.0.lock().unwrap().by_id.values().cloned().collect()
    }
}
