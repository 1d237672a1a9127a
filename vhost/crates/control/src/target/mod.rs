//! The daemon's state: every bdev, store, drive, controller and record, and the locks around them.
//!
//! The locks here are held only to look things up, and never across a wait for I/O. Methods take a
//! target and a target has pending calls of methods, so both types are defined in this folder.

mod method;
mod pending;
mod table;

pub use method::{Footprint, Invocation, Method, Reply};
pub use pending::{ATTEMPT_TIMEOUT, PendingCall};
pub use table::{Export, MethodTable, Section};

use crate::before_images::SharedBeforeImages;
use crate::call_gate::CallGate;
use crate::clusters::Clusters;
use crate::controllers::Controllers;
use crate::drives::{Drive, Drives};
use crate::errors::bdev_error;
use crate::file_paths::FilePaths;
use crate::job_table::JobTable;
use crate::object_locks::ObjectLocks;
use crate::records::{Pool, Records};
use crate::resource::{Call, Resource, Subject};
use crate::scheduler::Scheduler;
use crate::state_dir::StateDir;
use crate::unsaved::Unsaved;
use bdev::{Bdev, Blocking, Command, Registry};
use lvol_bdev::{StoreHandle, Stores};
use pending::PendingCalls;
use reactor::Handle;
use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};
use vhost::SocketAccess;

/// A configuration file whose shape and method names have been checked.
pub struct ConfigFile {
    pub(crate) path: PathBuf,
    /// Each call, with words that say where in the file it stands.
    pub(crate) calls: Vec<(String, Invocation)>,
}

/// The configuration to start with.
pub enum Start {
    /// From `--json`. Any call that fails ends the start.
    Given(Option<ConfigFile>),
    /// From `--state-dir`. A call that fails becomes pending.
    Saved(ConfigFile),
    /// From the process that this one replaces.
    Inherited,
}

pub struct Target {
    pub reactors: reactor::Reactors,
    pub socket_dir: PathBuf,
    /// The owner, group and mode that each new controller's socket starts with.
    pub socket_access: Mutex<SocketAccess>,
    pub state_dir: Option<StateDir>,
    pub gate: CallGate,

    // What SPDK's methods work on.
    pub bdevs: Arc<Registry>,
    pub drives: Drives,
    pub(crate) file_paths: FilePaths,
    /// By name, the open files for the bdevs that an upgrade is about to make again.
    pub(crate) inherited_files: Mutex<HashMap<String, File>>,
    pub(crate) groups: bdev::limits::Groups,
    pub(crate) stores: Stores,
    pub(crate) clusters: Clusters,
    pub(crate) controllers: Arc<Controllers>,
    pub(crate) units: vhost::Units,
    pub(crate) nvmf: nvmf::Target,
    pub(crate) scheduler: Scheduler,

    // Pools, disks, snapshots and jobs.
    records: Mutex<Records>,
    /// False until a configuration has supplied records. The first release saved none.
    pub(crate) has_saved_records: AtomicBool,
    pub(crate) object_locks: ObjectLocks,
    pub(crate) jobs: JobTable,

    // The configuration.
    pub(crate) table: &'static MethodTable,
    pub(crate) before_images: SharedBeforeImages,
    pub(crate) pending: PendingCalls,
    pub(crate) unsaved: Unsaved,
    pub(crate) start: Start,
    /// The result of loading `start`, once that is done.
    pub(crate) start_result: OnceLock<Result<(), rpc::Error>>,
}

impl Target {
    pub(crate) fn with_table(
        table: &'static MethodTable,
        reactors: reactor::Reactors,
        socket_dir: PathBuf,
        start: Start,
        state_dir: Option<StateDir>,
    ) -> Self {
        let bdevs = Arc::<Registry>::default();
        Self {
            stores: Stores::new(bdevs.clone(), reactors.reactors()[0].clone()),
            nvmf: nvmf::Target::new(reactors.clone()),
            reactors,
            socket_dir,
            socket_access: Mutex::default(),
            state_dir,
            gate: CallGate::default(),
            bdevs,
            drives: Drives::default(),
            file_paths: FilePaths::default(),
            inherited_files: Mutex::default(),
            groups: Default::default(),
            clusters: Clusters::default(),
            controllers: Arc::default(),
            units: Default::default(),
            scheduler: Scheduler::default(),
            records: Mutex::default(),
            has_saved_records: false.into(),
            object_locks: ObjectLocks::default(),
            jobs: JobTable::default(),
            table,
            before_images: SharedBeforeImages::default(),
            pending: PendingCalls::default(),
            unsaved: Unsaved::default(),
            start,
            start_result: OnceLock::new(),
        }
    }

    pub fn is_initialised(&self) -> bool {
        self.start_result.get().is_some_and(Result::is_ok)
    }

    pub fn start_failure(&self) -> Option<rpc::Error> {
        self.start_result.get()?.clone().err()
    }

    /// Fails while an import or an export runs.
    pub fn check_no_job_runs(&self) -> Result<(), rpc::Error> {
        self.jobs.check_none_runs()
    }

    /// Waits for the attempts at pending calls that are under way, and fails if one does not end.
    pub fn await_retries(&self, timeout: Duration) -> Result<(), rpc::Error> {
        self.pending.await_attempts_at(timeout, |_| true)
    }

