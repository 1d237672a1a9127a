//! A controller as the RPC side sees it. Whatever concerns a connected VM is passed to the
//! controller's server, so looking at a controller never waits for its I/O.

pub mod handover;

use crate::pinning::PinningMode;
use crate::socket::{Command, ServerHandle, Status, access};
use crate::{Disk, Disks, Error, MoveError, Pinning, TargetError};
use bdev::Bdev;
use reactor::{CpuSet, Reactors};
use rpc::socket::SocketFile;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

/// As in SPDK.
pub const MAX_TARGETS: usize = 8;
const DEFAULT_MODE: u32 = 0o660;

/// Gives the UUID of the libvirt domain that the disk of this name is attached to.
pub type DomainLookup = dyn Fn(&str) -> Option<String> + Send + Sync;

#[derive(Clone)]
pub struct Settings {
    pub name: String,
    pub socket_dir: PathBuf,
    /// Applied to the socket before anyone can connect.
    pub access: SocketAccess,
    pub reactors: Reactors,
    /// The reactors that may serve its queues. `None` allows all.
    pub cores: Option<CpuSet>,
    /// Leaves VMs waiting until [`Controller::start`], so that none sees it half set up.
    pub delay: bool,
    /// Offers packed rings beside split ones.
    pub packed_ring: bool,
    pub pinning: Arc<Pinning>,
    /// It is asked at each connection, so that the QEMU of another domain can be refused.
    pub domain_of: Arc<DomainLookup>,
}

impl Settings {
    pub fn cores(&self) -> &CpuSet {
        self.cores.as_ref().unwrap_or(self.reactors.cores())
    }
}

/// Who may connect. `None` leaves a part as it is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct SocketAccess {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
}

/// A move of a queue to another reactor, which may still be under way.
pub struct QueueMove {
    controller: String,
    queue: usize,
    core: usize,
    result: mpsc::Receiver<Result<(), MoveError>>,
}

impl QueueMove {
    pub fn wait(self) -> Result<(), Error> {
        self.explain(self.result.recv().ok())
    }

    pub fn try_result(&self) -> Option<Result<(), Error>> {
        match self.result.try_recv() {
            Err(mpsc::TryRecvError::Empty) => None,
            result => Some(self.explain(result.ok())),
        }
    }

    /// `result` is `None` if the server stopped without a reply.
    fn explain(&self, result: Option<Result<(), MoveError>>) -> Result<(), Error> {
        let (controller, queue, core) = (self.controller.clone(), self.queue, self.core);
        let result = result.unwrap_or(Err(MoveError::Deleted));
        result.map_err(|cause| Error::Move { controller, queue, core, cause })
    }
}

pub struct Controller {
    settings: Settings,
    path: PathBuf,
    access: Mutex<SocketAccess>,
    /// `None` once the controller is stopped.
    disks: Mutex<Option<Disks>>,
    /// Held across a change, which may wait for I/O. `None` once the controller is stopped.
    socket: Mutex<Option<SocketFile>>,
    server: ServerHandle,
    /// Whether its server has failed to answer in time since it was last resumed.
    is_stuck: AtomicBool,
}

impl Controller {
    /// With a socket that is `inherited` from a predecessor, it starts suspended.
    pub fn create(
        settings: Settings,
        disks: Disks,
        inherited: Option<UnixListener>,
    ) -> Result<Self, Error> {
        let name = &settings.name;
        if ["", ".", ".."].contains(&name.as_str())
            || name.contains(|c: char| c == '/' || c.is_control())
        {
            return Err(Error::BadName(name.clone()));
        }
        if settings.cores().check_within(settings.reactors.cores()).is_err() {
            let (wanted, running) = (settings.cores().clone(), settings.reactors.cores().clone());
            return Err(Error::CoreWithoutReactor { wanted, running });
        }
        let path = settings.socket_dir.join(name);
        let SocketAccess { uid, gid, mode } = settings.access;
        let (listener, socket) = match inherited {
            Some(listener) => (listener, SocketFile::borrowed(&path)),
            None => rpc::socket::listen_as(&path, mode.unwrap_or(DEFAULT_MODE), uid, gid)?,
        };
        let server =
            ServerHandle::start(settings.clone(), listener, disks.clone(), !socket.is_ours)
                .map_err(|cause| Error::Os(name.clone(), cause))?;
        let (disks, socket) = (Mutex::new(Some(disks)), Mutex::new(Some(socket)));
        let (access, is_stuck) = Default::default();
        Ok(Self { settings, path, access, disks, socket, server, is_stuck })
    }

