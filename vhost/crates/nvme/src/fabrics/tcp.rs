//! The initiator's NVMe/TCP transport. Data is copied through the link's own buffers, so a digest
//! always matches the bytes that are sent, even if a guest changes its memory meanwhile.

use super::admin::wait_for_any;
use super::link::{ConnectParams, Link, LinkError, MAX_PAYLOAD_BYTES, Payload};
use fabrics::tcp::{
    DIGEST_BYTES, Digests, Event, Framing, InitParams, MAX_HEADER_BYTES, Pdu, PduError, Reader,
    ReceiveBuffer, Transfer, digest,
};
use nvme_spec::{Command, Completion, Sgl, Status};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};
use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

/// Every target accepts this much data in the capsule of an admin or Fabrics command.
const ADMIN_CAPSULE_BYTES: usize = 8192;
const MIN_DATA_PDU_BYTES: u32 = 4096;
/// The size of the send buffer and of the receive buffer. It also bounds the work of one call.
const BUFFER_BYTES: usize = 2 * MAX_PAYLOAD_BYTES + 4096;

/// What a command has to send next.
#[derive(Clone, Copy)]
enum Pending {
    Capsule(Command),
    /// The rest of what an R2T asked for.
    Data(Transfer),
}

#[derive(Clone, Copy)]
struct Slot {
    payload: Payload,
    /// How much of the payload has been received, or has been requested by the target.
    moved_bytes: usize,
    /// While this is set, the command is listed in `senders`, and any PDU about it is a protocol
    /// error.
    pending: Option<Pending>,
}

/// The commands in flight, and the handling of the target's PDUs about them.
struct Commands {
    slots: Box<[Option<Slot>]>,
    senders: VecDeque<u16>,
    /// The command whose data is arriving, and whether the end of that data completes it.
    reading: (u16, bool),
    init_params: Option<InitParams>,
}

pub struct TcpLink {
    socket: OwnedFd,
    commands: Commands,
    framing: Framing,
    in_capsule_bytes: usize,
    max_data_pdu_bytes: u32,
    output: Box<[u8]>,
    unsent: Range<usize>,
    reader: Reader,
    input: ReceiveBuffer,
    unread: Range<usize>,
    /// Whether the last read, or the last write, failed with `EAGAIN`.
    read_would_block: bool,
    write_would_block: bool,
    failure: Option<Errno>,
}

fn wait(fd: BorrowedFd<'_>, events: PollFlags, deadline: Instant) -> Result<bool, LinkError> {
    let left = deadline.checked_duration_since(Instant::now());
    let mut fds = [PollFd::from_borrowed_fd(fd, events)];
    wait_for_any(&mut fds, Some(left.ok_or_else(|| io::Error::from(Errno::TIMEDOUT))?));
    Ok(!fds[0].revents().is_empty())
}

fn open_socket(params: &ConnectParams) -> io::Result<OwnedFd> {
    let family = if params.target.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket =
        rustix::net::socket_with(family, SocketType::STREAM, flags, None).map_err(|error| {
            match error {
                Errno::NOSYS => io::Error::other(
                    "the network is forbidden; restart penstockd, without --no-network",
                ),
                _ => error.into(),
            }
        })?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    // Without this, the kernel would go on sending old writes after the socket is closed or this
    // process dies.
    sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
    if let Some(source) = params.source {
        rustix::net::bind(&socket, &SocketAddr::new(source, 0))?;
    }
    match rustix::net::connect(&socket, &params.target) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error.into()),
    }
}

