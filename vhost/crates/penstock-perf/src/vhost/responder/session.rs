//! As much of vhost-user's back end as the generator needs: one memory file, one request queue.

use std::io::{Error, Read, Result, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use virtio_bindings::virtio_blk::VIRTIO_BLK_F_FLUSH;

use super::super::connection::{Message, REPLY, VERSION, receive_header};
use super::super::device::{
    F_EVENT_IDX, F_INDIRECT, F_PROTOCOL_FEATURES, F_VERSION_1, PROTOCOL_F_CONFIG,
};
use super::super::scsi::SERVICE_QUEUES;
use super::memory::{Memory, Region};
use super::ring::{BLOCKS, Ring, Setup};

const FEATURES: u64 =
    F_VERSION_1 | F_PROTOCOL_FEATURES | F_INDIRECT | F_EVENT_IDX | 1 << VIRTIO_BLK_F_FLUSH;
const MAX_PAYLOAD_BYTES: usize = 256;
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(5);
/// Where the configuration space, which starts with the capacity, lies in GET_CONFIG.
const CONFIG_OFFSET: usize = 12;

pub struct Session {
    stream: UnixStream,
    /// The parts of the ring's set-up that have arrived so far.
    memory: Option<Memory>,
    setup: Setup,
    call: Option<OwnedFd>,
    pub ring: Option<Ring>,
}

impl Session {
    pub fn new(stream: UnixStream, is_scsi: bool) -> Result<Self> {
        stream.set_read_timeout(Some(MESSAGE_TIMEOUT))?;
        stream.set_write_timeout(Some(MESSAGE_TIMEOUT))?;
        let setup = Setup { is_scsi, ..Setup::default() };
        Ok(Self { stream, memory: None, setup, call: None, ring: None })
    }

    /// An error ends the session.
    pub fn take_message(&mut self) -> Result<()> {
        let ([request, _, size], file) = receive_header(&self.stream)?;
        let mut space = [0; MAX_PAYLOAD_BYTES];
        let too_long = || Error::other(format!("message {request} is too long"));
        self.stream.read_exact(space.get_mut(..size as usize).ok_or_else(too_long)?)?;
        let word = |index: usize| u64::from_ne_bytes(space.as_chunks().0[index]);
        let is = |message: Message| request == message as u32;
        let is_scsi = self.setup.is_scsi;

        if is(Message::GetFeatures) {
            self.reply(request, &FEATURES.to_ne_bytes())?;
        } else if is(Message::SetFeatures) {
            if word(0) & F_INDIRECT == 0 {
                return Err(Error::other("requests must be indirect; leave out --no-indirect"));
            }
            self.setup.event_idx = word(0) & F_EVENT_IDX != 0;
        } else if is(Message::GetProtocolFeatures) {
            self.reply(request, &if is_scsi { 0 } else { PROTOCOL_F_CONFIG }.to_ne_bytes())?;
        } else if is(Message::GetConfig) {
            space[CONFIG_OFFSET..][..8].copy_from_slice(&BLOCKS.to_le_bytes());
            self.reply(request, &space[..size as usize])?;
        } else if is(Message::GetVringBase) {
            let base = self.ring.take().map_or(0, |ring| ring.next);
            self.reply(request, &(word(0) & 0xff | u64::from(base) << 32).to_ne_bytes())?;
        } else if is(Message::SetMemTable) {
            let file = file.filter(|_| word(0) as u32 == 2);
            let file =
                file.ok_or_else(|| Error::other("memory must be two regions of one file"))?;
            let region = |first: usize| Region {
                guest_address: word(first),
                bytes: word(first + 1),
                host_address: word(first + 2),
                file_offset: word(first + 3),
            };
            self.memory = Some(Memory::map(&file, [region(1), region(5)])?);
        } else if usize::from(word(0) as u8) != if is_scsi { SERVICE_QUEUES } else { 0 } {
            // It is about another ring, or about none.
        } else if is(Message::SetVringNum) {
            self.setup.size = (word(0) >> 32) as u16;
        } else if is(Message::SetVringAddr) {
            self.setup.addresses = [1, 2, 3].map(word);
        } else if is(Message::SetVringCall) {
            self.call = file;
        } else if is(Message::SetVringKick) {
            let parts = self.memory.take().zip(self.call.take());
            let ring = parts.and_then(|(memory, call)| Ring::new(memory, self.setup, call));
            self.ring = Some(ring.ok_or_else(|| Error::other("the ring is not fully set up"))?);
        }
        Ok(())
    }

    fn reply(&self, request: u32, payload: &[u8]) -> Result<()> {
        let header = [request, VERSION | REPLY, payload.len() as u32].map(u32::to_ne_bytes);
        (&self.stream).write_all(&[header.as_flattened(), payload].concat())
    }
}
