//! Walks a split or packed ring whose memory, in-flight region and dirty log the input writes at
//! any time.
//!
//! Each segment must lie in guest memory, and each one that may be written must be logged.

#![no_main]

use dma::{Mapping, SegmentMut};
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use std::sync::{Arc, LazyLock};
use virtqueue::{
    Error, Format, GuestAddr, GuestMemory, Inflight, Layout, MAX_CHAIN, Region, Ring, RingConfig,
    UserAddr,
};

const REGION_BYTES: u64 = 8192;
/// Two that touch, one after a hole, and one at the top of the address space.
const STARTS: [u64; 4] = [0, REGION_BYTES, 4 * REGION_BYTES, u64::MAX - REGION_BYTES];
const MAX_SIZE: u16 = 64;
const TABLE: u64 = 0;
const AVAIL: u64 = 2048;
const USED: u64 = 2560;

/// The regions, then the in-flight region and the log.
static MAPPINGS: LazyLock<[Arc<Mapping>; 6]> = LazyLock::new(|| {
    std::array::from_fn(|_| Arc::new(Mapping::anonymous(REGION_BYTES as usize).unwrap()))
});
const INFLIGHT: usize = 4;
const LOG: usize = 5;

fn whole(index: usize) -> SegmentMut<'static> {
    MAPPINGS[index].as_segment()
}

fn write(index: usize, offset: u64, bytes: &[u8]) {
    dma::copy_in(&[whole(index)], offset as usize, bytes);
}

/// Mostly within a region, or just outside it.
fn address(input: &mut Unstructured<'_>) -> Result<u64> {
    match input.int_in_range(0..=7)? {
        index @ 0..4 => Ok(STARTS[index].wrapping_add(input.int_in_range(0..=REGION_BYTES + 16)?)),
        4..7 => Ok(TABLE + 16 * input.int_in_range(0..=127)?),
        _ => input.arbitrary(),
    }
}

fn start(input: &mut Unstructured<'_>, format: Format, size: u16) -> Result<(Ring, bool)> {
    let region = |(&start, mapping): (&u64, &Arc<Mapping>)| Region {
        guest: GuestAddr(start),
        user: UserAddr(start),
        mapping: mapping.clone(),
    };
    let memory = GuestMemory::new(STARTS.iter().zip(&*MAPPINGS).map(region).collect()).unwrap();
    let mut place = |usual| Ok(UserAddr(if input.ratio(7, 8)? { usual } else { address(input)? }));
    let layout = Layout { descriptors: place(TABLE)?, avail: place(AVAIL)?, used: place(USED)? };
    let new = if format == Format::Packed { 1 << 15 } else { 0 };
    let base = if input.ratio(3, 4)? { new } else { input.arbitrary()? };
    let config = RingConfig { format, layout, size, base, event_idx: input.arbitrary()? };
    let tracks: bool = input.arbitrary()?;
    let inflight = tracks.then(|| Inflight::new(&MAPPINGS[INFLIGHT], format, 0, MAX_SIZE).unwrap());
    let ring = Ring::new(Arc::new(memory), config, inflight);
    let mut ring = ring.or(Err(libfuzzer_sys::arbitrary::Error::IncorrectFormat))?;
    let logs = input.arbitrary()?;
    if logs {
        ring.log_to(MAPPINGS[LOG].clone()).unwrap();
    }
    Ok((ring, logs))
}

/// The guest's address of a segment, which must lie within one region.
fn locate(segment: SegmentMut<'_>) -> u64 {
    let found = STARTS.iter().enumerate().find_map(|(index, start)| {
        let offset = segment.as_ptr().addr().wrapping_sub(whole(index).as_ptr().addr());
        whole(index).get(offset, segment.len()).map(|_| start + offset as u64)
    });
    found.expect("a segment is in guest memory")
}

fn assert_logged((start, len): (u64, usize)) {
    for page in start >> 12..=(start + len as u64 - 1) >> 12 {
        // The last region is beyond the log.
        let mut bits = [0xff];
        dma::copy_out(&[whole(LOG)], page as usize / 8, &mut bits);
        assert!(bits[0] & 1 << (page % 8) != 0, "page {page} is not logged");
    }
}

