//! virtio-scsi's request queues (virtio 1.2, 5.6.6.1): the transport around the `scsi` crate.
//!
//! A read, write or flush that the queue's cached permissions allow goes straight to the bdev. Any
//! other command is deferred until its logical unit is not quiesced, and is then decoded with the
//! unit's state.

mod response;
mod wire;

use super::deferred::DeferredRequests;
use super::protocol::{Protocol, Request};
use crate::unit::{self, DataOut, DeviceServer, QueueAccess, QueueMailbox};
use crate::{Disk, MAX_TARGETS};
use bdev::{Command, Op, Status, Verdict};
use dma::{Scatter, SegmentMut};
use reactor::{Handle, TaskId};
use response::Pending;
use scsi::{Action, Cdb, Failure, Permissions, Range, Reply, Sense};
use std::hint::select_unpredictable;
use std::mem::offset_of;
use std::sync::Arc;
use virtio_bindings::virtio_config::{VIRTIO_F_ANY_LAYOUT, VIRTIO_F_VERSION_1};
use virtio_bindings::virtio_scsi::*;
use virtqueue::{Chain, Error, SimpleChain};
use wire::{LunAddress, RESPONSE_BYTES, RequestHeader};

pub const FEATURES: u64 = 1 << VIRTIO_SCSI_F_HOTPLUG | 1 << VIRTIO_SCSI_F_CHANGE;

/// The target and LUN that a request's address names, if it is well formed.
pub fn target(address: LunAddress) -> Option<(usize, u16)> {
    address.target_and_lun()
}

/// Keeps a request's buffers past the call that decodes it.
///
/// # Safety
/// They must not be used once the request is answered.
unsafe fn detach_all(segments: &[SegmentMut<'_>]) -> Vec<SegmentMut<'static>> {
    // SAFETY: guest memory stays mapped until the request is answered.
    segments.iter().map(|segment| unsafe { segment.detach() }).collect()
}

/// How much of the first buffer follows the `used_bytes` at its start.
#[cold]
fn padding_bytes(buffers: &Scatter<'_>, used_bytes: usize) -> usize {
    buffers.segments().first().map_or(0, |first| first.len().saturating_sub(used_bytes))
}

/// A command that waits for access to its logical unit's state.
struct DeferredCommand {
    slot: usize,
    /// The number of its target.
    number: usize,
    lun: u16,
    cdb: Cdb,
    data_out: Vec<SegmentMut<'static>>,
    data_in: Vec<SegmentMut<'static>>,
}

struct Target {
    /// The disk's index in the worker's list.
    disk_index: usize,
    disk: scsi::Disk,
    /// What the initiator may do without a look at the unit's state: nothing, while it is paused.
    permissions: Permissions,
    access: QueueAccess,
    initiator: Arc<str>,
    server: Arc<DeviceServer>,
}

impl Target {
    #[inline]
    fn submit<'a>(
        &self,
        request: scsi::Request,
        readable: Scatter<'a>,
        writable: Scatter<'a>,
        pending: &mut Pending,
    ) -> Request<'a> {
        let command = unit::command(request, self.disk.block_bytes);
        let mut data = match command.op {
            Op::Read => writable,
            Op::Write => readable,
            _ => {
                (pending.transferred_bytes, pending.read_bytes) = (readable.len() as u32, 0);
                return Request::Submit {
                    disk: self.disk_index,
                    command,
                    data: Scatter::default(),
                };
            }
        };
        if command.len_bytes > data.len() as u64 {
            return pending.reject(VIRTIO_SCSI_S_OVERRUN);
        }
        data.truncate(command.len_bytes as usize);
        pending.transferred_bytes = command.len_bytes as u32;
        pending.read_bytes = if command.op == Op::Read { pending.transferred_bytes } else { 0 };
        Request::Submit { disk: self.disk_index, command, data }
    }

    /// Catches up with the unit's quiesces and its state.
    fn refresh(&mut self, is_idle: bool) {
        self.access.update(is_idle);
        self.permissions = match self.access.is_paused() {
            true => Permissions::default(),
            false => self.server.state.with(|state| self.disk.permissions(state, &self.initiator)),
        };
    }

    fn execute(&mut self, command: &DeferredCommand, reply: &mut Reply) -> Result<Action, Failure> {
        if command.lun != 0 {
            return scsi::execute_absent(&command.cdb, reply);
        }
        let Self { disk, permissions, initiator, server, .. } = self;
        server.consult(initiator, |state| {
            let action =
                disk.execute(state, initiator, &command.cdb, &DataOut(&command.data_out), reply);
            *permissions = disk.permissions(state, initiator);
            action
        })
    }
}

