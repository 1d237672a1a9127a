//! One VM's connection.
//!
//! A running queue's set-up never changes. A message that concerns a queue first stops it, which
//! waits for its requests (`messages`), and afterwards every queue that is ready is started
//! (`queues`).

mod config_space;
mod disks;
mod handover;
mod messages;
mod open_routes;
mod pinning;
mod prepared;
mod queue_move;
mod queues;

pub use handover::{Checkpoint, ResumeError};
pub use prepared::PreparedSession;

use super::context::Context;
use super::epoll::Watched;
use super::shared_memory::{self, SharedMemory};
use super::wire::{self, Framer, poll_now};
use super::writer_locks::WriterLocks;
use super::{message, scsi_control};
use crate::Disks;
use config_space::ConfigSpace;
use libvhost_user_sys::Device;
use open_routes::OpenRoutes;
use queues::Queues;
use rustix::event::PollFlags;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// QEMU reshapes a region by removing it and then adding the new ones. For this long after a
/// removal, a queue that meets the gap is parked and tried again with each new map.
const MEMORY_SETTLE: Duration = Duration::from_secs(3);

/// Why a connection ends.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Wire(#[from] wire::Error),
    #[error("vhost-user message {request} is refused: {cause}")]
    Refused { request: u32, cause: message::Error },
    #[error(transparent)]
    Memory(#[from] shared_memory::Error),
    #[error("the peer does not read its replies")]
    NotReading,
    #[error("libvhost-user: {0}")]
    Library(#[from] libvhost_user_sys::Error),
}

/// What came of a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    /// Another message may be waiting.
    HandledMessage,
    /// The socket has nothing more to read.
    Idle,
    Ended,
}

pub(super) struct Session {
    context: Arc<Context>,
    socket: Watched<UnixStream>,
    framer: Framer,
    device: Device,
    disks: Disks,
    locks: WriterLocks,
    features: u64,
    protocol_features: u64,
    memory: SharedMemory,
    /// Watches for faults in pinned memory, whose mappings belong to no one session.
    pinned_faults: Option<Watched<OwnedFd>>,
    /// Whether memory is left unpinned, because an upgrade's pause is near or under way.
    is_upgrading: bool,
    config: ConfigSpace,
    /// The socket for our own requests to the front end.
    backend_channel: Option<OwnedFd>,
    /// Set while it is suspended. Another process may have the connection by now.
    checkpoint: Option<Checkpoint>,
    queues: Queues,
    /// Held from before an upgrade's pause until after it.
    open_routes: Vec<OpenRoutes>,
    /// The end of [`MEMORY_SETTLE`], while it lasts.
    settle_until: Option<Instant>,
    /// Whether the device is stopped until the guest resets it.
    is_broken: bool,
    events: scsi_control::Events,
}

impl Session {
    pub fn new(context: Arc<Context>, socket: UnixStream, disks: Disks) -> io::Result<Self> {
        let blank = PreparedSession::blank(socket, matches!(disks, Disks::Scsi(_)))?;
        Self::from_prepared(context, disks, blank)
    }

    fn from_prepared(
        context: Arc<Context>,
        disks: Disks,
        mut prepared: PreparedSession,
    ) -> io::Result<Self> {
        prepared.memory.signal_faults_to(context.wakeup.as_fd().try_clone_to_owned()?);
        let socket = context.watches.watch(prepared.socket)?;
        context.status.lock().unwrap().connected = true;
        Ok(Self {
            context,
            socket,
            framer: prepared.framer,
            device: prepared.device,
            events: scsi_control::Events::new(&disks),
            config: if prepared.knows_size {
                ConfigSpace::read(&disks)
            } else {
                Default::default()
            },
            disks,
            locks: WriterLocks::default(),
            features: prepared.features,
            protocol_features: prepared.protocol_features,
            memory: prepared.memory,
            pinned_faults: None,
            is_upgrading: false,
            backend_channel: prepared.backend_channel,
            checkpoint: None,
            queues: prepared.queues,
            open_routes: prepared.open_routes,
            settle_until: None,
            is_broken: false,
        })
    }

    pub fn peer_has_left(&self) -> bool {
        poll_now(self.socket.get(), PollFlags::empty()).contains(PollFlags::HUP)
    }

    /// When the next step is due even if nothing happens.
    pub fn deadline(&self) -> Option<Instant> {
        self.settle_until.into_iter().chain(self.config.announce_at).min()
    }

    /// Handles one message, if there is one, and then starts and stops queues as needed.
    pub fn step(&mut self) -> Progress {
        let result = self.handle_next().and_then(|progress| self.tend().map(|()| progress));
        self.judge(result)
    }

    pub fn step_without_reading(&mut self) -> Progress {
        let result = self.tend().map(|()| Progress::Idle);
        self.judge(result)
    }

    fn judge(&self, result: Result<Progress, Error>) -> Progress {
        match result {
            Ok(progress) => progress,
            Err(Error::Wire(wire::Error::Closed)) => Progress::Ended,
            Err(Error::Library(_)) if self.peer_has_left() => Progress::Ended,
            Err(error) => {
                self.context.report(format!("disconnected: {error}"));
                Progress::Ended
            }
        }
    }

    fn handle_next(&mut self) -> Result<Progress, Error> {
        match self.framer.read(self.socket.get())? {
            Some(frame) => self.handle(frame).map(|()| Progress::HandledMessage),
            None => Ok(Progress::Idle),
        }
    }

    fn tend(&mut self) -> Result<(), Error> {
        self.memory.check_intact()?;
        self.reconcile();
        Ok(())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.stop_all();
        self.locks.release_all();
        let is_handed_over = self.checkpoint.is_some();
        if !is_handed_over {
            scsi_control::lose_nexus(&self.disks);
        }
        let mut status = self.context.status.lock().unwrap();
        (status.connected, status.broken) = (false, false);
        status.queues.clear();
        if !is_handed_over && self.context.may_log() {
            tracing::info!("{}: disconnected", self.context.settings.name);
        }
    }
}

fn first_request_queue(disks: &Disks) -> usize {
    match disks {
        Disks::Blk(_) => 0,
        Disks::Scsi(_) => scsi_control::EVENT_QUEUE + 1,
    }
}
