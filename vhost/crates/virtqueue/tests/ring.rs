//! Property tests of the split ring, with a well-behaved guest and with a hostile one.

use dma::Mapping;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::sync::Arc;
use virtqueue::{
    Chain, Format, GuestAddr, GuestMemory, Inflight, Layout, Region, Ring, RingConfig, UserAddr,
};

const SIZE: u16 = 8;
const REGION_BYTES: usize = 4096;
const AVAIL: usize = 256;
const USED: usize = 512;

/// Two regions that are adjacent in guest memory but not in ours. The rings are in the first.
struct Guest([Arc<Mapping>; 2]);

impl Guest {
    fn new() -> Self {
        Self([(); 2].map(|()| Arc::new(Mapping::anonymous(REGION_BYTES).unwrap())))
    }

    fn segments(&self) -> [dma::SegmentMut<'_>; 2] {
        self.0.each_ref().map(|mapping| mapping.as_segment())
    }

    fn write(&self, address: usize, bytes: &[u8]) {
        assert_eq!(dma::copy_in(&self.segments(), address, bytes), bytes.len());
    }

    fn descriptor(&self, at: usize, address: u64, len: u32, flags: u16, next: u16) {
        let parts: [&[u8]; 4] =
            [&address.to_le_bytes(), &len.to_le_bytes(), &flags.to_le_bytes(), &next.to_le_bytes()];
        self.write(at, &parts.concat());
    }

    /// A ring at index `base`, in which the chain at descriptor 0 is waiting.
    fn ring(&self, base: u16) -> Ring {
        self.write(AVAIL + 2, &base.wrapping_add(1).to_le_bytes());
        self.write(USED + 2, &base.to_le_bytes());
        self.start_device(base, None)
    }

    fn number(&self, address: usize) -> u16 {
        let mut bytes = [0; 2];
        dma::copy_out(&self.segments(), address, &mut bytes);
        u16::from_le_bytes(bytes)
    }

    fn start_device(&self, base: u16, inflight: Option<Inflight>) -> Ring {
        let region = |index: usize| {
            let start = (index * REGION_BYTES) as u64;
            Region {
                guest: GuestAddr(start),
                user: UserAddr(start),
                mapping: self.0[index].clone(),
            }
        };
        let memory = Arc::new(GuestMemory::new(vec![region(1), region(0)]).unwrap());
        let [descriptors, avail, used] = [0, AVAIL, USED].map(|offset| UserAddr(offset as u64));
        let layout = Layout { descriptors, avail, used };
        let config =
            RingConfig { format: Format::Split, layout, size: SIZE, base, event_idx: true };
        Ring::new(memory, config, inflight).unwrap()
    }

    fn owns(&self, chain: &Chain<'_>) -> bool {
        chain.readable.segments().iter().chain(chain.writable.segments()).all(|part| {
            self.0.iter().any(|mapping| {
                let offset = part.as_ptr().addr().wrapping_sub(mapping.as_ptr().addr());
                offset < REGION_BYTES && part.len() <= REGION_BYTES - offset
            })
        })
    }
}

