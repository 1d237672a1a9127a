//! The Fabrics commands, which make a queue and reach a controller's registers.

use crate::field::{array, put, put_text, text, u16_at};
use crate::{Command, nqn, opcode};

pub mod fctype {
    pub const PROPERTY_SET: u8 = 0x00;
    pub const CONNECT: u8 = 0x01;
    pub const PROPERTY_GET: u8 = 0x04;
}

/// The offsets of properties. Only `CAP` has eight bytes.
pub mod register {
    pub const CAP: u32 = 0x00;
    pub const VS: u32 = 0x08;
    pub const CC: u32 = 0x14;
    pub const CSTS: u32 = 0x1c;

    /// For `CC`: commands of 64 bytes, completions of 16, pages of 4 KiB and the NVM command set.
    pub const ENABLED: u32 = 6 << 16 | 4 << 20 | 1;
}

/// The controller id with which an admin queue asks for a new controller.
pub const ANY_CONTROLLER: u16 = 0xffff;

/// The command. Its data is a [`ConnectData`], and its result the controller's id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Connect {
    /// Of the record. Only 0 is defined.
    pub format: u16,
    pub queue_id: u16,
    /// One less than the queue's entries, which is how many commands it can hold.
    pub sq_size: u16,
    pub attributes: u8,
    /// For an admin queue. 0 is never.
    pub keep_alive_ms: u32,
}

impl Connect {
    /// Among the attributes: completions need not report the queue's head.
    pub const NO_FLOW_CONTROL: u8 = 1 << 2;

    pub fn encode(&self) -> Command {
        Command::new(opcode::FABRICS, fctype::CONNECT.into())
            .with_word(10, u32::from(self.format) | u32::from(self.queue_id) << 16)
            .with_word(11, u32::from(self.sq_size) | u32::from(self.attributes) << 16)
            .with_word(12, self.keep_alive_ms)
    }

    pub fn decode(command: &Command) -> Option<Self> {
        (command.fctype()? == fctype::CONNECT).then(|| Self {
            format: u16_at(&command.0, 40),
            queue_id: u16_at(&command.0, 42),
            sq_size: u16_at(&command.0, 44),
            attributes: command.0[46],
            keep_alive_ms: command.word(12),
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConnectData {
    pub host_id: [u8; 16],
    pub controller_id: u16,
    pub subsystem_nqn: String,
    pub host_nqn: String,
}

impl ConnectData {
    pub const BYTES: usize = 1024;
    /// Where the fields are, which is how a refusal names one.
    pub const CONTROLLER_ID_AT: usize = 16;
    pub const SUBSYSTEM_NQN_AT: usize = 256;
    pub const HOST_NQN_AT: usize = 512;

    pub fn encode(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        put(&mut bytes, 0, self.host_id);
        put(&mut bytes, Self::CONTROLLER_ID_AT, self.controller_id.to_le_bytes());
        put_text(&mut bytes[Self::SUBSYSTEM_NQN_AT..][..nqn::FIELD_BYTES], &self.subsystem_nqn, 0);
        put_text(&mut bytes[Self::HOST_NQN_AT..][..nqn::FIELD_BYTES], &self.host_nqn, 0);
        bytes
    }

    /// Fails with the offset of a name that is empty, too long or not text.
    pub fn decode(bytes: &[u8; Self::BYTES]) -> Result<Self, usize> {
        let name = |at: usize| {
            let name = text(&bytes[at..][..nqn::FIELD_BYTES]);
            name.filter(|it| (1..=nqn::MAX_BYTES).contains(&it.len())).map(String::from).ok_or(at)
        };
        Ok(Self {
            host_id: array(bytes, 0),
            controller_id: u16_at(bytes, Self::CONTROLLER_ID_AT),
            subsystem_nqn: name(Self::SUBSYSTEM_NQN_AT)?,
            host_nqn: name(Self::HOST_NQN_AT)?,
        })
    }
}

/// Property Get, whose result is the value, or Property Set.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Property {
    pub offset: u32,
    /// Whether it has eight bytes and not four.
    pub is_wide: bool,
    /// `None` to get it.
    pub value: Option<u64>,
}

impl Property {
    pub fn get(offset: u32) -> Self {
        Self { offset, is_wide: offset == register::CAP, value: None }
    }

    pub fn set(offset: u32, value: u32) -> Self {
        Self { offset, is_wide: false, value: Some(value.into()) }
    }

    pub fn encode(&self) -> Command {
        let kind = self.value.map_or(fctype::PROPERTY_GET, |_| fctype::PROPERTY_SET);
        let mut command = Command::new(opcode::FABRICS, kind.into())
            .with_word(10, self.is_wide.into())
            .with_word(11, self.offset);
        put(&mut command.0, 48, self.value.unwrap_or(0).to_le_bytes());
        command
    }

    pub fn decode(command: &Command) -> Option<Self> {
        let value = match command.fctype()? {
            fctype::PROPERTY_GET => None,
            fctype::PROPERTY_SET => Some(command.long(12)),
            _ => return None,
        };
        Some(Self { offset: command.word(11), is_wide: command.word(10) & 7 != 0, value })
    }
}
