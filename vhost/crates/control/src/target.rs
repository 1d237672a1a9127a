//! The daemon's state. Its locks are held only to look things up, never across a wait for I/O.

use crate::clusters::Clusters;
use crate::config;
use crate::drives::{Drive, Drives};
use crate::holds::Holds;
use crate::objects::{self, Objects};
use crate::scheduler::Scheduler;
use crate::state::State;
use backends::error::Injector;
use backends::rbd::Rbd;
use bdev::{Bdev, Blocking, Command, Registry};
use lvol_bdev::Stores;
use reactor::{Handle, Pool};
use std::collections::HashMap;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};
use vhost::{Controller, Disks, Settings, SocketAccess};

/// The configuration to start with.
pub enum Start {
    /// From `--json`: all of it or nothing.
    Given(Option<config::File>),
    /// From `--state-dir`: as much of it as can be made.
    Saved(config::File),
    /// From the process that this one replaces.
    Inherited,
}

pub struct Target {
    pub reactors: Pool,
    pub(crate) scheduler: Scheduler,
    pub socket_dir: PathBuf,
    /// What each new controller's socket starts with.
    pub socket_access: Mutex<SocketAccess>,
    pub bdevs: Arc<Registry>,
    pub groups: bdev::limits::Groups,
    pub stores: Stores,
    pub drives: Drives,
    pub clusters: Clusters,
    pub units: vhost::Units,
    pub nvmf: nvmf::Target,
    pub state: Option<State>,
    pub(crate) holds: Holds,
    pub(crate) objects: Objects,
    controllers: Mutex<Vec<Arc<Controller>>>,
    /// By name, the sockets of controllers that are about to be made again.
    pub(crate) inherited: Mutex<HashMap<String, UnixListener>>,
    start: Start,
    /// How loading it went.
    started: OnceLock<Result<(), rpc::Error>>,
    stopping: AtomicBool,
    /// Each call holds it for reading, so that shutdown can wait for them all.
    calls: RwLock<()>,
}

impl Target {
    pub fn new(reactors: Pool, socket_dir: PathBuf, start: Start, state: Option<State>) -> Self {
        let bdevs = Arc::<Registry>::default();
        Self {
            stores: Stores::new(bdevs.clone(), reactors.reactors()[0].clone()),
            nvmf: nvmf::Target::new(reactors.clone()),
            reactors,
            scheduler: Scheduler::default(),
            socket_dir,
            socket_access: Mutex::default(),
            bdevs,
            groups: Default::default(),
            drives: Drives::default(),
            clusters: Clusters::default(),
            units: Default::default(),
            state,
            holds: Holds::default(),
            objects: Objects::default(),
            controllers: Mutex::default(),
            inherited: Mutex::default(),
            start,
            started: OnceLock::new(),
            stopping: false.into(),
            calls: RwLock::default(),
        }
    }

    /// Loads the start-up configuration, and opens all methods to clients.
    pub fn initialise(self: &Arc<Self>) -> Result<(), rpc::Error> {
        let load = || match &self.start {
            Start::Given(file) => {
                file.iter().try_for_each(|file| file.load(self))?;
                self.save()
            }
            Start::Inherited => {
                self.complete_records();
                Ok(())
            }
            Start::Saved(file) => {
                backends::file::expect_predecessor();
                self.state.iter().for_each(|state| state.restore(self, file.steps.clone()));
                self.complete_records();
                // Guests are served even if the state folder cannot be written.
                self.save().unwrap_or_else(|error| tracing::error!("{error}"));
                Ok(())
            }
        };
        // An upgrade serves once it is sure to go through.
        let serve = |_: &()| {
            if !matches!(self.start, Start::Inherited) {
                self.nvmf.resume();
            }
        };
        self.started.get_or_init(|| load().inspect(serve)).clone()
    }

    /// It saves nothing, since a predecessor that goes on after an upgrade could not read that.
    fn complete_records(&self) {
        if !self.objects.has_restored.load(Ordering::Relaxed) {
            objects::take_over(self);
        }
        objects::reconcile(self, &self.holds.lock());
    }

    /// Brings the records up to date, and makes the configuration durable if there is a state folder.
    pub(crate) fn save(&self) -> Result<(), rpc::Error> {
        objects::reconcile(self, &self.holds.lock());
        self.state.iter().try_for_each(|state| state.save(self))
    }

    /// The saved calls that could not be restored, each with its error.
    pub(crate) fn pending(&self) -> Vec<(config::Step, rpc::Error)> {
        self.state.iter().flat_map(State::pending).collect()
    }

    /// Fails while an import or an export runs.
    pub fn check_no_job_runs(&self) -> Result<(), rpc::Error> {
        self.objects.jobs.check_none_runs()
    }

    pub fn is_initialised(&self) -> bool {
        self.started.get().is_some_and(Result::is_ok)
    }

    pub fn start_failure(&self) -> Option<rpc::Error> {
        self.started.get()?.clone().err()
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }

    /// Waits for `ready`, but not beyond `timeout` or the start of shutdown. Returns whether it came.
    pub fn wait_until(&self, timeout: Option<Duration>, ready: impl Fn() -> bool) -> bool {
        const PERIOD: Duration = Duration::from_millis(20);
        let start = Instant::now();
        while !ready() {
            if self.is_stopping() || timeout.is_some_and(|timeout| start.elapsed() >= timeout) {
                return false;
            }
            std::thread::sleep(PERIOD);
        }
        true
    }

