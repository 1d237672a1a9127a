//! Requests that are sent one at a time before the load: for a SCSI disk's size, and for the
//! signature of data that the load would destroy. They use slot 0 and a buffer of their own.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::time::{Duration, Instant};

use lvol_bdev::signature;

use super::chain::Operation;
use super::device::Device;
use super::error::Fault;
use super::memory::Shared;
use super::protocol::{Capacity, Protocol};
use super::queue::Queue;
use super::ring::Publication;
use super::scsi;
use crate::pattern::{Direction, Geometry, Request};

/// The size of [`Device::probe_buffer`]. Every target takes a segment of this size.
pub const BUFFER_BYTES: usize = 128 << 10;

const SLOT: usize = 0;
const MAX_UNIT_ATTENTIONS: usize = 8;
const POLL_INTERVAL: Duration = Duration::from_micros(200);

pub fn scsi_capacity(
    queue: &mut Queue,
    buffer: &Shared<AtomicU64>,
    target: u8,
    timeout: Duration,
) -> Result<Capacity, Fault> {
    let encode = |control: &[AtomicU64]| scsi::encode(control, target, scsi::READ_CAPACITY_16);
    let protocol = Protocol::Scsi { target };
    let problem = match execute(queue, protocol, buffer, scsi::CAPACITY_BYTES, timeout, encode)? {
        Answer::Good => return Ok(scsi::parse_capacity(buffer)),
        Answer::Failed(status) => status,
        Answer::Missing => "no answer within --timeout; if it is a blk socket, use --blk".into(),
    };
    Err(Fault::Message { message: "READ CAPACITY (16)".into(), problem })
}

/// Refuses a disk that holds known data, or that cannot be read to find out.
pub fn check_holds_no_data(
    device: &Device,
    queue: &mut Queue,
    timeout: Duration,
) -> Result<(), Fault> {
    let read_window = |offset_bytes: u64, len: usize| {
        let mut window = Vec::with_capacity(len);
        while window.len() < len {
            let (at, bytes) = (offset_bytes + window.len() as u64, len - window.len());
            window.extend(read(device, queue, at, bytes.min(BUFFER_BYTES), timeout)?);
        }
        Ok::<_, Fault>(window)
    };
    match signature::find_with(device.size_bytes, read_window)? {
        Some(found) => Err(Fault::HoldsData(found)),
        None => Ok(()),
    }
}

fn read(
    device: &Device,
    queue: &mut Queue,
    offset_bytes: u64,
    len: usize,
    timeout: Duration,
) -> Result<Vec<u8>, Fault> {
    let (protocol, block_bytes) = (device.address.protocol, device.geometry.block_bytes);
    let geometry = Geometry { chunk_blocks: len as u32 / block_bytes, ..device.geometry };
    let request =
        Request { direction: Direction::Read, lba: offset_bytes / u64::from(block_bytes) };
    let buffer = &device.probe_buffer;
    let encode = |control: &[AtomicU64]| protocol.encode(control, request, &geometry);
    match execute(queue, protocol, buffer, len as u32, timeout, encode)? {
        Answer::Good => {
            Ok(buffer[..len / 8].iter().flat_map(|word| word.load(Relaxed).to_le_bytes()).collect())
        }
        Answer::Failed(status) => Err(Fault::Unchecked(format!("{request} failed: {status}"))),
        Answer::Missing => Err(Fault::Unchecked("no answer within --timeout".into())),
    }
}

enum Answer {
    Good,
    Failed(String),
    Missing,
}

/// Sends a command that reads into `buffer`, and waits. One that meets a unit attention is repeated.
fn execute(
    queue: &mut Queue,
    protocol: Protocol,
    buffer: &Shared<AtomicU64>,
    bytes: u32,
    timeout: Duration,
    encode: impl Fn(&[AtomicU64]),
) -> Result<Answer, Fault> {
    let deadline = Instant::now() + timeout;
    let chain = queue.chain(SLOT, Operation::Read, &[(buffer.guest_address(0), bytes)]);
    for _ in 0..MAX_UNIT_ATTENTIONS {
        encode(queue.control(SLOT));
        queue.ring.submit([(SLOT as u16, &chain[..])].into_iter(), Publication::OneByOne);
        fence(SeqCst);
        queue.kick_if_asked()?;
        while !queue.ring.has_used() {
            if Instant::now() > deadline {
                return Ok(Answer::Missing);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        queue.take_used(&mut Vec::new())?;
        if protocol.succeeded(queue.control(SLOT)) {
            return Ok(Answer::Good);
        }
        if protocol == Protocol::Blk || !scsi::is_unit_attention(queue.control(SLOT)) {
            break;
        }
    }
    Ok(Answer::Failed(protocol.describe_failure(queue.control(SLOT))))
}
