//! One I/O queue. The buffers are its thread's, so that many connections need little more cache
//! than one.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;

use fabrics::tcp::{Event, Framing, Inbox, MAX_HEADER_BYTES, Pdu, Reader};
use fabrics::{Command, Sgl, Status, opcode};
use reactor::Ticks;

use crate::pattern::{Direction, Geometry, Pattern, Random};
use crate::stats::{Errors, Stats};

const INBOX_BYTES: usize = 256 << 10;

/// What a thread's connections share.
pub struct Desk {
    nsid: u32,
    geometry: Geometry,
    payload: Vec<u8>,
    inbox: Inbox,
    headers: Vec<u8>,
    /// Where in the headers each write's data goes.
    cuts: Vec<usize>,
    pub stats: Stats,
    pub errors: Errors,
}

impl Desk {
    pub fn new(nsid: u32, geometry: Geometry) -> Self {
        let mut random = Random(0);
        Self {
            nsid,
            geometry,
            payload: (0..geometry.chunk_bytes()).map(|_| random.next() as u8).collect(),
            inbox: Inbox::new(INBOX_BYTES),
            headers: Vec::new(),
            cuts: Vec::new(),
            stats: Stats::new(),
            errors: Errors::default(),
        }
    }

    fn add(&mut self, id: u16, direction: Direction, lba: u64) {
        let len = self.geometry.chunk_bytes();
        let (opcode, sgl, data_bytes) = match direction {
            Direction::Read => (opcode::READ, Sgl::Transport { len }, 0),
            Direction::Write => (opcode::WRITE, Sgl::InCapsule { offset: 0, len }, len),
        };
        let command = Command::new(opcode, self.nsid).with_id(id).with_sgl(sgl);
        let command = command.with_word(10, lba as u32).with_word(11, (lba >> 32) as u32);
        let command = command.with_word(12, self.geometry.chunk_blocks - 1);
        let mut header = [0; MAX_HEADER_BYTES];
        let header_bytes =
            Framing::default().encode(&Pdu::Command(command), data_bytes, &mut header);
        self.headers.extend_from_slice(&header[..header_bytes]);
        self.cuts.extend((data_bytes > 0).then_some(self.headers.len()));
    }
}

/// A command that is out.
#[derive(Clone, Copy)]
struct Slot {
    started: Ticks,
    direction: Direction,
    missing_bytes: u32,
}

pub struct Connection {
    pub socket: TcpStream,
    /// When it last completed a command.
    pub progress: Ticks,
    pattern: Pattern,
    reader: Reader,
    /// By command id.
    slots: Vec<Option<Slot>>,
    free: Vec<u16>,
    /// The read that the data now arriving completes.
    ending: Option<u16>,
    /// What the socket had no room for.
    unsent: Vec<u8>,
}

fn unless_blocked(result: io::Result<usize>) -> io::Result<usize> {
    result.or_else(|cause| if cause.kind() == ErrorKind::WouldBlock { Ok(0) } else { Err(cause) })
}

impl Connection {
    pub fn new(socket: TcpStream, pattern: Pattern, depth: u16) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            progress: 0,
            pattern,
            reader: Reader::of_target(),
            slots: vec![None; depth.into()],
            free: (0..depth).collect(),
            ending: None,
            unsent: Vec::new(),
        })
    }

    pub fn is_idle(&self) -> bool {
        self.free.len() == self.slots.len()
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Sends what was left over, or else with `refills` a command for each free slot.
    pub fn send(&mut self, desk: &mut Desk, refills: bool, now: Ticks) -> io::Result<()> {
        if self.has_unsent() {
            self.unsent.drain(..unless_blocked(self.socket.write(&self.unsent))?);
        }
        if self.has_unsent() || self.free.is_empty() || !refills {
            return Ok(());
        }
        desk.headers.clear();
        for id in self.free.drain(..) {
            let request = self.pattern.next();
            let direction = request.direction;
            let missing_bytes =
                u32::from(direction == Direction::Read) * desk.geometry.chunk_bytes();
            self.slots[usize::from(id)] = Some(Slot { started: now, direction, missing_bytes });
            desk.add(id, direction, request.lba);
        }
        let (mut parts, mut start) = (Vec::with_capacity(2 * desk.cuts.len() + 1), 0);
        for end in desk.cuts.drain(..) {
            parts.extend([&desk.headers[start..end], &desk.payload].map(IoSlice::new));
            start = end;
        }
        parts.push(IoSlice::new(&desk.headers[start..]));
        let (taken, mut rest) =
            (unless_blocked(self.socket.write_vectored(&parts))?, &mut parts[..]);
        IoSlice::advance_slices(&mut rest, taken);
        rest.iter().for_each(|part| self.unsent.extend_from_slice(part));
        Ok(())
    }

    /// Receives once, and counts the commands that have completed.
    pub fn receive(&mut self, desk: &mut Desk) -> io::Result<()> {
        let Desk { inbox, stats, errors, .. } = desk;
        let count = match self.socket.read(inbox) {
            Ok(0) => return Err(io::Error::other("the target closed a connection")),
            other => unless_blocked(other)?,
        };
        let (mut input, now) = (&inbox[..count], crate::clock::now_ticks());
        let broken = || io::Error::other("the target's answer fits no command that is out");
        while let Some(event) = self.reader.next(&mut input).map_err(io::Error::other)? {
            let (id, status) = match event {
                Event::Header(Pdu::Response(done), _) => (done.id, done.status),
                Event::Header(Pdu::C2hData { transfer, success, .. }, len) => {
                    let slot = self.slots.get_mut(usize::from(transfer.command_id));
                    let slot = slot.and_then(Option::as_mut).ok_or_else(broken)?;
                    slot.missing_bytes = slot.missing_bytes.checked_sub(len).ok_or_else(broken)?;
                    self.ending = success.then_some(transfer.command_id);
                    continue;
                }
                Event::Header(..) => return Err(broken()),
                Event::Data(_) => continue,
                Event::End => match self.ending.take() {
                    Some(id) => (id, Status::SUCCESS),
                    None => continue,
                },
            };
            let slot = self.slots.get_mut(usize::from(id)).and_then(Option::take);
            let Slot { started, direction, missing_bytes } = slot.ok_or_else(broken)?;
            if !status.is_success() {
                errors.record(|| format!("a command failed with status {:#05x}", status.code()));
            } else if missing_bytes > 0 {
                errors.record(|| format!("a read completed without {missing_bytes} of its bytes"));
            }
            stats.record(now.saturating_sub(started), 1);
            stats.writes += u64::from(direction == Direction::Write);
            self.free.push(id);
            self.progress = now;
        }
        Ok(())
    }
}
