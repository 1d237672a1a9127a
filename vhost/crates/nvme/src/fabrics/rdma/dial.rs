//! Making a connection, through the RDMA connection manager. Each step waits.

use crate::fabrics::link::{Broken, Dial};
use fabrics::rdma::{Grant, Refusal, Request};
use rdma::{Event, Events, Id, Pair};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Instant;

impl From<rdma::Error> for Broken {
    fn from(error: rdma::Error) -> Self {
        io::Error::other(error).into()
    }
}

pub struct Call<'a> {
    dial: &'a Dial,
    deadline: Instant,
    pub events: Arc<Events>,
}

impl<'a> Call<'a> {
    pub fn new(dial: &'a Dial) -> Result<Self, Broken> {
        Ok(Self { dial, deadline: Instant::now() + dial.timeout, events: Events::new()? })
    }

    /// Finds the device and the route that lead to the target.
    pub fn resolve(&self) -> Result<Arc<Id>, Broken> {
        let Dial { source, target, timeout, .. } = *self.dial;
        let resolved = || match self.next_event()? {
            Event::Resolved => Ok(()),
            Event::Failed(cause) => Err(rdma::Error::NoRoute(target, cause).into()),
            _ => Err(Broken::Closed),
        };
        let id = Id::resolve(&self.events, source, target, timeout)?;
        resolved()?;
        id.resolve_route(timeout)?;
        resolved().map(|()| id)
    }

    pub fn ask_for_queue(&self, pair: &Pair) -> Result<(), Broken> {
        let Dial { queue_id, entries, controller_id, .. } = *self.dial;
        let controller_id = if queue_id == 0 { 0 } else { controller_id };
        let request = Request { queue_id, receives: entries, sq_size: entries - 1, controller_id };
        pair.connect(&request.encode())?;
        match self.next_event()? {
            Event::Established(private) => match Grant::decode(&private) {
                Some(grant) if grant.receives >= request.sq_size => Ok(()),
                _ => Err(Broken::Protocol("granted a shorter RDMA queue than it was asked for")),
            },
            Event::Rejected(private) => Err(Broken::Os(match Refusal::decode(&private) {
                Some(refusal) => io::Error::other(format!("refused: {}", refusal.reason())),
                None => Errno::CONNREFUSED.into(),
            })),
            Event::Failed(cause) => Err(cause.into()),
            _ => Err(Broken::Closed),
        }
    }

    fn next_event(&self) -> Result<Event, Broken> {
        loop {
            if let Some((_, event)) = self.events.next()? {
                return Ok(event);
            }
            let left = self.deadline.saturating_duration_since(Instant::now());
            let left = Timespec::try_from(left).ok();
            match poll(&mut [PollFd::new(&self.events, PollFlags::IN)], left.as_ref()) {
                Ok(0) => return Err(Broken::Os(ErrorKind::TimedOut.into())),
                Ok(_) | Err(Errno::INTR) => {}
                Err(cause) => return Err(Broken::Os(cause.into())),
            }
        }
    }
}
