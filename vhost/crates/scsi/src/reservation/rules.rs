//! The effect of each reservation command. All checks come before the first change, so a command
//! that fails changes nothing. Section numbers are those of SPC-4.

use super::{Key, MAX_REGISTRATIONS, Reservation, ReservationType, ReserveOut, ServiceAction};
use crate::{Attention, Failure, Sense, Unit};

impl Unit {
    /// RESERVE if `take`, and otherwise RELEASE. 5.13.3 says how they interact with persistent
    /// reservations.
    pub(crate) fn reserve_legacy(&mut self, initiator: &str, take: bool) -> Result<(), Failure> {
        let is_reserved_by_other =
            self.reserved_by.as_ref().is_some_and(|holder| holder != initiator);
        if self.persistent.admits(initiator) {
            return Ok(());
        }
        if !self.persistent.registrations.is_empty() || take && is_reserved_by_other {
            return Err(Failure::Conflict);
        }
        if !is_reserved_by_other {
            self.reserved_by = take.then(|| initiator.into());
        }
        Ok(())
    }

    pub(crate) fn reserve_out(
        &mut self,
        initiator: &str,
        command: &ReserveOut,
    ) -> Result<(), Failure> {
        let own = self.persistent.registrations.get(initiator).copied();
        let has_key = match command.service {
            ServiceAction::Register { ignore_key, .. } => ignore_key || command.key == own,
            _ => own.is_some() && command.key == own,
        };
        if !has_key || self.reserved_by.is_some() {
            return Err(Failure::Conflict);
        }
        match command.service {
            // RESERVE and RELEASE do not increment the generation.
            ServiceAction::Reserve(kind) => return self.reserve(initiator, kind),
            ServiceAction::Release(kind) => return self.release(initiator, kind),
            ServiceAction::Register { new: None, .. } if own.is_none() => {}
            ServiceAction::Register { new, aptpl, .. } => {
                match new {
                    Some(key) => self.register(initiator, key)?,
                    None => self.unregister(initiator),
                }
                self.persistent.aptpl = aptpl;
            }
            ServiceAction::Clear => {
                self.raise_for_registrants(initiator, Attention::ReservationsPreempted);
                self.persistent.registrations.clear();
                self.persistent.reservation = None;
            }
            ServiceAction::Preempt { victim, kind } => self.preempt(initiator, victim, kind)?,
            ServiceAction::Move { ref to, new, unregister, aptpl } => {
                self.register_and_move(initiator, to, new)?;
                if unregister {
                    self.unregister(initiator);
                }
                self.persistent.aptpl = aptpl;
            }
        }
        self.persistent.generation = self.persistent.generation.wrapping_add(1);
        Ok(())
    }

    fn raise_for_registrants(&mut self, except: &str, attention: Attention) {
        for other in self.persistent.registrations.clone().keys().filter(|name| *name != except) {
            self.raise(other, attention);
        }
    }

    fn register(&mut self, initiator: &str, key: Key) -> Result<(), Sense> {
        let registrations = &mut self.persistent.registrations;
        if registrations.len() >= MAX_REGISTRATIONS && !registrations.contains_key(initiator) {
            return Err(Sense::NO_ROOM_TO_REGISTER);
        }
        registrations.insert(initiator.into(), key);
        Ok(())
    }

    /// Unregistering (5.13.11.3). A reservation ends when its last holder unregisters.
    fn unregister(&mut self, initiator: &str) {
        let others_hold = self.persistent.kind().is_some_and(ReservationType::is_held_by_all)
            && self.persistent.registrations.len() > 1;
        if self.persistent.is_holder(initiator) && !others_hold {
            self.end_reservation(initiator);
        }
        self.persistent.registrations.remove(initiator);
    }

    fn hold(&mut self, initiator: &str, kind: ReservationType) {
        let holder = (!kind.is_held_by_all()).then(|| initiator.into());
        self.persistent.reservation = Some(Reservation { kind, holder });
    }

    fn end_reservation(&mut self, initiator: &str) {
        if self.persistent.reservation.take().is_some_and(|it| it.kind.admits_registrants()) {
            self.raise_for_registrants(initiator, Attention::ReservationsReleased);
        }
    }

    /// Reserving (5.13.9).
    fn reserve(&mut self, initiator: &str, kind: ReservationType) -> Result<(), Failure> {
        match self.persistent.kind() {
            None => self.hold(initiator, kind),
            Some(held) if held == kind && self.persistent.is_holder(initiator) => {}
            Some(_) => return Err(Failure::Conflict),
        }
        Ok(())
    }

    /// Releasing (5.13.11.2).
    fn release(&mut self, initiator: &str, kind: Option<ReservationType>) -> Result<(), Failure> {
        if self.persistent.is_holder(initiator) {
            if kind != self.persistent.kind() {
                return Err(Sense::INVALID_RELEASE.into());
            }
            self.end_reservation(initiator);
        }
        Ok(())
    }

    /// Preempting (5.13.11.4). No command is in flight during a change, so PREEMPT AND ABORT has
    /// nothing to abort.
    fn preempt(
        &mut self,
        initiator: &str,
        victim: Option<Key>,
        kind: Option<ReservationType>,
    ) -> Result<(), Failure> {
        let old_kind = self.persistent.kind();
        // An all-registrants reservation has no key, and is preempted with a key of zero.
        let takes_over = old_kind.is_some() && victim == self.persistent.holder_key();
        let new_kind = takes_over.then(|| kind.ok_or(Sense::INVALID_FIELD_IN_CDB)).transpose()?;
        if !takes_over {
            let victim = victim.ok_or(Sense::INVALID_PARAMETER)?;
            if !self.persistent.registrations.values().any(|&key| key == victim) {
                return Err(Failure::Conflict);
            }
        }
        for (name, key) in self.persistent.registrations.clone() {
            if victim.is_none_or(|victim| victim == key) && !(takes_over && name == initiator) {
                self.persistent.registrations.remove(&name);
                if name != initiator {
                    self.raise(&name, Attention::RegistrationsPreempted);
                }
            }
        }
        if let Some(kind) = new_kind {
            self.hold(initiator, kind);
            if new_kind != old_kind {
                self.raise_for_registrants(initiator, Attention::ReservationsReleased);
            }
        } else if self.persistent.registrations.is_empty() {
            self.persistent.reservation = None;
        }
        Ok(())
    }

    /// REGISTER AND MOVE, 5.13.8.
    fn register_and_move(&mut self, initiator: &str, to: &str, key: Key) -> Result<(), Failure> {
        let held = self.persistent.kind().filter(|_| self.persistent.is_holder(initiator));
        let kind = held.filter(|kind| !kind.is_held_by_all()).ok_or(Failure::Conflict)?;
        if to == initiator || !self.initiators.contains(to) {
            return Err(Sense::INVALID_PARAMETER.into());
        }
        self.register(to, key)?;
        self.hold(to, kind);
        Ok(())
    }
}