pub struct Scsi {
    mailbox: Arc<QueueMailbox>,
    /// Whether there is deferred work that the mailbox does not announce.
    has_work: bool,
    targets: [Option<Target>; MAX_TARGETS],
    /// The commands that wait for their unit, oldest first.
    deferred: Vec<DeferredCommand>,
    /// For each command that a device server has: its slot, its disk's index and its data-in
    /// buffers.
    posted: Vec<(usize, usize, Vec<SegmentMut<'static>>)>,
    reply: Reply,
    /// Whether the header and the response each have a descriptor to themselves, as with a legacy
    /// driver that has not accepted ANY_LAYOUT. Old firmware leaves padding at the end of both.
    has_legacy_framing: bool,
}

impl Scsi {
    /// For the worker that will be `task` on `reactor`.
    pub fn new(
        disks: &[Option<Arc<Disk>>; MAX_TARGETS],
        features: u64,
        reactor: Handle,
        task: TaskId,
    ) -> Self {
        let (mailbox, mut disk_indexes) = (QueueMailbox::new(reactor, task), 0..);
        let targets = disks.each_ref().map(|disk| {
            let (disk, nexus) = (disk.as_ref()?, disk.as_ref()?.nexus());
            Some(Target {
                disk_index: disk_indexes.next()?,
                disk: scsi::Disk {
                    block_bytes: disk.bdev().block_bytes(),
                    size_blocks: disk.bdev().size_blocks(),
                    unmap_granularity_bytes: disk.bdev().capabilities().unmap_granularity_bytes,
                    topology: disk.topology(),
                    read_only: disk.read_only(),
                    changeable: nexus.is_changeable(),
                    serial: disk.serial(),
                    id: disk.bdev().uuid().into_bytes(),
                },
                permissions: Permissions::default(),
                access: nexus.server().state.add_queue(&mailbox),
                initiator: nexus.initiator.clone(),
                server: nexus.server().clone(),
            })
        });
        let (deferred, posted, reply) = Default::default();
        let has_legacy_framing =
            features & (1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_F_ANY_LAYOUT) == 0;
        Self { mailbox, has_work: false, targets, deferred, posted, reply, has_legacy_framing }
    }

    #[cold]
    fn defer(
        &mut self,
        (number, lun): (usize, u16),
        cdb: Cdb,
        out: &Scatter<'_>,
        into: &Scatter<'_>,
    ) {
        // SAFETY: the buffers are dropped with the command, when it is answered or submitted.
        let (data_out, data_in) =
            unsafe { (detach_all(out.segments()), detach_all(into.segments())) };
        self.deferred.push(DeferredCommand { slot: 0, number, lun, cdb, data_out, data_in });
        self.has_work = true;
    }

    fn decode_deferred(
        &mut self,
        mut command: DeferredCommand,
        requests: &mut DeferredRequests<'_, Pending>,
    ) {
        let target = self.targets[command.number].as_mut().expect("it was found before");
        if target.access.is_paused() {
            return self.deferred.push(command);
        }
        let (slot, pending) = (command.slot, requests.pending(command.slot));
        pending.transferred_bytes =
            if command.data_out.is_empty() { 0 } else { pending.buffer_bytes };
        let request = match target.execute(&command, &mut self.reply) {
            Ok(Action::Request(request)) => {
                let (out, into) =
                    (Scatter::new(&mut command.data_out), Scatter::new(&mut command.data_in));
                target.submit(request, out, into, pending)
            }
            Ok(Action::Done) => pending.answer(Ok(&self.reply), &command.data_in),
            Err(failure) => pending.answer(Err(failure), &[]),
            Ok(action) => {
                let DeferredCommand { cdb, data_out, data_in, .. } = command;
                let (disk, initiator) = (target.disk.clone(), target.initiator.clone());
                let mailbox = self.mailbox.clone();
                self.posted.push((slot, target.disk_index, data_in));
                // The slot stays taken until the answer, so guest memory stays mapped.
                return target.server.post(initiator.clone(), move |server| {
                    mailbox.answer((
                        slot,
                        server.perform(&disk, &initiator, &cdb, &action, &DataOut(&data_out)),
                    ));
                });
            }
        };
        requests.resolve(slot, request);
    }
}

impl Protocol for Scsi {
    type Pending = Pending;

