//! A bdev on a Ceph RBD image, through librbd.
//!
//! Any number of targets may have an image open, and librbd passes its exclusive lock to whichever
//! writes. Only an lvol store keeps that lock for good.

mod api;
mod cluster;
mod fence;
mod image;
mod queue;

pub use cluster::{Cluster, DEFAULT_TIMEOUT, Settings, without_keys};

use api::Api;
use bdev::{Backend, Bdev, Error, Route, Spec};
use image::Image;
use queue::{Job, Port};
use reactor::Waker;
use serde_json::{Value, json};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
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
}

/// Dropping it closes the image, which waits for the cluster.
struct Served {
    image: Arc<Image>,
    jobs: mpsc::Sender<Job>,
    thread: Option<JoinHandle<()>>,
}

impl Served {
    fn start(image: Image) -> Result<Self, Error> {
        let (image, (jobs, arrivals)) = (Arc::new(image), mpsc::channel());
        let (thread, served) = (std::thread::Builder::new().name("rbd".into()), image.clone());
        let thread = thread.spawn(move || queue::serve(&served, arrivals));
        let thread = thread.map_err(|cause| Error::os("cannot start a thread", cause))?;
        Ok(Self { image, jobs, thread: Some(thread) })
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.jobs.send(Job::End);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

pub struct Rbd {
    options: Options,
    api: &'static Api,
    jobs: mpsc::Sender<Job>,
    served: Mutex<Option<Served>>,
    is_locked: AtomicBool,
    cluster: Arc<Cluster>,
}

pub fn create(options: Options, cluster: Arc<Cluster>) -> Result<Arc<Bdev>, Error> {
    let Options { name, uuid, pool, image, block_bytes, read_only, .. } = options.clone();
    let place = format!("{pool}/{image}");
    // Derived, so that a guest sees the same identifier on every target.
    let derived = Uuid::new_v5(&Uuid::NAMESPACE_URL, format!("{name}:rbd:{place}").as_bytes());
    let mut spec =
        Spec { name, uuid: uuid.or(Some(derived)), block_bytes, size_blocks: 1, read_only };
    spec.size_bytes()?;
    let connection = cluster.connection()?;
    let (size_bytes, served) =
        cluster.run_opening(&format!("cannot open {place:?}"), move || {
            let image = Image::open(connection, &pool, &image, read_only)?;
            Ok((image.size_bytes()?, Served::start(image)?))
        })?;
    spec.size_blocks = size_bytes / u64::from(block_bytes);
    let (api, jobs, served) = (served.image.api, served.jobs.clone(), Mutex::new(Some(served)));
    Bdev::new(spec, Rbd { options, api, jobs, served, is_locked: false.into(), cluster })
}

impl Rbd {
    fn what(&self, doing: &str) -> String {
        format!("cannot {doing} {:?}", format!("{}/{}", self.options.pool, self.options.image))
    }

    fn with_image<T: Send + 'static>(
        &self,
        doing: &str,
        work: impl FnOnce(&Image) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let image = self.served.lock().unwrap().as_ref().map(|served| served.image.clone());
        let image = image.ok_or_else(|| Error::NotFound(self.options.name.clone()))?;
        self.cluster.run(&self.what(doing), move || work(&image))
    }

    /// Makes the image at least that large, and returns its size.
    pub fn grow(&self, size_bytes: u64) -> Result<u64, Error> {
        self.with_image("resize", move |image| image.grow(size_bytes))
    }

    /// Gives up the image and its lock, so that the next target need not wait. Later requests fail.
    pub fn close(&self) {
        let Some(served) = self.served.lock().unwrap().take() else { return };
        let close = move || {
            drop(served);
            Ok(())
        };
        if let Err(error) = self.cluster.run(&self.what("close"), close) {
            tracing::warn!("{error}");
        }
        if self.cluster.name.is_none() {
            self.cluster.disconnect();
        }
    }

    /// Adds where the image is to `params`.
    fn locate(&self, mut params: Value) -> Value {
        params["pool_name"] = self.options.pool.as_str().into();
        params["rbd_name"] = self.options.image.as_str().into();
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
        let port = Port::new(self.api, self.jobs.clone(), &waker)
            .map_err(|cause| Error::os("cannot open a queue", cause))?;
        Ok(Route::to(bdev::polled(waker, port)))
    }

    fn is_persistent(&self) -> bool {
        true
    }

    fn is_shared(&self) -> bool {
        self.options.shared
    }

    fn exclude_others(&self) -> Result<(), Error> {
        if self.options.read_only {
            let name = &self.options.name;
            let text =
                format!("{name} cannot be locked against writers; make it without read_only");
            return Err(Error::Invalid(text));
        }
        if !self.is_locked.load(Relaxed) {
            self.with_image("lock", Image::lock)?;
            self.is_locked.store(true, Relaxed);
        }
        Ok(())
    }

    fn check_reopening(&self, _bdev: &Bdev) -> Result<(), Error> {
        let (what, pool) = (self.what("reach"), self.options.pool.clone());
        let (name, connection) = (self.options.image.clone(), self.cluster.connection()?);
        // Read-only, which leaves the lock and the marks alone.
        self.cluster.run(&what, move || Image::open(connection, &pool, &name, true).map(drop))
    }

    fn measure(&self) -> Option<io::Result<u64>> {
        Some(self.with_image("measure", Image::size_bytes).map_err(io::Error::other))
    }

    fn config(&self, bdev: &Bdev) -> Option<(&'static str, Value)> {
        let mut params =
            json!({"name": bdev.name(), "block_size": bdev.block_bytes(), "uuid": bdev.uuid()});
        for (key, is_on) in [("read_only", bdev.read_only()), ("shared", self.options.shared)] {
            if is_on {
                params[key] = true.into();
            }
        }
        Some(("bdev_rbd_create", self.locate(params)))
    }

    fn describe(&self, _bdev: &Bdev) -> Value {
        json!({"rbd": without_keys(self.locate(json!({"locked": self.is_locked.load(Relaxed)})))})
    }
}
