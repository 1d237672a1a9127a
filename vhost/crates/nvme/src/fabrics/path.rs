//! One path to a subsystem. Each path has its own thread to maintain its association, so a target
//! that is slow on one path delays no keep-alive on another.

use super::admin::Latch;
use super::association::Association;
use super::{Endpoint, Settings};
use crate::{Error, Identity, Namespace, RemoteError, SharedOptions};
use reactor::EventFd;
use std::sync::{Arc, Mutex};
use std::time::Instant;

/// What the paths of a remote share.
pub(super) struct Subsystem {
    pub name: String,
    pub settings: Settings,
    pub options: SharedOptions,
    pub queues: u16,
    /// Signalled when a path goes up or down, or a namespace grows.
    pub changed: EventFd,
    /// `None` until the first association has identified the subsystem.
    pub known: Mutex<Option<KnownIdentity>>,
}

#[derive(Clone)]
pub(super) struct KnownIdentity {
    /// The namespaces have their latest sizes.
    pub identity: Identity,
    pub entries: u16,
    /// The target is known not to have restarted between the first association and this time. The
    /// proof is a chain of associations, each of which answered a keep-alive after the next one was
    /// made.
    unbroken_until: Instant,
}

impl KnownIdentity {
    fn follow_sizes(&mut self, now: &Identity) {
        for known in &mut self.identity.namespaces {
            let same = now.namespaces.iter().find(|it| it.covers(known));
            known.size_blocks = same.map_or(0, |it| it.size_blocks).max(known.size_blocks);
        }
    }
}

impl Subsystem {
    /// Fails unless a new association leads to the same data as all before it.
    fn admit(&self, association: &Association, identity: Identity) -> Result<(), Error> {
        let mut known = self.known.lock().unwrap();
        let earlier =
            known.iter().flat_map(|it| &it.identity.namespaces).map(|it| (it.id, it.uuid));
        for (id, uuid) in self.settings.namespaces.clone().into_iter().chain(earlier) {
            return Err(Error::Remote(match identity.namespaces.iter().find(|it| it.id == id) {
                None => RemoteError::NamespaceMissing(id),
                Some(now) if now.uuid != uuid => RemoteError::NamespaceReplaced(id),
                Some(_) => continue,
            }));
        }
        match &mut *known {
            Some(known) if identity.covers(&known.identity) => known.follow_sizes(&identity),
            Some(_) => return Err(Error::Changed),
            None if identity.namespaces.is_empty() => {
                return Err(RemoteError::NoUsableNamespace.into());
            }
            None => {
                let (entries, unbroken_until) = (association.entries, association.since);
                *known = Some(KnownIdentity { identity, entries, unbroken_until });
            }
        }
        match known.as_ref().is_some_and(|known| association.entries < known.entries) {
            true => Err(RemoteError::QueuesShrank.into()),
            false => Ok(()),
        }
    }

    /// Identifies the namespaces again after the target has announced a change.
    fn refresh_namespaces(&self, association: &Association) -> Result<(), Error> {
        let now = association.identify()?;
        let mut known = self.known.lock().unwrap();
        let known = known.as_mut().expect("the association was admitted");
        let is_gone = |was: &&Namespace| !now.namespaces.iter().any(|it| it.covers(was));
        let gone: Vec<_> =
            known.identity.namespaces.iter().filter(is_gone).map(|it| it.id).collect();
        association.set_gone(gone.clone());
        if !gone.is_empty() {
            tracing::warn!(
                "{}: namespaces {gone:?} are gone or changed; their requests fail",
                self.name
            );
        }
        known.follow_sizes(&now);
        self.changed.signal();
        Ok(())
    }

    /// Whether it is certain that the target did not restart between the first association and this
    /// one.
    pub fn is_unbroken(&self, association: &Association) -> bool {
        self.known.lock().unwrap().as_ref().is_some_and(|it| association.since <= it.unbroken_until)
    }

    pub fn keep_alive(&self, association: &Association) -> Result<(), Error> {
        let asked = Instant::now();
        association.keep_alive()?;
        let mut known = self.known.lock().unwrap();
        if let Some(known) = known.as_mut().filter(|it| association.since <= it.unbroken_until) {
            known.unbroken_until = known.unbroken_until.max(asked);
        }
        Ok(())
    }
}

