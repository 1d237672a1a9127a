//! Property tests of the packed ring. They can make the device crash before any of its stores.

use super::slots::Position;
use crate::{Format, GuestAddr, GuestMemory, Inflight, Layout, Region, Ring, RingConfig, UserAddr};
use dma::{Mapping, SegmentMut};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

thread_local!(static STORES_LEFT: Cell<usize> = const { Cell::new(usize::MAX) });

/// Called before each store that another process could see. After a crash, the store is skipped.
pub(crate) fn has_crashed() -> bool {
    STORES_LEFT.replace(STORES_LEFT.get().saturating_sub(1)) == 0
}

const DRIVER: usize = 512;
const DEVICE: usize = 516;
const TABLE: usize = 1024;
const DATA: u64 = 4096;
const MEMORY_BYTES: usize = 8192;
const NEW: u16 = 0x8000;
const NEXT: u16 = 1;
const WRITE: u16 = 2;
const INDIRECT: u16 = 4;

/// A driver that counts slots without wrapping, so that it shares no arithmetic with the device.
struct Guest {
    memory: Arc<Mapping>,
    size: u16,
    offered: u64,
    reaped: u64,
    /// How many slots each buffer id in flight takes.
    out: BTreeMap<u16, u64>,
}

impl Guest {
    fn new(size: u16) -> Self {
        STORES_LEFT.set(usize::MAX);
        let memory = Arc::new(Mapping::anonymous(MEMORY_BYTES).unwrap());
        Self { memory, size, offered: 0, reaped: 0, out: BTreeMap::new() }
    }

    fn at(&self, address: usize, len: usize) -> SegmentMut<'_> {
        self.memory.as_segment().get(address, len).unwrap()
    }

    fn descriptor(&self, at: usize, (address, len, flags): (u64, u32, u16), id: u16) {
        let parts: [&[u8]; 4] =
            [&address.to_le_bytes(), &len.to_le_bytes(), &id.to_le_bytes(), &flags.to_le_bytes()];
        self.at(at, 16).write(&parts.concat());
    }

    /// A slot's address, and its wrap counter.
    fn slot(&self, count: u64) -> (usize, bool) {
        let size = u64::from(self.size);
        (16 * (count % size) as usize, (count / size).is_multiple_of(2))
    }

    fn position(&self, count: u64) -> u16 {
        let (at, wrap) = self.slot(count);
        (at / 16) as u16 | u16::from(wrap) << 15
    }

    /// Does nothing if the ring is too full. Only the last descriptor has the id.
    fn offer(&mut self, id: u16, buffers: &[(u64, u32, u16)]) {
        if self.offered - self.reaped + buffers.len() as u64 > self.size.into() {
            return;
        }
        for (index, &(address, len, flags)) in buffers.iter().enumerate() {
            let (at, wrap) = self.slot(self.offered);
            let (id, more) = if index + 1 == buffers.len() { (id, 0) } else { (!id, NEXT) };
            let flags = flags | more | if wrap { 1 << 7 } else { 1 << 15 };
            self.descriptor(at, (address, len, flags), id);
            self.offered += 1;
        }
        self.out.insert(id, buffers.len() as u64);
    }

    /// The id and length of the next used descriptor.
    fn reap(&mut self) -> Option<(u16, u32)> {
        let (at, wrap) = self.slot(self.reaped);
        let word = u64::from_le(self.at(at + 8, 8).load(0).unwrap());
        let (len, id, flags) = (word as u32, (word >> 32) as u16, (word >> 48) as u16);
        (flags & 0x8080 == if wrap { 0x8080 } else { 0 }).then(|| {
            self.reaped += self.out.remove(&id).expect("an id comes back once");
            assert_eq!(flags & WRITE != 0, len > 0);
            (id, len)
        })
    }

    fn start_device(&self, base: u16, region: Option<&Arc<Mapping>>, logs: bool) -> Ring {
        let mapping = self.memory.clone();
        let memory =
            GuestMemory::new(vec![Region { guest: GuestAddr(0), user: UserAddr(0), mapping }]);
        let [descriptors, avail, used] = [0, DRIVER, DEVICE].map(|at| UserAddr(at as u64));
        let (format, layout) = (Format::Packed, Layout { descriptors, avail, used });
        let config = RingConfig { format, layout, size: self.size, base, event_idx: true };
        let inflight = region.map(|region| Inflight::new(region, format, 0, self.size).unwrap());
        let mut ring = Ring::new(Arc::new(memory.unwrap()), config, inflight).unwrap();
        if logs {
            ring.log_to(Arc::new(Mapping::anonymous(8).unwrap())).unwrap();
        }
        ring
    }

    /// Offers and completes a chain of this many slots. Returns whether an interrupt is due.
    fn round_trip(&mut self, ring: &mut Ring, slots: usize) -> bool {
        self.offer(7, &vec![(DATA, 1, 0); slots]);
        let fetched = ring.fetch(9, |chain, used| {
            used.push(chain.head, 0);
            Ok(())
        });
        let call = ring.publish();
        assert_eq!((fetched, self.reap()), (Ok(1), Some((7, 0))));
        call.unwrap()
    }
}

