//! The state of a logical unit, and the rules for which commands it admits. Initiators are
//! identified by name.

use crate::commands::Class;
use crate::reservation::{MAX_NAME_BYTES, MAX_REGISTRATIONS, Reservations, ReserveOut};
use crate::{Cdb, Disk, Failure, Sense, opcode};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// A unit attention condition (SAM-5, 5.14), which fails the initiator's next command to tell it of
/// a change. The variants are in order of priority.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Attention {
    UnitReset,
    NexusReset,
    ReservationsPreempted,
    RegistrationsPreempted,
    ReservationsReleased,
    CapacityChanged,
    ModeChanged,
    LunsChanged,
}

impl Attention {
    /// Its additional sense code and qualifier.
    pub fn codes(self) -> [u8; 2] {
        match self {
            Self::UnitReset => [0x29, 0x03],
            Self::NexusReset => [0x29, 0x07],
            Self::ReservationsPreempted => [0x2a, 0x03],
            Self::RegistrationsPreempted => [0x2a, 0x05],
            Self::ReservationsReleased => [0x2a, 0x04],
            Self::CapacityChanged => [0x2a, 0x09],
            Self::ModeChanged => [0x2a, 0x01],
            Self::LunsChanged => [0x3f, 0x0e],
        }
    }

    fn sense(self) -> Sense {
        let [asc, ascq] = self.codes();
        Sense::attention(asc, ascq)
    }
}

/// What an initiator may do without checking the [`Unit`]. It is valid until the unit changes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Permissions {
    pub(crate) read: bool,
    pub(crate) write: bool,
    pub(crate) write_through: bool,
}

/// A checked command that changes the unit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Change(pub(crate) ChangeKind);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum ChangeKind {
    Reserve,
    Release,
    Persistent(ReserveOut),
    /// `None` for a page that was not sent.
    Mode {
        write_through: Option<bool>,
        write_protected: Option<bool>,
    },
}

impl Change {
    /// Whether the write cache must be flushed first, because the initiator will stop sending
    /// flushes.
    pub fn needs_flush(&self) -> bool {
        matches!(self.0, ChangeKind::Mode { write_through, write_protected }
            if write_through == Some(true) || write_protected == Some(true))
    }
}

/// Why a saved [`Unit`] is not valid.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum StateError {
    #[error("an initiator's list of attentions is empty; leave it out")]
    EmptyAttentions { initiator: String },
    #[error("reserved_by excludes registrations; leave one out")]
    ReservedAndRegistered,
    #[error(
        "give at most {MAX_REGISTRATIONS} registrations, named in at most {MAX_NAME_BYTES} bytes"
    )]
    RegistrationsTooLarge { count: usize, longest_name_bytes: usize },
    #[error(
        "a reservation needs a registered holder, or for an all-registrants type a registration \
         and no holder"
    )]
    WrongHolder { holder: Option<String> },
    #[error("{0:?} is not a reservation key; write 0x1 to 0xffffffffffffffff")]
    BadKey(String),
}

/// The state that a logical unit's initiators share. All but the list of initiators is saved.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Unit {
    pub(crate) persistent: Reservations,
    /// Who holds the unit by RESERVE.
    pub(crate) reserved_by: Option<String>,
    pub(crate) write_through: bool,
    pub(crate) write_protected: bool,
    /// Each initiator's pending unit attentions. An initiator with none has no entry.
    attentions: BTreeMap<String, BTreeSet<Attention>>,
    #[serde(skip)]
    pub(crate) initiators: BTreeSet<String>,
}

impl Unit {
    /// Checks a state that was read from outside.
    pub fn check(&self) -> Result<(), StateError> {
        if let Some((initiator, _)) = self.attentions.iter().find(|(_, set)| set.is_empty()) {
            return Err(StateError::EmptyAttentions { initiator: initiator.clone() });
        }
        if self.reserved_by.is_some() && !self.persistent.registrations.is_empty() {
            return Err(StateError::ReservedAndRegistered);
        }
        self.persistent.check()
    }

    /// Whether there is nothing to save.
    pub fn is_blank(&self) -> bool {
        *self == Self { initiators: self.initiators.clone(), ..Self::default() }
    }

    /// Replaces the state with a saved one, but keeps the list of initiators.
    pub fn restore(&mut self, saved: Self) {
        *self = Self { initiators: std::mem::take(&mut self.initiators), ..saved };
    }

    pub fn join(&mut self, initiator: &str) {
        self.initiators.insert(initiator.into());
    }

    /// Removes an initiator. Its registration stays, in case it comes back.
    pub fn leave(&mut self, initiator: &str) {
        self.lose_nexus(initiator);
        self.initiators.remove(initiator);
    }