pub fn connect(params: &ConnectParams) -> Result<TcpLink, LinkError> {
    let (deadline, socket) = (Instant::now() + params.timeout, open_socket(params)?);
    while !wait(socket.as_fd(), PollFlags::OUT, deadline)? {}
    sockopt::socket_error(&socket).and_then(|it| it).map_err(io::Error::from)?;
    let mut link = TcpLink {
        socket,
        commands: Commands {
            slots: vec![None; params.entries.into()].into(),
            senders: VecDeque::with_capacity(params.entries.into()),
            reading: (0, false),
            init_params: None,
        },
        framing: Framing::default(),
        in_capsule_bytes: if params.queue_id == 0 {
            ADMIN_CAPSULE_BYTES
        } else {
            params.in_capsule_bytes
        },
        max_data_pdu_bytes: 0,
        output: vec![0; BUFFER_BYTES].into(),
        unsent: 0..0,
        reader: Reader::from_target(),
        input: ReceiveBuffer::new(BUFFER_BYTES),
        unread: 0..0,
        read_would_block: false,
        write_would_block: false,
        failure: None,
    };
    let digests = Digests { header: params.header_digest, data: params.data_digest };
    let request = Pdu::IcReq(InitParams { digests, ..Default::default() });
    link.unsent.end = link.framing.encode(&request, 0, &mut link.output);
    let init_params = loop {
        link.receive()?;
        match (link.commands.init_params, link.arm()) {
            (Some(init_params), _) => break init_params,
            (None, Some(events)) => drop(wait(link.fd(), events, deadline)?),
            (None, None) => {}
        }
    };
    if init_params.digests != digests {
        return Err(LinkError::Protocol("does not agree to the digests; change hdgst and ddgst"));
    }
    if init_params.limit < MIN_DATA_PDU_BYTES {
        return Err(LinkError::Protocol("takes less than 4 KiB in a PDU"));
    }
    link.reader.digests = digests;
    link.framing = Framing { digests, alignment: init_params.alignment };
    link.max_data_pdu_bytes = init_params.limit & !3;
    Ok(link)
}

fn malformed(fault: PduError) -> LinkError {
    LinkError::Protocol(match fault {
        PduError::HeaderDigest => "sent a wrong header digest",
        PduError::DataDigest => "sent a wrong data digest",
        _ => "sent a malformed PDU",
    })
}

impl Commands {
    /// The slot of a command in flight that has nothing left to send. The target may refer to no
    /// other.
    #[inline]
    fn slot(&mut self, id: u16) -> Result<&mut Slot, LinkError> {
        match self.slots.get_mut(usize::from(id)) {
            Some(Some(slot)) if slot.pending.is_none() => Ok(slot),
            Some(Some(_)) => Err(LinkError::Protocol("spoke of a command out of turn")),
            _ => Err(LinkError::Protocol("spoke of a command that is not out")),
        }
    }

    /// The slot of the transfer's command, if the transfer is the next part of that command's data.
    #[inline]
    fn slot_for_transfer(
        &mut self,
        transfer: Transfer,
        is_read: bool,
    ) -> Result<&mut Slot, LinkError> {
        let slot = self.slot(transfer.command_id)?;
        let fits = slot.payload.is_read() == is_read
            && transfer.offset as usize == slot.moved_bytes
            && (1..=slot.payload.len_bytes() - slot.moved_bytes).contains(&(transfer.len as usize));
        if fits {
            Ok(slot)
        } else {
            Err(LinkError::Protocol("named data outside a command's buffer"))
        }
    }

    #[inline]
    fn end(&mut self, done: Completion) -> Result<Option<Completion>, LinkError> {
        let slot = self.slot(done.cid.get())?;
        if done.status().is_success() && slot.moved_bytes != slot.payload.len_bytes() {
            return Err(LinkError::Protocol("completed a command with data missing"));
        }
        self.slots[usize::from(done.cid.get())] = None;
        Ok(Some(done))
    }

    #[inline]
    fn take(&mut self, event: Event<'_>) -> Result<Option<Completion>, LinkError> {
        match event {
            Event::Header(Pdu::Response(done), _) => return self.end(done),
            Event::Header(Pdu::C2hData { transfer, success, .. }, _) => {
                self.slot_for_transfer(transfer, true)?;
                self.reading = (transfer.command_id, success);
            }
            // The reader delivers exactly the transfer's length, with no other PDU in between.
            Event::Data(bytes) => {
                let slot = self.slot(self.reading.0)?;
                slot.payload.copy_in(slot.moved_bytes, bytes);
                slot.moved_bytes += bytes.len();
            }
            Event::End if self.reading.1 => {
                return self.end(Completion::new(self.reading.0, Status::SUCCESS));
            }
            Event::End => {}
            Event::Header(Pdu::R2t(transfer), _) => {
                let slot = self.slot_for_transfer(transfer, false)?;
                slot.moved_bytes += transfer.len as usize;
                slot.pending = Some(Pending::Data(transfer));
                self.senders.push_back(transfer.command_id);
            }
            Event::Header(Pdu::IcResp(init_params), _) if self.init_params.is_none() => {
                self.init_params = Some(init_params);
            }
            Event::Header(Pdu::C2hTerm(_), _) => {
                return Err(LinkError::Protocol("ended the connection for an error of protocol"));
            }
            Event::Header(..) => return Err(LinkError::Protocol("sent a PDU out of turn")),
        }
        Ok(None)
    }
}

