//! The interface between the target and its transports. A transport listens, has each connection
//! [admitted](Port::admit), and drives a [`Queue`](crate::Queue) for it on the reactor that the
//! admission names.

use crate::tables::Shared;
use crate::{Error, InvalidArgument};
use reactor::{EventFd, Handle, Placement, Ticks, Waker, Watch, clock};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fmt, io};

/// An admin queue may always have this many entries.
pub const ADMIN_ENTRIES: u16 = 32;
pub(crate) const PAGE_BYTES: u32 = 4096;
/// The resolution of all time-outs.
pub(crate) const TICK: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Tcp,
    Rdma,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Rdma => "RDMA",
        }
    }

    pub(crate) fn start(self, options: &Options) -> Result<Box<dyn Transport>, Error> {
        match self {
            Self::Tcp => Ok(Box::new(crate::tcp::Tcp::new(*options))),
            Self::Rdma => Ok(Box::new(crate::rdma::Rdma::new(*options)?)),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address {
    pub kind: Kind,
    pub socket: SocketAddr,
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.kind.name(), self.socket)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Options {
    pub max_queue_depth: u16,
    /// The limit for each controller.
    pub max_io_queues: u16,
    pub in_capsule_bytes: u32,
    /// A power of two.
    pub max_io_bytes: u32,
    /// For TCP: a successful read is completed by its last data PDU, with no response PDU.
    pub c2h_success: bool,
    /// For RDMA: the depth of the receive queue that a reactor's connections share.
    pub max_srq_depth: u32,
    pub max_connections: u32,
    /// How long a peer may take to send its Connect, or may stall a transfer.
    pub stall_timeout_ms: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            max_queue_depth: 128,
            max_io_queues: 127,
            in_capsule_bytes: 4096,
            max_io_bytes: 128 << 10,
            c2h_success: true,
            max_srq_depth: 4096,
            max_connections: 2048,
            stall_timeout_ms: 30_000,
        }
    }
}

impl Options {
    /// The most commands that a queue can hold. All tags are below this.
    pub fn slots(&self) -> u16 {
        self.max_queue_depth.max(ADMIN_ENTRIES)
    }

    pub fn stall_ticks(&self) -> Ticks {
        clock::ticks(Duration::from_millis(self.stall_timeout_ms.into()))
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let within = |name, value: u32, min: u32, max: u32| {
            (min..=max).contains(&value).then_some(()).ok_or(InvalidArgument::OutOfRange {
                name,
                value,
                min,
                max,
            })
        };
        within("max_queue_depth", self.max_queue_depth.into(), 2, 1024)?;
        within("max_io_qpairs_per_ctrlr", self.max_io_queues.into(), 1, 4096)?;
        within("max_io_size", self.max_io_bytes, 2 * PAGE_BYTES, 1 << 20)?;
        within("in_capsule_data_size", self.in_capsule_bytes, 0, self.max_io_bytes.min(128 << 10))?;
        within("max_srq_depth", self.max_srq_depth, 1, 1 << 16)?;
        within("penstock_max_connections", self.max_connections, 2, 1 << 16)?;
        within("penstock_stall_timeout_ms", self.stall_timeout_ms, 100, 3_600_000)?;
        if !self.max_io_bytes.is_power_of_two() || !self.in_capsule_bytes.is_multiple_of(16) {
            let Self { max_io_bytes, in_capsule_bytes, .. } = *self;
            return Err(InvalidArgument::UnalignedSizes { max_io_bytes, in_capsule_bytes }.into());
        }
        Ok(())
    }
}

pub trait Transport: Send {
    /// Starts to accept connections at `address`. Port 0 picks any free port.
    fn listen(&self, address: SocketAddr, port: Port) -> Result<Box<dyn Listener>, Error>;
}

/// Dropping a listener frees its address. The target itself closes the connections that it
/// accepted.
pub trait Listener: Send {
    fn address(&self) -> SocketAddr;
}

/// The handle through which a listener registers connections with the target.
#[derive(Clone)]
pub struct Port {
    pub(crate) id: u64,
    pub(crate) kind: Kind,
    pub(crate) options: Options,
    pub(crate) shared: Arc<Shared>,
    pub(crate) reactors: reactor::Reactors,
}

impl Port {
    /// Registers a new connection. Returns `None` if it must be refused, because there are too many
    /// or the target is not serving.
    pub fn admit(&self, local: SocketAddr, peer: SocketAddr) -> Option<Admission> {
        let Self { id: port, kind, options, shared, reactors } = self;
        let may_be_own = !shared.lock().is_serving && crate::same_process::is_local(peer);
        let is_own = may_be_own && crate::same_process::connections().contains(&(peer, local));
        let admitted = shared.lock().admit(*port, *kind, (local, peer), is_own, options);
        let id = admitted.inspect_err(|error| shared.log_peer_problem(peer, error)).ok()?;
        let placement = Some(reactors.place(reactors.cores(), format!("nvmf {peer}")));
        let (kind, options, shared) = (*kind, *options, shared.clone());
        Some(Admission { id, kind, options, local, peer, shared, placement })
    }
}

/// A connection's entry in the target's tables. Dropping it removes the entry.
pub struct Admission {
    pub(crate) id: u64,
    pub(crate) kind: Kind,
    pub(crate) options: Options,
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    pub(crate) shared: Arc<Shared>,
    /// Counts the connection as load on its reactor. An admin queue drops it, being nearly idle.
    pub(crate) placement: Option<Placement>,
}

impl Admission {
    /// The reactor on which the connection's queue must run.
    pub fn reactor(&self) -> &Handle {
        &self.placement.as_ref().expect("only a queue gives it up").reactor
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.shared.lock().remove_connection(self.id);
    }
}

/// Wakes a transport's poller from another thread.
pub(crate) struct PollerSignal {
    is_pending: AtomicBool,
    signal: Arc<EventFd>,
}

impl PollerSignal {
    pub fn wake(&self) {
        if !self.is_pending.swap(true, Ordering::AcqRel) {
            self.signal.signal();
        }
    }
}

/// Tells a transport's poller when it must poll even its idle queues: after another thread has
/// notified one of them, and periodically for their time-outs.
pub struct PollTrigger {
    /// Each queue holds a reference to this too.
    pub(crate) poller: Arc<PollerSignal>,
    pub(crate) waker: Waker,
    next_tick: Ticks,
    period: Ticks,
    _watch: Watch<Arc<EventFd>>,
}

impl PollTrigger {
    /// `waker` is the poller's waker.
    pub fn new(waker: &Waker) -> io::Result<Self> {
        let signal = Arc::new(EventFd::new()?);
        Ok(Self {
            _watch: waker.watch(signal.clone())?,
            poller: Arc::new(PollerSignal { is_pending: false.into(), signal }),
            waker: waker.clone(),
            next_tick: 0,
            period: clock::ticks(TICK),
        })
    }

    /// Returns whether to poll every queue now. Call this on each poll, after creating any new
    /// queues.
    #[inline]
    pub fn take(&mut self, now: Ticks) -> bool {
        let is_due = now >= self.next_tick;
        if is_due {
            self.next_tick = now + self.period;
        }
        if Arc::strong_count(&self.poller) > 1 {
            self.waker.wake_at(self.next_tick);
        }
        let is_pending = &self.poller.is_pending;
        is_pending.load(Ordering::Relaxed) && is_pending.swap(false, Ordering::AcqRel) || is_due
    }
}
