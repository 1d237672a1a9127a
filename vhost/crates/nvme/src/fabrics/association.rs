//! An association: one controller of a remote subsystem, from its admin queue's Connect until it
//! ends. It is never used again after an error, so no state of an old connection reaches a new one.

use super::admin::{Latch, Queue, wait_for_any};
use super::link::{Link, MAX_PAYLOAD_BYTES};
use super::path::Subsystem;
use super::{Endpoint, Settings, endpoint};
use crate::identify::{self, unless_refused};
use crate::transport::{Admin, wait};
use crate::{Error, Health, Identity, Options, RemoteError};
use fabrics::{ANY_CONTROLLER, Connect, ConnectData, Property, vendor};
use nvme_spec::dwords::feature;
use nvme_spec::identify::{IdentifyController, NamespaceList, cns};
use nvme_spec::register::{self, Capabilities};
use nvme_spec::{ALL_NAMESPACES, Command, Completion, Status, log, opcode, text};
use rustix::event::{PollFd, PollFlags};
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, RwLock};
use std::time::{Duration, Instant};
use uuid::Uuid;

const ADMIN_ENTRIES: u16 = 32;
const MIN_ENTRIES: u16 = 4;
const MAX_ENTRIES: u16 = 256;
/// The longest keep-alive time-out that we accept from a target, unless we asked for a longer one.
const MAX_CLAIMED_MS: u32 = 60_000;

#[derive(Default)]
struct BlockedNamespaces {
    /// IDs whose namespace the target has removed or replaced.
    gone: Vec<u32>,
    /// Namespaces that another host has taken from a guest of ours.
    preempted: BTreeSet<u32>,
}

pub(super) struct Association {
    endpoint: Endpoint,
    subnqn: String,
    admin: Mutex<Queue>,
    /// The time-out of admin commands other than keep-alives.
    timeout: Duration,
    in_capsule_bytes: usize,
    /// The namespaces that must get no command, and a flag that tells without the lock whether
    /// there are any.
    blocked: (RwLock<BlockedNamespaces>, AtomicBool),
    /// Whether the target supports reservations and granted a spare I/O queue for their commands.
    has_reservations: bool,
    /// The spare I/O queue, which is connected when it is first needed.
    spare_queue: Mutex<Option<Queue>>,
    /// Each namespace's RESCAP field, as of the last Identify.
    reservation_capabilities: Mutex<BTreeMap<u32, u8>>,
    pub controller_id: u16,
    /// The most entries that an I/O queue may have.
    pub entries: u16,
    /// Whether writes may stay in a volatile cache.
    pub has_cache: bool,
    /// Whether the controller identifies itself with [`vendor::ControllerInfo`].
    pub is_penstock: bool,
    /// Identifies the target's process, if the target has the extensions in [`vendor`].
    pub target_instance: Option<Uuid>,
    pub keep_alive_timeout: Duration,
    /// For how long after we stop sending the target may still execute one of our commands.
    pub time_to_stop: Duration,
    /// When the target answered the Connect.
    pub since: Instant,
    /// Any thread that finds the association unusable sets this.
    pub closed: Latch,
}

/// Connects an admin or I/O queue. Returns it with the controller's ID.
fn open_queue(
    endpoint: &Endpoint,
    queue: endpoint::Queue,
    keep_alive_ms: u32,
    settings: &Settings,
    stop: &Latch,
) -> Result<(Queue, u16), Error> {
    let Settings { subnqn, hostnqn, connect_timeout, .. } = settings;
    let mut opened = Queue::new(endpoint.connect(queue, *connect_timeout)?);
    let connect = Connect::command(queue.id, queue.entries - 1, keep_alive_ms);
    let data = ConnectData {
        host_id: settings.host_id().into_bytes(),
        controller_id: queue.controller_id,
        subsystem_nqn: subnqn.clone(),
        host_nqn: hostnqn.clone(),
    };
    let done = opened.execute(connect, &mut data.encode(), stop, *connect_timeout)?;
    let (status, result) = (done.status().code(), done.result.get());
    let (controller_id, authentication_required) = (result as u16, (result >> 16) as u16);
    Err(Error::Remote(match status {
        0 if authentication_required == 0 => return Ok((opened, controller_id)),
        0 => RemoteError::NeedsAuthentication,
        _ if status == Status::CONNECT_INVALID_HOST.code() => {
            RemoteError::HostNotAllowed { hostnqn: hostnqn.clone() }
        }
        _ if status == Status::CONNECT_INVALID_PARAMETER.code() && queue.id == 0 => {
            RemoteError::NoSuchSubsystem { subnqn: subnqn.clone() }
        }
        _ => RemoteError::QueueRefused { queue_id: queue.id, status },
    }))
}

