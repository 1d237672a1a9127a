//! The records in the header that say which process owns the store. Each has a page of its own, and
//! fits with its checksum in that page's first sector, so that a power cut cannot tear it.

use super::bytes::{Field, struct_field};
use super::{has_valid_checksum, set_checksum};
use std::fmt;
use uuid::Uuid;

const MAGIC: &[u8; 8] = b"PENSOWNR";
const SECTOR_BYTES: usize = 512;
/// The offset of the claim of the current or last owner.
pub const OWNER_AT: u64 = 32 << 10;
/// The offset of the claim of the last process that began to acquire the store.
pub const CANDIDATE_AT: u64 = 36 << 10;
/// The offset of the claim that stops later contenders from proceeding.
pub const LOCK_AT: u64 = 40 << 10;

/// One run of a daemon.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Process {
    pub host_id: Uuid,
    /// Only for messages. At most 255 bytes.
    pub host_name: String,
    pub boot_id: Uuid,
    pub pid_namespace: u64,
    pub pid: u32,
    /// Distinguishes it from a later process with the same id.
    pub start_ticks: u64,
}

impl fmt::Display for Process {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "process {} on host {:?}", self.pid, self.host_name)
    }
}

/// Who may open the store next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Nobody while the owner runs. After the owner has died, only a process on its host.
    Exclusive,
    /// Any process of the owner's host. The store is closed for an upgrade.
    SameHost,
    /// Anyone. The store is closed.
    Anyone,
}

impl Field for Access {
    fn put(&self, out: &mut Vec<u8>) {
        (*self as u8).put(out);
    }

    fn get(bytes: &mut &[u8]) -> Option<Self> {
        [Self::Exclusive, Self::SameHost, Self::Anyone].get(usize::from(u8::get(bytes)?)).copied()
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Claim {
    /// Random for each claim, and never zero.
    pub token: u64,
    /// The token of the claim that this one replaces, or zero if there was none.
    pub previous: u64,
    pub access: Access,
    /// See [`Host::proof`](crate::Host::proof).
    pub proof: Uuid,
    pub process: Process,
}

struct_field!(Process { host_id, host_name, boot_id, pid_namespace, pid, start_ticks });
struct_field!(Claim { token, previous, access, proof, process });

impl Claim {
    pub fn encode(&self, page: &mut [u8]) {
        let mut bytes = MAGIC.to_vec();
        self.put(&mut bytes);
        bytes.resize(page.len(), 0);
        page.copy_from_slice(&bytes);
        set_checksum(&mut page[..SECTOR_BYTES]);
    }

    pub fn decode(page: &[u8]) -> Option<Self> {
        let sector = Some(&page[..SECTOR_BYTES]).filter(|sector| has_valid_checksum(sector))?;
        Self::get(&mut sector.strip_prefix(MAGIC)?)
    }
}
