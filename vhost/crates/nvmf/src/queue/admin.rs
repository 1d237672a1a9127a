//! Executes an admin queue's commands. None of them needs a device, so all except Asynchronous
//! Event Requests complete at once.

use super::{ABORTED, CommandRef, Response};
use crate::association::QueueIdentity;
use crate::identify::{self, MAX_EVENT_REQUESTS};
use crate::tables::Tables;
use crate::transport::Admission;
use dma::SegmentMut;
use fabrics::{Property, discovery, nqn, vendor};
use nvme_spec::dwords::feature::{self, DISCOVERY_EVENTS, NAMESPACE_EVENTS};
use nvme_spec::dwords::{Features, GetLogPage, Identify};
use nvme_spec::identify::{DATA_BYTES, cns};
use nvme_spec::log::{FirmwareSlotLog, HealthLog, lid};
use nvme_spec::register::{
    self, CC_ENABLE, CC_SHUTDOWN, CSTS_READY, CSTS_SHUTDOWN_DONE, Capabilities,
};
use nvme_spec::{Command, Status, opcode, text};
use reactor::{Ticks, clock};
use std::time::Duration;
use zerocopy::IntoBytes;

/// The longest keep-alive time-out for a discovery controller. Anyone may create one, so none may
/// stay idle for ever.
const DISCOVERY_KEEP_ALIVE_MS: u32 = 120_000;

/// The time that a controller claims to need to become ready.
const READY_TIMEOUT: Duration = Duration::from_secs(15);

/// The features whose value is always 0.
const FIXED_FEATURES: [u8; 5] = [
    feature::ARBITRATION,
    feature::POWER_MANAGEMENT,
    feature::TEMPERATURE_THRESHOLD,
    feature::ERROR_RECOVERY,
    feature::WRITE_ATOMICITY,
];

pub struct AdminQueue {
    identity: QueueIdentity,
    pub is_discovery: bool,
    configuration: u32,
    keep_alive_ms: u32,
    /// The events that the host has turned on.
    events: u32,
    event_requests: Vec<CommandRef>,
    /// Whether an event was sent whose log page the host has not read yet. No other is sent until
    /// then.
    is_masked: bool,
    /// The discovery log's generation when the host last read it.
    generation: u64,
}

/// Copies a log page to `data`, starting at `offset`. The rest of `data` stays zero.
fn copy_log(log: &[u8], offset: u64, data: SegmentMut<'_>) -> Result<(), Status> {
    let rest = usize::try_from(offset).ok().and_then(|offset| log.get(offset..));
    let rest = rest.ok_or(Status::INVALID_FIELD)?;
    data.write(&rest[..rest.len().min(data.len())]);
    Ok(())
}

impl AdminQueue {
    pub fn new(identity: QueueIdentity, keep_alive_ms: u32, generation: u64) -> Self {
        Self {
            is_discovery: identity.nqn == nqn::DISCOVERY,
            identity,
            configuration: 0,
            keep_alive_ms,
            events: 0,
            event_requests: Vec::new(),
            is_masked: false,
            generation,
        }
    }

    /// When the controller's keep-alive timer expires, if no further command arrives.
    pub fn deadline(&self, now: Ticks) -> Ticks {
        let ms = match self.keep_alive_ms {
            0 | DISCOVERY_KEEP_ALIVE_MS.. if self.is_discovery => DISCOVERY_KEEP_ALIVE_MS,
            0 => return Ticks::MAX,
            ms => ms,
        };
        now.saturating_add(clock::ticks(Duration::from_millis(ms.into())))
    }

    /// Returns the command's response, or `None` if it completes later. Responses to earlier
    /// commands that this one completes are added to `responses`.
    pub fn execute(
        &mut self,
        admission: &Admission,
        command_ref: CommandRef,
        command: &Command,
        data: SegmentMut<'_>,
        responses: &mut Vec<(CommandRef, Response)>,
    ) -> Option<Response> {
        let tables = &mut *admission.shared.lock();
        if tables.controller(admission.id).is_none() {
            return Some((ABORTED, 0));
        }
        let result = match command.opcode {
            opcode::FABRICS => self.property(tables, admission, command).map(Some),
            _ if self.configuration & CC_ENABLE == 0 => Err(Status::SEQUENCE_ERROR),
            opcode::ASYNC_EVENT if self.event_requests.len() < MAX_EVENT_REQUESTS.into() => {
                self.event_requests.push(command_ref);
                Ok(None)
            }
            opcode::ASYNC_EVENT => Err(Status::EVENT_LIMIT_EXCEEDED),
            opcode::KEEP_ALIVE => Ok(Some(0)),
            // Result 1 means that the command was not aborted, which the specification always
            // allows.
            opcode::ABORT => Ok(Some(1)),
            opcode::IDENTIFY => self.identify(tables, admission, command, data).map(|()| Some(0)),
            opcode::GET_LOG_PAGE => self.log(tables, admission, command, data).map(|()| Some(0)),
            opcode::GET_FEATURES | opcode::SET_FEATURES => {
                self.feature(tables, admission, command).map(|value| Some(value.into()))
            }
            _ => Err(Status::INVALID_OPCODE),
        };
        if self.configuration & CC_ENABLE == 0 {
            self.abort_event_requests(responses);
        }
        responses.extend(self.event(tables, admission.id));
        result.map_or_else(|status| Some((status, 0)), |it| it.map(|it| (Status::SUCCESS, it)))
    }