#[derive(Default)]
struct Status {
    association: Option<Arc<Association>>,
    last_error: Option<String>,
    /// When the most recent failed attempt to connect began.
    failed_attempt: Option<Instant>,
}

pub(super) struct Path {
    pub endpoint: Endpoint,
    status: Mutex<Status>,
    ended: Latch,
}

pub struct PathReport {
    pub endpoint: Endpoint,
    /// The controller's ID, while the path is connected.
    pub controller_id: Option<u16>,
    /// Whether this path carries the I/O.
    pub is_current: bool,
    pub last_error: Option<String>,
}

impl Path {
    /// Starts the path's thread, which runs until `end` is called.
    pub fn start(endpoint: Endpoint, subsystem: Arc<Subsystem>) -> Result<Arc<Self>, Error> {
        let path = Arc::new(Self { endpoint, status: Mutex::default(), ended: Latch::new()? });
        let own = path.clone();
        std::thread::Builder::new().name("nvme-path".into()).spawn(move || own.run(&subsystem))?;
        Ok(path)
    }

    pub fn association(&self) -> Option<Arc<Association>> {
        self.status.lock().unwrap().association.clone().filter(|it| !it.closed.is_set())
    }

    pub fn last_error(&self) -> Option<String> {
        self.status.lock().unwrap().last_error.clone()
    }

    /// Whether an attempt that began after `time` has failed.
    pub fn has_failed_since(&self, time: Instant) -> bool {
        self.status.lock().unwrap().failed_attempt.is_some_and(|began| began >= time)
    }

    pub fn report(&self, current: Option<&Arc<Association>>) -> PathReport {
        let association = self.association();
        PathReport {
            endpoint: self.endpoint,
            controller_id: association.as_ref().map(|it| it.controller_id),
            is_current: association.as_ref().zip(current).is_some_and(|(a, b)| Arc::ptr_eq(a, b)),
            last_error: self.last_error(),
        }
    }

    /// Records an error, and logs it unless it repeats the previous one.
    pub fn note(&self, name: &str, error: &dyn std::fmt::Display) {
        let error = Some(error.to_string());
        let mut status = self.status.lock().unwrap();
        if status.last_error != error && !self.ended.is_set() {
            tracing::warn!("{name}: {}: {}", self.endpoint, error.as_deref().unwrap_or_default());
            status.last_error = error;
        }
    }

    pub fn end(&self) {
        self.ended.set();
        self.association().inspect(|it| it.closed.set());
    }

    fn run(&self, subsystem: &Subsystem) {
        while !self.ended.is_set() {
            let began = Instant::now();
            match self.connect(subsystem) {
                Ok(association) => {
                    let failure = self.monitor(&association, subsystem).err();
                    if let Some(error) = failure.filter(|_| !association.closed.is_set()) {
                        self.note(&subsystem.name, &error);
                    }
                    association.close();
                    self.status.lock().unwrap().association = None;
                }
                Err(error) => {
                    self.note(&subsystem.name, &error);
                    self.status.lock().unwrap().failed_attempt = Some(began);
                }
            }
            subsystem.changed.signal();
            self.ended.wait(subsystem.settings.reconnect_delay().saturating_sub(began.elapsed()));
        }
    }

    fn connect(&self, subsystem: &Subsystem) -> Result<Arc<Association>, Error> {
        let association = Association::open(self.endpoint, subsystem)?;
        subsystem.admit(&association, association.identify()?)?;
        let association = Arc::new(association);
        self.status.lock().unwrap().association = Some(association.clone());
        subsystem.changed.signal();
        Ok(association)
    }

    fn monitor(&self, association: &Association, subsystem: &Subsystem) -> Result<(), Error> {
        while !self.ended.is_set() {
            subsystem.keep_alive(association)?;
            if association.wait_for_change(association.keep_alive_timeout / 4)? {
                subsystem.refresh_namespaces(association)?;
            }
        }
        Ok(())
    }
}