fn result_of(command: Command, done: Completion) -> Result<u64, Error> {
    match done.status().is_success() {
        true => Ok(done.result.get()),
        false => Err(Error::Refused { opcode: command.opcode, status: done.status().code() }),
    }
}

impl Association {
    pub fn open(endpoint: Endpoint, subsystem: &Subsystem) -> Result<Self, Error> {
        let (settings, closed) = (&subsystem.settings, Latch::new()?);
        let keep_alive_ms = match subsystem.options.get().keep_alive_timeout_ms {
            0 => Options::default().keep_alive_timeout_ms,
            given => given.clamp(100, 600_000),
        };
        let queue = endpoint::Queue {
            id: 0,
            controller_id: ANY_CONTROLLER,
            entries: ADMIN_ENTRIES,
            in_capsule_bytes: 0,
        };
        let (admin, controller_id) =
            open_queue(&endpoint, queue, keep_alive_ms, settings, &closed)?;
        let mut association = Self {
            endpoint,
            subnqn: settings.subnqn.clone(),
            admin: Mutex::new(admin),
            timeout: settings.connect_timeout,
            in_capsule_bytes: 0,
            blocked: Default::default(),
            has_reservations: false,
            spare_queue: Mutex::default(),
            reservation_capabilities: Mutex::default(),
            controller_id,
            entries: 0,
            has_cache: true,
            is_penstock: false,
            target_instance: None,
            keep_alive_timeout: Duration::from_millis(keep_alive_ms.into()),
            time_to_stop: Duration::ZERO,
            since: Instant::now(),
            closed,
        };
        association.enable()?;
        association.read_limits(keep_alive_ms)?;
        association.has_reservations = association.has_reservations
            && (&association).request_queues(subsystem.queues + 1).is_ok();
        if !association.has_reservations {
            (&association).request_queues(subsystem.queues)?;
        }
        Ok(association)
    }

    fn run(&self, command: Command, data: &mut [u8], timeout: Duration) -> Result<u64, Error> {
        result_of(
            command,
            self.admin.lock().unwrap().execute(command, data, &self.closed, timeout)?,
        )
    }

    /// Executes a reservation command on the spare I/O queue. If it gets no answer, the association
    /// ends.
    pub fn run_io(
        &self,
        command: Command,
        data: &mut [u8],
        Subsystem { queues, settings, .. }: &Subsystem,
    ) -> Result<(), Error> {
        let mut run = || {
            let mut spare = self.spare_queue.lock().unwrap();
            let queue = match &mut *spare {
                Some(queue) => queue,
                None => {
                    spare.insert(Queue::new(self.connect(queues + 1, MIN_ENTRIES, settings)?))
                }
            };
            queue.execute(command, data, &self.closed, self.timeout.max(self.keep_alive_timeout))
        };
        result_of(command, run().inspect_err(|_| self.closed.set())?).map(drop)
    }

    /// The bits of a namespace's RESCAP.
    pub fn reservation_capabilities(&self, nsid: u32) -> u8 {
        let known = self.reservation_capabilities.lock().unwrap().get(&nsid).copied();
        known.filter(|_| self.has_reservations).unwrap_or(0)
    }

    /// The NQN of the host that holds a namespace's reservation, if the target reports it.
    pub fn holder_nqn(mut self: &Self, nsid: u32) -> Option<String> {
        self.target_instance?;
        let mut log = [0; vendor::HOLDER_LOG_BYTES];
        let command = Command::get_log_page(vendor::HOLDER_LOG, nsid, log.len());
        Admin::admin(&mut self, command, &mut log).ok()?;
        text::until_nul(&log).filter(|nqn| !nqn.is_empty()).map(Into::into)
    }

    fn property(&self, property: Property) -> Result<u64, Error> {
        self.run(property.encode(), &mut [], self.timeout)
    }

    /// Writes `bits` to CC, and waits until CSTS satisfies `is_done`.
    fn configure(
        &self,
        what: &'static str,
        bits: u32,
        is_done: fn(u32) -> bool,
    ) -> Result<(), Error> {
        self.property(Property::set(register::CC, register::CC_ENABLE_NVM | bits))?;
        wait(what, self.timeout, || match self.property(Property::get(register::CSTS))? as u32 {
            status if status & register::CSTS_FATAL != 0 => Err(Error::Fatal),
            status => Ok(is_done(status).then_some(())),
        })
    }

