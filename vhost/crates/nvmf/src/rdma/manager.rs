//! The thread that answers the connection manager, and makes and destroys what reactors use.
//!
//! A connection always ends by the same steps: its reactor lets go of the pair, this thread
//! disconnects and later destroys it, and only then does the reactor reuse the pair's buffers.

use super::connection::{self, Arrival};
use super::group::{Group, Mail, Resources};
use crate::Error;
use crate::transport::{Options, Port};
use fabrics::rdma::{Grant, Refusal, Request};
use rdma::{Device, Event, Events, Id, Key, Pair, Receives};
use reactor::{Handle, Signal};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::collections::{HashMap, VecDeque};
use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::time::{Duration, Instant};

/// From a pair's disconnection to its destruction. Meanwhile its reactor gets back the shared
/// receives that the pair had taken, which some devices forget with the pair.
const GRACE: Duration = Duration::from_millis(100);

/// How a reactor says that it has let go of a pair.
#[derive(Clone)]
pub struct Farewells {
    keys: mpsc::Sender<Key>,
    signal: Arc<Signal>,
}

impl Farewells {
    pub fn say(&self, pair: Arc<Pair>) {
        let key = pair.id().key();
        drop(pair);
        if self.keys.send(key).is_ok() {
            self.signal.signal();
        }
    }
}

/// This thread's side of a group.
struct Lodging {
    place: (Device, usize),
    resources: Arc<Resources>,
    mail: reactor::Address<Mail>,
    /// Entries of its completion queue that no connection has been promised.
    room: u32,
    lodgers: usize,
}

struct Lodger {
    pair: Arc<Pair>,
    lodging: u32,
    sends: u32,
}

#[derive(Default)]
pub struct State {
    pub listeners: HashMap<Key, (Arc<Id>, Port)>,
    lodgings: HashMap<u32, Lodging>,
    lodgers: HashMap<Key, Lodger>,
    leaving: VecDeque<(Instant, Lodger)>,
    /// Of groups that were told to stop. They are freed here, once their reactors have let go.
    retired: Vec<Arc<Resources>>,
    last_serial: u32,
    is_stopping: bool,
}

pub struct Manager {
    pub events: Arc<Events>,
    options: Options,
    farewells: Farewells,
    /// No reactor takes it. Events are read under it, so that their keys stay good.
    state: Mutex<State>,
}

type Refused = (Refusal, Option<String>);

fn for_lack_of(cause: impl Display) -> Refused {
    (Refusal::NoResources, Some(cause.to_string()))
}

impl Manager {
    pub fn start(options: Options) -> Result<Arc<Self>, Error> {
        let failed = |cause| Error::os("cannot start the RDMA transport", cause);
        let (keys, parted) = mpsc::channel();
        let farewells = Farewells { keys, signal: Arc::new(Signal::new().map_err(failed)?) };
        let manager =
            Arc::new(Self { events: Events::new()?, options, farewells, state: Mutex::default() });
        let (thread, ours) =
            (std::thread::Builder::new().name("nvmf-rdma".into()), manager.clone());
        thread.spawn(move || ours.run(&parted)).map_err(failed)?;
        Ok(manager)
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The thread ends with the last connection.
    pub fn stop(&self) {
        self.lock().is_stopping = true;
        self.farewells.signal.signal();
    }

    fn run(&self, parted: &mpsc::Receiver<Key>) {
        let signal = &self.farewells.signal;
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
            for key in parted.try_iter() {
                let lodger = state.lodgers.remove(&key).expect("each says farewell once");
                lodger.pair.disconnect();
                state.leaving.push_back((Instant::now() + GRACE, lodger));
            }
            state.tidy();
            let has_chores = !state.leaving.is_empty() || !state.retired.is_empty();
            if state.is_stopping && !has_chores && state.lodgers.is_empty() {
                return;
            }
            drop(state);
            let timeout = Timespec::try_from(GRACE / 4).ok().filter(|_| has_chores);
            let ready = PollFlags::IN;
            let mut fds = [PollFd::new(&self.events, ready), PollFd::new(signal, ready)];
            _ = poll(&mut fds, timeout.as_ref());
        }
    }

    fn handle(&self, state: &mut State, key: Key, event: Event) {
        match (event, state.listeners.get(&key)) {
            (Event::Request(request), Some((_, port))) => {
                let (port, peer) = (port.clone(), request.id.peer_address());
                if let Err((refusal, reason)) = self.lodge(state, &port, &request) {
                    request.id.reject(&refusal.encode());
                    reason.inspect(|it| port.shared.complain(peer, &format_args!("refused: {it}")));
                }
            }
            (Event::DeviceRemoved | Event::Failed(_), Some((id, _))) => tracing::warn!(
                "NVMe-oF: RDMA {} has lost its device; remove that listener and add it again",
                id.local_address()
            ),
            (Event::Request(_) | Event::Resolved | Event::Established(_), _) => {}
            _ => state.hang_up(key),
        }
    }