/// Each request's total length equals its id, and the device reports that length. So a completion
/// is right only if the device saw the whole of the right chain.
fn run_with_crashes(size: u16, steps: Vec<(u8, usize)>, keeps_region: bool, logs: bool) {
    let mut guest = Guest::new(size);
    let region = Mapping::anonymous(Inflight::bytes(Format::Packed, size)).unwrap();
    let region = Some(Arc::new(region)).filter(|_| keeps_region);
    let (mut ring, mut held) = (guest.start_device(NEW, region.as_ref(), logs), Vec::new());
    let rest = [(1, 31)].into_iter().chain([(2, 0); 12]).chain([(3, 0)]);
    let steps = steps.into_iter().chain([(7, 0)]).chain(rest);
    for ((step, pick), id) in steps.zip(100u16..) {
        match step {
            0 | 4 => {
                let mut buffers = vec![(DATA, 1, 0); pick % 4];
                buffers.push((DATA, u32::from(id) - buffers.len() as u32, WRITE));
                guest.offer(id, &buffers);
            }
            1 => {
                let fetched = ring.fetch(pick + 1, |chain, _| {
                    held.push((chain.head, (chain.readable.len() + chain.writable.len()) as u32));
                    Ok(())
                });
                assert!(fetched.is_ok() || STORES_LEFT.get() == 0);
            }
            2 | 5 if !held.is_empty() => {
                let (head, len) = held.remove(pick % held.len());
                ring.used.push(head, len);
            }
            3 => drop(ring.publish()),
            6 if pick < 24 => STORES_LEFT.set(pick),
            6 => drop(ring.enable_kicks()),
            7 => {
                // A crash, or a clean exit that the front end does not hear of.
                STORES_LEFT.set(if pick % 2 == 0 { 0 } else { STORES_LEFT.get() });
                drop(ring);
                // The next process crashes during recovery.
                STORES_LEFT.set(pick / 2);
                drop(guest.start_device(NEW, region.as_ref(), logs));
                STORES_LEFT.set(usize::MAX);
                (ring, held) = (guest.start_device(NEW, region.as_ref(), logs), Vec::new());
            }
            _ => {}
        }
        if STORES_LEFT.get() == 0 {
            drop(ring);
            STORES_LEFT.set(usize::MAX);
            // The guest goes on meanwhile, and may fill the slots that it has just got back.
            std::iter::from_fn(|| guest.reap()).for_each(|(id, len)| assert_eq!(len, id.into()));
            guest.offer(id + 1000, &[(DATA, u32::from(id) + 1000, WRITE)]);
            (ring, held) = (guest.start_device(NEW, region.as_ref(), logs), Vec::new());
        }
        std::iter::from_fn(|| guest.reap()).for_each(|(id, len)| assert_eq!(len, id.into()));
    }
    assert_eq!(guest.out, BTreeMap::new());
    assert_eq!(ring.base(), guest.position(guest.offered));
}