#[test]
fn ring_alone_is_enough_after_a_death_in_the_middle_of_a_swap() {
    let guest = Guest::new();
    (0..SIZE.into()).for_each(|head| guest.descriptor(16 * head, 2048, 1, 0, 0));
    // Head 7 was being swapped with head 5, and the crash left 5 in both entries.
    guest.write(AVAIL + 2, &[3u16, 5, 6, 5].map(u16::to_le_bytes).concat());
    guest.write(USED + 4, &7u32.to_le_bytes());
    let mut heads = Vec::new();
    let fetched = guest.start_device(0, None).fetch(usize::MAX, |chain, _| {
        heads.push(chain.head);
        Ok(())
    });
    assert_eq!((fetched, heads), (Ok(3), vec![7, 6, 5]));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        ..Default::default()
    })]

    #[test]
    fn chain_reads_as_its_buffers_wherever_they_and_its_table_lie(
        buffers in prop::collection::vec((2048..7000usize, 0..1000usize), 1..=8),
        table in prop::option::of(prop_oneof![1024..1500usize, 4000..4100usize]),
        base: u16,
    ) {
        let guest = Guest::new();
        guest.write(2048, &(0..6144).map(|n| (n % 251) as u8).collect::<Vec<_>>());
        for (index, &(address, len)) in buffers.iter().enumerate() {
            let (at, more) = (table.unwrap_or(0) + 16 * index, index + 1 < buffers.len());
            guest.descriptor(at, address as u64, len as u32, more.into(), index as u16 + 1);
        }
        if let Some(table) = table {
            guest.descriptor(0, table as u64, 16 * buffers.len() as u32, 4, 0);
        }
        let mut expected = Vec::new();
        for &(address, len) in &buffers {
            let mut part = vec![0; len];
            dma::copy_out(&guest.segments(), address, &mut part);
            expected.extend(part);
        }

        let mut seen = Vec::new();
        let fetched = guest.ring(base).fetch(usize::MAX, |chain, _| {
            seen.resize(chain.readable.len(), 0);
            dma::copy_out(chain.readable.segments(), 0, &mut seen);
            Ok(())
        });
        prop_assert_eq!(fetched, Ok(1));
        prop_assert_eq!(seen, expected);
    }

    #[test]
    fn long_chain_follows_its_links_and_turns_writable_where_its_flags_do(
        count in 2..40usize,
        swaps in prop::collection::vec((1..40usize, 1..40usize), 0..3),
        readable in 0..40usize,
    ) {
        let guest = Guest::new();
        let mut places = Vec::from_iter(0..count);
        swaps.iter().filter(|it| it.0.max(it.1) < count).for_each(|it| places.swap(it.0, it.1));
        // The buffers alternate between the regions, and each has a length of its own.
        let buffer = |number: usize| (number % 2, 2048 + number, number + 1);
        for (number, place) in places.iter().enumerate() {
            let ((region, offset, len), next) = (buffer(number), places.get(number + 1));
            let flags = u16::from(next.is_some()) + 2 * u16::from(number >= readable);
            let (address, next) = (region * REGION_BYTES + offset, next.map_or(0, |&it| it as u16));
            guest.descriptor(1024 + 16 * place, address as u64, len as u32, flags, next);
        }
        guest.descriptor(0, 1024, 16 * count as u32, 4, 0);

        let mut seen = Vec::new();
        guest.ring(0).fetch(1, |chain, _| {
            for (list, is_writable) in [(chain.readable, false), (chain.writable, true)] {
                seen.extend(list.segments().iter().map(|it| (it.as_ptr(), it.len(), is_writable)));
            }
            Ok(())
        })?;

        let expected = (0..count).map(|number| {
            let (region, offset, len) = buffer(number);
            (guest.0[region].as_ptr().wrapping_add(offset), len, number >= readable)
        });
        prop_assert_eq!(seen, Vec::from_iter(expected));
    }

    #[test]
    fn no_descriptors_reach_outside_the_guest_or_loop_forever(
        descriptors in prop::collection::vec(
            (
                prop_oneof![(0..16u64).prop_map(|n| n * 16), 0..9000u64, u64::MAX - 99..=u64::MAX],
                prop_oneof![(0..9u32).prop_map(|n| n * 16), 0..9000u32, Just(u32::MAX)],
                0..8u16,
                0..10u16,
            ),
            16,
        ),
    ) {
        let guest = Guest::new();
        for (index, &(address, len, flags, next)) in descriptors.iter().enumerate() {
            guest.descriptor(16 * index, address, len, flags, next);
        }
        let mut ring = guest.ring(0);
        prop_assert!((0..Ring::PREFETCH_STEPS).all(|step| ring.prefetch(step)));
        let fetched = ring.fetch(usize::MAX, |chain, _| {
            assert!(guest.owns(&chain));
            Ok(())
        });
        prop_assert_eq!(ring.base(), u16::from(fetched.is_ok()));
    }

    #[test]
    fn short_cut_gives_what_the_full_walk_gives(
        descriptors in prop::collection::vec(
            (
                prop_oneof![9 => 2048..8200u64, 1 => u64::MAX - 99..=u64::MAX],
                prop_oneof![9 => 0..200u32, 1 => Just(u32::MAX)],
                prop_oneof![12 => Just(0), 1 => 0..16u16],
                prop_oneof![12 => Just(0), 1 => 0..10u16],
            ),
            3,
        ),
        is_read: bool,
        table_len in prop::option::of(prop_oneof![6 => Just(48), 1 => 0..70u32]),
    ) {
        let guest = Guest::new();
        let usual = [(1, 1), (1 + 2 * u16::from(is_read), 2), (2, 0)];
        for (index, (&(address, len, flags, next), usual)) in descriptors.iter().zip(usual).enumerate() {
            let at = table_len.map_or(0, |_| 1024) + 16 * index;
            guest.descriptor(at, address, len, usual.0 ^ flags, usual.1 ^ next);
        }
        table_len.into_iter().for_each(|len| guest.descriptor(0, 1024, len, 4, 0));
        let [short, full] = [false, true].map(|logs| {
            let (mut ring, mut seen) = (guest.ring(0), Vec::new());
            if logs {
                // A ring with a dirty log does not use the fast path.
                ring.log_to(Arc::new(Mapping::anonymous(8).unwrap())).unwrap();
            }
            let peeked = ring.peek().map(|chain| chain.parts.map(|it| (it.as_ptr(), it.len())));
            let fetched = ring.fetch(usize::MAX, |chain, _| {
                for list in [chain.readable, chain.writable] {
                    let ranges = list.segments().iter().map(|it| (it.as_ptr(), it.len()));
                    seen.push(Vec::from_iter(ranges));
                }
                Ok(())
            });
            peeked.iter().for_each(|parts| assert_eq!(seen.concat(), parts));
            (fetched, seen)
        });
        prop_assert_eq!(short, full);
    }

    #[test]
    fn each_request_comes_back_once_wherever_the_device_dies(
        steps in prop::collection::vec((0..7u8, 0..usize::from(SIZE)), 0..80),
        base in prop_oneof![any::<u16>(), 65500..=u16::MAX],
        keeps_region: bool,
    ) {
        let guest = Guest::new();
        (0..SIZE.into()).for_each(|head| guest.descriptor(16 * head, 2048, 1, 0, 0));
        [AVAIL, USED].into_iter().for_each(|ring| guest.write(ring + 2, &base.to_le_bytes()));
        let region = Arc::new(Mapping::anonymous(Inflight::bytes(Format::Split, SIZE)).unwrap());
        let header = region.as_segment().get(0, 64).unwrap();
        let start = || {
            let inflight = Inflight::new(&region, Format::Split, 0, SIZE).unwrap();
            guest.start_device(guest.number(USED + 2), keeps_region.then_some(inflight))
        };
        let (mut ring, mut held) = (start(), Vec::new());
        let (mut free, mut offered, mut reaped) = (Vec::from_iter(0..SIZE), base, base);
        let to_the_end = [(1, 7)].into_iter().chain([(2, 0); SIZE as usize]).chain([(3, 0)]);
        for (step, pick) in steps.into_iter().chain(to_the_end) {
            match step {
                0 if !free.is_empty() => {
                    let head = free.remove(pick % free.len());
                    guest.write(AVAIL + 4 + 2 * usize::from(offered % SIZE), &head.to_le_bytes());
                    offered = offered.wrapping_add(1);
                    guest.write(AVAIL + 2, &offered.to_le_bytes());
                }
                1 => {
                    ring.fetch(pick + 1, |chain, _| {
                        held.push(chain.head);
                        Ok(())
                    })?;
                }
                2 if !held.is_empty() => ring.used.push(held.remove(pick % held.len()), 0),
                3 => drop(ring.publish()),
                4 | 5 => {
                    let mut before = [0; 64];
                    header.read(&mut before);
                    if step == 5 {
                        // The device crashes between storing the used index and recording that it
                        // has.
                        ring.publish();
                    }
                    drop(ring);
                    header.write(&before);
                    (ring, held) = (start(), Vec::new());
                }
                // The device stops cleanly, and puts its requests back in the ring.
                6 if ring.unfinished() == 0 => {
                    ring.publish();
                    ring.put_back(&held);
                    prop_assert_eq!(ring.base(), guest.number(USED + 2));
                    drop(ring);
                    (ring, held) = (start(), Vec::new());
                }
                _ => {}
            }
            while reaped != guest.number(USED + 2) {
                let head = guest.number(USED + 4 + 8 * usize::from(reaped % SIZE));
                prop_assert!(!free.contains(&head), "{head} came back twice");
                free.push(head);
                reaped = reaped.wrapping_add(1);
            }
        }
        prop_assert_eq!(free.len(), usize::from(SIZE));
    }

    #[test]
    fn interrupt_is_due_exactly_when_the_used_index_passes_the_event(
        base: u16,
        count in 1..=SIZE,
        distance in -10..20i16,
    ) {
        let guest = Guest::new();
        let event = base.wrapping_add_signed(distance);
        guest.write(AVAIL + 4 + 2 * usize::from(SIZE), &event.to_le_bytes());
        let mut ring = guest.ring(base);
        (0..count).for_each(|head| ring.used.push(head, 0));
        prop_assert_eq!(ring.publish(), Some((0..count as i16).contains(&distance)));
        prop_assert_eq!(ring.publish(), None);
    }
}
