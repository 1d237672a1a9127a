//! A controller's listening socket and its session. It serves one VM at a time, because a second
//! would be a second writer.
//!
//! It runs in steps on the blocking thread pool. A step may wait for its own queues to drain, but
//! never for the peer, and it does not learn which event caused it: each step checks everything.

use super::context::Context;
use super::epoll::Watched;
use super::handle::{Acknowledgement, Command, Description, Resumption};
use super::session::{PreparedSession, Progress, Session};
use super::wire::poll_now;
use crate::{Disks, MoveError, peer};
use reactor::EventFd;
use reactor::blocking::Rerun;
use rustix::event::PollFlags;
use std::collections::BTreeSet;
use std::io;
use std::ops::ControlFlow;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// The pause after a failed accept. Without it we would spin while descriptors are used up.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Serving,
    /// The queues run, but messages and connections wait.
    Holding,
    /// The queues are stopped too.
    Suspended,
}

pub(super) struct Server {
    context: Arc<Context>,
    inbox: mpsc::Receiver<(Command, Acknowledgement)>,
    listener: Watched<UnixListener>,
    _wakeup: Watched<Arc<EventFd>>,
    is_listening: bool,
    phase: Phase,
    accept_paused_until: Option<Instant>,
    disks: Disks,
    session: Option<Session>,
}

impl Server {
    pub fn new(
        context: Arc<Context>,
        inbox: mpsc::Receiver<(Command, Acknowledgement)>,
        listener: UnixListener,
        disks: Disks,
        is_suspended: bool,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let mut server = Self {
            listener: context.watches.watch(listener)?,
            _wakeup: context.watches.watch(context.wakeup.clone())?,
            context,
            inbox,
            is_listening: false,
            phase: if is_suspended { Phase::Suspended } else { Phase::Serving },
            accept_paused_until: None,
            disks,
            session: None,
        };
        if !server.context.settings.delay {
            server.listen();
        }
        Ok(server)
    }

    /// Handles at most one message and one new connection, and all commands. Breaks when the server
    /// is to stop, with the acknowledgement that is due once it has been dropped.
    pub fn step(&mut self) -> ControlFlow<Acknowledgement, Rerun> {
        // The session goes first, so that a VM that has just left no longer counts as connected.
        let progress = self.session.as_mut().and_then(|session| match self.phase {
            Phase::Serving => Some(session.step()),
            Phase::Holding => Some(session.step_without_reading()),
            Phase::Suspended => None,
        });
        if progress == Some(Progress::Ended) {
            self.session = None;
        }
        while let Ok((command, acknowledgement)) = self.inbox.try_recv() {
            match self.execute(command) {
                ControlFlow::Continue(is_done) => _ = acknowledgement.map(|it| it.send(is_done)),
                ControlFlow::Break(()) => return ControlFlow::Break(acknowledgement),
            }
        }
        // One edge may stand for several messages or connections, so after either we look again.
        if self.accept() || progress == Some(Progress::HandledMessage) {
            return ControlFlow::Continue(Rerun::Now);
        }
        let session = self.session.as_ref().filter(|_| self.phase != Phase::Suspended);
        let session_deadline = session.and_then(Session::deadline);
        let deadline = session_deadline.into_iter().chain(self.accept_paused_until).min();
        let delay = deadline.map(|time| time.saturating_duration_since(Instant::now()));
        ControlFlow::Continue(delay.map_or(Rerun::No, Rerun::After))
    }

