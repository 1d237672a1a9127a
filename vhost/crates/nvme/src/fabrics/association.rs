//! One controller of a remote subsystem, from its admin queue's Connect to its end. It is never
//! used again after an error, so nothing of an old connection can meet a new one.

use super::admin::{Latch, Queue, capsule, wait_for_any};
use super::link::{Link, MAX_PAYLOAD_BYTES};
use super::path::Subsystem;
use super::{Endpoint, Settings, endpoint};
use crate::command::{ALL_NAMESPACES, Command};
use crate::identify::{PAGE_BYTES, cns, unless_refused};
use crate::transport::{Admin, wait};
use crate::{Error, Health, Identity, Options};
use fabrics::field::{array, text, u16_at, u32_at};
use fabrics::{ANY_CONTROLLER, Connect, ConnectData, Property, Status, opcode, register};
use rustix::event::{PollFd, PollFlags};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, RwLock};
use std::time::{Duration, Instant};

const ADMIN_ENTRIES: u16 = 32;
const MAX_ENTRIES: u16 = 256;
/// A target's claim to a longer keep-alive time-out than this and ours is not believed.
const MAX_CLAIMED_MS: u32 = 60_000;
/// The bit for changed namespaces, among the events that a controller can report.
const NAMESPACE_EVENTS: u32 = 1 << 8;

mod feature {
    pub const EVENTS: u32 = 0x0b;
    pub const KEEP_ALIVE: u32 = 0x0f;
}

pub(super) struct Association {
    endpoint: Endpoint,
    subnqn: String,
    admin: Mutex<Queue>,
    /// For admin commands other than keep-alives.
    timeout: Duration,
    in_capsule_bytes: usize,
    /// The numbers that no longer name our namespaces, and whether there are any.
    gone: (RwLock<Vec<u32>>, AtomicBool),
    pub controller_id: u16,
    /// The most that an I/O queue may have.
    pub entries: u16,
    /// Whether writes may stay in a volatile cache.
    pub has_cache: bool,
    /// Whether the target bears [`fabrics::MARK`].
    is_penstock: bool,
    pub keep_alive_timeout: Duration,
    /// How long after we fall silent the target may still carry out a command.
    pub time_to_stop: Duration,
    /// When the target had answered the Connect.
    pub since: Instant,
    /// Set by whoever finds it of no more use.
    pub closed: Latch,
}

