//! The target's control interface: transports, subsystems and listeners. A change that takes
//! something away from hosts returns only once their requests to it have completed, so never call
//! these methods on a reactor.

use crate::association::{ConnectionRecord, QueueIdentity};
use crate::reservation::{self, Reservation};
use crate::subsystem::{Namespace, NamespaceSpec, Settings, Subsystem, SubsystemView};
use crate::tables::Shared;
use crate::transport::{Listener, Port, Transport};
use crate::{Address, Duplicate, Error, Kind, Missing, Options};
use bdev::{Access, Bdev};
use fabrics::nqn;
use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use uuid::Uuid;

/// The transports and listeners. Reactors never use these, so their lock may be held across system
/// calls.
#[derive(Default)]
struct Network {
    transports: Vec<(Kind, Options, Box<dyn Transport>)>,
    /// The listeners by port ID. Subsystems with the same address share one.
    listeners: HashMap<u64, Box<dyn Listener>>,
}

pub struct Target {
    reactors: reactor::Reactors,
    shared: Arc<Shared>,
    network: Mutex<Network>,
}

/// Returns whether `is_done` came true in time.
fn wait_until(timeout: Option<Duration>, is_done: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !is_done() {
        if timeout.is_some_and(|timeout| start.elapsed() >= timeout) {
            return false;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    true
}

fn connected_as(matches: impl Fn(&QueueIdentity) -> bool) -> impl Fn(&ConnectionRecord) -> bool {
    move |connection| connection.identity.as_ref().is_some_and(&matches)
}

impl Target {
    /// The target refuses other processes until [`resume`](Self::resume) is called, because a host
    /// that saw half of the configuration would drop its disks.
    pub fn new(reactors: reactor::Reactors) -> Self {
        Self { reactors, shared: Arc::new(Shared::new()), network: Mutex::default() }
    }

    pub fn resume(&self) {
        self.shared.lock().is_serving = true;
    }

    /// Closes other processes' connections and refuses new ones. Returns whether their requests
    /// ended in time.
    pub fn suspend(&self, timeout: Option<Duration>) -> bool {
        self.shared.lock().is_serving = false;
        if self.shared.lock().connections.is_empty() {
            return true;
        }
        let own = crate::same_process::connections();
        let closing = self.shared.lock().disconnect_all(|it| !own.contains(&(it.peer, it.local)));
        self.wait_for(&closing, timeout)
    }

    /// Releases every bdev and address. Saved reservations are kept.
    pub fn clear(&self) {
        for SubsystemView { settings, listeners, .. } in self.subsystems() {
            listeners.iter().for_each(|it| drop(self.remove_listener(&settings.nqn, *it)));
            let _ = self.close_subsystem(&settings.nqn);
        }
    }

    fn wait_for(&self, connections: &[u64], timeout: Option<Duration>) -> bool {
        wait_until(timeout, || {
            let tables = self.shared.lock();
            !connections.iter().any(|id| tables.connections.contains_key(id))
        })
    }

    pub fn create_transport(&self, kind: Kind, options: Options) -> Result<(), Error> {
        options.check()?;
        let transports = &mut self.network.lock().unwrap().transports;
        if transports.iter().any(|(other, ..)| *other == kind) {
            return Err(Duplicate::Transport(kind).into());
        }
        if self.shared.reservation_changes.get().is_none() {
            let changes = reservation::start(Arc::downgrade(&self.shared))
                .map_err(|cause| Error::os("cannot start a thread", cause))?;
            self.shared.reservation_changes.get_or_init(|| changes);
        }
        transports.push((kind, options, kind.start(&options)?));
        Ok(())
    }

    pub fn transports(&self) -> Vec<(Kind, Options)> {
        let network = self.network.lock().unwrap();
        network.transports.iter().map(|(kind, options, _)| (*kind, *options)).collect()
    }

    /// The result includes the discovery subsystem.
    pub fn subsystems(&self) -> Vec<SubsystemView> {
        let tables = self.shared.lock();
        tables.subsystems.values().map(|subsystem| tables.view(subsystem)).collect()
    }

    pub fn subsystem(&self, name: &str) -> Result<SubsystemView, Error> {
        let mut tables = self.shared.lock();
        tables.subsystem(name)?;
        Ok(tables.view(&tables.subsystems[name]))
    }

    pub fn create_subsystem(&self, settings: Settings) -> Result<(), Error> {
        settings.check()?;
        let (subsystems, name) = (&mut self.shared.lock().subsystems, settings.nqn.clone());
        if subsystems.contains_key(&name) {
            return Err(Duplicate::Subsystem(name).into());
        }
        subsystems.insert(name, Subsystem::new(settings));
        Ok(())
    }

    pub fn delete_subsystem(&self, name: &str) -> Result<(), Error> {
        self.close_subsystem(name)?.namespaces.values().for_each(|it| it.reservation.forget());
        Ok(())
    }

    fn close_subsystem(&self, name: &str) -> Result<Subsystem, Error> {
        let mut tables = self.shared.lock();
        tables.nvm_subsystem(name)?;
        let closing = tables.disconnect_all(connected_as(|identity| identity.nqn == name));
        let removed = tables.subsystems.remove(name).expect("it was found");
        tables.announce_discovery();
        drop(tables);
        self.close_unused_ports();
        self.wait_for(&closing, None);
        removed.namespaces.values().for_each(|it| it.unlock_writer());
        Ok(removed)
    }

    /// Returns the namespace's ID, which is `nsid` or else the first that is free and not in
    /// `reserved`. Its reservation is saved in `folder`.
    pub fn add_namespace(
        &self,
        name: &str,
        nsid: Option<u32>,
        reserved: &[u32],
        spec: NamespaceSpec,
        folder: &Path,
    ) -> Result<u32, Error> {
        let access = if spec.read_only { Access::Read } else { Access::Write };
        let claim = spec.bdev.claim(format!("NVMe-oF subsystem {name:?}"), access)?;
        let file =
            format!("nvme-reservation-{}", Uuid::new_v5(&spec.uuid, name.as_bytes()).simple());
        let reservation = Reservation::load(folder.join(file))?;
        let writer_lock = spec.lock_writer()?;
        let mut tables = self.shared.lock();
        let subsystem = tables.nvm_subsystem(name)?;
        let is_free = |it: &u32| !subsystem.namespaces.contains_key(it) && !reserved.contains(it);
        let nsid = nsid.or_else(|| (1..).find(is_free)).expect("not all numbers are taken");
        subsystem.check_new_namespace(nsid, &spec)?;
        let namespace = Namespace::new(spec, claim, writer_lock, reservation);
        subsystem.namespaces.insert(nsid, Arc::new(namespace));
        tables.announce_namespace(name, nsid);
        Ok(nsid)
    }

    pub fn remove_namespace(&self, name: &str, nsid: u32) -> Result<(), Error> {
        let mut tables = self.shared.lock();
        let namespace = tables
            .nvm_subsystem(name)?
            .namespaces
            .remove(&nsid)
            .ok_or_else(|| Missing::Namespace { nqn: name.into(), nsid })?;
        for controller in tables.nvm_subsystem(name)?.controllers.values_mut() {
            controller.removed.entry(nsid).or_insert(namespace.spec.uuid);
        }
        tables.announce_namespace(name, nsid);
        drop(tables);
        namespace.reservation.forget();
        wait_until(None, || Arc::strong_count(&namespace) == 1);
        namespace.unlock_writer();
        Ok(())
    }

    /// Tells hosts that a bdev has a new size.
    pub fn refresh(&self, bdev: &Arc<Bdev>) {
        let mut tables = self.shared.lock();
        let mut places = Vec::new();
        for (name, subsystem) in &tables.subsystems {
            let same = subsystem.namespaces.iter().filter(|it| Arc::ptr_eq(&it.1.spec.bdev, bdev));
            places.extend(same.map(|(&nsid, _)| (name.clone(), nsid)));
        }
        places.iter().for_each(|(name, nsid)| tables.announce_namespace(name, *nsid));
    }

    pub fn add_host(&self, name: &str, host: &str) -> Result<(), Error> {
        nqn::check(host)?;
        self.change_access(name, |subsystem| {
            subsystem.hosts.insert(host.into());
            Ok(())
        })
    }

    pub fn remove_host(&self, name: &str, host: &str) -> Result<(), Error> {
        self.change_access(name, |subsystem| {
            let missing = || Missing::Host { nqn: name.into(), host: host.into() }.into();
            subsystem.hosts.remove(host).then_some(()).ok_or_else(missing)
        })
    }

    pub fn allow_any_host(&self, name: &str, allows: bool) -> Result<(), Error> {
        self.change_access(name, |subsystem| {
            subsystem.settings.allows_any_host = allows;
            Ok(())
        })
    }

    /// Changes which hosts are allowed, and disconnects those that no longer are.
    fn change_access(
        &self,
        name: &str,
        change: impl FnOnce(&mut Subsystem) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut tables = self.shared.lock();
        let subsystem = tables.nvm_subsystem(name)?;
        change(subsystem)?;
        let (is_open, hosts) = (subsystem.settings.allows_any_host, subsystem.hosts.clone());
        let is_shut_out =
            |it: &QueueIdentity| it.nqn == name && !is_open && !hosts.contains(&it.host_nqn);
        let closing = tables.disconnect_all(connected_as(is_shut_out));
        tables.announce_discovery();
        drop(tables);
        self.wait_for(&closing, None);
        Ok(())
    }

    fn port_at(&self, address: Address) -> Option<u64> {
        self.shared.lock().ports.iter().find(|(_, other)| **other == address).map(|(&id, _)| id)
    }

    pub fn add_listener(&self, name: &str, address: Address) -> Result<(), Error> {
        let mut network = self.network.lock().unwrap();
        self.shared.lock().subsystem(name)?;
        let port =
            self.port_at(address).map_or_else(|| self.open_port(&mut network, address), Ok)?;
        let mut tables = self.shared.lock();
        let is_new = tables.subsystem(name).map(|subsystem| subsystem.ports.insert(port));
        tables.announce_discovery();
        drop((tables, network));
        // The subsystem may have been deleted meanwhile, leaving the new port unused.
        self.close_unused_ports();
        is_new?
            .then_some(())
            .ok_or_else(|| Duplicate::Listener { nqn: name.into(), address }.into())
    }

    fn open_port(
        &self,
        network: &mut Network,
        Address { kind, socket }: Address,
    ) -> Result<u64, Error> {
        let found = network.transports.iter().find(|(other, ..)| *other == kind);
        let (_, options, transport) = found.ok_or(Missing::Transport(kind))?;
        let id = {
            let mut tables = self.shared.lock();
            tables.last_id += 1;
            tables.last_id
        };
        let (shared, reactors) = (self.shared.clone(), self.reactors.clone());
        let listener =
            transport.listen(socket, Port { id, kind, options: *options, shared, reactors })?;
        self.shared.lock().ports.insert(id, Address { kind, socket: listener.address() });
        network.listeners.insert(id, listener);
        Ok(id)
    }

    pub fn remove_listener(&self, name: &str, address: Address) -> Result<(), Error> {
        let port = self.port_at(address);
        let mut tables = self.shared.lock();
        let subsystem = tables.subsystem(name)?;
        let port = port
            .filter(|port| subsystem.ports.remove(port))
            .ok_or_else(|| Missing::Listener { nqn: name.into(), address })?;
        let is_of_subsystem = connected_as(|identity| identity.nqn == name);
        let closing = tables
            .disconnect_all(|connection| connection.port == port && is_of_subsystem(connection));
        tables.announce_discovery();
        drop(tables);
        self.close_unused_ports();
        self.wait_for(&closing, None);
        Ok(())
    }

    fn close_unused_ports(&self) {
        let mut network = self.network.lock().unwrap();
        let mut tables = self.shared.lock();
        let is_used = |port: &u64| tables.subsystems.values().any(|it| it.ports.contains(port));
        let unused: Vec<_> = network.listeners.extract_if(|port, _| !is_used(port)).collect();
        for (port, _) in &unused {
            tables.disconnect_all(|connection| connection.port == *port);
            tables.ports.remove(port);
        }
        // Unlock first: dropping a listener joins its thread, which may be waiting for the tables.
        drop(tables);
        drop(unused);
    }
}