    /// Breaks for a stop. Otherwise returns whether the command was carried out.
    fn execute(&mut self, command: Command) -> ControlFlow<(), bool> {
        match command {
            Command::Listen => self.listen(),
            Command::Describe(reply) => _ = reply.send(self.describe()),
            Command::Suspend(reply) => {
                self.phase = Phase::Suspended;
                let _ = reply.send(self.session.as_mut().map(Session::suspend));
            }
            Command::Resume(resumption, reply) => {
                self.resume(resumption);
                let _ = reply.send(());
            }
            Command::Unpin(progress) => {
                let pinned = self.session.as_mut().and_then(Session::unpin_for_upgrade);
                let _ = progress.send(());
                drop(pinned);
            }
            Command::Pin => {
                if let Some(session) = &mut self.session {
                    session.release_routes();
                    session.pin_after_upgrade();
                }
            }
            Command::SetTargets { disks, number } => {
                if let Some(session) = &mut self.session {
                    session.set_targets(disks.clone(), number);
                }
                self.disks = disks;
            }
            Command::Resized => self.session.iter_mut().for_each(Session::announce_sizes),
            Command::MoveQueue { queue, core, timeout, reply } => {
                let session = self.session.as_mut().filter(|_| self.phase != Phase::Suspended);
                let session = session.ok_or(MoveError::NotConnected);
                let _ = reply.send(session.and_then(|it| it.move_queue(queue, core, timeout)));
            }
            Command::Stop { force: false }
                if self.phase != Phase::Suspended && self.is_connected() =>
            {
                return ControlFlow::Continue(false);
            }
            Command::Stop { .. } => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(true)
    }

    fn listen(&mut self) {
        self.is_listening = true;
        self.context.status.lock().unwrap().listening = true;
    }

    fn describe(&mut self) -> io::Result<Description> {
        if self.phase == Phase::Serving {
            self.phase = Phase::Holding;
            self.session.iter_mut().for_each(Session::hold_routes);
        }
        let session = self.session.as_ref();
        Ok(Description {
            listener: self.listener.get().try_clone()?.into(),
            session: session.map(Session::describe).transpose()?.unwrap_or_default(),
            _memory: session.map(Session::guest_memory),
        })
    }

    fn resume(&mut self, resumption: Resumption) {
        self.phase = Phase::Serving;
        let prepared = match resumption {
            Resumption::Own => {
                self.session.iter_mut().for_each(Session::resume);
                // The event of a message that had to wait is used up.
                return self.context.wakeup.signal();
            }
            Resumption::Described(packets) if packets.is_empty() => return,
            Resumption::Described(packets) => {
                PreparedSession::new(packets, matches!(self.disks, Disks::Scsi(_)))
            }
            Resumption::Prepared(prepared) => prepared,
        };
        let (context, disks) = (self.context.clone(), self.disks.clone());
        let session = prepared.and_then(|it| Ok(Session::take_over(context, disks, *it)?));
        let report = |error| self.context.report(format!("disconnected in an upgrade: {error}"));
        self.session = session.map_err(report).ok();
    }

    fn is_connected(&self) -> bool {
        self.session.as_ref().is_some_and(|session| !session.peer_has_left())
    }

    /// The UUIDs of the domains that its disks are attached to.
    fn domains(&self) -> Vec<String> {
        let settings = &self.context.settings;
        // A disk is named by its label, or else after its controller.
        let labels = self.disks.iter().filter_map(|disk| disk.label());
        let names = labels.chain([settings.name.as_str()]);
        let domains: BTreeSet<_> = names.filter_map(|name| (settings.domain_of)(name)).collect();
        domains.into_iter().collect()
    }

    /// Takes or refuses one waiting connection. Returns whether there was one.
    fn accept(&mut self) -> bool {
        self.accept_paused_until.take_if(|time| *time <= Instant::now());
        let may_accept =
            self.is_listening && self.phase == Phase::Serving && self.accept_paused_until.is_none();
        // Without a free descriptor, accept fails even if nobody is waiting, so poll first.
        if !may_accept || !poll_now(self.listener.get(), PollFlags::IN).contains(PollFlags::IN) {
            return false;
        }
        if let Err(error) = self.try_accept() {
            tracing::warn!("{}: cannot take a connection: {error}", self.context.settings.name);
            self.accept_paused_until = Some(Instant::now() + ACCEPT_RETRY);
        }
        true
    }

    fn try_accept(&mut self) -> io::Result<()> {
        let ((socket, _), name) = (self.listener.get().accept()?, &self.context.settings.name);
        if let Err(refusal) = peer::check_domain(&socket, &self.domains()) {
            // `penstock disk attach` tries the socket from a process that ends at once.
            if refusal != peer::Refusal::Ended && self.context.may_log() {
                tracing::warn!("{name}: {refusal}");
            }
            return Ok(());
        }
        if self.is_connected() {
            if self.context.may_log() {
                tracing::warn!("{name}: refused a second VM, since one is connected");
            }
            return Ok(());
        }
        // Dropping the old session first ends the last VM's requests before the next one's begin.
        self.session = None;
        self.session = Some(Session::new(self.context.clone(), socket, self.disks.clone())?);
        if self.context.may_log() {
            tracing::info!("{name}: connected");
        }
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.context.watches.unsubscribe();
    }
}
