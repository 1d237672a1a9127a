//! The thread that handles the RDMA connection manager's events, and creates and destroys the RDMA
//! objects that reactors use.
//!
//! A connection always ends in the same order: its reactor releases the queue pair, this thread
//! disconnects and later destroys it, and only then does the reactor reuse its buffers.

use super::connection::{self, NewConnection};
use super::group::{Group, Message, Resources};
use crate::Error;
use crate::transport::{Options, Port};
use fabrics::rdma::{AcceptData, RejectReason, RequestData};
use rdma::{CmId, CmIdKey, Device, Event, EventChannel, QueuePair, ReceiveQueue};
use reactor::{EventFd, Handle};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::time::{Duration, Instant};
use zerocopy::IntoBytes;

/// The time from a queue pair's disconnection to its destruction. It lets the reactor recover the
/// shared receives that the pair had consumed, which some devices lose when the pair is destroyed.
const DESTROY_DELAY: Duration = Duration::from_millis(100);

/// Lets a reactor tell the manager that it has released a queue pair.
#[derive(Clone)]
pub struct ReleaseSender {
    keys: mpsc::Sender<CmIdKey>,
    signal: Arc<EventFd>,
}

impl ReleaseSender {
    pub fn release(&self, pair: Arc<QueuePair>) {
        let key = pair.id().key();
        drop(pair);
        if self.keys.send(key).is_ok() {
            self.signal.signal();
        }
    }
}

/// What the manager knows about a group.
struct GroupRecord {
    location: (Device, usize),
    resources: Arc<Resources>,
    messages: reactor::MailboxSender<Message>,
    /// The entries of its completion queue that are not reserved for any connection.
    free_entries: u32,
    pairs: usize,
}

struct PairRecord {
    pair: Arc<QueuePair>,
    group: u32,
    sends: u32,
}

#[derive(Default)]
pub struct State {
    pub listeners: HashMap<CmIdKey, (Arc<CmId>, Port)>,
    groups: HashMap<u32, GroupRecord>,
    pairs: HashMap<CmIdKey, PairRecord>,
    disconnected: VecDeque<(Instant, PairRecord)>,
    /// The resources of groups that were told to stop. They are freed on this thread, once their
    /// reactors have dropped them.
    retired: Vec<Arc<Resources>>,
    last_serial: u32,
    is_stopping: bool,
}

pub struct Manager {
    pub events: Arc<EventChannel>,
    options: Options,
    releases: ReleaseSender,
    /// No reactor takes this lock. Events are read while it is held, so that their keys stay valid.
    state: Mutex<State>,
}