fn steps() -> impl Strategy<Value = Vec<(u8, usize)>> {
    prop::collection::vec((prop_oneof![20 => 0..7u8, 1 => Just(7)], 0..32usize), 0..150)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        ..Default::default()
    })]

    #[test]
    fn each_request_comes_back_once_wherever_the_device_dies(
        size in 1..=12u16,
        steps in steps(),
        logs in prop::bool::weighted(0.2),
    ) {
        run_with_crashes(size, steps, true, logs);
    }

    #[test]
    fn ring_that_logs_needs_no_record_to_outlive_the_device(size in 1..=12u16, steps in steps()) {
        run_with_crashes(size, steps, false, true);
    }

    #[test]
    fn chain_gives_its_buffers_with_or_without_the_fast_path(
        buffers in prop_oneof![3..=3usize, 1..=6usize].prop_flat_map(|count| {
            prop::collection::vec((DATA..8300, 0..200u32, prop::bool::weighted(0.1)), count)
        }),
        readable in 0..4usize,
        ignored_flags in prop::option::of(any::<u16>()),
        before in 0..7usize,
        logs: bool,
    ) {
        let mut guest = Guest::new(7);
        let mut ring = guest.start_device(NEW, None, logs);
        guest.round_trip(&mut ring, before + 1);
        let buffers: Vec<_> = (buffers.iter().enumerate())
            .map(|(n, &(at, len, odd))| (at, len, WRITE * u16::from((n >= readable) != odd)))
            .collect();
        if let Some(ignored) = ignored_flags {
            for (index, &(at, len, flags)) in buffers.iter().enumerate() {
                guest.descriptor(TABLE + 16 * index, (at, len, flags | ignored & !WRITE), ignored);
            }
            guest.offer(1, &[(TABLE as u64, 16 * buffers.len() as u32, INDIRECT)]);
        } else {
            guest.offer(1, &buffers);
        }
        prop_assert_eq!(ring.pending(), 1);

        let mut seen = Vec::new();
        let fetched = ring.fetch(9, |chain, _| {
            for (list, flags) in [(chain.readable, 0), (chain.writable, WRITE)] {
                seen.extend(list.segments().iter().map(|part| (part.as_ptr(), part.len(), flags)));
            }
            Ok(())
        });
        let filled = || buffers.iter().filter(|it| it.1 > 0);
        let is_good = buffers.is_sorted_by_key(|it| it.2)
            && filled().all(|it| it.0 + u64::from(it.1) <= MEMORY_BYTES as u64);
        prop_assert_eq!(fetched.ok(), is_good.then_some(1));
        let expected = filled().filter(|_| is_good);
        let expected = expected.map(|&(at, len, flags)| {
            (guest.at(at as usize, len as usize).as_ptr(), len as usize, flags)
        });
        prop_assert_eq!(seen, expected.collect::<Vec<_>>());
        let next = if is_good { guest.offered } else { guest.reaped };
        prop_assert_eq!(ring.base(), guest.position(next));
    }

    #[test]
    fn no_ring_or_record_reaches_outside_the_guest_or_loops_forever(
        descriptors in prop::collection::vec(
            (
                prop_oneof![(0..8u64).prop_map(|n| n * 16), 0..9000u64, u64::MAX - 99..=u64::MAX],
                prop_oneof![(0..9u32).prop_map(|n| n * 16), 0..9000u32, Just(u32::MAX)],
                (0..8u16, prop::sample::select(&[0x80, 0x80, 0x80, 0, 0x8000, 0x8080][..])),
            ),
            5,
        ),
        scribbles in prop::collection::vec((1..23usize, 0..3u64, 0..7u64), 0..6),
    ) {
        let guest = Guest::new(5);
        let region = Arc::new(Mapping::anonymous(Inflight::bytes(Format::Packed, 5)).unwrap());
        let _predecessor = guest.start_device(NEW, Some(&region), false);
        for (index, &(address, len, flags)) in descriptors.iter().enumerate() {
            guest.descriptor(16 * index, (address, len, flags.0 | flags.1), 0);
        }
        let record = Inflight::new(&region, Format::Packed, 0, 5).unwrap();
        scribbles.iter().for_each(|it| record.set(it.0, it.1 << 32 | it.2 << 48 | it.2));
        let mut ring = guest.start_device(NEW, Some(&region), false);
        let whole = guest.at(0, MEMORY_BYTES);
        let pending = ring.pending();
        let fetched = ring.fetch(usize::MAX, |chain, used| {
            for part in chain.readable.segments().iter().chain(chain.writable.segments()) {
                let offset = part.as_ptr().addr().wrapping_sub(whole.as_ptr().addr());
                assert!(whole.get(offset, part.len()).is_some());
            }
            used.push(chain.head, 0);
            Ok(())
        });
        prop_assert!(fetched.is_err() || fetched == Ok(pending.into()));
        ring.publish();
        prop_assert!(Position(ring.base()).index() < 5);
    }

    #[test]
    fn interrupt_is_due_exactly_when_the_drivers_event_says(
        before in 0..14u64,
        slots in 1..=5u64,
        distance in 0..10u64,
        flags in 0..3u16,
    ) {
        let mut guest = Guest::new(5);
        let mut ring = guest.start_device(NEW, None, false);
        (0..before).for_each(|_| _ = guest.round_trip(&mut ring, 1));
        let event = [guest.position(before + distance), flags].map(u16::to_le_bytes);
        guest.at(DRIVER, 4).write(event.as_flattened());
        let is_due = [true, false, distance < slots][usize::from(flags)];
        prop_assert_eq!(guest.round_trip(&mut ring, slots as usize), is_due);
    }
}

#[test]
fn chain_that_never_ends_is_refused() {
    let guest = Guest::new(3);
    (0..3).for_each(|index| guest.descriptor(16 * index, (DATA, 1, 0x80 | NEXT), 0));
    let mut ring = guest.start_device(NEW, None, false);
    assert_eq!(ring.fetch(9, |_, _| Ok(())), Err(crate::Error::Overrun));
    assert_eq!(ring.base(), NEW);
}

#[test]
fn ring_from_a_device_that_skips_slots_starts_where_the_front_end_says() {
    let mut guest = Guest::new(8);
    guest.offer(1, &[(DATA, 1, 0); 3]);
    guest.descriptor(0, (0, 0, 0x8080), 1);
    assert_eq!(guest.reap(), Some((1, 0)));
    let region = Arc::new(Mapping::anonymous(Inflight::bytes(Format::Packed, 8)).unwrap());
    for _ in 0..9 {
        // After the first round, the base that the front end gives is stale.
        let mut ring = guest.start_device(NEW + 3, Some(&region), false);
        guest.round_trip(&mut ring, 2);
        ring.enable_kicks();
    }
}