impl TcpLink {
    /// Encodes pending PDUs into the send buffer for as long as they fit.
    fn stage(&mut self) {
        let Commands { slots, senders, .. } = &mut self.commands;
        while let Some(&id) = senders.front() {
            let slot = slots[usize::from(id)].as_mut().expect("a sender is in flight");
            let (pdu, at, len, rest) = match slot.pending.expect("a sender has something pending") {
                Pending::Capsule(command) => {
                    (Pdu::Command(command), 0, slot.moved_bytes as u32, None)
                }
                Pending::Data(asked) => {
                    let len = asked.len.min(self.max_data_pdu_bytes);
                    let rest =
                        Transfer { offset: asked.offset + len, len: asked.len - len, ..asked };
                    let pdu =
                        Pdu::H2cData { transfer: Transfer { len, ..asked }, last: rest.len == 0 };
                    (pdu, asked.offset, len, (rest.len > 0).then_some(Pending::Data(rest)))
                }
            };
            let room = &mut self.output[self.unsent.end..];
            if room.len() < MAX_HEADER_BYTES + len as usize + DIGEST_BYTES {
                return;
            }
            let start = self.framing.encode(&pdu, len, room);
            let mut end = start + len as usize;
            slot.payload.copy_out(at as usize, &mut room[start..end]);
            if len > 0 && self.framing.digests.data {
                let sum = digest(0, &room[start..end]).to_le_bytes();
                room[end..][..DIGEST_BYTES].copy_from_slice(&sum);
                end += DIGEST_BYTES;
            }
            self.unsent.end += end;
            slot.pending = rest;
            if rest.is_none() {
                senders.pop_front();
            }
        }
    }

    fn has_output(&self) -> bool {
        !self.unsent.is_empty() || !self.commands.senders.is_empty()
    }

    /// Parses the received bytes as far as the next completion.
    #[inline]
    fn parse(&mut self) -> Result<Option<Completion>, LinkError> {
        let (mut input, mut done) = (&self.input[self.unread.clone()], None);
        while done.is_none()
            && let Some(event) = self.reader.next(&mut input).map_err(malformed)?
        {
            done = self.commands.take(event)?;
        }
        self.unread.start = self.unread.end - input.len();
        Ok(done)
    }
}

impl Link for TcpLink {
    fn send(&mut self, id: u16, command: Command, payload: Payload) -> bool {
        let len_bytes = payload.len_bytes();
        let room =
            if command.fctype().is_some() { ADMIN_CAPSULE_BYTES } else { self.in_capsule_bytes };
        let (sgl, moved_bytes) = match !payload.is_read() && (1..=room).contains(&len_bytes) {
            true => (Sgl::InCapsule { offset: 0, len: len_bytes as u32 }, len_bytes),
            false => (Sgl::Transport { len: len_bytes as u32 }, 0),
        };
        let pending = Some(Pending::Capsule(command.with_sgl(sgl)));
        self.commands.slots[usize::from(id)] = Some(Slot { payload, moved_bytes, pending });
        self.commands.senders.push_back(id);
        true
    }

    fn flush(&mut self) {
        if !self.has_output() || self.failure.is_some() {
            return;
        }
        self.stage();
        let sent =
            rustix::net::send(&self.socket, &self.output[self.unsent.clone()], SendFlags::NOSIGNAL);
        self.write_would_block = sent == Err(Errno::AGAIN);
        match sent {
            Ok(count) if count == self.unsent.len() => self.unsent = 0..0,
            Ok(count) => self.unsent.start += count,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => self.failure = Some(error),
        }
    }

    fn receive(&mut self) -> Result<Option<Completion>, LinkError> {
        let mut done = self.parse()?;
        if done.is_none() {
            let read = rustix::io::read(&self.socket, &mut self.input[..]);
            self.read_would_block = read == Err(Errno::AGAIN);
            match read {
                Ok(0) => return Err(LinkError::Closed),
                Ok(count) => self.unread = 0..count,
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(error) => return Err(io::Error::from(error).into()),
            }
            done = self.parse()?;
            self.flush();
        }
        match self.failure {
            Some(error) => Err(io::Error::from(error).into()),
            None => Ok(done),
        }
    }

    fn arm(&mut self) -> Option<PollFlags> {
        let events = if self.has_output() { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        (self.read_would_block
            && self.failure.is_none()
            && (self.write_would_block || !self.has_output()))
        .then_some(events)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
