//! virtio-scsi's requests (virtio 1.2, section 5.6.6) and the few SCSI commands that a load needs.
//! As in Linux's driver, the response starts 59 bytes after the header, and so is not aligned.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use virtio_bindings::virtio_scsi::{VIRTIO_SCSI_S_BAD_TARGET, VIRTIO_SCSI_S_OK};

use super::protocol::{Capacity, Framing};
use crate::pattern::{Direction, Geometry, Request};

/// The control queue and the event queue come before the request queues.
pub const SERVICE_QUEUES: usize = 2;

pub const FRAMING: Framing = Framing {
    stride_words: 104,
    first_word: 73,
    control_words: 21,
    header_bytes: 51,
    response_offset_bytes: 59,
    response_bytes: 108,
    response_precedes_read_data: true,
};

/// The result is the response's residual (4 bytes), status qualifier (2), status (1) and response
/// code (1). It starts in the last byte of this word, and the sense data follows it.
const RESULT_WORD: usize = 7;
const QUALIFIER_BITS: u64 = 0xffff << 32;
const RESULT_UNWRITTEN: u64 = u64::MAX;
const SENSE_OFFSET_BYTES: usize = 71;

const READ_10: u128 = 0x28;
const WRITE_10: u128 = 0x2a;
const READ_16: u128 = 0x88;
const WRITE_16: u128 = 0x8a;
const GOOD: u8 = 0;
const CHECK_CONDITION: u8 = 2;
const UNIT_ATTENTION: u8 = 6;

/// A command descriptor block padded to 16 bytes, with the opcode in the highest.
#[derive(Clone, Copy)]
pub struct Cdb(u128);

pub const SYNCHRONIZE_CACHE_10: Cdb = Cdb(0x35 << 120);
pub const CAPACITY_BYTES: u32 = 32;
pub const READ_CAPACITY_16: Cdb = Cdb(0x9e10 << 112 | (CAPACITY_BYTES as u128) << 16);

/// Like Linux, uses the 10-byte command where the request fits it.
#[inline]
pub fn cdb(request: Request, geometry: &Geometry) -> Cdb {
    let (lba, blocks) = (u128::from(request.lba), u128::from(geometry.chunk_blocks));
    let (short, long) = match request.direction {
        Direction::Read => (READ_10, READ_16),
        Direction::Write => (WRITE_10, WRITE_16),
    };
    if lba <= u32::MAX.into() && blocks <= u16::MAX.into() {
        Cdb(short << 120 | lba << 80 | blocks << 56)
    } else {
        Cdb(long << 120 | lba << 48 | blocks << 16)
    }
}

#[inline]
pub fn encode(control: &[AtomicU64], target: u8, cdb: Cdb) {
    let control: &[AtomicU64; FRAMING.control_words] = control.try_into().expect("a whole block");
    // Linux clears the whole block for each command. These stores take each of its cache lines.
    [12, 20].into_iter().for_each(|word| control[word].store(0, Relaxed));
    set_result(control, RESULT_UNWRITTEN);
    // LUN 0 of the target, in flat addressing.
    control[0].store(u64::from_le_bytes([1, target, 0x40, 0, 0, 0, 0, 0]), Relaxed);
    // The tag must be unique among commands in flight, as this address is.
    control[1].store(control.as_ptr().addr() as u64, Relaxed);
    // The CDB starts at byte 19, after a zero task attribute, priority and CRN.
    let bytes = cdb.0.swap_bytes();
    control[2].store((bytes << 24) as u64, Relaxed);
    control[3].store((bytes >> 40) as u64, Relaxed);
    control[4].store((bytes >> 104) as u64, Relaxed);
}

#[inline]
fn set_result(control: &[AtomicU64], result: u64) {
    control[RESULT_WORD].store(result << 56, Relaxed);
    control[RESULT_WORD + 1].store(result >> 8, Relaxed);
}

