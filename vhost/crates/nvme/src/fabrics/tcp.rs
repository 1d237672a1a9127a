//! The TCP transport. Data passes through the link's own buffers, so a digest is always of the
//! bytes that travel, whatever a guest does to its memory meanwhile.

use super::admin::wait_for_any;
use super::link::{Broken, Dial, Link, MAX_PAYLOAD_BYTES, Payload};
use fabrics::tcp::{
    DIGEST_BYTES, Digests, Event, Fault, Framing, Greeting, Inbox, MAX_HEADER_BYTES, Pdu, Reader,
    Transfer, digest,
};
use fabrics::{Command, Completion, Sgl};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};
use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

/// Every target takes this much in the capsule of an admin or Fabrics command.
const ADMIN_CAPSULE_BYTES: usize = 8192;
const MIN_DATA_PDU_BYTES: u32 = 4096;
/// Of each direction's buffer. It bounds the work of one call too.
const BUFFER_BYTES: usize = 2 * MAX_PAYLOAD_BYTES + 4096;

/// What a command has to send next.
#[derive(Clone, Copy)]
enum Owed {
    Capsule(Command),
    /// The rest of what an R2T asked for.
    Data(Transfer),
}

#[derive(Clone, Copy)]
struct Slot {
    payload: Payload,
    /// How much of the payload has come, or has been asked for.
    moved_bytes: usize,
    /// While there is any, the identifier is in the list of senders, and the target has no turn.
    owed: Option<Owed>,
}

/// The commands that are out, and the target's PDUs about them.
struct Commands {
    slots: Box<[Option<Slot>]>,
    senders: VecDeque<u16>,
    /// The command whose data is coming, and whether that ends it.
    reading: (u16, bool),
    greeting: Option<Greeting>,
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
    input: Inbox,
    unread: Range<usize>,
    /// Whether the last read, or write, was refused for now.
    is_dry: bool,
    is_full: bool,
    failure: Option<Errno>,
}

fn wait(fd: BorrowedFd<'_>, events: PollFlags, deadline: Instant) -> Result<bool, Broken> {
    let left = deadline.checked_duration_since(Instant::now());
    let mut fds = [PollFd::from_borrowed_fd(fd, events)];
    wait_for_any(&mut fds, Some(left.ok_or_else(|| io::Error::from(Errno::TIMEDOUT))?));
    Ok(!fds[0].revents().is_empty())
}

fn open_socket(dial: &Dial) -> io::Result<OwnedFd> {
    let family = if dial.target.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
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
    // Otherwise the kernel would go on sending old writes after the close, or after our death.
    sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
    if let Some(source) = dial.source {
        rustix::net::bind(&socket, &SocketAddr::new(source, 0))?;
    }
    match rustix::net::connect(&socket, &dial.target) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error.into()),
    }
}

pub fn connect(dial: &Dial) -> Result<TcpLink, Broken> {
    let (deadline, socket) = (Instant::now() + dial.timeout, open_socket(dial)?);
    while !wait(socket.as_fd(), PollFlags::OUT, deadline)? {}
    sockopt::socket_error(&socket).and_then(|it| it).map_err(io::Error::from)?;
    let mut link = TcpLink {
        socket,
        commands: Commands {
            slots: vec![None; dial.entries.into()].into(),
            senders: VecDeque::with_capacity(dial.entries.into()),
            reading: (0, false),
            greeting: None,
        },
        framing: Framing::default(),
        in_capsule_bytes: if dial.queue_id == 0 {
            ADMIN_CAPSULE_BYTES
        } else {
            dial.in_capsule_bytes
        },
        max_data_pdu_bytes: 0,
        output: vec![0; BUFFER_BYTES].into(),
        unsent: 0..0,
        reader: Reader::of_target(),
        input: Inbox::new(BUFFER_BYTES),
        unread: 0..0,
        is_dry: false,
        is_full: false,
        failure: None,
    };
    let digests = Digests { header: dial.header_digest, data: dial.data_digest };
    let hello = Pdu::IcReq(Greeting { digests, ..Default::default() });
    link.unsent.end = link.framing.encode(&hello, 0, &mut link.output);
    let greeting = loop {
        link.receive()?;
        match (link.commands.greeting, link.arm()) {
            (Some(greeting), _) => break greeting,
            (None, Some(events)) => drop(wait(link.fd(), events, deadline)?),
            (None, None) => {}
        }
    };
    if greeting.digests != digests {
        return Err(Broken::Protocol("does not agree to the digests; change hdgst and ddgst"));
    }
    if greeting.limit < MIN_DATA_PDU_BYTES {
        return Err(Broken::Protocol("takes less than 4 KiB in a PDU"));
    }
    link.reader.digests = digests;
    link.framing = Framing { digests, alignment: greeting.alignment };
    link.max_data_pdu_bytes = greeting.limit & !3;
    Ok(link)
}

fn malformed(fault: Fault) -> Broken {
    Broken::Protocol(match fault {
        Fault::HeaderDigest => "sent a wrong header digest",
        Fault::DataDigest => "sent a wrong data digest",
        _ => "sent a malformed PDU",
    })
}

impl Commands {
    /// A command about which the target may speak.
    #[inline]
    fn slot(&mut self, id: u16) -> Result<&mut Slot, Broken> {
        match self.slots.get_mut(usize::from(id)) {
            Some(Some(slot)) if slot.owed.is_none() => Ok(slot),
            Some(Some(_)) => Err(Broken::Protocol("spoke of a command out of turn")),
            _ => Err(Broken::Protocol("spoke of a command that is not out")),
        }
    }