    fn enable(&mut self) -> Result<(), Error> {
        let capabilities = Capabilities(self.property(Property::get(register::CAP))?);
        self.entries = capabilities.max_entries().min(MAX_ENTRIES.into()) as u16;
        self.configure("start", 0, |status| status & register::CSTS_READY != 0)
    }

    fn read_limits(&mut self, keep_alive_ms: u32) -> Result<(), Error> {
        let controller: IdentifyController = identify::read(&mut &*self, cns::CONTROLLER, 0)?;
        if text::until_nul(&controller.subnqn).map(str::trim_end) != Some(self.subnqn.as_str()) {
            return Err(RemoteError::WrongSubsystem { subnqn: self.subnqn.clone() }.into());
        }
        if let most_commands @ 1.. = controller.maxcmd.get() {
            self.entries = self.entries.min(most_commands.saturating_add(1));
        }
        if self.entries < MIN_ENTRIES {
            return Err(RemoteError::QueuesTooShort.into());
        }
        self.has_cache = controller.has_volatile_cache();
        self.has_reservations = controller.supports(IdentifyController::ONCS_RESERVATIONS);
        let penstock = vendor::ControllerInfo::of(&controller);
        self.is_penstock = penstock.is_some();
        self.target_instance =
            penstock.map(|info| Uuid::from_bytes(info.instance)).filter(|uuid| !uuid.is_nil());
        self.in_capsule_bytes = controller.in_capsule_bytes().min(MAX_PAYLOAD_BYTES);

        // This follows the rules of revision 2.1 for a loss of communication. A keep-alive that is
        // still in the network may restart the target's timer once, which makes two periods. If
        // ordinary commands restart the timer too, it is three.
        let get_timer = Command::get_feature(feature::KEEP_ALIVE_TIMER);
        let stated_ms = unless_refused((&*self).admin(get_timer, &mut []))?.unwrap_or(0);
        let granularity_ms = u32::from(controller.kas.get()) * 100;
        let rounded_ms = keep_alive_ms.next_multiple_of(granularity_ms.max(1));
        let timer_ms = stated_ms.max(rounded_ms).min(MAX_CLAIMED_MS).max(keep_alive_ms);
        let by_traffic = controller.ctratt.get() & IdentifyController::CTRATT_TRAFFIC_KEEPS_ALIVE;
        let timers = if by_traffic != 0 { 3 } else { 2 };
        let quiesce_ms = u32::from(controller.cqt.get());
        self.time_to_stop = Duration::from_millis((timers * timer_ms + quiesce_ms).into());

        let enable_events = Command::set_feature(feature::ASYNC_EVENTS, feature::NAMESPACE_EVENTS);
        if controller.oaes.get() & feature::NAMESPACE_EVENTS != 0
            && unless_refused((&*self).admin(enable_events, &mut []))?.is_some()
        {
            self.admin.lock().unwrap().request_event()?;
        }
        Ok(())
    }

    pub fn identify(mut self: &Self) -> Result<Identity, Error> {
        let mut identity = Identity::read(&mut self)?;
        for namespace in &mut identity.namespaces {
            if self.is_penstock {
                namespace.deallocates = true;
            } else if self.has_cache {
                // Linux's target ignores FUA on Write Zeroes, so a power cut would undo it.
                (namespace.has_write_zeroes, namespace.zeroes_deallocate) = (false, false);
            }
        }
        *self.reservation_capabilities.lock().unwrap() =
            identity.namespaces.iter().map(|it| (it.id, it.reservation_capabilities)).collect();
        let max_transfer_bytes = identity.max_transfer_bytes.min(MAX_PAYLOAD_BYTES);
        Ok(Identity { max_transfer_bytes, ..identity })
    }

    pub fn health(mut self: &Self) -> Result<Health, Error> {
        Health::read(&mut self)
    }

    pub fn address(&self) -> SocketAddr {
        self.endpoint.address()
    }

    /// Call this only if the target has a `target_instance`.
    pub fn end_other_controllers(mut self: &Self) -> Result<(), Error> {
        Admin::admin(&mut self, Command::set_feature(vendor::END_OTHER_CONTROLLERS, 0), &mut [])
            .map(drop)
    }

