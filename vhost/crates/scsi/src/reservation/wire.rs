//! The bytes of PERSISTENT RESERVE IN and OUT (SPC-4, 6.15 and 6.16).
//!
//! virtio has no TransportID of its own. iSCSI's is used, since it is the one that holds a name.

use super::{Key, Kind, MAX_NAME_BYTES, Order, Service};
use crate::unit::Edit;
use crate::{Cdb, Change, DataOut, Reply, Sense, Unit, field, opcode, parameters};

const BASIC_BYTES: usize = 24;
const TARGET_PORT: u64 = 1;
const ISCSI: u8 = 0x05;
const APTPL: u8 = 0x01;

pub(crate) fn decode_legacy(cdb: &Cdb) -> Result<Change, Sense> {
    const THIRD_PARTY_AND_EXTENT: u8 = 0x13;
    match cdb[0] {
        _ if cdb[1] & THIRD_PARTY_AND_EXTENT != 0 => Err(Sense::INVALID_FIELD_IN_CDB),
        opcode::RESERVE_6 | opcode::RESERVE_10 => Ok(Change(Edit::Reserve)),
        _ => Ok(Change(Edit::Release)),
    }
}

pub(crate) fn decode(cdb: &Cdb, data: &dyn DataOut) -> Result<Change, Sense> {
    const SPEC_I_PT: u8 = 0x08;
    let mut room = [0; BASIC_BYTES + 4 + MAX_NAME_BYTES + 1];
    let list = parameters(data, field::<4>(cdb, 5), &mut room)?;
    if list.len() < BASIC_BYTES {
        return Err(Sense::PARAMETER_LIST_LENGTH);
    }
    let (key, other) = (Key::new(field::<8>(list, 0)), Key::new(field::<8>(list, 8)));
    // The only scope is the whole unit, which is zero.
    let kind = Kind::ALL.into_iter().find(|&kind| kind as u8 == cdb[2]);
    let service = match cdb[1] & 0x1f {
        7 => decode_move(list, other).ok_or(Sense::INVALID_PARAMETER)?,
        _ if list[20] & SPEC_I_PT != 0 => return Err(Sense::INVALID_PARAMETER),
        _ if list.len() != BASIC_BYTES => return Err(Sense::PARAMETER_LIST_LENGTH),
        1 => Service::Reserve(kind.ok_or(Sense::INVALID_FIELD_IN_CDB)?),
        2 => Service::Release(kind),
        3 => Service::Clear,
        4 | 5 => Service::Preempt { victim: other, kind },
        action => {
            Service::Register { new: other, ignore_key: action == 6, aptpl: list[20] & APTPL != 0 }
        }
    };
    Ok(Change(Edit::Persistent(Order { key, service })))
}

fn decode_move(list: &[u8], new: Option<Key>) -> Option<Service> {
    const UNREG: u8 = 0x02;
    let id = list[BASIC_BYTES..].get(..field::<4>(list, 20) as usize)?;
    let (header, text) = id.split_at_checked(4)?;
    if field::<2>(list, 18) != TARGET_PORT || header[0] != ISCSI {
        return None;
    }
    let name = text.get(..field::<2>(header, 2) as usize)?.split(|&byte| byte == 0).next()?;
    Some(Service::Move {
        to: str::from_utf8(name).ok()?.into(),
        new: new?,
        unregister: list[17] & UNREG != 0,
        aptpl: list[17] & APTPL != 0,
    })
}

/// SPC-4, 7.6.4.6, after its own length.
fn put_transport_id(name: &str, reply: &mut Reply) {
    let text_bytes = (name.len() + 1).next_multiple_of(4).max(20);
    reply.put_be::<4>(4 + text_bytes as u64);
    reply.put(&[ISCSI, 0]);
    reply.put_be::<2>(text_bytes as u64);
    let end = reply.bytes().len() + text_bytes;
    reply.put(name.as_bytes());
    reply.pad_to(end);
}

impl Unit {
    pub(crate) fn report_reservations(&self, cdb: &Cdb, reply: &mut Reply) {
        const READ_KEYS: u8 = 0;
        const READ_RESERVATION: u8 = 1;
        const REPORT_CAPABILITIES: u8 = 2;
        let (state, action) = (&self.persistent, cdb[1] & 0x1f);
        if action == REPORT_CAPABILITIES {
            const CRH_ATP_PTPL: u8 = 0x15;
            // The mask is valid, and commands that only ask pass a write-exclusive reservation.
            const TMV_ALLOW_COMMANDS: u8 = 0xb0;
            reply.put(&[0, 8, CRH_ATP_PTPL, TMV_ALLOW_COMMANDS | u8::from(state.aptpl)]);
            let types = Kind::ALL.into_iter().fold(0u32, |mask, kind| mask | 1 << kind as u8);
            reply.put(&types.to_le_bytes());
            return reply.limit(field::<2>(cdb, 7));
        }
        reply.put_be::<4>(state.generation.into());
        reply.pad_to(8);
        match (action, state.kind()) {
            (READ_KEYS, _) => {
                state.registrations.values().for_each(|key| reply.put_be::<8>(key.0.get()));
            }
            (READ_RESERVATION, None) => {}
            (READ_RESERVATION, Some(kind)) => {
                reply.put_be::<8>(state.holder_key().map_or(0, |key| key.0.get()));
                reply.put(&[0, 0, 0, 0, 0, kind as u8, 0, 0]);
            }
            (_, kind) => {
                for (name, key) in &state.registrations {
                    let held = kind.filter(|_| state.is_holder(name)).map_or(0, |kind| kind as u8);
                    reply.put_be::<8>(key.0.get());
                    reply.put(&[0, 0, 0, 0, u8::from(held != 0), held, 0, 0, 0, 0]);
                    reply.put_be::<2>(TARGET_PORT);
                    put_transport_id(name, reply);
                }
            }
        }
        reply.set_length::<4>(4);
        reply.limit(field::<2>(cdb, 7));
    }
}
