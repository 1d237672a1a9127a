//! virtio-scsi's request queues (virtio 1.2, 5.6.6.1): the transport around the `scsi` crate.

use super::worker::{Protocol, Request};
use crate::{Disk, MAX_TARGETS};
use bdev::{Command, Op, Status};
use dma::{Scatter, Segment};
use scsi::{Action, Range, Reply, Sense};
use std::sync::Arc;
use virtio_bindings::virtio_scsi::*;
use virtqueue::{Chain, Error};

pub const FEATURES: u64 = 1 << VIRTIO_SCSI_F_HOTPLUG;

// QEMU allows only the default CDB and sense sizes on a vhost device.
const REQUEST_BYTES: usize = size_of::<virtio_scsi_cmd_req>();
const CDB_OFFSET: usize = std::mem::offset_of!(virtio_scsi_cmd_req, cdb);
const RESPONSE_BYTES: usize = size_of::<virtio_scsi_cmd_resp>();
const SENSE_OFFSET: usize = std::mem::offset_of!(virtio_scsi_cmd_resp, sense);
const CHECK_CONDITION: u8 = 0x02;

/// The target and LUN that a request's address names, if it is well formed.
#[inline]
pub fn target(address: [u8; 8]) -> Option<(usize, u16)> {
    let lun = u16::from_be_bytes([address[2], address[3]]) & 0x3fff;
    (address[0] == 1).then_some((address[1].into(), lun))
}

struct DataOut<'a>(&'a [Segment]);

impl scsi::DataOut for DataOut<'_> {
    fn copy_to(&self, offset: usize, to: &mut [u8]) -> usize {
        dma::copy_out(self.0, offset, to)
    }
}

#[derive(Default)]
pub struct Pending {
    /// Where the response goes, or its start if the driver cut it in pieces.
    response: Segment,
    /// All of its pieces, for such a driver. No known one does it, so this may allocate, once.
    pieces: Vec<Segment>,
    /// The size of the data buffer.
    buffer_bytes: u32,
    /// How much of it a success moves, and how much of that is towards the guest.
    moved_bytes: u32,
    read_bytes: u32,
}

impl Pending {
    #[inline]
    fn take_response(&mut self, writable: &mut Scatter<'_>) -> Result<(), Error> {
        let too_short = Error::TooShort("response");
        self.response = writable.pop_front(RESPONSE_BYTES).ok_or(too_short)?;
        let mut missing = RESPONSE_BYTES - self.response.len();
        if missing > 0 {
            self.pieces.clear();
            self.pieces.push(self.response);
        }
        while missing > 0 {
            let piece = writable.pop_front(missing).ok_or(too_short)?;
            self.pieces.push(piece);
            missing -= piece.len();
        }
        Ok(())
    }

    #[inline]
    fn write(&self, offset: usize, bytes: &[u8]) {
        if self.response.len() == RESPONSE_BYTES {
            self.response.split_at(offset).1.write(bytes);
        } else {
            dma::copy_in(&self.pieces, offset, bytes);
        }
    }

    #[inline]
    fn respond(&self, response: u32, status: u8, sense_bytes: usize, moved_bytes: u32) -> u32 {
        let mut header = [0; SENSE_OFFSET];
        header[..4].copy_from_slice(&(sense_bytes as u32).to_le_bytes());
        header[4..8].copy_from_slice(&(self.buffer_bytes - moved_bytes).to_le_bytes());
        (header[10], header[11]) = (status, response as u8);
        self.write(0, &header);
        RESPONSE_BYTES as u32
    }

    #[inline]
    fn succeed(&self) -> u32 {
        self.respond(VIRTIO_SCSI_S_OK, 0, 0, self.moved_bytes) + self.read_bytes
    }

    #[cold]
    fn check_condition(&self, sense: Sense) -> u32 {
        let sense = sense.fixed();
        self.write(SENSE_OFFSET, &sense);
        self.respond(VIRTIO_SCSI_S_OK, CHECK_CONDITION, sense.len(), 0)
    }

    /// Ends a command that did not reach a logical unit.
    #[cold]
    fn reject<'a>(&self, response: u32) -> Request<'a> {
        Request::Answered(self.respond(response, 0, 0, 0))
    }
}

pub struct Scsi {
    /// By target number: the disk's place in the worker's list, and its logical unit.
    targets: [Option<(usize, scsi::Disk)>; MAX_TARGETS],
    reply: Reply,
}