    /// The command of a transfer, if that is the next part of its data.
    #[inline]
    fn moving(&mut self, transfer: Transfer, is_read: bool) -> Result<&mut Slot, Broken> {
        let slot = self.slot(transfer.command_id)?;
        let fits = slot.payload.is_read() == is_read
            && transfer.offset as usize == slot.moved_bytes
            && (1..=slot.payload.len_bytes() - slot.moved_bytes).contains(&(transfer.len as usize));
        if fits { Ok(slot) } else { Err(Broken::Protocol("named data outside a command's buffer")) }
    }

    #[inline]
    fn end(&mut self, done: Completion) -> Result<Option<Completion>, Broken> {
        let slot = self.slot(done.id)?;
        if done.status.is_success() && slot.moved_bytes != slot.payload.len_bytes() {
            return Err(Broken::Protocol("completed a command with data missing"));
        }
        self.slots[usize::from(done.id)] = None;
        Ok(Some(done))
    }

    #[inline]
    fn take(&mut self, event: Event<'_>) -> Result<Option<Completion>, Broken> {
        match event {
            Event::Header(Pdu::Response(done), _) => return self.end(done),
            Event::Header(Pdu::C2hData { transfer, success, .. }, _) => {
                self.moving(transfer, true)?;
                self.reading = (transfer.command_id, success);
            }
            // The reader passes exactly the length of the transfer, and no other PDU meanwhile.
            Event::Data(bytes) => {
                let slot = self.slot(self.reading.0)?;
                slot.payload.copy_in(slot.moved_bytes, bytes);
                slot.moved_bytes += bytes.len();
            }
            Event::End if self.reading.1 => {
                return self.end(Completion { id: self.reading.0, ..Default::default() });
            }
            Event::End => {}
            Event::Header(Pdu::R2t(transfer), _) => {
                let slot = self.moving(transfer, false)?;
                slot.moved_bytes += transfer.len as usize;
                slot.owed = Some(Owed::Data(transfer));
                self.senders.push_back(transfer.command_id);
            }
            Event::Header(Pdu::IcResp(greeting), _) if self.greeting.is_none() => {
                self.greeting = Some(greeting);
            }
            Event::Header(Pdu::C2hTerm(_), _) => {
                return Err(Broken::Protocol("ended the connection for an error of protocol"));
            }
            Event::Header(..) => return Err(Broken::Protocol("sent a PDU out of turn")),
        }
        Ok(None)
    }
}

impl TcpLink {
    /// Writes PDUs to the buffer while they fit.
    fn stage(&mut self) {
        let Commands { slots, senders, .. } = &mut self.commands;
        while let Some(&id) = senders.front() {
            let slot = slots[usize::from(id)].as_mut().expect("a sender is out");
            let (pdu, at, len, rest) = match slot.owed.expect("a sender owes something") {
                Owed::Capsule(command) => (Pdu::Command(command), 0, slot.moved_bytes as u32, None),
                Owed::Data(asked) => {
                    let len = asked.len.min(self.max_data_pdu_bytes);
                    let rest =
                        Transfer { offset: asked.offset + len, len: asked.len - len, ..asked };
                    let pdu =
                        Pdu::H2cData { transfer: Transfer { len, ..asked }, last: rest.len == 0 };
                    (pdu, asked.offset, len, (rest.len > 0).then_some(Owed::Data(rest)))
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
            slot.owed = rest;
            if rest.is_none() {
                senders.pop_front();
            }
        }
    }

    fn has_output(&self) -> bool {
        !self.unsent.is_empty() || !self.commands.senders.is_empty()
    }

    /// The next completion among the bytes that have been read.
    #[inline]
    fn parse(&mut self) -> Result<Option<Completion>, Broken> {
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
    fn send(&mut self, id: u16, command: [u8; 64], payload: Payload) -> bool {
        let (command, len_bytes) = (Command(command), payload.len_bytes());
        let room =
            if command.fctype().is_some() { ADMIN_CAPSULE_BYTES } else { self.in_capsule_bytes };
        let (sgl, moved_bytes) = match !payload.is_read() && (1..=room).contains(&len_bytes) {
            true => (Sgl::InCapsule { offset: 0, len: len_bytes as u32 }, len_bytes),
            false => (Sgl::Transport { len: len_bytes as u32 }, 0),
        };
        let owed = Some(Owed::Capsule(command.with_sgl(sgl)));
        self.commands.slots[usize::from(id)] = Some(Slot { payload, moved_bytes, owed });
        self.commands.senders.push_back(id);
        true
    }

    fn ring(&mut self) {
        if !self.has_output() || self.failure.is_some() {
            return;
        }
        self.stage();
        let sent =
            rustix::net::send(&self.socket, &self.output[self.unsent.clone()], SendFlags::NOSIGNAL);
        self.is_full = sent == Err(Errno::AGAIN);
        match sent {
            Ok(count) if count == self.unsent.len() => self.unsent = 0..0,
            Ok(count) => self.unsent.start += count,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => self.failure = Some(error),
        }
    }

    fn receive(&mut self) -> Result<Option<[u8; 16]>, Broken> {
        let mut done = self.parse()?;
        if done.is_none() {
            let read = rustix::io::read(&self.socket, &mut self.input[..]);
            self.is_dry = read == Err(Errno::AGAIN);
            match read {
                Ok(0) => return Err(Broken::Closed),
                Ok(count) => self.unread = 0..count,
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(error) => return Err(io::Error::from(error).into()),
            }
            done = self.parse()?;
            self.ring();
        }
        match self.failure {
            Some(error) => Err(io::Error::from(error).into()),
            None => Ok(done.map(|it| it.encode())),
        }
    }

    fn arm(&mut self) -> Option<PollFlags> {
        let events = if self.has_output() { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        (self.is_dry && self.failure.is_none() && (self.is_full || !self.has_output()))
            .then_some(events)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
