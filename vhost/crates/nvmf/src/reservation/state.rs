//! One namespace's registrants and reservation, and the rules for changing them (NVMe 1.4, 8.8).
//! This module has no threads or files.

use nvme_spec::Status;
use nvme_spec::reservation::{self, Report, Request, Type};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// This many fit in a Reservation Report of one page.
const MAX_REGISTRANTS: usize = 63;

/// All controllers with the same host NQN and host identifier count as one host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    pub nqn: String,
    pub id: Uuid,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registrant {
    pub host: Host,
    pub key: u64,
    pub is_holder: bool,
}

/// What a host may do with the data.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rights {
    None,
    Read,
    Write,
}

/// `rtype` is non-zero exactly when some registrant is a holder.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    generation: u32,
    /// The number of a [`Type`], or 0.
    pub rtype: u8,
    pub persists: bool,
    pub registrants: Vec<Registrant>,
}

impl State {
    fn kind(&self) -> Option<Type> {
        Type::decode(self.rtype)
    }

    fn registrant(&self, host: &Host) -> Option<&Registrant> {
        self.registrants.iter().find(|it| it.host == *host)
    }

    pub fn holder(&self) -> Option<&Registrant> {
        self.registrants.iter().find(|it| it.is_holder)
    }

    pub fn rights(&self, host: &Host) -> Rights {
        let Some(kind) = self.kind() else { return Rights::Write };
        match self.registrant(host) {
            Some(it) if it.is_holder || kind.admits_registrants() => Rights::Write,
            _ if kind.lets_others_read() => Rights::Read,
            _ => Rights::None,
        }
    }

    pub fn report(&self) -> Report {
        let entry = |it: &Registrant| reservation::Registrant {
            host_id: it.host.id.into_bytes(),
            key: it.key,
            is_holder: it.is_holder,
        };
        Report {
            generation: self.generation,
            kind: self.kind(),
            persists: self.persists,
            registrants: self.registrants.iter().map(entry).collect(),
        }
    }

    /// The state after a host's request.
    pub fn after(&self, host: &Host, request: Request) -> Result<Self, Status> {
        let mut new = self.clone();
        new.apply(host, request)?;
        if new.holder().is_none() {
            new.rtype = 0;
        }
        if !matches!(request, Request::Acquire { .. } | Request::Release { .. }) {
            new.generation = new.generation.wrapping_add(1);
        }
        Ok(new)
    }

    /// The index of a host among the registrants. If `key` is given, it must be the host's key.
    fn place(&self, host: &Host, key: Option<u64>) -> Result<usize, Status> {
        let matches = |it: &Registrant| it.host == *host && key.is_none_or(|key| key == it.key);
        self.registrants.iter().position(matches).ok_or(Status::RESERVATION_CONFLICT)
    }

    fn reserve(&mut self, host: &Host, kind: Type) {
        self.rtype = kind as u8;
        for registrant in &mut self.registrants {
            registrant.is_holder = kind.is_held_by_all() || registrant.host == *host;
        }
    }

    fn apply(&mut self, host: &Host, request: Request) -> Result<(), Status> {
        match request {
            Request::Register { new_key, persist } => {
                self.register(host, new_key)?;
                self.persists = persist.unwrap_or(self.persists);
            }
            Request::Unregister { key, persist } => {
                self.registrants.remove(self.place(host, key)?);
                self.persists = persist.unwrap_or(self.persists);
            }
            Request::Replace { key, new_key, persist } => {
                match self.place(host, key) {
                    Ok(place) => self.registrants[place].key = new_key,
                    // This is how Linux registers when it is told to ignore an existing key.
                    Err(_) if key.is_none() => self.register(host, new_key)?,
                    Err(status) => return Err(status),
                }
                self.persists = persist.unwrap_or(self.persists);
            }
            Request::Acquire { key, kind } => {
                let is_holder = self.registrants[self.place(host, Some(key))?].is_holder;
                match self.kind() {
                    None => self.reserve(host, kind),
                    Some(held) if is_holder && held == kind => {}
                    Some(_) => return Err(Status::RESERVATION_CONFLICT),
                }
            }
            Request::Preempt { key, victim_key, kind, .. } => {
                self.place(host, Some(key))?;
                self.preempt(host, victim_key, kind)?;
            }
            Request::Release { key, kind } => {
                if self.registrants[self.place(host, Some(key))?].is_holder {
                    if self.kind() != Some(kind) {
                        return Err(Status::INVALID_FIELD);
                    }
                    self.registrants.iter_mut().for_each(|it| it.is_holder = false);
                }
            }
            Request::Clear { key } => {
                self.place(host, Some(key))?;
                self.registrants.clear();
            }
        }
        Ok(())
    }

    fn register(&mut self, host: &Host, key: u64) -> Result<(), Status> {
        match self.registrant(host) {
            Some(known) if known.key == key => {}
            Some(_) => return Err(Status::RESERVATION_CONFLICT),
            None if self.registrants.len() >= MAX_REGISTRANTS => {
                return Err(Status::INTERNAL_ERROR);
            }
            None => {
                let is_holder = self.kind().is_some_and(Type::is_held_by_all);
                self.registrants.push(Registrant { host: host.clone(), key, is_holder });
            }
        }
        Ok(())
    }

    fn preempt(&mut self, host: &Host, victim_key: u64, kind: Type) -> Result<(), Status> {
        let is_held_by_all = self.kind().is_some_and(Type::is_held_by_all);
        let takes_reservation = match is_held_by_all {
            true => victim_key == 0,
            false => self.holder().is_some_and(|it| it.key == victim_key),
        };
        if !takes_reservation && victim_key == 0 && self.kind().is_some() {
            return Err(Status::INVALID_FIELD);
        }
        let is_victim = |it: &Registrant| it.key == victim_key || is_held_by_all && victim_key == 0;
        if !self.registrants.iter().any(is_victim) {
            return Err(Status::RESERVATION_CONFLICT);
        }
        self.registrants.retain(|it| it.host == *host || !is_victim(it));
        if takes_reservation {
            self.reserve(host, kind);
        }
        Ok(())
    }
}