    #[inline(always)]
    fn decode_simple<'a>(
        &self,
        chain: &SimpleChain<'a>,
        pending: &mut Pending,
    ) -> Option<(usize, Command, SegmentMut<'a>)> {
        let ([header, middle, last], is_read) = (chain.parts, chain.middle_is_writable);
        let (response, data) = select_unpredictable(is_read, (middle, last), (last, middle));
        if header.len() != size_of::<RequestHeader>() || response.len() != RESPONSE_BYTES {
            return None;
        }
        let address: LunAddress = header.load(offset_of!(RequestHeader, address))?;
        let cdb: Cdb = header.load(offset_of!(RequestHeader, cdb))?;
        let (number, _) = address.target_and_lun().filter(|&(_, lun)| lun == 0)?;
        let Target { disk_index, disk, permissions, .. } = self.targets.get(number)?.as_ref()?;
        let (Range { lba, blocks }, durable) =
            disk.decode_simple_transfer(*permissions, &cdb, is_read)?;
        let block_bytes = u64::from(disk.block_bytes);
        let (offset_bytes, len_bytes) = (lba * block_bytes, u64::from(blocks) * block_bytes);
        if len_bytes != data.len() as u64 || len_bytes > i32::MAX as u64 {
            return None;
        }
        let (op, read_bytes) = select_unpredictable(is_read, (Op::Read, len_bytes), (Op::Write, 0));
        // SAFETY: the response is written only while the request is unanswered, as `Protocol`
        // allows.
        (pending.response, pending.read_bytes) = (unsafe { response.detach() }, read_bytes as u32);
        (pending.buffer_bytes, pending.transferred_bytes) = (len_bytes as u32, len_bytes as u32);
        Some((*disk_index, Command { op, offset_bytes, len_bytes, durable }, data))
    }

    #[inline]
    fn decode<'a>(
        &mut self,
        chain: Chain<'a>,
        pending: &mut Pending,
    ) -> Result<Request<'a>, Error> {
        let Chain { mut readable, mut writable, .. } = chain;
        let padding = self.has_legacy_framing.then(|| {
            (
                padding_bytes(&readable, size_of::<RequestHeader>()),
                padding_bytes(&writable, RESPONSE_BYTES),
            )
        });
        let RequestHeader { address, cdb, .. } =
            readable.take().ok_or(Error::TooShort("command"))?;
        pending.take_response(&mut writable)?;
        if let Some((after_header, after_response)) = padding {
            readable.pop_front(after_header);
            writable.pop_front(after_response);
        }
        let buffer_bytes = readable.len() + writable.len();
        pending.buffer_bytes = buffer_bytes as u32;
        let both_ways = !readable.is_empty() && !writable.is_empty();
        if both_ways || buffer_bytes > u32::MAX as usize - RESPONSE_BYTES {
            return Ok(pending.reject(VIRTIO_SCSI_S_FAILURE));
        }
        let address = address.target_and_lun();
        let found = address.and_then(|it| Some((self.targets.get(it.0)?.as_ref()?, it)));
        let Some((target, address @ (_, lun))) = found else {
            return Ok(pending.reject(VIRTIO_SCSI_S_BAD_TARGET));
        };

        if lun == 0
            && let Some(request) = target.disk.decode_permitted_io(target.permissions, &cdb)
        {
            return Ok(target.submit(request, readable, writable, pending));
        }
        self.defer(address, cdb, &readable, &writable);
        Ok(Request::Deferred)
    }

    #[inline]
    fn finish(pending: &Pending, op: Op, status: Status) -> u32 {
        match status {
            Status::Ok => pending.succeed(),
            _ => pending.fail(unit::sense(op, status).into()),
        }
    }

    fn ask_to_resend(pending: &Pending) -> u32 {
        pending.fail(Failure::Busy)
    }

    fn note_deferred(&mut self, slot: usize) {
        self.deferred.last_mut().expect("`decode` has just deferred it").slot = slot;
    }

    #[inline]
    fn has_deferred_work(&self) -> bool {
        self.has_work || self.mailbox.has_news()
    }

    fn poll_deferred(&mut self, requests: &mut DeferredRequests<'_, Pending>) {
        let has_news = self.mailbox.take_news();
        let answers = if has_news { self.mailbox.take_answers() } else { Vec::new() };
        self.has_work = false;
        for target in self.targets.iter_mut().flatten() {
            let is_idle = requests.is_idle(target.disk_index);
            if has_news || target.access.is_draining() && is_idle {
                target.refresh(is_idle);
            }
            self.has_work |= target.access.is_draining();
        }
        for (slot, mut result) in answers {
            let index = self.posted.iter().position(|&(posted, ..)| posted == slot);
            let (_, disk_index, data_in) = self.posted.swap_remove(index.expect("it was posted"));
            if result.as_ref().is_err_and(|&failure| failure == Sense::NO_SPACE.into()) {
                match requests.found_no_space(slot, disk_index) {
                    Verdict::Hold => continue,
                    Verdict::Resend => result = Err(Failure::Busy),
                    Verdict::Fail => {}
                }
            }
            let request =
                requests.pending(slot).answer(result.as_ref().map_err(|&it| it), &data_in);
            requests.resolve(slot, request);
        }
        let can_start = |command: &DeferredCommand| {
            self.targets[command.number].iter().any(|it| !it.access.is_paused())
        };
        if self.deferred.iter().any(can_start) {
            std::mem::take(&mut self.deferred)
                .into_iter()
                .for_each(|command| self.decode_deferred(command, requests));
        }
    }
}
