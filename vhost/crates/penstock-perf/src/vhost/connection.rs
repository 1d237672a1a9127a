//! The front end's side of the vhost-user socket: framing, descriptors, replies and time limits.
//! A reply is checked against its request before any of it is used.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::error::Fault;

pub const VERSION: u32 = 1;
pub const REPLY: u32 = 1 << 2;
const NEED_REPLY: u32 = 1 << 3;
/// The most descriptors in one message: one for each region of memory.
const MAX_FILES: usize = 2;

#[derive(Clone, Copy, Debug)]
pub enum Message {
    GetFeatures = 1,
    SetFeatures = 2,
    SetOwner = 3,
    SetMemTable = 5,
    SetVringNum = 8,
    SetVringAddr = 9,
    SetVringBase = 10,
    GetVringBase = 11,
    SetVringKick = 12,
    SetVringCall = 13,
    GetProtocolFeatures = 15,
    SetProtocolFeatures = 16,
    GetQueueNum = 17,
    SetVringEnable = 18,
    GetConfig = 24,
    GetInflightFd = 31,
    SetInflightFd = 32,
}

impl Message {
    fn failed(self, problem: impl Into<String>) -> Fault {
        Fault::Message { message: format!("vhost-user {self:?}"), problem: problem.into() }
    }

    fn transport_failed(self, error: io::Error) -> Fault {
        match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                self.failed("no answer within --timeout; is another front end connected?")
            }
            ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
                self.failed(Fault::Disconnected.to_string())
            }
            _ => self.failed(error.to_string()),
        }
    }
}

pub struct Connection {
    stream: UnixStream,
    /// Whether REPLY_ACK was negotiated, so that the target confirms each setting.
    pub acknowledged: bool,
}

impl Connection {
    pub fn open(path: &Path, timeout: Duration) -> Result<Self, Fault> {
        let connect = || -> io::Result<UnixStream> {
            let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
            let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
            let stream = UnixStream::from(socket);
            stream.set_read_timeout(Some(timeout))?;
            // Set before connecting, because it also bounds the wait on a full listen queue.
            stream.set_write_timeout(Some(timeout))?;
            rustix::net::connect(&stream, &SocketAddrUnix::new(path)?)?;
            Ok(stream)
        };
        Ok(Self { stream: connect().map_err(Fault::system("connect"))?, acknowledged: false })
    }

    /// Sends a message that has no answer of its own, with these descriptors.
    pub fn set(&self, message: Message, words: &[u64], files: &[BorrowedFd]) -> Result<(), Fault> {
        let payload: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        self.send(message, if self.acknowledged { NEED_REPLY } else { 0 }, &payload, files)?;
        if self.acknowledged && self.receive_word(message)? != 0 {
            return Err(message.failed("the target refused it"));
        }
        Ok(())
    }

    /// Sends a message whose answer is one word.
    pub fn get(&self, message: Message, argument: Option<u64>) -> Result<u64, Fault> {
        let payload: Vec<u8> = argument.into_iter().flat_map(u64::to_ne_bytes).collect();
        self.send(message, 0, &payload, &[])?;
        self.receive_word(message)
    }

    /// Reads the start of the device's configuration space.
    pub fn get_config<const BYTES: usize>(&self) -> Result<[u8; BYTES], Fault> {
        let (offset, flags) = (0, 0);
        let mut payload = [offset, BYTES as u32, flags].map(u32::to_ne_bytes).concat();
        payload.extend([0; BYTES]);
        self.send(Message::GetConfig, 0, &payload, &[])?;
        self.receive(Message::GetConfig, &mut payload)?;
        Ok(*payload.last_chunk().expect("the payload ends with the space"))
    }

    /// Asks the target for an in-flight region and hands it back, as a front end does at first.
    pub fn share_inflight(&self, rings: u16, ring_size: u16) -> Result<(), Fault> {
        let (message, queues) =
            (Message::GetInflightFd, u64::from(rings) | u64::from(ring_size) << 16);
        let mut payload = [0, 0, queues].map(u64::to_ne_bytes);
        self.send(message, 0, payload.as_flattened(), &[])?;
        let file = self.receive(message, payload.as_flattened_mut())?;
        let file = file.ok_or_else(|| message.failed("the reply has no descriptor"))?;
        let [size_bytes, offset_bytes, _] = payload.map(u64::from_ne_bytes);
        self.set(Message::SetInflightFd, &[size_bytes, offset_bytes, queues], &[file.as_fd()])
    }

    fn send(
        &self,
        message: Message,
        flags: u32,
        payload: &[u8],
        files: &[BorrowedFd],
    ) -> Result<(), Fault> {
        let header = [message as u32, VERSION | flags, payload.len() as u32].map(u32::to_ne_bytes);
        let bytes = [header.as_flattened(), payload].concat();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            ancillary.push(SendAncillaryMessage::ScmRights(files));
        }
        let parts = [IoSlice::new(&bytes)];
        match rustix::net::sendmsg(&self.stream, &parts, &mut ancillary, SendFlags::NOSIGNAL) {
            Ok(sent) if sent == bytes.len() => Ok(()),
            Ok(_) => Err(message.failed("the target took only part of it")),
            Err(errno) => Err(message.transport_failed(errno.into())),
        }
    }

    fn receive_word(&self, message: Message) -> Result<u64, Fault> {
        let mut word = [0; 8];
        self.receive(message, &mut word)?;
        Ok(u64::from_ne_bytes(word))
    }

    fn receive(&self, message: Message, payload: &mut [u8]) -> Result<Option<OwnedFd>, Fault> {
        let failed = |error| message.transport_failed(error);
        let ([request, flags, size], file) = receive_header(&self.stream).map_err(failed)?;
        if request != message as u32 || flags & REPLY == 0 || size as usize != payload.len() {
            let reply = format!("request {request}, flags {flags:#x}, {size} bytes");
            return Err(message.failed(format!("malformed reply ({reply})")));
        }
        (&self.stream).read_exact(payload).map_err(failed)?;
        Ok(file)
    }
}

/// A message's request, flags and size, and the first descriptor that came with it.
pub fn receive_header(mut stream: &UnixStream) -> io::Result<([u32; 3], Option<OwnedFd>)> {
    let mut header = [[0; 4]; 3];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::io::retry_on_intr(|| {
        let parts = &mut [IoSliceMut::new(header.as_flattened_mut())];
        rustix::net::recvmsg(stream, parts, &mut ancillary, RecvFlags::CMSG_CLOEXEC)
    })?;
    let file = ancillary.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    stream.read_exact(&mut header.as_flattened_mut()[received.bytes..])?;
    Ok((header.map(u32::from_ne_bytes), file))
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
