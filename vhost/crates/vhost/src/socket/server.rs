//! A controller's thread. It serves one VM at a time, because a second would be a second writer.

use super::session::{Context, Session};
use super::wire::Packet;
use crate::queue::Gauge;
use crate::{Disks, Settings};
use reactor::{Signal, TaskId};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

/// The pause after a failed accept, which out of descriptors would otherwise spin.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// Under 2 MiB, so that the kernel cannot back it with a hugepage.
const STACK_BYTES: usize = 1 << 20;

/// What RPC shows of a controller.
#[derive(Clone, Default)]
pub struct Status {
    /// Whether VMs are let in.
    pub listening: bool,
    pub connected: bool,
    /// Whether the device is stopped until the guest resets it.
    pub broken: bool,
    /// Why the device was last stopped or disconnected.
    pub last_error: Option<String>,
    /// By queue index. A queue is listed before it serves its first request.
    pub(super) queues: BTreeMap<usize, Arc<Gauge>>,
}

impl Status {
    /// Request queues that are being served.
    pub fn queue_count(&self) -> usize {
        self.queues.len()
    }

    /// The index, core and poller of each of them.
    pub fn seats(&self) -> impl Iterator<Item = (usize, usize, TaskId)> {
        let seat =
            |(&index, gauge): (_, &Arc<Gauge>)| gauge.seat.get().map(|it| (index, it.0, it.1));
        self.queues.iter().filter_map(seat)
    }

    pub fn in_flight(&self) -> usize {
        self.queues.values().map(|gauge| gauge.in_flight()).sum()
    }
}

/// A controller on its way to another process, or back.
pub struct Suspended {
    /// The listening socket, and then the session if there is one.
    pub packets: Vec<Packet>,
    _memory: Option<Arc<virtqueue::GuestMemory>>,
}

impl From<Vec<Packet>> for Suspended {
    fn from(packets: Vec<Packet>) -> Self {
        Self { packets, _memory: None }
    }
}

pub(crate) enum Order {
    Listen,
    /// Stops all I/O and lets nobody in, until `Resume` or `Stop`. The channel has no buffer, so
    /// the thread knows whether the sender was still waiting, and otherwise goes on by itself.
    Suspend(mpsc::SyncSender<io::Result<Suspended>>),
    /// Goes on, with the session that these packets make if there are any.
    Resume(Vec<Packet>),
    /// Target `number` has come or gone.
    Retarget {
        disks: Disks,
        number: usize,
    },
    /// A disk's size has changed.
    Refresh,
    Move {
        queue: usize,
        core: usize,
        patience: Duration,
        reply: mpsc::Sender<Result<(), String>>,
    },
    Stop {
        force: bool,
    },
}

/// The way to a controller's thread.
pub(crate) struct Remote {
    orders: mpsc::Sender<(Order, mpsc::Sender<bool>)>,
    context: Arc<Context>,
}

impl Remote {
    /// Waits until the order is carried out. Returns false if it was refused.
    pub fn order(&self, order: Order) -> bool {
        self.send(order).recv().expect("the thread answers every order")
    }

    pub fn send(&self, order: Order) -> mpsc::Receiver<bool> {
        let (answer, done) = mpsc::channel();
        self.orders.send((order, answer)).expect("the thread runs until it is stopped");
        self.context.bell.signal();
        done
    }

    /// For an order that is simply dropped if the controller has stopped.
    pub fn post(&self, order: Order) {
        let _ = self.orders.send((order, mpsc::channel().0));
        self.context.bell.signal();
    }

    pub fn status(&self) -> Status {
        self.context.status.lock().unwrap().clone()
    }
}

pub(crate) struct Server {
    context: Arc<Context>,
    listener: UnixListener,
    listening: bool,
    is_suspended: bool,
    disks: Disks,
    session: Option<Session>,
}