    fn check(&self, asked: &rdma::Request) -> Result<u16, Refusal> {
        let Request { receives, sq_size, .. } = Request::decode(&asked.private)?;
        if !(1..self.options.slots()).contains(&sq_size) {
            Err(Refusal::SqSize)
        } else if receives < sq_size {
            Err(Refusal::Receives)
        } else if asked.reads == 0 {
            Err(Refusal::ReadsIn)
        } else {
            Ok(sq_size + 1)
        }
    }

    fn lodge(&self, state: &mut State, port: &Port, asked: &rdma::Request) -> Result<(), Refused> {
        let entries = self.check(asked).map_err(|it| (it, Some(it.reason().into())))?;
        let (id, sends) = (&asked.id, connection::most_sends(entries));
        let admission = port.admit(id.local_address(), id.peer_address());
        let admission = admission.ok_or((Refusal::NoResources, None))?;
        let spare = connection::spare_memory(&self.options, entries).map_err(for_lack_of)?;
        let serial = state.next_serial();
        let number = self.find_lodging(state, id, admission.reactor(), sends)?;
        let lodging = state.lodgings.get_mut(&number).expect("it was just found");
        let Resources { completions, receives, .. } = &*lodging.resources;
        let pair = Pair::new(id, completions, sends, Receives::Shared(receives.clone()));
        let pair = Arc::new(pair.map_err(for_lack_of)?);
        (lodging.room, lodging.lodgers) = (lodging.room - sends, lodging.lodgers + 1);
        // Before the grant, so that the reactor knows the pair of every command.
        let arrival = Arrival { pair: pair.clone(), serial, entries, spare, admission };
        lodging.mail.send(Mail::Arrived(Box::new(arrival)));
        let granted = pair.accept(&Grant { receives: entries }.encode(), asked.reads);
        state.lodgers.insert(id.key(), Lodger { pair, lodging: number, sends });
        granted.inspect_err(|_| state.hang_up(id.key())).map_err(for_lack_of)
    }

    /// A group on this device and reactor with room for `sends`. It is made if there is none.
    fn find_lodging(
        &self,
        state: &mut State,
        id: &Arc<Id>,
        reactor: &Handle,
        sends: u32,
    ) -> Result<u32, Refused> {
        let device = id.device().ok_or_else(|| for_lack_of(rdma::Error::NoDevice))?;
        let place = (device, reactor.core());
        let mut lodgings = state.lodgings.iter();
        if let Some((&number, _)) = lodgings.find(|(_, it)| it.place == place && it.room >= sends) {
            return Ok(number);
        }
        let resources = Resources::new(id, &self.options, reactor.core()).map_err(for_lack_of)?;
        let (room, resources) = (resources.room, Arc::new(resources));
        if room < sends {
            return Err(for_lack_of(
                "the RDMA device's queues are too short; lower max_queue_depth",
            ));
        }
        let (theirs, options, farewells) =
            (resources.clone(), self.options, self.farewells.clone());
        let mail = reactor.call(move || Group::spawn(theirs, options, farewells));
        let lodging =
            Lodging { place, resources, mail: mail.map_err(for_lack_of)?, room, lodgers: 0 };
        let number = state.next_serial();
        state.lodgings.insert(number, lodging);
        Ok(number)
    }
}

impl State {
    fn next_serial(&mut self) -> u32 {
        self.last_serial = self.last_serial.wrapping_add(1);
        self.last_serial
    }

    fn hang_up(&self, key: Key) {
        if let Some(Lodger { pair, lodging, .. }) = self.lodgers.get(&key) {
            self.lodgings[lodging].mail.send(Mail::HungUp(pair.number()));
        }
    }

    /// Destroys the pairs whose grace is over, and the groups that have none left.
    fn tidy(&mut self) {
        while self.leaving.front().is_some_and(|(due, _)| *due <= Instant::now()) {
            let (_, Lodger { pair, lodging, sends }) =
                self.leaving.pop_front().expect("it is there");
            let number = pair.number();
            drop(Arc::into_inner(pair).expect("its reactor has let go"));
            let lodging = self.lodgings.get_mut(&lodging).expect("it has a lodger");
            (lodging.room, lodging.lodgers) = (lodging.room + sends, lodging.lodgers - 1);
            lodging.mail.send(Mail::Destroyed(number));
        }
        for (_, lodging) in self.lodgings.extract_if(|_, it| it.lodgers == 0) {
            lodging.mail.send(Mail::Stop);
            self.retired.push(lodging.resources);
        }
        self.retired.retain(|resources| Arc::strong_count(resources) > 1);
    }
}
