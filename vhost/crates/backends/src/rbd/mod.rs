//! A bdev on a Ceph RBD image, through librbd.
//!
//! Any number of targets may have an image open. A guest keeps its exclusive lock while it is
//! connected, and an lvol store for good.

mod api;
mod cluster;
mod error;
mod fence;
mod health;
mod image;
mod queue;
mod writer;

pub use cluster::{Cluster, DEFAULT_TIMEOUT, Settings, without_keys};
pub use error::RbdError;
pub use image::Identity;

use api::Api;
use bdev::{Backend, Bdev, Capabilities, DataLocation, DataPath, Error, Route, Spec, WriterLock};
use health::Health;
use image::Image;
use queue::{ImageChannel, Job, JobSender};
use reactor::Waker;
use serde_json::{Value, json};
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak, mpsc};
use uuid::Uuid;

#[derive(Debug, Clone)]
pub struct Options {
    pub name: String,
    pub uuid: Option<Uuid>,
    pub pool: String,
    pub image: String,
    pub block_bytes: u32,
    pub read_only: bool,
    /// It stays open to other targets, so it can hold no lvol store.
    pub shared: bool,
    /// What the image must be.
    pub identity: Identity,
}

/// Dropping it closes the image, which waits for the cluster.
struct OpenImage {
    image: Arc<Image>,
    jobs: JobSender,
}

impl OpenImage {
    fn new(image: Image) -> Self {
        let image = Arc::new(image);
        Self { jobs: JobSender::new(image.clone()), image }
    }
}

impl Drop for OpenImage {
    fn drop(&mut self) {
        let (ended, has_ended) = mpsc::channel();
        self.jobs.send(Job::End(ended));
        let _ = has_ended.recv();
    }
}

/// A range that is locked. Dropping it waits for the cluster.
struct LockedRange(Weak<Image>, Range<u64>);

impl Drop for LockedRange {
    fn drop(&mut self) {
        if let Some(image) = self.0.upgrade() {
            image.writers.lock().unwrap().unlock(&image, &self.1);
        }
    }
}

/// A [`LockedRange`] whose drop waits no longer than the cluster's timeout.
struct TimedRangeLock(Option<LockedRange>, Weak<Cluster>);

impl Drop for TimedRangeLock {
    fn drop(&mut self) {
        let (range, Some(cluster)) = (self.0.take(), self.1.upgrade()) else { return };
        let unlock = move || {
            drop(range);
            Ok(())
        };
        if let Err(error) = cluster.run("cannot unlock an image", unlock) {
            tracing::warn!("{error}");
        }
    }
}

pub struct Rbd {
    health: Arc<Health>,
    options: Options,
    api: &'static Api,
    jobs: JobSender,
    open_image: Mutex<Option<OpenImage>>,
    is_locked: AtomicBool,
    cluster: Arc<Cluster>,
}

pub fn create(mut options: Options, cluster: Arc<Cluster>) -> Result<Arc<Bdev>, Error> {
    let Options { name, uuid, pool, image, block_bytes, read_only, identity, .. } = options.clone();
    let image_spec = format!("{pool}/{image}");
    // Derived, so that a guest sees the same identifier on every target.
    let derived = Uuid::new_v5(&Uuid::NAMESPACE_URL, format!("{name}:rbd:{image_spec}").as_bytes());
    let mut spec =
        Spec { name, uuid: uuid.or(Some(derived)), block_bytes, size_blocks: 1, read_only };
    spec.size_bytes()?;
    let connection = cluster.connection()?;
    let (size_bytes, open_image) =
        cluster.run_opening(&format!("cannot open {image_spec:?}"), move || {
            let image = Image::open(connection, &pool, &image, read_only, &identity)?;
            Ok((image.size_bytes()?, OpenImage::new(image)))
        })?;
    spec.size_blocks = size_bytes / u64::from(block_bytes);
    options.identity = open_image.image.identity.clone();
    let health = open_image.image.health.clone();
    let (api, jobs, open_image) =
        (open_image.image.api, open_image.jobs.clone(), Mutex::new(Some(open_image)));
    Bdev::new(
        spec,
        Rbd { health, options, api, jobs, open_image, is_locked: false.into(), cluster },
    )
}

impl Rbd {
    fn what(&self, doing: &str) -> String {
        format!("cannot {doing} {:?}", format!("{}/{}", self.options.pool, self.options.image))
    }

