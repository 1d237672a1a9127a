//! What a controller's server shares with its session and with RPC. Each lock here is held only
//! briefly, so looking at a controller never waits for its I/O.

use super::epoll::WatchSet;
use crate::Settings;
use crate::queue::QueueStatus;
use reactor::{EventFd, LogLimiter, TaskId};
use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};

/// What RPC shows of a controller.
#[derive(Clone, Default)]
pub struct Status {
    /// Whether connections are accepted.
    pub listening: bool,
    pub connected: bool,
    /// Whether the device is stopped until the guest resets it.
    pub broken: bool,
    /// Why the device was last stopped or disconnected.
    pub last_error: Option<String>,
    /// By queue index. A queue is listed before it serves its first request.
    pub(super) queues: BTreeMap<usize, Arc<QueueStatus>>,
}

impl Status {
    /// How many request queues are being served.
    pub fn queue_count(&self) -> usize {
        self.queues.len()
    }

    /// The index, core and poller of each request queue that is being served.
    pub fn running_queues(&self) -> impl Iterator<Item = (usize, usize, TaskId)> {
        self.queues.iter().filter_map(|(&index, queue_status)| {
            let (core, task) = queue_status.core_and_task()?;
            Some((index, core, task))
        })
    }

    pub fn in_flight(&self) -> usize {
        self.queues.values().map(|queue_status| queue_status.in_flight()).sum()
    }
}

pub(super) struct Context {
    pub settings: Settings,
    /// An event on any of these makes the server take a step.
    pub watches: WatchSet,
    /// An eventfd among the watches. A reactor or a signal handler asks for a step with it.
    pub wakeup: Arc<EventFd>,
    pub status: Mutex<Status>,
    log_limiter: Mutex<LogLimiter>,
}

impl Context {
    pub fn new(settings: Settings) -> io::Result<Self> {
        Ok(Self {
            settings,
            watches: WatchSet::new()?,
            wakeup: Arc::new(EventFd::new()?),
            status: Mutex::default(),
            log_limiter: Mutex::default(),
        })
    }

    /// Ask before logging any line that a peer can cause.
    pub fn may_log(&self) -> bool {
        self.log_limiter.lock().unwrap().take(&self.settings.name)
    }

    /// Logs an error, and keeps it for RPC to show.
    pub fn report(&self, reason: String) {
        if self.may_log() {
            tracing::error!("{}: {reason}", self.settings.name);
        }
        self.status.lock().unwrap().last_error = Some(reason);
    }
}
