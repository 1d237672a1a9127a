//! A subsystem: its namespaces, the hosts that may use them, and the listeners that lead to it.

use crate::association::Controller;
use crate::reservation::Reservation;
use crate::{Address, Duplicate, Error, InvalidArgument, ReservationState};
use bdev::{Bdev, Claim, WriterLock};
use fabrics::nqn;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use uuid::Uuid;

/// This many fit in one Active Namespace List.
pub(crate) const MAX_NAMESPACES: u32 = 1024;
/// Higher controller IDs are reserved by the specification.
pub(crate) const MAX_CONTROLLER_ID: u16 = 0xffef;
/// How long a new namespace waits for its writer lock, since the previous writer may have only just
/// ended.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);
const LOCK_RETRY_PERIOD: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Settings {
    pub nqn: String,
    pub serial: String,
    pub model: String,
    pub allows_any_host: bool,
    pub max_namespaces: u32,
    pub min_controller_id: u16,
    pub max_controller_id: u16,
}

impl Settings {
    /// The default settings, which allow no host. The serial number is derived from the NQN, so all
    /// targets agree on it.
    pub fn new(nqn: String) -> Self {
        let digits = Uuid::new_v5(&Uuid::NAMESPACE_OID, nqn.as_bytes()).simple().to_string();
        Self {
            nqn,
            serial: digits[..20].into(),
            model: "Penstock".into(),
            allows_any_host: false,
            max_namespaces: MAX_NAMESPACES,
            min_controller_id: 1,
            max_controller_id: MAX_CONTROLLER_ID,
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        nqn::check(&self.nqn)?;
        let invalid = |error| Err(Error::Invalid(error));
        for (name, text, max) in
            [("serial_number", &self.serial, 20), ("model_number", &self.model, 40)]
        {
            if text.len() > max || !text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
                return invalid(InvalidArgument::Text { name, text: text.clone(), max_len: max });
            }
        }
        let Self { max_namespaces, min_controller_id: min, max_controller_id: max, .. } = *self;
        if !(1..=MAX_NAMESPACES).contains(&max_namespaces) {
            return invalid(InvalidArgument::OutOfRange {
                name: "max_namespaces",
                value: max_namespaces,
                min: 1,
                max: MAX_NAMESPACES,
            });
        }
        if min == 0 || min > max || max > MAX_CONTROLLER_ID {
            return invalid(InvalidArgument::ControllerIds { min, max });
        }
        Ok(())
    }
}

/// How a bdev appears to hosts. They recognise it by these identifiers, on any path and after a
/// restart.
#[derive(Clone)]
pub struct NamespaceSpec {
    pub bdev: Arc<Bdev>,
    pub uuid: Uuid,
    pub nguid: [u8; 16],
    /// All zeroes if the namespace has no EUI-64.
    pub eui64: [u8; 8],
    pub read_only: bool,
    /// If set, the namespace takes no writer lock, so that another target can serve the same
    /// storage.
    pub is_unlocked: bool,
}

impl NamespaceSpec {
    /// Takes the bdev's writer lock, which keeps other daemons' guests and exports from writing to
    /// it.
    pub(crate) fn lock_writer(&self) -> Result<Option<WriterLock>, Error> {
        if self.read_only || self.is_unlocked || self.bdev.read_only() {
            return Ok(None);
        }
        let deadline = Instant::now() + LOCK_TIMEOUT;
        loop {
            match self.bdev.backend().lock_writer(0..self.bdev.size_bytes()) {
                Err(error) if error.errno() == libc::EBUSY && Instant::now() < deadline => {
                    std::thread::sleep(LOCK_RETRY_PERIOD);
                }
                result => return Ok(result?),
            }
        }
    }
}

/// Each queue that has a channel to the bdev holds a reference, so the claim outlasts all requests.
pub(crate) struct Namespace {
    pub spec: NamespaceSpec,
    writer_lock: Mutex<Option<WriterLock>>,
    pub claim: Claim,
    pub reservation: Arc<Reservation>,
    /// A number that no other namespace in this process has ever had.
    pub serial: u64,
}