    pub fn name(&self) -> &str {
        &self.settings.name
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// `None` once the controller is stopped.
    pub fn disks(&self) -> Option<Disks> {
        self.disks.lock().unwrap().clone()
    }

    pub fn status(&self) -> Status {
        self.server.status()
    }

    pub fn access(&self) -> SocketAccess {
        *self.access.lock().unwrap()
    }

    /// Makes a change, one at a time, and only if the controller still runs.
    fn change<T>(&self, change: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let socket = self.socket.lock().unwrap();
        socket.as_ref().ok_or_else(|| Error::Deleted(self.name().into()))?;
        change()
    }

    pub fn set_access(&self, new: SocketAccess) -> Result<(), Error> {
        if let Some(mode) = new.mode.filter(|&mode| mode > 0o777) {
            return Err(Error::BadSocketMode(mode));
        }
        self.change(|| {
            let mut access = self.access.lock().unwrap();
            let SocketAccess { uid, gid, mode } = *access;
            let new_mode = new.mode.or(mode).or(self.settings.access.mode).unwrap_or(DEFAULT_MODE);
            access::grant(&self.path, new.uid.or(uid), new.gid, new_mode)
                .map_err(|cause| Error::SocketOwner(self.name().into(), cause))?;
            // A socket that is given back to its first owner needs no call in a saved
            // configuration.
            let first_uid = self.settings.access.uid.unwrap_or(rustix::process::geteuid().as_raw());
            *access = SocketAccess {
                uid: new.uid.or(uid).filter(|&uid| uid != first_uid),
                gid: new.gid.or(gid),
                mode: new.mode.or(mode),
            };
            Ok(())
        })
    }

    /// The cores of its disks' NUMA node.
    pub fn local_cores(&self) -> Option<CpuSet> {
        self.disks.lock().unwrap().as_ref()?.local_cores().cloned()
    }

    /// Begins to move a request queue to another reactor. The queue pauses until its requests have
    /// ended, and stays where it is if that takes longer than `timeout`.
    pub fn move_queue(&self, queue: usize, core: usize, timeout: Duration) -> QueueMove {
        let (reply, result) = mpsc::channel();
        self.server.send(Command::MoveQueue { queue, core, timeout, reply });
        QueueMove { controller: self.name().into(), queue, core, result }
    }

    /// Starts accepting connections on a controller that was made with `delay`.
    pub fn start(&self) -> Result<(), Error> {
        self.change(|| {
            self.server.call(Command::Listen);
            Ok(())
        })
    }

    /// If the controller serves `bdev`, makes it serve its new size.
    pub fn refresh(&self, bdev: &Arc<Bdev>) {
        if self.disks().is_some_and(|disks| disks.iter().any(|disk| Arc::ptr_eq(disk.bdev(), bdev)))
        {
            // A controller that is gone has nothing to refresh.
            let _ = self.change(|| Ok(self.server.call(Command::Resized)));
        }
    }

    /// Puts `disk` at a target number, or at the first free one. Returns the number.
    pub(crate) fn add_target(
        &self,
        number: Option<usize>,
        disk: Arc<Disk>,
    ) -> Result<usize, Error> {
        self.change_target(Some(disk), |targets| match number {
            None => targets.iter().position(Option::is_none).ok_or(TargetError::AllInUse),
            Some(number) => match targets.get(number) {
                Some(None) => Ok(number),
                Some(Some(_)) => Err(TargetError::InUse(number)),
                None => Err(TargetError::OutOfRange(number)),
            },
        })
    }

    /// Returns once the target's requests have completed and its bdev is released.
    pub fn remove_target(&self, number: usize) -> Result<(), Error> {
        let choose = |targets: &[Option<Arc<Disk>>]| match targets.get(number) {
            Some(Some(_)) => Ok(number),
            _ => Err(TargetError::NotFound(number)),
        };
        self.change_target(None, choose).map(drop)
    }

    fn change_target(
        &self,
        disk: Option<Arc<Disk>>,
        choose: impl FnOnce(&[Option<Arc<Disk>>]) -> Result<usize, TargetError>,
    ) -> Result<usize, Error> {
        let refused = |cause| Error::Target { controller: self.name().into(), cause };
        self.change(|| {
            let Some(Disks::Scsi(mut targets)) = self.disks() else {
                return Err(refused(TargetError::NotScsi));
            };
            let number = choose(&targets).map_err(refused)?;
            targets[number] = disk;
            self.server.call(Command::SetTargets { disks: Disks::Scsi(targets.clone()), number });
            *self.disks.lock().unwrap() = Some(Disks::Scsi(targets));
            Ok(number)
        })
    }

    /// Whether a VM's memory may be pinned for it.
    pub fn has_pinned(&self) -> bool {
        self.settings.pinning.has_pinned()
    }

    /// Unpins guest memory while the guest is still served, to keep that out of an upgrade's pause.
    /// It does not wait for a controller whose requests take longer than `drain_timeout` to end.
    pub fn unpin(&self, drain_timeout: Duration) {
        let (sender, progress) = mpsc::channel();
        self.server.send(Command::Unpin(sender));
        if progress.recv_timeout(drain_timeout).is_ok() {
            let _ = progress.recv();
        }
    }

    /// Begins to pin guest memory again, after [`unpin`](Self::unpin) or [`resume`](crate::resume).
    pub fn pin(&self) {
        self.server.send(Command::Pin);
    }

    /// Says when the memory of this controller's VMs is pinned for DMA. It applies from the next VM
    /// on.
    pub fn set_pinning(&self, mode: PinningMode) -> Result<(), Error> {
        let has_drive = self.disks().is_some_and(|disks| disks.want_exposed_memory());
        let is_set = self.settings.pinning.set_mode(mode, has_drive, || self.status().connected);
        if is_set { Ok(()) } else { Err(Error::Connected(self.name().into())) }
    }

    pub fn pinning(&self) -> PinningMode {
        self.settings.pinning.mode()
    }

    /// Never pins, or goes back to pinning where that is safe.
    pub fn set_copying(&self, on: bool) -> Result<(), Error> {
        self.set_pinning(if on { PinningMode::Never } else { PinningMode::Auto })
    }

    pub fn is_copying(&self) -> bool {
        self.pinning() == PinningMode::Never
    }

    /// How data gets between a guest's memory and `bdev`: "zero-copy" or "copied". It is `None`
    /// while that depends on a VM which has yet to start the device.
    pub fn data_path(&self, bdev: &Bdev) -> Option<&'static str> {
        self.data_path_with_reason(bdev).0
    }

    pub fn data_path_with_reason(&self, bdev: &Bdev) -> (Option<&'static str>, String) {
        let path = |is_copied| Some(if is_copied { "copied" } else { "zero-copy" });
        let capabilities = bdev.capabilities();
        if capabilities.copies_data(true) {
            return (path(true), "its backend copies all data".into());
        }
        if !capabilities.copies_data(false) {
            return (path(false), "its backend needs no pinned memory".into());
        }
        match self.settings.pinning.decision(self.status().queue_count() > 0) {
            Some(decision) => (path(!decision.is_pinned), decision.reason),
            None => (None, "it is decided when a VM starts the device".into()),
        }
    }

    /// Waits for all requests, removes the socket and releases the disks. With a VM connected
    /// it fails, unless forced.
    pub fn stop(&self, force: bool) -> Result<(), Error> {
        let mut socket = self.socket.lock().unwrap();
        if socket.is_some() && !self.server.call(Command::Stop { force }) {
            return Err(Error::Connected(self.name().into()));
        }
        (*socket, *self.disks.lock().unwrap()) = (None, None);
        Ok(())
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        self.stop(true).expect("a forced stop cannot be refused");
    }
}
