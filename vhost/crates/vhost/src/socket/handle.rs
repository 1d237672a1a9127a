//! How RPC commands a controller's server. Commands are carried out in order, between two
//! vhost-user messages.

use super::context::{Context, Status};
use super::server::Server;
use super::session::{Checkpoint, PreparedSession, ResumeError};
use super::wire::Packet;
use crate::{Disks, MoveError, Settings};
use reactor::blocking::{Rerun, Work};
use std::io;
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, mpsc};
use std::time::Duration;

/// A controller's sockets and session, on their way to another process or back.
pub struct Description {
    pub listener: OwnedFd,
    /// Empty if no VM is connected.
    pub session: Vec<Packet>,
    /// Kept so that the slow unmapping of guest memory happens after the handover, not during it.
    pub(super) _memory: Option<Arc<virtqueue::GuestMemory>>,
}

/// The session with which a suspended controller goes on.
#[derive(Default)]
pub enum Resumption {
    /// The one that it had when it was suspended, if any.
    #[default]
    Own,
    /// The one in a [`Description`].
    Described(Vec<Packet>),
    Prepared(Result<Box<PreparedSession>, ResumeError>),
}

pub(crate) enum Command {
    Listen,
    /// Also takes no more messages or connections, until `Resume` or `Stop`.
    Describe(mpsc::Sender<io::Result<Description>>),
    /// Stops the queues too, and gives the writer locks up.
    Suspend(mpsc::Sender<Option<Checkpoint>>),
    Resume(Resumption, mpsc::Sender<()>),
    /// Unpins guest memory ahead of an upgrade. It sends once the queues have left that memory, and
    /// drops the sender once the memory is unpinned.
    Unpin(mpsc::Sender<()>),
    /// Ends an upgrade, whether that has succeeded or not, and so pins guest memory again.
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

/// Receives true once a command is carried out, or false if it is refused. It is `None` if nobody
/// waits for that.
pub(super) type Acknowledgement = Option<mpsc::Sender<bool>>;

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
                stopped.inspect(|it| _ = it.send(true));
                Rerun::No
            }
            None => Rerun::No,
        });
        context.watches.subscribe(&work);
        // A connection may be waiting already. A suspended server looks when it is resumed.
        if !is_suspended {
            work.schedule();
        }
        Ok(Self { commands, work, context })
    }

    /// Waits until the command is carried out. Returns false if it was refused.
    pub fn call(&self, command: Command) -> bool {
        let (acknowledgement, acknowledged) = mpsc::channel();
        self.enqueue(command, Some(acknowledgement));
        acknowledged.recv().expect("a running server acknowledges every command")
    }

    /// Does not wait. If the server has stopped, the command is dropped.
    pub fn send(&self, command: Command) {
        self.enqueue(command, None);
    }

    fn enqueue(&self, command: Command, acknowledgement: Acknowledgement) {
        let _ = self.commands.send((command, acknowledgement));
        self.work.schedule();
    }

    pub fn status(&self) -> Status {
        self.context.status.lock().unwrap().clone()
    }
}