impl Namespace {
    pub fn new(
        spec: NamespaceSpec,
        claim: Claim,
        writer_lock: Option<WriterLock>,
        reservation: Reservation,
    ) -> Self {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);
        let serial = NEXT_SERIAL.fetch_add(1, Ordering::Relaxed);
        Self {
            spec,
            writer_lock: writer_lock.into(),
            claim,
            reservation: reservation.into(),
            serial,
        }
    }

    /// Call this once no request is in flight. It may wait for the network, so it cannot be left to
    /// whoever drops the namespace last, which may be a reactor.
    pub fn unlock_writer(&self) {
        self.writer_lock.lock().unwrap().take();
    }

    pub fn is_read_only(&self) -> bool {
        self.claim.read_only() || self.spec.bdev.read_only()
    }
}

pub(crate) struct Subsystem {
    pub settings: Settings,
    pub hosts: BTreeSet<String>,
    pub ports: BTreeSet<u64>,
    pub namespaces: BTreeMap<u32, Arc<Namespace>>,
    pub controllers: BTreeMap<u16, Controller>,
    /// Each host's fence, by host NQN. See [`QueueIdentity`](crate::association::QueueIdentity).
    pub fences: HashMap<String, Weak<AtomicUsize>>,
    /// This starts at a random value, so that after a restart a host seldom gets an ID that it
    /// still remembers.
    next_controller: u32,
}

impl Subsystem {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            hosts: BTreeSet::new(),
            ports: BTreeSet::new(),
            namespaces: BTreeMap::new(),
            controllers: BTreeMap::new(),
            fences: HashMap::new(),
            next_controller: Uuid::new_v4().as_fields().0,
        }
    }

    pub fn is_discovery(&self) -> bool {
        self.settings.nqn == nqn::DISCOVERY
    }

    pub fn allows(&self, host: &str) -> bool {
        self.settings.allows_any_host || self.hosts.contains(host)
    }

    pub fn free_controller_id(&mut self) -> Option<u16> {
        let min = self.settings.min_controller_id;
        let count = u32::from(self.settings.max_controller_id - min) + 1;
        (0..count).find_map(|_| {
            self.next_controller = self.next_controller % count + 1;
            let id = min + (self.next_controller - 1) as u16;
            (!self.controllers.contains_key(&id)).then_some(id)
        })
    }

    pub fn check_new_namespace(&self, nsid: u32, new: &NamespaceSpec) -> Result<(), Error> {
        let Settings { nqn, max_namespaces, .. } = &self.settings;
        let shares_id = |old: &NamespaceSpec| {
            old.uuid == new.uuid
                || old.nguid == new.nguid
                || old.eui64 == new.eui64 && new.eui64 != [0; 8]
        };
        if let Some((nsid, _)) = self.namespaces.iter().find(|(_, old)| shares_id(&old.spec)) {
            return Err(Duplicate::NamespaceIdentifier { nqn: nqn.clone(), nsid: *nsid }.into());
        }
        match nsid {
            nsid if self.namespaces.contains_key(&nsid) => {
                Err(Duplicate::Namespace { nqn: nqn.clone(), nsid }.into())
            }
            nsid if (1..=*max_namespaces).contains(&nsid) => Ok(()),
            nsid => {
                Err(InvalidArgument::NamespaceId { nqn: nqn.clone(), nsid, max: *max_namespaces }
                    .into())
            }
        }
    }
}

/// A copy of a subsystem's state.
pub struct SubsystemView {
    pub settings: Settings,
    pub hosts: Vec<String>,
    pub listeners: Vec<Address>,
    pub namespaces: Vec<(u32, NamespaceSpec)>,
    /// By namespace id.
    pub reservations: BTreeMap<u32, ReservationState>,
    pub controllers: Vec<ControllerView>,
}

pub struct ControllerView {
    pub id: u16,
    pub host_nqn: String,
    pub host_id: Uuid,
    pub listener: Address,
    pub queues: Vec<QueueView>,
}

pub struct QueueView {
    pub id: u16,
    pub peer: SocketAddr,
}
