//! Opens a connection through the RDMA connection manager. Each step blocks.

use crate::fabrics::link::{ConnectParams, LinkError};
use fabrics::rdma::{AcceptData, RejectReason, RequestData};
use rdma::{CmId, Event, EventChannel, QueuePair};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Instant;
use zerocopy::IntoBytes;

impl From<rdma::Error> for LinkError {
    fn from(error: rdma::Error) -> Self {
        io::Error::other(error).into()
    }
}

pub struct Connector<'a> {
    params: &'a ConnectParams,
    deadline: Instant,
    pub events: Arc<EventChannel>,
}

impl<'a> Connector<'a> {
    pub fn new(params: &'a ConnectParams) -> Result<Self, LinkError> {
        Ok(Self { params, deadline: Instant::now() + params.timeout, events: EventChannel::new()? })
    }

    /// Finds the device and the route that lead to the target.
    pub fn resolve(&self) -> Result<Arc<CmId>, LinkError> {
        let ConnectParams { source, target, timeout, .. } = *self.params;
        let resolved = || match self.next_event()? {
            Event::Resolved => Ok(()),
            Event::Failed(cause) => Err(rdma::Error::NoRoute(target, cause).into()),
            _ => Err(LinkError::Closed),
        };
        let id = CmId::resolve(&self.events, source, target, timeout)?;
        resolved()?;
        id.resolve_route(timeout)?;
        resolved().map(|()| id)
    }

    pub fn ask_for_queue(&self, pair: &QueuePair) -> Result<(), LinkError> {
        let ConnectParams { queue_id, entries, controller_id, .. } = *self.params;
        let controller_id = if queue_id == 0 { 0 } else { controller_id };
        let request = RequestData::new(queue_id, entries, controller_id);
        pair.connect(request.as_bytes())?;
        match self.next_event()? {
            Event::Established(private) => match AcceptData::decode(&private) {
                Some(accept) if accept.crqsize >= request.hsqsize => Ok(()),
                _ => Err(LinkError::Protocol("granted a shorter RDMA queue than it was asked for")),
            },
            Event::Rejected(private) => Err(LinkError::Os(match RejectReason::decode(&private) {
                Some(reason) => io::Error::other(format!("refused: {reason}")),
                None => Errno::CONNREFUSED.into(),
            })),
            Event::Failed(cause) => Err(cause.into()),
            _ => Err(LinkError::Closed),
        }
    }

    fn next_event(&self) -> Result<Event, LinkError> {
        loop {
            if let Some((_, event)) = self.events.next()? {
                return Ok(event);
            }
            let left = self.deadline.saturating_duration_since(Instant::now());
            let left = Timespec::try_from(left).ok();
            match poll(&mut [PollFd::new(&self.events, PollFlags::IN)], left.as_ref()) {
                Ok(0) => return Err(LinkError::Os(ErrorKind::TimedOut.into())),
                Ok(_) | Err(Errno::INTR) => {}
                Err(cause) => return Err(LinkError::Os(cause.into())),
            }
        }
    }
}
