//! What changes in a simulated drive over its life, and the asynchronous events that announce it.

use nvme_spec::dwords::feature;
use nvme_spec::event::Event;
use nvme_spec::log::{HealthLog, lid};
use std::collections::VecDeque;

const ROOM_TEMPERATURE_KELVIN: u16 = 293;
const HOT_KELVIN: u16 = 358;

#[derive(Default)]
pub struct Condition {
    pub log: HealthLog,
    /// By how much Identify overstates the size of the first namespace.
    pub grown_mib: u64,
    /// How often the first namespace has been given a new NGUID.
    pub generation: u8,
    pub events: Events,
}

/// The state of 5.2, which a reset clears.
#[derive(Default)]
pub struct Events {
    /// The value of the Asynchronous Event Configuration feature.
    pub enabled: u32,
    /// The command identifier of the outstanding Asynchronous Event Request.
    pub request: Option<u16>,
    waiting: VecDeque<Event>,
    /// Events that have been reported. No more of their type are, until their log page is read.
    reported: Vec<Event>,
}

impl Events {
    fn raise(&mut self, enabled_by: u32, event: Event) {
        if self.enabled & enabled_by != 0 && !self.waiting.contains(&event) {
            self.waiting.push_back(event);
        }
    }

    pub fn note_log_read(&mut self, lid: u8) {
        self.reported.retain(|event| event.lid != lid);
    }

    /// The request that can now complete, and its event.
    pub fn take_answer(&mut self) -> Option<(u16, Event)> {
        let is_unmasked = |event: &Event| self.reported.iter().all(|it| it.kind != event.kind);
        let index = self.waiting.iter().position(is_unmasked)?;
        let (request, event) = (self.request.take()?, self.waiting.remove(index)?);
        self.reported.push(event);
        Some((request, event))
    }
}

impl Condition {
    pub fn new() -> Self {
        let log = HealthLog {
            composite_temperature: ROOM_TEMPERATURE_KELVIN.into(),
            available_spare: 100,
            available_spare_threshold: 10,
            ..Default::default()
        };
        Self { log, ..Self::default() }
    }

    fn warn(&mut self, warning: u8, info: u8) {
        self.log.critical_warning |= warning;
        self.events.raise(warning.into(), Event { kind: Event::HEALTH, info, lid: lid::HEALTH });
    }

    pub fn overheat(&mut self) {
        self.log.composite_temperature.set(HOT_KELVIN);
        self.warn(HealthLog::TEMPERATURE, Event::TEMPERATURE_THRESHOLD);
    }

    pub fn wear_out(&mut self) {
        (self.log.percentage_used, self.log.available_spare) = (100, 5);
        self.warn(HealthLog::SPARE_LOW, Event::SPARE_BELOW_THRESHOLD);
    }

    /// Most drives raise no event for this.
    pub fn count_media_error(&mut self) {
        self.log.media_errors += 1;
        self.log.error_log_entries += 1;
    }

    pub fn announce_namespace_change(&mut self) {
        let (kind, info) = (Event::NOTICE, Event::NAMESPACE_CHANGED);
        let event = Event { kind, info, lid: lid::CHANGED_NAMESPACES };
        self.events.raise(feature::NAMESPACE_EVENTS, event);
    }
}
