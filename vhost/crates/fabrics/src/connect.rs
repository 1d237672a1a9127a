//! The Connect command, which is the first on every connection and makes it an admin or I/O queue.

use crate::{fctype, nqn};
use nvme_spec::{Command, impl_dwords, opcode, text, wire_struct};
use std::mem::offset_of;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{transmute, transmute_ref};

/// The controller ID with which an admin queue asks for a new controller.
pub const ANY_CONTROLLER: u16 = 0xffff;

impl_dwords!(Connect);

wire_struct! {
    /// Dwords 10 to 15 of Connect. Its data is a [`ConnectData`], and its result is the
    /// controller's ID.
    pub struct Connect (24 bytes) {
        /// Record format. Only 0 is defined.
        0 => recfmt: U16,
        /// Queue ID, which is 0 for the admin queue.
        2 => qid: U16,
        /// The number of entries minus one, which is how many commands the queue can hold.
        4 => sqsize: U16,
        /// Connect attributes.
        6 => cattr: u8,
        7 => rsvd7: u8,
        /// An admin queue's keep-alive time-out in milliseconds. 0 turns the timer off.
        8 => kato: U32,
        12 => rsvd12: [u8; 12],
    }

    struct RawConnectData (1024 bytes) {
        0 => hostid: [u8; 16],
        16 => cntlid: U16,
        18 => rsvd18: [u8; 238],
        256 => subnqn: [u8; 256],
        512 => hostnqn: [u8; 256],
        768 => rsvd768: [u8; 256],
    }
}

impl Connect {
    /// A bit of `cattr`: completions need not report the submission queue's head.
    pub const NO_FLOW_CONTROL: u8 = 1 << 2;
    /// A target names an invalid field by its offset in the whole command.
    pub const QID_OFFSET: usize = offset_of!(Command, cdw10_15) + offset_of!(Self, qid);
    pub const SQSIZE_OFFSET: usize = offset_of!(Command, cdw10_15) + offset_of!(Self, sqsize);

    pub fn command(qid: u16, sqsize: u16, keep_alive_ms: u32) -> Command {
        let (qid, sqsize, kato) = (qid.into(), sqsize.into(), keep_alive_ms.into());
        Command::new(opcode::FABRICS, fctype::CONNECT.into()).with_dwords(Self {
            qid,
            sqsize,
            kato,
            ..Self::default()
        })
    }

    /// Returns `None` for any other command.
    pub fn decode(command: &Command) -> Option<&Self> {
        (command.fctype()? == fctype::CONNECT).then(|| command.dwords())
    }
}

/// The data of a Connect command, with its names checked.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConnectData {
    pub host_id: [u8; 16],
    pub controller_id: u16,
    pub subsystem_nqn: String,
    pub host_nqn: String,
}

impl ConnectData {
    pub const BYTES: usize = RawConnectData::BYTES;
    /// A target names an invalid field by its offset in the data.
    pub const CNTLID_OFFSET: usize = offset_of!(RawConnectData, cntlid);
    pub const SUBNQN_OFFSET: usize = offset_of!(RawConnectData, subnqn);
    pub const HOSTNQN_OFFSET: usize = offset_of!(RawConnectData, hostnqn);

    pub fn encode(&self) -> [u8; Self::BYTES] {
        transmute!(RawConnectData {
            hostid: self.host_id,
            cntlid: self.controller_id.into(),
            subnqn: text::padded(&self.subsystem_nqn, 0),
            hostnqn: text::padded(&self.host_nqn, 0),
            ..Default::default()
        })
    }

    /// Fails with the offset of a name that is empty, too long or not UTF-8.
    pub fn decode(bytes: &[u8; Self::BYTES]) -> Result<Self, usize> {
        let raw: &RawConnectData = transmute_ref!(bytes);
        let name = |field: &[u8]| {
            let name = text::until_nul(field)?;
            (1..=nqn::MAX_BYTES).contains(&name.len()).then(|| name.to_owned())
        };
        Ok(Self {
            host_id: raw.hostid,
            controller_id: raw.cntlid.get(),
            subsystem_nqn: name(&raw.subnqn).ok_or(Self::SUBNQN_OFFSET)?,
            host_nqn: name(&raw.hostnqn).ok_or(Self::HOSTNQN_OFFSET)?,
        })
    }
}