impl Scsi {
    pub fn new(disks: &[Option<Arc<Disk>>; MAX_TARGETS]) -> Self {
        let mut places = 0..;
        let targets = disks.each_ref().map(|disk| {
            let disk = disk.as_ref()?;
            let unit = scsi::Disk {
                block_bytes: disk.bdev().block_bytes(),
                size_blocks: disk.bdev().size_blocks(),
                read_only: disk.read_only(),
                serial: disk.serial(),
                id: disk.bdev().uuid().into_bytes(),
            };
            Some((places.next()?, unit))
        });
        Self { targets, reply: Reply::default() }
    }
}

impl Protocol for Scsi {
    type Pending = Pending;

    #[inline]
    fn start<'a>(&mut self, chain: Chain<'a>, pending: &mut Pending) -> Result<Request<'a>, Error> {
        let Chain { mut readable, mut writable, .. } = chain;
        let request: [u8; REQUEST_BYTES] = readable.take().ok_or(Error::TooShort("command"))?;
        pending.take_response(&mut writable)?;
        let buffer_bytes = readable.len() + writable.len();
        pending.buffer_bytes = buffer_bytes as u32;
        let both_ways = !readable.is_empty() && !writable.is_empty();
        if both_ways || buffer_bytes > u32::MAX as usize - RESPONSE_BYTES {
            return Ok(pending.reject(VIRTIO_SCSI_S_FAILURE));
        }
        let address = target(*request.first_chunk().expect("a request starts with its address"));
        let found =
            address.and_then(|(number, lun)| Some((self.targets.get(number)?.as_ref()?, lun)));
        let Some((&(disk, ref unit), lun)) = found else {
            return Ok(pending.reject(VIRTIO_SCSI_S_BAD_TARGET));
        };

        let cdb = request[CDB_OFFSET..].first_chunk().expect("a request ends with its CDB");
        let action = match lun {
            0 => unit.execute(cdb, &DataOut(readable.segments()), &mut self.reply),
            _ => scsi::execute_absent(cdb, &mut self.reply),
        };
        let block_bytes = u64::from(unit.block_bytes);
        let on = |op, Range { lba, blocks }| {
            Command::new(op, lba * block_bytes, u64::from(blocks) * block_bytes)
        };
        (pending.moved_bytes, pending.read_bytes) = (readable.len() as u32, 0);
        let (command, mut data) = match action {
            Ok(Action::Read(range)) => (on(Op::Read, range), writable),
            Ok(Action::Write { range, fua }) => {
                (Command { durable: fua, ..on(Op::Write, range) }, readable)
            }
            Ok(Action::Flush) => (Command::FLUSH, Scatter::default()),
            Ok(Action::Unmap(range)) => (on(Op::Unmap, range), Scatter::default()),
            Ok(Action::WriteZeroes { range, unmap }) => {
                let op = if unmap { Op::UnmapZeroes } else { Op::WriteZeroes };
                (on(op, range), Scatter::default())
            }
            Ok(Action::Done) if self.reply.bytes().len() > writable.len() => {
                return Ok(pending.reject(VIRTIO_SCSI_S_OVERRUN));
            }
            Ok(Action::Done) => {
                pending.read_bytes =
                    dma::copy_in(writable.segments(), 0, self.reply.bytes()) as u32;
                pending.moved_bytes += pending.read_bytes;
                return Ok(Request::Answered(pending.succeed()));
            }
            Err(sense) => return Ok(Request::Answered(pending.check_condition(sense))),
        };
        if let Op::Read | Op::Write = command.op {
            if command.len_bytes > data.len() as u64 {
                return Ok(pending.reject(VIRTIO_SCSI_S_OVERRUN));
            }
            data.truncate(command.len_bytes as usize);
            pending.moved_bytes = command.len_bytes as u32;
            pending.read_bytes = if command.op == Op::Read { pending.moved_bytes } else { 0 };
        }
        Ok(Request::Submit { disk, command, data })
    }

    #[inline]
    fn finish(pending: &Pending, op: Op, status: Status) -> u32 {
        pending.check_condition(match status {
            Status::Ok => return pending.succeed(),
            Status::OutOfRange => Sense::LBA_OUT_OF_RANGE,
            Status::ReadOnly => Sense::WRITE_PROTECTED,
            Status::NoSpace => Sense::NO_SPACE,
            Status::Failed if op == Op::Read => Sense::READ_ERROR,
            Status::Failed => Sense::WRITE_ERROR,
        })
    }
}
