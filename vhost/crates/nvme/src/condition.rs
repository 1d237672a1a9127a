//! Follows a local drive's condition: its health log, its asynchronous events (5.2) and changes to
//! its namespaces. The controller's monitor thread keeps it current, so asking never blocks.

use crate::identify::unless_refused;
use crate::transport::Admin;
use crate::{Error, Health, Identity};
use nvme_spec::event::Event;
use nvme_spec::log::{HealthLog, lid};
use nvme_spec::{ALL_NAMESPACES, Command};
use serde::Serialize;

const WARNINGS: [(u8, &str); 5] = [
    (HealthLog::SPARE_LOW, "spare"),
    (HealthLog::TEMPERATURE, "temperature"),
    (HealthLog::RELIABILITY_DEGRADED, "reliability"),
    (HealthLog::READ_ONLY, "read_only"),
    (HealthLog::BACKUP_FAILED, "backup"),
];

/// The bits of the Asynchronous Event Configuration that ask for every warning.
pub(crate) fn warning_events() -> u32 {
    WARNINGS.iter().map(|&(bit, _)| u32::from(bit)).sum()
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct EventCounts {
    pub error: u64,
    pub health: u64,
    pub namespace: u64,
    pub other: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Change {
    Added,
    Removed,
    Grown,
    /// It is another namespace, or has shrunk or been formatted differently.
    Replaced,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct NamespaceChange {
    pub nsid: u32,
    pub change: Change,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Condition {
    /// The critical warnings of the log, by name.
    pub warnings: Vec<&'static str>,
    /// `None` if the drive refuses to give it.
    pub log: Option<Health>,
    pub events: EventCounts,
    /// How the namespaces differ from those that were attached.
    pub namespace_changes: Vec<NamespaceChange>,
}

fn namespace_changes(attached: &Identity, now: &Identity) -> Vec<NamespaceChange> {
    let changed = attached.namespaces.iter().filter_map(|was| {
        let change = match now.namespaces.iter().find(|it| it.id == was.id) {
            None if now.unusable_namespaces.contains(&was.id) => Change::Replaced,
            None => Change::Removed,
            Some(it) if !it.covers(was) => Change::Replaced,
            Some(it) if it.size_blocks > was.size_blocks => Change::Grown,
            Some(_) => return None,
        };
        Some(NamespaceChange { nsid: was.id, change })
    });
    let is_new = |id: &u32| attached.namespaces.iter().all(|was| was.id != *id);
    let added = now.namespaces.iter().map(|it| it.id).filter(is_new);
    changed.chain(added.map(|nsid| NamespaceChange { nsid, change: Change::Added })).collect()
}

/// Reads the log page that an event names, so that the drive reports the next one of its type.
fn acknowledge(transport: &mut impl Admin, event: Event) -> Result<(), Error> {
    let len_bytes = match event.lid {
        lid::ERRORS => 64,
        lid::FIRMWARE_SLOTS => 512,
        lid::CHANGED_NAMESPACES => 4096,
        // The health log is read after every event, and the lengths of others are unknown.
        _ => return Ok(()),
    };
    let command = Command::get_log_page(event.lid, ALL_NAMESPACES, len_bytes);
    unless_refused(transport.admin(command, &mut vec![0; len_bytes])).map(drop)
}

/// `name` is the controller's, for the log.
impl Condition {
    pub(crate) fn read_log(&mut self, name: &str, transport: &mut impl Admin) -> Result<(), Error> {
        let Some(log) = unless_refused(Health::read(transport))? else { return Ok(()) };
        let is_set =
            |&(bit, warning): &(u8, _)| (log.critical_warning & bit != 0).then_some(warning);
        let warnings: Vec<&'static str> = WARNINGS.iter().filter_map(is_set).collect();
        for warning in warnings.iter().filter(|it| !self.warnings.contains(it)) {
            tracing::warn!("{name}: the drive has set its critical warning {warning:?}");
        }
        if self.log.as_ref().is_some_and(|before| before.media_errors < log.media_errors) {
            tracing::warn!("{name}: the drive's count of media errors is {}", log.media_errors);
        }
        (self.warnings, self.log) = (warnings, Some(log));
        Ok(())
    }

    pub(crate) fn compare_namespaces(&mut self, name: &str, attached: &Identity, now: &Identity) {
        let changes = namespace_changes(attached, now);
        for it in changes.iter().filter(|it| !self.namespace_changes.contains(it)) {
            let change = format!("{:?}", it.change).to_lowercase();
            tracing::warn!("{name}: namespace {} was {change}; attach the drive again", it.nsid);
        }
        self.namespace_changes = changes;
    }

    /// Fails with [`Error::Changed`] if requests would now reach another namespace than they mean.
    pub(crate) fn follow_event(
        &mut self,
        name: &str,
        transport: &mut impl Admin,
        attached: &Identity,
        event: Event,
    ) -> Result<(), Error> {
        acknowledge(transport, event)?;
        match (event.kind, event.info) {
            (Event::ERROR, _) => self.events.error += 1,
            (Event::HEALTH, _) => self.events.health += 1,
            (Event::NOTICE, Event::NAMESPACE_CHANGED) => {
                self.events.namespace += 1;
                self.compare_namespaces(name, attached, &Identity::read(transport)?);
            }
            _ => self.events.other += 1,
        }
        if self.namespace_changes.iter().any(|it| it.change == Change::Replaced) {
            return Err(Error::Changed);
        }
        self.read_log(name, transport)
    }
}