/// Why a connection request cannot be accepted.
#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error(transparent)]
    BadRequest(#[from] RejectReason),
    /// The port has logged why.
    #[error("the target did not admit it")]
    NotAdmitted,
    #[error("the RDMA device is iWARP or has no shared receive queues; listen on TCP there")]
    UnsupportedDevice,
    #[error("the RDMA device's queues are too short; lower max_queue_depth")]
    DeviceQueuesTooShort,
    #[error(transparent)]
    Rdma(#[from] rdma::Error),
    #[error(transparent)]
    Os(#[from] std::io::Error),
}

impl SetupError {
    fn reject_reason(&self) -> RejectReason {
        if let Self::BadRequest(reason) = self { *reason } else { RejectReason::NoResources }
    }
}

impl Manager {
    pub fn start(options: Options) -> Result<Arc<Self>, Error> {
        let failed = |cause| Error::os("cannot start the RDMA transport", cause);
        let (keys, released) = mpsc::channel();
        let releases = ReleaseSender { keys, signal: Arc::new(EventFd::new().map_err(failed)?) };
        let manager = Arc::new(Self {
            events: EventChannel::new()?,
            options,
            releases,
            state: Mutex::default(),
        });
        let (thread, ours) =
            (std::thread::Builder::new().name("nvmf-rdma".into()), manager.clone());
        thread.spawn(move || ours.run(&released)).map_err(failed)?;
        Ok(manager)
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The thread exits once the last connection has ended.
    pub fn stop(&self) {
        self.lock().is_stopping = true;
        self.releases.signal.signal();
    }

    fn run(&self, released: &mpsc::Receiver<CmIdKey>) {
        let signal = &self.releases.signal;
        loop {
            _ = rustix::io::read(signal, &mut [0; 8]);
            let mut state = self.lock();
            match self.events.next() {
                Ok(Some((key, event))) => self.handle(&mut state, key, event),
                Ok(None) => {}
                Err(error) => {
                    tracing::error!("NVMe-oF: {error}");
                    std::thread::sleep(Duration::from_secs(1));
                }
            }
            for key in released.try_iter() {
                let record = state.pairs.remove(&key).expect("a pair is released once");
                record.pair.disconnect();
                state.disconnected.push_back((Instant::now() + DESTROY_DELAY, record));
            }
            state.clean_up();
            let has_clean_up = !state.disconnected.is_empty() || !state.retired.is_empty();
            if state.is_stopping && !has_clean_up && state.pairs.is_empty() {
                return;
            }
            drop(state);
            let timeout = Timespec::try_from(DESTROY_DELAY / 4).ok().filter(|_| has_clean_up);
            let ready = PollFlags::IN;
            let mut fds = [PollFd::new(&self.events, ready), PollFd::new(signal, ready)];
            _ = poll(&mut fds, timeout.as_ref());
        }
    }

    fn handle(&self, state: &mut State, key: CmIdKey, event: Event) {
        match (event, state.listeners.get(&key)) {
            (Event::Request(request), Some((_, port))) => {
                let (port, peer) = (port.clone(), request.id.peer_address());
                if let Err(error) = self.accept(state, &port, &request) {
                    request.id.reject(&error.reject_reason().encode());
                    if !matches!(error, SetupError::NotAdmitted) {
                        port.shared.log_peer_problem(peer, &format_args!("refused: {error}"));
                    }
                }
            }
            (Event::DeviceRemoved | Event::Failed(_), Some((id, _))) => tracing::warn!(
                "NVMe-oF: RDMA {} has lost its device; remove that listener and add it again",
                id.local_address()
            ),
            (Event::Request(_) | Event::Resolved | Event::Established(_), _) => {}
            _ => state.report_disconnection(key),
        }
    }

    /// Returns the number of entries in the queue that the host asks for.
    fn check(&self, request: &rdma::Request) -> Result<u16, RejectReason> {
        let RequestData { hrqsize, hsqsize, .. } = RequestData::decode(&request.private)?;
        if !(1..self.options.slots()).contains(&hsqsize.get()) {
            Err(RejectReason::HsqSize)
        } else if hrqsize.get() < hsqsize.get() {
            Err(RejectReason::HrqSize)
        } else if request.reads == 0 {
            Err(RejectReason::InboundReads)
        } else {
            Ok(hsqsize.get() + 1)
        }
    }

    fn accept(
        &self,
        state: &mut State,
        port: &Port,
        request: &rdma::Request,
    ) -> Result<(), SetupError> {
        let entries = self.check(request)?;
        let (id, sends) = (&request.id, connection::max_sends(entries));
        let admission = port.admit(id.local_address(), id.peer_address());
        let admission = admission.ok_or(SetupError::NotAdmitted)?;
        let spare = connection::spare_memory(&self.options, entries)?;
        let serial = state.next_serial();
        let number = self.find_group(state, id, admission.reactor(), sends)?;
        let group = state.groups.get_mut(&number).expect("it was just found");
        let Resources { completions, receives, .. } = &*group.resources;
        let pair = QueuePair::new(id, completions, sends, ReceiveQueue::Shared(receives.clone()));
        let pair = Arc::new(pair?);
        (group.free_entries, group.pairs) = (group.free_entries - sends, group.pairs + 1);
        // Tell the reactor before accepting, so that it knows the queue pair before any command
        // arrives.
        let new_connection =
            NewConnection { pair: pair.clone(), serial, entries, spare, admission };
        group.messages.send(Message::Connected(Box::new(new_connection)));
        let granted = pair.accept(AcceptData::new(entries).as_bytes(), request.reads);
        state.pairs.insert(id.key(), PairRecord { pair, group: number, sends });
        Ok(granted.inspect_err(|_| state.report_disconnection(id.key()))?)
    }

    /// Finds or creates a group on this device and reactor that has room for `sends` completions.
    fn find_group(
        &self,
        state: &mut State,
        id: &Arc<CmId>,
        reactor: &Handle,
        sends: u32,
    ) -> Result<u32, SetupError> {
        let device = id.device().ok_or(rdma::Error::NoDevice)?;
        let location = (device, reactor.core());
        let mut groups = state.groups.iter();
        if let Some((&number, _)) =
            groups.find(|(_, it)| it.location == location && it.free_entries >= sends)
        {
            return Ok(number);
        }
        let resources = Resources::new(id, &self.options, reactor.core())?;
        let (free_entries, resources) = (resources.free_entries, Arc::new(resources));
        if free_entries < sends {
            return Err(SetupError::DeviceQueuesTooShort);
        }
        let (theirs, options, releases) = (resources.clone(), self.options, self.releases.clone());
        let messages = reactor.call(move || Group::spawn(theirs, options, releases));
        let group =
            GroupRecord { location, resources, messages: messages?, free_entries, pairs: 0 };
        let number = state.next_serial();
        state.groups.insert(number, group);
        Ok(number)
    }
}

impl State {
    fn next_serial(&mut self) -> u32 {
        self.last_serial = self.last_serial.wrapping_add(1);
        self.last_serial
    }

    fn report_disconnection(&self, key: CmIdKey) {
        if let Some(PairRecord { pair, group, .. }) = self.pairs.get(&key) {
            self.groups[group].messages.send(Message::Disconnected(pair.number()));
        }
    }

    /// Destroys the queue pairs whose delay has passed, and stops the groups that have none left.
    fn clean_up(&mut self) {
        while self.disconnected.front().is_some_and(|(due, _)| *due <= Instant::now()) {
            let (_, PairRecord { pair, group, sends }) =
                self.disconnected.pop_front().expect("it is there");
            let number = pair.number();
            drop(Arc::into_inner(pair).expect("its reactor has let go"));
            let group = self.groups.get_mut(&group).expect("a group outlasts its pairs");
            (group.free_entries, group.pairs) = (group.free_entries + sends, group.pairs - 1);
            group.messages.send(Message::Destroyed(number));
        }
        for (_, group) in self.groups.extract_if(|_, it| it.pairs == 0) {
            group.messages.send(Message::Stop);
            self.retired.push(group.resources);
        }
        self.retired.retain(|resources| Arc::strong_count(resources) > 1);
    }
}
