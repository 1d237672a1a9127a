use super::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

impl DataOut for Vec<u8> {
    fn copy_to(&self, offset: usize, to: &mut [u8]) -> usize {
        let rest = self.get(offset..).unwrap_or_default();
        let count = rest.len().min(to.len());
        to[..count].copy_from_slice(&rest[..count]);
        count
    }
}

fn disk(size_blocks: u64, read_only: bool) -> Disk {
    Disk { block_bytes: 512, size_blocks, read_only, serial: "s".repeat(20), id: [7; 16] }
}

fn run(disk: &Disk, start: &[u8], data: Vec<u8>) -> (Result<Action, Sense>, Vec<u8>) {
    let (mut cdb, mut reply) = ([0; CDB_BYTES], Reply::default());
    cdb[..start.len()].copy_from_slice(start);
    (disk.execute(&cdb, &data, &mut reply), reply.bytes().to_vec())
}

#[test]
fn every_size_of_read_names_the_same_blocks() {
    let expected = Ok(Action::Read(Range { lba: 0x01_0203, blocks: 256 }));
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
fn write_same_of_a_pattern_is_refused_and_not_written_as_zeroes() {
    let cdb = [0x41, 0, 0, 0, 0, 1, 0, 0, 2];
    let mut block = vec![0; 512];
    let zeroes = Action::WriteZeroes { range: Range { lba: 1, blocks: 2 }, unmap: false };
    assert_eq!(run(&disk(8, false), &cdb, block.clone()).0, Ok(zeroes));
    block[511] = 1;
    assert_eq!(run(&disk(8, false), &cdb, block).0, Err(Sense::INVALID_PARAMETER));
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
        data in sparse_bytes(24),
        size_blocks in 1..70_000u64,
        read_only: bool,
    ) {
        for code in 0..=u8::MAX {
            cdb[0] = code;
            let (range, changes) = match run(&disk(size_blocks, read_only), &cdb, data.clone()).0 {
                Ok(Action::Read(range)) => (range, false),
                Ok(Action::Write { range, .. }
                    | Action::Unmap(range)
                    | Action::WriteZeroes { range, .. }) => (range, true),
                _ => continue,
            };
            prop_assert!(range.lba + u64::from(range.blocks) <= size_blocks);
            prop_assert!(!(changes && read_only));
        }
    }
}
