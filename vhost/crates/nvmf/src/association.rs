//! Groups connections into controllers (associations): which connection may join one, and what
//! happens when one ends.
//!
//! A host that loses a queue sends its writes again on another, followed by newer writes. The old
//! writes must not overtake those. So from the moment a queue starts to close until its writes have
//! completed, it holds a fence, and the host's other queues to the subsystem wait behind it.

use crate::reservation::Host;
use crate::tables::Tables;
use crate::transport::PollerSignal;
use crate::{Kind, Options};
use fabrics::{ANY_CONTROLLER, Connect, ConnectData, nqn};
use nvme_spec::Status;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use uuid::Uuid;

/// Lets another thread tell a queue that the shared tables have changed.
pub(crate) struct QueueNotifier {
    pub has_changes: AtomicBool,
    pub poller: Arc<PollerSignal>,
}

impl QueueNotifier {
    pub fn notify(&self) {
        self.has_changes.store(true, Ordering::Release);
        self.poller.wake();
    }
}

/// The subsystem, host and controller that a queue has connected to.
#[derive(Clone)]
pub(crate) struct QueueIdentity {
    pub nqn: String,
    pub host_nqn: String,
    pub host_id: [u8; 16],
    pub controller: u16,
    pub queue: u16,
    /// The fence: how many of the host's closing queues may still have writes in flight.
    pub fence: Arc<AtomicUsize>,
}

impl QueueIdentity {
    pub fn host(&self) -> Host {
        Host { nqn: self.host_nqn.clone(), id: Uuid::from_bytes(self.host_id) }
    }
}

/// What the shared tables know about one connection.
pub(crate) struct ConnectionRecord {
    pub port: u64,
    kind: Kind,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// `None` until the connection has reached its reactor.
    pub notifier: Option<Arc<QueueNotifier>>,
    pub identity: Option<QueueIdentity>,
    pub is_closing: bool,
    holds_fence: bool,
}

pub(crate) struct Controller {
    pub host_nqn: String,
    pub host_id: [u8; 16],
    pub port: u64,
    source: IpAddr,
    pub is_ready: bool,
    /// Whether the host has turned the volatile write cache off.
    pub writes_through: bool,
    /// The connection ID of each queue, by queue ID.
    pub queues: BTreeMap<u16, u64>,
    /// The namespaces that have changed since the host last read the Changed Namespace List.
    pub changed: BTreeSet<u32>,
    /// The UUIDs of removed namespaces, each kept until the host identifies that ID again. Until
    /// then the host's commands may still be meant for the old namespace, and must not reach a new
    /// one with the same ID.
    pub removed: BTreeMap<u32, Uuid>,
}

/// Why the target closes a new connection before reading from it.
#[derive(Debug, thiserror::Error)]
pub(crate) enum AdmitError {
    #[error("refused, since the target is starting or stopping")]
    NotServing,
    #[error("refused, since penstock_max_connections is reached")]
    TooManyConnections,
}

/// Why a Connect command fails. The text goes to the log.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ConnectError {
    #[error("its Connect is malformed")]
    Malformed(Status),
    #[error("a name in its Connect is no NQN")]
    BadName { offset: usize },
    #[error(transparent)]
    NoMemory(std::io::Error),
    #[error("its listener is closing")]
    ListenerClosing,
    #[error("no subsystem {0:?} has this listener")]
    NoSubsystem(String),
    #[error("{host_nqn:?} may not use {nqn}; nvmf_subsystem_add_host allows it")]
    HostNotAllowed { host_nqn: String, nqn: String },
    #[error("a queue has 2 to {max_entries} entries")]
    QueueSize { max_entries: u16 },
    #[error("its queue id is too high")]
    QueueId,
    #[error("it asks for a static controller")]
    StaticController,
    #[error("no controller id is free")]
    NoFreeControllerId,
    #[error("it has no such controller")]
    NoController,
    #[error("its controller is not enabled")]
    ControllerDisabled,
}

impl ConnectError {
    /// The completion's status and result. For an invalid parameter, the result has the field's
    /// offset, and bit 16 is set if the field is in the data and not in the command.
    pub fn response(&self) -> (Status, u64) {
        let in_command = |offset: usize| (Status::CONNECT_INVALID_PARAMETER, offset as u64);
        let in_data = |offset: usize| in_command(1 << 16 | offset);
        match *self {
            Self::Malformed(status) => (status, 0),
            Self::BadName { offset } => in_data(offset),
            Self::NoMemory(_) | Self::ListenerClosing | Self::NoFreeControllerId => {
                (Status::CONNECT_BUSY, 0)
            }
            Self::NoSubsystem(_) => in_data(ConnectData::SUBNQN_OFFSET),
            Self::HostNotAllowed { .. } => (Status::CONNECT_INVALID_HOST, 0),
            Self::QueueSize { .. } => in_command(Connect::SQSIZE_OFFSET),
            Self::QueueId => in_command(Connect::QID_OFFSET),
            Self::StaticController | Self::NoController => in_data(ConnectData::CNTLID_OFFSET),
            Self::ControllerDisabled => (Status::SEQUENCE_ERROR, 0),
        }
    }
}

