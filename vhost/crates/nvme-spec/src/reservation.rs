//! The reservation commands and the Reservation Report (6.10 to 6.13).

use crate::{Command, Status, impl_dwords, opcode, wire_struct};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

impl_dwords!(ChangeDwords, ReportDwords);

wire_struct! {
    /// Dwords 10 to 15 of Reservation Register, Acquire and Release.
    struct ChangeDwords (24 bytes) {
        /// The action (RREGA, RACQA or RRELA), and `IGNORE_KEY`.
        0 => action: u8,
        1 => rtype: u8,
        2 => rsvd2: u8,
        /// For Register, the top two bits change whether the state persists through power loss.
        3 => cptpl: u8,
        4 => rsvd4: [u8; 20],
    }

    /// The data of Register and Acquire. The data of Release is only the first key.
    pub struct Keys (16 bytes) {
        /// The sender's current key.
        0 => crkey: U64,
        /// The new key for Register (NRKEY), or the key to preempt for Acquire (PRKEY).
        8 => other_key: U64,
    }

    /// Dwords 10 to 15 of Reservation Report.
    pub struct ReportDwords (24 bytes) {
        /// Number of dwords to read, minus one.
        0 => numd: U32,
        /// Bit 0 asks for the extended data structure, which has host identifiers of 128 bits.
        4 => eds: U32,
        8 => rsvd8: [u8; 16],
    }

    /// The start of an extended report. A `RegisteredController` follows for each registrant.
    struct ReportHeader (64 bytes) {
        0 => generation: U32,
        4 => rtype: u8,
        /// Number of registrants.
        5 => regctl: U16,
        7 => rsvd7: [u8; 2],
        /// Bit 0 is set if the state persists through power loss.
        9 => ptpls: u8,
        10 => rsvd10: [u8; 54],
    }

    struct RegisteredController (64 bytes) {
        0 => cntlid: U16,
        /// Bit 0 is set if the host holds the reservation.
        2 => rcsts: u8,
        3 => rsvd3: [u8; 5],
        8 => rkey: U64,
        16 => hostid: [u8; 16],
        32 => rsvd32: [u8; 32],
    }
}

const ACTION_MASK: u8 = 0b111;
const IGNORE_KEY: u8 = 1 << 3;
// The actions of Register.
const REGISTER: u8 = 0;
const UNREGISTER: u8 = 1;
const REPLACE: u8 = 2;
// The actions of Acquire.
const ACQUIRE: u8 = 0;
const PREEMPT: u8 = 1;
const PREEMPT_AND_ABORT: u8 = 2;
// The actions of Release.
const RELEASE: u8 = 0;
const CLEAR: u8 = 1;

impl ReportDwords {
    pub fn is_extended(&self) -> bool {
        self.eds.get() & 1 != 0
    }

    pub fn len_bytes(&self) -> u64 {
        (u64::from(self.numd.get()) + 1) * 4
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Type {
    WriteExclusive = 1,
    ExclusiveAccess,
    WriteExclusiveRegistrantsOnly,
    ExclusiveAccessRegistrantsOnly,
    WriteExclusiveAllRegistrants,
    ExclusiveAccessAllRegistrants,
}

impl Type {
    const ALL: [Self; 6] = [
        Self::WriteExclusive,
        Self::ExclusiveAccess,
        Self::WriteExclusiveRegistrantsOnly,
        Self::ExclusiveAccessRegistrantsOnly,
        Self::WriteExclusiveAllRegistrants,
        Self::ExclusiveAccessAllRegistrants,
    ];

    pub fn decode(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|&it| it as u8 == number)
    }

    /// Whether a host without write access may still read.
    pub fn lets_others_read(self) -> bool {
        self as u8 % 2 == 1
    }

    /// Whether a registrant has the same access as the holder.
    pub fn admits_registrants(self) -> bool {
        !matches!(self, Self::WriteExclusive | Self::ExclusiveAccess)
    }

    /// Whether every registrant is a holder.
    pub fn is_held_by_all(self) -> bool {
        matches!(self, Self::WriteExclusiveAllRegistrants | Self::ExclusiveAccessAllRegistrants)
    }
}

/// A command that changes a namespace's reservation or registrants. `key` is the sender's current
/// key, and `None` tells the controller to ignore it. `persist` sets whether the reservation and
/// the registrants survive a power loss.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Request {
    Register { new_key: u64, persist: Option<bool> },
    Unregister { key: Option<u64>, persist: Option<bool> },
    Replace { key: Option<u64>, new_key: u64, persist: Option<bool> },
    Acquire { key: u64, kind: Type },
    Preempt { key: u64, victim_key: u64, kind: Type, abort: bool },
    Release { key: u64, kind: Type },
    Clear { key: u64 },
}

