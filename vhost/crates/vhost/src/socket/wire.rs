//! Frames vhost-user messages. It never blocks, so a peer that stops halfway stalls only itself.

use rpc::descriptors::{MAX_FDS, receive};
use rustix::io::Errno;
use rustix::net::{RecvFlags, ReturnFlags};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

const HEADER_BYTES: usize = 12;
/// The largest message that we take is a configuration access of 256 bytes.
const MAX_PAYLOAD_BYTES: usize = 12 + 256;

const VERSION_AND_REPLY: u32 = 0x7;
const VERSION: u32 = 1;
const NEED_REPLY: u32 = 1 << 3;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the peer closed the connection")]
    Closed,
    #[error("the peer closed the connection in the middle of a message")]
    Truncated,
    #[error("header flags {0:#x} are not those of a vhost-user request")]
    Flags(u32),
    #[error("a payload of {0} bytes is larger than any that we take")]
    TooLong(usize),
    #[error("a message came with more than {MAX_FDS} descriptors, or we are out of them")]
    TooManyFds,
    #[error("cannot read the socket: {0}")]
    Os(Errno),
}

#[derive(Debug)]
pub struct Frame {
    pub code: u32,
    pub need_reply: bool,
    pub payload: Vec<u8>,
    pub fds: Vec<OwnedFd>,
}

/// Bytes, and the descriptors that go with them.
#[derive(Debug, Default)]
pub struct Packet {
    pub bytes: Vec<u8>,
    pub fds: Vec<OwnedFd>,
}

impl Packet {
    /// A request that needs no reply.
    pub(super) fn message(code: u32, words: &[u64], fds: Vec<OwnedFd>) -> Self {
        let header = [code, VERSION, size_of_val(words) as u32].map(u32::to_ne_bytes).concat();
        Self {
            bytes: header
                .into_iter()
                .chain(words.iter().flat_map(|word| word.to_ne_bytes()))
                .collect(),
            fds,
        }
    }

    pub(super) fn try_clone(&self) -> std::io::Result<Self> {
        let fds = self.fds.iter().map(OwnedFd::try_clone).collect::<Result<_, _>>()?;
        Ok(Self { bytes: self.bytes.clone(), fds })
    }

    /// `None` unless it is one whole message.
    pub(super) fn into_frame(mut self) -> Option<Frame> {
        self.missing_bytes().ok().filter(|&missing| missing == 0)?;
        let (code, need_reply) = (self.word(0), self.word(1) & NEED_REPLY != 0);
        Some(Frame { code, need_reply, payload: self.bytes.split_off(HEADER_BYTES), fds: self.fds })
    }

    fn word(&self, index: usize) -> u32 {
        u32::from_ne_bytes(self.bytes[index * 4..][..4].try_into().expect("four bytes"))
    }

    fn missing_bytes(&self) -> Result<usize, Error> {
        if self.bytes.len() < HEADER_BYTES {
            return Ok(HEADER_BYTES - self.bytes.len());
        }
        match (self.word(1), self.word(2) as usize) {
            (flags, _) if flags & VERSION_AND_REPLY != VERSION => Err(Error::Flags(flags)),
            (_, size) if size > MAX_PAYLOAD_BYTES => Err(Error::TooLong(size)),
            (_, size) => Ok((HEADER_BYTES + size).saturating_sub(self.bytes.len())),
        }
    }
}

#[derive(Default)]
pub struct Framer {
    /// The part of a message that has come so far.
    pub partial: Packet,
}

impl Framer {
    /// Returns the next message, or `None` if it has not all come yet.
    pub fn read(&mut self, socket: &UnixStream) -> Result<Option<Frame>, Error> {
        let partial = &mut self.partial;
        // Never more than this message, so that descriptors stay with the one they came with.
        while let missing @ 1.. = partial.missing_bytes()? {
            let mut bytes = [0; MAX_PAYLOAD_BYTES];
            let into = &mut bytes[..missing];
            let received = match receive(socket, into, &mut partial.fds, RecvFlags::DONTWAIT) {
                Ok(received) => received,
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                Err(Errno::CONNRESET) => return Err(Error::Closed),
                Err(errno) => return Err(Error::Os(errno)),
            };
            if partial.fds.len() > MAX_FDS || received.flags.contains(ReturnFlags::CTRUNC) {
                return Err(Error::TooManyFds);
            }
            if received.bytes == 0 {
                return Err(if partial.bytes.is_empty() {
                    Error::Closed
                } else {
                    Error::Truncated
                });
            }
            partial.bytes.extend_from_slice(&bytes[..received.bytes]);
        }
        Ok(std::mem::take(partial).into_frame())
    }
}