impl Tables {
    pub fn admit(
        &mut self,
        port: u64,
        kind: Kind,
        (local, peer): (SocketAddr, SocketAddr),
        is_own: bool,
        options: &Options,
    ) -> Result<u64, AdmitError> {
        let max = options.max_connections as usize;
        if !self.is_serving && !is_own {
            return Err(AdmitError::NotServing);
        } else if self.connections.values().filter(|it| it.kind == kind).count() >= max {
            return Err(AdmitError::TooManyConnections);
        }
        self.make_room_for_anonymous(kind, max.div_ceil(4));
        self.last_id += 1;
        let (notifier, identity) = (None, None);
        let connection = ConnectionRecord {
            port,
            kind,
            local,
            peer,
            notifier,
            identity,
            is_closing: false,
            holds_fence: false,
        };
        self.connections.insert(self.last_id, connection);
        Ok(self.last_id)
    }

    /// Limits the anonymous connections, which are those that have not connected yet or are for
    /// discovery. Anyone can open one. Refusing new ones would shut out allowed hosts, which start
    /// out anonymous too, so the peer address with the most loses its oldest instead.
    fn make_room_for_anonymous(&mut self, kind: Kind, max: usize) {
        let is_anonymous = |it: &ConnectionRecord| {
            let has_joined =
                it.identity.as_ref().is_some_and(|identity| identity.nqn != nqn::DISCOVERY);
            it.kind == kind && !it.is_closing && !has_joined
        };
        let anonymous =
            || self.connections.iter().filter(|(_, connection)| is_anonymous(connection));
        if anonymous().count() < max {
            return;
        }
        let mut counts = BTreeMap::<IpAddr, usize>::new();
        anonymous().for_each(|(_, it)| *counts.entry(it.peer.ip()).or_default() += 1);
        let evicted = anonymous().max_by_key(|(id, it)| (counts[&it.peer.ip()], Reverse(**id)));
        self.disconnect(*evicted.expect("they were counted").0);
    }

    pub fn connection(&mut self, id: u64) -> &mut ConnectionRecord {
        self.connections.get_mut(&id).expect("a record stays until its admission is dropped")
    }

    /// The controller of a connection that has connected and is not closing.
    pub fn controller(&mut self, id: u64) -> Option<&mut Controller> {
        let connection = self.connections.get(&id).filter(|it| !it.is_closing)?;
        let identity = connection.identity.as_ref()?;
        self.subsystems.get_mut(&identity.nqn)?.controllers.get_mut(&identity.controller)
    }

    pub fn connect(
        &mut self,
        id: u64,
        connect: &Connect,
        data: &ConnectData,
        options: &Options,
    ) -> Result<QueueIdentity, ConnectError> {
        let ConnectData { subsystem_nqn: name, host_nqn, .. } = data;
        let ConnectionRecord { port, is_closing, .. } = *self.connection(id);
        if is_closing || !self.ports.contains_key(&port) {
            return Err(ConnectError::ListenerClosing);
        }
        let found = self.subsystems.get(name);
        let Some(subsystem) = found.filter(|it| it.is_discovery() || it.ports.contains(&port))
        else {
            return Err(ConnectError::NoSubsystem(name.clone()));
        };
        if !subsystem.allows(host_nqn) {
            return Err(ConnectError::HostNotAllowed {
                host_nqn: host_nqn.clone(),
                nqn: name.clone(),
            });
        }
        let is_admin = connect.qid == 0;
        let entries = if is_admin { options.slots() } else { options.max_queue_depth };
        if !(1..entries).contains(&connect.sqsize.get()) {
            return Err(ConnectError::QueueSize { max_entries: entries });
        }
        let controller = if is_admin {
            self.new_controller(id, data)?
        } else if subsystem.is_discovery() || connect.qid.get() > options.max_io_queues {
            return Err(ConnectError::QueueId);
        } else {
            self.join_controller(id, connect.qid.get(), data)?
        };
        let fences = &mut self.subsystems.get_mut(name).expect("it was found").fences;
        fences.retain(|_, fence| fence.strong_count() > 0);
        let fence = fences.get(host_nqn).and_then(Weak::upgrade).unwrap_or_default();
        fences.insert(host_nqn.clone(), Arc::downgrade(&fence));
        let (nqn, host_nqn) = (name.clone(), host_nqn.clone());
        let (host_id, queue) = (data.host_id, connect.qid.get());
        let identity = QueueIdentity { nqn, host_nqn, host_id, controller, queue, fence };
        self.connection(id).identity = Some(identity.clone());
        Ok(identity)
    }