/// Makes a queue. Returns it with the controller's number.
fn open_queue(
    endpoint: &Endpoint,
    queue: endpoint::Queue,
    keep_alive_ms: u32,
    settings: &Settings,
    stop: &Latch,
) -> Result<(Queue, u16), Error> {
    let Settings { subnqn, hostnqn, connect_timeout, .. } = settings;
    let mut opened = Queue::new(endpoint.dial(queue, *connect_timeout)?);
    let connect = Connect {
        queue_id: queue.id,
        sq_size: queue.entries - 1,
        keep_alive_ms,
        ..Default::default()
    };
    let data = ConnectData {
        host_id: settings.host_id().into_bytes(),
        controller_id: queue.controller_id,
        subsystem_nqn: subnqn.clone(),
        host_nqn: hostnqn.clone(),
    };
    let done = opened.execute(connect.encode(), &mut data.encode(), stop, *connect_timeout)?;
    let code = done.status.code();
    Err(Error::Remote(match code {
        0 if done.result >> 16 & 0xffff == 0 => return Ok((opened, done.result as u16)),
        0 => "the target requires authentication, which this driver lacks".into(),
        _ if code == Status::CONNECT_INVALID_HOST.code() => {
            format!(
                "the target does not allow host {hostnqn}; add it there, or give another hostnqn"
            )
        }
        _ if code == Status::CONNECT_INVALID_PARAMETER.code() && queue.id == 0 => {
            format!("the target does not offer {subnqn} at this address; check subnqn")
        }
        _ => format!("the target refused queue {} with status {code:#05x}", queue.id),
    }))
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
            gone: Default::default(),
            controller_id,
            entries: 0,
            has_cache: true,
            is_penstock: false,
            keep_alive_timeout: Duration::from_millis(keep_alive_ms.into()),
            time_to_stop: Duration::ZERO,
            since: Instant::now(),
            closed,
        };
        association.enable()?;
        association.learn_limits(keep_alive_ms)?;
        (&association).ask_for_queues(subsystem.queues)?;
        Ok(association)
    }

    fn run(
        &self,
        command: fabrics::Command,
        data: &mut [u8],
        timeout: Duration,
    ) -> Result<u64, Error> {
        let done = self.admin.lock().unwrap().execute(command, data, &self.closed, timeout)?;
        match done.status.is_success() {
            true => Ok(done.result),
            false => Err(Error::Refused { opcode: command.opcode(), status: done.status.code() }),
        }
    }

    fn property(&self, property: Property) -> Result<u64, Error> {
        self.run(property.encode(), &mut [], self.timeout)
    }

    /// Configures the controller, and waits until `is_done` with its status.
    fn configure(
        &self,
        what: &'static str,
        bits: u32,
        is_done: fn(u64) -> bool,
    ) -> Result<(), Error> {
        const FATAL: u64 = 2;
        self.property(Property::set(register::CC, register::ENABLED | bits))?;
        wait(what, self.timeout, || match self.property(Property::get(register::CSTS))? {
            status if status & FATAL != 0 => Err(Error::Fatal),
            status => Ok(is_done(status).then_some(())),
        })
    }

    fn enable(&mut self) -> Result<(), Error> {
        let capabilities = self.property(Property::get(register::CAP))?;
        self.entries = (capabilities as u16).min(MAX_ENTRIES - 1) + 1;
        self.configure("start", 0, |status| status & 1 != 0)
    }

    fn learn_limits(&mut self, keep_alive_ms: u32) -> Result<(), Error> {
        const TRAFFIC_KEEPS_ALIVE: u32 = 1 << 6;
        let mut page = [0; PAGE_BYTES];
        (&*self).admin(Command::new(opcode::IDENTIFY, 0, cns::CONTROLLER, 0), &mut page)?;
        if text(&page[768..1024]).map(str::trim_end) != Some(self.subnqn.as_str()) {
            return Err(Error::Remote(format!("the subsystem there is not {}", self.subnqn)));
        }
        if let most_commands @ 1.. = u16_at(&page, 514) {
            self.entries = self.entries.min(most_commands.saturating_add(1));
        }
        if self.entries < 4 {
            return Err(Error::Remote("the target has queues of under 4 entries".into()));
        }
        self.has_cache = page[525] & 1 != 0;
        self.is_penstock = array(&page, fabrics::MARK_AT) == fabrics::MARK;
        // Data at an offset in the capsule is not worth its padding.
        if u16_at(&page, 1800) == 0 {
            let capsule_bytes = u32_at(&page, 1792) as usize * 16;
            self.in_capsule_bytes = capsule_bytes.saturating_sub(64).min(MAX_PAYLOAD_BYTES);
        }

        // The base specification 2.1 on the loss of communication: a keep-alive that is under way
        // may start the target's timer again, and with traffic that counts as one, so may a command.
        let question = Command::new(opcode::GET_FEATURES, 0, feature::KEEP_ALIVE, 0);
        let stated_ms = unless_refused((&*self).admin(question, &mut []))?.unwrap_or(0);
        let rounded_ms =
            keep_alive_ms.next_multiple_of((u32::from(u16_at(&page, 320)) * 100).max(1));
        let timer_ms = stated_ms.max(rounded_ms).min(MAX_CLAIMED_MS).max(keep_alive_ms);
        let timers = if u32_at(&page, 96) & TRAFFIC_KEEPS_ALIVE != 0 { 3 } else { 2 };
        let quiesce_ms = u32::from(u16_at(&page, 386));
        self.time_to_stop = Duration::from_millis((timers * timer_ms + quiesce_ms).into());

        let wish = Command::new(opcode::SET_FEATURES, 0, feature::EVENTS, NAMESPACE_EVENTS);
        if u32_at(&page, 92) & NAMESPACE_EVENTS != 0
            && unless_refused((&*self).admin(wish, &mut []))?.is_some()
        {
            self.admin.lock().unwrap().ask_for_event()?;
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
        let max_transfer_bytes = identity.max_transfer_bytes.min(MAX_PAYLOAD_BYTES);
        Ok(Identity { max_transfer_bytes, ..identity })
    }

    pub fn health(mut self: &Self) -> Result<Health, Error> {
        Health::read(&mut self)
    }

    pub fn set_gone(&self, ids: Vec<u32>) {
        let has_any = !ids.is_empty();
        let _old = std::mem::replace(&mut *self.gone.0.write().unwrap(), ids);
        self.gone.1.store(has_any, Ordering::Release);
    }

    #[inline]
    pub fn is_gone(&self, nsid: u32) -> bool {
        self.gone.1.load(Ordering::Acquire) && self.gone.0.read().unwrap().contains(&nsid)
    }

    /// Makes I/O queue `id`, which counts from 1.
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
        match self.run(
            fabrics::Command::new(opcode::KEEP_ALIVE, 0),
            &mut [],
            self.keep_alive_timeout,
        ) {
            Err(Error::Timeout(_)) => Err(Error::Timeout("answer a keep-alive")),
            other => other.map(drop),
        }
    }

    /// Watches the admin queue for a while. Returns whether the target has announced a change.
    pub fn wait_for_change(mut self: &Self, period: Duration) -> Result<bool, Error> {
        const CHANGED_NAMESPACES: u32 = 4;
        /// So that a target cannot keep the thread busy with events.
        const PAUSE: Duration = Duration::from_millis(10);
        let deadline = Instant::now() + period;
        self.closed.wait(PAUSE);
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            let listening = self.admin.lock().unwrap().listen()?;
            if self.closed.is_set() {
                return Err(super::Broken::Closed.into());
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
        if !event.is_some_and(|it| it.status.is_success()) {
            return Ok(false);
        }
        // Reading the log is what lets the target report again.
        let word = CHANGED_NAMESPACES | (PAGE_BYTES as u32 / 4 - 1) << 16;
        let command = Command::new(opcode::GET_LOG_PAGE, ALL_NAMESPACES, word, 0);
        unless_refused(Admin::admin(&mut self, command, &mut [0; PAGE_BYTES]))?;
        self.admin.lock().unwrap().ask_for_event()?;
        Ok(true)
    }

    /// Tells the controller that the host goes, and waits until it has saved its cache.
    pub fn shut_down(&self) -> Result<(), Error> {
        const SHUT_DOWN: u32 = 1 << 14;
        self.configure("shut down", SHUT_DOWN, |status| status >> 2 & 3 == 2)
    }

    /// Once this returns, the admin queue sends nothing more.
    pub fn close(&self) {
        self.closed.set();
        self.admin.lock().unwrap().link = None;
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
        self.run(capsule(command), into, self.timeout).map(|result| result as u32)
    }
}
