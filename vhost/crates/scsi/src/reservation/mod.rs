//! Persistent reservations (SPC-4, 5.13) on a unit with one target port, and RESERVE and RELEASE
//! (SPC-2). `wire` has the commands' bytes, and `rules` what they do.

mod rules;
mod wire;

pub(crate) use wire::{decode, decode_legacy};

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::num::NonZeroU64;

pub const MAX_REGISTRATIONS: usize = 64;
/// The longest name of an initiator that a TransportID holds.
const MAX_NAME_BYTES: usize = 223;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    WriteExclusive = 1,
    ExclusiveAccess = 3,
    WriteExclusiveRegistrantsOnly = 5,
    ExclusiveAccessRegistrantsOnly = 6,
    WriteExclusiveAllRegistrants = 7,
    ExclusiveAccessAllRegistrants = 8,
}

impl Kind {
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
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let number = text.strip_prefix("0x").and_then(|hex| u64::from_str_radix(hex, 16).ok());
        number.and_then(Self::new).ok_or_else(|| {
            format!("{text:?} is not a reservation key; write 0x1 to 0xffffffffffffffff")
        })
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
    kind: Kind,
    /// A registered initiator, or `None` for the kinds that all of them hold.
    holder: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Reservations {
    generation: u32,
    pub registrations: BTreeMap<String, Key>,
    reservation: Option<Reservation>,
    /// What the last registration asked for. All is saved whatever it says.
    aptpl: bool,
}

/// A PERSISTENT RESERVE OUT command. A key of zero is `None`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Order {
    key: Option<Key>,
    service: Service,
}

/// A kind is `None` if the command's scope or type is not one of ours.
#[derive(Debug, Clone, PartialEq, Eq)]
enum Service {
    Register { new: Option<Key>, ignore_key: bool, aptpl: bool },
    Reserve(Kind),
    Release(Option<Kind>),
    Clear,
    Preempt { victim: Option<Key>, kind: Option<Kind> },
    Move { to: String, new: Key, unregister: bool, aptpl: bool },
}

impl Reservations {
    pub fn check(&self) -> Result<(), String> {
        if self.registrations.len() > MAX_REGISTRATIONS
            || self.registrations.keys().any(|name| name.len() > MAX_NAME_BYTES)
        {
            return Err(format!(
                "give at most {MAX_REGISTRATIONS} registrations, named in at most \
                 {MAX_NAME_BYTES} bytes"
            ));
        }
        let Some(Reservation { kind, holder }) = &self.reservation else { return Ok(()) };
        match holder {
            None if kind.is_held_by_all() && !self.registrations.is_empty() => Ok(()),
            Some(name) if !kind.is_held_by_all() && self.registrations.contains_key(name) => Ok(()),
            _ => Err("a reservation needs a registered holder, or for an all-registrants type a \
                      registration and no holder"
                .into()),
        }
    }

    fn kind(&self) -> Option<Kind> {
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
            || self.kind().is_some_and(Kind::admits_registrants)
                && self.registrations.contains_key(initiator)
    }

    pub fn excludes(&self, initiator: &str, writing: bool) -> bool {
        self.kind().is_some_and(|kind| writing || !kind.lets_anyone_read())
            && !self.admits(initiator)
    }
}
