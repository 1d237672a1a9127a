//! The formats of PERSISTENT RESERVE IN and OUT (SPC-4, 6.15 and 6.16).
//!
//! virtio defines no TransportID, so we use iSCSI's, which can hold an initiator's name.

use super::{Key, MAX_NAME_BYTES, ReservationType, ReserveOut, ServiceAction};
use crate::unit::ChangeKind;
use crate::wire::{U16, U32, U64, wire_structs, zeroed};
use crate::{Cdb, Change, DataOut, Reply, Sense, Unit, opcode, parameters};
use zerocopy::FromBytes;

/// The relative identifier of the unit's only target port.
const TARGET_PORT: u16 = 1;
const ISCSI: u8 = 0x05;
/// Activate persist through power loss.
const APTPL: u8 = 0x01;

wire_structs! {
    struct ReserveOutCdb {
        opcode: u8,
        service_action: u8,
        scope_and_type: u8,
        reserved: U16,
        parameter_list_length: U32,
    }

    /// The parameter list of every service action but REGISTER AND MOVE.
    struct BasicParameters {
        key: U64,
        service_action_key: U64,
        obsolete_16: U32,
        flags: u8,
        reserved: u8,
        obsolete_22: U16,
    }

    /// The parameter list of REGISTER AND MOVE. A TransportID follows it.
    struct MoveParameters {
        key: U64,
        service_action_key: U64,
        reserved: u8,
        flags: u8,
        relative_target_port: U16,
        transport_id_length: U32,
    }

    /// The start of an iSCSI TransportID (SPC-4, 7.6.4.6). A name padded with zeroes follows it.
    struct TransportIdHeader {
        format_and_protocol: u8,
        reserved: u8,
        name_length: U16,
    }

    struct ReserveInCdb {
        opcode: u8,
        service_action: u8,
        reserved: [u8; 5],
        allocation_length: U16,
    }

    struct ReserveInHeader {
        generation: U32,
        additional_length: U32,
    }

    struct ReservationDescriptor {
        key: U64,
        obsolete_8: U32,
        reserved: u8,
        scope_and_type: u8,
        obsolete_14: U16,
    }

    /// One registration in READ FULL STATUS. A TransportID follows it.
    struct FullStatusDescriptor {
        key: U64,
        reserved_8: U32,
        is_holder: u8,
        scope_and_type: u8,
        reserved_14: U32,
        relative_target_port: U16,
        transport_id_length: U32,
    }

    struct Capabilities {
        length: U16,
        flags: [u8; 2],
        /// Bit `n` is set if type `n` is supported, counting from the first byte's lowest bit.
        type_mask: [u8; 2],
        reserved: U16,
    }
}

/// Decodes RESERVE or RELEASE.
pub(crate) fn decode_legacy(cdb: &Cdb) -> Result<Change, Sense> {
    const THIRD_PARTY_AND_EXTENT: u8 = 0x13;
    match cdb.opcode {
        _ if cdb.flags & THIRD_PARTY_AND_EXTENT != 0 => Err(Sense::INVALID_FIELD_IN_CDB),
        opcode::RESERVE_6 | opcode::RESERVE_10 => Ok(Change(ChangeKind::Reserve)),
        _ => Ok(Change(ChangeKind::Release)),
    }
}

/// Decodes PERSISTENT RESERVE OUT.
pub(crate) fn decode(cdb: &Cdb, data: &dyn DataOut) -> Result<Change, Sense> {
    const RESERVE: u8 = 1;
    const RELEASE: u8 = 2;
    const CLEAR: u8 = 3;
    const PREEMPT: u8 = 4;
    const PREEMPT_AND_ABORT: u8 = 5;
    const REGISTER_AND_IGNORE_EXISTING_KEY: u8 = 6;
    const REGISTER_AND_MOVE: u8 = 7;
    const SPEC_I_PT: u8 = 0x08;
    let ReserveOutCdb { scope_and_type, parameter_list_length, .. } = cdb.parse();
    let mut buffer =
        [0; size_of::<MoveParameters>() + size_of::<TransportIdHeader>() + MAX_NAME_BYTES + 1];
    let list = parameters(data, parameter_list_length.into(), &mut buffer)?;
    let (basic, rest) =
        BasicParameters::read_from_prefix(list).or(Err(Sense::PARAMETER_LIST_LENGTH))?;
    let (key, other) = (Key::new(basic.key.get()), Key::new(basic.service_action_key.get()));
    // The only scope is the whole unit, whose code is zero.
    let kind = ReservationType::ALL.into_iter().find(|&kind| kind as u8 == scope_and_type);
    let service = match cdb.service_action() {
        REGISTER_AND_MOVE => decode_move(list).ok_or(Sense::INVALID_PARAMETER)?,
        _ if basic.flags & SPEC_I_PT != 0 => return Err(Sense::INVALID_PARAMETER),
        _ if !rest.is_empty() => return Err(Sense::PARAMETER_LIST_LENGTH),
        RESERVE => ServiceAction::Reserve(kind.ok_or(Sense::INVALID_FIELD_IN_CDB)?),
        RELEASE => ServiceAction::Release(kind),
        CLEAR => ServiceAction::Clear,
        PREEMPT | PREEMPT_AND_ABORT => ServiceAction::Preempt { victim: other, kind },
        action => ServiceAction::Register {
            new: other,
            ignore_key: action == REGISTER_AND_IGNORE_EXISTING_KEY,
            aptpl: basic.flags & APTPL != 0,
        },
    };
    Ok(Change(ChangeKind::Persistent(ReserveOut { key, service })))
}

