//! The reservation commands with which this host takes and releases the right to write.
//!
//! A whole namespace is held with a Write Exclusive reservation. The parts of a split may be used
//! by different hosts, so those hosts share an All Registrants reservation, and each one's [`Key`]
//! says which parts it has.

use super::association::Association;
use super::path::Subsystem;
use crate::{Error, Holder, RemoteError};
use nvme_spec::Status;
use nvme_spec::reservation::{Registrant, Report, Request, Type};
use std::ops::Range;
use uuid::Uuid;

const REPORT_BYTES: usize = 4096;
/// The bit of RESCAP that says that reservations can persist through a power loss.
const CAN_PERSIST: u8 = 1;

/// A reservation key. A key for parts of a split has the top bit set, then a hash of the parts'
/// size, and then one bit for each part. Parts whose numbers differ by 48 share a bit, and so
/// exclude each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Key(u64);

impl Key {
    const OF_PARTS: u64 = 1 << 63;
    const PART_BITS: u64 = 48;
    const PARTS: u64 = (1 << Self::PART_BITS) - 1;

    pub fn for_range(range_bytes: &Range<u64>, size_bytes: u64, host_id: Uuid) -> Self {
        let len_bytes = range_bytes.end - range_bytes.start;
        if len_bytes == 0 || len_bytes >= size_bytes || !range_bytes.start.is_multiple_of(len_bytes)
        {
            return Self::whole(host_id);
        }
        let digest = Uuid::new_v5(&Uuid::NAMESPACE_OID, &len_bytes.to_le_bytes()).as_u64_pair().0;
        let part = range_bytes.start / len_bytes % Self::PART_BITS;
        Self(Self::OF_PARTS | digest & !Self::PARTS | 1 << part)
    }

    fn whole(host_id: Uuid) -> Self {
        Self(host_id.as_u64_pair().0 & !Self::OF_PARTS | 1)
    }

    fn is_whole(self) -> bool {
        self.0 & Self::OF_PARTS == 0
    }

    fn is_of_same_split(self, other: Self) -> bool {
        !self.is_whole() && (self.0 ^ other.0) & !Self::PARTS == 0
    }

    fn overlaps(self, other: Self) -> bool {
        !self.is_of_same_split(other) || self.0 & other.0 & Self::PARTS != 0
    }
}

/// One namespace's reservation, accessed through one association.
pub(super) struct Reservations<'a> {
    pub association: &'a Association,
    pub subsystem: &'a Subsystem,
    pub nsid: u32,
}

fn is_conflict(error: &Error) -> bool {
    matches!(error, Error::Refused { status, .. } if *status == Status::RESERVATION_CONFLICT.code())
}