    /// I_T nexus loss: the initiator has disconnected.
    pub fn lose_nexus(&mut self, initiator: &str) {
        self.reserved_by.take_if(|holder| holder == initiator);
        self.attentions.remove(initiator);
    }

    /// I_T NEXUS RESET.
    pub fn reset_nexus(&mut self, initiator: &str) {
        self.reserved_by.take_if(|holder| holder == initiator);
        self.raise(initiator, Attention::NexusReset);
    }

    /// LOGICAL UNIT RESET. Mode pages keep their values, because Linux would not notice the write
    /// cache being enabled again.
    pub fn reset(&mut self) {
        self.reserved_by = None;
        self.initiators.clone().iter().for_each(|each| self.raise(each, Attention::UnitReset));
    }

    pub fn raise(&mut self, initiator: &str, attention: Attention) {
        if self.initiators.contains(initiator) {
            self.attentions.entry(initiator.into()).or_default().insert(attention);
        }
    }

    pub fn attention_count(&self, initiator: &str) -> usize {
        self.attentions.get(initiator).map_or(0, BTreeSet::len)
    }

    fn next_attention(&self, initiator: &str) -> Option<Attention> {
        self.attentions.get(initiator)?.first().copied()
    }

    pub(crate) fn take_attention(&mut self, initiator: &str) -> Option<Sense> {
        let attention = self.next_attention(initiator)?;
        self.clear_attention(initiator, attention);
        Some(attention.sense())
    }

    pub(crate) fn clear_attention(&mut self, initiator: &str, attention: Attention) {
        if self
            .attentions
            .get_mut(initiator)
            .is_some_and(|set| set.remove(&attention) && set.is_empty())
        {
            self.attentions.remove(initiator);
        }
    }

    fn conflicts(&self, initiator: &str, class: Class) -> bool {
        let is_reserved_by_other =
            self.reserved_by.as_ref().is_some_and(|holder| holder != initiator);
        match class {
            Class::Identify | Class::Free | Class::Reservation => false,
            Class::Probe => is_reserved_by_other,
            Class::Read => is_reserved_by_other || self.persistent.excludes(initiator, false),
            Class::Control | Class::Write => {
                is_reserved_by_other || self.persistent.excludes(initiator, true)
            }
        }
    }

    /// Applies a change. If it fails, the unit is unchanged.
    pub fn apply(&mut self, initiator: &str, change: &Change) -> Result<(), Failure> {
        match change.0 {
            ChangeKind::Reserve => self.reserve_legacy(initiator, true),
            ChangeKind::Release => self.reserve_legacy(initiator, false),
            ChangeKind::Persistent(ref command) => self.reserve_out(initiator, command),
            ChangeKind::Mode { write_through, write_protected } => {
                let old = (self.write_through, self.write_protected);
                let new = (write_through.unwrap_or(old.0), write_protected.unwrap_or(old.1));
                (self.write_through, self.write_protected) = new;
                for other in self.initiators.clone() {
                    if new != old && other != initiator {
                        self.raise(&other, Attention::ModeChanged);
                    }
                }
                Ok(())
            }
        }
    }
}

impl Disk {
    pub fn permissions(&self, unit: &Unit, initiator: &str) -> Permissions {
        let allows =
            |class| unit.attention_count(initiator) == 0 && !unit.conflicts(initiator, class);
        Permissions {
            read: allows(Class::Read),
            write: allows(Class::Write) && !self.is_protected(unit),
            write_through: unit.write_through,
        }
    }

    pub(crate) fn is_protected(&self, unit: &Unit) -> bool {
        self.read_only || unit.write_protected
    }

    /// Checks whether a command may run now. [`execute`](Self::execute) calls this, and a caller
    /// that delays a task or a change must call it again. Failures have the precedence of SAM-5,
    /// 5.3.3.
    pub fn admit(&self, unit: &mut Unit, initiator: &str, cdb: &Cdb) -> Result<(), Failure> {
        let class = self.classify(cdb)?;
        if class == Class::Identify {
            return Ok(());
        }
        let is_persistent =
            matches!(cdb.opcode, opcode::PERSISTENT_RESERVE_IN | opcode::PERSISTENT_RESERVE_OUT);
        let conflicts =
            unit.conflicts(initiator, class) || is_persistent && unit.reserved_by.is_some();
        match unit.next_attention(initiator) {
            Some(attention) if attention <= Attention::NexusReset || !conflicts => {
                unit.clear_attention(initiator, attention);
                Err(attention.sense().into())
            }
            _ if conflicts => Err(Failure::Conflict),
            _ if class == Class::Write && self.is_protected(unit) => {
                Err(Sense::WRITE_PROTECTED.into())
            }
            _ => Ok(()),
        }
    }
}