    fn with_image<T: Send + 'static>(
        &self,
        doing: &str,
        work: impl FnOnce(&Arc<Image>) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let image =
            self.open_image.lock().unwrap().as_ref().map(|open_image| open_image.image.clone());
        let image = image.ok_or_else(|| Error::NotFound(self.options.name.clone()))?;
        self.cluster.run(&self.what(doing), move || work(&image))
    }

    /// Makes the image at least that large, and returns its size.
    pub fn grow(&self, size_bytes: u64) -> Result<u64, Error> {
        let jobs = self.jobs.clone();
        self.with_image("resize", move |image| {
            let grown = image.grow(size_bytes);
            jobs.send(Job::Wake);
            grown
        })
    }

    /// Gives up the image and its lock, so that the next target need not wait. Later requests fail.
    pub fn close(&self) {
        let Some(open_image) = self.open_image.lock().unwrap().take() else { return };
        let close = move || {
            drop(open_image);
            Ok(())
        };
        if let Err(error) = self.cluster.run(&self.what("close"), close) {
            tracing::warn!("{error}");
        }
        if self.cluster.name.is_none() {
            self.cluster.disconnect();
        }
    }

    /// Adds the image's pool, name, identity and cluster to `params`.
    fn with_location(&self, mut params: Value) -> Value {
        params["pool_name"] = self.options.pool.as_str().into();
        params["rbd_name"] = self.options.image.as_str().into();
        let Identity { fsid, image_id } = &self.options.identity;
        for (key, value) in [("penstock_fsid", fsid), ("penstock_image_id", image_id)] {
            if let Some(value) = value {
                params[key] = value.as_str().into();
            }
        }
        match &self.cluster.name {
            Some(name) => params["cluster_name"] = name.as_str().into(),
            None => self.cluster.settings.write(&mut params, "config"),
        }
        params
    }
}

impl Drop for Rbd {
    fn drop(&mut self) {
        self.close();
    }
}

impl Backend for Rbd {
    fn product_name(&self) -> &'static str {
        "Ceph Rbd Disk"
    }

    fn open(&self) -> Result<Route, Error> {
        let waker = Waker::new();
        let channel = ImageChannel::new(self.api, self.jobs.clone(), &waker)
            .map_err(|cause| Error::os("cannot open a queue", cause))?;
        Ok(Route::to(bdev::polled(waker, channel)))
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            location: DataLocation::Persistent,
            data_path: DataPath::Copied,
            is_shared: self.options.shared,
            unmap_granularity_bytes: 0,
        }
    }

    fn shut_down(&self) {
        self.close();
    }

    fn exclude_others(&self) -> Result<(), Error> {
        if self.options.read_only {
            return Err(RbdError::ReadOnly(self.options.name.clone()).into());
        }
        if !self.is_locked.load(Relaxed) {
            self.with_image("lock", |image| image.lock())?;
            self.is_locked.store(true, Relaxed);
        }
        Ok(())
    }

    fn lock_writer(&self, range_bytes: Range<u64>) -> Result<Option<WriterLock>, Error> {
        // A store has the whole image already, and the ranges of its volumes mean nothing here.
        if self.options.read_only || self.is_locked.load(Relaxed) {
            return Ok(None);
        }
        // If the cluster answers too late, the result is dropped, which unlocks the range.
        let range = self.with_image("lock", move |image| {
            image.writers.lock().unwrap().lock(image, range_bytes.clone())?;
            Ok(LockedRange(Arc::downgrade(image), range_bytes))
        })?;
        Ok(Some(Box::new(TimedRangeLock(Some(range), Arc::downgrade(&self.cluster)))))
    }

    fn fence_others(&self) -> Result<bool, Error> {
        self.with_image("fence other clients off", |image| image.fence_others()).map(|()| true)
    }

    fn fault(&self) -> Option<String> {
        let fault = self.health.fault(self.cluster.settings.timeout)?;
        Some(format!("{}/{}: {fault}", self.options.pool, self.options.image))
    }

    fn check_reopening(&self, _bdev: &Bdev) -> Result<(), Error> {
        let (what, pool) = (self.what("reach"), self.options.pool.clone());
        let (name, connection) = (self.options.image.clone(), self.cluster.connection()?);
        let identity = self.options.identity.clone();
        // Read-only, which leaves the lock and the registrations alone.
        self.cluster
            .run(&what, move || Image::open(connection, &pool, &name, true, &identity).map(drop))
    }

    fn measure(&self) -> Option<io::Result<u64>> {
        Some(self.with_image("measure", |image| image.size_bytes()).map_err(io::Error::other))
    }

    fn config(&self, bdev: &Bdev) -> Option<(&'static str, Value)> {
        let mut params =
            json!({"name": bdev.name(), "block_size": bdev.block_bytes(), "uuid": bdev.uuid()});
        for (key, is_on) in [("read_only", bdev.read_only()), ("shared", self.options.shared)] {
            if is_on {
                params[key] = true.into();
            }
        }
        Some(("bdev_rbd_create", self.with_location(params)))
    }

    fn describe(&self, _bdev: &Bdev) -> Value {
        let details = self.with_location(json!({"locked": self.is_locked.load(Relaxed)}));
        json!({"rbd": without_keys(details)})
    }
}