    /// Take the lock of the before-images first, if both are needed.
    pub(crate) fn records(&self) -> MutexGuard<'_, Records> {
        self.records.lock().unwrap()
    }

    /// Removes and returns the pending calls that `selects`.
    pub(crate) fn forget_pending(&self, selects: impl Fn(&Invocation) -> bool) -> Vec<PendingCall> {
        let forgotten = self.pending.take(selects);
        if !forgotten.is_empty() {
            self.unsaved.note_untracked();
        }
        forgotten
    }

    /// A pool's store, if it is open.
    pub(crate) fn store_of_pool(&self, pool: &Pool) -> Option<Arc<StoreHandle>> {
        self.stores.get(&pool.uuid?.to_string()).ok()
    }

    /// The store that `bdev` is a volume of.
    pub(crate) fn store_of_volume(&self, bdev: &Bdev) -> Option<Arc<StoreHandle>> {
        self.stores.on_bdev(bdev.bases().first()?)
    }

    /// Whether something that calls can need exists at this moment.
    pub(crate) fn has(&self, resource: &Resource) -> bool {
        match resource {
            Resource::Bdev(name) => self.bdevs.get(name).is_ok(),
            Resource::Store(name) => self.stores.get(name).is_ok(),
            Resource::CephCluster(name) => self.clusters.get(name).is_ok(),
            Resource::VhostController(name) => self.controllers.get(name).is_ok(),
            Resource::NvmfSubsystem(nqn) => self.nvmf.subsystem(nqn).is_ok(),
            Resource::NvmfTransport(name) => {
                self.nvmf.transports().iter().any(|(it, _)| it.name().eq_ignore_ascii_case(name))
            }
            Resource::LimitGroup(name) => self.groups.list().iter().any(|(it, ..)| it == name),
            // These only order calls or reserve names, and no call needs them.
            Resource::NumberedBdevs(_)
            | Resource::StoreOnBdev(_)
            | Resource::NvmeOptions
            | Resource::NvmeController(_)
            | Resource::ScsiTarget { .. }
            | Resource::ScsiState(_)
            | Resource::NvmfNamespace { .. }
            | Resource::NvmfExport(_)
            | Resource::Limit(_) => false,
        }
    }

    /// The calls that make all that is served again, section by section.
    pub(crate) fn live_calls(&self, export: Export) -> Vec<Call> {
        self.table.sections.iter().flat_map(|section| (section.calls)(self, export)).collect()
    }

    /// The calls of all that is served or pending, without the records.
    pub(crate) fn live_and_pending_calls(&self) -> Vec<Invocation> {
        let live = self.live_calls(Export::Search).into_iter();
        let live = live.filter_map(|(method, params)| self.table.invocation(&method, params).ok());
        live.chain(self.pending.list().into_iter().map(|it| it.call)).collect()
    }

    /// The calls that make a subject as it is now. There are none if it does not exist.
    pub(crate) fn calls_of(&self, subject: &Subject) -> Vec<Call> {
        (self.table.calls_of)(self, subject)
    }

    /// Polls until `is_ready`, but not beyond `timeout` or the start of a shutdown. Returns whether
    /// it became ready.
    pub(crate) fn wait_until(
        &self,
        timeout: Option<Duration>,
        is_ready: impl Fn() -> bool,
    ) -> bool {
        const PERIOD: Duration = Duration::from_millis(20);
        let start = Instant::now();
        while !is_ready() {
            if self.gate.is_stopping() || timeout.is_some_and(|it| start.elapsed() >= it) {
                return false;
            }
            std::thread::sleep(PERIOD);
        }
        true
    }

    /// How many I/O queue pairs a new NVMe controller needs.
    pub(crate) fn queue_pairs(&self) -> u16 {
        let embedder_threads = self.drives.embedder_threads.load(Ordering::Relaxed);
        (self.reactors.reactors().len() + embedder_threads) as u16
    }

    /// Registers a drive and its bdevs. Returns the bdevs' names.
    pub(crate) fn add_drive(&self, drive: Drive) -> Reply {
        self.bdevs.add(&drive.bdevs).map_err(bdev_error)?;
        let names = drive.bdevs.iter().map(|bdev| bdev.name()).collect();
        self.drives.add(drive);
        Ok(names)
    }

    /// The folder in which NVMe over Fabrics keeps what must outlive the process.
    pub(crate) fn fabrics_state_dir(&self) -> PathBuf {
        self.state_dir.as_ref().map_or(&*self.socket_dir, StateDir::path).into()
    }

    /// The reactor that carries out the control threads' own I/O.
    pub fn reactor(&self) -> &Handle {
        &self.reactors.reactors()[0]
    }

    /// Tells the guests and NVMe-oF hosts that use a bdev of its new size.
    pub(crate) fn announce_new_size(&self, bdev: &Arc<Bdev>) {
        self.controllers.that_may_serve(bdev).iter().for_each(|it| it.refresh(bdev));
        self.nvmf.refresh(bdev);
    }

    /// Flushes a bdev that holds data itself. One that is built on others has nothing to flush.
    pub(crate) fn flush(&self, bdev: &Arc<Bdev>) -> Result<(), bdev::Error> {
        if bdev.read_only() || !bdev.bases().is_empty() {
            return Ok(());
        }
        Blocking::open(bdev, self.reactor())?.execute(Command::FLUSH)
    }
}
