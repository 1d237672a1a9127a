//! The target's NVMe/TCP transport. Each listener has a thread that accepts connections and hands
//! them to the reactors. On each reactor, one poller serves all of its connections.

mod batching;
mod buffers;
mod connection;
mod group;
mod send_queue;

use crate::transport::{Admission, Listener, Port, TICK, Transport};
use crate::{Error, Options};
use group::{Group, NewConnection};
use reactor::{EventFd, MailboxSender};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use std::collections::hash_map::{Entry, HashMap};
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

const BACKLOG: i32 = 1024;
/// After this much silence the kernel probes a peer, since the host may have turned NVMe
/// keep-alives off.
const PROBE_AFTER: Duration = Duration::from_secs(60);

/// The groups by core. Each is created when its reactor gets its first connection.
type Groups = Mutex<HashMap<usize, MailboxSender<NewConnection>>>;

pub struct Tcp {
    options: Options,
    groups: Arc<Groups>,
}

impl Tcp {
    pub fn new(options: Options) -> Self {
        Self { options, groups: Arc::default() }
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    // Connections of the previous process may still be lingering on this address.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    // Connections inherit these.
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, PROBE_AFTER)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

impl Transport for Tcp {
    fn listen(&self, address: SocketAddr, port: Port) -> Result<Box<dyn Listener>, Error> {
        let start = || -> io::Result<_> {
            let (socket, stop) = (bind(address)?, Arc::new(EventFd::new()?));
            let (address, groups) = (socket.local_addr()?, self.groups.clone());
            let options = self.options;
            let acceptor = Acceptor { socket, port, groups, options, stop: stop.clone() };
            let thread = std::thread::Builder::new().name("nvmf_tcp".into());
            let thread = Some(thread.spawn(move || acceptor.run())?);
            Ok(TcpListenerHandle { address, stop, thread })
        };
        let failed = |cause| Error::os(format!("cannot listen on {address}"), cause);
        Ok(Box::new(start().map_err(failed)?))
    }
}

struct TcpListenerHandle {
    address: SocketAddr,
    stop: Arc<EventFd>,
    thread: Option<JoinHandle<()>>,
}

impl Listener for TcpListenerHandle {
    fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for TcpListenerHandle {
    fn drop(&mut self) {
        self.stop.signal();
        self.thread.take().expect("it is joined once").join().expect("a panic aborts");
    }
}

struct Acceptor {
    socket: TcpListener,
    port: Port,
    groups: Arc<Groups>,
    options: Options,
    stop: Arc<EventFd>,
}

impl Acceptor {
    fn run(self) {
        loop {
            let mut fds =
                [PollFd::new(&self.socket, PollFlags::IN), PollFd::new(&self.stop, PollFlags::IN)];
            if poll(&mut fds, None).is_ok() && !fds[1].revents().is_empty() {
                return;
            }
            match self.socket.accept() {
                Ok((socket, peer)) => {
                    if let Err(cause) = self.hand_to_reactor(socket, peer) {
                        self.port.shared.log_peer_problem(peer, &format_args!("refused: {cause}"));
                    }
                }
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
                // The process is out of descriptors or memory. The connection waits in the backlog.
                Err(_) => std::thread::sleep(TICK),
            }
        }
    }

    fn hand_to_reactor(&self, socket: TcpStream, peer: SocketAddr) -> io::Result<()> {
        let Some(admission) = self.port.admit(socket.local_addr()?, peer) else { return Ok(()) };
        let group = self.group_for(&admission)?;
        group.send(NewConnection {
            buffers: buffers::PrivateBuffers::new(&self.options)?,
            socket,
            admission,
        });
        Ok(())
    }

    fn group_for(&self, admission: &Admission) -> io::Result<MailboxSender<NewConnection>> {
        let reactor = admission.reactor();
        Ok(match self.groups.lock().unwrap().entry(reactor.core()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(place) => {
                let (shared_buffers, options) =
                    (buffers::SharedBuffers::new(&self.options)?, self.options);
                place.insert(reactor.call(move || Group::start(shared_buffers, options))?).clone()
            }
        })
    }
}