impl Reservations<'_> {
    pub fn are_supported(&self) -> bool {
        const WRITE_EXCLUSIVE: u8 = 1 << Type::WriteExclusive as u8;
        self.association.reservation_capabilities(self.nsid) & WRITE_EXCLUSIVE != 0
    }

    pub fn report(&self) -> Result<Report, Error> {
        let (command, mut bytes) =
            (Report::command(self.nsid, REPORT_BYTES as u32), [0; REPORT_BYTES]);
        self.association.run_io(command, &mut bytes, self.subsystem)?;
        Report::decode(&bytes).ok_or(RemoteError::MalformedReport.into())
    }

    fn send(&self, request: Request) -> Result<(), Error> {
        let (command, mut data) = request.encode(self.nsid);
        self.association.run_io(command, &mut data, self.subsystem)
    }

    fn is_own(&self, registrant: &Registrant) -> bool {
        registrant.host_id == self.subsystem.settings.host_id().into_bytes()
    }

    fn own_key(&self, report: &Report) -> Option<Key> {
        report.registrants.iter().find(|it| self.is_own(it)).map(|it| Key(it.key))
    }

    /// Whether this host holds the range that `wanted` describes.
    pub fn is_held(&self, report: &Report, wanted: Key) -> bool {
        let Some(own) = report.registrants.iter().find(|it| self.is_own(it)) else { return false };
        match report.kind {
            Some(Type::WriteExclusive) => own.is_holder,
            Some(Type::WriteExclusiveAllRegistrants) => {
                wanted.is_of_same_split(Key(own.key)) && wanted.overlaps(Key(own.key))
            }
            _ => false,
        }
    }

    /// Fails if another host holds any of the range that `wanted` describes.
    fn check_free(&self, report: &Report, wanted: Key) -> Result<(), Error> {
        let conflicts = |it: &&Registrant| match report.kind {
            _ if self.is_own(it) => false,
            Some(Type::WriteExclusiveAllRegistrants) => wanted.overlaps(Key(it.key)),
            kind => it.is_holder || kind.is_some_and(Type::is_held_by_all),
        };
        let Some(other) = report.registrants.iter().find(conflicts) else { return Ok(()) };
        let id = Uuid::from_bytes(other.host_id);
        let is_sole = !report.kind.is_some_and(Type::is_held_by_all);
        Err(Error::Reserved(match self.association.holder_nqn(self.nsid).filter(|_| is_sole) {
            Some(nqn) => Holder::Nqn(nqn),
            None => Holder::HostId(id),
        }))
    }

    /// Registers, unregisters or replaces this host's key.
    fn change_key(&self, old: Option<Key>, new: Option<Key>) -> Result<(), Error> {
        self.send(match (old, new) {
            (None, Some(Key(new_key))) => {
                let capabilities = self.association.reservation_capabilities(self.nsid);
                let persist = (capabilities & CAN_PERSIST != 0).then_some(true);
                Request::Register { new_key, persist }
            }
            (Some(Key(key)), None) => Request::Unregister { key: Some(key), persist: None },
            (Some(Key(key)), Some(Key(new_key))) if key != new_key => {
                Request::Replace { key: Some(key), new_key, persist: None }
            }
            _ => return Ok(()),
        })
    }

    pub fn acquire(&self, wanted: Key) -> Result<(), Error> {
        let report = self.report()?;
        self.check_free(&report, wanted)?;
        if self.is_held(&report, wanted) {
            return Ok(());
        }
        let mut old = self.own_key(&report);
        if old.is_some_and(|old| !wanted.is_of_same_split(old)) {
            self.change_key(old.take(), None)?;
        }
        let new = Key(wanted.0 | old.map_or(0, |it| it.0));
        self.change_key(old, Some(new))?;
        let kind = match wanted.is_whole() {
            true => Type::WriteExclusive,
            false => Type::WriteExclusiveAllRegistrants,
        };
        let acquired = self.send(Request::Acquire { key: new.0, kind });
        // Two hosts may both have found the range free. Each checks again after it has registered,
        // so at least one of them sees the other.
        let checked = self.report().and_then(|report| self.check_free(&report, wanted));
        checked.and(acquired).map_err(|error| match self.change_key(Some(new), old) {
            _ if is_conflict(&error) => Error::Reserved(Holder::Unknown),
            _ => error,
        })
    }

    /// Releases the range of `released`, except for what the keys in `kept` still need.
    pub fn release(&self, released: Key, kept: &[Key]) -> Result<(), Error> {
        let Some(own) = self.own_key(&self.report()?) else { return Ok(()) };
        let rest = match own.is_of_same_split(released) {
            _ if kept.contains(&released) => Some(own),
            true => {
                Some(Key(own.0 & !(released.0 & Key::PARTS))).filter(|it| it.0 & Key::PARTS != 0)
            }
            false => Some(own).filter(|_| !kept.is_empty()),
        };
        self.change_key(Some(own), rest)
    }

    /// Releases the whole namespace if this host holds it. A key for parts is left alone.
    pub fn release_whole(&self) -> Result<(), Error> {
        self.change_key(self.own_key(&self.report()?).filter(|it| it.is_whole()), None)
    }

    /// Releases everything that this host holds, even from before a restart.
    pub fn unregister(&self) -> Result<(), Error> {
        self.change_key(self.own_key(&self.report()?), None)
    }

    /// Takes the whole namespace from any other host. Returns once that host's writes have ended.
    pub fn preempt(&self) -> Result<(), Error> {
        let (report, key) = (self.report()?, Key::whole(self.subsystem.settings.host_id()));
        self.change_key(self.own_key(&report), Some(key))?;
        let victim_key = match report.kind {
            Some(kind) if kind.is_held_by_all() => Some(0),
            _ => {
                report.registrants.iter().find(|it| it.is_holder).map(|it| match self.is_own(it) {
                    true => key.0,
                    false => it.key,
                })
            }
        };
        let (key, kind) = (key.0, Type::WriteExclusive);
        self.send(victim_key.map_or(Request::Acquire { key, kind }, |victim_key| {
            Request::Preempt { key, victim_key, kind, abort: true }
        }))
    }
}
