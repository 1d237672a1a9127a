//! Turns a request, or the next part of one, into a command.

use crate::Namespace;
use crate::command::{Command, DEALLOCATE, FUA, opcode};
use crate::transport::{Data, Wire};
use bdev::{Io, Op};
use dma::Buffer;

/// The most blocks in one deallocation. Some drives take seconds over a longer range.
const MAX_DEALLOCATE_BLOCKS: u64 = 1 << 22;

#[inline]
fn on_blocks(
    opcode: u8,
    flags: u32,
    namespace: &Namespace,
    io: &Io,
    done: u64,
    len_bytes: u64,
) -> Command {
    let lba = (io.offset_bytes() - namespace.base_bytes + done) >> namespace.block_shift;
    let flags = flags | if io.durable() && opcode != opcode::READ { FUA } else { 0 };
    Command::on_blocks(
        opcode,
        namespace.id,
        lba,
        (len_bytes >> namespace.block_shift) as u32,
        flags,
    )
}

/// The read or write of `len_bytes`, from `done` bytes into a request.
#[inline]
pub fn transfer(namespace: &Namespace, io: &Io, done: u64, len_bytes: u64) -> Command {
    let opcode = if io.op() == Op::Read { opcode::READ } else { opcode::WRITE };
    on_blocks(opcode, 0, namespace, io, done, len_bytes)
}

/// What is left of a request after `done` bytes.
pub struct Part<'a> {
    pub namespace: &'a Namespace,
    pub io: &'a Io,
    pub done: u64,
    pub max_bytes: u64,
}

impl Part<'_> {
    /// Sends one command, and returns how many bytes it covers. `None` means not yet.
    pub fn send(self, wire: &mut impl Wire, id: u16, zeroes: &Buffer) -> Option<u64> {
        let Self { namespace, io, done, max_bytes } = self;
        let (left, shift) = (io.len_bytes() - done, namespace.block_shift);
        // SAFETY: the controller keeps the buffer for as long as it has queues, and it is only read.
        let zeroes = [unsafe { zeroes.segment() }];
        let (segments, offset_bytes, len_bytes) = match io.op() {
            Op::Read | Op::Write => (io.segments(), done, left.min(max_bytes)),
            Op::Flush => {
                wire.send_small(id, Command::new(opcode::FLUSH, namespace.id, 0, 0), &[]);
                return Some(left);
            }
            Op::Unmap => {
                let blocks = (left >> shift).min(MAX_DEALLOCATE_BLOCKS);
                let lba = (io.offset_bytes() - namespace.base_bytes + done) >> shift;
                let (command, range) = Command::deallocate(namespace.id, lba, blocks as u32);
                wire.send_small(id, command, &range);
                return Some(blocks << shift);
            }
            op if namespace.has_write_zeroes => {
                // A drive that states no limit for this command has that of a transfer.
                let len_bytes = left.min(max_bytes);
                let flags = if op == Op::UnmapZeroes && namespace.zeroes_deallocate {
                    DEALLOCATE
                } else {
                    0
                };
                wire.send_small(
                    id,
                    on_blocks(opcode::WRITE_ZEROES, flags, namespace, io, done, len_bytes),
                    &[],
                );
                return Some(len_bytes);
            }
            Op::WriteZeroes | Op::UnmapZeroes => {
                (&zeroes[..], 0, left.min(max_bytes).min(zeroes[0].len() as u64))
            }
        };
        let data = Data {
            segments,
            offset_bytes: offset_bytes as usize,
            len_bytes: len_bytes as usize,
            block_bytes: 1 << shift,
            is_read: io.op() == Op::Read,
        };
        let sent =
            wire.send_part(id, data, |len_bytes| transfer(namespace, io, done, len_bytes as u64));
        sent.map(|len_bytes| len_bytes as u64)
    }
}
