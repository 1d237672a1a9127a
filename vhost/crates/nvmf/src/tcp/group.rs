//! The poller of a reactor's TCP connections. One look at its own epoll tells it which have work,
//! so an idle connection costs nothing but the check of its timeouts.

use super::buffers::{Own, Pools};
use super::connection::{Commons, Connection};
use super::outbox::Draft;
use crate::transport::{Admission, Bell};
use crate::{Options, Queue};
use fabrics::tcp::Inbox;
use reactor::{Address, Mailbox, Poll, Poller, Ticks, Waker, Watch};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use std::collections::VecDeque;
use std::io;
use std::net::TcpStream;
use std::os::fd::OwnedFd;

/// The most that one receive takes.
const INBOX_BYTES: usize = 128 << 10;
const EVENTS: usize = 256;
/// How many connections with work one poll serves, before the reactor's other pollers have a turn.
const TURNS: usize = 8;

pub struct Arrival {
    pub socket: TcpStream,
    pub own: Own,
    pub admission: Admission,
}

struct Member {
    /// `None` once the queue is closed.
    socket: Option<TcpStream>,
    is_active: bool,
    connection: Connection,
}

pub struct Group {
    /// By their keys in the epoll.
    members: Vec<Option<Box<Member>>>,
    /// Those to poll, in turn.
    active: VecDeque<usize>,
    epoll: Watch<OwnedFd>,
    events: Vec<epoll::Event>,
    arrivals: Mailbox<Arrival>,
    bell: Bell,
    patience: Ticks,
    inbox: Inbox,
    commons: Commons,
}

impl Group {
    /// Starts one on the calling reactor.
    pub fn start(pools: Pools, options: Options) -> io::Result<Address<Arrival>> {
        let waker = Waker::new();
        let (arrivals, address) = Mailbox::new(&waker)?;
        let group = Self {
            members: Vec::new(),
            active: VecDeque::new(),
            epoll: waker.watch(epoll::create(epoll::CreateFlags::CLOEXEC)?)?,
            events: Vec::with_capacity(EVENTS),
            arrivals,
            bell: Bell::new(&waker)?,
            patience: options.stall_ticks(),
            inbox: Inbox::new(INBOX_BYTES),
            commons: Commons { options, pools, draft: Draft::new() },
        };
        reactor::spawn(&waker, group);
        Ok(address)
    }

    #[cold]
    fn add(&mut self, Arrival { socket, own, admission }: Arrival, now: Ticks) {
        let key = self.members.iter().position(Option::is_none).unwrap_or(self.members.len());
        self.members.resize_with(self.members.len().max(key + 1), || None);
        self.active.reserve(self.members.len());
        let mut queue = Queue::new(admission, &self.bell, now);
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        if let Err(cause) =
            epoll::add(self.epoll.fd(), &socket, EventData::new_u64(key as u64), flags)
        {
            queue.close(Some(&cause));
        }
        let connection = Connection::new(queue, own, &self.commons.options);
        self.members[key] =
            Some(Box::new(Member { socket: Some(socket), is_active: true, connection }));
        self.active.push_back(key);
    }

    fn look(&mut self) {
        const AT_ONCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };
        const ENDS: EventFlags = EventFlags::RDHUP.union(EventFlags::HUP).union(EventFlags::ERR);
        // With no wait, it cannot be interrupted.
        epoll::wait(self.epoll.fd(), spare_capacity(&mut self.events), Some(&AT_ONCE))
            .expect("the epoll is our own");
        for event in self.events.drain(..) {
            let (key, flags) = (event.data.u64() as usize, event.flags);
            let member = self.members[key].as_mut().expect("a socket leaves the epoll first");
            let connection = &mut member.connection;
            // What it has left unread is not served: it may be sending that elsewhere by now.
            if flags.intersects(ENDS) {
                connection.queue.close(None);
            }
            connection.is_readable |= flags.contains(EventFlags::IN);
            connection.is_writable |= flags.contains(EventFlags::OUT);
            if !std::mem::replace(&mut member.is_active, true) {
                self.active.push_back(key);
            }
        }
    }

    #[cold]
    fn rouse_all(&mut self, now: Ticks) {
        for (key, member) in self.members.iter_mut().enumerate() {
            let Some(member) = member else { continue };
            if let Some(socket) = &member.socket {
                member.connection.check_progress(socket, now, self.patience);
            }
            if !std::mem::replace(&mut member.is_active, true) {
                self.active.push_back(key);
            }
        }
    }

    /// Returns whether the connection had work.
    #[inline]
    fn serve(&mut self, key: usize, now: Ticks) -> bool {
        let Member { socket, is_active, connection } =
            &mut **self.members[key].as_mut().expect("an active one stays");
        let room_bytes = connection.pace.room_bytes(self.active.is_empty()).min(INBOX_BYTES);
        let inbox = &mut self.inbox[..room_bytes];
        let mut worked =
            socket.as_ref().is_some_and(|it| connection.serve(it, inbox, &mut self.commons, now));
        if connection.queue.is_closed() {
            if let Some(socket) = socket.take() {
                // A child that is about to exec may have it open too.
                let _ = epoll::delete(self.epoll.fd(), &socket);
                worked = true;
            }
            if connection.drain(&mut self.commons.pools, now) {
                self.members[key] = None;
                return true;
            }
        } else if !connection.wants_poll() {
            *is_active = false;
            return worked;
        }
        self.active.push_back(key);
        worked
    }
}

impl Poller for Group {
    fn poll(&mut self, now: Ticks) -> Poll {
        while let Some(arrival) = self.arrivals.receive() {
            self.add(arrival, now);
        }
        self.look();
        if self.bell.take(now) {
            self.rouse_all(now);
        }
        let mut turns = 0;
        for _ in 0..self.active.len() {
            let key = self.active.pop_front().expect("they were counted");
            turns += usize::from(self.serve(key, now));
            if turns == TURNS {
                break;
            }
        }
        Poll::busy_if(turns > 0)
    }

    fn sleep(&mut self) -> bool {
        let mut active = self.active.iter().filter_map(|&key| self.members[key].as_ref());
        !active.any(|it| it.socket.is_some() && it.connection.pace.is_holding())
    }
}