impl Server {
    pub fn spawn(
        settings: Settings,
        listener: UnixListener,
        disks: Disks,
        is_suspended: bool,
    ) -> io::Result<Remote> {
        listener.set_nonblocking(true)?;
        let epoll: OwnedFd = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let bell = Arc::new(Signal::new()?);
        epoll::add(&epoll, &bell, EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?;
        let context = Arc::new(Context {
            settings,
            epoll,
            bell,
            status: Mutex::default(),
            ration: Mutex::default(),
        });
        let mut server = Self {
            context: context.clone(),
            listener,
            listening: false,
            is_suspended,
            disks,
            session: None,
        };
        if !context.settings.delay {
            server.listen();
        }
        let (orders, inbox) = mpsc::channel();
        std::thread::Builder::new().name("vhost".into()).stack_size(STACK_BYTES).spawn(
            move || {
                let answer = server.run(&inbox);
                // The disks are released before the order is answered.
                drop(server);
                let _ = answer.send(true);
            },
        )?;
        Ok(Remote { orders, context })
    }

    fn listen(&mut self) {
        self.listening = true;
        self.context.status.lock().unwrap().listening = true;
    }

    /// Returns whom to tell that the controller has stopped.
    fn run(&mut self, inbox: &mpsc::Receiver<(Order, mpsc::Sender<bool>)>) -> mpsc::Sender<bool> {
        loop {
            let knocked = self.wait();
            // The session goes first, so that a VM that has just left no longer counts.
            if let Some(session) = &mut self.session
                && !session.step()
            {
                self.session = None;
            }
            for (order, answer) in inbox.try_iter() {
                let mut done = true;
                match order {
                    Order::Listen => self.listen(),
                    Order::Suspend(reply) => match reply.send(self.suspend()) {
                        Err(mpsc::SendError(Ok(mut late))) => {
                            self.resume(late.packets.split_off(1))
                        }
                        // After an error the session is still here, and its next step starts its queues.
                        _ => self.context.bell.signal(),
                    },
                    Order::Resume(packets) => self.resume(packets),
                    Order::Refresh if matches!(self.disks, Disks::Blk(_)) => {
                        self.session.iter().for_each(Session::announce_config)
                    }
                    Order::Retarget { disks, number } => {
                        if let Some(session) = &mut self.session {
                            session.retarget(disks.clone(), number);
                        }
                        self.disks = disks;
                    }
                    Order::Refresh => self.session.iter_mut().for_each(Session::refresh),
                    Order::Move { queue, core, patience, reply } => {
                        let session = self.session.as_mut().ok_or("no VM is connected".into());
                        let _ =
                            reply.send(session.and_then(|it| it.move_queue(queue, core, patience)));
                    }
                    Order::Stop { force: false } if self.is_occupied() => done = false,
                    Order::Stop { .. } => return answer,
                }
                let _ = answer.send(done);
            }
            if knocked && !self.is_suspended {
                self.accept();
            }
        }
    }

    fn suspend(&mut self) -> io::Result<Suspended> {
        let listener = Packet { bytes: Vec::new(), fds: vec![self.listener.try_clone()?.into()] };
        let (packets, _memory) = self.session.as_mut().map(Session::suspend).transpose()?.unzip();
        (self.session, self.is_suspended) = (None, true);
        Ok(Suspended {
            packets: [listener].into_iter().chain(packets.into_iter().flatten()).collect(),
            _memory,
        })
    }

    fn resume(&mut self, packets: Vec<Packet>) {
        self.is_suspended = false;
        if !packets.is_empty() {
            let resumed = Session::resume(self.context.clone(), self.disks.clone(), packets);
            self.session = resumed
                .inspect_err(|error| {
                    self.context.report(format!("disconnected in an upgrade: {error}"))
                })
                .ok();
        }
    }

    fn is_occupied(&self) -> bool {
        self.session.as_ref().is_some_and(|session| !session.peer_has_left())
    }

    /// Waits for anything to do. Returns whether a VM is at the door.
    fn wait(&self) -> bool {
        let door =
            if self.listening && !self.is_suspended { PollFlags::IN } else { PollFlags::empty() };
        let mut fds = vec![
            PollFd::new(&self.listener, door),
            PollFd::new(&self.context.epoll, PollFlags::IN),
        ];
        fds.extend(self.session.iter().map(|session| PollFd::new(session.socket(), PollFlags::IN)));
        let timeout = self.session.as_ref().and_then(Session::timeout);
        let timeout = timeout.map(|time| Timespec::try_from(time).expect("a short time"));
        let _ = poll(&mut fds, timeout.as_ref());
        // The events are edges that only end the wait: each step looks at everything.
        let mut events = [std::mem::MaybeUninit::uninit(); 8];
        let _ = epoll::wait(&self.context.epoll, &mut events, Some(&Timespec::default()));
        fds[0].revents().contains(PollFlags::IN)
    }

    fn accept(&mut self) {
        let name = self.context.settings.name.clone();
        let accepted = self.listener.accept().and_then(|(socket, _)| {
            if self.is_occupied() {
                if self.context.may_log() {
                    tracing::warn!("{name}: refused a second VM, since one is connected");
                }
                return Ok(());
            }
            // The last VM's requests end before the next one's begin.
            self.session = None;
            self.session = Some(Session::new(self.context.clone(), socket, self.disks.clone())?);
            if self.context.may_log() {
                tracing::info!("{name}: connected");
            }
            Ok(())
        });
        if let Err(error) = accepted {
            tracing::warn!("{name}: cannot take a connection: {error}");
            std::thread::sleep(ACCEPT_RETRY);
        }
    }
}
