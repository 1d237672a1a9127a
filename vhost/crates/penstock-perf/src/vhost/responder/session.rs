//! As much of vhost-user's back end as the generator needs: one memory region, one request queue.

use std::io::{Error, Read, Result, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::fs::{SealFlags, fcntl_get_seals};

use super::super::connection::{Message, REPLY, VERSION, receive_header};
use super::super::device::{F_PROTOCOL_FEATURES, F_VERSION_1, PROTOCOL_F_CONFIG};
use super::super::scsi::SERVICE_QUEUES;
use super::ring::{BLOCKS, Memory, Ring};

const MAX_PAYLOAD_BYTES: usize = 256;
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(5);
/// Where the configuration space, which starts with the capacity, lies in GET_CONFIG.
const CONFIG_OFFSET: usize = 12;

pub struct Session {
    stream: UnixStream,
    is_scsi: bool,
    /// The parts of the ring's set-up that have arrived so far.
    memory: Option<Memory>,
    size: u16,
    addresses: [u64; 3],
    call: Option<OwnedFd>,
    pub ring: Option<Ring>,
}

impl Session {
    pub fn new(stream: UnixStream, is_scsi: bool) -> Result<Self> {
        stream.set_read_timeout(Some(MESSAGE_TIMEOUT))?;
        stream.set_write_timeout(Some(MESSAGE_TIMEOUT))?;
        Ok(Self {
            stream,
            is_scsi,
            memory: None,
            size: 0,
            addresses: [0; 3],
            call: None,
            ring: None,
        })
    }

    /// An error ends the session.
    pub fn take_message(&mut self) -> Result<()> {
        let ([request, _, size], file) = receive_header(&self.stream)?;
        let mut space = [0; MAX_PAYLOAD_BYTES];
        let too_long = || Error::other(format!("message {request} is too long"));
        self.stream.read_exact(space.get_mut(..size as usize).ok_or_else(too_long)?)?;
        let word = |index: usize| u64::from_ne_bytes(space.as_chunks().0[index]);
        let is = |message: Message| request == message as u32;

        if is(Message::GetFeatures) {
            self.reply(request, &(F_VERSION_1 | F_PROTOCOL_FEATURES).to_ne_bytes())?;
        } else if is(Message::GetProtocolFeatures) {
            self.reply(request, &if self.is_scsi { 0 } else { PROTOCOL_F_CONFIG }.to_ne_bytes())?;
        } else if is(Message::GetConfig) {
            space[CONFIG_OFFSET..][..8].copy_from_slice(&BLOCKS.to_le_bytes());
            self.reply(request, &space[..size as usize])?;
        } else if is(Message::GetVringBase) {
            let base = self.ring.take().map_or(0, |ring| ring.next);
            self.reply(request, &(word(0) & 0xff | u64::from(base) << 32).to_ne_bytes())?;
        } else if is(Message::SetMemTable) {
            // Without the seal, the file could shrink under the mapping.
            let is_sealed = |file: &OwnedFd| {
                fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
            };
            let file = file.filter(|file| word(0) as u32 == 1 && is_sealed(file));
            let file = file.ok_or_else(|| Error::other("memory must be one sealed memfd"))?;
            let mapping = dma::Mapping::shared(file.as_fd(), word(4), word(2))?;
            self.memory = Some(Memory { mapping, guest_base: word(1), host_base: word(3) });
        } else if usize::from(word(0) as u8) != if self.is_scsi { SERVICE_QUEUES } else { 0 } {
            // It is about another ring, or about none.
        } else if is(Message::SetVringNum) {
            self.size = (word(0) >> 32) as u16;
        } else if is(Message::SetVringAddr) {
            self.addresses = [1, 2, 3].map(word);
        } else if is(Message::SetVringCall) {
            self.call = file;
        } else if is(Message::SetVringKick) {
            let parts = self.memory.take().zip(self.call.take());
            let make =
                |(memory, call)| Ring::new(memory, self.size, self.addresses, call, self.is_scsi);
            let ring = parts.and_then(make);
            self.ring = Some(ring.ok_or_else(|| Error::other("the ring is not fully set up"))?);
        }
        Ok(())
    }

    fn reply(&self, request: u32, payload: &[u8]) -> Result<()> {
        let header = [request, VERSION | REPLY, payload.len() as u32].map(u32::to_ne_bytes);
        (&self.stream).write_all(&[header.as_flattened(), payload].concat())
    }
}
