use super::*;
use crate::provisioning::LbaStatusDescriptor;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zerocopy::FromBytes;

fn disk(size_blocks: u64, read_only: bool) -> Disk {
    let (serial, id) = ("s".repeat(20), [7; 16]);
    Disk {
        block_bytes: 512,
        size_blocks,
        unmap_granularity_bytes: 0,
        topology: Default::default(),
        read_only,
        changeable: true,
        serial,
        id,
    }
}

fn padded(start: &[u8]) -> Cdb {
    let bytes: [u8; CDB_BYTES] = std::array::from_fn(|at| start.get(at).copied().unwrap_or(0));
    zerocopy::transmute!(bytes)
}

fn run(disk: &Disk, start: &[u8], data: Vec<u8>) -> (Result<Action, Failure>, Vec<u8>) {
    let mut reply = Reply::default();
    let action = disk.execute(&mut Unit::default(), "a", &padded(start), &data, &mut reply);
    (action, reply.bytes().to_vec())
}

/// A medium of zeroes that records each range that is accessed, and whether it is modified.
#[derive(Default)]
struct RecordingMedium {
    touched: Vec<(Range, bool)>,
    has_data: Vec<std::ops::Range<u64>>,
}

impl RecordingMedium {
    fn note(&mut self, lba: u64, bytes: usize, changes: bool) -> Result<(), Sense> {
        self.touched.push((Range { lba, blocks: bytes as u32 / 512 }, changes));
        Ok(())
    }

    fn overlaps(&self, lba: u64, blocks: u64) -> bool {
        self.has_data.iter().any(|data| data.start < lba + blocks && lba < data.end)
    }

    fn carry_out(&mut self, action: Action, data: &Vec<u8>) -> Reply {
        let mut reply = Reply::default();
        match action {
            Action::Request(Request::Read(range)) => self.touched.push((range, false)),
            Action::Request(
                Request::Write { range, .. }
                | Request::Unmap(range)
                | Request::WriteZeroes { range, .. },
            ) => self.touched.push((range, true)),
            Action::Task(task) => drop(task.run(self, data, &mut vec![0; 65536], &mut reply)),
            _ => {}
        }
        reply
    }
}

impl Medium for RecordingMedium {
    fn read(&mut self, lba: u64, to: &mut [u8]) -> Result<(), Sense> {
        self.note(lba, to.len(), false)
    }

    fn write(&mut self, lba: u64, from: &[u8], _durable: bool) -> Result<(), Sense> {
        self.note(lba, from.len(), true)
    }

    fn unmap(&mut self, ranges: &[Range]) -> Result<(), Sense> {
        ranges.iter().try_for_each(|range| self.note(range.lba, range.blocks as usize * 512, true))
    }

    fn may_have_data(&mut self, range: Range) -> bool {
        self.touched.push((range, false));
        self.overlaps(range.lba, range.blocks.into())
    }
}

#[test]
fn every_size_of_read_names_the_same_blocks() {
    let expected = Ok(Action::Request(Request::Read(Range { lba: 0x01_0203, blocks: 256 })));
    for cdb in [
        &[0x08, 1, 2, 3, 0][..],
        &[0x28, 0, 0, 1, 2, 3, 0, 1, 0],
        &[0xa8, 0, 0, 1, 2, 3, 0, 0, 1, 0],
        &[0x88, 0, 0, 0, 0, 0, 0, 1, 2, 3, 0, 0, 1, 0],
    ] {
        assert_eq!(run(&disk(1 << 20, false), cdb, vec![]).0, expected, "{cdb:x?}");
    }
}

#[test]
fn disk_beyond_two_tib_sends_the_initiator_to_read_capacity_16() {
    let big = disk(1 << 33, false);
    assert_eq!(run(&big, &[0x25], vec![]).1, [0xff, 0xff, 0xff, 0xff, 0, 0, 2, 0]);
    let cdb = [0x9e, 0x10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 8];
    assert_eq!(run(&big, &cdb, vec![]).1, [0, 0, 0, 1, 0xff, 0xff, 0xff, 0xff]);
}

#[test]
fn naa_identifier_never_changes() {
    let disk = Disk { id: std::array::from_fn(|index| (index * index) as u8), ..disk(8, false) };
    let naa = [1, 3, 0, 8, 0x30, 0x50, 0x60, 0x70, 0x80, 0xb0, 0xe0, 0xd0];
    assert_eq!(run(&disk, &[0x12, 1, 0x83, 0, 16], vec![]).1[4..], naa);
}