    fn new_controller(&mut self, id: u64, data: &ConnectData) -> Result<u16, ConnectError> {
        if data.controller_id != ANY_CONTROLLER {
            return Err(ConnectError::StaticController);
        }
        let ConnectionRecord { port, peer, .. } = *self.connection(id);
        let new = Controller {
            host_nqn: data.host_nqn.clone(),
            host_id: data.host_id,
            port,
            source: peer.ip(),
            is_ready: false,
            writes_through: false,
            queues: [(0, id)].into(),
            changed: BTreeSet::new(),
            removed: BTreeMap::new(),
        };
        // A host that connects again on the same path has abandoned its old association, even if we
        // have not noticed. Commands that are still on their way from that one must never be
        // executed.
        let subsystem = &self.subsystems[&data.subsystem_nqn];
        let is_replaced = |old: &&Controller| {
            (&old.host_nqn, old.host_id, old.port, old.source)
                == (&new.host_nqn, new.host_id, new.port, new.source)
        };
        let old = subsystem.controllers.values().find(is_replaced);
        if let Some(admin) = old.filter(|_| !subsystem.is_discovery()).map(|it| it.queues[&0]) {
            self.disconnect(admin);
        }
        let subsystem = self.subsystems.get_mut(&data.subsystem_nqn).expect("it was found");
        let controller = subsystem.free_controller_id().ok_or(ConnectError::NoFreeControllerId)?;
        subsystem.controllers.insert(controller, new);
        Ok(controller)
    }

    fn join_controller(
        &mut self,
        id: u64,
        queue: u16,
        data: &ConnectData,
    ) -> Result<u16, ConnectError> {
        let port = self.connection(id).port;
        let subsystem = self.subsystems.get_mut(&data.subsystem_nqn).expect("it was found");
        let controller = (subsystem.controllers.get_mut(&data.controller_id))
            .filter(|it| it.host_nqn == data.host_nqn && it.host_id == data.host_id)
            .filter(|it| it.port == port)
            .ok_or(ConnectError::NoController)?;
        if !controller.is_ready {
            return Err(ConnectError::ControllerDisabled);
        }
        // The host has closed the previous queue with this ID, and its reactor has not noticed yet.
        if let Some(old) = controller.queues.get(&queue).copied() {
            self.disconnect(old);
        }
        let subsystem = self.subsystems.get_mut(&data.subsystem_nqn).expect("it was found");
        let controller = subsystem.controllers.get_mut(&data.controller_id).expect("it was found");
        controller.queues.insert(queue, id);
        Ok(data.controller_id)
    }

    /// Tells a connection to close. Closing an admin queue also ends its controller and I/O queues.
    pub fn disconnect(&mut self, id: u64) {
        let connection = self.connection(id);
        if std::mem::replace(&mut connection.is_closing, true) {
            return;
        }
        connection.notifier.iter().for_each(|notifier| notifier.notify());
        let Some(identity) = connection.identity.clone() else { return };
        if identity.queue > 0 {
            connection.holds_fence = true;
            identity.fence.fetch_add(1, Ordering::SeqCst);
        }
        let Some(subsystem) = self.subsystems.get_mut(&identity.nqn) else { return };
        if identity.queue == 0 {
            let controller = subsystem.controllers.remove(&identity.controller);
            controller.iter().flat_map(|it| it.queues.values()).for_each(|&id| self.disconnect(id));
        } else if let Some(controller) = subsystem.controllers.get_mut(&identity.controller) {
            controller.queues.remove(&identity.queue);
        }
    }

    /// Ends the same host's other controllers that have I/O queues, on any path.
    pub fn disconnect_other_controllers(&mut self, identity: &QueueIdentity) {
        let controllers = &self.subsystems[&identity.nqn].controllers;
        let own = &controllers[&identity.controller];
        let is_other = |&(&id, it): &(&u16, &Controller)| {
            id != identity.controller
                && (&it.host_nqn, it.host_id) == (&own.host_nqn, own.host_id)
                && it.queues.len() > 1
        };
        let admins: Vec<_> =
            controllers.iter().filter(is_other).map(|it| it.1.queues[&0]).collect();
        admins.into_iter().for_each(|admin| self.disconnect(admin));
    }

    /// Disconnects the connections that `matches` selects. Returns their IDs, including those that
    /// were closing already.
    pub fn disconnect_all(&mut self, matches: impl Fn(&ConnectionRecord) -> bool) -> Vec<u64> {
        let matching = self.connections.iter().filter(|(_, connection)| matches(connection));
        let ids: Vec<_> = matching.map(|(&id, _)| id).collect();
        ids.iter().for_each(|&id| self.disconnect(id));
        ids
    }

    /// Releases a closing connection's hold on the fence. It must have no write in flight.
    pub fn lower_fence(&mut self, id: u64) {
        let connection = self.connection(id);
        if std::mem::take(&mut connection.holds_fence) {
            let fence = connection.identity.as_ref().expect("it raised the fence").fence.clone();
            if fence.fetch_sub(1, Ordering::SeqCst) == 1 {
                self.notify(|identity| Arc::ptr_eq(&identity.fence, &fence));
            }
        }
    }

    pub fn remove_connection(&mut self, id: u64) {
        self.disconnect(id);
        self.lower_fence(id);
        self.connections.remove(&id);
    }

    pub fn notify(&self, matches: impl Fn(&QueueIdentity) -> bool) {
        let matching =
            self.connections.values().filter(|it| it.identity.as_ref().is_some_and(&matches));
        matching.flat_map(|connection| &connection.notifier).for_each(|notifier| notifier.notify());
    }
}