fn decode_move(list: &[u8]) -> Option<ServiceAction> {
    const UNREG: u8 = 0x02;
    let (parameters, rest) = MoveParameters::read_from_prefix(list).ok()?;
    let id = rest.get(..parameters.transport_id_length.get() as usize)?;
    let (header, text) = TransportIdHeader::read_from_prefix(id).ok()?;
    if parameters.relative_target_port != TARGET_PORT || header.format_and_protocol != ISCSI {
        return None;
    }
    let name = text.get(..header.name_length.into())?.split(|&byte| byte == 0).next()?;
    Some(ServiceAction::Move {
        to: str::from_utf8(name).ok()?.into(),
        new: Key::new(parameters.service_action_key.get())?,
        unregister: parameters.flags & UNREG != 0,
        aptpl: parameters.flags & APTPL != 0,
    })
}

/// `held` is the type of the reservation, if this initiator holds one.
fn put_full_status(name: &str, key: Key, held: Option<ReservationType>, reply: &mut Reply) {
    let name_bytes = (name.len() + 1).next_multiple_of(4).max(20);
    reply.put(&FullStatusDescriptor {
        key: key.0.get().into(),
        is_holder: held.is_some().into(),
        scope_and_type: held.map_or(0, |kind| kind as u8),
        relative_target_port: TARGET_PORT.into(),
        transport_id_length: ((size_of::<TransportIdHeader>() + name_bytes) as u32).into(),
        ..zeroed()
    });
    let name_length = (name_bytes as u16).into();
    reply.put(&TransportIdHeader { format_and_protocol: ISCSI, reserved: 0, name_length });
    let end = reply.len_bytes() + name_bytes;
    reply.put(name.as_bytes());
    reply.pad_to(end);
}

fn capabilities(aptpl: bool) -> Capabilities {
    const CRH_ATP_PTPL: u8 = 0x15;
    // The type mask is valid, and a write-exclusive reservation allows commands that only query.
    const TMV_ALLOW_COMMANDS: u8 = 0xb0;
    let types = ReservationType::ALL.into_iter().fold(0u16, |mask, kind| mask | 1 << kind as u8);
    Capabilities {
        length: (size_of::<Capabilities>() as u16).into(),
        flags: [CRH_ATP_PTPL, TMV_ALLOW_COMMANDS | u8::from(aptpl)],
        type_mask: types.to_le_bytes(),
        reserved: U16::ZERO,
    }
}

impl Unit {
    /// Answers PERSISTENT RESERVE IN.
    pub(crate) fn report_reservations(&self, cdb: &Cdb, reply: &mut Reply) {
        const READ_KEYS: u8 = 0;
        const READ_RESERVATION: u8 = 1;
        const REPORT_CAPABILITIES: u8 = 2;
        let (state, ReserveInCdb { allocation_length, .. }) = (&self.persistent, cdb.parse());
        match (cdb.service_action(), state.kind()) {
            (REPORT_CAPABILITIES, _) => {
                reply.put(&capabilities(state.aptpl));
                return reply.limit(allocation_length);
            }
            (READ_KEYS, _) => {
                state.registrations.values().for_each(|key| reply.put(&U64::new(key.0.get())));
            }
            (READ_RESERVATION, None) => {}
            (READ_RESERVATION, Some(kind)) => {
                let key = state.holder_key().map_or(0, |key| key.0.get()).into();
                reply.put(&ReservationDescriptor { key, scope_and_type: kind as u8, ..zeroed() });
            }
            // READ FULL STATUS.
            (_, kind) => {
                for (name, &key) in &state.registrations {
                    put_full_status(name, key, kind.filter(|_| state.is_holder(name)), reply);
                }
            }
        }
        reply.prepend(&ReserveInHeader {
            generation: state.generation.into(),
            additional_length: (reply.len_bytes() as u32).into(),
        });
        reply.limit(allocation_length);
    }
}