#[inline]
fn result(control: &[AtomicU64]) -> u64 {
    control[RESULT_WORD].load(Relaxed) >> 56 | control[RESULT_WORD + 1].load(Relaxed) << 8
}

#[inline]
pub fn succeeded(control: &[AtomicU64]) -> bool {
    result(control) & !QUALIFIER_BITS == 0
}

/// Whether the command was turned away only to report a reset or a change, and can be repeated.
pub fn is_unit_attention(control: &[AtomicU64]) -> bool {
    let [.., status, _] = result(control).to_le_bytes();
    status == CHECK_CONDITION && sense(control)[0] == UNIT_ATTENTION
}

pub fn describe_failure(control: &[AtomicU64]) -> String {
    let result = result(control);
    let [.., status, response] = result.to_le_bytes();
    match (u32::from(response), status) {
        (0xff, _) => "the target wrote no response; is this a scsi socket?".into(),
        (VIRTIO_SCSI_S_BAD_TARGET, _) => "the controller has no such target".into(),
        (VIRTIO_SCSI_S_OK, GOOD) => format!("{} bytes were not transferred", result as u32),
        (VIRTIO_SCSI_S_OK, CHECK_CONDITION) => {
            let [key, asc, ascq] = sense(control);
            format!("sense key {key:#x}, ASC {asc:#04x}, ASCQ {ascq:#04x}")
        }
        (VIRTIO_SCSI_S_OK, _) => format!("SCSI status {status:#04x}"),
        _ => format!("virtio-scsi response {response}"),
    }
}

/// The sense key, ASC and ASCQ, from descriptor or fixed format (SPC-4, section 4.5).
fn sense(control: &[AtomicU64]) -> [u8; 3] {
    let bytes = bytes(control);
    let sense = &bytes[SENSE_OFFSET_BYTES..];
    match sense[0] & 0x7f {
        0x72 | 0x73 => [sense[1] & 0xf, sense[2], sense[3]],
        _ => [sense[2] & 0xf, sense[12], sense[13]],
    }
}

fn bytes(control: &[AtomicU64]) -> Vec<u8> {
    control.iter().flat_map(|word| word.load(Relaxed).to_le_bytes()).collect()
}

/// Reads the answer to [`READ_CAPACITY_16`].
pub fn parse_capacity(data: &[AtomicU64]) -> Capacity {
    let [last_lba, rest] = [0, 1].map(|word| data[word].load(Relaxed).swap_bytes());
    Capacity { block_bytes: (rest >> 32) as u32, blocks: last_lba.saturating_add(1) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GEOMETRY: Geometry = Geometry { block_bytes: 512, chunk_blocks: 8, chunks: 1 << 40 };

    fn encoded(direction: Direction, lba: u64) -> [AtomicU64; FRAMING.control_words] {
        let control = std::array::from_fn(|_| AtomicU64::new(0));
        encode(&control, 3, cdb(Request { direction, lba }, &GEOMETRY));
        control
    }

    #[test]
    fn low_blocks_use_the_ten_byte_command() {
        let header = bytes(&encoded(Direction::Read, 0x0102_0304));
        assert_eq!(header[..4], [1, 3, 0x40, 0]);
        assert_eq!(header[19..29], [0x28, 0, 1, 2, 3, 4, 0, 0, 8, 0]);
    }

    #[test]
    fn blocks_past_32_bits_use_the_sixteen_byte_command() {
        let header = bytes(&encoded(Direction::Write, 0x01_0203_0405));
        assert_eq!(header[19..35], [0x8a, 0, 0, 0, 0, 1, 2, 3, 4, 5, 0, 0, 0, 8, 0, 0]);
    }

    #[test]
    fn unanswered_and_short_commands_are_failures() {
        let control = encoded(Direction::Read, 0);
        assert!(!succeeded(&control));
        set_result(&control, 512);
        assert!(!succeeded(&control));
        assert_eq!(describe_failure(&control), "512 bytes were not transferred");
    }
}
