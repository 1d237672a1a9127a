//! One I/O queue of the load generator. A thread's connections share their buffers, so that many
//! connections need little more of the CPU's cache than one.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;

use fabrics::tcp::{Event, Framing, MAX_HEADER_BYTES, Pdu, Reader, ReceiveBuffer};
use nvme_spec::{Command, Sgl, Status, opcode};
use reactor::Ticks;

use crate::pattern::{Direction, Geometry, Pattern, Random};
use crate::stats::{Errors, Stats};

const RECEIVE_BUFFER_BYTES: usize = 256 << 10;

/// What a thread's connections share.
pub struct WorkerState {
    nsid: u32,
    geometry: Geometry,
    payload: Vec<u8>,
    receive_buffer: ReceiveBuffer,
    headers: Vec<u8>,
    /// The offsets in `headers` at which each write's data is inserted.
    data_offsets: Vec<usize>,
    pub stats: Stats,
    pub errors: Errors,
}

impl WorkerState {
    pub fn new(nsid: u32, geometry: Geometry) -> Self {
        let mut random = Random(0);
        Self {
            nsid,
            geometry,
            payload: (0..geometry.chunk_bytes()).map(|_| random.next() as u8).collect(),
            receive_buffer: ReceiveBuffer::new(RECEIVE_BUFFER_BYTES),
            headers: Vec::new(),
            data_offsets: Vec::new(),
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
        let command = Command::read_write(opcode, self.nsid, lba, self.geometry.chunk_blocks, 0)
            .with_cid(id)
            .with_sgl(sgl);
        let mut header = [0; MAX_HEADER_BYTES];
        let header_bytes =
            Framing::default().encode(&Pdu::Command(command), data_bytes, &mut header);
        self.headers.extend_from_slice(&header[..header_bytes]);
        self.data_offsets.extend((data_bytes > 0).then_some(self.headers.len()));
    }
}

/// A command in flight.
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
    /// Indexed by command identifier.
    slots: Vec<Option<Slot>>,
    free: Vec<u16>,
    /// The read that is complete once the data now arriving has ended.
    ending: Option<u16>,
    /// The bytes that the socket had no room for.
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
            reader: Reader::from_target(),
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

    /// Sends any bytes that were left over. If there are none and `refills` is set, sends a new
    /// command for each free slot.
    pub fn send(&mut self, state: &mut WorkerState, refills: bool, now: Ticks) -> io::Result<()> {
        if self.has_unsent() {
            self.unsent.drain(..unless_blocked(self.socket.write(&self.unsent))?);
        }
        if self.has_unsent() || self.free.is_empty() || !refills {
            return Ok(());
        }
        state.headers.clear();
        for id in self.free.drain(..) {
            let request = self.pattern.next();
            let direction = request.direction;
            let missing_bytes =
                u32::from(direction == Direction::Read) * state.geometry.chunk_bytes();
            self.slots[usize::from(id)] = Some(Slot { started: now, direction, missing_bytes });
            state.add(id, direction, request.lba);
        }
        let (mut parts, mut start) = (Vec::with_capacity(2 * state.data_offsets.len() + 1), 0);
        for end in state.data_offsets.drain(..) {
            parts.extend([&state.headers[start..end], &state.payload].map(IoSlice::new));
            start = end;
        }
        parts.push(IoSlice::new(&state.headers[start..]));
        let (taken, mut rest) =
            (unless_blocked(self.socket.write_vectored(&parts))?, &mut parts[..]);
        IoSlice::advance_slices(&mut rest, taken);
        rest.iter().for_each(|part| self.unsent.extend_from_slice(part));
        Ok(())
    }

    /// Receives once, and counts the commands that have completed.
    pub fn receive(&mut self, state: &mut WorkerState) -> io::Result<()> {
        let WorkerState { receive_buffer, stats, errors, .. } = state;
        let count = match self.socket.read(receive_buffer) {
            Ok(0) => return Err(io::Error::other("the target closed a connection")),
            other => unless_blocked(other)?,
        };
        let (mut input, now) = (&receive_buffer[..count], crate::clock::now_ticks());
        let broken = || io::Error::other("the target's answer fits no command that is out");
        while let Some(event) = self.reader.next(&mut input).map_err(io::Error::other)? {
            let (id, status) = match event {
                Event::Header(Pdu::Response(done), _) => (done.cid.get(), done.status()),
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