/// Returns whether the ring is broken, after which a worker fetches no more.
fn fetch(
    ring: &mut Ring,
    logs: bool,
    out: &mut Vec<u16>,
    input: &mut Unstructured<'_>,
) -> Result<bool> {
    let (max, size, mut decisions) =
        (input.int_in_range(0..=40)?, ring.size(), input.arbitrary::<u64>()?);
    let mut written = Vec::new();
    let fetched = ring.fetch(max, |chain, used| {
        let (readable, writable) = (chain.readable.segments(), chain.writable.segments());
        assert!(chain.head < size && readable.len() + writable.len() <= MAX_CHAIN);
        for &segment in readable.iter().chain(writable) {
            assert!(!segment.is_empty());
            locate(segment);
        }
        decisions = decisions.rotate_right(2);
        match decisions & 3 {
            0 | 1 => out.push(chain.head),
            2 => {
                used.push(chain.head, 0);
                if logs && !out.contains(&chain.head) {
                    written.extend(writable.iter().map(|&it| (locate(it), it.len())));
                }
            }
            _ => return Err(Error::TooShort("header")),
        }
        Ok(())
    });
    if !written.is_empty() {
        ring.publish();
        written.into_iter().for_each(assert_logged);
    }
    assert!(fetched.unwrap_or(0) <= max);
    Ok(fetched.is_err())
}

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    (0..MAPPINGS.len()).for_each(|index| whole(index).zero());
    let (format, size) = match input.arbitrary()? {
        false => (Format::Split, 1 << input.int_in_range(0..=MAX_SIZE.ilog2())?),
        true => (Format::Packed, input.int_in_range(1..=MAX_SIZE)?),
    };
    let (mut ring, mut logs) = start(input, format, size)?;
    let (mut out, mut offered, mut is_broken) = (Vec::new(), 0u16, false);
    while !input.is_empty() {
        match input.int_in_range(0..=9)? {
            0 | 1 => {
                let len: u32 = match input.int_in_range(0..=2)? {
                    0 => 16 * input.int_in_range(0..=8)?,
                    1 => input.arbitrary::<u16>()?.into(),
                    _ => input.arbitrary()?,
                };
                let (flags, next): (u8, u8) = (input.int_in_range(0..=7)?, input.arbitrary()?);
                let (mut slot, mut rest) = (input.int_in_range(0..=127)?, [flags, 0, next, 0]);
                if format == Format::Packed {
                    rest = [next, 0, flags, 0];
                    if input.ratio(3, 4)? {
                        // It is made available, in the next slot.
                        let wrap = (offered / size).is_multiple_of(2);
                        rest[if wrap { 2 } else { 3 }] |= 0x80;
                        (slot, offered) = ((offered % size).into(), offered.wrapping_add(1));
                    }
                }
                let parts = [&address(input)?.to_le_bytes()[..], &len.to_le_bytes(), &rest];
                write(0, TABLE + 16 * slot, &parts.concat());
            }
            2 if format == Format::Packed => assert!(ring.pending() <= size),
            2 => {
                write(0, AVAIL + 4 + 2 * u64::from(offered % size), &[input.arbitrary()?, 0]);
                offered = offered.wrapping_add(1);
                write(0, AVAIL + 2, &offered.to_le_bytes());
            }
            3 => {
                let (index, offset) =
                    (input.choose_index(MAPPINGS.len())?, input.int_in_range(0..=4095)?);
                write(index, offset, &input.arbitrary::<[u8; 2]>()?);
            }
            4 => write(INFLIGHT, 8 * input.int_in_range(0..=199)?, &input.arbitrary::<[u8; 8]>()?),
            5 if !is_broken => is_broken = fetch(&mut ring, logs, &mut out, input)?,
            6 if !out.is_empty() => {
                ring.used.push(out.swap_remove(input.choose_index(out.len())?), 1)
            }
            7 => _ = ring.publish(),
            8 if ring.enable_kicks() => ring.disable_kicks(),
            9 => {
                // The new ring comes first, so it finds the record as a crash would leave it.
                (ring, logs) = start(input, format, size)?;
                (out, is_broken) = (Vec::new(), false);
            }
            _ => {}
        }
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = run(&mut Unstructured::new(bytes));
});