    fn change_blocked(&self, change: impl FnOnce(&mut BlockedNamespaces)) {
        let blocked = &mut *self.blocked.0.write().unwrap();
        change(blocked);
        let has_any = !(blocked.gone.is_empty() && blocked.preempted.is_empty());
        self.blocked.1.store(has_any, Ordering::Release);
    }

    pub fn set_gone(&self, ids: Vec<u32>) {
        self.change_blocked(|blocked| blocked.gone = ids);
    }

    pub fn set_preempted(&self, nsid: u32, is_preempted: bool) {
        self.change_blocked(|BlockedNamespaces { preempted, .. }| {
            let _ = if is_preempted { preempted.insert(nsid) } else { preempted.remove(&nsid) };
        });
    }

    /// Whether a namespace must get no command.
    #[inline]
    pub fn is_blocked(&self, nsid: u32) -> bool {
        self.blocked.1.load(Ordering::Acquire) && self.why_blocked(nsid).is_some()
    }

    #[cold]
    pub fn why_blocked(&self, nsid: u32) -> Option<&'static str> {
        let blocked = self.blocked.0.read().unwrap();
        if blocked.gone.contains(&nsid) {
            return Some("its target has removed or replaced the namespace");
        }
        let text = "another host has taken the namespace; stop its guest here";
        blocked.preempted.contains(&nsid).then_some(text)
    }

    /// Connects I/O queue `id`, which counts from 1.
    pub fn connect(
        &self,
        id: u16,
        entries: u16,
        settings: &Settings,
    ) -> Result<Box<dyn Link>, Error> {
        let Self { controller_id, in_capsule_bytes, .. } = *self;
        let queue = endpoint::Queue { id, controller_id, entries, in_capsule_bytes };
        let (opened, _) = open_queue(&self.endpoint, queue, 0, settings, &self.closed)?;
        Ok(opened.link.expect("it has had no error"))
    }

    pub fn keep_alive(&self) -> Result<(), Error> {
        match self.run(Command::new(opcode::KEEP_ALIVE, 0), &mut [], self.keep_alive_timeout) {
            Err(Error::Timeout(_)) => Err(Error::Timeout("answer a keep-alive")),
            other => other.map(drop),
        }
    }

    /// Watches the admin queue for up to `period`. Returns whether the target has announced a
    /// change of its namespaces.
    pub fn wait_for_change(mut self: &Self, period: Duration) -> Result<bool, Error> {
        /// This pause keeps a target from occupying the thread with a stream of events.
        const PAUSE: Duration = Duration::from_millis(10);
        let deadline = Instant::now() + period;
        self.closed.wait(PAUSE);
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            let listening = self.admin.lock().unwrap().listen()?;
            if self.closed.is_set() {
                return Err(super::LinkError::Closed.into());
            }
            if self.admin.lock().unwrap().event.is_some() {
                break;
            }
            if let Some((fd, events)) = &listening {
                let closed = PollFd::new(self.closed.signal(), PollFlags::IN);
                wait_for_any(&mut [PollFd::new(fd, *events), closed], Some(left));
            }
        }
        let event = self.admin.lock().unwrap().event.take();
        if !event.is_some_and(|it| it.status().is_success()) {
            return Ok(false);
        }
        // The target sends no further event of this type until the log page has been read.
        let mut list = [0; NamespaceList::BYTES];
        let command =
            Command::get_log_page(log::lid::CHANGED_NAMESPACES, ALL_NAMESPACES, list.len());
        unless_refused(Admin::admin(&mut self, command, &mut list))?;
        self.admin.lock().unwrap().request_event()?;
        Ok(true)
    }

    /// Sends a shutdown notification, and waits until the controller reports that it is complete.
    pub fn shut_down(&self) -> Result<(), Error> {
        self.configure("shut down", register::CC_SHUTDOWN_NORMAL, |status| {
            status & register::CSTS_SHUTDOWN == register::CSTS_SHUTDOWN_DONE
        })
    }

    /// Once this returns, the admin queue sends nothing more.
    pub fn close(&self) {
        self.closed.set();
        self.admin.lock().unwrap().link = None;
        self.spare_queue.lock().unwrap().iter_mut().for_each(|queue| queue.link = None);
    }
}

impl Admin for &Association {
    fn has_other_command_sets(&self) -> bool {
        true
    }

    fn subsystem(&self) -> Option<&str> {
        Some(&self.subnqn)
    }

    fn admin(&mut self, command: Command, into: &mut [u8]) -> Result<u32, Error> {
        self.run(command, into, self.timeout).map(|result| result as u32)
    }
}
