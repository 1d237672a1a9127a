//! NVMe reservations on the target. A queue never consults the reservation for a request. Instead
//! it holds a [`Grant`] of its host's rights, which a change revokes.
//!
//! One thread makes each change durable, and completes the command once no queue has a request in
//! flight under a revoked grant.

mod state;

pub use state::{Host, Rights, State};

use crate::association::QueueNotifier;
use crate::tables::Shared;
use crate::{Error, InvalidArgument};
use nvme_spec::Status;
use nvme_spec::reservation::Request;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak, mpsc};
use std::time::Duration;

/// How often to check whether revoked grants are still held.
const DRAIN_POLL_PERIOD: Duration = Duration::from_millis(1);

/// One queue's rights to one namespace. The queue drops a revoked grant once it has no request in
/// flight under it.
pub(crate) struct Grant {
    host: Host,
    pub rights: Rights,
    is_revoked: AtomicBool,
}

impl Grant {
    pub fn is_revoked(&self) -> bool {
        self.is_revoked.load(Ordering::Acquire)
    }
}

struct Current {
    state: State,
    grants: Vec<Weak<Grant>>,
}

/// One namespace's reservation.
pub(crate) struct Reservation {
    /// Reactors take this lock, so it is never held while waiting.
    current: Mutex<Current>,
    /// The file in which the state persists, or `None` once the namespace is removed. The lock is
    /// held throughout a change.
    file: Mutex<Option<PathBuf>>,
}

fn save(path: &Path, state: &State) -> io::Result<()> {
    if state.persists {
        let new = path.with_extension("new");
        let mut file = File::create(&new)?;
        file.write_all(&serde_json::to_vec(state)?)?;
        file.sync_all()?;
        fs::rename(new, path)?;
    } else if path.try_exists()? {
        fs::remove_file(path)?;
    }
    File::open(path.with_file_name("."))?.sync_all()
}

impl Reservation {
    /// Loads the state from `path`, if that file exists.
    pub fn load(path: PathBuf) -> Result<Self, Error> {
        let state = match fs::read(&path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => State::default(),
            Err(cause) => return Err(Error::os(format!("cannot read {path:?}"), cause)),
            Ok(text) => serde_json::from_slice(&text).map_err(|cause| {
                InvalidArgument::DamagedReservation { path: path.clone(), cause }
            })?,
        };
        Ok(Self { current: Current { state, grants: Vec::new() }.into(), file: Some(path).into() })
    }

    pub fn state(&self) -> State {
        self.current.lock().unwrap().state.clone()
    }

    pub fn grant(&self, host: &Host) -> Arc<Grant> {
        let Current { state, grants } = &mut *self.current.lock().unwrap();
        let rights = state.rights(host);
        let grant = Arc::new(Grant { host: host.clone(), rights, is_revoked: false.into() });
        grants.retain(|it| it.strong_count() > 0);
        grants.push(Arc::downgrade(&grant));
        grant
    }

    /// Deletes the saved state of a namespace that is removed for good.
    pub fn forget(&self) {
        let Some(path) = self.file.lock().unwrap().take().filter(|it| it.exists()) else { return };
        if let Err(cause) = save(&path, &State::default()) {
            tracing::error!("cannot delete {path:?}: {cause}");
        }
    }

    /// Applies a host's request. Returns the grants that this change or an earlier one has revoked.
    fn change(&self, host: &Host, request: Request) -> Result<Vec<Weak<Grant>>, Status> {
        let file = self.file.lock().unwrap();
        let (path, old) = (file.as_ref().ok_or(Status::INVALID_NAMESPACE)?, self.state());
        let new = old.after(host, request)?;
        if new != old && (old.persists || new.persists) {
            save(path, &new).map_err(|cause| {
                tracing::error!("cannot save a reservation in {path:?}: {cause}");
                Status::INTERNAL_ERROR
            })?;
        }
        let Current { state, grants } = &mut *self.current.lock().unwrap();
        *state = new;
        let mut revoked = Vec::new();
        for grant in grants.iter().filter_map(Weak::upgrade) {
            if grant.is_revoked() || grant.rights != state.rights(&grant.host) {
                grant.is_revoked.store(true, Ordering::Release);
                revoked.push(Arc::downgrade(&grant));
            }
        }
        Ok(revoked)
    }
}

/// A host's request on its way from a queue to the reservation thread, which fills in its status.
pub(crate) struct Change {
    pub reservation: Arc<Reservation>,
    pub subsystem: String,
    pub host: Host,
    pub request: Request,
    pub notifier: Arc<QueueNotifier>,
    pub status: OnceLock<Status>,
}

impl Change {
    fn finish(&self, status: Status) {
        self.status.get_or_init(|| status);
        self.notifier.notify();
    }
}

/// Starts the reservation thread, which exits when the returned sender is dropped.
pub(crate) fn start(shared: Weak<Shared>) -> io::Result<mpsc::Sender<Arc<Change>>> {
    let (sender, changes) = mpsc::channel();
    std::thread::Builder::new()
        .name("nvmf-reserve".into())
        .spawn(move || run(&shared, &changes))?;
    Ok(sender)
}

fn run(shared: &Weak<Shared>, changes: &mpsc::Receiver<Arc<Change>>) {
    let mut draining: Vec<(Arc<Change>, Vec<Weak<Grant>>)> = Vec::new();
    loop {
        match changes.recv_timeout(if draining.is_empty() {
            Duration::MAX
        } else {
            DRAIN_POLL_PERIOD
        }) {
            Ok(change) => match change.reservation.change(&change.host, change.request) {
                Ok(revoked) => {
                    let Some(shared) = shared.upgrade() else { return };
                    shared.lock().notify(|identity| identity.nqn == change.subsystem);
                    draining.push((change, revoked));
                }
                Err(status) => change.finish(status),
            },
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            Err(mpsc::RecvTimeoutError::Disconnected) => return,
        }
        let drained =
            draining.extract_if(.., |(_, revoked)| revoked.iter().all(|it| it.strong_count() == 0));
        drained.for_each(|(change, _)| change.finish(Status::SUCCESS));
    }
}
