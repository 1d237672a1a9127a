//! virtio-scsi's control and event queues (virtio 1.2, 5.6.6.2 and 5.6.6.3). They are rare work
//! that may have to wait, so the controller's thread serves them.

use super::session::Context;
use crate::Disks;
use crate::queue::{Outcome, Setup, scsi_target};
use reactor::signal;
use rustix::event::epoll::{self, EventData, EventFlags};
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use virtio_bindings::virtio_scsi::*;
use virtqueue::{Chain, Error, Ring};

pub const CONTROL_QUEUE: usize = 0;
pub const EVENT_QUEUE: usize = 1;
const MAX_EVENTS: usize = 64;
const EVENT_BYTES: usize = 16;

/// Events that wait for the guest to offer a buffer.
#[derive(Default)]
pub struct Events(VecDeque<[u8; EVENT_BYTES]>);

impl Events {
    /// Notes that target `number` has come or gone, if the guest wants to know.
    pub fn note(&mut self, features: u64, disks: &Disks, number: usize) {
        if features & 1 << VIRTIO_SCSI_F_HOTPLUG == 0 {
            return;
        }
        let mut kind = VIRTIO_SCSI_T_TRANSPORT_RESET;
        if self.0.len() == MAX_EVENTS {
            self.0.pop_front();
            kind |= VIRTIO_SCSI_T_EVENTS_MISSED;
        }
        let reason = match has_target(disks, number) {
            true => VIRTIO_SCSI_EVT_RESET_RESCAN,
            false => VIRTIO_SCSI_EVT_RESET_REMOVED,
        };
        let parts = [kind.to_le_bytes(), [1, number as u8, 0, 0], [0; 4], reason.to_le_bytes()];
        self.0.push_back(parts.as_flattened().try_into().expect("four words"));
    }
}

fn has_target(disks: &Disks, number: usize) -> bool {
    matches!(disks, Disks::Scsi(targets) if matches!(targets.get(number), Some(Some(_))))
}

pub struct ControlQueue {
    ring: Ring,
    kick: Option<OwnedFd>,
    call: Option<OwnedFd>,
    fault: Option<Error>,
    context: Arc<Context>,
}

impl ControlQueue {
    pub fn start(setup: Setup, context: Arc<Context>) -> Result<Self, Box<dyn std::error::Error>> {
        // SAFETY: each chain is answered and forgotten within the call that fetches it.
        let ring = unsafe { setup.ring() }?;
        if let Some(kick) = &setup.kick {
            epoll::add(
                &context.epoll,
                kick,
                EventData::new_u64(0),
                EventFlags::IN | EventFlags::ET,
            )?;
        }
        Ok(Self { ring, kick: setup.kick, call: setup.call, fault: None, context })
    }

    pub fn outcome(&self) -> Outcome {
        Outcome { base: self.ring.base(), fault: self.fault }
    }

    /// How many requests are waiting. The next one will bring a kick.
    pub fn waiting(&mut self) -> usize {
        self.ring.enable_kicks();
        self.ring.pending().into()
    }

    /// Answers up to `count` chains with what `serve` says it wrote.
    fn serve(
        &mut self,
        mut count: usize,
        mut serve: impl FnMut(Chain<'_>) -> Result<usize, Error>,
    ) {
        while count > 0 && self.fault.is_none() {
            let fetched = self.ring.fetch(count, |chain, used| {
                let head = chain.head;
                serve(chain).map(|written| used.push(head, written as u32))
            });
            match fetched {
                Ok(0) => break,
                Ok(fetched) => count -= fetched,
                Err(error) => self.fault = Some(error),
            }
        }
        if let (Some(true), Some(call)) = (self.ring.publish(), &self.call)
            && !signal(call)
        {
            self.fault = Some(Error::CallBlocks);
        }
    }

    pub fn send_events(&mut self, events: &mut Events) {
        // It ends with a look at the ring, which turns kicks on again.
        while let count @ 1.. = self.waiting().min(events.0.len())
            && self.fault.is_none()
        {
            self.serve(count, |chain| {
                let event =
                    events.0.pop_front().expect("no more are fetched than there are events");
                Ok(dma::copy_in(chain.writable.segments(), 0, &event))
            });
        }
    }

    /// Answers `count` control requests. No task that was sent before them may be left.
    pub fn answer(&mut self, count: usize, disks: &Disks) {
        self.serve(count, |mut chain| {
            let too_short = Error::TooShort("control request");
            let kind = u32::from_le_bytes(chain.readable.take().ok_or(too_short)?);
            let mut reply = [0; 5];
            let reply = if kind == VIRTIO_SCSI_T_TMF {
                let function = u32::from_le_bytes(chain.readable.take().ok_or(too_short)?);
                let lun = chain.readable.take().ok_or(too_short)?;
                reply[0] = match scsi_target(lun).filter(|&(number, _)| has_target(disks, number)) {
                    None => VIRTIO_SCSI_S_BAD_TARGET,
                    Some((_, 1..)) => VIRTIO_SCSI_S_INCORRECT_LUN,
                    _ if function == VIRTIO_SCSI_T_TMF_CLEAR_ACA
                        || function > VIRTIO_SCSI_T_TMF_QUERY_TASK_SET =>
                    {
                        VIRTIO_SCSI_S_FUNCTION_REJECTED
                    }
                    // Function complete. To a query it says that there is no such task.
                    _ => VIRTIO_SCSI_S_OK,
                } as u8;
                &reply[..1]
            } else {
                // A query or subscription for media events, of which a disk has none.
                &reply[..]
            };
            Ok(dma::copy_in(chain.writable.segments(), 0, reply))
        });
        if self.waiting() > 0 && self.fault.is_none() {
            // These came too late for a kick.
            self.context.bell.signal();
        }
    }
}

impl Drop for ControlQueue {
    fn drop(&mut self) {
        if let Some(kick) = &self.kick {
            let _ = epoll::delete(&self.context.epoll, kick);
        }
    }
}