    /// Completes an Asynchronous Event Request, if one is outstanding and there is an event to
    /// report.
    pub fn event(
        &mut self,
        tables: &mut Tables,
        connection_id: u64,
    ) -> Option<(CommandRef, Response)> {
        const NOTICE: u8 = 2;
        const NAMESPACE_CHANGED: u8 = 0x00;
        const DISCOVERY_LOG_CHANGED: u8 = 0xf0;
        let (has_changed, bit, detail, page) = if self.is_discovery {
            (
                tables.generation != self.generation,
                DISCOVERY_EVENTS,
                DISCOVERY_LOG_CHANGED,
                lid::DISCOVERY,
            )
        } else {
            let has_changed = !tables.controller(connection_id)?.changed.is_empty();
            (has_changed, NAMESPACE_EVENTS, NAMESPACE_CHANGED, lid::CHANGED_NAMESPACES)
        };
        if !has_changed || self.is_masked || self.events & bit == 0 {
            return None;
        }
        let command_ref = self.event_requests.pop()?;
        self.is_masked = true;
        Some((command_ref, (Status::SUCCESS, u32::from_le_bytes([NOTICE, detail, page, 0]).into())))
    }

    pub fn abort_event_requests(&mut self, responses: &mut Vec<(CommandRef, Response)>) {
        responses
            .extend(self.event_requests.drain(..).map(|command_ref| (command_ref, (ABORTED, 0))));
    }

    fn property(
        &mut self,
        tables: &mut Tables,
        admission: &Admission,
        command: &Command,
    ) -> Result<u64, Status> {
        let Property { offset, is_64_bit, value } =
            Property::decode(command).ok_or(Status::SEQUENCE_ERROR)?;
        let bit_if = |mask: u32, bit: u32| if self.configuration & mask != 0 { bit } else { 0 };
        let flags = Capabilities::CONTIGUOUS_QUEUES | Capabilities::NVM_COMMAND_SET;
        let Capabilities(capabilities) =
            Capabilities::new(admission.options.max_queue_depth.into(), READY_TIMEOUT, flags);
        match (offset, is_64_bit, value) {
            (register::CAP, true, None) => Ok(capabilities),
            (register::VS, false, None) => Ok(identify::VERSION.into()),
            (register::CC, false, None) => Ok(self.configuration.into()),
            (register::CSTS, false, None) => {
                Ok((bit_if(CC_ENABLE, CSTS_READY) | bit_if(CC_SHUTDOWN, CSTS_SHUTDOWN_DONE)).into())
            }
            (register::CC, false, Some(value)) => {
                self.configuration = value as u32;
                let controller = tables.controller(admission.id).ok_or(ABORTED)?;
                controller.is_ready = self.configuration & (CC_ENABLE | CC_SHUTDOWN) == CC_ENABLE;
                if !controller.is_ready {
                    (self.events, self.is_masked, controller.writes_through) = (0, false, false);
                    let queues: Vec<_> = controller.queues.range(1..).map(|it| *it.1).collect();
                    queues.into_iter().for_each(|connection_id| tables.disconnect(connection_id));
                }
                Ok(0)
            }
            _ => Err(Status::INVALID_FIELD),
        }
    }

    fn identify(
        &self,
        tables: &mut Tables,
        admission: &Admission,
        command: &Command,
        data: SegmentMut<'_>,
    ) -> Result<(), Status> {
        if data.len() != DATA_BYTES {
            return Err(Status::SGL_LENGTH_INVALID);
        }
        let subsystem = &tables.subsystems[&self.identity.nqn];
        let transport = (admission.kind, &admission.options);
        data.write(&identify::answer(command, subsystem, self.identity.controller, transport)?);
        // Penstock's initiator identifies a namespace only to check it. It never starts to use a
        // new namespace on an old controller.
        let is_penstock = self.identity.host_id.ends_with(&vendor::HOLDS_WRITES_MARK);
        if command.dwords::<Identify>().cns == cns::NAMESPACE && !is_penstock {
            tables.controller(admission.id).ok_or(ABORTED)?.removed.remove(&command.nsid.get());
        }
        Ok(())
    }

