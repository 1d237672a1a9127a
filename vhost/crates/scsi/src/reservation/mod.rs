//! Persistent reservations (SPC-4, 5.13) on a unit with one target port, and the older RESERVE and
//! RELEASE (SPC-2). This file has the state, `wire` the formats, and `rules` the commands' effects.

mod rules;
mod wire;

pub(crate) use wire::{decode, decode_legacy};

use crate::StateError;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::num::NonZeroU64;

pub const MAX_REGISTRATIONS: usize = 64;
/// The longest name of an initiator that a TransportID holds.
pub(crate) const MAX_NAME_BYTES: usize = 223;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ReservationType {
    WriteExclusive = 1,
    ExclusiveAccess = 3,
    WriteExclusiveRegistrantsOnly = 5,
    ExclusiveAccessRegistrantsOnly = 6,
    WriteExclusiveAllRegistrants = 7,
    ExclusiveAccessAllRegistrants = 8,
}

impl ReservationType {
    const ALL: [Self; 6] = [
        Self::WriteExclusive,
        Self::ExclusiveAccess,
        Self::WriteExclusiveRegistrantsOnly,
        Self::ExclusiveAccessRegistrantsOnly,
        Self::WriteExclusiveAllRegistrants,
        Self::ExclusiveAccessAllRegistrants,
    ];

    fn lets_anyone_read(self) -> bool {
        matches!(
            self,
            Self::WriteExclusive
                | Self::WriteExclusiveRegistrantsOnly
                | Self::WriteExclusiveAllRegistrants
        )
    }

    fn admits_registrants(self) -> bool {
        !matches!(self, Self::WriteExclusive | Self::ExclusiveAccess)
    }

    fn is_held_by_all(self) -> bool {
        matches!(self, Self::WriteExclusiveAllRegistrants | Self::ExclusiveAccessAllRegistrants)
    }
}

/// Saved as hexadecimal text, since many readers of JSON round a 64-bit number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Key(NonZeroU64);

impl From<Key> for String {
    fn from(key: Key) -> Self {
        format!("{:#x}", key.0)
    }
}

impl TryFrom<String> for Key {
    type Error = StateError;

    fn try_from(text: String) -> Result<Self, StateError> {
        let number = text.strip_prefix("0x").and_then(|hex| u64::from_str_radix(hex, 16).ok());
        number.and_then(Self::new).ok_or(StateError::BadKey(text))
    }
}

impl Key {
    fn new(number: u64) -> Option<Self> {
        NonZeroU64::new(number).map(Self)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Reservation {
    #[serde(rename = "type")]
    kind: ReservationType,
    /// A registered initiator, or `None` for the kinds that all of them hold.
    holder: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Reservations {
    generation: u32,
    pub registrations: BTreeMap<String, Key>,
    reservation: Option<Reservation>,
    /// The APTPL bit of the last registration. It is only reported, since the state is always
    /// saved.
    aptpl: bool,
}

/// A PERSISTENT RESERVE OUT command. A key of zero is `None`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct ReserveOut {
    key: Option<Key>,
    service: ServiceAction,
}

/// The type is `None` if the command gave an unsupported scope or type.
#[derive(Debug, Clone, PartialEq, Eq)]
enum ServiceAction {
    Register { new: Option<Key>, ignore_key: bool, aptpl: bool },
    Reserve(ReservationType),
    Release(Option<ReservationType>),
    Clear,
    Preempt { victim: Option<Key>, kind: Option<ReservationType> },
    Move { to: String, new: Key, unregister: bool, aptpl: bool },
}

impl Reservations {
    pub fn check(&self) -> Result<(), StateError> {
        let count = self.registrations.len();
        let longest_name_bytes = self.registrations.keys().map(String::len).max().unwrap_or(0);
        if count > MAX_REGISTRATIONS || longest_name_bytes > MAX_NAME_BYTES {
            return Err(StateError::RegistrationsTooLarge { count, longest_name_bytes });
        }
        let Some(Reservation { kind, holder }) = &self.reservation else { return Ok(()) };
        match holder {
            None if kind.is_held_by_all() && !self.registrations.is_empty() => Ok(()),
            Some(name) if !kind.is_held_by_all() && self.registrations.contains_key(name) => Ok(()),
            _ => Err(StateError::WrongHolder { holder: holder.clone() }),
        }
    }

    fn kind(&self) -> Option<ReservationType> {
        self.reservation.as_ref().map(|reservation| reservation.kind)
    }

    fn holder_key(&self) -> Option<Key> {
        self.registrations.get(self.reservation.as_ref()?.holder.as_ref()?).copied()
    }

    fn is_holder(&self, initiator: &str) -> bool {
        self.reservation.as_ref().is_some_and(|reservation| match &reservation.holder {
            Some(holder) => holder == initiator,
            None => self.registrations.contains_key(initiator),
        })
    }

    /// Whether there is a reservation that gives `initiator` full access.
    fn admits(&self, initiator: &str) -> bool {
        self.is_holder(initiator)
            || self.kind().is_some_and(ReservationType::admits_registrants)
                && self.registrations.contains_key(initiator)
    }

    /// Whether a reservation forbids `initiator` to write, or with `writing` false, to read.
    pub fn excludes(&self, initiator: &str, writing: bool) -> bool {
        self.kind().is_some_and(|kind| writing || !kind.lets_anyone_read())
            && !self.admits(initiator)
    }
}