    /// Holds shutdown back for the length of a call. Fails once shutdown has begun.
    pub fn enter(&self) -> Result<RwLockReadGuard<'_, ()>, rpc::Error> {
        let guard = self.calls.read().unwrap();
        if self.is_stopping() {
            return Err(rpc::Error::new(rpc::Error::INVALID_STATE, "penstockd is shutting down"));
        }
        Ok(guard)
    }

    /// Like `enter`, and keeps guests from having the configuration saved while it is not whole.
    pub fn enter_alone(&self) -> Result<RwLockWriteGuard<'_, ()>, rpc::Error> {
        drop(self.enter()?);
        Ok(self.calls.write().unwrap())
    }

    /// Like `enter`, for a thread that a call may be waiting for.
    pub fn try_enter(&self) -> Option<RwLockReadGuard<'_, ()>> {
        self.calls.try_read().ok().filter(|_| !self.is_stopping())
    }

    pub fn controllers(&self) -> Vec<Arc<Controller>> {
        self.controllers.lock().unwrap().clone()
    }

    /// Finds a controller by its name or its socket's path.
    pub fn controller(&self, name: &str) -> Result<Arc<Controller>, rpc::Error> {
        let found =
            self.controllers().into_iter().find(|it| it.name() == name || it.path() == name);
        found.ok_or_else(|| {
            let text = format!("there is no controller {name:?}; vhost_get_controllers lists them");
            rpc::Error::new(-libc::ENODEV, text)
        })
    }

    /// `disks` is called only once the name is known to be free.
    pub fn add_controller(
        &self,
        settings: Settings,
        disks: impl FnOnce() -> Result<Disks, vhost::Error>,
    ) -> Result<(), vhost::Error> {
        let mut controllers = self.controllers.lock().unwrap();
        if controllers.iter().any(|other| other.name() == settings.name) {
            return Err(vhost::Error::NameInUse(settings.name));
        }
        let (disks, inherited) = (disks()?, self.inherited.lock().unwrap().remove(&settings.name));
        controllers.push(Arc::new(Controller::create(settings, disks, inherited)?));
        Ok(())
    }

    pub fn remove_controller(&self, controller: &Arc<Controller>) -> Result<(), vhost::Error> {
        controller.stop(false)?;
        self.controllers.lock().unwrap().retain(|other| !Arc::ptr_eq(other, controller));
        Ok(())
    }

    /// How many a new NVMe controller needs.
    pub(crate) fn queue_pairs(&self) -> u16 {
        (self.reactors.reactors().len() + self.drives.tool_threads.load(Ordering::Relaxed)) as u16
    }

    /// Returns the names of its bdevs.
    pub(crate) fn add_drive(&self, drive: Drive) -> Result<serde_json::Value, rpc::Error> {
        self.bdevs.add(&drive.bdevs).map_err(|error| rpc::Error::new(-error.errno(), error))?;
        let names = drive.bdevs.iter().map(|bdev| bdev.name()).collect();
        self.drives.attached.lock().unwrap().push(Arc::new(drive));
        Ok(names)
    }

    /// The reactor that carries out the control threads' own I/O.
    pub fn reactor(&self) -> &Handle {
        &self.reactors.reactors()[0]
    }

    pub fn serve_new_size(&self, bdev: &Arc<Bdev>) {
        self.controllers().iter().for_each(|controller| controller.refresh(bdev));
        self.nvmf.refresh(bdev);
    }

    /// Flushes a bdev that holds data itself. Others have nothing of their own to flush.
    pub fn flush(&self, bdev: &Arc<Bdev>) -> Result<(), bdev::Error> {
        if bdev.read_only() || bdev.backend().base().is_some() {
            return Ok(());
        }
        Blocking::open(bdev, self.reactor())?.execute(Command::FLUSH)
    }

    /// Refuses further calls.
    pub fn begin_stopping(&self) {
        self.stopping.store(true, Ordering::Release);
    }

    /// Fails what error bdevs hold back, which no drain could wait for.
    pub(crate) fn release_held_requests(&self) {
        for bdev in self.bdevs.list() {
            bdev.backend_as().into_iter().for_each(Injector::give_up);
        }
    }

    /// Lets all requests finish, removes the vhost sockets, flushes every device and shuts the
    /// drives down.
    pub fn shut_down(&self) -> Result<(), Box<dyn std::error::Error>> {
        self.begin_stopping();
        self.release_held_requests();
        bdev::limits::suspended(|| {
            drop(self.calls.write().unwrap());
            crate::all_at_once(self.controllers(), |it| {
                it.stop(true).expect("a forced stop cannot be refused")
            });
            self.nvmf.suspend(None);
        });
        let written_through = self.drives.stop_waiting();
        let finished = self.stores.finish();
        // One failure does not keep the other devices from their flush.
        let flush = |bdev: &Arc<Bdev>| match self.flush(bdev) {
            Err(_) if written_through.iter().any(|it| Arc::ptr_eq(it, bdev)) => Ok(()),
            result => result,
        };
        let results: Vec<_> = self.bdevs.list().iter().map(flush).collect();
        let saved = self.drives.shut_down();
        let mut images = self.bdevs.list();
        images.retain(|bdev| bdev.backend_as::<Rbd>().is_some());
        crate::all_at_once(images, |bdev| bdev.backend_as().map(Rbd::close));
        self.clusters.release();
        results.into_iter().collect::<Result<(), _>>()?;
        saved?;
        Ok(finished?)
    }
}