    fn log(
        &mut self,
        tables: &mut Tables,
        admission: &Admission,
        command: &Command,
        data: SegmentMut<'_>,
    ) -> Result<(), Status> {
        let dwords: &GetLogPage = command.dwords();
        if dwords.len_bytes() != data.len() as u64 {
            return Err(Status::SGL_LENGTH_INVALID);
        }
        let (offset, clears_event) = (dwords.lpo.get(), dwords.lsp & GetLogPage::RETAIN_EVENT == 0);
        let mut page = [0; 512];
        match (dwords.lid, self.is_discovery) {
            (lid::DISCOVERY, true) => {
                let entries = tables.discover(&self.identity.host_nqn, admission.local.ip());
                let generation = tables.generation;
                let (genctr, numrec) = (generation.into(), (entries.clone().count() as u64).into());
                let mut log =
                    discovery::Header { genctr, numrec, ..Default::default() }.as_bytes().to_vec();
                // Anyone may ask for this log, so no more of it is copied than the command reads.
                let wanted =
                    offset.saturating_add(dwords.len_bytes()) / discovery::Entry::BYTES as u64;
                entries.take(wanted as usize).for_each(|entry| log.extend(entry().as_bytes()));
                copy_log(&log, offset, data)?;
                self.generation = generation;
            }
            (lid::CHANGED_NAMESPACES, false) => {
                let changed = &mut tables.controller(admission.id).ok_or(ABORTED)?.changed;
                let log: Vec<_> = changed.iter().flat_map(|nsid| nsid.to_le_bytes()).collect();
                copy_log(&log, offset, data)?;
                if clears_event {
                    changed.clear();
                }
            }
            (vendor::HOLDER_LOG, false) => {
                let namespace =
                    tables.subsystems[&self.identity.nqn].namespaces.get(&command.nsid.get());
                let state = namespace.ok_or(Status::INVALID_NAMESPACE)?.reservation.state();
                let holder = state.holder().map_or("", |it| &it.host.nqn);
                page[..vendor::HOLDER_LOG_BYTES]
                    .copy_from_slice(&text::padded::<{ vendor::HOLDER_LOG_BYTES }>(holder, 0));
                return copy_log(&page, offset, data);
            }
            // The target keeps no reservation notifications or errors, so these two logs are always
            // empty.
            (lid::RESERVATION_NOTIFICATIONS, false) => return copy_log(&page, offset, data),
            (lid::ERRORS, false) => return copy_log(&page, offset, data),
            (lid::HEALTH, false) => {
                let log = HealthLog { available_spare: 100, ..Default::default() };
                return copy_log(log.as_bytes(), offset, data);
            }
            (lid::FIRMWARE_SLOTS, false) => {
                let mut log = FirmwareSlotLog { afi: 1, ..Default::default() };
                log.frs[0] = text::padded(env!("CARGO_PKG_VERSION"), b' ');
                return copy_log(log.as_bytes(), offset, data);
            }
            _ => return Err(Status::INVALID_LOG_PAGE),
        }
        self.is_masked &= !clears_event;
        Ok(())
    }

    fn feature(
        &mut self,
        tables: &mut Tables,
        admission: &Admission,
        command: &Command,
    ) -> Result<u32, Status> {
        let dwords: &Features = command.dwords();
        let new = (command.opcode == opcode::SET_FEATURES).then(|| dwords.value.get());
        if new.is_some() && dwords.flags & Features::SAVE != 0 {
            return Err(Status::NOT_SAVEABLE);
        }
        let exchange = |value: &mut u32| {
            *value = new.unwrap_or(*value);
            Ok(*value)
        };
        match dwords.fid {
            feature::ASYNC_EVENTS => exchange(&mut self.events),
            feature::KEEP_ALIVE_TIMER => exchange(&mut self.keep_alive_ms),
            _ if self.is_discovery => Err(Status::INVALID_FIELD),
            feature::NUMBER_OF_QUEUES => {
                Ok(feature::encode_queue_count(admission.options.max_io_queues))
            }
            feature::VOLATILE_WRITE_CACHE => {
                let controller = tables.controller(admission.id).ok_or(ABORTED)?;
                controller.writes_through = new.map_or(controller.writes_through, |it| it & 1 == 0);
                let is_on = !controller.writes_through;
                tables.notify(|it| {
                    it.nqn == self.identity.nqn && it.controller == self.identity.controller
                });
                Ok(is_on.into())
            }
            vendor::END_OTHER_CONTROLLERS if new.is_some() => {
                tables.disconnect_other_controllers(&self.identity);
                Ok(0)
            }
            id if !FIXED_FEATURES.contains(&id) => Err(Status::INVALID_FIELD),
            _ => new.map_or(Ok(0), |_| Err(Status::NOT_CHANGEABLE)),
        }
    }
}
