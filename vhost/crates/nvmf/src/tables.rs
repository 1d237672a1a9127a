//! The tables of subsystems, ports and connections, which all threads share under one lock.
//!
//! The lock is never held while waiting. A reactor takes it only for an admin command, after being
//! notified of a change, and for a queue's first use of a namespace.

use crate::association::ConnectionRecord;
use crate::reservation::Change;
use crate::subsystem::{ControllerView, QueueView, Settings, Subsystem, SubsystemView};
use crate::transport::ADMIN_ENTRIES;
use crate::{Address, Error, InvalidArgument, Kind, Missing};
use fabrics::{discovery, nqn};
use reactor::LogLimiter;
use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, mpsc};
use uuid::Uuid;

pub(crate) struct Tables {
    /// The subsystems by NQN, which always include the discovery subsystem.
    pub subsystems: BTreeMap<String, Subsystem>,
    pub ports: BTreeMap<u64, Address>,
    /// The connections by ID.
    pub connections: HashMap<u64, ConnectionRecord>,
    /// The last ID given to a port or a connection.
    pub last_id: u64,
    /// The discovery log's generation counter.
    pub generation: u64,
    pub is_serving: bool,
}

pub(crate) struct Shared {
    tables: Mutex<Tables>,
    ration: Mutex<LogLimiter>,
    /// The channel to the reservation thread, which starts with the first transport.
    pub reservation_changes: OnceLock<mpsc::Sender<Arc<Change>>>,
}

impl Shared {
    pub fn new() -> Self {
        let discovery = Settings { allows_any_host: true, ..Settings::new(nqn::DISCOVERY.into()) };
        let tables = Tables {
            subsystems: [(discovery.nqn.clone(), Subsystem::new(discovery))].into(),
            ports: BTreeMap::new(),
            connections: HashMap::new(),
            last_id: 0,
            generation: 0,
            is_serving: false,
        };
        Self {
            tables: tables.into(),
            ration: Mutex::default(),
            reservation_changes: OnceLock::new(),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Tables> {
        self.tables.lock().unwrap()
    }

    /// Logs something that a peer did wrong, at a limited rate.
    pub fn log_peer_problem(&self, peer: SocketAddr, reason: &dyn Display) {
        if self.ration.lock().unwrap().take("NVMe-oF") {
            tracing::warn!("NVMe-oF host {peer}: {reason}");
        }
    }
}

impl Tables {
    pub fn subsystem(&mut self, name: &str) -> Result<&mut Subsystem, Error> {
        self.subsystems.get_mut(name).ok_or_else(|| Missing::Subsystem(name.into()).into())
    }

    /// Like `subsystem`, but rejects the discovery subsystem.
    pub fn nvm_subsystem(&mut self, name: &str) -> Result<&mut Subsystem, Error> {
        if name == nqn::DISCOVERY {
            return Err(InvalidArgument::DiscoverySubsystem.into());
        }
        self.subsystem(name)
    }

    /// Notifies a subsystem's hosts that a namespace was added, removed or changed.
    pub fn announce_namespace(&mut self, name: &str, nsid: u32) {
        let subsystem = self.subsystems.get_mut(name);
        for controller in subsystem.into_iter().flat_map(|it| it.controllers.values_mut()) {
            controller.changed.insert(nsid);
        }
        self.notify(|identity| identity.nqn == name);
    }

    pub fn announce_discovery(&mut self) {
        self.generation += 1;
        self.notify(|identity| identity.nqn == nqn::DISCOVERY);
    }

    /// The discovery entries of the subsystems that `host` may use. Each is built only when its
    /// function is called, since an entry is large. `local` is the address at which the host
    /// reached us, and replaces that of a wildcard listener.
    pub fn discover(
        &self,
        host: &str,
        local: IpAddr,
    ) -> impl Iterator<Item = impl FnOnce() -> discovery::Entry> + Clone {
        let open = self.subsystems.values().filter(move |it| !it.is_discovery() && it.allows(host));
        let listeners = open.flat_map(|it| it.ports.iter().map(move |port| (it, *port)));
        listeners.filter_map(move |(subsystem, port)| {
            let Address { kind, socket } = self.ports[&port];
            let ip = if socket.ip().is_unspecified() { local } else { socket.ip() };
            let trtype = if kind == Kind::Tcp { discovery::TCP } else { discovery::RDMA };
            let (address, nqn) = (SocketAddr::new(ip, socket.port()), &subsystem.settings.nqn);
            (ip.is_ipv4() == socket.is_ipv4()).then_some(move || {
                discovery::Entry::new(trtype, address, port as u16, nqn, ADMIN_ENTRIES)
            })
        })
    }

    pub fn view(&self, subsystem: &Subsystem) -> SubsystemView {
        let queue = |(&id, connection)| QueueView { id, peer: self.connections[connection].peer };
        let controllers = subsystem.controllers.iter().map(|(&id, it)| ControllerView {
            id,
            host_nqn: it.host_nqn.clone(),
            host_id: Uuid::from_bytes(it.host_id),
            listener: self.ports[&it.port],
            queues: it.queues.iter().map(queue).collect(),
        });
        SubsystemView {
            settings: subsystem.settings.clone(),
            hosts: subsystem.hosts.iter().cloned().collect(),
            listeners: subsystem.ports.iter().map(|port| self.ports[port]).collect(),
            namespaces: subsystem
                .namespaces
                .iter()
                .map(|(&id, it)| (id, it.spec.clone()))
                .collect(),
            reservations: (subsystem.namespaces.iter())
                .map(|(&id, it)| (id, it.reservation.state()))
                .collect(),
            controllers: controllers.collect(),
        }
    }
}
