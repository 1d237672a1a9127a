//! virtio-scsi's control and event queues (virtio 1.2, 5.6.6.2 and 5.6.6.3). They are rare work
//! that may have to wait, so the session serves them and no reactor does.

use super::context::Context;
use super::epoll::Watched;
use crate::queue::{Outcome, Setup, scsi_target};
use crate::{Disk, Disks, MAX_TARGETS};
use reactor::signal;
use scsi::Attention;
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use virtio_bindings::virtio_scsi::*;
use virtqueue::{Chain, Error, Ring};
use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

pub const CONTROL_QUEUE: usize = 0;
pub const EVENT_QUEUE: usize = 1;
const MAX_EVENTS: usize = 64;
const EVENT_BYTES: usize = size_of::<Event>();

/// `struct virtio_scsi_event`.
#[repr(C)]
#[derive(IntoBytes)]
struct Event {
    kind: U32,
    lun: [u8; 8],
    reason: U32,
}

/// The changes to its targets that a guest has yet to be told of.
pub struct Events {
    /// They wait for the guest to offer a buffer.
    pub waiting: VecDeque<[u8; EVENT_BYTES]>,
    /// Each target's size in blocks, as the guest knows it.
    sizes: [Option<u64>; MAX_TARGETS],
}

fn size_blocks(disks: &Disks, number: usize) -> Option<u64> {
    disks.target(number).map(|disk| disk.bdev().size_blocks())
}

fn raise(disk: &Disk, attention: Attention) {
    disk.nexus().amend(|state, initiator| state.raise(initiator, attention));
}

impl Events {
    pub fn new(disks: &Disks) -> Self {
        Self { waiting: VecDeque::new(), sizes: std::array::from_fn(|it| size_blocks(disks, it)) }
    }

    /// Returns false if an older event had to make room.
    fn push(&mut self, mut kind: u32, number: usize, reason: u32) -> bool {
        let has_room = self.waiting.len() < MAX_EVENTS;
        if !has_room {
            self.waiting.pop_front();
            kind |= VIRTIO_SCSI_T_EVENTS_MISSED;
        }
        // LUN 0 of the target, in virtio-scsi's addressing (5.6.6.1).
        let lun = [1, number as u8, 0, 0, 0, 0, 0, 0];
        let event = Event { kind: kind.into(), lun, reason: reason.into() };
        self.waiting.push_back(zerocopy::transmute!(event));
        has_room
    }

    /// Notes that target `number` has been added or removed. A guest that takes no events, or has
    /// missed one, gets a unit attention on its other targets.
    pub fn note_hot_plug(&mut self, features: u64, disks: &Disks, number: usize) {
        self.sizes[number] = size_blocks(disks, number);
        let reason = match disks.target(number) {
            Some(_) => VIRTIO_SCSI_EVT_RESET_RESCAN,
            None => VIRTIO_SCSI_EVT_RESET_REMOVED,
        };
        if features & 1 << VIRTIO_SCSI_F_HOTPLUG == 0
            || !self.push(VIRTIO_SCSI_T_TRANSPORT_RESET, number, reason)
        {
            let others = (0..MAX_TARGETS).filter(|&other| other != number);
            others
                .filter_map(|it| disks.target(it))
                .for_each(|it| raise(it, Attention::LunsChanged));
        }
    }

    /// Notes the targets that have a new size. The request queues must be stopped.
    pub fn note_sizes(&mut self, features: u64, disks: &Disks) {
        for number in 0..MAX_TARGETS {
            let size = size_blocks(disks, number);
            let changed = std::mem::replace(&mut self.sizes[number], size) != size;
            let Some(disk) = disks.target(number).filter(|_| changed) else { continue };
            raise(disk, Attention::CapacityChanged);
            if features & 1 << VIRTIO_SCSI_F_CHANGE != 0 {
                let reason = u16::from_le_bytes(Attention::CapacityChanged.codes());
                self.push(VIRTIO_SCSI_T_PARAM_CHANGE, number, reason.into());
            }
        }
    }
}

/// Call it when the VM has left. It frees what the VM held by RESERVE, and clears its unit
/// attentions.
pub fn lose_nexus(disks: &Disks) {
    let targets = (0..MAX_TARGETS).filter_map(|number| disks.target(number));
    targets.for_each(|disk| disk.nexus().amend(scsi::Unit::lose_nexus));
}

/// Carries out a task management function for an initiator that has no task left.
fn manage(disk: &Disk, function: u32) -> u32 {
    let nexus = disk.nexus();
    match function {
        VIRTIO_SCSI_T_TMF_LOGICAL_UNIT_RESET => {
            nexus.edit_quiesced(scsi::Unit::reset);
        }
        VIRTIO_SCSI_T_TMF_CLEAR_TASK_SET => {
            nexus.edit_quiesced(|_| ());
        }
        VIRTIO_SCSI_T_TMF_I_T_NEXUS_RESET => nexus.amend(scsi::Unit::reset_nexus),
        // To a query, "function complete" says that there is no such task.
        VIRTIO_SCSI_T_TMF_ABORT_TASK
        | VIRTIO_SCSI_T_TMF_ABORT_TASK_SET
        | VIRTIO_SCSI_T_TMF_QUERY_TASK
        | VIRTIO_SCSI_T_TMF_QUERY_TASK_SET => {}
        _ => return VIRTIO_SCSI_S_FUNCTION_REJECTED,
    }
    VIRTIO_SCSI_S_OK
}

pub struct ControlQueue {
    ring: Ring,
    _kick: Option<Watched<OwnedFd>>,
    call: Option<OwnedFd>,
    fault: Option<Error>,
    context: Arc<Context>,
}

impl ControlQueue {
    pub fn start(
        setup: Setup,
        context: Arc<Context>,
    ) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        let ring = setup.start_ring()?;
        let _kick = setup.kick.map(|kick| context.watches.watch(kick)).transpose()?;
        Ok(Self { ring, _kick, call: setup.call, fault: None, context })
    }

    pub fn outcome(&self) -> Outcome {
        Outcome { base: self.ring.base(), fault: self.fault, wait_times: Default::default() }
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
        // The loop ends with a call of `waiting`, which enables kicks again.
        while let count @ 1.. = self.waiting().min(events.waiting.len())
            && self.fault.is_none()
        {
            self.serve(count, |chain| {
                let event =
                    events.waiting.pop_front().expect("no more are fetched than there are events");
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
                let found = scsi_target(lun).and_then(|(it, lun)| Some((disks.target(it)?, lun)));
                reply[0] = match found {
                    None => VIRTIO_SCSI_S_BAD_TARGET,
                    Some((_, 1..)) => VIRTIO_SCSI_S_INCORRECT_LUN,
                    Some((disk, 0)) => manage(disk, function),
                } as u8;
                &reply[..1]
            } else {
                // A query or subscription for media events, of which a disk has none.
                &reply[..]
            };
            Ok(dma::copy_in(chain.writable.segments(), 0, reply))
        });
        if self.waiting() > 0 && self.fault.is_none() {
            // These arrived while kicks were disabled, so nothing else would cause another step.
            self.context.wakeup.signal();
        }
    }
}
