//! The paths of the open files, so that a new disk's path can be checked without resolving all the
//! others.

use bdev::Bdev;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

/// Each file is listed under the path that it was given by, and under its real one.
#[derive(Default)]
pub struct FilePaths(Mutex<HashMap<PathBuf, Vec<Weak<Bdev>>>>);

fn drop_closed(bdevs: &mut Vec<Weak<Bdev>>) -> bool {
    bdevs.retain(|it| it.strong_count() > 0);
    !bdevs.is_empty()
}

impl FilePaths {
    pub fn add(&self, path: &Path, bdev: &Arc<Bdev>) {
        let real = path.canonicalize().ok().filter(|real| real != path);
        let mut paths = self.0.lock().unwrap();
        if paths.capacity() - paths.len() < 2 {
            paths.retain(|_, bdevs| drop_closed(bdevs));
        }
        for path in real.into_iter().chain([path.into()]) {
            let bdevs = paths.entry(path).or_default();
            drop_closed(bdevs);
            bdevs.push(Arc::downgrade(bdev));
        }
    }

    pub fn is_open(&self, path: &Path) -> bool {
        self.0.lock().unwrap().get_mut(path).is_some_and(drop_closed)
    }
}
