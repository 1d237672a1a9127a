//! The poller of one reactor's TCP connections. One call to its own epoll finds those that have
//! work, so an idle connection costs only the periodic check of its time-outs.

use super::buffers::{PrivateBuffers, SharedBuffers};
use super::connection::{Connection, GroupState};
use super::send_queue::SendBatch;
use crate::transport::{Admission, PollTrigger};
use crate::{Options, Queue};
use fabrics::tcp::ReceiveBuffer;
use reactor::{Mailbox, MailboxSender, Poll, Poller, Ticks, Waker, Watch};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use std::collections::VecDeque;
use std::io;
use std::net::TcpStream;
use std::os::fd::OwnedFd;

/// The most bytes that one receive takes.
const RECEIVE_BUFFER_BYTES: usize = 128 << 10;
const MAX_EVENTS: usize = 256;
/// How many connections with work one poll serves before it yields to the reactor's other pollers.
const CONNECTIONS_PER_POLL: usize = 8;

pub struct NewConnection {
    pub socket: TcpStream,
    pub buffers: PrivateBuffers,
    pub admission: Admission,
}

struct Entry {
    /// `None` once the queue is closed.
    socket: Option<TcpStream>,
    is_active: bool,
    connection: Connection,
}

pub struct Group {
    /// The connections, indexed by their epoll keys.
    entries: Vec<Option<Box<Entry>>>,
    /// The keys of the connections to serve, in round-robin order.
    active: VecDeque<usize>,
    epoll: Watch<OwnedFd>,
    events: Vec<epoll::Event>,
    new_connections: Mailbox<NewConnection>,
    trigger: PollTrigger,
    stall_ticks: Ticks,
    receive_buffer: ReceiveBuffer,
    group_state: GroupState,
}

impl Group {
    /// Starts a group on the calling reactor.
    pub fn start(
        shared_buffers: SharedBuffers,
        options: Options,
    ) -> io::Result<MailboxSender<NewConnection>> {
        let waker = Waker::new();
        let (new_connections, address) = Mailbox::new(&waker)?;
        let group = Self {
            entries: Vec::new(),
            active: VecDeque::new(),
            epoll: waker.watch(epoll::create(epoll::CreateFlags::CLOEXEC)?)?,
            events: Vec::with_capacity(MAX_EVENTS),
            new_connections,
            trigger: PollTrigger::new(&waker)?,
            stall_ticks: options.stall_ticks(),
            receive_buffer: ReceiveBuffer::new(RECEIVE_BUFFER_BYTES),
            group_state: GroupState { options, shared_buffers, batch: SendBatch::new() },
        };
        reactor::spawn(&waker, group);
        Ok(address)
    }

    #[cold]
    fn add(&mut self, NewConnection { socket, buffers, admission }: NewConnection, now: Ticks) {
        let key = self.entries.iter().position(Option::is_none).unwrap_or(self.entries.len());
        self.entries.resize_with(self.entries.len().max(key + 1), || None);
        self.active.reserve(self.entries.len());
        let mut queue = Queue::new(admission, &self.trigger, now);
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        if let Err(cause) =
            epoll::add(self.epoll.fd(), &socket, EventData::new_u64(key as u64), flags)
        {
            queue.close(Some(&cause));
        }
        let connection = Connection::new(queue, buffers, &self.group_state.options);
        self.entries[key] =
            Some(Box::new(Entry { socket: Some(socket), is_active: true, connection }));
        self.active.push_back(key);
    }

    fn poll_sockets(&mut self) {
        const AT_ONCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };
        const ENDS: EventFlags = EventFlags::RDHUP.union(EventFlags::HUP).union(EventFlags::ERR);
        // This call does not block, so a signal cannot interrupt it.
        epoll::wait(self.epoll.fd(), spare_capacity(&mut self.events), Some(&AT_ONCE))
            .expect("the epoll is our own");
        for event in self.events.drain(..) {
            let (key, flags) = (event.data.u64() as usize, event.flags);
            let entry = self.entries[key].as_mut().expect("a socket leaves the epoll first");
            let connection = &mut entry.connection;
            // Commands that are still unread are dropped, because the host may be resending them on
            // another connection.
            if flags.intersects(ENDS) {
                connection.queue.close(None);
            }
            connection.is_readable |= flags.contains(EventFlags::IN);
            connection.is_writable |= flags.contains(EventFlags::OUT);
            if !std::mem::replace(&mut entry.is_active, true) {
                self.active.push_back(key);
            }
        }
    }

    #[cold]
    fn activate_all(&mut self, now: Ticks) {
        for (key, entry) in self.entries.iter_mut().enumerate() {
            let Some(entry) = entry else { continue };
            if let Some(socket) = &entry.socket {
                entry.connection.check_progress(socket, now, self.stall_ticks);
            }
            if !std::mem::replace(&mut entry.is_active, true) {
                self.active.push_back(key);
            }
        }
    }

    /// Returns whether the connection had work.
    #[inline]
    fn serve(&mut self, key: usize, now: Ticks) -> bool {
        let Entry { socket, is_active, connection } =
            &mut **self.entries[key].as_mut().expect("an active one stays");
        let room_bytes =
            connection.batching.room_bytes(self.active.is_empty()).min(RECEIVE_BUFFER_BYTES);
        let receive_buffer = &mut self.receive_buffer[..room_bytes];
        let mut worked = socket
            .as_ref()
            .is_some_and(|it| connection.serve(it, receive_buffer, &mut self.group_state, now));
        if connection.queue.is_closed() {
            if let Some(socket) = socket.take() {
                // Closing is not enough to leave the epoll, since a child that is about to exec may
                // have the socket open too.
                let _ = epoll::delete(self.epoll.fd(), &socket);
                worked = true;
            }
            if connection.drain(&mut self.group_state.shared_buffers, now) {
                self.entries[key] = None;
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
        while let Some(new_connection) = self.new_connections.receive() {
            self.add(new_connection, now);
        }
        self.poll_sockets();
        if self.trigger.take(now) {
            self.activate_all(now);
        }
        let mut turns = 0;
        for _ in 0..self.active.len() {
            let key = self.active.pop_front().expect("they were counted");
            turns += usize::from(self.serve(key, now));
            if turns == CONNECTIONS_PER_POLL {
                break;
            }
        }
        Poll::busy_if(turns > 0)
    }

    fn sleep(&mut self) -> bool {
        let mut active = self.active.iter().filter_map(|&key| self.entries[key].as_ref());
        !active.any(|it| it.socket.is_some() && it.connection.batching.is_holding())
    }
}