impl Request {
    /// Returns the command and its data.
    pub fn encode(self, nsid: u32) -> (Command, Vec<u8>) {
        let register = |action: u8, key: Option<u64>, new_key, persist: Option<bool>| {
            let action = action | if key.is_none() { IGNORE_KEY } else { 0 };
            let cptpl = persist.map_or(0, |persist| 0b10 | u8::from(persist)) << 6;
            let dwords = ChangeDwords { action, cptpl, ..Default::default() };
            (opcode::RESERVATION_REGISTER, dwords, vec![key.unwrap_or(0), new_key])
        };
        let dwords = |action, rtype| ChangeDwords { action, rtype, ..Default::default() };
        let (opcode, dwords, keys) = match self {
            Self::Register { new_key, persist } => register(REGISTER, Some(0), new_key, persist),
            Self::Unregister { key, persist } => register(UNREGISTER, key, 0, persist),
            Self::Replace { key, new_key, persist } => register(REPLACE, key, new_key, persist),
            Self::Acquire { key, kind } => {
                (opcode::RESERVATION_ACQUIRE, dwords(ACQUIRE, kind as u8), vec![key, 0])
            }
            Self::Preempt { key, victim_key, kind, abort } => {
                let action = if abort { PREEMPT_AND_ABORT } else { PREEMPT };
                (opcode::RESERVATION_ACQUIRE, dwords(action, kind as u8), vec![key, victim_key])
            }
            Self::Release { key, kind } => {
                (opcode::RESERVATION_RELEASE, dwords(RELEASE, kind as u8), vec![key])
            }
            Self::Clear { key } => (opcode::RESERVATION_RELEASE, dwords(CLEAR, 0), vec![key]),
        };
        let data = keys.into_iter().flat_map(u64::to_le_bytes).collect();
        (Command::new(opcode, nsid).with_dwords(dwords), data)
    }

    /// `data` is the command's data, of which only the first [`Keys::BYTES`] matter.
    pub fn decode(command: &Command, data: &[u8]) -> Result<Self, Status> {
        let is_release = command.opcode == opcode::RESERVATION_RELEASE;
        let len_bytes = if is_release { size_of::<U64>() } else { Keys::BYTES };
        let data = data.get(..len_bytes).ok_or(Status::SGL_LENGTH_INVALID)?;
        let mut keys = Keys::default();
        keys.as_mut_bytes()[..len_bytes].copy_from_slice(data);
        let (key, other_key) = (keys.crkey.get(), keys.other_key.get());

        let dwords: &ChangeDwords = command.dwords();
        let (action, ignores_key) = (dwords.action & ACTION_MASK, dwords.action & IGNORE_KEY != 0);
        if command.opcode == opcode::RESERVATION_REGISTER {
            let (key, new_key) = (Some(key).filter(|_| !ignores_key), other_key);
            let persist = match dwords.cptpl >> 6 {
                0b00 => None,
                0b10 => Some(false),
                0b11 => Some(true),
                _ => return Err(Status::INVALID_FIELD),
            };
            return match action {
                REGISTER => Ok(Self::Register { new_key, persist }),
                UNREGISTER => Ok(Self::Unregister { key, persist }),
                REPLACE => Ok(Self::Replace { key, new_key, persist }),
                _ => Err(Status::INVALID_FIELD),
            };
        }
        let kind = Type::decode(dwords.rtype).ok_or(Status::INVALID_FIELD);
        match (is_release, action) {
            _ if ignores_key => Err(Status::INVALID_FIELD),
            (false, ACQUIRE) => Ok(Self::Acquire { key, kind: kind? }),
            (false, PREEMPT | PREEMPT_AND_ABORT) => {
                let abort = action == PREEMPT_AND_ABORT;
                Ok(Self::Preempt { key, victim_key: other_key, kind: kind?, abort })
            }
            (true, RELEASE) => Ok(Self::Release { key, kind: kind? }),
            (true, CLEAR) => Ok(Self::Clear { key }),
            _ => Err(Status::INVALID_FIELD),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Registrant {
    pub host_id: [u8; 16],
    pub key: u64,
    pub is_holder: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Report {
    pub generation: u32,
    pub kind: Option<Type>,
    /// Whether the reservation and the registrants survive a power loss.
    pub persists: bool,
    pub registrants: Vec<Registrant>,
}

impl Report {
    /// The command that reads the first `len_bytes` of an extended report.
    pub fn command(nsid: u32, len_bytes: u32) -> Command {
        let dwords =
            ReportDwords { numd: (len_bytes / 4 - 1).into(), eds: 1.into(), rsvd8: [0; 16] };
        Command::new(opcode::RESERVATION_REPORT, nsid).with_dwords(dwords)
    }

    pub fn encode(&self) -> Vec<u8> {
        /// A registrant is a host, which may have any number of controllers.
        const NO_CONTROLLER: u16 = 0xffff;
        let header = ReportHeader {
            generation: self.generation.into(),
            rtype: self.kind.map_or(0, |kind| kind as u8),
            regctl: (self.registrants.len() as u16).into(),
            ptpls: self.persists.into(),
            ..Default::default()
        };
        let entry = |registrant: &Registrant| RegisteredController {
            cntlid: NO_CONTROLLER.into(),
            rcsts: registrant.is_holder.into(),
            rkey: registrant.key.into(),
            hostid: registrant.host_id,
            ..Default::default()
        };
        let entries: Vec<_> = self.registrants.iter().map(entry).collect();
        [header.as_bytes(), entries.as_bytes()].concat()
    }

    /// Returns `None` if the report is truncated or has an unknown reservation type.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (header, rest) = ReportHeader::ref_from_prefix(bytes).ok()?;
        let count = header.regctl.get().into();
        let (entries, _) =
            <[RegisteredController]>::ref_from_prefix_with_elems(rest, count).ok()?;
        let registrant = |entry: &RegisteredController| Registrant {
            host_id: entry.hostid,
            key: entry.rkey.get(),
            is_holder: entry.rcsts & 1 != 0,
        };
        Some(Self {
            generation: header.generation.get(),
            kind: if header.rtype == 0 { None } else { Some(Type::decode(header.rtype)?) },
            persists: header.ptpls & 1 != 0,
            registrants: entries.iter().map(registrant).collect(),
        })
    }
}
