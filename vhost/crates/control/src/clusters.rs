//! The Ceph clusters that are registered by name.

use backends::rbd::Cluster;
use rpc::Error;
use std::sync::{Arc, Mutex};

#[derive(Default)]
pub struct Clusters(Mutex<Vec<Arc<Cluster>>>);

fn index_of(clusters: &[Arc<Cluster>], name: &str) -> Result<usize, Error> {
    clusters.iter().position(|cluster| cluster.name.as_deref() == Some(name)).ok_or_else(|| {
        let text = format!("there is no cluster {name:?}; bdev_rbd_register_cluster adds one");
        Error::new(-libc::ENOENT, text)
    })
}

impl Clusters {
    /// Applies `look` to each. It takes no reference, since a cluster with one counts as in use.
    pub fn map<T>(&self, look: impl Fn(&Cluster) -> T) -> Vec<T> {
        self.0.lock().unwrap().iter().map(|cluster| look(cluster)).collect()
    }

    pub fn get(&self, name: &str) -> Result<Arc<Cluster>, Error> {
        let clusters = self.0.lock().unwrap();
        Ok(clusters[index_of(&clusters, name)?].clone())
    }

    /// `connect` is called only if the name is free, and with no lock held.
    pub fn add(
        &self,
        name: &str,
        connect: impl FnOnce() -> Result<Cluster, Error>,
    ) -> Result<(), Error> {
        let check_free = |clusters: &[Arc<Cluster>]| {
            let text = format!("{name:?} already names a cluster; unregister it or choose another");
            index_of(clusters, name).map_or(Ok(()), |_| Err(Error::new(-libc::EEXIST, text)))
        };
        check_free(&self.0.lock().unwrap())?;
        let cluster = connect()?;
        let mut clusters = self.0.lock().unwrap();
        check_free(&clusters)?;
        clusters.push(Arc::new(cluster));
        Ok(())
    }

    pub fn remove(&self, name: &str) -> Result<(), Error> {
        let mut clusters = self.0.lock().unwrap();
        let index = index_of(&clusters, name)?;
        if Arc::strong_count(&clusters[index]) > 1 {
            let text = format!("cluster {name:?} is in use; delete its bdevs first");
            return Err(Error::new(-libc::EBUSY, text));
        }
        let cluster = clusters.remove(index);
        drop(clusters);
        cluster.disconnect();
        Ok(())
    }

    /// Removes a cluster and disconnects from it. Its images must have been shut down already.
    pub fn disconnect(&self, name: &str) {
        let mut clusters = self.0.lock().unwrap();
        let removed = index_of(&clusters, name).map(|index| clusters.remove(index));
        drop(clusters);
        removed.iter().for_each(|cluster| cluster.disconnect());
    }
}
