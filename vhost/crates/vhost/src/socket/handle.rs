//! How RPC commands a controller's server. Commands are carried out in order, between two
//! vhost-user messages.

use super::context::{Context, Status};
use super::server::Server;
use super::wire::Packet;
use crate::{Disks, MoveError, Settings};
use reactor::blocking::{Rerun, Work};
use std::io;
use std::ops::ControlFlow;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, mpsc};
use std::time::Duration;

/// A controller's sockets and session, on their way to another process or back.
pub struct Suspended {
    /// The listening socket, and then the session if there is one.
    pub packets: Vec<Packet>,
    /// Kept so that the slow unmapping of guest memory happens after the handover, not during it.
    pub(super) _memory: Option<Arc<virtqueue::GuestMemory>>,
}

impl From<Vec<Packet>> for Suspended {
    fn from(packets: Vec<Packet>) -> Self {
        Self { packets, _memory: None }
    }
}

pub(crate) enum Command {
    Listen,
    /// Stops all I/O and accepts no connection, until `Resume` or `Stop`. The channel must have no
    /// buffer: if the sender has timed out, the reply then fails and the server resumes by itself.
    Suspend(mpsc::SyncSender<io::Result<Suspended>>),
    /// Serves again, with the session that these packets describe if there are any.
    Resume(Vec<Packet>),
    /// Unpins guest memory ahead of an upgrade. It sends once the queues have left that memory, and
    /// drops the sender once the memory is unpinned.
    Unpin(mpsc::Sender<()>),
    /// Pins guest memory again after an upgrade, whether that has succeeded or not.
    Pin,
    /// SCSI target `number` has been added or removed.
    SetTargets {
        disks: Disks,
        number: usize,
    },
    /// A disk's size has changed.
    Resized,
    MoveQueue {
        queue: usize,
        core: usize,
        timeout: Duration,
        reply: mpsc::Sender<Result<(), MoveError>>,
    },
    /// Without `force`, it is refused while a VM is connected.
    Stop {
        force: bool,
    },
}

/// Receives true once a command is carried out, or false if it is refused.
pub(super) type Acknowledgement = mpsc::Sender<bool>;

pub(crate) struct ServerHandle {
    commands: mpsc::Sender<(Command, Acknowledgement)>,
    work: Work,
    context: Arc<Context>,
}

impl ServerHandle {
    pub fn start(
        settings: Settings,
        listener: UnixListener,
        disks: Disks,
        is_suspended: bool,
    ) -> io::Result<Self> {
        let (context, (commands, inbox)) = (Arc::new(Context::new(settings)?), mpsc::channel());
        let mut server = Some(Server::new(context.clone(), inbox, listener, disks, is_suspended)?);
        let work = Work::new(move || match server.as_mut().map(Server::step) {
            Some(ControlFlow::Continue(rerun)) => rerun,
            Some(ControlFlow::Break(stopped)) => {
                // The disks are released before the stop is acknowledged.
                server = None;
                let _ = stopped.send(true);
                Rerun::No
            }
            None => Rerun::No,
        });
        context.watches.subscribe(&work);
        Ok(Self { commands, work, context })
    }

    /// Waits until the command is carried out. Returns false if it was refused.
    pub fn call(&self, command: Command) -> bool {
        self.enqueue(command).recv().expect("a running server acknowledges every command")
    }

    /// Does not wait. If the server has stopped, the command is dropped.
    pub fn send(&self, command: Command) {
        self.enqueue(command);
    }

    fn enqueue(&self, command: Command) -> mpsc::Receiver<bool> {
        let (acknowledgement, acknowledged) = mpsc::channel();
        let _ = self.commands.send((command, acknowledgement));
        self.work.schedule();
        acknowledged
    }

    pub fn status(&self) -> Status {
        self.context.status.lock().unwrap().clone()
    }
}