/// Mostly zeroes, so that commands get past their field checks.
fn sparse_bytes(len: usize) -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(prop_oneof![6 => Just(0), 1 => Just(16), 1 => any::<u8>()], len)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        ..Default::default()
    })]

    #[test]
    fn no_command_leaves_the_disk_or_changes_a_read_only_one(
        mut cdb in sparse_bytes(CDB_BYTES),
        data in prop_oneof![sparse_bytes(24), sparse_bytes(56), sparse_bytes(512)],
        size_blocks in 1..70_000u64,
        read_only: bool,
    ) {
        let mut medium = RecordingMedium::default();
        for code in 0..=u8::MAX {
            cdb[0] = code;
            if let Ok(action) = run(&disk(size_blocks, read_only), &cdb, data.clone()).0 {
                medium.carry_out(action, &data);
            }
        }
        for (range, changes) in medium.touched {
            prop_assert!(range.lba + u64::from(range.blocks) <= size_blocks);
            prop_assert!(!(changes && read_only));
        }
    }

    #[test]
    fn lba_status_is_gapless_bounded_and_never_hides_data(
        extents in prop::collection::vec((0..40u32, any::<u64>(), 1..5000u64), 0..30),
        lba in 0..100u32,
    ) {
        let place = |&(bits, at, len): &(u32, u64, u64)| at % (1 << bits)..at % (1 << bits) + len;
        let has_data = extents.iter().map(place).collect();
        let mut medium = RecordingMedium { has_data, touched: vec![] };
        let cdb = [0x9e, 0x12, 0, 0, 0, 0, 0, 0, 0, lba as u8, 0, 1, 0, 0];
        let reply = medium.carry_out(run(&disk(1 << 40, false), &cdb, vec![]).0.unwrap(), &vec![]);
        prop_assert!(reply.bytes().len() >= 24 && medium.touched.len() < 6000);
        let mut next = u64::from(lba);
        for run in <[LbaStatusDescriptor]>::ref_from_bytes(&reply.bytes()[8..]).unwrap() {
            let blocks = u64::from(run.blocks);
            prop_assert!(run.lba == next && blocks > 0);
            prop_assert_eq!(run.provisioning_status == 0, medium.overlaps(next, blocks));
            next += blocks;
        }
    }

    #[test]
    fn fast_path_decodes_transfers_as_the_general_path_does(
        code in prop::sample::select(vec![0x28u8, 0x2a, 0x88, 0x8a, 0x08, 0xaa, 0x35]),
        rest in prop::collection::vec(prop_oneof![6 => Just(0), 1 => Just(8), 1 => any::<u8>()], 15),
        (read, write, write_through, is_read) in any::<(bool, bool, bool, bool)>(),
    ) {
        let disk = disk(1 << 30, false);
        let permissions = Permissions { read, write, write_through };
        let cdb = padded(&[&[code], &rest[..]].concat());
        let general = match disk.decode_permitted_io(permissions, &cdb) {
            _ if ![0x20, 0x80].contains(&(code & 0xf0)) => None,
            Some(Request::Read(range)) if is_read => Some((range, false)),
            Some(Request::Write { range, durable }) if !is_read => Some((range, durable)),
            _ => None,
        };
        prop_assert_eq!(disk.decode_simple_transfer(permissions, &cdb, is_read), general);
    }

    #[test]
    fn reservations_stay_valid_and_permissions_allow_only_what_the_unit_would(
        steps in prop::collection::vec((0..3usize, 0..9u8, 0..9u8, 0..3u8, 0..3u8), 0..200),
    ) {
        const NAMES: [&str; 3] = ["a", "b", "c"];
        let (disk, mut unit, mut reply) = (disk(8, false), Unit::default(), Reply::default());
        NAMES.iter().for_each(|name| unit.join(name));
        for (who, action, kind, key, other_key) in steps {
            let mut list = vec![0; 24];
            (list[7], list[15]) = (key, other_key);
            let cdb = padded(&match action {
                7 | 8 => vec![0x16 + action - 7],
                _ => vec![0x5f, action, kind, 0, 0, 0, 0, 0, 24],
            });
            if let Ok(Action::Change(change)) =
                disk.execute(&mut unit, NAMES[who], &cdb, &list, &mut reply)
            {
                let before = unit.clone();
                prop_assert!(unit.apply(NAMES[who], &change).is_ok() || unit == before);
            }
            prop_assert_eq!(unit.check(), Ok(()));
            for (name, code) in NAMES.iter().flat_map(|name| [0x28, 0x2a, 0x35].map(|it| (name, it))) {
                let cdb = padded(&[code]);
                let quick = disk.decode_permitted_io(disk.permissions(&unit, name), &cdb);
                let full = disk.execute(&mut unit.clone(), name, &cdb, &list, &mut reply);
                prop_assert_eq!(quick.map(Action::Request), full.ok());
            }
        }
    }
}
