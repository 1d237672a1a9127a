//! Frames vhost-user messages. It never blocks, so a peer that stops halfway stalls only itself.

use super::protocol::{
    ConfigHeader, Header, MAX_CONFIG_BYTES, NEED_REPLY, REPLY, VERSION, VERSION_MASK,
};
use rpc::descriptors::{MAX_FDS, receive};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, ReturnFlags};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use zerocopy::{FromBytes, IntoBytes};

const HEADER_BYTES: usize = size_of::<Header>();
/// The largest message that we take is an access to the whole configuration space.
const MAX_PAYLOAD_BYTES: usize = size_of::<ConfigHeader>() + MAX_CONFIG_BYTES;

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

/// One whole message, which has not been validated yet.
#[derive(Debug)]
pub struct Frame {
    pub request: u32,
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
    pub(super) fn message(request: u32, payload: &[u8], fds: Vec<OwnedFd>) -> Self {
        let header = Header { request, flags: VERSION, payload_bytes: payload.len() as u32 };
        Self { bytes: [header.as_bytes(), payload].concat(), fds }
    }

    pub(super) fn try_clone(&self) -> std::io::Result<Self> {
        let fds = self.fds.iter().map(OwnedFd::try_clone).collect::<Result<_, _>>()?;
        Ok(Self { bytes: self.bytes.clone(), fds })
    }

    /// `None` unless it is one whole message.
    pub(super) fn into_frame(mut self) -> Option<Frame> {
        self.missing_bytes().ok().filter(|&missing| missing == 0)?;
        let Header { request, flags, .. } = self.header()?;
        let (need_reply, payload) = (flags & NEED_REPLY != 0, self.bytes.split_off(HEADER_BYTES));
        Some(Frame { request, need_reply, payload, fds: self.fds })
    }

    fn header(&self) -> Option<Header> {
        Header::read_from_prefix(&self.bytes).ok().map(|(header, _)| header)
    }

    fn missing_bytes(&self) -> Result<usize, Error> {
        let Some(header) = self.header() else { return Ok(HEADER_BYTES - self.bytes.len()) };
        match (header.flags, header.payload_bytes as usize) {
            (flags, _) if flags & (VERSION_MASK | REPLY) != VERSION => Err(Error::Flags(flags)),
            (_, size) if size > MAX_PAYLOAD_BYTES => Err(Error::TooLong(size)),
            (_, size) => Ok((HEADER_BYTES + size).saturating_sub(self.bytes.len())),
        }
    }
}

/// Which of `wanted`, and of the conditions that poll always reports, hold for a socket now.
pub fn poll_now(socket: impl AsFd, wanted: PollFlags) -> PollFlags {
    let mut fds = [PollFd::new(&socket, wanted)];
    let _ = retry_on_intr(|| poll(&mut fds, Some(&Timespec::default())));
    fds[0].revents()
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
        // Never read past this message, so that descriptors stay with the message that they came
        // with.
        while let missing @ 1.. = partial.missing_bytes()? {
            let mut bytes = [0; MAX_PAYLOAD_BYTES];
            let into = &mut bytes[..missing];
            let received = match retry_on_intr(|| {
                receive(socket, into, &mut partial.fds, RecvFlags::DONTWAIT)
            }) {
                Ok(received) => received,
                Err(Errno::AGAIN) => return Ok(None),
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
