//! Builds the NVMe command for a request, or for the next part of one.

use crate::Namespace;
use crate::transport::{Data, TransportQueue};
use bdev::{Io, Op};
use dma::Buffer;
use nvme_spec::dwords::ReadWrite;
use nvme_spec::{Command, opcode};
use zerocopy::IntoBytes;

/// The most blocks in one deallocation. Some drives take seconds for a longer range.
const MAX_DEALLOCATE_BLOCKS: u64 = 1 << 22;

#[inline]
fn block_command(
    opcode: u8,
    flags: u16,
    namespace: &Namespace,
    io: &Io,
    done: u64,
    len_bytes: u64,
) -> Command {
    let lba = (io.offset_bytes() - namespace.base_bytes + done) >> namespace.block_shift;
    let flags = flags | if io.durable() && opcode != opcode::READ { ReadWrite::FUA } else { 0 };
    Command::read_write(
        opcode,
        namespace.id,
        lba,
        (len_bytes >> namespace.block_shift) as u32,
        flags,
    )
}

/// The Read or Write command for `len_bytes` of a request, starting `done` bytes into it.
#[inline]
pub fn read_write_command(namespace: &Namespace, io: &Io, done: u64, len_bytes: u64) -> Command {
    let opcode = if io.op() == Op::Read { opcode::READ } else { opcode::WRITE };
    block_command(opcode, 0, namespace, io, done, len_bytes)
}

/// The rest of a request, of which `done` bytes have been sent.
pub struct Part<'a> {
    pub namespace: &'a Namespace,
    pub io: &'a Io,
    pub done: u64,
    pub max_bytes: u64,
}

impl Part<'_> {
    /// Sends one command, and returns how many bytes it covers. Returns `None` if another part must
    /// complete first.
    pub fn send(self, queue: &mut impl TransportQueue, id: u16, zeroes: &Buffer) -> Option<u64> {
        let Self { namespace, io, done, max_bytes } = self;
        let (left, shift) = (io.len_bytes() - done, namespace.block_shift);
        // SAFETY: nothing ever writes to the buffer.
        let zeroes = [unsafe { zeroes.as_segment() }.read_only()];
        let (segments, offset_bytes, len_bytes) = match io.op() {
            Op::Read | Op::Write => (io.data(), done, left.min(max_bytes)),
            Op::Flush => {
                queue.send_small(id, Command::new(opcode::FLUSH, namespace.id), &[]);
                return Some(left);
            }
            Op::Unmap => {
                let blocks = (left >> shift).min(MAX_DEALLOCATE_BLOCKS);
                let lba = (io.offset_bytes() - namespace.base_bytes + done) >> shift;
                let (command, range) = Command::deallocate(namespace.id, lba, blocks as u32);
                queue.send_small(id, command, range.as_bytes());
                return Some(blocks << shift);
            }
            op if namespace.has_write_zeroes => {
                // A drive that states no limit for Write Zeroes applies its transfer limit.
                let len_bytes = left.min(max_bytes);
                let flags = if op == Op::UnmapZeroes && namespace.zeroes_deallocate {
                    ReadWrite::DEALLOCATE
                } else {
                    0
                };
                queue.send_small(
                    id,
                    block_command(opcode::WRITE_ZEROES, flags, namespace, io, done, len_bytes),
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
        let command = |len_bytes| read_write_command(namespace, io, done, len_bytes as u64);
        // SAFETY: a request's buffers stay valid until it completes, and those of a read are
        // writable. The controller keeps the zeroes for as long as it has queues.
        let sent = unsafe { queue.send_part(id, data, command) };
        sent.map(|len_bytes| len_bytes as u64)
    }
}
