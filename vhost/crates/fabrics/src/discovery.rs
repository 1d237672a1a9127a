//! The discovery log: a header, and an entry for each way to each subsystem.

use crate::field::{put, put_text, text, u16_at, u64_at};
use crate::{ANY_CONTROLLER, nqn};

pub const LOG_PAGE: u8 = 0x70;
/// Of the header, and of each entry.
pub const RECORD_BYTES: usize = 1024;

/// An entry's `transport`.
pub const RDMA: u8 = 1;
pub const TCP: u8 = 3;
/// An entry's `family`.
pub const IPV4: u8 = 1;
pub const IPV6: u8 = 2;
/// An entry's `subtype`, for a subsystem that has namespaces.
pub const NVM_SUBSYSTEM: u8 = 2;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    pub transport: u8,
    pub family: u8,
    pub subtype: u8,
    pub port_id: u16,
    pub admin_queue_entries: u16,
    pub service: String,
    pub nqn: String,
    pub address: String,
}

impl Entry {
    pub fn encode(&self) -> [u8; RECORD_BYTES] {
        const SECURE_CHANNEL_NOT_REQUIRED: u8 = 2;
        /// A reliable connection, of any provider, made by the RDMA connection manager.
        const RDMA_DETAILS: [u8; 3] = [1, 1, 1];
        let mut bytes = [0; RECORD_BYTES];
        let kinds = [self.transport, self.family, self.subtype, SECURE_CHANNEL_NOT_REQUIRED];
        put(&mut bytes, 0, kinds);
        put(&mut bytes, 4, self.port_id.to_le_bytes());
        put(&mut bytes, 6, ANY_CONTROLLER.to_le_bytes());
        put(&mut bytes, 8, self.admin_queue_entries.to_le_bytes());
        put_text(&mut bytes[32..64], &self.service, b' ');
        put_text(&mut bytes[256..][..nqn::FIELD_BYTES], &self.nqn, 0);
        put_text(&mut bytes[512..768], &self.address, b' ');
        if self.transport == RDMA {
            put(&mut bytes, 768, RDMA_DETAILS);
        }
        bytes
    }

    /// `None` if a name is not text.
    pub fn decode(bytes: &[u8; RECORD_BYTES]) -> Option<Self> {
        let trimmed = |field| text(field).map(|it| it.trim_end().to_owned());
        Some(Self {
            transport: bytes[0],
            family: bytes[1],
            subtype: bytes[2],
            port_id: u16_at(bytes, 4),
            admin_queue_entries: u16_at(bytes, 8),
            service: trimmed(&bytes[32..64])?,
            nqn: trimmed(&bytes[256..][..nqn::FIELD_BYTES])?,
            address: trimmed(&bytes[512..768])?,
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    /// Changes with the log, so that a host can tell that it read parts of two.
    pub generation: u64,
    pub entries: u64,
}

impl Header {
    pub fn encode(&self) -> [u8; RECORD_BYTES] {
        let mut bytes = [0; RECORD_BYTES];
        put(&mut bytes, 0, self.generation.to_le_bytes());
        put(&mut bytes, 8, self.entries.to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8; RECORD_BYTES]) -> Self {
        Self { generation: u64_at(bytes, 0), entries: u64_at(bytes, 8) }
    }
}
